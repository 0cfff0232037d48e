"""How fast a server gives a decoder's tokens. Nothing is stored."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from graphstore.db.connection import Database
from graphstore.db.devices import Device
from graphstore.db.result import COUNT, FLAG, TEXT, Result, result_of
from graphstore.db.rows import StoredModel
from graphstore.errors import GraphstoreError, ModelError, some_names
from graphstore.pipeline.calibrate_servers import calibration_of
from graphstore.pipeline.ceiling import ceiling_row, ceiling_steps
from graphstore.pipeline.serving import (
    NO_BASE,
    NO_DECODER,
    devices_named,
    is_decoder,
    lacks_base,
    require_counts,
    results_of,
    sentences,
    served,
)
from graphstore.pipeline.workers import TaskResult, Workers, guarded_task
from graphstore.prediction.forecast import Deployment, ServerCalibration
from graphstore.prediction.runtimes import Server, server_named

INTERVALS = [f"{name}_token_{end}_ms" for name in ("first", "next") for end in ("low", "high")]
_COLUMNS = {
    "model": TEXT,
    "device": TEXT,
    **dict.fromkeys(["batch", "prompt", "generate"], pa.int64()),
    **dict.fromkeys(["first_token_ms", "next_token_ms", "tokens_per_second"], pa.float64()),
    "prefill_bound": TEXT,
    "bound": TEXT,
    "footprint_bytes": COUNT,
    "fits": FLAG,
    "note": TEXT,
    "runtime": TEXT,
    **dict.fromkeys(INTERVALS, pa.float64()),
    "overhead_bytes": COUNT,
    "cache_tokens": COUNT,
}


class Traffic(NamedTuple):
    prompt: int
    generate: int
    batches: Sequence[int]


def estimate_throughput(
    database: Database,
    model_ids: list[int],
    device_names: Sequence[str],
    traffic: Traffic,
    runtime: str | None,
    is_ceiling: bool,
    workers: Workers,
) -> Result:
    if not device_names or not traffic.batches:
        raise GraphstoreError("give a device and a batch")
    if is_ceiling and runtime is not None:
        raise GraphstoreError("a ceiling is that of no runtime. Drop --ceiling or --runtime")
    for batch in traffic.batches:
        require_counts(prompt=traffic.prompt, generate=traffic.generate, batch=batch)
    with database.reading():
        server, devices = server_named(runtime), devices_named(database, device_names)
        calibrations = [calibration_of(database, device.name, server.name) for device in devices]
    results = results_of(database, model_ids, partial(_steps, traffic=traffic, is_ceiling=is_ceiling), workers)
    if others := [model for model, result in results if not (result.points or result.unknown_reason)]:
        if len(others) == len(results):
            raise GraphstoreError(f"{others[0]} is no decoder: it {NO_DECODER}, or it trains. Choose another")
        database.notify(f"passed over what {NO_DECODER}: {some_names(others)}")
    rows = []
    for model, result in results:
        for device, calibration in zip(devices, calibrations):
            found = [
                {"batch": batch, "note": result.unknown_reason} for batch in traffic.batches if result.unknown_reason
            ]
            for point in result.points:
                if is_ceiling:
                    found.append(ceiling_row(database, point, device))
                else:
                    found += _predicted(point, device, server, calibration, traffic.batches)
            rows += [row | traffic._asdict() | {"model": model, "device": device.name} for row in found]
    return result_of([list(map(row.get, _COLUMNS)) for row in rows], **_COLUMNS)


def _steps(stored: StoredModel, traffic: Traffic, is_ceiling: bool) -> TaskResult:
    """With neither points nor a reason for a model that is no decoder."""
    with guarded_task() as result:
        graph = stored.to_graph()
        if not is_decoder(graph):
            return result
        try:
            if lacks_base(graph):
                raise ModelError(NO_BASE)
            if is_ceiling:
                result.points = ceiling_steps(graph, *traffic)
            else:
                decoder, recipe, notes = served(graph)
                requests = decoder.requests(traffic.prompt, traffic.generate)
                if (recipe.expert_parallel or 1) > (recipe.tensor_parallel or 1):
                    notes.append("Each card has requests of its own, so the batch and the tokens are one card's")
                result.points = [{"requests": requests, "cards": recipe.cards, "notes": notes}]
        except ModelError as error:
            result.unknown_reason = str(error)
    return result


def _predicted(
    point: dict[str, Any], device: Device, server: Server, calibration: ServerCalibration, batches: Sequence[int]
) -> list[dict[str, Any]]:
    deployment, rows = Deployment(point["requests"], point["cards"], device, server), []
    notes = [*deployment.caveats(calibration), *point["notes"], *deployment.requests.assumptions]
    for batch in batches:
        row = deployment.memory_columns(batch) | {"batch": batch, "runtime": server.name}
        if not deployment.missing_rates:
            row |= deployment.time_columns(calibration, [batch])[0] | deployment.bounds(calibration, batch)
        rows.append(row | {"note": sentences([_shortage(deployment, batch), *notes])})
    return rows


def _shortage(deployment: Deployment, batch: int) -> str | None:
    held, name = deployment.held, deployment.device.name
    if held is None or batch <= held:
        return None
    if held:
        return f"The cache on {name} holds {held:,} of these requests, so any more wait for their first token"
    return f"Not one request fits on {name}, so it would not run: any times are for a card with memory enough"
