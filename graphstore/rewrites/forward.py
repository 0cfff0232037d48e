"""Turns a model into the forward pass of a training step: with no cache, with dropout, adapters and a loss."""

from collections.abc import Sequence

from graphstore.errors import NotApplicableError
from graphstore.ir.graph import TRAINED, Graph, changed
from graphstore.ir.spec import Shape, spec_of
from graphstore.ops.aliases import ADAPTER_PRODUCT_NODE
from graphstore.ops.losses import CHUNKED_CROSS_ENTROPY, CROSS_ENTROPY
from graphstore.ops.movement import drops
from graphstore.ops.registry import UnknownError
from graphstore.ops.signatures import axes_of, canonical_attributes, summed_axes
from graphstore.ops.training import DROPOUT_NODE
from graphstore.rewrites.draft import Draft, is_float, is_quantized
from graphstore.rewrites.parts import Head, find_head, is_decoder

LOSSES = ("cross-entropy", "chunked", "none")


def training_mode(draft: Draft, loss: str) -> Graph:
    if any(node.phase != "forward" for node in draft.nodes):
        raise NotApplicableError("it has a backward pass already")
    if any(not draft.is_folded[n] for n in draft.analysis.structure.nodes_that(lambda rule: rule.traits.quantizes)):
        raise NotApplicableError("its activations are quantised, so no gradient passes through them")
    _drop_cache(draft)
    for node_id in draft.analysis.structure.nodes_that(lambda rule: rule.op == "Dropout"):
        if _drops_in_training(draft, node_id):
            draft.nodes[node_id] = changed(draft.nodes[node_id], costed_as=DROPOUT_NODE)
    own_losses = [t for t in draft.outputs if is_float(draft.specs[t]) and draft.specs[t].shape == ()]
    if own_losses:
        draft.outputs = own_losses
    elif loss != "none" and not draft.analysis.structure.nodes_that(lambda rule: rule.op == "Send"):
        _add_loss(draft, is_chunked=loss == "chunked")
    return draft.finish(prune=True)


def _drop_cache(draft: Draft) -> None:
    for tensor_id in draft.cache.intersection(draft.outputs):
        draft.outputs.remove(tensor_id)
        draft.tensors[tensor_id] = changed(draft.tensors[tensor_id], declared_role=None)
        producer = draft.producer(tensor_id)
        if producer is not None and not draft.uses[tensor_id] and draft.results(producer)[0] != tensor_id:
            outputs = tuple(None if t == tensor_id else t for t in draft.nodes[producer].outputs)
            draft.nodes[producer] = changed(draft.nodes[producer], outputs=outputs)
    for tensor_id in draft.cache.intersection(draft.inputs):
        draft.tensors[tensor_id] = changed(draft.tensors[tensor_id], declared_role="cache")


def _drops_in_training(draft: Draft, node_id: int) -> bool:
    """A config gives its rates whatever the mode. An export drops only if it was made in training mode."""
    if draft.analysis.graph.config is not None and draft.nodes[node_id].attributes.get("p"):
        return True
    try:
        return drops(draft.ops[node_id])
    except UnknownError:
        return False


def _logits(draft: Draft, head: Head | None) -> int | None:
    """A softmax at the end shows a classifier. So does a product, unless an activation follows it."""
    outputs = [t for t in draft.outputs[:1] if is_float(draft.specs[t])]
    for tensor_id in head.tensors if head else outputs:
        producer = draft.producer(tensor_id)
        if producer is not None and draft.kind(producer) == "softmax":
            return draft.nodes[producer].inputs[0]
    if head is None or (draft.shape(head.tensors[-1])[-1:] or (0,))[0] in (0, 1):
        return None
    is_activated = any(draft.rule(n).family == "activation" for n in map(draft.producer, head.tensors) if n is not None)
    is_classifier = len(draft.shape(head.tensors[-1])) in (2, 3) and not is_activated
    return head.tensors[-1] if head.is_language or is_classifier else None


def _add_loss(draft: Draft, is_chunked: bool) -> None:
    head = find_head(draft)
    logits = _logits(draft, head)
    if logits is None:
        draft.assumptions.append(
            "It is no language model or classifier, so it has no loss: each output gets a gradient."
        )
        return
    about, shape = draft.producer(logits), draft.shape(logits)
    if is_chunked and not (head and head.is_language):
        draft.assumptions.append("--loss chunked is for language models, so its loss holds all the logits.")
    # A convolution's classes come second, before any axes of size 1.
    rows = shape[:1] if len(shape) > 3 else shape[:-1]
    labels, loss = draft.add_tensor("labels", spec_of("int64", rows)), draft.add_tensor("loss", spec_of("float32", ()))
    draft.inputs.append(labels)
    draft.outputs = [loss]
    if is_chunked and head and head.is_language:
        hidden, weight, bias = (draft.operand(head.product, name) for name in ("left", "right", "bias"))
        added = [t for n in map(draft.producer, head.tensors[1:]) if n is not None for t in draft.topology.reads[n]]
        bias = next(filter(draft.weight_behind, added), bias)
        is_transposed = summed_axes(draft.ops[head.product], 1) == [1]
        operands = [hidden, weight, labels] + ([] if bias is None else [bias])
        draft.append(
            draft.new_node(head.product, CHUNKED_CROSS_ENTROPY, operands, [loss], transB=1 if is_transposed else 0)
        )
        return
    if len(shape) > 3:
        flat = draft.add_like(logits, "flat", shape=(shape[0], (draft.specs[logits].elements or 0) // (shape[0] or 1)))
        draft.append(draft.new_node(about, "Flatten", [logits], [logits := flat]))
    # transformers widens a decoder's logits, and leaves those of a masked language model.
    is_masked_model = head is not None and head.is_language and not is_decoder(draft)
    if draft.dtype(logits) not in ("float32", "float64", None) and not is_masked_model:
        wide = draft.add_like(logits, "float32", "float32")
        draft.append(draft.new_node(about, "Cast", [logits], [logits := wide]))
    draft.append(draft.new_node(about, CROSS_ENTROPY, [logits, labels], [loss]))


def add_adapters(draft: Draft, rank: int, targets: Sequence[str], is_fused: bool) -> Graph:
    """LoRA: freezes every weight, and adds a product of two thin matrices to each projection's result.

    PEFT keeps adapters in float32, and casts their input. Fused kernels take them in the model's own type.
    """
    head, named = find_head(draft), draft.weights_named(targets, "--lora-targets")
    adapted = []
    for node_id in draft.analysis.structure.nodes_that(lambda rule: rule.op in ("MatMul", "MoE")):
        for slot, name in enumerate(draft.rule(node_id).signature.operands[: len(draft.nodes[node_id].inputs)]):
            weight = (
                draft.weight_behind(draft.nodes[node_id].inputs[slot])[-1:]
                if name.endswith(("right", "weight"))
                else []
            )
            is_chosen = not named.isdisjoint(weight) if targets else head is None or node_id != head.product
            if weight and is_chosen and _can_adapt(draft, node_id):
                adapted.append((node_id, slot, draft.tensors[weight[0]].name.removesuffix(".weight")))
    if not adapted and not draft.analysis.structure.nodes_that(lambda rule: rule.op in ("Send", "Receive")):
        raise NotApplicableError("it has no projections to adapt")
    for weight_id in draft.weights:
        draft.note(weight_id, {TRAINED: False})
    for node_id, slot, name in adapted:
        adapter = _Adapter(draft, node_id, name, is_fused)
        if draft.rule(node_id).weights.active_share:
            adapter.merge_into_experts(slot, rank)
        else:
            adapter.add_beside(rank)
    return draft.finish()


def _can_adapt(draft: Draft, node_id: int) -> bool:
    if draft.rule(node_id).weights.active_share:
        return draft.rule(node_id).weights.unpacked is None or draft.nodes[node_id].op_type == "MoE"
    sizes, data = canonical_attributes(draft.ops[node_id]), draft.nodes[node_id].inputs[0]
    is_plain = (
        sizes.get("batch_count") == 1 and "activation" not in sizes and draft.shape(data)[-1:] == (sizes.get("k"),)
    )
    return (
        is_plain and data is not None and not is_quantized(draft.dtype(data) or "int8") and not draft.is_folded[node_id]
    )


class _Adapter:
    def __init__(self, draft: Draft, node_id: int, name: str, is_fused: bool) -> None:
        self.draft, self.node_id, self.name, self.result = draft, node_id, name, draft.results(node_id)[0]
        own = draft.dtype(self.result)
        self.dtype = own if is_fused or own == "float64" else "float32"
        self.after = node_id

    def add(
        self, operator: str, inputs: list[int], suffix: str, shape: Shape, dtype: str | None = None, **attributes: int
    ) -> int:
        output = self.draft.add_tensor(f"{self.name}.{suffix}", spec_of(dtype or self.dtype, shape))
        self.draft.insert(self.after, self.draft.new_node(self.node_id, operator, inputs, [output], **attributes))
        return output

    def matrix(self, suffix: str, shape: Shape) -> int:
        name = f"{self.name}.{suffix}.weight"
        return self.draft.add_tensor(name, spec_of(self.dtype, shape), is_stored=True, declared_role="weight")

    def add_beside(self, rank: int) -> None:
        draft, node, result = self.draft, self.draft.nodes[self.node_id], self.result
        data, frozen, shape = draft.topology.reads[self.node_id][0], draft.add_like(result, "base"), draft.shape(result)
        *rows, depth = draft.shape(data)
        draft.nodes[self.node_id] = changed(node, outputs=(frozen, *node.outputs[1:]))
        if self.dtype != draft.dtype(data):
            data = self.add("Cast", [data], "lora_input", draft.shape(data))
        thin = self.add("Gemm", [data, self.matrix("lora_A", (rank, depth))], "lora_A", (*rows, rank), transB=1)
        change = self.add(
            "Gemm", [thin, self.matrix("lora_B", (shape[-1], rank))], "lora_B", (*rows, shape[-1]), transB=1
        )
        if draft.shape(change) != shape:
            change = self.add("Reshape", [change], "lora_rows", shape)
        terms = [frozen, self.add("Mul", [change], "lora_scaled", shape)]
        if self.dtype != draft.dtype(result):
            terms = [self.add("Add", terms, "lora_sum", shape)]
        draft.declare(result)
        draft.insert(self.after, draft.new_node(self.node_id, "Add" if len(terms) == 2 else "Cast", terms, [result]))

    def merge_into_experts(self, slot: int, rank: int) -> None:
        """As PEFT does, each step adds the adapters' product to the stacked weights. Each half of a gate has a pair."""
        draft, weight, axes = (
            self.draft,
            self.draft.nodes[self.node_id].inputs[slot],
            axes_of(self.draft.ops[self.node_id]),
        )
        if weight is None or axes is None or len(shape := draft.shape(weight)) != 3:
            return
        if "half*inner" in (axes.inputs[slot] or ()):
            rank *= axes.sizes["half"]
        self.after, (experts, rows, columns) = self.node_id - 1, shape
        factors = [self.matrix("lora_B", (experts, rows, rank)), self.matrix("lora_A", (experts, rank, columns))]
        dtype = draft.dtype(self.result)
        change = self.add(ADAPTER_PRODUCT_NODE, factors, "lora_change", shape, dtype)
        draft.set_input(self.node_id, slot, self.add("Add", [weight, change], "merged", shape, dtype))
