"""Multimodal models that hold a language model, and the weights of the vision towers that text does not reach."""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphstore.formats.fields import Field
from graphstore.formats.llm.families import FAMILIES, LLAMA_PATHS, family_name, sizes
from graphstore.formats.llm.layer_lists import MAX_SIZE
from graphstore.limits import MAX_LAYERS

Shapes = dict[str, tuple[int, ...]]

_WHOLE_MODEL_KEYS = ("dtype", "torch_dtype", "quantization_config", "compression_config", "quantization")
WRAPPED_PATHS = {
    part: path.replace("model", "model.language_model", 1) for part, path in LLAMA_PATHS.items() if path[:5] == "model"
}


class Wrapper(NamedTuple):
    # The language model's family, unless its `text_config` names another, and the defaults that differ from that one's.
    family: str
    defaults: dict[str, Any]
    # The default of its own `tie_word_embeddings`.
    is_tied: bool = False
    # The tower's weights, from `vision_config` and the language model's width. With them, a trace would add nothing.
    tower: Callable[[Field, int], Shapes] | None = None


def _size(vision: Field, default: int, *keys: str, most: int = MAX_SIZE) -> int:
    return next((field.integer(1, most) for field in map(vision.get, keys) if field), default)


def _with_biases(modules: Shapes) -> Shapes:
    weights = {f"{module}.weight": shape for module, shape in modules.items()}
    return weights | {f"{module}.bias": shape[:1] for module, shape in modules.items()}


def _qwen_tower(vision: Field, text_width: int) -> Shapes:
    width, inner = _size(vision, 1152, "hidden_size"), _size(vision, 4304, "intermediate_size")
    patch, merged = _size(vision, 16, "patch_size"), width * _size(vision, 2, "spatial_merge_size") ** 2
    window = (_size(vision, 3, "in_channels"), _size(vision, 2, "temporal_patch_size"), patch, patch)
    block = {
        "norm1": (width,), "norm2": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width),
        "mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner),
    }  # fmt: skip
    layers = range(_size(vision, 27, "depth", most=MAX_LAYERS))
    modules: Shapes = {f"blocks.{layer}.{part}": shape for layer in layers for part, shape in block.items()}
    modules |= {"patch_embed.proj": (width, *window), "merger.norm": (width,), "merger.linear_fc1": (merged, merged)}
    modules["merger.linear_fc2"] = (_size(vision, 3584, "out_hidden_size"), merged)
    weights = _with_biases(modules) | {"pos_embed.weight": (_size(vision, 2304, "num_position_embeddings"), width)}
    return {f"model.visual.{name}": shape for name, shape in weights.items()}


def _kimi_tower(vision: Field, text_width: int) -> Shapes:
    width = _size(vision, 1152, "hidden_size", "vt_hidden_size")
    inner = _size(vision, 4304, "intermediate_size", "vt_intermediate_size")
    patch, merged = _size(vision, 14, "patch_size"), width
    for side in vision.get("merge_kernel_size", [2, 2]).integers(1, MAX_SIZE)[:2]:
        merged *= side
    block: Shapes = {f"attn.{part}": (width, width) for part in ("q_proj", "k_proj", "v_proj", "proj")}
    block |= {"norm1": (width,), "norm2": (width,), "mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    layers = range(_size(vision, 27, "num_hidden_layers", "vt_num_hidden_layers", most=MAX_LAYERS))
    modules = {f"vision_tower.layers.{layer}.{part}": shape for layer in layers for part, shape in block.items()}
    modules |= {
        "vision_tower.patch_embed.proj": (width, 3, patch, patch), "vision_tower.final_layernorm": (width,),
        "mm_projector.pre_norm": (width,), "mm_projector.in_proj": (merged, merged),
        "mm_projector.out_proj": (text_width, merged),
    }  # fmt: skip
    grid = [_size(vision, 64, f"pos_emb_{side}", f"init_pos_emb_{side}") for side in ("height", "width")]
    weights = _with_biases(modules) | {"vision_tower.patch_embed.pos_emb.position_embeddings": (*grid, width)}
    return {f"model.{name}": shape for name, shape in weights.items()}


_QWEN2_VL = Wrapper("qwen2", sizes(152064, 8192, 29568, 80, 64, 32768, num_key_value_heads=8, max_window_layers=80))
_QWEN3_VL_MOE = sizes(151936, 2048, 5632, 24, 16, 128000, num_key_value_heads=16, moe_intermediate_size=1408)
WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", {}, is_tied=True),
    "mistral3": Wrapper("mistral", {}, is_tied=True),
    "llava": Wrapper("llama", {}),
    "llava_next": Wrapper("llama", {}),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3_vl": Wrapper("qwen3", {"max_position_embeddings": 128000}),
    "qwen3_vl_moe": Wrapper("qwen3_moe", _QWEN3_VL_MOE | {"num_local_experts": 60, "num_experts_per_tok": 4}),
    "qwen3_5": Wrapper("qwen3_5_text", {}, tower=_qwen_tower),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", {}, tower=_qwen_tower),
    "kimi_k25": Wrapper("deepseek_v3", {}, is_tied=True, tower=_kimi_tower),
}


def tower_of(config: Field) -> Callable[[Field, int], Shapes] | None:
    wrapper = WRAPPERS.get(config["model_type"].text())
    return wrapper.tower if wrapper and config.get("vision_config") else None


def text_config_of(config: Field) -> Field | None:
    """The language model of a multimodal config. The type and the quantisation may be stated for the whole."""
    kind = config["model_type"].text()
    if (wrapper := WRAPPERS.get(kind)) is None:
        return None
    # Qwen2-VL's older configs have the language model's keys at the top.
    inner = config.get("text_config", config.value)
    is_usual = inner.get("model_type", kind).text() in (kind, f"{kind}_text")
    family = wrapper.family if is_usual else family_name(inner)
    if family is None or "root" in FAMILIES[family].paths:
        return None
    is_tied = config.get("tie_word_embeddings", inner.get("tie_word_embeddings", wrapper.is_tied).value).flag()
    if kind.startswith(("llava", "qwen2")):
        is_tied = is_tied or inner.get("tie_word_embeddings", False).flag()
    shared = {key: config.value[key] for key in _WHOLE_MODEL_KEYS if config.get(key)}
    if "torch_dtype" in shared:
        shared.setdefault("dtype", shared["torch_dtype"])
    own = {"model_type": family, "architectures": None, "tie_word_embeddings": is_tied}
    return Field(
        wrapper.defaults | inner.object() | shared | own, key=inner.place if "text_config" in config.value else ""
    )
