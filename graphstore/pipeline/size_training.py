"""The layouts in which a model can train on some cards. Nothing is stored."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from graphstore.analysis.results import Sizes
from graphstore.db.catalog import among, records
from graphstore.db.connection import Database
from graphstore.db.devices import Device
from graphstore.db.result import COUNT, ID, TEXT, Result, result_of
from graphstore.db.rows import StoredModel, fetch_models
from graphstore.errors import GraphstoreError, ModelError
from graphstore.limits import MAX_RECIPE_COUNT
from graphstore.pipeline.batch import FlagCheck, sizes_from
from graphstore.pipeline.predict_training import TIME_COLUMNS, stages_at
from graphstore.pipeline.recost import deriver_of
from graphstore.pipeline.serving import NO_BASE, capacity_of, recipe_of, require_counts
from graphstore.pipeline.workers import TaskResult, Workers, guarded_task, run_in_order
from graphstore.prediction.decoder import assumptions_of
from graphstore.prediction.training import Verdict, verdict_on
from graphstore.rewrites import Recipe

_COLUMNS = (
    {"model": TEXT, "device": TEXT}
    | dict.fromkeys(["tensor_parallel", "pipeline_parallel", "data_parallel", "zero", "batch", "micro_batches"], ID)
    | TIME_COLUMNS
    | {"tokens_per_second_per_card": pa.float64(), "memory_bytes": COUNT, "derive_flags": TEXT, "note": TEXT}
)
_USUAL = Recipe(train=True, optimizer="adam", gradients="fp32", fuse=True)
_USUAL_NODE = 8
# A larger micro-batch must save this share of the time to be worth its memory.
_LEAST_GAIN = 0.01


class _Grid(NamedTuple):
    """How the cards are shared out."""

    tensor: int
    pipeline: int
    data: int


class _Job(NamedTuple):
    # With no layout.
    recipe: Recipe
    device: Device
    grid: _Grid
    global_batch: int
    dims: Mapping[str, int]


def size_training(
    database: Database,
    model_id: int,
    devices: Sequence[Device],
    cards: int | None,
    global_batch: int | None,
    dims: Mapping[str, int],
    workers: Workers,
) -> Result:
    """A row for each layout that fits, at its fastest micro-batch.

    Tensor parallelism across nodes, and then checkpointing, are tried only if nothing else fits.
    """
    if cards is None:
        raise GraphstoreError("--train needs --cards: how many there are")
    if global_batch is None:
        raise GraphstoreError("--train needs --global-batch: the sequences or samples in one step, over all cards")
    require_counts(cards=cards, global_batch=global_batch)
    if max(cards, global_batch) > MAX_RECIPE_COUNT:
        raise GraphstoreError(f"--cards and --global-batch may be at most {MAX_RECIPE_COUNT:,}")
    if "batch" in dims:
        raise GraphstoreError("size chooses the micro-batch. Drop --dim batch, and see --global-batch")
    with database.reading() as connection:
        (record,), stored = records(connection, among([model_id])), fetch_models(connection, [model_id])[model_id]
    recipe, rows = _recipe_for(stored, dims), list[dict[str, Any]]()
    for device in devices:
        tried: list[dict[str, Any]] = []
        for jobs in _rounds(_Job(recipe, device, _Grid(1, 1, cards), global_batch, dims)):
            if not any(row["fits"] for row in tried):
                tried += _run(stored, jobs, workers)
        rows += [row | {"model": record.name} for row in tried if row["fits"]]
        if not any(row["fits"] for row in tried):
            database.notify(_why_none_fits(tried, cards, device))
    rows.sort(key=lambda row: (row["latency_ms"] or math.inf, row["memory_bytes"]))
    return result_of([[row[column] for column in _COLUMNS] for row in rows], **_COLUMNS)


def _recipe_for(stored: StoredModel, dims: Mapping[str, int]) -> Recipe:
    """A training variant gives all but the layout. Raises if the model cannot train at these sizes."""
    graph, sizes = stored.to_graph(), sizes_from({**dims, "batch": 1}, None)
    if graph.recipe and graph.base is None:
        raise ModelError(NO_BASE)
    own, flags = recipe_of(graph), FlagCheck(sizes_from(dims, None))
    layout: dict[str, Any] = dict.fromkeys(
        ["tensor_parallel", "pipeline_parallel", "data_parallel", "zero", "micro_batches"]
    )
    recipe = replace(own if own.train else own.then(_USUAL), **layout)
    binding = deriver_of(graph).base_at(sizes).shapes.binding
    flags.note(binding.accepted_flags)
    if problem := flags.problem():
        raise GraphstoreError(problem)
    if "--dim past" in binding.accepted_flags and "seq" not in dims and binding.standard_dims.get("seq", 1) == 1:
        raise GraphstoreError("give the length of a sequence, such as --dim seq=4096")
    return recipe


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _rounds(job: _Job) -> Iterator[list[_Job]]:
    cards, node = job.grid.data, job.device.cards_per_node or _USUAL_NODE
    grids = [_Grid(t, p, cards // t // p) for t in _divisors(cards) for p in _divisors(cards // t)]
    experts = job.recipe.expert_parallel or 1
    jobs = [job._replace(grid=g) for g in grids if job.global_batch % g.data == 0 and g.tensor % experts == 0]
    yield [each for each in jobs if each.grid.tensor <= node]
    yield [each for each in jobs if each.grid.tensor > node]
    if not job.recipe.checkpoint:
        yield [each._replace(recipe=replace(job.recipe, checkpoint=True)) for each in jobs]


def _run(stored: StoredModel, jobs: list[_Job], workers: Workers) -> list[dict[str, Any]]:
    tasks = ((job, partial(_search, stored, job)) for job in jobs)
    with closing(run_in_order(tasks, len(jobs), workers)) as results:
        return [row for _, result in results for row in result.points or [{"fits": False, "error": result.error}]]


def _why_none_fits(tried: list[dict[str, Any]], cards: int, device: Device) -> str:
    sized = [row for row in tried if "memory_bytes" in row]
    if not sized:
        cause = tried[0]["error"] if tried else "--expert-parallel does not divide them"
        raise ModelError(f"it has no layout for {cards:,} cards: {cause}")
    least = min(sized, key=lambda row: row["memory_bytes"])
    return (
        f"No layout fits on {cards:,} x {device.name}. The smallest needs {least['memory_bytes'] / 2**30:.1f} GiB "
        f"of {capacity_of(device) / 2**30:.1f}: {least['derive_flags']}. Try more cards, or a variant with --lora"
    )


def _search(stored: StoredModel, job: _Job) -> TaskResult:
    with guarded_task() as result:
        result.points = list(_Search(stored, job).rows())
    return result


class _Search:
    """Of one grid."""

    def __init__(self, stored: StoredModel, job: _Job) -> None:
        self._deriver, self._job = deriver_of(stored.to_graph()), job
        self._capacity, self._batches = capacity_of(job.device), _divisors(job.global_batch // job.grid.data)

    def rows(self) -> Iterator[dict[str, Any]]:
        """The most sharded goes first: a micro-batch that is too large or too slow for it is so for the others."""
        grid = self._job.grid
        # Sharded gradients would be exchanged for each micro-batch, so no trainer puts them in a pipeline.
        most, *others = [0] if grid.data == 1 else [1, 0] if grid.pipeline > 1 else [3, 2, 1, 0]
        best = self._fastest(most)
        yield best
        batches = [batch for batch in self._batches if batch <= best["batch"]]
        for zero in others if best["fits"] else ():
            while batches and not (row := self._row(zero, batches[-1]))["fits"]:
                batches.pop()
            if batches:
                yield row

    def _fastest(self, zero: int) -> dict[str, Any]:
        best = self._row(zero, 1)
        for batch in self._batches[1:] if best["fits"] and best["latency_ms"] else ():
            try:
                row = self._row(zero, batch)
            except ModelError:  # its file fixes the batch
                break
            if not row["fits"] or row["latency_ms"] > (1 - _LEAST_GAIN) * best["latency_ms"]:
                break
            best = row
        return best

    def _row(self, zero: int, batch: int) -> dict[str, Any]:
        job, grid = self._job, self._job.grid
        counts = {
            "tensor_parallel": grid.tensor,
            "pipeline_parallel": grid.pipeline,
            "data_parallel": grid.data,
            "micro_batches": job.global_batch // grid.data // batch,
        }
        flags: dict[str, Any] = {name: count for name, count in counts.items() if count > 1}
        if grid.pipeline > 1:  # by default it would have one for each stage
            flags["micro_batches"] = counts["micro_batches"]
        recipe = replace(job.recipe, **flags, zero=zero if grid.data > 1 else None).checked()
        verdict, length = self._verdict(recipe, {"batch": batch, **job.dims})
        tokens = job.global_batch * length / recipe.cards
        return (
            verdict._asdict()
            | counts
            | {"device": job.device.name, "zero": zero, "batch": batch}
            | {"tokens_per_second_per_card": 1000 * tokens / verdict.latency_ms if verdict.latency_ms else None}
            | {"derive_flags": recipe.text}
        )

    def _verdict(self, recipe: Recipe, dims: dict[str, int]) -> tuple[Verdict, int]:
        """With the tokens in one sample; 1 for a model that takes no sequence."""
        stages, fixed = stages_at(self._deriver, recipe, Sizes(dims))
        first = stages[0].terms[0][1]
        sizes = {**first.shapes.binding.standard_dims, **fixed}
        if sizes.get("batch") != dims["batch"]:
            raise ModelError("it has no dimension named batch")
        if skipped := [text for text in first.assumptions if "-parallel does not apply" in text]:
            raise ModelError(skipped[0])
        verdict = verdict_on(stages, recipe, self._job.device)
        notes = [text.rstrip(".") for text in (verdict.note, *assumptions_of(stages)) if text]
        return verdict._replace(note=". ".join(notes) or None), sizes.get("seq", 1)
