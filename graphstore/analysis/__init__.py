"""From a graph to its order, shapes and costs."""

from graphstore.analysis.cost import cost_graph
from graphstore.analysis.integer_kernels import with_integer_kernels
from graphstore.analysis.results import Analysis, Sizes
from graphstore.analysis.shapes import infer_shapes
from graphstore.analysis.structure import Structure
from graphstore.ir.graph import Graph
from graphstore.ops import COST_VERSION
from graphstore.ops.custom import load_installed_rules


def analyse(graph: Graph, sizes: Sizes, earlier: Analysis | None = None) -> Analysis:
    """If `earlier` is of the same unchanged graph, what does not depend on sizes is taken from it, and shared."""
    analysis = analyse_as_it_stands(graph, sizes, earlier)
    grouped = with_integer_kernels(analysis)
    return analyse_as_it_stands(grouped, sizes) if grouped else analysis


def analyse_as_it_stands(graph: Graph, sizes: Sizes, earlier: Analysis | None = None) -> Analysis:
    """With the kernels that the graph has, and no others."""
    load_installed_rules()
    known = earlier.structure if earlier else None
    structure = known if known and known.describes(graph) else Structure(graph, known)
    shapes = infer_shapes(graph, structure, sizes)
    return Analysis(graph, structure.topology, shapes, cost_graph(structure, shapes), COST_VERSION, structure)
