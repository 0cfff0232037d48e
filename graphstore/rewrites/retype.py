"""Gives a model's weights, activations or cache another element type."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod

from graphstore.errors import GraphstoreError, NotApplicableError
from graphstore.ir.dims import symbols_in
from graphstore.ir.dtypes import CODE_OF_DTYPE, DTYPES, bytes_for
from graphstore.ir.graph import INPUT_DTYPE, OUTPUT_DTYPES, Attributes, Graph, attributes_of, changed
from graphstore.ops.signatures import summed_axes
from graphstore.rewrites.draft import Draft, is_float, is_quantized
from graphstore.rewrites.parts import find_head, find_routers

# As GPTQ and AWQ do for integers below 8 bits, and bitsandbytes for nf4.
_DEFAULT_GROUP_SIZE, _NF4_GROUP_SIZE = 128, 64


def check_group_size(weights: str | None, group_size: int | None) -> None:
    if group_size is None:
        return
    if weights is not None and weights not in DTYPES:
        raise GraphstoreError(f"{weights} has groups of its own. Drop --group-size")
    if weights is None or not is_quantized(weights):
        raise GraphstoreError("--group-size needs a quantised --weights type, such as int4")
    if DTYPES[weights].kind == "block":
        raise GraphstoreError(
            f"{weights} has groups of its own, of {DTYPES[weights].block_elements}. Drop --group-size"
        )


def _input_type(dtype: str) -> str | None:
    """Kernels for these weights quantise their inputs alike. The others widen the weights."""
    return "float4e2m1" if dtype == "nvfp4" else dtype if dtype.startswith("float8") else None


def retype_weights(
    draft: Draft, dtype: str, group_size: int | None, keep: Sequence[str], quantize: Sequence[str]
) -> Graph:
    kept, asked = draft.weights_named(keep, "--keep"), draft.weights_named(quantize, "--quantize")
    # A model that its makers quantised to this very type already shows which weights they chose.
    is_done = is_quantized(dtype) and any(_is_stored_as(draft.dtype(t), dtype) for t in draft.weights)
    is_done = is_done and draft.analysis.graph.config is not None
    spared = _spared_products(draft) if is_quantized(dtype) else set()
    retyped, left = list[int](), 0
    for tensor_id in (t for t in draft.weights if t not in kept and (t in asked or not is_done)):
        weight = Weight(draft, tensor_id)
        if not weight.can_change:
            left += 1
        elif not is_quantized(dtype) or weight.is_matrix_of(spared, tensor_id in asked):
            weight.retype(dtype, group_size)
            retyped += weight.copies
    if not retyped and not is_done:
        cause = ": they are quantised" if _is_quantized_already(draft) else draft.advice_on_types()
        raise NotApplicableError(f"it has no weights that can become {dtype}{cause}")
    if left:
        draft.assumptions.append(
            f"--weights leaves {left:,} of its {len(draft.weights):,} weights as they are: "
            "the graph itself unpacks or scales them, or does not describe them."
        )
    return finish_retyping(draft, retyped)


def _is_stored_as(stored: str | None, dtype: str) -> bool:
    return stored == dtype or (dtype, stored) == ("nvfp4", "float4e2m1")


def _spared_products(draft: Draft) -> set[int]:
    """Quantisers leave a language model's head and its routers, whose errors cost the most."""
    head = find_head(draft)
    return find_routers(draft) | ({head.product} if head and head.is_language else set())


def _is_quantized_already(draft: Draft) -> bool:
    return "quantization" in draft.roles or any(is_quantized(draft.dtype(t) or "float32") for t in draft.weights)


class Weight:
    def __init__(self, draft: Draft, tensor_id: int) -> None:
        self.draft, self.tensor_id = draft, tensor_id
        # The tensors that hold it in its stored type, and where it is used in the end.
        self.copies, self.uses, is_converted = [tensor_id], list[tuple[int, int]](), False
        carried = [tensor_id]
        for member in carried:
            for node_id, slot in draft.uses[member]:
                rule, results = draft.rule(node_id), draft.results(node_id)[:1]
                if slot or not rule.traits.carries_weight:
                    self.uses.append((node_id, slot))
                    continue
                carried += results
                is_converted |= rule.traits.dequantizes or rule.traits.quantizes
                if member in self.copies and not (rule.traits.is_cast or rule.traits.dequantizes):
                    self.copies += results
        self.can_change = self._can_change(is_converted)

    def _can_change(self, is_converted: bool) -> bool:
        """A weight that the graph itself unpacks or scales must stay as the graph expects it."""
        draft, spec = self.draft, self.draft.specs[self.tensor_id]
        if (
            spec.dtype is None
            or spec.elements is None
            or draft.analysis.costs.tensor_params[self.tensor_id] != spec.elements
        ):
            return False
        if not is_quantized(spec.dtype):
            return True
        operands = [t for n, _ in self.uses for t in (*draft.nodes[n].inputs, *draft.results(n)) if t is not None]
        has_float_data = any(is_float(draft.specs[t]) and draft.roles[t] != "weight" for t in operands)
        return has_float_data and not is_converted and all(draft.roles[t] != "quantization" for t in operands)

    def depth(self, node_id: int, slot: int) -> int:
        """How many of a contraction's weights go into one result; 0 if the slot holds no matrix or filter."""
        draft = self.draft
        shape = draft.shape(draft.nodes[node_id].inputs[slot])
        axes = summed_axes(draft.ops[node_id], slot) if draft.rule(node_id).layers and len(shape) > 1 else []
        return prod(shape[axis] or 0 for axis in axes) if axes else 0

    @property
    def row_length(self) -> int:
        depths = (self.depth(*use) for use in self.uses)
        return next(filter(None, depths), self.draft.shape(self.tensor_id)[-1] or 1)

    def is_matrix_of(self, spared: set[int], is_asked: bool) -> bool:
        """Whether a quantiser takes it. An embedding is left unless it is asked for, also where the head shares it."""
        if is_asked:
            return len(self.draft.shape(self.tensor_id)) > 1
        return bool(self.uses) and all(n not in spared and self.depth(n, slot) for n, slot in self.uses)

    def retype(self, dtype: str, group_size: int | None) -> None:
        draft, size = self.draft, None
        if is_quantized(dtype):
            # Scales have the type that the model computes in.
            types = (draft.dtype(t) for node_id, _ in self.uses for t in draft.results(node_id))
            scale_type = next((each for each in types if each and not is_quantized(each)), "float32")
            size = _quantized_bytes(
                dtype, draft.specs[self.tensor_id].elements or 0, self.row_length, group_size, scale_type
            )
        if (producer := draft.producer(self.tensor_id)) is not None and draft.rule(producer).traits.is_fill:
            draft.store(self.tensor_id)
        for copy in self.copies:
            draft.retype(copy, dtype, size)
        if "block_shape" in (draft.tensors[self.tensor_id].metadata or {}):
            draft.note(self.tensor_id, {"block_shape": None})
        for node_id, slot in self.uses:
            has_changed = _input_type(dtype) != draft.nodes[node_id].attributes.get(INPUT_DTYPE)
            if has_changed and draft.rule(node_id).family != "attention" and self.depth(node_id, slot):
                draft.annotate(node_id, {INPUT_DTYPE: _input_type(dtype)})


def _quantized_bytes(dtype: str, elements: int, depth: int, group_size: int | None, scale_type: str) -> int:
    kind, channels = DTYPES[dtype], elements // depth
    if kind.kind == "block":
        return channels * (kind.bytes_for(depth) or 0)  # a row is padded to whole blocks
    if dtype == "nf4":
        return (kind.bytes_for(elements) or 0) + 4 * -(-elements // (group_size or _NF4_GROUP_SIZE))
    size = group_size or (depth if (kind.block_bits or 0) >= 8 else _DEFAULT_GROUP_SIZE)
    groups = channels * -(-depth // size)
    zero_points = groups if kind.kind == "int" else 0
    return (kind.bytes_for(elements + zero_points) or 0) + (bytes_for(scale_type, groups) or 0)


def retype_activations(draft: Draft, dtype: str) -> Graph:
    """A cache follows a plain float type, and is quantised only by `retype_cache`."""
    caches = {view for t in draft.cache for view in draft.views_of(t)} if is_quantized(dtype) else set()
    tensor_ids = [
        tensor_id
        for tensor_id, (role, spec) in enumerate(zip(draft.roles, draft.specs))
        if role in ("input", "activation", "cache")
        and is_float(spec)
        and not (spec.dtype or "").startswith("complex")
        and spec.value is None
        and tensor_id not in caches
    ]
    if not tensor_ids:
        raise NotApplicableError("it has no float activations" + draft.advice_on_types())
    for tensor_id in tensor_ids:
        draft.retype(tensor_id, dtype)
    return finish_retyping(draft, tensor_ids)


def retype_cache(draft: Draft, dtype: str) -> Graph:
    def grows(tensor_id: int) -> bool:
        dims = [dim for dim in draft.tensors[tensor_id].declared_shape or () if isinstance(dim, str)]
        return len({name for dim in dims for name in symbols_in(dim)}) > 1

    # A recurrent layer's state has only a batch. Servers leave it as it is.
    states = {t for t in draft.cache.intersection(draft.inputs) if not grows(t)}
    if states == draft.cache.intersection(draft.inputs) and draft.analysis.structure.nodes_that(
        lambda rule: rule.op in ("Attention", "Softmax")
    ):
        states = set()  # no size has a name
    state_specs = {draft.specs[t] for t in states}
    caches = [t for t in sorted(draft.cache) if draft.specs[t] not in state_specs or grows(t)]
    if not caches:
        raise NotApplicableError("it has no KV cache")
    draft.assumptions = [text for text in draft.assumptions if "--kv" not in text]  # now settled
    buffers = draft.analysis.costs.buffers
    owners = {buffers[tensor_id] for tensor_id in caches} - {None}
    sharing = [tensor_id for tensor_id, buffer in enumerate(buffers) if buffer in owners]
    tensor_ids = {view for t in caches + sharing for view in draft.views_of(t)}
    for tensor_id in tensor_ids:
        draft.retype(tensor_id, dtype)
    return finish_retyping(draft, tensor_ids)


@lru_cache(maxsize=4096)
def _stating(attributes: Attributes, *dtypes: str | None) -> Attributes:
    return attributes_of(attributes | {OUTPUT_DTYPES: dtypes})


def finish_retyping(draft: Draft, retyped: Iterable[int]) -> Graph:
    """A node whose types are inferred now states those of its results, since its operands no longer tell."""
    tensor_ids = set(retyped)
    for node_id, node in enumerate(draft.nodes):
        rule = draft.rule(node_id)
        if (
            node.bodies
            or rule.traits.is_source
            or rule.traits.reads_only_shape
            or tensor_ids.isdisjoint(node.inputs + node.outputs)
        ):
            continue
        dtypes = [None if t is None else draft.dtype(t) for t in node.outputs]
        if rule.traits.is_cast and "to" in node.attributes and dtypes[0] in CODE_OF_DTYPE:
            draft.annotate(node_id, {"to": CODE_OF_DTYPE[dtypes[0]]})
        if node.opset is not None:
            draft.nodes[node_id] = changed(node, attributes=_stating(draft.nodes[node_id].attributes, *dtypes))
    return draft.finish()
