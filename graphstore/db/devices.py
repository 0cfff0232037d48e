"""Table `devices`: the few that ship with graphstore, and the user's own."""

import math
import tomllib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Connection

from graphstore.db import SHIPPED_DEVICES
from graphstore.db.catalog import fetch_dicts, labels_from
from graphstore.db.spelling import values_query
from graphstore.errors import GraphstoreError, QueryError, did_you_mean
from graphstore.ir.dtypes import parse_dtype
from graphstore.limits import MAX_COUNT, MAX_RECIPE_COUNT

# A way to multiply float32 tensors, which no tensor is stored in.
_TF32 = "tf32"
_BY_DTYPE = ("peak_flops_per_second", "vector_flops_per_second")
_BANDWIDTHS = ("memory_bytes_per_second", "link_bytes_per_second", "network_bytes_per_second")


class Device(NamedTuple):
    name: str
    peak_flops_per_second: Mapping[str, float]
    memory_bytes_per_second: float
    capacity_bytes: int | None = None
    source: str | None = None
    vector_flops_per_second: Mapping[str, float] = {}
    link_bytes_per_second: float | None = None
    # None where the link joins any number of them.
    cards_per_node: int | None = None
    network_bytes_per_second: float | None = None

    def peak(self, dtype: str) -> float | None:
        """For a contraction, as `_timed` in queries/05_roofline.sql has it.

        AMD's FP8 is the `fnuz` kind. A device with no unit for a small float unpacks it to 16 bits.
        """
        names = [dtype, dtype.replace("uint", "int"), dtype.removesuffix("fn") + "fnuz"]
        if dtype.startswith(("float8", "float4")):
            names += ["bfloat16", "float16"]
        return next((self.peak_flops_per_second[name] for name in names if name in self.peak_flops_per_second), None)

    def spans_nodes(self, ranks: int, stride: int = 1) -> bool:
        return self.cards_per_node is not None and ranks * stride > self.cards_per_node

    def link_rate(self, ranks: int, stride: int = 1) -> float | None:
        """Bytes a second that each rank of a ring sends. A node's ranks share the crossing among their adapters."""
        if self.cards_per_node is None or not self.spans_nodes(ranks, stride):
            return self.link_bytes_per_second
        if self.network_bytes_per_second is None:
            return None
        crossing = self.network_bytes_per_second * max(self.cards_per_node // stride, 1)
        return min(crossing, self.link_bytes_per_second or crossing)


def shipped_devices() -> list[Device]:
    devices = tomllib.loads(SHIPPED_DEVICES.read_text("utf-8"))
    return [Device(name, capacity_bytes=round(d.pop("capacity_gibibytes") * 2**30), **d) for name, d in devices.items()]


def read_device(connection: Connection, name: str) -> Device:
    """In any case, or by the start of its name, such as h100, if only one begins so."""
    rows = fetch_dicts(connection, "FROM devices ORDER BY device, dtype")
    known = list(dict.fromkeys(row["device"] for row in rows))
    begun = [other for other in known if other.lower().startswith(name.lower() + "-")]
    same = [other for other in known if other == name] or [other for other in known if other.lower() == name.lower()]
    if not same and len(begun) != 1:
        hint = did_you_mean(name, known) or " `graphstore device` lists them."
        raise QueryError(f"there is no device named {name!r}.{hint}")
    rows = [row for row in rows if row["device"] == (same or begun)[0]]
    figures = dict(rows[0])
    for column in _BY_DTYPE:
        figures[column] = {row["dtype"]: row[column] for row in rows if row[column]}
    return Device(figures["device"], **{column: figures[column] for column in Device._fields[1:]})


def install_shipped(connection: Connection) -> None:
    """A device of the user's own keeps its name."""
    connection.execute(f"DELETE FROM devices WHERE is_shipped; INSERT INTO devices BY NAME {shipped_rows('devices')}")


def shipped_rows(table: str) -> str:
    """A query of the shipped devices whose names the user has not taken in `table`."""
    rows = _rows(shipped_devices(), is_shipped=True)
    typed = f"SELECT * REPLACE (cards_per_node::INTEGER AS cards_per_node) FROM {rows}"
    return f"{typed} WHERE device NOT IN (SELECT lower(device) FROM {table} WHERE is_shipped IS NOT true)"


def set_device(connection: Connection, device: Device) -> None:
    name, peaks, vector = device.name, device.peak_flops_per_second, device.vector_flops_per_second
    labels_from([name, *filter(str.strip, [device.source or ""])], "a device's name or source")
    if not peaks:
        raise GraphstoreError("a device needs a peak for at least one dtype")
    links = [rate for rate in (device.link_bytes_per_second, device.network_bytes_per_second) if rate is not None]
    rates = (*peaks.values(), *vector.values(), device.memory_bytes_per_second, *links)
    if not all(math.isfinite(rate) and rate > 0 for rate in rates):
        raise GraphstoreError("a device's peaks and bandwidth must be numbers above 0")
    if device.capacity_bytes is not None and not 0 <= device.capacity_bytes <= MAX_COUNT:
        raise GraphstoreError("a device's capacity must be a number of bytes")
    if device.cards_per_node is not None and not 0 < device.cards_per_node <= MAX_RECIPE_COUNT:
        raise GraphstoreError(f"a node has from 1 to {MAX_RECIPE_COUNT:,} cards")
    connection.execute("DELETE FROM devices WHERE lower(device) = lower(?)", [name])
    connection.execute(f"INSERT INTO devices BY NAME FROM {_rows([device], is_shipped=False)}")


def remove_device(connection: Connection, name: str) -> None:
    """A shipped device that it had replaced comes back."""
    known = dict(connection.execute("SELECT DISTINCT lower(device), is_shipped FROM devices").fetchall())
    if name.lower() not in known:
        raise QueryError(f"there is no device named {name!r}.{did_you_mean(name, known)}")
    if known[name.lower()]:
        raise GraphstoreError(f"{name!r} comes with graphstore. It can be replaced, but not removed")
    connection.execute("DELETE FROM devices WHERE lower(device) = lower(?)", [name])
    install_shipped(connection)


def _rows(devices: Iterable[Device], is_shipped: bool) -> str:
    """As a subquery with no parameters, so that a view can hold it."""
    rows = []
    for device in devices:
        figures = device._asdict()
        name = figures.pop("name")
        peaks, vector = (
            {_TF32 if dtype.lower() == _TF32 else parse_dtype(dtype): float(rate) for dtype, rate in rates.items()}
            for rates in (device.peak_flops_per_second, device.vector_flops_per_second)
        )
        # A type with no matrix unit does its products on the vector units.
        for dtype, peak in (vector | peaks).items():
            own = {"peak_flops_per_second": peak, "vector_flops_per_second": vector.get(dtype)}
            own |= {rate: _real(getattr(device, rate)) for rate in _BANDWIDTHS}
            rows.append(figures | own | {"device": name, "dtype": dtype, "is_shipped": is_shipped})
    return values_query(rows)


def _real(rate: float | None) -> float | None:
    return None if rate is None else float(rate)
