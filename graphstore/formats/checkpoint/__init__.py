"""safetensors checkpoints: the graph from the config, and each weight's type and bytes from the headers."""

import re
from collections import Counter
from dataclasses import replace

from graphstore.formats import llm, read_graph
from graphstore.formats.checkpoint.files import INDEX_SUFFIX as INDEX_SUFFIX
from graphstore.formats.checkpoint.files import (
    Checkpoint,
    NotDownloadedError,
    entry_for,
    files_of_config,
    files_with,
    read_checkpoint,
)
from graphstore.formats.checkpoint.overlay import as_saved, lay_over
from graphstore.formats.checkpoint.packing import Weight, weights_in
from graphstore.formats.fields import Field
from graphstore.formats.llm.layer_lists import UnsupportedConfigError
from graphstore.formats.quantization.schemes import scheme_of
from graphstore.formats.quantization.storage import ASK_FOR_CHECKPOINT, COMPUTE_DTYPES, quantize_inputs, stated_dtype
from graphstore.formats.source import CONFIG, ReadOptions, Source, file_name
from graphstore.formats.weights import note_missing_data, weights_only
from graphstore.ir.dtypes import INDEX_DTYPES
from graphstore.ir.graph import Graph, Tensor

_FORMAT = "safetensors"
_EXPORT = "export the model to ONNX or .pt2"
# What modules register as buffers, and a file shows no differently from parameters.
_BUFFER = re.compile(r"(running_(mean|var)|inv_freq|masked_bias|e_score_correction_bias|\.([kv]|kv)_scale)$")


def read(source: Source, options: ReadOptions) -> Graph:
    """`source` is any file of a checkpoint."""
    name, names = file_name(source).name, source.neighbours()
    if entry_for(name, names) == CONFIG and (config := source.beside(CONFIG)):
        return read_graph(config, options)
    reason = f"a safetensors file has no graph. For its compute, put its config.json beside it, or {_EXPORT}"
    return _without_graph(read_checkpoint(source, files_with(name, names)), Field({}), reason)


def read_with_config(source: Source, config: Field, options: ReadOptions) -> Graph | None:
    """None if there is no checkpoint beside the config."""
    if not (files := files_of_config(source.neighbours())):
        return None
    is_known = llm.recognises_document(config)
    try:
        checkpoint = read_checkpoint(source, files)
    except NotDownloadedError:
        if not is_known:
            raise
        graph = llm.read_document(config, options)
        graph.assumptions.append("its weights are not downloaded, so their types are the config's; download them")
        return graph
    if not is_known:
        return _without_graph(checkpoint, config, f"its config.json has no model_type. For its compute, {_EXPORT}")
    try:
        # --dtype asks what the model would take in another type than it is saved in.
        return llm.read_document(config, options) if options.dtype else _with_graph(checkpoint, config, options)
    except UnsupportedConfigError as error:
        return _without_graph(checkpoint, config, str(error))


def _with_graph(checkpoint: Checkpoint, config: Field, options: ReadOptions) -> Graph:
    if not stated_dtype(config):
        # As transformers does, it runs in the type that it was saved in.
        sizes: Counter[str | None] = Counter()
        for saved in checkpoint.tensors.values():
            sizes[saved.dtype] += saved.bytes * (saved.dtype in COMPUTE_DTYPES)
        if +sizes:
            config = Field(config.object() | {"dtype": sizes.most_common(1)[0][0]})
    graph, rename = llm.graph_of(config, options), None
    if graph.metadata["built_from"] == "trace":
        from graphstore.formats.checkpoint.renaming import renaming_for

        rename = renaming_for(config)
    graph.assumptions = [text for text in graph.assumptions if not text.endswith(ASK_FOR_CHECKPOINT)]
    before = len(graph.assumptions)
    lay_over(graph, weights_in(checkpoint.tensors), rename)
    note_missing_data(graph, checkpoint.missing_bytes)
    graph.metadata["checkpoint"] = {"tensors": len(checkpoint.tensors), "assumptions": graph.assumptions[before:]}
    return quantize_inputs(graph)


def _without_graph(checkpoint: Checkpoint, config: Field, reason: str) -> Graph:
    scheme = scheme_of(config)
    tensors = [_logical(name, weight, scheme) for name, weight in weights_in(checkpoint.tensors).items()]
    graph = weights_only(config.get("model_type", "checkpoint").text(), _FORMAT, tensors, reason)
    graph.config = config.value or None
    note_missing_data(graph, checkpoint.missing_bytes)
    return graph


def _logical(name: str, weight: Weight, scheme: Field) -> Tensor:
    tensor = as_saved(weight)
    if weight.is_packed:
        # The header gives at most the number of its values, and not how they are arranged.
        if (bits := weight.stated_bits(scheme)) is None:
            return replace(tensor, name=name, dtype=None, declared_shape=None)
        count = 8 * weight.values.bytes // bits
        shape = tensor.declared_shape if count == weight.values.elements else (count,)
        return replace(tensor, name=name, dtype=weight.dtype_at(bits), declared_shape=shape)
    is_mask = name.endswith("bias") and len(weight.values.shape) == 4 and weight.values.shape[:2] == (1, 1)
    if is_mask or tensor.dtype in INDEX_DTYPES or _BUFFER.search(name):
        tensor.declared_role = "table"
    return tensor
