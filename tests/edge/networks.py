"""Seeded random TFLite networks, of layers that TFLite Micro has kernels for."""

import random
from math import prod
from typing import NamedTuple

import numpy as np
import tflite
from flatbuffers import flexbuffers

from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.formats import read_graph
from graphstore.formats.source import LocalFile, ReadOptions
from tests.formats.tflite_files import Subgraph, tflite_bytes

SCALE, WEIGHT_SCALE = 2**-4, 2**-7
# The scale and zero point that an operator's int8 result must have.
FIXED_RANGES = {
    "SOFTMAX": (2**-8, -128), "LOGISTIC": (2**-8, -128), "TANH": (2**-7, 0), "L2_NORMALIZATION": (2**-7, 0),
    "LOG_SOFTMAX": (2**-4, 127),
}  # fmt: skip
SAME, VALID = 0, 1


class Value(NamedTuple):
    number: int
    shape: tuple
    dtype: str
    range: tuple


def quantized(scales, zero_point=0, axis=0):
    fields = {"Scale": np.array(scales, "f4"), "ZeroPoint": np.full(len(scales), zero_point, "i8")}
    return {"Quantization": ("QuantizationParameters", fields | {"QuantizedDimension": axis})}


class Network:
    def __init__(self, seed, dtype):
        self.random, self.dtype = random.Random(seed), dtype
        self.numbers = np.random.default_rng(seed)
        self.graph, self.others = Subgraph(), []
        self.initializer = None

    def value(self, shape, dtype=None, range=(SCALE, 0), **fields):
        dtype = dtype or self.dtype
        if dtype in ("int8", "int16"):
            fields |= quantized([range[0]], range[1])
        return Value(self.graph.tensor(shape, dtype, HasRank=True, **fields), tuple(shape), dtype, range)

    def input(self, *shape, dtype=None):
        value = self.value(shape, dtype)
        self.graph.inputs.append(value.number)
        return value

    def sizes(self, values):
        return self.graph.constant(values)

    def weight(self, *shape, axis=None, dtype=None):
        dtype = dtype or ("float32" if self.dtype == "float32" else "int8")
        scales = [WEIGHT_SCALE] * (1 if axis is None else shape[axis])
        fields = {} if dtype == "float32" else quantized(scales, axis=axis or 0)
        if dtype == "int4":
            return self.graph.tensor(shape, dtype, self.numbers.bytes((prod(shape) + 1) // 2), **fields)
        return self.graph.constant(self.numbers.integers(-100, 100, shape), dtype, **fields)

    def bias(self, x, count, per_channel=True):
        dtype = {"int8": "int32", "int16": "int64"}.get(x.dtype, "float32")
        scales = [x.range[0] * WEIGHT_SCALE] * (count if per_channel else 1)
        fields = {} if dtype == "float32" else quantized(scales)
        return self.graph.constant(self.numbers.integers(-1000, 1000, count), dtype, **fields)

    def emit(self, name, inputs, outputs, options=None, **fields):
        numbers = [[each.number if isinstance(each, Value) else each for each in side] for side in (inputs, outputs)]
        self.graph.operators.append((name, *numbers, options, fields, None))

    def op(self, name, inputs, shape=None, options=None, dtype=None, **fields):
        """The result is like the first activation among the inputs."""
        x = next(each for each in inputs if isinstance(each, Value))
        dtype, range = dtype or x.dtype, FIXED_RANGES.get(name, x.range)
        if dtype == "int16" and name in FIXED_RANGES:
            range = (2**-15, 0)
        y = self.value(x.shape if shape is None else shape, dtype, range)
        self.emit(name, inputs, [y], options, **fields)
        return y

    def finish(self, *outputs):
        self.graph.outputs = [value.number for value in outputs]
        return tflite_bytes(self.graph, *self.others)

    def windowed(self, x, kernel, strides, padding, dilation=1):
        """The options of a window, and the height and width that it gives."""
        spans = [(size - 1) * dilation + 1 for size in kernel]
        if padding is None:
            padding = self.random.choice([SAME, VALID])
        if any(span > size for span, size in zip(spans, x.shape[1:3])):
            padding = SAME
        lengths = [size - span + 1 if padding == VALID else size for size, span in zip(x.shape[1:3], spans)]
        options = {"Padding": padding, "StrideH": strides[0], "StrideW": strides[1]}
        return options, [-(-length // stride) for length, stride in zip(lengths, strides)]

    def pair(self, *choices):
        return (self.random.choice(choices),) * 2

    def conv(self, x, kernel=None, strides=None, padding=None, dilation=1, filters=None, groups=1, weights=None):
        kernel, filters = kernel or self.pair(1, 3, 3, 5), filters or self.random.randint(1, 40)
        options, sizes = self.windowed(x, kernel, strides or self.pair(1, 1, 2), padding, dilation)
        options |= {"DilationHFactor": dilation, "DilationWFactor": dilation}
        operands = [
            x,
            self.weight(filters, *kernel, x.shape[3] // groups, axis=0, dtype=weights),
            self.bias(x, filters),
        ]
        activation = self.random.choice([0, 1, 3])
        shape = (x.shape[0], *sizes, filters)
        return self.op("CONV_2D", operands, shape, "Conv2D", FusedActivationFunction=activation, **options)

    def depthwise(self, x, kernel=None, strides=None, padding=None, dilation=1, multiplier=1, weights=None):
        kernel, filters = kernel or self.pair(3, 5), x.shape[3] * multiplier
        options, sizes = self.windowed(x, kernel, strides or self.pair(1, 2), padding, dilation)
        options |= {"DilationHFactor": dilation, "DilationWFactor": dilation, "DepthMultiplier": multiplier}
        operands = [x, self.weight(1, *kernel, filters, axis=3, dtype=weights), self.bias(x, filters)]
        return self.op("DEPTHWISE_CONV_2D", operands, (x.shape[0], *sizes, filters), "DepthwiseConv2D", **options)

    def pool(self, x, name=None, kernel=None, strides=None, padding=None):
        name, kernel = name or self.random.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"]), kernel or self.pair(2, 3)
        options, sizes = self.windowed(x, kernel, strides or self.pair(1, 2), padding)
        shape = (x.shape[0], *sizes, x.shape[3])
        return self.op(name, [x], shape, "Pool2D", FilterHeight=kernel[0], FilterWidth=kernel[1], **options)

    def transposed(self, x, kernel=(3, 3), strides=None, padding=SAME):
        strides = strides or (self.pair(1, 2) if max(x.shape[1:3]) < 24 else (1, 1))
        filters = self.random.randint(1, 16)
        extra = [max(size - stride, 0) if padding == VALID else 0 for size, stride in zip(kernel, strides)]
        shape = (x.shape[0], x.shape[1] * strides[0] + extra[0], x.shape[2] * strides[1] + extra[1], filters)
        operands = [self.sizes(shape), self.weight(filters, *kernel, x.shape[3], axis=0), x, self.bias(x, filters)]
        options = {"Padding": padding, "StrideH": strides[0], "StrideW": strides[1]}
        return self.op("TRANSPOSE_CONV", operands, shape, "TransposeConv", **options)

    def reshape(self, x, *shape):
        return self.op("RESHAPE", [x, self.sizes(shape)], shape)

    def dense(self, x, per_channel=None, weights=None):
        units, flat = self.random.randint(1, 48), self.reshape(x, x.shape[0], prod(x.shape[1:]))
        if per_channel is None:
            per_channel = self.random.random() < 0.5
        matrix = self.weight(units, flat.shape[1], axis=0 if per_channel else None, dtype=weights)
        operands = [flat, matrix, self.bias(x, units, per_channel)]
        y = self.op("FULLY_CONNECTED", operands, (x.shape[0], units), "FullyConnected")
        return self.reshape(y, x.shape[0], 1, 1, units)

    def residual(self, x):
        y = self.conv(x, strides=(1, 1), padding=SAME, filters=x.shape[3])
        name = self.random.choice(["Add", "Mul", "Sub"])
        return self.op(name.upper(), [x, y], options=name)

    def branches(self, x):
        parts = [self.conv(x, strides=(1, 1), padding=SAME) for _ in range(self.random.randint(2, 3))]
        shape = (*x.shape[:3], sum(part.shape[3] for part in parts))
        return self.op("CONCATENATION", parts, shape, "Concatenation", Axis=3)

    def reduce(self, x, name="MEAN", axes=(1, 2)):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self.op(name, [x, self.sizes(axes)], shape, "Reducer", KeepDims=True)

    def pad(self, x, name="PAD", options=None, pads=((0, 0), (1, 1), (1, 1), (0, 0))):
        shape = [size + sum(sides) for size, sides in zip(x.shape, pads)]
        return self.op(name, [x, self.sizes(pads)], shape, options)

    def softmax(self, x):
        return self.op("SOFTMAX", [x], options="Softmax", Beta=1.0)

    def activation(self, x):
        return self.op(self.random.choice(["RELU", "LOGISTIC", "TANH"]), [x])

    def lstm(self, x):
        batch, steps, width, units = x.shape[0], x.shape[1], prod(x.shape[2:]), self.random.randint(2, 24)
        gates = [self.weight(units, size) for size in [width] * 4 + [units] * 4]
        biases = [self.bias(x, units, per_channel=False) for _ in range(4)]
        cell_type = "float32" if x.dtype == "float32" else "int16"
        hidden = self.value((batch, units), range=x.range, IsVariable=True)
        cell = self.value((batch, units), cell_type, (2**-11, 0), IsVariable=True)
        operands = [self.reshape(x, batch, steps, width), *gates, -1, -1, -1, *biases, -1, -1, hidden, cell, *[-1] * 4]
        name, options = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
        y = self.op(name, operands, (batch, steps, units), options, FusedActivationFunction=4)
        return self.reshape(y, batch, steps, 1, units)

    def svdf(self, x):
        batch, width = x.shape[0], prod(x.shape[1:])
        units, rank, memory = self.random.randint(2, 24), self.random.randint(1, 2), self.random.randint(2, 10)
        wide = "float32" if x.dtype == "float32" else "int16"
        state = self.value((batch, memory * units * rank), wide, IsVariable=True)
        weights = self.weight(units * rank, width), self.weight(units * rank, memory, dtype=wide)
        bias = self.bias(state._replace(dtype=x.dtype), units, per_channel=False)
        operands = [self.reshape(x, batch, width), *weights, bias, state]
        y = self.op("SVDF", operands, (batch, units), "SVDF", Rank=rank, FusedActivationFunction=1)
        return self.reshape(y, batch, 1, 1, units)

    def handle(self, name):
        handle = self.graph.tensor((), "resource")
        self.emit("VAR_HANDLE", [], [handle], "VarHandle", SharedName=name, Container="")
        return handle

    def variable(self, x):
        """Adds the value of the call before, which a subgraph that runs once sets to zero."""
        name, main = f"state{len(self.graph.tensors)}", self.graph
        if not self.initializer:
            self.initializer = Subgraph()
            self.others.append(self.initializer)
            main.operators.insert(0, ("CALL_ONCE", [], [], "CallOnce", {"InitSubgraphIndex": len(self.others)}, None))
        self.graph = self.initializer
        zeros = self.value(x.shape, range=x.range, data=np.zeros(x.shape, x.dtype).tobytes())
        self.emit("ASSIGN_VARIABLE", [self.handle(name), zeros], [])
        self.graph = main
        handle, before = self.handle(name), self.value(x.shape, range=x.range)
        self.emit("READ_VARIABLE", [handle], [before])
        y = self.op("ADD", [x, before], options="Add")
        self.emit("ASSIGN_VARIABLE", [handle, y], [])
        return y

    def subgraph(self, shapes, build):
        """The number of a new subgraph, with inputs like `shapes`."""
        outer, self.graph = self.graph, Subgraph()
        self.others.append(self.graph)
        number = len(self.others)
        self.graph.outputs = [y.number for y in build(*(self.input(*x.shape, dtype=x.dtype) for x in shapes))]
        self.graph = outer
        return number

    def choice(self, x):
        first, second = (self.subgraph([x], lambda x: [self.residual(x)]) for _ in range(2))
        y = self.value(x.shape)
        self.emit("IF", [self.input(1, dtype="bool"), x], [y], "If", ThenSubgraphIndex=first, ElseSubgraphIndex=second)
        return y

    def loop(self, x):
        state = [self.input(1, dtype="int32"), x]
        test = self.subgraph(state, lambda i, x: [self.op("LESS", [i, self.sizes([3])], dtype="bool")])
        body = self.subgraph(state, lambda i, x: [self.op("ADD", [i, self.sizes([1])], None, "Add"), self.residual(x)])
        results = [self.value((1,), "int32"), self.value(x.shape)]
        self.emit("WHILE", state, results, "While", CondSubgraphIndex=test, BodySubgraphIndex=body)
        return results[1]


LAYERS = """conv conv conv depthwise depthwise pool pool dense transposed residual branches reduce pad softmax
    activation lstm svdf variable""".split()


def random_network(seed, dtype=None, layers=LAYERS):
    net = Network(seed, dtype or ("int8", "float32")[seed % 2])
    x = net.input(1, net.random.randint(4, 32), net.random.randint(4, 32), net.random.randint(1, 8))
    for _ in range(net.random.randint(1, 12)):
        x = getattr(net, net.random.choice(layers))(x)
    return net.finish(x)


def analysis_of(path, **dims):
    return analyse(read_graph(LocalFile(str(path)), ReadOptions()), Sizes(dims))


def one_layer(layer, dtype, shape=(1, 8, 6, 4)):
    net = Network(0, dtype)
    return net.finish(layer(net, net.input(*shape)))


def _unary(name, options=None, **fields):
    return lambda net, x: net.op(name, [x], None, options, **fields)


def _binary(name, options=None, dtype=None):
    return lambda net, x: net.op(name, [x, net.input(*x.shape)], None, options, dtype)


def _moved(name, operands, shape, options=None, dtype=None, **fields):
    return lambda net, x: net.op(name, [x, *map(net.sizes, operands)], shape, options, dtype, **fields)


def _parted(name, operands, shape, options, **fields):
    def layer(net, x):
        parts = [net.value(shape) for _ in range(4)]
        net.emit(name, [x if each is None else net.sizes(each) for each in operands], parts, options, **fields)
        return parts[0]

    return layer


def _product(**fields):
    return lambda net, x: net.op("BATCH_MATMUL", [x, net.input(1, 8, 4, 4)], None, "BatchMatMul", **fields)


def _detections(net, x):
    boxes, scores, options = net.input(1, 20, 4), net.input(1, 20, 4), {"max_detections": 5, "num_classes": 3}
    options |= {"max_classes_per_detection": 1, "nms_score_threshold": 2.0, "nms_iou_threshold": 0.5}
    options |= {f"{axis}_scale": 10.0 for axis in "xyhw"}
    results = [net.value(shape, "float32") for shape in [(1, 5, 4), (1, 5), (1, 5), (1,)]]
    operands = [boxes.number, scores.number, net.graph.constant(np.ones((20, 4)), "float32")]
    numbers, custom = [each.number for each in results], bytes(flexbuffers.Dumps(options))
    net.graph.operators.append(("TFLite_Detection_PostProcess", operands, numbers, None, {}, custom))
    return results[0]


def _flags(net, x):
    return net.input(*x.shape, dtype="bool")


def _stored(net, x, *shape):
    return net.weight(*shape, dtype=x.dtype)


_UNARY = """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOGISTIC LOG_SOFTMAX NEG RELU RELU6 ROUND RSQRT SIN SQRT
    SQUARE TANH ZEROS_LIKE"""
_INT32 = tflite.TensorType.INT32
# Each takes a tensor of 1 x 8 x 6 x 4.
KERNELS = {
    **{name: getattr(Network, name) for name in [*LAYERS, "choice", "loop"]},
    **{name: _unary(name) for name in _UNARY.split()},
    **{name: _binary(name) for name in "MAXIMUM MINIMUM FLOOR_DIV FLOOR_MOD SQUARED_DIFFERENCE ADD_N".split()},
    **{name.upper(): _binary(name.upper(), name) for name in ("Add", "Sub", "Mul", "Div")},
    **{name: _binary(name, dtype="bool") for name in "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL".split()},
    **{name: lambda net, x, name=name: net.reduce(x, name) for name in ("SUM", "REDUCE_MAX", "REDUCE_MIN")},
    **{name: lambda net, x, name=name: net.op(name, [_flags(net, x)] * 2) for name in ("LOGICAL_AND", "LOGICAL_OR")},
    "detections": _detections,
    "GELU": _unary("GELU", "Gelu"),
    "LOGICAL_NOT": lambda net, x: net.op("LOGICAL_NOT", [_flags(net, x)]),
    "REDUCE_ALL": lambda net, x: net.reduce(_flags(net, x), "REDUCE_ALL"),
    "mean of channels": lambda net, x: net.reduce(x, axes=(3,)),
    "int4 conv": lambda net, x: net.conv(x, weights="int4"),
    "int4 depthwise": lambda net, x: net.depthwise(x, weights="int4"),
    "int4 dense": lambda net, x: net.dense(x, False, weights="int4"),
    "int8 conv": lambda net, x: net.conv(x, weights="int8"),
    "int8 depthwise": lambda net, x: net.depthwise(x, weights="int8"),
    "int8 dense": lambda net, x: net.dense(x, False, weights="int8"),
    "dense by channel": lambda net, x: net.dense(x, True),
    "L2_POOL_2D": lambda net, x: net.pool(x, "L2_POOL_2D"),
    "L2_NORMALIZATION": _unary("L2_NORMALIZATION", "L2Norm"),
    "LEAKY_RELU": _unary("LEAKY_RELU", "LeakyRelu", Alpha=0.1),
    "PRELU": lambda net, x: net.op("PRELU", [x, net.weight(1, 1, 4)]),
    "QUANTIZE": _unary("QUANTIZE", dtype="int8"),
    "DEQUANTIZE": _unary("DEQUANTIZE", dtype="float32"),
    "CAST": _unary("CAST", dtype="int32"),
    "SHAPE": _moved("SHAPE", [], [4], "Shape", "int32", OutType=_INT32),
    "ARG_MAX": _moved("ARG_MAX", [3], (1, 8, 6), "ArgMax", "int32", OutputType=_INT32),
    "ARG_MIN": _moved("ARG_MIN", [3], (1, 8, 6), "ArgMin", "int32", OutputType=_INT32),
    "CUMSUM": _moved("CUMSUM", [1], None, "Cumsum"),
    "BATCH_MATMUL": _product(),
    "BATCH_MATMUL adjoint": _product(AdjY=True),
    "BATCH_MATMUL weights": lambda net, x: net.op(
        "BATCH_MATMUL", [x, _stored(net, x, 4, 9)], (1, 8, 6, 9), "BatchMatMul"
    ),
    "BATCH_MATMUL both": lambda net, x: net.op("BATCH_MATMUL", [x, x], (1, 8, 4, 4), "BatchMatMul", AdjX=True),
    "MIRROR_PAD": lambda net, x: net.pad(x, "MIRROR_PAD", "MirrorPad"),
    "PADV2": lambda net, x: net.pad(x, "PADV2"),
    "TRANSPOSE": _moved("TRANSPOSE", [[0, 2, 1, 3]], (1, 6, 8, 4)),
    "SQUEEZE": _moved("SQUEEZE", [], (8, 6, 4), "Squeeze", SqueezeDims=[0]),
    "EXPAND_DIMS": _moved("EXPAND_DIMS", [0], (1, 1, 8, 6, 4)),
    "SLICE": _moved("SLICE", [[0, 1, 0, 0], [1, 4, 6, 4]], (1, 4, 6, 4)),
    "STRIDED_SLICE": _moved("STRIDED_SLICE", [[0] * 4, [1, 4, 6, 4], [1] * 4], (1, 4, 6, 4), "StridedSlice"),
    "REVERSE_V2": _moved("REVERSE_V2", [[1]], None),
    "GATHER": _moved("GATHER", [[0, 2]], (1, 2, 6, 4), "Gather", Axis=1),
    "GATHER_ND": _moved("GATHER_ND", [[[0, 2]]], (1, 6, 4)),
    "BROADCAST_TO": _moved("BROADCAST_TO", [[2, 8, 6, 4]], (2, 8, 6, 4)),
    "BROADCAST_ARGS": lambda net, x: net.op("BROADCAST_ARGS", [net.input(4, dtype="int32"), net.sizes([1] * 4)]),
    "RESIZE_BILINEAR": _moved("RESIZE_BILINEAR", [[16, 12]], (1, 16, 12, 4), "ResizeBilinear"),
    "RESIZE_NEAREST_NEIGHBOR": _moved("RESIZE_NEAREST_NEIGHBOR", [[16, 12]], (1, 16, 12, 4), "ResizeNearestNeighbor"),
    "SPACE_TO_DEPTH": _moved("SPACE_TO_DEPTH", [], (1, 4, 3, 16), "SpaceToDepth", BlockSize=2),
    "DEPTH_TO_SPACE": _moved("DEPTH_TO_SPACE", [], (1, 16, 12, 1), "DepthToSpace", BlockSize=2),
    "SPACE_TO_BATCH_ND": _moved("SPACE_TO_BATCH_ND", [[2, 2], [[0, 0]] * 2], (4, 4, 3, 4)),
    "BATCH_TO_SPACE_ND": _moved("BATCH_TO_SPACE_ND", [[1, 1], [[0, 0]] * 2], None),
    "PACK": lambda net, x: net.op("PACK", [x, x], (2, *x.shape), "Pack", ValuesCount=2),
    "UNPACK": _parted("UNPACK", [None], (1, 8, 6), "Unpack", Num=4, Axis=3),
    "SPLIT": _parted("SPLIT", [3, None], (1, 8, 6, 1), "Split", NumSplits=4),
    "SPLIT_V": _parted("SPLIT_V", [None, [1] * 4, 3], (1, 8, 6, 1), "SplitV", NumSplits=4),
    "SELECT_V2": lambda net, x: net.op("SELECT_V2", [_flags(net, x).number, x, x]),
    "FILL": lambda net, x: net.op("FILL", [net.sizes(x.shape), net.input()], x.shape),
    "EMBEDDING_LOOKUP": lambda net, x: net.op(
        "EMBEDDING_LOOKUP", [net.input(3, dtype="int32"), _stored(net, x, 9, 5)], (3, 5), dtype=x.dtype
    ),
    "DYNAMIC_UPDATE_SLICE": lambda net, x: net.op(
        "DYNAMIC_UPDATE_SLICE", [x, net.input(1, 1, 6, 4), net.sizes([0] * 4)]
    ),
}  # fmt: skip
