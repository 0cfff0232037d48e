"""Finds each node's counterpart: first by lining the models up, then by following edges from the pairs found.

Repeated layers look the same from close by. Only their place in the whole says which is which, so the two sequences of
nodes are aligned first (Needleman-Wunsch, with free gaps).
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import count, product

import numpy as np
from numpy.typing import NDArray

from graphstore.diff.sides import Side, Vertex, assign_labels, structural_order

Pair = tuple[Vertex, Vertex]

# Among more readers than this, only those with equal labels are tried, so that a wide fan-out stays linear.
_MAX_CANDIDATES = 64
# How many operators in a row may be swapped and still count as changed, not as removed and added.
_LONGEST_SWAP = 4

# Beyond this many cells the table is filled a window at a time, which keeps time and memory linear.
_MAX_CELLS = 4096 * 4096
_WINDOW_CELLS = 1024 * 1024

# What two nodes may share, and the points for it.
_TRAITS: tuple[tuple[Callable[[Vertex], Hashable], int], ...] = (
    (lambda v: v.op, 4),
    (lambda v: (v.op, v.output_shapes), 3),
    (lambda v: v.label, 3),
    (lambda v: (v.op, *[source.op for source in v.sources if source and not source.is_literal]), 1),
    (lambda v: (v.op, frozenset([reader.op for reader, _ in v.readers])), 1),
    # Holds the place of a node whose operator was swapped.
    (lambda v: (v.reads, v.writes), 1),
)
_POINTS = [points for _, points in _TRAITS]

_Traits = NDArray[np.int32]


def match_nodes(old: Side, new: Side) -> tuple[list[Vertex], list[Vertex]]:
    """Sets `partner` on the vertices that have one. Returns all of each side's, in topological order."""
    assign_labels(old.vertices + new.vertices)
    by_name = old.summary["digest"] != new.summary["digest"]
    _join_ports(old.inputs, new.inputs, by_name)
    _join_ports(old.outputs, new.outputs, by_name)
    new_outputs = [v.partner for v in old.outputs if v.partner] + [v for v in new.outputs if not v.partner]
    aligned = align(structural_order(old, old.outputs), structural_order(new, new_outputs))
    _join(pair for pair in aligned if pair[0].op == pair[1].op)

    # An edit can move a branch within the order. Pairs whose edges disagree get a second opinion.
    doubted = [(v, v.partner) for v in _at_crossed_edges(old.vertices) if v.partner and v.node_id is not None]
    for before, after in doubted:
        before.partner = after.partner = None
    _grow(old.vertices)
    _join(doubted)
    _join(_equally_labelled([v for v in old.nodes if _is_adrift(v)], [v for v in new.nodes if _is_adrift(v)]))
    _grow(old.vertices)
    return old.vertices, new.vertices


def crossed_slots(before: Vertex, after: Vertex) -> Iterator[int]:
    """Slots of a pair that read different things, where no added or removed node accounts for it."""
    for slot, (old, new) in enumerate(zip(before.sources, after.sources)):
        if old is None or new is None or old.is_literal or not old.partner or not new.partner:
            continue
        if old.partner is not new or before.source_slots[slot] != after.source_slots[slot]:
            yield slot


def _join(pairs: Iterable[Pair]) -> None:
    for before, after in pairs:
        if not before.partner and not after.partner:
            before.partner, after.partner = after, before


def _join_ports(old: list[Vertex], new: list[Vertex], by_name: bool) -> None:
    """A caller knows inputs and outputs by name or else by position."""
    named = {vertex.name: vertex for vertex in new} if by_name else {}
    _join((vertex, named[vertex.name]) for vertex in old if vertex.name in named)
    _join(zip([v for v in old if not v.partner], [v for v in new if not v.partner]))


def _at_crossed_edges(vertices: list[Vertex]) -> Iterator[Vertex]:
    for vertex in vertices:
        for slot in crossed_slots(vertex, vertex.partner) if vertex.partner else ():
            yield vertex
            yield vertex.sources[slot]  # type: ignore[misc]
            yield vertex.partner.sources[slot].partner  # type: ignore[misc, union-attr]


def _is_adrift(vertex: Vertex) -> bool:
    """No edge leads to it from a pair."""
    return not vertex.partner and not vertex.readers and not any(s and s.partner for s in vertex.sources)


def _grow(old: list[Vertex]) -> None:
    """Pairs up free neighbours of pairs, those that most edges vouch for first."""
    queue: list[tuple[bool, int, bool, int, Vertex, Vertex]] = []
    arrival = count()

    def offer_neighbours(before: Vertex, after: Vertex) -> None:
        for a, b in _free_neighbours(before, after):
            if a.op == b.op or _is_swapped(a, b):
                heapq.heappush(queue, (a.op != b.op, -_agreement(a, b), a.label != b.label, next(arrival), a, b))

    for vertex in old:
        if vertex.partner:
            offer_neighbours(vertex, vertex.partner)
    while queue:
        *_, before, after = heapq.heappop(queue)
        if not before.partner and not after.partner:
            before.partner, after.partner = after, before
            offer_neighbours(before, after)


def _free_neighbours(before: Vertex, after: Vertex) -> Iterator[Pair]:
    for old, new in zip(before.sources, after.sources):
        if old and new and _is_free(old) and _is_free(new):
            yield old, new
    old_readers = [reader for reader, _ in before.readers if _is_free(reader)]
    new_readers = [reader for reader, _ in after.readers if _is_free(reader)] if old_readers else []
    if len(old_readers) * len(new_readers) <= _MAX_CANDIDATES:
        yield from product(old_readers, new_readers)
    else:
        yield from _equally_labelled(old_readers, new_readers)


def _is_free(vertex: Vertex) -> bool:
    return vertex.partner is None and vertex.node_id is not None


def _equally_labelled(old: list[Vertex], new: list[Vertex]) -> Iterator[Pair]:
    waiting = defaultdict(list)
    for vertex in sorted(new, key=lambda vertex: -vertex.position):
        waiting[vertex.label].append(vertex)
    for vertex in sorted(old, key=lambda vertex: vertex.position):
        if waiting[vertex.label]:
            yield vertex, waiting[vertex.label].pop()


def _agreement(before: Vertex, after: Vertex) -> int:
    """Edges that the two share, counting a bounded number so that one hub cannot make this quadratic."""
    sources = zip(before.sources[:_MAX_CANDIDATES], after.sources)
    return sum(1 for old, new in sources if old and new and old.partner is new) + _shared_readers(before, after)


def _shared_readers(before: Vertex, after: Vertex) -> int:
    readers = before.readers[:_MAX_CANDIDATES]
    return sum(1 for reader, slot in readers if reader.partner and after in reader.partner.sources[slot : slot + 1])


def _is_swapped(before: Vertex, after: Vertex) -> bool:
    """Different operators are one changed node only if they stand between the same neighbours."""
    pairs = zip(before.sources, after.sources)
    if not any(old and new and old.partner is new and not old.is_literal for old, new in pairs):
        return False
    for _ in range(_LONGEST_SWAP):
        if _shared_readers(before, after) or not (before.readers or after.readers):
            return True
        if not before.readers or len(before.readers) != len(after.readers):
            return False
        before, after = (min(v.readers, key=lambda use: use[0].position)[0] for v in (before, after))
        if not _is_free(before) or not _is_free(after):
            return False
    return False


def align(old: list[Vertex], new: list[Vertex]) -> list[tuple[Vertex, Vertex]]:
    numbers: dict[Hashable, int] = {}

    def traits_of(vertices: list[Vertex]) -> _Traits:
        rows = [[numbers.setdefault(trait(v), len(numbers)) for v in vertices] for trait, _ in _TRAITS]
        return np.array(rows, np.int32)

    return [(old[i], new[j]) for i, j in _pairs(traits_of(old), traits_of(new))]


def _pairs(old: _Traits, new: _Traits) -> Iterator[tuple[int, int]]:
    head = _equal_run(old, new)
    tail = _equal_run(old[:, head:][:, ::-1], new[:, head:][:, ::-1])
    old_end, new_end = old.shape[1] - tail, new.shape[1] - tail
    yield from zip(range(head), range(head))
    yield from zip(range(old_end, old_end + tail), range(new_end, new_end + tail))
    i = j = head
    while i < old_end and j < new_end:
        rows, columns = old_end - i, new_end - j
        is_last = rows * columns <= _MAX_CELLS
        if not is_last:
            scale = (_WINDOW_CELLS / (rows * columns)) ** 0.5
            rows, columns = int(rows * scale) + 1, int(columns * scale) + 1
        found = _best_pairs(old[:, i : i + rows], new[:, j : j + columns])
        if not is_last:
            # The far half of a window is bent by where the window happens to end.
            found = [(row, column) for row, column in found if row <= rows // 2 and column <= columns // 2]
        yield from ((i + row, j + column) for row, column in found)
        if is_last:
            return
        if found and sum(found[-1]) >= (rows + columns) // 8:
            i, j = i + found[-1][0] + 1, j + found[-1][1] + 1
        else:
            i, j = i + rows // 2 + 1, j + columns // 2 + 1


def _equal_run(old: _Traits, new: _Traits) -> int:
    length = min(old.shape[1], new.shape[1])
    differs = (old[:, :length] != new[:, :length]).any(axis=0)
    return int(differs.argmax()) if differs.any() else length


def _best_pairs(old: _Traits, new: _Traits) -> list[tuple[int, int]]:
    # Reversed, so that the walk back through the table meets the first nodes first and ties go to them.
    old, new = old[:, ::-1], np.ascontiguousarray(new[:, ::-1])
    rows, columns = old.shape[1], new.shape[1]
    points = np.zeros((rows, columns), np.int8)
    for old_trait, new_trait, worth in zip(old, new, _POINTS):
        np.add(points, np.int8(worth), out=points, where=old_trait[:, None] == new_trait)
    best = np.zeros((rows + 1, columns + 1), np.int32)
    for row in range(rows):
        np.maximum.accumulate(np.maximum(best[row, 1:], best[row, :-1] + points[row]), out=best[row + 1, 1:])

    pairs = []
    i, j = rows, columns
    while i and j:
        if points[i - 1, j - 1] and best[i, j] == best[i - 1, j - 1] + points[i - 1, j - 1]:
            pairs.append((rows - i, columns - j))
            i, j = i - 1, j - 1
        elif best[i, j] == best[i - 1, j]:
            i -= 1
        else:
            j -= 1
    return pairs
