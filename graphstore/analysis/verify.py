"""Checks that a graph agrees with itself: its shapes follow from its operators, and its phases are in order."""

from collections.abc import Iterator
from math import prod
from typing import get_args

from graphstore.analysis.results import Analysis
from graphstore.ir.dims import shape_text
from graphstore.ir.graph import OUTPUT_DTYPES, Phase
from graphstore.ops.axes import UNRELATED
from graphstore.ops.registry import Axes, MismatchError, Op, UnknownError, traits_of
from graphstore.ops.signatures import axes_of


def defects(analysis: Analysis) -> dict[int, str]:
    """What is wrong with each node that has a defect. Analysing has already checked the edges and the kernels."""
    found = {n: text for n, text in analysis.shapes.failures.items() if analysis.costs.nodes[n].executions != 0}
    by_op = {op: next(_contradictions(op), None) for op in set(analysis.shapes.ops)}
    latest = 0
    for node_id in analysis.topology.order:
        node = analysis.graph.nodes[node_id]
        phase = get_args(Phase).index(node.phase)
        problem = by_op[analysis.shapes.ops[node_id]] or next(_misdeclared(analysis, node_id), None)
        if not analysis.costs.is_folded[node_id]:
            problem = problem or (f"is in the {node.phase} phase, which has ended" if phase < latest else None)
            latest = max(latest, phase)
        if problem:
            found.setdefault(node_id, f"{node.label} {problem}")
    return found


def _misdeclared(analysis: Analysis, node_id: int) -> Iterator[str]:
    node = analysis.graph.nodes[node_id]
    for tensor_id in (t for t in node.outputs if t is not None and node.parent is None):
        tensor, spec = analysis.graph.tensors[tensor_id], analysis.shapes.specs[tensor_id]
        sizes = zip(tensor.declared_shape or (), spec.shape or ())
        if any(isinstance(declared, int) and size not in (None, declared) for declared, size in sizes):
            yield f"gives {shape_text(spec.shape)}, but its result is declared as {shape_text(tensor.declared_shape)}"
        if tensor.dtype and spec.dtype not in (None, tensor.dtype):
            yield f"gives {spec.dtype}, but its result is declared as {tensor.dtype}"


def _contradictions(op: Op) -> Iterator[str]:
    rule = traits_of(op.costed_as)
    if any(spec and spec.elements is None for spec in op.inputs + op.outputs):
        return
    if rule.inference.check and op.costed_as.startswith("graphstore::"):
        try:
            rule.inference.check(op)
        except MismatchError as error:
            yield f"cannot run: {error}"
        except UnknownError:
            pass
    if rule.op in ("Reshape", "Flatten", "Squeeze", "Unsqueeze") and op.input(0).elements != op.output().elements:
        yield f"turns {op.input(0).elements:,} elements into {op.output().elements:,}"
    if (
        rule.traits.is_view
        and rule.op != "BitCast"
        and OUTPUT_DTYPES in op.attributes
        and op.input(0).dtype != op.output().dtype
    ):
        yield f"is a view of {op.input(0).dtype} as {op.output().dtype}"
    if axes := axes_of(op):
        yield from _disagreements(op, axes)


def _disagreements(op: Op, axes: Axes) -> Iterator[str]:
    """Axes with the same factor have the same size, unless one is broadcast."""
    seen = dict(axes.sizes) | {
        factor: op.attribute(name) for name, factor in axes.counts.items() if factor not in axes.sizes
    }
    lengths = []
    for layouts, specs in ((axes.inputs, op.inputs), (axes.outputs, op.outputs)):
        lengths.append(0)
        for layout, spec in zip(layouts, specs):
            if layout is None or spec is None or spec.shape is None:
                continue
            if len(layout) != len(spec.shape):
                yield f"has an operand of {shape_text(spec.shape)}, where it takes {len(layout)} axes"
            for axis, size in zip(layout, spec.shape):
                if axis == axes.pieces:
                    lengths[-1] += size or 0
                elif size and not _agrees(axis, size, seen):
                    yield f"has an operand of {shape_text(spec.shape)}, whose axis {axis!r} does not match the others"
    if axes.pieces and traits_of(op.costed_as).traits.splits and lengths[0] < lengths[1]:
        yield f"cuts {lengths[0]:,} elements into pieces of {lengths[1]:,}"


def _agrees(axis: str, size: int, seen: dict[str, int]) -> bool:
    if axis == UNRELATED or size == 1:
        return True
    terms = [term.split("*") for term in axis.split("+")]
    if terms == [[axis]]:
        return size == seen.setdefault(axis, size)
    if any(factor not in seen for term in terms for factor in term):
        return True
    return size == sum(prod(seen[factor] for factor in term) for term in terms)
