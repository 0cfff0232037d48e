"""Programs depend on every line of public_surface.txt. Lines may be added to it, and never changed or removed."""

import dataclasses
import inspect
import runpy
from pathlib import Path

import click

import graphstore
from graphstore.db.definitions import public_definitions, signature
from graphstore.db.statement import RowStream
from graphstore.ops.registry import Operand
from tests.support import ROOT

PINNED = Path(__file__).with_name("public_surface.txt")
# Programs only pass these on, or are handed them.
OPAQUE = {"Graph": (), "Op": ("attribute", "has_input", "has_output", "input", "output")}


def parameters_of(name, function):
    yield name
    for place, parameter in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        where = f"{place}:" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name} {where}{parameter.name}" + (
            "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        )


def python_surface():
    public = {name: getattr(graphstore, name) for name in graphstore.__all__}
    for name, value in (public | {"Op.input()": Operand, "Store.stream()": RowStream}).items():
        is_constructed = inspect.isfunction(value) or name in ("Store", "GraphBuilder", "Cost")
        yield from parameters_of(name, value) if is_constructed else [name]
        if inspect.isclass(value):
            fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            ours = [base for base in value.__mro__ if base.__module__.startswith("graphstore")]
            for member in OPAQUE.get(name, sorted(set(fields).union(*map(vars, ours)))):
                found = getattr(value, member, None)
                if not member.startswith("_"):
                    yield from (
                        parameters_of(f"{name}.{member}", found) if inspect.isfunction(found) else [f"{name}.{member}"]
                    )


def command_surface():
    for name, command, _ in runpy.run_path(str(ROOT / "docs/generate.py"))["every_command"]():
        for parameter in command.params:
            choices = getattr(parameter.type, "choices", [""])
            words = parameter.opts if isinstance(parameter, click.Option) else [parameter.name.upper()]
            yield from (f"graphstore {name} {word} {choice}".strip() for word in words for choice in choices)


def sql_surface(store):
    for name, kind, _, column, column_type, _ in store.schema():
        yield f"{kind} {name} {column or ''} {column_type or ''}".strip()
    for definition in public_definitions().values():
        arguments = signature(definition).partition("(")[2].rstrip(")").split(", ")
        yield from (f"macro {definition.name} {place}:{text}" for place, text in enumerate(arguments) if text)


def surface(store):
    return list(dict.fromkeys([*python_surface(), *command_surface(), *sql_surface(store)]))


def test_nothing_is_lost_and_nothing_is_added_by_accident(store):
    found, pinned = set(surface(store)), set(PINNED.read_text().splitlines())
    assert not pinned - found, "this breaks programs that were written against a release"
    assert not found - pinned, f"if these are meant to be public, add them to {PINNED.name}"
