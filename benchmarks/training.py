"""How well a training step's memory and time are predicted, and how quickly layouts are listed.

    python -m benchmarks.training          gives the errors, and the constants of graphstore/prediction/training_*.py
    python -m benchmarks training layouts  gives the errors and the time of `size --train`

The runs are those of Hugging Face's Ultra-Scale Playbook (Apache-2.0). Costing all of them takes about five minutes.
"""

import csv
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import graphs
from benchmarks.measuring import Row, graphstore
from benchmarks.prediction import MEASURED
from graphstore.analysis.results import Sizes
from graphstore.db.devices import shipped_devices
from graphstore.formats import read_graph
from graphstore.formats.source import LocalFile, ReadOptions
from graphstore.garbage import collector_paused
from graphstore.prediction.training_memory import Allocator, Held, held_in
from graphstore.prediction.training_time import INTERVALS, MEASURED_DEVICE, Trainer, reach_of
from graphstore.prediction.training_work import StageWork, work_of
from graphstore.rewrites import Deriver, Recipe

_DEVICE = next(device for device in shipped_devices() if device.name == MEASURED_DEVICE)
_LENGTH = 4096
_LAYOUT = ("tensor_parallel", "pipeline_parallel", "micro_batches", "data_parallel", "zero")
# Where the fits start, and what they are pulled toward.
_ALLOCATOR, _TRAINER = Allocator(0.2, 1, 0.2, 0.2), Trainer(0.7, 0.7, 0.7, 0.3, 2e-4, 5e-5, 2e-4)
# Too little memory is the worse error, so the fit is of this quantile.
_MEMORY_QUANTILE = 0.6
_COVERAGE = 0.8


class Run(NamedTuple):
    model: str
    recipe: Recipe
    held: Held
    work: list[StageWork]
    memory_bytes: float
    seconds: float
    speed: float


@cache
def _deriver(model: str) -> Deriver:
    return Deriver(read_graph(LocalFile(str(MEASURED / "configs" / f"{model}.json")), ReadOptions()))


def _costed(row: dict[str, str]) -> Run:
    layout, batch = {name: int(row[name]) for name in _LAYOUT}, int(row["micro_batch"])
    recipe = Recipe(train=True, optimizer="adam", gradients="fp32", fuse=True, **layout).checked()
    with collector_paused():
        stages = _deriver(row["model"]).stages(recipe, Sizes({"batch": batch, "seq": _LENGTH}))
    tokens = batch * layout["micro_batches"] * layout["data_parallel"] * _LENGTH
    speed, memory = float(row["tokens_per_second_per_gpu"]), float(row["memory_gib"]) * 2**30
    held, work = held_in(stages, recipe), work_of(stages, recipe, _DEVICE)
    return Run(row["model"], recipe, held, work, memory, tokens / recipe.cards / speed, speed)


def _published() -> list[dict[str, str]]:
    """In an order in which neighbours share their first rewrites."""
    with open(MEASURED / "training.csv", newline="") as file:
        order = ("model", "micro_batch", "pipeline_parallel", "gpus", "tensor_parallel")
        return sorted(csv.DictReader(file), key=lambda row: [row[name] for name in order])


def _memory_ratios(allocator: Allocator, runs: Sequence[Run]) -> np.ndarray:
    return np.array([(r.held.footprint + allocator.overhead_bytes(r.held, _DEVICE)) / r.memory_bytes for r in runs])


def _time_ratios(trainer: Trainer, runs: Sequence[Run]) -> np.ndarray:
    return np.array([sum(trainer.step(run.work, run.recipe)) / run.seconds for run in runs])


def _fitted(start: tuple, ratios: Callable, weights: Callable, pull: float, runs: Sequence[Run]) -> tuple:
    """Reweighted Gauss-Newton on the logarithms of the constants."""

    def constants(shift):
        return type(start)(*(np.array(start) * np.exp(shift)).tolist())

    shift, nudges = np.zeros(len(start)), 0.02 * np.eye(len(start))
    for _ in range(25):
        errors, *nudged = (np.log(ratios(constants(at), runs)) for at in (shift, *(shift + nudges)))
        slopes, weight = (np.array(nudged) - errors).T / 0.02, weights(errors)
        curvature = slopes.T @ (slopes * weight[:, None]) + pull * np.eye(len(start))
        shift -= np.clip(np.linalg.solve(curvature, slopes.T @ (weight * errors) + pull * shift), -0.5, 0.5)
    return constants(shift)


def _allocator(runs: Sequence[Run]) -> Allocator:
    def weights(errors):
        return np.where(errors < 0, _MEMORY_QUANTILE, 1 - _MEMORY_QUANTILE) / np.maximum(np.abs(errors), 0.02)

    return _fitted(_ALLOCATOR, _memory_ratios, weights, 0.1, runs)


def _trainer(runs: Sequence[Run]) -> Trainer:
    """Errors follow Cauchy's distribution, since some runs are ten times as slow as their like."""
    return _fitted(_TRAINER, _time_ratios, lambda errors: 1 / (0.1**2 + errors**2), 25, runs)


def _left_out(fit: Callable, ratios: Callable, runs: Sequence[Run]) -> np.ndarray:
    models, found = np.array([run.model for run in runs]), np.empty(len(runs))
    for model in set(models):
        found[models == model] = ratios(fit([run for run in runs if run.model != model]), runs)[models == model]
    return found


def _shares_of_best(runs: Sequence[Run], time_ratios: np.ndarray) -> list[float]:
    """For each model and number of cards: the speed of the layout that is predicted to be fastest, over the best."""
    groups = defaultdict(list)
    for run, ratio in zip(runs, time_ratios):
        groups[run.model, run.recipe.cards].append((run.speed / ratio, run.speed))
    return [max(group)[1] / max(speed for _, speed in group) for group in groups.values()]


def _interval(time_ratios: np.ndarray) -> tuple[float, float]:
    """The narrowest that holds enough of the measured times."""
    ordered = np.sort(1 / time_ratios)
    inside = math.ceil(_COVERAGE * len(ordered))
    low, high = min(zip(ordered, ordered[inside - 1 :]), key=lambda ends: ends[1] / ends[0])
    return round(float(low), 2), round(float(high), 2)


def _report(runs: Sequence[Run]) -> Iterator[str]:
    memory, time = _left_out(_allocator, _memory_ratios, runs), _left_out(_trainer, _time_ratios, runs)
    yield "\n| Left out | Runs | Memory error | Over 15% too low | Time error | Share of the best speed |"
    yield "|---|" + "---:|" * 5
    for model in [*sorted({run.model for run in runs}), "all"]:
        own = [place for place, run in enumerate(runs) if model in (run.model, "all")]
        shares = _shares_of_best([runs[place] for place in own], time[own])
        figures = np.median(abs(memory[own] - 1)), np.mean(memory[own] < 0.85), np.median(abs(time[own] - 1))
        yield f"| {model} | {len(own)} | " + " | ".join(f"{x:.1%}" for x in (*figures, np.median(shares))) + " |"
    for name, constants in (("ALLOCATOR", _allocator(runs)), ("TRAINER", _trainer(runs))):
        yield f"\n{name} = {type(constants).__name__}({', '.join(f'{each:.3g}' for each in constants)})"
    reaches = np.array([reach_of(run.recipe, _DEVICE) for run in runs])
    yield f"\nINTERVALS = { {reach: _interval(time[reaches == reach]) for reach in INTERVALS} }"


def errors(folder: Path | None = None) -> Iterator[str]:
    yield from _report([_costed(row) for row in _published()])


def layouts(folder: Path) -> Iterator[Row]:
    database = folder / "llm.duckdb"
    graphstore(database, "ingest", graphs.EXAMPLES / "llama3_8b.json")
    flags = "--train --device h100-sxm --cards 64 --global-batch 256 --dim seq=4096"
    used = graphstore(database, "size", "llama3_8b", *flags.split())
    yield Row("`size --train` of Llama-3-8B on 64 cards", used.seconds, "the target", 30)


if __name__ == "__main__":
    print(*errors(), sep="\n")
