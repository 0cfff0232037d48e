"""Carries the split of one axis from node to node, by their signatures, as Shardy and GSPMD do."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from math import prod
from typing import NamedTuple

from graphstore.ops.axes import UNRELATED, factors_in
from graphstore.ops.registry import Axes, Layout
from graphstore.ops.signatures import axes_of
from graphstore.rewrites.draft import Draft

INPUTS, OUTPUTS = 0, 1


class Part(NamedTuple):
    """What one rank holds of a factor."""

    share: Fraction
    # The factor is this many whole copies of what is split, as when the batch is merged with the heads.
    copies: int = 1


class Split(NamedTuple):
    axis: int
    part: Part


class Placement(NamedTuple):
    """How one rank runs a node."""

    factors: dict[str, Part]
    # For the inputs and the outputs, by slot.
    splits: tuple[list[Split | None], list[Split | None]]
    # Its result is one term of a sum over the ranks.
    is_partial: bool = False


class Region:
    """The nodes that some seeds reach. A node that cannot run on a part is an obstacle, and stays whole."""

    def __init__(self, draft: Draft, follows: set[int], admits: Callable[[int], bool], is_required: bool) -> None:
        """It passes only along the tensors in `follows`. One that is not required ends at its first obstacle."""
        self.draft, self.follows, self.admits, self.is_required = draft, follows, admits, is_required
        self.placements: dict[int, Placement] = {}
        self.reached: dict[int, Split] = {}
        self.is_closed = True
        # What the ranks cannot share evenly, as the start of a sentence.
        self.uneven: list[str] = []
        self._waiting: list[int] = []
        self._passed: set[int] = set()
        self._with_pieces: set[int] = set()

    def seed(self, node_id: int, factors: dict[str, Part]) -> None:
        axes = axes_of(self.draft.ops[node_id])
        assert axes is not None
        self._place(node_id, self._placement(node_id, axes, factors))

    def reach(self, tensor_id: int, split: Split) -> None:
        if tensor_id not in self.reached and tensor_id in self.follows:
            self.reached[tensor_id] = split
            self._waiting.append(tensor_id)
        elif self.reached.get(tensor_id) != split and not self.draft.is_fixed(tensor_id):
            self.is_closed = False

    def spread(self) -> None:
        steps = self.draft.analysis.structure.steps
        while (self._waiting or self._with_pieces) and (self.is_closed or self.is_required):
            if self._waiting:
                tensor_id = self._waiting.pop()
                for node_id, side, slot in self._neighbours(tensor_id):
                    self._carry(node_id, side, slot, self.reached[tensor_id])
            else:
                # By now each piece knows its own share. Later nodes go first, since pieces may have pieces.
                for node_id in sorted(self._with_pieces, key=steps.__getitem__, reverse=True):
                    self._with_pieces.discard(node_id)
                    self._place_pieces(node_id)
                    if self._waiting:
                        break

    def _neighbours(self, tensor_id: int) -> Iterator[tuple[int, int, int]]:
        draft = self.draft
        producer = draft.producer(tensor_id)
        if producer is not None and not draft.rule(producer).traits.is_source:
            yield producer, OUTPUTS, draft.nodes[producer].outputs.index(tensor_id)
        elif not (draft.tensors[tensor_id].is_stored or tensor_id in draft.cache):
            self.is_closed = False
        if tensor_id in draft.outputs and tensor_id not in draft.cache:
            self.is_closed = False
        yield from ((node_id, INPUTS, slot) for node_id, slot in draft.uses[tensor_id])

    def _carry(self, node_id: int, side: int, slot: int, split: Split) -> None:
        if placed := self.placements.get(node_id):
            self.is_closed = self.is_closed and placed.splits[side][slot] == split
            return
        axes = axes_of(self.draft.ops[node_id]) if self.admits(node_id) else None
        layout = axes and _layouts(axes, side, slot)
        found = (
            _factor_at(layout[split.axis], split.part, axes) if axes and layout and split.axis < len(layout) else None
        )
        if axes is None or found is None or not _can_carry(axes, found[0]):
            self.is_closed = False
        elif found[0] == axes.pieces:
            self._with_pieces.add(node_id)
        elif found[0] in axes.whole or self._cuts_a_group(node_id, axes, *found):
            self._pass(node_id, axes, dict([found]))
        else:
            self._place(node_id, self._placement(node_id, axes, dict([found])))

    def _cuts_a_group(self, node_id: int, axes: Axes, factor: str, part: Part) -> bool:
        is_norm = self.draft.rule(node_id).family == "normalization"
        return is_norm and factor in axes.sizes and not _divides(axes.sizes[factor], part)

    def _pass(self, node_id: int, axes: Axes, factors: dict[str, Part]) -> None:
        """It needs the whole axis, as a norm over all heads does. The nodes on either side of it are split even so."""
        self.is_closed = False
        if self.is_required and node_id not in self._passed and not self.draft.rule(node_id).layers:
            self._passed.add(node_id)
            uneven = len(self.uneven)
            for tensor_id, split in self._operands(node_id, self._placement(node_id, axes, factors)):
                if not self.draft.is_fixed(tensor_id):
                    self.reach(tensor_id, split)
            del self.uneven[uneven:]

    def _placement(self, node_id: int, axes: Axes, factors: dict[str, Part]) -> Placement:
        draft, node = self.draft, self.draft.nodes[node_id]
        for factor, part in factors.items():
            if factor in axes.sizes and not _divides(axes.sizes[factor], part):
                things = {"head": "heads", "kv_head": "KV heads"}.get(factor, "parts along the split axis")
                self.uneven.append(f"{node.label} has {axes.sizes[factor]:,} {things}")
        inputs, outputs = (
            [_split_of(_layouts(axes, side, slot), draft.shape(t), factors, axes) for slot, t in enumerate(tensor_ids)]
            for side, tensor_ids in enumerate((node.inputs, node.outputs))
        )
        return Placement(factors, (inputs, outputs), is_partial=not factors.keys().isdisjoint(axes.summed))

    def _operands(self, node_id: int, placement: Placement) -> Iterator[tuple[int, Split]]:
        node = self.draft.nodes[node_id]
        for tensor_id, split in zip(node.inputs + node.outputs, placement.splits[INPUTS] + placement.splits[OUTPUTS]):
            if tensor_id is not None and split is not None:
                yield tensor_id, split

    def _place(self, node_id: int, placement: Placement) -> None:
        self.placements[node_id] = placement
        for tensor_id, split in self._operands(node_id, placement):
            size = self.draft.shape(tensor_id)[split.axis]
            if size and not _divides(size, split.part):
                self.uneven.append(
                    f"tensor {self.draft.tensors[tensor_id].name!r} has {size:,} elements along the split axis"
                )
            self.reach(tensor_id, split)

    def _place_pieces(self, node_id: int) -> None:
        """Each piece of a fused projection is split in its own way, and a rank computes its share of each."""
        draft, node, axes = self.draft, self.draft.nodes[node_id], axes_of(self.draft.ops[node_id])
        assert axes is not None and axes.pieces is not None
        is_joining = draft.rule(node_id).op == "Concat"
        whole = draft.results(node_id)[0] if is_joining else draft.topology.reads[node_id][0]
        axis = list(axes.outputs[0] or ()).index(axes.pieces)
        pieces = [] if is_joining else pieces_of(draft, whole, axis)
        known = {t: split for t in pieces if (split := self.reached.get(t)) and split.axis == axis}
        if not known:
            given = next(split for t in (whole, *node.inputs) if t is not None and (split := self.reached.get(t)))
            self._place(node_id, self._placement(node_id, axes, {axes.pieces: given.part}))
            return
        removed = sum((draft.shape(t)[axis] or 0) * (1 - split.part.share) for t, split in known.items())
        part = Part(1 - Fraction(removed) / (draft.shape(whole)[axis] or 1))
        for cutter in dict.fromkeys(draft.topology.producers[t] for t in pieces):
            if cutter is not None and cutter not in self.placements:
                inputs: list[Split | None] = [Split(axis, part), *[None] * (len(draft.nodes[cutter].inputs) - 1)]
                outputs = [None if t is None else known.get(t) for t in draft.nodes[cutter].outputs]
                self._with_pieces.discard(cutter)
                self._place(cutter, Placement({axes.pieces: part}, (inputs, outputs)))


def pieces_of(draft: Draft, whole: int, axis: int) -> list[int]:
    """The tensors that are cut from one along an axis."""
    pieces = []
    for node_id, slot in draft.uses[whole]:
        axes = axes_of(draft.ops[node_id])
        if slot == 0 and axes and draft.rule(node_id).op != "Concat" and axes.pieces == f"a{axis}":
            pieces += draft.results(node_id)
    return pieces


def _layouts(axes: Axes, side: int, slot: int) -> Layout | None:
    layouts = (axes.inputs, axes.outputs)[side]
    return layouts[slot] if slot < len(layouts) else None


def _divides(size: int, part: Part) -> bool:
    return (Fraction(size, part.copies) * part.share).denominator == 1


def _can_carry(axes: Axes, factor: str) -> bool:
    """A factor that the result lacks must be one that it is summed over."""
    kept = any(factor in factors_in(axis) for layout in axes.outputs for axis in layout or ())
    return kept or factor in axes.summed or not axes.outputs


def _factor_at(axis: str, part: Part, axes: Axes) -> tuple[str, Part] | None:
    """The factor of an axis in which its split lies: the outermost one that is not made of whole copies."""
    if axis == UNRELATED or "+" in axis:
        return None
    *outer, last = axis.split("*")
    copies = part.copies
    for factor in outer:
        size = axes.sizes.get(factor)
        if size is None or copies < size:
            return factor, Part(part.share, copies)
        if copies % size:
            return None
        copies //= size
    return last, Part(part.share, copies)


def _split_of(
    layout: Layout | None, shape: tuple[int | None, ...], factors: dict[str, Part], axes: Axes
) -> Split | None:
    for place, (axis, size) in enumerate(zip(layout or (), shape)):
        names = factors_in(axis)
        factor = next((name for name in names if name in factors), None)
        if factor is None or size == 1:
            continue
        if "+" in axis:
            terms = [term.split("*") for term in axis.split("+")]
            sizes = [prod(axes.sizes[name] for name in term) for term in terms]
            held = sum(each * factors.get(term[0], Part(Fraction(1))).share for each, term in zip(sizes, terms))
            return Split(place, Part(Fraction(held) / sum(sizes)))
        copies = prod(axes.sizes.get(name, 1) for name in names[: names.index(factor)])
        return Split(place, Part(factors[factor].share, copies * factors[factor].copies))
    return None
