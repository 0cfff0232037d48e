"""An operator's signature: the names of its operands, what each axis is, and its attributes in one vocabulary.

The vocabulary is ONNX's. Whatever a format leaves to a default or keeps in an operand is written out.
"""

from functools import lru_cache
from typing import Any

from graphstore.ir.graph import NO_ATTRIBUTES, Attributes, attributes_of
from graphstore.ir.spec import UNKNOWN
from graphstore.ops.axes import factors_in, pointwise
from graphstore.ops.registry import MALFORMED, RULES, Axes, MismatchError, Op, UnknownError, traits_of

_POINTWISE_FAMILIES = ("elementwise", "activation")
_UNUSABLE = (UnknownError, MismatchError, *MALFORMED)


@lru_cache(maxsize=16_384)
def axes_of(op: Op) -> Axes | None:
    """None where the operator has no signature, or a size that it needs is not known."""
    rule = traits_of(op.costed_as)
    describe = rule.signature.axes or (pointwise if rule.family in _POINTWISE_FAMILIES else None)
    try:
        return describe(op) if describe else None
    except _UNUSABLE:
        return None


def summed_axes(op: Op, slot: int) -> list[int]:
    """The axes of an operand that a contraction sums over."""
    axes = axes_of(op)
    if axes is None or slot >= len(axes.inputs) or not op.has_input(slot):
        return []
    if len(axes.inputs[slot] or ()) > len((op.inputs[slot] or UNKNOWN).shape or ()):
        return []  # a node that cannot run
    summed = set(axes.summed) if axes.depths is None else {axes.depths.get(slot)}
    return [axis for axis, name in enumerate(axes.inputs[slot] or ()) if summed.intersection(factors_in(name))]


def slot_of(operator: str, name: str) -> int | None:
    """Where an operator takes the operand of this name."""
    operands = traits_of(operator).signature.operands
    return operands.index(name) if name in operands else None


@lru_cache(maxsize=65_536)
def canonical_attributes(op: Op) -> Attributes:
    """Those that need an unknown size are left out."""
    found: dict[str, Any] = {}
    if describe := traits_of(op.costed_as).signature.attributes:
        try:
            for name, value in describe(op):
                found[name] = value
        except _UNUSABLE:
            pass
    if isinstance(activation := op.attributes.get("activation"), str) and activation.lower() != "none":
        found["activation"] = activation
    return attributes_of(found) if found else NO_ATTRIBUTES


def operators_named(name: str) -> list[str]:
    """The operators that a name stands for: `tflite::CONV_2D` and `CONV_2D` one, and `Conv` every format's.

    ONNX's own operators are told apart, so `MatMul` is not `Gemm`.
    """
    if "::" in name:
        return [name] if name in RULES else []
    own = [operator for operator in RULES if operator.rpartition("::")[2] == name]
    shared = [
        operator
        for operator, rule in RULES.items()
        if rule.op == name and not _is_onnx(operator) and "graphstore::" not in operator
    ]
    if name in RULES:
        own = [name]
    return list(dict.fromkeys(own + shared))


def _is_onnx(operator: str) -> bool:
    domain = operator.rpartition("::")[0]
    return not domain or domain.startswith(("ai.onnx", "com.microsoft"))
