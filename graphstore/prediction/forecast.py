"""What a deployment gives its users: times with their intervals, and how many requests it holds."""

import tomllib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphstore.db.devices import Device
from graphstore.prediction.batching import Constants, Load, step_parts, times
from graphstore.prediction.decoder import STEP_TOKENS, Memory, Requests
from graphstore.prediction.runtimes import Server

SHIPPED_SERVERS = Path(__file__).with_name("servers.toml")
# The constants of a device with no runs.
ANY_DEVICE = "other"
# Where no run stands behind a prediction, its interval's ratio is raised to this power. That is a judgement.
_WIDENING = 1.75


class ServerCalibration(NamedTuple):
    constants: Constants
    # Four real times in five are within this factor of their prediction.
    first_token_ratio: float
    next_token_ratio: float
    is_borrowed: bool = False


@cache
def _shipped() -> dict[str, Any]:
    return tomllib.loads(SHIPPED_SERVERS.read_text("utf-8"))


def shipped_calibration(device: str, runtime: str) -> ServerCalibration:
    by_device, ratios = _shipped()["constants"][runtime], _shipped()["interval_ratios"]
    is_borrowed = device.lower() == ANY_DEVICE or device.lower() not in by_device
    constants = Constants(**by_device[ANY_DEVICE if is_borrowed else device.lower()])
    return ServerCalibration(constants, ratios["first_token_ms"], ratios["next_token_ms"], is_borrowed)


class Deployment(NamedTuple):
    """One replica, and the requests that it serves."""

    requests: Requests
    cards: int
    device: Device
    server: Server

    @property
    def memory(self) -> Memory:
        """Of the stage that holds the fewest requests, with the cache of one."""
        return min(self.requests.memories, key=lambda memory: self._room(memory) / max(memory.kv_cache_bytes, 1))

    @property
    def cache_room(self) -> int:
        return self._room(self.memory)

    @property
    def held(self) -> int | None:
        """How many finished requests its cache holds. None if the device's memory is not known."""
        if self.device.capacity_bytes is None:
            return None
        return max(self.cache_room, 0) // max(self.memory.kv_cache_bytes, 1)

    @property
    def missing_rates(self) -> list[str]:
        works = self.requests.prefill, self.requests.decode
        return sorted({name for work in works for name in work.missing_rates(self.device)})

    @property
    def spans_nodes(self) -> bool:
        return self.device.spans_nodes(self.cards)

    def _room(self, memory: Memory) -> int:
        capacity = self.device.capacity_bytes
        return 0 if capacity is None else self.server.cache_room(capacity, memory, self.cards)

    def load(self, batch: Any) -> Load:
        """For a batch or an array of them. If not one request fits, it is timed as though all did."""
        requests, held = self.requests, self.held
        running = np.minimum(batch, float(held)) if held else batch
        counts = (requests.prompt, requests.generate, batch, running, requests.stages)
        steps = requests.prefill.on(self.device), requests.decode.on(self.device)
        return Load._make([*steps, *(np.asarray(count, np.float64) for count in counts)])

    def memory_columns(self, batch: int) -> dict[str, Any]:
        """Of one card, with the cache of `batch` finished requests."""
        each, capacity, held = self.memory, self.device.capacity_bytes, self.held
        memory = each._replace(kv_cache_bytes=batch * each.kv_cache_bytes)
        columns: dict[str, Any] = memory._asdict() | {"footprint_bytes": memory.footprint_bytes}
        if capacity is None or held is None:
            return columns
        length = self.requests.prompt + self.requests.generate
        return columns | {
            "fits": batch <= held,
            "capacity_bytes": capacity,
            "overhead_bytes": self.server.overhead_bytes(capacity, each, self.cards),
            "cache_tokens": max(self.cache_room, 0) * length // each.kv_cache_bytes if each.kv_cache_bytes else None,
        }

    def time_columns(self, calibration: ServerCalibration, batches: Sequence[int]) -> list[dict[str, Any]]:
        """For each batch. The device must have every rate."""
        is_untried = calibration.is_borrowed or self.spans_nodes or self.requests.stages > 1
        power = _WIDENING if is_untried else 1
        ratios = {
            "first_token": calibration.first_token_ratio**power,
            "next_token": calibration.next_token_ratio**power,
        }
        first, further = times(calibration.constants, self.load(np.array(batches, np.float64)))
        rows = []
        for batch, *both in zip(batches, first.tolist(), further.tolist()):
            request_ms = both[0] + (self.requests.generate - 1) * both[1]
            row = {"tokens_per_second": 1000 * batch * self.requests.generate / request_ms}
            for (name, ratio), time in zip(ratios.items(), both):
                row |= {f"{name}_ms": time, f"{name}_low_ms": time / ratio, f"{name}_high_ms": time * ratio}
            rows.append(row)
        return rows

    def bounds(self, calibration: ServerCalibration, batch: int) -> dict[str, str]:
        """What most of the time of each kind of step goes to."""
        load, constants = self.load(batch), calibration.constants
        prefill = step_parts(constants, load, 0, min(STEP_TOKENS / self.requests.prompt, 1))
        decode = step_parts(constants, load, np.ceil(load.running / load.stages), 0)
        return {"prefill_bound": prefill.bound, "bound": decode.bound}

    def caveats(self, calibration: ServerCalibration) -> list[str]:
        """Why its intervals are wide, or it has no times."""
        name, per_node = self.device.name, self.device.cards_per_node
        if missing := self.missing_rates:
            return [f"{name} has no rate for {', '.join(missing)}"]
        remarks = {
            f"{name} has no runs, so it borrows the constants of other cards and has wider intervals": (
                calibration.is_borrowed
            ),
            f"A node has {per_node} cards, so these {self.cards} use the slower links between nodes": self.spans_nodes,
            "No run stands behind a pipeline or several nodes, so the intervals are wider": (
                self.spans_nodes or self.requests.stages > 1
            ),
        }
        return [text for text, holds in remarks.items() if holds]
