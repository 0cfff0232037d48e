"""Element types and their sizes, down to sub-byte and block-quantised ones."""

from dataclasses import dataclass
from typing import Literal

from graphstore.errors import ModelError, did_you_mean

Kind = Literal["float", "int", "bool", "block", "string"]

_FLOAT_BITS = {
    "float64": 64, "float32": 32, "float16": 16, "bfloat16": 16,
    "float8e4m3fn": 8, "float8e4m3fnuz": 8, "float8e5m2": 8, "float8e5m2fnuz": 8, "float8e8m0": 8,
    "float6e2m3": 6, "float6e3m2": 6, "float4e2m1": 4, "nf4": 4,
    "complex32": 32, "complex64": 64, "complex128": 128,
}  # fmt: skip

# GGML's layouts, as (elements, bytes) of one block.
_BLOCKS = {
    "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34),
    "q8_1": (32, 36), "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176),
    "q6_k": (256, 210), "q8_k": (256, 292), "iq1_s": (256, 50), "iq1_m": (256, 56),
    "iq2_xxs": (256, 66), "iq2_xs": (256, 74), "iq2_s": (256, 82), "iq3_xxs": (256, 98),
    "iq3_s": (256, 110), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq1_0": (256, 54),
    "tq2_0": (256, 66), "mxfp4": (32, 17), "nvfp4": (64, 36), "q1_0": (128, 18), "q2_0": (64, 18),
}  # fmt: skip

# The types whose values numpy holds natively, and so the only ones that are kept and folded.
NUMPY_DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"] + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
# The types of shapes, indices and masks, as opposed to quantised weights.
INDEX_DTYPES = frozenset(["bool", "int32", "int64", "uint32", "uint64"])

SPELLINGS = {
    "float": "float32", "double": "float64", "half": "float16", "bf16": "bfloat16", "long": "int64",
    "fp8": "float8e4m3fn", "f8e4m3": "float8e4m3fn", "f8e5m2": "float8e5m2", "fp4": "float4e2m1",
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (2, 4, 8, 16, 32, 64)},
}  # fmt: skip

# ONNX's numbers for dtypes, which attributes such as `Cast.to` use in every format.
DTYPE_OF_CODE: dict[int, str] = dict(
    enumerate(
        [
            "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16",
            "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn",
            "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0",
            "uint2", "int2", "float6e2m3", "float6e3m2",
        ],
        start=1,
    )
)  # fmt: skip
CODE_OF_DTYPE = {name: code for code, name in DTYPE_OF_CODE.items()}


@dataclass(frozen=True, slots=True)
class DType:
    """`block_elements` values take `block_bits` bits, a block's own scales included."""

    name: str
    kind: Kind
    block_bits: int | None
    block_elements: int = 1

    def bytes_for(self, elements: int) -> int | None:
        if self.block_bits is None:
            return None
        blocks = -(-elements // self.block_elements)
        return -(-blocks * self.block_bits // 8)


DTYPES: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        *(DType(name, "float", bits) for name, bits in _FLOAT_BITS.items()),
        *(DType(f"{sign}int{bits}", "int", bits) for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)),
        # GPTQ and MLX pack these across words.
        *(DType(f"uint{bits}", "int", bits) for bits in (3, 5, 6)),
        *(DType(name, "block", 8 * size, elements) for name, (elements, size) in _BLOCKS.items()),
        DType("bool", "bool", 8),
        DType("string", "string", None),
    )
}


def find_dtype(text: str) -> str | None:
    """The standard name for a usual spelling such as `fp16`, `F32` or `torch.float8_e5m2`."""
    name = text.strip().lower().removeprefix("torch.").replace("float8_", "float8")
    name = SPELLINGS.get(name, name)
    return name if name in DTYPES else None


def parse_dtype(text: str) -> str:
    name = find_dtype(text)
    if name is None:
        hint = did_you_mean(text, DTYPES) or " Use one such as float32, bfloat16, int8 or q4_k."
        raise ModelError(f"unknown dtype {text!r}.{hint}")
    return name


def bytes_for(dtype: str | None, elements: int | None) -> int | None:
    return None if dtype is None or elements is None else DTYPES[dtype].bytes_for(elements)


def is_worth_keeping(dtype: str | None, elements: int) -> bool:
    """Whether a stored tensor's data could decide a shape: a list of sizes, or a few scale factors."""
    return dtype in NUMPY_DTYPES and elements <= (1024 if dtype in INDEX_DTYPES else 16)
