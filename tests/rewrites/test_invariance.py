"""What must not change a variant: storing it apart from its base, its names, sizes that happen to be equal."""

import json
import random
from dataclasses import replace

import pytest

from graphstore import GraphstoreError
from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.formats.fields import Field
from graphstore.formats.native import read_document, to_document
from graphstore.formats.source import ReadOptions
from graphstore.metrics import totals_of
from graphstore.rewrites import Deriver, Recipe
from tests.rewrites.conftest import assert_valid
from tests.support import SHARED, Analysed

RECIPES = [
    "--weights int4 --activations fp16 --fuse",
    "--serving --tensor-parallel 3 --kv fp8 --fuse",
    "--train --optimizer adam --checkpoint --lora 2",
    "--train --tensor-parallel 3 --pipeline-parallel 2 --data-parallel 2 --zero 3 --optimizer adam --fuse",
]
CORPUS = sorted(path.name for path in SHARED.glob("corpus/*/*") if path.suffix in (".onnx", ".pt2"))


def counts(analysis):
    names = (*totals_of("weights", "run"), "kernel_count", "node_count")
    return {name: analysis.costs.totals.get(name) for name in names if name != "flash_bytes"}


def variants(graph, dims):
    deriver = Deriver(graph)
    deriver.after_each = assert_valid
    for text in RECIPES:
        try:
            yield text, deriver.variant(Recipe.from_text(text), Sizes(dims))
        except GraphstoreError as error:
            assert any(words in str(error) for words in ("not apply", "cannot share", "no repeated block")), text


def renamed(graph, seed):
    names = iter(random.Random(seed).sample(range(10**9), len(graph.tensors) + 2 * len(graph.nodes)))
    # An input's name is how the user gives its sizes.
    tensors = [t if n in graph.inputs else replace(t, name=f"t{next(names)}") for n, t in enumerate(graph.tensors)]
    nodes = [replace(node, name=f"n{next(names)}", module=f"m{next(names)}") for node in graph.nodes]
    return replace(graph, tensors=tensors, nodes=nodes)


@pytest.mark.parametrize("name", CORPUS or ["none"])
def test_a_variant_stands_alone_and_owes_nothing_to_names(shared, name):
    (path,) = shared.glob(f"corpus/*/{name}")
    reference = json.loads((shared / "corpus/reference.json").read_text()).get(path.stem)
    graph, dims = Analysed(path).graph, reference["cases"][0]["dims"] if reference else {}
    others = dict(variants(renamed(graph, name), dims))
    for text, analysis in variants(graph, dims):
        document = json.loads(json.dumps(to_document(analysis.graph)))
        assert counts(analyse(read_document(Field(document), ReadOptions()), Sizes())) == counts(analysis), text
        assert counts(others[text]) == counts(analysis), text
        private = {key for node in analysis.graph.nodes for key in node.attributes if key.startswith("graphstore_")}
        assert private <= {key for node in graph.nodes for key in node.attributes}


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize(
    ("name", "equal_to"),
    [("vocab_size", 64), ("vocab_size", 128), ("intermediate_size", 64), ("intermediate_size", 32), ("seq", 8)],
)
def test_a_size_that_equals_another_changes_only_the_arithmetic(variant, llama, experts, name, equal_to):
    """Each count is at most quadratic in one size, so four neighbours in a row give the one between them."""
    config = llama | ({"model_type": "mixtral", "num_local_experts": 8} if experts else {})
    steps = {"serving": True, "tensor_parallel": 2, "weights": "int8", "kv": "fp8"}

    def at(size):
        dims = {"batch": 2, "seq": size if name == "seq" else 4, "past": 8}
        return variant(config | {name: size}, dims=dims, **steps)

    far_below, below, middle, above, far_above = (at(equal_to + step) for step in (-4, -2, 0, 2, 4))
    for total in ("macs", "params", "weight_bytes", "kv_cache_bytes", "link_bytes"):
        near, far = (getattr(a, total) + getattr(b, total) for a, b in ((below, above), (far_below, far_above)))
        assert 6 * getattr(middle, total) == 4 * near - far, total


@pytest.mark.parametrize(
    "text", [RECIPES[1].replace("3", "2"), *(text.replace("parallel 3", "parallel 2") for text in RECIPES[2:])]
)
def test_short_graphs_add_up_to_the_whole(variant, llama, text):
    config = llama | {"model_type": "gemma2", "num_hidden_layers": 32, "head_dim": 8, "sliding_window": 8}
    deriver, recipe = variant(config, dims={"seq": 16, "past": 0}, fuse=True).deriver, Recipe.from_text(text)
    whole, stages = deriver.variant(recipe, Sizes()), deriver.stages(recipe, Sizes())
    stage = max(stages, key=lambda stage: stage.total("footprint_bytes"))
    assert max(len(analysis.graph.nodes) for _, analysis in stage.terms) < len(whole.graph.nodes) / 2
    for name in ("macs", "flops", "memory_bytes", "link_bytes", "weight_bytes", "kv_cache_bytes", "footprint_bytes"):
        assert stage.total(name) == whole.costs.totals[name], name
