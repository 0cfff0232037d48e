"""The largest size of a dimension that fits a device, beside what the runtime keeps back. Nothing is stored."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple

import pyarrow as pa

from graphstore.analysis.results import Sizes
from graphstore.db.connection import Database
from graphstore.db.devices import Device
from graphstore.db.result import COUNT, FLAG, SIZES, TEXT, Result, result_of
from graphstore.db.rows import StoredModel
from graphstore.errors import FixedSizeError, GraphstoreError, ModelError, did_you_mean
from graphstore.pipeline.batch import FlagCheck, sizes_from
from graphstore.pipeline.footprints import ARENAS, NO_RUNTIME, Footprint, Footprints
from graphstore.pipeline.serving import NO_BASE, capacity_of, devices_named, lacks_base, results_of, sentences
from graphstore.pipeline.workers import TaskResult, Workers, guarded_task
from graphstore.prediction.runtimes import SERVERS
from graphstore.prediction.search import Measure, Point, largest

RUNTIMES = (*SERVERS, *ARENAS, NO_RUNTIME)

_COLUMNS = {
    "fits": FLAG,
    **dict.fromkeys(["weight_bytes", "kv_cache_bytes", "activation_bytes", "footprint_bytes"], COUNT),
    **dict.fromkeys(["capacity_bytes", "excess_bytes"], COUNT),
    "note": TEXT,
    "device": TEXT,
    "runtime": TEXT,
    "overhead_bytes": COUNT,
    "cache_tokens": COUNT,
    "dims": SIZES,
}
# Strides may rule out the smallest sizes.
_SMALL_SIZES = tuple(2**power for power in range(1, 11))


class Question(NamedTuple):
    solve: str | None
    dims: Mapping[str, int] | None
    runtime: str | None
    weights_elsewhere: bool


class _Room(NamedTuple):
    device: Device
    capacity: int
    reserved: int


def fit_models(
    database: Database,
    model_ids: list[int],
    question: Question,
    devices: Sequence[str],
    capacity: int | None,
    reserve: int | str | None,
    workers: Workers,
) -> Result:
    if bool(devices) == (capacity is not None):
        raise GraphstoreError("give either a --device or a --capacity")
    _check_runtime(question)
    found = devices_named(database, devices) or [Device("", {}, 0, _whole_bytes(capacity, "capacity"))]
    rooms = [_Room(device, capacity_of(device), _reserved(reserve, capacity_of(device))) for device in found]
    sizes, name = sizes_from(question.dims, None), question.solve or "batch"
    if name in sizes.dims:
        raise GraphstoreError(f"{name} is the dimension to solve for, so it takes no --dim")
    if name == "model" or name in _COLUMNS:
        raise GraphstoreError(f"{name!r} is the name of another column, so it cannot be solved for")
    flags = FlagCheck(Sizes(sizes.dims | ({name: 0} if question.solve else {})))
    task = partial(_fit, name=name, dims=sizes.dims, question=question, rooms=rooms)
    rows = [
        (model, row["size"], *map(row.get, _COLUMNS))
        for model, result in results_of(database, model_ids, task, workers, flags)
        for row in result.points
    ]
    return result_of(rows, **{"model": TEXT, name: pa.int64(), **_COLUMNS})


def _check_runtime(question: Question) -> None:
    runtime = question.runtime
    if runtime is not None and runtime not in RUNTIMES:
        raise GraphstoreError(
            f"the runtime must be one of {', '.join(RUNTIMES)}, not {runtime!r}.{did_you_mean(str(runtime), RUNTIMES)}"
        )
    if runtime in SERVERS and question.weights_elsewhere:
        raise GraphstoreError(f"{runtime} holds the weights on the card. Drop --weights-elsewhere")


def _whole_bytes(amount: Any, name: str) -> int:
    if not hasattr(amount, "__int__") or amount % 1:  # 80e9 is a whole number
        raise GraphstoreError(f"{name} must be a whole number of bytes, not {amount!r}")
    return int(amount)


def _reserved(reserve: int | str | None, capacity: int) -> int:
    if isinstance(reserve, str):
        if not (percent := re.fullmatch(r"\s*(\d{1,3}(\.\d{1,9})?)\s*%\s*", reserve)):
            raise GraphstoreError(f"{reserve!r} is not an amount to reserve. Give bytes, or a share such as 10%")
        reserve = int(Fraction(percent[1]) * capacity / 100)
    reserved = 0 if reserve is None else _whole_bytes(reserve, "reserve")
    if not 0 <= reserved < capacity:
        raise GraphstoreError(f"the capacity, {capacity:,} bytes, must be more than the {reserved:,} reserved")
    return reserved


def _fit(stored: StoredModel, name: str, dims: dict[str, int], question: Question, rooms: list[_Room]) -> TaskResult:
    with guarded_task() as result:
        graph = stored.to_graph()
        footprints = Footprints(graph, question.runtime, question.weights_elsewhere)
        solver = _Solver(footprints, name, dims, lacks_base(graph))
        result.points = [solver.row(room) for room in rooms]
        result.accepted_flags = footprints.accepted_flags | (
            Sizes(dims | {name: 0}).flags if solver.is_stuck else set()
        )
    return result


class _Solver:
    def __init__(self, footprints: Footprints, name: str, dims: dict[str, int], is_stuck: bool) -> None:
        """A model that `is_stuck` holds only at the sizes at which it is stored."""
        self._footprints, self._name, self._dims, self.is_stuck = footprints, name, dims, is_stuck
        self._at = cache(self._footprint)

    def row(self, room: _Room) -> dict[str, Any]:
        best, size, remark = self._answer(room)
        fits = None if best.needed is None else best.fits(room.capacity)
        excess = None if best.needed is None else max(best.needed - room.capacity, 0)
        return best.row | {
            "size": size,
            "fits": fits,
            "capacity_bytes": room.capacity,
            "excess_bytes": excess,
            "note": sentences([remark, best.reason]),
            "device": room.device.name or None,
        }

    def _answer(self, room: _Room) -> tuple[Point, int | None, str | None]:
        """The point to show, the size to name, and a remark."""
        exact = partial(self._point, room, False)
        if self.is_stuck:
            return exact(None), None, NO_BASE
        quick = partial(self._point, room, self._footprints.has_quick_form)
        least = quick(0 if self._name == "past" else 1)
        if isinstance(error := self._at(least.size, self._footprints.has_quick_form), FixedSizeError):
            return exact(None), None, str(error)
        if f"--dim {self._name}" not in self._footprints.accepted_flags:
            remark = f"it fits as it is, and has no dimension {self._name}"
            return exact(least.size), None, remark if exact(least.size).fits(room.capacity) else None
        for size in _SMALL_SIZES:
            least = least if least.needed is not None else quick(size)
        best, beyond = _confirmed(quick, exact, least, room.capacity)
        if not best.fits(room.capacity):
            return best, None, None
        if beyond is None:
            return best, None, f"its memory does not limit {self._name}"
        is_barred = beyond.needed is None
        return best, best.size, f"a larger {self._name} is not possible: {beyond.reason}" if is_barred else None

    def _footprint(self, size: int | None, is_quick: bool) -> Footprint | ModelError:
        try:
            return self._footprints.at(self._dims | ({} if size is None else {self._name: size}), is_quick)
        except ModelError as error:
            return error

    def _point(self, room: _Room, is_quick: bool, size: int | None) -> Point:
        """With no size, at the stored one."""
        found, size = self._at(size, is_quick), 0 if size is None else size
        if isinstance(found, ModelError):
            return Point(size, None, {}, str(found))
        overhead = self._footprints.overhead_bytes(found, room.device) + room.reserved
        needed = self._footprints.resident_bytes(found)
        row = found.memory._asdict() | {
            "footprint_bytes": needed,
            "overhead_bytes": overhead,
            "cache_tokens": found.tokens_in(room.capacity - overhead - needed + found.memory.kv_cache_bytes),
            "runtime": found.runtime,
            "dims": sorted(found.dims.items()),
        }
        return Point(size, needed + overhead, row, sentences(found.assumptions))


def _confirmed(quick: Measure, exact: Measure, least: Point, capacity: int) -> tuple[Point, Point | None]:
    """Searches the quick form, and again the exact one if they differ at the answer or its neighbour."""
    if least.fits(capacity):
        best, beyond = largest(quick, least, capacity)
        if exact(best.size).fits(capacity) and (beyond is None or not exact(beyond.size).fits(capacity)):
            return exact(best.size), beyond
    least = exact(least.size)
    return largest(exact, least, capacity) if least.fits(capacity) else (least, None)
