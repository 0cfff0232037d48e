"""The examples in the manual and in each command's help are run, and the generated pages are current."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

import graphstore
from graphstore import Store
from graphstore.cli import cli
from tests.edge.networks import Network, one_layer
from tests.support import EXAMPLES, ROOT, onnx_model, save

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)


@pytest.fixture
def desk(tmp_path, demo_store, empty_database, monkeypatch):
    """A folder with the demo's database and the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GRAPHSTORE_DB", raising=False)
    # `explore` would open a browser, and run until Ctrl-C.
    monkeypatch.setattr("webbrowser.open", lambda address: True)
    monkeypatch.setattr("graphstore.explorer.server.Server.run", lambda server, sockets: None)
    shutil.copy(demo_store.path, "graphstore.duckdb")
    shutil.copy(empty_database, "laptop.duckdb")
    shutil.copytree(EXAMPLES, "models")
    save(onnx_model("g (float[?, 3, ?, ?] image) => (y) { y = Relu(image) }"), tmp_path / "net.onnx")
    (tmp_path / "results.csv").write_text(blocks(PAGES["latency.md"], "csv")[0])
    (tmp_path / "kws.tflite").write_bytes(one_layer(Network.conv, "int8"))
    event = {"cat": "Node", "name": "node_linear_kernel_time", "ts": 0, "dur": 5}
    (tmp_path / "onnxruntime_profile.json").write_text(json.dumps([event]))


def run_commands(text):
    lines = [line.strip() for line in text.splitlines() if line.strip().startswith("graphstore ")]
    for line in lines:
        result = CliRunner().invoke(cli, shlex.split(line, comments=True)[1:], catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"
    return lines


@pytest.mark.parametrize("name", cli.list_commands(None))
def test_help_has_examples_that_run(name, desk):
    Store().tag("unet", add="vision")
    if name == "measure":
        pytest.importorskip("onnxruntime")
    if name == "calibrate":
        Store().measure_import("results.csv", device="pi5", runtime="litert")
    assert run_commands(cli.get_command(click.Context(cli), name).help.partition("\b")[2])


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if re.search("```(sh|python|json)\n", page)])
def test_examples_run(name, desk, tmp_path):
    page = PAGES[name]
    run_commands("".join(blocks(page, "sh")))
    for query in blocks(page, "sql"):
        assert Store().sql(query).rows, query
    for document in blocks(page, "json"):
        (tmp_path / "example.json").write_text(document)
        assert Store().ingest("example.json")[0].reason is None
    if code := "\n".join(blocks(page, "python")):
        if "onnxruntime" in code:
            pytest.importorskip("onnxruntime")
        subprocess.run([sys.executable, "-c", code], check=True)


def test_readme_shows_real_output(desk):
    _, *steps = "".join(blocks(PAGES["README.md"], "console")).split("$ graphstore ")
    assert steps
    for command, _, output in (step.partition("\n") for step in steps):
        result = CliRunner().invoke(cli, shlex.split(command))
        assert result.exit_code == 0 and output in ("", result.stdout)


def test_generated_pages_are_current():
    generate = runpy.run_path(str(ROOT / "docs/generate.py"))
    # In a process of its own, since other tests register operators.
    code = "import runpy; print(runpy.run_path('docs/generate.py')['vocabulary'](), end='')"
    vocabulary = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert (ROOT / "queries/00_vocabulary.sql").read_text() == vocabulary, "run `make docs`"
    for name, page in generate["pages"]().items():
        assert PAGES[name] == page, "run `make docs`"


def test_every_page_is_listed_and_every_link_leads_somewhere():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", PAGES["README.md"])) == PAGES.keys() - {"README.md"}
    for name, page in PAGES.items():
        for target in re.findall(r"\]\((?!https:)([\w./-]+)", page):
            assert (ROOT / ("" if name == "README.md" else "docs") / target).exists(), (name, target)


def test_every_public_name_is_documented():
    methods = [name for name in vars(Store) if not name.startswith("_")]
    names = [name for name in graphstore.__all__ + methods if name != "__version__"]
    assert [name for name in names if not re.search(rf"`{name}\b", PAGES["python.md"])] == []
