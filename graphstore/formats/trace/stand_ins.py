"""What is put in place of parts of transformers and torch while a model is traced."""

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._export.serde import serialize
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)
from transformers.integrations import moe
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_GROUP_ALIGNMENT_BYTES = 16
_COMPRESSED_UPDATE = DynamicCompressedLayer.update_compressed_states


@contextmanager
def traceable(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        # Its checks of the data cannot be traced.
        stack.enter_context(mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"))
        stack.enter_context(mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True))
        # With symbolic sizes, an entry in this cache takes longer to make than the result that it holds.
        stack.enter_context(torch._dynamo.config.patch(fake_tensor_cache_enabled=False))
        for owner, name, method in _STAND_INS:
            stack.enter_context(mock.patch.object(owner, name, method))
        # A model that can run on a fused kernel of any kind has the usual attention.
        is_usual = model._supports_flash_attn or model._supports_flex_attn
        fused = dict.fromkeys(["sdpa", "eager"] if is_usual else ["sdpa"], _fused_attention)
        stack.enter_context(mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, fused))
        yield


def _fused_attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, *args: Any, **options: Any
) -> tuple[Any, None]:
    """In place of transformers' own, which branches on the lengths and copies shared heads."""
    mask = attention_mask
    if (bias := options.get("position_bias")) is not None:
        mask = bias if mask is None else bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    mixed = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=options.get("scaling"), enable_gqa=query.shape[1] != key.shape[1]
    )
    return mixed.transpose(1, 2).contiguous(), None


def _length(layer: Any) -> Any:
    return layer.keys.shape[-2] if layer.is_initialized and layer.keys.dim() > 1 else 0


def _window_mask_sizes(layer: Any, query_length: Any) -> tuple[Any, Any]:
    return _length(layer) + query_length, layer.cumulative_length - _length(layer)


def _window_update(layer: Any, keys: Any, values: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Keeps the whole window, the token itself included, as the built-in families count it."""
    layer.cumulative_length += keys.shape[-2]
    keys, values = DynamicLayer.update(layer, keys, values)
    kept = torch.sym_min(keys.shape[-2], layer.sliding_window)
    # A slice would compare the two lengths, and so hold on one side of the window only.
    layer.keys, layer.values = (t.as_strided((*t.shape[:-2], kept, t.shape[-1]), t.stride()) for t in (keys, values))
    return keys, values


def _compressed_update(layer: Any, states: Any, mask: Any, length: Any, group_size: int, name: str, *more: Any) -> Any:
    """Always makes room, where transformers first asks whether the new positions begin a group."""
    if (held := layer.compressed_states.get(name)) is not None and isinstance(held.shape[1], torch.SymInt):
        (batch, before, width), after = held.shape, (mask.shape[1] + group_size - 2) // group_size
        layer.compressed_states[name] = torch.cat([held, held.new_zeros(batch, after - before, width)], 1)
    return _COMPRESSED_UPDATE(layer, states, mask, length, group_size, name, *more)


def _mask_sizes(cache: Any, query_length: Any, layer_idx: int, sizes_of: Any = Cache.get_mask_sizes) -> Any:
    """A hybrid asks for them even if its config gives it no attention layer."""
    has_attention = any(isinstance(layer, CacheLayerMixin) for layer in cache.layers)
    return sizes_of(cache, query_length, layer_idx) if has_attention else (query_length, 0)


def _can_group(rows: Any, weight: Any, *args: Any, can_group: Any = moe._can_use_grouped_mm) -> bool:
    """torch's grouped product refuses widths that are not aligned, and transformers' fallback takes any."""
    is_aligned = all(width * weight.element_size() % _GROUP_ALIGNMENT_BYTES == 0 for width in weight.shape[1:])
    return is_aligned and can_group(rows, weight, *args)


# For functions that branch on a length, which would fix it, or that refuse a valid cache or size.
_STAND_INS = (
    # These two take a fifth of an export's time, for results that nothing reads.
    (proxy_tensor, "_extract_tensor_metadata", lambda *args, **kwargs: None),
    (serialize, "canonicalize", lambda program, *args, **kwargs: program),
    (moe, "_can_use_grouped_mm", _can_group),
    (Cache, "get_mask_sizes", _mask_sizes),
    (DynamicCompressedLayer, "update_compressed_states", _compressed_update),
    (DynamicLayer, "get_seq_length", _length),
    (DynamicSlidingWindowLayer, "get_mask_sizes", _window_mask_sizes),
    (DynamicSlidingWindowLayer, "update", _window_update),
)


@contextmanager
def comparisons_with_one(has_scans: bool) -> Iterator[set[int]]:
    """Collects the example sizes that code outside torch compares with 1. An `assert` about the data holds."""
    compared: set[int] = set()
    decide = torch.SymBool.__bool__

    def noted(test: Any) -> bool:
        expression, caller = test.node.expr, sys._getframe(1)
        if free_unbacked_symbols(expression) and _line_of(caller).startswith("assert "):
            return True
        is_own = not caller.f_globals.get("__name__", "").startswith("torch.")
        # A scan's stand-in is right for a single token too, which the layer would send along another path.
        is_settled = has_scans and "recurrent_state is not None" in _line_of(caller)
        if is_own and 1 in expression.args and not is_settled:
            compared.update(test.node.shape_env.backed_var_to_val.get(symbol) for symbol in expression.free_symbols)
        return decide(test)

    with mock.patch.object(torch.SymBool, "__bool__", noted):
        yield compared


def _line_of(frame: Any) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
