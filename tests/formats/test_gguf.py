import json
import struct
from math import prod

import pytest

from graphstore import ModelError
from tests.formats.gguf_files import HIDDEN, INNER, VOCAB, Type, gguf, llama_tensors, write_gguf
from tests.support import Analysed, summary_of

NO_MLP = dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"])
EXPERTS = NO_MLP | {
    "ffn_gate_inp": ((4, HIDDEN), Type.F32),
    "ffn_gate_exps": ((4, INNER, HIDDEN), Type.Q4_K),
    "ffn_up_exps": ((4, INNER, HIDDEN), Type.Q3_K),
    "ffn_down_exps": ((4, HIDDEN, INNER), Type.Q6_K),
}
ROUTING = {"expert_count": 4, "expert_used_count": 2}
VECTOR, HEAD = ((HIDDEN,), Type.F32), ((64,), Type.F32)
LATENT = dict.fromkeys(["attn_k", "attn_v"]) | {
    "attn_q": ((4 * 96, HIDDEN), Type.Q4_K),
    "attn_kv_a_mqa": ((128 + 32, HIDDEN), Type.Q4_K),
    "attn_kv_a_norm": ((128,), Type.F32),
    "attn_k_b": ((4, 128, 64), Type.Q8_0),
    "attn_v_b": ((4, 64, 128), Type.Q5_0),
}
LATENT_KEYS = {
    "attention.kv_lora_rank": 128, "rope.dimension_count": 32, "attention.key_length_mla": 96,
    "attention.value_length_mla": 64, "attention.head_count_kv": 1, "leading_dense_block_count": 2,
}  # fmt: skip
NORMED_AFTER = {"post_attention_norm": VECTOR, "post_ffw_norm": VECTOR}
RENAMED_NORM = {"ffn_norm": None, "post_attention_norm": VECTOR}
QK_NORMS = {"attn_q_norm": HEAD, "attn_k_norm": HEAD}
SHARED = {f"ffn_{part}_shexp": ((INNER, HIDDEN), Type.Q8_0) for part in ("gate", "up", "down")}
GATED_SHARED = SHARED | {"ffn_gate_inp_shexp": VECTOR}
RECURRENT = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"]) | {
    "attn_qkv": ((2 * 64 + 128, HIDDEN), Type.Q8_0), "attn_gate": ((128, HIDDEN), Type.Q8_0),
    "ssm_conv1d": ((256, 4), Type.F32), "ssm_dt.bias": ((4,), Type.F32), "ssm_a": ((4,), Type.F32),
    "ssm_norm": ((32,), Type.F32), "ssm_out": ((HIDDEN, 128), Type.Q8_0), **RENAMED_NORM,
}  # fmt: skip
STATE = {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2, "ssm.time_step_rank": 4}
APART = dict.fromkeys(["ssm_alpha", "ssm_beta"], ((4, HIDDEN), Type.F32))
KINDS = {
    "granite": ("granite", {}, {}),
    "olmo2": (
        "olmo2",
        NORMED_AFTER | {"attn_norm": None, "ffn_norm": None, "attn_q_norm": VECTOR, "attn_k_norm": ((128,), Type.F32)},
        {},
    ),
    "qwen2_moe": ("qwen2moe", EXPERTS | GATED_SHARED, ROUTING),
    "glm4_moe": (
        "glm4moe",
        EXPERTS | SHARED | RENAMED_NORM | QK_NORMS,
        ROUTING | {"expert_shared_count": 1, "expert_feed_forward_length": INNER},
    ),
    "gpt_oss": (
        "gpt-oss",
        EXPERTS
        | RENAMED_NORM
        | dict.fromkeys(["attn_sinks", "ffn_gate_inp.bias"], ((4,), Type.F32))
        | dict.fromkeys(["ffn_gate_exps.bias", "ffn_up_exps.bias"], ((4, INNER), Type.F32))
        | {"ffn_down_exps.bias": ((4, HIDDEN), Type.F32), "ffn_down_exps": ((4, HIDDEN, INNER), Type.MXFP4)},
        ROUTING | {"attention.sliding_window": 8},
    ),
    "qwen3_next": (
        "qwen3next",
        RECURRENT | EXPERTS | GATED_SHARED | {"ssm_ba": ((8, HIDDEN), Type.F32)},
        ROUTING | STATE,
    ),
    "qwen3_5_text": ("qwen35", RECURRENT | APART, STATE),
    "qwen3_5_moe_text": ("qwen35moe", RECURRENT | APART | EXPERTS | GATED_SHARED, ROUTING | STATE),
    "llama": ("llama", {}, {}),
    "mixtral": ("llama", EXPERTS, ROUTING),
    "qwen2": ("qwen2", {"attn_q.bias": VECTOR} | dict.fromkeys(["attn_k.bias", "attn_v.bias"], ((128,), Type.F32)), {}),
    "qwen3_moe": (
        "qwen3moe",
        EXPERTS | QK_NORMS,
        ROUTING | {"expert_feed_forward_length": INNER},
    ),
    "gemma2": ("gemma2", NORMED_AFTER, {"attention.sliding_window": 8}),
    "phi3": (
        "phi3",
        dict.fromkeys(["attn_q", "attn_k", "attn_v", "ffn_gate"])
        | {"attn_qkv": ((2 * HIDDEN, HIDDEN), Type.Q5_K), "ffn_up": ((2 * INNER, HIDDEN), Type.Q4_K)},
        {},
    ),
    "deepseek_v3": ("deepseek2", LATENT, LATENT_KEYS),
}


@pytest.mark.parametrize("family", KINDS)
def test_weights_match_the_file(family, tmp_path):
    architecture, changes, keys = KINDS[family]
    path = write_gguf(tmp_path / "net.gguf", llama_tensors(**changes), architecture, keys)
    model, stored = Analysed(path, {"seq": 4}), gguf.GGUFReader(path).tensors
    assert model.graph.config["model_type"] == family
    assert model.weight_bytes == sum(tensor.n_bytes for tensor in stored)
    assert model.params == sum(tensor.n_elements for tensor in stored)
    assert model.reason is None


@pytest.mark.parametrize("options", [{}, {"endianess": gguf.GGUFEndian.BIG}])
def test_it_costs_what_its_config_does(options, tmp_path):
    config = {"model_type": "llama", "vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": INNER}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True, "dtype": "float16"}))
    paths = (write_gguf(tmp_path / "net.gguf", llama_tensors(), **options), tmp_path / "config.json")
    ours, theirs = (Analysed(path, {"seq": 5, "past": 9}) for path in paths)
    assert (ours.macs, ours.flops, ours.kv_cache_bytes) == (theirs.macs, theirs.flops, theirs.kv_cache_bytes)
    assert ours.specs["model.layers.1.self_attn.v_proj.weight"].dtype == "q6_k"


def test_split_file_is_one_model_whichever_parts_are_named(store, run, tmp_path):
    (tmp_path / "zoo").mkdir()
    write_gguf(tmp_path / "zoo/net.gguf", llama_tensors(), split_max_tensors=8)
    parts = sorted((tmp_path / "zoo").iterdir())
    for paths in (tmp_path / "zoo", parts, parts[-1]):
        assert [outcome.model for outcome in store.ingest(paths)] == ["net"]
    assert summary_of(store, "net")["weight_bytes"] == sum(t.n_bytes for p in parts for t in gguf.GGUFReader(p).tensors)
    parts[1].unlink()
    assert f"{parts[1].name} is missing" in run("ingest", parts[0], status=1).stderr


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("llama", {"attn_k": None}, "lacks the tensor 'blk.0.attn_k.weight'"),
        ("llama", {"attn_k": ((64, HIDDEN), Type.F16)}, r"is \[64, 256\], but its header calls for \[128, 256\]"),
    ],
)
def test_file_that_is_not_the_model_it_claims_is_refused(architecture, changes, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        Analysed(write_gguf(tmp_path / "net.gguf", llama_tensors(**changes), architecture))


@pytest.fixture
def read(tmp_path):
    def build(tensors, architecture="llama", keys=None, **dims):
        path = write_gguf(tmp_path / "net.gguf", tensors, architecture, keys)
        model = Analysed(path, dims or {"seq": 1})
        assert model.weight_bytes == sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
        return model

    return build


@pytest.mark.parametrize(
    ("architecture", "changes", "reason"),
    [("mamba", {}, "architecture 'mamba'"), ("llama", {"attn_sinks": VECTOR}, "tensor 'blk.0.attn_sinks.weight'")],
)
def test_file_with_no_graph_keeps_its_weights(architecture, changes, reason, read):
    tensors = llama_tensors(**changes)
    model = read(tensors, architecture)
    assert model.params == sum(prod(shape) for shape, _ in tensors.values())
    assert (model.macs, model.flops, model.kv_cache_bytes, model.active_params) == (None,) * 4
    assert reason in model.reason and "config.json" in model.reason and "mean" not in model.reason


@pytest.mark.parametrize(
    ("architecture", "keys", "positions"),
    [
        ("gemma3", {"sliding_window": 16, "sliding_window_pattern": [True, False, True, False]}, 2 * 16 + 2 * 5000),
        ("gemma3", {"sliding_window": 16, "sliding_window_pattern": 4}, 3 * 16 + 5000),
        ("gemma3", {"sliding_window": 16, "sliding_window_pattern": 1}, 4 * 5000),
        ("gemma3", {"sliding_window": 16, "sliding_window_pattern": 0}, 4 * 16),
        ("gemma3", {}, 4 * 5000),
        ("gemma2", {}, 2 * 4096 + 2 * 5000),
    ],
)
def test_windows(architecture, keys, positions, read):
    keys = {f"attention.{key}": value for key, value in keys.items()} | {"block_count": 4}
    model = read(llama_tensors(4, **NORMED_AFTER), architecture, keys, seq=1, past=4999)
    assert model.kv_cache_bytes == positions * (2 * 2 * 64 * 2)


def test_sizes_that_differ_by_layer(read):
    narrow = dict.fromkeys(["attn_k", "attn_v"], ((64, HIDDEN), Type.F16))
    narrow |= dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], ((HIDDEN, HIDDEN), Type.F16))
    tensors = llama_tensors() | llama_tensors(1, **narrow)
    model = read(tensors, keys={"attention.head_count_kv": [1, 2], "feed_forward_length": [HIDDEN, INNER]}, seq=10)
    assert model.kv_cache_bytes == 10 * (1 + 2) * 2 * 64 * 2


def test_deepseek_caches_the_latent_only_with_the_keys_for_it(read):
    assert read(llama_tensors(**LATENT), "deepseek2", LATENT_KEYS).kv_cache_bytes == 2 * (128 + 32) * 2
    older = LATENT | {"attn_k_b": None, "attn_v_b": None, "attn_kv_b": ((4 * 128, 128), Type.Q8_0)}
    keys = {key.removesuffix("_mla"): size for key, size in LATENT_KEYS.items()} | {"attention.head_count_kv": 4}
    assert read(llama_tensors(**older), "deepseek2", keys).kv_cache_bytes == 2 * 4 * (96 + 64) * 2


def test_recurrent_state_is_llama_cpps(read):
    # Three inputs of each channel, and a matrix for each head, in float32.
    model = read(llama_tensors(**RECURRENT | APART), "qwen35", STATE, seq=1, past=500)
    assert model.kv_cache_bytes == 2 * (3 * 256 + 4 * 32 * 32) * 4


def test_heads_scales_and_prediction_layers(read):
    plain, one = read(llama_tensors()), ((1,), Type.F32)
    assert read(llama_tensors() | {"output.bias": ((VOCAB,), Type.F32)}).params == plain.params + VOCAB
    reranker = read(llama_tensors() | {"cls.output.weight": ((2, HIDDEN), Type.F32)})
    assert (reranker.params, reranker.macs) == (plain.params + 2 * HIDDEN, plain.macs - (VOCAB - 2) * HIDDEN)
    scaled = {"ffn_up": ((INNER, HIDDEN), Type.NVFP4), "ffn_up.scale": one, "ffn_up.input_scale": one}
    assert read(llama_tensors(**scaled)).params == plain.params
    tensors = llama_tensors(3) | {"blk.2.nextn.enorm.weight": VECTOR}
    model = read(tensors, keys={"block_count": 3, "nextn_predict_layers": 1})
    assert (model.params, model.macs, model.kv_cache_bytes) == (plain.params, plain.macs, plain.kv_cache_bytes)
    assert "blk.2." in model.graph.assumptions[-1]


def test_bert(read):
    norms = {f"{name}{kind}": VECTOR for name in ("attn_output_norm", "layer_output_norm") for kind in ("", ".bias")}
    square = dict.fromkeys(["attn_k", "attn_v"], ((HIDDEN, HIDDEN), Type.F16))
    tensors = llama_tensors(attn_norm=None, ffn_norm=None, ffn_gate=None, **norms, **square)
    tensors |= {"token_embd_norm.weight": tensors.pop("output_norm.weight"), "token_embd_norm.bias": VECTOR}
    tensors |= {"token_types.weight": ((2, HIDDEN), Type.F32), "position_embd.weight": ((40, HIDDEN), Type.F32)}
    model = read(tensors, "bert", {"context_length": 40}, seq=5)
    assert (model.macs, model.kv_cache_bytes) == (2 * 5 * HIDDEN * (4 * HIDDEN + 2 * INNER + 2 * 5), 0)


def test_cut_file_is_stored_with_a_warning(run, tmp_path):
    path = write_gguf(tmp_path / "net.gguf", llama_tensors())
    path.write_bytes(path.read_bytes()[:-1000])
    assert "truncated, 1,000 bytes short" in run("ingest", path, "--dim", "seq=1").output


def test_cache_is_float16_until_another_type_is_given(store, run, tmp_path):
    store.ingest(write_gguf(tmp_path / "net.gguf", llama_tensors()), dims={"seq": 2048})
    run("derive", "net", "--as", "q8", "--kv", "q8_0")
    base, variant, values = summary_of(store, "net"), summary_of(store, "net@q8"), 2 * 2048 * 2 * 128
    assert (base["kv_cache_bytes"], variant["kv_cache_bytes"]) == (values * 2, values // 32 * 34)
    assert "float16" in base["assumptions"][0] and not variant["assumptions"]


@pytest.mark.parametrize(("code", "dtype"), [(42, "q2_0"), (999, None)])
def test_newer_type_has_its_bytes(code, dtype, tmp_path):
    """Q2_0 has 64 values in 18 bytes. A type that is not known takes what lies between the offsets."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    header = (
        b"GGUF" + struct.pack("<IQQ", 3, 2, 1) + text("general.architecture") + struct.pack("<I", 8) + text("other")
    )
    for place, name in enumerate("ab"):
        header += text(name) + struct.pack("<IQQIQ", 2, 64, 16, code, place * 16 * 18)
    (tmp_path / "net.gguf").write_bytes(header + bytes(-len(header) % 32 + 2 * 16 * 18))
    model = Analysed(tmp_path / "net.gguf")
    assert (model.weight_bytes, model.params, model.specs["a"].dtype) == (2 * 16 * 18, 2 * 64 * 16, dtype)
