"""Reads the trace that ONNX Runtime writes with `enable_profiling`."""

import json
import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from graphstore.errors import GraphstoreError
from graphstore.limits import MAX_JSON_BYTES

# What the optimiser inserts and removes when it changes the order of a tensor's axes.
LAYOUT_OPS = frozenset(["Transpose", "ReorderInput", "ReorderOutput"])

_KERNEL_SUFFIX = "_kernel_time"
# These return as soon as their kernels are queued.
_QUEUEING_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider")
_HOW_TO_MAKE_ONE = "Set SessionOptions.enable_profiling, run the model a few times and call end_profiling()"

_Record = dict[str, Any]


@dataclass(slots=True, eq=False)
class Event:
    """One execution of one node."""

    name: str
    op_type: str
    provider: str | None
    thread: Any
    start_us: float
    end_us: float
    # Without that of `inner`. On a GPU, the time of its kernels.
    time_us: float
    # For a node with no name: its place among the nodes of its own graph or body, `Constant`s aside.
    position: int | None = None
    input_shapes: list[tuple[int, ...]] = field(default_factory=list)
    output_shape: tuple[int, ...] | None = None
    # The events of its bodies.
    inner: list["Event"] = field(default_factory=list)


class Profile(NamedTuple):
    # The outermost events of each run of the model, in order.
    runs: list[list[Event]]
    # It ran on a GPU, and holds only the time that the host took to launch the kernels.
    has_launch_times: bool


def read_profile(path: Path) -> Profile:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise GraphstoreError(f"{path} is past the limit of {MAX_JSON_BYTES:,} bytes. Profile fewer runs")
        trace = json.loads(path.read_bytes())
        records = _objects(trace["traceEvents"] if isinstance(trace, dict) else trace)
        events = {place: _event(record) for place, record in enumerate(records) if _is_node(record)}
        outermost = _nest(list(events.values()))
        has_kernels = any(record.get("cat") == "Kernel" for record in records)
        outermost += _take_device_times(records, events) if has_kernels else []
        runs = _runs(outermost, [_event(record) for record in records if record.get("name") == "model_run"], path)
    except OSError as error:
        raise GraphstoreError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        problem = f"{path} is not valid JSON at line {error.lineno}, column {error.colno}"
        raise GraphstoreError(f"{problem}. {_HOW_TO_MAKE_ONE}") from None
    except (ArithmeticError, LookupError, RecursionError, ValueError):
        raise GraphstoreError(f"{path} is not an ONNX Runtime profile. {_HOW_TO_MAKE_ONE}") from None
    if not events:
        raise GraphstoreError(f"{path} holds no timings of nodes. {_HOW_TO_MAKE_ONE}")
    return Profile(runs, not has_kernels and any(event.provider in _QUEUEING_PROVIDERS for event in events.values()))


def _checked(value: Any, kind: type | tuple[type, ...]) -> Any:
    if not isinstance(value, kind):
        raise ValueError
    return value


def _objects(value: Any) -> list[_Record]:
    return [_checked(item, dict) for item in _checked(value, list)]


def _number(value: Any) -> float:
    return float(_checked(value, (int, float, str)))


def _is_node(record: _Record) -> bool:
    return record.get("cat") == "Node" and _checked(record["name"], str).endswith(_KERNEL_SUFFIX)


def _event(record: _Record) -> Event:
    details = _checked(record.get("args", {}), dict)
    start, duration = _number(record["ts"]), _number(record.get("dur", math.nan))
    if not 0 <= duration < math.inf or not math.isfinite(start):
        raise ValueError
    name, provider = _checked(record["name"], str).removesuffix(_KERNEL_SUFFIX), details.get("provider")
    op_type = str(details.get("op_name", ""))
    f"{name}{op_type}{provider}".encode()  # refuses half a surrogate pair, which cannot be stored
    event = Event(name, op_type, provider and str(provider), str(record.get("tid")), start, start + duration, duration)
    index = details.get("node_index", details.get("graph_index"))
    if name == f"{op_type}_{index}":
        event.position = int(_number(index))
    # Each tensor is {type: shape}.
    event.input_shapes, outputs = (
        [
            tuple(int(_number(size)) for size in _checked(shape, list))
            for tensor in _objects(details.get(key, []))
            for shape in tensor.values()
        ]
        for key in ("input_type_shape", "output_type_shape")
    )
    event.output_shape = next(iter(outputs), None)
    return event


def _nest(events: list[Event]) -> list[Event]:
    """An event is written when it ends, so those of a body come just before their owner's, on the same thread."""
    by_thread: dict[Any, list[Event]] = defaultdict(list)
    for event in events:
        earlier = by_thread[event.thread]
        # Times are cut to whole microseconds.
        while earlier and event.start_us <= earlier[-1].start_us and event.start_us < earlier[-1].end_us:
            if earlier[-1].end_us > event.end_us + 1:
                break
            event.inner.append(earlier.pop())
        event.inner.reverse()
        event.time_us = max(0, event.time_us - sum(inner.end_us - inner.start_us for inner in event.inner))
        earlier.append(event)
    return [event for outermost in by_thread.values() for event in outermost]


def _take_device_times(records: list[_Record], events: dict[int, Event]) -> list[Event]:
    """Gives each node the time of the kernels that it launched. Returns the kernels that name no node."""
    by_name: dict[str, list[Event]] = defaultdict(list)
    for event in sorted(events.values(), key=_start):
        by_name[event.name].append(event)
    on_device: dict[Event, float] = {e: 0 for e in events.values() if e.provider in _QUEUEING_PROVIDERS}
    unowned: list[Event] = []
    latest = None
    for place, record in enumerate(records):
        latest = events.get(place, latest)
        if record.get("cat") != "Kernel":
            continue
        kernel, parent = _event(record), str(record.get("args", {}).get("parent_name", "")).removesuffix(_KERNEL_SUFFIX)
        if not (launches := by_name.get(parent)):
            unowned.append(kernel)
            continue
        # A kernel is written after its node's event, and may run as late as the next launch of that node.
        if latest and latest.name == parent and latest.start_us <= kernel.start_us:
            owner = latest
        else:
            owner = launches[max(0, bisect_right(launches, kernel.start_us, key=_start) - 1)]
        on_device[owner] = on_device.get(owner, 0) + kernel.time_us
    for event, time_us in on_device.items():
        event.time_us = time_us
    return unowned


def _runs(events: list[Event], spans: list[Event], path: Path) -> list[list[Event]]:
    """An event belongs to the latest run of its own thread; or, on a pool's thread, to the only run at that time."""
    spans.sort(key=_start)
    by_thread: dict[Any, list[Event]] = defaultdict(list)
    for span in spans:
        by_thread[span.thread].append(span)
    is_concurrent = any(a.thread != b.thread and b.start_us + 1 < a.end_us for a, b in pairwise(spans))
    runs: dict[Event | None, list[Event]] = defaultdict(list)
    for event in sorted(events, key=_start):
        if is_concurrent and event.thread not in by_thread and event.provider:
            raise GraphstoreError(
                f"{path} holds runs that overlap and share a pool of threads, so their events cannot be told apart. "
                "Profile with the sequential execution mode, or one run at a time"
            )
        own = by_thread.get(event.thread, spans)
        place = bisect_right(own, event.start_us, key=_start)
        runs[own[place - 1] if place else None].append(event)
    # A run is told by its nodes, and a copy to the device before the first is none.
    return [run for span, run in runs.items() if span or not spans or any(event.provider for event in run)]


def _start(event: Event) -> float:
    return event.start_us
