"""What a training variant takes on a device: a step's time with its interval, and one card's memory."""

from collections.abc import Sequence
from typing import NamedTuple

from graphstore.db.devices import Device
from graphstore.errors import ModelError
from graphstore.prediction.training_memory import ALLOCATOR, held_in
from graphstore.prediction.training_time import INTERVALS, MEASURED_DEVICE, TRAINER, StepTime, reach_of
from graphstore.prediction.training_work import work_of
from graphstore.rewrites import Recipe
from graphstore.rewrites.deriver import Stage

RUNTIME = "torch"
# For each way in which a step is unlike the measured ones. No published run backs this factor.
_WIDENING = 1.3
# Of the time, before the note speaks of it.
_NOTABLE_STALL = 0.2


class Verdict(NamedTuple):
    memory_bytes: int
    fits: bool | None
    # None where the device lacks a rate, which the note names.
    parts: StepTime | None = None
    latency_ms: float | None = None
    low_ms: float | None = None
    high_ms: float | None = None
    note: str | None = None


def verdict_on(stages: Sequence[Stage], recipe: Recipe, device: Device) -> Verdict:
    """Raises ModelError if the step cannot run, or its memory is unknown."""
    held = held_in(stages, recipe)
    memory = held.footprint + ALLOCATOR.overhead_bytes(held, device)
    fits = None if device.capacity_bytes is None else memory <= device.capacity_bytes
    try:
        work = work_of(stages, recipe, device)
    except ModelError as error:
        return Verdict(memory, fits, note=str(error))
    parts, notes = TRAINER.step(work, recipe), _unlike_the_measured(stages, recipe, device)
    latency, unstalled = 1000 * sum(parts), 1000 * sum(TRAINER._replace(stall_seconds=0).step(work, recipe))
    (low, high), widening = INTERVALS[reach_of(recipe, device)], _WIDENING ** len(notes)
    if unstalled < (1 - _NOTABLE_STALL) * latency:
        notes.append("Tensor parallelism stalled in the measured pipelines across nodes; the low end has no stall")
    lowest = min(latency * low, unstalled) / widening
    return Verdict(memory, fits, parts, latency, lowest, latency * high * widening, ". ".join(notes) or None)


def _unlike_the_measured(stages: Sequence[Stage], recipe: Recipe, device: Device) -> list[str]:
    costs = [cost for stage in stages for cost in stage.terms[0][1].costs.nodes if cost.macs]
    is_transformer = {cost.family for cost in costs} == {"matmul", "attention"}
    is_alike = is_transformer and recipe.fuse and all(cost.op != "MoE" and cost.dtype == "bfloat16" for cost in costs)
    notes = [] if device.name == MEASURED_DEVICE else [f"The constants are borrowed from {MEASURED_DEVICE}"]
    if not is_alike or recipe.lora or recipe.weights:
        notes.append("Only dense pretraining in bfloat16 was measured")
    if (recipe.zero or 0) >= 2:
        notes.append("ZeRO 2 and 3 were not measured")
    return notes
