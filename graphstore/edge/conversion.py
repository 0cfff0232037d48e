"""The program that TFLite Micro would run for a model: its file's own, or one made as a converter would make it."""

from collections import defaultdict

from graphstore.analysis.program import Operator, Program, ProgramTensor, Storage, Subgraph
from graphstore.analysis.results import Analysis
from graphstore.edge.micro_kernels import UnknownArenaError
from graphstore.ir.graph import Node

# TFLite's operator for each shared one. Where a converter makes several, it is the one that needs the most.
_PAIRS = """
    Abs=ABS Add=ADD And=LOGICAL_AND ArgMax=ARG_MAX ArgMin=ARG_MIN AveragePool=AVERAGE_POOL_2D BatchNormalization=ADD
    BatchToSpace=BATCH_TO_SPACE_ND Cast=CAST Ceil=CEIL Clip=RELU6 Concat=CONCATENATION Conv=CONV_2D
    ConvTranspose=TRANSPOSE_CONV Cos=COS CumSum=CUMSUM DepthToSpace=DEPTH_TO_SPACE DequantizeLinear=DEQUANTIZE Div=DIV
    Elu=ELU Equal=EQUAL Exp=EXP Expand=BROADCAST_TO Flatten=RESHAPE Floor=FLOOR Gather=GATHER GatherND=GATHER_ND
    GlobalAveragePool=MEAN GlobalMaxPool=REDUCE_MAX Greater=GREATER GreaterOrEqual=GREATER_EQUAL HardSigmoid=RELU6
    HardSwish=HARD_SWISH LeakyRelu=LEAKY_RELU Less=LESS LessOrEqual=LESS_EQUAL Log=LOG LogSoftmax=LOG_SOFTMAX
    LpNormalization=L2_NORMALIZATION LpPool=L2_POOL_2D MatMul=BATCH_MATMUL Max=MAXIMUM MaxPool=MAX_POOL_2D Min=MINIMUM
    Mod=FLOOR_MOD Mul=MUL Neg=NEG Not=LOGICAL_NOT Or=LOGICAL_OR Pad=PAD PRelu=PRELU QuantizeLinear=QUANTIZE
    ReduceMax=REDUCE_MAX ReduceMean=MEAN ReduceMin=REDUCE_MIN ReduceSum=SUM Relu=RELU Reshape=RESHAPE
    Resize=RESIZE_NEAREST_NEIGHBOR Round=ROUND Sigmoid=LOGISTIC Sin=SIN Slice=STRIDED_SLICE Softmax=SOFTMAX
    SpaceToBatch=SPACE_TO_BATCH_ND SpaceToDepth=SPACE_TO_DEPTH Split=SPLIT Sqrt=SQRT Squeeze=RESHAPE Sub=SUB Sum=ADD_N
    Tanh=TANH Transpose=TRANSPOSE Unsqueeze=RESHAPE Where=SELECT_V2
"""
_TFLITE_NAMES = dict(pair.split("=") for pair in _PAIRS.split())
_ABSORBED = ("Relu", "Clip", "BatchNormalization", "QuantizeLinear", "DequantizeLinear")
_WEIGHTED = ("CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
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
    """An operator for each kernel of a fused model, and for each node of any other. What is constant is folded."""
    if analysis.shapes.failures:
        raise UnknownArenaError(next(iter(analysis.shapes.failures.values())))
    return [_Converter(analysis).subgraph()]


class _Converter:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.graph = analysis, analysis.graph
        self.tensors: list[ProgramTensor] = []
        self.numbers: dict[int, int] = {}
        self.folded = {t for t, tensor in enumerate(self.graph.tensors) if tensor.is_stored}
        self.readers: dict[int | None, set[int]] = defaultdict(set)
        for node_id, node in enumerate(self.graph.nodes):
            for tensor_id in node.inputs:
                self.readers[tensor_id].add(node_id)

    def subgraph(self) -> Subgraph:
        inputs = list(map(self.number, self.graph.inputs))
        operators = [operator for kernel in self.kernels() if (operator := self.operator(kernel))]
        return Subgraph(self.tensors, operators, inputs, list(map(self.number, self.graph.outputs)))

    def kernels(self) -> list[list[int]]:
        """The nodes of each, in the order in which the kernels end."""
        kernels: dict[tuple[int | None, int], list[int]] = {}
        # For each kernel of a fused model: its last node that is an operator of its own in TFLite.
        leaders: dict[int | None, int] = {}
        for node_id in self.analysis.topology.order:
            node, rule = self.graph.nodes[node_id], self.analysis.structure.rules[node_id]
            if node.bodies:
                raise UnknownArenaError(f"{node.label} is control flow, which is planned only from a .tflite file")
            if self.analysis.costs.is_folded[node_id] and node.domain != "tflite":
                self.folded.update(t for t in node.outputs if t is not None)
            elif not rule.is_source:
                key = node.kernel, leaders.setdefault(node.kernel, node_id)
                is_taken = any(not self.is_absorbed(member) for member in kernels.get(key, ()))
                if node.kernel is None or (is_taken and not self.is_absorbed(node_id)):
                    key = node.kernel, node_id
                    leaders[node.kernel] = node_id
                kernels[key] = [*kernels.pop(key, []), node_id]
        return list(kernels.values())

    def is_absorbed(self, node_id: int) -> bool:
        """TFLite fuses less than other runtimes do: an activation, a constant scale or shift, and quantisation."""
        op, inputs = self.analysis.structure.rules[node_id].op, self.graph.nodes[node_id].inputs
        return op in _ABSORBED or (op in ("Add", "Mul") and not self.folded.isdisjoint(inputs))

    def number(self, tensor_id: int | None) -> int:
        if tensor_id is None:
            return -1
        if tensor_id not in self.numbers:
            self.numbers[tensor_id] = len(self.tensors)
            dtype = self.analysis.shapes.specs[tensor_id].dtype or ""
            dtype, shape = _CONVERTED_DTYPES.get(dtype, dtype), _shape_of(self.analysis, tensor_id)
            scales = 1 if dtype in ("int4", "int8", "int16") else 0
            self.tensors.append(ProgramTensor(tensor_id, dtype, shape, self.storage(tensor_id), scales))
        return self.numbers[tensor_id]

    def storage(self, tensor_id: int) -> Storage:
        if self.graph.format == "tflite" and self.graph.tensors[tensor_id].declared_role == "buffer":
            return "variable"
        producer = self.analysis.topology.producers[tensor_id]
        if producer is not None and self.graph.nodes[producer].op_type == "VAR_HANDLE":
            return "handle"
        return "file" if tensor_id in self.folded else "arena"

    def operator(self, members: list[int]) -> Operator | None:
        rules, nodes = self.analysis.structure.rules, [self.graph.nodes[member] for member in members]
        leader = max(members, key=lambda member: not self.is_absorbed(member))
        node, op = self.graph.nodes[leader], rules[leader].op
        if op in ("Identity", "Dropout") and node.op_type != "VAR_HANDLE" and node.outputs[0] is not None:
            self.numbers[node.outputs[0]] = self.number(node.inputs[0])
            return None
        written = [t for each in nodes for t in each.outputs if t is not None]
        outputs = [t for t in written if t in self.graph.outputs or not self.readers[t] <= set(members)] or written
        operands = [self.source(t, nodes) for t in node.inputs]
        operands += [t for each in nodes for t in each.inputs if t not in {*written, *operands, *self.folded, None}]
        inputs, options = list(map(self.number, operands)), dict(node.attributes)
        options |= {"adj_x": options.get("transA"), "adj_y": options.get("transB")}
        name = node.op_type if node.domain == "tflite" else self.tflite_name(node, op, inputs)
        if name in _WEIGHTED and node.domain != "tflite":
            inputs[1] = self.filters(inputs, self.tensors[self.number(outputs[0])], name)
        return Operator(name, inputs, list(map(self.number, outputs)), options)

    def source(self, tensor_id: int | None, nodes: list[Node]) -> int | None:
        """An operand from before its own kernel dequantised it."""
        for node in reversed(nodes):
            if tensor_id is not None and tensor_id in node.outputs and node.inputs:
                tensor_id = node.inputs[0]
        return tensor_id

    def tflite_name(self, node: Node, op: str, inputs: list[int]) -> str:
        if op not in _TFLITE_NAMES:
            raise UnknownArenaError(
                f"{node.label} is no single TFLite Micro operator. Convert the model, and plan that"
            )
        if op == "Resize":
            del inputs[1:]
        is_dense = op == "MatMul" and self.tensors[inputs[1]].storage == "file"
        return "FULLY_CONNECTED" if is_dense else _TFLITE_NAMES[op]

    def filters(self, inputs: list[int], output: ProgramTensor, name: str) -> int:
        """The weights with their output channels first, and a scale for each where the activations are integers."""
        stored = (self.tensors[number] for number in inputs[1:] if number >= 0)
        weights = max(stored, key=lambda tensor: tensor.elements)
        channels = max(output.shape[-1 if name == "FULLY_CONNECTED" else 1], 1)
        if output.scales and weights.dtype != "int4":
            weights = weights._replace(dtype="int8")
        shape = [channels, 1, weights.elements // channels]
        self.tensors.append(weights._replace(shape=shape, scales=channels if output.scales else 0))
        return len(self.tensors) - 1
