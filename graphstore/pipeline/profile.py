"""Attaches the timings of an ONNX Runtime profile to a stored model's nodes."""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from graphstore.db import catalog
from graphstore.db.calibrations import Run
from graphstore.db.connection import Database
from graphstore.db.result import ID, TEXT, Result, result_of
from graphstore.errors import GraphstoreError
from graphstore.formats.ort_profile import Event, read_profile
from graphstore.pipeline.events import Matcher, Pair, ProfiledNode

_QUANTIZED_OP = "Quantize|Dequantize|Integer|NBits|^Q[A-Z]"


@dataclass(frozen=True, slots=True)
class ProfileMatch:
    # Runs in the file, and those that the medians are over: at the model's dims, and not the first of several.
    run_count: int
    used_run_count: int
    matched_nodes: int
    matched_time_us: float
    # node_id, name, op_type, ran_as: nodes that ran as another operator, whose time may cover their neighbours.
    rewritten_nodes: Result
    # node_id, name, op_type: nodes with no event, which were fused or removed. Constants are left out.
    unmatched_nodes: Result
    # name, op_type, execution_time_us: events with no node, such as those that the runtime inserted.
    unmatched_events: Result


class _Timing(NamedTuple):
    first: Event
    node: ProfiledNode | None
    time_us: float


def attach_profile(database: Database, model: str, path: Path, run: Run) -> ProfileMatch:
    catalog.labels_from([name for name in run[:2] if isinstance(name, str)], "a device or a runtime")
    profile = read_profile(path)
    with database.writing(create=False) as connection:
        model_id = catalog.model_id_of(connection, model)
        _refuse_quantized_form(connection, model_id, model, path, profile.runs[-1])
        matcher = Matcher(connection, model_id)
        runs = [list(matcher.pairs(events)) for events in profile.runs]
        if not any(node for pairs in runs for _, node in pairs):
            raise GraphstoreError(f"no event of {path} names a node of {model!r}. Is it a profile of another model?")
        fitting = [pairs for pairs in runs if matcher.other_size(pairs) is None]
        if not fitting:
            raise GraphstoreError(
                f"{path} was measured at other sizes than {model!r} is costed at: {matcher.other_size(runs[-1])}. "
                "Run `graphstore cost MODEL --dim NAME=SIZE` with the sizes of that run first"
            )
        warm = fitting[1:] or fitting
        timings = _timings(warm)
        _store(connection, model_id, timings)
        _keep(connection, model_id, run)
    if profile.has_launch_times:
        database.notify(
            f"Warning: {path} has no Kernel events, so the times of GPU nodes are only those of launching them. "
            "Profile with an ONNX Runtime that is built with --enable_cuda_profiling"
        )

    ran_as = {timing.node.node_id: timing.first.op_type for timing in timings if timing.node}
    rewritten = [(*n[:3], ran_as[n.node_id]) for n in matcher.nodes if ran_as.get(n.node_id, n.op_type) != n.op_type]
    missing = [node[:3] for node in matcher.nodes if node.node_id not in ran_as and not node.is_constant]
    unmatched = [(event.name, event.op_type, time_us) for event, node, time_us in timings if not node]
    return ProfileMatch(
        len(runs),
        len(warm),
        len(ran_as),
        sum(timing.time_us for timing in timings if timing.node),
        result_of(rewritten, node_id=ID, name=TEXT, op_type=TEXT, ran_as=TEXT),
        result_of(missing, node_id=ID, name=TEXT, op_type=TEXT),
        result_of(unmatched, name=TEXT, op_type=TEXT, execution_time_us=pa.float64()),
    )


def _refuse_quantized_form(connection: Connection, model_id: int, model: str, path: Path, events: list[Event]) -> None:
    """A quantiser keeps most names, so its events would pass for the float model's."""
    quantized = next((event for event in events if re.search(_QUANTIZED_OP, event.op_type)), None)
    query = f"""
        SELECT EXISTS (FROM nodes WHERE model_id = $1 AND regexp_matches(op_type, '{_QUANTIZED_OP}'))
            OR EXISTS (FROM tensors WHERE model_id = $1 AND role = 'weight' AND dtype LIKE '%int%')"""
    if quantized and connection.execute(query, [model_id]).fetchall() == [(False,)]:
        raise GraphstoreError(
            f"{path} is a profile of a quantised model, since it runs {quantized.op_type}, and {model!r} is not one. "
            "Ingest the quantised file, and attach the profile to that"
        )


def _timings(runs: list[list[Pair]]) -> list[_Timing]:
    """In order of execution. Within a run, the trips of a loop add up."""
    firsts: dict[Hashable, Pair] = {}
    times: dict[Hashable, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for number, run in enumerate(runs):
        for event, node in sorted(run, key=lambda pair: pair[0].start_us):
            key = node.node_id if node else (event.name, event.op_type)
            firsts.setdefault(key, (event, node))
            times[key][number] += event.time_us
    return [_Timing(*pair, median(times[key].values())) for key, pair in firsts.items()]


def _store(connection: Connection, model_id: int, timings: list[_Timing]) -> None:
    places = iter(range(len(timings)))
    rows = [
        (node.node_id, node.name, event.op_type, event.provider, time_us, next(places))
        if node
        else (None, event.name, event.op_type, event.provider, time_us, None)
        for event, node, time_us in timings
    ]
    measured = result_of(rows, node_id=ID, name=TEXT, op_type=TEXT, device=TEXT, time_us=pa.float64(), place=ID)
    connection.register("measured", measured.to_arrow())
    connection.execute(f"""
        UPDATE nodes SET execution_time_us = NULL, device = NULL, exec_order = NULL WHERE model_id = {model_id};
        UPDATE nodes SET execution_time_us = time_us, device = measured.device, exec_order = place
        FROM measured WHERE model_id = {model_id} AND nodes.node_id = measured.node_id;
        DELETE FROM _unmatched_events
        WHERE model_id = {model_id} AND dims = (SELECT dims FROM models WHERE model_id = {model_id});
        INSERT INTO _unmatched_events BY NAME
        SELECT model_id, model, dims, measured.name, op_type, measured.device, time_us AS execution_time_us
        FROM models, measured WHERE model_id = {model_id} AND node_id IS NULL
    """)


def _keep(connection: Connection, model_id: int, run: Run) -> None:
    """The rows that `_store` registered, in place of any profile of the same device, runtime and sizes."""
    connection.execute(
        """DELETE FROM profiles WHERE model_id = $1 AND device IS NOT DISTINCT FROM $2 AND runtime = $3 AND NOT is_stale
           AND dims = (SELECT dims FROM models WHERE model_id = $1)""",
        parameters := [model_id, run.device, run.runtime],
    )
    connection.execute(
        """INSERT INTO profiles BY NAME
           SELECT model_id, model, $2 AS device, $3 AS runtime, dims, node_id, m.name, m.device AS provider,
                  time_us AS execution_time_us, place AS exec_order, false AS is_stale
           FROM models, measured m WHERE model_id = $1""",
        parameters,
    )
