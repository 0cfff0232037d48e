"""What one card does in a training step, as times at a device's peak rates."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphstore.analysis.results import Analysis
from graphstore.db.devices import Device
from graphstore.errors import ModelError
from graphstore.ops.collectives import SEND
from graphstore.ops.registry import NodeCost
from graphstore.prediction.links import Collective, collectives_of
from graphstore.rewrites import Recipe
from graphstore.rewrites.deriver import Stage


class Exchanges(NamedTuple):
    """Collectives of one purpose."""

    launches: float = 0
    # The steps of the rings that span nodes.
    network_hops: float = 0
    # Of those that stay within a node, and of those that do not.
    link_seconds: float = 0
    network_seconds: float = 0


class StageWork(NamedTuple):
    # How many stages are like it.
    alike: int
    # These are of one micro-batch, forward and backward.
    launches: float
    product_seconds: float
    attention_seconds: float
    traffic_seconds: float
    # Within a layer, where the next kernel waits for them; and to the next stage.
    layers: Exchanges
    neighbours: Exchanges
    # These are of the whole step: between replicas while the passes run, and after them.
    replicas: Exchanges
    updated: Exchanges
    update_seconds: float


def work_of(stages: Sequence[Stage], recipe: Recipe, device: Device) -> list[StageWork]:
    """Raises ModelError if a cost is unknown, or the device lacks a rate."""
    return [_stage_work(stage, recipe, device) for stage in stages]


def _stage_work(stage: Stage, recipe: Recipe, device: Device) -> StageWork:
    sums: dict[str, float] = dict.fromkeys(StageWork._fields, 0)
    exchanges = {
        purpose: np.zeros(len(Exchanges._fields)) for purpose in ("layers", "neighbours", "replicas", "updated")
    }
    for factor, analysis in stage.terms:
        for name, amount in _kernel_amounts(analysis, device):
            sums[name] += factor * amount
        for node_id, collective in collectives_of(analysis).items():
            purpose = purpose_of(analysis, node_id, collective, recipe)
            # The slowest link between two stages sets the pace of all.
            spread = recipe.stages if purpose == "neighbours" else collective.ranks
            exchanges[purpose] += factor * np.array(_timed(collective, spread, device))
    count = recipe.micro_batch_count
    return StageWork(
        stage.alike,
        sums["launches"] / count,
        sums["product_seconds"] / count,
        sums["attention_seconds"] / count,
        sums["traffic_seconds"] / count,
        Exchanges(*(exchanges["layers"] / count).tolist()),
        Exchanges(*(exchanges["neighbours"] / count).tolist()),
        Exchanges(*exchanges["replicas"].tolist()),
        Exchanges(*exchanges["updated"].tolist()),
        sums["update_seconds"],
    )


def _kernel_amounts(analysis: Analysis, device: Device) -> Iterator[tuple[str, float]]:
    """Each with the field of `StageWork` that it adds to."""
    costs, launches = analysis.costs, defaultdict[object, int](int)
    for node_id, (node, cost) in enumerate(zip(analysis.graph.nodes, costs.nodes)):
        if costs.is_folded[node_id] or cost.family == "communication":
            continue
        if cost.flops is None or cost.bytes_read is None or cost.bytes_written is None:
            raise ModelError(costs.first_unknown_reason or "a cost is unknown")
        seconds = (cost.bytes_read + cost.bytes_written) / device.memory_bytes_per_second
        if node.phase == "update":
            yield "update_seconds", seconds
        elif seconds or cost.flops:
            yield "traffic_seconds", seconds
            launches[(node_id,) if node.kernel is None else node.kernel] = cost.executions or 0
        if cost.macs:
            yield (
                "attention_seconds" if cost.family == "attention" else "product_seconds",
                cost.flops / _peak(cost, device),
            )
    yield "launches", sum(launches.values())


def _peak(cost: NodeCost, device: Device) -> float:
    # A device with no bfloat16 trains in float16. By default convolutions take TF32, and products do not.
    others = {"bfloat16": ["float16"], "float16": ["bfloat16"]}.get(cost.dtype or "", [])
    preferred = ["tf32"] if (cost.family, cost.dtype) == ("convolution", "float32") else []
    peak = next(filter(None, map(device.peak, [*preferred, cost.dtype or "", *others])), None)
    if peak is None:
        raise ModelError(f"{device.name} has no peak rate for {cost.dtype or 'an unknown type'}")
    return peak


def purpose_of(analysis: Analysis, node_id: int, collective: Collective, recipe: Recipe) -> str:
    """The field of `StageWork` that a collective adds to."""
    node = analysis.graph.nodes[node_id]
    if node.costed_as == SEND:
        return "neighbours"
    if (collective.ranks, collective.stride) != (recipe.data_parallel, recipe.tensor_parallel or 1):
        return "layers"
    return "updated" if node.phase == "update" else "replicas"


def _timed(collective: Collective, spread: int, device: Device) -> Exchanges:
    """`spread` is the number of cards whose links it may use."""
    rate, spans_nodes = device.link_rate(spread, collective.stride), device.spans_nodes(spread, collective.stride)
    if rate is None:
        raise ModelError(f"{device.name} has no rate for its links between {'nodes' if spans_nodes else 'cards'}")
    if spans_nodes:
        return Exchanges(
            collective.launches, collective.launches * (collective.ranks - 1), 0, collective.link_bytes / rate
        )
    return Exchanges(collective.launches, 0, collective.link_bytes / rate, 0)
