"""Any transformers model from its config: built on the meta device, exported, and read as a .pt2 archive is.

The other modules here import torch and transformers, and so are imported only when a model is traced.
"""

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from threading import Lock

from graphstore.analysis.bind import Binder
from graphstore.analysis.results import Sizes
from graphstore.errors import ModelError, missing_extra
from graphstore.formats.fields import Field
from graphstore.formats.quantization.storage import quantize_inputs
from graphstore.formats.sentence import SENTENCE_MODULES, add_sentence_modules
from graphstore.formats.source import ReadOptions
from graphstore.ir.dims import size_of
from graphstore.ir.graph import Graph

# A trace changes the state of the whole process, and a Dask worker runs tasks in threads.
_ONE_AT_A_TIME = Lock()


def can_trace() -> bool:
    return all(map(find_spec, ("torch", "transformers")))


def trace_config(config: Field, options: ReadOptions) -> Graph:
    """Its dimensions stay free where torch allows. The graph's conditions say where they do not."""
    try:
        return _trace(config, options.dtype, options.dims, is_static=False)
    except ModelError:
        if not options.dims:
            raise
    # The model may refuse only these sizes, which is no reason not to store it.
    return _trace(config, options.dtype, {}, is_static=False)


def _trace(config: Field, dtype: str | None, dims: Mapping[str, int], is_static: bool) -> Graph:
    if not can_trace():
        raise ModelError(str(missing_extra("torch", f"tracing a model of type {config['model_type'].text()!r}")))
    from graphstore.formats.trace.export import graph_of_config

    with _ONE_AT_A_TIME:
        graph = graph_of_config(config, dtype, dims, is_static)
    graph.metadata |= {"built_from": "trace", "trace_dtype": dtype, "trace_assumptions": list(graph.assumptions)}
    return graph


def retraced(graph: Graph, sizes: Sizes) -> Graph:
    """`graph` itself, unless it is a trace that does not hold at these sizes. Then its config is traced again.

    If that fails, the result is `graph` with a condition that says why, so that its costs are unknown.
    """
    if graph.metadata.get("built_from") != "trace" or graph.config is None:
        return graph
    bound = Binder(graph, sizes).sizes
    broken = next((c for c in graph.conditions if c.is_required and size_of(c.expression, bound) == 0), None)
    if broken is None:
        return graph
    try:
        fresh = _trace(Field(graph.config), graph.metadata.get("trace_dtype"), bound, is_static=True)
    except ModelError as error:
        message = f"its trace holds only where {broken.expression}, and it cannot be traced again: {error}"
        return replace(graph, conditions=[c._replace(message=message) if c is broken else c for c in graph.conditions])
    add_sentence_modules(fresh, graph.metadata.get(SENTENCE_MODULES, []))
    _keep_storage(graph, fresh)
    quantize_inputs(fresh)
    fresh.assumptions += graph.metadata.get("checkpoint", {}).get("assumptions", [])
    fresh.assumptions += [text for text in graph.assumptions if text not in graph.metadata.get("trace_assumptions", ())]
    # The sizes that it was last costed at still stand where `sizes` is silent.
    return replace(fresh, name=graph.name, dims=graph.dims, metadata=graph.metadata | fresh.metadata)


def _keep_storage(old: Graph, fresh: Graph) -> None:
    """A checkpoint's headers may have told how each weight is stored, which the config does not."""
    stored = {tensor.name: tensor for tensor in old.tensors if tensor.is_stored and tensor.declared_role != "constant"}
    for tensor_id, tensor in enumerate(fresh.tensors):
        saved = stored.pop(tensor.name, None) if tensor.is_stored else None
        if saved and saved.declared_shape == tensor.declared_shape:
            fresh.tensors[tensor_id] = replace(saved)
    fresh.tensors += [replace(tensor) for tensor in stored.values()]
