"""A model's kernels on an edge device: a TFLite file's operators, or those that a converter would make of other nodes.

TFLite fuses less than other runtimes do: a bias, a constant scale, a ReLU or clip, and quantisation.
"""

from collections import defaultdict
from dataclasses import dataclass

from graphstore.analysis.results import Analysis
from graphstore.ops.onnx_schema import is_channels_last
from graphstore.ops.signatures import canonical_attributes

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
_TAKE_ACTIVATION = ("Conv", "ConvTranspose", "MatMul", "Add", "Sub", "Mul", "AveragePool", "MaxPool")


@dataclass(slots=True, eq=False)
class Kernel:
    # The first is the operator itself, and the others are fused into it.
    node_ids: list[int]
    # TFLite's name for it; None if it has no such operator.
    tflite_name: str | None
    # The operands of the first node, and the results of the last.
    inputs: list[int | None]
    outputs: list[int]


class Kernels:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._rules, graph = analysis, analysis.structure.rules, analysis.graph
        # The tensors that are there before the model runs.
        self.folded: set[int | None] = {t for t, tensor in enumerate(graph.tensors) if tensor.is_stored}
        self._reads: dict[int | None, int] = defaultdict(int, dict.fromkeys(graph.outputs, 1))
        for tensor_id in (t for reads in analysis.topology.reads for t in reads):
            self._reads[tensor_id] += 1
        self._writers: dict[int | None, Kernel] = {}
        self.in_order: list[Kernel] = []
        for node_id in analysis.topology.order:
            node = graph.nodes[node_id]
            if node.domain != "tflite" and (analysis.costs.is_folded[node_id] or self._rules[node_id].traits.is_source):
                self.folded.update(t for t in node.outputs if t is not None and t not in graph.inputs)
            elif analysis.costs.nodes[node_id].executions != 0:
                self._add(node_id)
        self._drop_unread_conversions()
        convolutions = (kernel.node_ids[0] for kernel in self.in_order if self.op_of(kernel) == "Conv")
        self.are_channels_first = any(not is_channels_last(analysis.shapes.ops[each]) for each in convolutions)

    def op_of(self, kernel: Kernel) -> str:
        return self._rules[kernel.node_ids[0]].op

    def _add(self, node_id: int) -> None:
        node = self._analysis.graph.nodes[node_id]
        outputs = [t for t in node.outputs if t is not None]
        kernel = None if node.domain == "tflite" else self._host_of(node_id)
        if kernel is None:
            kernel = Kernel([], self._tflite_name(node_id), list(node.inputs), [])
            self.in_order.append(kernel)
        elif self._rules[node_id].op == "QuantizeLinear":
            kernel.inputs = list(map(self._before_dequantizing, kernel.inputs))
        kernel.node_ids.append(node_id)
        kernel.outputs = outputs
        self._writers.update(dict.fromkeys(outputs, kernel))

    def _host_of(self, node_id: int) -> Kernel | None:
        """The kernel that a node is fused into."""
        op = self._rules[node_id].op
        computed = [t for t in self._analysis.graph.nodes[node_id].inputs if t is not None and t not in self.folded]
        host = self._writers.get(computed[0]) if len(computed) == 1 and self._reads[computed[0]] == 1 else None
        if host is None or len(host.outputs) > 1:
            return None
        last = self._rules[host.node_ids[-1]]
        if op == "QuantizeLinear":
            floats = (t for t in host.inputs if t is not None and t not in self.folded)
            is_fused = last.family != "quantization" and all(self._before_dequantizing(t) != t for t in floats)
        elif op in ("Relu", "Clip"):
            is_fused = self.op_of(host) in _TAKE_ACTIVATION and last.family != "quantization"
        else:
            is_linear = self._rules[host.node_ids[0]].layers and last.family not in ("activation", "quantization")
            is_fused = op in ("BatchNormalization", "Add", "Sub", "Mul") and bool(is_linear)
        return host if is_fused else None

    def _before_dequantizing(self, tensor_id: int | None) -> int | None:
        writer = self._writers.get(tensor_id)
        return writer.inputs[0] if writer and self.op_of(writer) == "DequantizeLinear" else tensor_id

    def _drop_unread_conversions(self) -> None:
        if self._analysis.graph.format != "tflite":
            read = {t for kernel in self.in_order for t in kernel.inputs}.union(self._analysis.graph.outputs)
            self.in_order = [k for k in self.in_order if self.op_of(k) != "DequantizeLinear" or read & {*k.outputs}]

    def _tflite_name(self, node_id: int) -> str | None:
        node, op = self._analysis.graph.nodes[node_id], self._rules[node_id].op
        if node.domain == "tflite":
            return node.op_type
        if op == "MatMul" and len(node.inputs) > 1 and node.inputs[1] in self.folded:
            return "FULLY_CONNECTED"
        if node.costed_as.startswith("tflite::"):
            return node.costed_as.removeprefix("tflite::")
        attributes = canonical_attributes(self._analysis.shapes.ops[node_id])
        if op == "Conv" and 1 < attributes.get("group", 1) == attributes.get("in_channels"):
            return "DEPTHWISE_CONV_2D"
        if op == "Resize" and node.attributes.get("mode", "nearest") != "nearest":
            return "RESIZE_BILINEAR"
        return "RESHAPE" if op in ("Identity", "Dropout") else _TFLITE_NAMES.get(op)
