"""Runs one layer of each kind. A later one of that kind leaves a placeholder, which `unfolding` fills with a copy.

Two layers are of one kind if their modules, settings, arguments and shares of the cache differ only in their data.
"""

import copy
import re
from collections import UserDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

_OWN_NUMBER = re.compile(r"(layer|block)_?(idx|id|index|num|number)")
_ABSENT = "absent"
_MODULE_FIELDS = frozenset(vars(torch.nn.Module())) | {"forward"}


@torch.library.custom_op("graphstore::boundary", mutates_args=())  # type: ignore[untyped-decorator]
def _boundary(path: str, number: int, tensors: list[torch.Tensor]) -> None:
    """Stands before a layer with what it is given, and after it with what it makes."""


@torch.library.custom_op("graphstore::repeat", mutates_args=())  # type: ignore[untyped-decorator]
def _repeat(path: str, number: int, given: list[torch.Tensor], likes: list[torch.Tensor]) -> list[torch.Tensor]:
    """Stands for a copy of what lies between the boundaries with this number."""
    return _blanks(path, number, given, likes)


def _blanks(path: str, number: int, given: list[torch.Tensor], likes: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device) for like in likes]


_boundary.register_fake(lambda path, number, tensors: None)
_repeat.register_fake(_blanks)


def _is_cache_layer(value: Any) -> bool:
    return not isinstance(value, torch.nn.Module | transformers.Cache | type) and "Layer" in type(value).__name__


def _outline(value: Any, tensors: list[Any], key: Any = "") -> Hashable:
    """All of a value but its tensors' data. Those are added to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return str((value.dtype, value.shape, value.stride(), value.device))
    if isinstance(value, list | tuple):
        return type(value), *(_outline(item, tensors) for item in value)
    if isinstance(value, partial):
        return _outline([value.func, value.args, value.keywords], tensors)
    if isinstance(value, dict | UserDict) or _is_cache_layer(value):
        members = value if isinstance(value, dict | UserDict) else vars(value)
        return type(value), *((name, _outline(item, tensors, name)) for name, item in members.items())
    if isinstance(value, int) and _OWN_NUMBER.fullmatch(str(key)):
        return "its own number"
    if isinstance(value, transformers.PreTrainedConfig):
        return str(vars(value))
    if isinstance(value, int | float | str | set | range | torch.SymInt | torch.dtype | torch.device | None):
        return str(value)
    return getattr(value, "__qualname__", id(value))


def _refilled(value: Any, fill: Callable[[Any], Any]) -> Any:
    """A copy of a value, with other tensors."""
    if isinstance(value, torch.Tensor):
        return fill(value)
    if isinstance(value, list | tuple):
        items = [_refilled(item, fill) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not (isinstance(value, dict) or _is_cache_layer(value)):
        return value
    result = copy.copy(value)
    members = result if isinstance(result, dict) else vars(result)
    for name, item in list(members.items()):
        members[name] = _refilled(item, fill)
    return result


def _outline_of_modules(layer: Any, tensors: list[Any]) -> Hashable:
    own: list[Any] = []
    for path, module in layer.named_modules():
        fields = {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}
        own.append((path, type(module), _outline([fields, module._parameters, module._buffers], tensors)))
    return tuple(own)


def _by_layer(holder: Any) -> list[Any]:
    """The lists and dictionaries in a cache, which have an entry for each layer."""
    if isinstance(holder, transformers.Cache):
        members = vars(holder).values()
        nested = [found for member in members if isinstance(member, transformers.Cache) for found in _by_layer(member)]
        return [member for member in members if isinstance(member, list | dict)] + nested
    return []


def _entries(container: Any) -> dict[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


class _Call:
    """One call of a layer, with its share of the cache."""

    def __init__(self, layer: Any, place: int, args: Any, kwargs: dict[str, Any]) -> None:
        self._layer, self._arguments = layer, (args, kwargs)
        numbers = {getattr(module, "layer_idx", None) for module in layer.modules()} - {None}
        self._number: Any = numbers.pop() if len(numbers) == 1 else place
        self._containers = [found for value in (*args, *kwargs.values()) for found in _by_layer(value)]

    def share(self) -> list[Any]:
        return [_entries(container).get(self._number, _ABSENT) for container in self._containers]

    def set_share(self, share: list[Any]) -> None:
        for container, entry in zip(self._containers, share):
            if entry is not _ABSENT and isinstance(container, list):
                container[self._number : self._number + 1] = [entry]
            elif entry is not _ABSENT:
                container[self._number] = entry

    def outline(self, tensors: list[Any]) -> Hashable:
        """Without its share of the cache."""
        return _outline_of_modules(self._layer, tensors), _outline(self._arguments, tensors)

    def surroundings(self) -> Hashable:
        """What a layer must leave as it is, if a copy of its nodes is to stand for another."""
        tensors: list[Any] = []
        others = [[entry for key, entry in _entries(each).items() if key != self._number] for each in self._containers]
        return self.outline(tensors), _outline(others, tensors), tuple((id(t), t._version) for t in tensors)


class _Site(NamedTuple):
    """A layer, or one of its parts."""

    module: Any
    path: str
    # The layer's place in its list, and what the config's lists have there.
    place: int
    listed: Hashable


class _Template(NamedTuple):
    number: int
    given: list[Any]
    made: list[Any]
    # What the layer returned, and its share of the cache afterwards.
    results: Any


class _Repeats:
    def __init__(self, is_exported: bool) -> None:
        self._is_exported = is_exported
        self._templates: dict[Hashable, _Template | None] = {}

    def call(self, site: _Site, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call, path = _Call(site.module, site.place, args, kwargs), site.path
        given: list[Any] = []
        outlines = call.outline(given), _outline(call.share(), given)
        firsts: dict[int, int] = {}
        kind = site.listed, outlines, tuple(firsts.setdefault(id(tensor), place) for place, tensor in enumerate(given))
        if kind not in self._templates:
            return self._record(kind, call, path, given, partial(forward, *args, **kwargs))
        if (template := self._templates[kind]) is None:
            return forward(*args, **kwargs)
        made = (_repeat if self._is_exported else _blanks)(path, template.number, given, template.made)
        # What the template made or changed comes last, and so wins over what it was given.
        own = {id(old): new for old, new in zip([*template.given, *template.made], [*given, *made])}
        result, share = _refilled(template.results, lambda tensor: own[id(tensor)])
        call.set_share(share)
        return result

    def _record(self, kind: Hashable, call: _Call, path: str, given: list[Any], run: Callable[[], Any]) -> Any:
        before, versions = call.surroundings(), {id(tensor): tensor._version for tensor in given}
        number, self._templates[kind] = len(self._templates), None
        if self._is_exported:
            _boundary(path, number, given)
        result = run()
        found: list[Any] = []
        _outline(results := _refilled([result, call.share()], lambda tensor: tensor), found)
        made = list({id(tensor): tensor for tensor in found if versions.get(id(tensor)) != tensor._version}.values())
        if self._is_exported:
            _boundary(path, number, made)
        if made and call.surroundings() == before:
            self._templates[kind] = _Template(number, given, made, results)
        return result


def _layers(module: Any, prefix: str = "") -> Iterator[tuple[str, Any, int]]:
    """The members of the outermost lists of layers, each with its path and the list's length."""
    for name, child in module.named_children():
        members = [member for member in child if member is not None] if isinstance(child, torch.nn.ModuleList) else []
        # A layer that stands at several places has no one path.
        if len(set(map(id, members))) == len(members) > 1:
            yield from ((f"{prefix}{name}.{place}", layer, len(child)) for place, layer in child.named_children())
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _is_composite(module: Any) -> bool:
    """One of torch's own takes no longer to run than its placeholder."""
    return not type(module).__module__.startswith("torch.")


@contextmanager
def one_of_each_kind(model: Any, is_exported: bool) -> Iterator[None]:
    """For one call of the model. Layers that differ may still have parts of one kind."""
    repeats, seen = _Repeats(is_exported), set()
    configs = [model.config, *(v for v in vars(model.config).values() if isinstance(v, transformers.PreTrainedConfig))]
    lists = [value for config in configs for value in vars(config).values() if isinstance(value, list | tuple)]
    with ExitStack() as stack:
        for path, layer, count in _layers(model):
            place = int(path.rpartition(".")[2])
            # What knows its number may look itself up in the config as it runs.
            listed = tuple(str(entries[place]) for entries in lists if len(entries) == count)
            for name, module in {path: layer, **{f"{path}.{n}": part for n, part in layer.named_children()}}.items():
                if _is_composite(module) and id(module) not in seen:
                    seen.add(id(module))
                    knows = any(_OWN_NUMBER.fullmatch(key) for part in module.modules() for key in vars(part))
                    site = _Site(module, name, place, listed if knows or module is layer else ())
                    stack.enter_context(
                        mock.patch.object(module, "forward", partial(repeats.call, site, module.forward))
                    )
        yield
