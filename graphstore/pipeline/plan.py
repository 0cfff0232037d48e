"""Plans a stored model's arena, and keeps the plan in the tables `plans` and `plan_offsets`."""

from dataclasses import dataclass, fields

import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from graphstore.analysis import analyse
from graphstore.analysis.results import Analysis, Sizes
from graphstore.db import catalog
from graphstore.db.records import insert_records
from graphstore.db.result import COUNT, ID, SHAPE, TEXT, Result
from graphstore.db.rows import fetch_models
from graphstore.edge.micro_kernels import UnknownArenaError
from graphstore.edge.plan import Arena, Placed, check_request, ideal_arena, plan_arena
from graphstore.errors import QueryError

_BUFFERS = pa.schema(zip(Placed._fields, [ID, TEXT, TEXT, SHAPE, COUNT, ID, ID, COUNT]))
_SAVED = (
    "runtime", "alignment", "arena_bytes", "planned_bytes", "persistent_bytes", "unshared_bytes",
    "peak_activation_bytes",
)  # fmt: skip


class UnknownPlanError(QueryError):
    def __init__(self, model: str, reason: str) -> None:
        super().__init__(f"the arena of {model!r} is unknown: {reason}")
        self.reason = reason


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryPlan(Arena):
    # The model's total of this name. None if a file gives sizes that graphstore cannot work out.
    peak_activation_bytes: int | None

    @property
    def buffers(self) -> Result:
        """The columns of `tensor_lifetimes`, and `offset_bytes`."""
        return Result(pa.Table.from_pylist([buffer._asdict() for buffer in self.placed], _BUFFERS))


def stored_analysis(connection: Connection, model_id: int) -> Analysis:
    """At the sizes that the model was last costed at."""
    return analyse(fetch_models(connection, [model_id])[model_id].to_graph(), Sizes())


def plan_memory(connection: Connection, model: str, alignment: int, runtime: str | None = None) -> MemoryPlan:
    check_request(runtime, alignment)
    model_id = catalog.model_id_of(connection, model)
    query = (
        f"SELECT format, peak_activation_bytes FROM models JOIN _totals USING (model_id) WHERE model_id = {model_id}"
    )
    ((form, peak),) = connection.execute(query).fetchall()
    if runtime == "tflm" or form == "tflite":
        try:
            arena = plan_arena(stored_analysis(connection, model_id), runtime, alignment)
        except UnknownArenaError as error:
            raise UnknownPlanError(model, str(error)) from None
    elif peak is None:
        raise UnknownPlanError(model, "some of the activation sizes are unknown. `graphstore show` says why")
    else:
        # The stored lifetimes are all that this needs, and are far quicker to read than the graph.
        lives = connection.execute("FROM tensor_lifetimes(?)", [model]).fetchall()
        arena = ideal_arena([Placed(*life) for life in lives], peak, alignment)
    return MemoryPlan(**{each.name: getattr(arena, each.name) for each in fields(arena)}, peak_activation_bytes=peak)


def save_plan(connection: Connection, model: str, alignment: int, runtime: str | None = None) -> MemoryPlan:
    plan, model_id = plan_memory(connection, model, alignment, runtime), catalog.model_id_of(connection, model)
    owner = {"model_id": model_id, "model": model}
    catalog.remove_models(connection, [model_id], catalog.PLAN_TABLES)
    insert_records(connection, "plans", [owner | {name: getattr(plan, name) for name in _SAVED}])
    insert_records(connection, "plan_offsets", [owner | buffer._asdict() for buffer in plan.placed])
    return plan
