"""Partitions a graph into kernels, by the patterns of graphstore/fusions.py.

A kernel runs where its last node stood, and nodes join only if all that depends on them runs later. So kernels cannot
wait on each other in a cycle. Nor do they join if holding their operands at once would raise the peak.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import heapify, heappop, heappush

import numpy as np

from graphstore.analysis.attention import WrittenOut, written_out_attention
from graphstore.analysis.kernels import Dataflow, number_kernels
from graphstore.analysis.memory import lifetimes_of
from graphstore.analysis.structure import NO_ID
from graphstore.errors import NotApplicableError
from graphstore.fusions import EPILOGUES, steps_of
from graphstore.ir.graph import Graph, changed
from graphstore.ops.training import SAVE_NODE
from graphstore.rewrites.draft import Draft

# Of a mask, a written-out normalisation or an epilogue. A longer chain is joined pair by pair.
_MAX_REGION_NODES = 64
# From a normalisation's input to its first reduction: a cast and a square, say.
_MAX_STEPS_TO_REDUCTION = 3
_MAX_REDUCTIONS = 2


def fuse(draft: Draft) -> Graph:
    if not draft.nodes:
        raise NotApplicableError("it has no nodes to fuse")
    fuser = _Fuser(draft)
    for found in written_out_attention(draft.analysis.structure, draft.is_folded):
        fuser.join_attention(found)
    for node_id in fuser.nodes_of(steps_of("normalisation")[0]):
        fuser.join_normalisation(node_id)
    for node_id in fuser.flow.working:
        fuser.join_own_epilogue(node_id)
    # Chains form first, so that a contraction takes a residual add and all that follows it.
    for pattern in ("element-wise", *EPILOGUES, "residual norm", "transposed product", "padded convolution"):
        fuser.join_pairs(pattern)
    fuser.join_pairs("rearrangement")
    for node_id in fuser.flow.working:
        if draft.nodes[node_id].costed_as == SAVE_NODE and (writers := fuser.writers(node_id)):
            fuser.join([node_id, *writers], None)
    kernels = number_kernels(draft.analysis.structure, {n: kernel.step for n, kernel in fuser.kernels.items()})
    draft.nodes = [changed(node, kernel=kernel) for node, kernel in zip(draft.nodes, kernels)]
    return draft.finish()


@dataclass(slots=True, eq=False)
class _Kernel:
    members: list[int]
    # The place of its last node in the graph's order.
    step: int
    kind: str | None
    # Tensors that it writes and others may read, and buffers that it touches and others may.
    outputs: set[int]
    buffers: set[int]
    # Nodes outside it that need its results or their shapes.
    dependents: set[int]


class _Fuser:
    def __init__(self, draft: Draft) -> None:
        self.draft, topology = draft, draft.topology
        structure = draft.analysis.structure
        self.flow = flow = Dataflow(structure, draft.is_folded, draft.specs)
        self.steps = structure.steps.tolist()
        self.kinds = {n: structure.kinds[n] for n in flow.working}
        self.sources = {n: {flow.roots[t] for t in topology.reads[n]} - flow.fixed for n in flow.working}
        self.kernels = {
            n: _Kernel([n], self.steps[n], self.kinds[n], set(draft.results(n)), set(), set()) for n in flow.working
        }
        behind: dict[int, frozenset[int]] = {}
        for node_id in topology.order:
            needed = frozenset().union(*[behind.get(t, ()) for t in topology.reads[node_id]])
            if node_id in self.kernels:
                for earlier in needed:
                    self.kernels[earlier].dependents.add(node_id)
                needed = frozenset([node_id])
            behind.update(dict.fromkeys(draft.results(node_id), needed))
        self.memory = _Memory(draft, flow, self.kernels)

    def nodes_of(self, kinds: frozenset[str]) -> list[int]:
        return [node_id for node_id, kind in self.kinds.items() if kind in kinds]

    def is_alone(self, node_id: int) -> bool:
        return len(self.kernels[node_id].members) == 1

    def readers(self, node_id: int) -> list[int]:
        return [reader for t in self.draft.results(node_id) for reader in self.flow.readers.get(t, ())]

    def reader_count(self, tensor_id: int) -> int:
        """Whoever takes the model's outputs is one."""
        return len(self.flow.readers.get(tensor_id, ())) + (1 if tensor_id in self.flow.results else 0)

    def writers(self, node_id: int) -> list[int]:
        producers = map(self.draft.topology.producers.__getitem__, self.sources[node_id])
        return [producer for producer in producers if producer in self.kernels]

    def elements(self, node_id: int) -> int:
        return sum(self.draft.specs[t].elements or 0 for t in self.draft.results(node_id))

    def join(self, node_ids: Iterable[int], kind: str | None) -> bool:
        *earlier, last = sorted({self.kernels[node_id] for node_id in node_ids}, key=lambda kernel: kernel.step)
        joined, nodes = {*earlier, last}, self.draft.nodes
        # A kernel lies in one body and one phase: a gradient is held until the update, and is no part of it.
        firsts = [nodes[kernel.members[0]] for kernel in joined]
        if not earlier or len({(node.parent, node.branch, node.phase) for node in firsts}) > 1:
            return False
        outside = {n for kernel in earlier for n in kernel.dependents if self.kernels[n] not in joined}
        if any(self.kernels[n].step < last.step for n in outside) or not self.memory.delay(earlier, last.step):
            return False
        for kernel in earlier:
            last.members += kernel.members
            last.buffers |= {buffer for buffer in kernel.buffers if self.memory.is_held(buffer)}
            self.kernels.update(dict.fromkeys(kernel.members, last))
        for tensor_id in (t for kernel in earlier for t in kernel.outputs):
            readers = self.flow.readers.get(tensor_id, ())
            if tensor_id in self.flow.results or any(self.kernels[reader] is not last for reader in readers):
                last.outputs.add(tensor_id)
        last.dependents |= outside
        last.kind = kind
        return True

    def grow(self, given: set[int], admits: Callable[[int, list[int]], bool], is_shared: bool = False) -> list[int]:
        """The most nodes that compute one tensor from the `given` ones alone. `is_shared` lets others read those."""
        readers, inside = self.flow.readers, set(given)
        # How many readers of each tensor are still outside.
        unread = {t: self.reader_count(t) for t in given if not is_shared}
        unread = {t: count for t, count in unread.items() if count}
        waiting = [(self.steps[n], n) for t in given for n in readers.get(t, ())]
        heapify(waiting)
        taken: list[int] = []
        size, best = max((self.draft.specs[t].elements or 0 for t in unread or given), default=0), 0
        while waiting and len(taken) < _MAX_REGION_NODES:
            _, node_id = heappop(waiting)
            if node_id in taken[-1:] or not self.is_alone(node_id) or not self.sources[node_id] <= inside:
                continue
            if self.elements(node_id) > size or not admits(node_id, taken):
                continue
            taken.append(node_id)
            for tensor_id in self.sources[node_id] & unread.keys():
                unread[tensor_id] -= 1
                if not unread[tensor_id]:
                    del unread[tensor_id]
            for tensor_id in self.draft.results(node_id):
                inside.add(tensor_id)
                if count := self.reader_count(tensor_id):
                    unread[tensor_id] = count
                for reader in readers.get(tensor_id, ()):
                    heappush(waiting, (self.steps[reader], reader))
            if len(unread) <= 1 and (not is_shared or self.elements(node_id) == size):
                best = len(taken)
        return taken[:best]

    def private_producers(self, members: set[int], starts: Iterable[int], admits: Callable[[int], bool]) -> set[int]:
        """What feeds `starts` and is read by nothing outside `members`. It ends at a product."""
        found: set[int] = set()
        waiting = [(-self.steps[writer], writer) for node_id in starts for writer in self.writers(node_id)]
        heapify(waiting)
        while waiting and len(found) < _MAX_REGION_NODES:
            _, node_id = heappop(waiting)
            is_private = all(reader in members or reader in found for reader in self.readers(node_id))
            if node_id in members or node_id in found or not self.is_alone(node_id) or not admits(node_id):
                continue
            if is_private and self.flow.results.isdisjoint(self.draft.results(node_id)):
                found.add(node_id)
                for writer in self.writers(node_id) if self.kinds[node_id] != "product" else ():
                    heappush(waiting, (-self.steps[writer], writer))
        return found

    def join_attention(self, found: WrittenOut) -> None:
        products, between = steps_of("attention")[:2]
        members = {node_id for node_id in found.members if node_id in self.kernels}
        if not all(map(self.is_alone, members)):
            return
        # Also a mask, and a second product that adds to the scores.
        starts = members - {found.scoring, found.mixing}
        members |= self.private_producers(members, starts, lambda n: self.kinds[n] in products | between)

        def is_rearrangement(node_id: int) -> bool:
            if self.kinds[node_id] != "map":
                return self.kinds[node_id] in between - {"quantize"}
            operands = [t for t in self.draft.topology.reads[node_id] if t in self.flow.fixed]
            return len(self.sources[node_id]) == 1 and all(self.draft.specs[t].elements == 1 for t in operands)

        ends = [n for n in members if self.kinds[n] in products]
        before = self.private_producers(members, ends, is_rearrangement)
        if self.join(members | before, None) or self.join(members, None):
            kinds = frozenset(["map", "transpose"])
            after = self.grow(self.kernels[found.softmax].outputs, lambda n, taken: self.kinds[n] in kinds)
            self.join([found.softmax, *after], None)

    def join_normalisation(self, reduction: int) -> None:
        path, kinds = [reduction], steps_of("normalisation")[1] | {"quantize"}

        def admits(node_id: int, taken: list[int]) -> bool:
            reductions = [self.kinds[member] for member in taken].count("reduction")
            if self.kinds[node_id] not in kinds:
                return False
            if self.kinds[node_id] == "reduction" and reductions == _MAX_REDUCTIONS:
                return False
            return node_id in path or self.sources[node_id] != self.sources[path[-1]]

        while self.is_alone(path[-1]) and len(self.sources[path[-1]]) == 1 and len(path) <= _MAX_STEPS_TO_REDUCTION:
            members = self.grow(self.sources[path[-1]], admits, is_shared=True)
            if reduction in members[:-1]:
                self.join(members, "norm")
                return
            writers = [n for n in self.writers(path[-1]) if self.kinds[n] == "map"]
            if not writers:
                return
            path += writers

    def join_own_epilogue(self, node_id: int) -> None:
        """What needs no other result: a bias, a folded normalisation, an activation however it is spelled."""
        kernel = self.kernels[node_id]
        if self.steps[node_id] != kernel.step or self.kinds[node_id] == "quantize":
            return
        if self.draft.nodes[node_id].bodies or not self.draft.rule(node_id).traits.is_pure:
            return
        takers = [steps_of(name) for name in (*EPILOGUES, "element-wise")]
        kinds = next((steps[1] for steps in takers if kernel.kind in steps[0]), frozenset(["quantize"]))

        def admits(member: int, taken: list[int]) -> bool:
            return self.kinds[member] in kinds and all(self.kinds[n] != "quantize" for n in self.writers(member))

        if members := self.grow(kernel.outputs, admits):
            self.join([node_id, *members], kernel.kind)

    def join_pairs(self, pattern: str) -> None:
        """Each kernel of the first kind joins the one kernel that reads it. The latest go first."""
        firsts, seconds = steps_of(pattern)
        for node_id in reversed(self.flow.working):
            kernel = self.kernels[node_id]
            if kernel.kind not in firsts or kernel.step != self.steps[node_id]:
                continue
            readers = {self.kernels[n] for t in kernel.outputs for n in self.flow.readers.get(t, ())} - {kernel}
            # Quantising ends a kernel: what comes after it is another integer operator.
            if len(readers) != 1 or self.kinds[node_id] == "quantize" or kernel.outputs & self.flow.results:
                continue
            (reader,) = readers
            if reader.kind not in seconds:
                continue
            if pattern not in EPILOGUES:
                self.join([node_id, reader.members[0]], kernel.kind if reader.kind == "quantize" else reader.kind)
            elif self.elements(self.draft.topology.order[reader.step]) <= self.elements(node_id):
                self.join([node_id, reader.members[0]], kernel.kind)


class _Memory:
    """The bytes that are live at each step, as kernels form."""

    def __init__(self, draft: Draft, flow: Dataflow, kernels: dict[int, _Kernel]) -> None:
        costs, end = draft.analysis.costs, len(draft.nodes)
        self.limit = costs.totals["peak_activation_bytes"]
        self.spans: dict[int, tuple[int, int]] = {}
        if self.limit is None:
            return
        # Inputs begin before the first step and outputs end after the last, so that neither is ever inside a kernel.
        structure, buffers = draft.analysis.structure, flow.buffers(costs.buffers)
        steps = np.full(end, NO_ID, np.int32)
        steps[flow.working] = structure.steps[flow.working]
        given, returned = ({b for t in ends if (b := buffers[t]) is not None} for ends in (draft.inputs, draft.outputs))
        for buffer, (first, last) in lifetimes_of(structure, buffers, steps).items():
            self.spans[buffer] = -1 if buffer in given else first, end if buffer in returned else last
        for node_id, kernel in kernels.items():
            operands = (buffers[t] for t in (*draft.topology.reads[node_id], *draft.results(node_id)))
            kernel.buffers.update(buffer for buffer in operands if buffer is not None)
        self.sizes = {buffer: draft.specs[buffer].bytes or 0 for buffer in self.spans}
        change = np.zeros(end + 3, np.int64 if sum(self.sizes.values()) < 2**62 else object)
        for buffer, (first, last) in self.spans.items():
            change[first + 1] += self.sizes[buffer]
            change[last + 2] -= self.sizes[buffer]
        # Shifted by one, for the step before the first.
        self.live = np.cumsum(change)

    def is_held(self, buffer: int) -> bool:
        return buffer in self.spans

    def delay(self, kernels: list[_Kernel], step: int) -> bool:
        """Moves the kernels to a later step, unless that would raise the peak."""
        if self.limit is None:
            return True
        start, moved = kernels[0].step, {kernel.step for kernel in kernels}
        change = np.zeros(step - start + 2, self.live.dtype)
        spans = {}
        for buffer in {b for kernel in kernels for b in kernel.buffers if b in self.spans}:
            (first, last), size = self.spans[buffer], self.sizes[buffer]
            change[max(first - start, 0)] -= size
            change[min(last, step) - start + 1] += size
            spans[buffer] = since, until = step if first in moved else first, max(last, step)
            if since != until or first == last:
                change[max(since - start, 0)] += size
                change[-1] -= size
        live = self.live[start + 1 : step + 2] + np.cumsum(change[:-1])
        if live.max() > self.limit:
            return False
        self.live[start + 1 : step + 2] = live
        for buffer, (since, until) in spans.items():
            if since != until or self.spans[buffer][0] == self.spans[buffer][1]:
                self.spans[buffer] = since, until
            else:
                del self.spans[buffer]
        return True
