import os
import shutil

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from graphstore import Store
from graphstore.cli import cli
from graphstore.db.connection import Database
from tests.kept_open import kept_open  # noqa: F401
from tests.support import SHARED, Analysed, onnx_model, save

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# What no installation can give.
EXCUSES = ("needs the network", "this processor", "only with Chromium", "only in Chromium")


def pytest_runtest_setup(item):
    if item.get_closest_marker("network") and not os.environ.get("GRAPHSTORE_TEST_NETWORK"):
        pytest.skip("needs the network: set GRAPHSTORE_TEST_NETWORK=1")


def fail_if_skipped(report):
    """CI installs all that the tests need, so there a skip would hide a reference that is no longer checked."""
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("GRAPHSTORE_TEST_ALL"):
        reason = report.longrepr[2]
        if not any(excuse in reason for excuse in EXCUSES):
            report.outcome, report.longrepr = "failed", f"GRAPHSTORE_TEST_ALL is set. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("empty") / "empty.duckdb"
    Database(path).prepare()
    return path


@pytest.fixture
def store(tmp_path, empty_database):
    """An empty database of the test's own."""
    return Store(shutil.copy(empty_database, tmp_path / "test.duckdb"))


@pytest.fixture
def run(store):
    """Runs a command on `store` in this process. A traceback fails the test."""

    def invoke(*arguments, status=0, **options):
        command = ["--db", str(store.path), *map(str, arguments)]
        result = CliRunner().invoke(cli, command, catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture(scope="session")
def demo_store(tmp_path_factory):
    """What `graphstore demo` stores. Tests only read it."""
    path = tmp_path_factory.mktemp("demo") / "demo.duckdb"
    assert CliRunner().invoke(cli, ["--db", str(path), "demo"], catch_exceptions=False).exit_code == 0
    return Store(path)


@pytest.fixture
def analysed(tmp_path):
    """Reads and costs a ModelProto, or a model in ONNX's text syntax."""

    def build(model, *weights, opset=21, input_shapes=None, **dims):
        proto = onnx_model(model, weights, opset) if isinstance(model, str) else model
        return Analysed(save(proto, tmp_path / "model.onnx"), dims, input_shapes)

    return build
