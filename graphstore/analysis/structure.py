"""What holds for a graph at every size. It is worked out once, however many sizes the graph is costed at."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphstore.fusions import kind_of
from graphstore.ir.graph import Graph, Node
from graphstore.ir.topology import Topology, topology_of
from graphstore.ops.registry import Rule, traits_of
from graphstore.ops.training import GRADIENT_NODES

_T = TypeVar("_T")
Ids = NDArray[np.int32]
# Stands for None among ids.
NO_ID = -1
_wiring_of = attrgetter("inputs", "outputs", "costed_as", "kernel", "parent", "branch", "bodies")
_OF_WIRING = ("stored", "inputs", "outputs", "reads", "writes", "readers", "read_counts", "steps")


def ids_of(values: Sequence[int | None]) -> Ids:
    try:
        return np.fromiter(values, np.int32, len(values))
    except TypeError:
        return np.array([NO_ID if value is None else value for value in values], np.int32)


class Slots(NamedTuple):
    """The inputs, or the outputs, of all the nodes in one array."""

    tensor_ids: Ids
    # Where each node's slots begin, and where the last one's end.
    offsets: Ids

    @classmethod
    def of(cls, by_node: Sequence[Sequence[int | None]]) -> "Slots":
        counts = np.fromiter(map(len, by_node), np.int32, len(by_node))
        offsets = np.zeros(len(by_node) + 1, np.int32)
        counts.cumsum(out=offsets[1:])
        return cls(ids_of(list(chain.from_iterable(by_node))), offsets)

    def filled(self) -> tuple[Ids, Ids, Ids]:
        """The tensor, the node and the number of each slot that is not skipped."""
        node_ids = np.arange(len(self.offsets) - 1, dtype=np.int32).repeat(self.offsets[1:] - self.offsets[:-1])
        slots = np.arange(len(node_ids), dtype=np.int32) - self.offsets[node_ids]
        is_filled = self.tensor_ids != NO_ID
        if is_filled.all():
            return self.tensor_ids, node_ids, slots
        return self.tensor_ids[is_filled], node_ids[is_filled], slots[is_filled]


def _kind_of_gradient(node: Node) -> str | None:
    forward = node.attributes.get("forward")
    rule = traits_of(str(forward.get("operator")) if isinstance(forward, dict) else "")
    return kind_of(rule.op, rule.family)


def _is_wired_alike(graph: Graph, other: Graph) -> bool:
    return (
        (graph.inputs, graph.outputs) == (other.inputs, other.outputs)
        and list(map(_wiring_of, graph.nodes)) == list(map(_wiring_of, other.nodes))
        and [tensor.is_stored for tensor in graph.tensors] == [tensor.is_stored for tensor in other.tensors]
    )


class Structure:
    """The graph must not change while this is in use."""

    def __init__(self, graph: Graph, earlier: "Structure | None" = None) -> None:
        """If `earlier` is of a graph that is wired alike, as after a change of types, the wiring is taken from it."""
        self.graph = graph
        if earlier and _is_wired_alike(graph, earlier.graph):
            self.topology: Topology = earlier.topology
            vars(self).update({name: vars(earlier)[name] for name in _OF_WIRING if name in vars(earlier)})
        else:
            self.topology = topology_of(graph)
        operators = [node.costed_as for node in graph.nodes]
        self._rule_of = {operator: traits_of(operator) for operator in set(operators)}
        # By node id.
        self.rules = list(map(self._rule_of.__getitem__, operators))
        self._results: dict[object, tuple[object, Any]] = {}

    def describes(self, graph: Graph) -> bool:
        return graph.nodes is self.graph.nodes and graph.tensors is self.graph.tensors

    def once(self, work: Callable[..., _T], *arguments: Any, key: object = None) -> _T:
        """`work(self, *arguments)`, or its last result if `key`, which is all that it depends on, is the same."""
        if work not in self._results or self._results[work][0] != key:
            self._results[work] = key, work(self, *arguments)
        return self._results[work][1]

    def nodes_that(self, has_trait: Callable[[Rule], object]) -> list[int]:
        """In order."""
        operators = {operator for operator, rule in self._rule_of.items() if has_trait(rule)}
        nodes = self.graph.nodes
        return [n for n in self.topology.order if nodes[n].costed_as in operators] if operators else []

    @cached_property
    def stored(self) -> list[int]:
        return [tensor_id for tensor_id, tensor in enumerate(self.graph.tensors) if tensor.is_stored]

    @cached_property
    def inputs(self) -> Slots:
        return Slots.of([node.inputs for node in self.graph.nodes])

    @cached_property
    def outputs(self) -> Slots:
        return Slots.of([node.outputs for node in self.graph.nodes])

    @cached_property
    def reads(self) -> tuple[Ids, Ids, Ids]:
        """The tensor, the node and the slot of each read. One that passes into or out of a body has no slot."""
        implicit = [(t, node_id, NO_ID) for node_id, tensors in self.topology.implicit_reads.items() for t in tensors]
        if not implicit:
            return self.inputs.filled()
        tensor_ids, node_ids, slots = np.hstack([self.inputs.filled(), np.array(implicit, np.int32).T])
        return tensor_ids, node_ids, slots

    @cached_property
    def writes(self) -> tuple[Ids, Ids, Ids]:
        return self.outputs.filled()

    @cached_property
    def readers(self) -> list[list[int]]:
        """By tensor id, in order: the nodes that read its data, and not only its shape."""
        readers: list[list[int]] = [[] for _ in self.graph.tensors]
        for node_id in self.topology.order:
            if not self.rules[node_id].traits.reads_only_shape:
                for tensor_id in set(self.topology.reads[node_id]):
                    readers[tensor_id].append(node_id)
        return readers

    @cached_property
    def kinds(self) -> list[str | None]:
        """By node id: what it is to a fuser. A gradient is of its operator's kind."""
        kinds = {operator: kind_of(rule.op, rule.family) for operator, rule in self._rule_of.items()}
        return [
            _kind_of_gradient(node)
            if node.costed_as in GRADIENT_NODES
            else None
            if node.bodies
            else kinds[node.costed_as]
            for node in self.graph.nodes
        ]

    @cached_property
    def read_counts(self) -> Ids:
        """By tensor id."""
        return np.bincount(self.reads[0], minlength=len(self.graph.tensors)).astype(np.int32)

    @cached_property
    def steps(self) -> Ids:
        """Each node's place in the order."""
        steps = np.empty(len(self.graph.nodes), np.int32)
        steps[ids_of(self.topology.order)] = np.arange(len(steps))
        return steps
