"""What outlives a model's rows: its sweeps and timings while its graph stays the same, and its measurements."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from graphstore.db.catalog import HISTORY_TABLES, MEASURED_TABLES, OLDER_RULES, among, remove_models
from graphstore.metrics import totals_of

# All that a cost can depend on. The digest leaves out some of it, such as declared shapes and the order of nodes.
_STATES = f"""
SELECT model_id, digest, md5(concat_ws(' ', n.hashed, t.hashed, coalesce(details->>'conditions', '[]'))),
       cost_version, dims, [{", ".join(f"_totals.{name}" for name in totals_of("weights", "run"))}]
FROM (FROM models WHERE {{models}}) JOIN _sources USING (model_id) JOIN _totals USING (model_id)
LEFT JOIN (
    SELECT model_id, bit_xor(md5_number((
        node_id, costed_as, opset, attributes::VARCHAR, input_tensor_ids, output_tensor_ids, parent_node_id, branch,
        bodies::VARCHAR, kernel_id, phase)::VARCHAR)) AS hashed
    FROM nodes WHERE {{models}} GROUP BY model_id) n USING (model_id)
LEFT JOIN (
    SELECT model_id, bit_xor(md5_number((
        tensor_id, dtype, declared_shape, is_input, is_output, is_stored, declared_role, stored_bytes,
        deployment::VARCHAR, if(dtype LIKE '%int%' OR role IN ('constant', 'table'), value, NULL))::VARCHAR)) AS hashed
    FROM tensors WHERE {{models}} GROUP BY model_id) t USING (model_id)
"""
_WITH_HISTORY = """
SELECT model_id FROM sweeps WHERE {models} UNION SELECT model_id FROM _timings WHERE {models}
"""
# At every size: those in `nodes`, and the kept ones of other sizes.
_TIMINGS = """
WITH present AS (
    SELECT model_id, n.model, dims, node_id, name, execution_time_us, device, exec_order
    FROM (FROM nodes WHERE {models} AND execution_time_us IS NOT NULL) n JOIN models USING (model_id))
FROM present UNION ALL BY NAME FROM (FROM _timings WHERE {models}) ANTI JOIN present USING (model_id, dims)
"""
_KEEP_TIMINGS = f"""
CREATE OR REPLACE TEMP TABLE _kept AS {_TIMINGS};
DELETE FROM _timings WHERE {{models}};
INSERT INTO _timings BY NAME FROM _kept
"""
_RESTORE_TIMINGS = """
UPDATE nodes SET execution_time_us = s.execution_time_us, device = s.device, exec_order = s.exec_order
FROM (FROM (FROM _timings WHERE {models}) JOIN models USING (model_id, dims)
      WHERE model_id NOT IN (SELECT model_id FROM nodes WHERE {models} AND execution_time_us IS NOT NULL)) s
WHERE nodes.model_id = s.model_id AND nodes.node_id = s.node_id AND nodes.name = s.name
"""
# What makes two rows those of one run. A profile's unmatched events go with its timings.
_SAME_RUN = {
    ("sweeps",): ("model_id", "dims"),
    ("_timings", "_unmatched_events"): ("model_id", "dims"),
    ("profiles",): ("model_id", "device", "runtime", "dims", "graph_hash"),
    ("measurements",): ("model_id", "device", "runtime", "dims", "settings", "metric", "graph_hash"),
}


class State(NamedTuple):
    digest: str
    graph_hash: str
    cost_version: int
    dims: dict[str, int]
    totals: list[int | None]

    def is_like(self, other: "State") -> bool:
        """Another release may read the same file a little differently, and then only the digest can tell."""
        is_other_release = self.cost_version != other.cost_version
        return self.graph_hash == other.graph_hash or (is_other_release and self.digest == other.digest)


def states_of(connection: Connection, model_ids: Collection[int]) -> dict[int, State]:
    rows = connection.execute(_STATES.format(models=among(model_ids))).fetchall() if model_ids else []
    return {model_id: State(*state) for model_id, *state in rows}


@contextmanager
def keeping_history(connection: Connection, model_ids: Collection[int], is_same_graph: bool = False) -> Iterator[None]:
    """Around the replacement of these models' rows. Afterwards only what still holds is left."""
    if not model_ids:
        yield
        return
    connection.execute(_KEEP_TIMINGS.format(models=among(model_ids)))
    ids = [model_id for (model_id,) in connection.execute(_WITH_HISTORY.format(models=among(model_ids))).fetchall()]
    before = states_of(connection, ids)
    with nullcontext() if is_same_graph else _marking_stale(connection, model_ids):
        yield
    for model_id, new in states_of(connection, ids).items():
        old = before[model_id]
        if not is_same_graph and old.graph_hash != new.graph_hash:
            # In doubt a measurement stays, since it cannot be worked out again.
            remove_models(connection, [model_id], ["sweeps"] if old.is_like(new) else HISTORY_TABLES)
        elif (old.cost_version, old.dims) == (new.cost_version, new.dims) and old.totals != new.totals:
            # A rule of the user's own has changed.
            connection.execute(f"UPDATE sweeps SET cost_version = 0 WHERE model_id = {model_id}")
    if ids:
        connection.execute(_RESTORE_TIMINGS.format(models=among(ids)))


@contextmanager
def _marking_stale(connection: Connection, model_ids: Collection[int]) -> Iterator[None]:
    """A variant's own rows change with its sizes, so its graph goes by its base's graph and its recipe."""
    measured = " UNION ".join(f"SELECT model_id FROM {table}" for table in MEASURED_TABLES)
    query = f"""
        SELECT m.model_id, coalesce(b.model_id, m.model_id) AS root_id, coalesce(m.recipe, '')
        FROM models m LEFT JOIN models b ON b.model = m.base_model WHERE m.model_id IN ({measured})"""

    def graphs() -> dict[int, tuple[State, str]]:
        changed = set(model_ids)
        rows = [row for row in connection.execute(query).fetchall() if not changed.isdisjoint(row[:2])]
        states = states_of(connection, {root_id for _, root_id, _ in rows})
        return {model_id: (states[root_id], recipe) for model_id, root_id, recipe in rows}

    before = graphs()
    yield
    for model_id, (new, recipe) in graphs().items() if before else ():
        old, old_recipe = before.get(model_id, (new, recipe))
        if not old.is_like(new) or recipe != old_recipe:
            left, entered = f"{old.graph_hash} {old_recipe}".strip(), f"{new.graph_hash} {recipe}".strip()
            for table in MEASURED_TABLES:
                update = f"UPDATE {table} SET is_stale = $1, graph_hash = $2 WHERE model_id = {model_id}"
                connection.execute(f"{update} AND NOT is_stale", [True, left])
                connection.execute(f"{update} AND graph_hash = $3", [False, None, entered])


def outdated_sweeps(connection: Connection, model_ids: Collection[int]) -> dict[int, list[dict[str, int]]]:
    """For each model, the sizes that were swept under older rules."""
    query = f"SELECT model_id, list(dims) FROM sweeps WHERE {among(model_ids)} AND {OLDER_RULES} GROUP BY model_id"
    return dict(connection.execute(query).fetchall())


def history_of(connection: Connection, model_ids: Collection[int]) -> dict[str, pa.Table]:
    queries = {table: f"FROM {table} WHERE {{models}}" for table in HISTORY_TABLES + MEASURED_TABLES}
    return {
        table: connection.sql(query.format(models=among(model_ids))).to_arrow_table()
        for table, query in (queries | {"_timings": _TIMINGS}).items()
    }


def add_history(connection: Connection, model_ids: Collection[int], rows: dict[str, pa.Table], replace: bool) -> None:
    """Where both have a sweep or a measurement at some sizes, ours stays unless `replace`."""
    models = among(model_ids)
    connection.execute(_KEEP_TIMINGS.format(models=models))
    for tables, keys in _SAME_RUN.items():
        same = " AND ".join(f"a.{key} IS NOT DISTINCT FROM b.{key}" for key in keys)
        connection.register("incoming", rows[tables[0]])
        unless_ours = "" if replace else f"ANTI JOIN {tables[0]} b ON {same}"
        taken = ", ".join(f"a.{key}" for key in keys)
        connection.execute(f"CREATE OR REPLACE TEMP TABLE _taken AS SELECT {taken} FROM incoming a {unless_ours}")
        for table in tables:
            connection.register("incoming", rows[table])
            connection.execute(f"""
                DELETE FROM {table} a WHERE EXISTS (FROM _taken b WHERE {same});
                INSERT INTO {table} BY NAME FROM incoming a SEMI JOIN _taken b ON {same}""")
    connection.execute(f"""
        UPDATE nodes SET execution_time_us = NULL, device = NULL, exec_order = NULL
        WHERE {models} AND execution_time_us IS NOT NULL; {_RESTORE_TIMINGS.format(models=models)}""")
