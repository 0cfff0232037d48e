"""Islands, stages and the questions that span the zoo."""

import random
import shutil

import networkx as nx
import pytest

from graphstore import QueryError, check
from graphstore.db.definitions import public_definitions
from tests.queries.test_match import OPS, graphs_of, random_graph
from tests.support import dense, onnx_model, save, weight


@pytest.fixture
def add(store, tmp_path):
    def add(name, text, *weights, **options):
        model = onnx_model(text, weights) if isinstance(text, str) else text
        store.ingest(save(model, tmp_path / f"{name}.onnx"), **options)

    return add


def greedy_count(graph, is_supported, side):
    """Each side in turn runs all that it can."""
    left, islands = graph.copy(), 0
    for turn in range(side, 2 * len(graph)):
        size = len(left)
        for node in list(nx.topological_sort(left)):
            if is_supported[node] == turn % 2 and not left.in_degree(node):
                left.remove_node(node)
        islands += len(left) < size
    return islands


def test_islands_are_a_partition_with_no_cycle_and_as_few_as_can_be(store):
    for seed in range(8):
        store.add(random_graph(f"g{seed}", random.Random(seed), 25))
    with store.snapshot():
        for seed, (model, graph) in enumerate(graphs_of(store).items()):
            supported = random.Random(seed).sample(OPS, 1 + seed % 4)
            fits = {node: bool(labels & set(supported)) for node, labels in graph.nodes(data="labels")}
            rows = store.query("islands", model, supported).to_dicts()
            island = {node: row["island"] for row in rows for node in row["node_ids"]}
            assert sorted(node for row in rows for node in row["node_ids"]) == sorted(graph)
            assert all(island[a] <= island[b] for a, b in graph.edges)
            assert all(fits[node] == row["is_supported"] for row in rows for node in row["node_ids"])
            assert len(rows) == min(greedy_count(graph, fits, side) for side in (0, 1))


FOLDING = """g (float[2, 4] x) => (float[2, 4] y) <float scale = {1}> {
    w = DequantizeLinear(q, scale) a = MatMul(x, w) s = Shape(a) k = Constant<value_ints = [1, 1]>() t = Mul(s, k)
    r = Reshape(a, t) e = Erf(r) y = MatMul(e, w) }"""


def test_what_folds_away_blocks_nothing(store, add, run):
    add("m", FOLDING, weight("q", 4, 4, dtype=3))
    rows = store.sql(
        "SELECT is_supported, flops, bytes_in, bytes_out, missing_ops FROM islands('m', ['MatMul', 'Reshape'])"
    )
    assert rows.rows == [(True, 2 * 16 + 64 + 2, 32, 32, []), (False, 8, 32, 32, ["Erf"]), (True, 64, 32, 32, [])]
    assert store.query("offload_summary", ["MatMul:fp32", "Reshape"]).rows == [("m", 128 / 136, 3, 2, "Erf", 8 / 136)]
    assert store.query("offload_summary", ["MatMul:int8"]).to_dicts()[0]["missing_op"] == "MatMul:float32"
    assert len(check(store, allowed_ops=["MatMul", "Reshape"])) == 5
    assert store.query("unsupported_ops", ["MatMul", "Reshape"], True).rows == [("m", "Erf", 1)]
    run("check", "--allow-ops", "MatMul,Reshape,Erf", "--ignore-folded")
    with pytest.raises(QueryError, match="no dtype"):
        store.query("islands", "m", ["MatMul:int9"])


def test_pipeline_stages(store, add):
    add("even", dense(8, 6))
    for measure in ("flops", "weight_bytes"):
        rows = store.sql("SELECT weight_bytes, crossing_bytes FROM pipeline_stages('even', 3, ?)", [measure]).rows
        assert rows == [(2 * 256, 32), (2 * 256, 32), (2 * 256, 0)]
    assert [len(store.query("pipeline_stages", "even", stages)) for stages in (1, 11, 12, 99)] == [1, 11, 12, 12]
    add("m", FOLDING, weight("q", 4, 4, dtype=3))
    assert store.sql("SELECT sum(weight_bytes), sum(flops) FROM pipeline_stages('m', 2)").rows == [(16 + 4, 170)]
    add("open", "g (float[4] x, float[2, n] z) => (float[4] a, float[2, n] b) { a = Relu(x) b = Relu(z) }")
    assert store.sql("SELECT flops, share FROM pipeline_stages('open', 2)").rows == [(4, None), (None, None)]


def test_a_model_inside_an_if_can_be_cut(store, add):
    text = """g (float[1, 8] x, bool c) => (float[1, 8] y) { r = Relu(x) y = If(c) <
        then_branch = t () => (float[1, 8] d) { [a] a = MatMul(r, w) [b] b = MatMul(a, w) d = MatMul(b, w) },
        else_branch = e () => (float[1, 8] z) { z = Relu(r) }> }"""
    add("m", text, weight("w", 8, 8))
    assert store.sql("SELECT name, crossing_bytes FROM cut_points('m')").rows[:2] == [("a", 32), ("b", 32)]


def test_frequent_patterns_and_choices_of_models(store, add):
    add("a", dense(4, 2), tags="zoo")
    add("b", dense(8, 3))
    store.derive("a", "half", activations="fp16")
    rows = store.sql(
        "SELECT ops, model_count, occurrences, saved_bytes FROM frequent_patterns(3, variants := false)"
    ).rows
    assert rows == [(["MatMul", "Relu", "MatMul"], 2, 3, 4 * 16 + 2 * 4 * 32), (["Relu", "MatMul", "Relu"], 2, 3, 320)]
    assert store.sql("SELECT k, node_count FROM matmul_shapes_of(tag := 'zoo')").rows == [(4, 2)]
    assert store.sql("SELECT k, node_count FROM matmul_shapes_of('b')").rows == [(8, 3)]
    counts = "SELECT sum(node_count) FROM op_inventory"
    assert [store.sql(counts + suffix).scalar() for suffix in ("", "_of(variants := false)")] == [14, 10]


def test_fusion_candidates_tell_attention_from_a_classifier(store, add, shared):
    add(
        "c", "g (float[4, 8] x) => (float[4, 8] y) { m = MatMul(x, w) a = Add(m, x) y = Softmax(a) }", weight("w", 8, 8)
    )
    assert [row[0] for row in store.query("fusion_candidates", "c")] == ["product epilogue"]
    store.ingest(shared / "corpus/graphs/piper_ljspeech.onnx", dims={"phonemes": 8})
    assert [row[0] for row in store.query("fusion_candidates", "piper_ljspeech")].count("attention") == 6


PER_MODEL = {
    name: definition
    for name, definition in public_definitions().items()
    if definition.kind == "MACRO TABLE" and list(definition.arguments)[:1] == ["model"]
}
ARGUMENTS = {
    "predicted_kernels": "'rtx-4090', 'torch'",
    "find_nodes": "'relu'", "match_chains": "['MatMul', 'Relu']", "islands": "['MatMul']", "roofline": "'t4'",
    "pipeline_stages": "2", "ancestors": "2", "descendants": "1", "nodes_between": "0, 3", "shortest_path": "0, 3",
}  # fmt: skip


@pytest.fixture(scope="module")
def pair(tmp_path_factory, empty_database):
    from graphstore import Store

    folder = tmp_path_factory.mktemp("pair")
    store = Store(shutil.copy(empty_database, folder / "pair.duckdb"))
    folding = onnx_model(FOLDING, [weight("q", 4, 4, dtype=3)])
    store.ingest(
        [save(dense(4, 2), folder / "a.onnx"), save(dense(8, 3), folder / "b.onnx"), save(folding, folder / "c.onnx")]
    )
    store.derive("b", "f", fuse=True)
    return store


@pytest.mark.parametrize("name", PER_MODEL)
def test_every_macro_of_a_model_works_across_the_zoo(pair, name):
    rest = f", {ARGUMENTS[name]}" if name in ARGUMENTS else ""
    with pair.snapshot():
        each = [(m, *row) for m in ("a", "b", "b@f", "c") for row in pair.sql(f"FROM {name}('{m}'{rest})")]
        together = pair.sql(f"SELECT m.model, x.* FROM models m, {name}(m.model{rest}) x").rows
    assert sorted(together, key=repr) == sorted(each, key=repr)
