"""Carries out a sharding: gives each tensor the shape that one rank holds, and adds the collectives between."""

from collections import defaultdict
from typing import Any, NamedTuple

from graphstore.analysis.blocks import weight_dependent
from graphstore.ir.graph import Body, changed
from graphstore.ir.spec import Shape
from graphstore.ops.collectives import ALL_GATHER, ALL_REDUCE, OWN_PART, REDUCE_SCATTER, REPLICATE
from graphstore.ops.signatures import axes_of, canonical_attributes
from graphstore.rewrites.draft import START, Draft, is_float
from graphstore.rewrites.propagation import INPUTS, OUTPUTS, Placement, Split, pieces_of

# The attributes in which the formats repeat the sizes of a result.
_SHAPE_ATTRIBUTES = ("shape", "size", "sizes", "new_shape")
_SPLIT_ATTRIBUTES = ("split", "split_size", "split_sizes")


class Plan(NamedTuple):
    ranks: int
    # The nodes that each rank runs with its part of the weights, and those that it runs on some of the positions.
    by_weights: dict[int, Placement]
    by_position: dict[int, Placement]
    # Tensors that are one term of a sum over the ranks, and the nodes that take them as they are.
    partial: set[int]
    passing: set[int]
    # A backward pass will need to know where ranks share a tensor.
    marks_sharing: bool


def partition(draft: Draft, plan: Plan) -> None:
    _Partitioner(draft, plan).run()


def _real(split: Split | None) -> Split | None:
    return split if split and split.part.share != 1 else None


def _local(shape: Shape, split: Split | None) -> Shape:
    if split is None or (size := shape[split.axis]) is None:
        return shape
    return (*shape[: split.axis], int(size * split.part.share), *shape[split.axis + 1 :])


class _Partitioner:
    def __init__(self, draft: Draft, plan: Plan) -> None:
        self.draft, self.plan, self.placements = draft, plan, plan.by_weights | plan.by_position
        self.whole_shapes = [spec.shape or () for spec in draft.specs]
        self.learned = weight_dependent(draft.analysis) if plan.marks_sharing else set()
        # The tensors that a body returns, each with the owner of that body.
        self.returned = {
            t: n for n, node in enumerate(draft.nodes) for body in (node.bodies or {}).values() for t in body.outputs
        }

    def wanted(self, node_id: int, slot: int) -> Split | None:
        placed = self.placements.get(node_id)
        return _real(placed.splits[INPUTS][slot]) if placed else None

    def run(self) -> None:
        draft = self.draft
        touched = self.plan.partial.union(*(draft.topology.reads[n] + tuple(draft.results(n)) for n in self.placements))
        held = {tensor_id: self.held(tensor_id) for tensor_id in sorted(touched)}
        for tensor_id, split in held.items():
            if split:
                draft.resize(tensor_id, _local(self.whole_shapes[tensor_id], split))
                self.note_cut_blocks(tensor_id, split)
        for node_id, placed in self.placements.items():
            self.restate(node_id, placed)
        for tensor_id, split in held.items():
            self.deliver(tensor_id, split)

    def held(self, tensor_id: int) -> Split | None:
        """How a tensor is made, or stored. A weight or a cache is split if all its readers want the same part."""
        draft, producer = self.draft, self.draft.producer(tensor_id)
        if producer is not None and not draft.rule(producer).traits.is_source:
            placed = self.placements.get(producer)
            return _real(placed.splits[OUTPUTS][draft.nodes[producer].outputs.index(tensor_id)]) if placed else None
        wanted = {self.wanted(*use) for use in draft.uses[tensor_id]}
        is_own = draft.tensors[tensor_id].is_stored or tensor_id in draft.cache
        by_position = any(n in self.plan.by_position for n, _ in draft.uses[tensor_id])
        return wanted.pop() if is_own and len(wanted) == 1 and not by_position else None

    def note_cut_blocks(self, tensor_id: int, split: Split) -> None:
        blocks = (self.draft.tensors[tensor_id].metadata or {}).get("block_shape")
        size = self.draft.shape(tensor_id)[split.axis] or 0
        block = blocks[split.axis] if isinstance(blocks, list) and split.axis < len(blocks) else None
        # vLLM pads each rank's share of MXFP4 experts.
        is_padded = self.draft.dtype(tensor_id) in ("mxfp4", "float4e2m1")
        if isinstance(block, int) and block > 0 and size // split.part.copies % block and not is_padded:
            self.draft.assumptions.append(
                f"A rank's share of {size // split.part.copies:,} cuts its weights' quantisation blocks of {block}. "
                "vLLM refuses that, so they are taken as quantised again: use fewer ranks, or --expert-parallel."
            )

    def deliver(self, tensor_id: int, held: Split | None) -> None:
        """Gives each reader the tensor as it wants it."""
        draft = self.draft
        readers: dict[Split | None, list[tuple[int, int]]] = defaultdict(list)
        for node_id, slot in draft.uses[tensor_id]:
            if node_id not in self.plan.passing or tensor_id not in self.plan.partial:
                readers[self.wanted(node_id, slot)].append((node_id, slot))
        leaves = (tensor_id in draft.outputs and tensor_id not in draft.cache) or tensor_id in self.returned
        if not readers and not leaves:
            return
        forms = {held: tensor_id}
        if tensor_id in self.plan.partial:
            scattered = next((split for split, uses in readers.items() if uses[0][0] in self.plan.by_position), None)
            forms = {
                scattered: self.exchange(REDUCE_SCATTER if scattered else ALL_REDUCE, tensor_id, tensor_id, scattered)
            }
        sharers = [use for use in readers.get(None, ()) if use[0] in self.plan.by_weights]
        is_gathered = None not in forms and (leaves or not readers.keys() <= forms.keys())
        if is_gathered:
            ((split, part),) = forms.items()
            marks = {"axis": split and split.axis} | ({} if sharers else {"replicated": 1})
            forms[None] = self.exchange(ALL_GATHER, tensor_id, part, None, **marks)
        for split, uses in readers.items():
            form = forms[split] if split in forms else self.exchange(OWN_PART, tensor_id, forms[None], split)
            self.rewire(uses, tensor_id, form)
        if sharers and not is_gathered and tensor_id in self.learned and is_float(draft.specs[tensor_id]):
            self.rewire(sharers, tensor_id, self.exchange(REPLICATE, tensor_id, forms[None], None))
        if leaves and forms[None] != tensor_id:
            self.replace_result(tensor_id, forms[None])

    def rewire(self, uses: list[tuple[int, int]], old: int, new: int) -> None:
        for node_id, slot in uses if new != old else ():
            self.draft.set_input(node_id, slot, new)

    def replace_result(self, old: int, new: int) -> None:
        if old in self.draft.outputs:
            self.draft.take_over_output(old, new)
        if (owner := self.returned.get(old)) is not None:
            node = self.draft.nodes[owner]
            bodies = {
                name: Body(body.inputs, tuple(new if t == old else t for t in body.outputs))
                for name, body in (node.bodies or {}).items()
            }
            self.draft.nodes[owner] = changed(node, bodies=bodies)

    def exchange(self, operator: str, origin: int, source: int, split: Split | None, **attributes: Any) -> int:
        """Adds a node that turns one form of `origin` into another."""
        draft, producer = self.draft, self.draft.producer(origin)
        result = draft.add_like(origin, operator.rpartition("::")[2], shape=_local(self.whole_shapes[origin], split))
        attributes |= {"axis": split.axis} if split else {}
        # A body's argument is there only inside the body.
        about = draft.uses[origin][0][0] if producer is None and origin in draft.topology.arguments else producer
        node = draft.new_node(about, operator, [source], [result], ranks=self.plan.ranks, stride=1, **attributes)
        # These two keep their operand's shape, which in a loop may differ from trip to trip.
        draft.insert(
            START if producer is None else producer,
            changed(node, opset=1) if operator in (ALL_REDUCE, REPLICATE) else node,
        )
        return result

    def restate(self, node_id: int, placed: Placement) -> None:
        """Brings the sizes in a node's attributes and constants into line with its operands."""
        draft, node, axes = self.draft, self.draft.nodes[node_id], axes_of(self.draft.ops[node_id])
        assert axes is not None
        shares = {
            name: placed.factors[factor].share for name, factor in axes.counts.items() if factor in placed.factors
        }
        values: dict[str, Any] = {name: int(node.attributes[name] * share) for name, share in shares.items()}
        if widths := node.attributes.get("qkv_hidden_sizes"):
            values["qkv_hidden_sizes"] = [width // self.plan.ranks for width in widths]
        if values:
            draft.annotate(node_id, values)
        op, split = draft.rule(node_id).op, _real(placed.splits[INPUTS][0]) if node.inputs else None
        if op in ("Reshape", "Expand", "ConstantOfShape") and any(map(_real, placed.splits[OUTPUTS])):
            self.restate_sizes(
                node_id, 0 if op == "ConstantOfShape" else 1, _SHAPE_ATTRIBUTES, draft.shape(node.outputs[0])
            )
        elif op == "Split" and split and axes.pieces == f"a{split.axis}":
            self.restate_sizes(node_id, 1, _SPLIT_ATTRIBUTES, tuple(draft.shape(t)[split.axis] for t in node.outputs))
        elif op == "Slice" and split and axes.pieces == f"a{split.axis}":
            self.restate_slice(node_id, split.axis)
        elif node.domain == "tflite" and op == "Slice":
            draft.become(node_id, node.costed_as)

    def restate_sizes(self, node_id: int, slot: int, names: tuple[str, ...], sizes: Shape) -> None:
        draft, node = self.draft, self.draft.nodes[node_id]
        if stated := [name for name in names if name in node.attributes]:
            draft.annotate(node_id, dict.fromkeys(stated) | {stated[0] if node.opset else names[0]: list(sizes)})
        listed = node.inputs[slot] if slot < len(node.inputs) else None
        if listed is not None and draft.dtype(listed) in ("int32", "int64") and draft.shape(listed) == (len(sizes),):
            draft.set_input(node_id, slot, draft.add_sizes(f"{node.name}.sizes", sizes, draft.dtype(listed) or ""))

    def restate_slice(self, node_id: int, axis: int) -> None:
        draft, node = self.draft, self.draft.nodes[node_id]
        whole, piece = draft.topology.reads[node_id][0], draft.results(node_id)[0]

        def start_of(tensor_id: int) -> int:
            bounds = canonical_attributes(draft.ops[draft.topology.producers[tensor_id]])  # type: ignore[index]
            return dict(zip(bounds.get("axes", ()), bounds.get("starts", ()))).get(axis, 0)

        length, held = draft.shape(piece)[axis] or 0, draft.shape(whole)[axis] or 0
        earlier = {start_of(t): t for t in pieces_of(draft, whole, axis) if start_of(t) < start_of(piece)}.values()
        removed = sum((self.whole_shapes[t][axis] or 0) - (draft.shape(t)[axis] or 0) for t in earlier)
        start = max(min(start_of(piece) - removed, held - length), 0)
        if node.domain or node.opset is None:
            bounds = (
                {"start": start, "end": start + length}
                if "dim" in node.attributes
                else {"starts": [start], "ends": [start + length], "axes": [axis]}
            )
            draft.annotate(node_id, bounds)
            draft.become(node_id, node.costed_as, inputs=node.inputs[:1])
            return
        bounds_of = {"starts": start, "ends": start + length, "axes": axis}
        operands = [draft.add_sizes(f"{node.name}.{name}", [value]) for name, value in bounds_of.items()]
        draft.annotate(node_id, dict.fromkeys(bounds_of))
        draft.nodes[node_id] = changed(draft.nodes[node_id], inputs=(node.inputs[0], *operands))
