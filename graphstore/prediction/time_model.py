"""The time of a kernel: a launch, then a smooth maximum of its arithmetic and its traffic, each at its class's rate.

`_predicted_kernels` in queries/09_prediction.sql is the same formula.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphstore.prediction.kernels import Kernels

Array = NDArray[np.float64]


class Parts(NamedTuple):
    """Seconds for each kernel."""

    launch: Array
    compute: Array
    memory: Array
    # The smooth maximum of the last two.
    work: Array


class TimeModel(NamedTuple):
    # By class.
    launch_seconds: Array
    # By class and precision: the device's peak or bandwidth, times the share of it that such kernels reach.
    flops_per_second: Array
    bytes_per_second: Array
    # The power of the smooth maximum. At 1 arithmetic and traffic add up; far above it, the longer hides the other.
    overlap: float
    # What padding a tile costs, where 1 is as much as real work.
    padding_cost: float
    # How much longer a product takes if its channels are no multiple of 8.
    misalignment_cost: float
    # Passes over a convolution's output that its bias takes.
    bias_passes: float

    def parts(self, kernels: Kernels) -> Parts:
        rates = kernels.classes, kernels.precisions
        slowdown = np.where(kernels.is_misaligned, 1 + self.misalignment_cost, 1.0)
        compute = kernels.flops * (1 + self.padding_cost * kernels.padding) * slowdown / self.flops_per_second[rates]
        traffic = kernels.memory_bytes + self.bias_passes * kernels.bias_bytes
        memory = traffic * slowdown / self.bytes_per_second[rates]
        work = (compute**self.overlap + memory**self.overlap) ** (1 / self.overlap)
        return Parts(kernels.launches * self.launch_seconds[kernels.classes], compute, memory, work)

    def seconds(self, kernels: Kernels) -> Array:
        parts = self.parts(kernels)
        return parts.launch + parts.work
