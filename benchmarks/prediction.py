"""How well and how quickly latency is predicted.

    python -m benchmarks.prediction        writes the shipped calibrations again
    python -m benchmarks timm cpu predict  gives the errors and the times

The timings are those of results/ in huggingface/pytorch-image-models (Apache-2.0), by Ross Wightman and contributors.
"""

import csv
import json
import os
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import cpu_models
from benchmarks.measuring import ROOT, Row, graphstore
from graphstore import Store
from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.db import SHIPPED_CALIBRATIONS
from graphstore.db.catalog import GRAPH_TABLES
from graphstore.db.connection import Database
from graphstore.formats import read_graph
from graphstore.formats.source import LocalFile, ReadOptions
from graphstore.prediction.calibration import calibrate
from graphstore.prediction.fitting import Runs, fit
from graphstore.prediction.kernels import as_arrays, kernels_of

MEASURED = Path(os.environ.get("GRAPHSTORE_MEASURED", ROOT.parent / "shared" / "measured"))
_SHIPPED_DEVICE = "rtx-4090"
_SOURCE = "timm's published timings (Ross Wightman, Apache-2.0): PyTorch 2.9.1, NCHW, autocast to float16"
_FEW_MODELS = 25
_DRAWS = 20
_FOLDS = 8


def _graphs(folder: Path) -> Path:
    with tarfile.open(MEASURED / "timm_graphs.tar.xz") as archive:
        archive.extractall(folder / "timm", filter="data")
    return folder / "timm"


def _published(folder: Path) -> dict[tuple[str, str], list[dict]]:
    """The rows of each device and runtime, with their kernels."""
    graphs, groups = _graphs(folder), defaultdict(list)

    @cache
    def work(model, batch):
        graph = read_graph(LocalFile(str(graphs / f"{model}.json")), ReadOptions())
        analysis = analyse(graph, Sizes({"batch": int(batch)}))
        return {"kernels": as_arrays(kernels_of(analysis)), "footprint": analysis.costs.totals["footprint_bytes"]}

    with open(MEASURED / "timm.csv", newline="") as file:
        for row in csv.DictReader(file):
            groups[row["device"], row["runtime"]].append(row | work(row["model"], row["batch"]))
    return groups


def _arrays(rows):
    seconds = np.array([float(row["latency_ms"]) for row in rows]) / 1000
    return Runs.of([row["kernels"] for row in rows]), seconds, np.array([row["family"] for row in rows])


def write_shipped() -> None:
    with TemporaryDirectory() as folder:
        groups = _published(Path(folder))
    rows = []
    for (device, runtime), measured in sorted(groups.items()):
        if device == _SHIPPED_DEVICE:
            largest = max(row["footprint"] for row in measured)
            for row in calibrate(*_arrays(measured)).rows():
                rounded = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in row.items()}
                rows.append(
                    {"device": device, "runtime": runtime}
                    | rounded
                    | {"max_footprint_bytes": largest, "source": _SOURCE}
                )
    with open(SHIPPED_CALIBRATIONS, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def _error_from_few(runs, seconds, families) -> float:
    """On the families of which no model was drawn."""
    random, errors = np.random.default_rng(0), []
    for _ in range(_DRAWS):
        is_used = random.permutation(runs.size) < _FEW_MODELS
        predicted = runs.total(fit(runs, seconds, is_used).seconds(runs.kernels))
        errors += list(np.abs(predicted / seconds - 1)[~np.isin(families, families[is_used])])
    return float(np.median(errors))


def _coverage(store: Store, rows: list[dict], folder: Path) -> float:
    """As a user would get it: by `measure import`, `calibrate` and `predict`, on families that none of them saw."""
    families, held = sorted({row["family"] for row in rows}), 0
    for fold in range(_FOLDS):
        left_out = [row for row in rows if row["family"] in families[fold::_FOLDS]]
        used = [row for row in rows if row["family"] not in families[fold::_FOLDS]]
        results = [{name: row[name] for name in ("model", "batch", "latency_ms")} for row in used]
        (path := folder / "fold.json").write_text(json.dumps(results))
        device = f"{rows[0]['device']} {rows[0]['runtime']} {fold}"
        store.measure_import(path, device=device, runtime="any")
        store.calibrate(device=device)
        for batch in {row["batch"] for row in left_out}:
            times = {row["model"]: float(row["latency_ms"]) for row in left_out if row["batch"] == batch}
            predictions = store.predict(list(times), device=device, dims={"batch": int(batch)}).to_dicts()
            held += sum(p["low_ms"] <= times[p["model"]] <= p["high_ms"] for p in predictions)
    return held / len(rows)


def timm_errors(folder: Path) -> Iterator[Row]:
    groups, store = _published(folder), Store(folder / "timm.duckdb")
    store.ingest(folder / "timm")
    for (device, runtime), rows in groups.items():
        found, run = calibrate(*_arrays(rows)), f"{device}, {runtime}"
        ours, scaled = (100 * found.median_error(s) for s in (found.left_out_seconds, found.flops_scaled_seconds))
        yield Row(f"{run}: median error, families left out", ours, "scaling by FLOPs", scaled, "%")
        yield Row(
            f"{run}: the same from {_FEW_MODELS} models", 100 * _error_from_few(*_arrays(rows)), "target", 11, "%"
        )
        yield Row(f"{run}: held by the 80% intervals", 100 * _coverage(store, rows, folder), "target", 80, "%")


def cpu_errors(folder: Path) -> Iterator[Row]:
    """One thread, timed by its own CPU time. GRAPHSTORE_CPU_MODELS names a folder that keeps the models."""
    store = Store(folder / "cpu.duckdb")
    store.ingest(cpu_models.make(Path(os.environ.get("GRAPHSTORE_CPU_MODELS", folder / "models"))))
    store.measure_run(device="here", threads=1)
    (found,) = store.calibrate().to_dicts()
    work = f"this CPU, {found['model_count']} float and int8 models: median error, families left out"
    yield Row(work, 100 * found["median_error"], "scaling by FLOPs", 100 * found["flops_scaling_error"], "%")


def _copy_models(database: Path, total: int) -> None:
    """Until there are `total`, each with the measurements of its original."""
    with Database(database).writing() as connection:
        ((count,),) = connection.execute("SELECT count(*) FROM models").fetchall()
        for table in (*GRAPH_TABLES, "measurements"):
            connection.execute(f"""
                INSERT INTO {table}
                SELECT t.* REPLACE (model_id + i * {count} AS model_id, model || '#' || ({count} + i) AS model)
                FROM {table} t, range(1, {total // count + 1}) r(i)
                WHERE model_id + i * {count} <= {total} ORDER BY 1""")


def speed(folder: Path) -> Iterator[Row]:
    store = Store(folder / "zoo.duckdb")
    store.ingest(_graphs(folder))
    store.measure_import(MEASURED / "timm.csv")
    run = ("--device", _SHIPPED_DEVICE, "--runtime", "torch")
    _copy_models(store.path, 300)
    yield Row("calibrate on 300 models", graphstore(store.path, "calibrate", *run).seconds, "target", 10)
    _copy_models(store.path, 10_000)
    usage = graphstore(store.path, "predict", *run, "--format", "csv")
    yield Row("predict for 10,000 models of 530 nodes", usage.seconds, "target", 5)
    yield Row("the same, in CPU time", usage.cpu_seconds, "target on two cores", 10)


if __name__ == "__main__":
    write_shipped()
