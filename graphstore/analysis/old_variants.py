"""Upgrades a variant that format 0002, or version 2 of the JSON form, stored.

Those kept the base's shapes in the nodes, and said in each tensor's `deployment` how the variant differed.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from graphstore.analysis.results import Sizes
from graphstore.analysis.shapes import infer_shapes
from graphstore.analysis.structure import Structure
from graphstore.errors import ModelError
from graphstore.ir.dims import size_of
from graphstore.ir.graph import Graph, Node, Tensor, attributes_of
from graphstore.ir.spec import Spec, spec_of
from graphstore.ops.attention import SKIPS_MASKED, UPDATES_CACHE
from graphstore.ops.collectives import ALL_GATHER
from graphstore.ops.evaluation import shared_op
from graphstore.ops.experts import UNIFORM_ROUTING
from graphstore.ops.registry import MALFORMED
from graphstore.ops.training import gradient_attributes

Deployments = Mapping[int, dict[str, Any]]


def upgraded(graph: Graph, deployments: Deployments) -> Graph:
    """The same variant, at the sizes that it was last costed at, with its shapes and types in its tensors."""
    if not deployments:
        return graph
    try:
        return _upgraded(graph, deployments)
    except MALFORMED as error:
        raise ModelError(f"its tensors' deployments do not fit the graph ({error!r}). Derive it again") from None


def _upgraded(graph: Graph, deployments: Deployments) -> Graph:
    written = replace(
        graph,
        tensors=[
            replace(tensor, dtype=deployments[t].get("written_dtype")) if t in deployments else tensor
            for t, tensor in enumerate(graph.tensors)
        ],
        nodes=[_with(node, dict(node.attributes.get("graphstore_as_written", {}))) for node in graph.nodes],
    )
    structure = Structure(written)
    shapes = infer_shapes(written, structure, Sizes())
    specs, tensors = list(shapes.specs), list(graph.tensors)
    # A tensor that follows another comes after it.
    for tensor_id, deployment in sorted(deployments.items(), key=lambda item: "like" in item[1]):
        specs[tensor_id] = spec = _deployed(specs[deployment.get("like", tensor_id)], tensors[tensor_id], deployment)
        tensors[tensor_id] = _declared(tensors[tensor_id], shapes.specs[tensor_id], spec, tensor_id in graph.inputs)
    nodes = []
    for node in graph.nodes:
        if node.opset is not None and not node.bodies and not deployments.keys().isdisjoint(node.inputs + node.outputs):
            node = replace(node, opset=None)
            for tensor_id in (t for t in node.outputs if t is not None and t not in deployments):
                tensors[tensor_id] = _declared(tensors[tensor_id], specs[tensor_id], specs[tensor_id])
        if node.costed_as == ALL_GATHER and node.outputs[0] is not None:
            node = _with(node, {"axis": len(specs[node.outputs[0]].shape or ()) - 1})
        nodes.append(_in_todays_words(node, shapes.binding.standard_dims))
    for node_id, node in enumerate(graph.nodes):
        if (result := node.attributes.get("graphstore_forward")) is not None:
            forward = nodes[structure.topology.producers[result]]
            sides = (tuple(None if t is None else specs[t] for t in side) for side in (forward.inputs, forward.outputs))
            op = shared_op(forward.costed_as, forward.attributes, *sides)
            nodes[node_id] = _with(nodes[node_id], gradient_attributes(op, tuple(node.attributes["slots"])))
    return replace(graph, nodes=nodes, tensors=tensors, specialised_dims=shapes.binding.dims)


def _with(node: Node, values: dict[str, Any]) -> Node:
    return replace(node, attributes=attributes_of({**node.attributes, **values})) if values else node


def _in_todays_words(node: Node, sizes: dict[str, int]) -> Node:
    values = dict(node.attributes)
    values |= {name: size_of(text, sizes) for name, text in values.pop("graphstore_sized", {}).items()}
    if values.pop("graphstore_causal", None) is not None:
        values |= {SKIPS_MASKED: 1, UPDATES_CACHE: 1}
    if values.pop("graphstore_uniform_routing", None):
        values[UNIFORM_ROUTING] = 1
    kept = {
        name: value for name, value in values.items() if name not in ("graphstore_as_written", "graphstore_forward")
    }
    return replace(node, attributes=attributes_of(kept))


def _deployed(written: Spec, tensor: Tensor, deployment: dict[str, Any]) -> Spec:
    shape = None if written.shape is None else list(written.shape)
    if shape and deployment.get("is_last_only"):
        shape[1] = shape[1] and 1
    if shape is not None and (part := deployment.get("part")):
        axis, numerator, denominator = part
        shape[axis] = None if shape[axis] is None else shape[axis] * numerator // denominator
    spec = spec_of(tensor.dtype or written.dtype, None if shape is None else tuple(shape))
    has_scales = written.bytes != spec_of(written.dtype, written.shape).bytes and "like" not in deployment
    if has_scales and spec.dtype == written.dtype and written.elements and written.bytes:
        spec = replace(spec, bytes=written.bytes * (spec.elements or 0) // written.elements)
    return replace(spec, bytes=deployment.get("bytes", spec.bytes))


def _declared(tensor: Tensor, written: Spec, spec: Spec, is_input: bool = False) -> Tensor:
    """An input's axis that did not change keeps its name, from which the model has its dimensions."""
    shape: Any = spec.shape
    if is_input and tensor.declared_shape is not None:
        sizes = zip(tensor.declared_shape, written.shape or (), spec.shape or ())
        shape = tuple(dim if old == new else new for dim, old, new in sizes)
    own_bytes = None if spec.bytes == spec_of(spec.dtype, spec.shape).bytes else spec.bytes
    value = tensor.value if (spec.dtype, spec.shape) == (written.dtype, written.shape) else None
    return replace(tensor, dtype=spec.dtype, declared_shape=shape, stored_bytes=own_bytes, value=value)
