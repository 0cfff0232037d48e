"""A QDQ file writes an integer operator as a float one between conversions. A runtime makes each group one kernel."""

from dataclasses import replace

from graphstore.analysis.kernels import Dataflow, is_fused, number_kernels
from graphstore.analysis.results import Analysis
from graphstore.ir.graph import Graph, changed

# After the operator itself: a bias, a folded normalisation, a residual add and an activation.
_MAX_EPILOGUE_NODES = 4


def with_integer_kernels(analysis: Analysis) -> Graph | None:
    """None unless the graph quantises a result only to dequantise it. Every node outside a group is a kernel alone."""
    graph, structure, is_folded = analysis.graph, analysis.structure, analysis.costs.is_folded
    quantizers = [n for n in structure.nodes_that(lambda rule: rule.traits.quantizes) if not is_folded[n]]
    if is_fused(graph) or not any(
        structure.rules[reader].traits.dequantizes
        for n in quantizers
        for t in graph.nodes[n].outputs[:1]
        if t is not None
        for reader in structure.readers[t]
    ):
        return None
    flow = Dataflow(structure, is_folded, analysis.shapes.specs)
    steps = {node_id: int(structure.steps[node_id]) for node_id in flow.working}
    for quantizer in filter(steps.__contains__, quantizers):
        steps |= dict.fromkeys(_group_before(analysis, flow, quantizer), steps[quantizer])
    kernels = number_kernels(structure, steps)
    return replace(graph, nodes=[changed(node, kernel=kernel) for node, kernel in zip(graph.nodes, kernels)])


def _group_before(analysis: Analysis, flow: Dataflow, quantizer: int) -> list[int]:
    """The nodes from an operator that reads integers up to this one, if nothing else reads their results."""
    nodes, topology = analysis.graph.nodes, analysis.topology
    members, reader = list[int](), quantizer
    for _ in range(1 + _MAX_EPILOGUE_NODES):
        floats = [t for t in topology.reads[reader] if t not in flow.fixed and t not in flow.dequantized]
        root = flow.roots[floats[0]] if len(floats) == 1 else None
        if root is None or root in flow.results or flow.readers[root] != [reader]:
            return []
        writer = topology.producers[root]
        if writer is None or nodes[writer].bodies or nodes[writer].parent != nodes[quantizer].parent:
            return []
        if len([t for t in nodes[writer].outputs if t is not None]) > 1:
            return []
        members.append(reader := writer)
        if all(t in flow.fixed or t in flow.dequantized for t in topology.reads[writer]):
            return members
        if analysis.structure.kinds[writer] != "map":
            return []
    return []
