"""graphstore's own JSON document, written and read. docs/json-formats.md specifies it."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from graphstore.analysis.old_variants import upgraded
from graphstore.formats.fields import Field
from graphstore.formats.source import ReadOptions
from graphstore.ir.dims import Dim
from graphstore.ir.dtypes import find_dtype
from graphstore.ir.graph import (
    Body,
    Condition,
    Graph,
    Node,
    Phase,
    Role,
    Tensor,
    attributes_of,
    json_text,
    qualified,
)
from graphstore.limits import MAX_RANK

# The key that marks a document as ours, and the number under it. A change that an older reader would
# misread needs a new number; a key that it can ignore does not.
VERSION_KEY = "graphstore_graph"
VERSION = 3


class _Key(NamedTuple):
    """One key of an object of the document."""

    read: Callable[[Field], Any]
    # Gives None where the value is the default, and the key is then left out.
    write: Callable[[Any], Any] = lambda value: value
    is_required: bool = False
    # The field of the graph, node or tensor, where its name is not the key's.
    field: str | None = None


def _write(keys: dict[str, _Key], item: Any) -> dict[str, Any]:
    values = ((name, key, getattr(item, key.field or name)) for name, key in keys.items())
    return {name: plain for name, key, value in values if value is not None and (plain := key.write(value)) is not None}


def _read(keys: dict[str, _Key], source: Field) -> dict[str, Any]:
    given = source.object()
    present = ((name, key) for name, key in keys.items() if key.is_required or given.get(name) is not None)
    return {key.field or name: key.read(source[name]) for name, key in present}


def _unless_empty(value: Any) -> Any:
    return value or None


def _strict(value: dict[str, Any]) -> dict[str, Any]:
    """A copy, as the database would hold it."""
    return json.loads(json_text(value))


def _id(field: Field) -> int:
    return field.integer(0, 2**31 - 1)


def _sizes(field: Field) -> dict[str, int]:
    return {name: size.integer() for name, size in field.entries().items()}


def _one_of(choices: Any) -> Callable[[Field], str]:
    def read(field: Field) -> str:
        if field.text() not in get_args(choices):
            raise field.error(f"must be one of {', '.join(get_args(choices))}")
        return field.value

    return read


def _dtype(field: Field) -> str:
    if not (dtype := find_dtype(field.text())):
        raise field.error(f"is {field.value!r}, which is no dtype")
    return dtype


def _shape(field: Field) -> tuple[Dim, ...]:
    return tuple(dim.value if isinstance(dim.value, str | None) else dim.integer() for dim in field.items())


def _data(field: Field) -> bytes:
    try:
        return bytes.fromhex(field.text())
    except ValueError:
        raise field.error("must be hexadecimal") from None


def _bodies(field: Field) -> dict[str, Body] | None:
    return {b["name"].text(): Body(b["inputs"].integers(), b["outputs"].integers()) for b in field.items()} or None


def _body_documents(bodies: dict[str, Body]) -> list[dict[str, Any]] | None:
    return [{"name": name, "inputs": list(b.inputs), "outputs": list(b.outputs)} for name, b in bodies.items()] or None


def _node(source: Field, number: int) -> Node:
    given = _read(_NODE, source)
    return Node(given.pop("name", f"{given['op_type']}_{number}"), **given)


def _node_document(node: Node) -> dict[str, Any]:
    document = _write(_NODE, node)
    if node.costed_as == qualified(node.domain, node.op_type):
        del document["costed_as"]
    return document


_TEXT, _ID = _Key(Field.text), _Key(_id)
_REQUIRED_TEXT = _Key(Field.text, is_required=True)
_METADATA = _Key(Field.object, lambda metadata: _strict(metadata) or None)
_SLOTS = _Key(lambda field: tuple([_id(slot) if slot else None for slot in field.items()]), list, is_required=True)
_PORTS = _Key(lambda field: list(field.integers()), list, is_required=True)

# Version 2 had this in the tensors of a variant.
_DEPLOYMENT = {
    "written_dtype": _Key(_dtype),
    "bytes": _Key(Field.integer),
    "part": _Key(lambda field: field.integers(-MAX_RANK), list),
    "is_last_only": _Key(Field.flag, _unless_empty),
    "like": _ID,
    "inside": _ID,
}
_TENSOR = {
    "name": _REQUIRED_TEXT,
    "dtype": _Key(_dtype),
    "shape": _Key(_shape, list, field="declared_shape"),
    "stored": _Key(Field.flag, _unless_empty, field="is_stored"),
    "role": _Key(_one_of(Role), field="declared_role"),
    "data": _Key(_data, bytes.hex, field="value"),
    "stored_bytes": _Key(Field.integer),
    "metadata": _METADATA,
}
_NODE = {
    "name": _TEXT,
    "op_type": _REQUIRED_TEXT,
    "domain": _Key(Field.text, _unless_empty),
    "opset": _ID,
    "costed_as": _TEXT,
    "inputs": _SLOTS,
    "outputs": _SLOTS,
    "attributes": _Key(lambda field: attributes_of(field.object()), lambda values: json.loads(values.text) or None),
    "module": _TEXT,
    "doc_string": _TEXT,
    "metadata": _METADATA,
    "bodies": _Key(_bodies, _body_documents),
    "parent": _ID,
    "branch": _TEXT,
    "device": _TEXT,
    "exec_order": _ID,
    "execution_time_us": _Key(Field.number, lambda time: time if math.isfinite(time) else None),
    "kernel": _ID,
    "phase": _Key(_one_of(Phase), lambda phase: None if phase == "forward" else phase),
}
_CONDITION = {"expression": _REQUIRED_TEXT, "message": _REQUIRED_TEXT, "is_required": _Key(Field.flag)}
_GRAPH = {
    "name": _TEXT,
    "format": _TEXT,
    "producer": _TEXT,
    "config": _Key(Field.object, _strict),
    "metadata": _METADATA,
    "dims": _Key(_sizes),
    "example_dims": _Key(_sizes, _unless_empty),
    "dim_aliases": _Key(lambda field: {n: a.optional_text() for n, a in field.entries().items()}, _unless_empty),
    "derived_dims": _Key(lambda field: {n: text.text() for n, text in field.entries().items()}, _unless_empty),
    "guessed_dims": _Key(lambda field: [name.text() for name in field.items()], _unless_empty),
    "assumptions": _Key(lambda field: [sentence.text() for sentence in field.items()], _unless_empty),
    "conditions": _Key(
        lambda field: [Condition(**_read(_CONDITION, condition)) for condition in field.items()],
        lambda conditions: [_write(_CONDITION, condition) for condition in conditions] or None,
    ),
    "base_model": _TEXT,
    "recipe": _TEXT,
    "specialised_dims": _Key(_sizes),
    "inputs": _PORTS,
    "outputs": _PORTS,
    "tensors": _Key(
        lambda field: [Tensor(**_read(_TENSOR, tensor)) for tensor in field.items()],
        lambda tensors: [_write(_TENSOR, tensor) for tensor in tensors],
        is_required=True,
    ),
    "nodes": _Key(
        lambda field: [_node(node, number) for number, node in enumerate(field.items())],
        lambda nodes: list(map(_node_document, nodes)),
        is_required=True,
    ),
}


def to_document(graph: Graph) -> dict[str, Any]:
    """Plain values that `json.dump` writes as strict JSON."""
    # Only a variant would be misread by a reader of the first version.
    return {VERSION_KEY: VERSION if graph.recipe else 1} | _write(_GRAPH, graph)


def _whole_if_it_is(text: str) -> int | float:
    return int(number) if (number := float(text)).is_integer() else number


def recognises_document(document: Field) -> bool:
    return VERSION_KEY in document.object()


def read_document(document: Field, options: ReadOptions) -> Graph:
    if (version := document[VERSION_KEY].integer(1)) > VERSION:
        raise document[VERSION_KEY].error(f"is {version}, and this graphstore reads up to {VERSION}", "Upgrade it")
    if isinstance(document[VERSION_KEY].value, float):
        # Some tools write every number as a float, so the ids and sizes in attributes are floats too.
        document = Field(json.loads(json.dumps(document.value), parse_float=_whole_if_it_is))
    given = _read(_GRAPH, document)
    graph = Graph(given.pop("name", "graph"), given.pop("format", "graphstore"), **given)
    for tensor in graph.tensors:
        tensor.dtype = tensor.dtype or options.dtype
    if version != 2:
        return graph
    tensors = enumerate(document["tensors"].items())
    return upgraded(graph, {t: _read(_DEPLOYMENT, held) for t, tensor in tensors if (held := tensor.get("deployment"))})
