"""How many windows of a convolution or pool fit along each axis, as ONNX Runtime counts them."""

from collections.abc import Sequence
from typing import NamedTuple

from graphstore.ops.registry import Described, MismatchError, Op


class Window(NamedTuple):
    """Along one axis. `span` is the kernel with its dilation."""

    size: int | None
    span: int
    stride: int
    before: int
    after: int


def windows_of(op: Op, sizes: Sequence[int | None], kernel: Sequence[int]) -> list[Window]:
    rank = len(kernel)
    strides, dilations = (op.attribute(name, None) or [1] * rank for name in ("strides", "dilations"))
    is_explicit = op.attribute("auto_pad", "NOTSET") in ("NOTSET", "")
    pads = (is_explicit and op.attribute("pads", None)) or [0] * 2 * rank
    if {len(sizes), len(strides), len(dilations)} != {rank} or len(pads) != 2 * rank:
        raise MismatchError(f"the input, strides, dilations and pads must all have the kernel's {rank} axes")
    if min([*kernel, *strides, *dilations], default=0) < 1:
        raise MismatchError("the kernel, strides and dilations must be positive")
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations)]
    return list(map(Window, sizes, spans, strides, pads[:rank], pads[rank:]))


def pads_to_same(op: Op) -> bool:
    return op.attribute("auto_pad", "").startswith("SAME")


def convolved(op: Op, window: Window) -> int | None:
    size, span, stride, before, after = window
    if size is None:
        return None
    if pads_to_same(op):
        return -(-size // stride)
    if size + before + after < span:
        raise MismatchError(f"a window of {span} does not fit in {size + before + after}")
    return (size + before + after - span) // stride + 1


def pooled(op: Op, window: Window) -> int | None:
    """Unlike a convolution, a pool takes a window that overhangs by less than a stride."""
    size, span, stride, before, after = window
    if size is None or pads_to_same(op):
        return convolved(op, window)
    room = size + before + after - span
    if op.attribute("ceil_mode", 0):
        count = -(-room // stride) + 1
        # A last window that would begin in the padding is dropped.
        if (count - 1) * stride >= size + before:
            count -= 1
    else:
        count = (room // stride if room >= 0 else -(-room // stride)) + 1
    if count < 0:
        raise MismatchError(f"a window of {span} does not fit in {size + before + after}")
    return count


def window_attributes(op: Op, sizes: Sequence[int | None], kernel: Sequence[int]) -> Described:
    """`sizes` are those that the windows slide over. torch has names of its own, and one pad for both ends."""

    def per_axis(*names: str) -> list[int] | None:
        given = next((op.attributes[name] for name in names if op.attributes.get(name)), None)
        listed = [given] if isinstance(given, int) else given
        return listed and (listed * len(kernel) if len(listed) == 1 else listed)

    strides = per_axis("strides", "stride") or [1] * len(kernel)
    dilations = per_axis("dilations", "dilation") or [1] * len(kernel)
    yield from (("kernel_shape", list(kernel)), ("strides", list(strides)), ("dilations", list(dilations)))
    mode = str(op.attributes.get("auto_pad") or op.attributes.get("padding")).upper()
    if mode == "VALID":
        yield "pads", [0] * 2 * len(kernel)
    elif not mode.startswith("SAME"):
        yield "pads", list(op.attributes.get("pads") or 2 * list(per_axis("padding") or [0] * len(kernel)))
    elif known := [size for size in sizes if size is not None and None not in sizes]:
        windows = zip(known, kernel, strides, dilations)
        totals = [
            max((-(-size // step) - 1) * step + (taps - 1) * gap + 1 - size, 0) for size, taps, step, gap in windows
        ]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        yield "pads", more + less if mode == "SAME_LOWER" else less + more
