"""Whatever stops a command, each model is whole or absent, and running it again finishes the job."""

import os
import random
import re
import resource
import shutil
import signal
import time
from functools import partial

import pytest

from graphstore import Store
from tests.durability.victims import finish, make_zoo, start
from tests.support import sweep_size

KILLS_FOR_EACH_COMMAND = int(os.environ.get("GRAPHSTORE_KILLS", sweep_size(1, 3)))
FINGERPRINTS = """
SELECT model, (m.dims, digest, flops, (SELECT sum(hash(name, flops, output_shapes)) FROM nodes WHERE model = m.model),
               (SELECT sum(hash(name, bytes)) FROM tensors WHERE model = m.model),
               (SELECT count(*) FROM edges WHERE model = m.model))::VARCHAR
FROM models m JOIN model_summary USING (model)
"""


def models_in(path):
    if not path.exists():
        return {}
    store = Store(path)
    assert store.doctor().rows == []
    return dict(store.sql(FINGERPRINTS).rows)


def reported(log):
    return re.findall(r"^(?:added|replaced) (net\d+) ", log.read_text(), re.MULTILINE)


@pytest.mark.parametrize("command", ["ingest", "replace", "cost", "rm"])
def test_kill_at_random_moments(command, tmp_path):
    zoo, log, base = make_zoo(tmp_path / "zoo"), tmp_path / "log", tmp_path / "base.duckdb"
    if command != "ingest":
        Store(base).ingest(zoo, jobs=1)
    before = models_in(base)
    if command == "replace":
        make_zoo(zoo, first_width=20)
    others = {"cost": ["cost", "--dim", "batch=3"], "rm": ["rm", "net1", "net5"]}
    arguments = others.get(command, ["ingest", zoo])

    def fresh(name):
        if base.exists():
            shutil.copy(base, tmp_path / name)
        return tmp_path / name

    for name in ("cold", "whole"):
        path, began = fresh(name), time.monotonic()
        assert finish([*arguments, "--db", path], log) == 0
    seconds, after = time.monotonic() - began, models_in(path)
    assert after != before

    rng = random.Random(command)
    for attempt in range(KILLS_FOR_EACH_COMMAND):
        path = fresh(f"killed{attempt}")
        process = start([*arguments, "--db", path], log)
        time.sleep(seconds * (attempt + rng.random()) / KILLS_FOR_EACH_COMMAND)
        process.kill()
        process.join()
        found = models_in(path)
        assert all(found.get(name) in (before.get(name), after.get(name)) for name in found.keys() | before.keys())
        assert all(found.get(name) == after[name] for name in reported(log))
        if found != after:
            assert finish([*arguments, "--db", path], log) == 0
            assert models_in(path) == after


def test_ctrl_c(store, tmp_path):
    zoo, log = make_zoo(tmp_path / "zoo", count=60), tmp_path / "log"
    process = start(["ingest", zoo, "--db", store.path], log)
    while not reported(log):
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGINT)
    process.join()
    assert process.exitcode == 130 and "Traceback" not in log.read_text()
    assert set(reported(log)) <= models_in(store.path).keys()
    store.ingest(zoo)
    assert len(models_in(store.path)) == 60


@pytest.mark.parametrize("room_bytes", [1000, 300_000, 3_000_000])
def test_full_disk(room_bytes, store, tmp_path):
    store.ingest(make_zoo(tmp_path / "zoo", count=1))
    before, zoo, log = models_in(store.path), make_zoo(tmp_path / "zoo", count=12), tmp_path / "log"
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room_bytes, room_bytes))
    status = finish(["ingest", zoo, "--db", store.path], log, limit)
    found = models_in(store.path)
    assert before.items() <= found.items() and set(reported(log)) <= found.keys()
    assert (status, len(found)) == (0, 12) or (status == 1 and "Check the free space" in log.read_text())
    store.ingest(zoo)
    assert len(models_in(store.path)) == 12


def crash_on_net3():
    from graphstore.pipeline import ingest as tasks

    read = tasks.read_graph
    tasks.read_graph = lambda source, options: (
        os.kill(os.getpid(), signal.SIGKILL) if source.location.endswith("net3.onnx") else read(source, options)
    )


def test_file_that_crashes_its_worker_is_named_and_the_rest_go_on(store, tmp_path):
    log = tmp_path / "log"
    assert finish(["ingest", make_zoo(tmp_path / "zoo"), "--jobs", 2, "--db", store.path], log, crash_on_net3) == 1
    assert "net3.onnx: it crashed its worker" in log.read_text()
    assert set(models_in(store.path)) == {f"net{number}" for number in range(8)} - {"net3"}
