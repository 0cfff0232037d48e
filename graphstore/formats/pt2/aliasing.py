"""Which of ATen's operators share memory with their input, as views or by writing over it, and which copy."""

from itertools import accumulate, pairwise
from operator import mul
from typing import Any

from graphstore.formats.fields import Field
from graphstore.formats.pt2.scope import Scope
from graphstore.ir.graph import IN_PLACE, VIEW, attributes_of
from graphstore.ops.registry import traits_of

# Views in torch, whose counterparts in the shared vocabulary copy.
_VIEWS = frozenset(
    """
    transpose permute t movedim moveaxis swapaxes swapdims numpy_T mT mH adjoint matrix_H expand expand_as broadcast_to
    slice select narrow diagonal as_strided unfold real imag split split_with_sizes chunk unbind tensor_split
    unsafe_split unsafe_chunk hsplit vsplit dsplit meshgrid broadcast_tensors _conj
    """.split()
)
_RESHAPES = ("reshape", "reshape_as", "flatten", "ravel")
_AUGMENTED = ("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__")

_Layout = list[tuple[int, int]]


def with_aliasing(
    scope: Scope, name: str, costed_as: str, values: dict[str, Any], operand: str | None, result: str | None
) -> str:
    """Marks a view or an update in `values`. Returns the operator to cost the node as, which differs for a copy."""
    rule = traits_of(costed_as)
    if name.removesuffix("_") in _VIEWS:
        values[VIEW] = 1
    elif not rule.traits.is_view:
        if name in _AUGMENTED or (name.endswith("_") and not name.endswith("__")):
            values[IN_PLACE] = 1
    elif name.endswith("_copy") or values.get("copy"):
        return "graphstore::Copy" if rule.traits.is_identity else "graphstore::CopyingReshape"
    elif name in (*_RESHAPES, "contiguous", "to"):
        before, after = scope.layout(operand), scope.layout(result)
        if before is not None and after is not None:
            if name not in _RESHAPES:
                return costed_as if before == after else "graphstore::Copy"
            return costed_as if _can_view(before, after) else "graphstore::CopyingReshape"
    return costed_as


def _can_view(before: _Layout, after: _Layout) -> bool:
    """Two axes can be merged only if a step along the outer one spans the inner one."""
    cuts = set(accumulate((size for size, _ in after), mul))
    positions = accumulate((size for size, _ in before), mul)
    return all(
        position in cuts or outer == size * inner
        for position, ((_, outer), (size, inner)) in zip(positions, pairwise(before))
    )


def mark_mutations(scope: Scope, output_specs: Field, stored: dict[str, int]) -> None:
    """A functional program computes a new value, and says in its signature which tensor that overwrites."""
    graph = scope.graph
    producers = {node.outputs[0]: node for node in graph.nodes if node.outputs and node.inputs}
    for kind, spec in map(Field.variant, output_specs.items()):
        if not kind.endswith("_mutation"):
            continue
        name = spec[f"{kind.removesuffix('_mutation')}_name"].text()
        target = (scope.ids if kind == "user_input_mutation" else stored).get(name)
        tensor_id, steps = scope.ids.get(spec["arg"]["name"].text()), []
        while target is not None and tensor_id != target and (node := producers.pop(tensor_id, None)):
            rule, tensor_id = traits_of(node.costed_as), node.inputs[0]
            is_pointwise = rule.family in ("elementwise", "activation") or node.op_type == "aten.copy"
            keeps_shape = rule.traffic.update_slot is not None or is_pointwise
            if tensor_id is None or not (keeps_shape or rule.traits.is_view):
                break
            steps += [node] * keeps_shape
        else:
            for node in steps if tensor_id == target else ():
                node.attributes = attributes_of(node.attributes | {IN_PLACE: 1})
