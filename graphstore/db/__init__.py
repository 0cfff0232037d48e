"""The DuckDB file: its schema, its connections, and graphs in and out of its rows."""

# Oldest first; each is a revision in migrations/versions.
FORMAT_VERSIONS = ("0001", "0002", "0003")
