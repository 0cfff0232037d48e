"""The errors that graphstore raises on purpose. Their text is written for the user."""

import difflib
from collections.abc import Iterable, Sequence


class GraphstoreError(Exception):
    """The base of every error that graphstore raises on purpose."""


class ModelError(GraphstoreError):
    """A model cannot be read, is not a valid graph, or does not fit the sizes given."""


class NotAModelError(ModelError):
    """A file is not in any format that graphstore reads. In a folder, it is passed over."""


class NotApplicableError(ModelError):
    """A step of `derive` finds nothing to do in a model."""


class FixedSizeError(ModelError):
    """A model's file fixes a size, and its graph cannot be worked out at another."""


class DatabaseError(GraphstoreError):
    """The database file is missing, foreign, too new or cannot be written."""


class QueryError(GraphstoreError):
    """SQL failed, or a name was not found."""


def did_you_mean(wanted: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest names; empty if none is near."""
    names = sorted(known)
    near = difflib.get_close_matches(wanted, names, n=3)
    near += [name for name in names if wanted.lower() in name.lower() and name not in near]
    return f" Did you mean {' or '.join(map(repr, near[:3]))}?" if near else ""


def some_names(names: Sequence[str], shown: int = 3) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def missing_extra(extra: str, purpose: str) -> GraphstoreError:
    return GraphstoreError(
        f"{purpose} needs the '{extra}' extra. In graphstore's checkout, run: pip install \".[{extra}]\""
    )
