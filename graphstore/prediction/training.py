"""What a training variant takes on a device: a step's time with its interval, and one card's memory."""

from collections.abc import Sequence
from typing import NamedTuple

from graphstore.db.devices import Device
from graphstore.errors import ModelError
from graphstore.prediction.training_memory import training_memory
from graphstore.prediction.training_time import MEASURED_DEVICE, TRAINER, StepTime, interval
from graphstore.prediction.training_work import work_of
from graphstore.rewrites import Recipe
from graphstore.rewrites.deriver import Stage

RUNTIME = "torch"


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
    memory = training_memory(stages, recipe)
    fits = None if device.capacity_bytes is None else memory <= device.capacity_bytes
    try:
        parts = TRAINER.step(work_of(stages, recipe, device), recipe)
    except ModelError as error:
        return Verdict(memory, fits, note=str(error))
    notes = _unlike_the_measured(stages, recipe, device)
    latency = 1000 * sum(parts)
    low, high = interval(parts, len(notes))
    note = f"its constants are borrowed from runs {' and '.join(notes)}" if notes else None
    return Verdict(memory, fits, parts, latency, latency * low, latency * high, note)


def _unlike_the_measured(stages: Sequence[Stage], recipe: Recipe, device: Device) -> list[str]:
    costs = [cost for stage in stages for cost in stage.terms[0][1].costs.nodes if cost.macs]
    is_transformer = {cost.family for cost in costs} == {"matmul", "attention"}
    is_alike = is_transformer and recipe.fuse and all(cost.op != "MoE" and cost.dtype == "bfloat16" for cost in costs)
    notes = [] if device.name == MEASURED_DEVICE else [f"on {MEASURED_DEVICE}"]
    if not is_alike or recipe.lora or recipe.weights:
        notes.append("that pretrain a dense, fused transformer in bfloat16")
    return notes
