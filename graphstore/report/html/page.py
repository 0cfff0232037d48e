"""Puts the page together."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from graphstore.db.calibrations import Run
from graphstore.report.compare import compare
from graphstore.report.format import printable
from graphstore.report.html.across import charts
from graphstore.report.html.detail import model_blocks
from graphstore.report.html.filtering import searched
from graphstore.report.html.pareto import front_blocks
from graphstore.report.html.totals import diff_blocks, facts_of, recipe_notes, totals_table
from graphstore.report.pareto import Front
from graphstore.report.selection import Selection, records
from graphstore.store import Store
from graphstore.version import __version__

_HERE = Path(__file__).parent
_MODULES = ("labels.js", "charts.js", "filter.js", "sorting.js", "page.js")
# A larger model would take longer than all the rest of the page.
_MAX_NODES_IN_DETAIL = 200_000
# Each takes about 1 KB of the page, and a row of its table.
_MAX_MODELS = 10_000


def render_page(store: Store, selection: Selection, run: Run, max_detailed: int, front: Front | None = None) -> str:
    # A device that was only measured on has no figures for a roofline.
    declared = {row["device"].lower() for row in records(store, "SELECT DISTINCT device FROM devices")}
    device = run.device if run.device and run.device.lower() in declared else None
    chosen = records(store, f"SELECT count(*) AS models FROM models{selection.where()}")[0]["models"]
    if chosen > _MAX_MODELS:
        selection = replace(selection, costliest=_MAX_MODELS)
    comparison = compare(store, selection, run)
    rows = comparison.rows
    by_cost = sorted(rows, key=lambda row: (row is not comparison.baseline, -row["known_flops"]))
    candidates = rows if selection.names or len(rows) <= max_detailed else by_cost
    detailed = [row for row in candidates if row["node_count"] <= _MAX_NODES_IN_DETAIL][:max_detailed]
    anchors = {row["model"]: f"model-{number}" for number, row in enumerate(detailed)}

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
    )
    environment.filters["breakable"] = _breakable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        version=__version__,
        comparison=comparison,
        left_out=chosen - len(rows),
        totals=totals_table(comparison, anchors),
        front=front_blocks(front) if front else [],
        searched=searched(store, selection, comparison),
        recipes={name: recipe_notes(store, [name]) for name in anchors},
        charts=list(charts(store, selection, [row["model"] for row in by_cost], device)),
        diff=list(diff_blocks(store, rows[0]["model"], rows[1]["model"])) if len(rows) == 2 else [],
        models=[
            (row["model"], anchors[row["model"]], facts_of(row), list(model_blocks(store, row))) for row in detailed
        ],
        is_by_cost=candidates is by_cost,
        style=Markup(_text_of("theme.css") + _text_of("page.css")),
        plotly=Markup(get_plotlyjs()),
        # A page that is one file cannot import, so its modules become one.
        script=Markup(re.sub(r"(?m)^import .*\n", "", "".join(map(_text_of, _MODULES)))),
    )


def _text_of(name: str) -> str:
    return (_HERE / name).read_text("utf-8")


def _breakable(name: str) -> Markup:
    """A long name may wrap after each of its parts."""
    return Markup("<wbr>").join(re.split(r"(?<=[_./@])", printable(name)))


def _visible(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
