"""torch keeps no names for a program's dimensions. Those whose meaning can be told get their standard ones."""

import re
from functools import cache

from graphstore.analysis.bind import Binder
from graphstore.analysis.results import Sizes
from graphstore.ir.dims import Dim
from graphstore.ir.graph import Graph

_SYMBOL = re.compile(r"\bs\d+\b")
# Each is bound to a size of its own, to see which symbols take it.
_PROBES = {name: 2**40 + place for place, name in enumerate(("batch", "seq", "past", "height", "width"))}


def give_standard_names(graph: Graph) -> None:
    if not (names := _standard_names(graph)):
        return

    @cache
    def renamed(text: str) -> str:
        return _SYMBOL.sub(lambda symbol: names.get(symbol[0], symbol[0]), text)

    @cache
    def shape_of(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
        return tuple(renamed(dim) if isinstance(dim, str) else dim for dim in shape)

    for tensor in graph.tensors:
        tensor.declared_shape = tensor.declared_shape and shape_of(tensor.declared_shape)
    graph.conditions = [
        c._replace(expression=renamed(c.expression), message=renamed(c.message)) for c in graph.conditions
    ]
    graph.example_dims = {renamed(name): size for name, size in graph.example_dims.items()}
    # torch's own symbol still binds it.
    graph.derived_dims |= {name: symbol for symbol, name in names.items()}


def _standard_names(graph: Graph) -> dict[str, str]:
    """Of several symbols with one meaning, the first takes the name. `--dim` binds the others by it too."""
    dims = [dim for t in graph.inputs for dim in graph.tensors[t].declared_shape or () if isinstance(dim, str)]
    symbols = [dim for dim in dims if _SYMBOL.fullmatch(dim) and dim not in graph.dim_aliases]
    if not symbols:
        return {}
    sizes, taken = Binder(graph, Sizes(_PROBES)).sizes, {graph.tensors[t].name for t in graph.inputs}
    firsts = {name: next((s for s in symbols if sizes.get(s) == probe), None) for name, probe in _PROBES.items()}
    return {symbol: name for name, symbol in firsts.items() if symbol and name not in taken}
