"""Gives a graph's dimensions their sizes: defaults, then the file's own, then the user's."""

import re
import shlex
from dataclasses import replace

import numpy as np

from graphstore.analysis.axis_names import axis_names, has_readers
from graphstore.analysis.dim_names import INVENTED, TOTAL_LENGTH, invented_mask_lengths, spelled_as, standard_name
from graphstore.analysis.results import Binding, Sizes
from graphstore.errors import ModelError
from graphstore.ir.dims import Dim, shape_text, size_of, symbols_in
from graphstore.ir.dtypes import INDEX_DTYPES
from graphstore.ir.graph import Graph, Tensor
from graphstore.ir.spec import Spec, spec_of, spec_with_value
from graphstore.ops.registry import traits_of
from graphstore.ops.sampling import MAX_IMAGE_CHANNELS

# An axis with no name goes by its input and position: "x[2]".
_AXIS = re.compile(r"(.*)\[(\d{1,2})\]", re.DOTALL)

# How the names of what the data decides end.
_OPEN = re.compile(r"_(dim\d+|branch|trips)$")

DEFAULT_SIZES = {"batch": 1, "past": 0}
_MAX_INPUTS_NAMED = 3
_MAX_INPUTS_FOLLOWED = 8


class Binder:
    """`sizes` holds every bound name; `binding` is what is reported and stored."""

    def __init__(self, graph: Graph, asked: Sizes) -> None:
        self._graph = graph
        self._inputs = [graph.tensors[tensor_id] for tensor_id in graph.inputs]
        self._standards = self._find_symbols()
        self._chosen = {s: DEFAULT_SIZES[n] for s, n in self._standards.items() if n and n in DEFAULT_SIZES}
        self._explicit: set[str] = set()
        self._accepted = {f"--input-shape {tensor.name}" for tensor in self._inputs}
        self._accepted |= {f"--dim {name}" for name in self._names() if not _AXIS.fullmatch(name)}
        # A file is ingested at the sizes that it fixes. Only a stored model is resized by `--dim`.
        if graph.dims is not None and (wanted := (graph.dims.keys() | asked.dims.keys()) - self._names()):
            axes = {_axis(tensor, axis): name for tensor, axis, name in _resizable_axes(graph) if name in wanted}
            if axes and not _states_shapes(graph):
                self._standards |= axes

        # A total length follows from the others, also when they change.
        self._apply({s: size for s, size in graph.example_dims.items() if self._standards.get(s) != TOTAL_LENGTH})
        self._explicit.clear()
        stored = {name: size for name, size in (graph.dims or {}).items() if name not in graph.guessed_dims}
        self._apply(stored)
        earlier, explicit, self._explicit = dict(self._chosen), self._explicit, set()
        self._accepted |= {f"--dim {name}" for name in self._apply(asked.dims)}
        self._apply_input_shapes(asked.input_shapes)
        self._drop_stale(earlier)
        self._explicit |= explicit
        # The inputs that are given another size than the file fixes.
        self.resized = self._find_resized()
        self.sizes = self._totals(self._chosen) | self._chosen
        self._check_input_shapes(asked.input_shapes)
        # Any of these may be the name of a size that depends on the data.
        given = stored | asked.dims
        self._others = {
            name: given[name] for name in given.keys() - self._names() - self._chosen.keys() if _OPEN.search(name)
        }
        self.has_other_names = bool(self._others)

    def open_size(self, name: str, is_offered: bool = True) -> int | None:
        """What was given for something that the data decides. An offered name is listed among the model's flags."""
        if is_offered or name in self._others:
            self._accepted.add(f"--dim {name}")
        if name in self._others:
            self._chosen[name] = self._others[name]
            self._explicit.add(name)
        return self._others.get(name)

    def inner_name(self, tensor: Tensor, axis: int) -> str | None:
        """The name that the file declares for an axis, unless it is one of the inputs' dimensions."""
        dim = (tensor.declared_shape or ())[axis : axis + 1]
        name = dim[0] if dim and isinstance(dim[0], str) else None
        return name if name and self._standards.keys().isdisjoint(_symbols(name)) else None

    def assumptions(self) -> list[str]:
        found = []
        if guessed := self._guessed():
            inputs = [t.name for t in self._inputs if not guessed.isdisjoint(_axes_of(t))]
            named = ", ".join(map(repr, inputs[:_MAX_INPUTS_NAMED]))
            if len(inputs) > _MAX_INPUTS_NAMED:
                named += " and others"
            found.append(
                f"An unnamed axis of {named} is taken as a batch of 1: pass --dim batch=SIZE or --input-shape."
            )
        for name in (
            self.sizes.keys() - self._chosen.keys() - self._graph.example_dims.keys() - self._graph.dim_aliases.keys()
        ):
            found.append(f"{name!r} is taken as past plus new: pass {self.flag(name)}.")
        return sorted(found)

    def refusal(self, name: str, reason: str) -> ModelError:
        tensor = next(tensor for tensor in self._inputs if tensor.name == name)
        declared = tensor.declared_shape or ()
        changed = [
            axis for axis, dim in enumerate(declared) if isinstance(dim, int) and _axis(tensor, axis) in self._chosen
        ]
        # The shortest is the likeliest to be the channels.
        axis = min(changed, key=lambda axis: declared[axis] or 0)
        is_channels = len(declared) == 4 and declared[axis] in range(1, MAX_IMAGE_CHANNELS + 1) and axis > 0
        advice = "Check the order of the axes (NCHW or NHWC)" if is_channels else "Export the model at that size"
        return ModelError(
            f"input {name!r} is {shape_text(declared)}: dimension {axis} is {declared[axis]}, but --input-shape gives "
            f"{self._chosen[_axis(tensor, axis)]}, and {reason}. {advice}"
        )

    @staticmethod
    def flag(name: str, value: str = "SIZE") -> str:
        return f"--dim {shlex.quote(f'{name}={value}')}"

    @staticmethod
    def is_switch(tensor: Tensor) -> bool:
        """An input of one integer, such as a trip count or a flag. `--dim` can give its value."""
        return tensor.dtype in INDEX_DTYPES and tensor.declared_shape in ((), (1,))

    @staticmethod
    def is_invented(name: str) -> bool:
        return bool(INVENTED.fullmatch(name) or _AXIS.fullmatch(name))

    def input_spec(self, tensor: Tensor) -> Spec:
        declared = tensor.declared_shape
        if declared is None:
            rank = sum(1 for name in self.sizes if (m := _AXIS.fullmatch(name)) and m[1] == tensor.name)
            if not rank:
                return spec_of(tensor.dtype, None)
            declared = (None,) * rank
        shape = tuple(
            size_of(d, self.sizes) if isinstance(d, str) else self.sizes.get(_axis(tensor, i), d)
            for i, d in enumerate(declared)
        )
        if self.is_switch(tensor) and tensor.name in self.sizes and shape == declared:
            return spec_with_value(np.full((1,) * len(declared), self.sizes[tensor.name]).astype(tensor.dtype))
        return spec_of(tensor.dtype, shape)

    def flags_for(self, tensor: Tensor) -> list[str]:
        """The flags that would give an input its missing sizes."""
        shape = self.input_spec(tensor).shape
        if shape is None or tensor.declared_shape is None:
            return [] if shape else [f"--input-shape {shlex.quote(tensor.name + '=AxBxC')}"]
        missing = [dim for dim, size in zip(tensor.declared_shape, shape) if size is None]
        if all(self._standards.get(name) for name, size in zip(_axes_of(tensor), shape) if size is None):
            missing = [name for name, size in zip(_axes_of(tensor), shape) if size is None]
        if None in missing:
            sizes = "x".join("SIZE" if size is None else str(size) for size in shape)
            return [f"--input-shape {shlex.quote(f'{tensor.name}={sizes}')}"]
        return list(dict.fromkeys(flag for dim in missing for flag in self.flags_for_dim(str(dim))))

    def flags_for_dim(self, text: str) -> list[str]:
        unbound = [symbol for symbol in _symbols(text) if symbol not in self.sizes] or [text]
        names = [self._standards.get(symbol) or symbol for symbol in unbound]
        return [self.flag("seq" if name == TOTAL_LENGTH else name) for name in names]

    def _find_symbols(self) -> dict[str, str | None]:
        """Each name that the inputs' sizes depend on, with its standard name."""
        standards: dict[str, str | None] = {}
        for tensor in self._inputs:
            for axis, dim in enumerate(tensor.declared_shape or ()):
                if dim is None:
                    standards[_axis(tensor, axis)] = "batch" if axis == 0 else None
                elif isinstance(dim, str):
                    for symbol in _symbols(dim):
                        guess = standard_name(symbol, tensor, axis) if symbol == dim else spelled_as(symbol)
                        standards[symbol] = standards.get(symbol) or guess
        standards |= self._told_by_operators()
        if "past" in standards.values() and not self._graph.example_dims:
            standards |= dict.fromkeys(invented_mask_lengths(self._inputs), TOTAL_LENGTH)
        return _told_apart(standards, self._graph.example_dims) | self._graph.dim_aliases

    def _told_by_operators(self) -> dict[str, str | None]:
        """What an operator shows an axis to be goes before its position, but not before its spelling."""
        told: dict[str, str | None] = {}
        unclear = [
            (t, names) for t, tensor in zip(self._graph.inputs, self._inputs) if (names := _unclear_axes(tensor))
        ]
        if not unclear or not has_readers(self._graph):
            return told
        for tensor_id, names in unclear[:_MAX_INPUTS_FOLLOWED]:
            shape = self._graph.tensors[tensor_id].declared_shape or ()
            found = axis_names(self._graph, tensor_id)
            # One open side may as well be the frames of a spectrogram, whose own name says more.
            is_image = {"height", "width"} <= set(found.values()) or (len(shape) == 4 and 3 in shape)
            for axis in sorted(found.keys() & names.keys()):
                name, meaning = names[axis], found[axis]
                if (meaning in ("height", "width") and (is_image or (len(shape) == 4 and self.is_invented(name)))) or (
                    self.is_invented(name) and meaning in ("batch", "seq")
                ):
                    told.setdefault(name, meaning)
                elif axis == 0 and meaning not in ("batch", None):
                    told.setdefault(name, None)
        return told

    def _names(self) -> set[str]:
        standards = {name for name in self._standards.values() if name and name != TOTAL_LENGTH}
        return standards | set(self._standards) | {t.name for t in self._inputs if self.is_switch(t)}

    def _apply(self, dims: dict[str, int]) -> set[str]:
        """A file's own name wins over a standard one. Returns the names that matched."""
        by_standard = {s: dims[name] for s, name in self._standards.items() if name and name in dims}
        own = set(self._standards) | {tensor.name for tensor in self._inputs if self.is_switch(tensor)}
        if others := set(dims) - self._names():
            own |= others & self._inner_names().union(self._fixed_axes())
            unranked = {tensor.name for tensor in self._inputs if tensor.declared_shape is None}
            own |= {name for name in others if (m := _AXIS.fullmatch(name)) and m[1] in unranked}
        texts = self._graph.derived_dims
        derived = {name: size for name, text in texts.items() if (size := size_of(text, dims)) is not None}
        chosen = by_standard | derived | {name: size for name, size in dims.items() if name in own}
        self._chosen |= chosen
        self._explicit |= set(chosen)
        return set(dims) & own.union(self._names(), *(symbols_in(texts[name]) for name in derived))

    def _inner_names(self) -> set[str]:
        """A size that depends on the data can be bound too, by the name that the file declares for it."""
        shapes = {tensor.declared_shape for tensor in self._graph.tensors}
        texts = {dim for shape in shapes for dim in shape or () if isinstance(dim, str)}
        return texts.union(*map(_symbols, texts))

    def _apply_input_shapes(self, shapes: dict[str, tuple[int, ...]]) -> None:
        for tensor in self._inputs:
            if (given := shapes.get(tensor.name)) is None:
                continue
            declared = tensor.declared_shape
            if declared is None:
                declared = (None,) * len(given)
                self._chosen = {n: s for n, s in self._chosen.items() if not n.startswith(tensor.name + "[")}
            if len(given) != len(declared):
                raise ModelError(
                    f"input {tensor.name!r} is {shape_text(declared)}, with {len(declared)} dimensions, "
                    f"but --input-shape gives {len(given)}"
                )
            for axis, (dim, size) in enumerate(zip(declared, given)):
                name = dim if isinstance(dim, str) else _axis(tensor, axis)
                self._chosen[name] = size
                self._explicit.add(name)

    def _check_input_shapes(self, shapes: dict[str, tuple[int, ...]]) -> None:
        for tensor in self._inputs:
            bound = self.input_spec(tensor).shape or ()
            if tensor.name in self.resized and _moves_channels(tensor.declared_shape or (), bound):
                raise self.refusal(tensor.name, "that moves the channels")
            for axis, (size, given) in enumerate(zip(bound, shapes.get(tensor.name, ()))):
                if size != given:
                    raise ModelError(
                        f"input {tensor.name!r} is {shape_text(tensor.declared_shape)}: dimension {axis} is "
                        f"{size}, but --input-shape gives {given}. Check the order of the axes (NCHW or NHWC)"
                    )

    def _totals(self, sizes: dict[str, int]) -> dict[str, int]:
        standard = {self._standards.get(symbol): size for symbol, size in sizes.items()}
        if "seq" not in standard:
            return {}
        total = standard["seq"] + standard.get("past", 0)
        return {symbol: total for symbol, name in self._standards.items() if name == TOTAL_LENGTH}

    def _drop_stale(self, earlier: dict[str, int]) -> None:
        """A stored size that was only the sum or product of others follows them when they change."""

        def implied(name: str, sizes: dict[str, int]) -> int | None:
            others = {symbol: size for symbol, size in sizes.items() if symbol != name}
            return size_of(name, self._totals(others) | others)

        for name in earlier.keys() - self._explicit:
            if earlier[name] == implied(name, earlier) != implied(name, self._chosen):
                del self._chosen[name]

    def _fixed_axes(self) -> dict[str, tuple[Tensor, int]]:
        return {
            _axis(tensor, axis): (tensor, dim)
            for tensor in self._inputs
            for axis, dim in enumerate(tensor.declared_shape or ())
            if isinstance(dim, int)
        }

    def _find_resized(self) -> list[str]:
        resized = []
        for name, (tensor, size) in self._fixed_axes().items():
            if self._chosen.get(name, size) == size:
                self._chosen.pop(name, None)
            else:
                resized.append(tensor.name)
        if resized and self._graph.specialised_dims is None and _states_shapes(self._graph):
            raise self.refusal(resized[0], "this model states its shapes, so they cannot be worked out for other sizes")
        return resized

    def _guessed(self) -> set[str]:
        """The unnamed axes that are taken as the batch, with nothing to bear that out."""
        settled = self._explicit.union(self._graph.example_dims, self._graph.dim_aliases)
        return {s for s, name in self._standards.items() if name == "batch" and self.is_invented(s)} - settled

    @property
    def binding(self) -> Binding:
        groups: dict[str, dict[str, int]] = {}
        for symbol, size in self._chosen.items():
            name = self._standards.get(symbol)
            groups.setdefault(name if name and name != TOTAL_LENGTH else symbol, {})[symbol] = size
        dims: dict[str, int] = {}
        standard_dims: dict[str, int] = {}
        defaults: dict[str, int] = {}
        for name, members in groups.items():
            sizes = set(members.values())
            merged = {name: sizes.pop()} if len(sizes) == 1 else members
            standard_dims |= merged
            dims |= merged if all(map(_AXIS.fullmatch, members)) else members
            defaults |= {} if self._explicit.issuperset(members) else merged
        axes = self._guessed()
        guessed = sorted(axes & dims.keys() or (["batch"] if axes and "batch" in dims else []))
        return Binding(_sorted(dims), _sorted(standard_dims), _sorted(defaults), self._accepted, guessed)


def fixed_dims(graph: Graph) -> dict[str, int]:
    """The batch, height and width that the file fixes."""
    open_names = Binder(replace(graph, dims=None), Sizes()).binding.accepted_flags
    return {
        name: size
        for tensor, axis, name in _resizable_axes(graph)
        if f"--dim {name}" not in open_names and isinstance(size := (tensor.declared_shape or ())[axis], int)
    }


def _resizable_axes(graph: Graph) -> list[tuple[Tensor, int, str]]:
    """Each fixed axis of an input that is the batch or a side of an image. The first input to have one sets it."""
    found: list[tuple[Tensor, int, str]] = []
    sizes: dict[str, int] = {}
    for tensor in (graph.tensors[tensor_id] for tensor_id in graph.inputs):
        shape = tensor.declared_shape or ()
        for axis, name in _standard_axes(shape).items():
            if isinstance(size := shape[axis], int) and sizes.setdefault(name, size) == size:
                found.append((tensor, axis, name))
    return found


def _standard_axes(shape: tuple[Dim, ...]) -> dict[int, str]:
    channels = range(1, MAX_IMAGE_CHANNELS + 1)
    if len(shape) == 4 and shape[1] in channels:
        return {0: "batch", 2: "height", 3: "width"}
    if len(shape) == 4 and shape[3] in channels:
        return {0: "batch", 1: "height", 2: "width"}
    # A recurrent network's input is [seq, batch, features].
    is_time_major = len(shape) == 3 and shape[0] != 1 and shape[1] == 1
    return {0: "batch"} if len(shape) >= 2 and not is_time_major else {}


def _states_shapes(graph: Graph) -> bool:
    return any(node.opset is None and not traits_of(node.costed_as).traits.is_source for node in graph.nodes)


def _told_apart(standards: dict[str, str | None], examples: dict[str, int]) -> dict[str, str | None]:
    """Names that had different sizes in the file's example are not one dimension. The first keeps the guess."""
    sizes = {name: examples[symbol] for symbol, name in reversed(standards.items()) if name and symbol in examples}
    total = sizes.get("seq", 0) + sizes.get("past", 0)
    others = [s for s, name in standards.items() if name in sizes and examples.get(s, sizes[name]) != sizes[name]]
    return standards | {s: TOTAL_LENGTH if standards[s] == "seq" and examples[s] == total else None for s in others}


def _axis(tensor: Tensor, axis: int) -> str:
    return f"{tensor.name}[{axis}]"


def _symbols(text: str) -> list[str]:
    # "batch-size" is a name, not a subtraction.
    return [text] if spelled_as(text) else symbols_in(text)


def _axes_of(tensor: Tensor) -> list[str]:
    """The name of each axis: its own, or else its position."""
    return [
        dim if isinstance(dim, str) else _axis(tensor, axis) for axis, dim in enumerate(tensor.declared_shape or ())
    ]


def _unclear_axes(tensor: Tensor) -> dict[int, str]:
    """The open axes whose names do not say what they are."""
    axes = enumerate(zip(_axes_of(tensor), tensor.declared_shape or ()))
    return {
        axis: name
        for axis, (name, dim) in axes
        if dim is None or (isinstance(dim, str) and _symbols(name) == [name] and not spelled_as(name))
    }


def _moves_channels(declared: tuple[Dim, ...], given: tuple[Dim, ...]) -> bool:
    """Whether an image's few channels are given at the other end, which is a slip and not a new size."""
    return len(declared) == 4 and any(
        declared[own] in range(1, MAX_IMAGE_CHANNELS + 1)
        and given[own] != declared[own] == given[other] != declared[other]
        for own, other in ((1, 3), (3, 1))
    )


def _sorted(dims: dict[str, int]) -> dict[str, int]:
    return dict(sorted(dims.items()))
