"""Plans for TFLite Micro against its own interpreter."""

import os
from importlib.util import find_spec

import pytest

from graphstore.edge.plan import plan_arena
from tests.edge.interpreter import heads
from tests.edge.networks import KERNELS, LAYERS, analysis_of, one_layer, random_network

pytestmark = pytest.mark.skipif(not find_spec("tflite_micro"), reason="needs the tflite-micro package")
NETWORKS = int(os.environ.get("GRAPHSTORE_NETWORKS", "40"))
AMPLE_BYTES = 2**25
# It does not load in so many bytes less than `arena_bytes`.
MAX_EXCESS_BYTES = 512


def disagreements(paths):
    plans = {path: plan_arena(analysis_of(path)) for path in paths}
    sizes = {path: plan.arena_bytes for path, plan in plans.items() if plan.runtime == "tflm"}
    found = dict(zip(paths, heads((path, sizes.get(path, AMPLE_BYTES)) for path in paths)))
    expected = {path: plans[path].planned_bytes if path in sizes else None for path in paths}
    wrong = {path.name: (expected[path], found[path]) for path in paths if expected[path] != found[path]}
    smaller = heads((path, size - min(MAX_EXCESS_BYTES, size // 10)) for path, size in sizes.items())
    return wrong | {path.name: "loads in less" for path, head in zip(sizes, smaller) if head is not None}


def written(folder, files):
    for name, data in files.items():
        (folder / f"{name}.tflite").write_bytes(data)
    return sorted(folder.glob("*.tflite"))


def test_random_networks(tmp_path):
    files = {seed: random_network(seed) for seed in range(NETWORKS)}
    files |= {
        f"flow{seed}": random_network(seed, layers=[*LAYERS, *["choice", "loop"] * 3]) for seed in range(NETWORKS // 5)
    }
    paths = written(tmp_path, files)
    assert disagreements(paths) == {}
    assert all(plan_arena(analysis_of(path), "tflm").arena_bytes for path in paths[:5])


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_each_kernel_is_planned_only_where_it_runs(tmp_path, dtype):
    assert disagreements(written(tmp_path, {name: one_layer(layer, dtype) for name, layer in KERNELS.items()})) == {}


def test_real_models(shared):
    assert disagreements(sorted(shared.glob("tflite/*.tflite"))) == {}
