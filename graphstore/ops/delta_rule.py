"""A gated delta network's two operators with a state, counted as transformers computes them.

It takes one path for a single token that follows others, and another for the rest. The last input of each is an
empty tensor whose first axis counts the earlier positions.
"""

from math import prod

from graphstore.ops.registry import Axes, Cost, Op, rule, sign, slots
from graphstore.ops.training import FROM_INPUTS, PRODUCT, forward_cost

SHORT_CONVOLUTION = "graphstore::ShortConvolution"
DELTA_RULE = "graphstore::GatedDeltaRule"
_CHUNK = 64


def _has_past(op: Op) -> bool:
    return op.input(len(op.inputs) - 1).shape[0] > 0


def _is_one_step(op: Op) -> bool:
    return op.input(0).shape[1] == 1 and _has_past(op)


@rule(
    SHORT_CONVOLUTION,
    op="Conv",
    family="convolution",
    layers=1,
    slots=slots(weight=(1,)),
    gradient=PRODUCT,
)
def short_convolution(op: Op) -> Cost:
    """Takes [batch, seq, channels], a filter for each channel, and the state. Some padded positions are cut off."""
    (batch, steps, channels), kernel = op.input(0).shape, op.input(1).shape[-1]
    length = kernel + steps if _has_past(op) else max(steps, kernel)
    positions = 2 if _is_one_step(op) else length + kernel - 1
    return Cost(macs=batch * positions * channels * kernel)


@rule(
    DELTA_RULE,
    op="LinearAttention",
    family="attention",
    layers=2,
    gradient=FROM_INPUTS._replace(cost=lambda op, slots: forward_cost(op) + forward_cost(op)),
)
def gated_delta_rule(op: Op) -> Cost:
    """Takes queries, keys, values, each head's decay and strength, and the state of [batch, heads, key, value]."""
    *leading, key, value = op.input(5).shape
    state = key * value
    if _is_one_step(op):
        # Element by element, the state decays, is read by the key, is updated, and is read by the query.
        return Cost(flops=prod(leading) * 7 * state)
    chunks = prod(leading) * -(-op.input(0).shape[1] // _CHUNK)
    # Five products among a chunk's positions, and three with the state.
    macs = _CHUNK**2 * (3 * key + 2 * value) + 3 * _CHUNK * state
    # A triangular system is solved row by row, and the state decays and is added to.
    solving = 2 * sum(row * row for row in range(_CHUNK))
    return Cost(macs=chunks * macs) + Cost(flops=chunks * (solving + 2 * state))


def _convolution_axes(op: Op) -> Axes:
    data, state = ["batch", "step", "channel"], ["batch", "channel", "_"]
    return Axes([data, ["channel", "_", "_"], state], [data, state], whole=["step"])


def _delta_axes(op: Op) -> Axes:
    _, heads, key, value = op.input(5).shape
    keys, values, each = (["batch", "step", last] for last in ("kv_head*d", "head*v", "head"))
    state, sizes = (
        ["batch", "head", "d", "v"],
        {"head": heads, "kv_head": op.input(1).shape[-1] // key, "d": key, "v": value},
    )
    return Axes([keys, keys, values, each, each, state], [values, state], whole=["step", "d"], sizes=sizes)


sign(SHORT_CONVOLUTION, "data weight state history", _convolution_axes)
sign(DELTA_RULE, "query key value decay strength state history", _delta_axes)
