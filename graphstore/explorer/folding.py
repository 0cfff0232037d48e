"""Folds an outline into a tree of parts: modules, kernels, repeated blocks, and sections of what is still too long."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Literal

import numpy as np

from graphstore.explorer.outline import Outline

# The most parts side by side: at the top, which must fit a screen, and elsewhere.
_MAX_AT_TOP = 16
_MAX_INSIDE = 48
_MAX_SECTIONS = 11
_PARTS_PER_SECTION = 10
# Loose nodes are folded as a repeat only among so many, and if it covers so many.
_MIN_CROWD = 24
_MIN_REPEATED_NODES = 8
_MIN_GATHERED = 5
_MAX_TRIES = 24
_MAX_PERIOD = 2000


@dataclass(slots=True)
class Part:
    kind: Literal["node", "kernel", "module", "repeat", "section"]
    start: int
    end: int
    # Which names of its nodes' module path are its own.
    first_level: int
    last_level: int = 0
    # A repeat's range covers all its copies, and its members are those of the first.
    copies: int = 1
    members: list["Part"] = field(default_factory=list)

    @property
    def key(self) -> str:
        return f"{self.kind[0]}{self.start}-{self.end}"

    @property
    def size(self) -> int:
        """The nodes of one copy."""
        return (self.end - self.start) // self.copies


def fold(outline: Outline) -> list[Part]:
    parts = _members(outline, 0, len(outline), 0)
    while len(parts) == 1 and parts[0].kind == "module":
        parts = parts[0].members
    has_blocks = any(part.kind in ("module", "repeat") for part in parts)
    return _at_most(outline, list(_gathered(outline, parts, _MIN_GATHERED)) if has_blocks else parts, _MAX_AT_TOP)


def _gathered(outline: Outline, parts: list[Part], least: int) -> Iterator[Part]:
    """Beside modules, a run of loose nodes such as the making of a mask is one section."""
    for is_loose, same in groupby(parts, lambda part: part.kind in ("node", "kernel")):
        run = list(same)
        yield from [_section(_sections(outline, run, _MAX_INSIDE))] if is_loose and len(run) >= least else run


def _at_most(outline: Outline, parts: list[Part], most: int) -> list[Part]:
    """Loose nodes make room first, since a section would hide the modules in it."""
    if len(parts) > most and any(part.kind == "module" for part in parts):
        gathered = list(_gathered(outline, parts, 2))
        if len(gathered) <= most:
            return gathered
    return _sections(outline, parts, most)


def _section(run: list[Part]) -> Part:
    return Part("section", run[0].start, run[-1].end, run[0].first_level, run[0].first_level, 1, run)


def _members(outline: Outline, start: int, end: int, level: int) -> list[Part]:
    parts = _repeats(outline, list(_split(outline, start, end, level, level)))
    parts = [_filled(outline, part) for part in parts]
    # The module that holds the layers is the model's real top, whatever wraps it.
    if any(part.kind == "repeat" and part.last_level > part.first_level for part in parts):
        parts = list(_gathered(outline, parts, _MIN_GATHERED))
    return _at_most(outline, parts, _MAX_INSIDE)


def _split(outline: Outline, start: int, end: int, own_level: int, level: int) -> Iterator[Part]:
    """The submodules, kernels and nodes of a range whose paths agree up to `level`."""
    paths, kernels = outline.paths, outline.kernels
    for name, run in groupby(range(start, end), lambda position: paths[position][level : level + 1]):
        positions = list(run)
        first, last = positions[0], positions[-1] + 1
        if not name:
            for _, same in groupby(positions, lambda at: ~at if kernels[at] < 0 else kernels[at]):
                head, *rest = same
                yield Part("kernel" if rest else "node", head, head + len(rest) + 1, own_level, level)
            continue
        is_leaf = len(set(paths[first:last])) == 1
        is_one_kernel = kernels[first] >= 0 and len(set(kernels[first:last])) == 1
        # An activation that is called several times would, as one box, make a cycle.
        if is_leaf and (is_one_kernel or len(set(outline.ops[first:last])) == 1):
            yield from _split(outline, first, last, own_level, len(paths[first]))
            continue
        depth = level + 1
        while len(paths[first]) > depth and len({path[depth : depth + 1] for path in paths[first:last]}) == 1:
            depth += 1
        yield Part("module", first, last, own_level, depth)


def _filled(outline: Outline, part: Part) -> Part:
    if part.kind == "kernel":
        part.members = [
            Part("node", at, at + 1, part.last_level, part.last_level) for at in range(part.start, part.end)
        ]
    elif part.kind == "module":
        part.members = _members(outline, part.start, part.end, part.last_level)
        if len(part.members) == 1 and (only := part.members[0]).kind == "repeat":
            only.first_level, only.last_level = part.first_level, max(part.last_level, only.last_level)
            return only
    elif part.kind == "repeat":
        block = [_filled(outline, member) for member in _repeats(outline, part.members)]
        if len(block) == 1 and block[0].kind == "module":
            part.last_level, block = block[0].last_level, block[0].members
        part.members = _at_most(outline, block, _MAX_INSIDE)
    return part


def _repeats(outline: Outline, parts: list[Part]) -> list[Part]:
    """Copies follow each other, and have the same operators, attributes, shapes and wiring."""
    signatures = [_signature(outline, part) for part in parts]
    # Where the same comes next. In a long list, the same four in a row, which rules out most tries.
    span = 4 if len(parts) > _MAX_PERIOD else 1
    latest: dict[tuple[int, ...], int] = defaultdict(int)
    following = [0] * len(parts)
    for place in reversed(range(len(parts))):
        key = tuple(signatures[place : place + span])
        following[place], latest[key] = latest[key], place

    folded, place = [], 0
    while place < len(parts):
        period, copies, other = 1, 1, place
        for _ in range(_MAX_TRIES):
            if not (other := following[other]) or other - place > min(_MAX_PERIOD, (len(parts) - place) // 2):
                break
            if copies > 1 and other - place < period * copies and (other - place) % period == 0:
                continue  # several of the block already found
            count = _copies(outline, parts, signatures, place, other - place)
            if count > 1 and count * (other - place) > copies * period:
                period, copies = other - place, count
        block = parts[place : place + period]
        is_worthwhile = len(parts) > _MIN_CROWD and period * copies >= _MIN_REPEATED_NODES
        if copies > 1 and (is_worthwhile or any(part.kind == "module" for part in block)):
            level, end = block[0].first_level, parts[place + period * copies - 1].end
            folded.append(Part("repeat", block[0].start, end, level, level, copies, block))
            place += period * copies
        else:
            folded.append(parts[place])
            place += 1
    return folded


def _signature(outline: Outline, part: Part) -> int:
    if part.kind == "node":
        return outline.signatures[part.start]
    name = re.sub(r"\d+", "", ".".join(outline.paths[part.start][part.first_level : part.last_level]))
    return hash((name, *outline.signatures[part.start : part.end]))


def _copies(outline: Outline, parts: list[Part], signatures: list[int], place: int, period: int) -> int:
    if signatures[place + period - 1] != signatures[place + 2 * period - 1]:
        return 1
    block, wiring, count = signatures[place : place + period], None, 1
    while signatures[(at := place + count * period) : at + period] == block:
        wiring = wiring or outline.wiring(parts[place].start, parts[place + period - 1].end)
        if outline.wiring(parts[at].start, parts[at + period - 1].end) != wiring:
            break
        count += 1
    return count


def _sections(outline: Outline, parts: list[Part], most: int) -> list[Part]:
    """Of about equal length, each cut where the fewest results pass."""
    if len(parts) <= most:
        return parts
    count = min(_MAX_SECTIONS, -(-len(parts) // _PARTS_PER_SECTION))
    crossing, length = _crossing(outline, parts), len(parts) / count
    cuts = [0]
    while len(parts) - cuts[-1] > 1.5 * length:
        aim = cuts[-1] + length
        near = np.arange(int(aim - length / 3), min(int(aim + 0.75 * length), len(parts) - 2))
        # A cut that comes early makes one more section, so later ones are preferred.
        cuts.append(int(near[np.lexsort((abs(near - aim), near < aim, crossing[near]))[0]]))
    runs = (parts[first:last] for first, last in pairwise([*cuts, len(parts)]))
    return [_section(_sections(outline, run, _MAX_INSIDE)) for run in runs]


def _crossing(outline: Outline, parts: list[Part]) -> np.ndarray:
    """For each part, how many of those before it are read by it or by a later one."""
    start, end, starts = parts[0].start, parts[-1].end, [part.start for part in parts]
    edges = slice(*np.searchsorted(outline.targets, [start, end]))
    is_inside = (outline.sources[edges] >= start) & (outline.sources[edges] < end)
    sources, targets = (
        np.searchsorted(starts, ends[edges][is_inside], "right") - 1 for ends in (outline.sources, outline.targets)
    )
    last_readers = np.arange(len(parts))
    np.maximum.at(last_readers, sources, targets)
    finished = np.bincount(last_readers, minlength=len(parts))
    return np.append(0, np.cumsum(1 - finished))
