"""Operators that select or overwrite elements. Their output size may follow from the values of their inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphstore.ir.dtypes import bytes_for
from graphstore.ir.spec import UNKNOWN, spec_with_value
from graphstore.limits import MAX_FOLDED_ELEMENTS
from graphstore.ops.axes import UNRELATED, axis_of, numbered, rank_of, replaced
from graphstore.ops.onnx_schema import as_standard
from graphstore.ops.registry import (
    Axes,
    Cost,
    Described,
    Fold,
    MismatchError,
    Op,
    Output,
    UnknownError,
    expect_shape,
    free,
    mark,
    microsoft,
    rule,
    shapes,
    sign,
    sizes_in,
    traits_of,
)

# ONNX Runtime takes these as "to the end" in either direction.
_TO_THE_END = (2**31 - 1, 2**63 - 1)
_SELECTIONS = "Gather GatherElements GatherND Slice Compress"


def _bounds(op: Op) -> dict[int, slice | None] | None:
    """The slice of each sliced axis, None where it is not known; None if even the axes are not."""
    if op.has_input(1):
        starts, ends = sizes_in(op, 1), sizes_in(op, 2)
        axes = sizes_in(op, 3) if op.has_input(3) else range(len(starts))
    else:
        starts, ends = op.attribute("starts"), op.attribute("ends")
        axes = op.attribute("axes", range(len(starts)))
    steps = sizes_in(op, 4) if op.has_input(4) else [1] * len(starts)
    shape = op.input(0).axes
    bounds: dict[int, slice | None] = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if axis is None:
            return None
        size = shape[axis]
        if end in _TO_THE_END and step is not None and step < 0:
            end = -(2**63)
        known = size is not None and start is not None and end is not None and step is not None
        # ONNX clamps a start that lies before the axis to its first element, also when stepping back.
        bounds[axis % len(shape)] = slice(max(start, -size), end, step) if known else None  # type: ignore[type-var,operator]
    return bounds


def slices_of(op: Op) -> tuple[slice, ...]:
    bounds = _bounds(op) or {}
    return tuple(bounds.get(axis) or slice(None) for axis in range(len(op.input(0).axes)))


@shapes("Slice")
def sliced(op: Op) -> list[Output]:
    data, bounds = op.input(0), _bounds(op)
    shape = list(data.axes)
    for axis, bound in (dict.fromkeys(range(len(shape))) if bounds is None else bounds).items():
        shape[axis] = None if bound is None else len(range(shape[axis] or 0)[bound])
    return [(data.dtype, shape)]


@shapes("NonZero")
def non_zero(op: Op) -> list[Output]:
    value = (op.inputs[0] or UNKNOWN).known_value
    if value is None or value.ndim == 0:
        return [("int64", [len(op.input(0).axes) or None, None])]
    indices = np.array(np.nonzero(value), np.int64)
    return [spec_with_value(indices) if indices.size <= MAX_FOLDED_ELEMENTS else ("int64", indices.shape)]


@shapes("Compress")
def compress(op: Op) -> list[Output]:
    condition = (op.inputs[1] or UNKNOWN).known_value
    data, axis = op.input(0), op.attribute("axis", None)
    size = (op.inputs[0] or UNKNOWN).elements if axis is None else data.axes[axis]
    kept = None if condition is None or size is None else int(np.count_nonzero(condition[:size]))
    shape = [kept] if axis is None else list(data.axes)
    shape[axis or 0] = kept
    return [(data.dtype, shape)]


@shapes("Unique")
def unique(op: Op) -> list[Output]:
    data, axis = op.inputs[0] or UNKNOWN, op.attribute("axis", None)
    count = None if data.known_value is None else np.unique(data.known_value, axis=axis).shape[axis or 0]
    shape = [data.elements] if axis is None else list(op.input(0).axes)
    inverse = shape[axis or 0]
    shape[axis or 0] = count
    return [(data.dtype, shape), ("int64", [count]), ("int64", [inverse]), ("int64", [count])]


def _scatter_nd(op: Op, x: list[Any], out: list[Any]) -> Any:
    if op.attribute("reduction", "none") != "none":
        raise ValueError
    result = x[0].copy()
    result[tuple(np.moveaxis(x[1], -1, 0))] = x[2]
    return result


@rule("ScatterElements", "Scatter", op="ScatterElements", family="movement")
@rule("ScatterND", family="movement")
def scatter(op: Op) -> Cost:
    return Cost(flops=0 if op.attribute("reduction", "none") == "none" else op.input(2).elements)


def check_indices(op: Op) -> None:
    """Positions past the end of a table are how a model refuses a sequence that is too long."""
    indices = (op.inputs[1] or UNKNOWN).known_value
    expect_within(op, (int(indices.min()), int(indices.max())) if indices is not None and indices.size else ())


def expect_within(op: Op, indices: Sequence[int]) -> None:
    size = op.input(0).axes[op.attribute("axis", 0)]
    for index in indices:
        if size is not None and not -size <= index < size:
            raise MismatchError(f"index {index} is outside an axis of {size}")


def _check_elements(op: Op) -> None:
    data, places = op.input(0).axes, op.input(1).axes
    expect_shape(op, 1, *[None] * len(data))
    expect_shape(op, 2, *places)
    for axis, (size, count) in enumerate(zip(data, places)):
        if axis != op.attribute("axis", 0) % len(data) and size is not None and (count or 0) > size:
            raise MismatchError(f"the indices are longer than the data along axis {axis}")
    check_indices(op)


def _check_places(op: Op) -> None:
    """The last axis of the indices says how many of the data's axes each one picks."""
    data, places, shared = op.input(0).axes, op.input(1).axes, op.attribute("batch_dims", 0)
    expect_shape(op, 1, *data[:shared], *places[shared:])
    if (depth := places[-1]) is not None:
        if shared + depth > len(data):
            raise MismatchError(f"an index has {depth} parts, which is more than the data has axes")
        expect_shape(op, 2, *places[:-1], *data[depth:])


def selected_rows(op: Op, slot: int) -> int:
    """A look-up reads from its table only as many elements as it writes."""
    selected = bytes_for(op.input(slot).dtype, op.output().elements)
    if selected is None:
        raise UnknownError
    return selected


rule(*_SELECTIONS.split(), *microsoft("GatherND"), family="movement", reads={0: selected_rows})(free)
shapes(*microsoft("GatherND"))(as_standard)
mark("Gather", check=check_indices)
mark("GatherElements", "ScatterElements", "Scatter", check=_check_elements)
mark("GatherND", "ScatterND", *microsoft("GatherND"), check=_check_places)
mark("GatherElements", "GatherND", *microsoft("GatherND"), is_lookup=True)
mark("Compress", max_size=lambda op: op.input(1).elements, mask_slot=1)
mark("Gather", is_lookup=True, fold=Fold(lambda op, x, out: np.take(x[0], x[1], op.attribute("axis", 0)), "first"))
mark("GatherElements", fold=Fold(lambda op, x, out: np.take_along_axis(x[0], x[1], op.attribute("axis", 0))))
mark("Slice", trims=True, fold=Fold(lambda op, x, out: x[0][slices_of(op)], "first"))
mark("ScatterND", "ScatterElements", "Scatter", update_slot=2)
mark("ScatterND", extends=True, fold=Fold(_scatter_nd))


def _gathered_axes(op: Op) -> Axes:
    """A look-up is a product with one-hot rows, so it sums over the table's rows."""
    table, places, axis = numbered(rank_of(op)), numbered(rank_of(op, 1), "index"), axis_of(op)
    result = [*table[:axis], *places, *table[axis + 1 :]]
    sizes = op.input(0).axes
    if len(op.inputs) > 2 or op.output().axes != (*sizes[:axis], *op.input(1).axes, *sizes[axis + 1 :]):
        raise UnknownError  # torch's index, along several axes or an inner one
    return Axes([table, places], [result], summed=[table[axis]])


def _sliced_axes(op: Op) -> Axes:
    before, after = op.input(0).axes, op.output().axes
    layout = numbered(len(before))
    if len(after) == len(before) - 1 and "dim" in op.attributes:  # torch's select
        return Axes([replaced(layout, [axis_of(op)], UNRELATED)], [layout[: axis_of(op)] + layout[axis_of(op) + 1 :]])
    cut = [axis for axis, sizes in enumerate(zip(before, after, strict=True)) if sizes[0] != sizes[1]]
    if len(cut) > 1:
        layout = replaced(layout, cut, UNRELATED)
    return Axes([layout], [layout], pieces=layout[cut[0]] if len(cut) == 1 else None)


def _slice_attributes(op: Op) -> Described:
    if "dim" in op.attributes:
        bounds = {axis_of(op): slice(op.attribute("start", op.attribute("index", 0)), None)}
    else:
        bounds = {axis: bound for axis, bound in (_bounds(op) or {}).items() if bound}
    yield "axes", list(bounds)
    yield "starts", [bound.indices(op.input(0).shape[axis])[0] for axis, bound in bounds.items()]


def _patched_axes(op: Op) -> Axes:
    """The patch lines up with the data wherever both are equally long."""
    layout, slot = numbered(rank_of(op)), traits_of(op.costed_as).traffic.update_slot
    inputs: list[Sequence[str] | None] = [layout, None, None]
    if op.has_input(1) and rank_of(op, 1) > 1:
        raise UnknownError  # each element is placed by an index of its own
    if slot is not None and op.has_input(slot):
        if rank_of(op, slot) != len(layout):
            raise UnknownError
        shorter = [axis for axis, sizes in enumerate(zip(op.input(0).axes, op.input(slot).axes)) if len(set(sizes)) > 1]
        inputs[0] = inputs[slot] = layout = replaced(layout, shorter, UNRELATED)
    return Axes(inputs[: len(op.inputs)], [layout])


sign("Gather", "data indices", _gathered_axes, lambda op: [("axis", axis_of(op))])
sign("GatherElements", "data indices", None, lambda op: [("axis", axis_of(op))])
sign("Slice", "data starts ends axes steps", _sliced_axes, _slice_attributes)
sign("ScatterND", "data indices updates", _patched_axes)
