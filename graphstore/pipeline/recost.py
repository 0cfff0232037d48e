"""Costs stored models again, at one binding or over a grid of them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from graphstore.analysis import analyse
from graphstore.analysis.results import Analysis, Sizes
from graphstore.db import catalog
from graphstore.db.catalog import OLDER_RULES, Record, among
from graphstore.db.connection import Database
from graphstore.db.history import outdated_sweeps
from graphstore.db.records import table_of
from graphstore.db.rows import StoredModel, fetch_models, rows_of, totals_row
from graphstore.db.writer import Entry, store_models, store_sweeps
from graphstore.errors import FixedSizeError, GraphstoreError, ModelError, some_names
from graphstore.formats.trace import retraced
from graphstore.ir.graph import Graph
from graphstore.pipeline.batch import Batcher, sizes_from
from graphstore.pipeline.outcomes import Outcome, Progress
from graphstore.pipeline.resizing import Resized, resized, without_fixed
from graphstore.pipeline.workers import Task, TaskResult, Workers, guarded_task, run_in_order
from graphstore.rewrites import Deriver, Recipe

_NODES_PER_FETCH = 120_000

Done = tuple[Record, TaskResult]
_Work = Callable[[Record, StoredModel], Task]


def cost_models(
    database: Database, model_ids: list[int], sizes: Sizes, workers: Workers, progress: Progress | None
) -> list[Outcome]:
    """Sweeps that older rules gave are worked out again too."""

    def store(connection: Connection, done: list[Done]) -> list[Outcome]:
        entries, outcomes = [], []
        for record, result in done:
            assert result.rows is not None
            rows, binding = result.rows, result.rows.binding
            # At other sizes the rows are no longer what ingesting the file gave.
            checksum, fingerprint = (
                (record.checksum, record.fingerprint) if binding.dims == record.dims else (None, None)
            )
            entries.append(
                Entry(
                    record.model_id, record.name, rows, record.source, record.tags, record.ingested_at,
                    checksum, fingerprint, record.is_named_by_user,
                )
            )  # fmt: skip
            outcomes.append(
                Outcome(
                    "costed",
                    record.name,
                    record.source,
                    rows.unknown_reason,
                    binding.dims,
                    {},
                    rows.totals["assumptions"],
                )
            )
        store_models(connection, entries, is_same_graph=True)
        ids = among([record.model_id for record, _ in done if record.model_id in outdated])
        connection.execute(f"DELETE FROM sweeps WHERE {ids} AND {OLDER_RULES}")
        store_sweeps(connection, _points_of(done))
        return outcomes

    def task(record: Record, stored: StoredModel) -> Task:
        return partial(cost_again, stored, sizes, outdated.get(record.model_id, []))

    with database.reading() as connection:
        outdated = outdated_sweeps(connection, model_ids)
    return run_on_models(database, model_ids, task, store, sizes, workers, progress)


def sweep_models(
    database: Database,
    model_ids: list[int],
    dims: Mapping[str, int | Sequence[int]],
    workers: Workers,
    progress: Progress | None,
) -> pa.Table:
    """Returns the rows that it put in `sweeps`."""
    axes = [list(sizes) if isinstance(sizes, Iterable) else [sizes] for sizes in dims.values()]
    if not all(axes):
        raise GraphstoreError("each swept dimension needs at least one size")
    grid = [sizes_from(dict(zip(dims, point)), None) for point in itertools.product(*axes)]
    swept = []

    def store(connection: Connection, done: list[Done]) -> list[Outcome]:
        points = _points_of(done)
        store_sweeps(connection, points)
        swept.append(table_of(connection, "sweeps", points))
        return [Outcome("costed", r.name, r.source, result.unknown_reason) for r, result in done]

    def task(record: Record, stored: StoredModel) -> Task:
        return partial(sweep_totals, stored, grid)

    run_on_models(database, model_ids, task, store, Sizes(dict.fromkeys(dims, 0)), workers, progress)
    if not swept:
        with database.reading() as connection:
            return connection.sql("FROM sweeps LIMIT 0").to_arrow_table()
    return pa.concat_tables(swept)


def _points_of(done: list[Done]) -> list[dict[str, Any]]:
    return [{"model_id": r.model_id, "model": r.name} | point for r, result in done for point in result.points]


def _version(record: Record) -> tuple[object, ...]:
    return record.name, record.ingested_at, record.recipe


def _failure(record: Record, error: GraphstoreError) -> Outcome:
    return Outcome("failed", record.name, None, str(error))


def run_on_models(
    database: Database,
    model_ids: list[int],
    task: _Work,
    store: Callable[[Connection, list[Done]], list[Outcome]],
    sizes: Sizes,
    workers: Workers,
    progress: Progress | None,
    failure: Callable[[Record, GraphstoreError], Outcome] = _failure,
) -> list[Outcome]:
    def write(done: list[Done]) -> list[Outcome]:
        with database.writing() as connection:
            # The file was free while the workers ran, so another process may have changed these models.
            now = {r.model_id: r for r in catalog.records(connection, among([r.model_id for r, _ in done]))}
            fresh, stale = [], []
            for record, result in done:
                current = now.get(record.model_id)
                if current and _version(current) == _version(record):
                    fresh.append((current, result))
                else:
                    stale.append(Outcome("failed", record.name, None, "it was replaced or removed meanwhile"))
            return store(connection, fresh) + stale

    batcher, fixed = Batcher(write, sizes, len(model_ids), progress), {}
    with closing(run_in_order(tasks_on_models(database, model_ids, task), len(model_ids), workers)) as results:
        for record, result in results:
            if result.error:
                batcher.settle(failure(record, result.error))
            else:
                batcher.flags.note(result.accepted_flags)
                batcher.add((record, result), result.size_bytes)
                if result.fixed_reason:
                    fixed[record.name] = result.fixed_reason
    if fixed:
        name, reason = min(fixed.items())
        why = f"For {name}, {reason}"
        if batcher.flags.unmatched:
            raise GraphstoreError(f"{some_names(sorted(fixed))} cannot be resized. {why}")
        database.notify(f"Warning: not resized: {some_names(sorted(fixed))}. {why}")
    return batcher.finish()


def tasks_on_models(database: Database, model_ids: list[int], task: _Work) -> Iterator[tuple[Record, Task]]:

    def fetch(ids: list[int]) -> tuple[list[Record], dict[int, StoredModel]]:
        with database.reading() as connection:
            return catalog.records(connection, among(ids)), fetch_models(connection, ids)

    # The first group is fetched while the file is open, since opening it takes longer than a small model's work.
    with database.reading() as connection:
        groups = catalog.id_groups(connection, among(model_ids), _NODES_PER_FETCH)
        first = [fetch(ids) for ids in groups[:1]]
    for records, stored in chain(first, map(fetch, groups[1:])):
        yield from ((record, task(record, stored.pop(record.model_id))) for record in records)


def analyser(graph: Graph) -> Callable[[Sizes], Resized]:
    """Analyses a stored model at any sizes, and does only once the work that needs none.

    A trace, or a variant, may hold only at some sizes. At others it is made again from its config or its base.
    The function raises FixedSizeError for a size that the file fixes and the graph cannot follow.
    """
    latest: Analysis | None = None

    def as_stored(sizes: Sizes) -> Resized:
        nonlocal latest
        latest = analyse(graph if graph.recipe else retraced(graph, sizes), sizes, latest)
        return resized(graph, sizes, latest)

    if graph.base is None or graph.recipe is None:
        return as_stored
    deriver, recipe = deriver_of(graph), Recipe.from_text(graph.recipe)

    def derived(sizes: Sizes) -> Resized:
        base = deriver.base_at(sizes)
        fixed = resized(base.graph, sizes, base).fixed
        analysis = deriver.variant(recipe, sizes)
        variant = replace(analysis.graph, base_model=graph.base_model, metadata=graph.metadata)
        return Resized(replace(analysis, graph=variant), fixed)

    return derived


def deriver_of(graph: Graph) -> Deriver:
    """For a base; or for a variant's base, at the variant's own sizes."""
    base = graph if graph.base is None else replace(graph.base, dims=graph.dims, guessed_dims=graph.guessed_dims)
    return Deriver(base, retraced)


def _as_near_as_it_goes(
    graph: Graph, analysed: Callable[[Sizes], Resized], sizes: Sizes, result: TaskResult
) -> Resized:
    """A model that cannot be resized keeps the file's size, as one with no such dimension does."""
    try:
        found = analysed(sizes)
    except FixedSizeError as error:
        result.fixed_reason = str(error)
        found = analysed(without_fixed(graph.base or graph, sizes))
    result.accepted_flags |= found.analysis.shapes.binding.accepted_flags
    return found


def cost_again(stored: StoredModel, sizes: Sizes, swept_dims: Sequence[dict[str, int]]) -> TaskResult:
    with guarded_task() as result:
        graph = stored.to_graph()
        for node in graph.nodes:
            node.execution_time_us = None  # the writer puts back those that hold for the new sizes
        analysed = analyser(graph)
        result.rows = rows_of(_as_near_as_it_goes(graph, analysed, sizes, result).analysis)
        for dims in swept_dims:
            with suppress(ModelError):  # today's rules refuse these sizes, so the point goes
                result.points.append(_point(analysed(Sizes(dims))))
    return result


def sweep_totals(stored: StoredModel, grid: Sequence[Sizes]) -> TaskResult:
    with guarded_task() as result:
        graph, points = stored.to_graph(), dict[object, dict[str, Any]]()
        analysed = analyser(graph)
        for sizes in grid:
            found = _as_near_as_it_goes(graph, analysed, sizes, result)
            result.unknown_reason = result.unknown_reason or found.analysis.costs.first_unknown_reason
            # A model that lacks a swept dimension gives the same binding again.
            points.setdefault(tuple(found.analysis.shapes.binding.dims.items()), _point(found))
        result.points = list(points.values())
    return result


def _point(found: Resized) -> dict[str, Any]:
    """A row of `sweeps`, which picks its own columns."""
    analysis, binding = found.analysis, found.analysis.shapes.binding
    sizes = {name: dict(sorted((getattr(binding, name) | found.fixed).items())) for name in ("dims", "standard_dims")}
    return totals_row(analysis) | sizes | {"cost_version": analysis.cost_version}
