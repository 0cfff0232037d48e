"""Rows as Arrow columns, and back as Python values, pandas or numpy. Counts stay exact in each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from graphstore.errors import ModelError, QueryError, missing_extra
from graphstore.limits import MAX_COUNT

ID = pa.int32()
TEXT = pa.string()
FLAG = pa.bool_()
# Stands for a HUGEINT column, which is written as int64 where that holds it: that is far quicker to build.
COUNT = pa.decimal128(38, 0)
SHAPE = pa.list_(pa.int64())
SIZES = pa.map_(pa.string(), pa.int64())
# By the types of `schema.column_types`.
ARROW_TYPES = {
    "INTEGER": ID, "BIGINT": pa.int64(), "HUGEINT": COUNT, "DOUBLE PRECISION": pa.float64(), "BOOLEAN": FLAG,
    "VARCHAR": TEXT, "JSON": TEXT, "TIMESTAMP WITHOUT TIME ZONE": pa.timestamp("us"), "INTEGER[]": pa.list_(ID),
    "BIGINT[]": SHAPE, "VARCHAR[]": pa.list_(TEXT),
    "MAP(VARCHAR, BIGINT)": SIZES, "MAP(VARCHAR, VARCHAR)": pa.map_(TEXT, TEXT),
    "MAP(VARCHAR, DOUBLE PRECISION)": pa.map_(TEXT, pa.float64()),
}  # fmt: skip


class Result:
    """Held in memory, so the database is free again. Iterating gives a tuple for each row."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    @property
    def columns(self) -> list[str]:
        return self._table.column_names

    @cached_property
    def rows(self) -> list[tuple[Any, ...]]:
        return list(zip(*map(_python_values, self._table.columns)))

    def to_dicts(self) -> list[dict[str, Any]]:
        columns = self.columns
        return [dict(zip(columns, row)) for row in self.rows]

    def scalar(self) -> Any:
        """The only value of a result with one row and one column."""
        if self._table.shape != (1, 1):
            raise QueryError("scalar() needs one row and one column, not {} and {}".format(*self._table.shape))
        return self.rows[0][0]

    def to_arrow(self) -> pa.Table:
        """Counts are decimal128(38, 0)."""
        return self._table

    def to_numpy(self) -> dict[str, NDArray[Any]]:
        """An array for each column. Integers are Python objects if one is NULL or past int64, never floats."""
        return {name: _numpy_values(values) for name, values in zip(self.columns, self._table.columns)}

    def to_pandas(self) -> Any:
        """A DataFrame. Integers with a NULL are Int64, and Python objects if one is past int64."""
        try:
            import pandas as pd
        except ImportError:
            raise missing_extra("pandas", "to_pandas()") from None
        columns = []
        for values in map(_narrowed, self._table.columns):
            nullable = pa.types.is_integer(values.type) and values.null_count
            columns.append(
                values.to_pandas(types_mapper=lambda _: pd.Int64Dtype()) if nullable else _numpy_values(values)
            )
        return pd.DataFrame(dict(enumerate(columns))).set_axis(self.columns, axis=1)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"<Result: {len(self):,} rows of {', '.join(self.columns)}>"


def result_of(rows: Sequence[Sequence[Any]], /, **kinds: pa.DataType) -> Result:
    columns = zip(*rows) if rows else [()] * len(kinds)
    return Result(pa.table({name: pa.array(values, kind) for (name, kind), values in zip(kinds.items(), columns)}))


def _is_count(kind: pa.DataType) -> bool:
    return pa.types.is_decimal(kind) and kind.scale == 0


def _converter(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """From what Arrow gives to what DuckDB's own client would: ints for counts, dicts for maps."""

    def of(inner: pa.DataType) -> Callable[[Any], Any]:
        convert = _converter(inner)
        return lambda value: value if convert is None or value is None else convert(value)

    if _is_count(kind):
        return int
    if pa.types.is_map(kind):
        item = of(kind.item_type)
        return lambda pairs: {key: item(value) for key, value in pairs}
    if pa.types.is_struct(kind):
        fields = {field.name: of(field.type) for field in kind}
        return lambda record: {name: fields[name](value) for name, value in record.items()}
    if (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and _converter(kind.value_type):
        member = of(kind.value_type)
        return lambda values: list(map(member, values))
    return None


def _narrowed(values: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return values.cast(pa.int64()) if _is_count(values.type) else values
    except pa.ArrowInvalid:
        return values


def _python_values(values: pa.ChunkedArray) -> list[Any]:
    convert = _converter(values.type)
    plain = values.to_pylist()
    return plain if convert is None else [None if value is None else convert(value) for value in plain]


def _numpy_values(values: pa.ChunkedArray) -> NDArray[Any]:
    values = _narrowed(values)
    would_round = pa.types.is_integer(values.type) and values.null_count
    if not (would_round or _is_count(values.type) or pa.types.is_nested(values.type)):
        return values.to_numpy()
    return np.fromiter(_python_values(values), object, len(values))


def refuse_past_limit(values: Iterable[Any]) -> None:
    if any(isinstance(value, int) and value > MAX_COUNT for value in values):
        raise ModelError("a count is past 10^38, the most that can be stored. Use smaller sizes")


def stack(tables: Sequence[pa.Table]) -> pa.Table:
    """One table, in which a count is wide if it is wide in any of them."""
    wide = {field.name for table in tables for field in table.schema if field.type == COUNT}
    if wide:
        schema = pa.schema([f.with_type(COUNT) if f.name in wide else f for f in tables[0].schema])
        tables = [table.cast(schema) for table in tables]
    return pa.concat_tables(tables)
