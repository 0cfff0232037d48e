"""What a rule sees and what it gives, and the tables of rules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeVar

from graphstore.errors import GraphstoreError
from graphstore.ir.dims import shape_text
from graphstore.ir.graph import IN_PLACE, VIEW, Attributes, Body, Node, Role, thawed
from graphstore.ir.spec import UNKNOWN, Shape, Spec
from graphstore.limits import MAX_RANK

_T = TypeVar("_T")
# What a rule raises on operands or attributes that its operator does not allow. Those may be of any type.
MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError)

# One entry for each output: (dtype, shape), with None for what is not known.
Output = tuple[str | None, Sequence[int | None] | None] | Spec


class UnknownError(Exception):
    """A rule needs something that is not known. Any text says what, where no tensor's reason would."""


def _known(fact: _T | None) -> _T:
    if fact is None:
        raise UnknownError
    return fact


@dataclass(frozen=True, slots=True)
class Operand:
    """An input or output. Asking for what is not known ends the rule, and the result is stored as NULL."""

    _spec: Spec

    @property
    def dtype(self) -> str | None:
        return self._spec.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(_known, self.axes))

    @property
    def axes(self) -> Shape:
        """The shape, with None for each size that is not known."""
        return _known(self._spec.shape)

    @property
    def elements(self) -> int:
        return _known(self._spec.elements)

    @property
    def bytes(self) -> int:
        return _known(self._spec.bytes)

    @property
    def values(self) -> list[Any]:
        """The data of a small constant, flattened."""
        return _known(self._spec.known_value).ravel().tolist()


@dataclass(slots=True, eq=False)
class Op:
    costed_as: str
    attributes: Attributes
    inputs: tuple[Spec | None, ...]
    outputs: tuple[Spec | None, ...]

    def has_input(self, slot: int) -> bool:
        return slot < len(self.inputs) and self.inputs[slot] is not None

    def count_inputs(self, *slots: int) -> int:
        """How many of these slots are filled."""
        return len([slot for slot in slots if self.has_input(slot)])

    def has_output(self, slot: int) -> bool:
        return slot < len(self.outputs) and self.outputs[slot] is not None

    def input(self, slot: int) -> Operand:
        spec = self.inputs[slot] if slot < len(self.inputs) else None
        if spec is None:
            raise UnknownError(f"has no input {slot}")
        return Operand(spec)

    def output(self, slot: int = 0) -> Operand:
        spec = self.outputs[slot] if slot < len(self.outputs) else None
        if spec is None:
            raise UnknownError(f"has no output {slot}")
        return Operand(spec)

    def attribute(self, name: str, default: Any = ...) -> Any:
        value = self.attributes.get(name, default)
        if value is ...:
            raise UnknownError(f"has no attribute {name!r}")
        return thawed(value)


@dataclass(frozen=True, slots=True, init=False)
class Cost:
    """`flops` is the whole count, and is twice `macs` unless given. Costs add."""

    macs: int
    flops: int

    def __init__(self, macs: int = 0, flops: int | None = None) -> None:
        object.__setattr__(self, "macs", macs)
        object.__setattr__(self, "flops", 2 * macs if flops is None else flops)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.macs + other.macs, self.flops + other.flops)


Arithmetic = Callable[[Op], Cost]
_Function = TypeVar("_Function", bound=Arithmetic)


class Fold(NamedTuple):
    """Evaluates small tensors with numpy, since exporters compute shapes with ordinary operators."""

    # Takes the node, its inputs' values (None for a skipped slot) and its inferred outputs' specs.
    # Gives an array, or a list with one for each output.
    evaluate: Callable[[Op, list[Any], list[Any]], Any]
    # How elements that are not known pass through: each output element depends on those at its own place, or the
    # elements of the first input, or of all, are only moved. Otherwise every input must be wholly known.
    passes_unknown: Literal["pointwise", "first", "all"] | None = None
    # How many of the inputs it needs the values of; by default, all.
    operands: int | None = None


# Among input slots, this stands for the first output.
OUTPUT = -1


class Gradient(NamedTuple):
    """An operator's backward pass."""

    # The slots that the gradient of one input slot needs kept from the forward pass.
    saves: Callable[[Op, int], Iterable[int]]
    # Of the gradients of these slots. By default, the forward FLOPs for each.
    cost: Callable[[Op, Sequence[int]], Cost] | None = None
    # Each slot's gradient is a node of its own.
    is_separate: bool = False
    # What it keeps that is neither input nor output, given the slots whose gradients are wanted.
    keeps: Callable[[Op, Sequence[int]], Sequence[Spec]] | None = None
    # What it holds only while it runs.
    scratch: Callable[[Op], Sequence[Spec]] | None = None
    # It is this operator, applied to the result's gradient.
    adjoint: Callable[[Op], str] | None = None
    # The backward pass where PyTorch runs the operator as several.
    eager: "Gradient | None" = None


# Attributes in the shared vocabulary, one by one, so that those before an unknown size are kept.
Described = Iterable[tuple[str, Any]]


Layout = Sequence[str]


class Axes(NamedTuple):
    """What each axis of the operands and results is, in the notation of ops/axes.py."""

    # By slot. None is an operand whose axes mean nothing to the others, such as a list of sizes.
    inputs: Sequence[Layout | None]
    outputs: Sequence[Layout | None]
    # The result is a sum over these factors.
    summed: Sequence[str] = ()
    # Each element of the result depends on all of these, as in a softmax.
    whole: Sequence[str] = ()
    # Along this factor one side holds pieces of the other.
    pieces: str | None = None
    # The size of each factor that shares an axis.
    sizes: Mapping[str, int] = {}
    # The attributes that repeat a factor's size, each with that factor.
    counts: Mapping[str, str] = {}
    # For an operator of several products: the slot of each weight, with the factor that its own product sums over.
    depths: Mapping[int, str] | None = None


class Signature(NamedTuple):
    """What an operator means, whatever its format."""

    # The name of each input slot.
    operands: tuple[str, ...] = ()
    axes: Callable[[Op], Axes] | None = None
    attributes: Callable[[Op], Described] | None = None


class Weights(NamedTuple):
    """What an operator's stored operands are to it."""

    # What a stored tensor is when it fills a slot. In other slots its dtype and size decide.
    slots: Mapping[int, Role] = {}
    # The logical elements of the weight in a slot, where several are packed into each stored one.
    unpacked: Callable[[Op, int], int] | None = None
    # The share of its weights that one token uses.
    active_share: Callable[[Op], Fraction] | None = None
    # Its lists of attributes are stored data, and those named here are parameters.
    parameter_attributes: tuple[str, ...] | None = None
    # The type that a contraction computes in, where it converts its input to meet its weights.
    computes_in: Callable[[Op], str | None] | None = None


class Traffic(NamedTuple):
    """The bytes that an operator moves, where it does not read each input and write each output once."""

    reads: Mapping[int, Callable[[Op, int], int]] = {}
    writes: Mapping[int, Callable[[Op, int], int]] = {}
    # To other devices.
    sends: Callable[[Op], int] | None = None
    # The slot whose bytes are all that it touches of its first input, when it runs in place.
    update_slot: int | None = None


class Inference(NamedTuple):
    """What shape inference needs of an operator, beside its shape rule."""

    # Raises MismatchError for operands that onnx's inference lets through, and that could not run.
    check: Callable[[Op], None] | None = None
    fold: Fold | None = None
    # What each axis of its first input is to it: "batch", "height", "width", "seq", "time" or None.
    axis_names: Callable[[Op], Sequence[str | None]] | None = None
    # One size of its outputs depends on the data, and is at most this.
    max_size: Callable[[Op], int] | None = None
    # The model itself states that maximum, so it stands in for the size.
    states_max_size: Callable[[Op], bool] | None = None
    # That size is the number of true elements of the mask in this slot.
    mask_slot: int | None = None
    # The slot with the attention's total length, which is taken as past plus new where its value is not known.
    total_length_slot: int | None = None
    # The results of a body that are the node's own outputs, in their order.
    body_results: Callable[[Node, Body], Sequence[int]] | None = None


class Traits(NamedTuple):
    """What an operator does, as far as passes need to know."""

    # Gives the same result for the same inputs.
    is_pure: bool = True
    # Its first output is its first input's memory under another shape; or it is written over that input.
    is_view: bool = False
    is_in_place: bool = False
    # It stands for an input or a stored tensor, and its attributes hold only that one's name or data.
    is_source: bool = False
    # It moves no bytes: its tensors are there already, or are written by the nodes of its bodies.
    is_silent: bool = False
    # Its output is its input, shape and all; or it changes only the element type.
    is_identity: bool = False
    is_cast: bool = False
    # It makes a tensor of one value from a shape. Some files store their weights so.
    is_fill: bool = False
    # It picks rows of a table.
    is_lookup: bool = False
    # A weight in its first slot is still that weight in the output, and counts on the node that uses it.
    carries_weight: bool = False
    # It needs its input's shape and not its data.
    reads_only_shape: bool = False
    # Integers that pass through it are a weight, not indices.
    dequantizes: bool = False
    quantizes: bool = False
    # Dynamic quantisation scales the output of an operator that `awaits_scale` with one that `applies_scale`.
    awaits_scale: bool = False
    applies_scale: bool = False
    # Its output is the sum of its inputs; or its outputs are the parts of its input.
    adds: bool = False
    splits: bool = False
    # A cache grows through an operator that `extends` its first input, and may pass one that `trims` it.
    extends: bool = False
    trims: bool = False
    # Its output counts from its first input, in steps of its third. A mask may compare such positions with another.
    counts: bool = False
    orders_positions: bool = False
    # It turns each element of a mask into its opposite; or it only moves elements, and repeats all equally often.
    negates: bool = False
    repeats: bool = False


_GROUPS: dict[str, Any] = {"weights": Weights, "traffic": Traffic, "inference": Inference, "traits": Traits}
_GROUP_OF = {name: group for group, kind in _GROUPS.items() for name in kind._fields}


@dataclass(frozen=True, slots=True)
class Rule:
    """All that is known of an operator. A pass asks its rule, and never tests a format's name for it."""

    arithmetic: Arithmetic
    # Its name in the vocabulary that all formats share.
    op: str
    family: str
    # Contractions one after another inside it. With none, its MACs are 0 whatever the shapes.
    layers: int = 0
    signature: Signature = field(default_factory=Signature)
    # By default, its family's.
    gradient: Gradient | None = None
    weights: Weights = field(default_factory=Weights)
    traffic: Traffic = field(default_factory=Traffic)
    inference: Inference = field(default_factory=Inference)
    traits: Traits = field(default_factory=Traits)

    def changed(self, **facts: Any) -> "Rule":
        """Each keyword is a field of the rule, or of one of its groups."""
        own: dict[str, Any] = {}
        for name, value in facts.items():
            if group := _GROUP_OF.get(name):
                own[group] = own.get(group, getattr(self, group))._replace(**{name: value})
            else:
                own[name] = value
        return replace(self, **own)


RULES: dict[str, Rule] = {}


def rule(*operators: str, family: str, op: str | None = None, **facts: Any) -> Callable[[_Function], _Function]:
    """Binds a function to operators, named as `Conv` or `com.microsoft::FusedConv`."""

    def register(function: _Function) -> _Function:
        for operator in operators:
            if operator in RULES:
                raise GraphstoreError(f"{operator} already has a cost rule")
            RULES[operator] = Rule(function, op or operator.rpartition("::")[2], family).changed(**facts)
        return function

    return register


def mark(*operators: str, **facts: Any) -> None:
    """Says more of some of the operators that share a rule."""
    for operator in operators:
        RULES[operator] = RULES[operator].changed(**facts)


def sign(
    operators: str | Iterable[str],
    operands: str,
    axes: Callable[[Op], Axes] | None = None,
    attributes: Callable[[Op], Described] | None = None,
) -> None:
    """Gives operators their signature. A text lists names with spaces between them."""
    names = operators.split() if isinstance(operators, str) else operators
    mark(*names, signature=Signature(tuple(operands.split()), axes, attributes))


def _uncosted(op: Op) -> Cost:
    raise UnknownError


# Nothing is assumed of an operator with no rule.
_NO_RULE = Rule(_uncosted, "", "unknown").changed(is_pure=False)


def traits_of(operator: str) -> Rule:
    return RULES.get(operator, _NO_RULE)


def is_view(item: Op | Node) -> bool:
    """By its operator, or because its source says so of this node."""
    return traits_of(item.costed_as).traits.is_view or VIEW in item.attributes


def is_in_place(item: Op | Node) -> bool:
    return traits_of(item.costed_as).traits.is_in_place or IN_PLACE in item.attributes


def slots(**by_role: tuple[int, ...] | range) -> dict[int, Any]:
    return {slot: role for role, members in by_role.items() for slot in members}


def microsoft(*op_types: str) -> list[str]:
    return [f"com.microsoft::{op_type}" for op_type in op_types]


def nchwc(*op_types: str) -> list[str]:
    """ONNX Runtime's operators on channels in blocks. Their shapes are still written as NCHW."""
    return [f"com.microsoft.nchwc::{op_type}" for op_type in op_types]


def nothing(op: Op, slot: int) -> int:
    return 0


ShapeRule = Callable[[Op], Sequence[Output]]
_Rule = TypeVar("_Rule", bound=ShapeRule)

SHAPE_RULES: dict[str, ShapeRule] = {}


class MismatchError(Exception):
    """The operator cannot take these inputs."""


def shapes(*operators: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        for operator in operators:
            if operator in SHAPE_RULES:
                raise GraphstoreError(f"{operator} already has a shape rule")
            SHAPE_RULES[operator] = function
        return function

    return register


def like_input(op: Op) -> list[Output]:
    return [(op.input(0).dtype, op.input(0).axes)]


def sizes_in(op: Op, slot: int) -> list[int | None]:
    """The integers that an input holds, with None for each that is not known."""
    count = op.input(slot).elements
    spec = op.inputs[slot] or UNKNOWN
    if count > 2 * MAX_RANK:
        raise MismatchError(f"input {slot} lists more than {MAX_RANK} axes")
    if spec.value is None:
        return [None] * count
    unknown = [False] * count if spec.unknown is None else spec.unknown.ravel().tolist()
    return [None if is_unknown else int(size) for size, is_unknown in zip(spec.value.ravel().tolist(), unknown)]


def broadcast(*operands: Shape) -> Shape:
    result = []
    for axis in range(-max(map(len, operands)), 0):
        sizes = {shape[axis] for shape in operands if len(shape) >= -axis} - {1}
        if len(sizes - {None}) > 1:
            raise MismatchError("the shapes do not broadcast")
        result.append(next(iter(sizes - {None}), None if sizes else 1))
    return tuple(result)


def expect_shape(op: Op, slot: int, *expected: int | None) -> None:
    """For a check. None matches any size, and an input that is left out passes."""
    if op.has_input(slot):
        axes = op.input(slot).axes
        if len(axes) != len(expected) or any(None not in (a, b) and a != b for a, b in zip(axes, expected)):
            raise MismatchError(f"input {slot} must be {shape_text(expected)}")


def expect_broadcast(op: Op, slot: int, target: Shape) -> None:
    """For a check: the input stretches to `target`, which itself does not stretch."""
    if op.has_input(slot):
        axes = op.input(slot).axes
        pairs = zip(reversed(axes), reversed(target))
        if len(axes) > len(target) or any(b is not None and a not in (None, 1, b) for a, b in pairs):
            raise MismatchError(f"input {slot} does not broadcast to {shape_text(target)}")


def expect_multiple(size: int | None, factor: int, what: str) -> None:
    if size is not None and size % factor:
        raise MismatchError(f"{what} must be a multiple of {factor}, not {size}")


@dataclass(slots=True, eq=False)
class NodeCost:
    op: str
    family: str
    dtype: str | None
    macs: int | None
    flops: int | None
    bytes_read: int | None
    bytes_written: int | None
    executions: int | None = 1
    unknown_reason: str | None = None
    link_bytes: int | None = 0


def free(op: Op) -> Cost:
    return Cost()
