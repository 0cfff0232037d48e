"""How well and how quickly a server's times and memory are predicted.

    python -m benchmarks.serving       writes the shipped constants again, and prints their errors
    python -m benchmarks serving size  gives the errors, the cache beside vLLM's logs, and the times

The runs are those of silicon_sample.csv in ai-dynamo/aiconfigurator (Apache-2.0), by NVIDIA.
"""

import csv
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.measuring import Row, graphstore
from benchmarks.prediction import MEASURED
from graphstore import Store
from graphstore.db.devices import shipped_devices
from graphstore.metrics import TOKEN_TIMES
from graphstore.pipeline.recost import deriver_of
from graphstore.prediction.accuracy import interval_ratio, median_error
from graphstore.prediction.batching import Constants, Load
from graphstore.prediction.decoder import Decoder
from graphstore.prediction.forecast import ANY_DEVICE, SHIPPED_SERVERS, Deployment
from graphstore.prediction.runtimes import SERVERS
from graphstore.prediction.server_fitting import ServerRuns, adjusted, fit_adjustments
from graphstore.rewrites import Recipe

_DEVICES = {"h100": "h100-sxm", "h200": "h200", "b200": "b200"}
_FIXED = 1e-3
# Standard deviations of each constant's logarithm before any run: for all, for one runtime, and for one device.
_SPREADS = Constants(
    step_us=(0.5, 0.3, _FIXED), request_us=(0.5, 0.3, _FIXED), launch_us=(0.4, 0.1, 0.05),
    attention_launch_us=(0.5, 0.1, 0.05), experts_launch_us=(0.5, 0.1, 0.05), host_launch_us=(0.5, 0.2, _FIXED),
    linear_peak_share=(0.15, 0.05, 0.05), experts_peak_share=(0.5, 0.05, 0.05), attention_peak_share=(0.4, 0.05, 0.05),
    experts_gain_power=(0.5, _FIXED, _FIXED), bandwidth_share=(0.2, 0.05, 0.05),
    experts_half_peak_width=(0.7, _FIXED, _FIXED), experts_half_bandwidth_width=(0.7, _FIXED, _FIXED),
    experts_bandwidth_share=(0.2, 0.05, 0.05), attention_bandwidth_share=(0.3, 0.05, 0.05), hop_us=(0.5, 0.1, 0.05),
    link_share=(0.4, 0.05, 0.05), front_end_ms=(_FIXED,) * 3, front_end_request_ms=(0.7, 0.5, _FIXED),
    crowding=(_FIXED,) * 3, stall_share=(0.1, 0.05, _FIXED),
)  # fmt: skip
# The runs of one setting share their errors, so all of them tell as much as about this many independent ones.
_INDEPENDENT_RUNS = 150
_HEADER = """\
# Written by `python -m benchmarks.serving`. `Constants` in batching.py says what each is.
# Fitted to NVIDIA's runs in silicon_sample.csv of ai-dynamo/aiconfigurator (Apache-2.0).
"""


def _store(folder: Path, *models: str) -> Store:
    store = Store(folder / "serving.duckdb")
    store.ingest([MEASURED / "configs" / f"{model}.json" for model in models], dims={"seq": 1})
    return store


def _rows() -> list[dict[str, str]]:
    with open(MEASURED / "serving.csv", newline="") as file:
        return list(csv.DictReader(file))


def _requests(folder: Path, rows: list[dict[str, str]]) -> list:
    store = _store(folder, *sorted({row["model"] for row in rows}))
    deriver = cache(lambda model: deriver_of(store.load(model)))

    @cache
    def decoder(model, weights, ranks, experts):
        kv = None if weights == "bf16" else "fp8"
        recipe = Recipe(True, int(ranks), int(experts), weights=weights, kv=kv, fuse=True).checked()
        return Decoder(partial(deriver(model).stages, recipe))

    def key(row):
        variant = (row[name] for name in ("weights", "tensor_parallel", "expert_parallel"))
        return row["model"], int(row["prompt"]), int(row["generate"]), *variant

    # In this order, the steps of one length share the work on their base.
    found = {k: decoder(k[0], *k[3:]).requests(*k[1:3]) for k in sorted(set(map(key, rows)))}
    return [found[key(row)] for row in rows]


class _Published:
    def __init__(self, rows: list[dict[str, str]], requests: list) -> None:
        devices = {device.name: device for device in shipped_devices()}
        loads = [
            Deployment(each, int(row["gpus"]), devices[_DEVICES[row["device"]]], SERVERS[row["runtime"]]).load(
                int(row["concurrency"])
            )
            for row, each in zip(rows, requests)
        ]
        measured = np.array([[float(row[metric]) for row in rows] for metric in TOKEN_TIMES])
        groups = np.array([_groups(row["runtime"], _DEVICES[row["device"]]) for row in rows]).T
        self.runs = ServerRuns(Load.stacked(loads), measured, groups)
        self.models = np.array([row["model"] for row in rows])
        self.left_out = np.empty_like(measured)
        for is_out in (self.models == model for model in set(self.models)):
            self.left_out[:, is_out] = self.runs.errors(Constants(), self.fit(~is_out))[:, is_out]

    def fit(self, is_used):
        spreads = [
            [shared, *[runtime] * len(SERVERS), *[device] * len(_DEVICES)] for shared, runtime, device in _SPREADS
        ]
        weights = np.where(is_used, _INDEPENDENT_RUNS / is_used.sum(), 0)
        return fit_adjustments(self.runs, Constants(), np.diag(np.ravel(spreads) ** 2), weights)

    def figures(self) -> Iterator[Row]:
        models = sorted(set(self.models))
        for metric, errors, target in zip(TOKEN_TIMES, self.left_out, (30, 12)):
            yield Row(
                f"Median error of {metric}, each model left out", 100 * median_error(errors), "target", target, "%"
            )
            for model in models:
                yield Row(f"... of {model}", 100 * median_error(errors[self.models == model]), "target", target, "%")
            # A model's interval comes from the errors of the others.
            ratios = {model: interval_ratio(errors[self.models != model]) for model in models}
            held = np.exp(np.abs(errors)) <= [ratios[model] for model in self.models]
            yield Row(f"Runs whose {metric} is in its interval", 100 * held.mean(), "stated", 80, "%")

    def shipped_text(self) -> str:
        adjustments, lines = self.fit(np.full(len(self.models), True)), [_HEADER, "[interval_ratios]"]
        lines += [f"{metric} = {interval_ratio(errors):.3f}" for metric, errors in zip(TOKEN_TIMES, self.left_out)]
        for runtime in SERVERS:
            for device in (*_DEVICES.values(), ANY_DEVICE):
                constants = adjusted(Constants(), adjustments @ _groups(runtime, device))
                lines += [f"\n[constants.{runtime}.{device}]"]
                lines += [f"{name} = {value:.3g}" for name, value in constants._asdict().items()]
        return "\n".join(lines) + "\n"


def _groups(runtime: str, device: str) -> np.ndarray:
    return np.array([True, *(runtime == name for name in SERVERS), *(device == d for d in _DEVICES.values())], float)


def errors(folder: Path) -> Iterator[Row]:
    yield from _Published(_rows(), _requests(folder, _rows())).figures()


def sizing(folder: Path) -> Iterator[Row]:
    store = _store(folder, "llama3_1_8b", "llama3_1_70b")
    for ranks, logged in ((1, 53.29), (2, 58.97)):  # vllm-project/vllm, pull request 10511
        store.derive("llama3_1_8b", f"tp{ranks}", serving=True, fuse=True, tensor_parallel=ranks)
        (row,) = store.fit(f"llama3_1_8b@tp{ranks}", device="h100-sxm").to_dicts()
        yield Row(f"Cache of Llama-3-8B on {ranks} H100", row["kv_cache_bytes"] / 2**30, "vLLM's log", logged, "GiB")
    targets = "--users 64 --prompt 4096 --generate 512 --first-token 1s --next-token 40ms".split()
    took = graphstore(store.path, "size", "llama3_1_70b", "--device", "h100-sxm,h200,b200", *targets)
    yield Row("`size` of Llama-3.1-70B over three devices", took.seconds, "target", 20)
    seconds = []
    for batches in ([1], [1], range(1, 102)):
        began = time.perf_counter()
        store.throughput("llama3_1_70b", device="b200", batch=batches)
        seconds.append(time.perf_counter() - began)
    yield Row("`throughput` of it: each further row", abs(seconds[2] - seconds[1]) / 100, "the first", seconds[1])


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        published = _Published(_rows(), _requests(Path(scratch), _rows()))
    SHIPPED_SERVERS.write_text(published.shipped_text(), "utf-8")
    print(*published.figures(), sep="\n")
