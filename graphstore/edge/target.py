"""A target: the operators that an accelerator takes, with their types and limits, from a TOML file."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from graphstore.edge.facts import ATTRIBUTES, OPERAND_FACTS
from graphstore.errors import GraphstoreError, did_you_mean
from graphstore.ir.dtypes import parse_dtype
from graphstore.limits import MAX_TARGET_BYTES
from graphstore.ops.registry import RULES
from graphstore.ops.signatures import operators_named

# Where the kernels run that a target does not take.
CPU = "cpu"
_SHIPPED = Path(__file__).with_name("targets")
_SUBJECT = re.compile(r"(\w+)(?:\[(-?\d{1,2})\])?", re.ASCII)
_KINDS = ("max", "min", "one_of")


class Limit(NamedTuple):
    kind: str
    # As the file has it, such as `kernel_shape[0]`.
    subject: str
    fact: str
    # The member of a list that it is about. Without one, `max` and `min` are about every member.
    place: int | None
    bound: Any

    def breach(self, facts: Mapping[str, Any]) -> str | None:
        value = facts.get(self.fact)
        if self.place is not None:
            is_there = isinstance(value, list) and -len(value) <= self.place < len(value)
            value = facts[self.fact][self.place] if is_there else None
        if value is None:
            return f"{self.subject} is not known"
        if self.kind == "one_of":
            choices = " or ".join(map(_shown, self.bound))
            return None if value in self.bound else f"{self.subject} is {_shown(value)}, not {choices}"
        members = value if isinstance(value, list) else [value]
        if not all(isinstance(member, int | float) for member in members):
            return f"{self.subject} is {_shown(value)}, which is no number"
        if self.kind == "max":
            return f"{self.subject} is {value}, over {self.bound}" if any(m > self.bound for m in members) else None
        return f"{self.subject} is {value}, under {self.bound}" if any(m < self.bound for m in members) else None


def _shown(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class Entry(NamedTuple):
    """One way in which the target takes some operators."""

    operators: frozenset[str]
    # Of the activations that go in and out; empty for any.
    dtypes: tuple[str, ...]
    limits: list[Limit]
    # One of these must hold too.
    either: list[list[Limit]]

    def refusal(self, dtypes: list[str | None], facts: Mapping[str, Any]) -> str | None:
        if self.dtypes and (others := [dtype for dtype in dtypes if dtype not in self.dtypes]):
            return f"it works on {others[0] or 'an unknown type'}, not {' or '.join(self.dtypes)}"
        if breach := _first_breach(self.limits, facts):
            return breach
        breaches = [_first_breach(limits, facts) for limits in self.either]
        return "; and ".join(dict.fromkeys(filter(None, breaches))) if breaches and all(breaches) else None


def _first_breach(limits: list[Limit], facts: Mapping[str, Any]) -> str | None:
    return next(filter(None, (limit.breach(facts) for limit in limits)), None)


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    entries: list[Entry]
    # The custom operators that its compiler leaves for it to run.
    compiled: tuple[str, ...]


def load_target(target: str | os.PathLike[str]) -> Target:
    """`target` is the name of one that is shipped, or a file's path."""
    shipped = {path.stem: path for path in _SHIPPED.glob("*.toml")}
    path = shipped.get(os.fspath(target)) or Path(target).expanduser()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TARGET_BYTES + 1)
    except OSError as error:
        hint = f"Give a TOML file, or one of: {', '.join(sorted(shipped))}"
        raise GraphstoreError(f"cannot read the target {os.fspath(target)!r}: {error.strerror}. {hint}") from None
    try:
        if len(data) > MAX_TARGET_BYTES:
            raise GraphstoreError(f"it has more than {MAX_TARGET_BYTES:,} bytes, the limit")
        return _target(tomllib.loads(data.decode("utf-8-sig")), path.stem)
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text. Save it as that"
    except RecursionError:
        problem = "its lists are nested too deeply"
    except (ValueError, GraphstoreError) as error:
        problem = str(error)
    raise GraphstoreError(f"the target {str(path)!r} cannot be used: {problem}")


def _target(document: dict[str, Any], default_name: str) -> Target:
    _allow_only(document, ("name", "source", "dtypes", "compiled", "operator"), "a key of a target")
    dtypes, entries = _dtypes(document, ()), []
    for number, table in enumerate(_list_of(document, "operator", dict), start=1):
        try:
            entries.append(_entry(table, dtypes))
        except GraphstoreError as error:
            raise GraphstoreError(f"in [[operator]] number {number}, {error}") from None
    if not entries:
        raise GraphstoreError('it takes no operator. Add [[operator]], and under it names = ["Conv"]')
    if (name := str(document.get("name") or default_name)) == CPU:
        raise GraphstoreError(f'{CPU!r} stands for what a target leaves. Call it something else, as in name = "npu"')
    return Target(name, entries, tuple(_list_of(document, "compiled", str)))


def _entry(table: dict[str, Any], dtypes: tuple[str, ...]) -> Entry:
    _allow_only(table, ("names", "dtypes", "either", *_KINDS), "a key of an operator")
    if not (names := _list_of(table, "names", str)):
        raise GraphstoreError("names is missing")
    either = _list_of(table, "either", dict)
    for choice in either:
        _allow_only(choice, _KINDS, "a kind of limit")
    operators = frozenset(operator for name in names for operator in _operators(name))
    return Entry(operators, _dtypes(table, dtypes), list(_limits(table)), [list(_limits(each)) for each in either])


def _operators(name: str) -> list[str]:
    """A name with a domain may be that of a custom operator, which has no rule."""
    found = operators_named(name) or ([name] if "::" in name else [])
    if not found:
        known = {operator.rpartition("::")[2] for operator in RULES}
        raise GraphstoreError(f"no format has an operator {name!r}.{did_you_mean(name, known)}")
    return found


def _dtypes(table: dict[str, Any], default: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(parse_dtype, _list_of(table, "dtypes", str))) or default


def _limits(table: dict[str, Any]) -> Iterator[Limit]:
    for kind in _KINDS:
        if not isinstance(bounds := table.get(kind, {}), dict):
            raise GraphstoreError(f"{kind} must be a table, such as {{ strides = 3 }}")
        for subject, bound in bounds.items():
            match = _SUBJECT.fullmatch(subject)
            _allow_only([match[1] if match else subject], ATTRIBUTES + OPERAND_FACTS, "something that can be limited")
            if not isinstance(bound, list if kind == "one_of" else int | float) or bound != bound:
                raise GraphstoreError(f"{kind}.{subject} must be {'a list' if kind == 'one_of' else 'a number'}")
            if match:
                yield Limit(kind, subject, match[1], int(match[2]) if match[2] else None, bound)


def _list_of(table: dict[str, Any], key: str, kind: type) -> list[Any]:
    members = table.get(key, [])
    if not isinstance(members, list) or not all(isinstance(member, kind) for member in members):
        raise GraphstoreError(f"{key} must be a list of {'tables' if kind is dict else 'names in quotes'}")
    return members


def _allow_only(keys: Any, known: Any, what: str) -> None:
    for key in keys:
        if key not in known:
            hint = did_you_mean(key, known) or f" Choose from: {', '.join(known)}"
            raise GraphstoreError(f"{key!r} is not {what}.{hint}")
