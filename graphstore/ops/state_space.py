"""Mamba-2's scan, counted as transformers computes it."""

from graphstore.ops.registry import Axes, Cost, Op, Output, rule, shapes, sign, slots
from graphstore.ops.training import FROM_INPUTS, forward_cost

SELECTIVE_SCAN = "graphstore::SelectiveScan"


@rule(
    SELECTIVE_SCAN,
    op="LinearAttention",
    family="attention",
    layers=2,
    slots=slots(weight=(4, 5)),
    gradient=FROM_INPUTS._replace(cost=lambda op, slots: forward_cost(op) + forward_cost(op)),
)
def selective_scan(op: Op) -> Cost:
    """Takes x, B, C, each head's step, A and D, the state of [batch, heads, width, size], and the history.

    The history is an empty tensor whose first axis counts the earlier positions.
    """
    batch, heads, width, size = op.input(6).shape
    steps, state = op.input(0).shape[1], width * size
    skip = Cost(flops=2 * op.input(0).elements)
    if steps == 1 and op.input(7).shape[0] > 0:
        # The state decays and is added to element by element, and is then read by C.
        return Cost(macs=batch * heads * state) + Cost(flops=batch * heads * 3 * state) + skip
    chunk = op.attribute("chunk_size")
    chunks = -(-steps // chunk)
    # Two products among a chunk's positions and two with its state; then one passes the states from chunk to chunk.
    macs = chunks * (chunk**2 * (size + width) + 2 * chunk * state) + (chunks + 1) ** 2 * state
    decays = chunks * chunk * (3 * chunk + size + 2 * width)
    return Cost(macs=batch * heads * macs) + Cost(flops=batch * heads * decays) + skip


@shapes(SELECTIVE_SCAN)
def result_and_state(op: Op) -> list[Output]:
    return [(op.input(slot).dtype, op.input(slot).axes) for slot in (0, 6)]


def _scan_axes(op: Op) -> Axes:
    """The heads of a group share their B and C, as query heads share a key."""
    _, heads, width, size = op.input(6).shape
    data, shared, each = (["batch", "step", last] for last in ("head*v", "kv_head*d", "head"))
    state, sizes = (
        ["batch", "head", "v", "d"],
        {"head": heads, "kv_head": op.input(1).shape[-1] // size, "d": size, "v": width},
    )
    return Axes(
        [data, shared, shared, each, ["head"], ["head"], state], [data, state], whole=["step", "d"], sizes=sizes
    )


sign(SELECTIVE_SCAN, "data B C step A D state history", _scan_axes)
