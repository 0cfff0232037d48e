"""The result that `vllm bench serve --save-result` writes, as rows of a table of results."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from graphstore.errors import GraphstoreError

_MARKS = frozenset(["model_id", "completed", "total_input_tokens", "total_output_tokens"])
_HEADINGS = ["model", "prompt", "generate", "batch", "first_token_ms", "next_token_ms"]
# Keys that `--metadata KEY=VALUE` may have added.
_METADATA = ["device", "runtime"]


def is_bench_result(headings: Sequence[str]) -> bool:
    return set(headings) >= _MARKS


def bench_lines(path: Path, lines: list[list[str]], model: str | None) -> list[list[str]]:
    """`lines` are the keys, then the values of each run."""
    given = [name for name in _METADATA if name in lines[0]]
    table = [_HEADINGS + given]
    for number, line in enumerate(lines[1:], 1):
        run = dict(zip(lines[0], line))
        try:
            figures = _figures(run)
        except (ValueError, OverflowError) as error:
            raise GraphstoreError(f"{path}, run {number}: {error}. Nothing was imported") from None
        table.append([model or run.get("model") or run.get("model_id", ""), *figures, *(run.get(k, "") for k in given)])
    return table


def _figures(run: Mapping[str, str]) -> list[str]:
    completed = _number(run, "completed")
    prompt, generate = (_number(run, f"total_{side}_tokens") / completed for side in ("input", "output"))
    first = _number(run, "mean_ttft_ms")
    further = _number(run, "mean_tpot_ms") if generate > 1 else 0
    in_flight = min(completed, _number(run, "max_concurrency")) if run.get("max_concurrency") else completed
    if math.isfinite(float(run.get("request_rate") or "inf")):
        # Requests came at a rate, so Little's law gives how many were in flight.
        seconds = (first + (generate - 1) * further) / 1000
        in_flight = min(in_flight, _number(run, "request_throughput") * seconds)
    sizes = (str(max(round(size), 1)) for size in (prompt, generate, in_flight))
    return [*sizes, repr(first), repr(further) if further else ""]


def _number(run: Mapping[str, str], key: str) -> float:
    if not run.get(key):
        raise ValueError(f"it has no {key}")
    if not 0 < (number := float(run[key])) < math.inf:
        raise ValueError(f"its {key} is {run[key]}, so the benchmark did not run")
    return number
