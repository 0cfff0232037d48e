"""A checkpoint's tensors as weights: each quantised one together with its scales, zero points and indices."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from graphstore.formats.checkpoint.files import Saved
from graphstore.formats.quantization.layouts import FP4, FP8, Matrix, unsigned
from graphstore.formats.quantization.schemes import Scheme, spellings_of
from graphstore.formats.weights import is_narrow
from graphstore.ir.dtypes import DTYPES

# The endings of a weight's packed values, in GPTQ and AWQ, compressed-tensors, MXFP4, HQQ, EXL2, AQLM and torchao.
_VALUES = (
    (re.compile(r"\.(qweight|weight_packed|W_q|q_weight|codes|_weight_qdata)$"), ".weight"),
    (re.compile(r"[._]blocks$"), ""),
)
# The endings of what is stored beside a weight that is no module's own, as a stack of experts is.
_BESIDE_BARE = re.compile(r"[._](scales|scale_inv|(weight_|input_|activation_)?scale(_2)?)$")
# Integers that are no weight: positions, masks and routing tables.
_INDICES = re.compile(r"(index|indices|idx|ids|mask|bias|2eid|map)$")
_FLOATS_BY_BITS = {4: FP4, 6: "float6e2m3", 8: FP8}
# The values that share a one-byte scale, in NVFP4 and in the MX formats.
_VALUES_PER_SCALE = {FP8: 16, "uint8": 32, "float8e8m0": 32}
# The methods whose int8 tensors hold one value in each byte. "" is a checkpoint that states none.
_PLAIN_INT8 = ("", "compressed-tensors", "bitsandbytes", "modelopt", "quark", "smoothquant", "w8a8_int8", "eetq")
# Any whole number of groups divides it.
_ANY_MATRIX = Matrix("projection", 2**16, 2**16, 1, 2)


class Packing(NamedTuple):
    dtype: str | None
    # For each value, without the scales.
    bits: int


@dataclass(slots=True)
class Weight:
    # The tensor that holds its values, by its name in the file, and the rest.
    name: str
    values: Saved
    extras: dict[str, Saved] = field(default_factory=dict)
    # Each stored element may hold several values.
    is_packed: bool = False
    # How it does, where that is known.
    packing: Packing | None = None

    @property
    def bytes(self) -> int:
        return self.values.bytes + sum(extra.bytes for extra in self.extras.values())

    @property
    def elements(self) -> int | None:
        """Of the weight that it stands for."""
        if not self.is_packed:
            return self.values.elements
        return self.packing and 8 * self.values.bytes // self.packing.bits

    @property
    def padding(self) -> int:
        """How many of those may only fill the last word of a row."""
        if self.packing and self.name.endswith("weight_packed") and self.values.dtype == "int32":
            return self.values.shape[0] * (32 // self.packing.bits - 1)
        return 0

    def extra(self, *endings: str) -> Saved | None:
        """The largest with such a name, since a scale for the whole matrix may stand beside those of its groups."""
        named = [extra for name, extra in self.extras.items() if name.endswith(endings)]
        return max(named, key=lambda extra: extra.elements, default=None)

    def dtype_at(self, bits: float) -> str | None:
        """The type of its values, given how many bits a graph says that each one has."""
        if not self.is_packed:
            return self.values.dtype
        if self.packing:
            return self.packing.dtype
        return self.values.dtype if bits == DTYPES[self.values.dtype or ""].block_bits else unsigned(round(bits))


def _packing_of(weight: Weight, scheme: Scheme) -> Packing | None:
    """From what the file itself shows, or else from the config. Never from a guess."""
    if weight.extra(".absmax"):
        return Packing("nf4" if weight.extra("bitsandbytes__nf4") else FP4, 4)
    if weight.name.endswith("blocks"):
        return Packing("mxfp4", 4)
    zeros, scales = weight.extra(".qzeros"), weight.extra(".scales")
    if zeros and scales and scales.elements and (bits := round(8 * zeros.bytes / scales.elements)):
        return Packing(unsigned(bits), bits)
    if weight.values.dtype in ("uint8", "int8"):
        return _packing_in_bytes(weight, scheme)
    if scheme.method in ("mlx", "compressed-tensors") and weight.name.endswith((".weight", ".weight_packed")):
        layout = scheme.packed_layout_of(spellings_of(weight.name.rpartition(".")[0]), _ANY_MATRIX)
        if layout and layout.dtype:
            bits = DTYPES[layout.dtype].block_bits or 8
            return Packing(unsigned(bits) if DTYPES[layout.dtype].kind == "int" else layout.dtype, bits)
    return None


def _packing_in_bytes(weight: Weight, scheme: Scheme) -> Packing | None:
    values, scales = weight.values, weight.extra("scale", "scales", "scale_inv")
    if scheme.method == "bitnet" and values.dtype == "uint8":
        return Packing("uint2", 2)
    if scales and scales.dtype in _VALUES_PER_SCALE and scales.elements and scales.shape[:-1] == values.shape[:-1]:
        bits, rest = divmod(8 * values.bytes, scales.elements * _VALUES_PER_SCALE[scales.dtype])
        return Packing(_FLOATS_BY_BITS[bits], bits) if bits in _FLOATS_BY_BITS and not rest else None
    is_plain = values.dtype == "int8" and scheme.method in _PLAIN_INT8 and weight.name.endswith((".weight", "_proj"))
    return Packing("int8", 8) if is_plain else None


def _is_integer(saved: Saved) -> bool:
    return saved.dtype is not None and DTYPES[saved.dtype].kind == "int"


def _values_in(tensors: dict[str, Saved]) -> dict[str, Weight]:
    """The quantised weights, as yet without what is stored beside them."""
    found: dict[str, Weight] = {}
    unknown: dict[str, Weight] = {}
    for name, saved in tensors.items():
        plain = name
        for pattern, ending in _VALUES:
            plain = pattern.sub(ending, plain)
        if f"{name}.absmax" in tensors:
            # bitsandbytes may pack its values into elements of any type.
            found[plain] = Weight(name, saved._replace(dtype="uint8", shape=(saved.bytes,)))
        elif len(saved.shape) < 2 or saved.dtype == "bool":
            continue
        elif plain.endswith((".weight", "_proj")):
            if _is_integer(saved) or saved.dtype is None or is_narrow(saved.dtype):
                found.setdefault(plain, Weight(name, saved))
        elif _is_integer(saved) and saved.dtype != "int64" and not _INDICES.search(name):
            # In a layout that is not known, a module's largest matrix of integers holds its values.
            plain = name.rpartition(".")[0] + ".weight"
            if plain not in tensors and (plain not in unknown or saved.bytes > unknown[plain].values.bytes):
                unknown[plain] = Weight(name, saved)
    # The scales of a stack of experts may be integers too.
    return {plain: w for plain, w in unknown.items() if _BESIDE_BARE.sub("", w.name) not in found} | found


def weights_in(tensors: dict[str, Saved], scheme: Scheme) -> dict[str, Weight]:
    """By the names that they would have without quantisation."""
    quantized = _values_in(tensors)
    weights, taken = dict(quantized), {weight.name for weight in quantized.values()}
    for name, saved in tensors.items():
        if name in taken:
            continue
        # Whatever else a quantised module stores, its bias aside, belongs to its weight.
        module = name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
        owner = quantized.get(_BESIDE_BARE.sub("", name)) or quantized.get(f"{module}.weight")
        if owner and not name.endswith("bias"):
            owner.extras[name] = saved
        else:
            weights[name] = Weight(name, saved)
    for weight in quantized.values():
        if _is_integer(weight.values):
            weight.is_packed, weight.packing = True, _packing_of(weight, scheme)
    return weights
