"""TensorFlow Lite Micro's reference kernels: the types that each takes, and what it asks of the arena.

The sizes of its structures are those of a 64-bit build, as the `tflite-micro` package allocates them. Pointers and
padding are smaller on a microcontroller, so the sizes hold there too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphstore.analysis.program import ProgramTensor

POINTER_BYTES = 8
EVAL_TENSOR_BYTES = 24
ETHOS_U = "ethos-u"


class UnknownArenaError(Exception):
    """Its text says why."""


class Call(NamedTuple):
    """One operator with its operands."""

    name: str
    inputs: list[ProgramTensor | None]
    outputs: list[ProgramTensor | None]
    options: dict[str, Any]

    def has_input(self, slot: int) -> bool:
        return slot < len(self.inputs) and self.inputs[slot] is not None

    def input(self, slot: int, rank: int = 0) -> ProgramTensor:
        """It has at least `rank` axes."""
        tensor = self.inputs[slot] if slot < len(self.inputs) else None
        if tensor is None or len(tensor.shape) < rank:
            raise UnknownArenaError(f"input {slot} of a {self.name} is missing or has too few axes")
        return tensor

    @property
    def output(self) -> ProgramTensor:
        if not self.outputs or self.outputs[0] is None:
            raise UnknownArenaError(f"a {self.name} has no output")
        return self.outputs[0]

    @property
    def is_quantized(self) -> bool:
        return self.output.dtype != "float32"

    def count(self, option: str) -> int:
        value = self.options.get(option)
        if not isinstance(value, int) or value < 1:
            raise UnknownArenaError(f"a {self.name} has no {option}")
        return value


Sizes = Callable[[Call], list[int]]


def _none(call: Call) -> list[int]:
    return []


class Kernel(NamedTuple):
    # Of its first input; empty for any.
    dtypes: frozenset[str]
    # Its parsed options, and the data that it keeps from `Init`.
    options_bytes: int = 0
    data_bytes: int = 0
    # What `Prepare` keeps for good, and the buffers that it needs only while it runs.
    persistent: Sizes = _none
    scratch: Sizes = _none
    # Its first input is not its data, so the output shows the type.
    is_typed_by_output: bool = False
    # Inputs that must be stored in the file.
    constants: tuple[int, ...] = ()
    # Why it cannot run this call, for what types do not tell.
    refusal: Callable[[Call], str | None] = lambda call: None


def _channel_scales(axis: int) -> Sizes:
    """A multiplier and a shift for each filter, even in float."""
    return lambda call: [4 * call.input(1, rank=3).shape[axis]] * 2


def _dense_scales(call: Call) -> list[int]:
    scales = call.input(1).scales
    return [4 * scales] * 2 if scales > 1 else []


def _unpacked_weights(call: Call) -> list[int]:
    return [call.input(1).elements] if call.input(1).dtype == "int4" else []


def _hybrid(call: Call) -> str | None:
    weights, activations = call.input(1).dtype, call.output.dtype
    if weights == activations or (weights, activations) in (("int4", "int8"), ("int8", "int16"), ("int8", "int32")):
        return None
    return f"with {weights} weights and {activations} activations"


def _transposed_scratch(call: Call) -> list[int]:
    """An accumulator for each output element, and with int16 a bias of that type widened to 64 bits."""
    if call.output.dtype == "int16":
        has_narrow_bias = call.has_input(3) and call.input(3).dtype == "int16"
        return [*([8 * call.input(3).elements] if has_narrow_bias else []), 8 * call.output.elements]
    return [4 * call.output.elements] if call.is_quantized else []


def _axis_lists(call: Call) -> list[int]:
    rank = len(call.input(0).shape)
    return [4 * rank, 4 * (call.input(1).elements if call.has_input(1) else rank)]


def _sum_scratch(call: Call) -> list[int]:
    return [*([4 * call.output.elements] if call.is_quantized else []), *_axis_lists(call)]


def _svdf_scratch(call: Call) -> list[int]:
    sums = 4 * call.input(0, rank=2).shape[0] * call.input(1, rank=2).shape[0]
    return [sums, sums // call.count("rank")] if call.is_quantized else [sums]


def _lstm_variant(call: Call) -> str | None:
    if not call.has_input(1) or any(map(call.has_input, (9, 10, 11, 16, 17, 20, 21, 22, 23))):
        return "with coupled gates, peepholes, a projection or layer normalisation"
    return _hybrid(call)


def _shape_bytes(tensor: ProgramTensor) -> int:
    return 4 + 4 * len(tensor.shape)


def _output_shape(call: Call) -> list[int]:
    """The kernel writes its output's shape, so that is copied out of the file."""
    return [_shape_bytes(call.output)]


def _transposed_operands(call: Call) -> list[int]:
    """It multiplies by the transpose of its right operand, and holds each operand that it must transpose for good."""
    sizes = [28] if call.is_quantized else []
    for slot, is_transposed in enumerate([call.options.get("adj_x"), not call.options.get("adj_y")]):
        if is_transposed:
            sizes += [EVAL_TENSOR_BYTES, _shape_bytes(call.input(slot)), call.input(slot).bytes]
    return sizes + _output_shape(call)


def _detection_scratch(call: Call) -> list[int]:
    boxes, classes = call.input(0, rank=3).shape[1], call.input(1, rank=3).shape[2]
    kept = call.count("max_detections")
    words = [4, classes, 1, 1, kept, kept, 1, kept, max(call.count("num_classes"), kept), min(boxes, kept)]
    return [boxes, *(4 * boxes * count for count in words)]


def _if_quantized(size: int) -> Sizes:
    return lambda call: [size] if call.is_quantized else []


def _softmax_tables(call: Call) -> list[int]:
    return [2 * 513] * 2 if call.input(0).dtype == "int16" else []


def _cast_target(call: Call) -> str | None:
    is_taken = call.output.dtype in ("float32", "int8", "int16", "int32", "uint32", "bool")
    return None if is_taken else f"to {call.output.dtype}"


_DTYPES = {"f": "float32", "b": "bool", "u8": "uint8", "u32": "uint32"} | {str(n): f"int{n}" for n in (8, 16, 32, 64)}
KERNELS: dict[str, Kernel] = {}


def _add(names: str, dtypes: str, options_bytes: int = 0, data_bytes: int = 0, **more: Any) -> None:
    kernel = Kernel(frozenset(_DTYPES[short] for short in dtypes.split()), options_bytes, data_bytes, **more)
    KERNELS.update(dict.fromkeys(names.split(), kernel))


_WEIGHTED: dict[str, Any] = {"scratch": _unpacked_weights, "refusal": _hybrid}
_add("CONV_2D", "f 8 16", 28, 80, persistent=_channel_scales(0), **_WEIGHTED)
_add("DEPTHWISE_CONV_2D", "f 8 16", 28, 80, persistent=_channel_scales(-1), **_WEIGHTED)
_add("FULLY_CONNECTED", "f 8 16", 32, 72, persistent=_dense_scales, **_WEIGHTED)
_add("TRANSPOSE_CONV", "f 8 16", 20, 88, persistent=_channel_scales(0), scratch=_transposed_scratch, refusal=_hybrid,
     is_typed_by_output=True)  # fmt: skip
_add("BATCH_MATMUL", "f 8 16", 3, 32, persistent=_transposed_operands, refusal=_hybrid)
_add("SVDF", "f 8", 12, 36, scratch=_svdf_scratch, refusal=_hybrid)
_add("UNIDIRECTIONAL_SEQUENCE_LSTM", "f 8 16", 16, 688, scratch=lambda call: [call.input(19).bytes] * 4,
     refusal=_lstm_variant)  # fmt: skip

_add("AVERAGE_POOL_2D MAX_POOL_2D", "f 8 16", 40, 32)
_add("L2_POOL_2D", "f", 40, persistent=_output_shape)
_add("MEAN SUM", "f 8 16", 1, 44, scratch=_sum_scratch)
_add("REDUCE_MAX REDUCE_MIN", "f 8", 1, 44, scratch=_axis_lists)
_add("REDUCE_ALL", "b", 1, 44, scratch=_axis_lists)
_add("ARG_MAX ARG_MIN", "f 8", 4)
_add("CUMSUM", "f 8", 2, persistent=_if_quantized(36))
_add("SOFTMAX", "f 8 16", 4, 80, persistent=_softmax_tables)
_add("LOG_SOFTMAX", "f 8", persistent=_if_quantized(40))
_add("L2_NORMALIZATION", "f 8", 4, 4)

_add("ADD", "f 8 16 32", 8, 60)
_add("SUB", "f 8 16 32", 8, 52)
_add("MUL", "f 8 16 32", 4, 36)
_add("DIV", "f 8 32", 4, 28)
_add("ADD_N", "f 8", persistent=_if_quantized(40), scratch=lambda call: [POINTER_BYTES * len(call.inputs)])
_add("SQUARED_DIFFERENCE", "f 8 16 32", 0, 112)
_add("MAXIMUM MINIMUM", "f 8 16 32 64")
_add("EQUAL NOT_EQUAL", "f 8 32 64 b", 0, 32)
_add("LESS LESS_EQUAL GREATER_EQUAL", "f 8 32 64", 0, 32)
_add("GREATER", "f 8 16 32 64", 0, 32)
_add("LOGICAL_AND LOGICAL_OR LOGICAL_NOT", "b")
_add("SELECT_V2", "f 8 16", 0, 1, is_typed_by_output=True)
_add("CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD LOG NEG ROUND SIN SQRT SQUARE", "f")
_add("ABS RSQRT RELU PRELU", "f 8 16", 0, 28)
_add("RELU6", "f 8 16", 0, 8)
_add("LEAKY_RELU", "f 8 16", 4, 24)
_add("LOGISTIC TANH", "f 8 16", 0, 16)
_add("HARD_SWISH", "f 8", 0, 20)
_add("ELU", "f 8", 0, 256)
_add("QUANTIZE", "f 8 16 32 u8", 0, 32)
_add("DEQUANTIZE", "8 16 u8", 0, 32)
_add("CAST", "f 8 16 32 u32 b", 8, refusal=_cast_target)

_add("RESHAPE SQUEEZE", "", 36)
_add("EXPAND_DIMS", "f 8 16", constants=(1,))
_add("TRANSPOSE", "f 8 16", constants=(1,))
_add("CONCATENATION", "f 8 16 32 64 b", 8, 80)
_add("PACK", "f 8 16 32 64", 8)
_add("UNPACK", "f 8 16 32", 8)
_add("SPLIT", "f 8 16 32", 4, is_typed_by_output=True)
_add("SPLIT_V", "f 8 16 32", 4, constants=(2,))
_add("SLICE", "f 8 16 32 b")
_add("STRIDED_SLICE", "f 8 16 32 b", 24, 84)
_add("PAD PADV2", "f 8 16 32", 0, 56, constants=(1,))
_add("MIRROR_PAD", "f 8", 4, 20, scratch=lambda call: [4 * len(call.input(0).shape)] * 2)
_add("REVERSE_V2", "f 8 16 32 64 u8 b")
_add("GATHER", "f 8", 8, persistent=_output_shape)
_add("GATHER_ND", "f 8", persistent=_output_shape)
_add("EMBEDDING_LOOKUP", "f 8", persistent=lambda call: [*_output_shape(call), 16], is_typed_by_output=True)
_add("DYNAMIC_UPDATE_SLICE", "f 8 16 32")
_add("SPACE_TO_DEPTH DEPTH_TO_SPACE", "f 8", 4, persistent=_output_shape)
_add("SPACE_TO_BATCH_ND", "f 8", 0, 4)
_add("BATCH_TO_SPACE_ND", "f 8")
_add("RESIZE_BILINEAR", "f 8", 2, constants=(1,))
_add("RESIZE_NEAREST_NEIGHBOR", "f 8 16", 2, constants=(1,))
_add("BROADCAST_TO BROADCAST_ARGS", "")
_add("SHAPE", "", 4)
_add("FILL", "f 8 32", is_typed_by_output=True, constants=(0,))
_add("ZEROS_LIKE", "f 8 32 64")

_add("IF WHILE", "", 8, 8)
_add("CALL_ONCE", "", 4, 8)
_add("VAR_HANDLE", "", 16, 4)
_add("READ_VARIABLE", "")
_add("ASSIGN_VARIABLE", "", 0, 4)
_add("TFLite_Detection_PostProcess", "f", 0, 112, scratch=_detection_scratch)
# The driver's two lists of base addresses are scratch to the interpreter. Counting them here leaves the plan as Vela's.
_add(ETHOS_U, "", 0, 12, persistent=lambda call: [POINTER_BYTES * len(call.inputs + call.outputs)] * 2)


def kernel_for(call: Call) -> Kernel:
    """Raises if TFLite Micro cannot run the call, or if its needs are not known."""
    kernel = KERNELS.get(call.name)
    if kernel is None and call.name.isupper() and call.name not in ("CIRCULAR_BUFFER", "TFLM_DECODE"):
        raise UnknownArenaError(f"TFLite Micro has no kernel for {call.name}")
    if kernel is None:
        raise UnknownArenaError(f"the scratch memory of the operator {call.name} is not known")
    if (
        kernel.dtypes
        and (dtype := (call.output if kernel.is_typed_by_output else call.input(0)).dtype) not in kernel.dtypes
    ):
        raise UnknownArenaError(f"TFLite Micro does not run {call.name} on {dtype}")
    if any(call.has_input(slot) and call.input(slot).storage != "file" for slot in kernel.constants):
        raise UnknownArenaError(f"TFLite Micro does not run {call.name} with sizes or axes that are computed")
    if refusal := kernel.refusal(call):
        raise UnknownArenaError(f"TFLite Micro does not run {call.name} {refusal}")
    return kernel


def described_operands(call: Call) -> list[ProgramTensor]:
    """A kernel that is being prepared asks for descriptions of these, and each one takes room until it is done."""
    operands = call.inputs + call.outputs
    if call.name in ("SPLIT", "SPLIT_V", "PACK", "UNPACK"):
        operands = call.inputs[:1]
    elif call.name.endswith(("CONV", "CONV_2D")) or call.name.startswith(("MEAN", "SUM", "REDUCE_", "TANH")):
        operands += call.inputs[:2] + call.outputs
    return [operand for operand in operands if operand is not None]
