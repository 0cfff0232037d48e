"""GGUF files: the model that the header describes, with each weight in the type that the file has it in."""

import re
from math import prod

from graphstore.errors import ModelError
from graphstore.formats.fields import Field
from graphstore.formats.llm.gguf_header import Header, StoredTensor, read_header
from graphstore.formats.llm.gguf_settings import as_in_file, config_of
from graphstore.formats.llm.layer_lists import UnsupportedConfigError
from graphstore.formats.llm.model import build_model
from graphstore.formats.llm.parts import Parts
from graphstore.formats.llm.settings import family_of, settings_of
from graphstore.formats.source import SPLIT_PART, ReadOptions, Source, file_name
from graphstore.formats.weights import add_unused, note_missing_data, weights_only
from graphstore.ir.dims import shape_text
from graphstore.ir.graph import Graph, Role, Tensor
from graphstore.limits import MAX_GGUF_ENTRIES, check_limit
from graphstore.metrics import exact_sum

# The file does not say. This is llama.cpp's default for the KV cache.
_ACTIVATION_DTYPE = "float16"
_ROTARY_TABLE = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight")
# NVFP4 has these beside a weight.
_SCALE = re.compile(r"\.(input_)?scale$")
# From a file's names to ours. It may hold a weight in pieces: by expert, gate and up apart, or keys and values apart.
_NAMES = (
    (_SCALE, ".weight"),
    (re.compile(r"ffn_(gate|up)(_exps|\.\d+)\."), "ffn_gate_up_exps."),
    (re.compile(r"ffn_down\.\d+\."), "ffn_down_exps."),
    (re.compile(r"attn_[kv]_b\."), "attn_kv_b."),
    (re.compile(r"attn_qkv_gate\."), "ssm_in."),
    (re.compile(r"ssm_beta_alpha\."), "ssm_ba."),
    (re.compile(r"ssm_a$"), "ssm_a.weight"),
)
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


def read(source: Source, options: ReadOptions) -> Graph:
    header = _whole_header(source)
    architecture = Field(header.values, key="header")["general.architecture"].text()
    if not header.tensors:
        raise ModelError("it has no tensors, so it is only a vocabulary. Ingest the model")
    try:
        graph = _built(header, options)
    except UnsupportedConfigError as error:
        reason = f"{error}. For its compute, ingest the config.json that it was converted from, or an ONNX or .pt2 file"
        tensors = [_tensor(name, stored, _role_of(name)) for name, stored in header.tensors.items()]
        graph = weights_only(architecture, "gguf", tensors, reason)
    graph.metadata |= {
        key: value for key, value in header.values.items() if not key.startswith(("tokenizer.", "split."))
    }
    note_missing_data(graph, header.missing_bytes)
    return graph


def _built(header: Header, options: ReadOptions) -> Graph:
    config = Field(config_of(header))
    family = family_of(config)
    graph = Graph(config.value["model_type"], "gguf", metadata={"built_from": "config"})
    graph.config = {key: value for key, value in config.object().items() if value is not None}
    settings = as_in_file(settings_of(config, family), header)
    weights = _Weights(header.tensors, settings.has_post_norms)
    dtype = options.dtype or _ACTIVATION_DTYPE
    build_model(Parts(graph, settings, family.paths, dtype, weights.store, set(weights.unused)))
    if not options.dtype:
        graph.assumptions.append(
            f"GGUF states no type for activations, so {dtype} is taken; give one with --dtype"
            if settings.is_encoder
            else f"GGUF states no type for the cache, so llama.cpp's {dtype} is taken; give --dtype, or derive --kv"
        )

    idle = []
    for name, stored in (item for pieces in weights.unused.values() for item in pieces.items()):
        layer = _LAYER.match(name)
        if _ROTARY_TABLE.fullmatch(name):
            graph.add_tensor(_tensor(name, stored, "buffer"))
        # Layers that predict further tokens follow the last one. A reranker may keep its language-model head.
        elif (layer and int(layer[1]) >= settings.num_hidden_layers) or name.startswith(("output.", "nextn.")):
            idle.append(_tensor(name, stored, "table"))
        else:
            raise UnsupportedConfigError(f"a {graph.name} model has no place for its tensor {name!r}")
    add_unused(graph, idle)
    return graph


def _tensor(name: str, stored: StoredTensor, role: Role) -> Tensor:
    return Tensor(name, stored.dtype, stored.shape, is_stored=True, declared_role=role, stored_bytes=stored.extent)


def _role_of(name: str) -> Role:
    return "buffer" if _ROTARY_TABLE.fullmatch(name) else "quantization" if _SCALE.search(name) else "weight"


def _whole_header(source: Source) -> Header:
    """With the tensors of every part of a split file."""
    header = _header_of(source)
    values, name = Field(header.values, key="header"), file_name(source).name
    count = values.get("split.count", 1).integer()
    if count > 1 and (values.get("split.no", 0).integer() or not SPLIT_PART.search(name)):
        raise ModelError(f"it is one of {count} parts. Put them together as NAME-00001-of-{count:05}.gguf and so on")
    for number in range(2, count + 1):
        part_name = SPLIT_PART.sub(f"-{number:05}-of-", name)
        if (part := source.beside(part_name)) is None:
            raise ModelError(f"its part {part_name} is missing. Put all {count} parts in one folder")
        more = _header_of(part)
        header.tensors |= more.tensors
        header.missing_bytes += more.missing_bytes
        check_limit(len(header.tensors), MAX_GGUF_ENTRIES, "tensors")
    return header


def _header_of(source: Source) -> Header:
    with source.open() as stream:
        if stream.read(4) != b"GGUF":
            raise ModelError(f"{file_name(source).name} does not begin as a GGUF file does. Download it again")
        stream.seek(0)
        return read_header(stream)


class _Weights:
    def __init__(self, tensors: dict[str, StoredTensor], has_post_norms: bool) -> None:
        self.unused: dict[str, dict[str, StoredTensor]] = {}
        for name, stored in tensors.items():
            key = name
            for pattern, ours in _NAMES:
                key = pattern.sub(ours, key)
            # Two names mean one thing in some architectures, and another in the rest.
            if not has_post_norms:
                key = key.replace("post_attention_norm", "ffn_norm")
            if key.partition("attn_qkv")[0] + "ssm_out.weight" in tensors:
                key = key.replace("attn_qkv", "ssm_qkv")
            self.unused.setdefault(key, {})[name] = stored

    def store(self, tensor: Tensor, key: str) -> None:
        pieces = self.unused.pop(key, {})
        values = {name: piece for name, piece in pieces.items() if not _SCALE.search(name)}
        if not values:
            raise ModelError(f"it lacks the tensor {key!r}, which its header calls for. Convert the model again")
        if sum(piece.elements for piece in values.values()) != prod(tensor.declared_shape or ()):  # type: ignore[arg-type]
            name, piece = next(iter(values.items()))
            raise ModelError(
                f"its tensor {name!r} is {shape_text(piece.shape)}, but its header calls for "
                f"{shape_text(tensor.declared_shape)}. Convert the model again"
            )
        tensor.metadata = {"gguf": {name: piece.dtype for name, piece in pieces.items()}}
        dtypes = [piece.dtype for piece in values.values()]
        tensor.dtype = None if None in dtypes else dtypes[0]
        if None in dtypes or len({piece.dtype for piece in pieces.values()}) > 1 or len(values) < len(pieces):
            tensor.stored_bytes = exact_sum(piece.bytes for piece in pieces.values())
        if tensor.declared_role == "buffer":
            tensor.declared_role = "table"
