"""The answers about many models: a page of their table, their scatter plot, and a comparison."""

from graphstore.db.calibrations import Run
from graphstore.db.spelling import sql_text
from graphstore.errors import GraphstoreError, some_names
from graphstore.explorer.listing import PREDICTED, Listing
from graphstore.explorer.reader import Reader
from graphstore.explorer.state import State, block_json, cell_json
from graphstore.metrics import HEADLINES, LATENCY, TOTALS
from graphstore.report.compare import compare, is_partly_unknown
from graphstore.report.format import dims_text
from graphstore.report.html.across import charts, scatter
from graphstore.report.html.blocks import Block, Cell
from graphstore.report.html.filtering import vocabulary_of
from graphstore.report.html.pareto import front_chart
from graphstore.report.html.totals import diff_blocks, recipe_notes, total_cell, totals_table
from graphstore.report.measured import metric_text
from graphstore.report.pareto import front_of
from graphstore.report.selection import Record, Selection, records, select

_PAGE_ROWS = 100
_MAX_TAGS = 24
_MAX_POINTS = 1500
_MAX_FRONT_MODELS = 10_000
_COLUMNS = ("params", "weight_bytes", "flops", "memory_bytes", "peak_activation_bytes", "footprint_bytes", "node_count")
_SHOWN = "known_flops, unknown_nodes, standard_dims, tags, assumptions, recipe, is_under_base"
# By name, a variant goes where its base does, if that is found too.
_BY_NAME = """\
WITH found AS (SELECT model_id, model, base_model FROM zoo WHERE {condition}),
page AS (
  SELECT own.model_id, base.model IS NOT NULL AS is_under_base, row_number() OVER (
    ORDER BY lower(coalesce(root.model, base.model, own.model)) {order}, coalesce(root.model, base.model, own.model),
             base.model IS NOT NULL, own.model) AS place
  FROM found own LEFT JOIN found base ON base.model = own.base_model
  LEFT JOIN found root ON root.model = base.base_model
  ORDER BY place LIMIT {rows} OFFSET {offset})
SELECT model, {columns}
FROM page JOIN zoo USING (model_id) ORDER BY place"""
_BY_NUMBER = """\
SELECT model, {columns}
FROM (SELECT *, false AS is_under_base FROM zoo) WHERE {condition}
ORDER BY {key} {order} NULLS LAST, model LIMIT {rows} OFFSET {offset}"""
_COUNTS = "SELECT count(*) FILTER ({0}) AS found, count(*) FILTER (({0}) IS NULL) AS undecided FROM zoo"
_TAGS = "SELECT tag, count(*) AS models FROM (SELECT unnest(tags) AS tag FROM models) GROUP BY tag ORDER BY 2 DESC, 1"


def vocabulary(store: Reader, state: State) -> Record:
    if not store.path.exists():
        return {"kinds": [], "tags": [], "fields": []}
    with store.snapshot():
        return vocabulary_of(store, Listing(store, state).columns)


def _missing(store: Reader, names: list[str]) -> list[str]:
    if not names:
        return []
    found = records(store, f"SELECT model FROM models WHERE model IN ({', '.join(map(sql_text, names))})")
    return [name for name in names if {"model": name} not in found]


def models(store: Reader, state: State) -> Record:
    about = {"database": store.path.name, "first_steps": store.source.first_steps()}
    if not store.path.exists():
        return about | {"total": 0}
    with store.snapshot():
        listing = Listing(store, state)
        counts = {"found": listing.total, "undecided": 0}
        if listing.is_filtered:
            (counts,) = listing.records(_COUNTS.format(listing.condition))
        pages = max(1, -(-counts["found"] // _PAGE_ROWS))
        page = min(state.number("page") or 1, pages)
        metrics = {f"metric:{name}": name for name in listing.columns}
        # A metric's column comes and goes with the device.
        is_gone = state.text("sort").startswith("metric:") and state.text("sort") not in metrics
        sort = "model" if is_gone else state.choice("sort", ("model", *_COLUMNS, *metrics), "model")
        order = state.choice("order", ("asc", "desc"), "asc" if sort == "model" else "desc")
        query = _page_query(listing, sort, order, page)
        return {
            **about,
            **counts,
            "total": listing.total,
            "page": page,
            "pages": pages,
            "first": (page - 1) * _PAGE_ROWS + 1,
            "sort": sort,
            "order": order,
            "sql": listing.sql(query),
            "columns": [*metrics.items(), *((name, TOTALS[name].label) for name in _COLUMNS)],
            "runs": list(listing.runs),
            "run": listing.run_name,
            "tags": records(store, f"{_TAGS} LIMIT {_MAX_TAGS}"),
            "removed": _missing(store, state.texts("pick")),
            "rows": _rows(listing, query),
        }


def _page_query(listing: Listing, sort: str, order: str, page: int) -> str:
    key = listing.columns[sort.removeprefix("metric:")] if sort.startswith("metric:") else sort
    if sort in TOTALS and (bound := TOTALS[sort].lower_bound):
        key = f"coalesce({sort}, nullif({bound}, 0))"
    return (_BY_NAME if sort == "model" else _BY_NUMBER).format(
        columns=", ".join([*listing.columns.values(), *_COLUMNS]) + f",\n       {_SHOWN}",
        condition=listing.condition, key=key, order=order.upper(), rows=_PAGE_ROWS, offset=(page - 1) * _PAGE_ROWS,
    )  # fmt: skip


def _rows(listing: Listing, query: str) -> list[Record]:
    predicted, rows = listing.predictions(), []
    for row in listing.records(query):
        cells = [
            _predicted_cell(predicted[row["model"]])
            if column == PREDICTED
            else cell_json(Cell(metric_text(row[column]), True, row[column]))
            for column in listing.columns.values()
        ]
        cells += [cell_json(total_cell(row, name)) for name in _COLUMNS]
        shown = {name: row[name] for name in ("model", "tags", "assumptions", "recipe", "is_under_base")}
        dims = dims_text(row["standard_dims"])
        rows.append(shown | {"cells": cells, "dims": dims, "is_partial": is_partly_unknown(row)})
    return rows


def _three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.12g}"


def _predicted_cell(row: Record) -> Record:
    if row[PREDICTED] is None:
        return {"text": "unknown", "is_number": True, "value": row["note"]}
    middle, low, high = (_three_digits(row[name]) for name in (PREDICTED, "low_ms", "high_ms"))
    about = "; ".join(filter(None, ["A prediction, above its 80% interval", row["note"]]))
    return {"text": f"~{middle}", "is_number": True, "remark": f"{low}–{high}", "value": about}


def plot(store: Reader, state: State) -> Record:
    """With a metric on an axis, or if asked, it has the Pareto front. A latency is measured, or else predicted."""
    with store.snapshot():
        listing = Listing(store, state)
        names = (LATENCY if name == PREDICTED else name for name in listing.columns)
        metrics = [name for name in dict.fromkeys(names) if name not in TOTALS]
        axes = {name: name for name in metrics} | {name: TOTALS[name].label for name in HEADLINES}
        x = state.text("x") if state.text("x") in axes else LATENCY if LATENCY in metrics else "params"
        y = state.text("y") if state.text("y") in axes else next((name for name in metrics if name != x), "flops")
        has_metric = x in metrics or y in metrics
        if has_metric or state.text("front"):
            block = _front(store, listing, x, y)
        else:
            block = scatter(store, _where(listing), x, y, _found(listing) > _MAX_POINTS)
    return {"block": block_json(block), "axes": list(axes.items()), "x": x, "y": y, "has_metric": has_metric}


def _found(listing: Listing) -> int:
    return listing.records(_COUNTS.format(listing.condition))[0]["found"] if listing.is_filtered else listing.total


def _names(listing: Listing) -> list[str]:
    return [row["model"] for row in listing.records(f"SELECT model FROM zoo WHERE {listing.condition}")]


def _where(listing: Listing) -> str:
    """For `model_summary`, which has no metrics."""
    if any(column in listing.condition for column in listing.columns.values()):
        return f"\nWHERE model IN ({', '.join(['NULL', *map(sql_text, _names(listing))])})"
    return f"\nWHERE {listing.condition}" if listing.is_filtered else ""


def _front(store: Reader, listing: Listing, x: str, y: str) -> Block:
    title = f"{y} against {x}"
    if not 0 < _found(listing) <= _MAX_FRONT_MODELS:
        return Block(title, "", f"A front is drawn for 1 to {_MAX_FRONT_MODELS:,} models. Change the search.")
    selection = Selection(_names(listing) if listing.is_filtered else [], [], None)
    try:
        return front_chart(front_of(store, selection, [x, y], listing.run.run if listing.run else Run()))
    except GraphstoreError as error:
        if store.cancelled.is_set():
            raise
        # The axes stay there to be changed.
        return Block(title, "", warning=f"There is no front to draw: {error}.")


def comparison(store: Reader, state: State) -> Record:
    """The first model is the baseline."""
    with store.snapshot():
        removed = _missing(store, asked := list(dict.fromkeys(state.texts("model"))))
        notes = [f"Not in the database: {some_names(removed)}."] if removed else []
        if len(names := [name for name in asked if name not in removed]) < 2:
            advice = "A comparison needs two models or more. Tick them in the table of models"
            raise GraphstoreError(" ".join([*notes, advice]))
        selection = select(store, names, baseline=names[0])
        compared = compare(store, selection)
        table = totals_table(compared, {name: name for name in names})
        note = " ".join([f"Ratios are to {names[0]}.", *(recipe_notes(store, names) if len(names) > 2 else ())])
        blocks = [Block("Side by side", compared.sql, note, table=table, is_wide=True)]
        blocks += diff_blocks(store, *names) if len(names) == 2 else ()
        by_cost = sorted(compared.rows, key=lambda row: (row is not compared.baseline, -row["known_flops"]))
        blocks += charts(store, selection, [row["model"] for row in by_cost], None)
    return {"models": names, "notes": notes + compared.notes(), "blocks": list(map(block_json, blocks))}
