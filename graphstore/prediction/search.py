"""The largest size of one dimension whose memory fits."""

from collections.abc import Callable
from fractions import Fraction
from itertools import count
from typing import Any, NamedTuple

# A dimension that still fits at this size has no bearing on memory.
_ENDLESS = 2**40
# A size at which the model cannot run is rounded up to each of these, since strides make only multiples valid.
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)


class Point(NamedTuple):
    size: int
    # None where the model cannot run, or a size is not known.
    needed: int | None
    row: dict[str, Any]
    reason: str | None

    def fits(self, capacity: int) -> bool:
        return self.needed is not None and self.needed <= capacity


Measure = Callable[[int], Point]


def largest(measure: Measure, low: Point, capacity: int) -> tuple[Point, Point | None]:
    """The last point that fits, and the first that does not; None if all do. `low` fits."""
    high: Point | None = None
    other: Point | None = None
    limit, turns = _ENDLESS + 1, count(1)
    while limit - low.size > 1:
        size = 2 * low.size + 1 if high is None else (low.size + limit) // 2
        # Memory is nearly linear, so a line is tried first. Every third turn halves, in case it is not.
        if other and other.needed is not None and low.needed is not None and next(turns) % 3:
            rise = Fraction(other.needed - low.needed, other.size - low.size)
            size = low.size + int((capacity - low.needed) / rise) if rise > 0 else 16 * size
        size = min(max(size, low.size + 1), limit - 1)
        point = _first_that_runs(measure, size, limit)
        has_high = high is not None and high.needed is not None
        if point.fits(capacity):
            low, other = point, high if has_high else low
        else:
            limit = size
            other = high = high if has_high and point.needed is None else point
    return low, high


def _first_that_runs(measure: Measure, size: int, limit: int) -> Point:
    """Or the failure at `size`."""
    tried = []
    for rounded in dict.fromkeys(-(-size // multiple) * multiple for multiple in _MULTIPLES):
        if rounded < limit:
            tried.append(measure(rounded))
            if tried[-1].needed is not None:
                return tried[-1]
    return tried[0]
