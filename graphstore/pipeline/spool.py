"""A list that only grows, and keeps all but its last items on disk, so that a batch of any length fits in memory."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Generic, TypeVar

_Item = TypeVar("_Item")
_ITEMS_IN_MEMORY = 10_000


class Spool(Generic[_Item]):
    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self._latest: list[_Item] = []
        # Private and unnamed: nothing is ever unpickled that this object did not write.
        self._file: IO[bytes] | None = None
        self._offsets: list[int] = []
        for item in items:
            self.append(item)

    def append(self, item: _Item) -> None:
        self._latest.append(item)
        if len(self._latest) < _ITEMS_IN_MEMORY:
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(self._latest, self._file)
        self._file.flush()
        self._latest = []

    def __len__(self) -> int:
        return len(self._offsets) * _ITEMS_IN_MEMORY + len(self._latest)

    def __iter__(self) -> Iterator[_Item]:
        for offset in self._offsets:
            assert self._file is not None
            self._file.seek(offset)
            yield from pickle.load(self._file)
        yield from self._latest
