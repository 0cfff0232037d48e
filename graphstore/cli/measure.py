"""measure, calibrate and predict"""

import sys
from functools import partial
from typing import Any

import click

from graphstore.cli import options
from graphstore.cli.options import has_models, open_store, say
from graphstore.cli.progress import finish_batch, run_batch
from graphstore.errors import GraphstoreError, some_names
from graphstore.metrics import LATENCY, TOKEN_TIMES
from graphstore.report.format import dims_text
from graphstore.report.table import READABLE_FORMATS, Figure, write_paragraph, write_rows

_MAX_UNKNOWN_LISTED = 20
_PREDICTED = "These are predictions, not measurements. Four real times in five lie between low and high."


@click.group("measure")
def measure_command() -> None:
    """Store measured latencies and other results.

    \b
    Examples:
      graphstore measure import results.csv --device pi5 --runtime litert --by threads
      graphstore measure run mobilenet_v2 --device laptop
    """


@measure_command.command("import")
@click.argument("file")
@click.option("--device", help="The hardware, if there is no column `device`.")
@click.option("--runtime", help="The software, if there is no column `runtime`.")
@click.option("--by", multiple=True, metavar="COLUMN", help="A column of settings, such as threads. Repeatable.")
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="THEIRS=OURS",
    callback=options.pairs,
    help="Rename a column, as in time=latency_ms. Repeatable.",
)
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, where a CSV file leaves it open.")
@click.option("--model", metavar="MODEL", help="The stored variant that a result of `vllm bench serve` is about.")
@options.db_option
def import_command(file: str, **settings: Any) -> None:
    """Read results from a CSV, JSON or Parquet file.

    Column `model` names the model, and one such as `batch` is a size. Every other number is a metric, and time is
    `latency_ms`. Other text is kept as a note. Importing twice adds nothing.

    A server's times are `first_token_ms` and `next_token_ms`, at the sizes `prompt`, `generate` and `batch`. The JSON
    of `vllm bench serve --save-result` is read as that.

    \b
    Example:
      graphstore measure import results.csv --device pi5 --runtime litert --by threads
    """
    imported = open_store().measure_import(file, **settings)
    for role in ("metric", "size", "setting", "note"):
        if columns := [column for column, found in imported.columns.items() if found == role]:
            say(f"{role}s: {', '.join(columns)}")
    has_times = any(imported.columns.get(name) == "metric" for name in (LATENCY, *TOKEN_TIMES))
    if not has_times and (settings["device"] or "device" in imported.columns):
        say("There is no latency_ms to calibrate with. If a column holds milliseconds: --column THEIRS=latency_ms")
    for name, rows in list(imported.unknown_models.items())[:_MAX_UNKNOWN_LISTED]:
        say(f"Warning: no stored model is named {name!r}, so this is left out: row {some_names(list(map(str, rows)))}")
    if (more := len(imported.unknown_models) - _MAX_UNKNOWN_LISTED) > 0:
        say(
            f"Warning: so are the rows of {more:,} more names: {some_names(list(imported.unknown_models)[-more:], 200)}"
        )
    say(f"measurements: {imported.added:,} added, {imported.replaced:,} replaced, {imported.unchanged:,} unchanged")
    if not (imported.added or imported.replaced or imported.unchanged):
        raise GraphstoreError(f"{file} has no result for a stored model. `graphstore list` shows their names")


@measure_command.command("run")
@options.models_argument
@options.tag_filter_option
@click.option("--device", required=True, help="A name for this machine.")
@options.dim_option
@click.option("--threads", type=click.IntRange(min=1), help="Threads for ONNX Runtime. Default: all cores.")
@options.format_option
@options.db_option
def run_command(models: tuple[str, ...], form: str, **settings: Any) -> None:
    """Time ONNX models on this machine's processor, with ONNX Runtime.

    Each is warmed up and run for a second, in a process of its own. Weights that its file lacks get random values.

    \b
    Example:
      graphstore measure run mobilenet_v2 --device laptop --threads 1
    """
    store = open_store()
    _, outcomes = run_batch("Measuring", partial(store.measure_run, models, **settings))
    names = [outcome.model for outcome in outcomes if outcome.status == "measured"]
    result = store.sql(
        """SELECT model, value AS latency_ms, spread AS spread_ms, dims, settings, note FROM measurements
           WHERE list_contains($1::VARCHAR[], model) AND device = $2 AND metric = 'latency_ms'
           QUALIFY measured_at = max(measured_at) OVER (PARTITION BY model) ORDER BY model""",
        [names, settings["device"]],
    )
    if names or form not in READABLE_FORMATS:
        write_rows(sys.stdout, result.columns, result, form, readable=True)
    if passed_over := [outcome for outcome in outcomes if outcome.status == "passed over"]:
        say(f"passed over {some_names([str(outcome.model) for outcome in passed_over])}: {passed_over[0].reason}")
    finish_batch(outcomes)
    if not names:
        raise GraphstoreError("no model was measured")


@click.command("calibrate")
@options.run_options()
@options.jobs_option
@options.format_option
@options.db_option
def calibrate_command(form: str, **settings: Any) -> None:
    """Learn from the measured latencies what other models will take.

    Each device, runtime and combination of settings gets its own fit, in table `calibrations`.
    The errors are medians over models that were left out of the fit, together with their relatives.
    A server's times to the first and the next token adjust what `throughput` and `size` predict for it.

    \b
    Example:
      graphstore calibrate --device pi5 --runtime litert
    """
    from graphstore.db.calibrations import Run

    result = open_store().calibrate(**settings)
    if form not in READABLE_FORMATS:
        write_rows(sys.stdout, result.columns, result, form)
        return
    rows = {}
    for row in result.to_dicts():
        run = str(Run(row["device"], row["runtime"], row["settings"]))
        rows[run if row["metric"] == LATENCY else f"{run} {row['metric']}"] = row
    cells = [
        [
            run,
            row["model_count"],
            *(
                None if row[name] is None else Figure(f"{row[name]:.1%}")
                for name in ("median_error", "flops_scaling_error")
            ),
            Figure(f"{1 / row['interval_ratio'] - 1:+.0%} to {row['interval_ratio'] - 1:+.0%}"),
            ", ".join(f"{model} {error:+.0%}" for model, error in row["worst_models"].items()),
        ]
        for run, row in rows.items()
        if row["median_error"] is not None
    ]
    if cells:
        headings = ["run", "models", "error left out", "by FLOPs", "80% interval", "worst"]
        write_rows(sys.stdout, headings, cells, form, readable=True)
    for run, row in rows.items():
        if row["advice"]:
            say(f"{run}: {row['advice']}")


@click.command("predict")
@options.models_argument
@options.tag_filter_option
@options.run_options(needs_device=True)
@options.dim_option
@options.jobs_option
@options.format_option
@options.db_option
def predict_command(models: tuple[str, ...], form: str, **settings: Any) -> None:
    """Predict each model's latency on a calibrated device, with an 80% interval.

    `graphstore query predicted_kernels MODEL DEVICE` says where the time goes. A variant made with --train needs no
    calibration: its time is that of a whole step, and its memory is one card's, with the allocator's own.

    \b
    Example:
      graphstore predict resnet50 vit_base --device rtx-4090 --runtime torch --dim batch=256
    """
    store = open_store()
    if not has_models(store):
        return
    result = store.predict(models, **settings)
    if form not in READABLE_FORMATS:
        write_rows(sys.stdout, result.columns, result, form)
        return
    rows = [row | {"settings": dims_text(row["settings"])} for row in result.to_dicts()]
    shown = ["model", *(name for name in ("runtime", "settings") if len({row[name] for row in rows}) > 1)]
    shown += ["latency_ms", "low_ms", "high_ms", "memory_bytes"]
    shown += [name for name in ("communication_ms", "bubble_ms") if any(row.get(name) for row in rows)]
    shown += [name for name in ("fits", "dims", "note") if any(row[name] not in (None, {}) for row in rows)]
    headings = {"latency_ms": "predicted ms", "low_ms": "low", "high_ms": "high", "memory_bytes": "memory"}
    headings |= {"communication_ms": "collectives ms", "bubble_ms": "bubble ms"}
    write_rows(
        sys.stdout, shown, ([row[name] for name in shown] for row in rows), form, readable=True, headings=headings
    )
    write_paragraph(sys.stdout, _PREDICTED, form)
