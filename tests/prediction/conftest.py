import shutil

import pytest

from graphstore import GraphBuilder, Store
from tests.support import onnx_model, save, weight

WIDTHS = {name: 64 * size for size, name in enumerate("ash beech cedar elm fir hazel larch oak".split(), 1)}


def mlp(width, layers=2):
    builder = GraphBuilder("mlp")
    x = builder.input("x", ["batch", width])
    for layer in range(layers):
        x = builder.op("Relu", builder.op("MatMul", x, builder.weight(f"w{layer}", [width, width])))
    builder.output(x)
    return builder.build()


def true_ms(width, batch, layers=2):
    """A device with 20 us a launch, 100 GFLOP/s and 10 GB/s, on which arithmetic and traffic add up."""
    traffic = 4 * (width * width + 4 * batch * width)
    return layers * (2 * 0.020 + 2 * batch * width * width / 1e8 + traffic / 1e7)


def fixed_size(path, head="y = Flatten(p)"):
    """8 filters of 3 x 1 x 1 over a fixed image of 16 x 16: 6,144 MACs."""
    body = f"c = Conv(x, w) p = GlobalAveragePool(c) {head}"
    return save(onnx_model(f"g (float[1,3,16,16] x) => (float[1,8] y) {{ {body} }}", [weight("w", 8, 3, 1, 1)]), path)


@pytest.fixture(scope="session")
def forest_file(tmp_path_factory, empty_database):
    store = Store(shutil.copy(empty_database, tmp_path_factory.mktemp("forest") / "forest.duckdb"))
    for name, width in WIDTHS.items():
        store.add(mlp(width), name=name)
    return store.path


@pytest.fixture
def forest(store, forest_file):
    """`store`, with a model of each of WIDTHS at batch 1."""
    shutil.copy(forest_file, store.path)
    return store


@pytest.fixture
def sheet(tmp_path):
    def write(text, name="results.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write
