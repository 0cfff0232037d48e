"""An OpenVINO network as a Graph. Parameters, constants and results become tensors, and the other layers nodes."""

import re
from graphlib import CycleError, TopologicalSorter
from math import prod
from typing import Any, BinaryIO

from graphstore.formats.assembly import Assembler, DamagedError, Mapped
from graphstore.formats.onnx.modules import module_of
from graphstore.formats.openvino.document import Layer, Network, dtype_of
from graphstore.formats.openvino.operators import Call, mapped
from graphstore.formats.weights import note_missing_data
from graphstore.ir.dtypes import INDEX_DTYPES, bytes_for, is_worth_keeping
from graphstore.ir.graph import Graph
from graphstore.ops.compiled import DECOMPRESS, FAKE_QUANTIZE

_TORCH_SCOPE = re.compile(r"__module\.([^/]+)/.*")
_WIDE_FLOATS = ("float64", "float32", "float16", "bfloat16")


def convert_network(network: Network, weights: BinaryIO | None) -> Graph:
    graph = Graph(network.name, "openvino", producer=network.producer)
    graph.metadata["openvino"] = {"ir_version": network.version}
    converter = _Converter(graph, network, weights)
    for layer in _in_order(network):
        converter.add(layer)
    if not graph.outputs:
        raise DamagedError("it has no Result layer")
    if weights:
        note_missing_data(graph, max(converter.weights_end - weights.seek(0, 2), 0))
    return graph


def _in_order(network: Network) -> list[Layer]:
    """OpenVINO writes each layer after those that feed it, but reads them in any order."""
    layers = {layer.id: layer for layer in network.layers}
    places = {layer_id: place for place, layer_id in enumerate(layers)}
    links = [(target, source) for (target, _), (source, _) in network.sources.items()]
    if len(layers) < len(network.layers) or not all(a in layers and b in layers for a, b in links):
        raise DamagedError("two layers have one id, or an edge leads to none")
    if all(places[source] < places[target] for target, source in links):
        return network.layers
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(layers, ()))
    for target, source in links:
        sorter.add(target, source)
    try:
        return [layers[layer_id] for layer_id in sorter.static_order()]
    except CycleError:
        raise DamagedError("its edges form a cycle") from None


class _Converter:
    def __init__(self, graph: Graph, network: Network, weights: BinaryIO | None) -> None:
        self.graph, self.network, self.weights = graph, network, weights
        self.assembler = Assembler(graph, "openvino")
        self.ids: dict[tuple[str, str], int] = {}
        self.used_ports = set(network.sources.values())
        # Equal constants are written once.
        self.constants: dict[tuple[Any, ...], int] = {}
        # For a constant and each conversion of it: the constant.
        self.origins: dict[int | None, int] = {}
        self.weights_end = 0

    def add(self, layer: Layer) -> None:
        inputs = [self.ids[self.network.sources[layer.id, port]] for port in layer.input_ports]
        if layer.type == "Result":
            self.graph.outputs.append(inputs[0])
        elif layer.type == "Const":
            self.ids[layer.id, layer.outputs[0].id] = self.constant(layer)
        elif layer.type == "Parameter":
            self.add_input(layer)
        else:
            self.add_node(layer, inputs + list(map(self.constant, layer.inner)))

    def add_input(self, layer: Layer) -> None:
        """The format names no axis. The open second axis of a matrix of integers is one of tokens."""
        (tensor_id,) = self.outputs(layer)
        self.graph.inputs.append(tensor_id)
        tensor = self.graph.tensors[tensor_id]
        if layer.attributes.get("shape") == ["..."]:
            tensor.declared_shape = None
        elif tensor.dtype in INDEX_DTYPES and tensor.declared_shape and tensor.declared_shape[1:] == (None,):
            tensor.declared_shape = (tensor.declared_shape[0], "seq")

    def outputs(self, layer: Layer) -> list[int]:
        """A pool's indices are made only if something reads them."""
        outputs = []
        for slot, port in enumerate(layer.outputs):
            if slot and layer.type.endswith("MaxPool") and (layer.id, port.id) not in self.used_ports:
                continue
            name = port.name or (f"{layer.name}:{slot}" if slot else layer.name)
            if layer.type == "Parameter" and name.isdecimal():
                name = layer.name
            self.ids[layer.id, port.id] = self.assembler.tensor(name, port.dtype, port.shape)
            outputs.append(self.ids[layer.id, port.id])
        return outputs

    def constant(self, layer: Layer) -> int:
        stated = layer.attributes
        offset, size, shape = int(str(stated["offset"])), int(str(stated["size"])), list(map(int, stated["shape"]))
        dtype = dtype_of(str(stated["element_type"]))
        key = (offset, size, dtype, *shape)
        if key not in self.constants:
            if not 0 <= min(offset, size) <= offset + size < 2**62:
                raise DamagedError(f"the constant {layer.name!r} has an impossible place")
            # A weight of one bit has no dtype of ours.
            tensor_id = self.assembler.tensor(layer.name, dtype or "uint8", shape, is_stored=True)
            tensor = self.graph.tensors[tensor_id]
            if size != bytes_for(tensor.dtype, prod(shape)):
                tensor.stored_bytes = size
            elif self.weights and is_worth_keeping(dtype, prod(shape)) and offset < self.weights.seek(0, 2):
                self.weights.seek(offset)
                tensor.value = data if len(data := self.weights.read(size)) == size else None
            self.constants[key] = self.origins[tensor_id] = tensor_id
            self.weights_end = max(self.weights_end, offset + size)
        return self.constants[key]

    def add_node(self, layer: Layer, inputs: list[int]) -> None:
        outputs = self.outputs(layer)
        call = Call(self.assembler, layer, inputs, outputs, self.origins)
        found = self.decompression(layer, inputs) or mapped(call)
        if found.costed_as in (DECOMPRESS, FAKE_QUANTIZE):
            for scale in (self.origins[t] for t in inputs[1:] if t in self.origins):
                self.graph.tensors[scale].declared_role = "quantization"
        if found.costed_as in ("Cast", DECOMPRESS) and inputs[0] in self.origins:
            self.origins[outputs[0]] = self.origins[inputs[0]]
        scope = _TORCH_SCOPE.fullmatch(layer.name)
        module = scope[1] if scope else module_of(layer.name, None)
        stated = found._replace(attributes={**layer.attributes, **found.attributes})
        self.assembler.add(layer.name, layer.type, stated, outputs, module)

    def decompression(self, layer: Layer, inputs: list[int]) -> Mapped | None:
        """A compressed weight is a Convert of narrow values, a Subtract of zero points and a Multiply by scales."""
        if layer.type not in ("Subtract", "Multiply") or len(inputs) != 2 or not self.origins.keys() >= set(inputs):
            return None
        if self.assembler.dtype(self.origins[inputs[0]]) in (*_WIDE_FLOATS, *INDEX_DTYPES):
            return None
        return Mapped(DECOMPRESS, inputs)
