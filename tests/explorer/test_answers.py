"""That an answer adds up, says what it leaves out, and is about the right model."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from graphstore import GraphBuilder
from graphstore.report.html.rankings import costliest, counted_cost, live_at_peak
from tests.explorer import models
from tests.explorer.asking import ask


def texts(rows):
    return [[cell.text for cell in row] for row in rows]


def test_what_is_live_at_the_peak_adds_up(store):
    """Thirty layers' results and ten others, of 64 bytes each, all wait for one sum."""
    builder = GraphBuilder("waiting")
    x = builder.input("x", [16])
    modules = [f"layers.{layer}.cache" for layer in range(30)] + list("abcdefghij")
    builder.op("Sum", *(builder.op("Relu", x, module=module) for module in modules), module="sum")
    store.add(builder.build())
    table = live_at_peak(store, "waiting").table
    assert texts(table.rows)[0][:3] == ["layers.*.cache", "activation", "30"]
    rest, whole = table.footer
    peak = store.sql("SELECT peak_activation_bytes FROM model_summary").scalar()
    assert sum(row[3].value for row in [*table.rows, rest]) == whole[3].value == peak >= 41 * 64
    assert whole[4].text == "100.0%"


def test_the_costliest_nodes_end_with_the_rest(explored):
    table = costliest(explored, "stack", counted_cost("stack", "flops")).table
    # Four more products, the head, and each layer's Relu and Add.
    rest = 4 * 2 * models.WIDTH**2 + 2 * models.WIDTH * 4 + 6 * 2 * models.WIDTH
    assert [(row[0].text, row[2].value) for row in table.footer] == [("17 more nodes", rest)]


def test_the_costliest_nodes_say_what_has_no_time(changing):
    store, address = changing
    store.set_device("integers", peak_flops_per_second={"int8": 1e12}, memory_bytes_per_second=1e9)
    (block,) = ask(address, "panel", model="stack", panel="costliest", color="roofline", device="integers")["blocks"]
    assert "13 nodes of unknown roofline time (MatMul)" in block["warning"]
    assert not any(row[-1].get("text") for row in block["table"]["rows"])


@pytest.mark.parametrize(
    ("query", "owners"),
    [
        ("FROM hotspots('stack', 1)", {"stack"}),
        ("SELECT node_id FROM nodes WHERE model = 'stack' AND op = 'Relu'", {"stack"}),
        ("SELECT model_id, node_id FROM nodes WHERE model IN ('huge', 'open')", {"huge", "open"}),
        ("SELECT node_id FROM nodes WHERE model <> 'stack'", {None}),
        ("SELECT node_id FROM nodes WHERE model = 'stack' OR op = 'Relu'", {None}),
        ("SELECT node_id FROM hotspots('stack') UNION SELECT node_id FROM nodes", {None}),
        (
            "SELECT a.model, b.model, b.node_id FROM nodes a, nodes b WHERE a.model = 'huge' AND b.model = 'open'",
            {None},
        ),
    ],
)
def test_nodes_are_highlighted_only_in_their_own_model(address, query, owners):
    assert {row["model"] for row in ask(address, "rows", text=query)["nodes"]} == owners


def test_a_temporary_table_serves_the_query_after_it(address):
    assert ask(address, "rows", text="CREATE TEMP TABLE t AS SELECT 7; FROM t")["rows"] == [["7"]]


def test_a_long_query_lets_another_command_write(serving, store):
    store.add(models.product("first", 2))
    turns = "SELECT 0 UNION ALL SELECT i + 1 FROM turns, models WHERE len(tags) = 0"
    endless = f"WITH RECURSIVE turns(i) AS ({turns}) SELECT max(i) FROM turns"
    write = f"from graphstore import Store; Store({str(store.path)!r}, wait_seconds=60).tag('first', add='new')"
    with ThreadPoolExecutor() as pool, serving(store.path, timeout=90) as address:
        running = pool.submit(ask, address, "rows", text=endless)
        subprocess.run([sys.executable, "-c", write], check=True)
        assert running.result()["rows"] == [["0"]]


@pytest.mark.parametrize(
    ("call", "count"),
    [("descendants({m}, {relu})", 6 * 4 + 1 - 2), ("ancestors({m}, {relu})", 1), ("shortest_path({m}, 0, {relu})", 2)],
)
def test_a_walk_takes_node_id_of(explored, call, count):
    relu = "node_id_of('stack', 'layers.0.mlp/Relu')"
    assert len(explored.sql("FROM " + call.format(m="'stack'", relu=relu))) == count


def test_a_resized_model_is_predicted_too(address):
    times = [
        ask(address, "panel", model="stack", panel="costliest", color="predicted", **sizes)["blocks"][0]["table"][
            "rows"
        ]
        for sizes in ({}, {"dim": "batch=1000000"})
    ]
    small, large = (float(rows[0][2]["value"].replace(",", "")) for rows in times)
    assert large > 10 * small
    (block,) = ask(address, "panel", model="stack", panel="calibration", dim="batch=2")["blocks"]
    assert block["note"].startswith("This model: ~")
