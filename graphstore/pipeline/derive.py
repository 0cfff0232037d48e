"""Derives variants from stored models, and keeps them in step with their bases."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Connection

from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.analysis.verify import defects
from graphstore.db import catalog
from graphstore.db.catalog import Record, among, labels_from
from graphstore.db.connection import Database
from graphstore.db.rows import StoredModel, rows_of
from graphstore.db.writer import Entry, store_models
from graphstore.errors import GraphstoreError, NotApplicableError, some_names
from graphstore.pipeline.outcomes import BatchError, Outcome, Progress, Status, raise_failures
from graphstore.pipeline.recost import Done, deriver_of, run_on_models, tasks_on_models
from graphstore.pipeline.workers import Task, TaskResult, Workers, guarded_task
from graphstore.rewrites import Recipe

# A variant has its base's `ingested_at`. So one that a crash left behind is still found afterwards.
_STALE = """source IS NULL AND model_id IN (
    SELECT v.model_id FROM models v JOIN models b ON b.model = v.base_model WHERE b.ingested_at <> v.ingested_at)"""


class _Variant(NamedTuple):
    name: str
    base_model: str
    recipe: Recipe
    tags: list[str]
    # None is the base's.
    dims: dict[str, int] | None = None


def derive_models(
    database: Database,
    model_ids: list[int],
    named: bool,
    label: str,
    recipe: Recipe,
    workers: Workers,
    progress: Progress | None,
) -> list[Outcome]:
    """A variant is a base only if it is `named`. Its steps and the new ones then run together, on its own base."""
    (label,) = labels_from(label.removeprefix("@"), "a label")
    recipe = recipe.checked()
    with database.reading() as connection:
        chosen = catalog.records(connection, among(model_ids))
        stored = catalog.select_models(connection)
    variants = []
    for record in chosen:
        variant = _Variant(f"{record.name}@{label}", record.name, recipe, [label])
        if record.recipe is None:
            variants.append(variant)
        elif named and record.base_model in stored:
            steps = Recipe.from_text(record.recipe).then(recipe)
            variants.append(variant._replace(base_model=record.base_model or "", recipe=steps, dims=record.dims))
        elif named:
            raise GraphstoreError(
                f"{record.name!r} is a variant of {record.base_model!r}, which is not here. Ingest that"
            )
    return raise_failures(_derive(database, variants, stored, workers, progress))


def refresh_variants(database: Database, workers: Workers) -> None:
    """Derives again each variant whose base was replaced. One that no longer can be is removed."""
    with database.reading() as connection:
        stale = catalog.records(connection, _STALE)
        stored = catalog.select_models(connection) if stale else {}
    variants = [_Variant(r.name, r.base_model or "", Recipe.from_text(r.recipe or ""), []) for r in stale]
    outcomes = _derive(database, variants, stored, workers, None)
    if renewed := [outcome.model for outcome in outcomes if outcome.status == "replaced" and outcome.model]:
        database.notify(f"derived again from the new base: {some_names(renewed)}")
    if lost := [outcome for outcome in outcomes if outcome.status in ("failed", "passed over")]:
        with database.writing() as connection:
            names = {outcome.source for outcome in lost}
            catalog.remove_models(
                connection, [r.model_id for r in catalog.records(connection, _STALE) if r.name in names]
            )
        for outcome in lost:
            database.notify(f"removed {outcome.source}, which cannot be derived from its new base: {outcome.reason}")


def _derive(
    database: Database, variants: list[_Variant], ids: Mapping[str, int], workers: Workers, progress: Progress | None
) -> list[Outcome]:
    by_base = defaultdict(list)
    for variant in variants:
        by_base[variant.base_model].append(variant)
    outcomes: list[Outcome] = []
    # Each round makes one variant of each base.
    for place in range(max(map(len, by_base.values()), default=0)):
        wanted = {base: members[place] for base, members in by_base.items() if place < len(members)}
        try:
            outcomes += _round(database, wanted, [ids[base] for base in wanted], workers, progress)
        except BatchError as error:
            outcomes += error.outcomes
    return outcomes


def _round(
    database: Database, wanted: dict[str, _Variant], base_ids: list[int], workers: Workers, progress: Progress | None
) -> list[Outcome]:
    def task(base: Record, stored: StoredModel) -> Task:
        return partial(derive_rows, stored, wanted[base.name])

    def failure(base: Record, error: GraphstoreError) -> Outcome:
        status: Status = "passed over" if isinstance(error, NotApplicableError) else "failed"
        return Outcome(status, None, wanted[base.name].name, str(error))

    def store(connection: Connection, done: list[Done]) -> list[Outcome]:
        names = [wanted[base.name].name for base, _ in done]
        held = {record.name: record for record in catalog.records(connection, "list_contains(?, model)", [names])}
        ((next_id,),) = connection.execute("SELECT max(model_id) + 1 FROM models").fetchall()
        entries, outcomes = [], []
        for name, (base, result) in zip(names, done):
            old, rows = held.get(name), result.rows
            assert rows is not None
            if old and old.recipe is None:
                outcomes.append(Outcome("failed", None, name, "an ingested model has that name. Choose another label"))
                continue
            is_same = old and (old.checksum, old.ingested_at) == (rows.checksum, base.ingested_at)
            status: Status = "unchanged" if is_same else "replaced" if old else "added"
            if not is_same:
                model_id, next_id = (old.model_id, next_id) if old else (next_id, next_id + 1)
                tags = old.tags if old else wanted[base.name].tags
                entries.append(Entry(model_id, name, rows, None, tags, base.ingested_at, rows.checksum, None, True))
            outcomes.append(
                Outcome(status, name, None, rows.unknown_reason, rows.binding.dims, {}, rows.totals["assumptions"])
            )
        store_models(connection, entries)
        return outcomes

    return run_on_models(database, base_ids, task, store, Sizes(), workers, progress, failure)


def derive_rows(stored: StoredModel, variant: _Variant) -> TaskResult:
    with guarded_task() as result:
        graph = stored.to_graph()
        base = graph if variant.dims is None else replace(graph, dims=variant.dims)
        analysis = deriver_of(base).variant(variant.recipe, Sizes())
        result.rows = rows_of(replace(analysis, graph=replace(analysis.graph, base_model=variant.base_model)))
    return result


def variant_defects(database: Database) -> list[tuple[str, str, int]]:
    """For each variant that contradicts itself: its name, the first defect, and the number of nodes with one."""
    with database.reading() as connection:
        ids = [record.model_id for record in catalog.records(connection, "recipe IS NOT NULL")]
    found = []
    for record, task in tasks_on_models(database, ids, lambda record, stored: partial(_verify, stored)):
        result = task()
        problems = [str(result.error)] if result.error else [point["defect"] for point in result.points]
        found += [(record.name, f"is no valid graph: {problems[0]}", len(problems))] if problems else []
    return found


def _verify(stored: StoredModel) -> TaskResult:
    with guarded_task() as result:
        graph = stored.to_graph()
        # One that is unknown at its own sizes was made at others.
        graph = replace(graph, dims=graph.specialised_dims or graph.dims, conditions=[])
        problems = {graph.nodes[node_id].name: text for node_id, text in defects(analyse(graph, Sizes())).items()}
        if problems and stored.base:  # what the file itself gets wrong is no damage
            base = replace(stored.base.to_graph(), dims=graph.dims)
            for node_id in defects(analyse(base, Sizes())):
                problems.pop(base.nodes[node_id].name, None)
        result.points = [{"defect": text} for text in problems.values()]
    return result
