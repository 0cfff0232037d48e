"""A model with several signatures is called through one at a time. Its nodes are in the order of those calls."""

from collections.abc import Iterable

from graphstore.ir.graph import Graph


def by_entry_point(graph: Graph, tensor_ids: Iterable[int]) -> dict[str | None, list[int]]:
    """Inputs or outputs, by the signature that they belong to. None is that of a model with only one."""
    groups: dict[str | None, list[int]] = {}
    for tensor_id in tensor_ids:
        groups.setdefault((graph.tensors[tensor_id].metadata or {}).get("signature"), []).append(tensor_id)
    return groups
