"""The traffic and memory of a graph that runs as kernels. A tensor inside a kernel takes neither."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from graphstore.analysis.memory import lifetimes_of
from graphstore.analysis.results import Lifetimes, Shapes
from graphstore.analysis.structure import NO_ID, Structure, ids_of
from graphstore.ir.graph import Graph, Role
from graphstore.ir.spec import Spec, spec_of, with_bytes
from graphstore.metrics import exact_sum
from graphstore.ops.evaluation import estimate, shared_op, slot_traffic
from graphstore.ops.registry import NodeCost, Op, is_view

_IN_PLACE_KINDS = ("map", "quantize")


class Dataflow:
    """Which nodes do work at run time, and what passes between them once views are seen through.

    A kernel converts its operands as it reads them, so a dequantised tensor is a view of its integers.
    """

    def __init__(self, structure: Structure, is_folded: list[bool], specs: Sequence[Spec]) -> None:
        graph = structure.graph
        self._structure, self._specs = structure, specs
        # In order: the nodes that are neither folded nor views.
        self.working: list[int] = []
        # By tensor id: the tensor that it is a view of, or itself.
        self.roots = roots = list(range(len(graph.tensors)))
        self.fixed = set(structure.stored)
        self.readers: dict[int, list[int]] = defaultdict(list)
        self.dequantized: set[int] = set()
        # In order: the folded nodes that widen stored data, or pass on what was widened.
        self.widening: list[int] = []
        self._widened: set[int | None] = set()
        for node_id in structure.topology.order:
            node, rule = graph.nodes[node_id], structure.rules[node_id]
            source = node.inputs[0] if node.inputs else None
            results = [t for t in node.outputs if t is not None]
            if is_folded[node_id]:
                self.fixed.update(results)
                if (
                    rule.traits.carries_weight
                    and (rule.traits.is_cast or rule.traits.dequantizes or source in self._widened)
                    and results
                ):
                    self.widening.append(node_id)
                    self._widened.add(results[0])
            elif source is not None and (is_view(node) or self._is_conversion_on_read(node_id, source, results)):
                for tensor_id in results:
                    roots[tensor_id] = roots[source]
                if rule.traits.dequantizes or (source in self.dequantized and not rule.traits.quantizes):
                    self.dequantized.update(results)
            elif not rule.traits.is_source:
                self.working.append(node_id)
                for root in {roots[t] for t in structure.topology.reads[node_id]}:
                    self.readers[root].append(node_id)
        self.results = {roots[t] for t in graph.outputs}

    def _is_conversion_on_read(self, node_id: int, source: int, results: list[int]) -> bool:
        structure, specs, rule = self._structure, self._specs, self._structure.rules[node_id]
        if len(results) != 1 or not (rule.traits.quantizes or rule.traits.dequantizes):
            return False
        if rule.traits.quantizes:  # only reshaped since it was dequantised
            return source in self.dequantized and specs[self.roots[source]].dtype == specs[results[0]].dtype
        shown = list(results)
        for tensor_id in shown:
            for reader in structure.readers[tensor_id]:
                node = structure.graph.nodes[reader]
                if node.bodies or (not structure.rules[reader].traits.is_pure and not structure.rules[reader].layers):
                    return False
                shown += [t for t in node.outputs if t is not None] if is_view(node) else []
        return not rule.weights.unpacked and set(shown).isdisjoint(structure.graph.outputs)

    def as_stored(self, specs: Sequence[Spec], roles: list[Role]) -> dict[int | None, Spec]:
        """The tensors that kernels read in a narrower type than the graph gives them."""
        stored: dict[int | None, Spec] = {
            t: spec_of(specs[self.roots[t]].dtype, specs[t].shape) for t in self.dequantized
        }
        for node in map(self._structure.graph.nodes.__getitem__, self.widening):
            source, result = node.inputs[0], node.outputs[0]
            if source is None or result is None or not (roles[source] == "weight" or source in stored):
                continue
            held, wide = stored.get(source, specs[source]), specs[result]
            scales = [specs[t].bytes or 0 for t in node.inputs[1:] if t is not None and roles[t] == "quantization"]
            if 0 < (size := (held.bytes or 0) + sum(scales)) < (wide.bytes or 0):
                stored[result] = with_bytes(spec_of(held.dtype, wide.shape), size)
        return stored

    def buffers(self, buffers: list[int | None]) -> list[int | None]:
        """What is folded takes no memory, and a view lies in its root."""
        return [None if t in self.fixed else buffers[root] for t, root in enumerate(self.roots)]


def is_fused(graph: Graph) -> bool:
    return bool(graph.nodes) and graph.nodes[0].kernel is not None


def number_kernels(structure: Structure, working_steps: Mapping[int, int]) -> list[int]:
    """Each node's kernel, from the step at which each working node runs. Any other goes with its first reader."""
    nodes, topology, steps = structure.graph.nodes, structure.topology, dict(working_steps)
    in_scope = defaultdict(list)
    for step in sorted(set(steps.values())):
        node = nodes[topology.order[step]]
        in_scope[node.parent, node.branch].append(step)
    # The earliest that each node could run, for one that nothing reads.
    ready: dict[int | None, int] = {None: -1}
    for node_id in topology.order:
        if node_id in steps:
            ready[node_id] = steps[node_id]
        else:
            ready[node_id] = max([ready[topology.producers[t]] for t in topology.reads[node_id]], default=-1)
    wanted: dict[int | None, int] = {}
    for own_step, node_id in reversed(list(enumerate(topology.order))):
        if node_id not in steps:
            node = nodes[node_id]
            kernels = in_scope[node.parent, node.branch]
            due = min([wanted[t] for t in node.outputs if t in wanted], default=None)
            place = bisect_left(kernels, ready[node_id]) if due is None else bisect_right(kernels, due) - 1
            fits = 0 <= place < len(kernels) and kernels[place] >= ready[node_id]
            # Where no kernel of its own body lies between its inputs and its readers, it makes one.
            steps[node_id] = kernels[place] if fits else own_step
        for tensor_id in topology.reads[node_id]:
            wanted[tensor_id] = min(wanted.get(tensor_id, steps[node_id]), steps[node_id])
    numbers = {step: number for number, step in enumerate(sorted(set(steps.values())))}
    return [numbers[steps[node_id]] for node_id in range(len(nodes))]


def kernel_costs(
    structure: Structure, shapes: Shapes, flow: Dataflow, roles: list[Role], costs: list[NodeCost]
) -> None:
    """Leaves each node the bytes that it moves in or out of its kernel."""
    working, traffic = set(flow.working), _Traffic(structure, shapes, flow, roles)
    for node_id, cost in enumerate(costs):
        if node_id not in working and node_id not in shapes.failures:
            costs[node_id] = _with_traffic(cost, 0, 0, cost.dtype)
    for node_id in flow.working:
        cost = costs[node_id]
        is_known = cost.executions and cost.family != "unknown" and node_id not in shapes.failures
        if is_known:
            costs[node_id] = traffic.cost_of(node_id, cost)


class _Traffic:
    def __init__(self, structure: Structure, shapes: Shapes, flow: Dataflow, roles: list[Role]) -> None:
        self.nodes, self.producers = structure.graph.nodes, structure.topology.producers
        self.shapes, self.flow, self.stored = shapes, flow, flow.as_stored(shapes.specs, roles)
        self.quantizing = {self.nodes[n].kernel for n in structure.nodes_that(lambda rule: rule.traits.quantizes)}
        # What a kernel has read of a tensor so far, for its nodes share one read.
        self.fetched: dict[tuple[int | None, int], int] = {}

    def cost_of(self, node_id: int, cost: NodeCost) -> NodeCost:
        node, op = self.nodes[node_id], self.as_read(node_id, self.shapes.ops[node_id])
        reads, writes = slot_traffic(op)
        moved = (
            [self.read(node.kernel, t, size) for t, size in zip((*node.inputs, None), reads)],
            [self.written(node.kernel, t, size) for t, size in zip(node.outputs, writes)],
        )
        if isinstance(runs := self.shapes.runs.get(node_id), dict):
            moved = self.over_trips(node_id, runs, moved[0], 0), self.over_trips(node_id, runs, moved[1], 1)
        dtype = cost.dtype
        if op is not self.shapes.ops[node_id]:
            integers = [self.stored[t].dtype for t in node.inputs if t in self.flow.dequantized]
            dtype = (
                estimate(op).dtype if cost.macs or not integers or node.kernel not in self.quantizing else integers[0]
            )
        return _with_traffic(cost, exact_sum(moved[0]), exact_sum(moved[1]), dtype)

    def as_read(self, node_id: int, op: Op) -> Op:
        slots = self.nodes[node_id].inputs
        if not self.stored or self.stored.keys().isdisjoint(slots):
            return op
        inputs = tuple([self.stored.get(t, spec) for t, spec in zip(slots, op.inputs)])
        return shared_op(op.costed_as, op.attributes, inputs, op.outputs)

    def over_trips(self, node_id: int, runs: dict[Op, int], moved: list[int | None], side: int) -> list[int | None]:
        """Trips may differ in size, so a slot counts wholly or not at all."""
        slots = [slot for slot, size in enumerate(moved) if size != 0]
        sizes = [(slot_traffic(self.as_read(node_id, op))[side][slot], n) for op, n in runs.items() for slot in slots]
        return [None if size is None else size * trips for size, trips in sizes]

    def read(self, kernel: int | None, tensor_id: int | None, size: int | None) -> int | None:
        if tensor_id is None:
            return size
        root = self.flow.roots[tensor_id]
        producer = self.producers[root]
        if (
            producer is not None
            and root not in self.flow.fixed
            and self.nodes[producer].kernel == kernel
            and self.nodes[producer].inputs
        ):
            return 0
        if size is None:
            return None
        before, whole = self.fetched.get((kernel, root), 0), self.stored.get(root, self.shapes.specs[root]).bytes
        self.fetched[kernel, root] = after = max(before, size, min(before + size, whole or 0))
        return after - before

    def written(self, kernel: int | None, tensor_id: int | None, size: int | None) -> int | None:
        readers = () if tensor_id is None else self.flow.readers.get(tensor_id, ())
        is_inside = readers and all(self.nodes[reader].kernel == kernel for reader in readers)
        return 0 if is_inside and tensor_id not in self.flow.results else size


@lru_cache(maxsize=16_384)
def _with_traffic(cost: NodeCost, read: int | None, written: int | None, dtype: str | None) -> NodeCost:
    reason = cost.unknown_reason if None in (cost.macs, cost.flops, read, written) else None
    return replace(cost, bytes_read=read, bytes_written=written, dtype=dtype, unknown_reason=reason)


class KernelMemory:
    """What stays in memory between kernels. A kernel holds all its operands at once."""

    def __init__(self, structure: Structure, flow: Dataflow, buffers: list[int | None]) -> None:
        graph, order = structure.graph, structure.topology.order
        self._structure, self._flow, self._buffers = structure, flow, flow.buffers(buffers)
        kernels = [graph.nodes[node_id].kernel for node_id in order]
        self._spans: dict[int | None, tuple[int, int]] = {}
        for step, kernel in enumerate(kernels):
            self._spans[kernel] = self._spans.get(kernel, (step,))[0], step
        steps = np.full((len(order), 2), NO_ID, np.int32)
        for node_id in flow.working:
            steps[node_id] = self._spans[graph.nodes[node_id].kernel]
        # An input that no kernel reads need never be there.
        ends = {self._buffers[t] for t in (*filter(flow.readers.get, graph.inputs), *graph.outputs)}
        unread = {
            self._buffers[t]
            for n in flow.working
            for t in graph.nodes[n].outputs
            if t is not None and not flow.readers.get(t)
        }
        self._lifetimes = {
            buffer: (first, last)
            for buffer, (first, last) in lifetimes_of(structure, self._buffers, steps[:, 0], steps[:, 1]).items()
            if kernels[first] != kernels[last] or buffer in ends or buffer in unread
        }
        self._pointwise = self._pointwise_kernels()

    def _pointwise_kernels(self) -> dict[int | None, list[int]]:
        """Each with the buffers that it touches."""
        structure, touched, mixed = self._structure, defaultdict[int | None, list[int]](list), set()
        for node_id in self._flow.working:
            node = structure.graph.nodes[node_id]
            if structure.kinds[node_id] not in _IN_PLACE_KINDS:
                mixed.add(node.kernel)
            elif node.kernel not in mixed:
                operands = (self._buffers[t] for t in structure.topology.reads[node_id] + node.outputs if t is not None)
                touched[node.kernel] += [b for b in operands if b is not None and b in self._lifetimes]
        return {kernel: list(dict.fromkeys(buffers)) for kernel, buffers in touched.items() if kernel not in mixed}

    def at(self, specs: Sequence[Spec], roles: list[Role]) -> tuple[list[int | None], Lifetimes]:
        """An element-wise kernel writes its result over an operand of the same size that nothing needs afterwards."""
        graph, lifetimes, reused = self._structure.graph, dict(self._lifetimes), dict[int, int]()
        given, returned = ({self._buffers[t] for t in ends} for ends in (graph.inputs, graph.outputs))
        for kernel, members in self._pointwise.items():
            first, last = self._spans[kernel]
            live = [reused.get(member, member) for member in members]
            made = [b for b in live if lifetimes[b][0] == first and b not in given]
            if not made or not specs[made[0]].bytes:
                continue
            result, size = made[0], (specs[made[0]].bytes, specs[made[0]].elements)
            spent = (b for b in live if lifetimes[b][1] == last and b not in made and b not in returned)
            free = next((b for b in spent if roles[b] != "cache" and (specs[b].bytes, specs[b].elements) == size), None)
            if free is not None:
                lifetimes[free] = lifetimes[free][0], lifetimes.pop(result)[1]
                reused[result] = free
                returned |= {free} if result in returned else set()
        owners = [None if buffer is None else reused.get(buffer, buffer) for buffer in self._buffers]
        crossing = self._structure.once(_crossing)
        buffers = [b if b in lifetimes and (b == t or t in crossing) else None for t, b in enumerate(owners)]
        first_steps, last_steps = (ids_of([span[end] for span in lifetimes.values()]) for end in (0, 1))
        return buffers, Lifetimes(ids_of(list(lifetimes)), first_steps, last_steps)


def _crossing(structure: Structure) -> set[int]:
    """The tensors that pass from one kernel to another, or in or out of the graph."""
    nodes, producers = structure.graph.nodes, structure.topology.producers
    crossing = set(structure.graph.inputs + structure.graph.outputs)
    for node, reads in zip(nodes, structure.topology.reads):
        crossing.update(t for t in reads if (p := producers[t]) is None or nodes[p].kernel != node.kernel)
    return crossing
