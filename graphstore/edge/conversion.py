"""The program that TFLite Micro would run for a model: its file's own, or one made as a converter would make it."""

from graphstore.analysis.program import Operator, Program, ProgramTensor, Storage, Subgraph
from graphstore.analysis.results import Analysis
from graphstore.edge.kernels import Kernel, Kernels
from graphstore.edge.micro_kernels import UnknownArenaError
from graphstore.ops.signatures import canonical_attributes

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
# A converter writes these in the types that TFLite computes in.
_CONVERTED_DTYPES = {"uint8": "int8", "int64": "int32"}


def at_costed_sizes(program: Program, analysis: Analysis) -> Program:
    """The interpreter takes a file's shapes as they are. For other sizes, this is the file exported at those."""
    specs, main = analysis.shapes.specs, program[0]

    def is_resized(tensor: ProgramTensor) -> bool:
        shape = None if tensor.tensor_id is None else specs[tensor.tensor_id].shape
        return any(size not in (None, written) for size, written in zip(shape or (), tensor.shape))

    def resized(tensor: ProgramTensor) -> ProgramTensor:
        if tensor.tensor_id is None or tensor.storage != "arena":
            return tensor
        return tensor._replace(shape=_shape_of(analysis, tensor.tensor_id), offset=None)

    if not any(is_resized(main.tensors[number]) for number in main.inputs):
        return program
    if analysis.shapes.failures:
        raise UnknownArenaError(next(iter(analysis.shapes.failures.values())))
    return [subgraph._replace(tensors=list(map(resized, subgraph.tensors))) for subgraph in program]


def _shape_of(analysis: Analysis, tensor_id: int) -> list[int]:
    spec = analysis.shapes.specs[tensor_id]
    if spec.shape is None or spec.bytes is None:
        name = analysis.graph.tensors[tensor_id].name
        raise UnknownArenaError(analysis.shapes.reasons.get(tensor_id, f"the size of {name!r} is not known"))
    return [size for size in spec.shape if size is not None]


def converted(analysis: Analysis) -> Program:
    if analysis.shapes.failures:
        raise UnknownArenaError(next(iter(analysis.shapes.failures.values())))
    return [_Converter(analysis).subgraph()]


class _Converter:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.graph, self.kernels = analysis, analysis.graph, Kernels(analysis)
        self.tensors: list[ProgramTensor] = []
        self.numbers: dict[int, int] = {}

    def subgraph(self) -> Subgraph:
        inputs = list(map(self.number, self.graph.inputs))
        operators = [operator for kernel in self.kernels.in_order if (operator := self.operator(kernel))]
        return Subgraph(self.tensors, operators, inputs, list(map(self.number, self.graph.outputs)))

    def number(self, tensor_id: int | None) -> int:
        if tensor_id is None:
            return -1
        if tensor_id not in self.numbers:
            self.numbers[tensor_id] = len(self.tensors)
            dtype = self.analysis.shapes.specs[tensor_id].dtype
            dtype, shape = _CONVERTED_DTYPES.get(dtype or "", dtype), _shape_of(self.analysis, tensor_id)
            scales = 1 if dtype in ("int4", "int8", "int16") else 0
            self.tensors.append(ProgramTensor(tensor_id, dtype, shape, self.storage(tensor_id), scales))
        return self.numbers[tensor_id]

    def storage(self, tensor_id: int) -> Storage:
        if self.graph.format in ("tflite", "coreml") and self.graph.tensors[tensor_id].declared_role == "buffer":
            return "variable"
        producer = self.analysis.topology.producers[tensor_id]
        if producer is not None and self.graph.nodes[producer].op_type == "VAR_HANDLE":
            return "handle"
        return "file" if tensor_id in self.kernels.folded else "arena"

    def operator(self, kernel: Kernel) -> Operator | None:
        node, op, name = self.graph.nodes[kernel.node_ids[0]], self.kernels.op_of(kernel), kernel.tflite_name
        if name is None or node.bodies or node.parent is not None:
            raise UnknownArenaError(f"{node.label} is not one TFLite operator. Convert the model, and plan that file")
        if node.domain != "tflite" and op in ("Identity", "Dropout"):
            self.numbers[kernel.outputs[0]] = self.number(kernel.inputs[0])
            return None
        inputs, outputs = list(map(self.number, kernel.inputs)), list(map(self.number, kernel.outputs))
        if node.domain != "tflite" and name in _WEIGHTED:
            inputs = [inputs[0], self.filters(kernel, inputs, self.tensors[outputs[0]])]
        flags = {"adj_x": node.attributes.get("transA"), "adj_y": node.attributes.get("transB")}
        return Operator(name, inputs[:1] if op == "Resize" else inputs, outputs, {**node.attributes, **flags})

    def filters(self, kernel: Kernel, inputs: list[int], output: ProgramTensor) -> int:
        """Weights with the output channels where TFLite has them, and a scale for each if the result is an integer."""
        weights = max((self.tensors[number] for number in inputs[1:] if number >= 0), key=lambda each: each.elements)
        attributes = canonical_attributes(self.analysis.shapes.ops[kernel.node_ids[0]])
        channels = attributes.get("out_channels") or attributes.get("n") or 1
        if output.scales and weights.dtype != "int4":
            weights = weights._replace(dtype="int8")
        shape = [channels, 1, weights.elements // channels]
        if kernel.tflite_name == "DEPTHWISE_CONV_2D":
            shape.reverse()
        self.tensors.append(weights._replace(shape=shape, scales=channels if output.scales else 0))
        return len(self.tensors) - 1
