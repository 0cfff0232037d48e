"""The operators of Core ML's intermediate language as ours. Most are a word in a table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphstore.formats.assembly import Assembler, Mapped, mask_of, pairs
from graphstore.ops.compiled import DECOMPRESS, RECURRENT

# The operands that each takes as data, in our order. Its other operands become attributes, under their own names.
_TABLES = {
    "x": pairs("""
        abs=Abs acos=Acos asin=Asin atan=Atan atanh=Atanh ceil=Ceil clip=Clip cos=Cos cosh=Cosh erf=Erf exp=Exp exp2=Exp
        floor=Floor identity=Identity log=Log logical_not=Not round=Round sign=Sign sin=Sin sinh=Sinh sqrt=Sqrt tan=Tan
        tanh=Tanh inverse=Reciprocal threshold=Clip relu=Relu relu6=Clip clamped_relu=Clip leaky_relu=LeakyRelu elu=Elu
        gelu=Gelu sigmoid=Sigmoid sigmoid_hard=HardSigmoid silu=Swish softplus=Softplus softplus_parametric=Softplus
        softsign=Softsign thresholded_relu=ThresholdedRelu scaled_tanh=Tanh linear_activation=LeakyRelu softmax=Softmax
        flatten2d=Flatten local_response_norm=LRN l2_norm=LpNormalization band_part=Trilu
    """) | pairs("rsqrt=RSQRT square=SQUARE reverse=REVERSE_V2", "tflite::"),
    "x y": pairs("""
        add=Add sub=Sub mul=Mul real_div=Div pow=Pow mod=Mod maximum=Max minimum=Min equal=Equal less=Less
        less_equal=LessOrEqual greater=Greater greater_equal=GreaterOrEqual logical_and=And logical_or=Or
        logical_xor=Xor
    """) | pairs("floor_div=FLOOR_DIV", "tflite::"),
    "cond a b": pairs("select=Where"),
    "x shape": pairs("reshape=Reshape"),
    "x reps": pairs("tile=TILE", "tflite::"),
    "x begin size": pairs("slice_by_size=SLICE", "tflite::"),
    "x update begin": pairs("slice_update=DYNAMIC_UPDATE_SLICE", "tflite::"),
    "x indices": pairs("gather_along_axis=GatherElements gather_nd=GatherND") | pairs("gather=GATHER", "tflite::"),
    "data indices updates": pairs("""
        scatter_along_axis=ScatterElements scatter_nd=ScatterND scatter=graphstore::ScatterSlices
    """),
    "x gamma beta mean variance": pairs("batch_norm=BatchNormalization"),
    "input": pairs("read_state=Identity"),
    "input data": pairs("write_state=ASSIGN_VARIABLE", "tflite::"),
    "state value": pairs("coreml_update_state=DYNAMIC_UPDATE_SLICE", "tflite::"),
}  # fmt: skip
_LISTED = {name: (operator, order.split()) for order, table in _TABLES.items() for name, operator in table.items()}
# Their results have the type that the file states.
_TYPED = {
    "cast": "CAST x", "shape": "SHAPE x", "not_equal": "NOT_EQUAL x y", "stack": "PACK values", "topk": "TOPK_V2 x k",
    "range_1d": "RANGE start end step", "fill": "FILL shape value", "fill_like": "ZEROS_LIKE ref_tensor",
    "quantize": "QUANTIZE input scale zero_point", "dequantize": "DEQUANTIZE input scale zero_point",
    "non_zero": "WHERE x",
}  # fmt: skip
_DECLARED = pairs("""
    one_hot=OneHot resample=GridSample affine=GridSample crop=Slice sliding_windows=Slice reshape_like=Reshape
    argsort=TopK random_normal=RandomNormal random_uniform=RandomUniform random_bernoulli=Bernoulli
    space_to_batch=SpaceToDepth batch_to_space=DepthToSpace
""")
_REDUCTIONS = pairs("""
    reduce_mean=ReduceMean reduce_sum=ReduceSum reduce_max=ReduceMax reduce_min=ReduceMin reduce_prod=ReduceProd
    reduce_l1_norm=ReduceL1 reduce_l2_norm=ReduceL2 reduce_log_sum=ReduceLogSum reduce_log_sum_exp=ReduceLogSumExp
    reduce_sum_square=ReduceSumSquare
""")
# The stored operands of each way of compressing a weight, with the one that holds its values first.
_COMPRESSED = {
    "affine_dequantize": "quantized_data scale zero_point", "blockwise_shift_scale": "data scale offset",
    "lut_to_dense": "indices lut", "sparse_to_dense": "nonzero_data mask", "cast": "source_val",
    "lut_to_sparse": "indices_nonzero_data indices_mask lut",
    "sparse_blockwise_shift_scale": "nonzero_data data_mask scale offset",
}  # fmt: skip
_AUTO_PADS = {"same": "SAME_UPPER", "same_lower": "SAME_LOWER", "valid": "VALID"}


class Call(NamedTuple):
    assembler: Assembler
    op_type: str
    # Each is a tensor's id, or a constant that can give its `settings()` or become a `tensor()`.
    operands: dict[str, list[Any]]
    outputs: list[int | None]

    def tensors(self, *names: str) -> list[int | None]:
        """None for each that is left out, but for those at the end."""
        values = [value for name in names for value in self.operands.get(name, [None])]
        while values and values[-1] is None:
            values.pop()
        return [value if value is None or isinstance(value, int) else value.tensor() for value in values]

    def listed(self, name: str) -> list[Any] | None:
        """None unless it is a small constant."""
        value = (self.operands.get(name) or [None])[0]
        return None if value is None or isinstance(value, int) else value.settings()

    def integers(self, name: str) -> list[int]:
        return [int(number) for number in self.listed(name) or ()]

    def get(self, name: str, default: Any = None) -> Any:
        value = (self.listed(name) or [default])[0]
        return value if default is None else type(default)(value)

    def rank(self, name: str = "x") -> int:
        return len(self.assembler.shape(self.tensors(name)[0]))

    def settings(self, *taken: str) -> dict[str, Any]:
        """The constant operands, but for those `taken` as data."""
        found = {name: self.listed(name) for name in self.operands if name not in taken}
        lists = {
            name: [int(v) if isinstance(v, bool) else v for v in values] for name, values in found.items() if values
        }
        return {name: values[0] if len(values) == 1 else values for name, values in lists.items()}


def mapped(call: Call) -> Mapped:
    kind = call.op_type
    if kind in _TRANSLATED:
        return _TRANSLATED[kind](call)
    if kind in _LISTED:
        operator, order = _LISTED[kind]
        return Mapped(operator, call.tensors(*order), call.settings(*order))
    if kind in _TYPED:
        name, *order = _TYPED[kind].split()
        return _typed(call, name, call.tensors(*order), **call.settings(*order))
    names = sorted(call.operands, key=lambda name: (name != "x", name))
    data = [name for name in names if call.listed(name) is None or len(call.listed(name) or ()) > 1]
    return Mapped(_DECLARED.get(kind, ""), call.tensors(*data), call.settings(*data), kind in _DECLARED)


def _typed(call: Call, name: str, inputs: list[int | None], **attributes: Any) -> Mapped:
    dtypes = list(map(call.assembler.dtype, call.outputs))
    return Mapped(f"tflite::{name}", inputs, attributes | {"output_dtypes": dtypes})


def _window(call: Call) -> dict[str, Any]:
    attributes: dict[str, Any] = {name: sizes for name in ("strides", "dilations") if (sizes := call.integers(name))}
    if auto_pad := _AUTO_PADS.get(call.get("pad_type", "valid").lower()):
        return attributes | {"auto_pad": auto_pad}
    pads = call.integers("pad")
    return attributes | {"pads": pads[::2] + pads[1::2]}


def _convolution(call: Call) -> Mapped:
    inputs, attributes = call.tensors("x", "weight", "bias"), _window(call) | {"group": call.get("groups", 1)}
    if call.op_type == "conv":
        return Mapped("Conv", inputs, attributes)
    if sizes := call.integers("output_shape"):
        attributes["output_shape"] = sizes[2:]
    return Mapped("ConvTranspose", inputs, attributes)


def _pool(call: Call) -> Mapped:
    operator = {"max_pool": "MaxPool", "avg_pool": "AveragePool", "l2_pool": "LpPool"}[call.op_type]
    attributes = {"kernel_shape": call.integers("kernel_sizes"), "ceil_mode": call.get("ceil_mode", 0)}
    return Mapped(operator, call.tensors("x"), attributes | _window(call))


def _product(call: Call) -> Mapped:
    inputs, flags = call.tensors("x", "y"), {"transA": call.get("transpose_x", 0), "transB": call.get("transpose_y", 0)}
    return Mapped("tflite::BATCH_MATMUL", inputs, flags) if any(flags.values()) else Mapped("MatMul", inputs)


def _attention(call: Call) -> Mapped:
    heads = {"q_num_heads": 1, "kv_num_heads": 1} if call.rank("query") == 3 else {}
    return Mapped("Attention", call.tensors("query", "key", "value", "attn_mask"), heads)


def _normalization(call: Call) -> Mapped:
    data, *learned = call.tensors("x", "gamma", "beta")
    if call.op_type == "instance_norm" and len(learned) == 2:
        return Mapped("InstanceNormalization", [data, *learned])
    spatial = range(2, call.rank()) if call.op_type == "instance_norm" else range(call.rank())
    axes = sorted(axis % call.rank() for axis in call.integers("axes") or spatial)
    if not learned and axes != [call.rank() - 1]:
        return Mapped("MeanVarianceNormalization", [data], {"axes": axes})
    scale = (
        learned[0]
        if learned and learned[0] is not None
        else call.assembler.constant(1, call.assembler.dtype(data) or "")
    )
    return Mapped("LayerNormalization", [data, scale, *learned[1:]], {"axis": axes[0]})


def _with_axes(call: Call) -> Mapped:
    operator = _REDUCTIONS.get(call.op_type) or {"squeeze": "Squeeze", "expand_dims": "Unsqueeze"}[call.op_type]
    axes = [call.assembler.constant(call.integers("axes"))] if "axes" in call.operands else []
    attributes = {"keepdims": call.get("keep_dims", 0)} if call.op_type in _REDUCTIONS else {}
    return Mapped(operator, [*call.tensors("x"), *axes], attributes)


def _along_axis(call: Call) -> Mapped:
    inputs = [*call.tensors("x"), call.assembler.constant(call.get("axis", 0 if call.op_type == "cumsum" else -1))]
    if call.op_type == "cumsum":
        return Mapped("CumSum", inputs)
    return _typed(call, "ARG_MAX" if "max" in call.op_type else "ARG_MIN", inputs, keepdims=call.get("keep_dims", 0))


def _concat(call: Call) -> Mapped:
    """It also joins scalars into a list."""
    parts = call.tensors("values")
    for place, part in enumerate(parts):
        if part is not None and not call.assembler.shape(part):
            parts[place] = call.assembler.adapt("Unsqueeze", part, [0], [1])
    return Mapped("Concat", parts, {"axis": call.get("axis", 0)})


def _split(call: Call) -> Mapped:
    inputs = [*call.tensors("x", "split_sizes"), call.assembler.constant(call.get("axis", 0))]
    return Mapped("tflite::SPLIT_V" if len(inputs) > 2 else "tflite::SPLIT", inputs, {"num_splits": len(call.outputs)})


def _slice(call: Call) -> Mapped:
    masks = {"begin_mask": "begin_mask", "end_mask": "end_mask", "shrink_axis_mask": "squeeze_mask"}
    steps = call.assembler.constant(call.integers("stride") or [1] * call.rank())
    attributes = {ours: mask_of(call.integers(theirs)) for ours, theirs in masks.items()}
    return Mapped("tflite::STRIDED_SLICE", [*call.tensors("x", "begin", "end"), steps], attributes)


def _pad(call: Call) -> Mapped:
    """It lists both sides of each of the last axes."""
    pads = call.integers("pad")
    pads = [0] * (2 * call.rank() - len(pads)) + pads
    mode = {"replicate": "edge", "reflect": "reflect"}.get(call.get("mode", ""), "constant")
    return Mapped("Pad", [*call.tensors("x"), call.assembler.constant(pads[::2] + pads[1::2])], {"mode": mode})


def _resize(call: Call) -> Mapped:
    is_nearest = "nearest" in (call.op_type + call.get("interpolation_mode", "")).lower()
    attributes = {"mode": "nearest" if is_nearest else "linear", "axes": [call.rank() - 2, call.rank() - 1]}
    if call.op_type.startswith("upsample"):
        scales = [call.get(f"scale_factor_{axis}", 1.0) for axis in ("height", "width")]
        return Mapped("Resize", [*call.tensors("x"), None, call.assembler.constant(scales, "float32")], attributes)
    sizes = [size if isinstance(size, int) else 1 for size in call.assembler.shape(call.outputs[0])[-2:]]
    inputs = [*call.tensors("x"), None, None, call.assembler.constant(sizes)]
    return Mapped("Resize", inputs, attributes, None in call.assembler.shape(call.outputs[0])[-2:])


def _prelu(call: Call) -> Mapped:
    data, slope = call.tensors("x", "alpha")
    shape = [*call.assembler.sizes(slope), *[1] * (call.rank() - 2)]
    return Mapped("PRelu", [data, slope if slope is None else call.assembler.adapt("Reshape", slope, shape, shape)])


def _recurrent(call: Call) -> Mapped:
    names = [name + side for side in ("", "_back") for name in ("weight_ih", "weight_hh", "bias")]
    inputs = call.tensors("x", *names, "initial_h", "initial_c")
    attributes = {
        "hidden_size": call.assembler.sizes(inputs[2])[-1],
        "directions": 2 if call.get("direction") == "bidirectional" else 1,
        "layouts": ["sbi", "sbw" if call.get("output_sequence") else "1bw", "bw", "bw"],
    }
    return Mapped(RECURRENT[call.op_type.upper()], inputs, attributes)


def _blocks(call: Call) -> Mapped:
    size = call.get("block_size") or call.get("upscale_factor") or call.get("downscale_factor", 1)
    operator = "DepthToSpace" if call.op_type in ("depth_to_space", "pixel_shuffle") else "SpaceToDepth"
    return Mapped(operator, call.tensors("x"), {"blocksize": size})


def _decompress(call: Call) -> Mapped:
    """One that keeps a weight sparse gives its mask first, and ours gives the values first."""
    call.outputs.reverse()
    attributes = {"dtype": call.assembler.dtype(call.outputs[0]), "shape": call.assembler.sizes(call.outputs[0])}
    return Mapped(DECOMPRESS, call.tensors(*_COMPRESSED[call.op_type.removeprefix("constexpr_")].split()), attributes)


_TRANSLATORS: dict[str, Callable[[Call], Mapped]] = {
    "conv conv_transpose": _convolution,
    "max_pool avg_pool l2_pool": _pool,
    "matmul": _product,
    "scaled_dot_product_attention": _attention,
    "layer_norm instance_norm": _normalization,
    " ".join([*_REDUCTIONS, "squeeze", "expand_dims"]): _with_axes,
    "reduce_argmax reduce_argmin cumsum": _along_axis,
    "split": _split,
    "slice_by_index": _slice,
    "pad": _pad,
    "upsample_bilinear upsample_nearest_neighbor resize_bilinear resize_nearest_neighbor resize": _resize,
    "prelu": _prelu,
    "lstm gru rnn": _recurrent,
    "depth_to_space space_to_depth pixel_shuffle pixel_unshuffle": _blocks,
    " ".join(f"constexpr_{name}" for name in _COMPRESSED): _decompress,
    "linear": lambda call: Mapped(
        "tflite::FULLY_CONNECTED", call.tensors("x", "weight", "bias"), {"transB": 1, "keep_num_dims": 1}
    ),
    "transpose": lambda call: Mapped(
        "Transpose", call.tensors("x"), {"perm": [axis % call.rank() for axis in call.integers("perm")]}
    ),
    "concat": _concat,
    "einsum": lambda call: Mapped("Einsum", call.tensors("values"), {"equation": call.get("equation", "")}),
}
_TRANSLATED = {name: translate for names, translate in _TRANSLATORS.items() for name in names.split()}
OPERATOR_NAMES = frozenset([*_TRANSLATED, *_LISTED, *_TYPED, *_DECLARED, "cond", "while_loop"])
