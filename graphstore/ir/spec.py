"""What is known of a tensor once dimensions are bound.

Equal specs are nearly always one object, so that repeated layers are inferred and costed once.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphstore.ir.dtypes import bytes_for
from graphstore.metrics import exact_sum

Array = NDArray[Any]
# None for an axis of unknown size.
Shape = tuple[int | None, ...]


@dataclass(slots=True, eq=False)
class Spec:
    dtype: str | None
    shape: Shape | None
    elements: int | None
    bytes: int | None
    value: Array | None = None
    # True where `value` is not known, as in the shape of a tensor with an unbound axis.
    unknown: Array | None = None
    # The members of a sequence, which has no shape of its own.
    items: tuple["Spec", ...] | None = None

    @property
    def known_value(self) -> Array | None:
        return self.value if self.unknown is None else None

    def without_value(self) -> "Spec":
        return self if self.value is None else spec_of(self.dtype, self.shape)


@lru_cache(maxsize=65_536)
def spec_of(dtype: str | None, shape: Shape | None) -> Spec:
    elements = None if shape is None or None in shape else prod(shape)  # type: ignore[arg-type]
    return Spec(dtype, shape, elements, bytes_for(dtype, elements))


@lru_cache(maxsize=16_384)
def with_bytes(spec: Spec, size: int | None) -> Spec:
    """For a tensor whose dtype and shape do not give its bytes, such as a weight with its scales."""
    return Spec(spec.dtype, spec.shape, spec.elements, size)


@lru_cache(maxsize=16_384)
def spec_from_bytes(dtype: str, shape: tuple[int, ...], data: bytes, unknown: bytes | None = None) -> Spec:
    value = np.frombuffer(data, dtype).reshape(shape)
    mask = None if unknown is None else np.frombuffer(unknown, bool).reshape(shape)
    return Spec(dtype, shape, value.size, len(data), value, mask)


def spec_with_value(value: Array, unknown: Array | None = None) -> Spec:
    dtype = _name_of(value.dtype)
    if unknown is None or not unknown.any():
        return spec_from_bytes(dtype, value.shape, value.tobytes())
    return spec_from_bytes(dtype, value.shape, value.tobytes(), unknown.tobytes())


@lru_cache(maxsize=64)
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # numpy works it out each time, slowly


def sequence_of(dtype: str | None, items: tuple[Spec, ...]) -> Spec:
    elements = exact_sum(item.elements for item in items)
    return Spec(dtype, None, elements, bytes_for(dtype, elements), items=items)


def common_spec(first: Spec, second: Spec) -> Spec:
    """All that holds for a tensor that may be either."""
    dtype = first.dtype or second.dtype
    if first.items is not None and second.items is not None and len(first.items) == len(second.items):
        return sequence_of(dtype, tuple(map(common_spec, first.items, second.items)))
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return spec_of(dtype, None)
    return spec_of(dtype, tuple(a if a == b else None for a, b in zip(first.shape, second.shape)))


UNKNOWN = spec_of(None, None)
