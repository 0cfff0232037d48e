"""One rank's graph under tensor, expert and sequence parallelism, in Megatron's layout.

A few factors are put on the ranks: heads, experts, the vocabulary, and the width between two products. The operators'
signatures carry each from there.
"""

from fractions import Fraction
from math import lcm, prod

from graphstore.analysis.blocks import weight_dependent
from graphstore.errors import ModelError, NotApplicableError
from graphstore.ir.graph import Graph
from graphstore.ops.attention_axes import BATCH_AND_HEADS
from graphstore.ops.axes import factors_in
from graphstore.ops.collectives import ALL_GATHER, REDUCE_SCATTER
from graphstore.ops.registry import Axes
from graphstore.ops.signatures import axes_of
from graphstore.ops.training import FROM_INPUTS, LINEAR, gradient_of
from graphstore.rewrites.draft import Draft, is_float
from graphstore.rewrites.partition import Plan, partition
from graphstore.rewrites.parts import find_head, token_lookups
from graphstore.rewrites.propagation import INPUTS, Part, Placement, Region, Split

# vLLM pads a vocabulary to a multiple of this.
_VOCABULARY_MULTIPLE = 64
# Routers and low-rank projections, which Megatron leaves whole too, are less of the work than this.
_MAX_WHOLE_SHARE = 0.1


def shard(draft: Draft, ranks: int, expert_ranks: int, for_training: bool) -> Graph:
    """Experts are spread over `expert_ranks` of the same ranks, and each expert's width over what that leaves.

    For training, the work between the split layers is split by position.
    """
    planner = _Planner(draft, ranks, expert_ranks)
    planner.split_required()
    planner.split_widths()
    has_sums = any(placed.is_partial and draft.rule(n).layers for n, placed in planner.placements.items())
    # A stage of a long pipeline may hold only the embedding, or nothing.
    if not has_sums and not draft.analysis.structure.nodes_that(lambda rule: rule.family == "communication"):
        raise NotApplicableError("it has no pair of matrix products to split")
    planner.note_whole_work()
    partial, passing = planner.partial_sums()
    by_position = planner.split_positions(partial, passing) if for_training else {}
    partition(draft, Plan(ranks, planner.placements, by_position, partial, passing, for_training))
    if expert_ranks > 1:
        _hold_some_experts(draft, expert_ranks)
    return draft.finish(prune=True)


def spread_experts(draft: Draft, ranks: int) -> Graph:
    """With no tensor parallelism a rank has its own tokens. It gathers all for its experts, and returns results."""
    layers = draft.analysis.structure.nodes_that(lambda rule: rule.weights.active_share)
    if any(draft.operand(node_id, "scores") is None for node_id in layers):
        raise ModelError(
            f"its experts are written out, so they need --tensor-parallel {ranks} beside --expert-parallel"
        )
    _hold_some_experts(draft, ranks)
    for node_id in layers:
        result, group = draft.results(node_id)[0], {"ranks": ranks, "stride": 1, "axis": 0}
        wholes = []
        for tensor_id in (*draft.topology.reads[node_id][:2], result):
            rows, *others = draft.shape(tensor_id)
            wholes.append(draft.add_like(tensor_id, "all", shape=(rows and rows * ranks, *others)))
        for slot, whole in enumerate(wholes[:2]):
            draft.insert(
                node_id - 1, draft.new_node(node_id, ALL_GATHER, [draft.nodes[node_id].inputs[slot]], [whole], **group)
            )
            draft.set_input(node_id, slot, whole)
        draft.declare(result)
        draft.insert(node_id, draft.new_node(node_id, REDUCE_SCATTER, wholes[2:], [result], **group))
        draft.become(node_id, draft.nodes[node_id].costed_as, outputs=tuple(wholes[2:]))
    return draft.finish()


def _hold_some_experts(draft: Draft, ranks: int) -> None:
    stacks: dict[int, int] = {}
    for node_id in draft.analysis.structure.nodes_that(lambda rule: rule.weights.active_share):
        axes, node = axes_of(draft.ops[node_id]), draft.analysis.graph.nodes[node_id]
        if axes is None or "expert" in (axes.outputs[0] or ()):
            raise ModelError(
                f"{node.label} runs every expert on every token, so its experts cannot be spread over ranks"
            )
        for tensor_id, layout in zip(node.inputs, axes.inputs):
            if tensor_id is not None and layout and layout[0] == "expert":
                count = draft.shape(tensor_id)[0] or 0
                if count % ranks:
                    raise ModelError(f"{node.label} has {count:,} experts, which {ranks} ranks cannot share evenly")
                stacks |= dict.fromkeys(draft.weight_behind(tensor_id) or [tensor_id], count // ranks)
                draft.annotate(node_id, {"experts": count})
    if not stacks:
        raise ModelError("--expert-parallel needs a model with experts. Drop it")
    for tensor_id, count in stacks.items():
        draft.resize(tensor_id, (count, *draft.shape(tensor_id)[1:]))


def _has_factor(axes: Axes, factor: str) -> bool:
    return any(factor in factors_in(axis) for layout in axes.inputs for axis in layout or ())


class _Planner:
    def __init__(self, draft: Draft, ranks: int, expert_ranks: int) -> None:
        self.draft, self.ranks, self.structure = draft, ranks, draft.analysis.structure
        self.part, self.expert_part = Part(Fraction(1, ranks)), Part(Fraction(expert_ranks, ranks))
        self.placements: dict[int, Placement] = {}
        # Masks and positions are never split. A rank makes them whole, and takes its part.
        self.follows = {t for t, role in enumerate(draft.roles) if role in ("weight", "quantization")} | draft.cache
        for node_id in draft.topology.order:
            rule, reads = draft.rule(node_id), draft.topology.reads[node_id]
            if rule.family == "communication" or not (rule.traits.reads_only_shape or self.follows.isdisjoint(reads)):
                self.follows.update(draft.results(node_id))

    def is_free(self, node_id: int) -> bool:
        return node_id not in self.placements and self.draft.rule(node_id).family != "communication"

    def accept(self, region: Region) -> None:
        if region.uneven:
            raise ModelError(f"{region.uneven[0]}, which {self.ranks} ranks cannot share evenly")
        self.placements |= region.placements

    def split_required(self) -> None:
        draft, region = self.draft, Region(self.draft, self.follows, self.is_free, is_required=True)
        for node_id in self.structure.nodes_that(lambda rule: rule.layers and rule.family in ("attention", "matmul")):
            axes = None if draft.is_folded[node_id] else axes_of(draft.ops[node_id])
            if axes and _has_factor(axes, "head"):
                region.seed(node_id, self.heads(axes))
            elif axes and _has_factor(axes, BATCH_AND_HEADS) and (batch := self.merged_batch(node_id)):
                region.seed(node_id, {BATCH_AND_HEADS: self.part._replace(copies=batch)})
            elif axes and _has_factor(axes, "inner"):
                region.seed(node_id, {"inner": self.expert_part})
        region.spread()
        self.accept(region)
        self.split_vocabulary()

    def heads(self, axes: Axes) -> dict[str, Part]:
        """With fewer KV heads than ranks, each is held by several."""
        shared = axes.sizes.get("kv_head", 1)
        if self.ranks % shared:
            return {"head": self.part, "kv_head": self.part}
        return {"head": self.part} | ({"kv_head": Part(Fraction(1, shared))} if shared > 1 else {})

    def merged_batch(self, node_id: int) -> int | None:
        """The batch of an attention whose first axis was made of it and the heads. None if that has no heads."""
        draft, tensor_id = self.draft, self.draft.nodes[node_id].inputs[0]
        while (producer := draft.producer(tensor_id)) is not None and not draft.rule(producer).layers:
            source = draft.nodes[producer].inputs[0]
            if draft.rule(producer).op == "Reshape" and draft.shape(source)[-1:] != draft.shape(tensor_id)[-1:]:
                merged = draft.shape(draft.nodes[node_id].inputs[0])[0] or 1
                return merged * (draft.shape(tensor_id)[-1] or 1) // (draft.shape(source)[-1] or 1) or None
            tensor_id = source
        return None

    def split_vocabulary(self) -> None:
        draft, region = self.draft, Region(self.draft, self.follows, self.is_free, is_required=True)
        head, lookups = find_head(draft), token_lookups(draft)
        heads = [head.product] if head and head.is_language else []
        for node_id in filter(self.is_free, lookups + heads):
            axes, node = axes_of(draft.ops[node_id]), draft.nodes[node_id]
            slot = 0 if node_id in lookups else 1
            factor = axes and (axes.summed[0] if node_id in lookups else (axes.outputs[0] or "n")[-1])
            if axes and factor in (layout := list(axes.inputs[slot] or ())):
                tokens = draft.shape(node.inputs[slot])[layout.index(factor)] or 1
                region.seed(node_id, {factor: self.padded(tokens)})
        region.spread()
        self.accept(region)

    def padded(self, tokens: int) -> Part:
        if tokens % self.ranks == 0:
            return self.part
        multiple = lcm(_VOCABULARY_MULTIPLE, self.ranks)
        rows = -(-tokens // multiple) * multiple
        self.draft.assumptions.append(f"Its vocabulary of {tokens:,} is padded to {rows:,}, as vLLM pads it.")
        return Part(Fraction(rows // self.ranks, tokens))

    def split_widths(self) -> None:
        """Tries each product as one that sums over a split width. Plain pairs go before a state-space layer's."""
        draft = self.draft
        products = [n for n in self.structure.nodes_that(lambda rule: rule.family == "matmul") if self.has_weight(n)]
        for only_pairs in (True, False):
            tried: set[int | None] = set()
            for node_id in filter(self.is_free, products):
                axes = axes_of(draft.ops[node_id])
                if axes is None or not axes.summed or draft.nodes[node_id].inputs[0] in tried:
                    continue
                region = Region(draft, self.follows, self.is_free, is_required=False)
                region.seed(node_id, {axes.summed[0]: self.expert_part if _has_factor(axes, "expert") else self.part})
                region.spread()
                if region.is_closed and self.is_layer(region, only_pairs):
                    self.accept(region)
                elif not region.is_closed:
                    tried.update(t for t, split in region.reached.items() if split.axis == len(draft.shape(t)) - 1)

    def has_weight(self, node_id: int) -> bool:
        return not self.draft.is_folded[node_id] and bool(
            self.draft.weight_behind(self.draft.operand(node_id, "right"))
        )

    def is_layer(self, region: Region, only_pairs: bool) -> bool:
        """Whether products split their results and others sum over them. In a pair no other sum lies between."""
        placed, steps = region.placements, self.structure.steps
        sums = [n for n in placed if placed[n].is_partial]
        contractions = [n for n in placed if self.draft.rule(n).layers]
        rows, columns = (
            [n for n in contractions if n in sums],
            [n for n in contractions if not placed[n].splits[INPUTS][0]],
        )
        if not any(map(self.has_weight, columns)) or not all(map(self.has_weight, rows)):
            return False
        return len(rows) == len(sums) and steps[columns].max() < steps[rows].min() if only_pairs else not region.uneven

    def note_whole_work(self) -> None:
        costs = self.draft.analysis.costs
        whole = [n for n, cost in enumerate(costs.nodes) if cost.macs and n not in self.placements]
        if sum(costs.nodes[n].macs or 0 for n in whole) > _MAX_WHOLE_SHARE * costs.totals["known_macs"]:
            self.draft.assumptions.append(
                f"{len(whole):,} contractions, such as {self.draft.nodes[whole[0]].label}, fit no pattern of "
                "Megatron's and are taken to run whole on every rank."
            )

    def partial_sums(self) -> tuple[set[int], set[int]]:
        """The tensors that are one term of a sum, and the nodes that may come before the terms are added.

        Sums and rearrangements may, so that a layer needs only one collective.
        """
        partial, passing = set[int](), set[int]()
        for node_id in self.draft.topology.order:
            placed = self.placements.get(node_id)
            if (
                placed is None
                and not partial.isdisjoint(self.draft.topology.reads[node_id])
                and self.passes(node_id, partial)
            ):
                passing.add(node_id)
            if node_id in passing or (placed and placed.is_partial):
                partial.update(self.draft.results(node_id)[:1])
        return partial, passing

    def passes(self, node_id: int, partial: set[int]) -> bool:
        draft, rule, node = self.draft, self.draft.rule(node_id), self.draft.nodes[node_id]
        terms = [
            t for t in draft.topology.reads[node_id] if t in partial and any(n == node_id for n, _ in draft.uses[t])
        ]
        if (
            not terms
            or not node.outputs
            or node.bodies
            or any(len(draft.uses[t]) > 1 or t in draft.outputs for t in terms)
        ):
            return False
        if rule.traits.adds:  # one rank may add a bias for all
            is_linear = all(t in terms or self.is_bias(t) for t in draft.topology.reads[node_id])
        elif rule.family in ("movement", "reduction") or rule.op == "Where":
            is_linear = (gradient_of(rule) or FROM_INPUTS).saves is LINEAR.saves and not node.attributes.get("p")
        else:
            is_linear = rule.traits.applies_scale and len(terms) == 1
        before, after = draft.specs[terms[0]], draft.specs[draft.results(node_id)[0]]
        return (
            is_linear
            and not rule.traits.splits
            and (after.elements or 0) <= (before.elements or 0)
            and (not rule.traits.is_cast or (after.bytes or 0) <= (before.bytes or 0))
        )

    def is_bias(self, tensor_id: int) -> bool:
        """A weight, or rows of one that each token's expert picks."""
        draft, producer = self.draft, self.draft.producer(tensor_id)
        if producer is not None and draft.rule(producer).weights.active_share and not draft.rule(producer).layers:
            return bool(draft.weight_behind(draft.nodes[producer].inputs[0]))
        return bool(draft.weight_behind(tensor_id))

    def split_positions(self, partial: set[int], passing: set[int]) -> dict[int, Placement]:
        """Sequence parallelism: each sum of a layer's results leaves a rank only some of the positions."""
        draft = self.draft

        def admits(node_id: int) -> bool:
            axes = axes_of(draft.ops[node_id])
            is_plain = not draft.rule(node_id).layers and draft.rule(node_id).family != "loss" and axes is not None
            is_apart = (
                axes is not None
                and (axes.pieces is None or axes.pieces != "a1")
                and "a1" not in (*axes.whole, *axes.summed)
            )
            return is_plain and is_apart and node_id not in self.placements and node_id not in passing

        region = Region(draft, weight_dependent(draft.analysis), admits, is_required=True)
        for tensor_id in sorted(partial):
            shape = draft.shape(tensor_id)
            if (
                len(shape) == 3
                and (shape[1] or 0) >= self.ranks
                and is_float(draft.specs[tensor_id])
                and prod(s or 1 for s in shape[2:]) > 1
            ):
                steps = shape[1] or 1
                region.reach(tensor_id, Split(1, Part(Fraction(-(-steps // self.ranks), steps))))
        region.spread()
        return {} if region.uneven else region.placements
