"""Reads limits such as 5G, 200MiB and 10%, with no rounding."""

import math
import re
from fractions import Fraction

from graphstore.errors import GraphstoreError, did_you_mean
from graphstore.metrics import TOTALS

# No total, since it takes a plan to know it.
ARENA = "arena_bytes"
# A budget on a lower bound would let anything pass.
COLUMNS = tuple(
    name for name, total in TOTALS.items()
    if total.unit in ("count", "bytes", "number") and all(other.lower_bound != name for other in TOTALS.values())
) + (ARENA,)  # fmt: skip

_PREFIXES = "kMGTPE"
_COUNT_UNITS = {"": 1, "K": 1000} | {prefix: 1000**power for power, prefix in enumerate(_PREFIXES, 1)}
_BYTE_UNITS = (
    _COUNT_UNITS
    | {f"{prefix}B": factor for prefix, factor in _COUNT_UNITS.items()}
    | {f"{prefix.upper()}iB": 1024**power for power, prefix in enumerate(_PREFIXES, 1)}
)
_NUMBER = r"(?:\d{1,40}(?:_\d{1,40}){0,13}(?:\.\d{1,40})?|\.\d{1,40})(?:[eE][+-]?\d{1,2})?"


def require_column(column: str) -> None:
    if column not in COLUMNS:
        offered = did_you_mean(column.lower(), COLUMNS) or f" Choose from: {', '.join(COLUMNS)}"
        raise GraphstoreError(f"{column!r} is not a total that can be limited.{offered}")


def parse_limit(column: str, limit: str | float) -> int:
    """The greatest count that is within `limit`."""
    require_column(column)
    return parse_amount(limit, column, column == ARENA or TOTALS[column].unit == "bytes")


def parse_metric_limit(metric: str, limit: str | float) -> float:
    if not re.fullmatch(rf"[+-]?{_NUMBER}", str(limit).strip(), re.ASCII):
        raise GraphstoreError(f"{limit!r} is not a limit for {metric}. Give a number in its own unit, such as 20")
    return float(limit)


def parse_amount(limit: str | float, column: str, is_bytes: bool) -> int:
    """`column` names the subject in an error."""
    units = _BYTE_UNITS if is_bytes else _COUNT_UNITS
    match = re.fullmatch(rf"({_NUMBER})\s*([A-Za-z]*)", str(limit).strip(), re.ASCII)
    if not match:
        example = "200MiB" if is_bytes else "5G"
        raise GraphstoreError(f"{limit!r} is not an amount for {column}. Give a number such as {example} or 1.5e9")
    number, unit = match.groups()
    if unit not in units:
        # People write 7B for seven billion parameters, and 5GFLOPs.
        meant = {"b": "G"}.get(unit.lower(), unit[0].lower()) if not is_bytes else unit
        near = next((known for known in units if known.lower() == meant.lower()), None)
        offered = f" Did you mean '{number}{near}'?" if near else ""
        choices = "B, kB, MB, GB, TB, KiB, MiB, GiB or TiB" if is_bytes else "k, M, G, T, P or E"
        raise GraphstoreError(f"{unit!r} is not a unit of {column}, which takes {choices}.{offered}")
    return math.floor(Fraction(number) * units[unit])


def parse_growth(column: str, growth: str) -> Fraction:
    """A percentage, as a share. The sign is required, since 0.5 could mean half or half a percent."""
    require_column(column)
    text = str(growth).strip()
    match = re.fullmatch(rf"([+-]?{_NUMBER})\s*%", "0%" if text == "0" else text, re.ASCII)
    if not match or Fraction(match[1]) < -100:
        raise GraphstoreError(f"{growth!r} is not a growth for {column}. Give a percentage such as 10%, 0% or -25%")
    return Fraction(match[1]) / 100
