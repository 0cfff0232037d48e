"""Operators that do no arithmetic. What differs between them is the memory that they touch."""

from functools import partial
from math import ceil, prod
from typing import Any

import numpy as np

from graphstore.ir.graph import CONSTANT_NODE, INPUT_NODE
from graphstore.ir.spec import UNKNOWN, spec_of, spec_with_value
from graphstore.limits import MAX_DIMENSION
from graphstore.ops.axes import UNRELATED, axis_of, like_first, numbered, rank_of, replaced, reshaped, same_where_equal
from graphstore.ops.onnx_schema import (
    channels_first,
    image_axis_names,
    in_layout,
    infer_standard,
    standard_shape,
)
from graphstore.ops.registry import (
    Axes,
    Cost,
    Described,
    Fold,
    MismatchError,
    Op,
    Output,
    UnknownError,
    broadcast,
    expect_multiple,
    expect_shape,
    free,
    like_input,
    mark,
    microsoft,
    nchwc,
    nothing,
    rule,
    shapes,
    sign,
    sizes_in,
    slots,
)
from graphstore.ops.training import DROPOUT_NODE, LINEAR

_VIEWS = "Reshape Flatten Squeeze Unsqueeze Identity BitCast"
_COPIES = """
    Concat Split Expand Tile DepthToSpace SpaceToDepth ReverseSequence CenterCropPad Trilu MaxUnpool
    TensorScatter MemcpyFromHost MemcpyToHost
"""
_TEXT = "StringConcat StringNormalizer StringSplit RegexFullMatch TfIdfVectorizer ImageDecoder"


@rule("Col2Im", family="movement")
def fold_blocks(op: Op) -> Cost:
    # Overlapping blocks are summed.
    return Cost(flops=op.input(0).elements)


@shapes(*microsoft("QLinearConcat"))
def quantized_concat_shape(op: Op) -> list[Output]:
    parts = [op.input(slot).axes for slot in range(2, len(op.inputs), 3)]
    return [(op.input(1).dtype, standard_shape("Concat", op.attributes, *parts))]


@shapes("Concat")
def concat_shape(op: Op) -> list[Output]:
    parts = [spec for spec in op.inputs if spec]
    try:
        return [*infer_standard("Concat", op.attributes, parts)]
    except MismatchError:
        # ONNX Runtime passes over an empty operand, such as a first step's cache, whose other sizes do not fit.
        filled = [spec for spec in parts if spec.elements != 0]
        if len(filled) in (0, len(parts)):
            raise
        return [*infer_standard("Concat", op.attributes, filled)]


@shapes("Dropout", DROPOUT_NODE)
def dropout_shape(op: Op) -> list[Output]:
    return [*like_input(op), ("bool", op.input(0).axes)]


@shapes("MaxUnpool")
def max_unpool_shape(op: Op) -> list[Output]:
    if op.has_input(2):
        return [(op.input(0).dtype, op.input(2).values)]
    return [*infer_standard("MaxUnpool", op.attributes, op.inputs)]


@shapes("Shape")
def shape_of(op: Op) -> list[Output]:
    spec = op.inputs[0] or UNKNOWN
    if spec.shape is None:
        return [("int64", [None])]
    axes = spec.shape[op.attribute("start", 0) : op.attribute("end", None)]
    value = np.array([1 if size is None else size for size in axes], np.int64)
    return [spec_with_value(value, np.array([size is None for size in axes], bool))]


@shapes("Size")
def size_of(op: Op) -> list[Output]:
    elements = (op.inputs[0] or UNKNOWN).elements
    if elements is None or elements > MAX_DIMENSION:
        return [("int64", [])]
    return [spec_with_value(np.array(elements, np.int64))]


@shapes("Reshape")
def reshape(op: Op) -> list[Output]:
    data = op.inputs[0] or UNKNOWN
    target = sizes_in(op, 1) if op.has_input(1) else list(op.attribute("shape"))
    if not op.attribute("allowzero", 0):
        target = [data.shape and data.shape[axis] if size == 0 else size for axis, size in enumerate(target)]
    if data.elements is None or None in target:
        return [(data.dtype, [None if size == -1 else size for size in target])]
    fixed = prod(size for size in target if size != -1)  # type: ignore[misc]
    result = [data.elements // (fixed or 1) if size == -1 else size for size in target]
    if target.count(-1) > 1 or prod(result) != data.elements:  # type: ignore[arg-type]
        raise MismatchError(f"{data.elements:,} elements do not fill {target}")
    return [(data.dtype, result)]


@shapes("Expand")
def expand(op: Op) -> list[Output]:
    return [(op.input(0).dtype, broadcast(op.input(0).axes, tuple(sizes_in(op, 1))))]


@shapes("ConstantOfShape")
def constant_of_shape(op: Op) -> list[Output]:
    dtype = op.attribute("value", {"dtype": "float32"})["dtype"]
    try:
        return [(dtype, sizes_in(op, 0))]
    except UnknownError:
        return [(dtype, None)]


shapes(*microsoft("Trilu"))(like_input)


@shapes("Range", *microsoft("Range"))
def range_shape(op: Op) -> list[Output]:
    dtype = op.input(0).dtype
    try:
        start, limit, step = (op.input(slot).values[0] if op.has_input(slot) else 1 for slot in range(3))
    except UnknownError:
        return [(dtype, [None])]
    if step == 0:
        raise MismatchError("the step is 0")
    count = -((start - limit) // step) if isinstance(start, int) else ceil((limit - start) / step)
    return [(dtype, [max(count, 0)])]


@shapes(*nchwc("ReorderInput"))
def blocked_shape(op: Op) -> list[Output]:
    # Channels are padded to a block, which is 8 or 16 by the processor. The reader notes what the filters expect.
    batch, channels, *sizes = channels_first(op)
    padded = op.attribute("padded_channels", None if channels is None or channels % 8 else channels)
    return [(op.input(0).dtype, [batch, padded, *sizes])]


@shapes(*nchwc("ReorderOutput"))
def unblocked_shape(op: Op) -> list[Output]:
    batch, _, *sizes = op.input(0).axes
    return [(op.input(0).dtype, in_layout(op, [batch, op.attribute("channels"), *sizes]))]


def _check_reflection(op: Op) -> None:
    if op.attribute("mode", "constant") == "reflect":
        shape = op.input(0).axes
        pads = op.input(1).values if op.has_input(1) else op.attribute("pads")
        axes = op.input(3).values if op.has_input(3) else range(len(shape))
        for axis, pad in zip([*axes, *axes], pads):
            if (size := shape[axis]) is not None and pad >= max(size, 1):
                raise MismatchError(f"an axis of {size} is too short to reflect {pad}")


def _check_new_axes(op: Op) -> None:
    axes = op.input(1).values if op.has_input(1) else op.attribute("axes")
    if len({axis % (len(op.input(0).axes) + len(axes)) for axis in axes}) < len(axes):
        raise MismatchError("an axis is listed twice")


def _check_blocks(op: Op) -> None:
    for size in op.input(0).axes[2:]:
        expect_multiple(size, op.attribute("blocksize"), "the height and width")


def _check_depth(op: Op) -> None:
    expect_multiple(op.input(0).axes[1], op.attribute("blocksize") ** 2, "the number of channels")


def _filled(op: Op, x: list[Any], out: list[Any]) -> Any:
    fill = op.attribute("value", {"values": [0]})["values"][0]
    return np.full(out[0].shape, float(fill) if isinstance(fill, str) else fill)


@shapes("Identity", "MemcpyFromHost", "MemcpyToHost")
def unchanged(op: Op) -> list[Output]:
    return [op.inputs[0] or UNKNOWN]


def _split(op: Op, x: list[Any], out: list[Any]) -> Any:
    axis = op.attribute("axis", 0)
    return np.split(x[0], np.cumsum([part.shape[axis] for part in out])[:-1], axis)


moves = partial(rule, family="movement")
moves(*_VIEWS.split(), is_view=True, carries_weight=True)(free)
moves("Dropout", is_view=True, slots=slots(constant=(1, 2)))(free)
moves(DROPOUT_NODE, op="Dropout", slots=slots(constant=(1, 2)))(free)  # in training it writes a result
moves("Transpose", carries_weight=True)(free)
moves("Cast", carries_weight=True, is_cast=True)(free)
moves("CastLike", op="Cast", carries_weight=True, is_cast=True, reads={1: nothing})(free)
moves(*_COPIES.split(), *microsoft("Trilu"))(free)
moves("Pad", "OneHot", slots=slots(constant=(1, 2)))(free)
_JOINED_SCALES = slots(quantization=tuple(slot for slot in range(3 * 256) if slot % 3 != 2))
moves(*microsoft("QLinearConcat"), op="Concat", slots=_JOINED_SCALES)(free)
rule("Shape", "Size", family="shape", reads={0: nothing}, reads_only_shape=True)(free)
rule("EyeLike", family="shape", reads={0: nothing})(free)
rule("ConstantOfShape", family="shape", is_fill=True, fold=Fold(_filled))(free)
rule("Range", *microsoft("Range"), family="shape")(free)
rule("graphstore::Fill", op="ConstantOfShape", family="shape", reads={0: nothing})(free)
rule(CONSTANT_NODE, family="constant", is_source=True, is_silent=True)(free)
rule(INPUT_NODE, family="constant", is_source=True, is_silent=True, is_pure=False)(free)
rule(*_TEXT.split(), family="text")(free)

_RESHAPED = Fold(lambda op, x, out: x[0].reshape(out[0].shape), "first")
mark("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast", fold=_RESHAPED)
mark("CastLike", fold=_RESHAPED._replace(operands=1))
mark("Identity", is_identity=True)
mark("Concat", "TensorScatter", extends=True)
mark("Concat", fold=Fold(lambda op, x, out: np.concatenate(x, op.attribute("axis")), "all"))
mark("Split", fold=Fold(_split, "first"))
mark("Transpose", fold=Fold(lambda op, x, out: np.transpose(x[0], op.attribute("perm", None)), "first"))
mark("Expand", fold=Fold(lambda op, x, out: np.broadcast_to(x[0], out[0].shape), "first"))
mark("Tile", fold=Fold(lambda op, x, out: np.tile(x[0], x[1]), "first"))
_STEPS = Fold(lambda op, x, out: x[0] + [*x, 1][2] * np.arange(out[0].elements, dtype=x[0].dtype))
mark("Range", *microsoft("Range"), fold=_STEPS, counts=True)
mark("Expand", "Tile", "Transpose", repeats=True)
mark("SpaceToDepth", check=_check_blocks, axis_names=image_axis_names)
mark("Pad", check=_check_reflection)
mark("Unsqueeze", check=_check_new_axes)
mark("DepthToSpace", check=_check_depth)
moves(*nchwc("ReorderInput", "ReorderOutput"), op="Transpose")(free)
mark(*nchwc("ReorderInput"), axis_names=image_axis_names)
mark("TfIdfVectorizer", "StringNormalizer", parameter_attributes=("weights",))

mark("TensorScatter", update_slot=1)


def drops(op: Op) -> bool:
    """Whether it was exported in training mode."""
    if op.has_input(2):
        return bool(op.input(2).values[0])
    return bool(op.attribute("train", False) and op.attribute("p", 0))


mark(DROPOUT_NODE, gradient=LINEAR._replace(keeps=lambda op, slots: [spec_of("bool", op.output().axes)]))
mark("Concat", update_slot=1)
mark("Split", splits=True)
mark("Trilu", orders_positions=True)


def _permutation(op: Op) -> list[int]:
    order = op.input(1).values if op.has_input(1) else op.attribute("perm", None)
    every = range(rank_of(op))
    return [every[axis] for axis in order] if order else list(reversed(every))


def _transposed_axes(op: Op) -> Axes:
    layout = numbered(rank_of(op))
    return Axes([layout], [[layout[axis] for axis in _permutation(op)]])


def _joined_axes(op: Op) -> Axes:
    """Stacked operands lack the axis that they are joined along."""
    layout = numbered(len(op.output().axes))
    axis = axis_of(op, rank=len(layout))
    by_rank = {len(layout): layout, len(layout) - 1: layout[:axis] + layout[axis + 1 :]}
    ranks = [rank_of(op, slot) for slot in range(len(op.inputs))]
    if len(layout) not in ranks:
        return Axes([by_rank.get(rank) for rank in ranks], [replaced(layout, [axis], UNRELATED)])
    lengths = [op.input(slot).shape[axis] for slot, rank in enumerate(ranks) if rank == len(layout)]
    if sum(lengths) < op.output().shape[axis]:  # latent attention joins one rotary key to each head's own
        return Axes([layout, *[replaced(layout, [axis], UNRELATED)] * (len(ranks) - 1)], [layout], pieces=layout[axis])
    # An empty operand may have any rank.
    return Axes([layout if rank == len(layout) else None for rank in ranks], [layout], pieces=layout[axis])


def _split_axis(op: Op) -> int:
    if "num_splits" in op.attributes:  # TFLite's last operand
        return range(rank_of(op))[op.input(len(op.inputs) - 1).values[0]]
    return axis_of(op)


def _split_axes(op: Op) -> Axes:
    layout, axis = numbered(rank_of(op)), _split_axis(op)
    if any(spec and len(spec.shape or ()) < len(layout) for spec in op.outputs):
        return Axes([replaced(layout, [axis], UNRELATED)], [layout[:axis] + layout[axis + 1 :]] * len(op.outputs))
    return Axes([layout], [layout] * len(op.outputs), pieces=layout[axis])


def _tiled_axes(op: Op) -> Axes:
    """torch's repeat_interleave repeats each element where it stands, which keeps a part of an axis together."""
    found = same_where_equal(op)
    if "dim" not in op.attributes:
        return found
    axis, layout = axis_of(op), found.inputs[0] or ()
    sizes = {"each": op.input(0).shape[axis], "copy": op.output().shape[axis] // op.input(0).shape[axis]}
    return Axes([replaced(layout, [axis], "each")], [replaced(layout, [axis], "each*copy")], sizes=sizes)


def _pad_attributes(op: Op) -> Described:
    yield "mode", op.attribute("mode", "constant") if isinstance(op.attribute("mode", ""), str) else "reflect"


sign(_VIEWS.replace("BitCast", "").replace("Identity", ""), "data shape", reshaped)
sign(["Identity", "Dropout", DROPOUT_NODE, "MemcpyFromHost", "MemcpyToHost", "Expand"], "data", like_first)
sign("Cast CastLike", "data", like_first, lambda op: [("to", op.output().dtype)])
sign("Transpose", "data perm", _transposed_axes, lambda op: [("perm", _permutation(op))])
sign("Concat", "", _joined_axes, lambda op: [("axis", axis_of(op, rank=len(op.output().axes)))])
sign("Split", "data split", _split_axes, lambda op: [("axis", _split_axis(op))])
sign("Tile", "data repeats", _tiled_axes)
sign("Pad", "data pads value axes", same_where_equal, _pad_attributes)
sign("Trilu", "data diagonal", lambda op: like_first(op)._replace(whole=numbered(rank_of(op))[-2:]))
sign("ConstantOfShape graphstore::Fill", "shape", lambda op: Axes([], [numbered(len(op.output().axes))]))


def _check_unpool(op: Op) -> None:
    expect_shape(op, 1, *op.input(0).axes)


mark("MaxUnpool", check=_check_unpool)
