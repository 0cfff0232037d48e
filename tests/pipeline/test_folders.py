"""Folders as they really are: a hub's cache, a clone without its large files, names in capitals."""

import json

import pytest

from tests.support import EXAMPLES, dense, save

CONFIG = json.dumps(json.loads((EXAMPLES / "llama3_8b.json").read_text()) | {"num_hidden_layers": 1}).encode()


def cache(root, repository, **revisions):
    """The last revision is the current one."""
    folder = root / f"models--{repository}"
    for name in ("blobs", "refs"):
        (folder / name).mkdir(parents=True)
    for revision, files in revisions.items():
        (folder / "refs/main").write_text(revision)
        for name, content in files.items():
            blob, link = folder / "blobs" / f"{hash(content):x}", folder / "snapshots" / revision / name
            blob.write_bytes(content)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(blob)


def test_hub_cache_gives_one_model_for_each_real_file(store, tmp_path):
    old, new, small = (dense(width).SerializeToString() for width in (3, 4, 5))
    export = {"config.json": b'{"model_type": "bert"}', "onnx/model_int8.onnx": small}
    revisions = {"a": export | {"onnx/model.onnx": old}, "b": export | {"onnx/model.onnx": new}}
    cache(tmp_path / "hub", "acme--tiny-bert", **revisions)
    cache(tmp_path / "hub", "acme--llm", a={"config.json": CONFIG}, b={"config.json": CONFIG})
    store.ingest(tmp_path / "hub", jobs=1)
    params = dict(store.sql("SELECT model, params FROM model_summary").rows)
    assert params.pop("llm") > 0
    assert params == {"tiny-bert": 16, "tiny-bert/model_int8": 25, "acme/tiny-bert": 9}


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("config.json", b"", "the file is empty"),
        ("config.json", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("weights.pth", b"\x80\x02}q", "a PyTorch checkpoint"),
    ],
)
def test_what_looks_like_a_model_is_named_when_passed_over(name, content, reason, run, tmp_path):
    save(dense(4), tmp_path / "zoo/a/net.onnx")
    (tmp_path / "zoo/notes.txt").write_text("no model")
    (tmp_path / "zoo" / name).write_bytes(content)
    said = run("ingest", tmp_path / "zoo", "--jobs", 1).stderr
    assert f"{name}: {reason}" in said and "notes.txt" not in said


def test_an_export_in_capitals_owns_its_config(store, tmp_path):
    save(dense(4), tmp_path / "net/MODEL.ONNX")
    (tmp_path / "net/config.json").write_bytes(CONFIG)
    assert [outcome.model for outcome in store.ingest(tmp_path / "net") if outcome.model] == ["net"]


def test_a_tokenizers_vocabulary_is_no_model(store, tmp_path):
    words = ["name", "nodes", "tensors", "inputs", "outputs", "config", "graph", "model_type", *map(str, range(200))]
    (tmp_path / "net").mkdir()
    (tmp_path / "net/vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    (tmp_path / "net/config.json").write_bytes(CONFIG)
    assert sorted(outcome.status for outcome in store.ingest(tmp_path / "net", jobs=1)) == ["added", "passed over"]


def test_a_batch_longer_than_a_spool_holds(store, run, tmp_path, monkeypatch):
    monkeypatch.setattr("graphstore.pipeline.spool._ITEMS_IN_MEMORY", 3)
    for number in range(10):
        save(dense(2 + number), tmp_path / "zoo" / f"part{number % 2}" / f"net{number}.onnx")
    overlapping = [tmp_path / "zoo/part1", tmp_path / "zoo", tmp_path / "zoo/part0/net0.onnx"]
    told = []
    assert store.ingest(overlapping, keep_outcomes=False, progress=lambda outcome, *_: told.append(outcome)) == []
    assert sorted(outcome.model for outcome in told if outcome) == [f"net{number}" for number in range(10)]
    assert "10 unchanged" in run("ingest", tmp_path / "zoo").stderr
