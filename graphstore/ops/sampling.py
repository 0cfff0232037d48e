"""Interpolation and signal processing."""

import numpy as np

from graphstore.ir.spec import UNKNOWN
from graphstore.ops.onnx_schema import image_axis_names
from graphstore.ops.registry import (
    Cost,
    MismatchError,
    Op,
    Output,
    UnknownError,
    expect_shape,
    mark,
    microsoft,
    nchwc,
    rule,
    shapes,
    sign,
    sizes_in,
    slots,
)
from graphstore.ops.training import LINEAR

# A multiply and an add for each of four neighbours.
BILINEAR_FLOPS = 8
MAX_IMAGE_CHANNELS = 4
# Of two boxes: four extremes, two clamped sides, their product, the union, the ratio and its test.
OVERLAP_FLOPS = 13
_TAPS_PER_AXIS = {"nearest": 0, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


def _interpolate(op: Op, default_mode: str, axes: int) -> Cost:
    taps = _TAPS_PER_AXIS[op.attribute("mode", default_mode)]
    return Cost(flops=2 * taps**axes * op.output().elements if taps and axes else 0)


@rule("Resize", "Upsample", *nchwc("Upsample"), op="Resize", family="sampling", slots=slots(constant=(1, 2, 3)))
def resize(op: Op) -> Cost:
    if op.attribute("mode", "nearest") == "nearest":
        return Cost()
    resized = sum(before != after for before, after in zip(op.input(0).shape, op.output().shape))
    return _interpolate(op, "nearest", resized)


@rule("GridSample", *microsoft("GridSample"), family="sampling", slots=slots(buffer=(1,)))
def grid_sample(op: Op) -> Cost:
    return _interpolate(op, "linear", len(op.input(0).axes) - 2)


@rule("AffineGrid", family="sampling")
def affine_grid(op: Op) -> Cost:
    return Cost(flops=2 * op.output().elements * op.input(0).shape[-1])


@rule("RoiAlign", family="sampling", slots=slots(buffer=(1,)))
def roi_align(op: Op) -> Cost:
    ratio = op.attribute("sampling_ratio", 0)
    if ratio <= 0:
        raise UnknownError("samples as often as each box is large, which depends on the data")
    return Cost(flops=op.output().elements * ratio**2 * (BILINEAR_FLOPS + 1))


@rule("MaxRoiPool", family="sampling")
def box_dependent(op: Op) -> Cost:
    raise UnknownError("does work that depends on the boxes in the data")


def _max_kept(op: Op) -> int:
    batch, classes, boxes = op.input(1).shape
    return batch * classes * max(0, min(boxes, op.input(2).values[0] if op.has_input(2) else 0))


@rule(
    "NonMaxSuppression",
    family="reduction",
    slots=slots(constant=(2, 3, 4)),
    max_size=_max_kept,
    # Exporters write the largest integer for "no limit".
    states_max_size=lambda op: not op.has_input(2) or op.input(2).values[0] < 2**31 - 1,
)
def suppression(op: Op) -> Cost:
    # The scores are sorted, and each box that is kept is compared with every box of its image.
    return Cost(flops=op.input(1).elements + op.output().shape[0] * op.input(1).shape[-1] * OVERLAP_FLOPS)


def _fourier(transforms: int, length: int) -> Cost:
    """The customary 5 n log2(n) of a radix-2 transform."""
    return Cost(flops=transforms * 5 * length * (length - 1).bit_length())


@rule("DFT", family="signal")
def dft(op: Op) -> Cost:
    signal, result = op.input(0).shape, op.output().shape
    # The axis was an attribute that defaults to 1; now it is an input that defaults to -2.
    axis = op.input(2).values[0] if op.has_input(2) else op.attribute("axis", -2)
    length = op.input(1).values[0] if op.has_input(1) else max(signal[axis], result[axis])
    return _fourier(op.output().elements // result[axis] // result[-1], length)


@rule("STFT", family="signal", slots=slots(buffer=(2,)))
def stft(op: Op) -> Cost:
    batch, frames = op.output().shape[:2]
    length = op.input(2).elements if op.has_input(2) else op.input(3).values[0]
    return _fourier(batch * frames, length) + Cost(flops=op.count_inputs(2) * batch * frames * length)


@rule("HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix", family="signal")
def window(op: Op) -> Cost:
    return Cost(flops=op.output().elements)


def scaled_size(size: int | None, scale: float) -> int | None:
    """ONNX Runtime multiplies in float32, where 10 x 0.7 is 7. A whole scale needs no rounding."""
    if not scale > 0:
        raise MismatchError("a scale must be positive")
    if size is None:
        return None
    return size * int(scale) if scale == int(scale) else int(np.float32(size) * np.float32(scale))


def _kept_in_proportion(op: Op, before: list[int | None], wanted: list[int | None]) -> list[int | None]:
    policy = op.attribute("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return wanted
    if None in before + wanted:
        return [None] * len(wanted)
    sizes = np.array(before, np.float32)
    ratios = np.array(wanted, np.float32) / np.maximum(sizes, 1)
    return [int(float(size) + 0.5) for size in sizes * (ratios.min() if policy == "not_larger" else ratios.max())]


@shapes("Resize", "Upsample", *nchwc("Upsample"))
def resize_shape(op: Op) -> list[Output]:
    shape = list(op.input(0).axes)
    axes = op.attribute("axes", None) or range(len(shape))
    before = [shape[axis] for axis in axes]
    if op.has_input(3) and op.input(3).elements:
        after = _kept_in_proportion(op, before, sizes_in(op, 3))
    else:
        # The scales were an attribute, then the second input, and are now the third.
        spec = (op.inputs[min(len(op.inputs), 3) - 1] if len(op.inputs) > 1 else None) or UNKNOWN
        scales = op.attribute("scales", None) or (None if spec.value is None else spec.value.ravel().tolist())
        if scales is None:
            return [
                (
                    op.input(0).dtype,
                    [None if axis in axes or axis - len(shape) in axes else size for axis, size in enumerate(shape)],
                )
            ]
        unknown = [False] * len(scales) if spec.unknown is None else spec.unknown.ravel()
        if len(scales) != len(before):
            raise MismatchError(f"there are {len(scales)} scales for {len(before)} axes")
        after = [
            None if is_unknown else scaled_size(size, scale) for size, scale, is_unknown in zip(before, scales, unknown)
        ]
    if len(after) != len(before):
        raise MismatchError(f"there are {len(after)} sizes for {len(before)} axes")
    for axis, size in zip(axes, after):
        shape[axis] = size
    return [(op.input(0).dtype, shape)]


def _resized_axis_names(op: Op) -> list[str | None]:
    """It takes any layout, so the few channels of an image tell which."""
    _, second, _, last = op.input(0).axes
    if second in range(1, MAX_IMAGE_CHANNELS + 1):
        return ["batch", None, "height", "width"]
    return ["batch", "height", "width", None] if last in range(1, MAX_IMAGE_CHANNELS + 1) else []


@shapes("STFT")
def stft_shape(op: Op) -> list[Output]:
    # torch leaves out the last axis of a real signal, which the standard asks for and runtimes do not.
    batch, samples = op.input(0).axes[:2]
    length = sizes_in(op, 3)[0] if op.has_input(3) else op.input(2).axes[0] if op.has_input(2) else samples
    step, frames = sizes_in(op, 1)[0], None
    expect_shape(op, 2, length)
    if samples is not None and length is not None:
        if length > samples:
            raise MismatchError(f"a frame of {length} does not fit in {samples} samples")
        frames = None if step is None else (samples - length) // step + 1
    bins = length // 2 + 1 if length and op.attribute("onesided", 1) else length
    return [(op.input(0).dtype, [batch, frames, bins, 2])]


@shapes("GridSample", *microsoft("GridSample"))
def grid_sample_shape(op: Op) -> list[Output]:
    (batch, channels, *sizes), grid = op.input(0).axes, op.input(1).axes
    expect_shape(op, 1, batch, *[None] * len(sizes), len(sizes))
    return [(op.input(0).dtype, [grid[0] if batch is None else batch, channels, *grid[1:-1]])]


@shapes("NonMaxSuppression")
def suppression_shape(op: Op) -> list[Output]:
    return [("int64", [None, 3])]


def _check_boxes(op: Op) -> None:
    batch, _, boxes = op.input(1).axes
    expect_shape(op, 0, batch, boxes, 4)


def _check_regions(op: Op) -> None:
    expect_shape(op, 1, op.input(2).axes[0], 4)


mark("RoiAlign", check=_check_regions)
mark("NonMaxSuppression", check=_check_boxes)
mark("Resize", "Upsample", axis_names=_resized_axis_names)
mark("GridSample", "RoiAlign", *microsoft("GridSample"), axis_names=image_axis_names)
mark("STFT", axis_names=lambda op: ["batch", "time"])

mark("Resize", "Upsample", gradient=LINEAR)

sign("Resize Upsample", "data", None, lambda op: [("mode", op.attribute("mode", "nearest"))])
