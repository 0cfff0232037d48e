"""A model's cache object as plain tensors, which is all that an exported program can take and return."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from graphstore.formats.trace.inputs import Input, parameters_of

Path = tuple[str | int, ...]

KEYWORDS = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
_GROWING = ("keys", "values")
_COMPRESSED = "compressed_states"
_FIXED_STATE = frozenset(["conv_states", "recurrent_states", "rnn_state", "linear_cache", "state", "compression_tails"])
_SHORT_NAMES = {"keys": "key", "values": "value", "self_attention_cache": "decoder", "cross_attention_cache": "encoder"}


def cache_keyword(model: Any) -> str | None:
    """By the signature, since a wrong keyword would vanish into `**kwargs`."""
    return next((keyword for keyword in KEYWORDS if keyword in parameters_of(model)), None)


def _members(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    if isinstance(holder, dict):
        return holder
    return vars(holder) if any(word in type(holder).__name__ for word in ("Cache", "Layer")) else {}


def tensors_in(holder: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(holder, torch.Tensor):
        yield path, holder
    elif not isinstance(holder, torch.nn.Module):
        for key, member in _members(holder).items():
            yield from tensors_in(member, (*path, key))


def cached_in(cache: Any) -> dict[Path, Any]:
    """Without the counters, and the empty tensors that stand for nothing yet."""
    return {path: tensor for path, tensor in tensors_in(cache) if tensor.dim() > 1}


def name_of(path: Path, prefix: str) -> str:
    parts = [_SHORT_NAMES.get(str(part), str(part)) for part in path if part != "layers"]
    if parts[0] in ("decoder", "encoder"):
        parts[:2] = parts[1::-1]
    return ".".join([prefix, *parts])


def _at(holder: Any, path: Path) -> Any:
    for key in path:
        holder = _members(holder)[key]
    return holder


def _with(holder: Any, path: Path, tensor: Any) -> Any:
    if not path:
        return tensor
    member = _with(_members(holder)[path[0]], path[1:], tensor)
    if isinstance(holder, list | tuple):
        return type(holder)(member if place == path[0] else item for place, item in enumerate(holder))
    _members(holder)[path[0]] = member
    return holder


def is_only_attention(cache: Any) -> bool:
    return all(path[-1] in _GROWING for path in cached_in(cache))


def follows_past(cache: Any, keyword: str) -> bool:
    """Whether its shape at any length can be told from its shape at one."""
    known = _FIXED_STATE | {_COMPRESSED}
    return all(path[-1] in _GROWING or known.intersection((keyword, *path)) for path in cached_in(cache))


def is_compressed(cache: Any) -> bool:
    """It keeps one entry for each group of positions."""
    return any(_COMPRESSED in path for path in cached_in(cache))


def group_sizes(cache: Any, length: int) -> dict[Path, int]:
    """Of the compressed tensors of a cache that holds this many positions."""
    return {path: round(length / t.shape[1]) for path, t in cached_in(cache).items() if _COMPRESSED in path}


def holds_at_first_step(cache: Any, scanned: Iterable[str]) -> bool:
    """Whether a trace that is given this cache also holds with no past. Other states take another path then."""
    known = {_COMPRESSED, "compression_tails", *scanned}
    return all(path[-1] in _GROWING or known.intersection(path) for path in cached_in(cache))


class PastCache:
    """A cache that an earlier call returned, as the pattern for one that is made of a program's inputs.

    With `has_history`, the last input is empty, and its first axis counts the positions that no other need show.
    """

    def __init__(self, example: Any, has_history: bool = False, groups: Mapping[Path, int] | None = None) -> None:
        # Cross-attention's keys are computed again, since the encoder runs too.
        self.tensors = {path: t for path, t in cached_in(example).items() if "cross_attention_cache" not in path}
        self.has_history, self._example, self._groups = has_history, example, groups or {}

    def inputs(self, batch: int, is_any_length: bool) -> list[Input]:
        """`batch` is that of the example."""
        inputs = []
        for path, tensor in self.tensors.items():
            axes = list(tensor.shape)
            if batch in axes:
                axes[axes.index(batch)] = "batch"
            if path[-1] in _GROWING and is_any_length:
                window = getattr(_at(self._example, path[:-1]), "sliding_window", None)
                # A window holds the token itself, so one position fewer of the past.
                axes[-2] = f"min(past, {window - 1})" if window else "past"
            elif group := self._groups.get(path):
                axes[1] = f"(past + {group - 1})//{group}" if group > 1 else "past"
            inputs.append(Input(tensor.dtype, tuple(axes)))
        return [*inputs, Input(torch.int64, ("past", 0))] if self.has_history else inputs

    def holding(self, tensors: Sequence[Any], past: int | None) -> Any:
        given = dict(zip(self.tensors, tensors))
        if self.has_history:
            past = tensors[-1].shape[0]
        found = dict(tensors_in(self._example))
        cache = copy.deepcopy(self._example, {id(tensor): tensor for tensor in found.values()})
        for path, old in found.items():
            fresh = given[path] if path in given else torch.zeros(old.shape, dtype=old.dtype, device=old.device)
            cache = _with(cache, path, fresh)
        if hasattr(cache, "cross_attention_cache"):
            cache.is_updated = {}
            for layer in cache.cross_attention_cache.layers:
                layer.keys, layer.values, layer.is_initialized = None, None, False
        layers = [(_at(cache, path[:-1]), t.shape[-2]) for path, t in given.items() if path[-1] == "keys"]
        full = [length for layer, length in layers if not getattr(layer, "is_sliding", False)]
        for layer, length in layers:
            if getattr(layer, "is_sliding", False):
                layer.cumulative_length = past if past is not None else full[0] if full else length
        return cache
