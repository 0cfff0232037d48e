"""What a TFLite file holds beyond its operators' inputs: compiled programs, and buffers that nothing reaches."""

from typing import Any

from graphstore.formats.tflite.flatbuffer import Flatbuffer
from graphstore.formats.weights import add_unused
from graphstore.ir.graph import Graph, Node, Tensor
from graphstore.ops.attribute_weights import MAX_SETTING_BYTES
from graphstore.ops.registry import RULES


def blob(name: str, size: int) -> Tensor:
    """Weights in a form that only their operator reads. Their bytes are known, and their number is not."""
    return Tensor(name, is_stored=True, declared_role="weight", stored_bytes=size)


def describe_opaque(graph: Graph, node: Node, embedded_bytes: int) -> None:
    """For a custom operator with no rule, such as a program that was compiled for an NPU."""
    for tensor in (graph.tensors[tensor_id] for tensor_id in node.inputs if tensor_id is not None):
        shape = tensor.declared_shape or ()
        is_bytes = tensor.dtype == "uint8" and len(shape) == 1 and not tensor.metadata
        if tensor.is_stored and tensor.declared_role is None and is_bytes and isinstance(shape[0], int):
            tensor.declared_role, tensor.stored_bytes = "weight", shape[0]
            tensor.dtype = tensor.declared_shape = tensor.value = None
    if embedded_bytes > MAX_SETTING_BYTES:
        node.inputs = (*node.inputs, graph.add_tensor(blob(f"{node.name}/program", embedded_bytes)))


def add_unreached(graph: Graph, file: Flatbuffer, subgraphs: list[Any], reached: set[int], setup: set[int]) -> None:
    """`setup` are the subgraphs that only give variables their first values, which the variables stand for."""
    named: dict[int, str] = {}
    counted = {0, *file.counted_buffers, *(entry.Buffer() for entry in file.tables(file.model, "Metadata"))}
    counted.update(file.numbers(file.model, "MetadataBuffer"))
    left = [number for number, data in enumerate(file.buffers) if len(data) and number not in counted]
    is_skipped = set()
    for index, subgraph in enumerate(subgraphs if left else ()):
        for table in file.tables(subgraph, "Tensors"):
            named.setdefault(table.Buffer(), file.text(table.Name()))
            if index in setup:
                counted.add(table.Buffer())
            elif index not in reached:
                is_skipped.add(table.Buffer())
    # An operator that is not known may call a subgraph that no other does.
    may_call = any(node.costed_as not in RULES for node in graph.nodes)
    idle = []
    for number in (number for number in left if number not in counted):
        name, size = named.get(number) or f"buffer_{number}", len(file.buffers[number])
        if file.is_compressed and number not in named:
            graph.add_tensor(Tensor(name, "uint8", (size,), True, "quantization"))  # the values that indices stand for
        elif size > MAX_SETTING_BYTES and may_call and number in is_skipped:
            graph.add_tensor(blob(name, size))
        elif size > MAX_SETTING_BYTES:
            idle.append(Tensor(name, "uint8", (size,), is_stored=True))
    add_unused(graph, idle)
