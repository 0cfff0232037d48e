"""Finds a decoder's attention cache among its inputs, outputs and buffers, by how they are used."""

from collections.abc import Iterable

from graphstore.analysis.attention import attention_operands
from graphstore.analysis.results import Shapes
from graphstore.analysis.structure import Structure
from graphstore.ir.dtypes import INDEX_DTYPES
from graphstore.ops.attention import PAST_OPERANDS
from graphstore.ops.registry import is_in_place

# A cache has at least the axes batch, position and width. One for each head has four.
_LEAST_RANK, _PER_HEAD_RANK = 3, 4


def find_cache(structure: Structure, shapes: Shapes, is_folded: list[bool]) -> tuple[set[int], set[int]]:
    """All the cache's tensors, and those that make it up after this step."""
    graph, specs = structure.graph, shapes.specs
    ends = (*graph.inputs, *graph.outputs, *structure.once(_buffers))
    ranks = {t: len(specs[t].shape or range(_PER_HEAD_RANK)) for t in ends if specs[t].dtype not in INDEX_DTYPES}
    candidates = {t: rank for t, rank in ranks.items() if rank >= _LEAST_RANK}
    return structure.once(_find, candidates, is_folded, key=candidates)


def _buffers(structure: Structure) -> list[int]:
    return [t for t in structure.stored if structure.graph.tensors[t].declared_role in ("buffer", "cache")]


def _find(structure: Structure, ranks: dict[int, int], is_folded: list[bool]) -> tuple[set[int], set[int]]:
    graph = structure.graph
    outputs = set(graph.outputs)
    declared = {
        t for t in (*graph.inputs, *outputs, *structure.once(_buffers)) if graph.tensors[t].declared_role == "cache"
    }
    # A trace that could not follow the model's cache stores a buffer of no known size in its place.
    declared.update(t for t in structure.once(_buffers) if graph.tensors[t].declared_shape == (None,) * _PER_HEAD_RANK)
    if declared or len(ranks) < 2:
        presents = declared & outputs
        return declared, presents or declared
    finder = _Finder(structure, ranks, is_folded)
    presents, renewed = finder.presents()
    if not presents:
        fixed = finder.updated_in_place()
        return fixed, fixed
    # A step that only reads the encoder's keys and values does not return them, yet they stay cached.
    read = [finder.sources(each.keys_and_values) & finder.read_by_attention for each in finder.attentions]
    kept = {t for tensors in read if tensors.isdisjoint(renewed) for t in tensors.intersection(graph.inputs, ranks)}
    return presents | renewed | kept, presents | kept


class _Finder:
    def __init__(self, structure: Structure, ranks: dict[int, int], is_folded: list[bool]) -> None:
        self.structure, self.ranks, self.is_folded = structure, ranks, is_folded
        self.given = set(ranks).difference(structure.graph.outputs)
        self.attentions = attention_operands(structure, is_folded)
        queries = self.sources(t for each in self.attentions for t in each.queries)
        self.read_by_attention = self.sources(t for each in self.attentions for t in each.keys_and_values) - queries

    def sources(self, tensor_ids: Iterable[int]) -> set[int]:
        """These tensors, and all that they are only rearranged, converted or scaled copies of."""
        found = list(dict.fromkeys(tensor_ids))
        seen = set(found)
        for tensor_id in found:
            new = [t for t in self.copied_into(tensor_id) if t not in seen]
            found += new
            seen.update(new)
        return seen

    def copied_into(self, tensor_id: int) -> list[int]:
        structure = self.structure
        node_id = structure.topology.producers[tensor_id]
        if node_id is None or self.is_folded[node_id]:
            return []
        node, rule = structure.graph.nodes[node_id], structure.rules[node_id]
        slot = node.outputs.index(tensor_id)
        if node.bodies:
            results = [
                rule.inference.body_results(node, body) for body in node.bodies.values() if rule.inference.body_results
            ]
            return [t for each in results for t in each[slot : slot + 1]]
        if rule.op == "Attention":
            pasts = [t for t, name in zip(node.inputs, rule.signature.operands) if name in PAST_OPERANDS]
            return [t for t in pasts[slot - 1 : slot] if t is not None] if slot else []
        operands = [t for t in structure.topology.reads[node_id] if not self.is_fixed(t)]
        if rule.family in ("movement", "quantization"):
            return operands if rule.op == "Concat" or rule.traits.extends else operands[:1]
        return operands if rule.traits.applies_scale and len(operands) == 1 else []

    def is_fixed(self, tensor_id: int) -> bool:
        producer = self.structure.topology.producers[tensor_id]
        if producer is None:
            return self.structure.graph.tensors[tensor_id].is_stored and tensor_id not in self.given
        return self.is_folded[producer] and not self.sources_are_given(producer)

    def sources_are_given(self, node_id: int) -> bool:
        return not self.given.isdisjoint(self.structure.topology.reads[node_id])

    def writers(self, tensor_ids: Iterable[int]) -> list[int]:
        return [n for t in tensor_ids if (n := self.structure.topology.producers[t]) is not None]

    def presents(self) -> tuple[set[int], set[int]]:
        """The outputs that hold the cache, and the inputs that they take the place of."""
        rules, nodes = self.structure.rules, self.structure.graph.nodes
        presents, renewed, unattended = set[int](), set[int](), dict[int, set[int]]()
        for output in self.ranks.keys() & set(self.structure.graph.outputs):
            sources = self.sources([output])
            writers, pasts = self.writers(sources), sources & self.given
            is_attentions = any(
                rules[n].op == "Attention" and not sources.isdisjoint(nodes[n].outputs[1:]) for n in writers
            )
            has_grown = bool(pasts) and any(rules[n].traits.extends for n in writers)
            if is_attentions or not sources.isdisjoint(self.read_by_attention) or (has_grown and self.attentions):
                presents.add(output)
                renewed |= pasts
            elif has_grown and self.ranks[output] >= _PER_HEAD_RANK and not any(rules[n].traits.trims for n in writers):
                unattended[output] = pasts
        # The attention may be an operator that is not known. A streaming convolution's state is cut to length instead.
        if len(unattended) >= 2:
            presents.update(unattended)
            renewed = renewed.union(*unattended.values())
        return presents, renewed

    def updated_in_place(self) -> set[int]:
        """A cache of fixed size is not returned. It has an axis for the heads, unlike a queue of features."""
        nodes, rules = self.structure.graph.nodes, self.structure.rules
        targets = []
        for node_id in self.structure.nodes_that(lambda rule: rule.traits.extends or rule.op == "Attention"):
            node = nodes[node_id]
            if rules[node_id].op == "Attention":
                targets += [
                    t for t, name in zip(node.inputs, rules[node_id].signature.operands) if name in PAST_OPERANDS
                ]
            elif rules[node_id].op != "Concat" and (is_in_place(node) or node.outputs[0] in self.read_by_attention):
                targets += node.inputs[:1]
        found = self.sources(t for t in targets if t is not None) & self.given
        return {t for t in found if self.ranks[t] >= _PER_HEAD_RANK}
