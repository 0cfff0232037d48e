"""An offset in one arena for each activation buffer, such that no two live ones overlap."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush
from itertools import compress
from typing import NamedTuple

import numpy as np

from graphstore.ir.graph import Graph
from graphstore.ir.spec import Spec
from graphstore.metrics import exact_sum

# Placing the largest first packs best, but compares every pair of buffers.
_MAX_BUFFERS_BY_SIZE = 3000


class Buffer(NamedTuple):
    first: int
    last: int
    size: int


def aligned(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def arena_bytes(buffers: list[Buffer], offsets: list[int]) -> int:
    return max((offset + buffer.size for offset, buffer in zip(offsets, buffers)), default=0)


def offsets_of(buffers: list[Buffer], least_bytes: int) -> list[int]:
    """The buffers come sorted by their first step. No plan can need less than `least_bytes`."""
    offsets = _in_order(buffers)
    if len(buffers) > _MAX_BUFFERS_BY_SIZE or arena_bytes(buffers, offsets) <= least_bytes:
        return offsets
    largest_first = sorted(range(len(buffers)), key=lambda index: -buffers[index].size)
    return min(offsets, first_fit(buffers, largest_first, {}), key=lambda plan: arena_bytes(buffers, plan))


class _Allocator:
    """Best fit, joining free neighbours."""

    def __init__(self) -> None:
        self.top = 0
        # Each gap as (size, start), in order; and each one's end by its start, and start by its end.
        self.gaps: list[tuple[int, int]] = []
        self.ends: dict[int, int] = {}
        self.starts: dict[int, int] = {}

    def take(self, size: int) -> int:
        place = bisect_left(self.gaps, (size, 0))
        if place == len(self.gaps):
            self.top += size
            return self.top - size
        start = self.gaps[place][1]
        if (end := self._close(start)) > start + size:
            self._open(start + size, end)
        return start

    def free(self, start: int, end: int) -> None:
        if start in self.starts:
            self._close(start := self.starts[start])
        if end in self.ends:
            end = self._close(end)
        if end == self.top:
            self.top = start
        else:
            self._open(start, end)

    def _open(self, start: int, end: int) -> None:
        insort(self.gaps, (end - start, start))
        self.ends[start], self.starts[end] = end, start

    def _close(self, start: int) -> int:
        end = self.ends.pop(start)
        del self.starts[end], self.gaps[bisect_left(self.gaps, (end - start, start))]
        return end


def _in_order(buffers: list[Buffer]) -> list[int]:
    allocator, offsets = _Allocator(), []
    endings: list[tuple[int, int, int]] = []
    for first, last, size in buffers:
        while endings and endings[0][0] < first:
            allocator.free(*heappop(endings)[1:])
        offsets.append(offset := allocator.take(size) if size else 0)
        if size:
            heappush(endings, (last, offset, offset + size))
    return offsets


def first_fit(buffers: list[Buffer], order: Sequence[int], fixed: Mapping[int, int]) -> list[int]:
    """In `order`, each buffer takes its `fixed` offset, or the lowest gap among those placed that are live with it."""
    if not buffers:
        return []
    kind = np.int64 if sum(buffer.size for buffer in buffers) < 2**62 else object
    firsts, lasts, sizes = np.array([buffers[index] for index in order], kind).T
    starts = np.zeros(len(order), kind)
    for place, index in enumerate(order):
        if index in fixed:
            starts[place] = fixed[index]
            continue
        live = np.flatnonzero((firsts[:place] <= lasts[place]) & (firsts[place] <= lasts[:place]))
        live = live[np.argsort(starts[live], kind="stable")]
        free_from = np.maximum.accumulate(np.concatenate([np.zeros(1, kind), starts[live] + sizes[live]]))
        fits = np.append(starts[live] - free_from[:-1] >= sizes[place], True)
        starts[place] = free_from[fits.argmax()]
    return [offset for _, offset in sorted(zip(order, starts.tolist()))]


def widened_bytes(graph: Graph, specs: Sequence[Spec], is_constant: Sequence[bool]) -> int | None:
    """The copies of narrow or sparse weights that TFLite's interpreter makes when it loads a model, and then keeps."""
    if graph.format != "tflite":
        return 0
    widening = (node for node in compress(graph.nodes, is_constant) if node.op_type in ("DEQUANTIZE", "DENSIFY"))
    return exact_sum(specs[tensor_id].bytes for node in widening for tensor_id in node.outputs if tensor_id is not None)
