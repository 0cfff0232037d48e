"""Finds positions past the end of their table, where there are too many of them to fold."""

from collections.abc import Iterator

from graphstore.analysis.structure import Structure
from graphstore.ir.spec import UNKNOWN
from graphstore.limits import MAX_FOLDED_ELEMENTS
from graphstore.ops.indexing import check_indices, expect_within
from graphstore.ops.registry import MismatchError, Op, UnknownError

_MAX_NODES_FOLLOWED = 16


def overruns(structure: Structure, ops: list[Op]) -> Iterator[tuple[int, str]]:
    """Each look-up that cannot run, and why."""
    for node_id in structure.nodes_that(lambda rule: rule.inference.check is check_indices):
        node, op = structure.graph.nodes[node_id], ops[node_id]
        if not op or not op.has_input(1) or ((op.inputs[1] or UNKNOWN).elements or 0) <= MAX_FOLDED_ELEMENTS:
            continue
        try:
            expect_within(op, _extremes(structure, ops, node.inputs[1]))
        except MismatchError as error:
            yield node_id, f"{node.label} cannot run: {error}"
        except (UnknownError, LookupError, TypeError):
            continue


def _extremes(structure: Structure, ops: list[Op], tensor_id: int | None) -> list[int]:
    """The two ends of a range or a constant that was only reshaped, repeated and shifted on its way here."""
    shift = 0
    for _ in range(_MAX_NODES_FOLLOWED):
        if tensor_id is None or (node_id := structure.topology.producers[tensor_id]) is None:
            break
        rule, op, slot = structure.rules[node_id], ops[node_id], 0
        result = op.outputs[0] or UNKNOWN
        if result.dtype not in ("int32", "int64") or not result.elements:
            break
        if result.known_value is not None:
            return [shift + int(result.known_value.min()), shift + int(result.known_value.max())]
        if rule.traits.counts:
            start, step = op.input(0).values[0], op.input(2).values[0] if op.has_input(2) else 1
            return [shift + start, shift + start + step * (result.elements - 1)]
        if rule.traits.adds and len(op.inputs) == 2:
            slot = int(op.input(0).elements == 1)
            if op.input(1 - slot).elements != 1:
                break
            shift += op.input(1 - slot).values[0]
        elif not (rule.traits.is_view or rule.traits.repeats or rule.traits.is_cast):
            break
        tensor_id = structure.graph.nodes[node_id].inputs[slot]
    return []
