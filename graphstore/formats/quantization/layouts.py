"""How each quantiser lays out one matrix: its values, its scales, and the type that its input is brought to."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from graphstore.formats.fields import Field
from graphstore.ir.dtypes import DTYPES

FP8, FP4 = "float8e4m3fn", "float4e2m1"
_MX_GROUP, _NV_GROUP = 32, 16
_BNB_BLOCK, _BNB_NESTED_BLOCK = 64, 256


class Matrix(NamedTuple):
    """A weight, or one expert's share of a stack."""

    kind: Literal["projection", "expert", "head", "embedding", "other"]
    outputs: int
    inputs: int
    # How many matrices a quantiser sees in it: an expert's gate and up projection are quantised apart.
    parts: int
    # Of one value in the model's own type.
    float_bytes: int

    def scales(self, block: tuple[int, int]) -> int:
        rows, columns = block
        down = count(self.outputs, rows) if rows else 1
        return max(down, self.parts) * (count(self.inputs, columns) if columns else 1)


class Layout(NamedTuple):
    # None where the layout is not known, and so neither are the bytes.
    dtype: str | None
    # The outputs and inputs that share a scale; 0 is all of them.
    block: tuple[int, int] = (0, 0)
    # What is stored beside the values.
    extra_bytes: int = 0
    # None if it multiplies the activations as they come.
    input_dtype: str | None = None


UNKNOWN = Layout(None)
# From the settings that hold for a matrix. None leaves it as it is.
LayoutRule = Callable[[Field, Matrix], Layout | None]


def count(size: int, block: int) -> int:
    return -(-size // block)


def unsigned(bits: int) -> str | None:
    return f"uint{bits}" if f"uint{bits}" in DTYPES else None


def number_type(settings: Field) -> str | None:
    """From compressed-tensors' `num_bits` and `type`."""
    bits = settings.get("num_bits", 8).integer(1)
    if settings.get("type", "int").text().lower() == "float":
        return {4: FP4, 6: "float6e2m3", 8: FP8}.get(bits)
    return f"int{bits}" if f"int{bits}" in DTYPES else unsigned(bits)


def _two_sizes(stated: Field) -> tuple[int, int]:
    if len(sizes := stated.integers(1)) != 2:
        raise stated.error("must be two sizes")
    return sizes[0], sizes[1]


def fp8(settings: Field, matrix: Matrix) -> Layout | None:
    if matrix.kind == "embedding":
        return Layout(FP8, extra_bytes=4)
    # With no key the blocks have the default size. With null there is one scale for a matrix.
    stated = settings.entries().get("weight_block_size", Field([128, 128]))
    dtype, block, is_expert = FP8, _two_sizes(stated) if stated else (0, 0), matrix.kind == "expert"
    scale_bytes = 1 if settings.get("scale_fmt").value == "ue8m0" and (stated or is_expert) else 4
    if is_expert and settings.get("expert_dtype").value == "fp4":
        dtype, block = FP4, (1, _MX_GROUP)
    is_static = settings.get("activation_scheme", "dynamic").text().lower() == "static"
    return Layout(dtype, block, matrix.scales(block) * scale_bytes + (4 if is_static else 0), FP8)


def fbgemm_fp8(settings: Field, matrix: Matrix) -> Layout | None:
    return Layout(FP8, (1, 0), 4 * matrix.outputs, FP8)


def awq(settings: Field, matrix: Matrix) -> Layout:
    """Each group has a packed zero point and a 16-bit scale."""
    bits, group = settings.get("bits", 4).integer(1, 8), settings.get("group_size", 128).integer(-1)
    groups = matrix.scales(block := (1, max(group, 0)))
    return Layout(unsigned(bits), block, count(bits * groups, 8) + 2 * groups)


def gptq(settings: Field, matrix: Matrix) -> Layout | None:
    """As AWQ, with each input's group as an int32."""
    if any(settings.get(key).value for key in ("dynamic", "modules_in_block_to_quantize")):
        return UNKNOWN
    layout = awq(settings, matrix)
    return layout._replace(extra_bytes=layout.extra_bytes + 4 * matrix.inputs * matrix.parts)


def mxfp4(settings: Field, matrix: Matrix) -> Layout | None:
    """Only experts are converted. The type's own blocks hold the scales."""
    return Layout("mxfp4", (1, _MX_GROUP)) if matrix.kind == "expert" else None


def modelopt(settings: Field, matrix: Matrix) -> Layout | None:
    """`weight_scale`, NVFP4's `weight_scale_2` and `input_scale` are each one float32."""
    algorithm = settings.get("quant_algo", "").text().upper()
    if algorithm == "NVFP4":
        block = (1, settings.get("group_size", _NV_GROUP).integer(1))
        return Layout(FP4, block, matrix.scales(block) + 8 * matrix.parts, FP4)
    if algorithm == "FP8":
        return Layout(FP8, (0, 0), 8 * matrix.parts, FP8)
    if algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
        return fbgemm_fp8(settings, matrix)
    return UNKNOWN if algorithm else None


def bitsandbytes(settings: Field, matrix: Matrix) -> Layout | None:
    if matrix.kind == "expert":
        return UNKNOWN  # converted only where the release that saved them had a module for each
    if settings.get("load_in_8bit", False).flag():
        return Layout("int8", (1, 0), 4 * matrix.outputs, "int8")
    if not settings.get("load_in_4bit", False).flag():
        return UNKNOWN
    # Each block has its largest value, and the matrix a table of its 16 levels. Those values may be quantised in turn.
    blocks = count(matrix.outputs * matrix.inputs, _BNB_BLOCK)
    largest = 4 * blocks
    if settings.get("bnb_4bit_use_double_quant", False).flag():
        largest = blocks + 4 * count(blocks, _BNB_NESTED_BLOCK) + 4 * 256
    dtype = "nf4" if settings.get("bnb_4bit_quant_type", "fp4").text() == "nf4" else FP4
    return Layout(dtype, (0, 0), largest + 4 * 16)


def mlx(settings: Field, matrix: Matrix) -> Layout | None:
    bits, group = settings.get("bits", 4).integer(1, 8), settings.get("group_size", 64).integer(1)
    if matrix.inputs % group:
        return None
    groups = matrix.scales((1, group))
    if settings.get("mode", "affine").text() == "affine":
        return Layout(unsigned(bits), (1, group), 2 * groups * matrix.float_bytes)
    return Layout({4: FP4, 8: FP8}.get(bits), (1, group), groups)


def compressed_tensors(group: Field, matrix: Matrix) -> Layout | None:
    """`group` is one of `config_groups`, with the `format` that holds for it."""
    weights, form = group.get("weights"), group.get("format", "").text()
    if not weights or form == "dense":
        return None
    dtype, block = number_type(weights), _compressed_block(weights)
    if dtype is None or block is None or form.startswith(("marlin", "sparse")):
        return UNKNOWN
    scales = matrix.scales(block)
    if weights.get("type", "int").text().lower() == "int":
        extra = scales * matrix.float_bytes + _integer_extras(weights, form, matrix, scales)
    elif weights.get("strategy").value == "tensor_group":
        extra = scales + 4 * matrix.parts
    else:
        # The MX formats have a power of two for each group.
        extra = scales if block == (1, _MX_GROUP) else scales * matrix.float_bytes
    if form == "pack-quantized":
        dtype = unsigned(weights.get("num_bits", 8).integer(1))
    layout = Layout(dtype, block, extra)
    return _with_inputs(layout, inputs, matrix) if (inputs := group.get("input_activations")) else layout


def _compressed_block(weights: Field) -> tuple[int, int] | None:
    group = max(weights.get("group_size", 0).integer(-1), 0)
    implied = "group" if group else "channel" if weights.get("group_size").value == -1 else "tensor"
    strategy = weights.get("strategy", implied).text()
    if strategy == "block":
        return _two_sizes(weights["block_structure"])
    return {"tensor": (0, 0), "channel": (1, 0), "group": (1, group), "tensor_group": (1, group)}.get(strategy)


def _integer_extras(weights: Field, form: str, matrix: Matrix, scales: int) -> int:
    """Zero points, each input's group, and the two int64 of a packed weight's shape."""
    is_packed, extra = form == "pack-quantized", 0
    if not weights.get("symmetric", True).flag():
        extra += count(scales * weights.get("num_bits", 8).integer(1), 8) if is_packed else scales
    if weights.get("actorder").value in ("group", "dynamic", True):
        extra += 4 * matrix.inputs * matrix.parts
    return extra + 16 * matrix.parts if is_packed else extra


def _with_inputs(layout: Layout, inputs: Field, matrix: Matrix) -> Layout:
    dynamic = inputs.get("dynamic", False).value
    if dynamic == "local":
        stored = 4  # NVFP4's scale for the whole input
    elif dynamic:
        stored = 0
    else:
        stored = matrix.float_bytes if inputs.get("symmetric", True).flag() else matrix.float_bytes + 1
    extra = layout.extra_bytes + stored * matrix.parts
    return layout._replace(extra_bytes=extra, input_dtype=number_type(inputs))
