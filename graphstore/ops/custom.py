"""Rules for operators that graphstore does not know, from Python or from an installed package."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import entry_points
from typing import Any, TypeVar
from uuid import uuid4

from graphstore.errors import GraphstoreError, did_you_mean
from graphstore.ir.graph import attributes_of, qualified
from graphstore.ir.spec import Spec, spec_of, with_bytes
from graphstore.ops.evaluation import estimate, infer_node, slot_traffic
from graphstore.ops.onnx_schema import channels_first, is_channels_last
from graphstore.ops.registry import RULES, SHAPE_RULES, Arithmetic, Cost, Op, ShapeRule, mark, rule, shapes, slots
from graphstore.ops.signatures import axes_of, canonical_attributes, operators_named

ENTRY_POINT_GROUP = "graphstore.rules"
# A new token with each registration, since nothing can tell whether a function is the one of an earlier run.
_registrations: list[str] = []
_built_in: dict[tuple[str, str], Any] = {}

_CostRule = TypeVar("_CostRule", bound=Arithmetic)
_ShapeRule = TypeVar("_ShapeRule", bound=ShapeRule)


def cost_rule(
    op_type: str,
    *,
    domain: str = "",
    op: str | None = None,
    family: str = "custom",
    layers: int = 1,
    weights: Sequence[int] = (),
    replace: bool = False,
) -> Callable[[_CostRule], _CostRule]:
    """Registers a function from an `Op` to its `Cost`.

    `op` and `family` fill the columns of those names. `layers` is how many contractions in a row the
    operator stands for in `layer_depth` when it has MACs. `weights` lists the input slots that hold
    parameters, where their dtype and size would not tell.

    A rule of your own may be registered again. One that comes with graphstore gives way only with `replace`,
    and the operator then keeps whatever else is known of it. `Conv` then stands for every format's convolution,
    and `CONV_2D` or `tflite::CONV_2D` for that one alone.
    """

    def register(function: _CostRule) -> _CostRule:
        given: dict[str, Any] = {"op": op, "family": family, "layers": layers, "slots": slots(weight=tuple(weights))}
        changed = {name: value for name, value in given.items() if value not in (None, "custom", 1, {})}
        for operator in (operators := _operators(op_type, domain, replace)):
            if built_in := _make_room(RULES, "cost", operator, replace):
                is_own = operator == operators[0]
                RULES[operator] = built_in
                mark(operator, arithmetic=function if is_own else _in_onnx_layout(function), **changed)
            else:
                rule(operator, **given)(function)
        return function

    return register


def shape_rule(op_type: str, *, domain: str = "", replace: bool = False) -> Callable[[_ShapeRule], _ShapeRule]:
    """Registers a function from an `Op` to a list with one `(dtype, shape)` for each output. See `cost_rule`."""

    def register(function: _ShapeRule) -> _ShapeRule:
        operator = _operators(op_type, domain, replace)[0]
        _make_room(SHAPE_RULES, "shape", operator, replace)
        shapes(operator)(function)
        return function

    return register


def _operators(op_type: str, domain: str, replace: bool) -> list[str]:
    """A new name is an operator of the user's own, unless the rule is to replace one."""
    name = qualified(domain, op_type)
    if not replace:
        return [name]
    found = [name] if name in SHAPE_RULES and name not in RULES else operators_named(name)
    if not found:
        known = {spelling for operator in RULES for spelling in (operator, operator.rpartition("::")[2])}
        raise GraphstoreError(f"no format has an operator {name!r} to replace.{did_you_mean(name, known)}")
    return found


def _in_onnx_layout(function: Arithmetic) -> Arithmetic:
    """A rule for `Conv` is given every format's convolution with its channels first."""

    def reordered(spec: Spec | None, shape: Sequence[int | None]) -> Spec | None:
        return spec and with_bytes(spec_of(spec.dtype, tuple(shape)), spec.bytes)

    def arithmetic(op: Op) -> Cost:
        if not is_channels_last(op):
            return function(op)
        stated, result, inputs = canonical_attributes(op), op.output().axes, list(op.inputs)
        inputs[0] = reordered(inputs[0], channels_first(op))
        if "out_channels" in stated:
            sides = (
                ("out_channels", "in_channels") if RULES[op.costed_as].op == "Conv" else ("in_channels", "out_channels")
            )
            inputs[1] = reordered(
                inputs[1], [stated[sides[0]], stated[sides[1]] // stated["group"], *stated["kernel_shape"]]
            )
        outputs = (reordered(op.outputs[0], [result[0], result[-1], *result[1:-1]]), *op.outputs[1:])
        return function(
            Op(op.costed_as, attributes_of(op.attributes | stated | {"channels_last": 0}), tuple(inputs), outputs)
        )

    return arithmetic


def _make_room(rules: dict[str, Any], kind: str, operator: str, replace: bool) -> Any:
    """Takes out the operator's present rule. Returns the one that came with graphstore, if any did."""
    built_in = _built_in.setdefault((kind, operator), rules.get(operator))
    if built_in and not replace:
        raise GraphstoreError(f"{operator} already has a {kind} rule. To override it, pass replace=True")
    rules.pop(operator, None)
    forget_results()
    _registrations.append(uuid4().hex)
    return built_in


def forget_results() -> None:
    for function in (estimate, slot_traffic, infer_node, axes_of, canonical_attributes):
        function.cache_clear()


@cache
def load_installed_rules() -> None:
    """An entry point names a module that registers rules when imported, or a function that does."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            target = entry.load()
            if callable(target):
                target()
        except Exception as error:
            raise GraphstoreError(
                f"the rules in {entry.value!r} failed to load ({error!r}). Repair or uninstall that package"
            ) from error


def rules_edition() -> str:
    """Differs whenever the custom rules may differ, so that an unchanged file is costed again."""
    load_installed_rules()
    return "".join(_registrations[-1:])
