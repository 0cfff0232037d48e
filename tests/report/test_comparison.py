import csv
import io
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from graphstore import GraphstoreError, Store
from graphstore.db.catalog import EVERY_MODEL
from graphstore.db.spelling import sql_text
from graphstore.report.compare import ratio_text
from graphstore.report.output import print_report, write_report
from tests.report.zoo import HOSTILE_NAMES, HUGE_MACS


class Terminal(io.StringIO):
    def isatty(self):
        return True


def cells(text, first):
    return next(re.split(r"\s{2,}", line) for line in text.splitlines() if line.startswith(first + "  "))


def test_json_holds_exact_totals_and_ratios(run):
    small, huge, wide = json.loads(run("report", "huge", "wide", "--baseline", "small", "--format", "json").stdout)
    assert (small["model"], small["macs"], small["standard_dims"]) == ("small", 4 * 8 * 16, {"seq": 4})
    assert small["flops_per_byte"] == (2 * 4 * 8 * 16) / (4 * (4 * 8 + 8 * 16 + 4 * 16))
    assert (wide["baseline"], wide["flops_ratio"], wide["depth_ratio"]) == ("small", 48 / 16, 1)
    assert wide["kv_cache_bytes_ratio"] is None  # 0 / 0
    assert huge["macs"] == HUGE_MACS > 2**64


def test_csv_leaves_a_partial_total_empty_beside_its_bound(run):
    result = run("report", "partial", "huge", "--baseline", "small", "--format", "csv")
    _, partial, huge = csv.DictReader(io.StringIO(result.stdout))
    assert (partial["flops"], partial["flops_ratio"], partial["known_flops"]) == ("", "", str(2 * 4 * 8 * 16))
    assert huge["macs"] == str(HUGE_MACS)
    assert "Partly unknown: partial" in result.stderr


def test_a_few_models_are_columns_and_a_lower_bound_gives_no_ratio(run):
    text = run("report", "wide", "partial", "--baseline", "small").stdout
    assert cells(text, "model") == ["model", "small", "wide", "ratio", "partial", "ratio"]
    assert cells(text, "MACs") == ["MACs", "512", "1.54 k", "3.00x", "≥ 512", "-"]
    assert cells(text, "seq") == ["seq", "4", "4", "-"]
    assert "different sizes" not in text


def test_a_baseline_with_an_unknown_total_gives_no_ratio(run):
    _, small = json.loads(run("report", "small", "--baseline", "partial", "--format", "json").stdout)
    assert (small["flops_ratio"], small["params_ratio"]) == (None, 1)


def test_many_models_are_rows_with_their_dims_and_other_sizes_are_pointed_out(run):
    text = run("report").stdout
    assert cells(text, "long")[-1] == "seq=1000"
    assert "Costed at different sizes: seq=4 (small, wide), seq=1000 (long)" in text
    assert "\x1b" not in text


def test_the_baseline_joins_a_selection_by_tag(run):
    rows = json.loads(run("report", "--tag", "pair", "--baseline", "long", "--format", "json").stdout)
    assert [row["model"] for row in rows] == ["long", "small", "wide"]


@pytest.mark.parametrize("models", [EVERY_MODEL, ("huge", "partial", "long")])
def test_80_columns_cut_no_number(store, monkeypatch, models):
    monkeypatch.setenv("COLUMNS", "80")
    fitted, piped = Terminal(), io.StringIO()
    for out in (fitted, piped):
        print_report(out, store, models, baseline="small")
    shown = re.sub(r"\x1b\[[\d;]*m", "", fitted.getvalue())
    assert max(map(len, shown.splitlines())) <= 80
    figures = re.findall(r"\d[\d.e+]*(?:x| [kMGTPEZ]i?B?\b| B\b)", piped.getvalue())
    assert len(figures) > 30
    assert [figure for figure in figures if figure not in shown] == []


@pytest.mark.parametrize(
    ("ratio", "text"), [(1, "1.00x"), (1.001, ">1.00x"), (0.999, "<1.00x"), (0.0022, "0.0022x"), (250.4, "250x")]
)
def test_ratio_text(ratio, text):
    assert ratio_text(ratio) == text


def test_hostile_names_stay_text(hostile_store):
    def printed(form, out=None, models=EVERY_MODEL):
        out = out or io.StringIO()
        print_report(out, hostile_store, models, form=form, baseline="\x1b[31mred")
        return out.getvalue()

    assert {row["model"] for row in json.loads(printed("json"))} == set(HOSTILE_NAMES)
    assert not any(cell.startswith("=") for row in csv.reader(io.StringIO(printed("csv"))) for cell in row)
    assert not re.search(r"(?<!\\)[<\[]", printed("markdown"))
    assert "[bold]x" in printed("table", Terminal(), ["[bold]x"])
    for form in ("table", "markdown", "csv", "json"):
        assert "\x1b" not in printed(form)


@pytest.mark.parametrize("text", [*HOSTILE_NAMES, "", "a\nb\\", "\t"])
def test_sql_text_is_printable_and_means_the_same(zoo_store, text):
    assert sql_text(text).isprintable()
    assert zoo_store.sql(f"SELECT {sql_text(text)}").scalar() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["smal"], "Did you mean 'small'?"),
        (["small", "wid"], "Did you mean 'wide'?"),
        (["--baseline", "smal"], "Did you mean 'small'?"),
        (["--tag", "pairs"], "Did you mean 'pair'?"),
        (["long", "--tag", "pair"], "none of these models is tagged 'pair'"),
        (["-o", "report.pdf"], "End it in one of .html"),
    ],
)
def test_mistakes_are_explained(run, arguments, message):
    assert message in run("report", *arguments, status=1).stderr


def test_html_options_need_html(run):
    assert "-o report.html" in run("report", "--max-detailed", "3", status=2).stderr


def test_an_empty_or_missing_database_says_how_to_begin(run, store, empty_database, tmp_path):
    shutil.copy(empty_database, store.path)
    for _ in ("empty", "missing"):
        assert "graphstore demo" in run("report").stderr
        assert json.loads(run("report", "--format", "json").stdout) == []
        assert "graphstore demo" in run("report", "-o", tmp_path / "report.html", status=1).stderr
        store.path.unlink(missing_ok=True)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("name", "start"), [("a.md", "| model"), ("a.CSV", "model,"), ("new/a.json", "[\n")])
def test_the_extension_decides_the_format(store, tmp_path, name, start):
    assert write_report(store, tmp_path / name, "small").read_text().startswith(start)


def test_no_database_is_overwritten(run, store, tmp_path):
    (tmp_path / "link.csv").symlink_to(store.path)
    other = shutil.copy(store.path, tmp_path / "other.csv")
    for path in (store.path, tmp_path / "link.csv", other):
        assert "is a database" in run("report", "--format", "csv", "-o", path, status=1).stderr
        assert len(Store(path).summary()) == 5


def test_a_failed_write_leaves_the_old_file(store, tmp_path, monkeypatch):
    def fill_disk(path, target):
        raise OSError(28, "No space left on device")

    (tmp_path / "report.md").write_text("old")
    monkeypatch.setattr(Path, "replace", fill_disk)
    with pytest.raises(GraphstoreError, match="No space left"):
        write_report(store, tmp_path / "report.md")
    assert (tmp_path / "report.md").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["report.md", "test.duckdb"]
