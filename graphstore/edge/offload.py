"""Which kernels a target takes, why each other one stays on the CPU, and the bytes that pass between the two."""

from collections import defaultdict
from typing import NamedTuple

from graphstore.analysis.results import Analysis
from graphstore.edge.facts import facts_of
from graphstore.edge.kernels import Kernel, Kernels
from graphstore.edge.target import CPU, Target
from graphstore.metrics import exact_sum


class Placement(NamedTuple):
    node_id: int
    name: str
    op_type: str
    # The target's name, or "cpu".
    runs_on: str
    macs: int | None
    # Of its results, what a kernel on the other side reads.
    crossing_bytes: int | None
    reason: str | None


def place_kernels(analysis: Analysis, target: Target) -> list[Placement]:
    kernels = Kernels(analysis)
    reasons = {kernel: _refusal(analysis, kernels, kernel, target) for kernel in kernels.in_order}
    _drop_shape_arithmetic(analysis, kernels, reasons)
    # For each tensor, whether each of its readers is on the target.
    readers: dict[int | None, set[bool]] = defaultdict(set)
    for kernel, reason in reasons.items():
        for tensor_id in kernel.inputs:
            readers[tensor_id].add(reason is None)
    placements = []
    for kernel, reason in reasons.items():
        node, side = analysis.graph.nodes[kernel.node_ids[0]], target.name if reason is None else CPU
        crossing = exact_sum(analysis.shapes.specs[t].bytes for t in kernel.outputs if readers[t] - {reason is None})
        macs = exact_sum(analysis.costs.nodes[node_id].macs for node_id in kernel.node_ids)
        placements.append(Placement(kernel.node_ids[0], node.name, node.op_type, side, macs, crossing, reason))
    return placements


def _drop_shape_arithmetic(analysis: Analysis, kernels: Kernels, reasons: dict[Kernel, str | None]) -> None:
    """A compiler fixes the sizes of the reshapes that it takes, so what worked them out runs nowhere."""
    needed: set[int | None] = set(analysis.graph.outputs)
    for kernel in reversed(kernels.in_order):
        if kernel.outputs and analysis.costs.is_folded[kernel.node_ids[0]] and needed.isdisjoint(kernel.outputs):
            del reasons[kernel]
            continue
        if reasons[kernel] is None and kernels.op_of(kernel) == "Reshape":
            del kernel.inputs[1:]
        needed.update(kernel.inputs)


def _refusal(analysis: Analysis, kernels: Kernels, kernel: Kernel, target: Target) -> str | None:
    """A node of another format also goes by the TFLite operator that it would be converted to."""
    node = analysis.graph.nodes[kernel.node_ids[0]]
    if node.op_type in target.compiled:
        return None
    names = {node.costed_as, f"{node.domain}::{node.op_type}", f"tflite::{kernel.tflite_name}"}
    if not (entries := [entry for entry in target.entries if entry.operators & names]):
        return f"{target.name} has no {node.op_type}"
    activations = [t for t in kernel.inputs if t is not None and t not in kernels.folded]
    # The index that an arg-max gives has a type of its own.
    if not kernels.op_of(kernel).startswith("Arg"):
        activations += kernel.outputs
    dtypes, facts = [analysis.shapes.specs[t].dtype for t in activations], facts_of(analysis, kernels, kernel)
    # The limits for its own type say more than that there are others for another.
    typed = [entry for entry in entries if not entry.dtypes or set(dtypes) <= set(entry.dtypes)]
    refusals = [entry.refusal(dtypes, facts) for entry in typed or entries[:1]]
    return "; and ".join(dict.fromkeys(filter(None, refusals))) if all(refusals) else None
