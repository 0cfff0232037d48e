"""A training step's memory and time, and the layouts that fit."""

import csv
import json
import shlex
from statistics import median

import pytest

from graphstore import GraphstoreError
from graphstore.analysis.results import Sizes
from graphstore.db.devices import shipped_devices
from graphstore.formats import read_graph
from graphstore.formats.source import LocalFile, ReadOptions
from graphstore.prediction.training import verdict_on
from graphstore.prediction.training_time import Trainer
from graphstore.prediction.training_work import Exchanges, StageWork
from graphstore.rewrites import Deriver, Recipe
from tests.support import EXAMPLES, dense, save

GIB = 2**30
DEVICES = {device.name: device for device in shipped_devices()}
SMALL = {
    "model_type": "llama", "dtype": "bfloat16", "vocab_size": 512, "hidden_size": 256, "intermediate_size": 512,
    "num_hidden_layers": 2, "num_attention_heads": 4,
}  # fmt: skip
IDEAL = Trainer(1, 1, 1, 1, 0, 0, 0)


def deriver_of(path):
    return Deriver(read_graph(LocalFile(str(path)), ReadOptions()))


def verdict(deriver, flags, device, **dims):
    recipe = Recipe.from_text(flags)
    return verdict_on(deriver.stages(recipe, Sizes(dims)), recipe, DEVICES[device])


def stage(alike, seconds, replicas=0):
    return StageWork(alike, 0, seconds, 0, 0, Exchanges(), Exchanges(), Exchanges(1, 0, replicas, 0), Exchanges(), 0)


@pytest.fixture(scope="module")
def llama3():
    return deriver_of(EXAMPLES / "llama3_8b.json")


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (tmp_path / "small.json").write_text(json.dumps(SMALL | changes))
        return tmp_path / "small.json"

    return write


def test_the_bubble_is_a_pass_through_the_other_stages():
    time = IDEAL.step([stage(3, 1), stage(1, 2)], Recipe(train=True, pipeline_parallel=4, micro_batches=8))
    assert (time.compute, time.bubble, sum(time)) == (16, 3, 19)


@pytest.mark.parametrize(("zero", "waiting"), [(0, 10 - 2), (3, 10 - 2 * 3)])
def test_replicas_exchange_while_the_passes_run(zero, waiting):
    recipe = Recipe(train=True, data_parallel=2, zero=zero, micro_batches=2)
    assert IDEAL.step([stage(1, 3, replicas=10)], recipe).communication == pytest.approx(waiting)


def test_the_peak_is_that_of_transformers_with_its_loss(config):
    """The live bytes of `model(x, labels=x).loss.backward()` in transformers 5 and torch 2.13, on a CPU."""
    wide = deriver_of(config(vocab_size=8192)).variant(Recipe(train=True), Sizes({"seq": 1024}))
    assert wide.costs.totals["peak_activation_bytes"] == pytest.approx(124_047_368, rel=0.1)
    deep = deriver_of(config(vocab_size=8016, intermediate_size=896, num_hidden_layers=4, num_key_value_heads=1))
    checkpointed = deep.variant(Recipe(train=True, checkpoint=True), Sizes({"batch": 2, "seq": 512}))
    # This run held on to the model's output, and so to its logits in bfloat16. The overhead allows for them.
    peak = checkpointed.costs.totals["peak_activation_bytes"]
    assert peak + 2 * 512 * 8016 * 2 == pytest.approx(113.7 * 2**20, rel=0.1)


def test_a_long_sequence_holds_what_transformers_does(llama3):
    (whole,) = llama3.stages(Recipe(train=True, checkpoint=True), Sizes({"seq": 12_246}))
    assert whole.total("footprint_bytes") == pytest.approx(35.9 * GIB, rel=0.03)


def test_qlora_fits_about_as_many_tokens_as_published(llama3):
    """Unsloth's table gives 5,789 for transformers with FlashAttention 2 on 24 GB."""
    flags = "--train --weights nf4 --lora 32 --optimizer adam --checkpoint --fuse"
    assert [verdict(llama3, flags, "rtx-4090", seq=seq).fits for seq in (5200, 6000)] == [True, False]


@pytest.mark.parametrize(("weights", "published"), [("", 16.2), ("--weights nf4", 7.4)])
def test_torchtunes_peaks(llama3, weights, published):
    """Its recipes adapt five projections at rank 8. Its figures leave out the CUDA context."""
    flags = "--train --lora 8 --lora-targets q_proj,v_proj,o_proj,mlp --optimizer adam --master-weights none"
    found = verdict(llama3, f"{flags} --checkpoint --fuse --loss chunked {weights}", "rtx-4090", batch=2, seq=2048)
    assert published < found.memory_bytes / GIB < published + 2.5


def test_a_sample_of_the_published_runs(shared):
    with open(shared / "measured/training.csv", newline="") as file:
        rows = [row for row in csv.DictReader(file) if (row["model"], row["gpus"]) == ("llama_8b", "8")]
    deriver, memory, speed = deriver_of(shared / "measured/configs/llama_8b.json"), [], []
    for row in rows[::2]:
        names = ("tensor_parallel", "pipeline_parallel", "micro_batches", "data_parallel", "zero")
        layout = " ".join(f"--{name.replace('_', '-')} {row[name]}" for name in names)
        flags = f"--train --optimizer adam --gradients fp32 --fuse {layout}"
        found = verdict(deriver, flags, "h100-sxm", batch=int(row["micro_batch"]), seq=4096)
        assert found.fits
        memory.append(found.memory_bytes / GIB / float(row["memory_gib"]))
        speed.append(256 * 4096 / 8 / (found.latency_ms / 1000) / float(row["tokens_per_second_per_gpu"]))
    assert median(abs(ratio - 1) for ratio in memory) < 0.08
    assert median(abs(ratio - 1) for ratio in speed) < 0.15


def test_another_device_borrows_the_constants_and_says_so(config):
    deriver = deriver_of(config())
    measured, other = (verdict(deriver, "--train --fuse", device, seq=64) for device in ("h100-sxm", "t4"))
    assert measured.note is None and "borrowed" in other.note
    assert other.high_ms / other.low_ms > measured.high_ms / measured.low_ms


def test_memory_is_given_where_the_network_is_not_known(config):
    found = verdict(deriver_of(config()), "--train --data-parallel 16", "rtx-4090", seq=8)
    assert (found.fits, found.latency_ms) == (True, None) and "between nodes" in found.note


def test_a_listed_layout_is_predicted_as_it_was_listed(store, run, config):
    store.ingest(config(), jobs=1)
    rows = store.size("small", train=True, device="h100", cards=2, global_batch=4, dims={"seq": 64}, jobs=1).to_dicts()
    layouts = {(row["tensor_parallel"], row["pipeline_parallel"], row["data_parallel"], row["zero"]) for row in rows}
    assert layouts == {(2, 1, 1, 0), (1, 2, 1, 0), *((1, 1, 2, zero) for zero in range(4))}
    assert [row["latency_ms"] for row in rows] == sorted(row["latency_ms"] for row in rows)
    assert {row["batch"] * row["micro_batches"] * row["data_parallel"] for row in rows} == {4}
    listed = next(row for row in rows if row["pipeline_parallel"] == 2)
    run("derive", "small", "--as", "x", "--jobs", "1", *shlex.split(listed["derive_flags"]))
    (predicted,) = store.predict(
        "small@x", device="h100-sxm", dims={"batch": listed["batch"], "seq": 64}, jobs=1
    ).to_dicts()
    for name in ("latency_ms", "low_ms", "high_ms", "memory_bytes"):
        assert predicted[name] == pytest.approx(listed[name])
    assert predicted["bubble_ms"] > 0
    # The base has a calibration on this device, and the step needs none.
    both = store.predict(device="rtx-4090", runtime="torch", dims={"seq": 64}, jobs=1).to_dicts()
    assert [(row["model"], row["compute_ms"] is None) for row in both] == [("small", True), ("small@x", False)]


def test_sizing_says_what_is_missing_or_too_large(store, config):
    store.ingest(config(vocab_size=2**24), jobs=1)
    asked = {"train": True, "device": "t4", "cards": 1, "global_batch": 1, "dims": {"seq": 8}, "jobs": 1}
    for change, words in [
        ({"cards": None}, "needs --cards"),
        ({"dims": {}}, "--dim seq=4096"),
        ({"dims": {"seq": 8, "batch": 2}}, "chooses the micro-batch"),
        ({"dims": {"seq": 8, "sq": 2}}, "sq"),
    ]:
        with pytest.raises(GraphstoreError, match=words):
            store.size("small", **asked | change)
    assert store.size("small", **asked).rows == []


def test_sql_gives_no_inference_time_for_a_training_step(store, tmp_path):
    store.ingest(save(dense(8), tmp_path / "net.onnx"))
    store.derive("net", "t", train=True)
    rows = store.sql(
        "SELECT latency_ms IS NULL, note LIKE '%training%' FROM predicted_totals('rtx-4090', 'torch')"
    ).rows
    assert not rows[0][0] and rows[1] == (True, True)
