"""Stored tensors: the nodes that use them, those that have no place in a graph, and models that have no more."""

from math import prod

from graphstore.errors import some_names
from graphstore.ir.dtypes import DTYPES, bytes_for
from graphstore.ir.graph import Condition, Graph, Node, Tensor
from graphstore.ops.opaque import OPAQUE_MODEL
from graphstore.ops.registry import traits_of

_DIMENSIONS = ("batch", "seq", "past", "height", "width")


def weights_only(name: str, form: str, tensors: list[Tensor], reason: str) -> Graph:
    """One node of unknown cost stands for the whole model. `reason` says why, and how to get the real graph."""
    graph = Graph(name, form, tensors=list(tensors), metadata={"built_from": "weights"})
    # It may have a cache, and any of the usual dimensions.
    graph.outputs = [graph.add_tensor(Tensor("output")), graph.add_tensor(Tensor("cache", declared_role="cache"))]
    graph.dim_aliases = {dimension: dimension for dimension in _DIMENSIONS}
    domain, _, op_type = OPAQUE_MODEL.partition("::")
    graph.add_node(Node("model", op_type, tuple(range(len(tensors))), tuple(graph.outputs), domain=domain))
    graph.conditions.append(Condition("0", f"only its weights are stored: {reason}"))
    return graph


def add_unused(graph: Graph, tensors: list[Tensor]) -> None:
    """They take room, as a table does, but are no parameters of the graph."""
    if not tensors:
        return
    for tensor in tensors:
        tensor.declared_role = "table"
        graph.add_tensor(tensor)
    size = sum(tensor.stored_bytes or bytes_for(tensor.dtype, elements_in(tensor)) or 0 for tensor in tensors)
    graph.assumptions.append(
        f"{size:,} bytes of tensors that the graph does not use count in weight_bytes but not in params: "
        + some_names(sorted(tensor.name for tensor in tensors), shown=2)
    )


def elements_in(tensor: Tensor) -> int:
    return prod(int(size or 0) for size in tensor.declared_shape or ())


def note_missing_data(graph: Graph, missing_bytes: int) -> None:
    if missing_bytes:
        graph.assumptions.append(
            f"the file is truncated, {missing_bytes:,} bytes short, so its header is taken on trust; download it again"
        )


def weights_used(graph: Graph) -> list[tuple[Node, int]]:
    """Each node that uses a weight, with that weight, also where it comes through a view or a cast."""
    origins = {t: t for t, tensor in enumerate(graph.tensors) if tensor.declared_role == "weight"}
    uses = []
    for node in graph.nodes:
        for slot, tensor_id in enumerate(node.inputs):
            if tensor_id is None or tensor_id not in origins:
                continue
            if slot == 0 and traits_of(node.costed_as).traits.carries_weight and node.outputs[0] is not None:
                origins[node.outputs[0]] = origins[tensor_id]
            else:
                uses.append((node, origins[tensor_id]))
    return uses


def is_narrow(dtype: str | None) -> bool:
    """It has at most 8 bits for each value, as quantised weights do."""
    bits = DTYPES[dtype].block_bits if dtype else None
    return dtype is not None and bits is not None and bits <= 8 * DTYPES[dtype].block_elements


def is_in_tower(tensor: Tensor) -> bool:
    """It is a weight of a vision tower that no node reads. The quantisers of language models leave those alone."""
    return bool(tensor.metadata and tensor.metadata.get("is_tower"))
