"""Gives attention one form: an operator that says whether it is causal, and reads each shared key and value once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphstore.analysis.attention import WrittenOut, attention_operators, written_out_attention
from graphstore.ir.graph import Graph
from graphstore.ops.aliases import VIEWS
from graphstore.ops.registry import Layout
from graphstore.ops.signatures import axes_of, canonical_attributes
from graphstore.rewrites.draft import Draft

# How far back from a mask the comparison of positions may lie.
_MAX_MASK_NODES = 200
# The operator's slots for what is added to the scores: the mask's, then those after all named ones.
_MASK_SLOT, _FIRST_BIAS_SLOT = 3, 8


class _Operand(NamedTuple):
    tensor_id: int
    # Which of its axes is each of the operator's.
    order: list[int]


def canonicalise_attention(draft: Draft) -> Graph:
    first = list(draft.nodes)
    for node_id in attention_operators(draft.analysis.structure):
        _read_heads_once(draft, node_id)
        if not canonical_attributes(draft.ops[node_id]).get("is_causal", 1):
            _note_causal_mask(draft, node_id, [draft.operand(node_id, "mask")])
    for found in written_out_attention(draft.analysis.structure, draft.is_folded):
        _join(draft, found)
    is_same = all(old is new for old, new in zip(first, draft.nodes))
    return draft.analysis.graph if is_same else draft.finish(prune=True)


def _read_heads_once(draft: Draft, node_id: int) -> None:
    """A graph may repeat a key or a value for each query head that shares it."""
    operands = [draft.operand(node_id, name) for name in ("key", "value")]
    sources = [
        _source(draft, _Operand(t, [0, 1, 2, 3])) for t in operands if t is not None and len(draft.shape(t)) == 4
    ]
    heads = {draft.shape(source.tensor_id)[1] for source in sources}
    if len(sources) == 2 and len(heads) == 1 and heads != {draft.shape(operands[0])[1]}:
        for slot, source in enumerate(sources, 1):
            draft.set_input(node_id, slot, source.tensor_id)
        if "kv_num_heads" in draft.nodes[node_id].attributes:
            draft.annotate(node_id, {"kv_num_heads": heads.pop()})


def _note_causal_mask(draft: Draft, node_id: int, masks: Sequence[int | None]) -> None:
    if any(_compares_positions(draft, mask) for mask in masks if mask is not None):
        draft.annotate(node_id, {"is_causal": 1})
        draft.assumptions.append("Its attention mask is computed in the graph, and is taken as causal.")


def _upstream(draft: Draft, tensor_id: int) -> Iterator[int]:
    """The nearest nodes that a tensor follows from, but not through a contraction or a shape."""
    found = [n for n in [draft.producer(tensor_id)] if n is not None]
    for node_id in found:
        yield node_id
        rule = draft.rule(node_id)
        if len(found) < _MAX_MASK_NODES and not (rule.traits.reads_only_shape or rule.layers or rule.traits.counts):
            writers = map(draft.producer, draft.topology.reads[node_id])
            found += [n for n in dict.fromkeys(writers) if n is not None and n not in found]


def _compares_positions(draft: Draft, mask: int) -> bool:
    """Whether it is a triangle, or compares each query's position with each key's."""

    def is_position(tensor_id: int) -> bool:
        is_listed = draft.tensors[tensor_id].is_stored and (draft.specs[tensor_id].elements or 0) > 1
        return is_listed or any(
            draft.rule(n).traits.counts or draft.rule(n).op == "CumSum" for n in _upstream(draft, tensor_id)
        )

    for node_id in _upstream(draft, mask):
        rule, operands = draft.rule(node_id), draft.topology.reads[node_id]
        if rule.traits.orders_positions and (
            rule.family == "movement" or (len(operands) == 2 and all(map(is_position, operands)))
        ):
            return True
    return False


def _join(draft: Draft, found: WrittenOut) -> None:
    """Makes one operator of it, unless something else reads its scores or its axes are not those of attention."""
    inner = [t for n in found.members - {found.mixing} for t in draft.results(n)]
    is_private = all(n in found.members for t in inner for n, _ in draft.uses[t]) and set(inner).isdisjoint(
        draft.outputs
    )
    operands = _operands(draft, found) if is_private else None
    if operands is None:
        return
    *factors, result = operands
    sources = [_source(draft, operand) for operand in factors]
    if draft.shape(sources[1].tensor_id)[:2] != draft.shape(sources[2].tensor_id)[:2]:
        sources[1:] = [_source(draft, operand, may_share=False) for operand in factors[1:]]
    inputs: list[int | None] = [_in_order(draft, found.mixing, source) for source in sources]
    masks = _added_to_scores(draft, found)
    inputs += masks[:1] + ([None] * (_FIRST_BIAS_SLOT - _MASK_SLOT - 1) + masks[1:] if masks[1:] else [])
    output = result.tensor_id
    if result.order != sorted(result.order):
        output = draft.add_like(output, "heads", shape=tuple(draft.shape(output)[axis] for axis in result.order))
        back = [result.order.index(axis) for axis in range(len(result.order))]
        draft.insert(
            found.mixing,
            draft.new_node(found.mixing, VIEWS["Transpose"], [output], [result.tensor_id], "Transpose", perm=back),
        )
    draft.declare(result.tensor_id)
    rates = [p for n in found.members if draft.rule(n).op == "Dropout" and (p := draft.nodes[n].attributes.get("p"))]
    joined = draft.new_node(found.softmax, "Attention", inputs, [output], **({"dropout_p": rates[0]} if rates else {}))
    draft.nodes[found.mixing] = replace(joined, name=draft.nodes[found.softmax].name)
    _note_causal_mask(draft, found.mixing, masks)
    # The kernel reads and writes with any strides.
    for node_id in [*map(draft.producer, inputs[:3]), *(n for n, _ in draft.uses[result.tensor_id])]:
        if node_id is None or draft.kind(node_id) != "transpose" or draft.is_view(node_id):
            continue
        if draft.cache.isdisjoint(draft.results(node_id)) and draft.nodes[node_id].parent is None:
            draft.become(node_id, VIEWS["Transpose"])


def _operands(draft: Draft, found: WrittenOut) -> list[_Operand] | None:
    """The queries, keys, values and result, from the signatures of the two products."""
    scoring, mixing = axes_of(draft.ops[found.scoring]), axes_of(draft.ops[found.mixing])
    weighing = canonical_attributes(draft.ops[found.softmax]).get("axis")
    if not scoring or not mixing or weighing != len(draft.shape(draft.nodes[found.softmax].inputs[0])) - 1:
        return None
    factors, mixed = draft.nodes[found.scoring].inputs[:2], draft.nodes[found.mixing].inputs[:2]
    weights_slot = 0 if draft.producer(mixed[0]) in found.members else 1
    scores, weights, result = scoring.outputs[0] or (), mixing.inputs[weights_slot] or (), mixing.outputs[0] or ()
    new = [name for name in result if name not in weights]
    if len(scores) < 2 or len(scoring.summed) != 1 or list(mixing.summed) != list(weights[-1:]) or len(new) != 1:
        return None
    if draft.shape(draft.results(found.scoring)[0]) != draft.shape(mixed[weights_slot]):
        return None
    key_slot = 1 if scores[-1] in (scoring.inputs[1] or ()) else 0
    wanted = [
        (factors[1 - key_slot], scoring.inputs[1 - key_slot], [*scores[:-1], *scoring.summed]),
        (factors[key_slot], scoring.inputs[key_slot], [*scores[:-2], scores[-1], *scoring.summed]),
        (mixed[1 - weights_slot], mixing.inputs[1 - weights_slot], [*weights[:-2], weights[-1], *new]),
        (draft.results(found.mixing)[0], result, [*weights[:-1], *new]),
    ]
    operands = [_ordered(*each) for each in wanted]
    return None if None in operands else list(filter(None, operands))


def _ordered(tensor_id: int | None, layout: Layout | None, wanted: list[str]) -> _Operand | None:
    if tensor_id is None or layout is None or sorted(layout) != sorted(wanted):
        return None
    return _Operand(tensor_id, [list(layout).index(name) for name in wanted])


def _added_to_scores(draft: Draft, found: WrittenOut) -> list[int | None]:
    """Masks and biases. A scale, or the value that stands for a masked score, is one stored number."""
    between = sorted(found.members - {found.scoring, found.mixing})
    operands = [
        t for n in between if draft.kind(n) == "map" or draft.rule(n).traits.extends for t in draft.topology.reads[n]
    ]
    outer = [t for t in dict.fromkeys(operands) if draft.producer(t) not in found.members]
    return [t for t in outer if len(draft.shape(t)) > 1 or (draft.specs[t].elements or 2) > 1]


def _source(draft: Draft, operand: _Operand, may_share: bool = True) -> _Operand:
    """The earliest tensor of which an operand is only a rearranged, repeated or scaled copy, and that has its order."""
    shape = [draft.shape(operand.tensor_id)[axis] for axis in operand.order]
    best, tensor_id = operand, operand.tensor_id
    # Where its positions and its width lie. An axis of 1 could be anywhere.
    places = {wanted: operand.order[wanted] for wanted in (-2, -1) if shape[wanted] != 1}
    is_permuted = True
    while (step := _step_back(draft, tensor_id, places)) is not None:
        node_id, (tensor_id, places) = draft.topology.producers[tensor_id], step
        found, rank = list(draft.shape(tensor_id)), len(shape)
        is_permuted = is_permuted and node_id is not None and draft.kind(node_id) in ("transpose", "map")
        has_order = len(found) == rank and all(axis == rank + wanted for wanted, axis in places.items())
        if has_order and (found == shape or (may_share and _shares_heads(found, shape))):
            best = _Operand(tensor_id, list(range(rank)))
        elif is_permuted and best.order != sorted(best.order) and node_id is not None:
            order = canonical_attributes(draft.ops[node_id]).get("perm", range(rank))
            best = _Operand(tensor_id, [order[axis] for axis in best.order])
        else:
            is_permuted = False
    return best


def _shares_heads(found: list[int | None], shape: list[int | None]) -> bool:
    if len(shape) != 4 or not (found[1] and shape[1]):
        return False
    return shape[1] % found[1] == 0 and [found[0], *found[2:]] == [shape[0], *shape[2:]]


def _step_back(draft: Draft, tensor_id: int, places: dict[int, int]) -> tuple[int, dict[int, int]] | None:
    node_id = draft.producer(tensor_id)
    if node_id is None or tensor_id in draft.cache or draft.is_folded[node_id]:
        return None
    rule, reads = draft.rule(node_id), draft.topology.reads[node_id]
    data = [t for t in reads if not (draft.is_fixed(t) and draft.specs[t].elements == 1 and not draft.weight_behind(t))]
    is_scaling = rule.op in ("Mul", "Div") and len(data) == 1
    moves = draft.kind(node_id) in ("layout", "transpose") and not (rule.traits.extends or rule.traits.splits)
    axes = axes_of(draft.ops[node_id])
    if not (is_scaling or moves) or axes is None or axes.pieces:
        return None
    source = data[0] if is_scaling else reads[0]
    before, after = list(axes.inputs[draft.nodes[node_id].inputs.index(source)] or ()), axes.outputs[0] or ()
    if any(after[axis] not in before or after[axis] == "_" for axis in places.values()):
        return None
    return source, {wanted: before.index(after[axis]) for wanted, axis in places.items()}


def _in_order(draft: Draft, node_id: int, operand: _Operand) -> int:
    tensor_id, order = operand
    if order == sorted(order):
        return tensor_id
    result = draft.add_like(tensor_id, "heads", shape=tuple(draft.shape(tensor_id)[axis] for axis in order))
    draft.insert(
        node_id - 1, draft.new_node(node_id, VIEWS["Transpose"], [tensor_id], [result], "Transpose", perm=order)
    )
    return result
