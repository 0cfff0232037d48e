"""The types in which a config says that its model is stored and run."""

import re
from collections.abc import Container, Iterator
from math import prod

from graphstore.errors import some_names
from graphstore.formats.fields import Field
from graphstore.formats.quantization.layouts import FP8, Layout, Matrix, number_type
from graphstore.formats.quantization.schemes import Scheme, scheme_of, spellings_of
from graphstore.formats.weights import is_in_tower, is_narrow, weights_used
from graphstore.ir.dtypes import bytes_for, find_dtype
from graphstore.ir.graph import Graph, Node, Tensor, attributes_of
from graphstore.ops.registry import traits_of

COMPUTE_DTYPES = ("float16", "bfloat16", "float32", "float64")
# How an assumption ends that a checkpoint's headers settle.
ASK_FOR_CHECKPOINT = "; ingest the checkpoint"
_EMBEDDING = re.compile(r"(embed_tokens|embeddings|wte|wpe)$")
# What checkpoints and MLX call the matrices in a stack of experts.
_IN_A_STACK = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("down_proj", "w2")}


def stated_dtype(config: Field) -> Field:
    """A multimodal config may state it only for its language model."""
    found = (holder.get(key) for holder in (config, config.get("text_config", {})) for key in ("dtype", "torch_dtype"))
    return next(filter(None, found), config.get("dtype"))


def compute_dtype(config: Field, asked: str | None) -> str:
    """The type of activations, and of the weights that are not quantised."""
    if asked in COMPUTE_DTYPES:
        return asked
    if stated := stated_dtype(config):
        if (dtype := find_dtype(stated.text())) is None:
            raise stated.error(f"is {stated.value!r}, which is no dtype. Give one with --dtype")
        return dtype
    if not (settings := scheme_of(config)).value and asked is None:
        return "float32"
    # No runtime has float32 kernels for quantised weights.
    return "float16" if settings.get("quant_method").value in ("gptq", "awq") else "bfloat16"


def store_weights(graph: Graph, config: Field, asked: str | None, projections: Container[int]) -> None:
    """Quantises as the config says. An `asked` type that is itself quantised takes the place of its scheme."""
    if asked not in COMPUTE_DTYPES and not stated_dtype(config):
        dtype = compute_dtype(config, asked)
        graph.assumptions.append(f"the config states no dtype, so {dtype} is taken; give one with --dtype")
    if asked is not None and asked not in COMPUTE_DTYPES:
        for tensor in (tensor for tensor_id, tensor in enumerate(graph.tensors) if tensor_id in projections):
            tensor.dtype = asked
            if asked == FP8:
                tensor.metadata = {**(tensor.metadata or {}), "input_dtype": FP8}
    elif (settings := scheme_of(config)).value:
        _quantize(graph, Scheme(settings), projections)


def _quantize(graph: Graph, scheme: Scheme, projections: Container[int]) -> None:
    transposed = {weight for node, weight in weights_used(graph) if _takes_transposed(node)}
    for tensor_id, tensor in enumerate(graph.tensors):
        if tensor.declared_role == "weight" and len(tensor.declared_shape or ()) > 1 and not is_in_tower(tensor):
            matrix = _matrix_of(tensor, tensor_id in projections, tensor_id in transposed)
            if matrix and (layout := scheme.layout_of(_names_of(tensor, scheme), matrix)):
                _lay_out(tensor, matrix, layout, tensor_id in transposed)
    if cache := scheme.cache_type():
        for tensor in graph.tensors:
            if tensor.declared_role == "cache" and "state" not in tensor.name:
                tensor.dtype = number_type(cache)
    graph.assumptions += [text + ASK_FOR_CHECKPOINT for text in _doubts(graph, scheme)]


def _takes_transposed(node: Node) -> bool:
    return node.attributes.get("transB") == 0 or node.attributes.get("transposed") == 1


def _matrix_of(tensor: Tensor, is_projection: bool, is_transposed: bool) -> Matrix | None:
    *experts, outputs, inputs = (int(size or 0) for size in tensor.declared_shape or ())
    if is_transposed:
        outputs, inputs = inputs, outputs
    module = tensor.name.rpartition(".")[0]
    matrix = Matrix("other", outputs, inputs, 1, bytes_for(tensor.dtype, 1) or 0)
    if is_projection and experts:
        return matrix._replace(kind="expert", parts=2 if "gate_up" in tensor.name else 1)
    if is_projection:
        return matrix._replace(kind="projection")
    if experts or tensor.name.endswith("bias"):
        return None
    if module.endswith("lm_head"):
        return matrix._replace(kind="head")
    return matrix._replace(kind="embedding") if _EMBEDDING.search(module) else matrix


def _names_of(tensor: Tensor, scheme: Scheme) -> list[str]:
    module, _, last = tensor.name.rpartition(".")
    modules = [module]
    if module.endswith(".experts"):
        members = _IN_A_STACK.get(last, (last,))
        modules += [tensor.name, *(f"{module}.0.{member}" for member in members)]
        if scheme.method == "mlx":
            modules += [f"{module.removesuffix('experts')}switch_mlp.{member}" for member in members]
    return [name for module in modules for name in spellings_of(module)]


def _lay_out(tensor: Tensor, matrix: Matrix, layout: Layout, is_transposed: bool) -> None:
    tensor.dtype = layout.dtype
    if layout.dtype is None:
        return
    experts = [int(size or 0) for size in (tensor.declared_shape or ())[:-2]]
    values = bytes_for(layout.dtype, matrix.outputs * matrix.inputs) or 0
    if layout.extra_bytes:
        tensor.stored_bytes = prod(experts) * (values + layout.extra_bytes)
    block = layout.block[::-1] if is_transposed else layout.block
    tensor.metadata = {**(tensor.metadata or {}), "block_shape": [*(1 for _ in experts), *block]}
    if layout.input_dtype:
        tensor.metadata["input_dtype"] = layout.input_dtype


def _doubts(graph: Graph, scheme: Scheme) -> Iterator[str]:
    stored = [tensor for tensor in graph.tensors if tensor.is_stored]
    names = {name for tensor in stored for name in (tensor.name, *_names_of(tensor, scheme))}
    names.update(name for module in {node.module for node in graph.nodes} if module for name in spellings_of(module))
    if idle := scheme.idle_entries(names):
        yield f"entries of its quantisation config that match no module are passed over: {some_names(idle, shown=2)}"
    # transformers converts a head that a stated list leaves out, and the tools that write FP8 checkpoints do not.
    is_listed = scheme.method == "fp8" and scheme.settings.get("modules_to_not_convert")
    if is_listed and "lm_head.weight" in names and not scheme.is_exempt(spellings_of("lm_head")):
        yield "lm_head is taken as not FP8, though modules_to_not_convert omits it"


def quantize_inputs(graph: Graph) -> Graph:
    """Says on each product which type it brings its input to, where its weight's scheme asks for one."""
    for node, weight_id in weights_used(graph):
        weight = graph.tensors[weight_id]
        dtype = (weight.metadata or {}).get("input_dtype")
        # A checkpoint may show that a weight is not quantised after all.
        if dtype and is_narrow(weight.dtype) and traits_of(node.costed_as).family == "matmul":
            node.attributes = attributes_of(node.attributes | {"input_dtype": dtype})
    return graph
