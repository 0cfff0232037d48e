"""The section about one model."""

from collections.abc import Iterator
from dataclasses import replace

from graphstore.db.spelling import sql_text
from graphstore.report.format import CRITICAL, bytes_text, count_text, family_color, translucent
from graphstore.report.html.blocks import ACCENT, Block, chart_text, hover, table_of, text_table
from graphstore.report.html.rankings import costliest, counted_cost, live_at_peak
from graphstore.report.selection import Record, records
from graphstore.store import Store

_MAX_TILES = 1200
_MAX_POINTS = 800
_MAX_ROWS = 8
# Half the width of the peak's dot, as a share of the chart's.
_DOT_SHARE = 0.02

# Level by level, so that the limit drops the finest detail. Level 0 is the whole model. A long list of blocks, whose
# tiles would be too small to show anything, is one tile named *.
_MODULES = """\
WITH named AS (
  SELECT coalesce(string_split(nullif(module, ''), '.')[:32], []) AS names, family, sum(flops) AS flops
  FROM nodes WHERE model = {} AND flops > 0 GROUP BY ALL),
long_lists AS (
  SELECT coalesce(list(DISTINCT owner), []) AS owners FROM (
    SELECT names[:place - 1] AS owner FROM (SELECT names, generate_subscripts(names, 1) AS place FROM named)
    WHERE names[place] SIMILAR TO '[0-9]+' GROUP BY owner HAVING count(DISTINCT names[place]) > 20)),
own AS (
  SELECT list_transform(names, lambda name, place: if(list_contains(owners, names[:place - 1]), '*', name)) AS path,
         family, flops FROM named, long_lists),
within AS (
  SELECT path[:level] AS prefix, family, sum(flops) AS flops
  FROM (SELECT *, unnest(range(len(path) + 1)) AS level FROM own) GROUP BY ALL)
SELECT array_to_string(prefix, '.') AS module, len(prefix) AS level, sum(flops) AS known_flops,
       known_flops / (SELECT sum(flops) FROM own) AS share, arg_max(family, (flops, family)) AS main_family
FROM within GROUP BY prefix ORDER BY level, known_flops DESC, module LIMIT {}"""
# The greatest of each run of steps, so that the peak survives.
_LIVE = """\
SELECT step, node_id, name, known_live_bytes, bool_and(live_bytes IS NOT NULL) OVER () AS is_exact
FROM live_bytes({})
QUALIFY row_number() OVER (PARTITION BY step // {} ORDER BY known_live_bytes DESC, step) = 1
ORDER BY step"""
_PATH = """\
FROM (
  SELECT node_id, name, step, op, flops, count(*) OVER () AS path_nodes, max(cumulative) OVER () AS path_flops
  FROM critical_path({}) ORDER BY flops DESC NULLS LAST, step LIMIT {})
ORDER BY step"""


def model_blocks(store: Store, summary: Record) -> Iterator[Block]:
    yield from assumptions(summary)
    yield _treemap(store, summary)
    yield from memory_blocks(store, summary)
    yield costliest(store, summary["model"], counted_cost(summary["model"], "flops"), has_shapes=True)
    yield replace(_critical_path(store, summary), is_wide=True)
    yield from unknowns(store, summary["model"])


def assumptions(summary: Record) -> Iterator[Block]:
    if sentences := summary["assumptions"]:
        sql = f"SELECT unnest(assumptions) AS assumption FROM model_summary WHERE model = {sql_text(summary['model'])}"
        table = text_table(["assumption"], ([sentence] for sentence in sentences))
        yield Block("Assumptions", sql, "The file does not settle these.", table=table, is_wide=True)


def unknowns(store: Store, model: str) -> Iterator[Block]:
    if causes := records(store, sql := f"FROM unknown_costs({sql_text(model)})"):
        note = f"The first {_MAX_ROWS} of {len(causes)} causes." if len(causes) > _MAX_ROWS else ""
        table = table_of(causes[:_MAX_ROWS], {"unknown_reason": "cause", "node_count": None}, "first_node_id")
        yield Block("What is unknown", sql, note, table=table, is_wide=True)


def memory_blocks(store: Store, summary: Record) -> Iterator[Block]:
    yield (over_time := _live_memory(store, summary))
    if over_time.figures:
        yield live_at_peak(store, summary["model"])


def _treemap(store: Store, summary: Record) -> Block:
    modules = records(store, sql := _MODULES.format(sql_text(summary["model"]), _MAX_TILES))
    if not modules:
        return Block("Cost by module", sql, "No FLOPs are known.")
    # A module that has all of its parent's cost shares the parent's tile.
    tiles: list[Record] = [modules[0] | {"label": summary["model"], "parent": "", "own": modules[0]["known_flops"]}]
    places = {(0, ""): 0}
    for module in modules[1:]:
        above, _, name = module["module"].rpartition(".")
        place = places[module["level"] - 1, above]
        if module["known_flops"] == tiles[place]["known_flops"]:
            if place:
                tiles[place]["label"] += f".{name}"
        else:
            tiles[place]["own"] -= module["known_flops"]
            tiles.append(module | {"label": name, "parent": str(place), "own": module["known_flops"]})
            place = len(tiles) - 1
        places[module["level"], module["module"]] = place
    trace = {
        "type": "treemap", "branchvalues": "remainder", "maxdepth": 4, "hoverinfo": "text", "textinfo": "label+text",
        "ids": list(map(str, range(len(tiles)))),
        "labels": [chart_text(tile["label"]) for tile in tiles],
        "parents": [tile["parent"] for tile in tiles],
        "values": [float(tile["own"]) for tile in tiles],
        "text": [f"{tile['share']:.1%}" for tile in tiles],
        "hovertext": [
            hover(t["module"] or t["label"], f"{count_text(t['known_flops'])} FLOPs, mostly {t['main_family']}")
            for t in tiles
        ],
        "marker": {
            "colors": [translucent(family_color(tile["main_family"]), 0.2) for tile in tiles],
            "pad": {"t": 18, "l": 2, "r": 2, "b": 2}, "line": {"width": 0},
        },
        "textfont": {"size": 11}, "tiling": {"pad": 2},
    }  # fmt: skip
    note = f"Area is {('known ' if summary['unknown_nodes'] else '')}FLOPs; colour is the main family. Click to zoom."
    if any("*" in module["module"].split(".") for module in modules):
        note += " * is all the blocks of a list."
    note = note if len(modules) > 1 else "The file names no modules."
    return Block("Cost by module", sql, note, {"": {"data": [trace], "layout": {"margin": dict.fromkeys("tlrb", 4)}}})


def _live_memory(store: Store, summary: Record) -> Block:
    stride = summary["node_count"] // _MAX_POINTS + 1
    points = records(store, sql := _LIVE.format(sql_text(summary["model"]), stride))
    if not any(step["known_live_bytes"] for step in points):
        return Block("Live memory", sql, "No sizes of activations are known.")
    peak = max(points, key=lambda step: step["known_live_bytes"])
    power = min((peak["known_live_bytes"].bit_length() - 1) // 10, 4)
    top = peak["known_live_bytes"] / 1024**power
    is_exact = peak["is_exact"]
    # The steps under the dot are too close together to point at, so all stand for the peak.
    meant = [peak if abs(step["step"] - peak["step"]) <= _DOT_SHARE * points[-1]["step"] else step for step in points]
    line = {
        "type": "scatter", "mode": "lines", "fill": "tozeroy", "hoverinfo": "text",
        "fillcolor": translucent(ACCENT, 0.2), "meta": {"nodes": [step["node_id"] for step in meant]},
        "x": [step["step"] for step in points],
        "y": [round(step["known_live_bytes"] / 1024**power, 3) for step in points],
        "hovertext": [hover(step["name"], bytes_text(step["known_live_bytes"])) for step in meant],
        "line": {"color": ACCENT, "width": 1, "shape": "hvh"},
    }  # fmt: skip
    label = f"peak {'' if is_exact else '≥ '}{bytes_text(peak['known_live_bytes'])}"
    mark = {
        "type": "scatter", "mode": "markers+text", "hoverinfo": "skip", "cliponaxis": False, "text": [label],
        "x": [peak["step"]], "y": [top],
        "textposition": "top right" if peak["step"] < summary["node_count"] / 2 else "top left",
        "marker": {"color": CRITICAL, "size": 8}, "textfont": {"color": CRITICAL},
    }  # fmt: skip
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    layout = {
        "xaxis": {"title": {"text": "step"}},
        "hovermode": "x",
        "yaxis": {"title": {"text": unit}, "range": [0, top * 1.15]},
    }
    note = "Activations along the schedule. "
    note += f"The peak is at {peak['name']}." if is_exact else "Some sizes are unknown, so this is a lower bound."
    return Block("Live memory", sql, note, {"": {"data": [line, mark], "layout": layout | {"showlegend": False}}})


def _critical_path(store: Store, summary: Record) -> Block:
    steps = records(store, sql := _PATH.format(sql_text(summary["model"]), _MAX_ROWS))
    if not steps:
        return Block("Critical path", sql, "The model has no nodes.")
    note = f"{steps[0]['path_nodes']:,} of {summary['node_count']:,} nodes must run one after another"
    if summary["flops"]:
        note += f", with {steps[0]['path_flops'] / summary['flops']:.1%} of the FLOPs"
    note += (", by the FLOPs that are known" if summary["flops"] is None else "") + ". Its costliest steps:"
    table = table_of(steps, {"name": "node", "step": None, "op": None, "flops": None})
    return Block("Critical path", sql, note, table=table)
