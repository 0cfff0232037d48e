"""Table `devices`: the few that ship with graphstore, and the user's own."""

import math
import tomllib
from collections.abc import Mapping
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Connection

from graphstore.db.catalog import labels_from
from graphstore.db.library import SHIPPED_FILE
from graphstore.db.spelling import values_query
from graphstore.errors import GraphstoreError, QueryError, did_you_mean
from graphstore.ir.dtypes import parse_dtype
from graphstore.limits import MAX_COUNT

# A way to multiply float32 tensors, which no tensor is stored in.
_TF32 = "tf32"


class Device(NamedTuple):
    peak_flops_per_second: Mapping[str, float]
    memory_bytes_per_second: float
    capacity_bytes: int | None = None
    source: str | None = None
    vector_flops_per_second: Mapping[str, float] = {}
    link_bytes_per_second: float | None = None


def shipped_devices() -> dict[str, Device]:
    devices = tomllib.loads(SHIPPED_FILE.read_text("utf-8"))
    return {name: Device(capacity_bytes=d.pop("capacity_mebibytes") * 2**20, **d) for name, d in devices.items()}


def install_shipped(connection: Connection) -> None:
    """A device of the user's own keeps its name."""
    connection.execute(f"DELETE FROM devices WHERE is_shipped; INSERT INTO devices BY NAME {shipped_rows('devices')}")


def shipped_rows(table: str) -> str:
    """A query of the shipped devices whose names the user has not taken in `table`."""
    rows = _rows(shipped_devices(), is_shipped=True)
    return f"FROM {rows} WHERE device NOT IN (SELECT lower(device) FROM {table} WHERE is_shipped IS NOT true)"


def set_device(connection: Connection, name: str, device: Device) -> None:
    peaks, vector, link = device.peak_flops_per_second, device.vector_flops_per_second, device.link_bytes_per_second
    labels_from([name, *filter(str.strip, [device.source or ""])], "a device's name or source")
    if not peaks:
        raise GraphstoreError("a device needs a peak for at least one dtype")
    rates = (*peaks.values(), *vector.values(), device.memory_bytes_per_second, *([] if link is None else [link]))
    if not all(math.isfinite(rate) and rate > 0 for rate in rates):
        raise GraphstoreError("a device's peaks and bandwidth must be numbers above 0")
    if device.capacity_bytes is not None and not 0 <= device.capacity_bytes <= MAX_COUNT:
        raise GraphstoreError("a device's capacity must be a number of bytes")
    connection.execute("DELETE FROM devices WHERE lower(device) = lower(?)", [name])
    connection.execute(f"INSERT INTO devices BY NAME FROM {_rows({name: device}, is_shipped=False)}")


def remove_device(connection: Connection, name: str) -> None:
    """A shipped device that it had replaced comes back."""
    known = dict(connection.execute("SELECT DISTINCT lower(device), is_shipped FROM devices").fetchall())
    if name.lower() not in known:
        raise QueryError(f"there is no device named {name!r}.{did_you_mean(name, known)}")
    if known[name.lower()]:
        raise GraphstoreError(f"{name!r} comes with graphstore. It can be replaced, but not removed")
    connection.execute("DELETE FROM devices WHERE lower(device) = lower(?)", [name])
    install_shipped(connection)


def _rows(devices: Mapping[str, Device], is_shipped: bool) -> str:
    """As a subquery with no parameters, so that a view can hold it."""
    rows = []
    for name, device in devices.items():
        peaks, vector = (
            {_TF32 if dtype.lower() == _TF32 else parse_dtype(dtype): float(rate) for dtype, rate in rates.items()}
            for rates in (device.peak_flops_per_second, device.vector_flops_per_second)
        )
        # A type with no matrix unit does its products on the vector units.
        for dtype, peak in (vector | peaks).items():
            own = {"peak_flops_per_second": peak, "vector_flops_per_second": vector.get(dtype)}
            own |= {rate: _real(getattr(device, rate)) for rate in ("memory_bytes_per_second", "link_bytes_per_second")}
            rows.append(device._asdict() | own | {"device": name, "dtype": dtype, "is_shipped": is_shipped})
    return values_query(rows)


def _real(rate: float | None) -> float | None:
    return None if rate is None else float(rate)
