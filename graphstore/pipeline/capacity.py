"""What fits on a device, and how fast a decoder could run there. Nothing is stored."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from graphstore.analysis.results import Sizes
from graphstore.db.connection import Database
from graphstore.db.result import COUNT, FLAG, TEXT, Result, result_of, stack
from graphstore.db.rows import StoredModel, node_rows
from graphstore.errors import GraphstoreError, ModelError, QueryError, did_you_mean, some_names
from graphstore.pipeline.batch import FlagCheck, sizes_from
from graphstore.pipeline.recost import analyser, tasks_on_models
from graphstore.pipeline.workers import TaskResult, Workers, guarded_task, run_in_order
from graphstore.rewrites import Recipe

# A dimension that still fits at this size has no bearing on memory.
_ENDLESS = 2**40
# A size at which the model cannot run is rounded up to each of these, since strides make only multiples valid.
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
_SPLIT = ("weight_bytes", "kv_cache_bytes", "activation_bytes", "footprint_bytes")
_NO_DECODER = "has no dimensions batch, seq and past"
_AS_WRITTEN = "It is costed as written: `derive --serving --fuse` gives what a server does"
# A `_StepTime` for each step, whose number stands in `model_id`.
_STEP_TIMES = """
SELECT exact_sum(time_us) / 1000, if(count(time_us) = count(*), arg_max(bound, spent), NULL),
       list_distinct(list(if(compute_us IS NULL AND flops > 0, dtype, if(link_us IS NULL, 'links', NULL))))
FROM (SELECT *, sum(time_us) OVER (PARTITION BY model_id, bound) AS spent FROM _timed('steps', $1))
GROUP BY model_id ORDER BY model_id
"""
_THROUGHPUT_COLUMNS = {
    "model": TEXT,
    "device": TEXT,
    **dict.fromkeys(["batch", "prompt", "generate"], pa.int64()),
    **dict.fromkeys(["first_token_ms", "next_token_ms", "tokens_per_second"], pa.float64()),
    "prefill_bound": TEXT,
    "bound": TEXT,
    "footprint_bytes": COUNT,
    "fits": FLAG,
    "note": TEXT,
}


class _StepTime(NamedTuple):
    ms: float | None
    bound: str | None
    missing_rates: list[str]


class _Point(NamedTuple):
    size: int
    # None where the model cannot run, or a size is not known.
    needed: int | None
    row: dict[str, Any]
    reason: str | None


def fit_models(
    database: Database,
    model_ids: list[int],
    solve: str | None,
    device: str | None,
    capacity: int | None,
    reserve: int | str | None,
    weights_elsewhere: bool,
    dims: Mapping[str, int] | None,
    workers: Workers,
) -> Result:
    if (device is None) == (capacity is None):
        raise GraphstoreError("give either a --device or a --capacity")
    if device is not None:
        device, capacity = _device(database, device)
    if capacity is None:
        raise GraphstoreError(
            f"the memory of {device!r} is not known. Give a --capacity, or add one with `graphstore device`"
        )
    capacity = _whole_bytes(capacity, "capacity")
    capacity -= _reserved(reserve, capacity)
    sizes, name = sizes_from(dims, None), solve or "batch"
    if name in sizes.dims:
        raise GraphstoreError(f"{name} is the dimension to solve for, so it takes no --dim")
    flags = FlagCheck(Sizes(sizes.dims | ({solve: 0} if solve else {})))
    task = partial(_fit, name=name, dims=sizes.dims, capacity=capacity, weights_elsewhere=weights_elsewhere)
    rows = [
        (model, *row.values())
        for model, result in _results(database, model_ids, task, workers, flags)
        for row in result.points
    ]
    kinds = {"model": TEXT, name: pa.int64(), "fits": FLAG, **dict.fromkeys(_SPLIT, COUNT)}
    if len(kinds := kinds | {"capacity_bytes": COUNT, "excess_bytes": COUNT, "note": TEXT}) != 10:
        raise GraphstoreError(f"{name!r} is the name of another column, so it cannot be solved for")
    return result_of(rows, **kinds)


def _device(database: Database, name: str) -> tuple[str, int | None]:
    with database.reading() as connection:
        known = [row[0] for row in connection.execute("SELECT DISTINCT device FROM devices").fetchall()]
        if name.lower() not in map(str.lower, known):
            raise QueryError(
                f"there is no device named {name!r}.{did_you_mean(name, known) or ' `graphstore device` lists them.'}"
            )
        query = "SELECT device, capacity_bytes FROM devices WHERE lower(device) = lower(?) LIMIT 1"
        return connection.execute(query, [name]).fetchall()[0]


def _whole_bytes(amount: Any, name: str) -> int:
    if not hasattr(amount, "__int__") or amount % 1:  # 80e9 is a whole number
        raise GraphstoreError(f"{name} must be a whole number of bytes, not {amount!r}")
    return int(amount)


def _reserved(reserve: int | str | None, capacity: int) -> int:
    if isinstance(reserve, str):
        if not (percent := re.fullmatch(r"\s*(\d{1,3}(\.\d{1,9})?)\s*%\s*", reserve)):
            raise GraphstoreError(f"{reserve!r} is not an amount to reserve. Give bytes, or a share such as 10%")
        reserve = int(Fraction(percent[1]) * capacity / 100)
    if not 0 <= (reserved := _whole_bytes(reserve or 0, "reserve")) < capacity:
        raise GraphstoreError(f"the capacity, {capacity:,} bytes, must be more than the {reserved:,} reserved")
    return reserved


def _results(
    database: Database,
    model_ids: list[int],
    task: Callable[[StoredModel], TaskResult],
    workers: Workers,
    flags: FlagCheck,
) -> list[tuple[str, TaskResult]]:
    tasks = tasks_on_models(database, model_ids, lambda record, stored: partial(task, stored))
    with closing(run_in_order(tasks, len(model_ids), workers)) as results:
        done = {record.model_id: (record.name, result) for record, result in results}
    for name, result in done.values():
        if result.error:
            raise ModelError(f"{name}: {result.error}")
        flags.note(result.accepted_flags)
    if problem := flags.problem():
        raise GraphstoreError(problem)
    return [done[model_id] for model_id in model_ids if model_id in done]


def _sentences(texts: Iterable[str]) -> str | None:
    return ". ".join(text.rstrip(".") for text in texts) or None


def _fit(stored: StoredModel, name: str, dims: dict[str, int], capacity: int, weights_elsewhere: bool) -> TaskResult:
    def measure(size: int) -> _Point:
        try:
            analysis = analysed(Sizes(dims | {name: size})).analysis
        except ModelError as error:
            return _Point(size, None, {}, str(error))
        result.accepted_flags = analysis.shapes.binding.accepted_flags
        weights, cache, footprint = map(
            analysis.costs.totals.get, ("weight_bytes", "kv_cache_bytes", "footprint_bytes")
        )
        if weights is None or cache is None or footprint is None or analysis.shapes.failures:
            return _Point(size, None, {}, analysis.costs.first_unknown_reason)
        needed = footprint - weights * weights_elsewhere
        row = dict(zip(_SPLIT, (weights, cache, footprint - weights - cache, needed)))
        return _Point(size, needed, row, _sentences(analysis.assumptions))

    with guarded_task() as result:
        analysed = analyser(stored.to_graph())
        least = measure(0 if name == "past" else 1)
        is_solvable = f"--dim {name}" in result.accepted_flags
        for size in (2**power for power in range(1, 11) if is_solvable):
            least = least if least.needed is not None else measure(size)
        best, note = least, least.reason
        fits = None if least.needed is None else least.needed <= capacity
        if fits and is_solvable:
            best, beyond = _largest(measure, least, capacity)
            note = f"its memory does not limit {name}" if beyond is None else best.reason
            note = f"a larger {name} is not possible: {beyond.reason}" if beyond and beyond.needed is None else note
            is_solvable = beyond is not None
        elif fits:
            note = f"it fits as it is, and has no dimension {name}"
        excess = None if best.needed is None else max(best.needed - capacity, 0)
        found = {"size": best.size if fits and is_solvable else None, "fits": fits} | dict.fromkeys(_SPLIT) | best.row
        result.points = [found | {"capacity": capacity, "excess": excess, "note": note}]
    return result


def _largest(measure: Callable[[int], _Point], low: _Point, capacity: int) -> tuple[_Point, _Point | None]:
    """The last point that fits, and the first that does not. Memory is nearly linear, so lines are tried first."""
    high: _Point | None = None
    other: _Point | None = None
    limit, turn = _ENDLESS + 1, 0
    while limit - low.size > 1:
        size = 2 * low.size + 1 if high is None else (low.size + limit) // 2
        if other and other.needed is not None and low.needed is not None and (turn := turn + 1) % 3:
            rise = Fraction(other.needed - low.needed, other.size - low.size)
            size = low.size + int((capacity - low.needed) / rise) if rise > 0 else 16 * size
        size = min(max(size, low.size + 1), limit - 1)
        candidates = dict.fromkeys(rounded for m in _MULTIPLES if (rounded := -(-size // m) * m) < limit)
        point = first = measure(size)
        for candidate in list(candidates)[1:]:
            point = point if point.needed is not None else measure(candidate)
        if point.needed is not None and point.needed <= capacity:
            low, other = point, high if high and high.needed is not None else low
        else:
            limit = size
            high = point if point.needed is not None else high if high and high.needed is not None else first
            other = high
    return low, high


def estimate_throughput(
    database: Database,
    model_ids: list[int],
    devices: Sequence[str],
    prompt: int,
    generate: int,
    batches: Sequence[int],
    workers: Workers,
) -> Result:
    counts = [sizes_from({"prompt": prompt, "generate": generate, "batch": batch}, None).dims for batch in batches]
    if not devices or not counts or any(0 in sizes.values() for sizes in counts):
        raise GraphstoreError("give a device, and a prompt, a length to generate and batches of 1 or more")
    capacities = dict(_device(database, name) for name in devices)
    task = partial(_steps, prompt=prompt, generate=generate, batches=batches)
    results = _results(database, model_ids, task, workers, FlagCheck(Sizes()))
    if others := [model for model, result in results if not result.points]:
        if len(others) == len(results):
            raise GraphstoreError(f"{others[0]} is no decoder: it {_NO_DECODER}. Choose one that has")
        database.notify(f"passed over what {_NO_DECODER}: {some_names(others)}")
    rows = [
        (model, device, point["batch"], prompt, generate, *_estimate(database, point, device, capacity))
        for model, result in results
        for device, capacity in capacities.items()
        for point in result.points
    ]
    return result_of(rows, **_THROUGHPUT_COLUMNS)


def _estimate(database: Database, point: dict[str, Any], device: str, capacity: int | None) -> tuple[Any, ...]:
    """The columns from `first_token_ms` on."""
    with database.reading(shared=False) as connection:
        connection.register("steps", point["nodes"])
        prefill, decode = map(_StepTime._make, connection.execute(_STEP_TIMES, [device]).fetchall())
    rate = point["batch"] * 1000 / decode.ms if decode.ms else None
    fits = None if point["footprint"] is None or capacity is None else point["footprint"] <= capacity
    note = f"{device} has no rate for {', '.join(prefill.missing_rates)}" if prefill.missing_rates else point["note"]
    return prefill.ms, decode.ms, rate, prefill.bound, decode.bound, point["footprint"], fits, note


def _steps(stored: StoredModel, prompt: int, generate: int, batches: Sequence[int]) -> TaskResult:
    """For each batch: the nodes of the prefill and of the middle step of decoding, and the most memory of any step."""
    with guarded_task() as result:
        graph = stored.to_graph()
        analysed, is_served = analyser(graph), graph.recipe and Recipe.from_text(graph.recipe).serving
        for batch in batches:
            prefill = analysed(Sizes({"batch": batch, "seq": prompt, "past": 0})).analysis
            if not {"--dim batch", "--dim seq", "--dim past"} <= prefill.shapes.binding.accepted_flags:
                break
            middle, last = (
                analysed(Sizes({"batch": batch, "seq": 1, "past": prompt + done})).analysis
                for done in ((generate - 1) // 2, generate - 1)
            )
            tables = [node_rows(prefill), node_rows(middle)]
            nodes = stack([t.append_column("model_id", pa.repeat(step, len(t))) for step, t in enumerate(tables)])
            footprints = [step.costs.totals["footprint_bytes"] for step in (prefill, middle, last)]
            footprint = None if None in footprints else max(footprints)
            unknown = next(filter(None, (step.costs.first_unknown_reason for step in (prefill, middle, last))), None)
            note = unknown or _sentences(last.assumptions + [_AS_WRITTEN] * (not is_served))
            result.points.append({"batch": batch, "nodes": nodes, "footprint": footprint, "note": note})
    return result
