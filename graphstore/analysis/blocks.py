"""Finds a model's repeated blocks, such as a transformer's layers, by how its nodes are joined."""

from itertools import pairwise
from typing import NamedTuple

from graphstore.analysis.results import Analysis
from graphstore.analysis.structure import Structure

# On a skip connection: a projection, its normalisation, and a few views or casts.
_MAX_SKIP_NODES = 6
# Operators that mix positions. A block is one such layer and the feed-forward layer after it.
_MIXING_FAMILIES = ("attention", "convolution", "recurrent")
_MAX_PERIOD = 8


class _Residual(NamedTuple):
    # Places among the working nodes: the first after the fork, and the addition.
    first: int
    last: int


def find_blocks(analysis: Analysis) -> list[list[int]]:
    """The nodes of each block of the forward pass, in order. Empty unless some block is repeated."""
    return analysis.structure.once(_blocks, analysis)


def _blocks(structure: Structure, analysis: Analysis) -> list[list[int]]:
    return _Finder(analysis).blocks()


def weight_dependent(analysis: Analysis) -> set[int]:
    """The results that depend on both weights and inputs, unlike masks and positions, which any rank can make again."""
    nodes, topology, is_folded = analysis.graph.nodes, analysis.topology, analysis.costs.is_folded
    touched = {t for t, role in enumerate(analysis.costs.roles) if role == "weight"}
    found: set[int] = set()
    for node_id in topology.order:
        rule = analysis.structure.rules[node_id]
        is_received = rule.family == "communication" and not topology.reads[node_id]
        if is_received or not (rule.traits.reads_only_shape or touched.isdisjoint(topology.reads[node_id])):
            results = [t for t in nodes[node_id].outputs if t is not None]
            touched.update(results)
            found.update(() if is_folded[node_id] else results)
    return found


class _Finder:
    def __init__(self, analysis: Analysis) -> None:
        self.structure, self.nodes, self.topology = analysis.structure, analysis.graph.nodes, analysis.topology
        self.flowing = weight_dependent(analysis)
        is_folded = analysis.costs.is_folded
        self.order = [
            n for n in self.topology.order if self.nodes[n].parent is None and self.nodes[n].phase == "forward"
        ]
        self.working = [n for n in self.order if not self.flowing.isdisjoint(self.nodes[n].outputs)]
        self.places = {node_id: place for place, node_id in enumerate(self.working)}
        self.fixed = set(self.structure.stored).union(
            t for n in self.order if is_folded[n] for t in self.nodes[n].outputs if t is not None
        )
        self.is_layer = [self.has_weight(n) and self.structure.rules[n].layers > 0 for n in self.working]

    def has_weight(self, node_id: int) -> bool:
        return not self.fixed.isdisjoint(self.topology.reads[node_id])

    def blocks(self) -> list[list[int]]:
        spans = self.residual_blocks()
        if len(spans) < 2:
            spans = self.periodic_blocks()
        steps = {node_id: step for step, node_id in enumerate(self.order)}
        blocks = []
        for first, end in spans:
            # What the file computes just before a block's first result, such as a transposed weight, belongs to it.
            start = steps[self.working[first - 1]] + 1 if first else steps[self.working[0]]
            blocks.append(self.order[start : steps[self.working[end - 1]] + 1])
        return blocks

    def data_of(self, node_id: int) -> list[int]:
        return list(dict.fromkeys(t for t in self.topology.reads[node_id] if t not in self.fixed))

    def residual(self, addition: int) -> _Residual | None:
        """An addition whose one operand is a fork, or a projection of it, from which weights lead to the other."""
        operands = self.data_of(addition)
        if len(operands) != 2:
            return None
        for skip, other in (operands, operands[::-1]):
            for _ in range(_MAX_SKIP_NODES):
                if (first := self.branch(skip, other, addition)) is not None:
                    return _Residual(first, self.places[addition])
                producer = self.topology.producers[skip]
                if (
                    producer is None
                    or len(data := self.data_of(producer)) != 1
                    or len(self.structure.readers[skip]) > 1
                ):
                    break
                skip = data[0]
        return None

    def branch(self, fork: int, end: int, addition: int) -> int | None:
        """The place where a branch leaves the fork, if it leads to `end` through a layer and is not linear.

        An adapter beside a projection is linear, and so is no branch of its own.
        """
        if len(self.structure.readers[fork]) < 2:
            return None
        limit, reached, layered, bent = self.places[addition], {fork}, set[int](), set[int]()
        start = min(self.places.get(n, limit) for n in self.structure.readers[fork])
        for place in range(start, limit):
            node_id = self.working[place]
            reads, results = self.topology.reads[node_id], [t for t in self.nodes[node_id].outputs if t is not None]
            if not reached.isdisjoint(reads):
                reached.update(results)
                layered.update(results if self.is_layer[place] or not layered.isdisjoint(reads) else ())
                bent.update(results if not self.is_linear(node_id) or not bent.isdisjoint(reads) else ())
        return start if end in layered and end in bent else None

    def is_linear(self, node_id: int) -> bool:
        rule = self.structure.rules[node_id]
        scales = len(self.data_of(node_id)) == 1 and (rule.layers == 1 or rule.traits.applies_scale)
        is_plain = scales or rule.traits.adds or rule.family in ("movement", "communication")
        return is_plain and "activation" not in self.nodes[node_id].attributes

    def sublayers(self) -> list[_Residual]:
        """The outermost residual connections, but for those that span a whole series of others."""
        rules = self.structure.rules
        additions = [n for n in self.working if rules[n].traits.adds or "residual" in rules[n].signature.operands]
        found: list[_Residual] = []
        for residual in filter(None, map(self.residual, additions)):
            inner = [other for other in found[-2:] if other.last >= residual.first]
            if len(inner) < 2:
                del found[len(found) - len(inner) :]
                found.append(residual._replace(first=min([residual.first, *(other.first for other in inner)])))
        return found

    def mixes(self, sublayer: _Residual) -> bool:
        rules = self.structure.rules
        members = range(sublayer.first, sublayer.last)
        return any(
            rules[n := self.working[place]].family in _MIXING_FAMILIES or (rules[n].layers and not self.is_layer[place])
            for place in members
        )

    def residual_blocks(self) -> list[tuple[int, int]]:
        """Each as its first place, and the one after its last."""
        groups: list[list[_Residual]] = []
        for sublayer in self.sublayers():
            follows_mixer = bool(groups) and len(groups[-1]) == 1 and self.mixes(groups[-1][0])
            if follows_mixer and not self.mixes(sublayer):
                groups[-1].append(sublayer)
            else:
                groups.append([sublayer])
        spans, tail = [], 0
        for group, following in zip(groups, [*groups[1:], None]):
            end = group[-1].last + 1
            # What follows the addition, such as a norm or an activation. The last block has as much as the one before.
            limit = following[0].first if following else min(end + tail, len(self.working))
            after = next((place for place in range(end, limit) if self.is_layer[place]), limit)
            tail = after - end
            spans.append((group[0].first, after))
        return spans

    def periodic_blocks(self) -> list[tuple[int, int]]:
        """With no skip connections: runs of layers in which the same operators come again and again."""
        starts = [place for place, is_layer in enumerate(self.is_layer) if is_layer]
        bounds = [*starts, len(self.working)]
        labels = [tuple(self.structure.rules[n].op for n in self.working[a:b]) for a, b in pairwise(bounds)]
        spans, at = [], 0
        while at < len(labels):
            repeats = {period: _repeats(labels, at, period) for period in range(1, _MAX_PERIOD + 1)}
            period = max(repeats, key=lambda period: (repeats[period] > 1, period * repeats[period], -period))
            if repeats[period] < 2:
                at += 1
                continue
            for _ in range(repeats[period]):
                spans.append((bounds[at], bounds[at + period]))
                at += period
        return spans


def _repeats(labels: list[tuple[str, ...]], at: int, period: int) -> int:
    unit, count = labels[at : at + period], 1
    while len(unit) == period and labels[at + count * period : at + (count + 1) * period] == unit:
        count += 1
    return count
