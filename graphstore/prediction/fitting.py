"""Fits a `TimeModel` to measured runs: in the logarithm of time, with a robust loss and a pull toward defaults.

The unknowns are the logarithms of each constant's ratio to its default, so a dozen runs move only what they bear on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphstore.prediction.kernels import CLASSES, CONTRACTIONS, PRECISIONS, Kernels
from graphstore.prediction.time_model import Array, TimeModel

# How much longer than a large dense convolution each class usually takes for a FLOP, and for a byte. Runtimes fuse or
# fold the cheapest.
_USUAL_SLOWDOWNS = {
    "convolution": (1, 1), "pointwise": (1, 1.3), "depthwise": (7, 0.7), "linear": (0.8, 1.3),
    "batched product": (1.5, 2), "attention": (1, 0.6), "masked attention": (2, 1), "unfused attention": (8, 3),
    "recurrent": (4, 1), "activation": (1, 1), "batch norm": (1, 0.3), "elementwise": (1, 0.3), "broadcast": (1, 0.6),
    "learned scale": (1, 0.6), "norm": (1, 1.2), "pooling": (1, 1), "reduction": (1, 0.7), "movement": (1, 0.4),
    "quantization": (1, 1), "collective": (1, 20),
}  # fmt: skip
_COMPUTE_SLOWDOWNS, _MEMORY_SLOWDOWNS = np.array([_USUAL_SLOWDOWNS[name] for name in CLASSES], np.float64).T
# For a FLOP, by precision.
_PRECISION_SLOWDOWNS = np.array([1, 1, 0.5])
_LAUNCH_SECONDS = 5e-6
# A laptop's processor. Faster devices do more FLOPs for each byte, and slower ones take longer to launch a kernel.
_TYPICAL_FLOPS_PER_SECOND = 3e11
_TYPICAL_FLOPS_PER_BYTE = 5
_RIDGE_GROWTH = 0.43
# A dense convolution's rate over a whole model's.
_BEST_TO_AVERAGE = 2.5

# The places of the unknowns.
_N, _P = len(CLASSES), len(PRECISIONS)
_COMPUTE, _MEMORY = slice(0, _N), slice(_N, 2 * _N)
_COMPUTE_PRECISION, _MEMORY_PRECISION = slice(2 * _N, 2 * _N + _P), slice(2 * _N + _P, 2 * _N + 2 * _P)
_LAUNCH, _OVERLAP, _PADDING, _MISALIGNMENT, _BIAS = range(2 * _N + 2 * _P, _UNKNOWNS := 2 * _N + 2 * _P + 5)
_DEFAULT_EXCESS_OVERLAP, _DEFAULT_PADDING, _DEFAULT_MISALIGNMENT, _DEFAULT_BIAS = 0.3, 1.0, 0.3, 1.2

# Standard deviations of the logarithms: of one constant, and of what all of a kind share.
_OWN_SPREAD = 0.7
_DEVICE_SPREAD = 1.0
_FUSION_SPREAD = 0.55
# Errors follow Student's t, so a few odd runs do not drag the rest. A first, loose fit keeps any from seeming odd.
_DEGREES_OF_FREEDOM = 4
_LOOSE_NOISE, _NOISE = 0.3, 0.08
_LOOSE_STEPS, _MAX_STEPS = 4, 25
_SMALLEST_GAIN = 0.01
_LONGEST_STEP = 2.0


class Runs(NamedTuple):
    """The kernels of several runs in one set of arrays, each with the number of its run."""

    kernels: Kernels
    owners: NDArray[np.intp]
    size: int

    @classmethod
    def of(cls, runs: Sequence[Kernels]) -> "Runs":
        owners = np.arange(len(runs)).repeat([len(run.flops) for run in runs])
        return cls(Kernels(*map(np.concatenate, zip(*runs))), owners, len(runs))

    def total(self, amounts: Array) -> Array:
        return np.bincount(self.owners, amounts, self.size).astype(np.float64)

    def total_by(self, amounts: Array, places: NDArray[np.intp], count: int) -> Array:
        """A row for each run, and a column for each of `count` places."""
        sums = np.bincount(self.owners * count + places, amounts, self.size * count)
        return sums.astype(np.float64).reshape(self.size, count)


def fit(runs: Runs, seconds: Array, is_used: NDArray[np.bool_] | None = None) -> TimeModel:
    """Each run must have some work, and a time above 0. Only those that are `is_used` have any effect."""
    is_used = np.ones(runs.size, bool) if is_used is None else is_used
    problem = _Problem(runs, seconds, is_used)
    unknowns = problem.descend(np.zeros(_UNKNOWNS), _LOOSE_NOISE, _LOOSE_STEPS)
    return problem.model_at(problem.descend(unknowns, _NOISE, _MAX_STEPS))


def _pull() -> Array:
    """The inverse of the unknowns' covariance before any measurement."""
    covariance = np.eye(_UNKNOWNS) * _OWN_SPREAD**2
    light = slice(_MEMORY.start + len(CONTRACTIONS), _MEMORY.stop)
    for shared, spread in ((_COMPUTE, _DEVICE_SPREAD), (_MEMORY, _DEVICE_SPREAD), (light, _FUSION_SPREAD)):
        covariance[shared, shared] += spread**2
    # 32 bits is the yardstick for the other precisions.
    for place in (_COMPUTE_PRECISION.start, _MEMORY_PRECISION.start):
        covariance[place, place] = 1e-9
    for place in (_PADDING, _MISALIGNMENT):
        covariance[place, place] += _DEVICE_SPREAD**2
    return np.linalg.inv(covariance).astype(np.float64)


class _Problem:
    def __init__(self, runs: Runs, seconds: Array, is_used: NDArray[np.bool_]) -> None:
        self._runs, self._is_used, self._pull = runs, is_used, _pull()
        self._targets = np.log(seconds[is_used])
        # A model with no products still tells how fast the device is, by its traffic.
        work = runs.total(runs.kernels.flops + runs.kernels.memory_bytes)[is_used]
        self._flops_per_second = _BEST_TO_AVERAGE * float(np.median(work / seconds[is_used]))
        speed = self._flops_per_second / _TYPICAL_FLOPS_PER_SECOND
        self._bytes_per_second = self._flops_per_second / max(1, _TYPICAL_FLOPS_PER_BYTE * speed**_RIDGE_GROWTH)
        self._launch_seconds = _LAUNCH_SECONDS / min(1, speed) ** 0.5

    def model_at(self, unknowns: Array) -> TimeModel:
        ratios = np.exp(unknowns)
        compute = np.outer(_COMPUTE_SLOWDOWNS * ratios[_COMPUTE], _PRECISION_SLOWDOWNS * ratios[_COMPUTE_PRECISION])
        memory = np.outer(_MEMORY_SLOWDOWNS * ratios[_MEMORY], ratios[_MEMORY_PRECISION])
        return TimeModel(
            np.full(_N, self._launch_seconds * ratios[_LAUNCH]),
            self._flops_per_second / compute,
            self._bytes_per_second / memory,
            1 + _DEFAULT_EXCESS_OVERLAP * ratios[_OVERLAP],
            _DEFAULT_PADDING * ratios[_PADDING],
            _DEFAULT_MISALIGNMENT * ratios[_MISALIGNMENT],
            _DEFAULT_BIAS * ratios[_BIAS],
        )

    def descend(self, unknowns: Array, noise: float, steps: int) -> Array:
        """Gauss-Newton with reweighting. A step is halved until it lowers the loss."""
        loss, errors = self._loss(unknowns, noise)
        for _ in range(steps):
            weights = (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM * noise**2 + errors**2)
            slopes = self._slopes(unknowns)
            curvature = slopes.T @ (slopes * weights[:, None]) + self._pull
            step = np.linalg.solve(curvature, slopes.T @ (weights * errors) + self._pull @ unknowns)
            step /= max(1, np.abs(step).max() / _LONGEST_STEP)
            for share in 0.5 ** np.arange(7):
                new_loss, new_errors = self._loss(unknowns - share * step, noise)
                if new_loss < loss:
                    break
            else:
                break
            gain, unknowns, loss, errors = loss - new_loss, unknowns - share * step, new_loss, new_errors
            if gain < _SMALLEST_GAIN:
                break
        return unknowns

    def _loss(self, unknowns: Array, noise: float) -> tuple[float, Array]:
        totals = self._runs.total(self.model_at(unknowns).seconds(self._runs.kernels))
        errors = np.log(totals[self._is_used]) - self._targets
        misfit = (_DEGREES_OF_FREEDOM + 1) * np.log1p((errors / noise) ** 2 / _DEGREES_OF_FREEDOM).sum()
        return float(misfit + unknowns @ self._pull @ unknowns) / 2, errors

    def _slopes(self, unknowns: Array) -> Array:
        """Of the logarithm of each run's time, by each unknown."""
        runs, kernels, model = self._runs, self._runs.kernels, self.model_at(unknowns)
        launch, compute, memory, work = model.parts(kernels)
        tiny = np.finfo(np.float64).tiny
        # Their shares of the smooth maximum, which add up to 1.
        shares = [(part / np.maximum(work, tiny)) ** model.overlap for part in (compute, memory)]
        by_compute, by_memory = (share * work for share in shares)
        slopes = np.empty((runs.size, _UNKNOWNS))
        slopes[:, _COMPUTE] = runs.total_by(by_compute, kernels.classes, _N)
        slopes[:, _MEMORY] = runs.total_by(by_memory, kernels.classes, _N)
        slopes[:, _COMPUTE_PRECISION] = runs.total_by(by_compute, kernels.precisions, _P)
        slopes[:, _MEMORY_PRECISION] = runs.total_by(by_memory, kernels.precisions, _P)
        slopes[:, _LAUNCH] = runs.total(launch)
        mixing = sum(share * np.log(np.maximum(share, tiny)) for share in shares)
        slopes[:, _OVERLAP] = runs.total(work * mixing) * (model.overlap - 1) / model.overlap**2
        padded = model.padding_cost * kernels.padding
        misaligned = np.where(kernels.is_misaligned, model.misalignment_cost, 0.0)
        slopes[:, _PADDING] = runs.total(by_compute * padded / (1 + padded))
        slopes[:, _MISALIGNMENT] = runs.total(work * misaligned / (1 + misaligned))
        bias = model.bias_passes * kernels.bias_bytes
        slopes[:, _BIAS] = runs.total(by_memory * bias / np.maximum(bias + kernels.memory_bytes, tiny))
        return (slopes / runs.total(launch + work)[:, None])[self._is_used]
