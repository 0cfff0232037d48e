"""Times one ONNX file with ONNX Runtime. It runs as a process of its own, with a request and a result in JSON."""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.external_data_helper import _get_all_tensors, load_external_data_for_tensor, uses_external_data

from graphstore.ir.dtypes import bytes_for

_WARM_UP_RUNS = 2
_WARM_UP_SECONDS = 0.1
_LEAST_RUNS = 5
_MOST_RUNS = 10_000
_SECONDS = 1.0
_WEIGHTS_FILE = "weights.bin"
_PAGE_BYTES = 4096


class Request(NamedTuple):
    path: str
    # Name -> shape, and the value of an input that is a count or a flag.
    inputs: dict[str, tuple[list[int], int | None]]
    threads: int
    # An empty folder, which the caller removes.
    scratch: str


def _random(dtype: np.dtype[Any], shape: list[int], random: np.random.Generator) -> NDArray[Any]:
    """Floats that neither grow nor vanish from layer to layer. A vector is positive, since it may be a variance."""
    values = random.random(shape, np.float32)
    if len(shape) < 2:
        return np.asarray(0.5 + values / 2).astype(dtype)
    return ((2 * values - 1) / math.sqrt(max(1, values.size / max(1, shape[0], shape[-1])))).astype(dtype)


def _made_up(tensor: onnx.TensorProto, random: np.random.Generator) -> bytes:
    dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), list(tensor.dims)
    if dtype.name in ("float64", "float32", "float16", "bfloat16"):
        return _random(dtype, shape, random).tobytes()
    size_bytes = bytes_for(dtype.name, math.prod(shape)) or dtype.itemsize * math.prod(shape)
    # Wide integers may be indices, and 0 is always in range.
    return random.bytes(size_bytes) if dtype.itemsize == 1 and dtype.kind != "b" else bytes(size_bytes)


def _move_weights(model: onnx.ModelProto, folder: Path, scratch: Path) -> None:
    """Into one file in `scratch`, with random values for those whose file is not there."""
    random = np.random.default_rng(0)
    with open(scratch / _WEIGHTS_FILE, "wb") as file:
        for tensor in filter(uses_external_data, _get_all_tensors(model)):
            if _is_absent(tensor, folder):
                content = _made_up(tensor, random)
            else:
                load_external_data_for_tensor(tensor, str(folder))
                content = tensor.raw_data
                tensor.ClearField("raw_data")
            file.write(bytes(-file.tell() % _PAGE_BYTES))
            del tensor.external_data[:]
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", _WEIGHTS_FILE), ("offset", file.tell()), ("length", len(content))):
                tensor.external_data.add(key=key, value=str(value))
            file.write(content)


def _is_absent(tensor: onnx.TensorProto, folder: Path) -> bool:
    locations = [entry.value for entry in tensor.external_data if entry.key == "location"]
    return uses_external_data(tensor) and not any((folder / location).is_file() for location in locations)


def _resize(model: onnx.ModelProto, request: Request) -> bool:
    """Gives the inputs other sizes than the file fixes, if that is asked for."""
    is_resized = False
    for value in model.graph.input:
        shape, _ = request.inputs.get(value.name, ([], None))
        for dim, size in zip(value.type.tensor_type.shape.dim, shape):
            if dim.HasField("dim_value") and dim.dim_value != size:
                dim.dim_value, is_resized = size, True
    if is_resized:
        del model.graph.value_info[:]
        for value in model.graph.output:
            value.type.tensor_type.ClearField("shape")
    return is_resized


def _feeds(model: onnx.ModelProto, request: Request) -> dict[str, NDArray[Any]]:
    """1 serves as a token, a position and a mask."""
    random, feeds = np.random.default_rng(0), {}
    for value in model.graph.input:
        if value.name in request.inputs:
            shape, given = request.inputs[value.name]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            if dtype.kind == "f":
                feeds[value.name] = np.asarray(random.standard_normal(shape)).astype(dtype)
            else:
                feeds[value.name] = np.full(shape, 1 if given is None else given).astype(dtype)
    return feeds


def measure(request: Request) -> dict[str, Any]:
    import onnxruntime

    path, scratch = Path(request.path), Path(request.scratch)
    model = onnx.load(path, format="protobuf", load_external_data=False)
    lacks_weights = any(_is_absent(tensor, path.parent) for tensor in _get_all_tensors(model))
    if _resize(model, request) or lacks_weights:
        _move_weights(model, path.parent, scratch)
        onnx.save(model, path := scratch / "model.onnx")
    feeds = _feeds(model, request)
    del model

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = request.threads, 4
    if lacks_weights:
        # Random weights can drive values far lower than trained ones do, and denormals are slow.
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    # One thread's own time equals the wall's on a quiet machine, and leaves out other programs on a busy one.
    clock = time.thread_time if request.threads == 1 and sys.platform != "win32" else time.perf_counter

    def times_ms(least_runs: int, seconds: float) -> list[float]:
        times: list[float] = []
        until = clock() + seconds
        while len(times) < least_runs or (clock() < until and len(times) < _MOST_RUNS):
            began = clock()
            session.run(None, feeds)
            times.append(1000 * (clock() - began))
        return times

    times_ms(_WARM_UP_RUNS, _WARM_UP_SECONDS)
    low, median, high = np.percentile(times := times_ms(_LEAST_RUNS, _SECONDS), [25, 50, 75])
    return {
        "value": median,
        "spread": high - low,
        "note": f"median of {len(times):,} runs" + (", with random weights" if lacks_weights else ""),
        "source": f"onnxruntime {onnxruntime.__version__}",
    }


if __name__ == "__main__":
    try:
        print(json.dumps(measure(Request(*json.load(sys.stdin)))))
    except Exception as error:  # ONNX Runtime's errors share no base class
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
