"""Finds the parts of a model that rewrites treat apart from the rest: its embedding, its head and its routers."""

from typing import NamedTuple

from graphstore.analysis.attention import attention_operators
from graphstore.ir.dtypes import INDEX_DTYPES
from graphstore.ops.signatures import canonical_attributes
from graphstore.rewrites.draft import Draft, is_float

# A bias, a soft cap of three steps, a scale and a cast.
_MAX_NODES_AFTER_PRODUCT = 8


class Head(NamedTuple):
    product: int
    # From the product's result to the model's output. Each is made from the one before.
    tensors: list[int]
    # It scores the next token at each position.
    is_language: bool


def token_lookups(draft: Draft) -> list[int]:
    """The nodes that read the table of the model's first integer input. Positions and segments come later."""
    tokens = [t for t in draft.inputs if draft.dtype(t) in INDEX_DTYPES][:1]
    for tensor_id in tokens:
        users = [
            n for n, slot in draft.uses[tensor_id] if slot == 0 and (draft.is_view(n) or draft.rule(n).traits.is_cast)
        ]
        tokens += [t for n in users for t in draft.results(n)]
    lookups = [n for n in draft.analysis.structure.nodes_that(lambda rule: rule.traits.is_lookup) if _table(draft, n)]
    tables = {_table(draft, n)[-1] for n in lookups if draft.nodes[n].inputs[1] in tokens}
    return [n for n in lookups if _table(draft, n)[-1] in tables]


def _table(draft: Draft, lookup: int) -> list[int]:
    table = draft.nodes[lookup].inputs[0]
    return draft.weight_behind(table) if len(draft.shape(table)) == 2 and len(draft.nodes[lookup].inputs) > 1 else []


def find_head(draft: Draft) -> Head | None:
    """The product with a weight that the model's first result, or its loss, comes from element by element."""
    losses = draft.analysis.structure.nodes_that(lambda rule: "labels" in rule.signature.operands)
    if fused := [node_id for node_id in losses if draft.rule(node_id).layers]:
        return Head(fused[0], [], is_language=True)
    for output in [draft.topology.reads[node_id][0] for node_id in losses] + draft.outputs:
        if output in draft.cache or not is_float(draft.specs[output]):
            continue
        tensors = [output]
        while (node_id := draft.producer(tensors[0])) is not None and len(tensors) <= _MAX_NODES_AFTER_PRODUCT:
            if draft.rule(node_id).layers:
                is_head = draft.kind(node_id) == "product" and draft.weight_behind(draft.operand(node_id, "right"))
                if is_head:
                    is_matrix = len(draft.shape(draft.operand(node_id, "right"))) == 2
                    return Head(node_id, tensors, is_matrix and _is_language(draft, output))
                break
            data = {t for t in draft.topology.reads[node_id] if not draft.is_fixed(t) and draft.shape(t)}
            if len(data) != 1 or not _passes_scores_on(draft, node_id, min(data), tensors[0]):
                break
            tensors.insert(0, data.pop())
    return None


def _passes_scores_on(draft: Draft, node_id: int, operand: int, result: int) -> bool:
    """Element by element, or by gathering the ranks' shares of a vocabulary and cutting its padding off."""
    rule = draft.rule(node_id)
    if rule.op == "AllGather" or (rule.op == "Slice" and draft.shape(operand)[:-1] == draft.shape(result)[:-1]):
        producer = draft.producer(operand)
        return rule.op == "AllGather" or (producer is not None and draft.rule(producer).op == "AllGather")
    keeps_classes = draft.shape(operand)[-1:] == draft.shape(result)[-1:]
    return keeps_classes and (draft.kind(node_id) in ("map", "softmax", "quantize") or draft.is_view(node_id))


def _is_language(draft: Draft, logits: int) -> bool:
    if len(draft.shape(logits)) != 3:
        return False
    if lookups := token_lookups(draft):
        return (draft.shape(logits)[-1] or 0) >= (draft.shape(draft.nodes[lookups[0]].inputs[0])[0] or 0)
    # It is given embeddings, or is the last stage of a pipeline.
    return is_decoder(draft) or bool(draft.analysis.structure.nodes_that(lambda rule: rule.op == "Receive"))


def is_decoder(draft: Draft) -> bool:
    operators = attention_operators(draft.analysis.structure)
    is_causal = any(canonical_attributes(draft.ops[n]).get("is_causal") for n in operators)
    return (
        is_causal
        or bool(draft.cache)
        or any(
            _is_triangle(draft, n)
            for n in draft.analysis.structure.nodes_that(lambda rule: rule.traits.orders_positions)
        )
    )


def _is_triangle(draft: Draft, node_id: int) -> bool:
    """Whether a comparison gives a mask with an axis for the queries and one for the keys."""
    sizes = draft.shape(draft.results(node_id)[0])[-2:]
    return len(sizes) == 2 and 1 not in sizes


def find_routers(draft: Draft) -> set[int]:
    """The products whose results only choose among experts."""
    structure = draft.analysis.structure
    scores = [draft.operand(n, "scores") for n in structure.nodes_that(lambda rule: rule.weights.active_share)]
    if scores:
        scores += [draft.nodes[n].inputs[0] for n in structure.nodes_that(lambda rule: rule.op == "TopK")]
    routers, waiting = set(), [(t, 0) for t in scores if t is not None]
    for tensor_id, distance in waiting:
        node_id = draft.producer(tensor_id)
        if node_id is None or draft.is_folded[node_id] or distance > _MAX_NODES_AFTER_PRODUCT:
            continue
        if draft.rule(node_id).layers:
            routers.add(node_id)
        else:
            waiting += [(t, distance + 1) for t in draft.topology.reads[node_id][:2]]
    return {
        node_id
        for node_id in routers
        if draft.kind(node_id) == "product" and not draft.rule(node_id).weights.active_share
    }
