"""The DuckDB file: its schema, its connections, and graphs in and out of its rows."""

from pathlib import Path

# Oldest first; each is a revision in migrations/versions.
FORMAT_VERSIONS = ("0001", "0002", "0003")
SHIPPED_DEVICES = Path(__file__).with_name("devices.toml")
SHIPPED_CALIBRATIONS = Path(__file__).with_name("calibrations.csv")
HOW_TO_BEGIN = "Begin with `graphstore ingest PATH` or `graphstore demo`."
