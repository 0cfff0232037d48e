"""StableHLO as text, which `jax.export.export(f)(...).mlir_module()` and `jit(f).lower(...).as_text()` give."""

from graphstore.formats.assembly import refusing_damage
from graphstore.formats.source import ReadOptions, Source
from graphstore.formats.stablehlo.arguments import settle_arguments
from graphstore.formats.stablehlo.convert import convert_module
from graphstore.formats.stablehlo.syntax import parse_module
from graphstore.ir.graph import Graph


def read(source: Source, options: ReadOptions) -> Graph:
    with refusing_damage("StableHLO file"), source.open() as stream:
        graph = convert_module(parse_module(stream))
    settle_arguments(graph, options.inputs)
    return graph
