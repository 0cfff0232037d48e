"""How matched nodes differ, and the three tables of a diff."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from graphstore.db.result import COUNT, ID, SHAPE, TEXT, Result, result_of
from graphstore.diff.match import crossed_slots
from graphstore.diff.sides import Side, Value, Vertex
from graphstore.metrics import HEADLINES, TOTALS, exact_sum, totals_of

_MAX_SHOWN_VALUES = 8

_KINDS = ("added", "removed", "changed")


class Change(NamedTuple):
    before: Vertex | None
    after: Vertex | None
    # For a changed node: what differs (op, attributes, shape, dtype, constant, wiring), and how.
    differences: dict[str, str]

    @property
    def kind(self) -> str:
        return "changed" if self.before and self.after else "removed" if self.before else "added"

    @property
    def latest(self) -> Vertex:
        return self.after or self.before  # type: ignore[return-value]


def node_changes(sides: tuple[list[Vertex], list[Vertex]]) -> list[Change]:
    """In the order of the second model, with each removed node after the last pair that came before it."""
    old, new = sides
    removed_after: dict[Vertex | None, list[Change]] = {}
    previous = None
    for vertex in old:
        if vertex.partner:
            previous = vertex.partner
        elif vertex.node_id is not None:
            removed_after.setdefault(previous, []).append(Change(vertex, None, {}))
    changes = removed_after.get(None, [])
    for vertex in new:
        if vertex.node_id is None:
            pass
        elif not vertex.partner:
            changes.append(Change(None, vertex, {}))
        elif differences := _differences(vertex.partner, vertex):
            changes.append(Change(vertex.partner, vertex, differences))
        changes += removed_after.get(vertex, ())
    return changes


def _differences(before: Vertex, after: Vertex) -> dict[str, str]:
    found: dict[str, list[str]] = {}
    if before.label != after.label:
        for aspect, text in (*_own_differences(before, after), *_operand_differences(before, after)):
            found.setdefault(aspect, []).append(text)
    for text in _wiring_differences(before, after):
        found.setdefault("wiring", []).append(text)
    return {aspect: ", ".join(texts) for aspect, texts in found.items()}


def _own_differences(before: Vertex, after: Vertex) -> Iterator[tuple[str, str]]:
    if before.op_type != after.op_type:
        yield "op", f"{before.op_type} → {after.op_type}"
    elif before.domain != after.domain:
        yield "op", f"domain {before.domain or 'ai.onnx'} → {after.domain or 'ai.onnx'}"
    if before.attributes != after.attributes:
        old, new = json.loads(before.attributes), json.loads(after.attributes)
        # That another operator has other attributes is no news.
        names = old.keys() | new.keys() if before.op_type == after.op_type else old.keys() & new.keys()
        for name in sorted(names):
            if old.get(name) != new.get(name):
                yield "attributes", f"{name} {_attribute_text(old.get(name))} → {_attribute_text(new.get(name))}"
    if before.branch != after.branch:
        yield "wiring", f"in {before.branch or 'the main graph'} → {after.branch or 'the main graph'}"


def _operand_differences(before: Vertex, after: Vertex) -> Iterator[tuple[str, str]]:
    for side, olds, news in (("output", before.writes, after.writes), ("input", before.reads, after.reads)):
        if side == "input" and len(olds) == 2 and olds != news and olds == news[::-1]:
            yield "wiring", "inputs swapped"
            continue
        for slot in range(max(len(olds), len(news))):
            old, new = (values[slot] if slot < len(values) else None for values in (olds, news))
            where = side if max(len(olds), len(news)) == 1 else f"{side} {slot}"
            if old is None or new is None:
                if old is not new:
                    yield "wiring", f"{where} {'added' if old is None else 'dropped'}"
                continue
            if old.shape != new.shape:
                yield "shape", f"{where} {_shape_text(old)} → {_shape_text(new)}"
            if old.dtype != new.dtype:
                yield "dtype", f"{where} {old.dtype or '?'} → {new.dtype or '?'}"
            if side == "input" and _source_tells(before.sources[slot], after.sources[slot]):
                continue
            if old.is_stored != new.is_stored:
                yield "wiring", f"{where} {'stored → computed' if old.is_stored else 'computed → stored'}"
            elif old.constant != new.constant and old.constant is not None and new.constant is not None:
                yield "constant", f"{where} {_constant_text(old)} → {_constant_text(new)}"


def _source_tells(old: Vertex | None, new: Vertex | None) -> bool:
    """The difference in an operand has a row of its own: that of the node that writes it."""
    if old and new and old.partner is new:
        return True
    return any(v and v.node_id is not None and not v.partner and not v.is_literal for v in (old, new))


def _wiring_differences(before: Vertex, after: Vertex) -> Iterator[str]:
    for slot in crossed_slots(before, after):
        yield f"input {slot} from {_source_text(before, slot)} → {_source_text(after, slot)}"
    for vertex, verb in ((before, "no longer"), (after, "now")):
        for reader, _ in vertex.readers:
            if reader.node_id is None and (not reader.partner or list(crossed_slots(reader, reader.partner))):
                yield f"{verb} gives the model's output {reader.name}"


def _source_text(vertex: Vertex, slot: int) -> str:
    source = vertex.sources[slot]
    assert source is not None
    return f"{source.name}:{vertex.source_slots[slot]}" if len(source.writes) > 1 else source.name


def _attribute_text(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text if len(text) <= 60 else text[:59] + "…"


def _shape_text(value: Value) -> str:
    if value.shape is None:
        return "?"
    return "x".join("?" if size is None else str(size) for size in value.shape) or "scalar"


def _constant_text(value: Value) -> str:
    data = value.constant or b""
    try:
        numbers = [str(number) for number in np.frombuffer(data, value.dtype or "uint8")]
    except (TypeError, ValueError):  # a type that numpy lacks
        numbers = [f"0x{byte:02x}" for byte in data]
    text = ",".join(numbers[:_MAX_SHOWN_VALUES]) + (",…" if len(numbers) > _MAX_SHOWN_VALUES else "")
    return text if value.shape == () else f"[{text}]"


def totals_table(old: Mapping[str, Any], new: Mapping[str, Any]) -> Result:
    rows = []
    for measure in HEADLINES + (totals_of("bound") if old["unknown_nodes"] or new["unknown_nodes"] else ()):
        before, after = old[measure], new[measure]
        if TOTALS[measure].is_optional and before is None and after is None:
            continue
        # The gap between two lower bounds says nothing about the gap between the totals.
        is_comparable = before is not None and after is not None and not measure.startswith("known_")
        difference = after - before if is_comparable else None
        rows.append((measure, before, after, difference, after / before if is_comparable and before else None))
    return result_of(rows, measure=TEXT, before=COUNT, after=COUNT, difference=COUNT, ratio=pa.float64())


def ops_table(old: Side, new: Side, changes: list[Change]) -> Result:
    """A node whose operator was swapped counts as changed under both."""
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for change in changes:
        for key in {(vertex.op, vertex.op_type) for vertex in (change.before, change.after) if vertex}:
            counts[key][change.kind] += 1
    old_flops, new_flops = _flops_by_op(old), _flops_by_op(new)
    rows: list[tuple[Any, ...]] = []
    for key in old_flops.keys() | new_flops.keys():
        before, after = old_flops.get(key, []), new_flops.get(key, [])
        if key in counts or exact_sum(before) != exact_sum(after):
            kinds = [counts[key][kind] for kind in _KINDS]
            rows.append((*key, len(before), len(after), *kinds, exact_sum(before), exact_sum(after)))
    rows.sort(key=lambda row: (-abs((row[-1] or 0) - (row[-2] or 0)), -sum(row[4:7]), row[:2]))
    counted = dict.fromkeys(("before_nodes", "after_nodes", *_KINDS), ID)
    return result_of(rows, op=TEXT, op_type=TEXT, **counted, before_flops=COUNT, after_flops=COUNT)


def nodes_table(changes: list[Change]) -> Result:
    paired = {"node_id": ID, "name": TEXT, "op_type": TEXT, "output_shapes": pa.list_(SHAPE), "flops": COUNT}

    def both(change: Change) -> list[Any]:
        vertices: tuple[Vertex | None, ...] = (change.before, change.after)
        return [getattr(vertex, name, None) for name in paired for vertex in vertices]

    rows = [
        (c.kind, list(c.differences), "; ".join(c.differences.values()) or None, c.latest.module, *both(c))
        for c in changes
    ]
    columns = {f"{side}_{name}": kind for name, kind in paired.items() for side in ("before", "after")}
    return result_of(rows, change=TEXT, differences=pa.list_(TEXT), detail=TEXT, module=TEXT, **columns)


def _flops_by_op(side: Side) -> dict[tuple[str, str], list[int | None]]:
    flops = defaultdict(list)
    for vertex in side.nodes:
        flops[vertex.op, vertex.op_type].append(vertex.flops)
    return flops


def by_effect(changes: list[Change], old: Side, new: Side) -> list[Change]:
    """Those that move a total the most come first, and what a runtime would fold away last. Ties keep their order."""
    totals = {
        name: max(old.summary[name] or 0, new.summary[name] or 0, 1) for name in ("flops", "memory_bytes", "params")
    }

    def rank(change: Change) -> tuple[bool, float]:
        moved = (
            abs((getattr(change.after, name, 0) or 0) - (getattr(change.before, name, 0) or 0)) / total
            for name, total in totals.items()
        )
        return all(vertex.is_constant for vertex in (change.before, change.after) if vertex), -max(moved)

    return sorted(changes, key=rank)


def interface_table(old: Side, new: Side) -> Result:
    """What a caller or a runtime would notice."""

    def text(port: Vertex | None) -> str | None:
        value = port and (port.writes or port.reads)[0]
        return f"{port.name} {value.dtype or '?'} {_shape_text(value)}" if port and value else None

    rows = []
    for kind, olds, news in (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)):
        pairs = [(port, port.partner) for port in olds] + [(None, port) for port in news if not port.partner]
        rows += [
            (kind, text(a), text(b)) for a, b in pairs if not a or not b or (a.writes, a.reads) != (b.writes, b.reads)
        ]
    for domain in sorted(old.opsets.keys() | new.opsets.keys()):
        before, after = ((opset := side.opsets.get(domain)) and f"{domain} {opset}" for side in (old, new))
        if before != after and domain != "graphstore":
            rows.append(("opset", before or None, after or None))
    return result_of(rows, part=TEXT, before=TEXT, after=TEXT)
