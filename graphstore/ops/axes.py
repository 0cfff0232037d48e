"""What each axis of an operator's operands is, written as an einsum is: `m k, k n -> m n`.

An axis is a factor, such as `k`. It may be several, the outermost first, such as `head*d`, or hold several tensors side
by side, such as `head*d+kv_head*d`. `_` is an axis that has no counterpart in the other operands.
"""

from collections.abc import Iterable
from math import gcd

from graphstore.ops.registry import Axes, Layout, Op, UnknownError

UNRELATED = "_"


def numbered(rank: int, prefix: str = "a") -> list[str]:
    return [f"{prefix}{axis}" for axis in range(rank)]


def rank_of(op: Op, slot: int = 0) -> int:
    return len(op.input(slot).axes)


def aligned(op: Op, slot: int, layout: Layout) -> Layout | None:
    """The last axes of `layout`, as an operand that broadcasts has them."""
    if not op.has_input(slot) or rank_of(op, slot) > len(layout):
        return None
    return layout[len(layout) - rank_of(op, slot) :]


def replaced(layout: Layout, axes: Iterable[int], factor: str) -> list[str]:
    chosen = set(axes)
    return [factor if axis in chosen else name for axis, name in enumerate(layout)]


def axis_of(op: Op, default: int = 0, rank: int | None = None) -> int:
    """The one axis that an operator works along, from 0. torch calls it `dim`."""
    axis = op.attributes.get("axis", op.attributes.get("dim", default))
    return range(rank_of(op) if rank is None else rank)[axis]


def pointwise(op: Op) -> Axes:
    layout = numbered(len(op.output().axes))
    return Axes([aligned(op, slot, layout) for slot in range(len(op.inputs))], [layout] * len(op.outputs))


def like_first(op: Op) -> Axes:
    """Only the first input is data, and it may be repeated to fill the result."""
    layout = numbered(len(op.output().axes))
    return Axes([aligned(op, 0, layout)], [layout] * len(op.outputs))


def along(op: Op, axes: Iterable[int]) -> Axes:
    """The result has the first input's shape, and depends on all of these axes."""
    found = pointwise(op)
    return found._replace(whole=[f"a{axis}" for axis in axes])


def reshaped(op: Op) -> Axes:
    """Both shapes are cut into the same factors, as far as they have any in common."""
    before, after = op.input(0).shape, op.output().shape
    if 0 in before:
        raise UnknownError
    sides: list[list[list[str]]] = [[[] for _ in before], [[] for _ in after]]
    left, sizes = [list(before), list(after)], dict[str, int]()
    first = second = 0
    while first < len(before) and second < len(after):
        if left[0][first] == 1:
            first += 1
        elif left[1][second] == 1:
            second += 1
        elif (common := gcd(left[0][first], left[1][second])) == 1:
            break
        else:
            sizes[name := f"a{len(sizes)}"] = common
            for side, axis in enumerate((first, second)):
                sides[side][axis].append(name)
                left[side][axis] //= common
            if left[0][first] != 1 and left[1][second] != 1:
                break  # the elements that follow do not line up
    source, result = (["*".join(factors) or UNRELATED for factors in side] for side in sides)
    rests = [_with_rest(layout, rest, sizes, mark) for layout, rest, mark in zip((source, result), left, "io")]
    return Axes([rests[0]], [rests[1]], sizes=sizes)


def _with_rest(layout: Layout, rests: list[int], sizes: dict[str, int], mark: str) -> Layout:
    """What is left of an axis is a factor of its own."""
    names = list(layout)
    for axis, rest in enumerate(rests):
        if rest > 1 and names[axis] != UNRELATED:
            sizes[f"{mark}{axis}"] = rest
            names[axis] += f"*{mark}{axis}"
    return names


def reduced_axes(op: Op) -> list[int]:
    """From 0. The formats list them in an operand or an attribute, and no list means all."""
    listed = op.attributes.get("axes", op.attributes.get("dim", op.attributes.get("axis")))
    if listed is None and op.has_input(1):
        listed = op.input(1).values
    every = range(rank_of(op))
    if isinstance(listed, int):
        return [every[listed]]
    if not listed:
        return [] if op.attributes.get("noop_with_empty_axes") else list(every)
    return sorted(every[axis] for axis in listed)


def reduction(op: Op) -> Axes:
    layout, gone = numbered(rank_of(op)), reduced_axes(op)
    if len(op.output().axes) == len(layout):
        result = replaced(layout, gone, UNRELATED)
    else:
        result = [name for axis, name in enumerate(layout) if axis not in gone]
    return Axes([layout], [result] * len(op.outputs))


def summation(op: Op) -> Axes:
    return reduction(op)._replace(summed=[f"a{axis}" for axis in reduced_axes(op)])


def same_where_equal(op: Op) -> Axes:
    """For an operator that lengthens or shortens some axes of its first input, and leaves the others."""
    before, after = op.input(0).axes, op.output().axes
    if len(before) != len(after):
        raise UnknownError
    changed = [axis for axis, sizes in enumerate(zip(before, after)) if sizes[0] != sizes[1]]
    layout = replaced(numbered(len(before)), changed, UNRELATED)
    return Axes([layout], [layout] * len(op.outputs))


def factors_in(axis: str) -> list[str]:
    return axis.replace("+", "*").split("*")
