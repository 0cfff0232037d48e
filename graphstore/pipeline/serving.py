"""What `fit`, `throughput`, `size` and `calibrate` share: a stored decoder as a server runs it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from graphstore.analysis.bind import Binder
from graphstore.analysis.results import Sizes
from graphstore.db.connection import Database
from graphstore.db.devices import Device, read_device
from graphstore.db.rows import StoredModel
from graphstore.errors import GraphstoreError, ModelError
from graphstore.ir.graph import Graph
from graphstore.pipeline.batch import FlagCheck, sizes_from
from graphstore.pipeline.recost import analyser, deriver_of, tasks_on_models
from graphstore.pipeline.workers import TaskResult, Workers, run_in_order
from graphstore.prediction.decoder import DECODER_FLAGS, Decoder
from graphstore.rewrites import Recipe
from graphstore.rewrites.deriver import Stage

NO_DECODER = "has no dimensions batch, seq and past"
NO_BASE = (
    "its base is not in the database, so it holds only at its own sizes. Ingest the base and derive the variant again"
)


class Served(NamedTuple):
    decoder: Decoder
    recipe: Recipe
    notes: list[str]


def recipe_of(graph: Graph) -> Recipe:
    return Recipe.from_text(graph.recipe) if graph.recipe else Recipe()


def lacks_base(graph: Graph) -> bool:
    """Whether it is a variant that cannot be made again at other sizes."""
    return graph.base is None and recipe_of(graph).fixes_sizes


def is_decoder(graph: Graph) -> bool:
    recipe = recipe_of(graph)
    if lacks_base(graph):
        return recipe.serving
    sizes = Sizes({"batch": 1, "seq": 1, "past": 0})
    return not recipe.train and Binder(graph.base or graph, sizes).binding.accepted_flags >= DECODER_FLAGS


def served(graph: Graph) -> Served:
    """A server fuses kernels and keeps its cache in place, whether or not the recipe says so."""
    own = recipe_of(graph)
    if lacks_base(graph):
        raise ModelError(NO_BASE)
    if graph.recipe and graph.base is None:
        analysed = analyser(graph)
        note = "Its base is not in the database, so it is costed as it is stored, not as a server would run it"
        return Served(Decoder(lambda sizes: [Stage(0, 1, [(1, analysed(sizes).analysis)])]), own, [note])
    recipe = replace(own, serving=True, fuse=True)
    return Served(Decoder(partial(deriver_of(graph).stages, recipe)), recipe, [])


def devices_named(database: Database, names: Sequence[str]) -> list[Device]:
    """A name may be several, with commas."""
    with database.reading() as connection:
        known = {name for (name,) in connection.execute("SELECT DISTINCT device FROM devices").fetchall()}
        split = [part.strip() for name in names for part in ([name] if name in known else name.split(","))]
        return list({device.name: device for device in (read_device(connection, name) for name in split)}.values())


def capacity_of(device: Device) -> int:
    if device.capacity_bytes is None:
        raise GraphstoreError(f"the memory of {device.name!r} is not known. Add it with `graphstore device --capacity`")
    return device.capacity_bytes


def require_counts(**counts: int) -> None:
    for name, count in sizes_from(counts, None).dims.items():
        if count < 1:
            raise GraphstoreError(f"{name} must be 1 or more, not {count}")


def results_of(
    database: Database,
    model_ids: list[int],
    task: Callable[[StoredModel], TaskResult],
    workers: Workers,
    flags: FlagCheck | None = None,
) -> list[tuple[str, TaskResult]]:
    """By each model's name, in the order of the ids."""
    tasks = tasks_on_models(database, model_ids, lambda record, stored: partial(task, stored))
    with closing(run_in_order(tasks, len(model_ids), workers)) as results:
        done = {record.model_id: (record.name, result) for record, result in results}
    flags = flags or FlagCheck(Sizes())
    for name, result in done.values():
        if result.error:
            raise ModelError(f"{name}: {result.error}")
        flags.note(result.accepted_flags)
    if problem := flags.problem():
        raise GraphstoreError(problem)
    return [done[model_id] for model_id in model_ids if model_id in done]


def sentences(texts: Iterable[str | None]) -> str | None:
    return ". ".join(dict.fromkeys(text.rstrip(".") for text in texts if text)) or None
