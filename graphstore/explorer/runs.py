"""The devices, runtimes and settings that have measurements or a calibration, and their values in SQL."""

from typing import NamedTuple

from graphstore.db.calibrations import Run
from graphstore.db.spelling import sql_text
from graphstore.errors import QueryError, did_you_mean
from graphstore.explorer.reader import Reader
from graphstore.report.selection import Record, records

_RUNS = """\
SELECT min(device) AS device, min(runtime) AS runtime, settings, bool_or(is_measured) AS is_measured,
       bool_or(NOT is_measured) AS is_calibrated
FROM (SELECT DISTINCT device, runtime, settings, true AS is_measured FROM measurements WHERE device NOT NULL
      UNION ALL SELECT DISTINCT device, runtime, settings, false FROM calibrations)
GROUP BY lower(device), lower(runtime), settings ORDER BY 4 DESC, 5 DESC, 1, 2, 3"""


class KnownRun(NamedTuple):
    run: Run
    is_measured: bool
    is_calibrated: bool

    def rows_of(self, macro: str, *first: str) -> str:
        """A macro's rows for this run alone. Left to itself, it takes any setting that is not named."""
        texts = ("NULL" if text is None else sql_text(text) for text in [*first, *self.run.parameters])
        count = len(self.run.settings or {})
        no_runtime = "" if self.run.runtime else " AND runtime IS NULL"
        return (
            f"FROM {macro}({', '.join(texts)})\n  WHERE coalesce(cardinality(settings), {count}) = {count}{no_runtime}"
        )


def known_runs(file: Reader) -> dict[str, KnownRun]:
    """By name. The user's own come first."""

    def read() -> dict[str, KnownRun]:
        rows = records(file, _RUNS)
        runs = [Run(row["device"], row["runtime"], row["settings"]) for row in rows]
        return {str(run): KnownRun(run, row["is_measured"], row["is_calibrated"]) for run, row in zip(runs, rows)}

    return file.source.kept("runs", read)


def run_named(name: str, runs: dict[str, KnownRun]) -> KnownRun:
    if name not in runs:
        raise QueryError(f"nothing is measured or calibrated for {name!r}.{did_you_mean(name, runs)}")
    return runs[name]


def predictions_sql(known: KnownRun) -> str:
    return f"SELECT model, latency_ms AS predicted_ms, low_ms, high_ms, note\n  {known.rows_of('predicted_totals')}"


def predictions(file: Reader, known: KnownRun) -> dict[str, Record]:
    """By model. They take seconds for a large zoo, so they are kept."""
    sql = predictions_sql(known)
    return file.source.kept(sql, lambda: {row["model"]: row for row in records(file, sql)})
