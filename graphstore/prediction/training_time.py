"""The time of a training step: its kernels or the host that launches them, its collectives, and a pipeline's bubble.

`python -m benchmarks.training` fits the constants to the runs of Hugging Face's Ultra-Scale Playbook (Apache-2.0).
"""

from collections.abc import Sequence
from typing import NamedTuple

from graphstore.db.devices import Device
from graphstore.prediction.training_work import Exchanges, StageWork
from graphstore.rewrites import Recipe

MEASURED_DEVICE = "h100-sxm"
# FlashAttention 2 reaches about half of what a plain product does (Dao, 2023).
_ATTENTION_SLOWDOWN = 2
_LAUNCH_SECONDS = 15e-6
# Of a micro-batch's time.
_BACKWARD_SHARE = 2 / 3


class StepTime(NamedTuple):
    """Seconds, which add up to the step's."""

    compute: float
    # What the card waits for: the host, other cards, and the pipeline to fill and drain.
    launch: float
    communication: float
    bubble: float


class Trainer(NamedTuple):
    # The shares of the device's rates that are reached.
    product_share: float
    bandwidth_share: float
    link_share: float
    network_share: float
    # What the host takes to start a collective, and what each step of a ring that spans nodes takes.
    collective_seconds: float
    hop_seconds: float
    # In the measured runs, a pipeline that spans nodes makes the host wait this long for each rank of each collective.
    stall_seconds: float

    def step(self, stages: Sequence[StageWork], recipe: Recipe) -> StepTime:
        """Under 1F1B the first micro-batch passes through all stages, and the others follow at the slowest's pace."""
        passes, count = [self._pass(stage, recipe) for stage in stages], recipe.micro_batch_count
        slowest = max(passes, key=sum)
        bubble = sum(stage.alike * sum(each) for stage, each in zip(stages, passes)) - sum(slowest)
        # Whole gradients are exchanged during the last backward pass. Sharded ones are, during every pass.
        cover = slowest.compute * (count if (recipe.zero or 0) >= 2 else _BACKWARD_SHARE)
        waiting = max(max(self._seconds(s.replicas) - cover, 0) + self._seconds(s.updated) for s in stages)
        update = max(stage.update_seconds for stage in stages) / self.bandwidth_share
        return StepTime(
            count * slowest.compute + update, count * slowest.launch, count * slowest.communication + waiting, bubble
        )

    def _pass(self, stage: StageWork, recipe: Recipe) -> StepTime:
        """One micro-batch. The host runs ahead of the card, so only the slower of the two counts."""
        compute = (stage.product_seconds + _ATTENTION_SLOWDOWN * stage.attention_seconds) / self.product_share
        compute += stage.traffic_seconds / self.bandwidth_share
        communication = self._seconds(stage.layers)
        stall = self.stall_seconds * (recipe.tensor_parallel or 1) if stage.neighbours.network_seconds else 0
        host = stage.launches * _LAUNCH_SECONDS + stage.layers.launches * (self.collective_seconds + stall)
        return StepTime(
            compute, max(host - compute - communication, 0), communication + self._seconds(stage.neighbours), 0
        )

    def _seconds(self, exchanges: Exchanges) -> float:
        sending = exchanges.link_seconds / self.link_share + exchanges.network_seconds / self.network_share
        return sending + exchanges.network_hops * self.hop_seconds


def reach_of(recipe: Recipe, device: Device) -> str:
    """A key of `INTERVALS`."""
    if not device.spans_nodes(recipe.cards):
        return "node"
    return "pipeline" if recipe.stages > 1 else "network"


TRAINER = Trainer(0.667, 0.802, 0.879, 0.501, 0.000371, 4.39e-05, 0.000234)
# Four measured times in five lie between these multiples of the prediction, for a model left out of the fit.
INTERVALS = {"node": (0.8, 1.32), "network": (0.68, 1.84), "pipeline": (0.63, 3.61)}
