"""A model as a TFLite interpreter walks it: subgraphs, each with its own table of tensors.

A graph inlines subgraphs, numbers tensors anew and drops those that nothing uses. An interpreter's memory depends on
all three, so the TFLite reader keeps the program in the graph's metadata.
"""

from hashlib import sha256
from math import prod
from typing import Any, Literal, NamedTuple

from graphstore.ir.dtypes import bytes_for
from graphstore.ir.graph import Graph, json_text

Storage = Literal["arena", "file", "variable", "handle"]


class ProgramTensor(NamedTuple):
    # In the graph, if it is there.
    tensor_id: int | None
    dtype: str | None
    shape: list[int]
    storage: Storage
    # How many quantisation scales it has.
    scales: int = 0
    # Where a compiler has placed it ahead of time.
    offset: int | None = None

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return bytes_for(self.dtype, self.elements) or 0


class Operator(NamedTuple):
    name: str
    # Places in the subgraph's tensors; -1 is an operand that is left out.
    inputs: list[int]
    outputs: list[int]
    options: dict[str, Any]


class Subgraph(NamedTuple):
    tensors: list[ProgramTensor]
    operators: list[Operator]
    inputs: list[int]
    outputs: list[int]


Program = list[Subgraph]


def keep_program(graph: Graph, program: Program) -> None:
    graph.metadata["tflite"]["layout"] = {"subgraphs": program, "digest": _digest(graph, program)}


def kept_program(graph: Graph) -> Program | None:
    """None if the graph has none, or if either has been changed since the file was read."""
    about = graph.metadata.get("tflite")
    layout = about.get("layout") if isinstance(about, dict) else None
    if graph.recipe or not isinstance(layout, dict) or layout.get("digest") != _digest(graph, layout.get("subgraphs")):
        return None
    return [
        Subgraph([ProgramTensor(*row) for row in tensors], [Operator(*row) for row in operators], inputs, outputs)
        for tensors, operators, inputs, outputs in layout["subgraphs"]
    ]


def _digest(graph: Graph, program: Any) -> str:
    wiring = [(node.op_type, node.inputs, node.outputs) for node in graph.nodes]
    return sha256(json_text([len(graph.tensors), wiring, program]).encode(errors="replace")).hexdigest()[:16]
