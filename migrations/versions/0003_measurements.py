"""Measurements, profiles by device, calibrations, canonical attributes and plans for a runtime.

The three declarations serve both the upgrade and the read-only view of an older file: see graphstore/db/migrate.py.
"""

from graphstore.db.migrate import apply_changes

revision = "0003"
down_revision = "0002"

_OPTIONAL_TOTALS = {"trainable_params": ("HUGEINT", "NULL"), "flash_bytes": ("HUGEINT", "NULL")}

# Table -> column -> its type, and its value in the rows that are there, which may call no function.
NEW_COLUMNS = {
    "devices": {"cards_per_node": ("INTEGER", "NULL"), "network_bytes_per_second": ("DOUBLE", "NULL")},
    "nodes": {"canonical_attributes": ("JSON", "NULL")},
    "_totals": _OPTIONAL_TOTALS,
    "sweeps": _OPTIONAL_TOTALS,
    "plans": {
        "runtime": ("VARCHAR", "'ideal'"),
        "planned_bytes": ("HUGEINT", "arena_bytes"),
        "persistent_bytes": ("HUGEINT", "0"),
    },
}


def _empty(**columns: str) -> str:
    return f"SELECT {', '.join(f'NULL::{kind} AS {name}' for name, kind in columns.items())} LIMIT 0"


_SETTINGS = "MAP(VARCHAR, VARCHAR)"

# Table -> its rows, as a query of the format before.
NEW_TABLES = {
    "measurements": _empty(
        model_id="INTEGER", model="VARCHAR", device="VARCHAR", runtime="VARCHAR", dims="MAP(VARCHAR, BIGINT)",
        settings=_SETTINGS, metric="VARCHAR", value="DOUBLE", spread="DOUBLE", note="VARCHAR", source="VARCHAR",
        measured_at="TIMESTAMP", is_stale="BOOLEAN", graph_hash="VARCHAR",
    ),
    "calibrations": _empty(
        device="VARCHAR", runtime="VARCHAR", settings=_SETTINGS, kernel_class="VARCHAR", bits="INTEGER",
        launch_us="DOUBLE", flops_per_second="DOUBLE", bytes_per_second="DOUBLE", max_share="DOUBLE", overlap="DOUBLE",
        padding_cost="DOUBLE", misalignment_cost="DOUBLE", bias_passes="DOUBLE", max_launch_share="DOUBLE",
        min_latency_ms="DOUBLE", max_latency_ms="DOUBLE", measurement_count="INTEGER", median_error="DOUBLE",
        flops_scaling_error="DOUBLE", interval_ratio="DOUBLE", calibrated_at="TIMESTAMP", source="VARCHAR",
        is_shipped="BOOLEAN",
        max_footprint_bytes="DOUBLE",
    ),
    "server_calibrations": _empty(
        device="VARCHAR", runtime="VARCHAR", constants="MAP(VARCHAR, DOUBLE)", first_token_ratio="DOUBLE",
        next_token_ratio="DOUBLE", measurement_count="INTEGER", calibrated_at="TIMESTAMP",
    ),
    # The earlier profiles do not say where they were measured.
    "profiles": """
        WITH present AS (
            SELECT n.model_id, n.model, m.dims, n.node_id, n.name, n.device, n.execution_time_us, n.exec_order
            FROM nodes n JOIN models m USING (model_id) WHERE n.execution_time_us IS NOT NULL)
        SELECT model_id, model, NULL::VARCHAR AS device, NULL::VARCHAR AS runtime, dims, node_id, name,
               timed.device AS provider, execution_time_us, exec_order, false AS is_stale, NULL::VARCHAR AS graph_hash
        FROM (FROM present UNION ALL BY NAME FROM _timings ANTI JOIN present USING (model_id, dims)
              UNION ALL BY NAME FROM _unmatched_events) timed""",
}  # fmt: skip

DROPPED_TABLES = ()


def upgrade() -> None:
    apply_changes(NEW_COLUMNS, NEW_TABLES, DROPPED_TABLES)
