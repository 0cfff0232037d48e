"""Table `calibrations`: those that ship with graphstore, and those that `calibrate` has fitted."""

import csv
from collections.abc import Mapping
from typing import Any, NamedTuple

from duckdb import DuckDBPyConnection as Connection

from graphstore.db import SHIPPED_CALIBRATIONS
from graphstore.db.spelling import values_query

_TEXT_COLUMNS = ("device", "runtime", "kernel_class", "source")
_SAME_RUN = "lower(device) = lower($1) AND lower(runtime) = lower($2) AND settings = $3::MAP(VARCHAR, VARCHAR)"


class Run(NamedTuple):
    """How a model is run. When choosing among runs, None is any, and so is a setting that is not named."""

    device: str | None = None
    runtime: str | None = None
    settings: Mapping[str, object] | None = None

    @property
    def parameters(self) -> list[Any]:
        """For the arguments `device`, `runtime` and `settings` of a macro."""
        return [self.device, self.runtime, self.settings_text]

    @property
    def settings_text(self) -> str | None:
        """As DuckDB casts it to a map."""
        if not self.settings:
            return None
        pairs = ("=".join(map(_quoted, (name, str(value)))) for name, value in sorted(self.settings.items()))
        return "{" + ", ".join(pairs) + "}"

    def __str__(self) -> str:
        settings = (f"{name}={value}" for name, value in (self.settings or {}).items())
        return " ".join(filter(None, [self.device, self.runtime, *settings]))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def shipped_rows(table: str) -> str:
    """A query of the shipped calibrations that the user has not fitted anew in `table`."""
    with open(SHIPPED_CALIBRATIONS, encoding="utf-8", newline="") as file:
        rows = [{name: _value(name, text) for name, text in row.items()} for row in csv.DictReader(file)]
    return f"""
        SELECT * REPLACE (bits::INTEGER AS bits, measurement_count::INTEGER AS measurement_count),
               '{{}}'::MAP(VARCHAR, VARCHAR) AS settings, true AS is_shipped
        FROM {values_query(rows)} WHERE (device, runtime) NOT IN (
            SELECT (lower(device), lower(runtime)) FROM {table} WHERE NOT is_shipped AND cardinality(settings) = 0)"""


def _value(column: str, text: str) -> str | float | None:
    if column in _TEXT_COLUMNS:
        return text
    return float(text) if text else None


def install_shipped(connection: Connection) -> None:
    connection.execute(
        f"DELETE FROM calibrations WHERE is_shipped; INSERT INTO calibrations BY NAME {shipped_rows('calibrations')}"
    )


def store_calibration(connection: Connection, run: Run, rows: list[dict[str, Any]]) -> None:
    """In place of any other for the same run, even a shipped one."""
    from graphstore.db.records import insert_records

    connection.execute(
        f"DELETE FROM calibrations WHERE {_SAME_RUN}", [run.device, run.runtime, run.settings_text or "{}"]
    )
    owner = run._asdict() | {"settings": sorted((run.settings or {}).items()), "is_shipped": False}
    insert_records(connection, "calibrations", [row | owner for row in rows])


def own_calibrations(connection: Connection) -> dict[str, Any]:
    """The rows that `calibrate` wrote, as an Arrow table for each of its tables."""
    queries = {
        "calibrations": "FROM calibrations WHERE NOT is_shipped",
        "server_calibrations": "FROM server_calibrations",
    }
    return {table: connection.sql(query).to_arrow_table() for table, query in queries.items()}


def add_calibrations(connection: Connection, rows: Mapping[str, Any], replace: bool) -> None:
    """Those of another database. Where both have fitted the same run, ours stays unless `replace`."""
    same_server = "lower(i.device) = lower(c.device) AND lower(i.runtime) = lower(c.runtime)"
    for table, same, gives_way in (
        ("calibrations", f"{same_server} AND i.settings = c.settings", f"is_shipped OR {replace}"),
        ("server_calibrations", same_server, replace),
    ):
        connection.register("incoming", rows[table])
        connection.execute(f"""
            DELETE FROM {table} c WHERE ({gives_way}) AND EXISTS (FROM incoming i WHERE {same});
            INSERT INTO {table} BY NAME FROM incoming i ANTI JOIN {table} c ON {same}""")
