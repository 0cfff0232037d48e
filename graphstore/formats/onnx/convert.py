"""An ONNX ModelProto as a Graph: names become ids, subgraphs are flattened, functions are inlined."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import onnx

from graphstore.errors import ModelError
from graphstore.formats.onnx.modules import fill_modules_from_weights, module_of
from graphstore.formats.onnx.tensors import (
    constant_of,
    convert_attributes,
    declared_type,
    parse_attributes,
    sparse_tensor,
    stored_tensor,
    text_of,
)
from graphstore.formats.source import Source
from graphstore.ir.dtypes import INDEX_DTYPES
from graphstore.ir.graph import (
    CONSTANT_NODE,
    NO_ATTRIBUTES,
    Attributes,
    Body,
    Graph,
    Node,
    Tensor,
    attributes_of,
    qualified,
)
from graphstore.limits import MAX_DIMENSION, MAX_NESTING, MAX_NODES, check_limit

# Longer attributes hold weights or subgraphs, which do not repeat.
_MAX_CACHED_ATTRIBUTE_BYTES = 512
# More than that is mostly an exporter's notes on the node, which do not repeat either.
_MAX_KIND_BYTES = 192
_NODES_PER_RUN = 4096
_BLOCKED = "com.microsoft.nchwc"
_MAX_OPSET = 2**31 - 1

_Key = tuple[str, str, str]


class Functions:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._by_key = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._node_counts: dict[_Key, int] = {}
        if self._by_key:
            # Counted first: a few small functions that call each other can stand for billions of nodes.
            check_limit(self._count(model.graph.node, ()), MAX_NODES, "nodes once functions are inlined")

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def called_by(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._by_key.get((node.domain, node.op_type, node.overload))

    def _count(self, nodes: Iterable[onnx.NodeProto], callers: tuple[_Key, ...]) -> int:
        check_limit(len(callers), MAX_NESTING, "levels of nested functions")
        count = 0
        for node in nodes:
            count += 1 + sum(self._count(graph.node, callers) for _, graph in graphs_in(node.attribute))
            key = (node.domain, node.op_type, node.overload)
            if key in callers:
                raise ModelError(f"function {node.op_type!r} calls itself, which ONNX forbids")
            if key in self._by_key:
                if key not in self._node_counts:
                    self._node_counts[key] = self._count(self._by_key[key].node, (*callers, key))
                count += self._node_counts[key]
        return count


@dataclass(slots=True)
class _Scope:
    opsets: dict[str, int]
    # The empty name is a skipped slot.
    ids: dict[str, int | None] = field(default_factory=lambda: {"": None})
    outer: "_Scope | None" = None
    nesting: int = 0
    # Inside a function: the path of calls, the function's name, and the caller's attributes.
    prefix: str = ""
    function: str | None = None
    given: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)


class StowedNodes:
    """The nodes of a large graph as bytes, which take a tenth of the memory. They are parsed again as they are read."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        """Takes them out of `graph`."""
        self._count = len(graph.node)
        runs = (graph.node[start : start + _NODES_PER_RUN] for start in range(0, self._count, _NODES_PER_RUN))
        self._runs = [onnx.GraphProto(node=run).SerializeToString() for run in runs]
        graph.ClearField("node")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[onnx.NodeProto]:
        return chain.from_iterable(onnx.GraphProto.FromString(run).node for run in self._runs)


_Nodes = Sequence[onnx.NodeProto] | StowedNodes


def convert_model(model: onnx.ModelProto, source: Source, nodes: StowedNodes | None = None) -> Graph:
    """`model` is of no use afterwards. `nodes` are its graph's, if they were taken out."""
    opsets = _opsets(model.opset_import)
    if not opsets:
        raise ModelError("it names no opset, so it is probably truncated. Download or export it again")
    producer = f"{text_of(model.producer_name)} {text_of(model.producer_version)}".strip()
    graph = Graph(text_of(model.graph.name), "onnx", producer=producer or None)
    graph.metadata = _metadata([*model.graph.metadata_props, *model.metadata_props]) or {}
    graph.metadata["onnx"] = {"ir_version": model.ir_version, "opsets": opsets}
    if doc_string := model.doc_string or model.graph.doc_string:
        graph.metadata["doc_string"] = text_of(doc_string)

    body, _ = _Converter(graph, Functions(model), source).add_graph(model.graph, _Scope(opsets), nodes)
    graph.inputs, graph.outputs = list(dict.fromkeys(body.inputs)), list(body.outputs)
    fill_modules_from_weights(graph)
    if _BLOCKED in opsets:
        _note_padded_channels(graph)
    return graph


def _note_padded_channels(graph: Graph) -> None:
    """The file does not state its block of channels, but a blocked convolution's filters show it."""
    reorders = {t: node for node in graph.nodes if node.costed_as == f"{_BLOCKED}::ReorderInput" for t in node.outputs}
    for node in graph.nodes:
        if node.costed_as == f"{_BLOCKED}::Conv" and len(node.inputs) > 1 and node.inputs[0] in reorders:
            filters = () if node.inputs[1] is None else graph.tensors[node.inputs[1]].declared_shape or ()
            depth, group = [*filters, None, None][1], node.attributes.get("group", 1)
            if isinstance(depth, int) and isinstance(group, int):
                reorder = reorders[node.inputs[0]]
                reorder.attributes = attributes_of({**reorder.attributes, "padded_channels": depth * group})


class _Converter:
    def __init__(self, graph: Graph, functions: Functions, source: Source) -> None:
        self.graph = graph
        self.functions = functions
        self.source = source
        self.visited_nodes = 0

    def add_graph(self, proto: onnx.GraphProto, scope: _Scope, nodes: _Nodes | None = None) -> tuple[Body, list[int]]:
        """Also returns the ids of the graph's own nodes."""
        stored = [stored_tensor(tensor, self.source) for tensor in proto.initializer]
        stored += [sparse_tensor(tensor) for tensor in proto.sparse_initializer]
        if scope.outer is None:
            stored = self.without_defaults(proto, stored)
        # Old files list their weights as inputs too.
        weights = {tensor.name for tensor in stored}
        inputs = [self.define(i.name, scope) for i in proto.input if text_of(i.name) not in weights]
        for tensor in stored:
            if tensor.name:
                scope.ids[tensor.name] = self.graph.add_tensor(tensor)

        node_ids = self.add_nodes(nodes or proto.node[:], scope)
        outputs = [self.find(info.name, scope) for info in proto.output if info.name]
        self.declare(chain(proto.value_info, proto.output, proto.input), scope)
        return Body(tuple(inputs), tuple(outputs)), node_ids

    def without_defaults(self, proto: onnx.GraphProto, stored: list[Tensor]) -> list[Tensor]:
        """Leaves out the initializers that are only an input's default value, and keeps their sizes as examples."""
        types = {text_of(info.name): info.type for info in proto.input}
        lists_all = all(tensor.name in types for tensor in stored)
        has_data_input = bool(types.keys() - {tensor.name for tensor in stored})
        kept = []
        for tensor in stored:
            declared = declared_type(types[tensor.name])[1] if tensor.name in types else None
            shape = [size for size in tensor.declared_shape or () if isinstance(size, int)]
            # A list of integers may be a shape, whose values are needed.
            values = (
                np.frombuffer(tensor.value, tensor.dtype)
                if tensor.value and tensor.dtype in INDEX_DTYPES and len(shape) < 2
                else None
            )
            sizes = {
                f"{tensor.name}[{axis}]" if dim is None else dim: size
                for axis, (dim, size) in enumerate(zip(declared or (), shape))
                if not isinstance(dim, int)
            }
            if declared is None or len(declared) != len(shape):
                kept.append(tensor)
            elif values is not None and declared in ((), (1,)) and not lists_all and 0 <= values[0] <= MAX_DIMENSION:
                self.graph.example_dims[tensor.name] = int(values[0])
            elif values is None and (sizes or not (lists_all or has_data_input)):
                self.graph.example_dims = sizes | self.graph.example_dims
            else:
                kept.append(tensor)
        return kept

    def declare(self, infos: Iterable[onnx.ValueInfoProto], scope: _Scope) -> None:
        for info in infos:
            tensor_id = scope.ids.get(info.name)
            if tensor_id is not None and not (tensor := self.graph.tensors[tensor_id]).is_stored:
                dtype, shape = declared_type(info.type)
                tensor.dtype = dtype or tensor.dtype
                tensor.declared_shape = tensor.declared_shape if shape is None else shape

    def define(self, name: str, scope: _Scope) -> int:
        tensor_id = scope.ids.get(name)
        if tensor_id is None:
            tensor_id = self.graph.add_tensor(Tensor(scope.prefix + text_of(name)))
            if name:
                scope.ids[name] = tensor_id
        return tensor_id

    def define_outputs(self, protos: _Nodes, scope: _Scope) -> list[tuple[int | None, ...]]:
        ids, tensors = scope.ids, self.graph.tensors
        results: list[tuple[int | None, ...]] = []
        for proto in protos:
            names = proto.output[:]
            if len(names) == 1 and (name := names[0]) not in ids and isinstance(name, str):
                ids[name] = tensor_id = len(tensors)
                tensors.append(Tensor(scope.prefix + name))
                results.append((tensor_id,))
            else:
                results.append(tuple([self.define(n, scope) if n else None for n in names]))
        return results

    def lookup(self, name: str, scope: _Scope) -> int | None:
        """A name that nothing defines gets a tensor all the same, and validation reports it."""
        around: _Scope | None = scope
        while around is not None:
            if name in around.ids:
                return around.ids[name]
            around = around.outer
        return self.define(name, scope)

    def find(self, name: str, scope: _Scope) -> int:
        tensor_id = self.lookup(name, scope)
        return self.define(name, scope) if tensor_id is None else tensor_id

    def add_nodes(self, protos: _Nodes, scope: _Scope) -> list[int]:
        check_limit(scope.nesting, MAX_NESTING, "levels of nested subgraphs and functions")
        self.visited_nodes += len(protos)
        check_limit(self.visited_nodes, MAX_NODES, "nodes")
        # Outputs first, since a node may read what a later one writes.
        results = self.define_outputs(protos, scope)
        ids, nodes, tensors, node_ids = scope.ids, self.graph.nodes, self.graph.tensors, []
        id_of, has_functions = ids.__getitem__, bool(self.functions)
        for position, (proto, outputs) in enumerate(zip(protos, results)):
            names, name = proto.input[:], proto.name
            try:
                inputs = tuple(map(id_of, names))
            except KeyError:
                inputs = tuple([self.lookup(n, scope) for n in names])
            if position and inputs == results[position - 1]:
                inputs = results[position - 1]  # in a chain, one tuple serves both nodes
            # The nodes of a function are read again at each call, so they must stay whole.
            if not has_functions and isinstance(name, str) and (kind := _kind_of(proto)):
                op_type, domain, costed_as, shared, held = kind
                name, opset = name or f"{op_type}_{position}", scope.opsets.get(domain, 1)
                if outputs and (first := outputs[0]) is not None and tensors[first].name == name:
                    name = tensors[first].name  # many converters name a node after its output: keep one copy
                node = Node(name, op_type, inputs, outputs, shared, domain, opset, costed_as, module_of(name, None))
                if held:
                    self.hold(node, held)
                node_ids.append(len(nodes))
                nodes.append(node)
                continue
            op_type, domain, costed_as = _operator(proto.op_type, proto.domain)
            # Its place in the file, from which a profile's numbering is worked out.
            name = scope.prefix + (text_of(name) or f"{op_type}_{position}")
            opset = scope.opsets.get(domain, 1)
            node = Node(name, op_type, inputs, outputs, NO_ATTRIBUTES, domain, opset, costed_as)
            attributes: Sequence[onnx.AttributeProto] = proto.attribute[:]
            if scope.function:
                attributes = resolve_references(attributes, scope.given)
            function = self.functions.called_by(proto) if has_functions else None
            if function is not None:
                node_ids += self.inline(function, node, attributes, scope)
                continue
            _annotate(node, proto, scope.function)
            if costed_as == CONSTANT_NODE:
                self.set_constant(node, attributes)
            elif attributes:
                self.set_attributes(node, attributes, scope)
            if opset < 7 and costed_as == "PRelu":
                node.attributes = attributes_of({"axis": 1})  # its slopes went with the channels then
            node_ids.append(self.graph.add_node(node))
        return node_ids

    def set_constant(self, node: Node, protos: Sequence[onnx.AttributeProto]) -> None:
        key = _cache_key(protos)
        known = _embedded_constant(key) if key else None
        node.attributes, held = known or (
            convert_attributes(protos),
            constant_of(protos, node.name, self.source),
        )
        self.hold(node, held)

    def hold(self, node: Node, held: Tensor) -> None:
        for tensor_id in node.outputs:
            if tensor_id is None:
                continue
            tensor = self.graph.tensors[tensor_id]
            if tensor.is_stored or node.inputs:
                raise ModelError(f"{node.label} has inputs, or writes {tensor.name!r} a second time")
            tensor.dtype, tensor.declared_shape, tensor.is_stored = held.dtype, held.declared_shape, True
            tensor.value, tensor.stored_bytes = held.value, held.stored_bytes

    def set_attributes(self, node: Node, protos: Sequence[onnx.AttributeProto], scope: _Scope) -> None:
        key = _cache_key(protos)
        attributes = parse_attributes(key) if key else None
        if attributes is not None:
            node.attributes = attributes
            return
        node.attributes = convert_attributes(protos)
        bodies, members = {}, {}
        for branch, proto in graphs_in(protos):
            inner = replace(scope, ids={"": None}, outer=scope, nesting=scope.nesting + 1)
            bodies[branch], members[branch] = self.add_graph(proto, inner)
        node.bodies = bodies or None
        for branch, node_ids in members.items():
            for member in (self.graph.nodes[node_id] for node_id in node_ids):
                member.parent, member.branch = len(self.graph.nodes), branch  # the owner is added next

    def inline(
        self, function: onnx.FunctionProto, call: Node, given: Sequence[onnx.AttributeProto], scope: _Scope
    ) -> list[int]:
        inner = _Scope(
            scope.opsets | _opsets(function.opset_import),
            nesting=scope.nesting + 1,
            prefix=call.name + "/",
            function=call.costed_as,
            given={attribute.name: attribute for attribute in [*function.attribute_proto, *given]},
        )
        inner.ids |= dict.fromkeys(function.input) | dict(zip(function.input, call.inputs))
        passed_through = []
        for name, result in zip(function.output, call.outputs):
            if result is not None and name in inner.ids:
                passed_through.append((inner.ids[name], result))
            elif result is not None:
                inner.ids[name] = result
        node_ids = self.add_nodes(function.node, inner)
        for argument, result in passed_through:
            copy = Node(f"{call.name}/Identity", "Identity", (argument,), (result,), opset=inner.opsets.get("", 1))
            node_ids.append(self.graph.add_node(copy))
        return node_ids


class _Kind(NamedTuple):
    """All of a node but its name and its tensors."""

    op_type: str
    domain: str
    costed_as: str
    attributes: Attributes
    # The tensor of a `Constant`.
    held: Tensor | None


def _kind_of(proto: onnx.NodeProto) -> _Kind | None:
    """A shortcut for nodes that repeat from layer to layer. It takes the name and the tensors out of `proto`."""
    proto.ClearField("input")
    proto.ClearField("output")
    proto.ClearField("name")
    rest = proto.SerializeToString()
    return _parse_kind(rest) if len(rest) <= _MAX_KIND_BYTES else None


@lru_cache(maxsize=8192)
def _parse_kind(serialized: bytes) -> _Kind | None:
    proto = onnx.NodeProto.FromString(serialized)
    op_type, domain, costed_as = _operator(proto.op_type, proto.domain)
    key = _cache_key(proto.attribute[:])
    if key is None or proto.doc_string or proto.metadata_props or costed_as == "PRelu":
        return None
    if costed_as == CONSTANT_NODE:
        constant = _embedded_constant(key)
        return constant and _Kind(op_type, domain, costed_as, *constant)
    attributes = parse_attributes(key)
    return None if attributes is None else _Kind(op_type, domain, costed_as, attributes, None)


@lru_cache(maxsize=1024)
def _operator(op_type: str, domain: str) -> tuple[str, str, str]:
    op_type, domain = text_of(op_type), _domain(domain)
    return op_type, domain, qualified(domain, op_type)


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else text_of(domain)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in imports}
    if any(not 0 <= version <= _MAX_OPSET for version in opsets.values()):
        raise ModelError(f"its opsets are damaged: {opsets}. Download or export it again")
    return opsets


def _metadata(entries: Sequence[onnx.StringStringEntryProto]) -> dict[str, Any] | None:
    return {text_of(entry.key): text_of(entry.value) for entry in entries} if entries else None


def _cache_key(protos: Sequence[onnx.AttributeProto]) -> tuple[bytes, ...] | None:
    key = tuple([proto.SerializeToString() for proto in protos])
    return key if sum(map(len, key)) <= _MAX_CACHED_ATTRIBUTE_BYTES else None


@lru_cache(maxsize=8192)
def _embedded_constant(serialized: tuple[bytes, ...]) -> tuple[Attributes, Tensor] | None:
    """None unless the bytes alone give the tensor."""
    protos = [onnx.AttributeProto.FromString(data) for data in serialized]
    if len(protos) != 1 or protos[0].name != "value" or protos[0].t.data_location:
        return None
    return convert_attributes(protos), stored_tensor(protos[0].t, None)


def graphs_in(attributes: Iterable[onnx.AttributeProto]) -> Iterator[tuple[str, onnx.GraphProto]]:
    for attribute in attributes:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield str(attribute.name), attribute.g
        for position, graph in enumerate(attribute.graphs):
            yield f"{attribute.name}[{position}]", graph


def resolve_references(
    attributes: Iterable[onnx.AttributeProto], given: Mapping[str, onnx.AttributeProto]
) -> Sequence[onnx.AttributeProto]:
    """Fills in the attributes that refer to the caller's; one that the caller left out is dropped."""
    resolved = []
    for attribute in attributes:
        if not attribute.ref_attr_name:
            resolved.append(attribute)
        elif attribute.ref_attr_name in given:
            copy = onnx.AttributeProto()
            copy.CopyFrom(given[attribute.ref_attr_name])
            copy.name = str(attribute.name)
            resolved.append(copy)
    return resolved


def _annotate(node: Node, proto: onnx.NodeProto, function: str | None) -> None:
    node.doc_string = text_of(proto.doc_string) or None
    node.metadata = _metadata(proto.metadata_props[:])
    if function:
        node.metadata = {**(node.metadata or {}), "function": function}
    node.module = module_of(node.name, node.metadata)
