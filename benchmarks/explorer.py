"""From opening an address to seeing the view, in Chromium, on a server that has just started."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import graphs
from benchmarks.measuring import Row, Usage, in_turns
from graphstore import GraphBuilder, Store
from graphstore.db.catalog import GRAPH_TABLES
from graphstore.db.connection import Database

_TARGET_SECONDS = 2
# What sets Llama-3-70B apart from Llama-3-8B.
_LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80}

# The page notes the time itself, since Playwright polls only every half second, and not while the page is busy.
_NOTE_FIRST_FRAME = """(function look() {{
  if (document.querySelector({sign!r})) requestAnimationFrame(() => document.body.dataset.shown = performance.now());
  else requestAnimationFrame(look);
}})()"""


def _zoo(path: Path, count: int) -> Path:
    """One small model, copied in SQL. The table of models reads no nodes, so their size does not matter."""
    store = Store(path)
    builder = GraphBuilder("model")
    builder.op("MatMul", builder.input("x", [1, 64]), builder.weight("w", [64, 64]))
    store.add(builder.build())
    with Database(path).writing() as connection:
        for table in GRAPH_TABLES:
            connection.execute(
                f"INSERT INTO {table} SELECT t.* REPLACE (model_id + i AS model_id, model || '_' || i AS model) "
                f"FROM {table} t, range(1, {count}) r(i)"
            )
    return path


def _first_view(browser, database: Path, view: str, sign: str) -> Usage:
    command = [sys.executable, "-m", "graphstore", "--db", database, "explore", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            address, page = server.stdout.readline().strip(), browser.new_page()
            page.add_init_script(_NOTE_FIRST_FRAME.format(sign=sign))
            page.goto(f"{address}#/{view}")
            milliseconds = float(page.wait_for_selector("[data-shown]").get_attribute("data-shown"))
            page.close()
        finally:
            server.terminate()
    return Usage(milliseconds / 1000, 0)


def first_views(folder: Path) -> Iterator[Row]:
    from playwright.sync_api import sync_playwright

    config = json.loads((graphs.EXAMPLES / "llama3_8b.json").read_text()) | _LLAMA_70B
    (folder / "llama3_70b.json").write_text(json.dumps(config))
    store = Store(folder / "graphs.duckdb")
    store.ingest(folder / "llama3_70b.json", dims={"seq": 2048})
    store.ingest(graphs.residual_graph(folder / "residual.onnx", 100_000))
    views = {
        "the table of 10,000 models": (_zoo(folder / "small.duckdb", 10_000), "models", "#totals a"),
        "the table of 100,000 models": (_zoo(folder / "large.duckdb", 100_000), "models", "#totals a"),
        "the graph of Llama-3-70B": (store.path, "model?model=llama3_70b", ".box"),
        "the charts beside it": (store.path, "model?model=llama3_70b", "aside .chart > *"),
        "a graph of 100,000 nodes": (store.path, "model?model=residual", ".box"),
    }
    with sync_playwright() as driver:
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        for title, view in views.items():
            (usage,) = in_turns(partial(_first_view, browser, *view), rounds=5)
            yield Row(f"`explore`: {title}", usage.seconds, "its target", _TARGET_SECONDS)
