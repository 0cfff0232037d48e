"""A checkpoint's tensors as weights: each quantised one together with its scales, zero points and indices."""

import re
from dataclasses import dataclass, field

from graphstore.formats.checkpoint.files import Saved
from graphstore.formats.fields import Field
from graphstore.formats.quantization.layouts import unsigned
from graphstore.ir.dtypes import DTYPES

# The endings of a weight's packed values, in GPTQ and AWQ, compressed-tensors, MXFP4, HQQ, EXL2 and AQLM.
_VALUES = ((re.compile(r"\.(qweight|weight_packed|W_q|q_weight|codes)$"), ".weight"), (re.compile(r"[._]blocks$"), ""))
# The endings of what is stored beside a weight that is no module's own, as a stack of experts is.
_BESIDE_BARE = re.compile(r"[._](scales|scale_inv|(weight_|input_|activation_)?scale(_2)?)$")


@dataclass(slots=True)
class Weight:
    # The tensor that holds its values, by its name in the file, and the rest.
    name: str
    values: Saved
    extras: dict[str, Saved] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        return self.values.bytes + sum(extra.bytes for extra in self.extras.values())

    @property
    def is_packed(self) -> bool:
        """Each stored element may hold several values."""
        return bool(self.extras) and _is_integer(self.values)

    def extra(self, ending: str) -> Saved | None:
        return next((extra for name, extra in self.extras.items() if name.endswith(ending)), None)

    def dtype_at(self, bits: float) -> str | None:
        """The type of its values, given how many bits each one has."""
        stored = self.values.dtype
        if not self.is_packed or bits == DTYPES[stored or ""].block_bits:
            return stored
        if self.name.endswith("blocks"):
            return "mxfp4"
        if self.extra("bitsandbytes__nf4"):
            return "nf4"
        scales = self.extra("scales")
        # Integers are packed into words, and 4-bit floats into bytes. MLX's floats have one-byte scales.
        if (stored in ("uint8", "int8") and not self.name.endswith("W_q")) or (scales and scales.dtype == "uint8"):
            return {4: "float4e2m1", 8: "float8e4m3fn"}.get(round(bits))
        return unsigned(round(bits))

    def stated_bits(self, scheme: Field) -> int | None:
        """The bits of each packed value, for a weight whose logical shape no graph gives."""
        zeros, scales = self.extra(".qzeros"), self.extra(".scales")
        if zeros and scales and scales.elements:
            return round(8 * zeros.bytes / scales.elements) or None
        if self.values.dtype == "int8":
            is_fp4 = scheme.get("expert_dtype").value == "fp4" and "experts" in self.name
            return 4 if is_fp4 else 8
        if self.values.dtype == "uint8" and not self.name.endswith("W_q"):
            return 4
        if self.name.endswith("weight_packed"):
            groups = scheme.get("config_groups", {}).entries().values()
            stated = {group.get("weights", {}).get("num_bits", 0).integer() for group in groups}
            return (stated.pop() or None) if len(stated) == 1 else None
        own = scheme.get(self.name.removesuffix(".weight"))
        is_mlx = self.values.dtype == "uint32"
        return ((own if isinstance(own.value, dict) else scheme).get("bits", 0).integer() or None) if is_mlx else None


def _is_integer(saved: Saved) -> bool:
    return saved.dtype is not None and DTYPES[saved.dtype].kind == "int"


def _is_quantized(saved: Saved) -> bool:
    return _is_integer(saved) or saved.dtype is None or (DTYPES[saved.dtype].block_bits or 0) <= 8


def weights_in(tensors: dict[str, Saved]) -> dict[str, Weight]:
    """By the names that they would have without quantisation."""
    quantized, rest = {}, {}
    for name, saved in tensors.items():
        plain = name
        for pattern, ending in _VALUES:
            plain = pattern.sub(ending, plain)
        # bitsandbytes may pack its values into elements of any type.
        is_four_bit = f"{name}.absmax" in tensors
        is_values = plain.endswith((".weight", "_proj")) and len(saved.shape) > 1
        if is_four_bit or (is_values and _is_quantized(saved) and plain not in quantized):
            quantized[plain] = Weight(
                name, saved._replace(dtype="uint8", shape=(saved.bytes,)) if is_four_bit else saved
            )
        else:
            rest[name] = saved

    weights = dict(quantized)
    for name, saved in rest.items():
        # Whatever else a quantised module stores, its bias aside, belongs to its weight.
        module = name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
        owner = quantized.get(_BESIDE_BARE.sub("", name)) or quantized.get(f"{module}.weight")
        if owner and not name.endswith("bias"):
            owner.extras[name] = saved
        else:
            weights[name] = Weight(name, saved)
    return weights
