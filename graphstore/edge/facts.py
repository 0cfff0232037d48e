"""What a target's limits can speak of: a kernel's canonical attributes, and facts about its operands."""

from collections.abc import Iterator
from math import prod
from typing import Any

from graphstore.analysis.results import Analysis
from graphstore.edge.kernels import Kernel, Kernels
from graphstore.ops.onnx_schema import is_channels_last
from graphstore.ops.registry import Op, traits_of
from graphstore.ops.signatures import canonical_attributes, slot_of

ATTRIBUTES = """kernel_shape strides dilations pads group in_channels out_channels activation m k n batch_count
    axis axes keepdims perm mode to num_groups steps""".split()
OPERAND_FACTS = """input_shape output_shape rank batch height width channels rows inputs computed_inputs
    weight_dtype rescales kernel_elements used_strides reduced_shape reduced_elements reduces_last_axis scales
    coordinates""".split()
_IMAGE_FAMILIES = ("convolution", "pooling", "sampling")


def facts_of(analysis: Analysis, kernels: Kernels, kernel: Kernel) -> dict[str, Any]:
    """Those that do not apply to it, or need an unknown size, are left out."""
    node_id, tensors = kernel.node_ids[0], analysis.graph.tensors
    op, rules = analysis.shapes.ops[node_id], analysis.structure.rules
    facts: dict[str, Any] = {"activation": "none", **canonical_attributes(op)}
    for fused in (rules[each] for each in kernel.node_ids[1:] if rules[each].family == "activation"):
        facts["activation"] = fused.op
    present = [t for t in kernel.inputs if t is not None]
    computed = [t for t in present if t not in kernels.folded]
    ranges = [(tensors[t].metadata or {}).get("quantization") for t in computed + kernel.outputs]
    facts |= {"inputs": len(present), "computed_inputs": len(computed)}
    facts["rescales"] = any(each != ranges[0] for each in ranges)
    if (slot := slot_of(op.costed_as, "weight")) is not None or rules[node_id].layers:
        weights = kernel.inputs[1 if slot is None else slot :][:1]
        facts["weight_dtype"] = _stored_dtype(analysis, weights[0] if weights else None)
    if "kernel_shape" in facts:
        facts["kernel_elements"] = prod(facts["kernel_shape"])
    if rules[node_id].op == "Slice":
        facts.setdefault("steps", _steps(op))
    shapes = [spec.shape for spec in (*op.inputs[:1], *op.outputs[:1]) if spec and spec.elements is not None]
    if len(shapes) == 2:
        facts.update(_sized_facts(op, [list(shape or ()) for shape in shapes], facts, kernels.are_channels_first))
    return facts


def _sized_facts(
    op: Op, shapes: list[list[Any]], facts: dict[str, Any], in_channels_first_model: bool
) -> dict[str, Any]:
    """An image has its channels last, as a converter would leave them."""
    rule, (data, result) = traits_of(op.costed_as), shapes
    order = list(range(len(data)))
    is_image = rule.family in _IMAGE_FAMILIES and not is_channels_last(op)
    if is_image or (in_channels_first_model and len(data) == 4):
        order = _channels_last(order)
        data, result = _channels_last(data), _channels_last(result) if len(result) == len(data) else result
    found = dict(_shape_facts(data, result))
    # Along an axis with one window, the stride is never taken.
    found["used_strides"] = [1 if size == 1 else step for step, size in zip(facts.get("strides", ()), result[1:-1])]
    if rule.family == "reduction" or rule.op.startswith("Global"):
        axes = facts.get("axes", [facts["axis"]] if "axis" in facts else order[1:-1])
        sizes = [size for axis, size in zip(order, data) if axis in axes]
        found |= {"reduced_shape": sizes, "reduced_elements": prod(sizes)}
        found["reduces_last_axis"] = any(axis in axes for axis in order[-1:])
    if rule.op == "Resize":
        found.update(_resize_facts(op, data, result))
    return found


def _channels_last(axes: list[Any]) -> list[Any]:
    return [*axes[:1], *axes[2:], *axes[1:2]]


def _stored_dtype(analysis: Analysis, tensor_id: int | None) -> str | None:
    """A weight's type before it is widened or moved."""
    while tensor_id is not None and (producer := analysis.topology.producers[tensor_id]) is not None:
        rule = analysis.structure.rules[producer]
        if not (rule.traits.carries_weight and analysis.costs.is_constant[producer]) or rule.op == "QuantizeLinear":
            break
        tensor_id = analysis.graph.nodes[producer].inputs[0]
    return None if tensor_id is None else analysis.shapes.specs[tensor_id].dtype


def _steps(op: Op) -> list[int]:
    """One for each axis, for TFLite's operators, which have them as their fourth operand."""
    spec = op.inputs[3] if op.costed_as.endswith("STRIDED_SLICE") and len(op.inputs) > 3 else None
    return [1] if spec is None or spec.known_value is None else spec.known_value.ravel().tolist()


def _shape_facts(data: list[Any], result: list[Any]) -> Iterator[tuple[str, Any]]:
    """A tensor of fewer than four axes counts as one with ones before them."""
    yield from (("input_shape", data), ("output_shape", result), ("rank", len(data)), ("rows", prod(data[:-1])))
    padded = [1, 1, 1, 1, *data]
    yield from zip(("batch", "height", "width", "channels"), [prod(padded[:-3]), *padded[-3:]])


def _resize_facts(op: Op, data: list[Any], result: list[Any]) -> Iterator[tuple[str, Any]]:
    """With aligned corners it is the gaps between elements that are scaled. An axis that stays 1 has no scale."""
    default = "asymmetric" if op.costed_as.startswith("tflite::") else "half_pixel"
    coordinates = op.attributes.get("coordinate_transformation_mode", default)
    if op.attributes.get("half_pixel_centers"):
        coordinates = "half_pixel"
    if op.attributes.get("align_corners"):
        coordinates = "align_corners"
    yield "coordinates", coordinates
    ends = 1 if coordinates == "align_corners" else 0
    sizes = [(before - ends, after - ends) for before, after in zip(data[1:-1], result[1:-1]) if max(before, after) > 1]
    yield (
        "scales",
        [after // before if before and after % before == 0 else after / (before or 0.5) for before, after in sizes],
    )
