"""torch's Fourier transforms, whose tensors are complex: 5 n log2(n) along each axis, as for ONNX's DFT."""

from math import prod

from graphstore.ops.registry import Cost, Op, rule, slots


def _transform(elements: int, *lengths: int) -> Cost:
    return Cost(flops=5 * elements * sum((length - 1).bit_length() for length in lengths))


@rule("graphstore::FFT", op="DFT", family="signal")
def fft(op: Op) -> Cost:
    shape, axes = list(op.output().shape), op.attribute("axes")
    if (stated := op.attribute("halved_from", None)) is not None:
        kept = shape[axes[-1]]
        lengths = [*filter(None, stated), op.input(0).shape[axes[-1]]]
        shape[axes[-1]] = next((length for length in lengths if length // 2 + 1 == kept), 2 * (kept - 1))
    return _transform(prod(shape), *(shape[axis] for axis in axes))


@rule("graphstore::STFT", "graphstore::ISTFT", family="signal", slots=slots(buffer=(1,)))
def short_time_fourier(op: Op) -> Cost:
    is_inverse, length = op.costed_as.endswith("ISTFT"), op.attribute("n_fft")
    spectrum = op.input(0) if is_inverse else op.output()
    *batch, _, frames = spectrum.shape if "complex" in (spectrum.dtype or "") else spectrum.shape[:-1]
    samples = prod(batch) * frames * length
    # The window, and for the inverse the sum of overlapping frames.
    return _transform(samples, length) + Cost(flops=(op.count_inputs(1) + (1 if is_inverse else 0)) * samples)
