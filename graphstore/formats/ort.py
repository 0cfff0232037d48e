"""ONNX Runtime's own format: an ONNX model as a flatbuffer. It is put back into a ModelProto, without its weights.

Fields go by their places in the tables of `ort.fbs`.
"""

import struct
from collections.abc import Iterator
from math import prod
from typing import Any, BinaryIO

import onnx

from graphstore.formats.assembly import DamagedError, refusing_damage
from graphstore.formats.onnx.convert import convert_model
from graphstore.formats.source import ReadOptions, Source
from graphstore.ir.dtypes import DTYPE_OF_CODE, is_worth_keeping
from graphstore.ir.graph import Graph
from graphstore.limits import MAX_NESTING, MAX_NODES, MAX_RANK, check_limit

# Tables may be shared, so a small file can stand for a huge graph. A real one has fewer items than bytes.
_SPARE_ITEMS = 50_000
_TENSOR_TYPE, _SEQUENCE_TYPE = 1, 2
_FIXED_SIZE, _NAMED_SIZE = 1, 2


class _File:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.size = stream, stream.seek(0, 2)
        self._items_left = min(self.size + _SPARE_ITEMS, 64 * MAX_NODES)

    def unpack(self, form: str, place: int, count: int = 1) -> tuple[Any, ...]:
        length = count * struct.calcsize(form)
        if place < 0 or place + length > self.size:
            raise DamagedError("an offset in it leads past its end")
        self._stream.seek(place)
        return struct.unpack(f"<{count}{form}", self._stream.read(length))

    def follow(self, place: int) -> int:
        return place + self.unpack("I", place)[0]

    def spend(self, items: int) -> None:
        self._items_left -= items
        if self._items_left < 0:
            raise DamagedError("it lists more than it has room for")

    def text(self, place: int) -> bytes:
        (length,) = self.unpack("I", place)
        self.spend(length // 16)
        return self.unpack("s", place + 4, length)[0]


class _Table:
    """One that is left out has every field at its default."""

    def __init__(self, file: _File, place: int | None) -> None:
        self._file, self._place, self._offsets = file, place or 0, ()
        if place is not None:
            file.spend(1)
            start = place - file.unpack("i", place)[0]
            self._offsets = file.unpack("H", start + 4, min(max(file.unpack("H", start)[0] // 2 - 2, 0), 16))

    def has(self, slot: int) -> bool:
        return slot < len(self._offsets) and self._offsets[slot] != 0

    def _target(self, slot: int) -> int:
        return self._file.follow(self._place + self._offsets[slot])

    def number(self, slot: int, form: str) -> Any:
        return self._file.unpack(form, self._place + self._offsets[slot])[0] if self.has(slot) else 0

    def data(self, slot: int) -> bytes:
        return self._file.text(self._target(slot)) if self.has(slot) else b""

    def text(self, slot: int) -> str:
        return self.data(slot).decode(errors="replace")

    def table(self, slot: int) -> "_Table":
        return _Table(self._file, self._target(slot) if self.has(slot) else None)

    def length(self, slot: int) -> int:
        return self._file.unpack("I", self._target(slot))[0] if self.has(slot) else 0

    def numbers(self, slot: int, form: str) -> tuple[Any, ...]:
        self._file.spend(count := self.length(slot))
        return self._file.unpack(form, self._target(slot) + 4, count) if count else ()

    def _members(self, slot: int) -> Iterator[int]:
        offsets = self.numbers(slot, "I")
        first = self._target(slot) + 4 if offsets else 0
        return (first + 4 * index + offset for index, offset in enumerate(offsets))

    def tables(self, slot: int) -> Iterator["_Table"]:
        return (_Table(self._file, place) for place in self._members(slot))

    def strings(self, slot: int) -> list[bytes]:
        return list(map(self._file.text, self._members(slot)))

    def texts(self, slot: int) -> list[str]:
        return [each.decode(errors="replace") for each in self.strings(slot)]


def read(source: Source, options: ReadOptions) -> Graph:
    model = onnx.ModelProto()
    with refusing_damage(".ort file"), source.open() as stream:
        file = _File(stream)
        if file.unpack("s", 4, 4) != (b"ORTM",):
            raise DamagedError("it does not begin as one")
        stated = _Table(file, file.follow(0)).table(1)
        model.ir_version = stated.number(0, "q")
        model.producer_name, model.producer_version = stated.text(2), stated.text(3)
        for opset in stated.tables(1):
            model.opset_import.add(domain=opset.text(0), version=opset.number(1, "q"))
        for entry in stated.tables(9):
            model.metadata_props.add(key=entry.text(0), value=entry.text(1))
        _fill_graph(model.graph, stated.table(7), depth=0)
    graph = convert_model(model, source)
    graph.format, graph.metadata["file_bytes"] = "ort", file.size
    return graph


def _fill_graph(graph: onnx.GraphProto, table: _Table, depth: int) -> None:
    check_limit(depth, MAX_NESTING, "levels of nested subgraphs")
    check_limit(table.length(2), MAX_NODES, "nodes")
    for tensor in table.tables(0):
        _fill_tensor(graph.initializer.add(), tensor)
    for sparse in table.tables(7):
        proto = graph.sparse_initializer.add(dims=sparse.numbers(2, "q"))
        _fill_tensor(proto.values, sparse.table(0))
        _fill_tensor(proto.indices, sparse.table(1))
    types = {value.text(0): value.table(2) for value in table.tables(1)}
    for stated in table.tables(2):
        node = graph.node.add(name=stated.text(0), domain=stated.text(2), op_type=stated.text(5))
        node.input.extend(stated.texts(8))
        node.output.extend(stated.texts(9))
        for attribute in stated.tables(10):
            _fill_attribute(node.attribute.add(), attribute, depth)
    computed = [name for node in graph.node for name in node.output if name]
    for infos, names in ((graph.input, table.texts(5)), (graph.output, table.texts(6)), (graph.value_info, computed)):
        for name in names:
            info = infos.add(name=name)
            if name in types:
                _fill_type(info.type, types[name])


def _fill_tensor(proto: onnx.TensorProto, table: _Table) -> None:
    check_limit(table.length(2), MAX_RANK, "axes in a tensor")
    proto.name, proto.data_type = table.text(0), table.number(3, "i")
    proto.dims.extend(table.numbers(2, "q"))
    proto.string_data.extend(table.strings(5))
    if is_worth_keeping(DTYPE_OF_CODE.get(proto.data_type), prod(proto.dims)):
        proto.raw_data = table.data(4)


def _fill_type(proto: onnx.TypeProto, table: _Table) -> None:
    if table.number(1, "B") == _SEQUENCE_TYPE:
        proto.sequence_type.elem_type.tensor_type.elem_type = table.table(2).table(0).table(2).number(0, "i")
    elif table.number(1, "B") == _TENSOR_TYPE:
        stated = table.table(2)
        proto.tensor_type.elem_type = stated.number(0, "i")
        if stated.has(1):
            proto.tensor_type.shape.SetInParent()
        check_limit(stated.table(1).length(0), MAX_RANK, "axes in a tensor")
        for size in (axis.table(0) for axis in stated.table(1).tables(0)):
            dim = proto.tensor_type.shape.dim.add()
            if size.number(0, "b") == _FIXED_SIZE:
                dim.dim_value = size.number(1, "q")
            elif size.number(0, "b") == _NAMED_SIZE:
                dim.dim_param = size.text(2)


def _fill_attribute(proto: onnx.AttributeProto, table: _Table, depth: int) -> None:
    """Its types are numbered as ONNX's are."""
    proto.name, proto.type = table.text(0), table.number(2, "i")
    proto.f, proto.i, proto.s = table.number(3, "f"), table.number(4, "q"), table.data(5)
    proto.floats.extend(table.numbers(8, "f"))
    proto.ints.extend(table.numbers(9, "q"))
    proto.strings.extend(table.strings(10))
    if table.has(6):
        _fill_tensor(proto.t, table.table(6))
    if table.has(7):
        _fill_graph(proto.g, table.table(7), depth + 1)
    for tensor in table.tables(11):
        _fill_tensor(proto.tensors.add(), tensor)
