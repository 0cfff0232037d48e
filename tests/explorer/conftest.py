import shutil
import threading
from contextlib import contextmanager

import pytest

from graphstore import Store
from graphstore.explorer.reader import Source
from graphstore.explorer.server import Server, listen
from tests.browsing import ENGINES, launched, watched_page
from tests.explorer import models


@contextmanager
def _serving(path, timeout=30, max_memory=2**30, max_rows=5000):
    server = Server(Source(path, timeout, max_memory, max_rows))
    with listen(0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield server.address(listener)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session")
def serving():
    return _serving


@pytest.fixture(scope="session")
def explored(tmp_path_factory, empty_database):
    store = Store(shutil.copy(empty_database, tmp_path_factory.mktemp("explored") / "explored.duckdb"))
    models.fill(store)
    return store


@pytest.fixture(scope="module")
def address(explored):
    with _serving(explored.path) as served:
        yield served


@pytest.fixture
def changing(explored, tmp_path):
    """A copy that a test may write to, and its address. Ask for it before `page`, so that it outlasts that."""
    store = Store(shutil.copy(explored.path, tmp_path / "changing.duckdb"))
    with _serving(store.path) as served:
        yield store, served


@pytest.fixture(scope="module")
def measured(tmp_path_factory, empty_database):
    """The address of a zoo with times and accuracies."""
    folder = tmp_path_factory.mktemp("measured")
    store = Store(shutil.copy(empty_database, folder / "measured.duckdb"))
    models.fill_measured(store, folder / "results.csv")
    with _serving(store.path) as served:
        yield served


@pytest.fixture(scope="module", params=ENGINES)
def browser(request):
    with launched(request.param) as opened:
        yield opened


@pytest.fixture
def page(browser):
    with watched_page(browser, ("http://127.0.0.1:", "file:")) as opened:
        yield opened
