"""Recurrent layers: every time step multiplies by the input and the recurrent weights."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import prod

from graphstore.ir.spec import Spec, spec_of
from graphstore.ops.registry import (
    Axes,
    Cost,
    Op,
    Output,
    UnknownError,
    expect_shape,
    mark,
    microsoft,
    rule,
    shapes,
    sign,
    slots,
)
from graphstore.ops.training import FROM_BOTH, forward_cost

# For each hidden unit and step: its gates, and the element-wise work that turns them into the new state.
_CELLS = {"RNN": (1, 0), "GRU": (3, 5), "LSTM": (4, 5), "com.microsoft::DynamicQuantizeLSTM": (4, 5)}

recurrent_rule = partial(rule, family="recurrent", layers=1)


@recurrent_rule("RNN", "GRU", "LSTM", slots=slots(weight=(1, 2, 3, 7), buffer=(5, 6)))
@recurrent_rule(
    *microsoft("DynamicQuantizeLSTM"),
    op="LSTM",
    slots=slots(weight=(1, 2, 3, 7), buffer=(5, 6), quantization=range(8, 12)),
)
def recurrent(op: Op) -> Cost:
    steps, batch, _ = op.input(0).shape
    gates, update = _CELLS[op.costed_as]
    hidden = op.attribute("hidden_size", None) or op.input(2).shape[-1]
    units = steps * batch * op.input(1).shape[0] * hidden
    # A gate has an activation and, with a bias, two adds.
    other = units * (gates * (1 + 2 * op.count_inputs(3)) + update)
    return Cost(macs=steps * batch * (op.input(1).elements + op.input(2).elements)) + Cost(flops=other)


@recurrent_rule("graphstore::RNN", "graphstore::GRU", "graphstore::LSTM")
def recurrent_with_separate_weights(op: Op) -> Cost:
    """As torch has it: after the input come the matrices and biases of each direction, one tensor each."""
    gates, update = _CELLS[op.costed_as.rpartition("::")[2]]
    weights = [op.input(1 + slot) for slot in range(op.attribute("weight_count"))]
    tokens = prod(op.input(0).shape[:-1])
    matrices = [weight for weight in weights if len(weight.shape) == 2]
    biases = sum(weight.elements for weight in weights if len(weight.shape) == 1)
    rows = matrices[0].shape[0]
    directions = sum(matrix.shape[0] == rows for matrix in matrices) // 2
    other = biases + directions * (rows + rows // gates * update)
    return Cost(macs=tokens * sum(matrix.elements for matrix in matrices)) + Cost(flops=tokens * other)


@shapes(*_CELLS)
def recurrent_shape(op: Op) -> list[Output]:
    data, is_batch_first = op.input(0), op.attribute("layout", 0)
    expect_shape(op, 0, None, None, None)
    steps, batch = reversed(data.axes[:2]) if is_batch_first else data.axes[:2]
    directions = 2 if op.attribute("direction", "forward") == "bidirectional" else 1
    hidden = op.attribute("hidden_size", None) or op.input(2).shape[-1]
    rows = _CELLS[op.costed_as][0] * hidden
    state = [batch, directions, hidden] if is_batch_first else [directions, batch, hidden]
    with suppress(UnknownError):
        for slot, width in ((1, data.axes[2]), (2, hidden)):
            expect_shape(op, slot, directions, *((width, rows) if "Quantize" in op.costed_as else (rows, width)))
        expect_shape(op, 3, directions, 2 * rows)
        expect_shape(op, 4, batch)
        expect_shape(op, 5, *state)
        expect_shape(op, 6, *state)
    every_step = [batch, steps, directions, hidden] if is_batch_first else [steps, *state]
    return [(data.dtype, shape) for shape in (every_step, state, state)]


mark(*_CELLS, axis_names=lambda op: ["batch", "seq"] if op.attribute("layout", 0) else ["seq", "batch"])
mark(*microsoft("DynamicQuantizeLSTM"), computes_in=lambda op: "uint8")
sign(
    ["RNN", "GRU", "LSTM"],
    "data weight recurrent_weight bias lengths state cell peepholes",
    lambda op: Axes([None, ["_", "_", "input"], ["_", "_", "hidden"]], [], summed=["input", "hidden"]),
    lambda op: [("hidden_size", op.input(2).shape[-1]), ("direction", op.attribute("direction", "forward"))],
)


def _through_time(op: Op, slots: Sequence[int]) -> Cost:
    """The state's gradient goes back through the recurrent weights whether or not the input needs one."""
    forward, weights = forward_cost(op), any(slot > 0 and len(op.input(slot).shape) > 1 for slot in slots)
    is_separate = "weight_count" in op.attributes
    matrices = [op.input(slot) for slot in (range(1, 1 + op.attribute("weight_count")) if is_separate else (1, 2))]
    matrices = [matrix for matrix in matrices if len(matrix.shape) > 1]
    inward = prod(op.input(0).shape[:-1]) * sum(matrix.elements for matrix in matrices[::2])
    macs = (2 if weights else 1) * forward.macs - (0 if 0 in slots else inward)
    return Cost(macs=macs) + Cost(flops=forward.flops - 2 * forward.macs)


def _gates_and_cells(op: Op, slots: Sequence[int]) -> list[Spec]:
    """Each step keeps them."""
    gates = _CELLS[op.costed_as.rpartition("::")[2]][0]
    return [spec_of(op.output().dtype, (gates + 1, *op.output().axes))] if gates > 1 else []


for _cell in ("RNN", "GRU", "LSTM"):
    mark(_cell, f"graphstore::{_cell}", gradient=FROM_BOTH._replace(cost=_through_time, keeps=_gates_and_cells))
