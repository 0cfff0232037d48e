"""Puts a copy of a traced layer's nodes in the place of each layer of its kind that was not run."""

from dataclasses import replace
from typing import NamedTuple

from graphstore.errors import ModelError
from graphstore.ir.graph import Graph, Node
from graphstore.ops.registry import traits_of

_BOUNDARY, _REPEAT = "graphstore.boundary", "graphstore.repeat"


class NotRepeatableError(ModelError):
    """The model must be traced in full."""


class _Layer(NamedTuple):
    path: str
    given: tuple[int | None, ...]
    nodes: list[Node]
    made: tuple[int | None, ...]


def unfold(graph: Graph) -> None:
    if not any(node.op_type == _BOUNDARY for node in graph.nodes):
        return
    if any(node.bodies for node in graph.nodes):
        raise NotRepeatableError("it has control flow")
    nodes: list[Node] = []
    starts: dict[int, tuple[int, Node]] = {}
    layers: dict[int, _Layer] = {}
    for node in graph.nodes:
        if node.op_type == _REPEAT:
            nodes += _copy(graph, layers[node.attributes["number"]], node)
        elif node.op_type != _BOUNDARY:
            nodes.append(node)
        elif (number := node.attributes["number"]) in starts:
            start, opening = starts[number]
            own = _without_sizes(graph, nodes[start:])
            layers[number] = _Layer(node.attributes["path"], opening.inputs, own, node.inputs)
        else:
            starts[number] = len(nodes), node
    graph.nodes = nodes


def _without_sizes(graph: Graph, nodes: list[Node]) -> list[Node]:
    """An export works out each size once, so the copies share the nodes that do that."""
    own: set[int | None] = set()
    kept = []
    for node in nodes:
        is_arithmetic = node.domain != "aten" and node.domain != "graphstore" and own.isdisjoint(node.inputs)
        is_scalar = all(t is not None and graph.tensors[t].declared_shape == () for t in node.outputs)
        if not (is_scalar and (is_arithmetic or traits_of(node.costed_as).traits.reads_only_shape)):
            kept.append(node)
            own.update(node.outputs)
    return kept


def _copy(graph: Graph, layer: _Layer, placeholder: Node) -> list[Node]:
    path, written = placeholder.attributes["path"], {t for node in layer.nodes for t in node.outputs}
    if not written.issuperset(layer.made) or len(set(layer.made)) != len(placeholder.outputs):
        raise NotRepeatableError("a layer hands on a tensor that it did not make")
    ids = dict(zip(layer.given, placeholder.inputs))
    ids |= {old: new for old, new in zip(layer.made, placeholder.outputs) if new is not None}
    copies, suffix = [], placeholder.name.replace("repeat", "copy")
    for node in layer.nodes:
        for old in (t for t in node.outputs if t is not None):
            renamed = replace(graph.tensors[old], name=f"{graph.tensors[old].name}.{suffix}")
            if (new := ids.get(old)) is None:
                ids[old] = graph.add_tensor(renamed)
            else:
                graph.tensors[new] = renamed
        inputs, outputs = (tuple(ids.get(t, t) for t in slots) for slots in (node.inputs, node.outputs))
        module = node.module
        if module and f"{module}.".startswith(f"{layer.path}."):
            module = path + module.removeprefix(layer.path)
        copies.append(replace(node, name=f"{node.name}.{suffix}", inputs=inputs, outputs=outputs, module=module))
    return copies
