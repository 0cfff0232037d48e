"""Calibrates a device and runtime from the stored latencies, and predicts those of the stored models."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from graphstore.analysis.results import Sizes
from graphstore.db.calibrations import Run, store_calibration
from graphstore.db.catalog import Record, among
from graphstore.db.connection import Database
from graphstore.db.result import COUNT, ID, SIZES, TEXT, Result, result_of
from graphstore.db.rows import StoredModel
from graphstore.db.statement import query_errors
from graphstore.errors import GraphstoreError, ModelError, some_names
from graphstore.metrics import LATENCY
from graphstore.pipeline.batch import FlagCheck
from graphstore.pipeline.predict_training import has_calibration, predict_steps, training_variants
from graphstore.pipeline.recost import analyser, tasks_on_models
from graphstore.pipeline.workers import Task, TaskResult, Workers, guarded_task, run_in_order
from graphstore.prediction.calibration import LEAST_MODELS, Calibration, calibrate, families_of
from graphstore.prediction.fitting import Runs
from graphstore.prediction.kernels import Kernel, as_arrays, kernels_of

# Below this, each further model still lowers the error by much.
_ENOUGH_MODELS = 25
_MAX_SUGGESTED = 5
_WORST_NAMED = 3
_REAL = pa.float64()

_LATENCIES = f"""
SELECT model_id, model, device, runtime, settings, dims, value FROM measurements, _run($1, $2, $3)
WHERE metric = '{LATENCY}' AND NOT is_stale AND value > 0 AND device IS NOT NULL AND runtime IS NOT NULL
  AND _is_run(device, runtime, settings, asked)
ORDER BY device, runtime, settings, model, dims
"""
# Each model's shares of traffic by family, and its size: what tells which models are alike.
_MIXES = """
SELECT o.model, o.family, sum(o.memory_bytes)::DOUBLE / t.memory_bytes, log10(1 + t.flops::DOUBLE)
FROM op_totals o JOIN _totals t USING (model_id) JOIN models m USING (model_id)
WHERE t.flops IS NOT NULL AND t.memory_bytes > 0 AND m.recipe IS NULL
GROUP BY o.model, o.family, t.memory_bytes, t.flops
ORDER BY ALL
"""
_PREDICTIONS = """
WITH
  _fits AS MATERIALIZED (FROM _calibrations($1, $2, $3)),
  _wanted_models AS MATERIALIZED (FROM _predictable(NULL, true) WHERE {models} UNION ALL BY NAME FROM _resized_models),
  _picked AS NOT MATERIALIZED (FROM nodes WHERE {models}),
  _work AS NOT MATERIALIZED (FROM _kernel_work('_picked') UNION ALL BY NAME FROM _resized_work)
SELECT * EXCLUDE (model_id) FROM _predicted('_wanted_models', '_work', '_fits')
ORDER BY model, device, runtime, settings
"""


class _Work(NamedTuple):
    """A model at some sizes."""

    dims: dict[str, int]
    kernels: list[Kernel]
    footprint_bytes: int | None
    unknown_reason: str | None


class _Latency(NamedTuple):
    model: str
    work: _Work
    milliseconds: float


def _work_at(stored: StoredModel, each_sizes: Sequence[Sizes], keeps_stored_sizes: bool) -> TaskResult:
    with guarded_task() as result:
        graph = stored.to_graph()
        if not keeps_stored_sizes:
            graph = replace(graph, dims={})
        analysed = analyser(graph)
        for sizes in each_sizes:
            try:
                analysis, fixed = analysed(sizes)
            except ModelError as error:
                result.points.append({"work": _Work(sizes.dims, [], None, str(error))})
                result.accepted_flags |= sizes.flags
                continue
            binding, kernels = analysis.shapes.binding, kernels_of(analysis)
            reason = analysis.costs.first_unknown_reason or "a cost is unknown" if kernels is None else None
            work = _Work(binding.standard_dims | fixed, kernels or [], analysis.costs.totals["footprint_bytes"], reason)
            result.points.append({"work": work})
            result.accepted_flags |= binding.accepted_flags
    return result


def _work_of(
    database: Database, asked: Mapping[int, Sequence[Sizes]], keeps_stored_sizes: bool, workers: Workers
) -> dict[int, tuple[Record, TaskResult]]:
    def task(record: Record, stored: StoredModel) -> Task:
        return partial(_work_at, stored, asked[record.model_id], keeps_stored_sizes)

    with closing(run_in_order(tasks_on_models(database, list(asked), task), len(asked), workers)) as results:
        done = {record.model_id: (record, result) for record, result in results}
    for model_id, (_, result) in done.items():
        if result.error:
            result.points = [{"work": _Work(sizes.dims, [], None, str(result.error))} for sizes in asked[model_id]]
    return done


def calibrate_runs(database: Database, asked: Run, workers: Workers) -> Result:
    """A calibration for each device, runtime and settings that have enough latencies. All are stored, or none."""
    latencies = _latencies(database, asked, workers)
    fitted = {key: _fit(runs) for key, runs in latencies.items() if len({r.model for r in runs}) >= LEAST_MODELS}
    with database.reading() as connection:
        advice = {key: _advice(connection, {run.model for run in runs}) for key, runs in latencies.items()}
    if not fitted:
        raise GraphstoreError("\n".join(f"{_run_of(key)}: {text}" for key, text in advice.items()))
    now = datetime.now(UTC).replace(tzinfo=None)
    with database.writing(create=False) as connection:
        for key, calibration in fitted.items():
            footprints = [float(size) for run in latencies[key] if (size := run.work.footprint_bytes) is not None]
            facts = {"calibrated_at": now, "max_footprint_bytes": max(footprints, default=None)}
            store_calibration(connection, _run_of(key), [row | facts for row in calibration.rows()])
    rows = [(*key, *_scores(runs, fitted.get(key)), advice[key]) for key, runs in latencies.items()]
    return result_of(
        rows, device=TEXT, runtime=TEXT, settings=pa.map_(TEXT, TEXT), model_count=ID, median_error=_REAL,
        flops_scaling_error=_REAL, interval_ratio=_REAL, worst_models=pa.map_(TEXT, _REAL), advice=TEXT,
    )  # fmt: skip


_Key = tuple[str, str, tuple[tuple[str, str], ...]]


def _run_of(key: _Key) -> Run:
    return Run(key[0], key[1], dict(key[2]))


def _latencies(database: Database, asked: Run, workers: Workers) -> dict[_Key, list[_Latency]]:
    """Each with its model's work at the sizes of the run."""
    with database.reading() as connection:
        rows = connection.execute(_LATENCIES, asked.parameters).fetchall()
        if not rows:
            raise GraphstoreError(_nothing_measured(connection, asked))
    sizes: dict[int, list[Sizes]] = defaultdict(list)
    for model_id, *_, dims, _ in rows:
        if Sizes(dims) not in sizes[model_id]:
            sizes[model_id].append(Sizes(dims))
    done = _work_of(database, sizes, False, workers)
    latencies: dict[_Key, list[_Latency]] = {}
    spellings: dict[tuple[str, str], tuple[str, str]] = {}
    unusable = {}
    for model_id, model, device, runtime, settings, dims, value in (row for row in rows if row[0] in done):
        names = spellings.setdefault((device.lower(), runtime.lower()), (device, runtime))
        runs = latencies.setdefault((*names, tuple(settings.items())), [])
        work = done[model_id][1].points[sizes[model_id].index(Sizes(dims))]["work"]
        if work.unknown_reason or not work.kernels:
            unusable[model] = work.unknown_reason or "it does no work"
        else:
            runs.append(_Latency(model, work, value))
    if unusable:
        model, reason = min(unusable.items())
        database.notify(f"Warning: left out of the fit: {some_names(sorted(unusable))}. For {model}, {reason}")
    return latencies


def _nothing_measured(connection: Connection, asked: Run) -> str:
    query = f"""SELECT DISTINCT concat_ws(' ', device, runtime, if(is_stale, '(stale)', NULL)) FROM measurements
                WHERE metric = '{LATENCY}' ORDER BY 1"""
    others = [name for (name,) in connection.execute(query).fetchall()]
    return (
        f"there is no {LATENCY} for {str(asked) or 'any device'}. Store some with `graphstore measure import` or "
        "`graphstore measure run`" + (f". There are some for: {some_names(others, 10)}" if others else "")
    )


def _fit(runs: Sequence[_Latency]) -> Calibration:
    seconds = np.array([run.milliseconds for run in runs]) / 1000
    arrays = Runs.of([as_arrays(run.work.kernels) for run in runs])
    return calibrate(arrays, seconds, families_of([run.model for run in runs]))


def _scores(runs: Sequence[_Latency], calibration: Calibration | None) -> tuple[Any, ...]:
    count = len({run.model for run in runs})
    if calibration is None:
        return count, None, None, None, None
    ratios = calibration.left_out_seconds / calibration.measured_seconds
    worst: dict[str, float] = {}
    for place in np.argsort(-np.abs(np.log(ratios))):
        if len(worst) < _WORST_NAMED:
            worst.setdefault(runs[place].model, float(ratios[place] - 1))
    errors = map(calibration.median_error, (calibration.left_out_seconds, calibration.flops_scaled_seconds))
    return count, *errors, calibration.interval_ratio, list(worst.items())


def _advice(connection: Connection, measured: set[str]) -> str | None:
    if len(measured) >= _ENOUGH_MODELS:
        return None
    if len(measured) < LEAST_MODELS:
        state = f"too few models are measured to calibrate: {len(measured)}, where it takes {LEAST_MODELS}"
    else:
        state = f"only {len(measured)} models are measured"
    names = _most_unlike(connection, measured)
    step = f"Measure next: {', '.join(names)}" if names else "Ingest and measure more, of other kinds and sizes"
    return f"{state}, and {_ENOUGH_MODELS} of varied kinds give a good fit. {step}"


def _most_unlike(connection: Connection, measured: set[str]) -> list[str]:
    """Each is the stored model farthest from those that are measured or already chosen."""
    rows = connection.execute(_MIXES).fetchall()
    models, families = ({row[column]: None for row in rows} for column in (0, 1))
    places, axes = ({name: place for place, name in enumerate(names)} for names in (models, families))
    points = np.zeros((len(places), len(axes) + 1))
    for model, family, share, size in rows:
        # Ten times the work counts as much as a quarter of the traffic.
        points[places[model], [axes[family], -1]] = share, size / 4
    distances, names = np.full(len(places), np.inf), list(places)
    chosen = [places[name] for name in measured if name in places]
    known = len(chosen)
    for number in range(min(len(names), known + _MAX_SUGGESTED)):
        if number >= known:
            chosen.append(int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(points - points[chosen[number]], axis=1))
        distances[chosen] = -1
    return [names[place] for place in chosen[known:]]


def predict_models(database: Database, model_ids: list[int], asked: Run, sizes: Sizes, workers: Workers) -> Result:
    """Nothing is stored. The rows of training steps have more columns."""
    flags, steps = FlagCheck(sizes), training_variants(database, model_ids, asked)
    tables = [predict_steps(database, steps, asked, sizes, workers, flags)] if steps else []
    others = sorted(set(model_ids) - set(steps))
    with database.reading() as connection:
        is_calibrated = has_calibration(connection, asked)
    if steps and others and not is_calibrated:
        database.notify(f"Warning: only training steps are predicted, since there is no calibration for {asked}")
    elif others or not steps:
        tables.insert(0, _predict_passes(database, others, asked, sizes, workers, flags))
    if problem := flags.problem():
        raise GraphstoreError(problem)
    table = pa.concat_tables(tables, promote_options="permissive")
    return Result(table.sort_by("model") if steps else table)


def _predict_passes(
    database: Database, model_ids: list[int], asked: Run, sizes: Sizes, workers: Workers, flags: FlagCheck
) -> pa.Table:
    """A model that is stored at these sizes is read in SQL. Any other is costed at them."""
    with database.reading() as connection, query_errors(connection):
        connection.execute("SELECT _is_calibrated($1, $2, $3)", asked.parameters).fetchall()
        query = f"SELECT model_id, dims, unknown_reason FROM _predictable(NULL, true) WHERE {among(model_ids)}"
        rows = connection.execute(query).fetchall()
    as_stored = {model_id for model_id, dims, reason in rows if not reason and sizes.dims.items() <= dims.items()}
    if as_stored:
        flags.note(sizes.flags)
    done = _work_of(database, {row[0]: [sizes] for row in rows if row[0] not in as_stored}, True, workers)
    for _, result in done.values():
        flags.note(result.accepted_flags)
    models, work = _as_tables({(i, record.name): result.points[0]["work"] for i, (record, result) in done.items()})
    with database.reading(shared=False) as connection, query_errors(connection):
        connection.register("_resized_models", models)
        connection.register("_resized_work", work)
        query = _PREDICTIONS.format(models=among(as_stored))
        return connection.sql(query, params=asked.parameters).to_arrow_table()


def _as_tables(works: Mapping[tuple[int, str], _Work]) -> tuple[pa.Table, pa.Table]:
    models = [(*model, list(w.dims.items()), w.footprint_bytes, w.unknown_reason) for model, w in works.items()]
    kernels = [
        (model_id, k.kernel_class, k.bits, *map(float, k[2:-1]), k.is_misaligned)
        for (model_id, _), work in works.items()
        for k in work.kernels
    ]
    kinds = dict.fromkeys(Kernel._fields, _REAL) | {"kernel_class": TEXT, "bits": ID, "is_misaligned": pa.bool_()}
    return (
        result_of(models, model_id=ID, model=TEXT, dims=SIZES, footprint_bytes=COUNT, unknown_reason=TEXT).to_arrow(),
        result_of(kernels, model_id=ID, **kinds).to_arrow(),
    )
