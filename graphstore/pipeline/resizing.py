"""A stored model at other sizes, also where its file fixes the batch or the size of the image."""

from typing import NamedTuple

from graphstore.analysis.bind import fixed_dims
from graphstore.analysis.results import Analysis, Sizes
from graphstore.errors import FixedSizeError
from graphstore.ir.graph import Graph

_RESIZABLE = frozenset(["batch", "height", "width"])


class Resized(NamedTuple):
    analysis: Analysis
    # The sizes asked for that the file fixes, and that hold. Its binding lists none that equals the file's own.
    fixed: dict[str, int]


def resized(graph: Graph, sizes: Sizes, analysis: Analysis) -> Resized:
    """Raises FixedSizeError if its `analysis` at `sizes` shows that the graph cannot follow them."""
    if _RESIZABLE.isdisjoint(sizes.dims):
        return Resized(analysis, {})
    own = {name: size for name, size in fixed_dims(graph).items() if name in sizes.dims}
    binding, failures = analysis.shapes.binding, analysis.shapes.failures
    for name, size in own.items():
        if sizes.dims[name] == size:
            binding.accepted_flags.add(f"--dim {name}")
        elif binding.standard_dims.get(name) != sizes.dims[name]:
            raise FixedSizeError(f"its file fixes {name}={size} and states every shape. Export it at that size")
        elif failures:
            cause = next(iter(failures.values())).partition(". ")[0]
            raise FixedSizeError(f"its file fixes {name}={size}, and at another {cause}. Export it at that size")
    return Resized(analysis, {name: sizes.dims[name] for name in own})


def without_fixed(graph: Graph, sizes: Sizes) -> Sizes:
    own = fixed_dims(graph)
    return Sizes({name: size for name, size in sizes.dims.items() if own.get(name, size) == size}, sizes.input_shapes)
