"""A scene as the browser draws it: labelled boxes, frames and arrows, laid out by Graphviz."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphstore.errors import GraphstoreError
from graphstore.explorer.layout import FOLD_SOME, laid_out
from graphstore.explorer.outline import OUTSIDE, Numbers, Outline
from graphstore.explorer.scene import Scene, Shown
from graphstore.report.format import family_color, printable, shape_text
from graphstore.report.html.blocks import counted
from graphstore.report.selection import Record, records
from graphstore.store import Store

_MAX_BOXES = 1200
_MAX_PORTS = 8
_MAX_OPS = 3
_LONGEST_LABEL = 38
# In pixels, to match graph.css. Graphviz takes them as points.
_TITLE_LETTER, _SMALL_LETTER = 7.9, 6.2
_BOX_HEIGHT, _PORT_HEIGHT = 38, 22


class Measure(NamedTuple):
    """By position. An unknown amount counts as 0 in `known`."""

    known: Numbers
    unknown: Numbers
    text: Callable[[float], str]

    def text_of(self, start: int, end: int) -> str:
        amount = float(self.known[start:end].sum())
        if self.unknown[start:end].any():
            return f"≥ {self.text(amount)}" if amount else "unknown"
        return self.text(amount) if amount else ""


def picture_of(store: Store, model_id: int, scene: Scene, measure: Measure, seconds: float) -> Record:
    if len(scene.boxes) > _MAX_BOXES:
        raise GraphstoreError(f"that would draw more than {_MAX_BOXES:,} boxes. {FOLD_SOME}")
    amounts, unknowns = scene.sums(measure.known), scene.sums(measure.unknown)
    boxes = [_box(scene.outline, shown, measure) for shown in scene.boxes]
    most, total = amounts.max(initial=0) or 1, amounts.sum()
    for box, amount, unknown in zip(boxes, amounts, unknowns):
        box |= {"heat": (amount / most) ** 0.5, "is_unknown": bool(unknown)}
        box["share"] = _share_text(amount / total) if amount and not unknowns.any() else ""
        lengths = len(box["title"]) * _TITLE_LETTER + 44, len(box["detail"] + box["share"]) * _SMALL_LETTER + 36
        box |= {"width": round(max(110, *lengths)), "height": _BOX_HEIGHT}
    frames = [_frame(scene, shown) for shown in scene.frames]
    ports, arrows = _arrows(store, model_id, scene)
    return laid_out(boxes + ports, frames, arrows, seconds)


def _share_text(share: float) -> str:
    if share < 0.001 or 0.995 <= share < 1:
        return "<0.1%" if share < 0.001 else ">99%"
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"


def _short(text: str) -> str:
    text, half = printable(text), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"


def _module_name(outline: Outline, shown: Shown) -> str:
    part = shown.part
    path, first = outline.paths[part.start + shown.shift], part.first_level
    # A bare number says too little.
    while 0 < first < part.last_level and path[first].isdigit():
        first -= 1
    return ".".join(path[first : part.last_level])


def _title(outline: Outline, shown: Shown) -> str:
    part, start = shown.part, shown.part.start + shown.shift
    if part.kind == "node":
        return outline.ops[start]
    if part.kind == "kernel":
        positions = range(start, start + part.size)
        ops = [outline.ops[at] for at in positions if outline.flops[at]] or outline.ops[start : start + part.size]
        return " + ".join(ops[:_MAX_OPS] + (["…"] if len(ops) > _MAX_OPS else []))
    if name := _module_name(outline, shown):
        if part.copies == 1 or not (number := re.search(r"\d+$", name)):
            return name
        last = _module_name(outline, shown._replace(shift=shown.shift + (part.copies - 1) * part.size))
        return f"{name}–{last.removeprefix(name[: number.start()])}"
    # Its first and last modules, if most of it lies in modules, and otherwise its costliest operators.
    named = [member for member in part.members if member.last_level > member.first_level]
    if 2 * sum(member.end - member.start for member in named) > part.size:
        ends = (_module_name(outline, shown._replace(part=member)) for member in (named[0], named[-1]))
        return " … ".join(dict.fromkeys(ends))
    counts, flops = Counter(ops := outline.ops[start : start + part.size]), defaultdict[str, float](float)
    for op, amount in zip(ops, outline.flops[start : start + part.size].tolist()):
        flops[op] += amount
    first = sorted(counts, key=lambda op: (-flops[op], -counts[op]))[:2]
    return ", ".join(op if counts[op] == 1 else f"{counts[op]:,} {op}" for op in first) + (
        ", …" if len(counts) > 2 else ""
    )


def _box(outline: Outline, shown: Shown, measure: Measure) -> Record:
    part, title = shown.part, _title(outline, shown)
    start, end = part.start + shown.shift, part.end + shown.shift
    kernel_count = len(set(outline.kernels[start:end]) - {-1})
    if part.kind in ("node", "kernel"):
        what = _module_name(outline, shown)
    else:
        count, noun = (kernel_count, "kernel") if kernel_count else (end - start, "node")
        what = counted(count, noun)
    return {
        "key": part.key,
        "kind": part.kind,
        "parent": shown.parent,
        "title": _short(title) + (f" ×{part.copies:,}" if part.copies > 1 else ""),
        "detail": " · ".join(filter(None, [_short(what), measure.text_of(start, end)])),
        "tooltip": printable(".".join(outline.paths[start][: part.last_level]) or title),
        "color": family_color(outline.families[start + int(np.argmax(outline.flops[start:end]))]),
        "node_id": int(outline.node_ids[start]) if part.kind == "node" else None,
        "kernel_id": outline.kernels[start] if part.kind == "kernel" else None,
        "is_kernel": part.kind in ("node", "kernel") and kernel_count == 1 and not (shown.parent or "").startswith("k"),
    }


def _frame(scene: Scene, shown: Shown) -> Record:
    part, outline = shown.part, scene.outline
    if part.kind == "kernel":
        title = f"kernel {outline.kernels[part.start + shown.shift]}"
    else:
        title = _short(_module_name(outline, shown) or ("block" if part.copies > 1 else _title(outline, shown)))
    place = f"{scene.opened[part.key] + 1:,} of {part.copies:,}" if part.copies > 1 else ""
    width = round((len(title) + len(place)) * _TITLE_LETTER + (84 if place else 24))
    about = {"title": title, "copy": scene.opened[part.key], "copies": part.copies, "counted": place}
    return {"key": part.key, "kind": part.kind, "parent": shown.parent, "label_width": width} | about


def _arrows(store: Store, model_id: int, scene: Scene) -> tuple[list[Record], list[Record]]:
    """Also the boxes of the inputs and outputs. Those that differ only by a number, such as a cache's, share one."""
    edges, rows = list(scene.arrows()), scene.rows()
    query = "SELECT tensor_id, name, shape FROM tensors WHERE model_id = {} AND tensor_id IN (SELECT unnest({}::INT[]))"
    tensors = {row["tensor_id"]: row for row in records(store, query.format(model_id, [edge[2] for edge in edges]))}
    names: dict[str, dict[str, set[str]]] = {"input": defaultdict(set), "output": defaultdict(set)}
    for source, target, tensor_id in sorted(edges, key=lambda edge: edge[2]):
        if OUTSIDE in (source, target):
            name = tensors[tensor_id]["name"]
            names["input" if source == OUTSIDE else "output"][re.sub(r"\d+", "*", name)].add(name)
    for kind, known in names.items():
        if len(known) > _MAX_PORTS:
            names[kind] = {f"{kind}s": set().union(*known.values())}
    port_keys = {
        (kind, name): f"{kind}{number}"
        for kind, known in names.items()
        for number, members in enumerate(known.values())
        for name in members
    }

    arrows: dict[tuple[str, str], Record] = {}
    # An input lies just above its first reader, and an output just below its last writer.
    port_rows: dict[str, int] = {}
    for source, target, tensor_id in sorted(edges, key=lambda e: rows[e[1]] if e[0] == OUTSIDE else -rows[e[0]]):
        name, label = tensors[tensor_id]["name"], _short(shape_text(tensors[tensor_id]["shape"]).replace("x", "×"))
        tail = port_keys["input", name] if source == OUTSIDE else scene.boxes[source].part.key
        head = port_keys["output", name] if target == OUTSIDE else scene.boxes[target].part.key
        above = port_rows.setdefault(tail, rows[target] - 1) if source == OUTSIDE else rows[source]
        below = port_rows.setdefault(head, rows[source] + 1) if target == OUTSIDE else rows[target]
        about = {"label": label, "tooltip": f"{printable(name)}: {label}", "passed_rows": max(0, below - above - 1)}
        arrows.setdefault((tail, head), {"source": tail, "target": head} | about)
    ports = []
    for kind, known in names.items():
        for number, (stem, members) in enumerate(known.items()):
            title = _short(min(members)) if len(members) == 1 else f"{_short(stem)} ×{len(members):,}"
            size = {"width": round(len(title) * _SMALL_LETTER + 24), "height": _PORT_HEIGHT}
            ports.append({"key": f"{kind}{number}", "kind": "port", "parent": None, "title": title} | size)
    return ports, list(reversed(arrows.values()))
