"""Element-wise operators: one FLOP an output element, whatever the function."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from graphstore.ir.graph import ELEMENTWISE_NODE
from graphstore.ir.spec import Array, Spec, spec_of
from graphstore.ops.axes import numbered, pointwise, rank_of
from graphstore.ops.registry import (
    Axes,
    Cost,
    Described,
    Fold,
    Gradient,
    Op,
    Output,
    broadcast,
    expect_broadcast,
    like_input,
    mark,
    microsoft,
    nothing,
    rule,
    shapes,
    sign,
    slots,
)
from graphstore.ops.training import FROM_INPUTS, FROM_OTHER_FACTOR, FROM_OUTPUT, LINEAR

_ARITHMETIC = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil
    Cos Cosh Div Equal Erf Exp Expm1 Floor Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Log Log1p
    Mod Mul Neg Not Or Pow Reciprocal Round Sign Sin Sinh Sqrt Sub Tan Where Xor Scale
"""
_ACTIVATIONS = """
    Celu Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Shrink Sigmoid Softplus Softsign
    Swish Tanh ThresholdedRelu ScaledTanh
"""


@rule(*_ARITHMETIC.split(), family="elementwise")
@rule(ELEMENTWISE_NODE, family="elementwise")
@rule(*_ACTIVATIONS.split(), family="activation")
@rule("PRelu", family="activation", slots=slots(weight=(1,)))
@rule(*microsoft("Gelu", "QuickGelu"), op="Gelu", family="activation")
@rule(*microsoft("ScaledSiLU"), op="Swish", family="activation")
@rule(*microsoft("QLinearAdd"), op="Add", family="elementwise", slots=slots(quantization=(1, 2, 4, 5, 6, 7)))
@rule(*microsoft("QLinearMul"), op="Mul", family="elementwise", slots=slots(quantization=(1, 2, 4, 5, 6, 7)))
@rule(*microsoft("QLinearWhere"), op="Where", family="elementwise", slots=slots(quantization=(2, 3, 5, 6, 7, 8)))
@rule(*microsoft("QLinearSigmoid"), op="Sigmoid", family="activation", slots=slots(quantization=range(1, 5)))
@rule(*microsoft("QLinearLeakyRelu"), op="LeakyRelu", family="activation", slots=slots(quantization=range(1, 5)))
@rule("RandomNormal", "RandomUniform", "Bernoulli", family="random", is_pure=False)
@rule("RandomNormalLike", "RandomUniformLike", family="random", is_pure=False, reads={0: nothing})
def one_step(op: Op) -> Cost:
    return Cost(flops=op.output().elements)


@rule("SwiGLU", "GeGLU", *microsoft("SwiGLU"), family="activation")
@rule("Affine", "ImageScaler", family="elementwise")
@rule(*microsoft("BiasAdd"), op="Add", family="elementwise", slots=slots(weight=(1,)))
def two_steps(op: Op) -> Cost:
    return Cost(flops=2 * op.output().elements)


@rule("Sum", "Max", "Min", "Mean", family="elementwise")
def variadic(op: Op) -> Cost:
    steps = len(op.inputs) if op.costed_as == "Mean" else len(op.inputs) - 1
    return Cost(flops=steps * op.output().elements)


@rule(*microsoft("BiasGelu", "FastGelu"), op="Gelu", family="activation", slots=slots(weight=(1,)))
def bias_gelu(op: Op) -> Cost:
    return Cost(flops=(1 + op.count_inputs(1)) * op.output().elements)


@rule(*microsoft("BiasSplitGelu"), op="GeGLU", family="activation", slots=slots(weight=(1,)))
def bias_split_gelu(op: Op) -> Cost:
    return Cost(flops=op.input(0).elements) + two_steps(op)


@rule(*microsoft("BiasDropout"), op="Add", family="elementwise", slots=slots(weight=(1,)))
def bias_dropout(op: Op) -> Cost:
    return Cost(flops=(1 + op.count_inputs(2)) * op.output().elements)


@shapes(*microsoft("BiasDropout"))
def bias_dropout_shape(op: Op) -> list[Output]:
    return [*like_input(op), ("bool", op.input(0).axes)]


@shapes(*microsoft("BiasSplitGelu", "SwiGLU"))
def gated_shape(op: Op) -> list[Output]:
    *leading, width = op.input(0).axes
    separate_halves = op.costed_as.endswith("SwiGLU") and op.has_input(1)
    return [(op.input(0).dtype, [*leading, width if separate_halves else width and width // 2])]


@shapes(*microsoft("QLinearAdd", "QLinearMul"))
def quantized_binary_shape(op: Op) -> list[Output]:
    return [(op.input(0).dtype, broadcast(op.input(0).axes, op.input(3).axes))]


@shapes("PRelu")
def prelu_shape(op: Op) -> list[Output]:
    data, slope = op.input(0).axes, op.input(1).axes
    return [(op.input(0).dtype, data if "axis" in op.attributes else broadcast(data, slope))]


@shapes(*microsoft("QLinearWhere"))
def quantized_where_shape(op: Op) -> list[Output]:
    return [(op.input(1).dtype, broadcast(*(op.input(slot).axes for slot in (0, 1, 4))))]


shapes("Affine", "ImageScaler", "Scale", "ScaledTanh")(like_input)
shapes(*microsoft("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "BiasAdd", "ScaledSiLU"))(like_input)
shapes(*microsoft("QLinearSigmoid", "QLinearLeakyRelu"))(like_input)


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))  # ONNX truncates where numpy floors


def _clip(op: Op, x: list[Any], out: list[Any]) -> Array:
    low, high = [*x[1:], None][:2] if len(x) > 1 else map(op.attributes.get, ("min", "max"))
    return x[0] if low is None and high is None else np.clip(x[0], low, high)


def _pointwise(function: Callable[..., Any]) -> Fold:
    return Fold(lambda op, x, out: function(*x), "pointwise")


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Pow": np.float_power,
    "Neg": np.negative, "Abs": np.abs, "Sign": np.sign, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal,
    "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Log": np.log, "Exp": np.exp,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Where": np.where,
    "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Not": np.logical_not,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "Relu": lambda x: np.maximum(x, 0),
    "Min": lambda *x: reduce(np.minimum, x), "Max": lambda *x: reduce(np.maximum, x),
    "Sum": lambda *x: reduce(np.add, x),
}  # fmt: skip
for _name, _function in _FUNCTIONS.items():
    mark(_name, fold=_pointwise(_function))
mark("Mod", fold=Fold(lambda op, x, out: np.fmod(*x) if op.attribute("fmod", 0) else np.mod(*x), "pointwise"))
mark("Clip", fold=Fold(_clip, "pointwise"))
mark("Not", negates=True)
mark(*microsoft("BiasGelu", "FastGelu"), check=lambda op: expect_broadcast(op, 1, op.input(0).axes))
mark("Mul", applies_scale=True)

mark("Add", "Sum", adds=True)
mark("Less", "LessOrEqual", "Greater", "GreaterOrEqual", orders_positions=True)
mark("Add", "Sum", "Sub", "Neg", "Mean", "Where", "Floor", "Ceil", "Round", "Sign", gradient=LINEAR)
mark("Relu", "Sigmoid", "Tanh", "Exp", "Sqrt", "Reciprocal", gradient=FROM_OUTPUT)
mark("Mul", gradient=FROM_OTHER_FACTOR)
mark("Div", gradient=Gradient(lambda op, slot: (0, 1) if slot else (1,)))


def _clip_attributes(op: Op) -> Described:
    for slot, name in enumerate(("min", "max"), 1):
        bound = (
            op.input(slot).values[0] if op.has_input(slot) else op.attribute(name, op.attribute(f"{name}_val", None))
        )
        if bound is not None:
            yield name, float(bound)


def _gated_axes(op: Op) -> Axes:
    """One operand holds both halves, unless there are two."""
    if op.input(0).axes == op.output().axes:
        return pointwise(op)
    leading, sizes = numbered(rank_of(op) - 1), {"half": 2, "inner": op.output().shape[-1]}
    return Axes([[*leading, "half*inner"], ["half*inner"]][: len(op.inputs)], [[*leading, "inner"]], sizes=sizes)


sign("Clip", "data min max", None, _clip_attributes)
sign(["SwiGLU", "GeGLU", *microsoft("SwiGLU", "BiasSplitGelu")], "data", _gated_axes)


def _formula_steps(op: Op, count: int) -> list[Spec]:
    """transformers writes some activations, such as GPT-2's GELU, as their formula, and each step saves a result."""
    return [spec_of(op.output().dtype, (count, *op.output().axes))] if op.attribute("written_out", 0) else []


_BY_FORMULA = FROM_INPUTS._replace(
    keeps=lambda op, slots: _formula_steps(op, 3), scratch=lambda op: _formula_steps(op, 1)
)
mark("Gelu", gradient=FROM_INPUTS._replace(eager=_BY_FORMULA))
