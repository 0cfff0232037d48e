"""Graph, Node and Tensor: a model as its source states it.

A graph is flat. Nodes and tensors are known by their position in its two lists, and the nodes of an
`If` or `Loop` body stand in the same list as the rest, pointing to their owner.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeVar

from graphstore.ir.dims import Dim

Role = Literal["input", "weight", "buffer", "table", "constant", "quantization", "cache", "activation"]
Phase = Literal["forward", "backward", "update"]

# For formats that spend a node on each input and weight, as ONNX does on a `Constant`.
INPUT_NODE = "graphstore::Input"
CONSTANT_NODE = "Constant"
# Any element-wise function that ONNX has no name for.
ELEMENTWISE_NODE = "graphstore::Elementwise"
# Attributes that any node may have. Its outputs are views of its first input, so it moves nothing;
VIEW = "graphstore_view"
# or it writes its first output over its first input.
IN_PLACE = "graphstore_in_place"
# A key of a weight's metadata: true if a training step gives it a gradient, false if it is frozen.
TRAINED = "trained"
# The types of a node's results, where it converts its operands as it reads them.
OUTPUT_DTYPES = "output_dtypes"
# The type that a contraction quantises its input to, and so computes in.
INPUT_DTYPE = "input_dtype"

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False, ensure_ascii=False)


def _refuse_change(self: Any, *arguments: Any, **named: Any) -> Any:
    raise TypeError("attributes are shared between nodes and cannot be changed. Change a copy")


class _FrozenList(list[Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _FrozenDict(dict[str, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _rebuilt(value: Any, as_list: type[list[Any]], as_dict: type[dict[str, Any]]) -> Any:
    if isinstance(value, list):
        return as_list([_rebuilt(item, as_list, as_dict) if isinstance(item, list | dict) else item for item in value])
    if isinstance(value, dict):
        return as_dict({key: _rebuilt(item, as_list, as_dict) for key, item in value.items()})
    return value


def thawed(attribute: Any) -> Any:
    """A copy of an attribute's value that may be changed."""
    return _rebuilt(attribute, list, dict)


class Attributes(_FrozenDict):
    """Read-only to any depth, since equal ones are one object. Make one with `attributes_of`.

    A tensor is `{"dtype": ..., "shape": [...]}`, with `"values"` if it is small. JSON has no infinity,
    so such floats are the strings "inf", "-inf" and "nan".
    """

    __slots__ = ("text",)
    text: str
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return attributes_from_json, (self.text,)


@lru_cache(maxsize=16_384)
def attributes_from_json(text: str) -> Attributes:
    attributes = Attributes(_rebuilt(json.loads(text), _FrozenList, _FrozenDict))
    attributes.text = text
    return attributes


def json_text(value: Any) -> str:
    """Strict, compact JSON with sorted keys: the form of every JSON column."""
    try:
        return _ENCODER.encode(value)
    except ValueError:
        return _ENCODER.encode(_finite(value))


def attributes_of(values: Mapping[str, Any]) -> Attributes:
    return attributes_from_json(json_text(values))


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


NO_ATTRIBUTES = attributes_of({})


def qualified(domain: str, op_type: str) -> str:
    """The key of an operator's shape and cost rules."""
    return op_type if domain in ("", "ai.onnx") else f"{domain}::{op_type}"


@dataclass(slots=True)
class Tensor:
    name: str
    dtype: str | None = None
    declared_shape: tuple[Dim, ...] | None = None
    # Its data belongs to the model, as a weight's or a constant's does.
    is_stored: bool = False
    # Only where the source says; otherwise the role is worked out from the tensor's uses.
    declared_role: Role | None = None
    # Little-endian data, kept only for tensors small enough to be shape operands.
    value: bytes | None = None
    # Only where dtype and shape do not give it, as for a sparse tensor.
    stored_bytes: int | None = None
    metadata: dict[str, Any] | None = None


class Body(NamedTuple):
    """The tensors by which a subgraph takes its arguments and gives its results."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(slots=True)
class Node:
    name: str
    op_type: str
    # Tensor ids; None is a skipped optional slot.
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    attributes: Attributes = field(default_factory=lambda: NO_ATTRIBUTES)
    domain: str = ""
    # With an opset, output shapes are inferred. Without one, the declared shapes are the source.
    opset: int | None = None
    # The operator whose inputs and attributes this node follows; by default, its own.
    costed_as: str = ""
    module: str | None = None
    doc_string: str | None = None
    metadata: dict[str, Any] | None = None
    parent: int | None = None
    # Which of the parent's bodies holds this node.
    branch: str | None = None
    bodies: dict[str, Body] | None = None
    device: str | None = None
    exec_order: int | None = None
    execution_time_us: float | None = None
    # In a fused graph, the nodes with one number run as one kernel, and kernels run in the order of their numbers.
    kernel: int | None = None
    phase: Phase = "forward"

    def __post_init__(self) -> None:
        if not self.costed_as:
            self.costed_as = qualified(self.domain, self.op_type)

    @property
    def label(self) -> str:
        return f"node {self.name!r} ({self.op_type})"


_Part = TypeVar("_Part", Node, Tensor)
_FIELDS_OF = {kind: attrgetter(*(each.name for each in fields(kind))) for kind in (Node, Tensor)}


def changed(part: _Part, **changes: Any) -> _Part:
    """As `dataclasses.replace`, in a fifth of its time. A rewrite may copy every node."""
    copy = type(part)(*_FIELDS_OF[type(part)](part))
    for name, value in changes.items():
        setattr(copy, name, value)
    return copy


class Condition(NamedTuple):
    """Something that the sizes must satisfy, such as `seq <= 32`."""

    expression: str
    # What to say where it does not hold.
    message: str
    # If so the graph cannot run without it, and its costs are unknown. Otherwise the message is an assumption.
    is_required: bool = True


@dataclass(slots=True)
class Graph:
    name: str
    format: str
    nodes: list[Node] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    producer: str | None = None
    config: dict[str, Any] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    # Sizes that the file itself records, such as those of an export's example inputs.
    example_dims: dict[str, int] = field(default_factory=dict)
    # Overrides the guess from spelling: a dimension's standard name, or None if it has none.
    dim_aliases: dict[str, str | None] = field(default_factory=dict)
    # The sizes at which it was last costed and timed; None if it never was.
    dims: dict[str, int] | None = None
    # What its reader or a rewrite chose where the source is silent: a sentence each, with the flag that settles it.
    assumptions: list[str] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    # Those of `dims` that nobody gave, and that stand for a guess at what an unnamed axis is.
    guessed_dims: list[str] = field(default_factory=list)
    # For a variant: the name of the model that it was derived from, and `derive`'s flags.
    base_model: str | None = None
    recipe: str | None = None
    # An input's axis that its source writes as an expression, such as 2*s39. Binding s39 then binds the axis.
    derived_dims: dict[str, str] = field(default_factory=dict)
    # For a variant whose nodes hold sizes: the sizes that it was made for. At others it is made again from its base.
    specialised_dims: dict[str, int] | None = None
    # That base, where the database has it. It is no part of the stored graph.
    base: "Graph | None" = None

    def add_tensor(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_node(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.nodes)} nodes, {len(self.tensors)} tensors>"
