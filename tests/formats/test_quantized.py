"""Quantised configs and checkpoints, and the files that stand beside a config."""

import json

import pytest

from graphstore import ModelError
from graphstore.formats import llm
from tests.formats.test_checkpoints import bytes_of, file_of
from tests.support import Analysed, summary_of

CONFIG = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "vocab_size": 512,
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2,
}  # fmt: skip
SIZES = {f"self_attn.{name}_proj": (128 if name in "qo" else 64, 128) for name in "qkvo"}
SIZES |= {"mlp.gate_proj": (256, 128), "mlp.up_proj": (256, 128), "mlp.down_proj": (128, 256)}
ATTENTION, FEED_FORWARD, OTHERS = 2 * 3 * 128 * 128, 2 * 3 * 256 * 128, 2 * 512 * 128 + 5 * 128
PROJECTIONS = ATTENTION + FEED_FORWARD
PARAMS = PROJECTIONS + OTHERS
FP8 = {"quant_method": "fp8", "weight_block_size": [64, 64]}
FP8_BYTES = PROJECTIONS + 4 * PROJECTIONS // 64**2 + 2 * OTHERS
UP = "model.layers.0.mlp.up_proj.weight"


def plain(n, k):
    return {"weight": ("BF16", n, k)}


def gptq(n, k):
    return {"qweight": ("I32", k // 8, n), "qzeros": ("I32", k // 128, n // 8), "scales": ("F16", k // 128, n)}


def tensors_of(layout=plain, sizes=SIZES):
    tensors = {f"{name}.weight": ("BF16", 512, 128) for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm.weight"] = ("BF16", 128)
    for layer in ("model.layers.0", "model.layers.1"):
        tensors |= {f"{layer}.{norm}_layernorm.weight": ("BF16", 128) for norm in ("input", "post_attention")}
        for module, shape in sizes.items():
            tensors |= {f"{layer}.{module}.{name}": saved for name, saved in layout(*shape).items()}
    return tensors


def compressed(weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]} | more


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the folder `net`, and returns its config."""
    monkeypatch.setattr(llm, "can_trace", lambda: False)

    def write_folder(tensors=None, files=(), **keys):
        everything = {"config.json": CONFIG | keys} | ({"model.safetensors": tensors} if tensors else {}) | dict(files)
        for name, content in everything.items():
            (path := tmp_path / "net" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(json.dumps(content).encode() if name.endswith(".json") else file_of(content))
        return tmp_path / "net/config.json"

    return write_folder


def compute_types(model):
    return {cost.dtype for node, cost in zip(model.graph.nodes, model.nodes) if node.name.endswith("_proj")}


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_dtype_flag_keeps_a_stated_quantisation(has_checkpoint, write, store):
    def blocks(n, k):
        return {"weight": ("F8_E4M3", n, k), "weight_scale_inv": ("F32", n // 64, k // 64)}

    path = write(tensors_of(blocks) if has_checkpoint else None, quantization_config=FP8, dtype=None)
    store.ingest(path, dtype="float16", dims={"seq": 1})
    assert [summary_of(store, "net")[key] for key in ("weight_bytes", "assumptions")] == [FP8_BYTES, []]
    assert store.sql("SELECT dtype FROM tensors WHERE name = 'lm_head.weight'").scalar() == "float16"


def test_quantised_model_with_no_dtype_computes_in_16_bits(write):
    model = Analysed(write(quantization_config=FP8, dtype=None), {"seq": 1})
    assert (model.weight_bytes, model.specs["logits"].dtype) == (FP8_BYTES, "bfloat16")
    assert model.graph.tensors[list(model.specs).index(UP)].metadata["block_shape"] == [64, 64]


@pytest.mark.parametrize(
    ("kind", "stored", "has_inputs", "computed"),
    [("int", "I8", True, "int8"), ("float", "F8_E4M3", True, "float8e4m3fn"), ("float", "F8_E4M3", False, "bfloat16")],
)
def test_products_compute_in_the_type_of_their_inputs(kind, stored, has_inputs, computed, write):
    inputs = {"num_bits": 8, "type": kind, "strategy": "token", "dynamic": True} if has_inputs else None
    scheme = compressed({"num_bits": 8, "type": kind, "strategy": "channel"}, inputs)
    tensors = tensors_of(lambda n, k: {"weight": (stored, n, k), "weight_scale": ("BF16", n, 1)})
    for saved in (None, tensors):
        model = Analysed(write(saved, quantization_config=scheme), {"seq": 4})
        assert (compute_types(model), model.weight_bytes) == ({computed}, bytes_of(tensors))


def test_checkpoint_overrules_what_its_config_would_quantise(write):
    assert compute_types(Analysed(write(tensors_of(), quantization_config=FP8), {"seq": 4})) == {"bfloat16"}


def test_expert_dtype_may_stand_beside_the_scheme(write):
    scheme = FP8 | {"scale_fmt": "ue8m0"}
    model = Analysed(write(model_type="mixtral", expert_dtype="fp4", quantization_config=scheme))
    stack = model.specs["model.layers.0.mlp.experts.down_proj"]
    assert stack.bytes == stack.elements // 2 + stack.elements // 32


def test_awq_exempts_by_substring(write):
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": ["self_attn"]}
    groups = FEED_FORWARD // 128
    expected = 2 * (ATTENTION + OTHERS) + FEED_FORWARD // 2 + groups // 2 + 2 * groups
    assert Analysed(write(quantization_config=scheme)).weight_bytes == expected


def test_exemption_that_matches_nothing_is_listed(write):
    scheme = FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp", "attn.qkv"]}
    (assumption,) = Analysed(write(quantization_config=scheme)).graph.assumptions
    assert "attn.qkv" in assumption and "mlp" not in assumption


def test_mlx_entries_under_another_prefix(write):
    scheme = {"group_size": 64, "bits": 4, "language_model.model.layers.0.mlp.up_proj": {"bits": 6, "group_size": 64}}
    model = Analysed(write(model_type="gemma3", text_config=CONFIG | {"model_type": "gemma3"}, quantization=scheme))
    assert model.specs[UP.replace("model", "model.language_model")].bytes == 256 * 128 * 6 // 8 + 2 * 2 * 256 * 2


def test_mlx_splits_the_latent_projection(write):
    def packed(*shape):
        *rows, k = shape
        return {"weight": ("U32", *rows, k // 8), **dict.fromkeys(["scales", "biases"], ("BF16", *rows, k // 64))}

    sizes = {name: size for name, size in SIZES.items() if "mlp" in name}
    own = {"q_proj": (512, 128), "kv_a_proj_with_mqa": (192, 128), "o_proj": (128, 256)}
    own |= {"embed_q": (4, 128, 64), "unembed_out": (4, 64, 128)}
    tensors = tensors_of(packed, sizes | {f"self_attn.{name}": size for name, size in own.items()})
    tensors |= {f"model.layers.{layer}.self_attn.kv_a_layernorm.weight": ("BF16", 128) for layer in range(2)}
    keys = {"q_lora_rank": None, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "v_head_dim": 64}
    model = Analysed(write(tensors, model_type="deepseek_v3", quantization={"group_size": 64, "bits": 4}, **keys))
    assert (model.specs["model.layers.0.self_attn.kv_b_proj.weight"].bytes, model.graph.assumptions) == (36_864, [])


def test_modelopt_states_its_scheme_in_a_file_of_its_own(write):
    scheme = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ["lm_head"]}
    model = Analysed(write(files={"hf_quant_config.json": {"quantization": scheme}}), {"seq": 1})
    # A scale byte for each 16 values, and two floats for each matrix.
    assert (model.weight_bytes, model.kv_cache_bytes) == (PROJECTIONS * 9 // 16 + 14 * 8 + 2 * OTHERS, 2 * 2 * 64)


NO_GRAPH = {"model_type": "own_code", "architectures": None}


@pytest.mark.parametrize(("method", "params"), [("bitnet", PARAMS), ("other", None)])
def test_bytes_hold_as_many_values_as_their_method_says(method, params, write):
    tensors = tensors_of(lambda n, k: {"weight": ("U8", n // 4, k), "weight_scale": ("BF16", 1)})
    model = Analysed(write(tensors, quantization_config={"quant_method": method}, **NO_GRAPH))
    assert (model.params, model.weight_bytes) == (params, bytes_of(tensors))


@pytest.mark.parametrize(("keys", "params"), [({}, PARAMS), (NO_GRAPH, None)])
def test_unknown_layout_has_its_size_from_the_graph_or_none(keys, params, write):
    tensors = tensors_of(lambda n, k: {"trellis": ("I16", k // 16, n // 16, 64), "suh": ("F16", k), "svh": ("F16", n)})
    model = Analysed(write(tensors, quantization_config={"quant_method": "exl3"}, **keys))
    assert (model.params, model.weight_bytes, model.graph.assumptions) == (params, bytes_of(tensors), [])


def test_six_bit_floats_have_their_type(write):
    tensors = tensors_of(lambda n, k: {"weight_packed": ("U8", n, k * 3 // 4), "weight_scale": ("U8", n, k // 32)})
    assert Analysed(write(tensors)).specs[UP].dtype == "float6e2m3"


@pytest.mark.parametrize(
    ("layout", "scheme"),
    [
        (gptq, {"quant_method": "gptq"}),
        (lambda n, k: {"weight_packed": ("I32", n, k // 8)}, compressed({"num_bits": 4}, format="pack-quantized")),
        (lambda n, k: {"weight": ("U32", n, k // 8), "scales": ("F16", n, k // 64)}, {"bits": 4, "group_size": 64}),
        (lambda n, k: {"weight": ("U8", n, k // 2), "weight_scale": ("F8_E4M3", n, k // 16)}, {}),
    ],
)
def test_packed_checkpoint_under_a_config_of_other_sizes_is_refused(layout, scheme, write):
    with pytest.raises(ModelError, match="4-bit values, but its config calls for"):
        Analysed(write(tensors_of(layout), quantization_config=scheme, intermediate_size=512))


def test_shards_that_only_the_index_names(write, store):
    tensors = tensors_of()
    places = {name: "second.safetensors" if "layers.1" in name else "first.safetensors" for name in tensors}
    shards = {shard: {n: t for n, t in tensors.items() if places[n] == shard} for shard in places.values()}
    folder = write(files=shards | {"model.safetensors.index.json": {"weight_map": places}}).parent
    assert [outcome.model for outcome in store.ingest(sorted(folder.glob("*.safetensors")), jobs=1)] == ["net"]
    assert summary_of(store, "net")["params"] == PARAMS


def test_config_may_name_its_weights(write, store):
    files = {"packed.safetensors": tensors_of(gptq)}
    folder = write(tensors_of(), files, transformers_weights="packed.safetensors").parent
    for path in (folder, folder / "packed.safetensors"):
        assert [outcome.model for outcome in store.ingest(path, jobs=1) if outcome.model] == ["net"]
    assert summary_of(store, "net")["weight_bytes"] == bytes_of(tensors_of(gptq))


def test_model_that_is_not_causal_is_served_with_all_pairs(write, store):
    store.ingest(write(is_causal=False), dims={"seq": 64})
    store.derive(["net"], "s", serving=True, jobs=1)
    served = store.sql("SELECT sum(macs) FROM nodes WHERE model = 'net@s' AND op = 'Attention'").scalar()
    assert served == 2 * 64 * 64 * 2 * 128


def sentence_files(*kinds):
    paths = ["", *(f"{place}_{kind}" for place, kind in enumerate(kinds, 1))]
    listed = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in zip(paths, ("Transformer", *kinds))]
    return {
        "modules.json": listed,
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False},
        "2_Dense/config.json": {"in_features": 128, "out_features": 512, "bias": False},
        "2_Dense/model.safetensors": {"linear.weight": ("F32", 512, 128)},
    }


def test_sentence_transformers_folder_is_one_model(write, store):
    body = {name: saved for name, saved in tensors_of().items() if name != "lm_head.weight"}
    folder = write(body, sentence_files("Pooling", "Dense", "Normalize")).parent
    assert [outcome.model for outcome in store.ingest(folder, dims={"seq": 1}, jobs=1) if outcome.model] == ["net"]
    found = summary_of(store, "net")
    assert (found["params"], found["weight_bytes"], found["assumptions"]) == (
        PARAMS,
        bytes_of(body) + 4 * 512 * 128,
        [],
    )
    assert found["macs"] == PROJECTIONS + 2 * 2 * 128 + 512 * 128


def test_sentence_module_that_is_not_known_is_listed(write):
    (assumption,) = Analysed(write(files=sentence_files("Pooling", "LSTM"))).graph.assumptions
    assert "2_LSTM" in assumption


def test_pattern_may_name_layers_by_their_digits(write):
    scheme = compressed({"num_bits": 8}, ignore=["lm_head", r"re:.*layers\.\d+\.(?:mlp|experts\.[0-9]+)\..*"])
    assert Analysed(write(quantization_config=scheme)).specs[UP].dtype == "bfloat16"
