"""A model's predicted time, beside how its calibration does on the models that were measured."""

from collections.abc import Iterator

from graphstore.explorer.runs import predictions, predictions_sql
from graphstore.explorer.viewed import Viewed
from graphstore.metrics import LATENCY
from graphstore.report.format import CRITICAL, time_text
from graphstore.report.html.blocks import Block, Figure, counted, log_axis, model_points
from graphstore.report.selection import Record, records


def _text(milliseconds: float) -> str:
    return time_text(milliseconds * 1000)


def calibration_blocks(viewed: Viewed) -> Iterator[Block]:
    known = viewed.run
    measured = f"SELECT model, value AS measured_ms {known.rows_of('model_metrics')} AND metric = '{LATENCY}'"
    sql = f"FROM ({measured})\nJOIN ({predictions_sql(known)}) USING (model)"
    timed = records(viewed.file, measured) if known.is_measured else []
    predicted = predictions(viewed.file, known) if timed else {}
    pairs = [row | predicted[row["model"]] for row in timed if predicted[row["model"]]["predicted_ms"]]

    fit = records(viewed.file, f"SELECT measurement_count, median_error {known.rows_of('_calibrations')}")[0]
    note = f"{_own_prediction(viewed)} The calibration learnt from {counted(fit['measurement_count'], 'time')}."
    if fit["median_error"] is not None:
        note += f" Its median error on models left out of the fit is {fit['median_error']:.0%}."
    note += " Points that were in the fit lie closer." if pairs else " No model here is measured on it at its sizes."
    yield Block("Predicted against measured", sql, note, {"": _figure(pairs, viewed.model)} if pairs else {})


def _own_prediction(viewed: Viewed) -> str:
    run = viewed.run.run
    rows = viewed.store.predict(viewed.model, device=run.device or "", runtime=run.runtime, settings=run.settings)
    row = min(rows.to_dicts(), key=lambda row: len(row["settings"]))
    if row[LATENCY] is None:
        return f"This model has no prediction: {row['note']}."
    interval = f"{_text(row['low_ms'])} to {_text(row['high_ms'])}" + (f"; {row['note']}" if row["note"] else "")
    return f"This model: ~{_text(row[LATENCY])} ({interval})."


def _figure(pairs: list[Record], model: str) -> Figure:
    measured, predicted = ([row[name] for row in pairs] for name in ("measured_ms", "predicted_ms"))
    details = [[f"measured {_text(real)}", f"predicted {_text(guess)}"] for real, guess in zip(measured, predicted)]
    points = model_points(pairs, measured, predicted, details)
    points["marker"]["color"] = [CRITICAL if row["model"] == model else points["marker"]["color"] for row in pairs]
    ends = [min(*measured, *predicted), max(*measured, *predicted)]
    diagonal = {"type": "scatter", "mode": "lines", "hoverinfo": "skip", "showlegend": False, "x": ends, "y": ends}
    return {
        "data": [diagonal | {"line": {"color": "#8b95a1", "width": 1}}, points],
        "layout": {"xaxis": log_axis("measured (ms)"), "yaxis": log_axis("predicted (ms)")},
    }
