import json

import pytest

from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.analysis.verify import defects
from graphstore.rewrites import Deriver, Recipe
from tests.support import Analysed


def assert_valid(analysis):
    assert not list(defects(analysis).values())[:3]


class Variant:
    """A model and a variant of it, with no database. A total is an attribute of the variant."""

    def __init__(self, graph, dims, steps):
        self.base_analysis = analyse(graph, Sizes(dims))
        self.base = self.base_analysis.costs.totals
        graph.dims = self.base_analysis.shapes.binding.dims
        self.recipe, self.deriver = Recipe(**steps).checked(), Deriver(graph)
        self.deriver.after_each = assert_valid
        self.graph = self.deriver.variant(self.recipe, Sizes()).graph
        self.analysis = analyse(self.graph, Sizes())
        self.rows = list(zip(self.graph.nodes, self.analysis.costs.nodes))
        self.__dict__.update(self.analysis.costs.totals)

    def total(self, count, **wanted):
        def has(node, cost):
            return all(getattr(node if hasattr(node, k) else cost, k) == value for k, value in wanted.items())

        return sum(getattr(cost, count) for node, cost in self.rows if has(node, cost))

    def kernels(self):
        """The op types that each kernel runs."""
        found = [[] for _ in range(self.kernel_count)]
        for node_id in self.analysis.topology.order:
            if not self.analysis.costs.is_constant[node_id]:
                found[self.graph.nodes[node_id].kernel].append(self.graph.nodes[node_id].op_type)
        return [" ".join(kernel) for kernel in found]


@pytest.fixture
def variant(analysed, tmp_path):
    """Of a graph, a path, a config, or a model in ONNX's text syntax with its weights."""

    def derive(model, *weights, dims=None, **steps):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = tmp_path / "config.json"
        if not hasattr(model, "nodes"):
            model = (Analysed(model) if hasattr(model, "suffix") else analysed(model, *weights)).graph
        return Variant(model, dims or {}, steps)

    return derive


@pytest.fixture
def corpus(shared, variant):
    reference = json.loads((shared / "corpus/reference.json").read_text())

    def derive(name, **steps):
        return variant(shared / "corpus" / reference[name]["file"], dims=reference[name]["cases"][0]["dims"], **steps)

    derive.names = list(reference)
    return derive


@pytest.fixture
def llama():
    """2 layers, 8 heads and 2 KV heads of 8, in bfloat16."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256}
    return {"model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": 2, "dtype": "bfloat16", **sizes}
