"""The least time that a decoder's steps could take: every kernel at the device's peak, and the whole batch at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from graphstore.analysis.results import Sizes
from graphstore.db.connection import Database
from graphstore.db.devices import Device
from graphstore.db.result import stack
from graphstore.db.rows import node_rows
from graphstore.ir.graph import Graph
from graphstore.pipeline.recost import analyser
from graphstore.pipeline.serving import recipe_of, sentences

_AS_WRITTEN = "It is costed as written: `derive --serving --fuse` gives what a server does"
# A `_StepTime` for each step, whose number stands in `model_id`.
_STEP_TIMES = """
SELECT exact_sum(time_us) / 1000, if(count(time_us) = count(*), arg_max(bound, spent), NULL),
       list_distinct(list(if(compute_us IS NULL AND flops > 0, dtype, if(link_us IS NULL, 'links', NULL))))
FROM (SELECT *, sum(time_us) OVER (PARTITION BY model_id, bound) AS spent FROM _timed('steps', $1))
GROUP BY model_id ORDER BY model_id
"""


class _StepTime(NamedTuple):
    ms: float | None
    bound: str | None
    missing_rates: list[str]


def ceiling_steps(graph: Graph, prompt: int, generate: int, batches: Sequence[int]) -> list[dict[str, Any]]:
    """For each batch: the nodes of the prefill and of the middle step of decoding, and the most memory of any step."""
    analysed, recipe, points = analyser(graph), recipe_of(graph), []
    for batch in batches:
        steps = prefill, middle, last = [
            analysed(Sizes({"batch": batch, "seq": seq, "past": past})).analysis
            for seq, past in ((prompt, 0), (1, prompt + (generate - 1) // 2), (1, prompt + generate - 1))
        ]
        tables = [node_rows(prefill), node_rows(middle)]
        nodes = stack([t.append_column("model_id", pa.repeat(step, len(t))) for step, t in enumerate(tables)])
        footprints = [step.costs.totals["footprint_bytes"] for step in steps]
        footprint = None if None in footprints else max(footprints)
        unknown = next(filter(None, (step.costs.first_unknown_reason for step in steps)), None)
        note = unknown or sentences([*last.assumptions, None if recipe.serving else _AS_WRITTEN])
        points.append({"batch": batch, "nodes": nodes, "footprint": footprint, "note": note, "cards": recipe.cards})
    return points


def ceiling_row(database: Database, point: dict[str, Any], device: Device) -> dict[str, Any]:
    with database.reading(shared=False) as connection:
        connection.register("steps", point["nodes"])
        prefill, decode = map(_StepTime._make, connection.execute(_STEP_TIMES, [device.name]).fetchall())
    footprint, capacity, note = point["footprint"], device.capacity_bytes, point["note"]
    if prefill.missing_rates:
        note = f"{device.name} has no rate for {', '.join(prefill.missing_rates)}"
    elif device.spans_nodes(point["cards"]):
        note = sentences([f"A node has {device.cards_per_node} cards, so it uses the slower links between nodes", note])
    return {
        "batch": point["batch"],
        "first_token_ms": prefill.ms,
        "next_token_ms": decode.ms,
        "tokens_per_second": point["batch"] * 1000 / decode.ms if decode.ms else None,
        "prefill_bound": prefill.bound,
        "bound": decode.bound,
        "footprint_bytes": footprint,
        "fits": None if footprint is None or capacity is None else footprint <= capacity,
        "note": note,
    }
