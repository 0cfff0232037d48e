"""Appends the backward pass. The trained weights' gradients become the last outputs, in the weights' order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from graphstore.analysis.blocks import find_blocks
from graphstore.errors import ModelError, NotApplicableError
from graphstore.ir.graph import TRAINED, Graph, Node, changed
from graphstore.ir.spec import UNKNOWN, Spec
from graphstore.ops.aliases import IN_PLACE_FORMS, VIEWS
from graphstore.ops.collectives import ALL_GATHER, RECEIVE, SEND
from graphstore.ops.registry import MALFORMED, OUTPUT, Gradient, UnknownError
from graphstore.ops.training import (
    FROM_BOTH,
    GRADIENT_NODE,
    SAVE_NODE,
    VIEW_GRADIENT_NODE,
    gradient_attributes,
    gradient_of,
)
from graphstore.rewrites.draft import Draft, is_float, is_quantized

# They give no gradient to what they read.
_OPAQUE_FAMILIES = ("shape", "random")
# The longest chain of element-wise work that a fused backward kernel does again.
_MAX_RECOMPUTED_STEPS = 6


def add_backward(draft: Draft, checkpoint: bool, freeze: Sequence[str], is_fused: bool) -> Graph:
    """Eager PyTorch saves what each operator needs. Fused kernels save less, and do cheap work again."""
    if any(node.phase != "forward" for node in draft.nodes):
        raise NotApplicableError("it has a backward pass already")
    weights = _trainable(draft, freeze)
    backward = _Backward(draft, weights, _checkpointed(draft) if checkpoint else {}, is_fused)
    backward.run()
    trained = [weight for weight in weights if weight in backward.gradients]
    if not trained and not backward.stage_ends:
        raise NotApplicableError("no output depends on a float weight that is not frozen")
    for weight in trained:
        draft.note(weight, {TRAINED: True})
        draft.outputs.append(backward.gradients[weight])
    return draft.finish()


def _trainable(draft: Draft, freeze: Sequence[str]) -> list[int]:
    frozen = draft.weights_named(freeze, "--freeze")
    frozen |= {t for t in draft.weights if (draft.tensors[t].metadata or {}).get(TRAINED) is False}
    if quantized := {t for t in draft.weights if t not in frozen and is_quantized(draft.dtype(t) or "float32")}:
        draft.assumptions.append(
            "Its quantised weights are not trained. Pass --weights bf16 to train them, or --lora to adapt them."
        )
    return [t for t in draft.weights if t not in frozen and t not in quantized]


def _checkpointed(draft: Draft) -> dict[int, list[int]]:
    """For each node of a repeated block, all the nodes of that block."""
    blocks = [[n for n in block if not draft.is_folded[n]] for block in find_blocks(draft.analysis)]
    blocks = [block for block in blocks if not any(draft.nodes[n].bodies for n in block)]
    if not blocks and not draft.analysis.structure.nodes_that(lambda rule: rule.op in ("Send", "Receive")):
        raise ModelError("--checkpoint finds no repeated block in it, such as a transformer's layers. Drop the flag")
    return {node_id: block for block in blocks for node_id in block}


class _Backward:
    def __init__(self, draft: Draft, weights: list[int], blocks: dict[int, list[int]], is_fused: bool) -> None:
        self.draft, self.blocks, self.is_fused = draft, blocks, is_fused
        self.forward = draft.topology.scopes[None, None]
        self.stage_ends = [n for n in self.forward if draft.nodes[n].costed_as in (SEND, RECEIVE)]
        self.gradients: dict[int, int] = {}
        # The tensors that are computed a second time, and what operators keep for their gradients.
        self.again: dict[int, int] = {}
        self.kept: dict[int, list[int]] = {}
        self.needs = set(weights)
        # For each node that is differentiated, the slots that need a gradient.
        self.wanted: dict[int, list[int]] = {}
        # For a node that writes through a view, the tensor that later nodes read its result in.
        self.overwritten: dict[int, int] = {}
        for node_id in self.forward:
            self.find_needs(node_id)

    def find_needs(self, node_id: int) -> None:
        draft = self.draft
        slots = [slot for slot, tensor_id in enumerate(self.operands(node_id)) if tensor_id in self.needs]
        if (slots and draft.rule(node_id).family not in _OPAQUE_FAMILIES) or draft.nodes[node_id].costed_as == RECEIVE:
            self.wanted[node_id] = slots
            self.needs.update(filter(self.is_continuous, draft.results(node_id)))
            if (whole := draft.written_into(node_id)) is not None and self.is_continuous(whole):
                self.overwritten[node_id] = whole
                self.needs.update(draft.views_of(whole))

    def run(self) -> None:
        draft = self.draft
        for tensor_id in filter(self.needs.__contains__, draft.outputs):
            seed = draft.add_like(tensor_id, "grad")
            self.add(draft.producer(tensor_id), SAVE_NODE, [tensor_id], [seed], "LossGrad")
            self.accumulate(tensor_id, seed)
        for node_id in filter(self.wanted.__contains__, reversed(self.forward)):
            results = draft.results(node_id)
            if self.overwritten.get(node_id) in self.gradients and results[0] not in self.gradients:
                self.gradients[results[0]] = part = draft.add_like(results[0], "grad")
                self.add(node_id, VIEWS["Slice"], [self.gradients[self.overwritten[node_id]]], [part], "Slice")
            if node_id in self.stage_ends:
                self.exchange_with_neighbour(node_id)
            elif any(t in self.gradients for t in results):
                self.differentiate(node_id)

    def exchange_with_neighbour(self, node_id: int) -> None:
        """Gradients pass through a pipeline the other way."""
        draft, node = self.draft, self.draft.nodes[node_id]
        if node.costed_as == SEND:
            sent = [t for t in draft.topology.reads[node_id] if t in self.needs]
            parts = [draft.add_like(t, "grad") for t in sent]
            self.add(node_id, RECEIVE, [], parts, **node.attributes)
            for tensor_id, part in zip(sent, parts):
                self.accumulate(tensor_id, part)
        elif parts := [self.gradients[t] for t in draft.results(node_id) if t in self.gradients]:
            self.add(node_id, SEND, parts, [], **node.attributes)

    def is_continuous(self, tensor_id: int) -> bool:
        return is_float(self.draft.specs[tensor_id]) or self.draft.dtype(tensor_id) is None

    def operands(self, node_id: int) -> tuple[int | None, ...]:
        """With what its bodies read from outside."""
        draft = self.draft
        captured = draft.topology.implicit_reads.get(node_id, ())
        outer = [t for t in captured if (p := draft.producer(t)) is None or draft.nodes[p].parent is None]
        return (*draft.nodes[node_id].inputs, *(t for t in outer if t not in draft.topology.arguments))

    def add(
        self,
        about: int | None,
        operator: str,
        inputs: Iterable[int],
        outputs: Iterable[int],
        op_type: str | None = None,
        **attributes: object,
    ) -> Node:
        node = self.draft.new_node(about, operator, inputs, outputs, op_type, **attributes)
        node.phase = "backward"
        self.draft.append(node)
        return node

    def accumulate(self, tensor_id: int, part: int) -> None:
        draft = self.draft
        if (so_far := self.gradients.get(tensor_id)) is not None:
            total = draft.add_like(tensor_id, "grad")
            # An activation's gradient may be another's too, so only a weight's is added to where it lies.
            operator = IN_PLACE_FORMS["Add"] if draft.roles[tensor_id] == "weight" else "Add"
            self.add(draft.producer(tensor_id), operator, [so_far, part], [total], "Add")
            part = total
        self.gradients[tensor_id] = part

    def rule_of(self, node_id: int) -> Gradient:
        gradient = gradient_of(self.draft.rule(node_id))
        if gradient is None:
            op_type = self.draft.nodes[node_id].op_type
            self.draft.assumptions.append(
                f"{op_type} has no gradient rule, and is taken to save its inputs and output."
            )
            return FROM_BOTH
        return gradient if self.is_fused else gradient.eager or gradient

    def saved_for(self, node_id: int, slots: Sequence[int]) -> list[int]:
        draft, node, gradient = self.draft, self.draft.nodes[node_id], self.rule_of(node_id)
        by_place = dict(enumerate(node.inputs)) | {OUTPUT: node.outputs[0]}
        saved = [by_place.get(place) for slot in slots for place in gradient.saves(draft.ops[node_id], slot)]
        if not gradient.is_separate or draft.rule(node_id).weights.active_share:
            # Indices and masks are always needed. Sizes are not tensors.
            saved += [
                t for t in node.inputs if t is not None and not self.is_continuous(t) and draft.specs[t].value is None
            ]
        return [t for t in dict.fromkeys(saved) if t is not None]

    def differentiate(self, node_id: int) -> None:
        draft, node, gradient = self.draft, self.draft.nodes[node_id], self.rule_of(node_id)
        results, operands = draft.results(node_id), self.operands(node_id)
        arriving = [self.gradients[t] for t in results if t in self.gradients]
        if node_id in self.blocks and results[0] not in self.again:
            self.recompute(self.blocks[node_id])
        elif node_id not in self.blocks and (save := self.save(node_id, results[0])):
            draft.insert(node_id, save)
        wanted = []
        for slot in self.wanted[node_id]:
            tensor_id = operands[slot]
            assert tensor_id is not None
            if self.passes_on(node_id, tensor_id):
                self.accumulate(tensor_id, arriving[0])
            elif gradient.adjoint:
                part = draft.add_like(tensor_id, "grad")
                group = {name: value for name, value in node.attributes.items() if name != "replicated"}
                self.add(node_id, gradient.adjoint(draft.ops[node_id]), arriving, [part], **group)
                self.accumulate(tensor_id, part)
            else:
                wanted.append(slot)
        if wanted:
            for slots in [[slot] for slot in wanted] if gradient.is_separate else [wanted]:
                self.add_gradient(node_id, slots, arriving)

    def passes_on(self, node_id: int, operand: int) -> bool:
        """Whether the operand's gradient is the result's own."""
        draft, rule = self.draft, self.draft.rule(node_id)
        result = draft.results(node_id)[0]
        is_same = (draft.shape(operand), draft.dtype(operand)) == (draft.shape(result), draft.dtype(result))
        return (
            is_same
            and (rule.traits.adds or rule.traits.is_identity or rule.op == "AllReduce")
            and not draft.nodes[node_id].attributes.get("activation")
        )

    def add_gradient(self, node_id: int, slots: list[int], arriving: list[int]) -> None:
        draft, gradient, op = self.draft, self.rule_of(node_id), self.draft.ops[node_id]
        targets = [t for slot in slots if (t := self.operands(node_id)[slot]) is not None]
        saved = [self.at_hand(t, node_id) for t in self.saved_for(node_id, slots)] + self.kept.get(node_id, [])
        parts = [draft.add_like(t, "grad") for t in targets]
        scratch = [
            draft.add_tensor(f"{draft.nodes[node_id].name}.scratch", spec) for spec in _sized(gradient.scratch, op)
        ]
        is_view = (draft.is_view(node_id) or draft.is_folded[node_id]) and slots == [0] and not saved
        is_view = is_view and len(arriving) == 1 and draft.specs[parts[0]].bytes == draft.specs[arriving[0]].bytes
        name = f"{draft.rule(node_id).op or draft.nodes[node_id].op_type}Grad"
        node = self.add(
            node_id, VIEW_GRADIENT_NODE if is_view else GRADIENT_NODE, arriving + saved, parts + scratch, name
        )
        node.attributes = gradient_attributes(op, tuple(slots))
        for tensor_id, part in zip(targets, parts):
            self.accumulate(tensor_id, part)

    def save(self, node_id: int, result: int) -> Node | None:
        """The node for what an operator works out on the way and keeps, such as a pool's indices."""
        draft = self.draft
        specs = _sized(self.rule_of(node_id).keeps, draft.ops[node_id], self.wanted[node_id])
        self.kept[node_id] = [draft.add_tensor(f"{draft.tensors[result].name}.saved", spec) for spec in specs]
        return draft.new_node(node_id, SAVE_NODE, [result], self.kept[node_id]) if specs else None

    def recompute(self, block: list[int]) -> None:
        copies: dict[int, int] = {}
        for node_id in block:
            self.repeat(node_id, copies)
            results = self.draft.results(node_id)
            if node_id in self.wanted and results and (save := self.save(node_id, copies[results[0]])):
                self.draft.append(replace(save, phase="backward"))
        self.again |= copies

    def repeat(self, node_id: int, copies: dict[int, int]) -> None:
        draft, node = self.draft, self.draft.nodes[node_id]
        for tensor_id in draft.results(node_id):
            copies[tensor_id] = len(draft.tensors)
            draft.tensors.append(changed(draft.tensors[tensor_id], name=f"{draft.tensors[tensor_id].name}.again"))
            draft.specs.append(draft.specs[tensor_id])
        inputs, outputs = (
            tuple(t if t is None else copies.get(t, t) for t in side) for side in (node.inputs, node.outputs)
        )
        draft.append(changed(node, name=f"{node.name}.again", inputs=inputs, outputs=outputs, phase="backward"))

    def at_hand(self, tensor_id: int, reader: int) -> int:
        """The tensor as the backward pass of `reader` has it: saved, or computed again."""
        producer = self.draft.producer(tensor_id)
        if producer is None:
            return tensor_id
        if reader in self.blocks or producer in self.blocks:
            return self.again[tensor_id] if self.blocks.get(producer) is self.blocks.get(reader) else tensor_id
        if tensor_id not in self.again and self.is_fused and tensor_id in self.cheap:
            for operand in self.draft.topology.reads[producer]:
                self.at_hand(operand, reader)
            self.repeat(producer, self.again)
        return self.again.get(tensor_id, tensor_id)

    @cached_property
    def savers(self) -> dict[int, list[int]]:
        """The nodes that save each tensor, or a view of it."""
        draft, savers = self.draft, dict[int, list[int]]()
        for node_id, slots in self.wanted.items():
            for saved in self.saved_for(node_id, slots) if draft.nodes[node_id].outputs else ():
                tensor_id: int | None = saved
                while tensor_id is not None:
                    savers.setdefault(tensor_id, []).append(node_id)
                    producer = draft.producer(tensor_id)
                    tensor_id = (
                        draft.nodes[producer].inputs[0] if producer is not None and draft.is_view(producer) else None
                    )
        return savers

    @cached_property
    def cheap(self) -> dict[int, int]:
        """The tensors that follow from what is saved anyway, or from less, each with the steps that it takes."""
        draft, cheap = self.draft, dict[int, int]()
        for node_id in self.forward:
            reads, results = draft.topology.reads[node_id], draft.results(node_id)
            if draft.is_folded[node_id] or node_id in self.blocks or len(results) != 1 or not reads:
                continue
            steps = 1 + max(cheap.get(t, 0) for t in reads)
            if steps <= _MAX_RECOMPUTED_STEPS and self.is_cheap(node_id, results[0], cheap):
                cheap[results[0]] = steps
        return cheap

    def is_cheap(self, node_id: int, result: int, cheap: dict[int, int]) -> bool:
        """Element-wise work is, and so is gathering the positions that the ranks hold."""
        draft, rule, reads = self.draft, self.draft.rule(node_id), self.draft.topology.reads[node_id]
        if draft.nodes[node_id].costed_as == ALL_GATHER:
            return True
        if draft.is_view(node_id):
            return reads[0] in cheap
        # A contraction reads its operands from memory.
        is_operand = any(draft.rule(n).layers for n in self.savers.get(result, ()))
        if draft.kind(node_id) != "map" or not rule.traits.is_pure or is_operand:
            return False
        widens = rule.traits.is_cast and (draft.specs[reads[0]].bytes or 0) < (draft.specs[result].bytes or 0)
        return widens or all(draft.is_fixed(t) or t in self.savers or t in cheap for t in reads)


def _sized(describe: Callable[..., Sequence[Spec]] | None, *arguments: object) -> Sequence[Spec]:
    try:
        return describe(*arguments) if describe else []
    except (UnknownError, *MALFORMED):
        return [UNKNOWN]
