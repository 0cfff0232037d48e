"""llama.cpp's mixes, such as Q4_K_M: each matrix gets a type by its part in the model and by its layer.

The choices are those of `llama-quantize` with no importance matrix.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphstore.analysis.attention import attention_operators, written_out_attention
from graphstore.analysis.blocks import find_blocks
from graphstore.errors import NotApplicableError
from graphstore.ir.dtypes import DTYPES
from graphstore.ir.graph import Graph
from graphstore.rewrites.draft import Draft
from graphstore.rewrites.parts import find_head, find_routers, token_lookups
from graphstore.rewrites.retype import Weight, finish_retyping

MIXES = ("q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m")
# For a matrix whose rows are not whole blocks of 256.
_FALLBACKS = {"q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
# Mixtral has this many experts, and Llama-2-70B this many layers. llama.cpp tells those models by them.
_MIXTRAL_EXPERTS, _LAYERS_OF_70B = 8, 80
_MAX_NODES_BETWEEN_PRODUCTS = 200


class _Part(NamedTuple):
    # "key", "value", "output" (of attention), "down", "head", or "plain".
    name: str
    # Its place among the layers that have such a part, and their number.
    layer: int = 0
    layers: int = 1

    @property
    def is_sensitive(self) -> bool:
        """The first and last eighth of the layers, and every third between."""
        eighth = self.layers // 8
        return self.layer < eighth or self.layer >= 7 * self.layers // 8 or (self.layer - eighth) % 3 == 2


def quantize_as_mix(draft: Draft, mix: str, keep: Sequence[str], quantize: Sequence[str]) -> Graph:
    head = find_head(draft)
    if head is None or not head.is_language:
        raise NotApplicableError(f"{mix} is a mix for language models. Give one type, such as {mix[:4]}")
    kept, asked = draft.weights_named(keep, "--keep"), draft.weights_named(quantize, "--quantize")
    model = _Model(draft)
    parts = model.parts() | {head.product: _Part("head")}
    quantised = {*token_lookups(draft), *model.products} - find_routers(draft)
    changed: list[int] = []
    for tensor_id in (t for t in draft.weights if t not in kept):
        weight = Weight(draft, tensor_id)
        if not weight.can_change:
            continue
        users = [node_id for node_id, slot in weight.uses if weight.depth(node_id, slot) or node_id not in parts]
        dtype = "float32"
        if len(draft.shape(tensor_id)) > 1 and (tensor_id in asked or quantised.intersection(users)):
            # An embedding that is also the head is typed as the head.
            part = next((parts[n] for n in reversed(users) if n in parts), _Part("plain"))
            if any(draft.operand(node_id, "down_weight") in weight.copies for node_id in users):
                part = part._replace(name="down")  # of experts that are one operator
            dtype = _fitting(model.type_of(part, mix), weight.row_length)
        weight.retype(dtype, None)
        changed += weight.copies
    if not changed:
        raise NotApplicableError(f"it has no weights that can become {mix}: they are packed already")
    return finish_retyping(draft, changed)


def _fitting(dtype: str, row_length: int) -> str:
    choices = (dtype, _FALLBACKS.get(dtype, dtype))
    return next((each for each in choices if row_length % DTYPES[each].block_elements == 0), "float16")


class _Model:
    def __init__(self, draft: Draft) -> None:
        self.draft, structure = draft, draft.analysis.structure
        self.products = [
            node_id
            for node_id in draft.topology.order
            if draft.rule(node_id).layers
            and draft.rule(node_id).family != "convolution"
            and any(map(draft.weight_behind, draft.nodes[node_id].inputs))
        ]
        self.is_product = set(self.products)
        # Each attention's node, with its keys and its values.
        self.attentions = {
            node_id: (draft.operand(node_id, "key"), draft.operand(node_id, "value"))
            for node_id in attention_operators(structure)
        }
        for each in written_out_attention(structure, draft.is_folded):
            self.attentions[each.mixing] = (draft.nodes[each.scoring].inputs[1], draft.nodes[each.mixing].inputs[1])
        self.blocks = {node_id: n for n, block in enumerate(find_blocks(draft.analysis)) for node_id in block}
        self.layers = max(self.blocks.values(), default=0) + 1
        self.experts = max((draft.shape(draft.results(n)[0])[-1] or 0 for n in find_routers(draft)), default=0)
        self.has_grouped_queries = False

    def upstream(self, tensor_id: int | None) -> Iterator[int]:
        """The nodes that lead to a tensor, nearest first, back to a product with a weight or an attention."""
        found = [n for n in [self.draft.producer(tensor_id)] if n is not None]
        for node_id in found:
            yield node_id
            if node_id in self.is_product or node_id in self.attentions or len(found) > _MAX_NODES_BETWEEN_PRODUCTS:
                continue
            if not self.draft.rule(node_id).traits.reads_only_shape:
                producers = map(self.draft.producer, self.draft.topology.reads[node_id])
                found += [n for n in dict.fromkeys(producers) if n is not None and n not in found]

    def source(self, tensor_id: int | None) -> int | None:
        return next((node_id for node_id in self.upstream(tensor_id) if node_id in self.is_product), None)

    def parts(self) -> dict[int, _Part]:
        parts = {node_id: self.part_of(node_id) for node_id in self.products}
        steps = self.draft.analysis.structure.steps
        for number, node_id in enumerate(sorted(self.attentions, key=steps.__getitem__)):
            key, value = map(self.source, self.attentions[node_id])
            query = self.source(self.draft.nodes[node_id].inputs[0])
            if key is not None:
                parts[key] = _Part("key")
            # One matrix for queries, keys and values is typed as that for values.
            if (value := query if self.attentions[node_id] == (None, None) else value) is not None:
                parts[value] = _Part("value", number, len(self.attentions))
                self.has_grouped_queries |= query is not None and self.width(value) < self.width(query)
        return parts

    def width(self, product: int) -> int:
        return self.draft.shape(self.draft.results(product)[0])[-1] or 0

    def part_of(self, product: int) -> _Part:
        """Attention's output follows an attention, and a down projection an activation, with no norm between."""
        name, place = "plain", (self.blocks.get(product, 0), self.layers)
        for node_id in self.upstream(self.draft.nodes[product].inputs[0]):
            family = self.draft.rule(node_id).family
            if node_id in self.attentions:
                return _Part("output")
            if family in ("normalization", "reduction", "recurrent"):
                return _Part("plain", *place)
            name = "down" if family == "activation" else name
        return _Part(name, *place)

    def type_of(self, part: _Part, mix: str) -> str:
        usual, is_mixtral = mix[:4], self.experts == _MIXTRAL_EXPERTS
        if part.name == "head":
            return "q6_k"
        if part.name in ("key", "value") and is_mixtral:
            return "q8_0"
        if part.name == "value":
            dtype = _value_type(part, mix)
            is_70b = self.layers == _LAYERS_OF_70B and self.has_grouped_queries
            return "q5_k" if is_70b and dtype in ("q3_k", "q4_k") else dtype
        if part.name == "output" and is_mixtral:
            return usual if mix == "q3_k_l" else "q5_k"
        if part.name == "output":
            return {"q3_k_m": "q4_k", "q3_k_l": "q5_k"}.get(mix, usual)
        return _down_type(part, mix) if part.name == "down" else usual


def _value_type(part: _Part, mix: str) -> str:
    if mix == "q3_k_m":
        return "q5_k" if part.layer < 2 else "q4_k"
    if mix == "q3_k_l" or (mix == "q4_k_s" and part.layer < 4):
        return "q5_k"
    return "q6_k" if mix in ("q4_k_m", "q5_k_m") and part.is_sensitive else mix[:4]


def _down_type(part: _Part, mix: str) -> str:
    if mix == "q3_k_m":
        return "q5_k" if part.layer < part.layers // 16 else "q4_k"
    if mix == "q3_k_l" or (mix == "q4_k_s" and part.layer < part.layers // 8):
        return "q5_k"
    return "q6_k" if mix in ("q4_k_m", "q5_k_m") and part.is_sensitive else mix[:4]
