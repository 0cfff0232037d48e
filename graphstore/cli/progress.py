"""Tells the user how a batch is going, and how it went."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TypeVar

import click

from graphstore.cli.options import say
from graphstore.pipeline.outcomes import BatchError, Outcome
from graphstore.pipeline.spool import Spool
from graphstore.report.format import dims_text, printable

if TYPE_CHECKING:
    import rich.progress

_T = TypeVar("_T")
_MAX_WARNINGS = 10


class _Bar:
    """Shown on a terminal only. It has no thread of its own, since the workers are forked."""

    def __init__(self, stack: ExitStack, verb: str) -> None:
        self._bar: rich.progress.Progress | None = None
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import MofNCompleteColumn
            from rich.progress import Progress as RichProgress

            columns = (*RichProgress.get_default_columns(), MofNCompleteColumn())
            bar = RichProgress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
            self._bar = stack.enter_context(bar)
            self._task = bar.add_task(verb, total=None)
        self._shown = -1

    def move(self, done: int, total: int) -> None:
        if self._bar and (step := done * 200 // max(total, 1)) != self._shown:
            self._shown = step
            self._bar.update(self._task, completed=done, total=total, refresh=True)

    def say(self, line: str) -> None:
        if self._bar:
            self._bar.console.out(printable(line), highlight=False)
        else:
            say(line)


@contextmanager
def progress_bar(verb: str) -> Iterator[Callable[[int, int], None]]:
    with ExitStack() as stack:
        yield _Bar(stack, verb).move


class _Notices(logging.Handler):
    """What a slow task says of itself, also from a forked worker."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def run_batch(verb: str, run: Callable[..., _T], list_each: bool = False) -> tuple[_T | None, Spool[Outcome]]:
    """Returns what `run` does, or None if some models failed. A model is listed only once it is committed."""
    outcomes = Spool[Outcome]()
    with ExitStack() as stack:
        bar = _Bar(stack, verb)
        log, notices = logging.getLogger("graphstore"), _Notices()
        log.setLevel(logging.INFO)
        log.addHandler(notices)
        stack.callback(log.removeHandler, notices)

        def progress(outcome: Outcome | None, done: int, total: int) -> None:
            bar.move(done, total)
            if outcome is None:
                return
            outcomes.append(outcome)
            if outcome.status == "failed":
                bar.say(f"Error: {outcome.source or outcome.model}: {outcome.reason}")
            elif list_each and outcome.status in ("added", "replaced"):
                bar.say(f"{outcome.status} {outcome.model}  {_sizes(outcome)}".rstrip())

        try:
            return run(progress=progress), outcomes
        except BatchError:
            return None, outcomes


def _sizes(outcome: Outcome) -> str:
    # A default goes by its standard name, which may not be the file's.
    names = [name if name in outcome.dims else f"{name}={size}" for name, size in outcome.default_dims.items()]
    defaults = f" (by default: {', '.join(names)})" if names else ""
    return dims_text(outcome.dims) + defaults


def finish_batch(outcomes: Iterable[Outcome]) -> None:
    """Warns of unknown costs, counts the outcomes, and exits with status 1 if any failed."""
    counts, partial = Counter[str](), 0
    for outcome in outcomes:
        counts[outcome.status] += 1
        if outcome.reason and outcome.status not in ("failed", "passed over"):
            partial += 1
            if partial <= _MAX_WARNINGS:
                say(f"Warning: {outcome.model} has unknown costs: {outcome.reason}")
    if partial > _MAX_WARNINGS:
        say(f"Warning: {partial - _MAX_WARNINGS} more models have unknown costs; `graphstore show` says why")
    say(", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or "nothing to do")
    if counts["failed"]:
        click.get_current_context().exit(1)
