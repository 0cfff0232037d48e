"""The time of a collective: a latency for each doubling of its ranks, plus its bytes over the link."""

import math
from typing import NamedTuple

from graphstore.analysis.results import Analysis
from graphstore.db.devices import Device

# A hop between nodes takes about this many times as long as one within a node.
_NETWORK_LATENCY = 3


class Collective(NamedTuple):
    """The amounts are summed over its launches. Its cards are `stride` apart."""

    ranks: int
    stride: int
    launches: float
    link_bytes: float

    def hops(self, device: Device) -> float:
        """How many latencies of the link it waits for."""
        slowdown = _NETWORK_LATENCY if device.spans_nodes(self.ranks, self.stride) else 1
        return self.launches * math.log2(max(self.ranks, 2)) * slowdown

    def seconds(self, device: Device, latency_seconds: float = 0, link_share: float = 1) -> float | None:
        """None if the device has no link that joins its cards."""
        rate = device.link_rate(self.ranks, self.stride)
        if rate is None:
            return None
        return self.hops(device) * latency_seconds + self.link_bytes / (rate * link_share)


def collectives_of(analysis: Analysis) -> dict[int, Collective]:
    """By the place of each node that sends something."""
    found = {}
    for place, (op, cost) in enumerate(zip(analysis.shapes.ops, analysis.costs.nodes)):
        if cost.link_bytes and cost.executions:
            ranks, stride = op.attributes.get("ranks", 2), op.attributes.get("stride", 1)
            found[place] = Collective(ranks, stride, cost.executions, cost.link_bytes)
    return found
