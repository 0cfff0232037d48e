"""What the model and its config know that the exported program does not: attention's kind, and the experts in use."""

import re
from typing import Any

from graphstore.formats.trace.inputs import MEDIA, parameters_of
from graphstore.formats.trace.model import setting
from graphstore.formats.weights import weights_used
from graphstore.ir.graph import Graph, attributes_of
from graphstore.ops.registry import traits_of

_CHOSEN_EXPERTS = (
    "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_topk", "moe_top_k",
    "moe_k", "num_selected_experts",
)  # fmt: skip
_EXPERT_COUNT = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_EXPERT_FORMS = {"MatMul": "graphstore::ExpertMatMul", "Gather": "graphstore::ExpertGather"}
_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn|EncDecAttention", re.IGNORECASE)


def describe_attention(graph: Graph, model: Any) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for node in graph.nodes:
        if traits_of(node.costed_as).family != "attention" or (module := modules.get(node.module or "")) is None:
            continue
        config = getattr(module, "config", None) or model.config.get_text_config(decoder=True)
        is_causal = getattr(module, "is_causal", node.attributes.get("is_causal", False))
        is_causal = is_causal and getattr(config, "is_causal", True)
        values = {"is_causal": int(bool(is_causal) and not _CROSS_ATTENTION.search(node.module or ""))}
        query, key = (graph.tensors[t].declared_shape or () for t in node.inputs[:2] if t is not None)
        if len(query) == len(key) == 4 and isinstance(query[1], int) and isinstance(key[1], int):
            values |= {"q_num_heads": query[1], "kv_num_heads": key[1]}
        if values["is_causal"]:
            values |= _reach(config, getattr(module, "layer_idx", None))
        if hasattr(module, "kv_b_proj") and hasattr(module, "indexer") and (chosen := setting(config, "index_topk")):
            values["top_k"] = chosen
        node.attributes = attributes_of(node.attributes | values)


def _reach(config: Any, layer: int | None) -> dict[str, int]:
    kinds = getattr(config, "layer_types", None)
    kind = kinds[layer] if kinds and layer is not None and layer < len(kinds) else None
    if kind and hasattr(config, "per_layer_config"):
        config = config.per_layer_config[layer]
    if kind == "chunked_attention":
        return {"chunk_size": config.attention_chunk_size}
    return {"sliding_window": (setting(config, "sliding_window") or 0) if kind is None or "sliding" in kind else 0}


def describe_experts(graph: Graph, model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    chosen, count = setting(config, *_CHOSEN_EXPERTS), setting(config, *_EXPERT_COUNT)
    runs_all = False
    for node, weight in weights_used(graph):
        tensor, is_grouped = graph.tensors[weight], traits_of(node.costed_as).weights.active_share is not None
        shape = tensor.declared_shape or (0,)
        is_stack = "expert" in tensor.name and "shared" not in tensor.name and shape[0] == count
        if is_grouped or (is_stack and node.costed_as in _EXPERT_FORMS and len(shape) >= 2):
            if (taken := _for_layer(chosen, tensor.name)) is None:
                continue
            runs_all = runs_all or (node.costed_as == "MatMul" and taken < count)
            node.costed_as = _EXPERT_FORMS.get(node.costed_as, node.costed_as)
            node.attributes = attributes_of(node.attributes | {"k": taken, "experts": shape[0]})
    if runs_all:
        graph.assumptions.append(
            f"transformers runs all {count} experts on every token, and the costs count that; "
            f"active_params, and the costs of a --serving variant, count the {chosen} that a token is routed to"
        )


def _for_layer(value: Any, path: str) -> int | None:
    if isinstance(value, list | tuple) and (layer := re.search(r"\.(\d+)\.", path)) and int(layer[1]) < len(value):
        value = value[int(layer[1])]
    return value if isinstance(value, int) else None


def projections_in(graph: Graph) -> set[int]:
    """The weights that quantisers convert: the matrices in the layers, but not a router's."""
    return {
        weight
        for node, weight in weights_used(graph)
        if traits_of(node.costed_as).family == "matmul"
        and len(graph.tensors[weight].declared_shape or ()) >= 2
        and re.search(r"\.\d+\.", name := graph.tensors[weight].name)
        and not re.search(r"\.(gate|router|weights_proj|shared_expert_gate)\.|bias$", name)
    }


def describe_omissions(graph: Graph, model: Any) -> None:
    """Names the parts of a multimodal model that its inputs did not reach."""
    given = [graph.tensors[t].name for t in graph.inputs if graph.tensors[t].declared_role != "cache"]
    if not any(name.startswith(MEDIA) and name not in given for name in parameters_of(model)):
        return
    ran = {".".join(path[:end]) for n in graph.nodes for path in [(n.module or "").split(".")] for end in (1, 2, 3)}
    idle = [
        path
        for path, module in model.named_modules()
        if path.count(".") < 2 and path and path not in ran and next(module.parameters(), None) is not None
    ]
    if outermost := [path for path in idle if path.rpartition(".")[0] not in idle]:
        graph.assumptions.append(
            f"traced with {' and '.join(given)} alone, so the work of {', '.join(outermost)} is left out, though "
            "params count those weights; give other inputs with ingest_torch"
        )
