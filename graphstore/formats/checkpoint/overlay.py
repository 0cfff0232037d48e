"""Finds each of a graph's weights in a checkpoint, and gives it the type and the bytes that it has there."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from graphstore.errors import ModelError, some_names
from graphstore.formats.checkpoint.packing import Weight
from graphstore.formats.weights import add_unused, elements_in, is_in_tower, is_narrow
from graphstore.ir.dims import shape_text
from graphstore.ir.dtypes import bytes_for
from graphstore.ir.graph import Graph, Tensor
from graphstore.metrics import exact_sum

# From a checkpoint's names to a module's. Several pieces may make one weight, as experts make a stack.
_RENAMED = tuple(
    (re.compile(pattern), name)
    for pattern, name in {
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.(experts(\.\d+)?|switch_mlp)\.(gate_proj|up_proj|w1|w3|fc1)\.weight$": ".experts.gate_up_proj",
        r"\.experts\.up_proj$": ".experts.gate_up_proj",
        r"\.(embed_q|unembed_out)\.weight$": ".kv_b_proj.weight",
        r"\.(experts(\.\d+)?|switch_mlp)\.(down_proj|w2|fc2)\.weight$": ".experts.down_proj",
        r"\.experts(\.\d+)?\.(gate|up)_proj\.bias$": ".experts.gate_up_proj_bias",
        r"\.experts(\.\d+)?\.down_proj\.bias$": ".experts.down_proj_bias",
        r"\.([qk]_layernorm)\.norms\.\d+\.": r".\1.",
    }.items()
)
# A model with a head holds its body under one of these, and a multimodal one its language model.
_PREFIX = re.compile(r"^((model|language_model|transformer|bert|backbone)\.)+")
_NUMBER = re.compile(r"\.(\d+)\.")
_HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"embed|shared|wte|lm_head")
_TOWER = re.compile(r"(^|\.)(visual|vision_tower|mm_projector)\.")
_CACHE_SCALE = re.compile(r"\.([kv]|kv)_(scale|zero_point)$")


def lay_over(graph: Graph, weights: dict[str, Weight], rename: Callable[[str], str] | None = None) -> None:
    """`rename` is transformers' own mapping of names, for a graph that was traced."""
    weights = _without_tower(graph, weights)
    stored = [tensor for tensor in graph.tensors if not is_in_tower(tensor)]
    stored = [tensor for tensor in stored if tensor.is_stored and tensor.declared_role != "constant"]
    wanted, left = {tensor.name: tensor for tensor in stored}, dict(weights)

    def match(key_of_saved: Callable[[str], str], key_of_wanted: Callable[[str], str]) -> None:
        pieces = defaultdict(list)
        for name in left:
            pieces[key_of_saved(name)].append(name)
        for name, tensor in list(wanted.items()):
            if (found := pieces.pop(key_of_wanted(name), None)) and _fits(tensor, [left[piece] for piece in found]):
                _store(wanted.pop(name), [left.pop(piece) for piece in found])

    match(rename or str, str)
    match(_usual_name, _usual_name)
    wanted = {name: tensor for name, tensor in wanted.items() if tensor.declared_role == "weight"}
    _match_ties(wanted, left, stored)
    if rename:
        _match_regrouped(wanted, left)
    # transformers ties some heads whatever the config says, and unties them as it loads a checkpoint with both.
    if (graph.config or {}).get("tie_word_embeddings") is False and _HEAD in left and _HEAD not in wanted and rename:
        graph.add_tensor(as_saved(left.pop(_HEAD)))

    by_name = {_usual_name(name): weight for name, weight in left.items()}
    for name, tensor in wanted.items():
        if weight := by_name.get(_usual_name(name)):
            packed = f" of packed {weight.packing.bits}-bit values" if weight.packing else ""
            raise ModelError(
                f"its tensor {weight.name!r} is {shape_text(weight.values.shape)}{packed}, but its config calls for "
                f"{shape_text(tensor.declared_shape)}. Put the checkpoint's own config.json beside it"
            )
        tensor.stored_bytes = 0
    if wanted:
        graph.assumptions.append(
            f"the checkpoint lacks {some_names(sorted(wanted), shown=2)}, counted in params but not in weight_bytes; "
            "name the class that was saved in the config's 'architectures'"
        )
    idle = [as_saved(weight) for weight in left.values()]
    for tensor in (tensor for tensor in idle if _CACHE_SCALE.search(tensor.name)):
        tensor.declared_role = "quantization"
        graph.add_tensor(tensor)
    add_unused(graph, [tensor for tensor in idle if tensor.declared_role != "quantization"])


def _without_tower(graph: Graph, weights: dict[str, Weight]) -> dict[str, Weight]:
    """No node reads a built-in model's vision tower, so the checkpoint's own tensors take its place."""
    if not any(map(is_in_tower, graph.tensors)):
        return weights
    # They are the last tensors, so no other one moves.
    graph.tensors = [tensor for tensor in graph.tensors if not is_in_tower(tensor)]
    saved = {name: weight for name, weight in weights.items() if _TOWER.search(name) and not weight.is_packed}
    graph.tensors += [replace(as_saved(weight), metadata={"is_tower": True}) for weight in saved.values()]
    return {name: weight for name, weight in weights.items() if name not in saved}


def as_saved(weight: Weight) -> Tensor:
    tensor = Tensor(weight.name, weight.values.dtype, weight.values.shape, is_stored=True, declared_role="weight")
    if weight.extras or tensor.dtype is None:
        tensor.stored_bytes = weight.bytes
    return tensor


def _usual_name(name: str) -> str:
    for pattern, replacement in _RENAMED:
        name = pattern.sub(replacement, name)
    return _PREFIX.sub("", name)


def _fits(tensor: Tensor, pieces: list[Weight]) -> bool:
    wanted, saved = elements_in(tensor), exact_sum(piece.elements for piece in pieces)
    if saved is None:
        # In a layout that is not known, all that can be said is that a value has from 1 to 8 bits.
        return wanted // 8 <= sum(piece.values.bytes for piece in pieces) <= wanted
    return wanted <= saved <= wanted + sum(piece.padding for piece in pieces)


def _store(tensor: Tensor, pieces: list[Weight]) -> None:
    elements, size = elements_in(tensor), sum(piece.bytes for piece in pieces)
    tensor.dtype = pieces[0].dtype_at(8 * sum(piece.values.bytes for piece in pieces) / (elements or 1))
    tensor.stored_bytes = None if size == bytes_for(tensor.dtype, elements) else size
    if tensor.metadata and not pieces[0].is_packed and not is_narrow(tensor.dtype):
        tensor.metadata = None  # what its config's scheme said of it does not hold
    if pieces[0].name != tensor.name:
        tensor.metadata = {**(tensor.metadata or {}), "checkpoint": some_names([piece.name for piece in pieces])}
    # What the checkpoint holds counts in weight_bytes, though it is no parameter.
    if tensor.declared_role == "buffer":
        tensor.declared_role = "table"


def _layer_of(name: str) -> tuple[str, ...]:
    return tuple(_NUMBER.findall(name)[:1])


def _match_ties(wanted: dict[str, Tensor], left: dict[str, Weight], stored: list[Tensor]) -> None:
    """An embedding or a head may be saved under the name of the weight that it is tied to."""
    tables = (tensor.declared_shape or () for tensor in stored if _EMBEDDING.search(tensor.name))
    vocabularies = {shape[:1] for shape in tables if len(shape) == 2 and shape[0] != shape[1]}
    spare = {name: weight for name, weight in left.items() if weight.values.shape[:1] in vocabularies}
    by_shape = {weight.values.shape: name for name, weight in spare.items() if not _layer_of(name)}
    for name, tensor in list(wanted.items()):
        if not _layer_of(name) and (tied := by_shape.pop(tensor.declared_shape, None)):  # type: ignore[arg-type]
            _store(wanted.pop(name), [left.pop(tied)])


def _match_regrouped(wanted: dict[str, Tensor], left: dict[str, Weight]) -> None:
    """transformers splits or joins some weights on loading. What is left of a layer then adds up."""
    saved_in, wanted_in = defaultdict(list), defaultdict(list)
    for name in (name for name, weight in left.items() if not weight.is_packed):
        saved_in[_layer_of(name)].append(name)
    for name in wanted:
        wanted_in[_layer_of(name)].append(name)
    for layer, names in wanted_in.items():
        pieces = [left[name] for name in saved_in[layer]]
        elements, dtypes = sum(elements_in(wanted[name]) for name in names), {p.values.dtype for p in pieces}
        if len(dtypes) == 1 and sum(piece.values.elements for piece in pieces) == elements > 0:
            size = sum(left.pop(name).bytes for name in saved_in[layer])
            for tensor in map(wanted.pop, names):
                share = size * elements_in(tensor) // (elements or 1)
                size, elements = size - share, elements - elements_in(tensor)
                tensor.dtype = pieces[0].values.dtype
                tensor.stored_bytes = None if share == bytes_for(tensor.dtype, elements_in(tensor)) else share
