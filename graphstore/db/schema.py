"""Today's tables, with the comment on each column. A test holds them equal to what the migrations build.

There are no foreign keys and no keys on large tables, because DuckDB then loads six times slower and
cannot alter them. `graphstore doctor` checks the invariants instead. SQLAlchemy takes longer to import than most
commands take to run, so this module is imported only to create, upgrade or describe a database.
"""

from typing import Any

import sqlalchemy as sa
from duckdb_engine import Dialect
from duckdb_engine.datatypes import HugeInteger, Map
from sqlalchemy.types import TypeEngine

from graphstore.db import FORMAT_VERSIONS
from graphstore.metrics import SWEPT, TOTALS

metadata = sa.MetaData()

_TEXT, _ID, _SIZE, _COUNT, _FLAG = sa.String(), sa.Integer(), sa.BigInteger(), HugeInteger(), sa.Boolean()
_REAL, _JSON, _TIME = sa.Double[float](), sa.JSON(), sa.DateTime()
_TEXTS, _IDS, _SHAPE, _SHAPES = sa.ARRAY(_TEXT), sa.ARRAY(_ID), sa.ARRAY(_SIZE), sa.ARRAY(_SIZE, dimensions=2)
_SIZES, _SETTINGS = Map(_TEXT, _SIZE), Map(_TEXT, _TEXT)
_TYPE_OF_UNIT: dict[str, TypeEngine[Any]] = {
    "count": _COUNT,
    "bytes": _COUNT,
    "number": _ID,
    "numbers by name": _SIZES,
    "sentences": _TEXTS,
}

# Name -> type and comment.
_Columns = dict[str, tuple[TypeEngine[Any], str]]


def _table(name: str, comment: str, columns: _Columns) -> None:
    declared = (sa.Column(column, kind, comment=text) for column, (kind, text) in columns.items())
    sa.Table(name, metadata, *declared, comment=comment)


def _model_table(name: str, comment: str, columns: _Columns) -> _Columns:
    """A table whose rows each belong to one model."""
    owner: _Columns = {
        "model_id": (_ID, "The model's number. Filtering on it is faster than on the name."),
        "model": (_TEXT, "The model's unique name."),
    }
    _table(name, comment, owner | columns)
    return columns


def _some(columns: _Columns, *names: str) -> _Columns:
    return {name: columns[name] for name in names}


_TOTALS = {name: (_TYPE_OF_UNIT[total.unit], total.meaning) for name, total in TOTALS.items()}
_DIMS: _Columns = {
    "dims": (_SIZES, "The sizes that the costs hold for, by the file's own names."),
    "standard_dims": (
        _SIZES,
        "The same sizes, with usual spellings replaced by batch, seq, past, height, width.",
    ),
}
_COST_VERSION: _Columns = {"cost_version": (_ID, "Version of the cost rules that gave the numbers.")}

_table("devices", "Hardware for roofline estimates: one row for each device and dtype.", {
    "device": (_TEXT, "The device's name."),
    "dtype": (_TEXT, "The element type that the two rates of FLOPs are for."),
    "peak_flops_per_second": (_REAL, "Dense peak; a multiply-accumulate counts as 2."),
    "memory_bytes_per_second": (_REAL, "Peak memory bandwidth."),
    "capacity_bytes": (_COUNT, "The memory that a program can allocate."),
    "source": (_TEXT, "Where the figures come from."),
    "is_shipped": (_FLAG, "It comes with graphstore, and a new release may refresh it."),
    "vector_flops_per_second": (_REAL, "Peak without the matrix units, for element-wise work. NULL if not known."),
    "link_bytes_per_second": (_REAL, "Bandwidth to the other devices of a group, in one direction."),
    "cards_per_node": (_ID, "How many cards that link joins. NULL if it joins any number."),
    "network_bytes_per_second": (_REAL, "One card's share of the bandwidth between nodes, in one direction."),
})  # fmt: skip

_table("_graphstore", "Private: marks the file as graphstore's, and says which SQL library it holds.", {
    "key": (_TEXT, "The setting's name."),
    "value": (_TEXT, "Its value."),
})  # fmt: skip

_model_table("models", "One row for each graph.", {
    "format": (_TEXT, "What it was read from, such as onnx or gguf."),
    "source": (_TEXT, "Path or address of its file; NULL if it was added from Python."),
    "digest": (_TEXT, "Hash of the structure. Names, node order, weight values and bound sizes do not matter."),
    "producer": (_TEXT, "The tool that wrote the file."),
    **_DIMS,
    "config": (_JSON, "The configuration that the graph was built from, or that came with it."),
    "metadata": (_JSON, "What else the file says about the model."),
    "tags": (_TEXTS, "The user's labels, sorted."),
    "ingested_at": (_TIME, "When it was stored, in UTC."),
    **_COST_VERSION,
    "input_tensor_ids": (_IDS, "Its inputs, in order."),
    "output_tensor_ids": (_IDS, "Its outputs, in order."),
    "base_model": (_TEXT, "The model that it was derived from; NULL for an ingested one."),
    "recipe": (_TEXT, "The steps that derive it from its base; NULL for an ingested one."),
})  # fmt: skip

_NODES = _model_table("nodes", "One row for each operation. Summing a column over a model never counts twice.", {
    "node_id": (_ID, "Its number within the model, from 0."),
    "name": (_TEXT, "The source's name, which may repeat; OPTYPE_N if it has none."),
    "op_type": (_TEXT, "The operator, as the source spells it."),
    "domain": (_TEXT, "The operator's domain in the source; empty for standard ONNX."),
    "opset": (_ID, "Version of that domain. NULL where the source carries its own shapes."),
    "op": (_TEXT, "The operator in one vocabulary for all formats: Gemm and aten.linear are MatMul."),
    "family": (_TEXT, "Its kind, such as matmul, convolution, attention or movement."),
    "dtype": (_TEXT, "The type it computes in: a contraction's first input's, else its first output's."),
    "module": (_TEXT, "Dotted path of the source module."),
    "input_shapes": (_SHAPES, "Shape in each input slot; NULL if skipped or unknown."),
    "output_shapes": (_SHAPES, "Shape in each output slot."),
    "macs": (_COUNT, "Multiply-accumulates, over all its executions. 0 is free; NULL is unknown."),
    "flops": (_COUNT, "2 x macs, plus other arithmetic."),
    "params": (_COUNT, "Parameters of the weights that it is the first to use."),
    "bytes_read": (_COUNT, "Bytes that it reads."),
    "bytes_written": (_COUNT, "Bytes that it writes."),
    "memory_bytes": (_COUNT, "bytes_read + bytes_written."),
    "unknown_reason": (_TEXT, "Why a cost is NULL: the root cause, and the fix if there is one."),
    "executions": (_COUNT, "Runs in one pass: 1, a loop's trips, 0 in a branch that does not count."),
    "is_constant": (_FLAG, "It depends on stored data alone, so a runtime can fold it."),
    "topo_order": (_ID, "Its step in a repeatable valid order, from 0: the file's, if that is valid."),
    "depth": (_ID, "Longest distance from the inputs; 0 for a first node."),
    "exec_order": (_ID, "Its place in a measured run."),
    "device": (_TEXT, "Where it ran or is placed."),
    "execution_time_us": (_REAL, "Measured time in microseconds, at the model's dims."),
    "parent_node_id": (_ID, "The If, Loop or Scan whose body holds it."),
    "branch": (_TEXT, "Which of the parent's bodies holds it."),
    "bodies": (_JSON, "For a node with bodies: the input and output tensor ids of each."),
    "input_tensor_ids": (_IDS, "The tensor in each input slot; NULL if skipped."),
    "output_tensor_ids": (_IDS, "The tensor in each output slot; NULL if skipped."),
    "costed_as": (_TEXT, "The operator whose inputs, attributes and cost rule it follows."),
    "attributes": (_JSON, "Its attributes, as the source spells them."),
    "canonical_attributes": (_JSON, "Its attributes in one vocabulary for all formats."),
    "doc_string": (_TEXT, "The source's note on it."),
    "metadata": (_JSON, "What else the source says about it."),
    "kernel_id": (_ID, "In a fused model, the nodes with one number run as one kernel. NULL if it folds away."),
    "phase": (_TEXT, "forward, backward or update."),
    "link_bytes": (_COUNT, "Bytes that it sends to other devices."),
    "is_folded": (_FLAG, "It depends on stored data and on sizes alone, so a compiler for fixed sizes can fold it."),
})  # fmt: skip

_model_table("tensors", "One row for each value: input, weight, constant or result.", {
    "tensor_id": (_ID, "Its number within the model, from 0."),
    "name": (_TEXT, "The source's name, which may repeat."),
    "role": (_TEXT, "input, weight, buffer, table, constant, quantization, cache or activation."),
    "is_input": (_FLAG, "It is an input of the model."),
    "is_output": (_FLAG, "It is an output of the model."),
    "dtype": (_TEXT, "Element type, such as float32, int4 or q4_k."),
    "declared_shape": (_TEXTS, "Shape as the file states it: sizes, names and expressions."),
    "shape": (_SHAPE, "Shape at the model's dims, with NULL for an unknown size."),
    "elements": (_COUNT, "Number of elements."),
    "bytes": (_COUNT, "Bytes that it takes."),
    "params": (_COUNT, "Its logical elements if it is a weight, else 0."),
    "unknown_reason": (_TEXT, "Why its size is NULL."),
    "producer_node_id": (_ID, "The node that writes it."),
    "buffer_id": (_ID, "The tensor whose memory it lives in: itself, or what it is a view of. NULL if none."),
    "is_stored": (_FLAG, "Its data belongs to the model."),
    "declared_role": (_TEXT, "Its role, where the source states it."),
    "stored_bytes": (_SIZE, "Bytes in the file, where dtype and shape do not give them."),
    "value": (sa.LargeBinary(), "Little-endian data of a constant small enough to decide a shape."),
    "metadata": (_JSON, "What else the source says about it."),
    "deployment": (_JSON, "How it is held, in a variant that format 0002 stored and that is not yet costed again."),
})  # fmt: skip

_model_table("edges", "One row for each use of a tensor by a node.", {
    "tensor_id": (_ID, "The tensor."),
    "src_node_id": (_ID, "The node that writes it; NULL for an input or weight."),
    "src_slot": (_ID, "Which output of that node it is."),
    "dst_node_id": (_ID, "The node that reads it."),
    "dst_slot": (_ID, "Which input of that node it is. NULL where it passes into or out of a body."),
})  # fmt: skip

_model_table("op_totals", "Nodes added up by operator and dtype, for quick questions over many models.", {
    **_some(_NODES, "op_type", "domain", "opset", "op", "family", "dtype"),
    "node_count": (_ID, "Number of such nodes, those in bodies included."),
    "params": (_COUNT, "Their parameters. NULL if any are unknown."),
    **_some(_TOTALS, "macs", "flops", "memory_bytes", "known_macs", "known_flops", "unknown_nodes"),
    "folded_nodes": (_ID, "Those that a compiler can fold away."),
})  # fmt: skip

_model_table("sweeps", "A model's totals at each binding that `sweep` has tried.", {
    **_DIMS,
    **_some(_TOTALS, *SWEPT),
    **_COST_VERSION,
})  # fmt: skip

_model_table("_totals", "Private: the numbers behind model_summary.", _TOTALS)

_model_table("_sources", "Private: what is needed to cost a model again and to tell if its file changed.", {
    "details": (_JSON, "The fields of the graph that have no column, such as its own name and example sizes."),
    "checksum": (_TEXT, "Hash of its rows as ingested. NULL once it is costed at other sizes."),
    "fingerprint": (_JSON, "The file stats and the options of the ingest. NULL likewise."),
    "is_named_by_user": (_FLAG, "Its name was given, not derived from its path."),
})  # fmt: skip

_model_table("_lifetimes", "Private: the steps behind tensor_lifetimes.", {
    "tensor_id": (_ID, "The tensor that owns the buffer."),
    "first_step": (_ID, "The step that writes it; 0 for an input."),
    "last_step": (_ID, "The last step that reads it; the final step for an output."),
})  # fmt: skip

_MEASURED_AT: _Columns = {"dims": (_SIZES, "The sizes of the measured run.")}

_model_table("_timings", "Private: measurements kept for when a model returns to their dims.", {
    **_MEASURED_AT,
    **_some(_NODES, "node_id", "name", "execution_time_us", "device", "exec_order"),
})  # fmt: skip

_model_table("plans", "The memory plan that `plan --save` made for a model. Costing the model again drops it.", {
    "runtime": (_TEXT, "The runtime whose planner and needs it follows; ideal is the activations alone."),
    "alignment": (_COUNT, "Each offset is a multiple of this."),
    "arena_bytes": (_COUNT, "All that the runtime must be given: planned_bytes + persistent_bytes."),
    "planned_bytes": (_COUNT, "The part that activations and scratch buffers share."),
    "persistent_bytes": (_COUNT, "The part that the runtime keeps for as long as the model is loaded."),
    "unshared_bytes": (_COUNT, "Bytes with a buffer of its own for each."),
    "peak_activation_bytes": (_COUNT, "No plan can need less."),
})  # fmt: skip

_model_table("plan_offsets", "Where a saved plan puts each activation buffer.", {
    "tensor_id": (_ID, "The tensor that owns the buffer; NULL for a kernel's scratch buffer."),
    "offset_bytes": (_COUNT, "Its place in the arena."),
    "bytes": (_COUNT, "Its bytes."),
    "first_step": (_ID, "The step that writes it."),
    "last_step": (_ID, "The last step that needs it."),
})  # fmt: skip

_model_table("_unmatched_events", "Private: the events of a profile that match no node.", {
    **_MEASURED_AT,
    "name": (_TEXT, "The runtime's name for the kernel."),
    "op_type": (_TEXT, "The operator that it ran."),
    "device": (_TEXT, "Where it ran."),
    "execution_time_us": (_REAL, "Measured time in microseconds."),
})  # fmt: skip


_RUN: _Columns = {
    "device": (_TEXT, "The hardware."),
    "runtime": (_TEXT, "The software that runs the model."),
}
_STALENESS: _Columns = {
    "is_stale": (_FLAG, "The model's graph has changed since. Nothing is worked out from a stale row."),
    "graph_hash": (_TEXT, "For a stale row: the graph that it holds for. If that comes back, so does the row."),
}

_model_table("measurements", "What was measured: a row for each model, device, runtime, sizes, settings and metric.", {
    **_RUN,
    "dims": (_SIZES, "The sizes of the run, as batch, seq, past, height and width where those apply."),
    "settings": (_SETTINGS, "What else was varied, such as threads."),
    "metric": (_TEXT, "What was measured, such as latency_ms or top1."),
    "value": (_REAL, "The result."),
    "spread": (_REAL, "The interquartile range of repeated runs, in the metric's unit."),
    "note": (_TEXT, "The other text of its row."),
    "source": (_TEXT, "The file that it came from, or the program that measured it."),
    "measured_at": (_TIME, "When it was stored, in UTC."),
    **_STALENESS,
})  # fmt: skip

_model_table("profiles", "Kernel times: a profile for each model, device, runtime and sizes. `nodes` has the latest.", {
    **_RUN,
    **_MEASURED_AT,
    "node_id": (_ID, "The node that ran; NULL for an event that matches none."),
    "name": (_TEXT, "The node's name, or else the runtime's name for the kernel."),
    "provider": (_TEXT, "The part of the runtime that ran it."),
    **_some(_NODES, "execution_time_us", "exec_order"),
    **_STALENESS,
})  # fmt: skip

_table("calibrations", "What `calibrate` fitted: a row for each device, runtime, settings and class of kernel.", {
    **_RUN,
    "settings": (_SETTINGS, "The settings of the runs, such as threads."),
    "kernel_class": (_TEXT, "A class of kernel, such as pointwise, attention or norm."),
    "bits": (_ID, "The width of a contraction's operands: 32, 16 or 8. Any other class has 32."),
    "launch_us": (_REAL, "Microseconds that each kernel takes before it does any work."),
    "flops_per_second": (_REAL, "The part of the peak that the class reaches. NULL if its traffic alone counts."),
    "bytes_per_second": (_REAL, "The part of the bandwidth that it reaches. Fusion and caches can raise it past that."),
    "max_share": (_REAL, "The largest share of a measured model's time that went to this class."),
    "overlap": (_REAL, "A kernel takes (compute^overlap + memory^overlap)^(1/overlap), after its launch."),
    "padding_cost": (_REAL, "The cost of padding a product's outputs to a multiple of 64; real work's is 1."),
    "misalignment_cost": (_REAL, "How much longer a product takes whose channels are no multiple of 8."),
    "bias_passes": (_REAL, "Passes over a convolution's output that its bias takes."),
    "max_launch_share": (_REAL, "The largest share of a measured model's time that went to launches."),
    "min_latency_ms": (_REAL, "The shortest time that was measured."),
    "max_latency_ms": (_REAL, "The longest."),
    "max_footprint_bytes": (_REAL, "The largest footprint of a measured run."),
    "measurement_count": (_ID, "Number of latencies in the fit."),
    "median_error": (_REAL, "Median relative error on models left out of the fit, with their relatives."),
    "flops_scaling_error": (_REAL, "The same for a time in proportion to FLOPs."),
    "interval_ratio": (_REAL, "80% of those models were within this factor of their prediction."),
    "calibrated_at": (_TIME, "When it was fitted, in UTC; NULL for a shipped one."),
    "source": (_TEXT, "For a shipped one, whose measurements it comes from."),
    "is_shipped": (_FLAG, "It comes with graphstore, and a new release may refresh it."),
})  # fmt: skip

_table("server_calibrations", "What `calibrate` fitted to a server's times: a row for each device and runtime.", {
    **_RUN,
    "constants": (Map(_TEXT, _REAL), "The costs of steps, kernels and collectives, and their shares of the peaks."),
    "first_token_ratio": (_REAL, "80% of times to the first token are within this factor of their prediction."),
    "next_token_ratio": (_REAL, "The same for each further token."),
    "measurement_count": (_ID, "Number of runs in the fit."),
    "calibrated_at": (_TIME, "When it was fitted, in UTC."),
})  # fmt: skip


def column_types() -> dict[str, dict[str, str]]:
    """Table -> column -> its type in SQL."""
    dialect = Dialect()
    return {
        name: {column.name: column.type.compile(dialect).upper() for column in table.columns}
        for name, table in metadata.tables.items()
    }


def creation_sql() -> str:
    """Builds an empty database of today's format, as the migrations would."""
    dialect = Dialect()
    statements = [str(sa.schema.CreateTable(table).compile(dialect=dialect)) for table in metadata.tables.values()]
    return f"""{"; ".join(statements)};
        CREATE TABLE alembic_version (version_num VARCHAR PRIMARY KEY);
        COMMENT ON COLUMN alembic_version.version_num IS 'The format version of this database.';
        INSERT INTO alembic_version VALUES ('{FORMAT_VERSIONS[-1]}')"""
