"""A batch of models: checks what the user asks for, holds results until a transaction is due, and reports each."""

import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from graphstore.analysis.results import Sizes
from graphstore.errors import GraphstoreError, did_you_mean, some_names
from graphstore.limits import MAX_DIMENSION, MAX_RANK
from graphstore.pipeline.outcomes import Outcome, Progress, raise_failures

_MAX_NAMES_LISTED = 30

_Item = TypeVar("_Item")

# A transaction has a fixed price, while a larger batch takes memory and keeps readers waiting.
_BATCH_BYTES = 112 * 2**20
_BATCH_SECONDS = 5.0
# That price grows with the database, so slow transactions are spaced further apart.
_WORK_PER_WRITE = 10
# While a flag has matched no model, results are held back so that a typing mistake changes nothing.
_MAX_HELD_BYTES = 3 * _BATCH_BYTES


def sizes_from(dims: Mapping[str, int] | None, input_shapes: Mapping[str, Sequence[int]] | None) -> Sizes:
    shapes = {name: tuple(_size(name, size) for size in shape) for name, shape in (input_shapes or {}).items()}
    for name, shape in shapes.items():
        if len(shape) > MAX_RANK:
            raise GraphstoreError(f"the shape of {name!r} has more than {MAX_RANK} axes")
    return Sizes({name: _size(name, size) for name, size in (dims or {}).items()}, shapes)


def _size(name: str, size: int) -> int:
    if not hasattr(size, "__index__") or not 0 <= operator.index(size) <= MAX_DIMENSION:
        raise GraphstoreError(f"the size of {name!r} must be a whole number from 0 to 2^63 - 1, not {size!r}")
    return operator.index(size)


class FlagCheck:
    """A flag that matches no model is a typing mistake, and must not pass for a binding."""

    def __init__(self, sizes: Sizes) -> None:
        self.unmatched = sizes.flags
        self._accepted: set[str] | None = None

    def note(self, accepted_flags: Iterable[str]) -> None:
        self._accepted = self._accepted or set()
        if self.unmatched:
            self._accepted.update(accepted_flags)
            self.unmatched -= self._accepted

    def problem(self) -> str | None:
        if not self.unmatched or self._accepted is None:
            return None
        flag, _, name = min(self.unmatched).partition(" ")
        kind = "dimensions" if flag == "--dim" else "inputs"
        names = sorted(text.partition(" ")[2] for text in self._accepted if text.startswith(flag + " "))
        listed = some_names(names, _MAX_NAMES_LISTED)
        there_are = f"The {kind} are: {listed}." if names else f"They have no {kind} to bind."
        if flag == "--dim":
            there_are += " A size that a file fixes is changed with --input-shape, in `ingest` or `cost`."
        return f"{flag} {name} matches no model.{did_you_mean(name, names)} {there_are}"


class Batcher(Generic[_Item]):
    def __init__(
        self,
        write: Callable[[list[_Item]], list[Outcome]],
        sizes: Sizes,
        total: int,
        progress: Progress | None,
        keeps_outcomes: bool = True,
    ) -> None:
        """Failures are always kept."""
        self._keeps_outcomes = keeps_outcomes
        self.flags = FlagCheck(sizes)
        self._write = write
        self._total = total
        self._progress = progress or (lambda outcome, done, total: None)
        self._outcomes: list[Outcome] = []
        self._pending: list[_Item] = []
        self._pending_bytes = 0
        self._done = 0
        self._next_write = time.monotonic() + _BATCH_SECONDS
        self._has_written = False

    def settle(self, outcome: Outcome) -> None:
        """For a model that needs no write."""
        self._done += 1
        self._report(outcome)

    def add(self, item: _Item, size_bytes: int) -> None:
        self._done += 1
        self._pending.append(item)
        self._pending_bytes += size_bytes
        self._progress(None, self._done, self._total)
        is_due = self._pending_bytes > _BATCH_BYTES or time.monotonic() > self._next_write
        if is_due and (not self.flags.unmatched or self._pending_bytes > _MAX_HELD_BYTES):
            self._flush()

    def finish(self) -> list[Outcome]:
        if problem := self.flags.problem():
            done = "Some models were stored without it." if self._has_written else "Nothing was changed."
            raise GraphstoreError(f"{problem} {done}")
        self._flush()
        return raise_failures(self._outcomes)

    def _flush(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        began = time.monotonic()
        if pending:
            self._has_written = True
            for outcome in self._write(pending):
                self._report(outcome)
        now = time.monotonic()
        self._next_write = now + max(_BATCH_SECONDS, _WORK_PER_WRITE * (now - began))

    def _report(self, outcome: Outcome) -> None:
        if self._keeps_outcomes or outcome.status == "failed":
            self._outcomes.append(outcome)
        self._progress(outcome, self._done, self._total)
