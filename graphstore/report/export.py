"""Gets models out: as graphstore's JSON, as drawings, or as Parquet tables."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from graphstore.db.catalog import EVERY_MODEL
from graphstore.errors import GraphstoreError
from graphstore.ir.graph import Graph
from graphstore.report.draw import WRITERS, View, draw
from graphstore.report.output import format_of, replacing
from graphstore.report.selection import Selection, listed, records, select
from graphstore.report.table import json_of
from graphstore.store import Names, PathLike, Store

SUFFIXES = {"json": ".json", "dot": ".dot", "mermaid": ".mmd", "graphml": ".graphml", "svg": ".svg", "parquet": ""}
_FORMAT_OF_SUFFIX = {suffix: form for form, suffix in SUFFIXES.items() if suffix} | {".gv": "dot"}
_TABLES = (
    "models",
    "model_summary",
    "nodes",
    "tensors",
    "edges",
    "op_totals",
    "sweeps",
    "measurements",
    "profiles",
    "devices",
    "calibrations",
    "server_calibrations",
    "plans",
    "plan_offsets",
)
_LONGEST_FILE_STEM = 60
_DRAWINGS_AT_ONCE = 128
# Their rows belong to no model.
_SHARED_TABLES = ("devices", "calibrations", "server_calibrations")


def export(
    store: Store,
    path: PathLike,
    models: Names = EVERY_MODEL,
    *,
    tags: Names = (),
    format: str | None = None,
    color: str = "family",
    depth: int | None = None,
    hide_constants: bool = False,
    around: int | str | None = None,
    radius: int = 3,
    progress: Callable[[int, int], None] | None = None,
) -> list[Path]:
    """Writes the named models, or all, and returns the files.

    `format` is json, dot, mermaid, graphml, svg or parquet; by default the extension decides. For Parquet or for
    several models, `path` is a folder. A drawing is coloured by family or cost. It can collapse modules to a
    `depth`, hide constants and shape arithmetic, or show only the nodes within `radius` edges `around` one.
    `progress` is told how many files are written, and how many there will be.
    """
    target = Path(path).expanduser()
    form = format or format_of(target, _FORMAT_OF_SUFFIX)
    if form not in SUFFIXES:
        raise GraphstoreError(f"{form!r} is not an export format. Choose from: {', '.join(SUFFIXES)}")
    if models is not EVERY_MODEL and not (models := listed(models)):
        return []
    with store.snapshot():
        selection = select(store, models, tags)
        if form == "parquet":
            return [_write_table(store, table, selection, target / f"{table}.parquet") for table in _TABLES]
        names = selected_names(store, selection)
    is_folder = target.is_dir() or (len(selection.names) != 1 and target.suffix.lower() not in _FORMAT_OF_SUFFIX)
    if len(names) > 1 and not is_folder and target.suffix:
        raise GraphstoreError(f"{len(names)} models do not fit in the one file {target}. Name one, or give a folder")
    files = _files_for(names, target, SUFFIXES[form]) if is_folder or len(names) > 1 else [target]
    file_of = dict(zip(names, files))
    view = View(color, depth, hide_constants, around, radius)
    for done, (name, text) in enumerate(model_texts(store, names, form, view), 1):
        with replacing(file_of[name], store) as out:
            out.write(text.encode())
        if progress:
            progress(done, len(names))
    return files


def selected_names(store: Store, selection: Selection) -> list[str]:
    return [row["model"] for row in records(store, f"SELECT model FROM models{selection.where()} ORDER BY model")]


def model_texts(store: Store, names: list[str], form: str, view: View) -> Iterator[tuple[str, str]]:
    """Each name with its text. Models are read in groups, and the database is free between them."""
    if form == "json":
        yield from ((name, _json_text(graph)) for name, graph in store._load_each(names))
        return
    for start in range(0, len(names), _DRAWINGS_AT_ONCE):
        pictures = draw(store, names[start : start + _DRAWINGS_AT_ONCE], view)
        yield from ((picture.title, WRITERS[form](picture)) for picture in pictures)


def _json_text(graph: Graph) -> str:
    from graphstore.formats.native import to_document

    # A line for each node and tensor, so that a text diff of two exports reads well.
    members = []
    for key, value in to_document(graph).items():
        is_table = key in ("nodes", "tensors") and value
        text = "[\n    " + ",\n    ".join(map(json_of, value)) + "\n  ]" if is_table else json_of(value)
        members.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(members) + "\n}\n"


def _files_for(names: list[str], folder: Path, suffix: str) -> list[Path]:
    """A name may hold anything, such as ../, and some file systems ignore case."""
    stems: dict[str, str] = {}
    for name in names:
        stem = base = re.sub(r"[^\w.-]|^[.-]", "_", name)[-_LONGEST_FILE_STEM:]
        while stem.casefold() in stems:
            stem = f"{base}-{len(stems) + len(stem)}" if stem == base else stem + "_"
        stems[stem.casefold()] = stem
    return [folder / f"{stem}{suffix}" for stem in stems.values()]


def _write_table(store: Store, table: str, selection: Selection, target: Path) -> Path:
    """Through Arrow, where counts are decimals. DuckDB's own writer would round them to floats."""
    import pyarrow.parquet as pq

    query = f"FROM {table}{'' if table in _SHARED_TABLES else selection.where()}"
    with replacing(target, store) as file, store.stream(query) as result:
        batches = result.batches()
        with pq.ParquetWriter(file, batches.schema, compression="zstd") as writer:
            for batch in batches:
                writer.write_batch(batch)
    return target
