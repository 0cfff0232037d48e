"""One operator applied once: its outputs and its cost. Results are cached, since layers repeat."""

import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from graphstore.ir.dims import shape_text
from graphstore.ir.dtypes import DTYPES, INDEX_DTYPES, NUMPY_DTYPES, bytes_for, parse_dtype
from graphstore.ir.graph import INPUT_DTYPE, OUTPUT_DTYPES, Attributes
from graphstore.ir.spec import UNKNOWN, Array, Spec, spec_of, spec_with_value, with_bytes
from graphstore.limits import MAX_DIMENSION, MAX_FOLDED_ELEMENTS, MAX_RANK
from graphstore.metrics import exact_sum
from graphstore.ops.attribute_weights import held_in_attributes
from graphstore.ops.onnx_schema import NEWEST_OPSET, SchemaError, find_schema, infer_standard
from graphstore.ops.registry import MALFORMED as MALFORMED
from graphstore.ops.registry import (
    RULES,
    SHAPE_RULES,
    MismatchError,
    NodeCost,
    Op,
    Output,
    Rule,
    UnknownError,
    is_in_place,
    is_view,
    traits_of,
)
from graphstore.ops.training import GRADIENT_NODES, forward_of

_T = TypeVar("_T")

# Folded values below this size cost less than the tensor's own row.
SMALL_VALUE_BYTES = 512
# Their shape inference compares sizes and copies them, and does nothing else with them.
_SIZE_BLIND_FAMILIES = ("elementwise", "activation")
# Floats decide shapes as scale factors and ranges; a float matrix is a mask or a weight.
_MAX_FLOAT_MATRIX_ELEMENTS = 64


class Inferred(NamedTuple):
    op: Op
    # Every output has a size in bytes.
    is_complete: bool
    # Why the node cannot run on these inputs.
    mismatch: str | None = None
    # Why inference could not tell, where neither the inputs nor the data are the cause.
    gap: str | None = None
    # The mismatch may lie in a rule that does not foresee these operands, and not in the model.
    is_doubtful: bool = False
    # Its one output, in the usual case: that has a size and no large value, and nothing had to be assumed.
    plain_output: Spec | None = None


@lru_cache(maxsize=65_536)
def infer_node(
    operator: str,
    opset: int,
    attributes: Attributes,
    inputs: tuple[Spec | None, ...],
    wanted: tuple[bool, ...],
) -> Inferred:
    op = Op(operator, attributes, inputs, tuple(UNKNOWN if used else None for used in wanted))
    try:
        outputs = _folded(op, _outputs(op, opset, wanted))
    except UnknownError as error:
        return Inferred(op, False, gap=str(error) or None)
    except (MismatchError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        operands = " and ".join(shape_text(spec.shape) for spec in inputs if spec is not None)
        detail = str(error) if isinstance(error, MismatchError) else f"{type(error).__name__}: {error}"
        is_doubtful = isinstance(error, SchemaError) or not isinstance(error, MismatchError) or opset > NEWEST_OPSET
        return Inferred(op, False, f"cannot take {operands or 'no inputs'}: {detail}", is_doubtful=is_doubtful)
    outputs += [UNKNOWN] * (len(wanted) - len(outputs))
    op.outputs = tuple(spec if used else None for spec, used in zip(outputs, wanted))
    if len(wanted) == 1 and (only := op.outputs[0]) and only.bytes is not None:
        is_small = only.value is None or only.value.nbytes <= SMALL_VALUE_BYTES
        if is_small and traits_of(operator).inference.total_length_slot is None:
            return Inferred(op, True, None, None, False, only)
    return Inferred(op, all(spec is None or spec.bytes is not None for spec in op.outputs))


@lru_cache(maxsize=65_536)
def shared_op(
    operator: str, attributes: Attributes, inputs: tuple[Spec | None, ...], outputs: tuple[Spec | None, ...]
) -> Op:
    return Op(operator, attributes, inputs, outputs)


def _outputs(op: Op, opset: int, wanted: tuple[bool, ...]) -> list[Spec]:
    if check := traits_of(op.costed_as).inference.check:
        with suppress(UnknownError):
            check(op)
    stated = op.attributes.get(OUTPUT_DTYPES)
    outputs = _converting(op, opset, wanted, stated) if stated else _by_rule(op, opset, wanted)
    first = op.inputs[0] if op.inputs else None
    if first and outputs and traits_of(op.costed_as).traits.carries_weight:
        outputs[0] = _with_scales(outputs[0], first)
    for spec in outputs:
        if len(spec.shape or ()) > MAX_RANK:
            raise MismatchError(f"the result has more than {MAX_RANK} axes")
        for size in spec.shape or ():
            if size is not None and not 0 <= size <= MAX_DIMENSION:
                raise MismatchError(f"the result would be {shape_text(spec.shape)}")
    return outputs


def _by_rule(op: Op, opset: int, wanted: tuple[bool, ...]) -> list[Spec]:
    if rule := SHAPE_RULES.get(op.costed_as):
        return [_as_spec(output) for output in rule(op)]
    if find_schema(op.costed_as, opset):
        return _like_first(op, opset) or infer_standard(op.costed_as, op.attributes, op.inputs, wanted, opset)
    raise UnknownError(f"has no shape rule and declares no shape; add one with {rule_call('shape_rule', op.costed_as)}")


def _converting(op: Op, opset: int, wanted: tuple[bool, ...], dtypes: list[str | None]) -> list[Spec]:
    """The node states its results' types, so onnx is asked only for their shapes, with types that it allows."""

    def as_float32(kinds: tuple[str, ...]) -> Op:
        def convert(spec: Spec | None) -> Spec | None:
            if not spec or not spec.dtype or spec.dtype in INDEX_DTYPES or DTYPES[spec.dtype].kind not in kinds:
                return spec
            return spec_of("float32", spec.shape) if spec.value is None else spec_with_value(spec.value.astype("f4"))

        return replace(op, inputs=tuple(map(convert, op.inputs)))

    try:
        outputs = _by_rule(as_float32(("float", "block")), opset, wanted)
    except SchemaError:
        outputs = _by_rule(as_float32(("float", "block", "int")), opset, wanted)
    typed = zip(outputs, dtypes)
    return [spec if not dtype or dtype == spec.dtype else _as_spec((dtype, spec.shape)) for spec, dtype in typed]


def _with_scales(result: Spec, weight: Spec) -> Spec:
    """A weight that is only rearranged keeps its scales, which its bytes include."""
    is_same = (result.dtype, result.elements) == (weight.dtype, weight.elements)
    return with_bytes(result, weight.bytes) if is_same and result.bytes != weight.bytes else result


def _like_first(op: Op, opset: int) -> list[Spec] | None:
    """A shortcut for an element-wise operator whose other operands have the last axes of its first, or none."""
    first = op.inputs[0] if op.inputs else None
    if traits_of(op.costed_as).family not in _SIZE_BLIND_FAMILIES or len(op.outputs) != 1 or not op.outputs[0]:
        return None
    if not first or not first.shape or not first.elements:
        return None
    kinds = []
    for spec in op.inputs:
        if not spec or spec.shape is None or spec.shape != first.shape[len(first.shape) - len(spec.shape) :]:
            return None
        kinds.append((spec.dtype, len(spec.shape)))
    dtype = _dtype_at_any_sizes(op.costed_as, opset, op.attributes, tuple(kinds))
    return [spec_of(dtype, first.shape)] if dtype else None


@lru_cache(maxsize=4096)
def _dtype_at_any_sizes(
    operator: str, opset: int, attributes: Attributes, kinds: tuple[tuple[str | None, int], ...]
) -> str | None:
    """Asks onnx once, at odd sizes that all differ. None unless the output then has the first operand's shape."""
    operands = [spec_of(dtype, tuple(range(2 * rank + 1, 1, -2))) for dtype, rank in kinds]
    try:
        (output,) = infer_standard(operator, attributes, operands, opset=opset)
    except (MismatchError, UnknownError):
        return None
    return output.dtype if output.shape == operands[0].shape else None


def rule_call(decorator: str, operator: str) -> str:
    """How to register a rule for an operator, for a message."""
    domain, _, op_type = operator.rpartition("::")
    return f"graphstore.{decorator}({op_type!r}" + (f", domain={domain!r})" if domain else ")")


def _as_spec(output: Output) -> Spec:
    if isinstance(output, Spec):
        return output
    dtype, shape = output
    sizes = None if shape is None else tuple(None if size is None else int(size) for size in shape)
    return spec_of(dtype and parse_dtype(dtype), sizes)


@lru_cache(maxsize=65_536)
def estimate(op: Op) -> NodeCost:
    """`unknown_reason` is set only where the operator is the cause, and lacks the node's name."""
    rule = RULES.get(op.costed_as)
    if rule is None:
        name = op.costed_as.rpartition("::")[2]
        advice = f"has no cost rule; add one with {rule_call('cost_rule', op.costed_as)}"
        return NodeCost(name, "unknown", _dtype(op, traits_of(op.costed_as)), None, None, None, None, 1, advice)

    reasons: list[str] = []

    def attempt(part: Callable[[], _T]) -> _T | None:
        try:
            return part()
        except UnknownError as error:
            reasons.append(str(error))
        except MALFORMED as error:
            # With an operand unsized, that one's own cause says more.
            if all(spec is None or spec.elements is not None for spec in op.inputs):
                reasons.append(f"has operands or attributes that its rule cannot use ({error!r})")
        return None

    macs, flops = attempt(lambda: _arithmetic(op, rule)) or (None if rule.layers else 0, None)
    read, written = _whole_traffic(op, rule) or [exact_sum(map(attempt, side)) for side in _traffic(op, rule)]
    sent = attempt(partial(rule.traffic.sends, op)) if rule.traffic.sends else 0
    reason = next(filter(None, reasons), None)
    name, family, dtype = rule.op, rule.family, _dtype(op, rule)
    if op.costed_as in GRADIENT_NODES and (forward := attempt(lambda: estimate(forward_of(op)))):
        name, family, dtype = f"{forward.op}Grad", forward.family, forward.dtype
    return NodeCost(name, family, dtype, macs, flops, read, written, 1, reason, sent)


def _arithmetic(op: Op, rule: Rule) -> tuple[int, int]:
    cost = rule.arithmetic(op)
    counts = operator.index(cost.macs), operator.index(cost.flops)
    if min(counts) < 0:
        raise ValueError("a negative count")
    return counts


def _whole_traffic(op: Op, rule: Rule) -> list[int | None] | None:
    """A shortcut for the usual case, in which each operand is moved once and whole."""
    if (
        is_view(op)
        or is_in_place(op)
        or rule.traits.is_silent
        or rule.traffic.reads
        or rule.traffic.writes
        or rule.weights.parameter_attributes
    ):
        return None
    return [exact_sum([spec.bytes for spec in side if spec]) for side in (op.inputs, op.outputs)]


def _traffic(op: Op, rule: Rule) -> tuple[list[Callable[[], int]], list[Callable[[], int]]]:
    """How to get the bytes read from each slot, then from the attributes; and those written to each slot."""
    if is_view(op) or rule.traits.is_silent:
        return [], []

    def read(slot: int) -> int:
        if not op.has_input(slot):
            return 0
        return rule.traffic.reads[slot](op, slot) if slot in rule.traffic.reads else op.input(slot).bytes

    def written(slot: int) -> int:
        if not op.has_output(slot):
            return 0
        return rule.traffic.writes[slot](op, slot) if slot in rule.traffic.writes else op.output(slot).bytes

    reads: list[Callable[[], int]] = [partial(read, slot) for slot in range(len(op.inputs))]
    if rule.weights.parameter_attributes and rule.layers:
        reads.append(lambda: held_in_attributes(op.attributes, rule.weights.parameter_attributes or ()).bytes)
    if rule.traffic.update_slot is not None and is_in_place(op) and op.has_input(patch := rule.traffic.update_slot):
        return [int, *reads[1:]], [lambda: bytes_for(op.output().dtype, op.input(patch).elements) or 0]
    return reads, [partial(written, slot) for slot in range(len(op.outputs))]


@lru_cache(maxsize=65_536)
def slot_traffic(op: Op) -> tuple[list[int | None], list[int | None]]:
    """The bytes of `estimate`, slot by slot."""

    def attempt(part: Callable[[], int]) -> int | None:
        try:
            return part()
        except (UnknownError, *MALFORMED):
            return None

    reads, writes = _traffic(op, traits_of(op.costed_as))
    return list(map(attempt, reads)), list(map(attempt, writes))


def _dtype(op: Op, rule: Rule) -> str | None:
    """A contraction computes in its input's type; its output may be a wider accumulator."""
    operands = op.inputs + op.outputs if rule.layers else op.outputs + op.inputs
    dtype = next((spec.dtype for spec in operands if spec), None)
    if not rule.layers or not dtype:
        return dtype
    if isinstance(stated := op.attributes.get(INPUT_DTYPE), str) and stated in DTYPES:
        return stated
    if rule.weights.computes_in and (own := rule.weights.computes_in(op)):
        return own
    for slot, spec in enumerate(op.inputs):
        # Integers are widened to meet a float.
        is_matrix = spec and rule.weights.slots.get(slot) == "weight" and len(spec.shape or ()) > 1
        if is_matrix and spec and spec.dtype and DTYPES[spec.dtype].kind == "float" != DTYPES[dtype].kind:
            return spec.dtype
    return dtype


def _is_foldable(spec: Spec) -> bool:
    if spec.elements is None or spec.shape is None or spec.dtype not in NUMPY_DTYPES:
        return False
    is_vector = spec.elements in (*spec.shape, 1)
    roomy = spec.dtype in INDEX_DTYPES or is_vector
    return spec.elements <= (MAX_FOLDED_ELEMENTS if roomy else _MAX_FLOAT_MATRIX_ELEMENTS)


def _unknown_mask(spec: Spec) -> Array:
    return np.zeros(np.shape(spec.value), bool) if spec.unknown is None else spec.unknown  # type: ignore[arg-type]


def _folded(op: Op, outputs: list[Spec]) -> list[Spec]:
    """`outputs`, with values where they can be worked out."""
    fold = traits_of(op.costed_as).inference.fold
    if fold is None or not outputs or not all(map(_is_foldable, outputs)):
        return outputs
    inputs = op.inputs[: fold.operands]
    if any(spec and spec.value is None for spec in inputs):
        return outputs

    def evaluate(operands: list[Any]) -> list[Any]:
        results = fold.evaluate(op, operands, outputs)
        return list(map(np.asarray, results if isinstance(results, list) else [results]))

    values = [spec and spec.value for spec in inputs]
    unknown: list[Any] = [None] * len(outputs)
    try:
        with np.errstate(all="ignore"):
            if any(spec and spec.unknown is not None for spec in inputs):
                masks: list[Any] = [spec and _unknown_mask(spec) for spec in inputs]
                moved = {"first": 1, "all": len(inputs)}.get(fold.passes_unknown or "", 0)
                if fold.passes_unknown == "pointwise":
                    unknown = [reduce(np.logical_or, [mask for mask in masks if mask is not None])]
                elif any(spec and spec.unknown is not None for spec in inputs[moved:]):
                    return outputs
                else:
                    unknown = evaluate(masks[:moved] + values[moved:])
            return [
                spec_with_value(value.astype(spec.dtype), mask) if value.shape == spec.shape else spec
                for spec, value, mask in zip(outputs, evaluate(values), unknown, strict=True)
            ]
    except MALFORMED:
        return outputs  # no value is always safe: what needs it becomes unknown
