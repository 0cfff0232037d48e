"""TFLite's operators. Each is a shared operator, with that one's cost and traits, on TFLite's own operands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from graphstore.ir.graph import ELEMENTWISE_NODE, OUTPUT_DTYPES
from graphstore.ir.spec import Spec, spec_with_value
from graphstore.ops import tflite_shapes as shape
from graphstore.ops.axes import numbered, rank_of
from graphstore.ops.convolution import conv_signature
from graphstore.ops.matmul import extras, product_attributes, product_axes
from graphstore.ops.onnx_schema import image_axis_names
from graphstore.ops.registry import (
    RULES,
    SHAPE_RULES,
    Axes,
    Cost,
    Fold,
    Op,
    Output,
    Signature,
    free,
    mark,
    nothing,
    shapes,
    slots,
)
from graphstore.ops.sampling import BILINEAR_FLOPS, OVERLAP_FLOPS

DOMAIN = "tflite"


def like(shared: str, names: str, result: Callable[[Op], Sequence[Any]], **traits: Any) -> None:
    """`result` gives each output's shape, or its spec. Types are the file's."""
    model = RULES[shared]
    arithmetic = traits.pop("arithmetic", model.arithmetic)

    def outputs(op: Op) -> list[Output]:
        dtypes = op.attribute(OUTPUT_DTYPES, None) or [op.input(0).dtype for _ in op.outputs]
        return [_typed(each, dtype) for each, dtype in zip(result(op), dtypes)]

    def with_activation(op: Op) -> Cost:
        return arithmetic(op) + extras(op) if "activation" in op.attributes else arithmetic(op)

    counts_activation = model.layers and model.family != "recurrent"
    traits = {"check": None, "arithmetic": arithmetic if counts_activation else with_activation} | traits
    for name in names.split():
        RULES[f"{DOMAIN}::{name}"] = model.changed(**traits)
        shapes(f"{DOMAIN}::{name}")(outputs)


def _typed(result: Any, dtype: str | None) -> Output:
    if not isinstance(result, Spec):
        return dtype, result
    return (
        (dtype, result.shape) if result.value is None else spec_with_value(result.value.astype(dtype), result.unknown)
    )


def _as(shared: str) -> Callable[[Op], list[Any]]:
    """The shared operator's own shape rule."""
    return lambda op: [each if isinstance(each, Spec) else each[1] for each in SHAPE_RULES[shared](op)]


def _pointwise(function: Callable[..., Any]) -> Fold:
    return Fold(lambda op, x, out: function(*x), "pointwise")


def _per_output(flops: int) -> Callable[[Op], Cost]:
    return lambda op: Cost(flops=flops * op.output().elements)


_SAME_SHAPE = """
    ABS=Abs CAST=Cast CEIL=Ceil COS=Cos ELU=Elu EXP=Exp FLOOR=Floor GELU=Gelu HARD_SWISH=HardSwish LEAKY_RELU=LeakyRelu
    LOG=Log LOGICAL_NOT=Not LOGISTIC=Sigmoid LOG_SOFTMAX=LogSoftmax NEG=Neg RELU=Relu ROUND=Round SIGN=Sign SIN=Sin
    SOFTMAX=Softmax SQRT=Sqrt TANH=Tanh L2_NORMALIZATION=LpNormalization LOCAL_RESPONSE_NORMALIZATION=LRN CUMSUM=CumSum
    QUANTIZE=QuantizeLinear DEQUANTIZE=DequantizeLinear REVERSE_SEQUENCE=ReverseSequence RELU6=Clip RELU_0_TO_1=Clip
    RELU_N1_TO_1=Clip
"""
_BROADCAST = """
    ADD=Add SUB=Sub MUL=Mul DIV=Div POW=Pow MAXIMUM=Max MINIMUM=Min ADD_N=Sum PRELU=PRelu EQUAL=Equal LESS=Less
    LESS_EQUAL=LessOrEqual GREATER=Greater GREATER_EQUAL=GreaterOrEqual LOGICAL_AND=And LOGICAL_OR=Or FLOOR_MOD=Mod
    BITWISE_XOR=BitwiseXor RIGHT_SHIFT=BitShift SELECT_V2=Where
"""
_REDUCTIONS = """
    MEAN=ReduceMean SUM=ReduceSum REDUCE_PROD=ReduceProd REDUCE_MAX=ReduceMax REDUCE_MIN=ReduceMin REDUCE_ANY=ReduceMax
    REDUCE_ALL=ReduceMin ARG_MAX=ArgMax ARG_MIN=ArgMin
"""
for _pairs, _result in ((_SAME_SHAPE, shape.same), (_BROADCAST, shape.broadcast_all), (_REDUCTIONS, shape.reduced)):
    for _name, _shared in (pair.split("=") for pair in _pairs.split()):
        like(_shared, _name, _result)

like(ELEMENTWISE_NODE, "RSQRT REAL IMAG COMPLEX_ABS BUCKETIZE FAKE_QUANT", shape.same)
like(ELEMENTWISE_NODE, "ATAN2", shape.broadcast_all)
like(ELEMENTWISE_NODE, "SQUARED_DIFFERENCE", shape.broadcast_all, arithmetic=_per_output(2))
like("Pow", "SQUARE", shape.same, fold=_pointwise(np.square))
like("Div", "FLOOR_DIV", shape.broadcast_all, fold=_pointwise(np.floor_divide))
like("Equal", "NOT_EQUAL", shape.broadcast_all, fold=_pointwise(np.not_equal))
like("Where", "SELECT", lambda op: [op.input(1).axes], fold=None)
like("RandomNormal", "RANDOM_STANDARD_NORMAL", shape.listed)
like("RandomUniform", "RANDOM_UNIFORM", shape.listed)
like("Multinomial", "MULTINOMIAL", lambda op: [[op.input(0).axes[0], shape.scalar(op, 1)]])


def _depthwise(op: Op) -> Cost:
    return Cost(macs=op.output().elements * prod(op.input(1).shape[1:-1])) + extras(op, 2)


def _conv_3d(op: Op) -> Cost:
    return Cost(macs=op.output().elements * prod(op.input(1).shape[:-1])) + extras(op, 2)


def _transposed_conv(op: Op) -> Cost:
    # Each input position is spread through all the filters.
    return Cost(macs=prod(op.input(0).shape[:-1]) * op.input(1).elements) + extras(op, 2)


def _fully_connected(op: Op) -> Cost:
    return Cost(macs=op.output().elements * op.input(1).shape[-1]) + extras(op, 2)


like("Conv", "CONV_2D", shape.conv_2d)
like("Conv", "DEPTHWISE_CONV_2D", shape.depthwise, arithmetic=_depthwise)
like("Conv", "CONV_3D", shape.conv_3d, arithmetic=_conv_3d)
_TRANSPOSED: dict[str, Any] = {"arithmetic": _transposed_conv, "slots": slots(weight=(1, 2), constant=(3,))}
like(
    "ConvTranspose",
    "TRANSPOSE_CONV Convolution2DTransposeBias",
    shape.transposed,
    **_TRANSPOSED,
)
like("ConvTranspose", "CONV_3D_TRANSPOSE", shape.transposed, **_TRANSPOSED)
like("Gemm", "FULLY_CONNECTED", shape.fully_connected, arithmetic=_fully_connected)
like("MatMul", "BATCH_MATMUL", _as("com.microsoft::FusedMatMul"))

for _name, _shared in (("AVERAGE_POOL_2D", "AveragePool"), ("MAX_POOL_2D MaxPoolingWithArgmax2D", "MaxPool")):
    like(_shared, _name, shape.pooled)
like(
    "LpPool",
    "L2_POOL_2D",
    shape.pooled,
    arithmetic=lambda op: RULES["LpPool"].arithmetic(replace(op, costed_as="LpPool")),
)
like("MaxUnpool", "MaxUnpooling2D", shape.unpooled)
like("Resize", "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", shape.resized, axis_names=image_axis_names)


def _recurrent(shared: str, names: str, weights: Sequence[int], outputs: Sequence[int], steps: int) -> None:
    """`outputs` are the matrices whose rows are each direction's units; `steps` are the FLOPs of a unit's update."""

    def arithmetic(op: Op) -> Cost:
        tokens = prod(op.input(0).shape[:-1])
        present = [op.input(slot) for slot in weights if op.has_input(slot)]
        macs = sum(weight.elements for weight in present if len(weight.shape) == 2)
        vectors = sum(weight.elements for weight in present if len(weight.shape) == 1)
        units = sum(op.input(slot).shape[0] for slot in outputs)
        return Cost(macs=tokens * macs) + Cost(flops=tokens * (vectors + steps * units))

    def axis_names(op: Op) -> list[str]:
        return ["seq", "batch"] if op.attribute("time_major", 0) else ["batch", "seq"][: len(op.input(0).axes) - 1]

    traits = {"arithmetic": arithmetic, "slots": slots(weight=tuple(weights)), "axis_names": axis_names}
    like(shared, names, lambda op: shape.recurrent(op, outputs), **traits)


_recurrent("LSTM", "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", [*range(1, 18), *range(20, 24)], [8], 4 + 5)
_recurrent("LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM", [*range(1, 35), *range(40, 48)], [8, 25], 4 + 5)
_recurrent("RNN", "RNN UNIDIRECTIONAL_SEQUENCE_RNN", [1, 2, 3], [2], 1)
_recurrent("RNN", "BIDIRECTIONAL_SEQUENCE_RNN", [1, 2, 3, 5, 6, 7, 10, 11], [2, 6], 1)
_recurrent("RNN", "SVDF", [1, 2, 3], [1], 1)

like("Reshape", "RESHAPE", shape.reshaped)
like("Squeeze", "SQUEEZE", shape.squeezed)
like("Unsqueeze", "EXPAND_DIMS", shape.expanded)
like("BitCast", "BITCAST", shape.bit_cast)
like("Transpose", "TRANSPOSE", shape.permuted, fold=Fold(lambda op, x, out: np.transpose(x[0], x[1]), "first"))
like("Concat", "CONCATENATION", shape.concatenated)
like(
    "Concat",
    "PACK",
    shape.packed,
    extends=False,
    fold=Fold(lambda op, x, out: np.stack(x, op.attribute("axis")), "all"),
)
like(
    "Split",
    "UNPACK",
    shape.unpacked,
    fold=Fold(lambda op, x, out: list(np.moveaxis(x[0], op.attribute("axis"), 0)), "first"),
)
like("Split", "SPLIT SPLIT_V", shape.split, fold=None)
like("Slice", "STRIDED_SLICE", shape.strided, fold=Fold(lambda op, x, out: x[0][shape.strided_index(op)], "first"))
like(
    "Slice",
    "SLICE",
    shape.sliced,
    fold=Fold(lambda op, x, out: x[0][tuple(map(slice, x[1], x[1] + out[0].shape))], "first"),
)
like(
    "Slice", "REVERSE_V2", shape.same, trims=False, fold=Fold(lambda op, x, out: np.flip(x[0], x[1].tolist()), "first")
)
like("Gather", "GATHER EMBEDDING_LOOKUP", shape.gathered)
like("GatherND", "GATHER_ND", lambda op: [[*op.input(1).axes[:-1], *op.input(0).axes[op.input(1).shape[-1] :]]])
like("Pad", "PAD PADV2 MIRROR_PAD", shape.padded)
like("Tile", "TILE", shape.tiled)
like("Expand", "BROADCAST_TO", _as("Expand"))
like("DepthToSpace", "DEPTH_TO_SPACE", shape.depth_to_space)
like("SpaceToDepth", "SPACE_TO_DEPTH", shape.space_to_depth)
like("SpaceToDepth", "SPACE_TO_BATCH_ND", shape.space_to_batch, op="SpaceToBatch", axis_names=None)
like("DepthToSpace", "BATCH_TO_SPACE_ND", shape.batch_to_space, op="BatchToSpace")
like("OneHot", "ONE_HOT", shape.one_hot, slots=slots(constant=(1, 2, 3)))
like("Trilu", "MATRIX_DIAG", lambda op: [[*op.input(0).axes, op.input(0).axes[-1]]], op="Diagonal")
like("TensorScatter", "DYNAMIC_UPDATE_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE", shape.same)
like("TensorScatter", "MATRIX_SET_DIAG", shape.same, extends=False)
_SCATTERED: dict[str, Any] = {"extends": False, "update_slot": None, "fold": None}
like(
    "ScatterND",
    "SCATTER_ND",
    lambda op: shape.listed(op, 2),
    arithmetic=lambda op: Cost(flops=op.input(1).elements),
    **_SCATTERED,
)
like("ScatterND", "SPARSE_TO_DENSE", lambda op: shape.listed(op, 1), arithmetic=free, **_SCATTERED)
like("Cast", "DENSIFY", shape.same, op="Densify", is_cast=False)

like("Shape", "SHAPE", _as("Shape"))
like("Size", "RANK", lambda op: [spec_with_value(np.array(len(op.input(0).axes)))], op="Rank")
like("Range", "RANGE", _as("Range"))
like("Range", "BROADCAST_ARGS", shape.broadcast_sizes, op="Shape", fold=None)
like("ConstantOfShape", "FILL", shape.listed, is_fill=False, fold=Fold(lambda op, x, out: np.full(out[0].shape, x[1])))
like("graphstore::Fill", "ZEROS_LIKE", shape.same)

like("TopK", "TOPK_V2", lambda op: [[*op.input(0).axes[:-1], shape.scalar(op, 1)]] * 2)
like("NonZero", "WHERE", lambda op: [[None, len(op.input(0).axes)]])
like("Unique", "UNIQUE", lambda op: [[None], op.input(0).axes])
like("ReduceSum", "SEGMENT_SUM UNSORTED_SEGMENT_SUM", shape.segments, fold=None)
for _name in ("Prod", "Max", "Min"):
    like(f"Reduce{_name}", f"UNSORTED_SEGMENT_{_name.upper()}", shape.segments, fold=None)


def _fourier(op: Op) -> Cost:
    length = prod(op.input(1).values)
    return Cost(flops=prod(op.input(0).shape[:-2]) * 5 * length * (length - 1).bit_length())


def _suppression(op: Op) -> Cost:
    # The outputs are padded to the stated maximum, so their size is exact.
    kept = prod(op.output().shape[:2])
    return Cost(flops=op.input(1).elements + kept * op.input(0).shape[-2] * OVERLAP_FLOPS)


like("DFT", "RFFT2D", shape.spectrum, arithmetic=_fourier)
_PADDED: dict[str, Any] = {"arithmetic": _suppression, "max_size": None, "states_max_size": None}
like("NonMaxSuppression", "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", shape.suppressed, **_PADDED)
like("NonMaxSuppression", "TFLite_Detection_PostProcess", shape.detections, slots=slots(table=(2,)), **_PADDED)

# MediaPipe's. A point takes a 2 x 3 affine map, and a box is found in about as many steps a landmark.
_AFFINE_FLOPS = 8
like("GridSample", "TransformTensorBilinear Resampler", shape.sampled, arithmetic=_per_output(BILINEAR_FLOPS))
like(
    "AffineGrid",
    "TransformLandmarks",
    shape.same,
    arithmetic=lambda op: Cost(flops=_AFFINE_FLOPS * prod(op.input(0).shape[:-1])),
)
like(
    "AffineGrid",
    "Landmarks2TransformMatrix RoIToTransformMatrix",
    lambda op: [[op.input(0).axes[0], 4, 4]],
    arithmetic=lambda op: Cost(flops=op.input(0).elements),
)

# A handle is a view of its variable, which the reader gives it as an input.
like("Identity", "VAR_HANDLE", shape.same, is_pure=False, fold=None)
like("MemcpyToHost", "READ_VARIABLE", shape.same, op="ReadVariable", is_pure=False, carries_weight=True)
like(
    "MemcpyToHost", "ASSIGN_VARIABLE", lambda op: [], op="AssignVariable", is_pure=False, reads={0: nothing},
    slots=slots(buffer=(0,)),
)  # fmt: skip
like("SequenceEmpty", "CALL_ONCE HASHTABLE_IMPORT", lambda op: [], op="Initialize", is_silent=True)
like("SequenceEmpty", "HASHTABLE HASHTABLE_SIZE", lambda op: [[1]], op="HashTable", is_pure=False)
like("Gather", "HASHTABLE_FIND", lambda op: [op.input(1).axes], fold=None)
RULES[f"{DOMAIN}::WHILE"] = RULES["Loop"].changed(
    body_results=lambda node, body: body.outputs if (node.bodies or {}).get("body") == body else ()
)


def _fully_connected_axes(op: Op) -> Axes:
    """Unless it keeps them, its input's axes are flattened into rows."""
    if len(op.output().axes) == rank_of(op) and op.input(0).axes[-1] == op.input(1).axes[-1]:
        return product_axes(op)
    if op.input(0).axes[-1] != op.input(1).axes[-1]:
        return Axes([None, ["n", "k"], ["n"]][: len(op.inputs)], [["m", "n"]], summed=["k"])
    return Axes([[*numbered(rank_of(op) - 1), "k"], ["n", "k"], ["n"]][: len(op.inputs)], [["m", "n"]], summed=["k"])


mark(
    f"{DOMAIN}::FULLY_CONNECTED",
    signature=Signature(("left", "right", "bias"), _fully_connected_axes, product_attributes),
)
for _name, _filters in (("CONV_2D", "out taps in"), ("DEPTHWISE_CONV_2D", "_ taps out"), ("CONV_3D", "taps in out")):
    mark(f"{DOMAIN}::{_name}", signature=conv_signature("data weight bias", _filters))
for _name, _filters in (
    ("TRANSPOSE_CONV", "out taps in"),
    ("Convolution2DTransposeBias", "out taps in"),
    ("CONV_3D_TRANSPOSE", "taps out in"),
):
    mark(f"{DOMAIN}::{_name}", signature=conv_signature("data weight bias output_shape", _filters, is_transposed=True))


def _hybrid(op: Op) -> str | None:
    """Given float data and integer weights, a kernel quantises the data first."""
    data, weight, *_ = (*op.inputs, None, None)
    return "int8" if data and weight and data.dtype == "float32" and weight.dtype in ("int8", "uint8", "int4") else None


mark(
    *(f"{DOMAIN}::{name}" for name in ("FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D")),
    computes_in=_hybrid,
)
