"""The arena that a runtime needs for a model, and where each buffer lies in it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import lcm
from typing import NamedTuple

from graphstore.analysis.arena import Buffer, aligned, arena_bytes, offsets_of, widened_bytes
from graphstore.analysis.program import kept_program
from graphstore.analysis.results import Analysis
from graphstore.edge import micro
from graphstore.edge.conversion import at_costed_sizes, converted
from graphstore.edge.micro_kernels import UnknownArenaError
from graphstore.errors import QueryError
from graphstore.limits import MAX_ALIGNMENT

RUNTIMES = ("tflm", "ideal")
_CONVERTED = "It is planned as if each kernel became one TFLite operator. For the exact arena, ingest its .tflite file."


class Placed(NamedTuple):
    """A buffer. A kernel's scratch has no tensor and no shape."""

    tensor_id: int | None
    name: str
    role: str
    shape: Sequence[int | None] | None
    bytes: int
    first_step: int
    last_step: int
    offset_bytes: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Arena:
    # "tflm" is TensorFlow Lite Micro with its reference kernels. "ideal" holds only activations, and is a lower bound.
    runtime: str
    alignment: int
    # Activations and scratch.
    planned_bytes: int
    # State and the runtime's own structures, with any more that it needs while it loads.
    persistent_bytes: int = 0
    # The variables and recurrent state among `persistent_bytes`.
    state_bytes: int = 0
    # With a buffer of its own for each tensor.
    unshared_bytes: int
    # `planned_bytes` with the best placement that we find, and no copy for a reshape.
    better_planned_bytes: int
    placed: list[Placed] = field(repr=False)
    assumptions: list[str] = field(default_factory=list)
    # Why a TFLite file got the ideal plan, though nobody asked for that.
    not_tflm_reason: str | None = None

    @property
    def arena_bytes(self) -> int:
        """All that the runtime must be given."""
        return self.planned_bytes + self.persistent_bytes

    @property
    def saved_bytes(self) -> int:
        return self.unshared_bytes - self.planned_bytes

    @property
    def at_peak(self) -> list[Placed]:
        """The buffers that are live at the first step where the most bytes are, the largest first."""
        changes: Counter[int] = Counter()
        for buffer in self.placed:
            changes[buffer.first_step] += buffer.bytes
            changes[buffer.last_step + 1] -= buffer.bytes
        steps = sorted(changes)
        live = dict(zip(steps, accumulate(changes[step] for step in steps)))
        peak = max(steps, key=live.__getitem__, default=0)
        return sorted((b for b in self.placed if b.first_step <= peak <= b.last_step), key=lambda b: -b.bytes)


def check_request(runtime: str | None, alignment: int) -> None:
    if runtime is not None and runtime not in RUNTIMES:
        raise QueryError(f"{runtime!r} is not a runtime that can be planned for. Choose {' or '.join(RUNTIMES)}")
    if not isinstance(alignment, int) or not 1 <= alignment <= MAX_ALIGNMENT:
        raise QueryError(f"the alignment must be a whole number, at least 1 byte and at most {MAX_ALIGNMENT:,}")


def plan_arena(analysis: Analysis, runtime: str | None = None, alignment: int = 1) -> Arena:
    """By default a TFLite file that TFLite Micro can run gets "tflm", and any other model "ideal".

    Raises UnknownArenaError, with the reason, if the arena of that runtime is not known.
    """
    check_request(runtime, alignment)
    if runtime == "tflm":
        return _micro_arena(analysis, alignment)
    if runtime == "ideal" or analysis.graph.format != "tflite" or analysis.graph.recipe:
        return _ideal_of(analysis, alignment)
    try:
        return _micro_arena(analysis, alignment)
    except UnknownArenaError as error:
        return replace(_ideal_of(analysis, alignment), not_tflm_reason=str(error))


def ideal_arena(lives: Sequence[Placed], peak_bytes: int, alignment: int) -> Arena:
    """`lives` come sorted by their first step."""
    buffers = [Buffer(life.first_step, life.last_step, aligned(life.bytes, alignment)) for life in lives]
    offsets = offsets_of(buffers, peak_bytes)
    planned = arena_bytes(buffers, offsets)
    return Arena(
        runtime="ideal",
        alignment=alignment,
        planned_bytes=planned,
        unshared_bytes=sum(buffer.size for buffer in buffers),
        better_planned_bytes=planned,
        placed=[life._replace(offset_bytes=offset) for life, offset in zip(lives, offsets)],
    )


def _ideal_of(analysis: Analysis, alignment: int) -> Arena:
    graph, specs, costs = analysis.graph, analysis.shapes.specs, analysis.costs
    if (peak := costs.totals["peak_activation_bytes"]) is None:
        raise UnknownArenaError(costs.first_unknown_reason or "some of its activation sizes are unknown")
    lives = [
        Placed(t, graph.tensors[t].name, costs.roles[t], specs[t].shape, specs[t].bytes or 0, first, last)
        for t, (first, last) in costs.lifetimes.items()
    ]
    arena = ideal_arena(sorted(lives, key=lambda life: life.first_step), peak, alignment)
    if widened := widened_bytes(graph, specs, costs.is_constant):
        note = f"It leaves out {widened:,} bytes of weights that are widened on loading; footprint_bytes has them."
        return replace(arena, assumptions=[note])
    return arena


def _micro_arena(analysis: Analysis, alignment: int) -> Arena:
    alignment, kept = lcm(alignment, micro.ALIGNMENT), kept_program(analysis.graph)
    found = micro.allocate(at_costed_sizes(kept, analysis) if kept else converted(analysis), alignment)
    placed = [_placed(analysis, allocation, found.scopes) for allocation in found.allocations]
    return Arena(
        runtime="tflm",
        alignment=alignment,
        planned_bytes=found.head_bytes,
        persistent_bytes=found.arena_bytes - found.head_bytes,
        state_bytes=found.state_bytes,
        unshared_bytes=sum(aligned(buffer.bytes, alignment) for buffer in placed),
        better_planned_bytes=found.better_head_bytes,
        placed=sorted(placed, key=lambda buffer: buffer.first_step),
        assumptions=[] if kept else [_CONVERTED],
    )


def _placed(analysis: Analysis, allocation: micro.Allocation, scopes: list[micro.Scope]) -> Placed:
    # What nothing reads is live only before the first operator, at step -1.
    first, last = scopes[max(allocation.first, 0)], scopes[max(allocation.last, 0)]
    where = allocation.bytes, min(max(first.step, 0), last.step), last.step, allocation.offset or 0
    if allocation.tensor is None:
        return Placed(None, f"{first.operator} scratch", "scratch", None, *where)
    tensor_id, shape = allocation.tensor.tensor_id, allocation.tensor.shape
    if tensor_id is None:
        return Placed(None, "(unnamed)", "activation", shape, *where)
    return Placed(tensor_id, analysis.graph.tensors[tensor_id].name, analysis.costs.roles[tensor_id], shape, *where)
