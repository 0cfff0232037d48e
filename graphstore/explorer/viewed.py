"""The model that a URL names, at the sizes that it names, and the costs by which it can be coloured."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from graphstore.db.spelling import sql_text
from graphstore.errors import QueryError
from graphstore.explorer.reader import Reader
from graphstore.explorer.runs import KnownRun, known_runs, run_named
from graphstore.explorer.state import State
from graphstore.report.html.blocks import time_cell
from graphstore.report.html.rankings import Cost, counted_cost
from graphstore.report.html.roofline import devices_of
from graphstore.report.selection import Record, records

COLORS = {
    "flops": "FLOPs", "memory_bytes": "traffic", "params": "parameters",
    "measured": "measured time", "roofline": "roofline time", "predicted": "predicted time",
}  # fmt: skip


class Viewed:
    def __init__(self, file: Reader, store: Reader, state: State) -> None:
        """`store` has the model at those sizes, and `file` all that is stored."""
        self.file, self.store, self.state = file, store, state
        found = records(store, f"FROM model_summary WHERE model = {sql_text(state.text('model'))}")
        self.summary: Record = found[0] if found else store.summary(state.text("model")).to_dicts()[0]  # offers names
        self.model: str = self.summary["model"]
        self.literal = sql_text(self.model)
        # Until its sizes are given, a model may have nothing to show but its parameters.
        self.color = state.choice("color", COLORS, "flops" if self.summary["flops"] is not None else "params")
        self.node_id = state.number("node")
        if self.node_id is not None and self.node_id >= self.summary["node_count"]:
            raise QueryError(f"{self.model} has no node {self.node_id}")

    @cached_property
    def device(self) -> str:
        return next(iter(devices_of(self.store, self.state.text("device") or None)), "")

    @cached_property
    def calibrated(self) -> dict[str, KnownRun]:
        return {name: known for name, known in known_runs(self.file).items() if known.is_calibrated}

    @cached_property
    def run(self) -> KnownRun:
        return run_named(self.state.text("run") or next(iter(self.calibrated), ""), self.calibrated)

    def cost(self, color: str) -> Cost:
        if color == "measured":
            source = f"FROM nodes WHERE model = {self.literal} AND amount NOT NULL"
            return Cost(COLORS[color], f"SELECT node_id, execution_time_us AS amount {source}", time_cell)
        if color == "roofline":
            source = f"FROM roofline({self.literal}, {sql_text(self.device)})"
        elif color == "predicted":
            source = self.run.rows_of("predicted_kernels", self.model)
        else:
            return counted_cost(self.model, color)
        return Cost(COLORS[color], f"SELECT node_id, time_us AS amount {source}", time_cell)

    def is_profiled(self) -> bool:
        return bool(records(self.store, self.cost("measured").sql + " LIMIT 1"))


@contextmanager
def viewing(file: Reader, state: State) -> Iterator[Viewed]:
    store = file.at(state.text("model"), state.dims())
    with store.snapshot():
        yield Viewed(file, store, state)
