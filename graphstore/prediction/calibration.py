"""A fitted `TimeModel` with what makes it honest: its error on runs that it has not seen, and what it has seen."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphstore.prediction.accuracy import interval_ratio, median_error
from graphstore.prediction.fitting import Runs, fit
from graphstore.prediction.kernels import CLASSES, CONTRACTIONS, PRECISIONS
from graphstore.prediction.time_model import Array, TimeModel

# With fewer, the errors on models left out give no 80% interval.
LEAST_MODELS = 5
_MAX_FOLDS = 16


class Calibration(NamedTuple):
    model: TimeModel
    # For each run: its time by a fit that left it and its relatives out, and by scaling such a fit's FLOPs.
    left_out_seconds: Array
    flops_scaled_seconds: Array
    measured_seconds: Array
    # The largest share of a measured run's time that went to each class and precision, and to launches.
    max_shares: Array
    max_launch_share: float

    def median_error(self, predicted_seconds: Array) -> float:
        return median_error(np.log(predicted_seconds / self.measured_seconds))

    @property
    def interval_ratio(self) -> float:
        return interval_ratio(np.log(self.left_out_seconds / self.measured_seconds))

    def rows(self) -> Iterator[dict[str, Any]]:
        """Of table `calibrations`, without the columns that say whose they are."""
        model = self.model
        shared = {
            "overlap": model.overlap,
            "padding_cost": model.padding_cost,
            "misalignment_cost": model.misalignment_cost,
            "bias_passes": model.bias_passes,
            "max_launch_share": self.max_launch_share,
            "min_latency_ms": 1000 * self.measured_seconds.min(),
            "max_latency_ms": 1000 * self.measured_seconds.max(),
            "measurement_count": len(self.measured_seconds),
            "median_error": self.median_error(self.left_out_seconds),
            "flops_scaling_error": self.median_error(self.flops_scaled_seconds),
            "interval_ratio": self.interval_ratio,
        }
        for place, name in enumerate(CLASSES):
            for precision, bits in enumerate(PRECISIONS if name in CONTRACTIONS else PRECISIONS[:1]):
                yield shared | {
                    "kernel_class": name,
                    "bits": bits,
                    "launch_us": 1e6 * model.launch_seconds[place],
                    "flops_per_second": model.flops_per_second[place, precision] if name in CONTRACTIONS else None,
                    "bytes_per_second": model.bytes_per_second[place, precision],
                    "max_share": self.max_shares[place, precision],
                }


def calibrate(runs: Runs, seconds: Array, families: Sequence[str]) -> Calibration:
    """Runs of one family are left out together. There must be at least two families."""
    numbers = {family: number % _MAX_FOLDS for number, family in enumerate(sorted(set(families)))}
    folds = np.array([numbers[family] for family in families])
    flops = np.maximum(runs.total(runs.kernels.flops), 1)
    left_out, scaled = np.empty((2, runs.size))
    for is_left_out in (folds == fold for fold in set(folds)):
        left_out[is_left_out] = runs.total(fit(runs, seconds, ~is_left_out).seconds(runs.kernels))[is_left_out]
        scaled[is_left_out] = flops[is_left_out] * np.median((seconds / flops)[~is_left_out])

    model, kernels = fit(runs, seconds), runs.kernels
    parts = model.parts(kernels)
    totals = runs.total(parts.launch + parts.work)
    cells = kernels.classes * len(PRECISIONS) + kernels.precisions
    shares = runs.total_by(parts.work, cells, len(CLASSES) * len(PRECISIONS)) / totals[:, None]
    max_shares = shares.max(axis=0).reshape(len(CLASSES), len(PRECISIONS))
    return Calibration(model, left_out, scaled, seconds, max_shares, float((runs.total(parts.launch) / totals).max()))


def families_of(models: Sequence[str]) -> list[str]:
    """Relatives predict each other too well, and their names begin alike: resnet18 and resnet50@int8.

    If that leaves too few families, each model is its own.
    """
    stems = [re.split(r"[^a-z]", model.lower().rpartition("/")[2], maxsplit=1)[0] or model for model in models]
    return stems if len(set(stems)) >= LEAST_MODELS else list(models)
