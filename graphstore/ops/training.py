"""The operators of a training step, and the gradient rules that many operators share.

What an operator saves for its backward pass follows torch's autograd.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from graphstore.ir.graph import Attributes, attributes_of
from graphstore.ir.spec import Spec, spec_of, spec_with_value
from graphstore.ops.registry import (
    OUTPUT,
    Axes,
    Cost,
    Gradient,
    MismatchError,
    Op,
    Rule,
    Signature,
    UnknownError,
    free,
    nothing,
    rule,
    traits_of,
)

DROPOUT_NODE = "graphstore::Dropout"
# The backward pass of any operator. Its attribute `forward` describes that operator with its operands, and `slots`
# lists those whose gradients it gives. The second is that of a view, and is one itself.
GRADIENT_NODES = GRADIENT_NODE, VIEW_GRADIENT_NODE = "graphstore::Gradient", "graphstore::ViewGradient"
SAVE_NODE = "graphstore::Save"
UPDATE_NODE = "graphstore::Update"
# Runs its body `trips` times, as a step does for its micro-batches.
REPEAT_NODE = "graphstore::Repeat"
# FLOPs for each parameter, and the names of the tensors that it keeps for each weight.
_ADAM = (14, ("exp_avg", "exp_avg_sq"))
OPTIMIZERS = {"sgd": (2, ()), "adam": _ADAM, "adam8bit": _ADAM}
_MAX_VALUES_DESCRIBED = 16


def saving(*slots: int) -> Callable[[Op, int], Iterable[int]]:
    return lambda op, slot: slots


def _all_inputs(op: Op, slot: int) -> Iterable[int]:
    return range(len(op.inputs))


def _other_factor(op: Op, slot: int) -> Iterable[int]:
    return ([1 - slot] if slot < 2 else []) + ([OUTPUT] if op.attribute("activation", None) else [])


def forward_cost(op: Op) -> Cost:
    return traits_of(op.costed_as).arithmetic(op)


def _product_cost(op: Op, slots: Sequence[int]) -> Cost:
    """A factor's gradient is a product as large as the forward one. An addend's is a sum."""
    factors = len([slot for slot in slots if slot < 2])
    return Cost(macs=factors * forward_cost(op).macs) + Cost(flops=(len(slots) - factors) * op.output().elements)


def layered_cost(op: Op, slots: Sequence[int]) -> Cost:
    """For an operator with several weights inside: one pass for the data, and one for the weights."""
    roles, forward = traits_of(op.costed_as).weights.slots, forward_cost(op)
    passes = 2 if any(roles.get(slot) == "weight" for slot in slots) else 1
    return Cost(passes * forward.macs, passes * forward.flops)


LINEAR = Gradient(saving())
FROM_INPUTS = Gradient(_all_inputs)
FROM_OUTPUT = Gradient(saving(OUTPUT))
FROM_BOTH = Gradient(lambda op, slot: [*_all_inputs(op, slot), OUTPUT])
FROM_OTHER_FACTOR = Gradient(_other_factor)
PRODUCT = Gradient(_other_factor, _product_cost, is_separate=True)

_OF_FAMILY = {
    **dict.fromkeys(["movement", "signal", "embedding", "communication"], LINEAR),
    **dict.fromkeys(["elementwise", "activation", "normalization", "pooling", "sampling", "loss"], FROM_INPUTS),
    "reduction": FROM_BOTH,
}


def gradient_of(rule: Rule) -> Gradient | None:
    """An operator's own rule, else its family's."""
    return rule.gradient or _OF_FAMILY.get(rule.family)


@lru_cache(maxsize=4096)
def gradient_attributes(forward: Op, slots: tuple[int, ...]) -> Attributes:
    def described(spec: Spec | None) -> dict[str, Any] | None:
        if spec is None:
            return None
        value = spec.known_value
        is_short = value is not None and value.size <= _MAX_VALUES_DESCRIBED and np.isfinite(value).all()
        values = {"values": np.ravel(value).tolist()} if is_short and value is not None else {}
        return {"dtype": spec.dtype, "shape": spec.shape, **values}

    sides = {"inputs": list(map(described, forward.inputs)), "outputs": list(map(described, forward.outputs))}
    return attributes_of(
        {"forward": {"operator": forward.costed_as, "attributes": forward.attributes, **sides}, "slots": slots}
    )


def forward_of(op: Op) -> Op:
    """The operator that a gradient differentiates."""
    return _described_op(op.attributes)


@lru_cache(maxsize=4096)
def _described_op(attributes: Attributes) -> Op:
    def spec(operand: dict[str, Any] | None) -> Spec | None:
        if operand is None:
            return None
        if "values" in operand:
            return spec_with_value(np.array(operand["values"], operand["dtype"]).reshape(operand["shape"]))
        return spec_of(operand["dtype"], None if operand["shape"] is None else tuple(operand["shape"]))

    forward = attributes["forward"]
    if forward["operator"] in GRADIENT_NODES or not isinstance(forward["operator"], str):
        raise ValueError("a gradient of a gradient")
    inputs, outputs = (tuple(map(spec, forward[side])) for side in ("inputs", "outputs"))
    return Op(forward["operator"], attributes_of(dict(forward["attributes"])), inputs, outputs)


def _check_gradient(op: Op) -> None:
    for place, slot in enumerate(op.attribute("slots")):
        if forward_of(op).has_input(slot) and op.output(place).axes != forward_of(op).input(slot).axes:
            raise MismatchError(f"the gradient of input {slot} must have its shape")


@rule(GRADIENT_NODE, family="unknown", layers=1, is_pure=False, check=_check_gradient)
@rule(VIEW_GRADIENT_NODE, family="unknown", is_pure=False, is_view=True, check=_check_gradient)
def backward(op: Op) -> Cost:
    forward, slots = forward_of(op), op.attribute("slots")
    if (gradient := gradient_of(traits := traits_of(forward.costed_as))) is None:
        raise UnknownError("is the backward pass of an operator with no gradient rule")
    if gradient.cost:
        return gradient.cost(forward, slots)
    # An input's gradient takes what the forward pass does. A scale's or a bias's takes a sum.
    weights = len([slot for slot in slots if traits.weights.slots.get(slot) == "weight"])
    return Cost(flops=(len(slots) - weights) * forward_cost(forward).flops + weights * forward.output().elements)


def _updated_part(op: Op, slot: int) -> int:
    """A rank that has only a part of the gradient touches only that part of the weight."""
    return op.input(0).bytes * op.input(1).elements // (op.input(0).elements or 1)


def _weight_and_state(op: Op, slot: int) -> int:
    return _updated_part(op, slot) + sum(op.input(state).bytes for state in range(2, len(op.inputs)))


@rule(
    UPDATE_NODE,
    family="elementwise",
    is_pure=False,
    is_in_place=True,
    reads={0: _updated_part},
    writes={0: _weight_and_state},
    signature=Signature(("weight", "gradient"), lambda op: Axes([], [])),
)
def update(op: Op) -> Cost:
    return Cost(flops=OPTIMIZERS[op.attribute("optimizer")][0] * op.input(1).elements)


# A tensor that appears from inside another operator: a dropout's mask, or the gradient that the loss gives.
rule(SAVE_NODE, family="movement", is_pure=False, reads={0: nothing})(free)
rule(
    REPEAT_NODE,
    op="Loop",
    family="control",
    is_pure=False,
    is_silent=True,
    body_results=lambda node, body: body.outputs,
)(free)
# What the other micro-batches in a pipeline have saved for their backward passes.
IN_FLIGHT_NODE = "graphstore::InFlight"
rule(IN_FLIGHT_NODE, family="movement", is_pure=False, is_silent=True)(free)
