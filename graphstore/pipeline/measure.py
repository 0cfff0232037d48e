"""Stores measurements: from a table of results, or by timing models on this machine."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import median, quantiles
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Connection

from graphstore.analysis import analyse
from graphstore.analysis.digest import structure_digest
from graphstore.analysis.dim_names import TOTAL_LENGTH, spelled_as
from graphstore.analysis.results import Sizes
from graphstore.db import catalog
from graphstore.db.catalog import Record, among, labels_from
from graphstore.db.connection import Database
from graphstore.db.measurements import Measurement, add_measurements
from graphstore.errors import GraphstoreError, ModelError, NotApplicableError, did_you_mean, missing_extra
from graphstore.formats import read_graph
from graphstore.formats.results_table import MODEL, ResultsTable, Row, heading_of
from graphstore.formats.source import LocalFile, ReadOptions
from graphstore.limits import MAX_DIMENSION, MAX_THREADS, MAX_TIMING_SECONDS
from graphstore.metrics import LATENCY, TOKEN_TIMES, TOTALS
from graphstore.pipeline.batch import FlagCheck
from graphstore.pipeline.outcomes import Outcome, Progress, raise_failures
from graphstore.pipeline.stopwatch import Request
from graphstore.pipeline.workers import cores

RUNTIME = "onnxruntime"
_RUN_COLUMNS = ("device", "runtime")
_TIMES = (LATENCY, *TOKEN_TIMES)
# The sizes of a server's run, by the columns that give them.
_SERVER_SIZES = {"prompt": "prompt", "generate": "generate", "concurrency": "batch", "batch": "batch"}
_MODEL_SUFFIXES = (".onnx", ".tflite", ".pt2", ".gguf", ".json")


@dataclass(frozen=True, slots=True)
class Imported:
    # Numbers of measurements.
    added: int
    replaced: int
    unchanged: int
    # What each column was taken as: model, device, runtime, size, setting, metric or note.
    columns: dict[str, str]
    # The names that no stored model has, each with the numbers of its rows.
    unknown_models: dict[str, list[int]]


class _Stored(NamedTuple):
    model_id: int
    name: str
    own_dims: dict[str, int]
    standard_dims: dict[str, int]


def import_results(
    database: Database, table: ResultsTable, device: str | None, runtime: str | None, by: Iterable[str]
) -> Imported:
    """All of the table's rows that name a stored model, or none."""
    labels_from([name for name in (device, runtime) if name is not None], "a device or a runtime")
    runtime = runtime or table.default_runtime
    with database.writing(create=False) as connection:
        stored = _stored_models(connection, table)
        roles = _roles(table, [heading_of(name) for text in by for name in text.split(",")], stored.values())
        numbers = table.numbers([column for column, role in roles.items() if role in ("size", "metric")])
        unknown, runs = defaultdict(list), defaultdict(list)
        for row, values in zip(table.rows, numbers):
            if (name := row.cells.get(MODEL, "")) not in stored:
                if values:  # or it is a note below the table
                    unknown[name].append(row.number)
                continue
            for found in _measurements_in(table, row, values, roles, stored[name], (device, runtime)):
                runs[stored[name][:2], json.dumps(found[:5], sort_keys=True)].append((row, found))
        by_model = defaultdict(list)
        for (model, _), repeats in runs.items():
            by_model[model].append(_merged(table, repeats))
        added = add_measurements(connection, by_model)
    return Imported(*added, roles, dict(unknown))


def _stored_models(connection: Connection, table: ResultsTable) -> dict[str, _Stored]:
    """By the table's name for each, which may be that of its file."""
    names = {row.cells[MODEL] for row in table.rows if MODEL in row.cells}
    stems = {name: os.path.splitext(name)[0] if name.endswith(_MODEL_SUFFIXES) else name for name in names}
    # A hub's name, such as meta-llama/Llama-3.1-8B, is stored without its owner.
    stems = {name: stem.rpartition("/")[2] if table.default_runtime else stem for name, stem in stems.items()}
    condition = catalog.one_of("model", {*names, *stems.values()})
    rows = connection.execute(f"SELECT model_id, model, dims, standard_dims FROM models WHERE {condition}").fetchall()
    stored = {row[1]: _Stored(*row) for row in rows}
    return {name: found for name, stem in stems.items() if (found := stored.get(name) or stored.get(stem))}


def _roles(table: ResultsTable, by: Sequence[str], models: Iterable[_Stored]) -> dict[str, str]:
    for name in by:
        if name not in table.columns:
            raise GraphstoreError(f"{table.path} has no column {name!r} for --by.{did_you_mean(name, table.columns)}")
    dims = {heading_of(name) for model in models for name in model.own_dims}
    if not set(TOKEN_TIMES).isdisjoint(table.columns):
        dims |= _SERVER_SIZES.keys()
    roles = {}
    for column in table.columns:
        if column in (MODEL, *_RUN_COLUMNS):
            roles[column] = column
        elif spelled_as(column) not in (None, TOTAL_LENGTH) or column in dims:
            roles[column] = "size"
        elif column in by:
            roles[column] = "setting"
        # A total is ours to count, and a metric of its name would be taken for it.
        elif column in _TIMES or (table.is_numeric(column) and column not in TOTALS):
            roles[column] = "metric"
        else:
            roles[column] = "note"
    if "metric" not in roles.values():
        raise GraphstoreError(f"{table.path} has no column of numbers to import. It has: {', '.join(table.columns)}")
    return roles


def _measurements_in(
    table: ResultsTable,
    row: Row,
    values: Mapping[str, float],
    roles: Mapping[str, str],
    model: _Stored,
    flags: tuple[str | None, str | None],
) -> list[Measurement]:
    device, runtime = (row.cells.get(column, given) for column, given in zip(_RUN_COLUMNS, flags))
    for column, given, found in zip(_RUN_COLUMNS, flags, (device, runtime)):
        if given and found and found.lower() != given.lower():
            raise table.error(row, f"its {column} is {found!r}, but --{column} gives {given!r}. Leave the flag out")
        if found is None and not values.keys().isdisjoint(_TIMES):
            raise table.error(row, f"a latency needs a {column}. Give --{column}, or a column of that name")
    for name in _TIMES:
        if values.get(name, 1) <= 0:
            raise table.error(row, f"{name} must be above 0. Empty the cell if the model did not run")
    dims = _dims_in(table, row, values, roles, model)
    settings = {column: _setting(cell) for column, cell in row.cells.items() if roles[column] == "setting"}
    note = "; ".join(f"{column}: {cell}" for column, cell in row.cells.items() if roles[column] == "note") or None
    return [
        Measurement(device, runtime, dims, settings, column, value, None, note, os.path.abspath(table.path))
        for column, value in values.items()
        if roles[column] == "metric"
    ]


def _dims_in(
    table: ResultsTable, row: Row, values: Mapping[str, float], roles: Mapping[str, str], model: _Stored
) -> dict[str, int]:
    """A server's run has sizes of its own. Any other has the model's, but for those that the row gives."""
    is_served = not values.keys().isdisjoint(TOKEN_TIMES)
    own_names = {heading_of(name): name for name in model.own_dims} | (_SERVER_SIZES if is_served else {})
    dims = {} if is_served else dict(model.standard_dims)
    for column, size in values.items():
        if roles[column] == "size":
            if not size.is_integer() or not 0 <= size <= MAX_DIMENSION:
                raise table.error(row, f"{column} is a size, so it must be a whole number, not {row.cells[column]}")
            if name := spelled_as(column) or own_names.get(column):
                dims[name] = int(size)
    for name in ("prompt", "generate", "batch") if is_served else ():
        if not dims.get(name):
            raise table.error(row, f"a server's time needs a {name} above 0. Add it, or give --column THEIRS={name}")
    return dims


def _setting(cell: str) -> str:
    """A spreadsheet may save 4 as 4.0."""
    whole, _, decimals = cell.replace(",", ".").partition(".")
    return whole if whole.isdecimal() and decimals in ("0", "00") else cell


def _merged(table: ResultsTable, repeats: list[tuple[Row, Measurement]]) -> Measurement:
    """Rows that differ only in their latency are repeats of one run."""
    (first, measurement), values = repeats[0], [found.value for _, found in repeats]
    if len(set(values)) == 1:
        return measurement
    others = [name for name in table.columns if name not in (MODEL, *_TIMES)]
    for row, found in repeats[1:]:
        differing = [name for name in others if row.cells.get(name) != first.cells.get(name)]
        if differing:
            raise table.error(
                row,
                f"it gives another {found.metric} than row {first.number} for the same run of {row.cells[MODEL]}, and "
                f"they differ in {', '.join(differing)}. Name what tells runs apart, as in --by {differing[0]}",
            )
    low, _, high = quantiles(values, n=4, method="inclusive")
    return measurement._replace(value=median(values), spread=high - low)


def run_models(
    database: Database, model_ids: list[int], device: str, sizes: Sizes, threads: int | None, progress: Progress | None
) -> list[Outcome]:
    """One after another, so that they do not slow each other. Each is stored as soon as it is measured."""
    labels_from(device, "a device")
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise GraphstoreError(f"the number of threads must be from 1 to {MAX_THREADS:,}, not {threads}")
    if not find_spec("onnxruntime"):
        raise missing_extra("run", "`measure run`")
    with database.reading() as connection:
        records = catalog.records(connection, among(model_ids))
    flags, prepared = FlagCheck(sizes), dict[int, tuple[Request, dict[str, int]] | GraphstoreError]()
    for record in records:
        try:
            prepared[record.model_id] = _request(record, sizes, threads or cores(), flags)
        except GraphstoreError as error:
            prepared[record.model_id] = error
    if problem := flags.problem():
        raise GraphstoreError(problem)
    outcomes = []
    for record in records:
        try:
            if isinstance(found := prepared[record.model_id], GraphstoreError):
                raise found
            outcomes.append(_run_and_store(database, record, device, *found))
        except NotApplicableError as error:
            outcomes.append(Outcome("passed over", record.name, None, str(error)))
        except ModelError as error:
            outcomes.append(Outcome("failed", record.name, None, str(error)))
        if progress:
            progress(outcomes[-1], len(outcomes), len(records))
    return raise_failures(outcomes)


def _request(record: Record, sizes: Sizes, threads: int, flags: FlagCheck) -> tuple[Request, dict[str, int]]:
    """With the sizes of the run."""
    if record.source is None or record.recipe is not None or record.format != "onnx" or "://" in record.source:
        raise NotApplicableError("only an ONNX file on this machine can be run. Time others with `measure import`")
    if not os.path.isfile(record.source):
        raise ModelError(f"its file {record.source} is gone")
    graph = replace(read_graph(LocalFile(record.source), ReadOptions()), dims=record.dims)
    if structure_digest(analysis := analyse(graph, Sizes())) != record.digest:
        raise ModelError(f"{record.source} is not the graph that is stored. Ingest it again")
    analysis = analyse(graph, sizes, analysis)
    flags.note(analysis.shapes.binding.accepted_flags)
    inputs = {}
    for tensor_id in graph.inputs:
        name, shape = graph.tensors[tensor_id].name, analysis.shapes.specs[tensor_id].shape
        if shape is None or None in shape:
            raise ModelError(analysis.shapes.reasons.get(tensor_id, f"input {name!r} has no size: give it with --dim"))
        inputs[name] = [size for size in shape if size is not None], analysis.shapes.binding.dims.get(name)
    return Request(record.source, inputs, threads, ""), analysis.shapes.binding.standard_dims


def _run_and_store(database: Database, record: Record, device: str, request: Request, dims: dict[str, int]) -> Outcome:
    command = [sys.executable, "-P", "-m", Request.__module__]
    # The child finds this very package, however this process came by it.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryDirectory(prefix="graphstore-") as scratch:
        asked = json.dumps(request._replace(scratch=scratch))
        try:
            child = subprocess.run(
                command, input=asked, text=True, capture_output=True, timeout=MAX_TIMING_SECONDS, env=environment
            )
        except subprocess.TimeoutExpired:
            raise ModelError(f"timing it took over {MAX_TIMING_SECONDS:,} s. Try smaller sizes") from None
    if child.returncode < 0:
        raise ModelError("ONNX Runtime crashed on it, perhaps for lack of memory. Try smaller sizes")
    if child.returncode:
        last_words = child.stderr.strip().rpartition("\n")[2]
        raise ModelError(f"ONNX Runtime cannot run it: {last_words}")
    result = json.loads(child.stdout.splitlines()[-1])
    measurement = Measurement(device, RUNTIME, dims, {"threads": str(request.threads)}, LATENCY, **result)
    with database.writing(create=False) as connection:
        now = catalog.records(connection, among([record.model_id]))
        if [(r.name, r.ingested_at) for r in now] != [(record.name, record.ingested_at)]:
            raise ModelError("it was replaced or removed meanwhile")
        add_measurements(connection, {(record.model_id, record.name): [measurement]})
    return Outcome("measured", record.name, None, dims=dims)
