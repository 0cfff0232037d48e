"""Tells a StableHLO function's inputs from its weights, which are arguments alike."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from graphstore.errors import ModelError, did_you_mean, some_names
from graphstore.formats.weights import elements_in
from graphstore.ir.dtypes import INDEX_DTYPES
from graphstore.ir.graph import Graph, Node
from graphstore.ops.registry import traits_of


def settle_arguments(graph: Graph, named: Sequence[str]) -> None:
    """The arguments that are `named`, or that look like inputs, stay inputs. The others become stored tensors."""
    arguments, tensors = graph.inputs, graph.tensors
    graph.inputs = [_find(graph, name) for name in dict.fromkeys(named)] if named else _likely_inputs(graph)
    graph.inputs = sorted(set(graph.inputs))
    for tensor_id in arguments:
        tensor = tensors[tensor_id]
        tensor.is_stored = tensor_id not in graph.inputs
        if tensor.is_stored and None in (tensor.declared_shape or ()):
            raise ModelError(f"the argument {tensor.name!r} has an open size, so it is no weight. Add it to --inputs")
        if tensor.metadata:
            tensor.declared_shape, tensor.metadata = tuple(tensor.metadata["axes"]), None
    _mark_statistics(graph)
    if not named and len(arguments) > 1:
        names, weights = some_names([tensors[t].name for t in graph.inputs]), len(arguments) - len(graph.inputs)
        graph.assumptions.append(
            f"The input is taken to be {names}, and {weights:,} other arguments to be weights: pass --inputs."
        )


def _find(graph: Graph, name: str) -> int:
    names = {graph.tensors[tensor_id].name: tensor_id for tensor_id in graph.inputs}
    if name in names:
        return names[name]
    position = re.fullmatch(r"(?:%?arg)?(-?\d{1,9})", name, re.ASCII)
    if position and -len(graph.inputs) <= int(position[1]) < len(graph.inputs):
        return graph.inputs[int(position[1])]
    hint = did_you_mean(name, names) or f" Give a name, or a position from 0 to {len(graph.inputs) - 1}."
    raise ModelError(f"--inputs names {name!r}, which is not one of its arguments.{hint}")


def _likely_inputs(graph: Graph) -> list[int]:
    tensors, arguments = graph.tensors, graph.inputs
    products = [node for node in graph.nodes if traits_of(node.costed_as).layers]
    producers = {t: node for node in graph.nodes for t in node.outputs}
    sources = {_source(t, producers) for node in products for t in node.inputs}
    written = [t for t in sources if t is not None and _is_written_weight(graph, t)]
    # A function that closes over its weights has them as constants.
    if len(arguments) == 1 or (written and len(written) >= len(sources.intersection(arguments))):
        return arguments
    # Weights come in a tree, such as params['Dense_0']['kernel'], and are floats or narrow integers of fixed shape.
    loose = [t for t in arguments if re.fullmatch(r"\w+|args\[\d+\]", tensors[t].name)]
    found = [t for t in arguments if tensors[t].dtype in INDEX_DTYPES or None in (tensors[t].declared_shape or ())]
    if 0 < len(loose) < len(arguments):
        found += loose
    if not found and products and (first := _source(products[0].inputs[0], producers)) in arguments:
        found = [t for t in arguments if t == first]
    return found or (arguments[-1:] if products else arguments)


def _is_written_weight(graph: Graph, tensor_id: int) -> bool:
    tensor = graph.tensors[tensor_id]
    return tensor.is_stored and tensor.declared_role is None and len(tensor.declared_shape or ()) > 1


def _source(tensor_id: int | None, producers: dict[int | None, Node]) -> int | None:
    """Where the chain of first operands begins."""
    while (node := producers.get(tensor_id)) and node.inputs:
        tensor_id = node.inputs[0]
    return tensor_id


def _mark_statistics(graph: Graph) -> None:
    """Batch normalisation is written out as (x - mean) * rsqrt(variance + epsilon). Those two are no parameters."""
    readers: dict[int | None, list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes:
        for slot, tensor_id in enumerate(node.inputs):
            readers[tensor_id].append((node, slot))

    def uses(tensor_id: int | None) -> Iterator[tuple[Node, int]]:
        pending = list(readers[tensor_id])
        for node, slot in pending:  # grows through views
            if traits_of(node.costed_as).traits.carries_weight and slot == 0 and node.outputs:
                pending += readers[node.outputs[0]]
            else:
                yield node, slot

    def is_rooted(node: Node) -> bool:
        return node.op_type == "add" and any(n.op_type in ("rsqrt", "sqrt") for n, _ in uses(node.outputs[0]))

    vectors = [t for t, each in enumerate(graph.tensors) if each.is_stored and len(each.declared_shape or ()) == 1]
    variances = [t for t in vectors if any(node.outputs and is_rooted(node) for node, _ in uses(t))]
    widths = {elements_in(graph.tensors[t]) for t in variances}
    subtracted = (t for t in vectors if {(node.op_type, slot) for node, slot in uses(t)} == {("subtract", 1)})
    for tensor_id in (*variances, *(t for t in subtracted if elements_in(graph.tensors[t]) in widths)):
        graph.tensors[tensor_id].declared_role = "buffer"
