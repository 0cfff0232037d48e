"""A report in any format, and output files: written whole or not at all, and never over a database."""

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO

from graphstore.db.calibrations import Run
from graphstore.db.catalog import EVERY_MODEL
from graphstore.db.files import copy_access
from graphstore.errors import GraphstoreError
from graphstore.report.compare import Comparison, compare, write_comparison
from graphstore.report.measured import require_device
from graphstore.report.pareto import Front, front_of, write_front
from graphstore.report.selection import select
from graphstore.store import Names, PathLike, Store

DEFAULT_MAX_DETAILED = 12
FORMAT_OF_SUFFIX = {
    ".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown", ".csv": "csv", ".json": "json",
    ".txt": "table",
}  # fmt: skip

_DUCKDB_MARK = slice(8, 12)


def write_report(
    store: Store,
    path: PathLike,
    models: Names = EVERY_MODEL,
    *,
    tags: Names = (),
    baseline: str | None = None,
    format: str | None = None,
    pareto: str | Sequence[str] | None = None,
    device: str | None = None,
    runtime: str | None = None,
    settings: Mapping[str, object] | None = None,
    max_detailed: int = DEFAULT_MAX_DETAILED,
    notify: Callable[[str], None] | None = None,
) -> Path:
    """Writes a report on the named models, or on all, and returns its path.

    `format` is html, markdown, csv, json or table; by default the extension decides. `pareto` names two totals or
    metrics to trade off. `device`, `runtime` and `settings` choose among measurements. In HTML, the roofline
    opens on `device`, and `max_detailed` models get a section of their own. CSV and JSON have no room for
    warnings, such as that models were costed at different sizes, so those go to `notify`.
    """
    target = Path(path).expanduser()
    form = format or format_of(target, FORMAT_OF_SUFFIX)
    text = io.StringIO()
    print_report(
        text, store, models, tags=tags, baseline=baseline, form=form, pareto=pareto, device=device, runtime=runtime,
        settings=settings, max_detailed=max_detailed, notify=notify,
    )  # fmt: skip
    with replacing(target, store) as file:
        file.write(text.getvalue().encode())
    return target


def print_report(
    out: TextIO,
    store: Store,
    models: Names = EVERY_MODEL,
    *,
    tags: Names = (),
    baseline: str | None = None,
    form: str = "table",
    pareto: str | Sequence[str] | None = None,
    device: str | None = None,
    runtime: str | None = None,
    settings: Mapping[str, object] | None = None,
    max_detailed: int = DEFAULT_MAX_DETAILED,
    notify: Callable[[str], None] | None = None,
) -> None:
    if form not in FORMAT_OF_SUFFIX.values():
        raise GraphstoreError(f"{form!r} is not a report format. Choose html, markdown, csv, json or table")
    result: str | Comparison | Front
    run = Run(device, runtime, settings)
    with store.snapshot():
        selection = select(store, models, tags, baseline)
        require_device(store, device)
        front = None if pareto is None else front_of(store, selection, pareto, run)
        if form == "html":
            from graphstore.report.html.page import render_page

            result = render_page(store, selection, run, max_detailed, front)
        else:
            result = front or compare(store, selection, run)
    # Written once the database is free again: a pager may keep us waiting.
    if isinstance(result, str):
        out.write(result)
        return
    if isinstance(result, Front):
        write_front(out, result, form)
    else:
        write_comparison(out, result, form)
    if notify and form in ("csv", "json"):
        for note in result.notes():
            notify(note)


def format_of(path: Path, formats: Mapping[str, str]) -> str:
    """`formats` is by suffix."""
    if path.suffix.lower() not in formats:
        raise GraphstoreError(
            f"cannot tell a format from the name {str(path)!r}. End it in one of {', '.join(formats)}, "
            "or give the format"
        )
    return formats[path.suffix.lower()]


@contextmanager
def replacing(target: Path, store: Store) -> Iterator[BinaryIO]:
    _require_not_database(target, store)
    real = Path(os.path.realpath(target))
    # A rename would destroy a pipe or a device.
    is_special = target.exists() and not target.is_file()
    draft = target if is_special else real.with_name(f".graphstore-{os.urandom(4).hex()}.part")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        is_replaced = real.is_file() and not is_special
        with open(draft, "wb", opener=partial(os.open, mode=0o600 if is_replaced else 0o666)) as file:
            if is_replaced:
                copy_access(real.stat(), str(draft))
            yield file
        if not is_special:
            draft.replace(real)
    except OSError as error:
        raise GraphstoreError(f"cannot write {target}: {error.strerror}. Choose another path") from None
    finally:
        if not is_special and os.path.exists(draft):
            draft.unlink()


def _require_not_database(target: Path, store: Store) -> None:
    database = os.path.realpath(store.path)
    is_database = os.path.realpath(target) in (database, database + ".wal")
    if not is_database and os.path.isfile(target) and os.access(target, os.R_OK):
        with open(target, "rb") as file:
            is_database = file.read(_DUCKDB_MARK.stop)[_DUCKDB_MARK] == b"DUCK"
    if is_database:
        raise GraphstoreError(f"{target} is a database, and is left as it is. Choose another path")
