"""The key-value pairs and tensor descriptions at the start of a GGUF file. Its data is never read."""

import io
import struct
from dataclasses import dataclass
from math import prod
from typing import Any, BinaryIO, NamedTuple

from graphstore.errors import ModelError
from graphstore.formats.fields import Field
from graphstore.ir.dtypes import bytes_for
from graphstore.limits import MAX_GGUF_ENTRIES, MAX_GGUF_HEADER_BYTES, MAX_GGUF_STRINGS, MAX_RANK, check_limit

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
# A longer array, such as a vocabulary, is kept as its length alone.
_MAX_KEPT_ITEMS = 512
_MAX_NESTED_ARRAYS = 4
_CHUNK_BYTES = 2**18
_DEFAULT_ALIGNMENT = 32
_TENSOR_TYPES = {
    0: "float32", 1: "float16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 9: "q8_1", 10: "q2_k",
    11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k", 15: "q8_k", 16: "iq2_xxs", 17: "iq2_xs", 18: "iq3_xxs",
    19: "iq1_s", 20: "iq4_nl", 21: "iq3_s", 22: "iq2_s", 23: "iq4_xs", 24: "int8", 25: "int16", 26: "int32",
    27: "int64", 28: "float64", 29: "iq1_m", 30: "bfloat16", 34: "tq1_0", 35: "tq2_0", 39: "mxfp4", 40: "nvfp4",
    41: "q1_0", 42: "q2_0",
}  # fmt: skip


class StoredTensor(NamedTuple):
    # None for a type that is newer than this table.
    dtype: str | None
    # Outermost axis first, as torch has it.
    shape: tuple[int, ...]
    # From the start of the data.
    offset: int
    # For such a type: the bytes up to the next tensor, or to the end of the file.
    extent: int | None = None

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int | None:
        return self.extent if self.dtype is None else bytes_for(self.dtype, self.elements)


@dataclass(slots=True)
class Header:
    values: dict[str, Any]
    tensors: dict[str, StoredTensor]
    # How much of its data the file lacks.
    missing_bytes: int


def read_header(stream: BinaryIO) -> Header:
    reader = _Reader(stream)
    _, version = reader.unpack("4sI")
    if version & 0xFFFF == 0:
        reader.order, version = ">", version >> 24
    if version not in (2, 3):
        raise ModelError(f"GGUF version {version} is not read; versions 2 and 3 are. Convert the model again")
    tensor_count, value_count = reader.unpack("QQ")
    check_limit(tensor_count + value_count, MAX_GGUF_ENTRIES, "tensors and keys in a GGUF header")
    values = {reader.text(): reader.value(*reader.unpack("I")) for _ in range(value_count)}
    tensors = {reader.text(): reader.tensor() for _ in range(tensor_count)}
    alignment = Field(values, key="header").get("general.alignment", _DEFAULT_ALIGNMENT).integer(1)
    start = -(-reader.take(0) // alignment) * alignment
    size = stream.seek(0, io.SEEK_END)
    tensors = _with_extents(tensors, size - start)
    end = max((start + tensor.offset + (tensor.bytes or 0) for tensor in tensors.values()), default=0)
    return Header(values, tensors, max(end - size, 0))


def _with_extents(tensors: dict[str, StoredTensor], data_bytes: int) -> dict[str, StoredTensor]:
    """A tensor of a type that is not known lies between its offset and the next. It has at least a bit a value."""
    offsets = sorted({tensor.offset for tensor in tensors.values()})
    ends = dict(zip(offsets, [*offsets[1:], data_bytes]))
    for name, tensor in tensors.items():
        if tensor.dtype is None and 8 * (extent := ends[tensor.offset] - tensor.offset) >= tensor.elements:
            tensors[name] = tensor._replace(extent=extent)
    return tensors


class _Reader:
    def __init__(self, stream: BinaryIO) -> None:
        self.order = "<"
        self._stream, self._data, self._position, self._items = stream, bytearray(), 0, 0

    def take(self, size: int) -> int:
        """Moves past `size` bytes, and returns where they begin."""
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            check_limit(self._position, MAX_GGUF_HEADER_BYTES, "bytes in a GGUF header (is the file damaged?)")
            self._data += self._stream.read(self._position - len(self._data) + _CHUNK_BYTES)
            if self._position > len(self._data):
                raise ModelError("the GGUF header is truncated. Download the file again")
        return start

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(self.order + layout, self._data, self.take(struct.calcsize(self.order + layout)))

    def text(self) -> str:
        return self._data[self.take(*self.unpack("Q")) : self._position].decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.unpack(_SCALARS[kind])[0]
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or depth > _MAX_NESTED_ARRAYS:
            raise ModelError(f"the GGUF header is damaged near byte {self._position}. Download the file again")
        kind, count = self.unpack("IQ")
        if count > _MAX_KEPT_ITEMS and kind in _SCALARS:
            self.take(count * struct.calcsize(_SCALARS[kind]))
            return {"length": count}
        self._items += count
        check_limit(self._items, MAX_GGUF_STRINGS, "strings in a GGUF header")
        if count <= _MAX_KEPT_ITEMS or kind != _STRING:
            return [self.value(kind, depth + 1) for _ in range(count)]
        length_at = struct.Struct(self.order + "Q").unpack_from
        for _ in range(count):
            self.take(*length_at(self._data, self.take(8)))
        return {"length": count}

    def tensor(self) -> StoredTensor:
        (rank,) = self.unpack("I")
        check_limit(rank, MAX_RANK, "axes in a tensor")
        *sizes, kind, offset = self.unpack(f"{rank}QIQ")
        return StoredTensor(_TENSOR_TYPES.get(kind), tuple(reversed(sizes)), offset)
