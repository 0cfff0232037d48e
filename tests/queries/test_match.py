import json
import shutil

import duckdb
import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from networkx.algorithms.isomorphism import DiGraphMatcher

from graphstore import GraphBuilder, QueryError, Store
from graphstore.db.patterns import Edge, compile_pattern, parse
from tests.support import onnx_model, save, sweep_size, weight

OPS = ["Relu", "Tanh", "Add", "Mul", "Identity"]


def random_graph(name, random, size=14):
    builder = GraphBuilder(name)
    tensors = [builder.input("x", [2, 2])]
    for _ in range(size):
        op = random.choice(OPS)
        tensors.append(builder.op(op, *random.choices(tensors[-4:], k=1 + (op in ("Add", "Mul")))))
    return builder.build()


@pytest.fixture(scope="module")
def zoo(tmp_path_factory, empty_database):
    import random

    store = Store(shutil.copy(empty_database, tmp_path_factory.mktemp("zoo") / "zoo.duckdb"))
    for seed in range(4):
        store.add(random_graph(f"g{seed}", random.Random(seed)))
    return store


def graphs_of(store):
    graphs = {model: nx.DiGraph() for (model,) in store.sql("SELECT model FROM models")}
    for model, node, *labels in store.sql("SELECT model, node_id, op, op_type, family FROM nodes"):
        graphs[model].add_node(node, labels=set(labels))
    query = "SELECT model, src_node_id, dst_node_id, list(dst_slot) FROM edges WHERE src_node_id >= 0 GROUP BY ALL"
    for model, source, target, slots in store.sql(query):
        graphs[model].add_edge(source, target, slots=set(slots))
    return graphs


def monomorphisms(graphs, labels, edges):
    wanted = nx.DiGraph()
    wanted.add_nodes_from((name, {"labels": set(choice)}) for name, choice in labels.items())
    wanted.add_edges_from((a, b, {"slots": set() if slot is None else {slot}}) for (a, b), slot in edges.items())
    for model, graph in graphs.items():
        fits = lambda node, asked: not asked["labels"] or node["labels"] & asked["labels"]  # noqa: E731
        for found in DiGraphMatcher(
            graph, wanted, fits, lambda e, asked: e["slots"] >= asked["slots"]
        ).subgraph_monomorphisms_iter():
            nodes = {name: node for node, name in found.items()}
            yield model, *(nodes[name] for name in labels)


def text_of(labels, edges):
    nodes = [f"({name}{':' * bool(choice)}{'|'.join(choice)})" for name, choice in labels.items()]
    return ", ".join(
        nodes + [f"({a}){'->' if slot is None else f'-[{slot}]->'}({b})" for (a, b), slot in edges.items()]
    )


@st.composite
def patterns(draw):
    names = "abcd"[: draw(st.integers(2, 4))]
    labels = {name: draw(st.lists(st.sampled_from([*OPS, "activation"]), max_size=3, unique=True)) for name in names}
    pairs = st.sampled_from([(a, b) for a in names for b in names if a != b])
    return labels, draw(
        st.dictionaries(pairs, st.sampled_from([None, None, 0, 1]), min_size=len(names) - 1, max_size=4)
    )


@settings(max_examples=sweep_size(12, 30))
@given(patterns())
def test_matches_are_the_subgraph_monomorphisms(zoo, pattern):
    with zoo.snapshot():
        found = [row[: 1 + len(pattern[0])] for row in zoo.match(text_of(*pattern))]
        assert sorted(found) == sorted(monomorphisms(graphs_of(zoo), *pattern))


def test_corpus(store, shared):
    store.ingest([shared / f"corpus/graphs/{name}.onnx" for name in ("llama_kvcache_dynamo", "gpt2_dynamo")])
    for labels, edges in [
        ({"x": [], "s": ["Sigmoid"], "m": ["Mul"]}, {("x", "s"): None, ("s", "m"): None, ("x", "m"): None}),
        ({"p": ["matmul"], "r": ["Reshape"], "a": ["Add"]}, {("p", "r"): 0, ("r", "a"): None}),
    ]:
        expected = sorted(monomorphisms(graphs_of(store), labels, edges))
        assert expected and sorted(row[:4] for row in store.match(text_of(labels, edges))) == expected


@pytest.mark.parametrize(("least", "most"), [(1, 3), (2, 2), (3, 5)])
def test_hops(zoo, least, most):
    expected = {
        (model, a, b)
        for model, graph in graphs_of(zoo).items()
        for a in graph
        for b in graph
        if "Relu" in graph.nodes[a]["labels"] and any(len(p) > least for p in nx.all_simple_paths(graph, a, b, most))
    }
    found = zoo.match(f"MATCH (b)<-[*{least}..{most}]-(a:Relu)")
    assert sorted((row["model"], row["a"], row["b"]) for row in found.to_dicts()) == sorted(expected)


@pytest.fixture
def net(store, tmp_path):
    text = """g (float[2, 4] x) => (float[2, 4] y) { [m] m = MatMul(x, w) [i] i = Identity(m) [c] c = Cast<to = 1>(i)
        [s] s = Sigmoid(c) [t] t = Mul(m, s) [y] y = Mul(t, t) }"""
    store.ingest(save(onnx_model(text, [weight("w", 4, 4)]), tmp_path / "net.onnx"), tags="zoo")
    return store


def test_through_views(net):
    silu = "(x)->(s:Sigmoid)->(m:Mul), (x)->(m)"
    assert not net.match(silu)
    (row,) = net.match(silu, through_views=True).to_dicts()
    assert row == {
        "model": "net", "x": 0, "s": 3, "m": 4, "x_name": "m", "s_name": "s", "m_name": "t",
        "flops": 2 * 32 + 8 + 8, "memory_bytes": 4 * ((8 + 16 + 8) + 16 + 24),
    }  # fmt: skip
    assert [row[1:3] for row in net.match("(a)-[*2]->(b:Mul)", through_views=True)] == [(0, 4), (0, 5), (3, 5)]


def test_count_where_and_sql(net, run):
    net.derive("net", "f", fuse=True)
    counted = json.loads(run("match", "()->(m:Mul)", "--count", "--no-variants", "--format", "json").stdout)
    assert [(row["model"], row["matches"], row["flops_share"]) for row in counted] == [("net", 3, 1)]
    assert len(net.match("(m:Mul)", where="m.name = 'y' -- a note", tags="zoo")) == 1
    query = run("match", "(select:Mul)->(b:Mul)", "net", "--sql").stdout
    with duckdb.connect(net.path, read_only=True) as plain:
        assert plain.execute(f'SELECT "select", b FROM ({query})').fetchall() == [(4, 5)]
    assert not net.match("(m:Mul)", [])


def test_unknown_labels(net):
    for call in (lambda w: net.match(f"(a:{w})"), lambda w: net.query("match_chains", "net", [w])):
        for wrong, right in (("conv", "'Conv'"), ("BatchNorm", "'BatchNormalization'")):
            with pytest.raises(QueryError, match=f"no operator or family.*{right}"):
                call(wrong)
        assert not call("LSTM")


@pytest.mark.parametrize(
    ("text", "words", "place"),
    [
        ("(a:Conv)->", "needs a node", 11),
        ("(a)-(b)", "needs a direction", 5),
        ("(a:)", "needs a label", 4),
        ("(a)-[*]->(b)", "needs a bound", 7),
        ("(a)->(A)", "another name", 7),
        ("(model)", "another name", 2),
        ("(a)->(a)", "to itself", 8),
        ("()" + "->()" * 16, "limit of 16 nodes", 65),
    ],
)
def test_an_error_points_at_its_place(text, words, place):
    with pytest.raises(QueryError, match=f"{words}.* at character {place}:") as caught:
        parse(text)
    *_, shown, caret = str(caught.value).split("\n")
    assert shown[caret.index("^") :] == text[place - 1 :]


@given(patterns(), st.sampled_from(["", " ", "\n\t"]))
def test_a_written_pattern_is_read_back(pattern, space):
    labels, edges = pattern
    parsed = parse(text_of(labels, edges).replace("(", f"{space}({space}").replace("|", f"{space}|"))
    assert parsed.labels == {name: [tuple(choice)] * bool(choice) for name, choice in labels.items()}
    assert parsed.edges == [Edge(a, b, slot) for (a, b), slot in edges.items()]


@settings(max_examples=sweep_size(100, 500))
@given(
    st.lists(st.sampled_from([*"()()():|,-<>[]*`'\"; é\0", "->", "..", "a", "b", "Conv", "1", "3", "(a)", "(:`x'y`)"]))
)
def test_any_text_is_refused_or_is_one_statement(parts):
    try:
        pattern = parse("".join(parts))
    except QueryError:
        return
    assert len(duckdb.extract_statements(compile_pattern(pattern, "", None, True, False))) == 1
