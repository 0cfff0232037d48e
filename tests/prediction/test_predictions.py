"""From measured latencies to predicted ones, and to a choice."""

import csv
import io
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphstore import GraphstoreError, Store
from graphstore.prediction.calibration import calibrate
from graphstore.prediction.fitting import Runs, fit
from graphstore.prediction.kernels import Kernel, as_arrays
from tests.prediction.conftest import WIDTHS, mlp, true_ms

UNMEASURED = "elm"


def random_runs(seed, count):
    """On a device with 10 us a launch, 1 TFLOP/s for convolutions, a tenth of it for depthwise ones, and 50 GB/s."""
    random, runs, seconds = np.random.default_rng(seed), [], []
    for launches, dense, depthwise, moved in 10 ** random.uniform([1, 8, 6, 6], [3, 10, 9, 9], (count, 4)):
        kinds = ("convolution", dense, 0), ("depthwise", depthwise, 0), ("activation", 0, moved)
        runs.append(as_arrays(Kernel(name, 32, launches, flops, traffic) for name, flops, traffic in kinds))
        seconds.append(3 * launches * 1e-5 + dense / 1e12 + depthwise / 1e11 + moved / 5e10)
    return Runs.of(runs), np.array(seconds)


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([1e-2, 1, 1e3]))
def test_the_fit_finds_a_device_of_any_speed_despite_an_odd_run(seed, slowness):
    runs, seconds = random_runs(seed, 60)
    measured = seconds * slowness
    measured[0] *= 10
    predicted = runs.total(fit(runs, measured, np.arange(60) < 40).seconds(runs.kernels))
    assert np.median(np.abs(predicted / seconds / slowness - 1)[40:]) < 0.08


def test_the_interval_holds_four_runs_in_five():
    runs, seconds = random_runs(0, 200)
    noisy = seconds * np.exp(np.random.default_rng(1).normal(0, 0.1, 200))
    found = calibrate(runs, noisy, list(map(str, range(200))))
    # The 90th percentile of a normal distribution is 1.28 deviations above its middle.
    assert np.log(found.interval_ratio) == pytest.approx(0.128, rel=0.2)


@pytest.fixture(scope="module")
def calibrated(forest_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    store = Store(shutil.copy(forest_file, folder / "calibrated.duckdb"))
    times = [
        f"{name},{batch},{threads},{true_ms(width, batch) / threads:.6f}"
        for name, width in WIDTHS.items()
        for batch in (1, 64)
        for threads in (1, 4)
        if name != UNMEASURED
    ]
    (folder / "times.csv").write_text("\n".join(["model,batch,threads,latency_ms", *times]))
    scores = [f"{name},{50 if name == 'fir' else 60 + width / 64}" for name, width in WIDTHS.items()]
    (folder / "top1.csv").write_text("\n".join(["model,top1", *scores]))
    store.measure_import(folder / "times.csv", device="Pi5", runtime="litert", by="threads")
    store.measure_import(folder / "top1.csv")
    store.calibrate(jobs=1)
    return store


@pytest.mark.parametrize("batch", [1, 32])
def test_each_setting_has_its_own_fit_which_predicts_a_model_left_out(calibrated, batch):
    rows = calibrated.predict(UNMEASURED, device="pi5", dims={"batch": batch}).to_dicts()
    assert [row["settings"] for row in rows] == [{"threads": "1"}, {"threads": "4"}]
    for row, threads in zip(rows, (1, 4)):
        assert row["latency_ms"] == pytest.approx(true_ms(WIDTHS[UNMEASURED], batch) / threads, rel=0.1)
        assert row["low_ms"] < row["latency_ms"] < row["high_ms"] and (row["note"], row["fits"]) == (None, None)


def test_a_model_unlike_those_measured_gets_a_wider_interval_and_a_note(calibrated):
    usual, far = (
        calibrated.predict("oak", device="pi5", settings={"threads": 1}, dims={"batch": batch}).to_dicts()[0]
        for batch in (8, 100_000)
    )
    assert far["high_ms"] / far["low_ms"] > 4 * usual["high_ms"] / usual["low_ms"]
    assert "far slower than any measured model" in far["note"]


def test_sql_and_python_time_every_kind_of_model_alike(demo_store, store):
    shutil.copy(demo_store.path, store.path)
    store.derive(["resnet50", "vit_base"], "fused", fuse=True, jobs=1)
    in_sql = {row[0]: row[5] for row in store.query("predicted_totals", "rtx-4090", "torch")}
    # Only a model that lacks one of the sizes is costed in Python, and none has both of these.
    predicted = store.predict(device="rtx-4090", runtime="torch", dims={"seq": 128, "height": 224}, jobs=1)
    assert {row[0]: row[5] for row in predicted} == pytest.approx(in_sql)
    # Copies that fusion removes are not all counted again, which leaves a transformer a little faster.
    for model, tolerance in (("resnet50", 0.02), ("vit_base", 0.1)):
        assert in_sql[f"{model}@fused"] == pytest.approx(in_sql[model], rel=tolerance)
    total = "SELECT sum(time_us) / 1000 FROM predicted_kernels('unet', 'rtx-4090', 'torch')"
    assert store.sql(total).scalar() == pytest.approx(in_sql["unet"])


def test_too_few_measurements_say_what_to_measure_next(forest, sheet):
    forest.add(mlp(64, layers=3), name="twin")
    forest.measure_import(sheet("model,latency_ms\nash,1\nbeech,2\n"), device="pi5", runtime="litert")
    with pytest.raises(GraphstoreError, match=r"too few models .*: 2, where it takes 5.* Measure next: oak"):
        forest.calibrate(jobs=1)
    with pytest.raises(GraphstoreError, match="no calibration for pi5"):
        forest.predict(device="pi5")


def test_a_choice_takes_measurements_first_and_says_which_is_which(calibrated, store, run, tmp_path):
    store.merge(calibrated.path)
    asked = ("--pareto", "top1,latency_ms", "--device", "pi5")
    rows = list(csv.DictReader(io.StringIO(run("report", *asked, "--format", "csv").stdout)))
    front = {row["model"]: row["latency_ms_kind"] for row in rows if row["is_on_front"] == "true"}
    # fir is less accurate than smaller models, and one thread is always slower than four.
    assert front == {name: "predicted" if name == UNMEASURED else "measured" for name in WIDTHS if name != "fir"}
    assert len(rows) == 2 * len(WIDTHS) and sum(row["is_on_front"] == "true" for row in rows) == len(front)
    run("report", *asked, "--max-detailed", 0, "-o", tmp_path / "choice.html")
    assert "Hollow points are predicted" in (tmp_path / "choice.html").read_text()

    listed = run("list", "--setting", "threads=4", "--format", "csv").stdout
    latencies = {row["model"]: row["latency_ms"] for row in csv.DictReader(io.StringIO(listed))}
    assert latencies[UNMEASURED] == "" and float(latencies["ash"]) == pytest.approx(true_ms(64, 1) / 4, abs=1e-6)
    assert "latency_ms (Pi5 litert threads=1)" in run("report", "ash", "oak").stdout
    assert "Did you mean 'top1'" in run("report", "--pareto", "top,params", status=1).output


def test_fits_is_left_open_where_a_larger_footprint_has_run(forest):
    # oak holds two activations of 512 floats for each of the batch, and the card has 24 GiB.
    predictions = [
        forest.predict("oak", device="rtx-4090", runtime="torch", dims={"batch": int(n)}) for n in (5e6, 6.5e6, 1e9)
    ]
    assert [result.to_dicts()[0]["fits"] for result in predictions] == [True, None, False]
