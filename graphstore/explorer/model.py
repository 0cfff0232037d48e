"""The answers about one model: its totals and its graph."""

import re
from collections.abc import Callable

import numpy as np

from graphstore.db.spelling import sql_text
from graphstore.explorer.folding import Part, fold
from graphstore.explorer.outline import Numbers, Outline
from graphstore.explorer.picture import Measure, picture_of
from graphstore.explorer.reader import Reader
from graphstore.explorer.scene import USUAL_ROOM, Scene, first_view, path_to
from graphstore.explorer.state import State, block_json, cell_json, whole_number
from graphstore.explorer.viewed import COLORS, Viewed, viewing
from graphstore.report.format import bytes_text, count_text, time_text
from graphstore.report.html import detail
from graphstore.report.html.roofline import devices_of
from graphstore.report.html.totals import fact_cells
from graphstore.report.selection import Record, records


def _flops_text(flops: float) -> str:
    text = count_text(flops)
    return f"{text}FLOPs" if text[-1].isalpha() else f"{text} FLOPs"


_AMOUNT_TEXTS: dict[str, Callable[[float], str]] = {
    "flops": _flops_text,
    "memory_bytes": bytes_text,
    "params": lambda params: f"{count_text(params)} params",
    "predicted": lambda microseconds: f"~{time_text(microseconds)}",
}


def overview(file: Reader, state: State) -> Record:
    with viewing(file, state) as viewed:
        store, summary = viewed.store, viewed.summary
        unbound = records(store, f"SELECT unknown_reason FROM unknown_costs({viewed.literal})")
        is_offered = {"measured": viewed.is_profiled(), "predicted": bool(viewed.calibrated)}
        about: Record = {name: summary[name] for name in ("model", "base_model", "recipe", "tags")}
        about |= {
            "facts": {label: cell_json(cell) for label, cell in fact_cells(summary).items()},
            "dims": {dim: str(size) for dim, size in summary["standard_dims"].items()},
            "colors": {color: label for color, label in COLORS.items() if is_offered.get(color, True)},
            "color": viewed.color,
            "devices": list(devices_of(store)),
            "runs": list(viewed.calibrated),
            "has_own_run": any(known.is_measured for known in viewed.calibrated.values()),
            "notes": list(map(block_json, [*detail.unknowns(store, viewed.model), *detail.assumptions(summary)])),
        }
        # The reason for an unknown cost names each size that is still open.
        offered = [dim for row in unbound for dim in re.findall(r"--dim (\S+)=SIZE", row["unknown_reason"])]
        about["dims"] |= {dim: "" for dim in offered if dim not in summary["dims"] and dim not in about["dims"]}
        variants = records(file, f"SELECT model FROM models WHERE base_model = {viewed.literal} ORDER BY model")
    return about | {"variants": [row["model"] for row in variants]}


def graph(file: Reader, state: State) -> Record:
    with viewing(file, state) as viewed:
        store, model_id = viewed.store, viewed.summary["model_id"]

        def folded() -> tuple[Outline, list[Part]]:
            return (outline := Outline(store, model_id)), fold(outline)

        outline, top = file.source.kept(("graph", viewed.model, *state.texts("dim")), folded)
        measure = _measure(viewed, outline)
        marked = _marked(viewed, outline, measure)
        positions = outline.position_of[[] if marked is None else marked]
        scene = Scene(outline, top, _opened(viewed, outline, top, positions))
        picture = picture_of(store, model_id, scene, measure, file.source.timeout)
    counts = scene.shown_sums(np.bincount(positions, minlength=len(outline)))
    for box, count in zip(picture["boxes"], counts):
        box["marked"] = int(count)
    selected = None if viewed.node_id is None else scene.boxes[scene.box_at[outline.position_of[viewed.node_id]]]
    tokens = (f"{key}:{copy}" if key.startswith("r") else key for key, copy in scene.opened.items())
    return picture | {
        "open": " ".join(tokens),
        "selected": selected and selected.part.key,
        "marked": None if marked is None else len(marked),
        "marked_elsewhere": len(positions) - int(counts.sum()),
        "measure": COLORS[viewed.color],
    }


def _opened(viewed: Viewed, outline: Outline, top: list[Part], marked: Numbers) -> dict[str, int]:
    """A repeat whose copy the URL leaves open shows the first that has a highlight."""
    state, chosen = viewed.state, {}
    if state.texts("open"):
        tokens = [token.partition(":") for token in state.text("open").split()]
        opened = {key: 0 for key, _, _ in tokens}
        chosen = {key: whole_number("a copy", copy) for key, _, copy in tokens if copy}
    else:
        room = (state.number("width") or USUAL_ROOM[0], state.number("height") or USUAL_ROOM[1])
        opened = first_view(outline, top, room)
    if len(marked):
        opened |= {key: copy for key, copy in path_to(top, int(marked.min())).items() if key in opened}
    if viewed.node_id is not None:
        chosen |= path_to(top, int(outline.position_of[viewed.node_id]))
    return opened | chosen


def _measure(viewed: Viewed, outline: Outline) -> Measure:
    amounts = viewed.cost(viewed.color).sql
    query = f"SELECT node_id, coalesce(amount, 0)::DOUBLE AS known, amount IS NULL AS unknown FROM ({amounts})"
    key = (query, *viewed.state.texts("dim"))
    columns = viewed.file.source.kept(key, lambda: viewed.store.sql(query).to_numpy())
    positions = outline.position_of[columns["node_id"]]
    known, unknown = (np.bincount(positions, columns[name], len(outline)) for name in ("known", "unknown"))
    return Measure(known, unknown, _AMOUNT_TEXTS.get(viewed.color, time_text))


def _marked(viewed: Viewed, outline: Outline, measure: Measure) -> Numbers | None:
    """The nodes to highlight, if any were asked for."""
    state = viewed.state
    mark = state.choice("mark", ("ancestors", "descendants", "critical", "none"), "none")
    if mark == "critical" and viewed.color in ("roofline", "predicted"):
        return outline.longest_path(measure.known)
    if mark == "critical":
        source = f"critical_path({viewed.literal}, '{'time' if viewed.color == 'measured' else viewed.color}')"
    elif mark != "none" and viewed.node_id is not None:
        source = f"{mark}({viewed.literal}, {viewed.node_id})"
    elif text := state.text("find"):
        source = f"find_nodes({viewed.literal}, {sql_text(text)})"
    elif state.texts("nodes"):
        ids = {whole_number("a node's id", text) for text in state.text("nodes").split()}
        return np.array([node_id for node_id in ids if node_id < viewed.summary["node_count"]], int)
    else:
        return None
    return viewed.store.sql(f"SELECT node_id FROM {source}").to_numpy()["node_id"]
