"""Matrix products and einsums. Each output element is a dot product over the shared axes."""

from collections.abc import Sequence
from functools import partial
from math import prod

from graphstore.ir.dtypes import DTYPE_OF_CODE
from graphstore.ir.spec import Shape
from graphstore.ops.axes import UNRELATED, aligned, numbered, rank_of
from graphstore.ops.onnx_schema import standard_shape
from graphstore.ops.registry import (
    Axes,
    Cost,
    Described,
    Layout,
    MismatchError,
    Op,
    Output,
    UnknownError,
    broadcast,
    expect_broadcast,
    expect_shape,
    like_input,
    mark,
    microsoft,
    rule,
    shapes,
    sign,
    slots,
    traits_of,
)
from graphstore.ops.training import PRODUCT

product_rule = partial(rule, op="MatMul", family="matmul", layers=1)

_FUSED_SLOTS = slots(weight=(2, 3, 5, 6, 8, 9, 11), quantization=(4, 7, 10))


def extras(op: Op, *added_slots: int) -> Cost:
    """One FLOP an output element for each addend that is present, and for a fused activation."""
    steps = op.count_inputs(*added_slots) + (1 if op.attribute("activation", None) else 0)
    return Cost(flops=steps * op.output().elements)


@product_rule("MatMul", *microsoft("MatMulInteger16"), slots=slots(weight=(0, 1)))
@product_rule("MatMulInteger", slots=slots(weight=(0, 1), quantization=(2, 3)))
@product_rule("QLinearMatMul", slots=slots(weight=(0, 3), quantization=(1, 2, 4, 5, 6, 7)))
def matmul(op: Op) -> Cost:
    # Only the left operand is consulted, so a weight may be stored either way round.
    left = op.input(0).shape
    if op.attribute("transBatchA", 0):
        left = (*left[1:-1], left[0], left[-1])
    depth = left[-2] if op.attribute("transA", 0) and len(left) > 1 else left[-1]
    return Cost(macs=op.output().elements * depth)


@product_rule("Gemm", slots=slots(weight=(0, 1, 2)))
@product_rule(
    *microsoft("FusedGemm", "FusedMatMul", "FusedMatMulActivation", "TransposeMatMul", "GemmFloat8"),
    slots=slots(weight=(0, 1, 2), quantization=(3, 4, 5)),
)
def gemm(op: Op) -> Cost:
    return matmul(op) + extras(op, 2)


@product_rule(*microsoft("GemmFastGelu"), slots=slots(weight=(1, 2)))
def gemm_gelu(op: Op) -> Cost:
    return gemm(op) + Cost(flops=op.output().elements)


@product_rule(*microsoft("QGemm"), slots=slots(weight=(0, 3, 6), quantization=(1, 2, 4, 5, 7, 8)))
@product_rule(*microsoft("MatMulIntegerToFloat"), slots=slots(weight=(0, 1, 6), quantization=range(2, 6)))
def quantized_gemm(op: Op) -> Cost:
    return matmul(op) + extras(op, 6)


@product_rule(*microsoft("DynamicQuantizeMatMul"), slots=slots(weight=(1, 4), quantization=(2, 3)))
def dynamically_quantized(op: Op) -> Cost:
    return matmul(op) + extras(op, 4)


def _packed_matrix(op: Op, slot: int) -> int:
    if op.input(slot).dtype != "uint8" or not op.input(slot).elements:
        return op.input(slot).elements
    is_qkv = "Nq" in op.attributes
    return op.attribute("K") * op.attribute(("Nq" if slot == 3 else "Nkv") if is_qkv else "N")


@product_rule(
    *microsoft("MatMulNBits", "MatMulBnb4"),
    slots=slots(weight=(1, 5), quantization=(2, 3, 4)),
    unpacked=_packed_matrix,
)
def packed_matmul(op: Op) -> Cost:
    # An empty matrix leaves the projection out: the result is zeros, or the bias.
    return matmul(op) + extras(op, 5) if op.input(1).elements else Cost()


def _fused_projections(op: Op, outputs: list[int]) -> Cost:
    """A skip add and an RMS norm, both optional, then packed projections that each may have a bias."""
    hidden = op.input(0)
    biases = sum(elements for elements, slot in zip(outputs, (5, 8, 11)) if op.has_input(slot))
    norm = hidden.elements * (op.count_inputs(1) + 4 * op.count_inputs(2))
    return Cost(macs=sum(outputs) * hidden.shape[-1]) + Cost(flops=biases + norm)


@product_rule(*microsoft("MatMulNBitsMlp"), slots=_FUSED_SLOTS, unpacked=_packed_matrix)
def packed_gated_pair(op: Op) -> Cost:
    return _fused_projections(op, [op.output().elements] * 2) + Cost(flops=2 * op.output().elements)


@product_rule(*microsoft("MatMulNBitsQkv"), slots=_FUSED_SLOTS, unpacked=_packed_matrix)
def packed_qkv(op: Op) -> Cost:
    return _fused_projections(op, [op.output(slot).elements for slot in range(3)])


@rule("Det", *microsoft("Inverse"), family="matmul")
def factorization(op: Op) -> Cost:
    # Elimination takes 2n^3/3 for a determinant, and three times that for an inverse.
    thirds = 2 if op.costed_as == "Det" else 6
    return Cost(flops=thirds * op.input(0).elements * op.input(0).shape[-1] // 3)


def _labels(term: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, as they broadcast."""
    before, ellipsis, after = term.partition("...")
    spread = rank - len(before) - len(after) if ellipsis else 0
    return [*before, *(str(axis) for axis in range(-spread, 0)), *after]


@rule("Einsum", family="matmul", layers=1, slots=slots(weight=range(8)))
def einsum(op: Op) -> Cost:
    terms, arrow, result = op.attribute("equation").replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    operands = []
    for slot, term in enumerate(terms.split(",")):
        shape = op.input(slot).shape
        # An axis of size 1 only broadcasts.
        axes = {label: size for label, size in zip(_labels(term, len(shape)), shape, strict=True) if size != 1}
        sizes |= axes
        operands.append(set(axes))
    kept = {label for label in sizes if len(label) > 1 and ("..." in result or not arrow)}
    kept |= set(result) if arrow else {letter for letter in terms if terms.count(letter) == 1}

    def volume(labels: set[str]) -> int:
        return prod(sizes[label] for label in labels)

    cost = Cost()
    for position, labels in enumerate(operands):
        # An axis that only one operand has is summed away before any product.
        needed = kept.union(*operands[:position], *operands[position + 1 :])
        if labels - needed:
            cost += Cost(flops=volume(labels))
            labels &= needed

    left = operands[0]
    contracts = _sums_a_shared_label(terms, kept)
    for position, right in enumerate(operands[1:], start=2):
        both, needed = left | right, kept.union(*operands[position:])
        is_product = both - needed or (left - right and right - left) or (contracts and len(operands) == 2)
        cost += Cost(macs=volume(both)) if is_product else Cost(flops=volume(both))
        left = both & needed
    return cost


@shapes("Einsum")
def einsum_shape(op: Op) -> list[Output]:
    terms, arrow, result = op.attribute("equation").replace(" ", "").partition("->")
    if terms.count(",") + 1 != len(op.inputs):
        raise MismatchError(f"the equation does not have {len(op.inputs)} operands")
    sizes: dict[str, Shape] = {}
    for slot, term in enumerate(terms.split(",")):
        shape = op.input(slot).axes
        labels = _labels(term, len(shape))
        if len(labels) != len(shape):
            raise MismatchError(f"{term!r} does not label {len(shape)} axes")
        own: dict[str, int] = {}
        for label, size in zip(labels, shape):
            if size is not None and own.setdefault(label, size) != size:
                raise MismatchError(f"the diagonal {label!r} is not square")
            sizes[label] = broadcast(sizes.get(label, (1,)), (size,))
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    rank = len(result.replace("...", "")) + sum(len(label) > 1 for label in sizes)
    return [(op.input(0).dtype, [sizes[label][0] for label in _labels(result, rank)])]


def _sums_a_shared_label(terms: str, kept: set[str]) -> bool:
    """True even if that axis has size 1, so that the count scales evenly with the size."""
    first, *others = terms.split(",")
    return any(letter.isalpha() and letter not in kept and letter in "".join(others) for letter in first)


@shapes(*microsoft("FusedGemm", "GemmFloat8"))
def fused_gemm_shape(op: Op) -> list[Output]:
    dtype = DTYPE_OF_CODE[op.attribute("dtype", 1)] if "Float8" in op.costed_as else op.input(0).dtype
    return [(dtype, standard_shape("Gemm", op.attributes, op.input(0).axes, op.input(1).axes))]


@shapes(*microsoft("QGemm"))
def quantized_gemm_shape(op: Op) -> list[Output]:
    dtype = op.input(8).dtype if op.has_input(8) else "float32"
    return [(dtype, standard_shape("Gemm", op.attributes, op.input(0).axes, op.input(3).axes))]


@shapes(*microsoft("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul", "GemmFastGelu", "DynamicQuantizeMatMul"))
def fused_matmul_shape(op: Op) -> list[Output]:
    operands = []
    for slot, side in enumerate("AB"):
        shape = op.input(slot).axes
        if op.attribute(f"transBatch{side}", 0):
            shape = (*shape[1:-1], shape[0], shape[-1])
        if op.attribute(f"trans{side}", 0):
            shape = (*shape[:-2], *reversed(shape[-2:]))
        operands.append(shape)
    return [(op.input(0).dtype, standard_shape("MatMul", {}, *operands))]


@shapes(*microsoft("MatMulIntegerToFloat", "MatMulInteger16"))
def integer_matmul_shape(op: Op) -> list[Output]:
    dtype = op.input(2).dtype if op.has_input(2) else "int32"
    return [(dtype, standard_shape("MatMul", {}, op.input(0).axes, op.input(1).axes))]


def _packed_output(op: Op, width: str) -> Output:
    *leading, depth = op.input(0).axes
    shared, width = ("K", width) if op.attribute("transB", 1) else (width, "K")
    if depth not in (None, op.attribute(shared)):
        raise MismatchError(f"{shared} is {op.attribute(shared)}, not {depth}")
    return op.input(0).dtype, [*leading, op.attribute(width)]


@shapes(*microsoft("MatMulNBits", "MatMulBnb4", "MatMulNBitsMlp"))
def packed_matmul_shape(op: Op) -> list[Output]:
    return [_packed_output(op, "N"), *like_input(op)]


@shapes(*microsoft("MatMulNBitsQkv"))
def packed_qkv_shape(op: Op) -> list[Output]:
    return [_packed_output(op, "Nq"), _packed_output(op, "Nkv"), _packed_output(op, "Nkv"), *like_input(op)]


shapes(*microsoft("Inverse"))(like_input)


def _check_gemm(op: Op) -> None:
    left, right = op.input(0).axes, op.input(1).axes
    if len(left) == len(right) == 2:
        rows, depth = reversed(left) if op.attribute("transA", 0) else left
        expect_shape(op, 1, *((None, depth) if op.attribute("transB", 0) else (depth, None)))
        expect_broadcast(op, 2, (rows, right[0 if op.attribute("transB", 0) else 1]))


mark("Gemm", *microsoft("FusedGemm"), check=_check_gemm)
mark("MatMulInteger", awaits_scale=True)


def _einsum_gradient(op: Op, slots: Sequence[int]) -> Cost:
    if len(op.inputs) > 2:
        raise UnknownError("is the backward pass of an einsum of more than two operands, whose order is not known")
    return einsum(op)


mark("MatMul", "Gemm", *microsoft("FusedGemm", "FusedMatMul", "GemmFloat8", "MatMulNBits"), gradient=PRODUCT)
mark("Einsum", gradient=PRODUCT._replace(cost=_einsum_gradient))
mark(*microsoft("DynamicQuantizeMatMul"), computes_in=lambda op: "uint8")
mark(*microsoft("MatMulNBits"), computes_in=lambda op: "int8" if op.attributes.get("accuracy_level") == 4 else None)


def _is_transposed(op: Op, slot: int) -> bool:
    """Whether the right factor is stored as [n, k]."""
    if "transB" in op.attributes or op.attribute("transA", 0) or rank_of(op, slot) != 2:
        return bool(op.attribute("transB", 0))
    # torch's linear was stored with no attribute that says so.
    rows, columns = op.input(slot).axes
    return rows != op.input(0).axes[-1] == columns


def _factors(op: Op, right_slot: int) -> tuple[Layout, Layout, Layout]:
    """The axes of the left factor, the right one and the result. A vector has no m or n."""
    left_rank, right_rank = rank_of(op), rank_of(op, right_slot)
    batch = numbered(max(left_rank, right_rank, 2) - 2, "batch")
    left = [*batch, "k", "m"] if op.attribute("transA", 0) and left_rank > 1 else [*batch, "m", "k"]
    right = [*batch, "n", "k"] if _is_transposed(op, right_slot) else [*batch, "k", "n"]
    result = [*batch, *(["m"] if left_rank > 1 else []), *(["n"] if right_rank > 1 else [])]
    return left[-left_rank:], right[-right_rank:] if right_rank > 1 else ["k"], result


def product_axes(op: Op) -> Axes:
    if op.attribute("transBatchA", 0) or op.attribute("transBatchB", 0):
        raise UnknownError
    names = traits_of(op.costed_as).signature.operands
    left, right, result = _factors(op, names.index("right"))
    layouts = {"left": left, "right": right}
    inputs: list[Layout | None] = []
    for slot, name in enumerate(names[: len(op.inputs)]):
        if name in ("bias", "right_scale", "right_zero_point"):
            layouts[name] = aligned(op, slot, result) or ()
        inputs.append(layouts.get(name))
    return Axes(inputs, [result], summed=["k"])


def _packed_axes(op: Op) -> Axes:
    """The weight is [n, blocks, bytes of a block], and its scales may be flattened."""
    rows = numbered(rank_of(op) - 1, "batch")
    width, blocks = op.attribute("N"), -(-op.attribute("K") // op.attribute("block_size"))

    def per_block(slot: int) -> Layout | None:
        if not op.has_input(slot):
            return None
        return ["n*k*each"] if rank_of(op, slot) == 1 else ["n", "k*each", UNRELATED][: rank_of(op, slot)]

    inputs = [[*rows, "k*within"], per_block(1), per_block(2), per_block(3), ["k*within"], ["n"]]
    sizes, counts = {"n": width, "k": blocks}, {"N": "n", "K": "k"}
    return Axes(inputs[: len(op.inputs)], [[*rows, "n"]], summed=["k"], sizes=sizes, counts=counts)


def _einsum_axes(op: Op) -> Axes:
    terms, arrow, result = op.attribute("equation").replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    inputs = [_labels(term, rank_of(op, slot)) for slot, term in enumerate(terms.split(","))]
    kept = _labels(result, len(op.output().axes))
    return Axes(inputs, [kept], summed=sorted({label for term in inputs for label in term}.difference(kept)))


def product_attributes(op: Op) -> Described:
    """As batch_count times [m, k] x [k, n]. Rows that share one right factor count into m."""
    signature = traits_of(op.costed_as).signature
    assert signature.axes
    axes, slot = signature.axes(op), signature.operands.index("right")
    depth = op.attributes.get("K") or op.input(slot).shape[list(axes.inputs[slot] or ()).index("k")]
    width = op.output().axes[-1] if "n" in (axes.outputs[0] or ()) else 1
    yield from (("k", depth), ("n", width))
    stacked = [size for name, size in zip(axes.inputs[slot] or (), op.input(slot).shape) if name.startswith("batch")]
    rows = op.output().elements // (width or 1)
    if prod(stacked) > 1:
        rows = op.output().shape[-2] if "m" in (axes.outputs[0] or ()) else 1
    yield from (("m", rows), ("batch_count", op.output().elements // (rows * (width or 1) or 1)))


_SCALED = "left left_scale left_zero_point right right_scale right_zero_point"
for _names, _operands in (
    (["MatMul", "Gemm", *microsoft("MatMulInteger16", "FusedGemm", "FusedMatMul", "GemmFastGelu")], "left right bias"),
    (microsoft("FusedMatMulActivation", "TransposeMatMul"), "left right"),
    (microsoft("GemmFloat8"), "left right bias left_scale right_scale scale"),
    (["MatMulInteger"], "left right left_zero_point right_zero_point"),
    (["QLinearMatMul"], f"{_SCALED} scale zero_point"),
    (microsoft("QGemm"), f"{_SCALED} bias scale zero_point"),
    (microsoft("MatMulIntegerToFloat"), "left right left_scale right_scale left_zero_point right_zero_point bias"),
    (microsoft("DynamicQuantizeMatMul"), "left right right_scale right_zero_point bias"),
):
    sign(_names, _operands, product_axes, product_attributes)
sign(
    microsoft("MatMulNBits", "MatMulBnb4"),
    "left right right_scale right_zero_point groups bias",
    _packed_axes,
    product_attributes,
)
sign("Einsum", "left right", _einsum_axes, lambda op: [("equation", op.attribute("equation").replace(" ", ""))])
