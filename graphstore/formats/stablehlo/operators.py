"""StableHLO's operators as ours. Most are a word in a table."""

import re
from collections.abc import Callable
from string import ascii_letters
from typing import Any, NamedTuple

from graphstore.formats.assembly import Assembler, Mapped, pairs
from graphstore.formats.stablehlo.syntax import Operation, integers_in
from graphstore.ir.graph import ELEMENTWISE_NODE
from graphstore.ops.compiled import CONV, CONV_TRANSPOSE, DYNAMIC_SLICE, GATHER_SLICES

_BINARY = pairs("add=Add subtract=Sub multiply=Mul divide=Div power=Pow remainder=Mod select=Where")
_BINARY |= pairs("atan2=ATAN2 shift_left=RIGHT_SHIFT shift_right_logical=RIGHT_SHIFT", "tflite::")
_BINARY["shift_right_arithmetic"] = _BINARY["shift_left"]
_UNARY = pairs("""
    abs=Abs ceil=Ceil cosine=Cos sine=Sin tan=Tan tanh=Tanh exponential=Exp floor=Floor log=Log logistic=Sigmoid
    negate=Neg sign=Sign sqrt=Sqrt round_nearest_even=Round round_nearest_afz=Round erf=Erf acos=Acos acosh=Acosh
    asin=Asin asinh=Asinh atan=Atan atanh=Atanh cosh=Cosh sinh=Sinh is_finite=IsInf
""")
_UNARY |= pairs("square=SQUARE reverse=REVERSE_V2", "tflite::")
_UNARY |= dict.fromkeys(
    """rsqrt cbrt exponential_minus_one log_plus_one erfc erf_inv lgamma digamma popcnt count_leading_zeros
    reduce_precision""".split(),
    "tflite::RSQRT",
)
_DECLARED = pairs(
    "fft=DFT rng=RandomUniform rng_bit_generator=RandomUniform triangular_solve=graphstore::TriangularSolve"
)
_DECLARED |= dict.fromkeys(["real", "imag", "complex"], ELEMENTWISE_NODE)
_COMPARISONS = pairs("EQ=EQUAL NE=NOT_EQUAL LT=LESS LE=LESS_EQUAL GT=GREATER GE=GREATER_EQUAL")
_LOGIC = pairs("and=And or=Or xor=Xor not=Not")
_REDUCERS = pairs("add=SUM multiply=REDUCE_PROD maximum=REDUCE_MAX minimum=REDUCE_MIN or=REDUCE_ANY and=REDUCE_ALL")
# Their operands may be smaller than their result.
BROADCASTING = frozenset([*_BINARY, "and", "or", "xor", "compare", "maximum", "minimum"])
# These count as one operator, and not as their decomposition.
COMPOSITES = frozenset(f"chlo.{name}" for name in [*_UNARY, "top_k"])


class Call(NamedTuple):
    assembler: Assembler
    operation: Operation
    op_type: str
    inputs: list[int]
    outputs: list[int]

    def numbers(self, *keys: str) -> list[int]:
        return self.operation.numbers(*keys)

    def rank(self, slot: int = 0) -> int:
        return len(self.assembler.shape(self.inputs[slot]))

    def typed(self, name: str, inputs: list[int], **attributes: Any) -> Mapped:
        """One of TFLite's operators, whose results may have any type."""
        dtypes = list(map(self.assembler.dtype, self.outputs))
        return Mapped(f"tflite::{name}", inputs, {"output_dtypes": dtypes, **attributes})

    def reducer(self) -> str:
        """The one operator that it folds its elements with."""
        if applied := re.search(r"applies \w+\.(\w+)", self.operation.text):
            return applied[1]
        steps = self.operation.regions[0].operations[:-1]
        return steps[0].name.rpartition(".")[2] if len(steps) == 1 else ""


def mapped(call: Call) -> Mapped:
    kind = call.op_type
    if kind in _TRANSLATED:
        return _TRANSLATED[kind](call)
    if kind in _LOGIC:
        return Mapped(("" if call.assembler.dtype(call.inputs[0]) == "bool" else "Bitwise") + _LOGIC[kind], call.inputs)
    operator = _BINARY.get(kind) or _UNARY.get(kind) or _DECLARED.get(kind, "")
    return Mapped(operator, call.inputs, is_declared=kind in _DECLARED)


def _axis_pairs(call: Call, kind: str) -> tuple[list[int], list[int]]:
    if short := re.search(rf"{kind}_dims = (\[[^]]*+\]) x (\[[^]]*+\])", call.operation.text):
        return integers_in(short[1]), integers_in(short[2])
    return call.numbers(f"lhs_{kind}_dimensions"), call.numbers(f"rhs_{kind}_dimensions")


def _dot_general(call: Call) -> Mapped:
    """The result has the batch axes, then the left operand's own, then the right one's."""
    batch, summed = _axis_pairs(call, "batching"), _axis_pairs(call, "contracting")
    left_rank, right_rank, leading = call.rank(0), call.rank(1), list(range(len(batch[0])))
    is_matrix = right_rank == len(leading) + 2 and (not leading or left_rank == right_rank)
    if is_matrix and batch == (leading, leading) and summed[0] == [left_rank - 1] and len(summed[1]) == 1:
        has_one_type = len({call.assembler.dtype(t) for t in call.inputs + call.outputs}) == 1
        if summed[1] == [right_rank - 2] and has_one_type:
            return Mapped("MatMul", call.inputs)
        return call.typed("BATCH_MATMUL", call.inputs, transB=int(summed[1] == [right_rank - 1]))
    left, right = list(ascii_letters[:left_rank]), list(ascii_letters[left_rank : left_rank + right_rank])
    for own, other in zip(batch[0] + summed[0], batch[1] + summed[1], strict=True):
        right[other] = left[own]
    result = [left[axis] for axis in batch[0]] + [a for a in left + right if (a in left) != (a in right)]
    return Mapped("Einsum", call.inputs, {"equation": f"{''.join(left)},{''.join(right)}->{''.join(result)}"})


def _sides(pads: list[int], rank: int) -> list[int]:
    """ONNX lists every axis's start, then every axis's end. One number stands for all."""
    pads = pads * 2 * rank if len(pads) == 1 else pads or [0] * 2 * rank
    return pads[::2] + pads[1::2]


def _convolution(call: Call) -> Mapped:
    layouts = re.findall(r"\[([bfio\d, ]*+)\]x\[([bfio\d, ]*+)\]->\[([bfio\d, ]*+)\]", call.operation.text)[0]
    data, filters, result = (re.sub(r"\d+", "s", "".join(layout.split(", "))) for layout in layouts)
    rank, is_static = call.rank() - 2, call.op_type == "convolution"
    spread = call.numbers("lhs_dilate", "lhs_dilation")
    attributes: dict[str, Any] = {
        "filters": " ".join({"s": "taps", "i": "in", "o": "out"}[letter] for letter in filters),
        "strides": call.numbers("stride", "window_strides") or [1] * rank,
        "dilations": call.numbers("rhs_dilate", "rhs_dilation") or [1] * rank,
        "pads": _sides(call.numbers("pad", "padding"), rank),
        "group": (call.numbers("feature_group_count") or [1])[0],
        "channels_last": int(data == "bsf"),
        "dtype": call.assembler.dtype(call.outputs[0]),
    }
    is_usual = is_static and data == result and data in ("bsf", "bfs")
    if max(spread, default=1) == 1 or max(attributes["strides"]) > 1:
        if is_usual and (data, filters) == ("bfs", "ois") and max(spread, default=1) == 1:
            return Mapped("Conv", call.inputs, attributes)
        return Mapped(CONV, call.inputs[:2], attributes, not is_usual or max(spread, default=1) > 1)
    # A convolution of a dilated input is a transposed one, whose pads crop.
    kernel = call.assembler.sizes(call.inputs[1])[filters.index("s") :][:rank]
    reach = [(taps - 1) * gap for taps, gap in zip(kernel, attributes["dilations"])]
    attributes |= {"strides": spread, "pads": [whole - pad for whole, pad in zip(reach * 2, attributes["pads"])]}
    return Mapped(CONV_TRANSPOSE, call.inputs[:2], attributes, not is_usual)


def _reduce(call: Call) -> Mapped:
    axes = call.assembler.constant(call.numbers("dimensions"))
    if len(call.outputs) == 2:  # the greatest value and its index
        return call.typed("ARG_MAX", [call.inputs[0], axes], keepdims=0)._replace(is_declared=True)
    name = _REDUCERS.get(call.reducer())
    return call.typed(name, [call.inputs[0], axes], keepdims=0) if name else Mapped("", call.inputs)


def _reduce_window(call: Call) -> Mapped:
    window, rank, reducer = call.numbers("window_dimensions"), call.rank(), call.reducer()
    pads, wide = _sides(call.numbers("padding"), rank), [axis for axis, size in enumerate(window) if size > 1]
    if len(wide) == 1 and reducer == "add" and window[wide[0]] - 1 == sum(pads) == max(pads):
        return Mapped("CumSum", [call.inputs[0], call.assembler.constant(wide[0])])
    if reducer not in ("add", "maximum", "minimum"):
        return Mapped("", call.inputs)
    is_last = window[-1] == 1 and rank > 2
    is_image = rank > 2 and window[0] == 1 and (is_last or window[1] == 1)
    spatial = slice(None) if not is_image else slice(1, -1) if is_last else slice(2, None)
    attributes = {
        "kernel_shape": window[spatial],
        "strides": (call.numbers("window_strides") or [1] * rank)[spatial],
        "dilations": (call.numbers("window_dilations") or [1] * rank)[spatial],
        "pads": pads[:rank][spatial] + pads[rank:][spatial],
        "channels_last": int(is_last),
    }
    names = ("tflite::AVERAGE_POOL_2D", "tflite::MAX_POOL_2D") if is_last else ("AveragePool", "MaxPool")
    return Mapped(names[0] if reducer == "add" else names[1], call.inputs[:1], attributes, not is_image)


def _bound(call: Call) -> Mapped:
    """Against one constant number, a maximum or a minimum is an activation."""
    is_lower = call.op_type == "maximum"
    for data, limit in (call.inputs, call.inputs[::-1]):
        values = call.assembler.values(limit)
        if values and not call.assembler.shape(limit) and "float" in (call.assembler.dtype(data) or ""):
            if is_lower and values == [0]:
                return Mapped("Relu", [data])
            return Mapped("Clip", [data, limit] if is_lower else [data, None, limit])
    return Mapped("Max" if is_lower else "Min", call.inputs)


def _slice(call: Call) -> Mapped:
    starts, ends, steps = call.numbers("start_indices"), call.numbers("limit_indices"), call.numbers("strides")
    if not starts:
        ranges = [[*map(int, part.split(":")), 1] for part in re.findall(r"\d+:\d+(?::\d+)?", call.operation.text)]
        starts, ends, steps = ([bounds[place] for bounds in ranges] for place in range(3))
    # An axis that is taken whole is left out, so that it may have another size.
    shape = call.assembler.shape(call.inputs[0])
    axes = [axis for axis, size in enumerate(shape) if (starts[axis], ends[axis], steps[axis]) != (0, size, 1)]
    lists = [[starts[a] for a in axes], [ends[a] for a in axes], axes, [steps[a] for a in axes]]
    return Mapped("Slice", [call.inputs[0], *map(call.assembler.constant, lists)])


def _pad(call: Call) -> Mapped:
    pads = call.numbers("low", "edge_padding_low") + call.numbers("high", "edge_padding_high")
    return Mapped("Pad", [call.inputs[0], call.assembler.constant(pads)])


def _gather(call: Call) -> Mapped:
    lists = ("offset_dims", "collapsed_slice_dims", "operand_batching_dims", "slice_sizes")
    attributes: dict[str, Any] = {name: call.numbers(name) for name in lists}
    return Mapped(
        GATHER_SLICES, call.inputs, attributes | {"index_vector_dim": (call.numbers("index_vector_dim") or [0])[0]}
    )


def _reshape(call: Call) -> Mapped:
    sizes = call.inputs[1:] or [call.assembler.constant(call.assembler.sizes(call.outputs[0]))]
    return Mapped("Reshape", [call.inputs[0], *sizes], {"allowzero": 1})


def _iota(call: Call) -> Mapped:
    if not call.inputs and len(sizes := call.assembler.sizes(call.outputs[0])) == 1:
        return call.typed("RANGE", [call.assembler.constant(number) for number in (0, sizes[0], 1)])
    sizes_operand = call.inputs or [call.assembler.constant(call.assembler.sizes(call.outputs[0]))]
    return Mapped("graphstore::Iota", sizes_operand, {"dtype": call.assembler.dtype(call.outputs[0])})


def _compare(call: Call) -> Mapped:
    return call.typed(_COMPARISONS[re.findall(r"\b(?:EQ|NE|LT|LE|GT|GE)\b", call.operation.text)[0]], call.inputs)


def _dimension_size(call: Call) -> Mapped:
    return Mapped("graphstore::DimensionSize", call.inputs, {"axis": call.numbers("dim", "dimension")[0]})


def _scatter(call: Call) -> Mapped:
    reduction = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}.get(call.reducer(), "none")
    return Mapped("graphstore::ScatterSlices", call.inputs, {"reduction": reduction})


_TRANSLATORS: dict[str, Callable[[Call], Mapped]] = {
    "dot_general": _dot_general,
    "dot": lambda call: Mapped("MatMul", call.inputs),
    "convolution dynamic_conv": _convolution,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "maximum minimum": _bound,
    "slice": _slice,
    "pad": _pad,
    "gather dynamic_gather": _gather,
    "reshape dynamic_reshape": _reshape,
    "iota dynamic_iota": _iota,
    "compare": _compare,
    "get_dimension_size": _dimension_size,
    "scatter": _scatter,
    "clamp": lambda call: Mapped("Clip", [call.inputs[1], call.inputs[0], call.inputs[2]]),
    "convert uniform_quantize uniform_dequantize": lambda call: call.typed("CAST", call.inputs),
    "bitcast_convert": lambda call: call.typed("BITCAST", call.inputs),
    "concatenate": lambda call: Mapped("Concat", call.inputs, {"axis": call.numbers("dim", "dimension")[0]}),
    "transpose": lambda call: Mapped("Transpose", call.inputs, {"perm": call.numbers("dims", "permutation")}),
    "dynamic_slice": lambda call: Mapped(DYNAMIC_SLICE, call.inputs, {"sizes": call.numbers("sizes", "slice_sizes")}),
    "real_dynamic_slice": lambda call: Mapped("tflite::STRIDED_SLICE", call.inputs),
    "dynamic_update_slice": lambda call: Mapped("tflite::DYNAMIC_UPDATE_SLICE", call.inputs),
    "top_k": lambda call: call.typed("TOPK_V2", [call.inputs[0], call.assembler.constant(call.numbers("k")[0])]),
    "sort": lambda call: Mapped("graphstore::Sort", call.inputs),
    "batch_norm_inference": lambda call: Mapped("BatchNormalization", call.inputs, is_declared=True),
}
_TRANSLATED = {name: translate for names, translate in _TRANSLATORS.items() for name in names.split()}
# With those that `convert` handles itself.
OPERATOR_NAMES = frozenset(
    [
        *_TRANSLATED,
        *_BINARY,
        *_UNARY,
        *_LOGIC,
        *_DECLARED,
        "broadcast_in_dim",
        "dynamic_broadcast_in_dim",
        "case",
        "if",
        "while",
    ]
)
