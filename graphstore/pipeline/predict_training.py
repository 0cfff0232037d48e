"""`predict` for the variants that `--train` made. It needs no calibration."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from graphstore.analysis.results import Sizes
from graphstore.db.calibrations import Run
from graphstore.db.catalog import Record, among
from graphstore.db.connection import Database
from graphstore.db.devices import Device, read_device
from graphstore.db.result import COUNT, SIZES, TEXT, result_of
from graphstore.db.rows import StoredModel
from graphstore.db.statement import query_errors
from graphstore.errors import GraphstoreError, ModelError
from graphstore.ir.graph import Graph
from graphstore.pipeline.batch import FlagCheck
from graphstore.pipeline.recost import analyser, deriver_of, tasks_on_models
from graphstore.pipeline.resizing import resized
from graphstore.pipeline.workers import Task, TaskResult, Workers, guarded_task, run_in_order
from graphstore.prediction.training import RUNTIME, Verdict, verdict_on
from graphstore.prediction.training_time import StepTime
from graphstore.rewrites import Deriver, Recipe
from graphstore.rewrites.deriver import Stage

_REAL = pa.float64()
TIME_COLUMNS = dict.fromkeys(["latency_ms", "low_ms", "high_ms"], _REAL)
_PART_COLUMNS = dict.fromkeys([f"{part}_ms" for part in StepTime._fields], _REAL)
_COLUMNS = (
    {"model": TEXT, "device": TEXT, "runtime": TEXT, "settings": pa.map_(TEXT, TEXT), "dims": SIZES}
    | TIME_COLUMNS
    | {"memory_bytes": COUNT, "fits": pa.bool_(), "note": TEXT}
    | _PART_COLUMNS
)


def training_variants(database: Database, model_ids: list[int], asked: Run) -> list[int]:
    """None, if a calibration of the user's own is for a device or runtime that the trainer's constants are not."""
    with database.reading() as connection:
        is_listed = connection.execute("FROM devices WHERE lower(device) = lower(?)", [asked.device]).fetchall()
        if not (is_listed and _is_trainer(asked)) and has_calibration(connection, asked):
            return []
        query = f"SELECT model_id, recipe FROM models WHERE recipe LIKE '%--train%' AND {among(model_ids)}"
        return [model_id for model_id, text in connection.execute(query).fetchall() if Recipe.from_text(text).train]


def has_calibration(connection: Connection, asked: Run) -> bool:
    with query_errors(connection):
        return bool(connection.execute("FROM _calibrations($1, $2, $3) LIMIT 1", asked.parameters).fetchall())


def _is_trainer(asked: Run) -> bool:
    return (asked.runtime or RUNTIME).lower() in (RUNTIME, "torch-compile", "nanotron")


def predict_steps(
    database: Database, model_ids: list[int], asked: Run, sizes: Sizes, workers: Workers, flags: FlagCheck
) -> pa.Table:
    """The columns of `predicted_totals`, then where a step's time goes."""
    if not _is_trainer(asked):
        raise GraphstoreError(f"a training step is predicted for {RUNTIME}, not for {asked.runtime!r}. Drop --runtime")
    with database.reading() as connection:
        device = read_device(connection, asked.device or "")

    def task(record: Record, stored: StoredModel) -> Task:
        return partial(_predicted, stored, sizes, device)

    rows = []
    with closing(run_in_order(tasks_on_models(database, model_ids, task), len(model_ids), workers)) as results:
        for record, result in results:
            flags.note(sizes.flags if result.error else result.accepted_flags)
            found = {"dims": list(sizes.dims.items()), "note": str(result.error)} if result.error else result.points[0]
            row = {"model": record.name, "device": device.name, "runtime": RUNTIME, "settings": []} | found
            rows.append([row.get(column) for column in _COLUMNS])
    return result_of(rows, **_COLUMNS).to_arrow()


def _columns_of(verdict: Verdict) -> dict[str, Any]:
    return verdict._asdict() | {name: 1000 * seconds for name, seconds in zip(_PART_COLUMNS, verdict.parts or ())}


def _predicted(stored: StoredModel, sizes: Sizes, device: Device) -> TaskResult:
    with guarded_task() as result:
        graph = stored.to_graph()
        recipe = Recipe.from_text(graph.recipe or "")
        stages, fixed = stages_at(deriver_of(graph), recipe, sizes) if graph.base else _as_stored(graph, recipe, sizes)
        binding = stages[0].terms[0][1].shapes.binding
        result.accepted_flags = binding.accepted_flags | {f"--dim {name}" for name in fixed}
        dims = sorted({**binding.standard_dims, **fixed}.items())
        result.points = [_columns_of(verdict_on(stages, recipe, device)) | {"dims": dims}]
    return result


def stages_at(deriver: Deriver, recipe: Recipe, sizes: Sizes) -> tuple[list[Stage], Mapping[str, int]]:
    """With those of the sizes that the model's file fixes."""
    base = deriver.base_at(sizes)
    fixed = resized(base.graph, sizes, base).fixed
    return deriver.stages(recipe, sizes), fixed


def _as_stored(graph: Graph, recipe: Recipe, sizes: Sizes) -> tuple[list[Stage], Mapping[str, int]]:
    if recipe.stages > 1:
        raise ModelError("it is one stage, and its base is not in the database. Ingest that, and derive it again")
    analysis, fixed = analyser(graph)(sizes)
    return [Stage(0, 1, [(1, analysis)])], fixed
