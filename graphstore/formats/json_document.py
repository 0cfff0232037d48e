"""Models written as JSON. A file is parsed once, and each layout is asked whether it is one of its own."""

import re
from importlib import import_module

from graphstore.errors import ModelError, NotAModelError
from graphstore.formats import MODEL_SUFFIXES, checkpoint, llm
from graphstore.formats.fields import Field, parse_json
from graphstore.formats.source import CONFIG, ReadOptions, Source, file_name
from graphstore.ir.graph import Graph
from graphstore.limits import MAX_JSON_BYTES, MAX_NODES, check_limit

# Modules with `recognises_document(document)` and `read_document(document, options)`, asked in this order.
_LAYOUTS = ("native", "trustformers", "forgellm", "tensorlogic", "llm")

# What tells a damaged model from other JSON. A vocabulary has such words as keys too, but maps them to numbers.
_SIGN_OF_A_MODEL = re.compile(
    rb'"(?:(?:model_type|op_type|operation_type|json_output)"\s*:\s*["{]'
    rb'|(?:root_nodes|architectures)"\s*:\s*\['
    rb'|tensors"\s*:\s*\[\s*"'
    rb'|(?:LoadWeight|Einsum|ElemUnary|ElemBinary)"\s*:\s*\{'
    rb'|op"\s*:\s*\{\s*"Input"'
    rb'|(?:graphstore_graph|next_node_id)"\s*:)'
)
# In every layout, each node has one of these.
_KEYS_OF_A_NODE = (b'"op_type"', b'"operation_type"', b'"op"')
# Past this size, a file is parsed only if it shows a sign. Tokenizers and profiles run to hundreds of megabytes.
_SMALL_BYTES = 2**20
_MAX_NUMBERS = 100
_NOT_A_MODEL = (
    "JSON, but not a model that graphstore reads. Give it an LLM's config.json, "
    "or a graph written by graphstore, trustformers, forgellm or tensorlogic"
)


def read(source: Source, options: ReadOptions) -> Graph:
    name = file_name(source).name
    if name.endswith(checkpoint.INDEX_SUFFIX):
        return checkpoint.read(source, options)
    document = _parse(source)
    if isinstance(document.value, dict) and not _is_vocabulary(document):
        layouts = (import_module(f"graphstore.formats.{name}") for name in _LAYOUTS)
        layout = next((layout for layout in layouts if layout.recognises_document(document)), None)
        is_config = name.lower() == CONFIG and layout in (None, llm)
        if is_config and (graph := checkpoint.read_folder(source, document, options)):
            return graph
        if layout:
            return layout.read_document(document, options)
    raise (ModelError if _is_named_as_a_model(source) else NotAModelError)(_NOT_A_MODEL)


def _is_vocabulary(document: Field) -> bool:
    """Any layout's keys may be among its words."""
    return len(document.value) > _MAX_NUMBERS and all(type(value) is int for value in document.value.values())


def _parse(source: Source) -> Field:
    with source.open() as stream:
        data = stream.read(_SMALL_BYTES)
        if len(data) == _SMALL_BYTES:
            data += stream.read(MAX_JSON_BYTES + 1 - _SMALL_BYTES)
    if len(data) > _SMALL_BYTES and not _claims_to_be_a_model(data, source):
        raise NotAModelError(_NOT_A_MODEL)
    if len(data) > MAX_JSON_BYTES:
        raise ModelError(f"too many bytes of JSON: the limit is {MAX_JSON_BYTES:,}")
    if len(data) > MAX_NODES:
        # Parsing so many would take a minute and gigabytes.
        text = data.replace(b"\0", b"")
        check_limit(max(map(text.count, _KEYS_OF_A_NODE)), MAX_NODES, "nodes")
    try:
        return parse_json(data)
    except ModelError as error:
        raise error if _claims_to_be_a_model(data, source) else NotAModelError(str(error)) from None


def _claims_to_be_a_model(data: bytes, source: Source) -> bool:
    is_named = _is_named_as_a_model(source) or file_name(source).name == CONFIG
    return is_named or _SIGN_OF_A_MODEL.search(data.replace(b"\0", b"")) is not None


def _is_named_as_a_model(source: Source) -> bool:
    return file_name(source).suffix.lower() in MODEL_SUFFIXES
