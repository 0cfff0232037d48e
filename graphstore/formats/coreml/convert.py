"""A Core ML program as a Graph. A constant becomes a tensor only if an operator takes it as data."""

import struct
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from graphstore.errors import some_names
from graphstore.formats.assembly import Assembler, DamagedError, Mapped, packed_value
from graphstore.formats.coreml.operators import Call, mapped
from graphstore.formats.coreml.schema import DTYPES, ONE_BIT
from graphstore.formats.source import Source
from graphstore.formats.weights import note_missing_data
from graphstore.ir.dtypes import INDEX_DTYPES, NUMPY_DTYPES, is_worth_keeping
from graphstore.ir.graph import Body, Graph
from graphstore.ops.compiled import DECOMPRESS

_LISTS = ("floats", "ints", "bools", "strings", "longs", "doubles")
_MAX_SETTINGS = 1024
# A blob's header has a mark and its type, then the size and the place of its data.
_BLOB_HEADER = struct.Struct("<8xQQ")


def convert_model(model: Any, source: Source, specification_bytes: int) -> Graph:
    functions = {entry.key: entry.value for entry in model.program.functions}
    name = next((each for each in (model.description.default_function, "main", *functions) if each in functions), "")
    function = functions[name]
    notes = {entry.key: entry.value for entry in model.description.metadata.entries}
    release = notes.get("com.github.apple.coremltools.version")
    graph = Graph(name, "coreml", producer=release and f"coremltools {release}")
    graph.metadata["coreml"] = {"specification_version": model.version, "opset": function.opset}
    converter = _Converter(graph, source)
    arguments = list(map(converter.define, function.inputs))
    graph.inputs = [tensor_id for tensor_id in arguments if not graph.tensors[tensor_id].is_stored]
    graph.outputs = converter.run({entry.key: entry.value for entry in function.blocks}[function.opset])
    described = [each.inputs for each in model.description.functions if each.name == name]
    _note_default_sizes(graph, described[0] if described else model.description.inputs)
    if len(functions) > 1:
        others = some_names(sorted(functions.keys() - {name}))
        graph.assumptions.append(f"The totals are for its default function, {name}, and leave out {others}.")
    if None not in (sizes := converter.file_sizes()).values():
        graph.metadata["file_bytes"] = specification_bytes + sum(filter(None, sizes.values()))
        note_missing_data(graph, sum(max(converter.ends[file] - (size or 0), 0) for file, size in sizes.items()))
    return graph


def _note_default_sizes(graph: Graph, features: Any) -> None:
    """An input with a flexible shape has a default one."""
    types = {feature.name: feature.type for feature in features}
    for tensor in (graph.tensors[tensor_id] for tensor_id in graph.inputs):
        if (stated := types.get(tensor.name)) is not None:
            default = list(stated.array.shape) or [1, 0, stated.image.height, stated.image.width]
            for axis, (size, dim) in enumerate(zip(default, tensor.declared_shape or ())):
                if dim is None and size > 0:
                    graph.example_dims[f"{tensor.name}[{axis}]"] = size


def _type_of(stated: Any) -> tuple[str | None, list[int | None] | None]:
    if not stated.HasField("tensor"):
        return None, None
    sizes = [each.constant.size if each.HasField("constant") else None for each in stated.tensor.dimensions]
    return DTYPES.get(stated.tensor.dtype), sizes if stated.tensor.rank >= 0 else None


@dataclass(slots=True)
class _Constant:
    converter: "_Converter"
    name: str
    value: Any
    tensor_id: int | None = None

    def settings(self) -> list[Any] | None:
        """Its numbers or texts, if they are few."""
        dtype, shape = _type_of(self.value.type)
        if shape is None or prod(size or 0 for size in shape) > _MAX_SETTINGS:
            return None
        stated = self.value.immediate.tensor
        if kind := next((kind for kind in _LISTS if stated.HasField(kind)), None):
            return getattr(stated, kind).values[:_MAX_SETTINGS]
        if dtype not in NUMPY_DTYPES or self.value.type.tensor.dtype == ONE_BIT:
            return None
        if self.value.HasField("blob"):
            data = self.converter.blob(self.value.blob, 8 * _MAX_SETTINGS) if dtype in INDEX_DTYPES else None
            return None if data is None else np.frombuffer(data, dtype).tolist()
        return np.frombuffer(stated.raw.values[: 8 * _MAX_SETTINGS], dtype).tolist()

    def tensor(self) -> int:
        if self.tensor_id is None:
            self.tensor_id = self.converter.store(self)
        return self.tensor_id


class _Converter:
    def __init__(self, graph: Graph, source: Source) -> None:
        self.graph, self.source, self.assembler = graph, source, Assembler(graph, "coreml")
        self.values: dict[str, int | _Constant] = {}
        # For each weights file, the end of the last blob that is used.
        self.ends: dict[str, int] = {}
        self.blobs: dict[tuple[str, int], int] = {}
        # For a decompressed tensor: the stored ones that it is made of.
        self.parts: dict[int | None, list[int]] = {}

    def side_file(self, name: str) -> Source | None:
        return self.source.beside(name.removeprefix("@model_path/"))

    def file_sizes(self) -> dict[str, int | None]:
        sizes: dict[str, int | None] = dict.fromkeys(self.ends)
        for name in sizes:
            if file := self.side_file(name):
                with file.open() as stream:
                    sizes[name] = stream.seek(0, 2)
        return sizes

    def blob(self, blob: Any, most_bytes: int) -> bytes | None:
        if not (file := self.side_file(blob.file)):
            return None
        with file.open() as stream:
            end = stream.seek(0, 2)
            if blob.offset + _BLOB_HEADER.size > end:
                return None
            stream.seek(blob.offset)
            size, start = _BLOB_HEADER.unpack(stream.read(_BLOB_HEADER.size))
            stream.seek(min(start, end))
            return stream.read(size) if size <= most_bytes else None

    def define(self, named: Any) -> int:
        """A state lasts from call to call."""
        if named.type.HasField("state"):
            dtype, shape = _type_of(named.type.state.wrapped)
            tensor_id = self.assembler.tensor(named.name, dtype, shape, is_stored=True, declared_role="buffer")
        else:
            tensor_id = self.assembler.tensor(named.name, *_type_of(named.type))
        self.values[named.name] = tensor_id
        return tensor_id

    def store(self, constant: _Constant) -> int:
        value, place = constant.value, (constant.value.blob.file, constant.value.blob.offset)
        if place in self.blobs:
            return self.blobs[place]
        tensor_id = self.assembler.tensor(constant.name, *_type_of(value.type), is_stored=True)
        tensor, sizes = self.graph.tensors[tensor_id], self.assembler.sizes(tensor_id)
        if value.type.tensor.dtype == ONE_BIT:
            tensor.stored_bytes = -(-prod(sizes) // 8)
        elif tensor.dtype == "string":
            tensor.stored_bytes = sum(map(len, value.immediate.tensor.strings.values))
        elif is_worth_keeping(tensor.dtype, prod(sizes)) and (settings := constant.settings()) is not None:
            tensor.value = packed_value(settings, tensor.dtype, sizes)
        if value.HasField("blob"):
            self.blobs[place] = tensor_id
            self.ends[place[0]] = max(self.ends.get(place[0], 0), place[1] + self.assembler.bytes(tensor_id))
        return tensor_id

    def tensor(self, value: int | _Constant) -> int:
        return value if isinstance(value, int) else value.tensor()

    def run(self, block: Any) -> list[int]:
        for operation in block.operations:
            attributes = {entry.key: entry.value for entry in operation.attributes}
            if operation.type == "const":
                name = operation.outputs[0].name
                self.values[name] = _Constant(self, name, attributes["val"])
            else:
                self.add(operation, attributes)
        return [self.tensor(self.values[name]) for name in block.outputs]

    def add(self, operation: Any, attributes: dict[str, Any]) -> None:
        name = operation.outputs[0].name if operation.outputs else f"{operation.type}_{len(self.graph.nodes)}"
        operands: dict[str, list[Any]] = {}
        if operation.type.startswith("constexpr_"):  # before iOS 18, these have their operands as attributes
            operands = {k: [_Constant(self, f"{name}_{k}", v)] for k, v in attributes.items() if k != "name"}
        for entry in operation.inputs:
            operands[entry.key] = [
                self.values[each.name] if each.name else _Constant(self, f"{name}_{entry.key}", each.value)
                for each in entry.value.bindings
            ]
        if operation.blocks:
            return self.add_control_flow(name, operation, operands)
        outputs: list[int | None] = list(map(self.define, operation.outputs))
        found = mapped(Call(self.assembler, operation.type, operands, outputs))
        if found.costed_as == DECOMPRESS:
            self.note_parts(found, outputs)
        return self.assembler.add(name, operation.type, found, outputs)

    def note_parts(self, found: Mapped, outputs: list[int | None]) -> None:
        """Only the first operand holds parameters. A palette or a scale may itself be compressed."""
        data, *others = (self.parts.get(t, [t]) for t in found.inputs if t is not None)
        self.parts[outputs[0]] = data
        for tensor in (self.graph.tensors[t] for part in others for t in part):
            tensor.declared_role = "quantization" if tensor.is_stored else None

    def add_control_flow(self, name: str, operation: Any, operands: dict[str, list[Any]]) -> None:
        operator, branches = {
            "cond": ("If", ("then_branch", "else_branch")),
            "while_loop": ("tflite::WHILE", ("cond", "body")),
        }.get(operation.type, ("", ()))
        if len(branches) != len(operation.blocks):
            raise DamagedError(f"the {operation.type} {name!r} has {len(operation.blocks)} blocks")
        inputs, bodies = [self.tensor(value) for values in operands.values() for value in values], {}
        for branch, block in zip(branches, operation.blocks):
            with self.assembler.body() as members:
                formals = tuple(map(self.define, block.inputs))
                bodies[branch] = Body(formals, tuple(self.run(block))), members
        outputs = list(map(self.define, operation.outputs))
        self.assembler.add_owner(name, operation.type, Mapped(operator, inputs), outputs, bodies)
