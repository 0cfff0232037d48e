"""The command line. Each command parses, calls one method and prints."""

import atexit
import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import click

from graphstore.cli.options import db_option, say
from graphstore.cli.output import check_standard_output
from graphstore.errors import GraphstoreError, did_you_mean
from graphstore.version import __version__

# Each command with the module that defines it, which is imported only when the command runs.
_SECTIONS = {
    "Read models": {"demo": "ingest", "ingest": "ingest", "cost": "ingest", "sweep": "ingest", "profile": "ingest"},
    "Look and compare": {
        "list": "models",
        "show": "models",
        "explore": "explore",
        "diff": "report",
        "report": "report",
    },
    "Query": {"sql": "query", "query": "query", "match": "query", "schema": "query"},
    "Measure and predict": {"measure": "measure", "calibrate": "measure", "predict": "measure"},
    "Plan a deployment": {
        "derive": "variants",
        "fit": "capacity",
        "throughput": "capacity",
        "size": "size",
        "plan": "edge",
        "offload": "edge",
        "device": "hardware",
        "check": "edge",
    },
    "Manage the database": {
        "tag": "models",
        "rm": "models",
        "export": "report",
        "merge": "maintenance",
        "backup": "maintenance",
        "compact": "maintenance",
        "doctor": "maintenance",
    },
}
_COMMANDS = {name: module for section in _SECTIONS.values() for name, module in section.items()}
_INTERRUPTED = 130
_OBJECTS_PER_COLLECTION = 100_000
# The signals that have arrived. A library may turn Ctrl-C into any error, and this tells that it was one.
_interrupts: list[int] = []


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            ctx.fail(f"No such command {cmd_name!r}.{did_you_mean(cmd_name, _COMMANDS)}")
        return getattr(import_module(f"graphstore.cli.{_COMMANDS[cmd_name]}"), f"{cmd_name}_command")

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for title, names in _SECTIONS.items():
            rows = [(name.ljust(width), self.get_command(ctx, name).get_short_help_str(200)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        with _reporting_errors():
            return super().invoke(ctx)


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        try:
            yield
        finally:
            if not _interrupts:
                sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        if _interrupts or isinstance(error, KeyboardInterrupt):
            click.echo("Interrupted. Whatever was reported as stored is safe.", err=True)
            sys.exit(_INTERRUPTED)
        if isinstance(error, GraphstoreError):
            for line in f"Error: {error}".split("\n"):
                say(line)
        elif not isinstance(error, BrokenPipeError):
            raise
        sys.exit(1)


def _note_interrupt(number: int, frame: object) -> None:
    _interrupts.append(number)
    raise KeyboardInterrupt


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="graphstore")
@db_option
def cli() -> None:
    """A SQL database of machine-learning model graphs.

    \b
    Examples:
      graphstore demo
      graphstore ingest models/ --dim seq=128
      graphstore sql "SELECT model, op, sum(flops) FROM nodes GROUP BY ALL"
    """


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _note_interrupt)
    check_standard_output()
    skip_pandas()
    # Otherwise collecting cycles, during the imports and at the end, takes an eighth of a short command's time.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)
    with _reporting_errors():  # for --help and --version, which no command prints
        cli(prog_name="graphstore")


class _WithoutPandas:
    """Arrow and DuckDB import pandas wherever it is installed, which takes longer than most commands do."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        # torch and transformers ask whether pandas is there, and take no error for an answer.
        if name == "pandas" and "torch" not in sys.modules and not _has_plugins():
            raise ModuleNotFoundError("the graphstore command does not load pandas", name=name)


@cache
def _has_plugins() -> bool:
    from importlib.metadata import entry_points

    return bool(entry_points(group="graphstore.rules"))


def skip_pandas() -> None:
    sys.meta_path.insert(0, _WithoutPandas())
