"""Searches devices, precisions and layouts for those that serve some users in time. Nothing is stored."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import pyarrow as pa

from graphstore.analysis.results import Sizes
from graphstore.db.connection import Database
from graphstore.db.devices import Device
from graphstore.db.result import COUNT, FLAG, TEXT, Result, result_of
from graphstore.db.rows import StoredModel
from graphstore.errors import GraphstoreError, ModelError
from graphstore.ir.dtypes import DTYPES
from graphstore.limits import MAX_RECIPE_COUNT
from graphstore.pipeline.calibrate_servers import calibration_of
from graphstore.pipeline.recost import deriver_of
from graphstore.pipeline.serving import (
    NO_BASE,
    NO_DECODER,
    capacity_of,
    devices_named,
    is_decoder,
    recipe_of,
    require_counts,
    results_of,
    sentences,
)
from graphstore.pipeline.throughput import INTERVALS
from graphstore.pipeline.workers import TaskResult, Workers, guarded_task
from graphstore.prediction.decoder import Decoder
from graphstore.prediction.forecast import Deployment, ServerCalibration
from graphstore.prediction.runtimes import Server, server_named
from graphstore.rewrites import Deriver, Recipe

_LAYOUT = ("tensor_parallel", "expert_parallel", "pipeline_parallel")
_RATES = ("tokens_per_second", "tokens_per_second_per_user", "tokens_per_second_per_card")
_MEMORY = ("weight_bytes", "kv_cache_bytes", "activation_bytes", "overhead_bytes", "capacity_bytes", "cache_tokens")
_COLUMNS = {
    **dict.fromkeys(["model", "device"], TEXT),
    **dict.fromkeys(["cards", "replicas", *_LAYOUT], pa.int64()),
    **dict.fromkeys(["weights", "kv"], TEXT),
    "batch": pa.int64(),
    "meets_targets": FLAG,
    "shortfall": TEXT,
    **dict.fromkeys(["first_token_ms", "next_token_ms", *INTERVALS, *_RATES], pa.float64()),
    **dict.fromkeys(_MEMORY, COUNT),
    "price": pa.float64(),
    **dict.fromkeys(["derive_flags", "note"], TEXT),
}
# One replica's rates, from one user to all that it holds.
_CURVE = {"curve": pa.list_(pa.struct({"batch": pa.int64(), **dict.fromkeys(_RATES[1:], pa.float64())}))}
_MAX_CURVE_BATCH = 1024
# Tensor parallelism stays within a node, where the links are fast.
_RANKS = (1, 2, 4, 8)
_STAGES = (1, 2, 4, 8, 16)
_SHORT_NAMES = {"float8e4m3fn": "fp8", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
# The precisions that are tried unasked, each with its bits and the type that a device must compute in.
_QUANTISED = {"fp8": (8, "float8e4m3fn"), "nvfp4": (4, "float4e2m1")}
_MISSES_FOR_EACH_DEVICE = 2


class Targets(NamedTuple):
    users: int
    prompt: int
    generate: int
    first_token_ms: float | None
    next_token_ms: float | None
    max_cards: int


class Choices(NamedTuple):
    devices: Sequence[str]
    runtime: str | None
    weights: Sequence[str]
    kv: Sequence[str]
    prices: Mapping[str, float]


class _Card(NamedTuple):
    device: Device
    calibration: ServerCalibration
    price: float | None


def size_deployment(database: Database, model_id: int, targets: Targets, choices: Choices, every: bool) -> Result:
    _check(targets)
    server = server_named(choices.runtime)
    with database.reading():
        cards = _cards(database, choices, server)
    task = partial(_search, targets=targets, choices=choices, cards=cards, server=server)
    ((model, result),) = results_of(database, [model_id], task, Workers(1))
    rows = sorted(({"model": model} | row for row in result.points), key=_rank)
    rows, columns = (rows, _COLUMNS | _CURVE) if every else (best_rows(rows), _COLUMNS)
    return result_of([list(map(row.get, columns)) for row in rows], **columns)


def _check(targets: Targets) -> None:
    require_counts(users=targets.users, prompt=targets.prompt, generate=targets.generate, max_cards=targets.max_cards)
    if targets.max_cards > MAX_RECIPE_COUNT:
        raise GraphstoreError(f"--max-cards can be at most {MAX_RECIPE_COUNT:,}")
    if not all(time is None or 0 < time < math.inf for time in (targets.first_token_ms, targets.next_token_ms)):
        raise GraphstoreError("a target must be a time above 0")


def _cards(database: Database, choices: Choices, server: Server) -> list[_Card]:
    devices = devices_named(database, choices.devices)
    if not devices:
        raise GraphstoreError("give a --device")
    prices = {
        device.name: price for name, price in choices.prices.items() for device in devices_named(database, [name])
    }
    if not all(0 <= price < math.inf for price in prices.values()):
        raise GraphstoreError("a price must be a number, 0 or more")
    for device in devices:
        capacity_of(device)
        if prices and device.name not in prices:
            raise GraphstoreError(
                f"{device.name} has no price to compare with the others. Give --price {device.name}=..."
            )
    return [_Card(d, calibration_of(database, d.name, server.name), prices.get(d.name)) for d in devices]


def _rank(row: dict[str, Any]) -> tuple[Any, ...]:
    return row["miss"], row["price"] or 0, row["cards"], -row["tokens_per_second"]


def best_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of all in their order: those that meet the targets, or else each device's nearest."""
    if met := [row for row in rows if row["meets_targets"]]:
        return met
    seen, nearest = Counter[str](), []
    for row in rows:
        seen[row["device"]] += 1
        if seen[row["device"]] <= _MISSES_FOR_EACH_DEVICE:
            nearest.append(row)
    return nearest


def _search(stored: StoredModel, targets: Targets, choices: Choices, cards: list[_Card], server: Server) -> TaskResult:
    with guarded_task() as result:
        graph = stored.to_graph()
        if graph.recipe and graph.base is None:
            raise ModelError(NO_BASE)
        if not is_decoder(graph):
            raise ModelError(f"it is no decoder to serve: it {NO_DECODER}, or it trains. For training, give --train")
        own = replace(recipe_of(graph), serving=True, fuse=True)
        search = _Search(deriver_of(graph), targets, server)
        for recipe, able in search.precisions(own, choices, cards):
            result.points += search.rows(recipe, able)
        if not result.points:
            raise ModelError(f"no layout can run: {sentences(search.refusals[:1])}")
        for row in result.points if graph.base_model else ():
            row["model"] = graph.base_model
    return result


class _Search:
    def __init__(self, deriver: Deriver, targets: Targets, server: Server) -> None:
        self._deriver, self._targets, self._server = deriver, targets, server
        base = deriver.base_at(Sizes({"batch": 1, "seq": 1, "past": 0}))
        self._has_experts = bool(base.structure.nodes_that(lambda rule: rule.weights.active_share))
        specs, weights = base.shapes.specs, Counter[str]()
        for spec, role in zip(specs, base.costs.roles):
            if role == "weight" and spec.dtype:
                weights[spec.dtype] += spec.bytes or 0
        self._own_weights = max(weights, key=weights.__getitem__, default="float32")
        self._own_cache = min((specs[t].dtype or "" for t in base.costs.cache), default="")
        self.refusals: list[str] = []

    def precisions(self, own: Recipe, choices: Choices, cards: list[_Card]) -> Iterator[tuple[Recipe, list[_Card]]]:
        """Each with the cards to try it on. Unasked: as it is, and each narrower type that a card computes in."""
        kinds: dict[str | None, list[_Card]] = dict.fromkeys(choices.weights, cards) or {own.weights: cards}
        stored = DTYPES[self._own_weights]
        for name, (bits, dtype) in () if choices.weights or own.weights else _QUANTISED.items():
            able = [card for card in cards if _computes_in(card.device, dtype)]
            if able and 2 * bits * stored.block_elements <= (stored.block_bits or 0):
                kinds[name] = able
        for weights, able in kinds.items():
            is_unasked = weights in _QUANTISED and not choices.weights and not own.kv
            caches: list[str | None] = [*choices.kv] or ["fp8" if is_unasked else own.kv]
            yield from ((replace(own, weights=weights, kv=kv).checked(), able) for kv in caches)

    def rows(self, precision: Recipe, cards: list[_Card]) -> Iterator[dict[str, Any]]:
        """A pipeline makes no token faster, so a longer one is tried only where memory is short and it could win."""
        splits = [(ranks, experts) for ranks in _RANKS for experts in ([1, ranks] if self._has_experts else [1])]
        short, weight_bytes = dict.fromkeys(splits, cards), dict.fromkeys(splits, 0)
        fewest = {card.device.name: self._targets.max_cards for card in cards}
        for stages, split in product(_STAGES, short):
            recipe = _laid_out(precision, *split, stages)
            able = [card for card in short[split] if weight_bytes[split] < stages * capacity_of(card.device)]
            short[split] = [card for card in short[split] if card not in able]
            if stages > 1:
                able = [card for card in able if recipe.cards <= fewest[card.device.name]]
            if not able or recipe.cards > self._targets.max_cards:
                continue
            for card, deployment in self._deployments(recipe, able):
                yield (row := self._row(recipe, card, deployment))
                weight_bytes[split] = weight_bytes[split] or deployment.memory.weight_bytes
                if row["meets_targets"]:
                    fewest[card.device.name] = min(fewest[card.device.name], row["cards"])
                if self._lacks_memory(card, deployment):
                    short[split].append(card)

    def _lacks_memory(self, card: _Card, deployment: Deployment) -> bool:
        """Whether it would serve more users in time if it could hold them."""
        held = deployment.held
        if not held:
            return True
        (times,) = deployment.time_columns(card.calibration, [held])
        return held < self._targets.users and _verdict(times | {"fits": True}, self._targets)["meets_targets"]

    def _deployments(self, recipe: Recipe, cards: list[_Card]) -> list[tuple[_Card, Deployment]]:
        try:
            requests = Decoder(partial(self._deriver.stages, recipe)).requests(
                self._targets.prompt, self._targets.generate
            )
        except ModelError as error:
            self.refusals.append(str(error))
            return []
        # vLLM pads MXFP4 experts, but no other blocks.
        is_padded = (recipe.weights or self._own_weights) == "mxfp4"
        for text in requests.assumptions:
            if ("vLLM refuses" in text and not is_padded) or "-parallel does not apply" in text:
                self.refusals.append(text)
                return []
        deployments = [(card, Deployment(requests, recipe.cards, card.device, self._server)) for card in cards]
        self.refusals += [d.caveats(card.calibration)[0] for card, d in deployments if d.missing_rates]
        return [(card, deployment) for card, deployment in deployments if not deployment.missing_rates]

    def _row(self, recipe: Recipe, card: _Card, deployment: Deployment) -> dict[str, Any]:
        """With the fewest replicas that meet the targets, or else come nearest."""
        users, replicas_for = self._targets.users, dict[int, int]()
        for replicas in range(1, min(self._targets.max_cards // recipe.cards, users) + 1):
            replicas_for.setdefault(-(-users // replicas), replicas)
        rows = []
        for batch, times in zip(replicas_for, deployment.time_columns(card.calibration, list(replicas_for))):
            row = times | deployment.memory_columns(batch) | {"batch": batch, "replicas": replicas_for[batch]}
            rows.append(row | _verdict(row, self._targets))
        row = min(rows, key=lambda row: row["miss"])
        cards, rate = row["replicas"] * recipe.cards, row["tokens_per_second"] * users / row["batch"]
        weights, kv = recipe.weights or self._own_weights, recipe.kv or self._own_cache
        return row | {
            **{name: getattr(recipe, name) or 1 for name in _LAYOUT},
            "device": card.device.name,
            "cards": cards,
            "weights": _SHORT_NAMES.get(weights, weights),
            "kv": _SHORT_NAMES.get(kv, kv),
            "tokens_per_second": rate,
            "tokens_per_second_per_user": 1000 / row["next_token_ms"],
            "tokens_per_second_per_card": rate / cards,
            "price": None if card.price is None else card.price * cards,
            "curve": _curve(deployment, card.calibration),
            "derive_flags": recipe.text.replace("float8e4m3fn", "fp8"),
            "note": sentences([*deployment.caveats(card.calibration), *deployment.requests.assumptions]),
        }


def _curve(deployment: Deployment, calibration: ServerCalibration) -> list[tuple[int, float, float]]:
    most = min(deployment.held or 0, _MAX_CURVE_BATCH)
    batches = sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})
    return [
        (batch, 1000 / times["next_token_ms"], times["tokens_per_second"] / deployment.cards)
        for batch, times in zip(batches, deployment.time_columns(calibration, batches))
    ]


def _laid_out(recipe: Recipe, *counts: int) -> Recipe:
    ranks, experts, stages = (count if count > 1 else None for count in counts)
    return replace(recipe, tensor_parallel=ranks, expert_parallel=experts, pipeline_parallel=stages)


def _computes_in(device: Device, dtype: str) -> bool:
    """FP8 weights are served on any card, unpacked if need be. FP4 is worth its error only with units for it."""
    return dtype.startswith("float8") or dtype in device.peak_flops_per_second


def _verdict(row: dict[str, Any], targets: Targets) -> dict[str, Any]:
    """`miss` orders the rows: 0 where all is met, and what does not fit comes last."""
    if not row["fits"]:
        needed = row["footprint_bytes"] + row["overhead_bytes"]
        text = f"memory: each card needs {(needed - row['capacity_bytes']) / 2**30:,.1f} GiB more"
        return {"meets_targets": False, "shortfall": text, "miss": (1, needed / row["capacity_bytes"])}
    misses = {}
    for name, target in (("first", targets.first_token_ms), ("next", targets.next_token_ms)):
        if target is not None and (time := row[f"{name}_token_ms"]) > target:
            misses[f"{name} token: {time:,.1f} ms is {time / target - 1:.0%} over {target:g} ms"] = time / target
    worst = max(misses.values(), default=0)
    return {"meets_targets": not misses, "shortfall": "; ".join(misses) or None, "miss": (0, worst)}
