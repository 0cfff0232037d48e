"""What a view's URL says, and blocks as the browser takes them."""

import re
from collections.abc import Collection, Mapping

from graphstore.errors import GraphstoreError
from graphstore.report.html.blocks import Block, Cell, Table
from graphstore.report.selection import Record

NUMBER = re.compile(r"-?([0-9]{1,38}\.?[0-9]{0,38}|\.[0-9]{1,38})(e[+-]?[0-9]{1,2})?")


class State:
    """A person can edit a URL, so each value is checked where it is read."""

    def __init__(self, values: Mapping[str, list[str]]) -> None:
        self._values = values

    def texts(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def text(self, name: str) -> str:
        return next(iter(self.texts(name)), "")

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        if (chosen := self.text(name) or default) not in choices:
            raise GraphstoreError(f"{chosen!r} is no choice for {name}. Choose from: {', '.join(choices)}")
        return chosen

    def number(self, name: str) -> int | None:
        return whole_number(name, self.text(name)) if self.text(name) else None

    def amount(self, name: str) -> float | None:
        return real_number(name, self.text(name)) if self.text(name) else None

    def dims(self) -> dict[str, int]:
        pairs = (text.rpartition("=") for text in self.texts("dim"))
        return {name: whole_number(name, size) for name, _, size in pairs}


def whole_number(name: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text):
        raise GraphstoreError(f"{name} must be a whole number of at most 19 digits, not {text!r}")
    return int(text)


def real_number(name: str, text: str) -> float:
    if not NUMBER.fullmatch(text):
        raise GraphstoreError(f"{name} must be a number, not {text!r}")
    return float(text)


def cell_json(cell: Cell) -> Record:
    """The exact value is text, since JavaScript's numbers stop at 2^53."""
    exact = None if cell.value is None else ("at least " if cell.is_bound else "") + f"{cell.value:,}"
    return {name: value for name, value in (cell._asdict() | {"value": exact}).items() if value}


def table_json(table: Table) -> Record:
    rows, footer = ([list(map(cell_json, row)) for row in part] for part in (table.rows, table.footer))
    return table._asdict() | {"rows": rows, "footer": footer}


def block_json(block: Block) -> Record:
    return vars(block) | {"table": block.table and table_json(block.table)}
