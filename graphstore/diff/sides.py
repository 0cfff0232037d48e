"""One model in the form that matching needs: vertices that point to their neighbours, in a structural order."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from duckdb import DuckDBPyConnection as Connection

from graphstore.db.catalog import model_id_of
from graphstore.db.result import Result
from graphstore.ops.registry import traits_of

Shape = tuple[int | None, ...] | None

_MODEL = """
SELECT s.*, digest, input_tensor_ids, output_tensor_ids
FROM model_summary s JOIN models USING (model_id) WHERE model_id = {}
"""
_TENSORS = """
SELECT name, dtype, shape, is_stored, CASE WHEN role IN ('constant', 'table') THEN value END
FROM tensors WHERE model_id = {} ORDER BY tensor_id
"""
_NODES = """
SELECT node_id, name, module, op, op_type, domain, costed_as, attributes, branch, flops, memory_bytes, params,
       is_constant, opset, input_tensor_ids, output_tensor_ids, bodies
FROM nodes WHERE model_id = {} ORDER BY topo_order
"""


class Value(NamedTuple):
    """What is compared of a tensor. The numbers in a weight are not."""

    dtype: str | None
    shape: Shape
    is_stored: bool
    constant: bytes | None


@dataclass(slots=True, eq=False)
class Vertex:
    """A node or, without a `node_id`, one of the model's inputs or outputs."""

    name: str
    op: str
    op_type: str
    reads: tuple[Value | None, ...] = ()
    writes: tuple[Value | None, ...] = ()
    node_id: int | None = None
    domain: str = ""
    attributes: str = "{}"
    branch: str | None = None
    module: str | None = None
    flops: int | None = 0
    memory_bytes: int | None = 0
    params: int | None = 0
    is_constant: bool = False
    # A `Constant`: it matters only as an operand, as an initializer does.
    is_literal: bool = False
    # For each input slot and then each result of its bodies: the writer, and which of its outputs.
    sources: list["Vertex | None"] = field(default_factory=list)
    source_slots: list[int] = field(default_factory=list)
    # Each reader, with its input slot.
    readers: list[tuple["Vertex", int]] = field(default_factory=list)
    # Set by `ordering`. Equal labels mean that two vertices differ in nothing but their neighbours.
    label: int = 0
    position: int = -1
    # Its counterpart in the other model.
    partner: "Vertex | None" = None

    @property
    def output_shapes(self) -> tuple[Shape, ...]:
        return tuple([value and value.shape for value in self.writes])


class Side(NamedTuple):
    summary: dict[str, Any]
    inputs: list[Vertex]
    # In topological order.
    nodes: list[Vertex]
    outputs: list[Vertex]
    opsets: dict[str, int | None]

    @property
    def vertices(self) -> list[Vertex]:
        return self.inputs + self.nodes + self.outputs


def load_side(connection: Connection, model: str) -> Side:
    model_id = model_id_of(connection, model)
    (summary,) = Result(connection.sql(_MODEL.format(model_id)).to_arrow_table()).to_dicts()
    names, values = _load_tensors(connection, model_id)
    writers: dict[int | None, tuple[Vertex, int]] = {}

    def connect(vertex: Vertex, tensor_ids: list[int | None]) -> Vertex:
        for slot, tensor_id in enumerate(tensor_ids):
            source, source_slot = writers.get(tensor_id, (None, 0))
            vertex.sources.append(source)
            vertex.source_slots.append(source_slot)
            if source is not None:
                source.readers.append((vertex, slot))
        return vertex

    side = Side(summary, [], [], [], {})
    for tensor_id in summary["input_tensor_ids"]:
        side.inputs.append(Vertex(names[tensor_id], "(input)", "(input)", writes=(values[tensor_id],)))
        writers[tensor_id] = side.inputs[-1], 0
    for row in connection.execute(_NODES.format(model_id)).fetchall():
        (
            node_id,
            name,
            module,
            op,
            op_type,
            domain,
            costed_as,
            attributes,
            branch,
            *costs,
            opset,
            inputs,
            outputs,
            bodies,
        ) = row
        side.opsets.setdefault(domain or "ai.onnx", opset)
        if (rule := traits_of(costed_as)).traits.is_source:
            attributes = "{}"  # they hold only its name or its data
        reads, writes = tuple(map(values.get, inputs)), tuple(map(values.get, outputs))
        vertex = Vertex(name, op, op_type, reads, writes, node_id, domain, attributes, branch, module, *costs)
        vertex.is_literal = rule.traits.is_source and rule.traits.is_pure
        if bodies:
            inputs += [t for body in sorted(json.loads(bodies), key=lambda body: body["name"]) for t in body["outputs"]]
        side.nodes.append(connect(vertex, inputs))
        for slot, tensor_id in enumerate(outputs):
            if tensor_id is not None:
                writers[tensor_id] = vertex, slot
    for tensor_id in summary["output_tensor_ids"]:
        side.outputs.append(
            connect(Vertex(names[tensor_id], "(output)", "(output)", (values[tensor_id],)), [tensor_id])
        )
    return side


def _load_tensors(connection: Connection, model_id: int) -> tuple[list[str], dict[int, Value]]:
    rows = connection.execute(_TENSORS.format(model_id)).fetchall()
    distinct: dict[Value, Value] = {}
    values = {}
    for tensor_id, (_, dtype, shape, is_stored, constant) in enumerate(rows):
        value = Value(dtype, None if shape is None else tuple(shape), is_stored, constant)
        values[tensor_id] = distinct.setdefault(value, value)
    return [row[0] for row in rows], values


def assign_labels(vertices: list[Vertex]) -> None:
    """Labels are ranks, not hashes of text, which Python would salt differently in each run."""
    keys = [(v.op_type, v.domain, v.attributes, v.branch, v.reads, v.writes) for v in vertices]
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys), key=repr))}
    for vertex, key in zip(vertices, keys):
        vertex.label = ranks[key]


def structural_order(side: Side, outputs: list[Vertex]) -> list[Vertex]:
    """Depth first from the outputs, through input slots in turn; then whatever no output needs."""
    order: list[Vertex] = []
    _visit(outputs, order)
    dead = [vertex for vertex in side.nodes if vertex.position < 0]
    if dead:
        _visit(_dead_ends(dead), order)
    return [vertex for vertex in order if vertex.node_id is not None and not vertex.is_literal]


def _visit(roots: Iterable[Vertex], order: list[Vertex]) -> None:
    for root in roots:
        stack = [(root, iter(root.sources))]
        while stack:
            vertex, sources = stack[-1]
            for source in sources:
                if source is not None and source.position < 0:
                    stack.append((source, iter(source.sources)))
                    break
            else:
                stack.pop()
                vertex.position = len(order)
                order.append(vertex)


def _dead_ends(dead: list[Vertex]) -> list[Vertex]:
    """Sorted by where they branch off, which an edit elsewhere leaves alone; ties go by all that surrounds them."""
    branch_points: dict[Vertex, int] = {}
    for vertex in dead:
        branch_points[vertex] = max([branch_points.get(s, s.position) for s in vertex.sources if s], default=-1)
    colours = {vertex: vertex.label for vertex in dead}
    for sweep in (dead, dead[::-1], dead):
        for vertex in sweep:
            above = [colours.get(source, source.position) if source else 0 for source in vertex.sources]
            below = sorted([(colours[reader], slot) for reader, slot in vertex.readers])
            colours[vertex] = hash((colours[vertex], *above, *vertex.source_slots, *below))
    ends = [vertex for vertex in dead if not vertex.readers]
    return sorted(ends, key=lambda vertex: (branch_points[vertex], vertex.label, colours[vertex]))
