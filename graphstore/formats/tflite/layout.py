"""A TFLite file's own tables of tensors and operators, which decide what an interpreter allocates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tflite

from graphstore.analysis.program import Operator, Program, ProgramTensor, Storage, Subgraph
from graphstore.formats.tflite.flatbuffer import DTYPES_BY_CODE, DamagedError, Flatbuffer
from graphstore.formats.tflite.operators import custom_options
from graphstore.limits import MAX_RANK, check_limit

# The options that an allocation depends on, for the operators that have some.
_OPTIONS = {
    "BATCH_MATMUL": ("adj_x", "adj_y"),
    "SVDF": ("rank",),
    "VAR_HANDLE": ("container", "shared_name"),
    "CALL_ONCE": ("init_subgraph_index",),
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
    "TFLite_Detection_PostProcess": ("max_detections", "num_classes"),
}
_OFFLINE_PLAN = b"OfflineMemoryAllocation"


def program_of(file: Flatbuffer, op_types: Sequence[str], tensor_ids: Mapping[int, Mapping[int, int]]) -> Program:
    """`tensor_ids` has the graph's id for a tensor, by its subgraph and its number there."""
    offsets, program = iter(_offline_offsets(file)), []
    for index, subgraph in enumerate(file.tables(file.model, "Subgraphs")):
        ids = tensor_ids.get(index, {})
        tables = enumerate(file.tables(subgraph, "Tensors"))
        tensors = [_tensor(file, table, ids.get(number), next(offsets, -1)) for number, table in tables]
        operators = [_operator(file, table, op_types) for table in file.tables(subgraph, "Operators")]
        ends = file.numbers(subgraph, "Inputs"), file.numbers(subgraph, "Outputs")
        for numbers in (*ends, *(operator.inputs + operator.outputs for operator in operators)):
            if not all(-1 <= number < len(tensors) for number in numbers):
                raise DamagedError(f"subgraph {index} names a tensor that it does not have")
        program.append(Subgraph(tensors, operators, *ends))
    return program


def _offline_offsets(file: Flatbuffer) -> list[int]:
    """One for each tensor of each subgraph, or -1. Vela writes them, after a version and two counts."""
    for entry in file.tables(file.model, "Metadata"):
        if entry.Name() == _OFFLINE_PLAN and entry.Buffer() < len(file.buffers):
            data = file.buffers[entry.Buffer()]
            return np.frombuffer(data, "<i4", len(data) // 4)[3:].tolist()
    return []


def _tensor(file: Flatbuffer, table: Any, tensor_id: int | None, offset: int) -> ProgramTensor:
    code, buffer, quantization = table.Type(), table.Buffer(), table.Quantization()
    storage: Storage = "arena"
    if code == tflite.TensorType.RESOURCE:
        storage = "handle"
    elif table.IsVariable():
        storage = "variable"
    elif 0 < buffer < len(file.buffers) and len(file.buffers[buffer]):
        storage = "file"
    dtype = DTYPES_BY_CODE[code] if 0 <= code < len(DTYPES_BY_CODE) else None
    check_limit(table.ShapeLength(), MAX_RANK, "axes in a tensor")
    scales = quantization.ScaleLength() if quantization else 0
    return ProgramTensor(
        tensor_id, dtype, file.numbers(table, "Shape"), storage, scales, offset if offset >= 0 else None
    )


def _operator(file: Flatbuffer, table: Any, op_types: Sequence[str]) -> Operator:
    if table.OpcodeIndex() >= len(op_types):
        raise DamagedError(f"it has no operator code {table.OpcodeIndex()}")
    name, kept = op_types[table.OpcodeIndex()], {}
    if name in _OPTIONS:
        custom = file.numbers(table, "CustomOptions")
        options = custom_options(name, bytes(custom)) if custom else file.options(table)
        kept = {key: options[key] for key in _OPTIONS[name] if key in options}
    return Operator(name, file.numbers(table, "Inputs"), file.numbers(table, "Outputs"), kept)
