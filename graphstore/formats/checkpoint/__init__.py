"""safetensors checkpoints: the graph from the config, and each weight's type and bytes from the headers."""

import re
from collections import Counter
from dataclasses import replace

from graphstore.formats import llm, read_graph
from graphstore.formats.checkpoint.files import INDEX_SUFFIX as INDEX_SUFFIX
from graphstore.formats.checkpoint.files import (
    Checkpoint,
    Folder,
    NotDownloadedError,
    files_of_config,
    files_with,
    read_checkpoint,
    stated_weights,
)
from graphstore.formats.checkpoint.overlay import as_saved, lay_over
from graphstore.formats.checkpoint.packing import Weight, weights_in
from graphstore.formats.checkpoint.side_files import sentence_modules, with_quantization
from graphstore.formats.fields import Field
from graphstore.formats.llm.layer_lists import UnsupportedConfigError
from graphstore.formats.quantization.schemes import Scheme, scheme_of
from graphstore.formats.quantization.storage import ASK_FOR_CHECKPOINT, COMPUTE_DTYPES, quantize_inputs, stated_dtype
from graphstore.formats.sentence import add_sentence_modules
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
    folder = Folder(source)
    entry = folder.entry_for(file_name(source).name)
    if entry == CONFIG and (config := source.beside(CONFIG)):
        return read_graph(config, options)
    reason = f"a safetensors file has no graph. For its compute, put its config.json beside it, or {_EXPORT}"
    return _without_graph(read_checkpoint(source, files_with(entry, folder.names)), Field({}), reason)


def read_folder(source: Source, config: Field, options: ReadOptions) -> Graph | None:
    """The model of a config.json and of what stands beside it. None if that is no model's config."""
    files = files_of_config(source.neighbours(), stated_weights(config))
    if not llm.recognises_document(config):
        reason = f"its config.json has no model_type. For its compute, {_EXPORT}"
        return _without_graph(read_checkpoint(source, files), config, reason) if files else None
    config, modules = with_quantization(source, config), sentence_modules(source)
    if any(module["kind"] == "Pooling" for module in modules):
        config = _without_head(config)
    graph = _read_model(source, files, config, options)
    add_sentence_modules(graph, modules)
    return graph


def _without_head(config: Field) -> Field:
    """Sentence Transformers loads the bare model, whichever class was saved."""
    names = [item.text() for item in config.get("architectures", []).items()]
    return Field(config.value | {"architectures": [re.sub(r"For[A-Z]\w+$", "Model", name) for name in names]})


def _read_model(source: Source, files: list[str], config: Field, options: ReadOptions) -> Graph:
    if not files:
        return llm.read_document(config, options)
    try:
        checkpoint = read_checkpoint(source, files)
    except NotDownloadedError:
        graph = llm.read_document(config, options)
        graph.assumptions.append("its weights are not downloaded, so their types are the config's; download them")
        return graph
    weights = weights_in(checkpoint.tensors, Scheme(scheme_of(config)))
    is_quantized = any(weight.is_packed or weight.extras for weight in weights.values())
    try:
        # --dtype asks what the model would take in another type than it is saved in, but unpacks nothing.
        if options.dtype and not (is_quantized and options.dtype in COMPUTE_DTYPES):
            return llm.read_document(config, options)
        return _with_graph(checkpoint, weights, config, options)
    except UnsupportedConfigError as error:
        return _without_graph(checkpoint, config, str(error))


def _with_graph(checkpoint: Checkpoint, weights: dict[str, Weight], config: Field, options: ReadOptions) -> Graph:
    if not stated_dtype(config):
        # As transformers does, it runs in the type that it was saved in.
        sizes: Counter[str | None] = Counter()
        for saved in checkpoint.tensors.values():
            if saved.dtype in COMPUTE_DTYPES:
                sizes[saved.dtype] += saved.bytes
        if +sizes:
            config = Field(config.object() | {"dtype": sizes.most_common(1)[0][0]})
    graph, rename = llm.graph_of(config, options), None
    if graph.metadata["built_from"] == "trace":
        from graphstore.formats.checkpoint.renaming import renaming_for

        rename = renaming_for(config)
    graph.assumptions = [text for text in graph.assumptions if not text.endswith(ASK_FOR_CHECKPOINT)]
    before = len(graph.assumptions)
    lay_over(graph, weights, rename)
    if options.dtype:
        for tensor in graph.tensors:
            if tensor.is_stored and tensor.declared_role in ("weight", "table") and tensor.dtype in COMPUTE_DTYPES:
                tensor.dtype = options.dtype
    note_missing_data(graph, checkpoint.missing_bytes)
    graph.metadata["checkpoint"] = {"tensors": len(checkpoint.tensors), "assumptions": graph.assumptions[before:]}
    return quantize_inputs(graph)


def _without_graph(checkpoint: Checkpoint, config: Field, reason: str) -> Graph:
    weights = weights_in(checkpoint.tensors, Scheme(scheme_of(config)))
    tensors = [_logical(name, weight) for name, weight in weights.items()]
    graph = weights_only(config.get("model_type", "checkpoint").text(), _FORMAT, tensors, reason)
    graph.config = config.value or None
    note_missing_data(graph, checkpoint.missing_bytes)
    return graph


def _logical(name: str, weight: Weight) -> Tensor:
    tensor = as_saved(weight)
    if weight.is_packed:
        # The header gives at most the number of its values, and not how they are arranged.
        tensor.stored_bytes = weight.bytes
        if weight.packing is None:
            return replace(tensor, name=name, dtype=None, declared_shape=None)
        shape = tensor.declared_shape if weight.elements == weight.values.elements else (weight.elements,)
        return replace(tensor, name=name, dtype=weight.packing.dtype, declared_shape=shape)
    is_mask = name.endswith("bias") and len(weight.values.shape) == 4 and weight.values.shape[:2] == (1, 1)
    if is_mask or tensor.dtype in INDEX_DTYPES or _BUFFER.search(name):
        tensor.declared_role = "table"
    return tensor
