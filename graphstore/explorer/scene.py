"""Which parts of a folded graph are in view, and the arrows between them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from graphstore.explorer.folding import Part
from graphstore.explorer.outline import OUTSIDE, Numbers, Outline

# The key of each open part, and which of its copies is shown.
Opened = Mapping[str, int]

# The width and height of the pane in a large window, in pixels.
USUAL_ROOM = (900, 800)
# A first view is drawn at full size, so that it can be read. It may be this much taller than the room, but no wider.
_SCREENS_DOWN = 1.5
# About what each takes of a layout, in pixels.
_ROW_HEIGHT, _FRAME_HEIGHT, _PORTS_HEIGHT, _BOX_WIDTH, _ARROW_WIDTH = 68, 24, 80, 190, 120
_MAX_BOXES = 36
_FEW_BOXES = 5
_TOO_FEW_BOXES = 3
# Of the nodes. Opening a smaller part would only distract.
_LEAST_SHARE = 0.05
_MAX_TRIES = 24


class Shown(NamedTuple):
    part: Part
    # The key of the open part that it is in.
    parent: str | None
    # From its positions to those of the copy that is shown.
    shift: int
    # How often it occurs in the model, through the repeats around it.
    occurrences: int


class Scene:
    """`boxes` are the closed parts and `frames` the open ones. All copies of a repeat map to the boxes of one."""

    def __init__(self, outline: Outline, top: list[Part], opened: Opened) -> None:
        self.outline = outline
        self.boxes: list[Shown] = []
        self.frames: list[Shown] = []
        self.opened: dict[str, int] = {}
        self._add(top, opened, None, 0, 1)

        # One longer, so that OUTSIDE maps to itself.
        in_first_copy, is_kept = np.append(np.arange(len(outline)), OUTSIDE), np.ones(len(outline.sources), bool)
        for part in (frame.part for frame in self.frames if frame.part.kind == "repeat"):
            copies = np.where(
                (in_first_copy >= part.start) & (in_first_copy < part.end),
                (in_first_copy - part.start) // part.size,
                -1,
            )
            sources, targets = copies[outline.sources], copies[outline.targets]
            is_kept &= (sources == targets) | (sources < 0) | (targets < 0)
            in_first_copy -= np.maximum(copies, 0) * part.size
        self.box_at = np.searchsorted([box.part.start for box in self.boxes], in_first_copy, "right") - 1
        sources, targets = self.box_at[outline.sources], self.box_at[outline.targets]
        is_kept &= sources != targets
        self._edges = (sources[is_kept], targets[is_kept], outline.tensor_ids[is_kept])

    def _add(self, parts: list[Part], opened: Opened, parent: str | None, shift: int, occurrences: int) -> None:
        for part in parts:
            if part.members and part.key in opened:
                copy = self.opened[part.key] = opened[part.key] % part.copies
                self.frames.append(Shown(part, parent, shift + copy * part.size, occurrences))
                self._add(part.members, opened, part.key, shift + copy * part.size, occurrences * part.copies)
            else:
                self.boxes.append(Shown(part, parent, shift, occurrences))

    def arrows(self) -> Iterator[tuple[int, int, int]]:
        """Source box, target box and tensor: each of the model's inputs and outputs, and one for each pair of boxes."""
        sources, targets, tensors = self._edges
        is_port = (sources == OUTSIDE) | (targets == OUTSIDE)
        _, firsts = np.unique(sources * (len(self.boxes) + 1) + targets, return_index=True)
        picked = np.union1d(firsts, np.flatnonzero(is_port))
        return zip(sources[picked].tolist(), targets[picked].tolist(), tensors[picked].tolist())

    def sums(self, by_position: Numbers) -> Numbers:
        """For each box, over all its copies."""
        return np.bincount(self.box_at[:-1], by_position, len(self.boxes))

    def shown_sums(self, by_position: Numbers) -> Numbers:
        """For each box, over the copy that is shown."""
        return np.array([by_position[part.start + shift : part.end + shift].sum() for part, _, shift, _ in self.boxes])

    def rows(self) -> list[int]:
        """For each box, the boxes on the longest path to it."""
        steps = [self.outline.steps[box.part.start : box.part.end].max() for box in self.boxes]
        rows = [1] * len(steps)
        inner = [(source, target) for source, target, _ in self.arrows() if OUTSIDE not in (source, target)]
        for source, target in sorted(inner, key=lambda arrow: steps[arrow[0]]):
            rows[target] = max(rows[target], rows[source] + 1)
        return rows

    def extent(self) -> tuple[int, int]:
        """About its width and height. A layout would take too long to be tried for each view."""
        rows = self.rows()
        widths = np.bincount(rows, minlength=max(rows) + 2) * _BOX_WIDTH
        for source, target in {arrow[:2] for arrow in self.arrows()}:
            if OUTSIDE in (source, target):
                widths[rows[target] - 1 if source == OUTSIDE else rows[source] + 1] += _BOX_WIDTH
            else:
                widths[rows[source] + 1 : rows[target]] += _ARROW_WIDTH
        height = max(rows) * _ROW_HEIGHT + len(self.frames) * _FRAME_HEIGHT + _PORTS_HEIGHT
        return widths.max(), height


def first_view(outline: Outline, top: list[Part], room: tuple[int, int] = USUAL_ROOM) -> dict[str, int]:
    """Opens the parts with the most nodes, for as long as the picture fits the room."""
    scene, tried = Scene(outline, top, {}), set()
    for _ in range(_MAX_TRIES):
        closed = [box for box in scene.boxes if box.part.kind not in ("node", "kernel") and box.part.key not in tried]
        if not closed:
            break
        part, _, _, occurrences = max(closed, key=lambda box: (box.part.end - box.part.start) * box.occurrences)
        if (part.end - part.start) * occurrences < _LEAST_SHARE * len(outline):
            break
        tried.add(part.key)
        # To open one section of several would only make them uneven.
        if part.kind == "section" and len(scene.boxes) >= _FEW_BOXES:
            continue
        wider = Scene(outline, top, scene.opened | {part.key: 0})
        # Better to scroll than to see next to nothing.
        allowance = 2 if len(scene.boxes) < _TOO_FEW_BOXES else 1
        width, height = wider.extent()
        is_in_room = width <= allowance * room[0] and height <= allowance * _SCREENS_DOWN * room[1]
        if len(wider.boxes) <= _MAX_BOXES and is_in_room:
            scene = wider
    return scene.opened


def path_to(top: list[Part], position: int) -> dict[str, int]:
    """What must be open, and at which copy, for a node to be in view."""
    opened, parts = {}, top
    while (part := next(part for part in parts if part.start <= position < part.end)).members:
        opened[part.key] = (position - part.start) // part.size
        position, parts = position - opened[part.key] * part.size, part.members
    return opened
