"""The scans whose state decays channel by channel, counted as transformers computes them: Mamba's and Kimi's.

The last two inputs of each are its state and the history, an empty tensor whose first axis counts earlier positions.
"""

from math import prod

from graphstore.ops.registry import Axes, Cost, Op, Output, rule, shapes, sign, slots
from graphstore.ops.training import FROM_INPUTS, forward_cost

CHANNEL_SCAN = "graphstore::ChannelScan"
KIMI_DELTA_RULE = "graphstore::KimiDeltaRule"
_TWICE_THE_FORWARD = FROM_INPUTS._replace(cost=lambda op, slots: forward_cost(op) + forward_cost(op))


@rule(
    CHANNEL_SCAN,
    op="LinearAttention",
    family="attention",
    layers=1,
    slots=slots(weight=(4, 5)),
    gradient=_TWICE_THE_FORWARD,
)
def channel_scan(op: Op) -> Cost:
    """Takes x of [batch, seq, channels], B and C of [batch, seq, size], x's steps, A of [channels, size], and D."""
    updates = op.input(0).elements * op.input(1).shape[-1]
    # Each element of the state has its decay and its input worked out, and is updated. C then reads it.
    return Cost(macs=updates) + Cost(flops=6 * updates + 2 * op.input(0).elements)


@rule(KIMI_DELTA_RULE, op="LinearAttention", family="attention", layers=2, gradient=_TWICE_THE_FORWARD)
def kimi_delta_rule(op: Op) -> Cost:
    """Takes queries, keys, values and the keys' decays, each [batch, seq, heads * width], and each head's strength."""
    *leading, key, value = op.input(5).shape
    steps, state, chunk = op.input(0).shape[1], key * value, op.attribute("chunk_size")
    if steps == 1 and op.input(6).shape[0] > 0:
        return Cost(flops=prod(leading) * 7 * state)
    chunks = prod(leading) * -(-steps // chunk)
    macs = chunk**2 * (key + 2 * value) + 3 * chunk * state
    # A decay for each pair of positions and each channel makes the two kinds of score element-wise.
    scoring, solving = 8 * chunk**2 * key, 2 * sum(row * row for row in range(chunk))
    return Cost(macs=chunks * macs) + Cost(flops=chunks * (scoring + solving + 2 * state))


@shapes(CHANNEL_SCAN, KIMI_DELTA_RULE)
def result_and_state(op: Op) -> list[Output]:
    like = 0 if op.costed_as == CHANNEL_SCAN else 2
    return [(op.input(slot).dtype, op.input(slot).axes) for slot in (like, len(op.inputs) - 2)]


def _channel_axes(op: Op) -> Axes:
    data, shared, state = ["batch", "step", "channel"], ["batch", "step", "size"], ["batch", "channel", "size"]
    inputs = [data, shared, shared, data, ["channel", "size"], ["channel"], state]
    return Axes(inputs, [data, state], whole=["step", "size"])


def _kimi_axes(op: Op) -> Axes:
    _, heads, key, value = op.input(5).shape
    keys, values, each = (["batch", "step", last] for last in ("head*d", "head*v", "head"))
    state, sizes = ["batch", "head", "d", "v"], {"head": heads, "d": key, "v": value}
    return Axes([keys, keys, values, keys, each, state], [values, state], whole=["step", "d"], sizes=sizes)


sign(CHANNEL_SCAN, "data B C step A D state history", _channel_axes)
sign(KIMI_DELTA_RULE, "query key value decay strength state history", _kimi_axes)
