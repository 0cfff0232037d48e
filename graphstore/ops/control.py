"""Control flow, sequences and optionals. onnx knows one type for all members of a sequence; these follow each."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from graphstore.ir.dtypes import DTYPE_OF_CODE
from graphstore.ir.graph import Body, Node
from graphstore.ir.spec import UNKNOWN, Spec, sequence_of, spec_of, spec_with_value
from graphstore.limits import MAX_FOLDED_ELEMENTS
from graphstore.ops.indexing import selected_rows
from graphstore.ops.movement import unchanged
from graphstore.ops.onnx_schema import infer_standard
from graphstore.ops.registry import (
    Op,
    Output,
    UnknownError,
    free,
    nothing,
    rule,
    shapes,
)


def _items(op: Op) -> list[Spec]:
    items = (op.inputs[0] or UNKNOWN).items
    if items is None:
        raise UnknownError
    return list(items)


def _sequence(op: Op, items: list[Spec]) -> list[Output]:
    if len(items) > MAX_FOLDED_ELEMENTS:
        raise UnknownError(f"makes a sequence of more than {MAX_FOLDED_ELEMENTS:,} tensors")
    return [sequence_of(op.input(0).dtype, tuple(items))]


@shapes("SequenceEmpty")
def empty(op: Op) -> list[Output]:
    return [sequence_of(DTYPE_OF_CODE[op.attribute("dtype", 1)], ())]


@shapes("SequenceConstruct")
def construct(op: Op) -> list[Output]:
    return _sequence(op, [spec for spec in op.inputs if spec])


@shapes("SequenceInsert")
def insert(op: Op) -> list[Output]:
    items = _items(op)
    items.insert(op.input(2).values[0] if op.has_input(2) else len(items), op.inputs[1] or UNKNOWN)
    return _sequence(op, items)


@shapes("SequenceErase")
def erase(op: Op) -> list[Output]:
    items = _items(op)
    del items[op.input(1).values[0] if op.has_input(1) else -1]
    return _sequence(op, items)


@shapes("SequenceAt")
def member(op: Op) -> list[Output]:
    items = _items(op)
    if (op.inputs[1] or UNKNOWN).known_value is None and len({item.shape for item in items}) == 1:
        return [items[0].without_value()]
    return [items[op.input(1).values[0]]]


@shapes("SequenceLength")
def length(op: Op) -> list[Output]:
    items = (op.inputs[0] or UNKNOWN).items
    return [("int64", []) if items is None else spec_with_value(np.array(len(items), np.int64))]


@shapes("SplitToSequence")
def split(op: Op) -> list[Output]:
    shape = op.input(0).axes
    axis = range(len(shape))[op.attribute("axis", 0)]
    if op.has_input(1) and op.input(1).axes:
        sizes = op.input(1).values
    elif (whole := shape[axis]) is None:
        raise UnknownError
    else:
        step = op.input(1).values[0] if op.has_input(1) else 1
        sizes = [min(step, whole - start) for start in range(0, whole, step)[: MAX_FOLDED_ELEMENTS + 1]]
    keep = op.has_input(1) or op.attribute("keepdims", 1)
    parts = [(*shape[:axis], *([size] if keep else []), *shape[axis + 1 :]) for size in sizes]
    return _sequence(op, [spec_of(op.input(0).dtype, part) for part in parts])


@shapes("ConcatFromSequence")
def concat(op: Op) -> list[Output]:
    items, axis = _items(op), op.attribute("axis")
    if op.attribute("new_axis", 0):
        shape = list(items[0].shape or ())
        shape.insert(range(len(shape) + 1)[axis], len(items))
        return [(items[0].dtype, None if items[0].shape is None else shape)]
    return [*infer_standard("Concat", {"axis": axis}, items)]


@shapes("Optional")
def optional(op: Op) -> list[Output]:
    return unchanged(op) if op.has_input(0) else [(op.attribute("type")["dtype"], [0])]


@shapes("OptionalHasElement")
def has_element(op: Op) -> list[Output]:
    return [("bool", [])]


def _scan_state(node: Node, body: Body) -> Sequence[int]:
    scanned = node.attributes.get("num_scan_inputs")
    return body.outputs[: len(body.inputs) - scanned] if isinstance(scanned, int) else ()


shapes("OptionalGetElement")(unchanged)
rule("Optional", "OptionalGetElement", family="movement", is_view=True, carries_weight=True)(free)
rule("SequenceConstruct", "SequenceInsert", "SequenceErase", family="movement")(free)
rule("SplitToSequence", "ConcatFromSequence", family="movement")(free)
rule("SequenceAt", family="movement", reads={0: selected_rows})(free)
rule("SequenceLength", "OptionalHasElement", family="shape", reads={0: nothing})(free)
rule("SequenceEmpty", family="shape")(free)

# The nodes of their bodies hold the costs.
control = partial(rule, family="control", is_silent=True)
control("If", body_results=lambda node, body: body.outputs)(free)
control("Loop", body_results=lambda node, body: body.outputs[1 : len(node.inputs) - 1])(free)
control("Scan", body_results=_scan_state)(free)
control("SequenceMap")(free)
control("graphstore::While", op="Loop")(free)
