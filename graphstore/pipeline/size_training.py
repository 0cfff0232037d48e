"""The layouts in which a model can train on some cards. Nothing is stored."""

from collections.abc import Mapping, Sequence

from graphstore.db.connection import Database
from graphstore.db.devices import Device
from graphstore.db.result import Result
from graphstore.errors import GraphstoreError
from graphstore.pipeline.workers import Workers


def size_training(
    database: Database,
    model_id: int,
    devices: Sequence[Device],
    cards: int | None,
    global_batch: int | None,
    dims: Mapping[str, int],
    workers: Workers,
) -> Result:
    raise GraphstoreError("size cannot search training layouts. Use `derive --train` and `fit`")
