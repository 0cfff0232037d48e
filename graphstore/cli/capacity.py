"""fit and throughput"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from graphstore.cli import options
from graphstore.cli.options import open_store, say
from graphstore.report.format import bytes_text, readable_text
from graphstore.report.table import READABLE_FORMATS, Figure, write_rows

PREDICTED = "These are predictions, not measurements. Four real times in five lie in the brackets."
_CEILINGS = "These are roofline ceilings, not measurements: every kernel runs at the device's peak, with no overhead."
_SERVERS = ["vllm", "sglang", "trtllm"]
_HEADINGS = {
    "weight_bytes": "weights", "kv_cache_bytes": "KV cache", "activation_bytes": "activations",
    "footprint_bytes": "footprint", "overhead_bytes": "overhead", "capacity_bytes": "capacity",
    "cache_tokens": "cache tokens", "first_token_ms": "first token ms", "next_token_ms": "next token ms",
    "tokens_per_second": "tokens/s", "tokens_per_second_per_card": "tokens/s/card", "prefill_bound": "prefill bound",
    "bound": "decode bound", "derive_flags": "derive flags", "dims": "at", "latency_ms": "step ms",
    "memory_bytes": "memory",
}  # fmt: skip

devices_option = click.option(
    "--device", multiple=True, required=True, metavar="DEVICE", help="Repeatable, or with commas."
)
prompt_option = click.option(
    "--prompt", type=click.IntRange(min=1), default=1024, metavar="TOKENS", help="In each request. Default: 1024."
)
generate_option = click.option(
    "--generate", type=click.IntRange(min=1), default=256, metavar="TOKENS", help="For each request. Default: 256."
)
server_option = click.option("--runtime", type=click.Choice(_SERVERS), help="The server. Default: vllm.")


def write_table(rows: Sequence[Mapping[str, Any]], shown: Sequence[str], form: str) -> None:
    """A predicted time is shown with its interval."""

    def cell(row: Mapping[str, Any], name: str) -> Any:
        stem = "" if name == "latency_ms" else name.removesuffix("_ms") + "_"
        ends = [row.get(f"{stem}{end}_ms") for end in ("low", "high")]
        if None in ends:
            return row[name]
        return Figure("{} ({}-{})".format(*(readable_text(name, time) for time in (row[name], *ends))))

    cells = [[cell(row, name) for name in shown] for row in rows]
    write_rows(sys.stdout, shown, cells, form, readable=True, headings=_HEADINGS)


def say_notes(rows: Sequence[Mapping[str, Any]]) -> None:
    """Each sentence once for each model."""
    notes = ((row["model"], text) for row in rows for text in (row.get("note") or "").split(". ") if text)
    by_model: dict[str, list[str]] = {}
    for model, text in dict.fromkeys(notes):
        by_model.setdefault(model, []).append(text)
    for model, texts in by_model.items():
        say(f"{model}: {'. '.join(texts)}")


def _reserve(context: click.Context, option: click.Parameter, text: str | None) -> int | str | None:
    return text if text and text.strip().endswith("%") else options.bytes_of(context, option, text)


@click.command("fit")
@options.models_argument
@options.tag_filter_option
@click.option("--solve", metavar="DIM", help="The dimension to make as large as fits. Default: batch.")
@click.option("--device", multiple=True, metavar="DEVICE", help="Fit its memory. Repeatable, or with commas.")
@click.option(
    "--capacity", metavar="BYTES", callback=options.bytes_of, help="Or fit this much, such as 24GiB or 512KiB."
)
@click.option(
    "--runtime",
    type=click.Choice([*_SERVERS, "tflm", "ideal", "none"]),
    help="Whose own needs to keep back. Default: vllm for a decoder; with --weights-elsewhere, that of `plan`.",
)
@click.option("--reserve", metavar="BYTES", callback=_reserve, help="Keep this much more back, such as 2GiB or 10%.")
@click.option("--weights-elsewhere", is_flag=True, help="Leave the weights out, as when they stay in flash.")
@options.dim_option
@options.jobs_option
@options.format_option
@options.db_option
def fit_command(models: tuple[str, ...], form: str, **settings: Any) -> None:
    """Find the largest size of one dimension at which a model fits in memory.

    What the runtime needs for itself is kept back, and shown as overhead.

    \b
    Examples:
      graphstore fit llama3_8b --device h100-sxm --solve batch --dim seq=1 --dim past=8192
      graphstore fit mobilenet_v2 --capacity 64MiB --reserve 10%
    """
    result = open_store().fit(models, **settings)
    if form not in READABLE_FORMATS:
        return write_rows(sys.stdout, result.columns, result, form)
    rows = result.to_dicts()
    shown = ["model", "device", "runtime", result.columns[1], "fits", "weight_bytes", "kv_cache_bytes"]
    shown += ["activation_bytes", "overhead_bytes", "capacity_bytes", "cache_tokens", "dims"]
    empty = [name for name in ("device", "runtime", "cache_tokens", "dims") if not any(row[name] for row in rows)]
    write_table(rows, [name for name in shown if name not in empty], form)
    for row in (row for row in rows if row["excess_bytes"]):
        place, excess = " ".join(filter(None, ["fit", row["device"]])), bytes_text(row["excess_bytes"])
        say(f"{row['model']} does not {place}: even at its smallest it is {excess} too large")
    return say_notes([row for row in rows if not row["excess_bytes"]])


def _sizes(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    return [click.IntRange(min=1)(word, option, context) for word in text.split(",")]


@click.command("throughput")
@options.models_argument
@options.tag_filter_option
@devices_option
@server_option
@prompt_option
@generate_option
@click.option("--batch", default="1", metavar="SIZE,...", callback=_sizes, help="Requests in flight. Default: 1.")
@click.option("--ceiling", is_flag=True, help="Give the roofline's least times instead, for one whole batch.")
@options.jobs_option
@options.format_option
@options.db_option
def throughput_command(models: tuple[str, ...], form: str, **settings: Any) -> None:
    """Predict a server's time to the first token, and for each further one.

    A client keeps --batch requests in flight. The first token's time includes any wait for room in the cache.

    \b
    Example:
      graphstore throughput llama3_8b --device h100-sxm --prompt 2048 --generate 256 --batch 1,8,32
    """
    result = open_store().throughput(models, **settings)
    if form not in READABLE_FORMATS:
        write_rows(sys.stdout, result.columns, result, form)
    else:
        shown = ["model", "device", "batch", "first_token_ms", "next_token_ms", "tokens_per_second"]
        write_table(result.to_dicts(), [*shown, "prefill_bound", "bound", "footprint_bytes", "fits"], form)
        say_notes(result.to_dicts())
    if settings["ceiling"] or form in READABLE_FORMATS:
        say(_CEILINGS if settings["ceiling"] else PREDICTED)
