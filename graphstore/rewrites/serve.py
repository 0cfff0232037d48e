"""Turns a decoder as its framework writes it into the step that an inference server runs."""

from graphstore.analysis.attention import attention_operators, written_out_attention
from graphstore.analysis.blocks import weight_dependent
from graphstore.errors import NotApplicableError
from graphstore.ir.graph import Graph, attributes_of
from graphstore.ops.aliases import IN_PLACE_FORMS, VIEWS
from graphstore.ops.attention import LATENT_ATTENTION, PAST_OPERANDS, SKIPS_MASKED, UPDATES_CACHE
from graphstore.ops.experts import UNIFORM_ROUTING
from graphstore.ops.signatures import canonical_attributes, summed_axes
from graphstore.rewrites.draft import Draft
from graphstore.rewrites.parts import find_head


def serve(draft: Draft) -> Graph:
    structure = draft.analysis.structure
    attentions = [n for n in attention_operators(structure) if draft.rule(n).signature.operands]
    extended = _append_in_place(draft)
    causal = [n for n in attentions if _is_causal(draft, n, extended)]
    if not causal and not draft.cache:
        raise NotApplicableError(
            "it is no decoder, or does not show it: it has no causal attention and no KV cache. "
            "For a decoder, ingest its config"
        )
    draft.assumptions = [text for text in draft.assumptions if "--serving" not in text]  # now settled
    if written_out_attention(structure, draft.is_folded):
        draft.assumptions.append(
            "Some of its attention shows its scores, and is counted in full whatever its mask allows."
        )
    for node_id in structure.nodes_that(
        lambda rule: rule.op in ("Slice", "Split") and (rule.traits.trims or rule.traits.splits)
    ):
        if not (draft.is_folded[node_id] or draft.is_view(node_id)) and draft.nodes[node_id].parent is None:
            draft.become(node_id, VIEWS[draft.rule(node_id).op])
    for node_id in structure.nodes_that(lambda rule: rule.weights.active_share):
        draft.annotate(node_id, {UNIFORM_ROUTING: 1})
        draft.assumptions.append("Each token chooses its experts uniformly at random, which sets how many are read.")
    # An indexer of sparse attention is causal as well.
    indexers = [
        n for n in structure.nodes_that(lambda rule: rule.family == "attention") if "top_k" in draft.nodes[n].attributes
    ]
    learned = weight_dependent(draft.analysis) if any(draft.operand(n, "mask") is not None for n in causal) else set()
    for node_id in dict.fromkeys(causal + [n for n in indexers if draft.nodes[n].attributes.get("is_causal")]):
        _skip_masked(draft, node_id, learned)
    for node_id in attentions:
        if any(draft.operand(node_id, name) in draft.cache for name in PAST_OPERANDS):
            draft.annotate(node_id, {UPDATES_CACHE: 1})
        _absorb_latent(draft, node_id, extended | draft.cache)
    _last_logits(draft)
    return draft.finish(prune=True)


def _is_causal(draft: Draft, node_id: int, extended: set[int]) -> bool:
    if canonical_attributes(draft.ops[node_id]).get("is_causal") or _latent_parts(
        draft, node_id, extended | draft.cache
    ):
        return True
    is_masked = draft.operand(node_id, "mask") is not None and "is_causal" not in draft.nodes[node_id].attributes
    if is_masked and _rearranged_from(draft, draft.operand(node_id, "key"), extended) in extended:
        draft.assumptions.append("Its attention mask is given to it or stored in it, and is taken as causal.")
        return True
    return False


def _skip_masked(draft: Draft, node_id: int, learned: set[int]) -> None:
    """The kernel knows the mask from the positions, so no tensor holds it. A learned bias stays."""
    values = {SKIPS_MASKED: 1}
    if draft.nodes[node_id].attributes.get("chunk_size"):
        values["position"] = draft.analysis.shapes.binding.standard_dims.get("past", 0)
    draft.annotate(node_id, values)
    mask = draft.operand(node_id, "mask")
    if mask is not None and mask not in learned and not _has_weight(draft, mask):
        draft.set_input(node_id, draft.nodes[node_id].inputs.index(mask, 3), None)


def _has_weight(draft: Draft, tensor_id: int) -> bool:
    """Whether a tensor that follows from stored data alone is made with a weight, as a relative position bias is."""
    found = [tensor_id]
    for member in found:
        if (node_id := draft.producer(member)) is not None and not draft.rule(node_id).traits.reads_only_shape:
            found += [t for t in draft.topology.reads[node_id] if t not in found]
    return any(draft.roles[t] == "weight" for t in found)


def _append_in_place(draft: Draft) -> set[int]:
    """Where the graph itself joins the past to the new rows, the past already lies in the result. Gives the results."""
    extended = set()
    holders = [t for t in draft.inputs if t in draft.cache]
    for held in holders:
        for node_id, slot in draft.uses[held]:
            node, rule = draft.nodes[node_id], draft.rule(node_id)
            others = [t for t in node.inputs if t is not None and t != held]
            if slot == 0 and draft.is_view(node_id):
                holders += draft.results(node_id)
            elif rule.traits.extends and slot == 0 and rule.op in IN_PLACE_FORMS:
                draft.become(node_id, IN_PLACE_FORMS[rule.op])
                extended.update(draft.results(node_id))
            elif rule.traits.extends and all(draft.specs[t].elements == 0 and draft.is_fixed(t) for t in others):
                # Exporters join an empty tensor to the past first.
                draft.become(node_id, "Identity", inputs=(held,), attributes=attributes_of({}))
                holders += draft.results(node_id)
    return extended


def _rearranged_from(draft: Draft, tensor_id: int | None, ends: set[int]) -> int | None:
    """Goes back through nodes that only rearrange, as far as one of `ends` or other work."""
    while (producer := draft.producer(tensor_id)) is not None and tensor_id not in ends:
        if draft.kind(producer) not in ("layout", "transpose") or draft.rule(producer).traits.extends:
            break
        tensor_id = draft.nodes[producer].inputs[0]
    return tensor_id


def _latent_parts(draft: Draft, node_id: int, cached: set[int]) -> tuple[list[int], list[int]] | None:
    """Where keys and values are expanded from a cache: the nodes that do it, the product first, and the cache."""
    product = draft.producer(_rearranged_from(draft, draft.operand(node_id, "value"), cached))
    if product is None or draft.kind(product) != "product" or not draft.weight_behind(draft.operand(product, "right")):
        return None
    latent = _rearranged_from(draft, draft.operand(product, "left"), cached)
    if latent is None or latent not in cached:
        return None
    members, sources, made = [product], [latent], draft.results(product)
    for tensor_id in made:
        for reader in {n for n, _ in draft.uses[tensor_id]} - {node_id}:
            if draft.analysis.costs.nodes[reader].flops != 0 or tensor_id in draft.outputs:
                return None
            members.append(reader)
            made += [t for t in (*draft.results(reader), draft.written_into(reader)) if t is not None and t not in made]
            others = (_rearranged_from(draft, t, cached) for t in draft.topology.reads[reader] if t not in made)
            sources += [t for t in others if t is not None and t in cached and t not in sources]
    return (members, sources) if draft.operand(node_id, "key") in made else None


def _absorb_latent(draft: Draft, node_id: int, cached: set[int]) -> None:
    if (parts := _latent_parts(draft, node_id, cached)) is None:
        return
    (product, *others), (latent, *rotary) = parts
    for member in others:
        draft.remove(member)
    node = draft.nodes[node_id]
    positions = [draft.operand(node_id, "mask")] if "top_k" in node.attributes else []
    inputs = (node.inputs[0], draft.operand(product, "right"), latent, next(iter(rotary), None), *positions)
    kept = {name: value for name, value in node.attributes.items() if name in (SKIPS_MASKED, "is_causal", "top_k")}
    kept["q_num_heads"] = canonical_attributes(draft.ops[node_id])["q_num_heads"]
    kept["transB"] = 1 if summed_axes(draft.ops[product], 1) == [1] else 0
    draft.become(node_id, LATENT_ATTENTION, inputs=inputs, attributes=attributes_of(kept))


def _last_logits(draft: Draft) -> None:
    head = find_head(draft)
    if head is None or not head.is_language:
        return
    hidden = draft.operand(head.product, "left")
    if hidden is None or any(len(draft.shape(t)) != 3 for t in (hidden, *head.tensors)):
        draft.assumptions.append("Its logits are computed for every position, since its head takes them flattened.")
        return
    batch, steps, width = draft.shape(hidden)
    last = draft.add_like(hidden, "last", shape=(batch, 0 if steps == 0 else 1, width))
    draft.insert(
        head.product - 1,
        draft.new_node(head.product, VIEWS["Slice"], [hidden], [last], "Slice", starts=[-1], ends=[steps], axes=[1]),
    )
    draft.set_input(head.product, 0, last)
    for tensor_id in head.tensors:
        draft.resize(tensor_id, (*draft.shape(last)[:2], draft.shape(tensor_id)[2]))
