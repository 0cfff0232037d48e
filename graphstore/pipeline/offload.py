"""Places a stored model's kernels on a target or on the CPU."""

import os
from dataclasses import dataclass
from itertools import groupby

import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from graphstore.db import catalog
from graphstore.db.result import COUNT, ID, TEXT, Result
from graphstore.edge.offload import Placement, place_kernels
from graphstore.edge.target import CPU, load_target
from graphstore.metrics import exact_sum
from graphstore.pipeline.plan import stored_analysis

_KERNELS = pa.schema(zip(Placement._fields, [ID, TEXT, TEXT, TEXT, COUNT, COUNT, TEXT]))


@dataclass(frozen=True, slots=True)
class Offload:
    target: str
    # A row for each kernel, in the order in which they run.
    kernels: Result
    offloaded_kernels: int
    # None if some MACs are unknown, or there are none.
    macs_share: float | None
    # What passes between kernels of the target and of the CPU. The model's own inputs and outputs are not in it.
    crossing_bytes: int | None
    # Stretches of kernels that the target runs one after another.
    segments: int
    assumptions: list[str]


def offload_model(connection: Connection, model: str, target: str | os.PathLike[str]) -> Offload:
    loaded = load_target(target)
    analysis = stored_analysis(connection, catalog.model_id_of(connection, model))
    placements = place_kernels(analysis, loaded)
    taken = [each for each in placements if each.reason is None]
    whole, part = exact_sum(each.macs for each in placements), exact_sum(each.macs for each in taken)
    converted = ["Its nodes are grouped into kernels as a TFLite converter would group them."]
    return Offload(
        loaded.name,
        Result(pa.Table.from_pylist([each._asdict() for each in placements], _KERNELS)),
        len(taken),
        part / whole if whole and part is not None else None,
        exact_sum(each.crossing_bytes for each in placements),
        len([side for side, _ in groupby(each.runs_on for each in placements) if side != CPU]),
        analysis.assumptions + ([] if analysis.graph.format == "tflite" else converted),
    )
