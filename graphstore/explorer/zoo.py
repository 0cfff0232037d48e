"""The answers about many models: a page of their table, their scatter plot, and a comparison."""

import re

from graphstore.db import HOW_TO_BEGIN
from graphstore.db.spelling import sql_text
from graphstore.errors import GraphstoreError
from graphstore.explorer.reader import Reader
from graphstore.explorer.state import State, block_json, cell_json
from graphstore.metrics import HEADLINES, TOTALS
from graphstore.report.compare import compare, is_partly_unknown
from graphstore.report.format import dims_text
from graphstore.report.html.across import charts, scatter
from graphstore.report.html.blocks import Block
from graphstore.report.html.totals import diff_blocks, total_cell, totals_table
from graphstore.report.selection import Record, records, select

_PAGE_ROWS = 100
_MAX_TAGS = 24
_MAX_POINTS = 1500
_COLUMNS = ("params", "weight_bytes", "flops", "memory_bytes", "peak_activation_bytes", "footprint_bytes", "node_count")
_KINDS = {
    "is:partial": "(unknown_nodes > 0 OR footprint_bytes IS NULL OR memory_bytes IS NULL)",
    "is:assumed": "len(assumptions) > 0",
    "is:variant": "base_model IS NOT NULL",
    "is:base": "base_model IS NULL",
}
# A variant goes where its base does, if that is found too.
_PAGE = """\
WITH found AS (
  SELECT model_id, model, base_model, {key} AS sort_key FROM model_summary{where}),
page AS (
  SELECT own.model_id, base.model IS NOT NULL AS is_under_base, row_number() OVER (
    ORDER BY CASE WHEN root.model IS NOT NULL THEN root.sort_key WHEN base.model IS NOT NULL THEN base.sort_key
                  ELSE own.sort_key END {order} NULLS LAST,
             coalesce(root.model, base.model, own.model), base.model IS NOT NULL, own.model) AS place
  FROM found own LEFT JOIN found base ON base.model = own.base_model
  LEFT JOIN found root ON root.model = base.base_model
  ORDER BY place LIMIT {rows} OFFSET {offset})
SELECT model, {columns},
       known_flops, unknown_nodes, standard_dims, tags, assumptions, recipe, is_under_base
FROM page JOIN model_summary USING (model_id) ORDER BY place"""
_TAGS = "SELECT tag, count(*) AS models FROM (SELECT unnest(tags) AS tag FROM models) GROUP BY tag ORDER BY 2 DESC, 1"


def _condition(word: str) -> str:
    if word in _KINDS:
        return _KINDS[word]
    if word.startswith("tag:"):
        return f"list_contains(tags, {sql_text(word.removeprefix('tag:'))})"
    if size := re.fullmatch(r"(.+)=([0-9]{1,19})", word):
        return f"coalesce(standard_dims[{sql_text(size[1])}], dims[{sql_text(size[1])}]) = {size[2]}"
    return f"contains(lower(concat_ws(' ', model, array_to_string(tags, ' '))), lower({sql_text(word)}))"


def _where(state: State) -> str:
    words = [*state.text("q").split(), *(f"tag:{tag}" for tag in state.texts("tag")), *state.texts("is")]
    return "\nWHERE " + " AND ".join(map(_condition, words)) if words else ""


def _count(store: Reader, where: str) -> int:
    return records(store, f"SELECT count(*) AS models FROM model_summary{where}")[0]["models"]


def models(store: Reader, state: State) -> Record:
    sort, where = state.choice("sort", ("model", *_COLUMNS), "model"), _where(state)
    order = state.choice("order", ("asc", "desc"), "asc" if sort == "model" else "desc")
    about = {"database": store.path.name, "how_to_begin": HOW_TO_BEGIN}
    if not store.path.exists():
        return about | {"total": 0}
    bound = sort in TOTALS and TOTALS[sort].lower_bound
    key = "lower(model)" if sort == "model" else f"coalesce({sort}, nullif({bound}, 0))" if bound else sort
    with store.snapshot():
        found = _count(store, where)
        pages = max(1, -(-found // _PAGE_ROWS))
        page = min(state.number("page") or 1, pages)
        window = {"rows": _PAGE_ROWS, "offset": (page - 1) * _PAGE_ROWS}
        sql = _PAGE.format(key=key, where=where, order=order.upper(), columns=", ".join(_COLUMNS), **window)
        return about | {
            "total": _count(store, "") if where else found,
            "found": found,
            "page": page,
            "pages": pages,
            "sort": sort,
            "order": order,
            "sql": sql,
            "columns": {name: TOTALS[name].label for name in _COLUMNS},
            "totals": {name: TOTALS[name].label for name in HEADLINES},
            "tags": records(store, f"{_TAGS} LIMIT {_MAX_TAGS}"),
            "rows": list(map(_row, records(store, sql))),
        }


def _row(row: Record) -> Record:
    shown = {name: row[name] for name in ("model", "tags", "assumptions", "recipe", "is_under_base")}
    cells = [cell_json(total_cell(row, name)) for name in _COLUMNS]
    return shown | {"cells": cells, "dims": dims_text(row["standard_dims"]), "is_partial": is_partly_unknown(row)}


def plot(store: Reader, state: State) -> Record:
    x, y, where = state.choice("x", HEADLINES, "params"), state.choice("y", HEADLINES, "flops"), _where(state)
    with store.snapshot():
        return block_json(scatter(store, where, x, y, is_thinned=_count(store, where) > _MAX_POINTS))


def comparison(store: Reader, state: State) -> Record:
    """The first model is the baseline."""
    if len(names := list(dict.fromkeys(state.texts("model")))) < 2:
        raise GraphstoreError("a comparison needs two models or more. Tick them in the table of models")
    with store.snapshot():
        selection = select(store, names, baseline=names[0])
        compared = compare(store, selection)
        table = totals_table(compared, {name: name for name in names})
        blocks = [Block("Side by side", compared.sql, f"Ratios are to {names[0]}.", table=table, is_wide=True)]
        blocks += diff_blocks(store, *names) if len(names) == 2 else ()
        by_cost = sorted(compared.rows, key=lambda row: (row is not compared.baseline, -row["known_flops"]))
        blocks += charts(store, selection, [row["model"] for row in by_cost], None)
    return {"notes": compared.notes(), "blocks": list(map(block_json, blocks))}
