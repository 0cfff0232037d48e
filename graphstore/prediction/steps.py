"""The work of a decoder's step, by class of kernel, in a form that scales to any number of requests."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphstore.analysis.results import Analysis
from graphstore.db.devices import Device
from graphstore.errors import ModelError
from graphstore.ops.experts import UNIFORM_ROUTING
from graphstore.prediction.links import Collective, collectives_of
from graphstore.prediction.time_model import Array
from graphstore.rewrites.deriver import Stage

LINEAR, EXPERTS, ATTENTION, LIGHT = range(4)
_CLASS_COUNT = 4
_STORED = ("weight", "quantization")
_QUANTISED = ("float8", "float6", "float4", "int", "uint")


class Step(NamedTuple):
    """One request's step on a device. The first four have a last axis for the classes, and all may be stacked."""

    launches: Array
    # At the device's peak and its bandwidth. Weights are read once for all requests, and the rest by each.
    compute_seconds: Array
    weight_seconds: Array
    traffic_seconds: Array
    # Products in fewer than 16 bits, each of which quantises its input first.
    quantisations: Array
    # The share of the experts that one token leaves unread.
    unread_share: Array
    # The peak for the experts' type over that for 16 bits.
    experts_speedup: Array
    # One over the width of an expert's share on a card.
    experts_narrowness: Array
    hops: Array
    link_seconds: Array


class Work(NamedTuple):
    """The same, before a device is chosen."""

    launches: Array
    # By class and dtype.
    flops: dict[tuple[int, str], float]
    weight_bytes: Array
    traffic_bytes: Array
    quantisations: float
    unread_share: float
    experts_narrowness: float
    collectives: list[Collective]

    def missing_rates(self, device: Device) -> list[str]:
        missing = {dtype for _, dtype in self.flops if _peak(device, dtype) is None}
        for group in self.collectives:
            if device.link_rate(group.ranks, group.stride) is None:
                missing.add("links between nodes" if device.spans_nodes(group.ranks, group.stride) else "links")
        return sorted(missing)

    def on(self, device: Device) -> Step:
        """The device must have every rate."""
        compute = np.zeros(_CLASS_COUNT)
        for (kind, dtype), flops in self.flops.items():
            compute[kind] += flops / (_peak(device, dtype) or np.nan)
        peaks = [_peak(device, dtype) or np.nan for kind, dtype in self.flops if kind == EXPERTS]
        speedup = max(peaks, default=0) / (_peak(device, "bfloat16") or np.inf)
        return Step(
            self.launches,
            compute,
            self.weight_bytes / device.memory_bytes_per_second,
            self.traffic_bytes / device.memory_bytes_per_second,
            np.array(self.quantisations),
            np.array(self.unread_share),
            np.array(max(speedup, 1.0)),
            np.array(self.experts_narrowness),
            np.array(sum(group.hops(device) for group in self.collectives), np.float64),
            np.array(sum(group.seconds(device) or np.nan for group in self.collectives), np.float64),
        )


def _peak(device: Device, dtype: str) -> float | None:
    """A server casts to the other type of 16 bits where a device has only that, as on a T4."""
    return device.peak(dtype) or device.peak({"bfloat16": "float16", "float16": "bfloat16"}.get(dtype, dtype))


class _Kernel(NamedTuple):
    kind: int
    dtype: str
    launches: float
    flops: int
    weight_bytes: float
    traffic_bytes: float
    unread_share: float = 0
    narrowness: float = 0


def work_of(stages: Sequence[Stage], requests: int, tokens: int) -> Work:
    """Of one of the `requests` in a step of `tokens`, through all the stages."""
    launches, weights, traffic = np.zeros((3, _CLASS_COUNT))
    flops: dict[tuple[int, str], float] = defaultdict(float)
    sent, exchanges = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    quantisations = unread_share = narrowness = 0.0
    for factor, analysis in ((stage.alike * f, analysis) for stage in stages for f, analysis in stage.terms):
        for kernel in _kernels(analysis, tokens):
            launches[kernel.kind] += factor * kernel.launches
            weights[kernel.kind] += factor * kernel.weight_bytes
            traffic[kernel.kind] += factor * kernel.traffic_bytes / requests
            unread_share, narrowness = max(unread_share, kernel.unread_share), max(narrowness, kernel.narrowness)
            if kernel.kind in (LINEAR, EXPERTS) and kernel.dtype.startswith(_QUANTISED):
                quantisations += factor * kernel.launches
            if kernel.kind != LIGHT:
                flops[kernel.kind, kernel.dtype] += factor * kernel.flops / requests
        for group in collectives_of(analysis).values():
            exchanges[group.ranks, group.stride] += factor * int(group.launches)
            sent[group.ranks, group.stride] += factor * int(group.link_bytes)
    collectives = [Collective(*group, count, sent[group] / requests) for group, count in exchanges.items() if count]
    return Work(launches, dict(flops), weights, traffic, quantisations, unread_share, narrowness, collectives)


def _kernels(analysis: Analysis, tokens: int) -> Iterator[_Kernel]:
    costs, members = analysis.costs, defaultdict(list)
    for node_id, (node, cost) in enumerate(zip(analysis.graph.nodes, costs.nodes)):
        if costs.is_folded[node_id] or cost.family == "communication":
            continue
        if None in (cost.flops, cost.bytes_read, cost.bytes_written):
            raise ModelError(costs.first_unknown_reason or "a cost is unknown")
        if cost.flops or cost.bytes_read or cost.bytes_written:
            members[(node_id, None) if node.kernel is None else node.kernel].append(node_id)
    projected = set()
    for node_ids in members.values():
        leader = max(node_ids, key=lambda node_id: costs.nodes[node_id].macs or 0)
        kernel = _kernel(analysis, node_ids, leader, tokens)
        if kernel.kind == LINEAR:
            # A server joins the projections of one tensor, such as query, key and value, into one product.
            source = analysis.graph.nodes[leader].inputs[0], kernel.dtype
            kernel = kernel._replace(launches=0) if source in projected else kernel
            projected.add(source)
        yield kernel


def _kernel(analysis: Analysis, node_ids: list[int], leader: int, tokens: int) -> _Kernel:
    costs = analysis.costs.nodes
    cost, op = costs[leader], analysis.shapes.ops[leader]
    moved = sum((costs[n].bytes_read or 0) + (costs[n].bytes_written or 0) for n in node_ids)
    runs, dtype = cost.executions or 1, cost.dtype or ""
    if not cost.macs:
        return _Kernel(LIGHT, dtype, runs, 0, 0, moved)
    flops = sum(costs[n].flops or 0 for n in node_ids)
    weights = runs * sum(analysis.shapes.specs[t].bytes or 0 for n in node_ids for t in _weights_of(analysis, n))
    rule = analysis.structure.rules[leader]
    if rule.weights.active_share and UNIFORM_ROUTING in op.attributes:
        unread = float(1 - rule.weights.active_share(op))
        if rule.op == "MoE":  # with no tensor parallelism, it takes the tokens of all ranks
            unread **= max(math.prod(op.input(0).shape[:-1]) / tokens, 1)
        stacks = [analysis.shapes.specs[t].shape or () for t in _weights_of(analysis, leader, ("weight",))]
        width = min((size for shape in stacks if len(shape) == 3 for size in shape[1:] if size), default=math.inf)
        traffic = max(moved - weights * (1 - unread**tokens), 0)
        # A layer of experts has two products, whether it is one node or two.
        return _Kernel(EXPERTS, dtype, runs * rule.layers / 2, flops, weights, traffic, unread, 1 / width)
    weights = min(weights, moved)
    return _Kernel(ATTENTION if cost.family == "attention" else LINEAR, dtype, runs, flops, weights, moved - weights)


def _weights_of(analysis: Analysis, node_id: int, roles: Sequence[str] = _STORED) -> list[int]:
    """The stored tensors that it reads, and those that follow from them alone."""
    costs, producers = analysis.costs, analysis.topology.producers
    return [
        t
        for t in analysis.topology.reads[node_id]
        if (costs.is_folded[maker] if (maker := producers[t]) is not None else costs.roles[t] in roles)
    ]
