"""What shape inference has found so far, as it walks a graph."""

from collections.abc import Sequence

from graphstore.analysis.bind import Binder
from graphstore.analysis.results import Cause
from graphstore.ir.graph import Graph
from graphstore.ir.spec import UNKNOWN, Spec
from graphstore.ir.topology import Topology
from graphstore.ops.registry import Op


class Findings:
    def __init__(self, graph: Graph, topology: Topology, binder: Binder) -> None:
        self.graph, self.topology, self.binder = graph, topology, binder
        self.specs: list[Spec] = [UNKNOWN] * len(graph.tensors)
        self.ops: list[Op] = [None] * len(graph.nodes)  # type: ignore[list-item]
        self.causes: dict[int, Cause] = {}
        # For small tensors whose value would be known but for the cause.
        self.value_causes: dict[int, Cause] = {}
        self.failures: dict[int, str] = {}
        self.undecided: set[int] = set()
        # What was chosen for a node, as a sentence.
        self.assumed: dict[int, str] = {}

    def cause_among(self, tensor_ids: Sequence[int | None]) -> Cause | None:
        """The first cause of a missing size or dtype, else of a missing value."""
        present = [t for t in tensor_ids if t is not None]
        specs = self.specs
        unsized = (self.causes.get(t) for t in present if specs[t].elements is None or specs[t].dtype is None)
        unvalued = (self.value_causes.get(t) for t in present if specs[t].known_value is None)
        return next(filter(None, unsized), None) or next(filter(None, unvalued), None)
