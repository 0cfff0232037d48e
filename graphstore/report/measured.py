"""Measured metrics as further columns of a table of models. A prediction is never among them."""

from collections import defaultdict
from typing import NamedTuple

from graphstore.db.calibrations import Run
from graphstore.db.spelling import sql_text
from graphstore.errors import QueryError, did_you_mean
from graphstore.report.selection import Record, records
from graphstore.store import Store


class Value(NamedTuple):
    run: Run
    value: float


def run_arguments(run: Run) -> str:
    """As the named arguments of a macro, each with a comma before it."""
    given = zip(Run._fields, run.parameters)
    return "".join(f", {name} := {sql_text(text)}" for name, text in given if text is not None)


def metrics_of(store: Store, run: Run, where: str = "") -> dict[str, dict[str, list[Value]]]:
    """By metric, then by model: what holds for it as it is now."""
    found: dict[str, dict[str, list[Value]]] = defaultdict(lambda: defaultdict(list))
    if records(store, "SELECT 1 FROM measurements LIMIT 1"):
        for row in records(store, f"FROM model_metrics({run_arguments(run).removeprefix(', ')}){where}"):
            measured_on = Run(row["device"], row["runtime"], row["settings"])
            found[row["metric"]][row["model"]].append(Value(measured_on, row["value"]))
    return dict(sorted(found.items()))


def metric_names(store: Store) -> list[str]:
    return [row["metric"] for row in records(store, "SELECT DISTINCT metric FROM measurements ORDER BY 1")]


def require_device(store: Store, device: str | None) -> None:
    if device is not None:
        query = " UNION ".join(f"SELECT device FROM {table}" for table in ("devices", "measurements", "calibrations"))
        known = [row["device"] for row in records(store, query) if row["device"] is not None]
        if device.lower() not in map(str.lower, known):
            hint = did_you_mean(device, known) or " `graphstore device` lists them"
            raise QueryError(f"there is no device named {device!r}.{hint}")


def add_metrics(store: Store, rows: list[Record], run: Run, where: str = "") -> list[str]:
    """Returns the new columns. A metric that was measured in several ways has one for each, named after it."""
    columns: dict[str, dict[str, float]] = defaultdict(dict)
    models = {row["model"] for row in rows}
    for metric, by_model in metrics_of(store, run, where).items():
        values = [(model, value) for model, own in by_model.items() if model in models for value in own]
        is_plain = len({str(value.run) for _, value in values}) == 1 and metric not in rows[0]
        for model, value in values:
            columns[metric if is_plain else f"{metric} ({str(value.run) or 'measured'})"][model] = value.value
    for row in rows:
        row |= {name: values.get(row["model"]) for name, values in columns.items()}
    return sorted(columns)


def metric_text(value: float | None) -> str:
    return "-" if value is None else format(value, ".4g" if abs(value) < 1000 else ".0f")
