"""Writes small TFLite files with the schema's own builder functions."""

import flatbuffers
import numpy as np
import tflite

from graphstore.formats.tflite.flatbuffer import DTYPES_BY_CODE


class Subgraph:
    def __init__(self):
        self.tensors, self.operators, self.inputs, self.outputs = [], [], [], []

    def tensor(self, shape=(), dtype="float32", data=None, **fields):
        """-1 in `shape` is an open axis. `fields` are the schema's."""
        self.tensors.append((list(shape), dtype, data, fields))
        return len(self.tensors) - 1

    def input(self, *shape, dtype="float32", **fields):
        self.inputs.append(self.tensor(shape, dtype, **fields))
        return self.inputs[-1]

    def constant(self, values, dtype="int32", **fields):
        array = np.asarray(values, dtype)
        return self.tensor(array.shape, dtype, array.tobytes(), **fields)

    def weight(self, *shape, dtype="float32", **fields):
        # Each has other values, so that it gets a buffer of its own.
        return self.constant(np.full(shape, len(self.tensors) + 1), dtype, **fields)

    def op(self, name, *inputs, options=None, results=("float32",), custom=None, **fields):
        """`results` are dtypes. The last operator's are the subgraph's outputs."""
        self.outputs = [self.tensor(dtype=dtype) for dtype in results]
        self.operators.append((name, list(inputs), self.outputs, options, fields, custom))
        return self.outputs[0] if len(results) == 1 else self.outputs


def _offset(builder, value):
    match value:
        case str():
            return builder.CreateString(value)
        case bytes():
            return builder.CreateByteVector(value)
        case np.ndarray():
            return builder.CreateNumpyVector(value)
        case ("numbers", list(fields)):  # a table of integers, for one that is newer than the tflite package
            builder.StartObject(len(fields))
            for slot, number in enumerate(fields):
                builder.PrependInt32Slot(slot, number, 0)
            return builder.EndObject()
        case (str(kind), dict(fields)):
            return _table(builder, kind, **fields)
        case [tuple(), *_]:
            members = [_offset(builder, member) for member in value]
            builder.StartVector(4, len(members), 4)
            for member in reversed(members):
                builder.PrependUOffsetTRelative(member)
            return builder.EndVector()
        case list():
            return _offset(builder, np.array(value, np.int32))
    return value


def _table(builder, kind, /, **fields):
    values = {name: _offset(builder, value) for name, value in fields.items() if value is not None}
    getattr(tflite, f"{kind}Start")(builder)
    # The schema's eleventh field of a tensor is newer than the tflite package.
    if external := values.pop("ExternalBuffer", None):
        builder.current_vtable += [0] * (11 - len(builder.current_vtable))
        builder.PrependUint32Slot(10, external, 0)
    for name, value in values.items():
        getattr(tflite, f"{kind}Add{name}")(builder, value)
    return getattr(tflite, f"{kind}End")(builder)


def _code(name):
    if name == "STABLEHLO_CASE":
        return "OperatorCode", {"BuiltinCode": 209, "DeprecatedBuiltinCode": 127}
    number = getattr(tflite.BuiltinOperator, name, tflite.BuiltinOperator.CUSTOM)
    custom = None if hasattr(tflite.BuiltinOperator, name) else name
    return "OperatorCode", {"BuiltinCode": number, "DeprecatedBuiltinCode": min(number, 127), "CustomCode": custom}


def tflite_bytes(*subgraphs, signatures=(), metadata=None, more_buffers=()):
    builder = flatbuffers.Builder()
    names = list(dict.fromkeys(operator[0] for graph in subgraphs for operator in graph.operators))
    buffers = list(dict.fromkeys([None, *(data for graph in subgraphs for _, _, data, _ in graph.tensors)]))
    buffers += [*(metadata or {}).values(), *more_buffers]

    def tensor(number, shape, dtype, data, fields):
        code = tflite.TensorType.RESOURCE if dtype == "resource" else DTYPES_BY_CODE.index(dtype)
        signature = shape if -1 in shape else None
        known = {"Shape": list(map(abs, shape)), "ShapeSignature": signature, "Type": code, "Name": f"t{number}"}
        return "Tensor", known | {"Buffer": buffers.index(data)} | fields

    def operator(name, inputs, outputs, options, fields, custom):
        known = {"OpcodeIndex": names.index(name), "Inputs": inputs, "Outputs": outputs, "CustomOptions": custom}
        if name == "STABLEHLO_CASE":
            known |= {"BuiltinOptions2Type": 23, "BuiltinOptions2": ("Int32Vector", {"Values": fields["branches"]})}
        elif options:
            options += "Options"
            union = "BuiltinOptions" if hasattr(tflite.BuiltinOptions, options) else "BuiltinOptions2"
            known |= {f"{union}Type": getattr(getattr(tflite, union), options), union: (options, fields)}
        return "Operator", known

    def subgraph(graph):
        tensors = [tensor(number, *entry) for number, entry in enumerate(graph.tensors)]
        operators = [operator(*entry) for entry in graph.operators]
        return "SubGraph", {
            "Tensors": tensors,
            "Operators": operators,
            "Inputs": graph.inputs,
            "Outputs": graph.outputs,
        }

    model = _table(
        builder,
        "Model",
        Version=3,
        OperatorCodes=list(map(_code, names)),
        Subgraphs=list(map(subgraph, subgraphs)),
        Buffers=[("Buffer", {"Data": data}) for data in buffers],
        SignatureDefs=[("SignatureDef", {"SignatureKey": key, "SubgraphIndex": i}) for i, key in enumerate(signatures)],
        Metadata=[("Metadata", {"Name": n, "Buffer": buffers.index(data)}) for n, data in (metadata or {}).items()],
    )
    builder.Finish(model, b"TFL3")
    return bytes(builder.Output())
