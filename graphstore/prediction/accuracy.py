"""How far predictions are from measurements. An error is the logarithm of the one over the other."""

import math

import numpy as np

from graphstore.prediction.time_model import Array

_COVERAGE = 0.8


def interval_ratio(errors: Array) -> float:
    """The factor that holds 80% of new times, by conformal prediction from the errors of runs that were left out."""
    ordered = np.sort(np.abs(errors))
    return math.exp(ordered[min(len(ordered), math.ceil(_COVERAGE * (len(ordered) + 1))) - 1])


def median_error(errors: Array) -> float:
    return float(np.median(np.abs(np.expm1(errors))))
