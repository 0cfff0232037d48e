"""An analysed graph as the rows that the database stores, and those rows as a graph again."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields
from functools import lru_cache
from hashlib import sha256
from itertools import chain, pairwise, repeat
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from graphstore.analysis.digest import structure_digest
from graphstore.analysis.old_variants import upgraded
from graphstore.analysis.results import Analysis, Binding
from graphstore.analysis.structure import NO_ID
from graphstore.db.catalog import among, fetch_dicts
from graphstore.db.packing import Layout, Packed, ids_array, numbers_array, slots_array, spans
from graphstore.db.result import COUNT, FLAG, ID, SHAPE, TEXT, refuse_past_limit
from graphstore.errors import ModelError
from graphstore.ir.dims import Dim
from graphstore.ir.graph import Body, Condition, Graph, Node, Tensor, attributes_from_json, json_text
from graphstore.metrics import TOTALS
from graphstore.ops.signatures import canonical_attributes

# The fields of a Graph that have no column.
_DETAILS = ("name", "example_dims", "dim_aliases", "derived_dims", "assumptions", "conditions", "specialised_dims")
# What the shared columns of a row of `nodes` or `tensors` usually take.
_SHARED_BYTES = 120
# What the writer's Arrow objects take for a model of any size. A batch of tiny models is mostly this.
_MODEL_BYTES = 40_000
_MODELS = """
SELECT model_id, format, producer, config, metadata, dims, input_tensor_ids AS inputs, output_tensor_ids AS outputs,
       base_model, recipe, details, node_count, tensor_count
FROM models JOIN _sources USING (model_id) JOIN _totals USING (model_id) WHERE {} ORDER BY model_id
"""
_BASES = """
SELECT variant.model_id, base.model_id
FROM (FROM models WHERE {}) variant JOIN models base ON base.model = variant.base_model AND base.recipe IS NULL
"""
# Each column is named for a field of Node or of Tensor.
_NODES = """
SELECT name, op_type, input_tensor_ids AS inputs, output_tensor_ids AS outputs, attributes, domain, opset, costed_as,
       module, doc_string, nullif(metadata::VARCHAR, '{{}}') AS metadata, parent_node_id AS parent, branch, bodies,
       device, exec_order, execution_time_us, kernel_id AS kernel, phase
FROM nodes WHERE {} ORDER BY model_id, node_id
"""
_TENSORS = """
SELECT name, dtype, declared_shape, is_stored, declared_role, value, stored_bytes,
       nullif(metadata::VARCHAR, '{{}}') AS metadata, deployment
FROM tensors WHERE {} ORDER BY model_id, tensor_id
"""

_IDS, _SHAPES = pa.list_(ID), pa.list_(SHAPE)
# The tables with many rows for a model, without the model's id and name.
LAYOUTS = {
    "nodes": Layout(
        {"node_id": ID, "name": TEXT, "module": TEXT, "topo_order": ID, "depth": ID, "input_tensor_ids": _IDS,
         "output_tensor_ids": _IDS, "exec_order": ID, "execution_time_us": pa.float64(), "bodies": TEXT,
         "doc_string": TEXT, "metadata": TEXT, "kernel_id": ID},
        {"costed_as": TEXT, "attributes": TEXT, "canonical_attributes": TEXT,
         "input_shapes": _SHAPES, "output_shapes": _SHAPES, "op": TEXT,
         "family": TEXT, "dtype": TEXT, "macs": COUNT, "flops": COUNT, "bytes_read": COUNT, "bytes_written": COUNT,
         "link_bytes": COUNT, "executions": COUNT, "unknown_reason": TEXT, "memory_bytes": COUNT, "params": COUNT,
         "is_constant": FLAG, "is_folded": FLAG, "op_type": TEXT, "domain": TEXT, "opset": ID, "device": TEXT,
         "parent_node_id": ID, "branch": TEXT, "phase": TEXT},
    ),
    "tensors": Layout(
        {"tensor_id": ID, "name": TEXT, "is_input": FLAG, "is_output": FLAG, "producer_node_id": ID, "buffer_id": ID,
         "metadata": TEXT},
        {"dtype": TEXT, "shape": SHAPE, "elements": COUNT, "bytes": COUNT, "role": TEXT, "params": COUNT,
         "unknown_reason": TEXT, "declared_shape": pa.list_(TEXT), "is_stored": FLAG,
         "declared_role": TEXT, "stored_bytes": pa.int64(), "value": pa.binary()},
    ),
    "edges": Layout(dict.fromkeys(["tensor_id", "src_node_id", "src_slot", "dst_node_id", "dst_slot"], ID)),
    "_lifetimes": Layout(dict.fromkeys(["tensor_id", "first_step", "last_step"], ID)),
}  # fmt: skip
_cost_columns = attrgetter(
    "op", "family", "dtype", "macs", "flops", "bytes_read", "bytes_written", "link_bytes", "executions",
    "unknown_reason",
)  # fmt: skip
_node_columns = attrgetter("op_type", "domain", "opset", "device", "parent", "branch", "phase")
_tensor_columns = attrgetter("declared_shape", "is_stored", "declared_role", "stored_bytes", "value")


@dataclass(slots=True)
class ModelRows:
    # Columns of `models` and of `_totals`, and the `details` of `_sources`.
    model: dict[str, Any]
    totals: dict[str, Any]
    details: str
    # By the names of `LAYOUTS`.
    tables: dict[str, list[Packed]]
    checksum: str
    binding: Binding
    # The first cause of anything unknown, for telling the user.
    unknown_reason: str | None

    @property
    def size_bytes(self) -> int:
        """About what its rows take once they are unpacked."""
        rows = sum(part.row_count for part in self.tables["nodes"] + self.tables["tensors"])
        packed = sum(part.size_bytes for parts in self.tables.values() for part in parts)
        return _MODEL_BYTES + _SHARED_BYTES * rows + packed


def rows_of(analysis: Analysis) -> ModelRows:
    graph, binding = analysis.graph, analysis.shapes.binding
    try:
        digest, tables = structure_digest(analysis), _tables(analysis)
        model = {
            "format": graph.format,
            "digest": digest,
            "producer": graph.producer,
            "dims": binding.dims,
            "standard_dims": binding.standard_dims,
            "config": None if graph.config is None else json_text(graph.config),
            "metadata": json_text(graph.metadata),
            "cost_version": analysis.cost_version,
            "input_tensor_ids": graph.inputs,
            "output_tensor_ids": graph.outputs,
            "base_model": graph.base_model,
            "recipe": graph.recipe,
        }
        details = json_text({name: getattr(graph, name) for name in _DETAILS} | {"guessed_dims": binding.guessed})
        checksum = sha256((json_text(model) + details).encode())
    except (UnicodeError, OverflowError, pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise ModelError(f"it holds text or a number that cannot be stored: {error}") from None
    totals = totals_row(analysis)
    for part in chain.from_iterable(tables.values()):
        checksum.update(part.own)
        checksum.update(part.kinds)
    return ModelRows(model, totals, details, tables, checksum.hexdigest(), binding, analysis.costs.first_unknown_reason)


def totals_row(analysis: Analysis) -> dict[str, Any]:
    totals = {name: analysis.costs.totals.get(name) for name in TOTALS}
    refuse_past_limit(totals.values())
    return totals | {"assumptions": analysis.assumptions}


def node_rows(analysis: Analysis) -> pa.Table:
    rows = LAYOUTS["nodes"].unpack([_nodes(analysis, span) for span in spans(len(analysis.graph.nodes))])
    columns = [c.dictionary_decode() if isinstance(c, pa.DictionaryArray) else c for c in rows.columns]
    return pa.table(columns, rows.column_names)


def _tables(analysis: Analysis) -> dict[str, list[Packed]]:
    graph, structure, lifetimes = analysis.graph, analysis.structure, analysis.costs.lifetimes
    is_input, is_output = np.zeros((2, len(graph.tensors)), bool)
    is_input[graph.inputs] = is_output[graph.outputs] = True
    written, writers, written_slots = structure.writes
    producers, output_slots = np.full((2, len(graph.tensors)), NO_ID, np.int32)
    producers[written], output_slots[written] = writers, written_slots
    read, readers, read_slots = structure.reads

    def tensors(span: slice) -> Packed:
        ends = {"is_input": is_input[span], "is_output": is_output[span]}
        return _tensors(analysis, span, producer_node_id=ids_array(producers[span], may_be_null=True), **ends)

    def edges(span: slice) -> Packed:
        return LAYOUTS["edges"].pack(
            tensor_id=ids_array(read[span]),
            src_node_id=ids_array(producers[read[span]], may_be_null=True),
            src_slot=ids_array(output_slots[read[span]], may_be_null=True),
            dst_node_id=ids_array(readers[span]),
            dst_slot=ids_array(read_slots[span], may_be_null=True),
        )

    def lives(span: slice) -> Packed:
        return LAYOUTS["_lifetimes"].pack(
            tensor_id=ids_array(lifetimes.tensor_ids[span]),
            first_step=ids_array(lifetimes.first[span]),
            last_step=ids_array(lifetimes.last[span]),
        )

    return {
        "nodes": [_nodes(analysis, span) for span in spans(len(graph.nodes))],
        "tensors": list(map(tensors, spans(len(graph.tensors)))),
        "edges": list(map(edges, spans(len(read)))),
        "_lifetimes": list(map(lives, spans(len(lifetimes.first)))),
    }


def _nodes(analysis: Analysis, span: slice) -> Packed:
    def describe(key: tuple[Any, ...]) -> tuple[Any, ...]:
        op, cost, params, is_constant, is_folded, stated = key
        inputs, outputs = tuple([s and s.shape for s in op.inputs]), tuple([s and s.shape for s in op.outputs])
        moved = None if None in (cost.bytes_read, cost.bytes_written) else cost.bytes_read + cost.bytes_written
        operator = op.costed_as, op.attributes.text, canonical_attributes(op).text, inputs, outputs
        return *operator, *_cost_columns(cost), moved, params, is_constant, is_folded, *stated

    graph, costs, structure = analysis.graph, analysis.costs, analysis.structure
    nodes = graph.nodes[span]
    timed_here = graph.dims is None or graph.dims == analysis.shapes.binding.dims
    found = analysis.shapes.ops, costs.nodes, costs.node_params, costs.is_constant, costs.is_folded
    return LAYOUTS["nodes"].pack_kinds(
        zip(*(values[span] for values in found), map(_node_columns, nodes)),
        describe,
        node_id=numbers_array(span),
        name=[node.name for node in nodes],
        module=[node.module for node in nodes],
        topo_order=ids_array(structure.steps[span]),
        depth=ids_array(np.asarray(analysis.topology.depths[span], np.int32)),
        input_tensor_ids=slots_array(structure.inputs, span),
        output_tensor_ids=slots_array(structure.outputs, span),
        exec_order=[node.exec_order for node in nodes],
        execution_time_us=[node.execution_time_us if timed_here else None for node in nodes],
        bodies=[_bodies(node) if node.bodies else None for node in nodes],
        doc_string=[node.doc_string for node in nodes],
        metadata=[json_text(node.metadata) if node.metadata else "{}" for node in nodes],
        kernel_id=[node.kernel for node in nodes],
    )


def _bodies(node: Node) -> str:
    # A list, because their order is the order in which they run.
    return json_text([{"name": name, **body._asdict()} for name, body in (node.bodies or {}).items()])


def _tensors(analysis: Analysis, span: slice, **columns: Any) -> Packed:
    def describe(key: tuple[Any, ...]) -> tuple[Any, ...]:
        spec, role, params, reason, (shape, *stated) = key
        return (
            spec.dtype,
            spec.shape,
            spec.elements,
            spec.bytes,
            role,
            params,
            reason,
            shape and _shape_texts(shape),
            *stated,
        )

    tensors, costs, shapes = analysis.graph.tensors[span], analysis.costs, analysis.shapes
    reasons = map(shapes.reasons.get, range(span.start, span.stop)) if shapes.reasons else repeat(None)
    return LAYOUTS["tensors"].pack_kinds(
        zip(shapes.specs[span], costs.roles[span], costs.tensor_params[span], reasons, map(_tensor_columns, tensors)),
        describe,
        tensor_id=numbers_array(span),
        name=[tensor.name for tensor in tensors],
        buffer_id=costs.buffers[span],
        metadata=[json_text(tensor.metadata) if tensor.metadata else "{}" for tensor in tensors],
        **columns,
    )


@dataclass(slots=True)
class StoredModel:
    """Compact enough to send to a worker, which builds the graph."""

    model: dict[str, Any]
    # Arrow streams.
    nodes: bytes
    tensors: bytes
    # For a variant that is made again from its base at other sizes.
    base: "StoredModel | None" = None

    def to_graph(self) -> Graph:
        given = self.model | {name: json.loads(self.model[name] or "null") for name in ("config", "metadata")}
        given |= json.loads(given.pop("details"))
        given["conditions"] = [Condition(*condition) for condition in given.get("conditions", ())]
        nodes = _objects(Node, self.nodes, attributes=attributes_from_json, bodies=_bodies_from)
        tensors = _objects(Tensor, self.tensors, declared_shape=_shape)
        graph = Graph(nodes=nodes, tensors=tensors, **given)
        if graph.recipe is None:
            return graph
        stated = pa.ipc.open_stream(self.tensors).read_all()["deployment"].to_pylist()
        graph = upgraded(graph, {tensor_id: json.loads(text) for tensor_id, text in enumerate(stated) if text})
        holds_at_any_sizes = graph.specialised_dims is None and not any(each.is_required for each in graph.conditions)
        graph.base = None if holds_at_any_sizes or self.base is None else self.base.to_graph()
        return graph


def fetch_models(connection: Connection, model_ids: Collection[int]) -> dict[int, StoredModel]:
    stored = _fetch(connection, model_ids)
    if variants := [model_id for model_id, each in stored.items() if each.model["base_model"]]:
        base_ids = dict(connection.execute(_BASES.format(among(variants))).fetchall())
        bases = stored | _fetch(connection, set(base_ids.values()) - stored.keys())
        for model_id, base_id in base_ids.items():
            stored[model_id].base = bases[base_id]
    return stored


def _fetch(connection: Connection, model_ids: Collection[int]) -> dict[int, StoredModel]:
    condition = among(model_ids)
    nodes = connection.sql(_NODES.format(condition)).to_arrow_table()
    tensors = connection.sql(_TENSORS.format(condition)).to_arrow_table()
    stored = {}
    first_node = first_tensor = 0
    for model in fetch_dicts(connection, _MODELS.format(condition)):
        model_id, node_count, tensor_count = map(model.pop, ("model_id", "node_count", "tensor_count"))
        stored[model_id] = StoredModel(
            model, _part(nodes, first_node, node_count), _part(tensors, first_tensor, tensor_count)
        )
        first_node += node_count
        first_tensor += tensor_count
    return stored


def _part(table: pa.Table, start: int, length: int) -> bytes:
    # A slice itself would be pickled with all of its parent's memory.
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
        stream.write_table(table.slice(start, length))
    return sink.getvalue().to_pybytes()


def _objects(kind: Any, stream: bytes, **converters: Callable[[Any], Any]) -> list[Any]:
    """One of the dataclass `kind` for each row."""
    converters["metadata"] = json.loads
    objects: list[Any] = []
    for batch in pa.ipc.open_stream(stream):
        objects += map(kind, *(_values(batch[field.name], converters.get(field.name)) for field in fields(kind)))
    return objects


def _values(array: pa.Array, convert: Callable[[Any], Any] | None) -> Iterable[Any]:
    if array.null_count == len(array):
        return repeat(None, len(array))
    if pa.types.is_list(array.type):
        members = tuple(array.values.to_pylist())
        values: list[Any] = [members[start:end] for start, end in pairwise(array.offsets.to_pylist())]
        if array.null_count:
            values = [value if is_valid else None for value, is_valid in zip(values, array.is_valid().to_pylist())]
    else:
        values = array.to_pylist()
    return values if convert is None else [None if value is None else convert(value) for value in values]


@lru_cache(maxsize=16_384)
def _shape_texts(shape: tuple[Dim, ...]) -> tuple[str | None, ...]:
    return tuple([dim if dim is None else str(dim) for dim in shape])


@lru_cache(maxsize=16_384)
def _shape(texts: tuple[str | None, ...]) -> tuple[Dim, ...]:
    return tuple([int(t) if t and t.isascii() and t.isdecimal() and len(t) <= 19 else t for t in texts])


def _bodies_from(text: str) -> dict[str, Body]:
    return {body["name"]: Body(tuple(body["inputs"]), tuple(body["outputs"])) for body in json.loads(text)}
