"""size"""

import re
import sys
from pathlib import Path
from typing import Any

import click

from graphstore.cli import options
from graphstore.cli.capacity import (
    PREDICTED,
    devices_option,
    generate_option,
    prompt_option,
    say_notes,
    server_option,
    write_table,
)
from graphstore.cli.options import open_store, say
from graphstore.report.table import READABLE_FORMATS, write_more, write_rows

_COUNT = click.IntRange(min=1)
_MAX_ROWS_SHOWN = 12
_MILLISECONDS = {"ms": 1, "s": 1000}


def _time(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*(\d*\.?\d+)\s*(ms|s)\s*", text.lower())):
        raise click.BadParameter(f"{text!r} is not a time with its unit, such as 40ms or 1.5s")
    return float(found[1]) * _MILLISECONDS[found[2]]


def _prices(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, float]:
    pairs = options.pairs(context, option, tuple(part for text in texts for part in re.split(r",(?=[^,]*=)", text)))
    return {name.strip(): click.FLOAT(amount, option, context) for name, amount in pairs.items()}


def _names(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",")]


@click.command("size")
@click.argument("model")
@devices_option
@click.option("--users", type=_COUNT, default=1, metavar="N", help="Requests in flight. Default: 1.")
@prompt_option
@generate_option
@click.option("--first-token", "first_token_ms", metavar="TIME", callback=_time, help="The target, such as 1s.")
@click.option("--next-token", "next_token_ms", metavar="TIME", callback=_time, help="The target, such as 40ms.")
@server_option
@click.option(
    "--weights", multiple=True, metavar="DTYPE,...", callback=_names, help="Default: as stored, fp8 and nvfp4."
)
@click.option(
    "--kv", multiple=True, metavar="DTYPE,...", callback=_names, help="Default: as stored, or fp8 with those two."
)
@click.option("--price", multiple=True, metavar="DEVICE=AMOUNT", callback=_prices, help="Of one card. Repeatable.")
@click.option("--max-cards", type=_COUNT, default=64, metavar="N", help="The most to try. Default: 64.")
@click.option("--output", "-o", metavar="FILE.html", help="Also draw speed for each user against that of each card.")
@click.option("--train", is_flag=True, help="List the layouts for training instead, the fastest first.")
@click.option("--cards", type=_COUNT, metavar="N", help="With --train: how many there are.")
@click.option("--global-batch", type=_COUNT, metavar="N", help="With --train: sequences in one step.")
@options.dim_option
@options.jobs_option
@options.format_option
@options.db_option
def size_command(model: str, output: str | None, form: str, **settings: Any) -> None:
    """Find the cards, precision and layout that serve some users in time.

    The fewest cards come first or, given prices, the cheapest. Nothing is stored: a row gives its `derive` flags.

    \b
    Examples:
      graphstore size llama3_8b --device l40s,h100-sxm --users 64 --prompt 4096 --first-token 1s --next-token 40ms
      graphstore size llama3_8b --train --device h100-sxm --cards 64 --global-batch 256 --dim seq=4096
    """
    if output and (settings["train"] or Path(output).suffix.lower() not in (".html", ".htm")):
        raise click.UsageError("-o takes a name that ends in .html, and draws only serving.")
    store = open_store()
    result = store.size(model, every=bool(output), **settings)
    rows = result.to_dicts()
    if output:
        from graphstore.pipeline.size import best_rows
        from graphstore.report.html.sizing import write_sizing

        write_sizing(store, Path(output).expanduser(), rows, settings["users"], settings["next_token_ms"])
        say(f"wrote {output}")
        rows = best_rows(rows)
    if form not in READABLE_FORMATS:
        columns = [name for name in result.columns if name != "curve"]
        write_rows(sys.stdout, columns, [[row[name] for name in columns] for row in rows], form)
    else:
        shown = ["device"] if len({row["device"] for row in rows}) > 1 else []
        shown += ["latency_ms", "tokens_per_second_per_card", "memory_bytes", "batch", "derive_flags"]
        write_table(rows[:_MAX_ROWS_SHOWN], shown if settings["train"] else _serving_columns(rows), form)
        write_more(sys.stdout, max(len(rows) - _MAX_ROWS_SHOWN, 0), form, ": --format json gives all")
        say_notes([{"model": model} | row for row in rows[:_MAX_ROWS_SHOWN]])
    if not settings["train"]:
        _say_verdict(rows[0], settings["max_cards"], form)


def _serving_columns(rows: list[dict[str, Any]]) -> list[str]:
    shown = ["device", "cards", "replicas", "price", "first_token_ms", "next_token_ms", "tokens_per_second_per_card"]
    return [name for name in [*shown, "shortfall", "derive_flags"] if any(row[name] is not None for row in rows)]


def _say_verdict(best: dict[str, Any], max_cards: int, form: str) -> None:
    if not best["meets_targets"]:
        nearest = f"{best['cards']} x {best['device']}"
        say(f"No layout of up to {max_cards} cards meets the targets. The nearest, {nearest}: {best['shortfall']}")
    if form in READABLE_FORMATS:
        say(PREDICTED)
