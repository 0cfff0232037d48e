"""The tables of a TFLite file, read through the generated schema with the bounds that it does not check."""

import mmap
import re
from collections.abc import Iterator
from functools import cache
from math import prod
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags, Uint32Flags

from graphstore.ir.dtypes import DTYPES, bytes_for, is_worth_keeping
from graphstore.ir.graph import Tensor
from graphstore.limits import MAX_NODES, MAX_RANK, check_limit

# By TensorType. A resource is a handle, and a variant has no size.
DTYPES_BY_CODE = (
    "float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16", "complex64", "int8", "float64",
    "complex128", "uint64", "int32", None, "uint32", "uint16", "int4", "bfloat16", "int2", "uint4", "float8e4m3fn",
    "float8e5m2",
)  # fmt: skip
_SCHEMA_VERSION = 3
# Tables may be shared, so a small file can stand for a huge graph. A real one has fewer items than bytes.
_SPARE_ITEMS = 50_000
_ITEMS_PER_TABLE = 4
_INDEX_BYTES = {1: 4, 2: 2, 3: 1}
_BLOCKWISE = 2
# Where a tensor's table has `external_buffer`, which is newer than the tflite package.
_EXTERNAL_BUFFER = 24


class DamagedError(Exception):
    pass


@cache
def names_of(enumeration: Any) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int) and name[0] != "_"}


@cache
def _fields_of(options: str) -> dict[str, str]:
    """The schema's name for each field, and its accessor."""
    skipped = re.compile("Init|GetRootAs.*|.*(BufferHasIdentifier|AsNumpy|Length|IsNone)|_.*")
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): name
        for name in vars(getattr(tflite, options))
        if not skipped.fullmatch(name)
    }


class Flatbuffer:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        if data[4:8] != b"TFL3":
            raise DamagedError("it does not begin as one")
        self._data = data
        self.has_unread_scales = False
        self._items_left = min(len(data) + _SPARE_ITEMS, 64 * MAX_NODES)
        self.model = tflite.Model.GetRootAs(data, 0)
        if self.model.Version() != _SCHEMA_VERSION:
            raise DamagedError(f"its schema version is {self.model.Version()}, not {_SCHEMA_VERSION}")
        self.buffers = list(map(self._extent, self.tables(self.model, "Buffers")))
        # Those whose bytes are in a tensor of the graph.
        self.counted_buffers: set[int] = set()
        # TFLite Micro stores a compressed weight as indices into a table of values.
        self.is_compressed = any(m.Name() == b"COMPRESSION_METADATA" for m in self.tables(self.model, "Metadata"))

    def _spend(self, items: int) -> None:
        self._items_left -= items
        if self._items_left < 0:
            raise DamagedError("it lists more than it has room for")

    def tables(self, table: Any, field: str) -> Iterator[Any]:
        count = getattr(table, f"{field}Length")()
        self._spend(_ITEMS_PER_TABLE * count)
        check_limit(count, 4 * MAX_NODES, f"{field.lower()} in a TFLite file")
        return map(getattr(table, field), range(count))

    def numbers(self, table: Any, field: str) -> list[Any]:
        count = getattr(table, f"{field}Length")()
        self._spend(count)
        return getattr(table, f"{field}AsNumpy")().tolist() if count else []

    def text(self, raw: bytes | None) -> str:
        self._spend(len(raw or b"") // _ITEMS_PER_TABLE)
        return (raw or b"").decode(errors="replace")

    def options(self, operator: Any) -> dict[str, Any]:
        """A built-in operator's options, by the schema's own names."""
        for union in ("BuiltinOptions", "BuiltinOptions2"):
            name = names_of(getattr(tflite, union)).get(getattr(operator, f"{union}Type")(), "NONE")
            table = getattr(operator, union)()
            if name != "NONE" and table is not None:
                options = getattr(tflite, name)()
                options.Init(table.Bytes, table.Pos)
                return {key: self._option(options, field) for key, field in _fields_of(name).items()}
        return {}

    def custom_options(self, operator: Any) -> Any:
        """A view of them. In a model of over 2 GB they follow the flatbuffer."""
        if (start := operator.LargeCustomOptionsOffset()) > 1:
            return memoryview(self._data)[start : start + operator.LargeCustomOptionsSize()]
        return operator.CustomOptionsAsNumpy() if operator.CustomOptionsLength() else b""

    def case_branches(self, operator: Any) -> list[int]:
        """The subgraphs of a STABLEHLO_CASE. Its options have the layout of a vector of integers."""
        if (table := operator.BuiltinOptions2()) is None:
            return []
        branches = tflite.Int32Vector()
        branches.Init(table.Bytes, table.Pos)
        return self.numbers(branches, "Values")

    @staticmethod
    def storage_of(table: Any) -> tuple[int, int]:
        """A tensor's buffer, and its buffer in another file. 0 is none."""
        return table.Buffer(), table._tab.GetSlot(_EXTERNAL_BUFFER, 0, Uint32Flags)

    def _option(self, options: Any, field: str) -> Any:
        if hasattr(options, f"{field}Length"):
            return self.numbers(options, field)
        value = getattr(options, field)()
        return self.text(value) if isinstance(value, bytes | None) else int(value) if isinstance(value, bool) else value

    def _extent(self, buffer: Any) -> Any:
        """A view of its bytes, which reads none of them."""
        if buffer.Offset() > 1:
            start, size = buffer.Offset(), buffer.Size()
        else:
            size = buffer.DataLength()
            start = buffer._tab.Vector(buffer._tab.Offset(4)) if size else 0
        if start + size > len(self._data):
            raise DamagedError("a weight lies past its end")
        return memoryview(self._data)[start : start + size]

    def tensor(self, table: Any, subgraph: Any) -> Tensor:
        """`declared_shape` has None for each open axis of the signature."""
        shape, signature = self.numbers(table, "Shape"), self.numbers(table, "ShapeSignature")
        check_limit(max(len(shape), len(signature)), MAX_RANK, "axes in a tensor")
        dtype = DTYPES_BY_CODE[table.Type()] if 0 <= table.Type() < len(DTYPES_BY_CODE) else None
        tensor = Tensor(
            self.text(table.Name()), dtype, tuple(size if size >= 0 else None for size in signature or shape)
        )
        data = self.buffers[table.Buffer()] if table.Buffer() else b""
        scale_bytes = self._quantization(table.Quantization(), tensor, subgraph)
        if not (len(data) or table.IsVariable() or self.storage_of(table)[1]):
            return tensor
        self.counted_buffers.add(table.Buffer())
        if min(shape, default=0) < 0:
            raise DamagedError(f"the stored tensor {tensor.name!r} has a negative size")
        tensor.is_stored, tensor.declared_shape = True, tuple(shape)
        dense_bytes = bytes_for(dtype, prod(shape))
        if table.IsVariable():
            tensor.declared_role = "buffer"
        elif (sparsity := table.Sparsity()) is not None:
            tensor.stored_bytes = len(data) + scale_bytes + self._index_bytes(sparsity)
        elif dense_bytes is None:
            tensor.stored_bytes = len(data)
        elif 0 < len(data) < dense_bytes and self.is_compressed:
            tensor.stored_bytes = len(data) + scale_bytes
        elif 0 < len(data) < dense_bytes:
            raise DamagedError(f"tensor {tensor.name!r} has {len(data):,} of its {dense_bytes:,} bytes")
        elif scale_bytes:
            tensor.stored_bytes = dense_bytes + scale_bytes
        elif len(data) and not tensor.metadata and is_worth_keeping(dtype, prod(shape)):
            tensor.value = bytes(data[:dense_bytes])
        return tensor

    def _quantization(self, table: Any, tensor: Tensor, subgraph: Any) -> int:
        """Notes it in the tensor's metadata. Returns the bytes of a weight's scales and zero points."""
        if table is not None and table.DetailsType() == _BLOCKWISE:
            tensor.metadata = {"quantization": {"blockwise": True}}
            return self._block_scale_bytes(table.Details(), subgraph)
        self.has_unread_scales |= table is not None and table.DetailsType() != 0
        count = 0 if table is None else table.ScaleLength()
        if not count:
            return 0
        zero_points = table.ZeroPointAsNumpy() if table.ZeroPointLength() else np.zeros(1, int)
        self._spend(len(zero_points) // _ITEMS_PER_TABLE)
        described = {"axis": table.QuantizedDimension(), "channels": len(table.ScaleAsNumpy())}
        if count == 1:
            described = {"scale": table.Scale(0), "zero_point": int(zero_points[0])}
        tensor.metadata = {"quantization": described}
        # A bias's scale is the product of two others, and zero points of 0 are never applied.
        is_narrow = tensor.dtype is not None and (DTYPES[tensor.dtype].block_bits or 0) <= 16
        if not is_narrow:
            return 0
        return 4 * count + (zero_points.nbytes if zero_points.any() else 0)

    def _block_scale_bytes(self, details: Any, subgraph: Any) -> int:
        """The first two fields number the tensors of the scales and the zero points, which no operator lists."""
        if details is None:
            raise DamagedError("a weight is quantised in blocks, and has no scales")
        total = 0
        # A field that is left out is 0, and -1 stands for no tensor.
        for number in {details.GetSlot(slot, 0, Int32Flags) for slot in (4, 6)} - {-1}:
            if not 0 <= number < subgraph.TensorsLength():
                raise DamagedError(f"it has no tensor {number} to hold a weight's scales")
            total += len(self.buffers[buffer := subgraph.Tensors(number).Buffer()])
            self.counted_buffers.add(buffer)
        return total

    def _index_bytes(self, sparsity: Any) -> int:
        total = 0
        for axis in self.tables(sparsity, "DimMetadata"):
            for part in ("ArraySegments", "ArrayIndices"):
                if (table := getattr(axis, part)()) is not None:
                    # The three kinds of vector have one layout.
                    vector = tflite.Uint8Vector()
                    vector.Init(table.Bytes, table.Pos)
                    total += vector.ValuesLength() * _INDEX_BYTES[getattr(axis, f"{part}Type")()]
        return total
