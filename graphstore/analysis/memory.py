"""Peak activation memory: each buffer lives from the step that writes it to the last that reads it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphstore.analysis.entry_points import by_entry_point
from graphstore.analysis.results import Lifetimes, Shapes
from graphstore.analysis.structure import NO_ID, Ids, Structure, ids_of
from graphstore.ir.graph import IN_PLACE, VIEW, Graph, Node, Role
from graphstore.ir.topology import Topology
from graphstore.ops.attention import PAST_OPERANDS, UPDATES_CACHE
from graphstore.ops.registry import NodeCost, Rule, is_view, traits_of
from graphstore.ops.training import REPEAT_NODE

_LIVE_ROLES = frozenset(["input", "activation", "cache"])
_SHARING_ATTRIBUTES = frozenset([VIEW, IN_PLACE, UPDATES_CACHE])


def assign_buffers(structure: Structure, shapes: Shapes, roles: list[Role], costs: list[NodeCost]) -> list[int | None]:
    """For each tensor, the one whose memory it lives in; None if it takes no activation memory."""
    graph, topology = structure.graph, structure.topology
    buffers: list[int | None] = [None] * len(roles)
    for tensor_id in graph.inputs:
        buffers[tensor_id] = tensor_id
    for node, cost in zip(graph.nodes, costs):
        for output in node.outputs:
            if output is not None and roles[output] in _LIVE_ROLES and cost.executions != 0:
                buffers[output] = output
    sharing = _Sharing(structure, shapes, costs, buffers)
    for node_id in topology.order:
        node, rule = graph.nodes[node_id], structure.rules[node_id]
        may_share = (
            rule.traits.is_view
            or rule.traits.is_in_place
            or node.bodies
            or not _SHARING_ATTRIBUTES.isdisjoint(node.attributes)
        )
        if may_share and costs[node_id].executions != 0:
            sharing.visit(node_id)
    for formal in topology.arguments:
        buffers[formal] = sharing.buffer_of(formal)
    return [sharing.grown.get(buffer, buffer) for buffer in buffers] if sharing.grown else buffers


class _Sharing:
    def __init__(self, structure: Structure, shapes: Shapes, costs: list[NodeCost], buffers: list[int | None]) -> None:
        self.structure, self.shapes, self.costs, self.buffers = structure, shapes, costs, buffers
        # A cache that grows in place lies in its longer self from the start.
        self.grown: dict[int | None, int | None] = {}

    def buffer_of(self, tensor_id: int) -> int | None:
        """A body's input is its argument, or a slice of it."""
        arguments = self.structure.topology.arguments
        for _ in range(len(arguments)):
            if tensor_id not in arguments:
                break
            tensor_id = arguments[tensor_id]
        return self.buffers[tensor_id]

    def share(self, source: int | None, result: int | None) -> None:
        if source is not None and result is not None and self.buffers[result] is not None:
            self.buffers[result] = self.buffer_of(source)

    def grow(self, past: int | None, present: int | None) -> None:
        if past is not None and present is not None and self.buffer_of(past) in self.structure.graph.inputs:
            self.grown[self.buffer_of(past)] = self.buffers[present]

    def visit(self, node_id: int) -> None:
        graph, rule = self.structure.graph, self.structure.rules[node_id]
        node = graph.nodes[node_id]
        if node.bodies:
            for output, result in _body_results(graph, self.structure.topology, node_id, node, self.costs):
                is_same = self.shapes.specs[output].bytes == self.shapes.specs[result].bytes
                if is_same and (self.buffer_of(result) is not None or node.costed_as == REPEAT_NODE):
                    self.buffers[output] = self.buffer_of(result)
        elif node.attributes.get(UPDATES_CACHE):
            pasts = [t for t, name in zip(node.inputs, rule.signature.operands) if name in PAST_OPERANDS]
            for past, present in zip(pasts, node.outputs[1:]):
                self.grow(past, present)
        elif node.inputs and node.outputs:
            self.alias(node, rule)

    def alias(self, node: Node, rule: Rule) -> None:
        if not is_view(node):
            pairs = list(zip(node.inputs, node.outputs))
            for source, result in pairs if rule.family == "communication" else pairs[:1]:
                (self.grow if rule.op == "Concat" else self.share)(source, result)
            return
        has_parts = rule.traits.splits or VIEW in node.attributes
        for result in node.outputs if has_parts else node.outputs[:1]:
            self.share(node.inputs[0], result)
        # At inference a dropout's mask is made only if something reads it.
        for mask in () if has_parts else node.outputs[1:]:
            if mask is not None and not self.structure.read_counts[mask] and mask not in self.structure.graph.outputs:
                self.buffers[mask] = None


def _body_results(
    graph: Graph, topology: Topology, node_id: int, node: Node, costs: list[NodeCost]
) -> list[tuple[int, int]]:
    """The outputs that are a body's results themselves: an `If`'s, and a loop's final state."""
    pairs: list[tuple[int | None, int]] = []
    results_of = traits_of(node.costed_as).inference.body_results
    for branch, body in (node.bodies or {}).items():
        if results_of and all(costs[member].executions != 0 for member in topology.scopes.get((node_id, branch), ())):
            pairs += zip(node.outputs, results_of(node, body))
    return [(output, result) for output, result in pairs if output is not None]


def lifetimes_of(
    structure: Structure, buffers: list[int | None], starts: Ids | None = None, ends: Ids | None = None
) -> Lifetimes:
    """A node holds its operands from its step in `starts` to that in `ends`, by default its own; with NO_ID, none."""
    graph, owners = structure.graph, ids_of(buffers)
    starts = structure.steps if starts is None else starts
    ends = starts if ends is None else ends
    last_step = max(len(graph.nodes) - 1, 0)
    # The spare element at the end is that of NO_ID.
    first, last = np.full(len(buffers) + 1, last_step, np.int32), np.full(len(buffers) + 1, NO_ID, np.int32)
    given = owners[graph.inputs]
    first[given] = last[given] = 0
    for tensor_ids, node_ids, _ in (structure.reads, structure.writes):
        touched = np.where(starts[node_ids] == NO_ID, NO_ID, owners[tensor_ids])
        np.minimum.at(first, touched, starts[node_ids])
        np.maximum.at(last, touched, ends[node_ids])
    live = (last[:NO_ID] >= 0).nonzero()[0].astype(np.int32)
    start, returned = 0, by_entry_point(graph, graph.outputs)
    for name, inputs in by_entry_point(graph, graph.inputs).items():
        if name is not None:  # signatures are called one after another
            given, outputs = owners[inputs], owners[returned.get(name, [])]
            end = int(last[np.concatenate([given, outputs])].max(initial=start))
            first[given], last[given], last[outputs] = start, np.maximum(last[given], start), end
            start = min(end + 1, last_step)
    last[owners[returned.get(None, [])]] = last_step
    return Lifetimes(live, first[live], last[live])


def live_bytes(shapes: Shapes, lifetimes: Lifetimes) -> NDArray[Any] | None:
    """By step, with two spare ones at the end. None if a size is not known."""
    specs = shapes.specs
    sizes: list[Any] = [specs[tensor_id].bytes for tensor_id in lifetimes]
    if None in sizes:
        return None
    kind = np.int64 if sum(sizes) < 2**62 else object
    amounts = np.array(sizes, kind)
    del sizes
    change = np.zeros(len(shapes.ops) + 2, kind)
    np.add.at(change, lifetimes.first, amounts)
    np.subtract.at(change[1:], lifetimes.last, amounts)
    return change.cumsum(out=change)
