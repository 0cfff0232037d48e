"""Adjusts a server's shipped constants to the user's own times to the first and the next token."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from graphstore.db.calibrations import Run
from graphstore.db.connection import Database
from graphstore.db.devices import read_device
from graphstore.db.records import insert_records
from graphstore.db.result import ID, TEXT, Result, result_of
from graphstore.db.rows import StoredModel
from graphstore.errors import GraphstoreError, ModelError, QueryError
from graphstore.metrics import LATENCY, TOKEN_TIMES
from graphstore.pipeline.predict import calibrate_runs
from graphstore.pipeline.recost import tasks_on_models
from graphstore.pipeline.serving import NO_DECODER, is_decoder, served
from graphstore.pipeline.workers import TaskResult, Workers, guarded_task, run_in_order
from graphstore.prediction.accuracy import interval_ratio, median_error
from graphstore.prediction.batching import Constants, Load
from graphstore.prediction.forecast import Deployment, ServerCalibration, shipped_calibration
from graphstore.prediction.runtimes import server_named
from graphstore.prediction.server_fitting import ServerRuns, adjusted, fit_adjustments
from graphstore.prediction.time_model import Array

# Standard deviations of the logarithms: of each constant, and of a change in the speed of all.
_OWN_SPREAD, _SPEED_SPREAD = 0.25, 0.6
# These depend on the client, the network and the host, which differ far more than cards do.
_SITE_SPREADS = {"front_end_ms": 1.5, "front_end_request_ms": 1.0, "crowding": 1.0, "host_launch_us": 0.5}
# However few the user's runs are, they weigh as much as this many, or the fit would take them for odd ones.
_LEAST_WEIGHT = 8
# With fewer, the errors on models left out give no interval, and the shipped one stays.
_MODELS_FOR_INTERVAL = 3
_WORST_NAMED = 3
_REAL = pa.float64()
_COLUMNS = {
    "device": TEXT, "runtime": TEXT, "settings": pa.map_(TEXT, TEXT), "model_count": ID, "median_error": _REAL,
    "flops_scaling_error": _REAL, "interval_ratio": _REAL, "worst_models": pa.map_(TEXT, _REAL), "advice": TEXT,
    "metric": TEXT,
}  # fmt: skip
_ASKED = """
FROM measurements JOIN (SELECT model_id, base_model FROM models) USING (model_id), _run($1, $2, $3)
WHERE NOT is_stale AND value > 0 AND device IS NOT NULL AND runtime IS NOT NULL
  AND _is_run(device, runtime, measurements.settings, asked)
"""
_TIMES = f"""
SELECT device, lower(runtime), model_id, model, coalesce(base_model, model), dims['prompt'], dims['generate'],
       dims['batch'], {", ".join(f"median(value) FILTER (metric = '{metric}')" for metric in TOKEN_TIMES)}
{_ASKED} AND metric IN {TOKEN_TIMES} AND dims['prompt'] > 0 AND dims['generate'] > 0 AND dims['batch'] > 0
GROUP BY ALL ORDER BY ALL
"""


class _Measured(NamedTuple):
    device: str
    runtime: str
    model_id: int
    model: str
    # Variants of one base are left out together.
    base: str
    prompt: int
    generate: int
    batch: int
    first_token_ms: float | None
    next_token_ms: float | None


_Runs = list[tuple[_Measured, Load]]


def calibration_of(database: Database, device: str, runtime: str) -> ServerCalibration:
    """The user's own, or else the shipped one."""
    shipped = shipped_calibration(device, runtime)
    query = """SELECT constants, first_token_ratio, next_token_ratio FROM server_calibrations
               WHERE lower(device) = lower(?) AND runtime = ?"""
    with database.reading() as connection:
        for constants, *ratios in connection.execute(query, [device, runtime]).fetchall():
            known = {name: value for name, value in constants.items() if name in Constants._fields}
            return ServerCalibration(shipped.constants._replace(**known), *ratios)
    return shipped


def calibrate_all(database: Database, asked: Run, workers: Workers) -> Result:
    """Whatever is measured: the latencies of single passes, a server's times, or both."""
    with database.reading() as connection:
        measured = list(map(_Measured._make, connection.execute(_TIMES, asked.parameters).fetchall()))
        has_latencies = connection.execute(f"{_ASKED} AND metric = '{LATENCY}' LIMIT 1", asked.parameters).fetchall()
    rows, problems = [], []
    if has_latencies or not measured:
        try:
            found = calibrate_runs(database, asked, workers).to_dicts()
            rows += [row | {"metric": LATENCY} for row in found]
        except GraphstoreError as error:
            problems.append(str(error))
    for (device, runtime), runs in _loads(database, measured, workers, problems).items():
        rows += _calibrate(database, Run(device, runtime, asked.settings), runs)
    if not rows:
        raise GraphstoreError("\n".join(dict.fromkeys(problems)))
    for problem in dict.fromkeys(problems):
        database.notify(f"Warning: {problem}")
    return result_of([list(map(row.get, _COLUMNS)) for row in rows], **_COLUMNS)


def _requests(stored: StoredModel, lengths: Sequence[tuple[int, int]]) -> TaskResult:
    with guarded_task() as result:
        graph = stored.to_graph()
        if not is_decoder(graph):
            raise ModelError(f"it {NO_DECODER}")
        decoder, recipe, _ = served(graph)
        result.points = [{"requests": decoder.requests(*pair), "cards": recipe.cards} for pair in lengths]
    return result


def _loads(
    database: Database, measured: list[_Measured], workers: Workers, problems: list[str]
) -> dict[tuple[str, str], _Runs]:
    """By device and runtime. Why a run is left out goes to `problems`."""
    lengths: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for model_id, *pair in dict.fromkeys((run.model_id, run.prompt, run.generate) for run in measured):
        lengths[model_id].append((pair[0], pair[1]))
    tasks = tasks_on_models(database, list(lengths), lambda r, stored: partial(_requests, stored, lengths[r.model_id]))
    with closing(run_in_order(tasks, len(lengths), workers)) as results:
        done = {record.model_id: result for record, result in results}
    devices = {}
    with database.reading() as connection:
        for name in sorted({run.device for run in measured}):
            try:
                devices[name] = read_device(connection, name)
            except QueryError:
                problems.append(f"a server's times need its card's figures. Add {name!r} with `graphstore device`")
    loads = defaultdict(list)
    for run in (run for run in measured if run.model_id in done and run.device in devices):
        try:
            if error := done[run.model_id].error:
                raise error
            point = done[run.model_id].points[lengths[run.model_id].index((run.prompt, run.generate))]
            deployment = Deployment(point["requests"], point["cards"], devices[run.device], server_named(run.runtime))
            if missing := deployment.missing_rates:
                raise ModelError(f"{run.device} has no rate for {', '.join(missing)}")
        except GraphstoreError as error:
            problems.append(f"{run.model} is left out of the fit: {error}")
        else:
            loads[deployment.device.name, run.runtime].append((run, deployment.load(run.batch)))
    return loads


def _covariance() -> Array:
    """A slower machine has longer times and smaller shares."""
    slower = np.zeros(len(Constants._fields))
    for place, name in enumerate(Constants._fields):
        if name.endswith(("_us", "_ms")):
            slower[place] = 1
        elif name.endswith(("peak_share", "bandwidth_share", "link_share")):
            slower[place] = -1
    own = np.array([_SITE_SPREADS.get(name, _OWN_SPREAD) for name in Constants._fields])
    return np.diag(own**2) + _SPEED_SPREAD**2 * np.outer(slower, slower)


def _calibrate(database: Database, key: Run, found: _Runs) -> list[dict[str, Any]]:
    """Stores one calibration, and gives a row for each metric that was measured."""
    shipped = shipped_calibration(str(key.device), str(key.runtime))
    measured_ms = np.array([run[-2:] for run, _ in found], np.float64).T
    runs = ServerRuns(Load.stacked([load for _, load in found]), measured_ms, np.ones((1, len(found))))

    def fit(is_used: NDArray[np.bool_]) -> Array:
        weights = np.where(is_used, max(_LEAST_WEIGHT / is_used.sum(), 1), 0)
        return fit_adjustments(runs, shipped.constants, _covariance(), weights)

    bases = np.array([run.base for run, _ in found])
    left_out = np.full(measured_ms.shape, np.nan)
    for base in set(bases) if len(set(bases)) > 1 else ():
        left_out[:, bases == base] = runs.errors(shipped.constants, fit(bases != base))[:, bases == base]
    adjustments, rows, ratios = fit(np.full(len(found), True)), [], {}
    misfits = runs.errors(shipped.constants, adjustments)
    for metric, errors, misfit, ratio in zip(TOKEN_TIMES, left_out, misfits, shipped[1:3]):
        given = ~np.isnan(misfit)
        # No interval is narrower than what the fit misses of its own runs.
        scores = _scores(bases[given], errors[given], max(ratio, interval_ratio(misfit[given]) if given.any() else 1))
        ratios[metric.replace("_ms", "_ratio")] = scores["interval_ratio"]
        if given.any():
            rows.append(key._asdict() | scores | {"metric": metric, "settings": dict(_texts(key.settings))})
    constants = adjusted(shipped.constants, adjustments[:, 0])
    record = {"device": key.device, "runtime": key.runtime, "constants": list(constants._asdict().items()), **ratios}
    record |= {"measurement_count": len(found), "calibrated_at": datetime.now(UTC).replace(tzinfo=None)}
    with database.writing(create=False) as connection:
        connection.execute("DELETE FROM server_calibrations WHERE lower(device) = lower(?) AND runtime = ?", key[:2])
        insert_records(connection, "server_calibrations", [record])
    return rows


def _texts(settings: Mapping[str, object] | None) -> list[tuple[str, str]]:
    return [(name, str(value)) for name, value in (settings or {}).items()]


def _scores(bases: Array, errors: Array, usual_ratio: float) -> dict[str, Any]:
    count = len(set(bases))
    scores: dict[str, Any] = {"model_count": count, "interval_ratio": usual_ratio}
    if count > 1:
        biases = {str(base): float(np.expm1(np.median(errors[bases == base]))) for base in sorted(set(bases))}
        worst = sorted(biases.items(), key=lambda pair: -abs(pair[1]))[:_WORST_NAMED]
        scores |= {"median_error": median_error(errors), "worst_models": worst}
    if count >= _MODELS_FOR_INTERVAL:
        return scores | {"interval_ratio": interval_ratio(errors)}
    advice = f"`throughput` and `size` now use it. An interval of its own takes {_MODELS_FOR_INTERVAL} models"
    return scores | {"advice": advice}
