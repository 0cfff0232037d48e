"""OpenVINO's operators as ours. Most are a word in a table."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from graphstore.formats.assembly import Assembler, Mapped, Slots, mask_of, pairs
from graphstore.formats.openvino.document import Layer
from graphstore.ir.dtypes import CODE_OF_DTYPE
from graphstore.ops.compiled import FAKE_QUANTIZE, RECURRENT

# These take the same operands.
_SAME = pairs("""
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceiling=Ceil Concat Cos Cosh
    CumSum Elu Equal Erf Exp Floor FloorMod=Mod Gelu Greater GreaterEqual=GreaterOrEqual
    GatherElements GatherND GroupNormalization HSigmoid=HardSigmoid HSwish=HardSwish Identity IsInf IsNaN Less
    LessEqual=LessOrEqual Log LogSoftmax LogicalAnd=And LogicalNot=Not LogicalOr=Or LogicalXor=Xor Maximum=Max
    Minimum=Min Mish Mod Multiply=Mul Negative=Neg NonZero Power=Pow ReLU=Relu Relu Round ScatterNDUpdate=ScatterND
    Select=Where Sigmoid Sign Sin Sinh SoftMax=Softmax Softmax SoftPlus=Softplus SoftSign=Softsign Sqrt Subtract=Sub Tan
    Tanh ConvertLike=CastLike
""") | pairs("SquaredDifference=SQUARED_DIFFERENCE Transpose=TRANSPOSE Tile=TILE", "tflite::")
_SAME["FakeQuantize"] = _SAME["FakeConvert"] = FAKE_QUANTIZE
# The other operands of these are settings, which no cost depends on.
_UNARY = pairs("Clamp=Clip HardSigmoid Selu Swish LRN NormalizeL2=LpNormalization GRN=LpNormalization Assign=Identity")
_UNARY |= pairs("ReadValue=Identity") | pairs(
    "Roll=REVERSE_V2 Reverse=REVERSE_V2 ShuffleChannels=REVERSE_V2", "tflite::"
)
_REDUCTIONS = pairs("""
    ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceLogicalAnd=ReduceMin
    ReduceLogicalOr=ReduceMax
""")
_DECLARED = pairs("""
    AdaptiveAvgPool=GlobalAveragePool AdaptiveMaxPool=GlobalMaxPool OneHot RandomUniform Eye=EyeLike DFT IDFT=DFT
    RDFT=DFT IRDFT=DFT
""")
_AUTO_PADS = {"same_upper": "SAME_UPPER", "same_lower": "SAME_LOWER", "valid": "VALID"}


class Call(NamedTuple):
    assembler: Assembler
    layer: Layer
    inputs: list[int]
    outputs: Slots
    # For a constant and each conversion of it: the constant.
    origins: Mapping[int | None, int]

    def get(self, name: str, default: Any = None) -> Any:
        return self.layer.attributes.get(name, default)

    def values(self, slot: int) -> list[Any] | None:
        return self.assembler.values(self.origins.get(self.inputs[slot])) if slot < len(self.inputs) else None

    def listed(self, slot: int) -> int | None:
        return self.assembler.integers(self.inputs[slot]) if slot < len(self.inputs) else None

    def rank(self, slot: int = 0) -> int:
        return len(self.assembler.shape(self.inputs[slot]))

    def typed(self, name: str, inputs: Slots, **attributes: Any) -> Mapped:
        """One of TFLite's operators, whose results may have any type."""
        dtypes = list(map(self.assembler.dtype, self.outputs))
        return Mapped(f"tflite::{name}", inputs, {"output_dtypes": dtypes, **attributes})


def mapped(call: Call) -> Mapped:
    kind = call.layer.type
    if kind in _TRANSLATED:
        return _TRANSLATED[kind](call)
    if kind in _REDUCTIONS:
        return Mapped(_REDUCTIONS[kind], [call.inputs[0], call.listed(1)], {"keepdims": call.get("keep_dims", 0)})
    if kind in _UNARY and call.inputs:
        return Mapped(_UNARY[kind], call.inputs[:1])
    return Mapped(_SAME.get(kind) or _DECLARED.get(kind, ""), call.inputs, is_declared=kind in _DECLARED)


def _window(call: Call) -> dict[str, Any]:
    if auto_pad := _AUTO_PADS.get(str(call.get("auto_pad")).lower()):
        return {"auto_pad": auto_pad}
    return {"auto_pad": "NOTSET", "pads": call.get("pads_begin", []) + call.get("pads_end", [])}


def _convolution(call: Call) -> Mapped:
    """The filters of a grouped one have an axis of their own for the groups."""
    data, filters, attributes = call.inputs[0], call.inputs[1], _window(call)
    if call.layer.type.startswith("Group"):
        groups, channels, *rest = call.assembler.sizes(filters)
        shape = [groups * channels, *rest]
        filters, attributes["group"] = call.assembler.adapt("Reshape", filters, shape, shape), groups
    if not call.layer.type.endswith("BackpropData"):
        return Mapped("Conv", [data, filters], attributes)
    if sizes := call.values(2):
        attributes["output_shape"] = sizes
    return Mapped("ConvTranspose", [data, filters], attributes)


def _pool(call: Call) -> Mapped:
    attributes = {"kernel_shape": call.get("kernel"), "ceil_mode": int(call.get("rounding_type", "floor") != "floor")}
    return Mapped("MaxPool" if call.layer.type == "MaxPool" else "AveragePool", call.inputs, attributes | _window(call))


def _product(call: Call) -> Mapped:
    flags = {"transA": call.get("transpose_a", 0), "transB": call.get("transpose_b", 0)}
    return Mapped("tflite::BATCH_MATMUL", call.inputs, flags) if any(flags.values()) else Mapped("MatMul", call.inputs)


def _attention(call: Call) -> Mapped:
    """A scalar stands for no mask, where a scale follows."""
    has_mask = len(call.inputs) > 3 and call.rank(3) > 0
    heads = {"q_num_heads": 1, "kv_num_heads": 1} if call.rank() == 3 else {}
    operands = [call.inputs[slot] for slot in range(4 if has_mask else 3)]
    return Mapped("Attention", operands, {"is_causal": call.get("causal", 0), **heads})


def _normalization(call: Call) -> Mapped:
    axes = call.values(1) or list(range(1 if call.get("across_channels") else 2, call.rank()))
    if [axis % call.rank() for axis in axes] == [call.rank() - 1]:
        one = call.assembler.constant(1, "float16" if call.assembler.dtype(call.inputs[0]) == "float16" else "float32")
        return Mapped("LayerNormalization", [call.inputs[0], one], {"axis": -1})
    return Mapped("MeanVarianceNormalization", call.inputs[:1], {"axes": axes})


def _batch_norm(call: Call) -> Mapped:
    order = (2, 0, 1, 3, 4) if call.rank() == 1 else range(5)  # the first opset has the data third
    return Mapped("BatchNormalization", [call.inputs[slot] for slot in order])


def _prelu(call: Call) -> Mapped:
    data, slope = call.inputs
    if call.assembler.shape(slope) in ((), (1,)):
        return Mapped("LeakyRelu", [data])
    if call.rank(1) == 1 and call.rank() > 2 and call.assembler.shape(slope)[0] == call.assembler.shape(data)[1]:
        shape = [*call.assembler.sizes(slope), *[1] * (call.rank() - 2)]
        slope = call.assembler.adapt("Reshape", slope, shape, shape)
    return Mapped("PRelu", [data, slope])


def _resize(call: Call) -> Mapped:
    """Before opset 11 it takes both sizes and scales."""
    mode = str(call.get("mode"))
    attributes: dict[str, Any] = {"mode": next((m for m in ("nearest", "cubic") if m in mode), "linear")}
    has_both, has_sizes = 4 <= call.layer.version < 11, call.get("shape_calculation_mode", "sizes") == "sizes"
    if axes := call.values(3 if has_both else 2):
        attributes["axes"] = axes
    if has_sizes:
        return Mapped("Resize", [call.inputs[0], None, None, _as_int64(call, 1)], attributes)
    slot = 2 if has_both else 1
    scales = call.assembler.constant(values, "float32") if (values := call.values(slot)) else call.inputs[slot]
    return Mapped("Resize", [call.inputs[0], None, scales], attributes)


def _as_int64(call: Call, slot: int) -> int | None:
    """ONNX takes sizes only in that type, even where they are computed."""
    listed, assembler = call.listed(slot), call.assembler
    if assembler.dtype(listed) == "int64":
        return listed
    name = f"{call.layer.name}/Cast"
    result = assembler.tensor(name, "int64", assembler.shape(listed))
    assembler.add(name, "Cast", Mapped("Cast", [listed], {"to": CODE_OF_DTYPE["int64"]}), [result], domain="")
    return result


def _pad(call: Call) -> Mapped:
    before, after, mode = call.values(1), call.values(2), call.get("pad_mode")
    attributes = {"mode": mode if mode in ("reflect", "edge") else "constant"}
    if before is not None and after is not None:
        return Mapped("Pad", [call.inputs[0], call.assembler.constant(before + after)], attributes)
    name, sides = f"{call.layer.name}/Concat", [_as_int64(call, 1), _as_int64(call, 2)]
    pads = call.assembler.tensor(name, "int64", [2 * call.rank()])
    call.assembler.add(name, "Concat", Mapped("Concat", sides, {"axis": 0}), [pads], domain="")
    return Mapped("Pad", [call.inputs[0], pads], attributes)


def _slice(call: Call) -> Mapped:
    """ONNX has the axes before the steps."""
    axes = _as_int64(call, 4) if len(call.inputs) > 4 else None
    return Mapped("Slice", [call.inputs[0], _as_int64(call, 1), _as_int64(call, 2), axes, _as_int64(call, 3)])


def _strided_slice(call: Call) -> Mapped:
    names = ("begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask", "ellipsis_mask")
    ones = (
        []
        if len(call.inputs) > 3
        else [call.assembler.constant([1] * min(call.assembler.sizes(call.inputs[1])[0], 64))]
    )
    return Mapped("tflite::STRIDED_SLICE", call.inputs + ones, {name: mask_of(call.get(name, [])) for name in names})


def _split(call: Call) -> Mapped:
    data, axis, *lengths = call.inputs
    operands = [data, *lengths, axis]
    return Mapped("tflite::SPLIT_V" if lengths else "tflite::SPLIT", operands, {"num_splits": len(call.outputs)})


def _broadcast(call: Call) -> Mapped:
    return Mapped("Expand", call.inputs[:2], is_declared=str(call.get("mode")).lower() == "explicit")


def _top_k(call: Call) -> Mapped:
    if call.get("axis") in (-1, call.rank() - 1):
        return call.typed("TOPK_V2", call.inputs)
    return Mapped("TopK", [call.inputs[0], call.listed(1)])


def _recurrent(call: Call) -> Mapped:
    kind = call.layer.type.removesuffix("Sequence").removesuffix("Cell")
    states = call.inputs[1 : 3 if kind == "LSTM" else 2]
    is_cell = call.layer.type.endswith("Cell")
    weights = call.inputs[1 + len(states) :] if is_cell else call.inputs[2 + len(states) :]
    attributes = {
        "directions": 2 if call.get("direction") == "bidirectional" else 1,
        "layouts": ["bi", "bh", "bh"] if is_cell else ["bsi", "bdsh", "bdh", "bdh"],
    }
    return Mapped(RECURRENT[kind], [call.inputs[0], *[*weights[:3], *[None] * 6][:6], *states], attributes)


def _cast(call: Call) -> Mapped:
    dtype = call.assembler.dtype(call.outputs[0]) or ""
    is_plain = dtype in CODE_OF_DTYPE and call.assembler.dtype(call.inputs[0]) in CODE_OF_DTYPE
    return Mapped("Cast", call.inputs, {"to": CODE_OF_DTYPE[dtype]}) if is_plain else call.typed("CAST", call.inputs)


def _blocks(call: Call) -> Mapped:
    return Mapped(call.layer.type, call.inputs, {"blocksize": call.get("block_size", 1)})


def _scatter(call: Call) -> Mapped:
    if call.layer.type == "ScatterUpdate":
        return Mapped("tflite::DYNAMIC_UPDATE_SLICE", [call.inputs[0], call.inputs[2], call.inputs[1]])
    return Mapped("ScatterElements", call.inputs[:3], {"axis": (call.values(3) or [0])[0]})


def _gather(call: Call) -> Mapped:
    axis = call.values(2)
    attributes = {"axis": axis[0] if axis else 0}
    return Mapped("tflite::GATHER" if call.get("batch_dims") else "Gather", call.inputs[:2], attributes, axis is None)


def _divide(call: Call) -> Mapped:
    is_floored = call.get("m_pythondiv", 1) and "int" in (call.assembler.dtype(call.inputs[0]) or "")
    return Mapped("tflite::FLOOR_DIV" if is_floored else "Div", call.inputs)


def _bitwise(call: Call) -> Mapped:
    """ONNX has other operators for booleans."""
    is_logical = call.assembler.dtype(call.inputs[0]) == "bool"
    return Mapped(call.layer.type.removeprefix("Bitwise") if is_logical else call.layer.type, call.inputs)


def _squeeze(call: Call) -> Mapped:
    axes = [_as_int64(call, 1)] if len(call.inputs) > 1 else []
    return Mapped(call.layer.type, [call.inputs[0], *axes])


_TRANSLATORS: dict[str, Callable[[Call], Mapped]] = {
    "Convolution GroupConvolution ConvolutionBackpropData GroupConvolutionBackpropData": _convolution,
    "MaxPool AvgPool": _pool,
    "MatMul": _product,
    "ScaledDotProductAttention": _attention,
    "MVN": _normalization,
    "BatchNormInference": _batch_norm,
    "PReLU PRelu": _prelu,
    "Interpolate": _resize,
    "Pad": _pad,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "Split VariadicSplit": _split,
    "Broadcast": _broadcast,
    "TopK": _top_k,
    "LSTMSequence GRUSequence RNNSequence LSTMCell GRUCell RNNCell": _recurrent,
    "Convert": _cast,
    "DepthToSpace SpaceToDepth": _blocks,
    "ScatterUpdate ScatterElementsUpdate": _scatter,
    "Gather": _gather,
    "Divide": _divide,
    "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor": _bitwise,
    "Einsum": lambda call: Mapped("Einsum", call.inputs, {"equation": str(call.layer.attributes["equation"])}),
    "Squeeze Unsqueeze": _squeeze,
    "Reshape": lambda call: Mapped("Reshape", call.inputs, {"allowzero": int(not call.get("special_zero"))}),
    "ShapeOf": lambda call: call.typed("SHAPE", call.inputs),
    "Range": lambda call: call.typed("RANGE", call.inputs),
    "NotEqual": lambda call: call.typed("NOT_EQUAL", call.inputs),
    "IsFinite": lambda call: Mapped("IsInf", call.inputs),
    "GridSample": lambda call: Mapped("GridSample", call.inputs, {"mode": str(call.get("mode")).removeprefix("bi")}),
}
_TRANSLATED = {name: translate for names, translate in _TRANSLATORS.items() for name in names.split()}
OPERATOR_NAMES = frozenset([*_TRANSLATED, *_SAME, *_UNARY, *_REDUCTIONS, *_DECLARED])
