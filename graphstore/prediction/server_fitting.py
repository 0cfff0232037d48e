"""Fits a server's constants to measured times: in their logarithms, with a robust loss and a pull toward a start."""

from typing import NamedTuple

import numpy as np

from graphstore.prediction.batching import Constants, Load, times
from graphstore.prediction.time_model import Array

# Errors follow Student's t, so a few odd runs do not drag the rest. The first token's time is the noisier.
_DEGREES_OF_FREEDOM = 2
_NOISE = np.array([[0.2], [0.1]])
# A first, loose fit keeps any run from seeming odd.
_LOOSENESS = (4, 4, 2, 2, *[1] * 12)
_LONGEST_STEP, _DAMPING, _SETTLED = 0.7, 0.8, 0.005
_NUDGE = 1e-4


class ServerRuns(NamedTuple):
    load: Load
    # A row for the first token and one for the next, with NaN where a run has none.
    measured_ms: Array
    # A row for each group of runs that shares an adjustment of the constants, with 1 for its members.
    groups: Array

    def predicted_ms(self, start: Constants, adjustments: Array) -> Array:
        return np.array(times(adjusted(start, adjustments @ self.groups), self.load))

    def errors(self, start: Constants, adjustments: Array) -> Array:
        """The logarithm of each prediction over its measurement."""
        return np.log(self.predicted_ms(start, adjustments) / self.measured_ms)


def adjusted(start: Constants, logarithms: Array) -> Constants:
    return Constants._make(value * np.exp(change) for value, change in zip(start, logarithms))


def fit_adjustments(runs: ServerRuns, start: Constants, covariance: Array, weights: Array) -> Array:
    """The logarithm of each constant's ratio to its start, for each group, by Gauss-Newton with reweighting.

    `covariance` is theirs before any run, by constant and then by group. A run of weight 0 has no effect.
    """
    pull, adjustments = np.linalg.inv(covariance), np.zeros((len(start), len(runs.groups)))
    weights = np.where(np.isnan(runs.measured_ms), 0, weights)
    for looseness in _LOOSENESS:
        errors = np.nan_to_num(runs.errors(start, adjustments))
        trust = weights * (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM * (looseness * _NOISE) ** 2 + errors**2)
        slopes = _slopes(runs, start, adjustments)
        curvature = slopes.T @ (slopes * trust.reshape(-1, 1)) + pull
        step = np.linalg.solve(curvature, slopes.T @ (trust * errors).ravel() + pull @ adjustments.ravel())
        longest = np.abs(step).max()
        adjustments = adjustments - _DAMPING * step.reshape(adjustments.shape) / max(1, longest / _LONGEST_STEP)
        if looseness == 1 and longest < _SETTLED:
            break
    return adjustments


def _slopes(runs: ServerRuns, start: Constants, adjustments: Array) -> Array:
    """Of the logarithm of each time, by each adjustment."""
    here = adjustments @ runs.groups
    plain, *nudged = (
        np.log(times(adjusted(start, here + nudge[:, None]), runs.load))
        for nudge in (np.zeros(len(start)), *(_NUDGE * np.eye(len(start))))
    )
    by_constant = (np.stack(nudged, axis=-1) - plain[..., None]) / _NUDGE
    return (by_constant[..., None] * runs.groups.T[:, None, :]).reshape(-1, adjustments.size)
