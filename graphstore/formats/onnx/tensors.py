"""ONNX tensors, types and attributes as the graph model's. Only data that could decide a shape is kept."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

from graphstore.errors import ModelError
from graphstore.formats.source import Source
from graphstore.ir.dims import Dim
from graphstore.ir.dtypes import DTYPE_OF_CODE, bytes_for, is_worth_keeping
from graphstore.ir.graph import Attributes, Tensor, attributes_of
from graphstore.limits import MAX_RANK, check_limit
from graphstore.ops.attribute_weights import MAX_SETTING_BYTES

# Converters write these for "any size"; two of them need not be equal.
_NAMELESS = frozenset(["", "?", "None", "-1", "*"])

_MAX_VALUES_SHOWN = 16
_GRAPH_TYPES = (AttributeProto.GRAPH, AttributeProto.GRAPHS)
_CONSTANT_DTYPES = {"value_int": "int64", "value_float": "float32", "value_string": "string"}


def text_of(value: str | bytes) -> str:
    """Protobuf hands over bytes where a string is not valid UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def stored_tensor(proto: onnx.TensorProto, source: Source | None) -> Tensor:
    name, dtype, shape = text_of(proto.name), DTYPE_OF_CODE.get(proto.data_type), _sizes(proto)
    tensor = Tensor(name, dtype, shape, is_stored=True)
    if is_worth_keeping(dtype, prod(shape)):
        data = _external_data(proto, tensor, source) if proto.data_location else _embedded_data(proto)
        tensor.value = data if data is not None and len(data) == bytes_for(dtype, prod(shape)) else None
    elif dtype == "string":
        stated = [text_of(entry.value) for entry in proto.external_data if entry.key == "length"]
        lengths = [int(text) for text in stated if text.isascii() and text.isdecimal() and len(text) <= 15]
        tensor.stored_bytes = sum(lengths[-1:]) + sum(map(len, proto.string_data))
    return tensor


def sparse_tensor(proto: onnx.SparseTensorProto) -> Tensor:
    parts = [bytes_for(DTYPE_OF_CODE.get(p.data_type), prod(_sizes(p))) for p in (proto.values, proto.indices)]
    return Tensor(
        text_of(proto.values.name),
        DTYPE_OF_CODE.get(proto.values.data_type),
        _sizes(proto),
        is_stored=True,
        stored_bytes=sum(part or 0 for part in parts),
    )


def _sizes(proto: onnx.TensorProto | onnx.SparseTensorProto) -> tuple[int, ...]:
    sizes = tuple(proto.dims[:])
    check_limit(len(sizes), MAX_RANK, "axes in a tensor")
    if sizes and min(sizes) < 0:
        raise ModelError(f"a stored tensor has a negative size: {list(sizes)}. Export the model again")
    return sizes


def _embedded_data(proto: onnx.TensorProto) -> bytes | None:
    if data := proto.raw_data:
        return data
    try:
        return np.ascontiguousarray(numpy_helper.to_array(proto)).tobytes()
    except (ValueError, OverflowError):  # stripped of its data, which only shapes could miss
        return None


def _external_data(proto: onnx.TensorProto, tensor: Tensor, source: Source | None) -> bytes | None:
    entries = {entry.key: text_of(entry.value) for entry in proto.external_data}
    offset = entries.get("offset", "0")
    side_file = source and source.beside(entries.get("location", ""))
    if side_file is None or not offset.isdecimal() or len(offset) > 15:
        return None
    with side_file.open() as stream:
        stream.seek(int(offset))
        return stream.read(bytes_for(tensor.dtype, prod(proto.dims)) or 0)


def declared_type(proto: onnx.TypeProto) -> tuple[str | None, tuple[Dim, ...] | None]:
    return _parse_type(proto.SerializeToString())


@lru_cache(maxsize=4096)
def _parse_type(serialized: bytes) -> tuple[str | None, tuple[Dim, ...] | None]:
    proto = onnx.TypeProto.FromString(serialized)
    if proto.HasField("optional_type"):
        proto = proto.optional_type.elem_type
    if proto.HasField("sequence_type"):
        return DTYPE_OF_CODE.get(proto.sequence_type.elem_type.tensor_type.elem_type), None
    tensor = proto.sparse_tensor_type if proto.HasField("sparse_tensor_type") else proto.tensor_type
    shape = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
    return DTYPE_OF_CODE.get(tensor.elem_type), shape


def _dim(proto: onnx.TensorShapeProto.Dimension) -> Dim:
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    name = text_of(proto.dim_param)
    if name.isascii() and name.isdecimal() and len(name) < 19:
        return int(name)
    return None if name in _NAMELESS else name


def holds_graph(proto: AttributeProto) -> bool:
    return proto.type in _GRAPH_TYPES


def convert_attributes(protos: Sequence[AttributeProto]) -> Attributes:
    return attributes_of({text_of(p.name): _value(p) for p in protos if not holds_graph(p)})


@lru_cache(maxsize=8192)
def parse_attributes(serialized: tuple[bytes, ...]) -> Attributes | None:
    """A shortcut for the attributes that repeat from layer to layer; None if one holds a graph."""
    protos = [AttributeProto.FromString(data) for data in serialized]
    return None if any(map(holds_graph, protos)) else convert_attributes(protos)


def constant_of(protos: Sequence[AttributeProto], node_name: str, source: Source | None) -> Tensor:
    """The tensor that a `Constant` node holds."""
    for proto in protos:
        name = text_of(proto.name)
        if name == "value":
            return stored_tensor(proto.t, source)
        if name == "sparse_value":
            return sparse_tensor(proto.sparse_tensor)
        if dtype := _CONSTANT_DTYPES.get(name.removesuffix("s")):
            single, several = {
                "int64": (proto.i, proto.ints),
                "float32": (proto.f, proto.floats),
                "string": (proto.s, proto.strings),
            }[dtype]
            values, shape = (several, (len(several),)) if name.endswith("s") else ([single], ())
            data = np.array(values[:], dtype).tobytes() if is_worth_keeping(dtype, len(values)) else None
            size = sum(map(len, [proto.s, *proto.strings])) if dtype == "string" else None
            return Tensor("", dtype, shape, is_stored=True, value=data, stored_bytes=size)
    raise ModelError(f"node {node_name!r} (Constant) has no value. Export the model again")


def _value(proto: AttributeProto) -> Any:
    match proto.type:
        case AttributeProto.INT:
            return proto.i
        case AttributeProto.INTS:
            return proto.ints[:]
        case AttributeProto.FLOAT:
            return _shortest(proto.f)
        case AttributeProto.FLOATS:
            return [_shortest(number) for number in proto.floats]
        case AttributeProto.STRING:
            text = text_of(proto.s)
            # A compiled blob is not text.
            is_blob = len(proto.s) > MAX_SETTING_BYTES and "\ufffd" in text
            return _describe(Tensor("", "uint8", (len(proto.s),))) if is_blob else text
        case AttributeProto.STRINGS:
            return [text_of(text) for text in proto.strings]
        case AttributeProto.TENSOR:
            return _describe(stored_tensor(proto.t, None))
        case AttributeProto.TENSORS:
            return [_describe(stored_tensor(tensor, None)) for tensor in proto.tensors]
        case AttributeProto.SPARSE_TENSOR:
            return _describe(sparse_tensor(proto.sparse_tensor))
        case AttributeProto.TYPE_PROTO:
            return _describe(Tensor("", *declared_type(proto.tp)))
    return None


def _shortest(number: float) -> float:
    """1e-05 rather than 9.999999747378752e-06: the shortest decimal that is the same float32."""
    return float(str(np.float32(number)))


def _describe(tensor: Tensor) -> dict[str, Any]:
    described: dict[str, Any] = {"dtype": tensor.dtype, "shape": tensor.declared_shape}
    if tensor.stored_bytes is not None:
        described["bytes"] = tensor.stored_bytes
    if tensor.value is not None:
        values = np.frombuffer(tensor.value, tensor.dtype)
        if values.size <= _MAX_VALUES_SHOWN:
            described["values"] = [float(str(v)) for v in values] if values.dtype.kind == "f" else values.tolist()
    return described
