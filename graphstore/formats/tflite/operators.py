"""TFLite's options as the attributes that the shared operators have, and its operands in their order."""

import struct
from typing import Any

from flatbuffers import flexbuffers

# Where the data is not the first operand.
OPERAND_ORDER = {
    "TRANSPOSE_CONV": (2, 1, 3, 0),
    "CONV_3D_TRANSPOSE": (2, 1, 3, 0),
    "SPLIT": (1, 0),
    "EMBEDDING_LOOKUP": (1, 0),
}
# StableHLO's element-wise operators that are built-in ones under another name.
SAME_AS = {
    f"STABLEHLO_{name}": builtin or name
    for name, _, builtin in (
        entry.partition("=")
        for entry in """ABS ADD FLOOR LOG LOGISTIC MAXIMUM MINIMUM RSQRT TANH AND=LOGICAL_AND OR=LOGICAL_OR CONVERT=CAST
        COSINE=COS DIVIDE=DIV EXPONENTIAL=EXP MULTIPLY=MUL NEGATE=NEG POWER=POW SELECT=SELECT_V2 SUBTRACT=SUB""".split()
    )
}

_ACTIVATIONS: dict[int, dict[str, Any]] = {
    0: {},
    1: {"activation": "Relu"},
    2: {"activation": "Clip", "activation_params": [-1.0, 1.0]},
    3: {"activation": "Clip", "activation_params": [0.0, 6.0]},
    4: {"activation": "Tanh"},
    5: {"activation": "Sign"},
}
_RENAMED = {"keep_dims": "keepdims", "block_size": "blocksize", "adj_x": "transA", "adj_y": "transB"}
_LISTS = {
    "strides": ("stride_d", "stride_h", "stride_w"),
    "dilations": ("dilation_d_factor", "dilation_h_factor", "dilation_w_factor"),
    "kernel_shape": ("filter_height", "filter_width"),
}
_IMAGE = {"channels_last": 1}
_IMPLIED: dict[str, dict[str, Any]] = {
    "FULLY_CONNECTED": {"transB": 1},
    "RESHAPE": {"allowzero": 1},
    "RESIZE_BILINEAR": {"mode": "linear", **_IMAGE},
    "RESIZE_NEAREST_NEIGHBOR": {"mode": "nearest", **_IMAGE},
    "RELU6": {"min": 0.0, "max": 6.0},
    "RELU_0_TO_1": {"min": 0.0, "max": 1.0},
    "RELU_N1_TO_1": {"min": -1.0, "max": 1.0},
    **dict.fromkeys(["SPACE_TO_DEPTH", "DEPTH_TO_SPACE", "TransformTensorBilinear", "Resampler"], _IMAGE),
    # An operator whose options are all at their defaults may have no table of them.
    **{name: {"axis": 0} for name in ("CONCATENATION", "PACK", "UNPACK", "GATHER", "ONE_HOT")},
    **{
        name: {"keepdims": 0}
        for name in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL")
    },
}
# MediaPipe stores these as a C struct of integers, whose padding counts from 1.
_POOL_STRUCT = ("padding", "stride_w", "stride_h", "filter_width", "filter_height", "fused_activation_function")
_STRUCTS = {
    "Convolution2DTransposeBias": _POOL_STRUCT[:3],
    "MaxPoolingWithArgmax2D": _POOL_STRUCT,
    "MaxUnpooling2D": _POOL_STRUCT,
}
_MAX_CUSTOM_OPTIONS = 64


def custom_options(name: str, data: bytes) -> dict[str, Any]:
    """Of a FlexBuffer map, only the numbers. Any other encoding is the operator's own affair."""
    if fields := _STRUCTS.get(name):
        options = dict(zip(fields, struct.unpack_from(f"<{len(fields)}i", data)))
        return options | {"padding": options["padding"] - 1}
    try:
        if not (root := flexbuffers.GetRoot(data)).IsMap:
            return {}
        entries = root.AsMap
        keys = [entries.Keys[place].AsKey for place in range(min(len(entries), _MAX_CUSTOM_OPTIONS))]
        return {key: entries[key].Value for key in keys if entries[key].IsNumeric or entries[key].IsBool}
    except (struct.error, LookupError, ValueError, AssertionError):
        return {}


def attributes_for(name: str, options: dict[str, Any]) -> dict[str, Any]:
    attributes = _IMPLIED.get(name, {}) | {_RENAMED.get(key, key): value for key, value in options.items()}
    if isinstance(code := attributes.pop("fused_activation_function", 0), int):
        attributes |= _ACTIVATIONS[code]
    if "stride_w" in attributes and "padding" in attributes:
        attributes |= {"auto_pad": "VALID" if attributes.pop("padding") else "SAME_UPPER", **_IMAGE}
        for key, parts in _LISTS.items():
            if values := [attributes.pop(part) for part in parts if part in attributes]:
                attributes[key] = values
    if name == "LOCAL_RESPONSE_NORMALIZATION":
        attributes["size"] = 2 * attributes.pop("radius", 0) + 1
    return attributes
