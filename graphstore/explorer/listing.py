"""The models that a search finds, with what was measured and predicted for them, as SQL."""

import json

from graphstore.db.spelling import sql_text
from graphstore.errors import GraphstoreError
from graphstore.explorer.reader import Reader
from graphstore.explorer.runs import KnownRun, known_runs, predictions, predictions_sql, run_named
from graphstore.explorer.state import NUMBER, State
from graphstore.metrics import TOTALS
from graphstore.report.html.filtering import KINDS, NUMERIC_TOTALS
from graphstore.report.selection import Record, records

PREDICTED = "predicted_ms"
NO_RUN = "none"
# Past this many models, predictions take long enough that they wait until a device is chosen.
_MAX_PREDICTED_UNASKED = 1000
_RELATIONS = ("<", "<=", "=", "!=", ">=", ">")
_KEPT_PREDICTIONS = "SELECT unnest($models::VARCHAR[]) AS model, unnest($times::DOUBLE[]) AS predicted_ms"


class Listing:
    """Its queries read `zoo`: `model_summary` with a column for each metric of one run."""

    def __init__(self, file: Reader, state: State) -> None:
        self._file, self.runs = file, known_runs(file)
        self.total: int = records(file, "SELECT count(*) AS models FROM models")[0]["models"]
        measured = [name for name, known in self.runs.items() if known.is_measured]
        self.run_name = state.text("run") or (
            measured[0] if measured and self.total <= _MAX_PREDICTED_UNASKED else NO_RUN
        )
        self.run: KnownRun | None = None if self.run_name == NO_RUN else run_named(self.run_name, self.runs)
        self._measured = self.run.rows_of("model_metrics") if self.run else "FROM model_metrics() WHERE device IS NULL"
        self.metrics = file.source.kept(self._measured, self._metric_names)
        self._predicted = self.run if self.run and self.run.is_calibrated else None
        # The column of `zoo` for each name. A metric may be called anything, even `model`.
        self.columns = {name: f"metric_{place}" for place, name in enumerate(self.metrics)}
        if self._predicted:
            self.columns[PREDICTED] = PREDICTED
        terms = list(map(self._condition, state.texts("term")))
        self.condition = " AND ".join(terms) or "true"
        self.is_filtered = bool(terms)

    def _metric_names(self) -> list[str]:
        if not records(self._file, "SELECT 1 FROM measurements LIMIT 1"):
            return []
        found = records(self._file, f"SELECT DISTINCT metric {self._measured} ORDER BY metric")
        return [row["metric"] for row in found]

    def predictions(self) -> dict[str, Record]:
        return predictions(self._file, self._predicted) if self._predicted else {}

    def sql(self, query: str) -> str:
        """As a person would run it. `query` may begin with further common tables."""
        return self._with_zoo(query, predictions_sql(self._predicted) if self._predicted else "")

    def records(self, query: str) -> list[Record]:
        """The same, from the predictions that are kept."""
        if not self._predicted:
            return records(self._file, self.sql(query))
        kept = self.predictions()
        parameters = {"models": list(kept), "times": [row[PREDICTED] for row in kept.values()]}
        with self._file.stream(self._with_zoo(query, _KEPT_PREDICTIONS), parameters) as result:
            return [dict(zip(result.columns, row)) for row in result.rows]

    def _with_zoo(self, query: str, predicted: str) -> str:
        tables = {"predicted": predicted} if predicted else {}
        if self.metrics:
            values = ",\n    ".join(
                f"min(value) FILTER (metric = {sql_text(name)}) AS metric_{place}"
                for place, name in enumerate(self.metrics)
            )
            tables["measured"] = f"SELECT model, {values}\n  {self._measured} GROUP BY model"
        tables["zoo"] = "FROM model_summary" + "".join(f" LEFT JOIN {name} USING (model)" for name in tables)
        common = ",\n".join(f"{name} AS NOT MATERIALIZED (\n  {body})" for name, body in tables.items())
        return f"WITH {common}" + (f",\n{query.removeprefix('WITH ')}" if query.startswith("WITH ") else f"\n{query}")

    def _condition(self, text: str) -> str:
        """A term of filter.js. It is NULL for a model whose value is unknown."""
        try:
            term = json.loads(text)
        except ValueError:
            term = None
        match term:
            case {"kind": "text", "name": str(word)}:
                return f"contains(lower(concat_ws(' ', model, array_to_string(tags, ' '))), lower({sql_text(word)}))"
            case {"kind": "tag", "name": str(tag)}:
                return f"list_contains(tags, {sql_text(tag)})"
            case {"kind": "is", "name": str(kind)} if kind in KINDS:
                return KINDS[kind]
            case {"kind": str(kind), "name": str(name), "relation": str(relation), "amount": str(amount)} if (
                relation in _RELATIONS and NUMBER.fullmatch(amount)
            ):
                return self._comparison(kind, name, f"{relation} {amount}")
        raise GraphstoreError(f"{text!r} is no term of a search. Reload the page")

    def _comparison(self, kind: str, name: str, test: str) -> str:
        if kind == "dim":
            return f"coalesce(standard_dims[{sql_text(name)}], dims[{sql_text(name)}]) {test}"
        if kind == "metric" and name in self.columns:
            return f"{self.columns[name]} {test}"
        if name not in NUMERIC_TOTALS:
            raise GraphstoreError(f"{name!r} is no total and no metric")
        if test.startswith(">") and (bound := TOTALS[name].lower_bound):
            return f"({name} {test} OR {bound} {test})"
        return f"{name} {test}"
