"""What became of each model of a batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from graphstore.errors import GraphstoreError

Status = Literal["added", "replaced", "unchanged", "costed", "measured", "failed", "passed over"]


@dataclass(frozen=True, slots=True)
class Outcome:
    status: Status
    # The model's name; None if nothing was stored.
    model: str | None
    source: str | None
    # Why it failed or was passed over; for a stored model, why a cost is unknown.
    reason: str | None = None
    dims: dict[str, int] = field(default_factory=dict)
    # The sizes among `dims` that nobody asked for.
    default_dims: dict[str, int] = field(default_factory=dict)
    # What was chosen where the file does not settle a number.
    assumptions: list[str] = field(default_factory=list)


# Called with each outcome once it is committed, and with how many of how many are done.
# The outcome is None when only the count has moved.
Progress = Callable[[Outcome | None, int, int], None]


class BatchError(GraphstoreError):
    """Some models of a batch failed. The others are stored; `outcomes` tells of all."""

    def __init__(self, message: str, outcomes: list[Outcome]) -> None:
        super().__init__(message)
        self.outcomes = outcomes


def raise_failures(outcomes: list[Outcome]) -> list[Outcome]:
    if failures := [f"{o.source or o.model}: {o.reason}" for o in outcomes if o.status == "failed"]:
        raise BatchError("\n".join(failures), outcomes)
    return outcomes
