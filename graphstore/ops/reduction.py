"""Reductions, pools and losses: one FLOP for each element that is folded into a result."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from graphstore.ir.spec import UNKNOWN, spec_of
from graphstore.ops.axes import along, axis_of, rank_of, reduced_axes, reduction, same_where_equal, summation
from graphstore.ops.normalization import SOFTMAX_FLOPS
from graphstore.ops.onnx_schema import channels_first, image_axis_names, in_layout, infer_standard, windowed
from graphstore.ops.registry import (
    Axes,
    Cost,
    Described,
    Fold,
    MismatchError,
    Op,
    Output,
    mark,
    microsoft,
    nchwc,
    rule,
    shapes,
    sign,
    slots,
)
from graphstore.ops.training import FROM_INPUTS, LINEAR
from graphstore.ops.windows import pooled, window_attributes, windows_of

_QUANTIZED = slots(quantization=range(1, 5))
_ONE_PASS = "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceLogSum ArgMax ArgMin Hardmax CumSum CumProd"

_POOLS = ["MaxPool", "AveragePool", "LpPool", *nchwc("MaxPool", "AveragePool")]
_POOLS += microsoft("QLinearAveragePool", "NhwcMaxPool", "MaxpoolWithMask")

_OPTIMIZERS = {"Momentum": (3, 6), "Adagrad": (3, 9), "Adam": (4, 14)}


@rule(*_ONE_PASS.split(), family="reduction")
@rule("GlobalAveragePool", "GlobalMaxPool", *nchwc("GlobalAveragePool", "GlobalMaxPool"), family="pooling")
@rule(*microsoft("QLinearGlobalAveragePool"), op="GlobalAveragePool", family="pooling", slots=_QUANTIZED)
@rule(*microsoft("QLinearReduceMean"), op="ReduceMean", family="reduction", slots=_QUANTIZED)
@rule("TopK", "Unique", "NonZero", family="reduction")
@rule("Multinomial", family="random", is_pure=False)
def one_pass(op: Op) -> Cost:
    return Cost(flops=op.input(0).elements)


@rule("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp", "LogCumSumExp", family="reduction")
@rule("GlobalLpPool", family="pooling")
def map_then_reduce(op: Op) -> Cost:
    return Cost(flops=2 * op.input(0).elements)


@rule("graphstore::Variance", family="reduction")
def variance(op: Op) -> Cost:
    # A mean, then a difference, a square and a sum.
    return Cost(flops=4 * op.input(0).elements)


@rule("MaxPool", "AveragePool", "LpPool", *nchwc("MaxPool", "AveragePool"), family="pooling")
@rule(*microsoft("NhwcMaxPool", "MaxpoolWithMask"), op="MaxPool", family="pooling")
@rule(*microsoft("QLinearAveragePool"), op="AveragePool", family="pooling", slots=_QUANTIZED)
def pool(op: Op) -> Cost:
    steps = 2 if op.costed_as == "LpPool" else 1
    return Cost(flops=steps * op.output().elements * prod(op.attribute("kernel_shape")))


@rule("NegativeLogLikelihoodLoss", family="loss", slots=slots(buffer=(2,)))
def negative_log_likelihood(op: Op) -> Cost:
    # Each target's score is negated, weighted and summed.
    steps = op.count_inputs(2) + (1 if op.attribute("reduction", "mean") == "none" else 2)
    return Cost(flops=steps * op.input(1).elements)


@rule("SoftmaxCrossEntropyLoss", family="loss", slots=slots(buffer=(2,)))
def cross_entropy(op: Op) -> Cost:
    return Cost(flops=SOFTMAX_FLOPS * op.input(0).elements) + negative_log_likelihood(op)


@rule(*(f"ai.onnx.preview.training::{name}" for name in _OPTIMIZERS), family="elementwise")
def optimizer_step(op: Op) -> Cost:
    tensors_each, flops = _OPTIMIZERS[op.costed_as.rpartition("::")[2]]
    updated = range(2, 2 + (len(op.inputs) - 2) // tensors_each)
    return Cost(flops=flops * sum(op.input(slot).elements for slot in updated))


@shapes(*_POOLS)
def pool_shape(op: Op) -> list[Output]:
    if (op.inputs[0] or UNKNOWN).shape is None:
        return [(op.input(0).dtype, None), ("int64", None)]
    batch, channels, *sizes = channels_first(op)
    windows = windows_of(op, sizes, op.attribute("kernel_shape"))
    shape = in_layout(op, [batch, channels, *(pooled(op, window) for window in windows)])
    return [(op.input(0).dtype, shape), ("int64", shape)]


@shapes(*microsoft("QLinearGlobalAveragePool"), *nchwc("GlobalAveragePool", "GlobalMaxPool"))
def global_pool_shape(op: Op) -> list[Output]:
    return windowed(op, "GlobalAveragePool")


@shapes(*microsoft("QLinearReduceMean"))
def quantized_mean_shape(op: Op) -> list[Output]:
    mean = infer_standard("ReduceMean", op.attributes, [spec_of("float32", op.input(0).axes)], opset=13)
    return [(op.input(0).dtype, mean[0].shape)]


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate(op: Op, x: list[Any], out: list[Any]) -> Any:
        axes = op.input(1).values if op.has_input(1) else op.attribute("axes", [])
        if not axes and op.attribute("noop_with_empty_axes", 0):
            return x[0]
        return function(x[0], axis=tuple(axes) or None, keepdims=bool(op.attribute("keepdims", 1)))

    return evaluate


def _cumulative_sum(op: Op, x: list[Any], out: list[Any]) -> Any:
    if op.attribute("exclusive", 0) or op.attribute("reverse", 0):
        raise ValueError
    return np.cumsum(x[0], x[1].item())


def _check_top_k(op: Op) -> None:
    size = op.input(0).axes[op.attribute("axis", -1)]
    wanted = op.input(1).values[0] if op.has_input(1) else op.attribute("k")
    if size is not None and wanted > size:
        raise MismatchError(f"k is {wanted}, and there are only {size}")


mark(*_POOLS, axis_names=image_axis_names)
mark("TopK", check=_check_top_k, max_size=lambda op: op.input(0).shape[op.attribute("axis", -1)])
mark("NonZero", max_size=lambda op: op.input(0).elements, mask_slot=0)
mark("Unique", max_size=lambda op: op.input(0).elements)
mark("ReduceSum", fold=Fold(_reduction(np.sum)))
mark("ReduceProd", fold=Fold(_reduction(np.prod)))
mark("ReduceMax", fold=Fold(_reduction(np.max)))
mark("ReduceMin", fold=Fold(_reduction(np.min)))
mark("CumSum", fold=Fold(_cumulative_sum))

mark("ReduceSum", "ReduceMean", "CumSum", "GlobalAveragePool", gradient=LINEAR)
mark("MaxPool", gradient=FROM_INPUTS._replace(keeps=lambda op, slots: [spec_of("int64", op.output().axes)]))


def _pool_attributes(op: Op) -> Described:
    kernel = op.attribute("kernel_shape")
    yield "ceil_mode", int(op.attribute("ceil_mode", 0))
    yield from window_attributes(op, channels_first(op)[2:], kernel)


def _reduction_attributes(op: Op) -> Described:
    yield "axes", reduced_axes(op)
    yield "keepdims", int(len(op.output().axes) == rank_of(op))


def _running_axes(op: Op) -> Axes:
    return along(op, [range(rank_of(op))[op.input(1).values[0]] if op.has_input(1) else axis_of(op)])


_REDUCTIONS = "ReduceMax ReduceMin ReduceProd ReduceLogSum ReduceL1 ReduceL2 ReduceLogSumExp graphstore::Variance"
sign(_POOLS, "data", same_where_equal, _pool_attributes)
sign("GlobalAveragePool GlobalMaxPool GlobalLpPool", "data", same_where_equal)
sign(f"{_REDUCTIONS} ArgMax ArgMin", "data axes", reduction, _reduction_attributes)
sign("ReduceSum ReduceMean ReduceSumSquare", "data axes", summation, _reduction_attributes)
sign("CumSum CumProd", "data axis", _running_axes)
