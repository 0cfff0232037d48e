"""The files of a safetensors checkpoint, and the tensors that their headers list. The data is never read."""

import io
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

from graphstore.errors import ModelError, some_names
from graphstore.formats.fields import Field, parse_json
from graphstore.formats.source import CONFIG, LFS_POINTER, SPLIT_PART, Source, file_name
from graphstore.ir.dtypes import bytes_for, find_dtype
from graphstore.limits import MAX_CHECKPOINT_HEADER_BYTES, MAX_CHECKPOINT_TENSORS, MAX_DIMENSION, MAX_RANK, check_limit

INDEX_SUFFIX = ".safetensors.index.json"
# The name that the files of one checkpoint share, and the number of shards. A variant's is as in model.fp16.
_FILE = re.compile(
    r"(.+?)(?:-\d{5}-of-(\d{5,6})|\.\d\d)?(?:\.safetensors)+(?:-\d{5}-of-\d{5}\.safetensors|\.index(\.\w+)?\.json)?"
)
_DTYPES = {
    "F8_E4M3": "float8e4m3fn", "F8_E5M2": "float8e5m2", "F8_E8M0": "float8e8m0", "F8_E4M3FNUZ": "float8e4m3fnuz",
    "F8_E5M2FNUZ": "float8e5m2fnuz", "F4": "float4e2m1", "F6_E2M3": "float6e2m3", "F6_E3M2": "float6e3m2",
    "C64": "complex64",
}  # fmt: skip
_AGAIN = "Download it again"
# On a hub, each shard's header is a round trip.
_READERS = 8


class Saved(NamedTuple):
    # None for a type that is newer than this module.
    dtype: str | None
    shape: tuple[int, ...]
    bytes: int

    @property
    def elements(self) -> int:
        return prod(self.shape)


class Checkpoint(NamedTuple):
    tensors: dict[str, Saved]
    # How much of their data the files lack.
    missing_bytes: int


class NotDownloadedError(ModelError):
    """A checkpoint's files are named, but none of them is there."""


def checkpoints_among(names: Sequence[str]) -> dict[str, list[str]]:
    """Each one's files, by the name that they share. An index comes first."""
    return _grouped(tuple(names))


@lru_cache(maxsize=1)  # each file of a folder asks about the same names
def _grouped(names: tuple[str, ...]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (not name.endswith(".json"), name)):
        if match := _FILE.fullmatch(name):
            found.setdefault(match[1] + (match[3] or ""), []).append(name)
    return found


def files_of_config(names: Sequence[str], stated: str | None = None) -> list[str]:
    """The checkpoint that a config.json describes: the one that it states, that transformers loads, or the only one."""
    if stated:
        return [stated]
    found = {stem: files for stem, files in checkpoints_among(names).items() if "adapter" not in stem}
    usual = found.get("model") or found.get("diffusion_pytorch_model")
    # An index stands for its shards, whatever they are called.
    lone = [files for files in found.values() if files[0].endswith(".json")] or list(found.values())
    return usual or (lone[0] if len(lone) == 1 else [])


def files_with(name: str, names: Sequence[str]) -> list[str]:
    return next((files for files in checkpoints_among(names).values() if name in files), [name])


class Folder:
    """Which model each checkpoint file in a folder is a part of."""

    def __init__(self, source: Source) -> None:
        self._source, self.names = source, source.neighbours()

    @cached_property
    def of_config(self) -> list[str]:
        """Empty if there is no config."""
        if CONFIG not in self.names or (config := self._source.beside(CONFIG)) is None:
            return []
        # What is wrong with a file is said when it is read as a model.
        with suppress(ModelError, OSError):
            return files_of_config(self.names, stated_weights(read_json(config)))
        return files_of_config(self.names)

    @cached_property
    def _index_of(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for first, *_ in checkpoints_among(self.names).values():
            with suppress(ModelError, OSError):
                if first.endswith(".json") and (index := self._source.beside(first)):
                    found |= dict.fromkeys(_shards_in(index), first)
        return found

    def entry_for(self, name: str) -> str:
        """The file that stands for the whole model of which this one is a part."""
        first = files_with(name, self.names)[0]
        if not first.endswith(".json"):
            first = self._index_of.get(name, first)
        return CONFIG if name in self.of_config or first in self.of_config else first


def stated_weights(config: Field) -> str | None:
    return config.get("transformers_weights").optional_text()


def read_json(source: Source) -> Field:
    name = file_name(source).name
    with source.open() as stream:
        check_limit(stream.seek(0, io.SEEK_END), MAX_CHECKPOINT_HEADER_BYTES, f"bytes in {name}")
        stream.seek(0)
        return parse_json(stream.read(), name)


def read_checkpoint(source: Source, files: list[str]) -> Checkpoint:
    """`files` are beside `source`, which may be one of them."""

    def find(name: str) -> Source | None:
        return source if name == file_name(source).name else source.beside(name)

    def header(name: str) -> Checkpoint | None:
        return _read_header(shard) if (shard := find(name)) else None

    # As in transformers, a single file wins over an index that an earlier save left behind.
    whole = files[0].removesuffix(".index.json")
    if whole in files and not SPLIT_PART.search(whole) and len(files) > 1 and files[0] != whole:
        files = [whole]
    if files[0].endswith(".json") and (index := find(files[0])):
        listed = _shards_in(index)
        # Converters copy the index of the model that they began with.
        files = listed if len(files) == 1 or not set(listed).isdisjoint(files) else files[1:]
    elif (match := _FILE.fullmatch(files[0])) and match[2] and len(files) < int(match[2]):
        raise ModelError(f"only {len(files)} of its {int(match[2])} shards are there. Put them all in one folder")

    with ThreadPoolExecutor(min(_READERS, len(files) or 1)) as pool:
        try:
            headers = list(pool.map(header, files))
        finally:
            pool.shutdown(cancel_futures=True)
    if absent := [name for name, found in zip(files, headers) if found is None]:
        kind = NotDownloadedError if len(absent) == len(files) else ModelError
        raise kind(f"its weights in {some_names(absent)} are missing, or lie outside its folder. Download them")
    tensors = {name: saved for found in filter(None, headers) for name, saved in found.tensors.items()}
    check_limit(len(tensors), MAX_CHECKPOINT_TENSORS, "tensors in a checkpoint")
    if not tensors:
        raise ModelError(f"{files[0] if files else 'its index'} lists no tensors. Save the model again")
    return Checkpoint(tensors, sum(found.missing_bytes for found in filter(None, headers)))


def _shards_in(index: Source) -> list[str]:
    shards = {shard.text(): shard for shard in read_json(index)["weight_map"].entries().values()}
    for name, shard in shards.items():
        if re.search(r"^[/\\]|^\w+:|(^|[/\\])\.\.([/\\]|$)", name):
            raise shard.error(f"is {name!r}, which leads outside the index's folder", "Shards must lie beside it")
    return sorted(shards)


def _read_header(source: Source) -> Checkpoint:
    name = file_name(source).name
    with source.open() as stream:
        head = stream.read(len(LFS_POINTER))
        if head == LFS_POINTER:
            raise NotDownloadedError(f"{name} is a Git LFS pointer. Run `git lfs pull` in its repository")
        if not head:
            raise ModelError(f"{name} is empty. {_AGAIN}")
        length, size = int.from_bytes(head[:8], "little"), stream.seek(0, io.SEEK_END)
        if head[8:].lstrip()[:1] != b"{":
            raise ModelError(f"{name} does not begin as a safetensors file does. {_AGAIN}")
        check_limit(length, MAX_CHECKPOINT_HEADER_BYTES, f"bytes in the header of {name} (is it damaged?)")
        if 8 + length > size:
            raise ModelError(f"the header of {name} is truncated. {_AGAIN}")
        stream.seek(8)
        header = parse_json(stream.read(length), f"the header of {name}")
    check_limit(len(header.object()), MAX_CHECKPOINT_TENSORS, "tensors in a checkpoint")
    entries = {key: entry for key, entry in header.entries().items() if key != "__metadata__"}
    tensors = {key: _saved(entry) for key, entry in entries.items()}
    end = 0
    for key in sorted(entries, key=lambda key: entries[key].value["data_offsets"]):
        if entries[key].value["data_offsets"][0] < end:
            raise entries[key].error("overlaps another tensor", _AGAIN)
        end = int(entries[key].value["data_offsets"][1])
    return Checkpoint(tensors, max(8 + length + end - size, 0))


def _saved(entry: Field) -> Saved:
    code, offsets = entry["dtype"].text(), entry["data_offsets"].integers()
    check_limit(len(entry["shape"].items()), MAX_RANK, "axes in a tensor")
    if len(offsets) != 2 or offsets[0] > offsets[1]:
        raise entry["data_offsets"].error("must be a start and an end", _AGAIN)
    saved = Saved(_DTYPES.get(code) or find_dtype(code), entry["shape"].integers(), offsets[1] - offsets[0])
    if saved.elements > MAX_DIMENSION or (saved.dtype and bytes_for(saved.dtype, saved.elements) != saved.bytes):
        raise entry.error(f"has {saved.bytes:,} bytes, which does not fit its type and shape", _AGAIN)
    return saved
