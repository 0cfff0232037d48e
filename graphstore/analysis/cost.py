"""Each node's cost within its graph, times the trips of its loops, and the totals of `model_summary`."""

from collections import Counter
from dataclasses import replace
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from graphstore.analysis.arena import widened_bytes
from graphstore.analysis.entry_points import by_entry_point
from graphstore.analysis.kernels import Dataflow, KernelMemory, is_fused, kernel_costs
from graphstore.analysis.kv_cache import find_cache
from graphstore.analysis.memory import assign_buffers, lifetimes_of, live_bytes
from graphstore.analysis.results import Costs, Shapes
from graphstore.analysis.roles import assign_roles
from graphstore.analysis.structure import NO_ID, Structure
from graphstore.ir.graph import TRAINED, Graph, Role
from graphstore.ir.topology import Scope, Topology
from graphstore.metrics import exact_sum
from graphstore.ops.evaluation import estimate
from graphstore.ops.registry import NodeCost, Op

_STORED_ROLES = ("weight", "quantization", "table")
_COUNTS = ("macs", "flops", "bytes_read", "bytes_written", "link_bytes")
_counts_of = attrgetter(*_COUNTS)


def cost_graph(structure: Structure, shapes: Shapes) -> Costs:
    graph, topology = structure.graph, structure.topology
    counts, costs = structure.once(_counts), node_costs(graph, topology, shapes)
    found = assign_roles(structure, shapes)
    cache, cache_after = find_cache(structure, shapes, found.is_folded)
    roles, specs = list(found.roles) if cache else found.roles, shapes.specs
    for tensor_id in cache:
        if not graph.tensors[tensor_id].is_stored:
            roles[tensor_id] = "cache"

    # Only in a body do sizes decide what runs and what shares memory.
    memory_key = roles if len(topology.scopes) == 1 and not topology.implicit_reads else object()
    buffers = structure.once(assign_buffers, shapes, roles, costs, key=memory_key)
    if is_fused(graph):
        flow = structure.once(Dataflow, found.is_folded, specs)
        kernel_costs(structure, shapes, flow, roles, costs)
        buffers, lifetimes = structure.once(KernelMemory, flow, buffers, key=memory_key).at(specs, roles)
    else:
        lifetimes = structure.once(lifetimes_of, buffers, key=memory_key)
    live = live_bytes(shapes, lifetimes)
    peak = None if live is None else int(live.max())

    held = structure.once(_held, roles, key=roles)
    params = exact_sum([*(found.tensor_params[t] for t in held["weight"]), found.attribute_params])
    weight_bytes = exact_sum([found.attribute_bytes, *(specs[t].bytes for role in _STORED_ROLES for t in held[role])])
    buffer_bytes = exact_sum(specs[tensor_id].bytes for tensor_id in held["buffer"])
    trained = trained_weights(graph) if graph.nodes and graph.nodes[-1].phase != "forward" else []
    layers = [n for n in structure.once(_contractions) if costs[n].macs != 0 and not found.is_constant[n]]
    totals = counts | _arithmetic(Counter(costs))
    totals |= {
        "layer_depth": structure.once(_layer_depth, layers, found.is_constant, key=layers),
        "params": params,
        "active_params": None if params is None or found.skipped_params is None else params - found.skipped_params,
        "weight_bytes": weight_bytes,
        "peak_activation_bytes": peak,
        "kv_cache_bytes": _cache_bytes(graph, shapes, cache_after),
        "flash_bytes": _file_bytes(graph),
        "footprint_bytes": exact_sum(
            [weight_bytes, buffer_bytes, widened_bytes(graph, specs, found.is_constant), peak]
        ),
        "trainable_params": exact_sum(found.tensor_params[t] for t in trained) if trained else None,
    }
    if any(costs[node_id].executions != 0 for node_id in shapes.failures):
        # What cannot run at these sizes has no memory at them either.
        totals |= dict.fromkeys(["peak_activation_bytes", "footprint_bytes", *(["kv_cache_bytes"] if cache else [])])
    # A fusing runtime has its sizes ahead of time.
    is_constant = found.is_folded if is_fused(graph) else found.is_constant
    return Costs(
        costs,
        is_constant,
        found.is_folded,
        found.node_params,
        roles,
        found.tensor_params,
        buffers,
        lifetimes,
        cache,
        totals,
    )


def _cache_bytes(graph: Graph, shapes: Shapes, cache: set[int]) -> int | None:
    """A model's signatures share one cache."""
    sizes = [exact_sum(shapes.specs[t].bytes for t in group) for group in by_entry_point(graph, cache).values()]
    return None if None in sizes else max(filter(None, sizes), default=0)


def _file_bytes(graph: Graph) -> int | None:
    """A JSON graph's metadata is the user's own text, so it may hold anything."""
    size = graph.metadata.get("file_bytes")
    return size if type(size) is int and size >= 0 and graph.recipe is None else None


def trained_weights(graph: Graph) -> list[int]:
    """In the order of their gradients among a backward pass's outputs."""
    return [t for t, tensor in enumerate(graph.tensors) if tensor.metadata and tensor.metadata.get(TRAINED) is True]


def _held(structure: Structure, roles: list[Role]) -> dict[str, list[int]]:
    """The tensors of each role that stays in memory."""
    held: dict[str, list[int]] = {role: [] for role in (*_STORED_ROLES, "buffer")}
    for tensor_id in compress(range(len(roles)), map(held.__contains__, roles)):
        held[roles[tensor_id]].append(tensor_id)
    return held


def _arithmetic(counts: Counter[NodeCost]) -> dict[str, Any]:
    macs, flops, read, written, sent = (
        [None if each is None else each * n for each, n in zip(map(attrgetter(name), counts), counts.values())]
        for name in _COUNTS
    )
    return {
        "macs": exact_sum(macs),
        "flops": exact_sum(flops),
        "memory_bytes": exact_sum(read + written),
        "link_bytes": exact_sum(sent),
        "known_macs": sum(filter(None, macs)),
        "known_flops": sum(filter(None, flops)),
        "unknown_nodes": sum(n for cost, n in counts.items() if cost.macs is None or cost.flops is None),
    }


def _counts(structure: Structure) -> dict[str, Any]:
    def commonest(ids: Any) -> int:
        return int(np.bincount(ids).max(initial=0))

    graph, nodes = structure.graph, structure.graph.nodes
    tensor_ids, readers, slots = structure.reads
    if structure.topology.implicit_reads:
        tensor_ids, readers = tensor_ids[slots != NO_ID], readers[slots != NO_ID]
    # A node that reads a tensor twice is one consumer.
    order = tensor_ids.argsort(kind="stable")
    read, by = tensor_ids[order], readers[order]
    is_first = np.ones(len(read), bool)
    is_first[1:] = (read[1:] != read[:-1]) | (by[1:] != by[:-1])
    return {
        "node_count": len(nodes),
        "tensor_count": len(graph.tensors),
        "input_count": len(graph.inputs),
        "output_count": len(graph.outputs),
        "op_counts": dict(sorted(Counter([node.op_type for node in nodes]).items())),
        "max_fan_in": commonest(readers),
        "max_fan_out": commonest(structure.writes[1]),
        "max_consumers": commonest(read[is_first]),
        "kernel_count": len({node.kernel for node in nodes}) if is_fused(graph) else None,
        "depth": max(structure.topology.depths, default=-1) + 1,
    }


def _contractions(structure: Structure) -> list[int]:
    return structure.nodes_that(lambda rule: rule.layers)


def _layer_depth(structure: Structure, layers: list[int], is_constant: list[bool]) -> int:
    """A fused operator counts as the contractions inside it, so fusing a model does not change its depth."""
    nodes, reads, rules = structure.graph.nodes, structure.topology.reads, structure.rules
    by_tensor, counted = [0] * len(structure.graph.tensors), set(layers)
    deepest = 0
    for node_id in structure.topology.order:
        if is_constant[node_id]:
            continue
        depth = 0
        for tensor_id in reads[node_id]:
            if by_tensor[tensor_id] > depth:
                depth = by_tensor[tensor_id]
        if node_id in counted:
            depth += rules[node_id].layers
            if depth > deepest:
                deepest = depth
        # A shape is known before its tensor is computed.
        if not rules[node_id].traits.reads_only_shape:
            for output in nodes[node_id].outputs:
                if output is not None:
                    by_tensor[output] = depth
    return deepest


def node_costs(graph: Graph, topology: Topology, shapes: Shapes) -> list[NodeCost]:
    costs = list(map(estimate, shapes.ops))
    for node_id, runs in shapes.runs.items():
        costs[node_id] = _over_runs(costs[node_id], runs)
    for node_id in shapes.failures:
        if costs[node_id].executions != 0:
            costs[node_id] = replace(costs[node_id], macs=None, flops=None, bytes_read=None, bytes_written=None)
    # Inner ones first, so that an outer `If` compares what its branches really count.
    for node_id in filter(shapes.undecided.__contains__, topology.order if shapes.undecided else ()):
        _drop_cheaper_branch(graph, topology, node_id, costs)

    incomplete = {cost for cost in set(costs) if None in _counts_of(cost)}
    explained: dict[tuple[NodeCost, str], NodeCost] = {}
    for node_id, cost in enumerate(costs if incomplete else ()):
        if cost in incomplete:
            key = (cost, _reason(graph, shapes, node_id, cost))
            costs[node_id] = explained.get(key) or explained.setdefault(key, replace(cost, unknown_reason=key[1]))
    return costs


def _over_runs(once: NodeCost, runs: dict[Op, int] | str) -> NodeCost:
    if isinstance(runs, str):
        # What is free stays free however often it runs.
        free = {count: 0 if getattr(once, count) == 0 else None for count in _COUNTS}
        return replace(once, executions=None, unknown_reason=None, **free)  # type: ignore[arg-type]
    totals = {}
    for count in _COUNTS:
        parts = [(getattr(estimate(op), count), times) for op, times in runs.items()]
        totals[count] = None if any(part is None for part, _ in parts) else sum(p * times for p, times in parts)
    reason = once.unknown_reason if runs else None
    return replace(once, executions=sum(runs.values()), unknown_reason=reason, **totals)  # type: ignore[arg-type]


def _drop_cheaper_branch(graph: Graph, topology: Topology, node_id: int, costs: list[NodeCost]) -> None:
    def price(members: list[int]) -> tuple[bool, int, int]:
        # A branch with an unknown part may be the costlier one, so the total must stay unknown.
        unknown = any(costs[member].flops is None for member in members)
        flops = sum(costs[member].flops or 0 for member in members)
        return unknown, flops, sum(costs[member].bytes_written or 0 for member in members)

    branches = [_members(graph, topology, (node_id, branch)) for branch in ("else_branch", "then_branch")]
    for member in min(branches, key=price):
        costs[member] = _over_runs(costs[member], {})


def _members(graph: Graph, topology: Topology, scope: Scope) -> list[int]:
    members = list(topology.scopes.get(scope, ()))
    for member in members:  # grows as bodies are met
        for branch in graph.nodes[member].bodies or ():
            members += topology.scopes.get((member, branch), ())
    return members


def _reason(graph: Graph, shapes: Shapes, node_id: int, cost: NodeCost) -> str:
    node = graph.nodes[node_id]
    if node_id in shapes.failures:
        return shapes.failures[node_id]
    if cost.unknown_reason:
        return f"{node.label} {cost.unknown_reason}"
    if isinstance(runs := shapes.runs.get(node_id), str):
        return runs
    unsized = [t for t in node.inputs + node.outputs if t is not None and t in shapes.reasons]
    # A missing size explains more than a missing dtype does.
    unsized.sort(key=lambda t: shapes.specs[t].elements is not None)
    return shapes.reasons[unsized[0]] if unsized else f"the cost of {node.label} depends on the data"
