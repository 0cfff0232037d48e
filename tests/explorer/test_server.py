import json
import re
from urllib.parse import urlsplit

import pytest

from graphstore import GraphBuilder
from graphstore.explorer.server import listen
from tests.explorer import models
from tests.explorer.asking import ask, send
from tests.support import contents_of


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "localhost.other.example:80"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
    ],
)
def test_only_its_own_pages_are_answered(address, headers):
    assert address.startswith("http://127.0.0.1:")
    assert send(address, "POST", "/api/models", Origin=address.partition("/?")[0])[0] == 200
    assert send(address, "POST", "/api/models", **headers)[0] == send(address, "GET", "/", **headers)[0] == 403


@pytest.mark.parametrize("query", ["", "?token=", "?token=guess", "?token=%C3%A9"])
def test_nothing_is_answered_without_the_token(address, query):
    bare, _, token = address.partition("?token=")
    cookie = f"graphstore-{urlsplit(address).port}"
    for method, path in (("GET", "/"), ("GET", "/explorer/static/app.js"), ("POST", "/api/deployable")):
        assert send(bare + query, method, path, Cookie=f"{cookie}=guess")[0] == 403
        assert send(bare, method, path, Cookie=f"{cookie}={token}")[0] == 200


@pytest.mark.parametrize("sizes", [{}, {"model": "stack", "dim": "batch=2"}])
def test_sql_changes_nothing(address, explored, tmp_path, sizes):
    before = contents_of(explored)
    for text in ("DELETE FROM nodes", "COMMIT; DELETE FROM nodes", f"COPY nodes TO '{tmp_path}/out.csv'"):
        assert "error" in ask(address, "rows", text=text, **sizes)
    assert contents_of(explored) == before and not list(tmp_path.iterdir())


def test_queries_stop_at_the_limits(serving, explored):
    with serving(explored.path, timeout=0.5, max_memory=2**26, max_rows=10) as address:
        assert "time limit" in ask(address, "rows", text="SELECT sum(hash(i)) FROM range(10e12::BIGINT) r(i)")["error"]
        answer = ask(address, "rows", text="FROM range(11)")
        assert (len(answer["rows"]), answer["is_cut"]) == (10, True)
        assert "limit of 10" in ask(address, "csv", text="FROM range(11)")["error"]
        assert ask(address, "rows", text="SELECT current_setting('memory_limit')")["rows"] == [["64.0 MiB"]]


@pytest.mark.parametrize(
    ("question", "state", "message"),
    [
        ("overview", {"model": "stak"}, "Did you mean 'stack'"),
        ("graph", {"model": "stack", "node": 25}, "no node 25"),
        ("graph", {"model": "stack", "dim": "batch=-1"}, "whole number"),
        ("overview", {"model": "stack", "dim": "bach=2"}, "bach"),
        ("panel", {"model": "stack", "panel": "roofline", "device": "abacus"}, "no device named"),
        ("models", {"sort": "1; DROP"}, "no choice for sort"),
        ("comparison", {"model": "stack"}, "two models"),
        ("models", {"term": '{"kind": "total", "name": "flops", "relation": "<", "amount": "1; --"}'}, "no term"),
        ("models", {"run": "abacus"}, "nothing is measured"),
        ("panel", {"model": "stack", "panel": "chosen", "kernel": 3}, "no kernel 3"),
        ("layouts", {"model": "stack"}, "at least one"),
        ("layouts", {"model": "stack", "device": "t4", "next_token_ms": "soon"}, "must be a number"),
        ("rows", {"text": "CREATE TEMP TABLE t AS SELECT 1"}, "keeps nothing"),
        ("rows", {"text": "SELECT error('')"}, "no message"),
        ("rows", {"text": "SELECT INTERVAL 2000000000 DAY"}, "VARCHAR"),
        ("csv", {"text": "SELECT 1", "version": "earlier"}, "has changed"),
    ],
)
def test_a_wrong_url_gets_a_message(address, question, state, message):
    assert message in ask(address, question, **state)["error"]


def test_the_command_prints_its_address(run, monkeypatch):
    ports = []
    monkeypatch.setattr(
        "graphstore.explorer.server.Server.run", lambda _, sockets: ports.append(sockets[0].getsockname()[1])
    )
    printed = run("explore", "--port", 0, "--no-browser").stdout
    assert re.fullmatch(rf"http://127.0.0.1:{ports[0]}/\?token=[0-9a-f]{{48}}\n", printed)
    with listen(0) as taken:
        assert "--port 0" in run("explore", "--port", taken.getsockname()[1], "--no-browser", status=1).stderr


def test_variants_follow_their_base_only_by_name(address):
    def names(**order):
        return [row["model"] for row in ask(address, "models", **order)["rows"]]

    assert names(order="desc") == ["stack", "stack@fused", "open", "huge", "deeper", models.HOSTILE]
    # Fusion saves traffic.
    assert names(sort="memory_bytes", order="asc") == [models.HOSTILE, "stack@fused", "stack", "deeper", "huge", "open"]


def test_measured_time_adds_up_over_copies(serving, store, tmp_path):
    store.add(models.stack(), dims={"batch": 1})
    times = {f"layers.{layer}/Add": 10 for layer in range(6)} | {"head": 40}
    events = [
        {"cat": "Node", "name": f"{name}_kernel_time", "ts": 100 * step, "dur": time}
        for step, (name, time) in enumerate(times.items())
    ]
    (tmp_path / "profile.json").write_text(json.dumps(events))
    store.profile("stack", tmp_path / "profile.json")
    with serving(store.path) as address:
        assert "measured" in ask(address, "overview", model="stack")["colors"]
        boxes = ask(address, "graph", model="stack", color="measured", mark="critical")["boxes"]
        (slowest,) = ask(address, "panel", model="stack", color="measured", panel="costliest")["blocks"]
    shares = {box["detail"]: box["share"] for box in boxes if box.get("share")}
    assert shares == {"10.0 µs": "60%", "head · 40.0 µs": "40%"}
    assert slowest["table"]["rows"][0][0]["text"] == "head"


def test_ancestors_are_marked_in_the_copy_shown(address):
    boxes = ask(address, "graph", model="stack", node=2 * 4 + 1, mark="ancestors")["boxes"]  # the third layer's Relu
    assert [box["marked"] for box in boxes if box["kind"] != "port"] == [1, 0, 0, 0, 0]


def test_the_critical_path_follows_roofline_time(serving, store):
    """The product has the FLOPs, but the three transposes move more bytes, and all wait on memory."""
    builder = GraphBuilder("forked")
    x = moved = builder.input("x", [4, 4])
    product = builder.op("MatMul", x, x)
    for _ in range(3):
        moved = builder.op("Transpose", moved)
    builder.op("Add", product, moved)
    store.add(builder.build())
    with serving(store.path) as address:
        paths = [ask(address, "graph", model="forked", color=by, mark="critical") for by in ("flops", "roofline")]
    assert [path["marked"] for path in paths] == [1 + 1, 3 + 1]


def test_a_training_step_folds_both_passes(serving, store):
    store.add(models.stack(layers=30), dims={"batch": 1})
    store.derive("stack", "train", train=True, jobs=1)
    with serving(store.path) as address:
        picture = ask(address, "graph", model="stack@train")
    assert len(picture["boxes"]) < 30
    assert {end for arrow in picture["arrows"] for end in (arrow["source"], arrow["target"])} == {
        box["key"] for box in picture["boxes"]
    }


@pytest.mark.parametrize("sizes", [{}, {"model": "stack", "dim": "batch=2"}])
def test_the_console_can_ask_the_fuser(address, sizes):
    assert ask(address, "rows", text="FROM fusion_candidates('stack')", **sizes)["rows"]
