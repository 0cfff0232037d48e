"""A graph being rewritten, beside the analysis of the graph that it began as."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from graphstore.analysis.results import Analysis
from graphstore.errors import ModelError, did_you_mean
from graphstore.ir.dtypes import DTYPES, is_worth_keeping
from graphstore.ir.graph import IN_PLACE, NO_ATTRIBUTES, Body, Graph, Node, Tensor, attributes_of, changed
from graphstore.ir.spec import Shape, Spec, spec_of, with_bytes
from graphstore.ops.registry import Rule, is_in_place, is_view, nothing, traits_of

# Stands for a node's id, to insert before the first one.
START = -1


def is_float(spec: Spec) -> bool:
    return spec.dtype is not None and DTYPES[spec.dtype].kind == "float"


def is_quantized(dtype: str) -> bool:
    return DTYPES[dtype].kind != "float" or (DTYPES[dtype].block_bits or 0) < 16


class Draft:
    """Ids hold until `finish`. `nodes`, `tensors` and `specs` follow the changes; the rest is of the first graph."""

    def __init__(self, analysis: Analysis) -> None:
        graph, costs = analysis.graph, analysis.costs
        self.analysis, self.topology, self.ops = analysis, analysis.topology, analysis.shapes.ops
        self.roles, self.is_folded, self.cache = costs.roles, costs.is_folded, costs.cache
        self.nodes, self.specs = list(graph.nodes), list(analysis.shapes.specs)
        self.inputs, self.outputs = list(graph.inputs), list(graph.outputs)
        self.assumptions = list(graph.assumptions)
        # Roles follow from uses, which a rewrite changes.
        self.tensors = [
            changed(tensor, declared_role=role)
            if tensor.declared_role is None and (tensor.is_stored or role in ("weight", "buffer", "cache"))
            else tensor
            for tensor, role in zip(graph.tensors, self.roles)
        ]
        self._inserted: dict[int, list[Node]] = defaultdict(list)
        self._appended: list[Node] = []
        self._removed: set[int | None] = set()

    @cached_property
    def uses(self) -> dict[int, list[tuple[int, int]]]:
        """The (node, slot) that read each tensor's data or write over it, in order."""
        uses = defaultdict(list)
        nodes, rules = self.analysis.graph.nodes, self.analysis.structure.rules
        for node_id in self.topology.order:
            reads = rules[node_id].traffic.reads
            for slot, tensor_id in enumerate(nodes[node_id].inputs):
                if tensor_id is not None and (
                    not reads or reads.get(slot) is not nothing or is_in_place(nodes[node_id])
                ):
                    uses[tensor_id].append((node_id, slot))
        return uses

    def rule(self, node_id: int) -> Rule:
        return traits_of(self.nodes[node_id].costed_as)

    def kind(self, node_id: int) -> str | None:
        return self.analysis.structure.kinds[node_id]

    def is_view(self, node_id: int) -> bool:
        return is_view(self.nodes[node_id])

    def results(self, node_id: int) -> list[int]:
        return [tensor_id for tensor_id in self.nodes[node_id].outputs if tensor_id is not None]

    def operand(self, node_id: int, name: str) -> int | None:
        """The tensor that a node takes under a name of its signature."""
        return dict(zip(self.rule(node_id).signature.operands, self.nodes[node_id].inputs)).get(name)

    def producer(self, tensor_id: int | None) -> int | None:
        known = tensor_id is not None and tensor_id < len(self.topology.producers)
        return self.topology.producers[tensor_id] if known and tensor_id is not None else None

    def is_fixed(self, tensor_id: int) -> bool:
        """Whether it follows from stored data and sizes alone."""
        producer = self.producer(tensor_id)
        return self.tensors[tensor_id].is_stored if producer is None else self.is_folded[producer]

    def shape(self, tensor_id: int | None) -> Shape:
        return () if tensor_id is None else self.specs[tensor_id].shape or ()

    def dtype(self, tensor_id: int) -> str | None:
        return self.specs[tensor_id].dtype

    def views_of(self, tensor_id: int) -> Iterator[int]:
        """The tensor, and all that show its memory."""
        found = [tensor_id]
        for member in found:
            yield member
            for node_id, slot in self.uses[member]:
                if slot == 0 and self.is_view(node_id):
                    found += [t for t in self.results(node_id) if self.dtype(t) == self.dtype(tensor_id)]

    def written_into(self, node_id: int) -> int | None:
        """For a node that writes through a view: the tensor that later nodes read its result in."""
        whole = target = self.nodes[node_id].inputs[0] if IN_PLACE in self.nodes[node_id].attributes else None
        while (producer := self.producer(whole)) is not None and self.is_view(producer):
            whole = self.nodes[producer].inputs[0]
        return None if whole == target else whole

    def weight_behind(self, tensor_id: int | None) -> list[int]:
        """The tensors from this one back to the weight that it carries; empty if it carries none."""
        carried: list[int] = []
        while tensor_id is not None and tensor_id < len(self.roles):
            carried.append(tensor_id)
            if self.roles[tensor_id] == "weight":
                return carried
            producer = self.producer(tensor_id)
            if producer is None or not self.rule(producer).traits.carries_weight:
                break
            tensor_id = next(iter(self.nodes[producer].inputs), None)
        return []

    @cached_property
    def weights(self) -> list[int]:
        return [tensor_id for tensor_id, role in enumerate(self.roles) if role == "weight"]

    def weights_named(self, patterns: Iterable[str], flag: str) -> set[int]:
        """A pattern is whole parts of a weight's dotted name or its module's, with `*` for any text."""
        found: set[int] = set()
        for pattern in patterns:
            named = {t for t in self.weights if any(fnmatchcase(f".{n}.", f"*.{pattern}.*") for n in self._names(t))}
            if not named:
                parts = {part for t in self.weights for name in self._names(t) for part in (name, *name.split("."))}
                raise ModelError(f"{flag} {pattern} matches no module or weight.{did_you_mean(pattern, parts)}")
            found |= named
        return found

    def _names(self, weight: int) -> list[str]:
        users = [node_id for node_id, _ in self.uses[weight]]
        users += [n for user in users if self.is_folded[user] for t in self.results(user) for n, _ in self.uses[t]]
        return [self.tensors[weight].name, *filter(None, (self.nodes[n].module for n in users))]

    def advice_on_types(self) -> str:
        """For the end of a refusal that unknown types may be the cause of."""
        given = chain(self.inputs, self.analysis.structure.stored)
        return ". Its source gives no types: ingest it with --dtype" if None in map(self.dtype, given) else ""

    def add_tensor(self, name: str, spec: Spec, **fields: Any) -> int:
        own_bytes = None if spec.bytes == spec_of(spec.dtype, spec.shape).bytes else spec.bytes
        self.tensors.append(Tensor(name, spec.dtype, spec.shape, stored_bytes=own_bytes, **fields))
        self.specs.append(spec.without_value())
        return len(self.tensors) - 1

    def add_like(self, tensor_id: int, suffix: str, dtype: str | None = None, shape: Shape | None = None) -> int:
        spec = spec_of(dtype or self.dtype(tensor_id), self.specs[tensor_id].shape if shape is None else shape)
        return self.add_tensor(f"{self.tensors[tensor_id].name}.{suffix}", spec)

    def add_sizes(self, name: str, sizes: Sequence[int | None], dtype: str = "int64") -> int:
        """A constant that lists sizes. One that is not known is left to be worked out."""
        value = np.array([-1 if size is None else size for size in sizes], dtype).tobytes()
        return self.add_tensor(
            name, spec_of(dtype, (len(sizes),)), is_stored=True, declared_role="constant", value=value
        )

    def declare(self, tensor_id: int | None) -> None:
        """Writes down its type and shape, for a node that is no longer inferred."""
        if tensor_id is not None:
            spec = self.specs[tensor_id]
            self.tensors[tensor_id] = changed(self.tensors[tensor_id], dtype=spec.dtype, declared_shape=spec.shape)

    def store(self, tensor_id: int) -> None:
        """Puts stored data in the place of the node that makes a tensor."""
        self.declare(tensor_id)
        tensor, spec = self.tensors[tensor_id], self.specs[tensor_id]
        known = spec.known_value if is_worth_keeping(spec.dtype, spec.elements or 0) else None
        role, value = tensor.declared_role or "constant", None if known is None else known.tobytes()
        self.tensors[tensor_id] = changed(tensor, is_stored=True, declared_role=role, value=value)
        self._removed.add(self.topology.producers[tensor_id])

    def resize(self, tensor_id: int, shape: Shape) -> None:
        """Its scales shrink with it. An input's other axes keep their names."""
        tensor, old, spec = self.tensors[tensor_id], self.specs[tensor_id], spec_of(self.dtype(tensor_id), shape)
        declared: Any = shape
        if tensor_id in self.inputs and len(tensor.declared_shape or ()) == len(shape):
            sizes = zip(tensor.declared_shape or (), old.shape or (), shape)
            declared = tuple(dim if before == after else after for dim, before, after in sizes)
        own_bytes = None
        if old.bytes and old.elements and old.bytes != spec_of(old.dtype, old.shape).bytes:
            spec = with_bytes(spec, own_bytes := old.bytes * (spec.elements or 0) // old.elements)
        value = tensor.value[: spec.bytes] if tensor.value and len(tensor.value) >= (spec.bytes or 0) else None
        self.specs[tensor_id] = spec
        self.tensors[tensor_id] = changed(
            tensor, dtype=spec.dtype, declared_shape=declared, stored_bytes=own_bytes, value=value
        )

    def retype(self, tensor_id: int, dtype: str, size: int | None = None) -> None:
        """`size` is its bytes, where it has scales."""
        spec = spec_of(dtype, self.specs[tensor_id].shape)
        self.specs[tensor_id] = spec if size is None else with_bytes(spec, size)
        self.tensors[tensor_id] = changed(self.tensors[tensor_id], dtype=dtype, stored_bytes=size, value=None)

    def note(self, tensor_id: int, values: dict[str, Any]) -> None:
        tensor = self.tensors[tensor_id]
        self.tensors[tensor_id] = changed(tensor, metadata=(tensor.metadata or {}) | values)

    def annotate(self, node_id: int, values: dict[str, Any]) -> None:
        """None takes an attribute away."""
        node = self.nodes[node_id]
        merged = {
            name: value for name, value in (node.attributes | values).items() if values.get(name, ...) is not None
        }
        self.nodes[node_id] = changed(node, attributes=attributes_of(merged))

    def become(self, node_id: int, operator: str, **changes: Any) -> None:
        """Makes a node follow one of graphstore's own operators, whose results are declared."""
        self.nodes[node_id] = changed(self.nodes[node_id], costed_as=operator, opset=None, **changes)
        for tensor_id in self.nodes[node_id].outputs:
            self.declare(tensor_id)

    def set_input(self, node_id: int, slot: int, tensor_id: int | None) -> None:
        inputs = list(self.nodes[node_id].inputs)
        inputs += [None] * (slot + 1 - len(inputs))
        inputs[slot] = tensor_id
        self.nodes[node_id] = changed(self.nodes[node_id], inputs=tuple(inputs))

    def new_node(
        self,
        about: int | None,
        operator: str,
        inputs: Iterable[int | None],
        outputs: Iterable[int],
        op_type: str | None = None,
        /,
        **attributes: Any,
    ) -> Node:
        """It has the name, module and body of the node that it is `about`."""
        domain, _, name = operator.rpartition("::")
        op_type, stated = op_type or name, attributes_of(attributes) if attributes else NO_ATTRIBUTES
        node = Node(op_type, op_type, tuple(inputs), tuple(outputs), stated, domain, costed_as=operator)
        if about is not None:
            source = self.nodes[about]
            node.name, node.module = f"{source.name}.{op_type}", source.module
            node.parent, node.branch, node.phase = source.parent, source.branch, source.phase
        return node

    def insert(self, after: int, node: Node) -> None:
        self._inserted[after].append(node)

    def append(self, node: Node) -> None:
        self._appended.append(node)

    def take_over_output(self, old: int, new: int) -> None:
        self.outputs = [new if t == old else t for t in self.outputs]
        name = self.tensors[old].name
        self.tensors[old] = changed(self.tensors[old], name=f"{name}.part")
        self.tensors[new] = changed(self.tensors[new], name=name)

    def remove(self, node_id: int) -> None:
        self._removed.add(node_id)

    def finish(self, prune: bool = False) -> Graph:
        """`prune` also drops the nodes and stored tensors that were needed before the rewrite, and no longer are."""
        nodes, places = list(self._inserted.get(START, ())), dict[int | None, int]()
        for node_id, node in enumerate(self.nodes):
            if node_id not in self._removed:
                places[node_id] = len(nodes)
                nodes.append(node)
            nodes += self._inserted.get(node_id, ())
        nodes += self._appended
        graph = replace(
            self.analysis.graph,
            nodes=[
                node if node.parent is None else changed(node, parent=places.get(node.parent, START)) for node in nodes
            ],
            tensors=self.tensors,
            inputs=self.inputs,
            outputs=self.outputs,
            assumptions=list(dict.fromkeys(self.assumptions)),
        )
        if not prune:
            return graph
        was_needed = self.analysis.structure.read_counts.astype(bool).tolist()
        for tensor_id in self.analysis.graph.outputs:
            was_needed[tensor_id] = True
        return _pruned(graph, was_needed + [True] * (len(self.tensors) - len(was_needed)))


def _pruned(graph: Graph, was_needed: list[bool]) -> Graph:
    nodes = graph.nodes
    dead = {node_id for node_id in range(len(nodes)) if _is_orphan(nodes, node_id)}
    reads = Counter(chain(graph.outputs, *(_reads(node) for n, node in enumerate(nodes) if n not in dead)))
    producers = {t: n for n, node in enumerate(nodes) for t in node.outputs if t is not None and n not in dead}
    waiting = [t for t in producers if was_needed[t] and not reads[t]]
    for tensor_id in waiting:
        node = nodes[node_id := producers[tensor_id]]
        is_input = tensor_id in graph.inputs
        if (
            node_id not in dead
            and not node.bodies
            and not is_input
            and not any(reads[t] for t in node.outputs if t is not None)
        ):
            dead.add(node_id)
            reads.subtract(node.inputs)
            waiting += [t for t in node.inputs if t in producers and not reads[t]]
    kept = [node_id for node_id in range(len(nodes)) if node_id not in dead]
    mentioned = set(chain(graph.inputs, graph.outputs, *(nodes[n].outputs + tuple(_reads(nodes[n])) for n in kept)))
    mentioned.update(t for t, tensor in enumerate(graph.tensors) if tensor.is_stored and not was_needed[t])
    return renumbered(graph, kept, [t for t in range(len(graph.tensors)) if t in mentioned])


def _is_orphan(nodes: list[Node], node_id: int) -> bool:
    """Whether it lies in a body of a node that is gone."""
    parent = nodes[node_id].parent
    return parent is not None and (parent == START or _is_orphan(nodes, parent))


def _reads(node: Node) -> Iterable[int | None]:
    if not node.bodies:
        return node.inputs
    return chain(node.inputs, *(body.inputs + body.outputs for body in node.bodies.values()))


def renumbered(graph: Graph, node_ids: list[int], tensor_ids: list[int]) -> Graph:
    """With only these nodes and tensors."""
    places: dict[Any, Any] = {None: None} | {old: new for new, old in enumerate(node_ids)}
    ids: dict[Any, Any] = {None: None} | {old: new for new, old in enumerate(tensor_ids)}

    def new_ids(old: Iterable[int | None]) -> tuple[Any, ...]:
        return tuple(map(ids.__getitem__, old))

    def node_of(node: Node) -> Node:
        bodies = node.bodies and {name: Body(*map(new_ids, body)) for name, body in node.bodies.items()}
        inputs, outputs = new_ids(node.inputs), new_ids(node.outputs)
        return changed(node, inputs=inputs, outputs=outputs, bodies=bodies, parent=places[node.parent])

    return replace(
        graph,
        nodes=[node_of(graph.nodes[node_id]) for node_id in node_ids],
        tensors=[graph.tensors[tensor_id] for tensor_id in tensor_ids],
        inputs=list(new_ids(graph.inputs)),
        outputs=list(new_ids(graph.outputs)),
    )
