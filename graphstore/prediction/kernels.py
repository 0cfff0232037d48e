"""The work of a graph, as arrays of the few things that a kernel's time depends on.

`_kernel_work` in queries/09_prediction.sql gives the same rows for a stored model.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphstore.analysis.results import Analysis
from graphstore.ir.graph import VIEW, Node
from graphstore.ops.registry import NodeCost, Op
from graphstore.ops.signatures import canonical_attributes

# Their time depends on their arithmetic too. That of the others depends on their traffic alone.
CONTRACTIONS = (
    "convolution", "pointwise", "depthwise", "linear", "batched product", "attention", "masked attention",
    "unfused attention", "recurrent",
)  # fmt: skip
CLASSES = (
    *CONTRACTIONS, "activation", "batch norm", "elementwise", "broadcast", "learned scale", "norm", "pooling",
    "reduction", "movement", "quantization", "collective",
)  # fmt: skip
# Of a contraction's operands, in bits. Any other kernel counts as 32, since its traffic already says what it needs.
PRECISIONS = (32, 16, 8)
# Matrix units work on tiles of this many outputs, and read channels in groups of this many.
_TILE = 64
_ALIGNMENT = 8

_CLASS_OF_OP = {"BatchNormalization": "batch norm", "Softmax": "norm", "GlobalAveragePool": "reduction"}
_CLASS_OF_FAMILY = {"normalization": "norm", "communication": "collective"} | {
    family: family for family in ("activation", "elementwise", "pooling", "reduction", "quantization")
}
_Shapes = Sequence[Sequence[int | None] | None]


class Kernel(NamedTuple):
    """The amounts are summed over its launches."""

    kernel_class: str
    bits: int
    launches: float
    flops: float
    # For a collective: what it sends.
    memory_bytes: float
    # A convolution's output, if it has a bias: some runtimes add that in a pass of its own.
    bias_bytes: float = 0
    # The work that filling the last tile adds, as a share of its own.
    padding: float = 0
    is_misaligned: bool = False


class Kernels(NamedTuple):
    """The fields of `Kernel` as arrays. The first two are places in `CLASSES` and in `PRECISIONS`."""

    classes: NDArray[np.intp]
    precisions: NDArray[np.intp]
    launches: NDArray[np.float64]
    flops: NDArray[np.float64]
    memory_bytes: NDArray[np.float64]
    bias_bytes: NDArray[np.float64]
    padding: NDArray[np.float64]
    is_misaligned: NDArray[np.bool_]


def as_arrays(kernels: Iterable[Kernel]) -> Kernels:
    rows = [(CLASSES.index(name), PRECISIONS.index(bits), *amounts) for name, bits, *amounts in kernels]
    classes, precisions, *columns, is_misaligned = np.array(rows, np.float64).reshape(-1, len(Kernel._fields)).T
    return Kernels._make([classes.astype(np.intp), precisions.astype(np.intp), *columns, is_misaligned.astype(bool)])


def kernels_of(analysis: Analysis, keeps_fusion: bool = False) -> list[Kernel] | None:
    """Equal nodes are added up into one kernel. None if a cost is unknown.

    What a runtime fuses is part of its calibration. So a fused variant counts as it did before it was fused, unless
    `keeps_fusion`.
    """
    graph, costs = analysis.graph, analysis.costs
    is_unfused = graph.recipe is not None and not keeps_fusion
    counts: Counter[tuple[Op, NodeCost, bool, bool, bool]] = Counter(
        (op, cost, bool(params), _takes_mask(node), is_unfused and node.kernel is not None)
        for node, op, cost, params, is_folded in zip(
            graph.nodes, analysis.shapes.ops, costs.nodes, costs.node_params, costs.is_folded
        )
        if not is_folded
    )
    kernels = []
    for (op, cost, *traits), count in counts.items():
        if None in (cost.flops, cost.bytes_read, cost.bytes_written, cost.link_bytes):
            return None
        kernel = _kernel(op, cost, count, *traits)
        if kernel.flops or kernel.memory_bytes:
            kernels.append(kernel)
    return kernels


def _takes_mask(node: Node) -> bool:
    """As its fourth input."""
    return node.op_type == "aten.scaled_dot_product_attention" or (node.op_type, node.domain) == ("Attention", "")


def _kernel(op: Op, cost: NodeCost, count: int, has_params: bool, takes_mask: bool, is_unfused: bool) -> Kernel:
    shapes = [spec.shape if spec else None for spec in op.inputs] + [None] * 4
    bits, launches = _bits(cost.dtype or ""), count * (cost.executions or 0)
    read, written = cost.bytes_read or 0, cost.bytes_written or 0
    result_bytes = (cost.executions or 0) * _elements(op.outputs[0].shape if op.outputs and op.outputs[0] else None)
    result_bytes *= bits // 8
    if is_unfused and (cost.flops or (op.costed_as == "Transpose" and VIEW not in op.attributes)):
        operands = _elements(shapes[0]) + (_elements(shapes[1]) if cost.family == "elementwise" else 0)
        read, written = max(read, (cost.executions or 0) * operands * bits // 8), max(written, result_bytes)
    if not cost.macs:
        name = _light_class(cost, shapes, has_params)
        moved = (cost.link_bytes or 0) if name == "collective" else read + written
        return Kernel(name, PRECISIONS[0], launches, 0, count * moved)
    name, width, depth = _contraction(cost.family, canonical_attributes(op), shapes, takes_mask)
    has_bias = cost.family == "convolution" and len(shapes[2] or ()) == 1
    return Kernel(
        name,
        bits,
        launches,
        count * (cost.flops or 0),
        count * (read + written),
        count * result_bytes if has_bias else 0,
        -width % _TILE / width if width else 0,
        bool(width and depth and (width % _ALIGNMENT or depth % _ALIGNMENT)),
    )


def _bits(dtype: str) -> int:
    if dtype.endswith("16"):
        return 16
    return 32 if dtype.endswith(("32", "64")) else 8


def _elements(shape: Sequence[int | None] | None) -> int:
    return 0 if shape is None else math.prod(size for size in shape if size is not None)


def _light_class(cost: NodeCost, shapes: _Shapes, has_params: bool) -> str:
    name = _CLASS_OF_OP.get(cost.op) or _CLASS_OF_FAMILY.get(cost.family, "movement")
    if name != "elementwise":
        return name
    if has_params:
        return "learned scale"
    return "broadcast" if shapes[0] and shapes[1] and shapes[0] != shapes[1] else name


def _contraction(family: str, attributes: Mapping[str, Any], shapes: _Shapes, takes_mask: bool) -> tuple[str, int, int]:
    """Its class, and the outputs and the inputs of one of its products. Those are 0 where they do not matter."""
    if family == "recurrent":
        return "recurrent", 0, 0
    if family == "attention":
        query = shapes[0] or ()
        head_size = (query[-1] or 0) if len(query) >= 4 else 0
        if len(query) > 4:  # the fused kernels take four axes
            return "unfused attention", head_size, 0
        return "masked attention" if takes_mask and shapes[3] is not None else "attention", head_size, 0
    if family == "convolution":
        groups = attributes.get("group") or 1
        width, depth = (attributes.get(name, 0) // groups for name in ("out_channels", "in_channels"))
        if groups > 1 and depth == 1:
            return "depthwise", 0, 0
        is_pointwise = groups == 1 and attributes.get("kernel_shape") in ([1], [1, 1], [1, 1, 1])
        return "pointwise" if is_pointwise else "convolution", width, depth
    name = "batched product" if attributes.get("batch_count", 1) > 1 else "linear"
    return name, attributes.get("n", 0), attributes.get("k", 0)
