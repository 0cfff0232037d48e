"""Which models a report or a check covers, as rows and as SQL that a person can read and run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from graphstore.db.catalog import EVERY_MODEL, outdated_note, outdated_query
from graphstore.db.spelling import sql_text
from graphstore.errors import QueryError
from graphstore.store import Names, Store

Record = dict[str, Any]


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def records(store: Store, query: str) -> list[Record]:
    """Unlike `Store.sql`, this needs no Arrow, whose import takes longer than a whole report."""
    with store.stream(query) as result:
        return [dict(zip(result.columns, row)) for row in result.rows]


@dataclass(frozen=True)
class Selection:
    """The models asked for; with neither names nor tags, all. The baseline need not be among them."""

    names: Sequence[str]
    tags: Sequence[str]
    baseline: str | None
    # Only this many of them, those with the most FLOPs.
    costliest: int | None = None

    def where(self, with_baseline: bool = True) -> str:
        """A WHERE clause on a line of its own, for any table with a `model` column; empty for all models."""
        conditions = []
        if self.names:
            conditions.append(f"model IN ({_sql_texts(self.names)})")
        if self.tags:
            conditions.append(
                f"model IN (SELECT model FROM models WHERE list_has_all(tags, [{_sql_texts(self.tags)}]))"
            )
        if self.costliest:
            among = f" WHERE {' AND '.join(conditions)}" if conditions else ""
            ranked = f"SELECT model FROM model_summary{among} ORDER BY known_flops DESC, model LIMIT {self.costliest}"
            conditions = [f"model IN ({ranked})"]
        if not conditions:
            return ""
        is_covered = self.baseline in self.names and not self.tags and not self.costliest
        also = f" OR model = {sql_text(self.baseline)}" if with_baseline and self.baseline and not is_covered else ""
        return f"\nWHERE {' AND '.join(conditions)}{also}"

    def ordered(self, rows: list[Record]) -> list[Record]:
        """The baseline first, then the named models in the order given."""
        places = {name: place for place, name in enumerate(self.names)} | {self.baseline or "": -1}
        return sorted(rows, key=lambda row: places.get(row["model"], 0))


def select(store: Store, models: Names = EVERY_MODEL, tags: Names = (), baseline: str | None = None) -> Selection:
    """Raises for a name or tag that is not found, and if no model is left."""
    selection = Selection(listed(models), listed(tags), baseline)
    if not selection.names and models is not EVERY_MODEL:
        raise QueryError("the list of models is empty. Name some, or leave it out to choose all")
    found = records(store, f"SELECT count(*) AS models FROM models{selection.where(with_baseline=False)}")[0]["models"]
    if not found or found < len(selection.names):
        # It says which name or tag is wrong, and offers the nearest.
        store.summary(selection.names or EVERY_MODEL, tags=selection.tags)
    if not found:
        from graphstore.db import HOW_TO_BEGIN

        if not selection.tags:
            raise QueryError(f"there are no models in {store.path} yet. {HOW_TO_BEGIN}")
        among = "none of these models" if selection.names else "no model"
        tagged = " and ".join(map(repr, selection.tags))
        raise QueryError(f"{among} is tagged {tagged}. `graphstore list` shows the tags")
    if baseline is not None and not records(store, f"SELECT 1 FROM models WHERE model = {sql_text(baseline)}"):
        store.summary([baseline])
    return selection


def older_rules_notes(store: Store, selection: Selection) -> list[str]:
    names = [row["model"] for row in records(store, outdated_query(selection.where()))]
    return [outdated_note(names)] if names else []


def _sql_texts(texts: Iterable[str]) -> str:
    return ", ".join(map(sql_text, texts))
