"""The answers of the Deploy screen: what there is to choose from, and the layouts that `size` finds."""

import multiprocessing
import shlex
import signal
from pathlib import Path
from typing import Any

from graphstore.errors import GraphstoreError
from graphstore.explorer.reader import Reader
from graphstore.explorer.state import State, block_json, real_number
from graphstore.prediction.runtimes import SERVERS
from graphstore.report.format import bytes_text, time_text
from graphstore.report.html.blocks import Block, chart_text, counted, hover
from graphstore.report.selection import Record, records
from graphstore.store import Store

_POLL_SECONDS = 0.1
_DECODERS = "SELECT model FROM model_summary WHERE 'past' IN standard_dims AND trainable_params IS NULL ORDER BY model"
_CARDS = "SELECT device FROM devices WHERE capacity_bytes NOT NULL GROUP BY device ORDER BY min(is_shipped), device"
_COUNTS = {"users": "--users", "prompt": "--prompt", "generate": "--generate", "max_cards": "--max-cards"}
_TARGETS = {"first_token_ms": "--first-token", "next_token_ms": "--next-token"}
_PARTS = {
    "weight_bytes": "weights", "kv_cache_bytes": "KV cache", "activation_bytes": "activations",
    "overhead_bytes": "runtime",
}  # fmt: skip
_SPLITS = {"tensor_parallel": "tp", "expert_parallel": "ep", "pipeline_parallel": "pp"}


def choices(store: Reader, state: State) -> Record:
    about = {"first_steps": [store.source.command("demo"), store.source.command("ingest", "config.json")]}
    if not store.path.exists():
        return about | {"models": []}
    with store.snapshot():
        models, cards = ([next(iter(row.values())) for row in records(store, query)] for query in (_DECODERS, _CARDS))
    return about | {"models": models, "devices": cards, "runtimes": list(SERVERS)}


def _settings(state: State) -> dict[str, Any]:
    """The arguments of `Store.size` that the URL gives."""
    devices = state.texts("device")
    prices = {device: text for device in devices if (text := state.text(f"price:{device}"))}
    settings = {
        "device": devices,
        **{name: state.number(name) for name in _COUNTS},
        **{name: state.amount(name) for name in _TARGETS},
        "runtime": state.text("runtime") or None,
        **{name: state.text(name).replace(",", " ").split() for name in ("weights", "kv")},
        "price": {device: real_number("a price", text) for device, text in prices.items()},
    }
    return {name: value for name, value in settings.items() if value not in (None, [], {})}


def _flags(settings: dict[str, Any]) -> list[str]:
    flags = {flag: str(settings[name]) for name, flag in _COUNTS.items() if name in settings}
    flags |= {flag: f"{settings[name]:.12g}ms" for name, flag in _TARGETS.items() if name in settings}
    flags |= {f"--{name}": ",".join(settings[name]) for name in ("device", "weights", "kv") if name in settings}
    flags |= {"--runtime": settings["runtime"]} if "runtime" in settings else {}
    prices = [("--price", f"{device}={amount:.12g}") for device, amount in settings.get("price", {}).items()]
    return [word for pair in [*flags.items(), *prices] for word in pair]


def _size(path: Path, model: str, settings: dict[str, Any]) -> list[Record] | str:
    """The rows, or the text of an error."""
    try:
        return Store(path).size(model, every=True, jobs=1, **settings).to_dicts()
    except GraphstoreError as error:
        return str(error)


def _sized(store: Reader, model: str, settings: dict[str, Any]) -> list[Record]:
    """In a process of its own, which can be ended at once and holds up no other request."""
    with multiprocessing.get_context("spawn").Pool(1, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        result = pool.apply_async(_size, (store.path, model, settings))
        while not result.ready():
            if store.cancelled.is_abandoned():
                raise GraphstoreError("the search was stopped")
            result.wait(_POLL_SECONDS)
        if isinstance(rows := result.get(), str):
            raise GraphstoreError(rows)
        return rows


def layouts(store: Reader, state: State) -> Record:
    model, settings = state.text("model"), _settings(state)
    if "device" not in settings:
        raise GraphstoreError("tick at least one kind of card")
    command = store.source.command("size", model, *_flags(settings))
    rows = store.source.kept(command, lambda: _sized(store, model, settings))
    return {
        "command": command,
        "chart": block_json(_speed_against_cost(rows)),
        "layouts": [_layout(store, row) for row in rows],
    }


def _title(row: Record) -> str:
    return f"{row['cards']} × {row['device']}, {row['weights']} weights, {row['kv']} cache"


def _predicted(row: Record, token: str) -> str:
    middle, low, high = (time_text(row[f"{token}_token{end}_ms"] * 1000) for end in ("", "_low", "_high"))
    return f"~{middle} ({low} to {high})"


def _fits(row: Record) -> bool:
    return not (row["shortfall"] or "").startswith("memory")


def _layout(store: Reader, row: Record) -> Record:
    splits = [name for name in _SPLITS if row[name] > 1]
    words = [f"{name.replace('_', '-')} {row[name]}" for name in splits]
    variant = "-".join([row["weights"], f"kv{row['kv']}", *(f"{_SPLITS[name]}{row[name]}" for name in splits)])
    facts = {} if row["price"] is None else {"price": f"{row['price']:g}"}
    # A layout that does not fit has no speed.
    if _fits(row):
        facts |= {f"{token} token": _predicted(row, token) for token in ("first", "next")}
        facts["tokens a second for each card"] = f"~{row['tokens_per_second_per_card']:,.0f}"
    used = sum(row[name] for name in _PARTS)
    room = max(used, row["capacity_bytes"])
    return {
        "title": _title(row),
        "detail": ", ".join([f"{counted(row['replicas'], 'replica')} of {counted(row['batch'], 'user')}", *words]),
        "meets_targets": row["meets_targets"],
        "shortfall": row["shortfall"],
        "facts": facts,
        "parts": [
            {"label": label, "text": bytes_text(row[name]), "share": row[name] / room} for name, label in _PARTS.items()
        ],
        "memory": f"Each card needs {bytes_text(used)} of its {bytes_text(row['capacity_bytes'])}",
        "note": row["note"],
        "command": store.source.command("derive", row["model"], "--as", variant, *shlex.split(row["derive_flags"])),
    }


def _speed_against_cost(rows: list[Record]) -> Block:
    cost, traces = "cards" if rows[0]["price"] is None else "price", []
    running = [(place, row) for place, row in enumerate(rows, 1) if _fits(row)]
    for device in dict.fromkeys(row["device"] for _, row in running):
        own = [(place, row) for place, row in running if row["device"] == device]
        traces.append({
            "type": "scatter", "mode": "markers", "name": chart_text(device), "hoverinfo": "text",
            "x": [row[cost] for _, row in own], "y": [row["tokens_per_second_per_user"] for _, row in own],
            "meta": {"layouts": [place for place, _ in own]},
            "marker": {"size": 10, "symbol": ["circle" if row["meets_targets"] else "circle-open" for _, row in own]},
            "hovertext": [
                hover(f"#{place}: {_title(row)}", _predicted(row, "next"), row["shortfall"] or "meets the targets")
                for place, row in own
            ],
        })  # fmt: skip
    titles = {"xaxis": cost, "yaxis": "tokens a second for each user"}
    layout = {axis: {"title": {"text": text}, "rangemode": "tozero"} for axis, text in titles.items()}
    note = "Predicted. A filled point meets the targets."
    if too_large := len(rows) - len(running):
        note += f" Not shown, since they do not fit in memory: {counted(too_large, 'layout')}."
    figures = {"": {"data": traces, "layout": layout | {"showlegend": True}}} if traces else {}
    return Block("Speed against cost", "", note, figures)
