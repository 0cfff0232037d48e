"""A SQL database of machine-learning model graphs. The names in `__all__` are public; the rest is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphstore.errors import DatabaseError, GraphstoreError, ModelError, QueryError
from graphstore.version import __version__

if TYPE_CHECKING:
    from graphstore.builder import GraphBuilder, Handle
    from graphstore.db.result import Result
    from graphstore.db.schema import metadata
    from graphstore.diff import Diff
    from graphstore.ir.graph import Graph
    from graphstore.ops.custom import cost_rule, shape_rule
    from graphstore.ops.registry import Cost, Op
    from graphstore.pipeline.measure import Imported
    from graphstore.pipeline.outcomes import BatchError, Outcome
    from graphstore.pipeline.plan import MemoryPlan
    from graphstore.pipeline.profile import ProfileMatch
    from graphstore.report.check import Violation, check
    from graphstore.report.export import export
    from graphstore.report.output import write_report
    from graphstore.store import Store

__all__ = [
    "BatchError",
    "Cost",
    "DatabaseError",
    "Diff",
    "Graph",
    "GraphBuilder",
    "GraphstoreError",
    "Handle",
    "Imported",
    "MemoryPlan",
    "ModelError",
    "Op",
    "Outcome",
    "ProfileMatch",
    "QueryError",
    "Result",
    "Store",
    "Violation",
    "__version__",
    "check",
    "cost_rule",
    "export",
    "metadata",
    "shape_rule",
    "write_report",
]

# Imported on first use, so that `graphstore sql` does not pay for onnx or Arrow.
_HOMES = {
    "BatchError": "pipeline.outcomes",
    "Cost": "ops.registry",
    "Diff": "diff",
    "Graph": "ir.graph",
    "GraphBuilder": "builder",
    "Handle": "builder",
    "Imported": "pipeline.measure",
    "MemoryPlan": "pipeline.plan",
    "Op": "ops.registry",
    "Outcome": "pipeline.outcomes",
    "ProfileMatch": "pipeline.profile",
    "Result": "db.result",
    "Store": "store",
    "Violation": "report.check",
    "check": "report.check",
    "cost_rule": "ops.custom",
    "export": "report.export",
    "metadata": "db.schema",
    "shape_rule": "ops.custom",
    "write_report": "report.output",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphstore' has no attribute {name!r}")
    return getattr(import_module(f"graphstore.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
