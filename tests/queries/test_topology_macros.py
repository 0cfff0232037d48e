"""The topology macros against networkx, on random graphs and on the corpus."""

import random
import shutil

import networkx as nx
import pytest

from graphstore import QueryError, Store
from graphstore.ir.graph import Graph, Node, Tensor

SEEDS = range(12)


def random_graph(seed):
    """With parallel edges, several outputs and isolated nodes. Seed 0 is the empty graph; odd ones are narrow."""
    rng = random.Random(seed)
    graph = Graph(f"g{seed}", "test")
    graph.inputs = [graph.add_tensor(Tensor("x", "float32", (3,)))]
    for number in range(rng.randint(1, 30) if seed else 0):
        oldest = max(len(graph.tensors) - 3, 0) if seed % 2 else 0
        inputs = [rng.randrange(oldest, len(graph.tensors)) for _ in range(rng.choice([0, 1, 1, 2, 2, 3]))]
        sizes = [rng.choice([0, 1, 7, 2**62]) for _ in range(rng.choice([1, 1, 2]))]
        outputs = [graph.add_tensor(Tensor(f"t{number}", "float32", (size,))) for size in sizes]
        costed_as = "Reshape" if inputs and rng.random() < 0.2 else "RandomNormal"
        graph.add_node(Node(f"n{number}", "Op", tuple(inputs), tuple(outputs), costed_as=costed_as))
    graph.outputs = rng.sample(range(len(graph.tensors)), min(2, len(graph.tensors)))
    rng.shuffle(graph.nodes)
    return graph


@pytest.fixture(scope="module")
def zoo(tmp_path_factory, empty_database):
    store = Store(shutil.copy(empty_database, tmp_path_factory.mktemp("zoo") / "zoo.duckdb"))
    for seed in SEEDS:
        store.add(random_graph(seed))
    return store


def digraph(store, model):
    graph = nx.DiGraph()
    for node_id, flops in store.sql("SELECT node_id, coalesce(flops, 0) FROM nodes WHERE model = ?", [model]):
        graph.add_node(node_id, flops=flops)
    edges = "SELECT src_node_id, dst_node_id FROM edges WHERE model = ? AND src_node_id IS NOT NULL"
    graph.add_edges_from(store.sql(edges, [model]))
    return graph


def ids(store, name, *arguments):
    return [row["node_id"] for row in store.query(name, *arguments).to_dicts()]


def check_topology(store, model):
    graph = digraph(store, model)
    levels = list(nx.topological_generations(graph))
    depths = {node: depth for depth, level in enumerate(levels) for node in level}
    assert {row[0]: row[1] for row in store.query("node_depths", model)} == depths
    assert dict(store.sql("SELECT node_id, depth FROM nodes WHERE model = ?", [model]).rows) == depths
    assert [row[1] for row in store.query("level_widths", model)] == list(map(len, levels))

    steps = {node: step for step, node in enumerate(ids(store, "topological_order", model))}
    assert steps.keys() == set(graph) and all(steps[a] < steps[b] for a, b in graph.edges)

    weighted = nx.DiGraph()
    weighted.add_weighted_edges_from((a, b, graph.nodes[b]["flops"]) for a, b in graph.edges)
    weighted.add_weighted_edges_from((-1, node, graph.nodes[node]["flops"]) for node in graph)
    path = ids(store, "critical_path", model)
    assert nx.is_path(graph, path)
    assert sum(graph.nodes[node]["flops"] for node in path) == nx.dag_longest_path_length(weighted)

    query = "SELECT producer_node_id FROM tensors WHERE model = ? AND is_output AND producer_node_id IS NOT NULL"
    needed = {node for (last,) in store.sql(query, [model]) for node in nx.ancestors(graph, last) | {last}}
    assert set(ids(store, "dead_nodes", model)) == set(graph) - needed

    rng = random.Random(model)
    for first in rng.sample(sorted(graph), min(2, len(graph))):
        after = nx.descendants(graph, first)
        assert sorted(ids(store, "descendants", model, first)) == sorted(after)
        last = rng.choice(sorted(after or graph))
        before = nx.ancestors(graph, last)
        assert sorted(ids(store, "ancestors", model, last)) == sorted(before)
        assert set(ids(store, "nodes_between", model, first, last)) == (after | {first}) & (before | {last})
        path = ids(store, "shortest_path", model, first, last)
        if nx.has_path(graph, first, last):
            assert nx.is_path(graph, path) and (path[0], path[-1]) == (first, last)
            assert len(path) == nx.shortest_path_length(graph, first, last) + 1
        else:
            assert path == []


def check_memory(store, model):
    summary = store.summary(model).to_dicts()[0]
    live = [row["live_bytes"] for row in store.query("live_bytes", model).to_dicts()]
    peak = summary["peak_activation_bytes"]
    if peak is None:
        assert None in live
        return
    assert max(live, default=peak) == peak == sum(row[4] for row in store.query("live_at_peak", model))
    plan = store.memory_plan(model)
    buffers = [row for row in plan.buffers.to_dicts() if row["bytes"]]
    for place, a in enumerate(buffers):
        for b in buffers[place + 1 :]:
            if b["first_step"] <= a["last_step"]:
                low, high = sorted((a, b), key=lambda row: row["offset_bytes"])
                assert low["offset_bytes"] + low["bytes"] <= high["offset_bytes"]
    assert peak <= plan.arena_bytes <= plan.unshared_bytes == sum(row["bytes"] for row in buffers)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, zoo):
    with zoo.snapshot():
        check_topology(zoo, f"g{seed}")
        check_memory(zoo, f"g{seed}")


def test_corpus(shared, store):
    store.ingest(shared / "corpus/graphs", dims={"seq": 16, "height": 32, "width": 32, "frames": 4})
    with store.snapshot():
        for (model,) in store.sql("SELECT model FROM models"):
            check_topology(store, model)
            check_memory(store, model)


@pytest.mark.parametrize("call", ["node_depths({})", "critical_path({})", "ancestors({}, 0)", "live_bytes({})"])
def test_unknown_model_is_an_error(call, zoo, store):
    for database in (zoo, store):
        with pytest.raises(QueryError, match="no model named 'nope'"):
            database.sql("FROM " + call.format("'nope'"))


def test_node_is_found_by_name_or_refused(zoo):
    node_id = zoo.sql("SELECT node_id FROM nodes WHERE model = 'g5' AND name = 'n1'").scalar()
    assert zoo.query("node_id_of", "g5", "n1").scalar() == node_id
    assert ids(zoo, "descendants", "g5", "n1") == ids(zoo, "descendants", "g5", node_id)
    for missing in ("absent", 999):
        with pytest.raises(QueryError, match="has no node"):
            zoo.query("ancestors", "g5", missing)


@pytest.mark.parametrize("argument", ["model", "m.model"])
def test_macro_runs_for_every_model_in_one_query(argument, zoo):
    query = f"SELECT m.model, max(d.depth) + 1 FROM models m, node_depths({argument}) d GROUP BY ALL ORDER BY 1"
    assert zoo.sql(query).rows == zoo.sql("SELECT model, depth FROM model_summary WHERE node_count > 0").rows
