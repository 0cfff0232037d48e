"""Configs that say layer by layer what the model has. Each function gives every layer's own `Settings`."""

from collections.abc import Callable
from typing import Any

from graphstore.errors import ModelError
from graphstore.formats.fields import Field
from graphstore.limits import MAX_LAYERS, check_limit

MAX_SIZE = 2**31
# From a config and the values that have been read from it.
LayerList = Callable[[Field, dict[str, Any]], list[dict[str, Any]]]

_MIXER_ONLY, _FEED_FORWARD_ONLY = {"has_feed_forward": False}, {"has_mixer": False}
_NEMOTRON_BLOCKS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["M", "mamba", "linear_attention"], _MIXER_ONLY | {"is_state_space": True}),
    **dict.fromkeys(["*", "attention", "full_attention"], _MIXER_ONLY),
    **dict.fromkeys(["E", "moe"], _FEED_FORWARD_ONLY),
    **dict.fromkeys(["-", "mlp"], _FEED_FORWARD_ONLY | {"num_local_experts": 0}),
}
_INDEXERS = {"F": False, "full": False, "S": True, "shared": True}
_WIDTH_STEP = 256


class UnsupportedConfigError(ModelError):
    """A valid config that no built-in family describes. It may still be traced."""


def _looked_up(listed: Field, meanings: dict[str, Any]) -> list[Any]:
    """The list may be written as a string with a letter for each layer."""
    kinds = listed.value if isinstance(listed.value, str) else [item.text() for item in listed.items()]
    check_limit(len(kinds), MAX_LAYERS, "layers")
    if odd := set(kinds) - meanings.keys():
        raise UnsupportedConfigError(f"{min(odd)!r} in {listed.place} is not built in")
    if not kinds:
        raise listed.error("is empty")
    return [meanings[kind] for kind in kinds]


def _first_layers(entries: list[Any], listed: Field, layers: int) -> list[Any]:
    if len(entries) < layers:
        raise listed.error(f"has {len(entries)} entries for {layers} layers")
    return entries[:layers]


def nemotron_blocks(config: Field, values: dict[str, Any]) -> list[dict[str, Any]]:
    """Each of Nemotron-H's layers is one block: Mamba-2, attention, experts or a feed-forward network."""
    listed = config.get("layers_block_type") or config.get("layer_types")
    return _looked_up(listed or config.get("hybrid_override_pattern", "ME*-"), _NEMOTRON_BLOCKS)


def shared_indexers(config: Field, values: dict[str, Any]) -> list[dict[str, Any]]:
    """A layer of GLM's may attend to the positions that the one before it chose."""
    layers = values["num_hidden_layers"]
    if listed := config.get("indexer_types") or config.get("index_topk_pattern"):
        shares = _first_layers(_looked_up(listed, _INDEXERS), listed, layers)
    else:
        period = max(config.get("index_topk_freq", 1).integer(), 1)
        offset = config.get("index_skip_topk_offset", 2).integer()
        shares = [max(layer - offset + 1, 0) % period != 0 for layer in range(layers)]
    if shares[0]:
        raise ModelError("the config cannot be built: its first layer shares an indexer, and none comes before it")
    return [{"shares_indexer": flag} for flag in shares]


def searched_blocks(config: Field, values: dict[str, Any]) -> list[dict[str, Any]]:
    """Llama-Nemotron's layers, which a search has narrowed or stripped of their attention one by one."""
    listed = config["block_configs"]
    return [
        _searched_block(block, values) for block in _first_layers(listed.items(), listed, values["num_hidden_layers"])
    ]


def _searched_block(block: Field, values: dict[str, Any]) -> dict[str, Any]:
    attention, ffn = block["attention"], block["ffn"]
    for part in (attention, ffn):
        for key in ("replace_with_linear", "window_length", "sparsify", "moe", "mamba"):
            if part.get(key).value:
                raise UnsupportedConfigError(f"{part[key].place} is not built in")
    own: dict[str, Any] = {}
    if attention.get("no_op", False).flag():
        own["has_mixer"] = False
    else:
        heads = values["num_attention_heads"]
        own["num_key_value_heads"] = heads // attention["n_heads_in_group"].integer(1, heads)
    if ffn.get("no_op", False).flag():
        own["has_feed_forward"] = False
    elif width := ffn.get("intermediate_size"):
        own["intermediate_size"] = width.integer(1, MAX_SIZE)
    else:
        unrounded = int(2 * ffn["ffn_mult"].number() * values["hidden_size"] / 3)
        own["intermediate_size"] = -(-unrounded // _WIDTH_STEP) * _WIDTH_STEP
    return own
