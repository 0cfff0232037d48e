"""The options and helpers that commands share."""

import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from graphstore.report.format import printable
from graphstore.report.table import FORMATS

if TYPE_CHECKING:
    from graphstore.store import Store

_Command = TypeVar("_Command", bound=Callable[..., Any])
_DB = "graphstore.db"
_SIZE = r"\s*\d[\d_]{0,30}\s*"


def say(message: str) -> None:
    """One line of progress or warning, on standard error."""
    sys.stdout.flush()  # keeps the order where both go to one file
    click.echo(printable(message), err=True)


def open_store() -> "Store":
    from graphstore.store import Store

    return Store(click.get_current_context().meta.get(_DB), notify=say)


def has_models(store: "Store") -> bool:
    """Says how to begin if there are none."""
    from graphstore.db import HOW_TO_BEGIN

    if os.path.exists(store.path):
        with store.stream("SELECT 1 FROM models LIMIT 1") as result:
            if any(result.rows):
                return True
    say(f"There are no models in {store.path} yet. {HOW_TO_BEGIN}")
    return False


def _remember_db(context: click.Context, option: click.Parameter, path: str | None) -> None:
    if path is not None:
        context.meta[_DB] = path


def _assignments(separator: str, example: str, single: bool = False) -> Callable[..., dict[str, Any]]:
    def parse(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
        parsed: dict[str, Any] = {}
        for text in texts:
            name, _, value = text.rpartition("=")
            parts = re.split(separator, value.strip("[]() "))
            if not name or not all(re.fullmatch(_SIZE, part) for part in parts) or (single and len(parts) > 1):
                raise click.BadParameter(f"{text!r} is not of the form {option.metavar}, such as {example}")
            sizes = [int(part.replace("_", "")) for part in parts]
            if parsed.setdefault(name, sizes) != sizes:
                raise click.BadParameter(f"{name!r} is given twice, with different sizes")
        return {name: sizes[0] if single else sizes for name, sizes in parsed.items()}

    return parse


def _named_or_every(context: click.Context, argument: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    from graphstore.db.catalog import EVERY_MODEL

    return names or EVERY_MODEL


models_argument = click.argument("models", nargs=-1, metavar="[MODEL...]", callback=_named_or_every)
db_option = click.option(
    "--db",
    metavar="PATH",
    expose_value=False,
    callback=_remember_db,
    help="The database. Default: $GRAPHSTORE_DB, else ./graphstore.duckdb.",
)
format_option = click.option(
    "--format", "form", type=click.Choice(FORMATS), default="table", help="How to print rows. Default: table."
)
tag_filter_option = click.option(
    "--tag", "tags", multiple=True, metavar="TAG", help="Only models with this tag. Repeatable."
)
dim_option = click.option(
    "--dim",
    "dims",
    multiple=True,
    metavar="NAME=SIZE",
    callback=_assignments(",", "seq=128", single=True),
    help="Bind a dimension, by the file's name for it or as batch, seq, past, height or width. Repeatable.",
)
swept_dim_option = click.option(
    "--dim",
    "dims",
    multiple=True,
    required=True,
    metavar="NAME=SIZE,...",
    callback=_assignments(",", "seq=128,512"),
    help="A dimension and its sizes. Repeatable; every combination is costed.",
)
input_shape_option = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="INPUT=SHAPE",
    callback=_assignments("[xX×,]", "image=1x3x224x224"),
    help="Bind all of an input's dimensions, named or not. Repeatable.",
)


def pairs(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    """For an option that is given as NAME=VALUE."""
    split = [text.rpartition("=") for text in texts]
    for text, (name, _, value) in zip(texts, split):
        if not name or not value:
            raise click.BadParameter(f"{text!r} is not of the form {option.metavar}")
    return {name: value for name, _, value in split}


def run_options(needs_device: bool = False) -> Callable[[_Command], _Command]:
    """Those that choose among measurements and calibrations."""
    device = click.option("--device", required=needs_device, help="The device that times are for.")
    runtime = click.option("--runtime", help="Only this runtime.")
    return lambda command: device(runtime(setting_option(command)))


setting_option = click.option(
    "--setting",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    callback=pairs,
    help="Only runs with this setting, such as threads=4. Repeatable.",
)


def bytes_of(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    from graphstore.report.quantities import parse_amount

    return parse_amount(text, option.opts[0], is_bytes=True)


def limit_options(
    timeout: float | None = None, max_memory: str | None = None, max_rows: int | None = None
) -> Callable[[_Command], _Command]:
    """With these defaults."""

    def option(flag: str, default: object, purpose: str, **details: Any) -> Callable[[_Command], _Command]:
        return click.option(flag, default=default, help=f"{purpose} Default: {default or 'no limit'}.", **details)

    seconds = click.FloatRange(min=0, min_open=True)
    time = option("--timeout", timeout, "Stop a query after this long.", type=seconds, metavar="SECONDS")
    memory = option("--max-memory", max_memory, "Memory for queries, such as 500MB.", callback=bytes_of, metavar="SIZE")
    rows = option("--max-rows", max_rows, "Fail if a result has more rows.", type=click.IntRange(min=0), metavar="N")
    return lambda command: time(memory(rows(command)))


jobs_option = click.option("--jobs", "-j", type=click.IntRange(min=1), help="Worker processes. Default: all cores.")
scheduler_option = click.option("--scheduler", metavar="tcp://HOST:PORT", help="Run the work on a Dask cluster.")
