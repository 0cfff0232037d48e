"""fit and throughput"""

import sys
from typing import Any

import click

from graphstore.cli import options
from graphstore.cli.options import open_store, say
from graphstore.report.format import bytes_text
from graphstore.report.quantities import parse_amount
from graphstore.report.table import READABLE_FORMATS, write_rows

_HEADINGS = {
    "weight_bytes": "weights", "kv_cache_bytes": "KV cache", "activation_bytes": "activations",
    "footprint_bytes": "footprint", "capacity_bytes": "capacity", "first_token_ms": "first token ms",
    "next_token_ms": "next token ms", "tokens_per_second": "tokens/s",
    "prefill_bound": "prefill bound", "bound": "decode bound",
}  # fmt: skip


def _bytes(context: click.Context, option: click.Parameter, text: str | None) -> int | str | None:
    if text is None or (option.name == "reserve" and text.strip().endswith("%")):
        return text
    return parse_amount(text, f"--{option.name}", is_bytes=True)


@click.command("fit")
@options.models_argument
@options.tag_filter_option
@click.option("--solve", metavar="DIM", help="The dimension to make as large as fits. Default: batch.")
@click.option("--device", metavar="DEVICE", help="Fit the memory of this device.")
@click.option("--capacity", metavar="BYTES", callback=_bytes, help="Or fit this much, such as 24GiB or 512KiB.")
@click.option("--reserve", metavar="BYTES", callback=_bytes, help="Keep this much back, such as 2GiB or 10%.")
@click.option("--weights-elsewhere", is_flag=True, help="Leave the weights out, as when they stay in flash.")
@options.dim_option
@options.jobs_option
@options.format_option
@options.db_option
def fit_command(models: tuple[str, ...], form: str, **settings: Any) -> None:
    """Find the largest size of one dimension at which a model fits in memory.

    \b
    Examples:
      graphstore fit llama3_8b --device h100-sxm --solve batch --dim seq=1 --dim past=8192
      graphstore fit mobilenet_v2 --capacity 64MiB --reserve 10%
    """
    result = open_store().fit(models, **settings)
    if form not in READABLE_FORMATS:
        return write_rows(sys.stdout, result.columns, result, form)
    rows, shown = result.to_dicts(), [name for name in result.columns if name not in ("excess_bytes", "note")]
    write_rows(
        sys.stdout, shown, [[row[name] for name in shown] for row in rows], form, readable=True, headings=_HEADINGS
    )
    for row in rows:
        if row["excess_bytes"]:
            say(f"{row['model']} does not fit: even at its smallest it is {bytes_text(row['excess_bytes'])} too large")
        elif row["note"]:
            say(f"{row['model']}: {row['note']}")
    return None


def _sizes(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    return [click.IntRange(min=1)(word, option, context) for word in text.split(",")]


@click.command("throughput")
@options.models_argument
@options.tag_filter_option
@click.option("--device", "devices", multiple=True, required=True, metavar="DEVICE", help="Repeatable, or with commas.")
@click.option("--prompt", type=click.IntRange(min=1), default=1024, metavar="TOKENS", help="Default: 1024.")
@click.option("--generate", type=click.IntRange(min=1), default=256, metavar="TOKENS", help="Default: 256.")
@click.option("--batch", default="1", metavar="SIZE,...", callback=_sizes, help="Sequences at once. Default: 1.")
@options.jobs_option
@options.format_option
@options.db_option
def throughput_command(models: tuple[str, ...], devices: tuple[str, ...], form: str, **settings: Any) -> None:
    """Estimate a decoder's time to the first token, and its tokens a second.

    These are roofline ceilings, not measurements. For what a server does, use a `--serving --fuse` variant.

    \b
    Example:
      graphstore throughput llama3_8b --device h100-sxm --prompt 2048 --generate 256 --batch 1,8,32
    """
    names = [name.strip() for text in devices for name in text.split(",")]
    result = open_store().throughput(models, device=names, **settings)
    if form not in READABLE_FORMATS:
        write_rows(sys.stdout, result.columns, result, form)
    else:
        rows, shown = result.to_dicts(), [name for name in result.columns if name not in ("prompt", "generate", "note")]
        cells = [[row[name] for name in shown] for row in rows]
        write_rows(sys.stdout, shown, cells, form, readable=True, headings=_HEADINGS)
        for line in dict.fromkeys(f"{row['model']}: {row['note']}" for row in rows if row["note"]):
            say(line)
    say("These are roofline ceilings, not measurements: every kernel runs at the device's peak, with no overhead.")
