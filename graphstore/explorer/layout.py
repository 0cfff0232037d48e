"""Where the boxes, frames and arrows of a picture go, by Graphviz."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate

from graphstore.errors import GraphstoreError
from graphstore.report.graphviz import run_graphviz
from graphstore.report.selection import Record

FOLD_SOME = "Go back, and fold some parts first"
_POINTS_PER_INCH = 72
# Graphviz gives an arrow a place in each row that it passes, and slows sharply past this many.
_MAX_PASSED_ROWS = 150
_ALWAYS_ROUTED_ROWS = 3
# Bending arrows around boxes can take minutes in a tangled picture, which then gets straight ones.
_CURVING_SECONDS = 3
_TANGLED_ARROWS = 150
_STRAIGHT = "splines=line; mclimit=0.2; nslimit=2;"


def _routed(arrows: list[Record]) -> list[Record]:
    """All but the longest, such as those from a forward pass to the backward. Each box keeps its shortest way out."""
    shortest = {arrow["source"]: arrow for arrow in sorted(arrows, key=lambda arrow: -arrow["passed_rows"])}
    totals = accumulate(lengths := sorted(arrow["passed_rows"] for arrow in arrows))
    longest = max([_ALWAYS_ROUTED_ROWS, *(rows for rows, total in zip(lengths, totals) if total <= _MAX_PASSED_ROWS)])
    return [arrow for arrow in arrows if arrow["passed_rows"] <= longest or shortest[arrow["source"]] is arrow]


def _arc(source: Record, target: Record) -> Record:
    """From side to side, behind whatever lies between."""
    (x1, y1), (x2, y2) = ((box["x"] + box["width"], box["y"] + box["height"] / 2) for box in (source, target))
    bulge = max(x1, x2) + 40 + abs(y2 - y1) / 12
    return {"curve": [(x1, y1), (bulge, y1), (bulge, y2), (x2 + 6, y2)], "tip": (x2, y2), "is_far": True}


def _space(width: float, height: int) -> str:
    """A label that only keeps room, since the browser sets the text. So no model's text reaches Graphviz."""
    return f'<<TABLE BORDER="0" FIXEDSIZE="TRUE" WIDTH="{width:.0f}" HEIGHT="{height}"><TR><TD></TD></TR></TABLE>>'


def _dot(boxes: list[Record], frames: list[Record], arrows: list[Record]) -> str:
    inside = defaultdict(list)
    for item in boxes + frames:
        inside[item["parent"]].append(item)

    def statements(parent: str | None) -> Iterator[str]:
        for item in inside[parent]:
            if "label_width" in item:
                yield f'subgraph "cluster{item["key"]}" {{ label={_space(item["label_width"], 12)}; labeljust=l;'
                yield from statements(item["key"])
                yield "}"
            else:
                width, height = (item[side] / _POINTS_PER_INCH for side in ("width", "height"))
                yield f'"{item["key"]}" [width={width:.3f}, height={height:.3f}];'

    edges = [
        f'"{arrow["source"]}" -> "{arrow["target"]}" [id={place}, label={_space(len(arrow["label"]) * 6.2 + 14, 10)}];'
        for place, arrow in enumerate(arrows)
    ]
    settings = 'ranksep=0.14; nodesep=0.22; newrank=true; node [shape=box, fixedsize=true, label=""];'
    return "\n".join(["digraph {", settings, "edge [arrowsize=0.55];", *statements(None), *edges, "}"])


@lru_cache(maxsize=32)
def _layout(dot: str, is_tangled: bool, seconds: float) -> Record:
    if not is_tangled:
        with suppress(GraphstoreError):
            return json.loads(run_graphviz(dot, "json0", _CURVING_SECONDS, ""))
    return json.loads(run_graphviz(dot.replace("{", "{" + _STRAIGHT, 1), "json0", seconds, FOLD_SOME))


def laid_out(boxes: list[Record], frames: list[Record], arrows: list[Record], seconds: float) -> Record:
    routed = _routed(arrows)
    layout = _layout(_dot(boxes, frames, routed), len(routed) > max(_TANGLED_ARROWS, 1.7 * len(boxes)), seconds)
    _, _, width, height = map(float, layout["bb"].split(","))

    def points(text: str) -> list[tuple[float, float]]:
        """Graphviz counts upwards."""
        numbers = list(map(float, re.split("[ ,]", text.removeprefix("e,"))))
        return [(x, round(height - y, 2)) for x, y in zip(numbers[::2], numbers[1::2])]

    placed = {item["name"]: item for item in layout.get("objects", ())}
    for box in boxes:
        ((x, y),) = points(placed[box["key"]]["pos"])
        box |= {"x": x - box["width"] / 2, "y": y - box["height"] / 2}
    for frame in frames:
        (left, bottom), (right, top) = points(placed[f"cluster{frame['key']}"]["bb"])
        frame |= {"x": left, "y": top, "width": right - left, "height": bottom - top}
    for edge in (edge for edge in layout.get("edges", ()) if "pos" in edge):
        tip, *curve = points(edge["pos"])
        routed[int(edge["id"])] |= {"curve": curve, "tip": tip, "label_at": points(edge["lp"])[0]}
    by_key = {box["key"]: box for box in boxes}
    for arrow in (arrow for arrow in arrows if "curve" not in arrow):
        arrow |= _arc(by_key[arrow["source"]], by_key[arrow["target"]])
    return {"width": width, "height": height, "boxes": boxes, "frames": frames, "arrows": arrows}
