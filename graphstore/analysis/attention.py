"""Finds attention, whether it is one operator or is written out as two products around a softmax."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from graphstore.analysis.structure import Structure
from graphstore.fusions import steps_of
from graphstore.ops.signatures import slot_of

# Between a softmax and either of its products.
_MAX_NODES_BETWEEN = 64
_PRODUCTS, _BETWEEN = steps_of("attention")[:2]
_CACHED_OPERANDS = ("key", "value", "past_key", "past_value", "past", "latent", "rotary_key")


class WrittenOut(NamedTuple):
    # The product of queries and keys, and that of probabilities and values.
    scoring: int
    softmax: int
    mixing: int
    # Those three, and the nodes on the way from one to the next.
    members: frozenset[int]


class Operands(NamedTuple):
    """The tensors that one attention takes, before any of its own rearranging."""

    queries: list[int]
    keys_and_values: list[int]


def attention_operators(structure: Structure) -> list[int]:
    return structure.nodes_that(lambda rule: rule.op == "Attention")


def written_out_attention(structure: Structure, is_folded: list[bool]) -> list[WrittenOut]:
    return structure.once(_written_out, is_folded)


def _written_out(structure: Structure, is_folded: list[bool]) -> list[WrittenOut]:
    nodes, topology = structure.graph.nodes, structure.topology

    def writers(node_id: int) -> list[int]:
        return [p for t in topology.reads[node_id] if (p := topology.producers[t]) is not None and not is_folded[p]]

    def readers(node_id: int) -> list[int]:
        return [n for t in nodes[node_id].outputs if t is not None for n in structure.readers[t] if not is_folded[n]]

    def multiplies_results(node_id: int) -> bool:
        """A classifier or a router multiplies by weights instead."""
        factors = [t for t in nodes[node_id].inputs[:2] if t is not None]
        sources = [topology.producers[t] for t in factors if not structure.graph.tensors[t].is_stored]
        return structure.rules[node_id].layers == 1 and len([p for p in sources if p is None or not is_folded[p]]) == 2

    found = []
    for softmax in structure.nodes_that(lambda rule: rule.op == "Softmax"):
        before = _paths_to_product(structure, softmax, writers, multiplies_results)
        after = before and _paths_to_product(structure, softmax, readers, multiplies_results)
        if after:
            found.append(WrittenOut(before[0], softmax, after[0], frozenset(before + after)))
    return found


def _paths_to_product(
    structure: Structure, softmax: int, neighbours: Callable[[int], Iterable[int]], is_wanted: Callable[[int], bool]
) -> list[int]:
    """The nearest product in one direction, then the nodes between it and the softmax. Empty if there is none."""
    reached, came_from = [softmax], dict[int, list[int]]()
    for node_id in reached:
        if structure.kinds[node_id] in _PRODUCTS or len(reached) > _MAX_NODES_BETWEEN:
            continue
        for other in neighbours(node_id):
            if structure.kinds[other] in _BETWEEN or structure.kinds[other] in _PRODUCTS:
                reached += [] if other in came_from else [other]
                came_from.setdefault(other, []).append(node_id)
    products = [n for n in reached if structure.kinds[n] in _PRODUCTS]
    members = list(filter(is_wanted, products))[:1]
    if members and structure.steps[members[0]] > structure.steps[softmax]:
        members += [n for n in products if n != members[0]]  # the probabilities may also weigh relative positions
    for member in members:
        members += [n for n in dict.fromkeys(came_from.get(member, ())) if n not in members]
    return members


def attention_operands(structure: Structure, is_folded: list[bool]) -> list[Operands]:
    nodes, producers = structure.graph.nodes, structure.topology.producers
    found = []
    for node_id in attention_operators(structure):
        node = nodes[node_id]
        slots = [slot_of(node.costed_as, name) for name in _CACHED_OPERANDS]
        cached = [t for slot, t in enumerate(node.inputs) if slot in slots and t is not None]
        found.append(Operands([t for t in node.inputs[:1] if t is not None], cached))
    for each in written_out_attention(structure, is_folded):
        query, key = (t for t in nodes[each.scoring].inputs[:2] if t is not None)
        values = [t for t in nodes[each.mixing].inputs[:2] if t is not None and producers[t] not in each.members]
        found.append(Operands([query], [key, *values]))
    return found
