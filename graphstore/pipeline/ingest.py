"""Ingests files and graphs: skips what is unchanged, has workers read the rest, and stores the results."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import astuple, dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from importlib.util import find_spec
from itertools import chain, islice
from typing import Any

from duckdb import DuckDBPyConnection as Connection

from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.db import catalog
from graphstore.db.catalog import Record, labels_from, one_of
from graphstore.db.connection import Database
from graphstore.db.exported import Exported, restore, take_from
from graphstore.db.rows import ModelRows, rows_of
from graphstore.db.writer import Entry, store_models
from graphstore.errors import GraphstoreError, NotAModelError, missing_extra
from graphstore.formats import read_graph
from graphstore.formats.hub_address import is_remote
from graphstore.formats.source import LocalFile, ReadOptions, Source, file_stat
from graphstore.formats.trace import retraced
from graphstore.ir.dtypes import parse_dtype
from graphstore.ir.graph import Graph, json_text
from graphstore.ops import COST_VERSION
from graphstore.ops.custom import rules_edition
from graphstore.pipeline.batch import Batcher, FlagCheck
from graphstore.pipeline.discover import Candidate, free_name, names_for
from graphstore.pipeline.outcomes import Outcome, Progress, Status
from graphstore.pipeline.spool import Spool
from graphstore.pipeline.workers import TaskResult, Workers, guarded_task, run_in_order
from graphstore.version import __version__

_CANDIDATES_PER_LOOKUP = 20_000
# For each source, so many names are looked up ahead.
_LIKELY_NAMES = 4


@dataclass(frozen=True, slots=True)
class Placement:
    name: str | None
    tags: list[str]
    replace: bool


@dataclass(slots=True)
class Arrival:
    source: str | None
    rows: ModelRows
    fingerprint: str | None = None
    exported: Exported = field(default_factory=Exported)


def predecessor(same_source: list[Record], name: str | None) -> Record | None:
    """The stored model that a source stands for. One file may be stored again under other names."""
    if name is not None:
        return next((record for record in same_source if record.name == name), None)
    return min(same_source, key=lambda record: record.is_named_by_user, default=None)


def resolve_and_store(connection: Connection, arrivals: list[Arrival], placement: Placement) -> list[Outcome]:
    sources = [arrival.source for arrival in arrivals]
    condition = one_of("source", sources) if placement.name is None else one_of("model", [placement.name])
    related = _by_source(catalog.records_among(connection, condition))
    names = catalog.Names(connection, (n for s in sources for n in islice(names_for(s or "graph"), _LIKELY_NAMES)))
    now = datetime.now(UTC).replace(tzinfo=None)

    entries, outcomes, unchanged, exported = [], [], {}, {}
    for arrival in arrivals:
        source, rows = arrival.source, arrival.rows
        old = predecessor([*chain(*related.values())] if placement.name else related[source], placement.name)
        # Graphs from Python have no source to tell them apart, so only the same graph may have the name again.
        is_other = old and (old.source != source or (source is None and old.checksum != rows.checksum))
        if old and is_other and not placement.replace:
            holder = old.source or "another graph"
            reason = f"the name {old.name!r} is taken by {holder}. Choose another, or overwrite it with --replace"
            outcomes.append(Outcome("failed", placement.name, source, reason))
            continue
        status: Status
        if old and not is_other and old.checksum == rows.checksum:
            status, name = "unchanged", old.name
            unchanged[model_id := old.model_id] = arrival.fingerprint
        else:
            status = "replaced" if old else "added"
            name = old.name if old else placement.name or free_name(source or "graph", names)
            model_id = old.model_id if old else names.add(name)
            tags = sorted({*placement.tags, *(old.tags if old else ())})
            named = old.is_named_by_user if old else placement.name is not None
            origin = (rows.checksum, arrival.fingerprint, named)
            entries.append(Entry(model_id, name, rows, source, tags, now, *origin))
        exported[model_id, name] = arrival.exported
        outcomes.append(Outcome(status, name, source, dims=rows.binding.dims, **_remarks(rows)))
    catalog.add_tags(connection, dict.fromkeys(unchanged, placement.tags))
    catalog.set_fingerprints(connection, unchanged)
    store_models(connection, entries)
    restore(connection, exported)
    return outcomes


def _remarks(rows: ModelRows) -> dict[str, Any]:
    """Fields of an `Outcome`. The fingerprint keeps them, so that an unchanged file is reported in the same way."""
    assumptions = rows.totals["assumptions"]
    return {"reason": rows.unknown_reason, "default_dims": rows.binding.defaults, "assumptions": assumptions}


def placement_from(name: str | None, tags: str | Iterable[str], replace: bool) -> Placement:
    labels_from([] if name is None else name, "a model's name")
    return Placement(name, labels_from(tags, "a tag"), replace)


def read_options_from(dtype: str | None, trace: bool, inputs: Iterable[str]) -> ReadOptions:
    names = tuple(name.strip() for text in inputs for name in text.split(",") if name.strip())
    return ReadOptions(None if dtype is None else parse_dtype(dtype), trace, inputs=names)


def ingest_files(
    database: Database,
    candidates: Spool[Candidate],
    placement: Placement,
    sizes: Sizes,
    options: ReadOptions,
    workers: Workers,
    progress: Progress | None,
    keeps_outcomes: bool,
) -> list[Outcome]:
    def write(arrivals: list[Arrival]) -> list[Outcome]:
        with database.writing() as connection:
            return resolve_and_store(connection, arrivals, placement)

    request = json_text([sizes.dims, sizes.input_shapes, astuple(options), __version__, COST_VERSION, rules_edition()])
    batcher = Batcher(write, sizes, len(candidates), progress, keeps_outcomes)
    to_read, held = Spool[Candidate](), []
    for candidate, stored in _with_stored(database, candidates):
        location = candidate.location
        old = predecessor(stored, placement.name)
        if location != location.encode(errors="replace").decode():
            batcher.settle(Outcome("failed", None, ascii(location), "its path is not valid UTF-8. Rename it"))
        elif candidate.failure or candidate.passed_over:
            reason = candidate.failure or candidate.passed_over
            batcher.settle(Outcome("failed" if candidate.failure else "passed over", None, location, reason))
        elif old and (fingerprint := _valid_fingerprint(old, request)) and set(placement.tags) <= set(old.tags):
            batcher.flags.note(fingerprint["flags"])
            batcher.settle(Outcome("unchanged", old.name, location, dims=old.dims, **fingerprint["remarks"]))
            held += [] if placement.name is None else [location]
        else:
            to_read.append(candidate)

    work = ((c, partial(read_and_cost, c.location, options, sizes)) for c in to_read)
    with closing(run_in_order(work, len(to_read), workers)) as results:
        named: list[tuple[Arrival, int]] = []
        for candidate, result in results:
            if (rows := result.rows) is None:
                passed_over = isinstance(result.error, NotAModelError) and not candidate.is_named
                status: Status = "passed over" if passed_over else "failed"
                batcher.settle(Outcome(status, None, candidate.location, str(result.error)))
                continue
            batcher.flags.note(rows.binding.accepted_flags)
            fingerprint = {
                "request": request,
                "file_stats": result.file_stats,
                "flags": sorted(rows.binding.accepted_flags),
                "remarks": _remarks(rows),
            }
            arrival = Arrival(candidate.location, rows, json.dumps(fingerprint), result.exported)
            if placement.name is None:
                batcher.add(arrival, rows.size_bytes)
                continue
            named.append((arrival, rows.size_bytes))
            held.append(candidate.location)
            if len(held) > 1:
                raise GraphstoreError(f"--name is for one model, but {held[0]} and {held[1]} are both models")
    for arrival, size_bytes in named:
        batcher.add(arrival, size_bytes)
    return batcher.finish()


def _with_stored(database: Database, candidates: Spool[Candidate]) -> Iterator[tuple[Candidate, list[Record]]]:
    """Each with the models that were read from it before."""
    is_new = not database.exists()
    database.prepare()
    waiting = iter(candidates)
    while group := list(islice(waiting, _CANDIDATES_PER_LOOKUP)):
        found = []
        if not is_new:
            with database.reading() as connection:
                found = catalog.records_among(connection, one_of("source", [c.location for c in group]))
        stored = _by_source(found)
        yield from ((candidate, stored.get(candidate.location, [])) for candidate in group)


def _by_source(records: list[Record]) -> dict[str | None, list[Record]]:
    by_source = defaultdict(list)
    for record in records:
        by_source[record.source].append(record)
    return by_source


def _valid_fingerprint(record: Record, request: str) -> dict[str, Any] | None:
    """The source fingerprint of its last ingest, if neither its files nor the options have changed since."""
    fingerprint = json.loads(record.fingerprint or "null")
    if not fingerprint or fingerprint["request"] != request or not fingerprint["file_stats"]:
        return None
    return fingerprint if all(file_stat(path) == stat for path, stat in fingerprint["file_stats"].items()) else None


def _open(location: str) -> Source:
    if is_remote(location):
        if not find_spec("huggingface_hub"):
            raise missing_extra("hub", "an hf:// address")
        from graphstore.formats.hub import hub_source

        return hub_source(location)
    return LocalFile(location)


def read_and_cost(location: str, options: ReadOptions, sizes: Sizes) -> TaskResult:
    with guarded_task() as result:
        source = _open(location)
        graph = read_graph(source, replace(options, dims=sizes.dims))
        result.exported = take_from(graph)
        result.rows = rows_of(analyse(retraced(graph, sizes), sizes))
        result.file_stats = source.file_stats()
    return result


def add_graph(database: Database, graph: Graph, placement: Placement, sizes: Sizes) -> Outcome:
    # Under a name of the user's own, a copy of a variant follows no base.
    rows = rows_of(analyse(replace(graph, base_model=None), sizes))
    flags = FlagCheck(sizes)
    flags.note(rows.binding.accepted_flags)
    if problem := flags.problem():
        raise GraphstoreError(problem)
    with database.writing() as connection:
        (outcome,) = resolve_and_store(connection, [Arrival(None, rows)], placement)
    if outcome.status == "failed":
        raise GraphstoreError(outcome.reason)
    return outcome
