"""A table of results, as people and spreadsheets save it."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from graphstore import GraphstoreError
from graphstore.formats import results_table
from graphstore.formats.results_table import read_results

EXPECTED = [("a", {"latency_ms": 1234.5, "top1": 76.1}), ("b", {"latency_ms": 2.25})]


def read(path, **renames):
    table = read_results(path, renames)
    return [(row.cells["model"], numbers) for row, numbers in zip(table.rows, table.numbers(["latency_ms", "top1"]))]


@pytest.mark.parametrize(
    "text",
    [
        "model,latency_ms,top1\na,1234.5,76.1\nb,2.25,\n",
        "\ufeffResults of May;;\r\n;;\r\nModel;Latency (ms);Top1\r\na;1.234,5;76,1%\r\n\r\n;;\r\nb;2,250;n/a\r\n",
        'Title\n\n"model","latency_ms","top1",\n"a","1,234.5","76.1",\n b ,2.25',
        "model\tlatency_ms\ttop1\na\t1.2345E+03\t76.1\nmodel\tlatency_ms\ttop1\nb\t2.25\t-\n",
    ],
)
def test_each_spelling_gives_the_same_rows(sheet, text):
    assert read(sheet(text, "r[1].csv")) == EXPECTED


def test_json_and_parquet_do_too(sheet, tmp_path):
    rows = '{"model": "a", "ms": 1234.5, "top1": 76.1}', '{"model": "b", "ms": 2.250}'
    assert read(sheet(f"[{','.join(rows)}]", "r.json"), ms="latency_ms") == EXPECTED
    assert read(sheet("\n".join(rows), "r.jsonl"), ms="latency_ms") == EXPECTED
    table = pa.table({"model": ["a", "b"], "latency_ms": [1234.5, 2.25], "top1": [76.1, None]})
    pq.write_table(table, tmp_path / "r.parquet")
    assert read(tmp_path / "r.parquet") == EXPECTED


def test_a_json_key_that_is_a_number_here_and_text_there(sheet):
    rows = '{"model": 50, "latency_ms": 1.5, "threads": 4}', '{"model": "b", "latency_ms": "n/a", "threads": "auto"}'
    assert [row.cells for row in read_results(sheet("\n".join(rows), "r.jsonl"), {}).rows] == [
        {"model": "50", "latency_ms": "1.5", "threads": "4"},
        {"model": "b", "threads": "auto"},
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model;latency_ms\na;1.234\n", "row 2: .* may be 1.234 or 1234. Give --decimal"),
        ('model,latency_ms\na,"1,234"\n', "may be 1234 or 1.234"),
        ("model,latency_ms\na,1,5\n", "row 2: it has more cells"),
        ("model,latency_ms\na,12 ms\n", "'12 ms', which is no number"),
        ("model,latency_ms\na,1e999\n", "no number"),
        ("name,latency_ms\na,1\n", "It has: name, latency_ms. Rename one with --column"),
        ("model,top1,Top1\na,1,2\n", "two columns named 'top1'"),
        ("", "is empty"),
        ("model,top1\né,1\n".encode("cp1252"), "not UTF-8"),
        ("model,top1\na,1\n".encode("utf-16"), "UTF-16"),
        (b"PK\x03\x04", "workbook"),
        ("model," + ",".join(f"c{n}" for n in range(300)) + "\na,1", "past the limit"),
    ],
)
def test_what_is_ambiguous_or_broken_names_its_cause(sheet, content, message):
    with pytest.raises(GraphstoreError, match=message):
        read(sheet(content))


@pytest.mark.parametrize("limit", ["MAX_RESULT_ROWS", "MAX_RESULTS_BYTES"])
def test_a_file_past_a_limit_is_refused(sheet, monkeypatch, limit):
    monkeypatch.setattr(results_table, limit, 3)
    with pytest.raises(GraphstoreError, match="past the limit"):
        read(sheet("model,top1\n" + "a,1\n" * 4))
