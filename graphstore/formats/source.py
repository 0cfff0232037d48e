"""Where a model's bytes come from, and what the user adds to them."""

import os
import re
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Protocol

# The number in the name of one part of a split GGUF file or a sharded checkpoint.
SPLIT_PART = re.compile(r"-\d{5}-of-(?=\d{5,6}\.(?:gguf|safetensors)$)")
# Stands for the list of such files in a folder, so that one that arrives later is noticed.
_ANY_CHECKPOINT = "*.safetensors"
# JSON can spell these, and a file system cannot.
_NO_FILE_NAME = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
CONFIG = "config.json"
LFS_POINTER = b"version https://git-lfs"


class Source(Protocol):
    """A file, here or on a hub. `location` identifies it in the database and in messages."""

    @property
    def location(self) -> str: ...

    def open(self) -> BinaryIO:
        """A seekable stream."""

    def beside(self, relative: str) -> "Source | None":
        """The file at a path below this one's folder; None if it is absent or the path leads elsewhere."""

    def neighbours(self) -> list[str]:
        """The names of the files in this one's folder."""

    def file_stats(self) -> dict[str, str]:
        """A cheap sign of change for this file and each one asked for by `beside`; empty if there is none."""


@dataclass(frozen=True, slots=True)
class ReadOptions:
    # For tensors whose file gives none, and in place of an LLM config's.
    dtype: str | None = None
    # Build a config's model with transformers and trace it, in place of our own description of its family.
    trace: bool = False
    # The sizes that the graph will be costed at, which spare a trace that fixes them from being made twice.
    dims: dict[str, int] = field(default_factory=dict)
    # For a format that does not tell inputs from weights: the arguments that are inputs.
    inputs: tuple[str, ...] = ()


def file_name(source: Source) -> PurePosixPath:
    return PurePosixPath(source.location.replace(os.sep, "/"))


def names_in(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name[0] != ".")
    except OSError:
        return []


def file_stat(path: str) -> str:
    try:
        if path.endswith(_ANY_CHECKPOINT):
            names = [name for name in names_in(os.path.dirname(path)) if ".safetensors" in name]
            return sha256(ascii(names).encode()).hexdigest()
        status = os.stat(path)
    except (OSError, ValueError):
        return "absent"
    # ctime catches a copy that preserves the size and the modification time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


@dataclass(slots=True)
class LocalFile:
    location: str
    _stats: dict[str, str] = field(default_factory=dict)

    def open(self) -> BinaryIO:
        self._stats.setdefault(self.location, file_stat(self.location))
        return open(self.location, "rb")

    def beside(self, relative: str) -> "LocalFile | None":
        folder = Path(self.location).parent
        path = folder / relative
        if _NO_FILE_NAME.search(relative) or not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder)):
            return None
        self._stats.setdefault(str(path), file_stat(str(path)))
        # A hub's cache links the model and its side files into one folder of blobs.
        target = Path(os.path.realpath(path))
        blobs = Path(os.path.realpath(self.location)).parent
        inside = target.is_relative_to(os.path.realpath(folder)) or target.parent == blobs
        return LocalFile(str(path), self._stats) if inside and os.path.isfile(target) else None

    def neighbours(self) -> list[str]:
        folder = os.path.dirname(self.location) or "."
        pattern = os.path.join(folder, _ANY_CHECKPOINT)
        self._stats.setdefault(pattern, file_stat(pattern))
        return names_in(folder)

    def file_stats(self) -> dict[str, str]:
        return self._stats
