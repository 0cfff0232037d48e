"""safetensors checkpoints: small ones in each quantised layout, and ones that transformers saved."""

import json
from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphstore import ModelError
from graphstore.formats import llm
from tests.support import Analysed, summary_of

WIDTHS = {"F32": 4, "I32": 4, "U32": 4, "I64": 8, "F16": 2, "I16": 2, "BF16": 2, "U8": 1, "I8": 1, "F8_E4M3": 1}
CONFIG = {
    "model_type": "mixtral", "vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 1,
}  # fmt: skip
LAYER = "model.layers.0"
PROJECTIONS = {f"{LAYER}.self_attn.{name}_proj": (64 if name in "qo" else 32, 64) for name in "qkvo"} | {
    f"{LAYER}.block_sparse_moe.experts.{expert}.w{number}": (64, 128) if number == 2 else (128, 64)
    for expert in range(2)
    for number in (1, 2, 3)
}
OTHERS = {"model.embed_tokens": (96, 64), "lm_head": (96, 64), f"{LAYER}.block_sparse_moe.gate": (2, 64)}
OTHERS |= dict.fromkeys(["model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"], (64,))
PARAMS = sum(map(prod, (PROJECTIONS | OTHERS).values()))


def groups(n, k, bits):
    return {"qzeros": ("I32", k // 32, n * bits // 32), "scales": ("F16", k // 32, n)}


# For a projection of k inputs and n outputs: the type of its values, the config's scheme, and its tensors.
LAYOUTS = {
    "plain": ("bfloat16", {}, lambda n, k: {"weight": ("BF16", n, k)}),
    "gptq": ("uint4", {}, lambda n, k: {"qweight": ("I32", k // 8, n), "g_idx": ("I32", k), **groups(n, k, 4)}),
    "gptq3": ("uint3", {}, lambda n, k: {"qweight": ("I32", k * 3 // 32, n), **groups(n, k, 3)}),
    "awq": ("uint4", {}, lambda n, k: {"qweight": ("I32", k, n // 8), **groups(n, k, 4)}),
    "fp8": (
        "float8e4m3fn", {},
        lambda n, k: {"weight": ("F8_E4M3", n, k), "weight_scale_inv": ("F32", 1, 1), "input_scale": ("F32",)},
    ),
    "nf4": (
        "nf4", {},
        lambda n, k: {
            "weight": ("U8", n * k // 2, 1), "weight.absmax": ("F32", n * k // 64), "weight.quant_map": ("F32", 16),
            "weight.quant_state.bitsandbytes__nf4": ("U8", 79),
        },
    ),
    "int8": ("int8", {}, lambda n, k: {"weight": ("I8", n, k), "SCB": ("F32", n), "weight_format": ("U8",)}),
    "packed": (
        "uint4", {"config_groups": {"group_0": {"weights": {"num_bits": 4}}}, "format": "pack-quantized"},
        lambda n, k: {"weight_packed": ("I32", n, k // 8), "weight_scale": ("BF16", n, 2), "weight_shape": ("I64", 2)},
    ),
    "nvfp4": (
        "float4e2m1", {},
        lambda n, k: {
            "weight_packed": ("U8", n, k // 2), "weight_scale": ("F8_E4M3", n, k // 16),
            "weight_global_scale": ("F32", 1),
        },
    ),
    "mlx": (
        "uint6", {"bits": 6, "group_size": 64},
        lambda n, k: {"weight": ("U32", n, k * 6 // 32), "scales": ("F16", n, k // 64), "biases": ("F16", n, k // 64)},
    ),
}  # fmt: skip


def tensors_of(layout):
    tensors = {f"{module}.weight": ("BF16", *shape) for module, shape in OTHERS.items()}
    for module, shape in PROJECTIONS.items():
        tensors |= {f"{module}.{name}": tensor for name, tensor in LAYOUTS[layout][2](*shape).items()}
    return tensors


def bytes_of(tensors):
    return sum(WIDTHS[dtype] * prod(shape) for dtype, *shape in tensors.values())


def file_of(tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, *shape) in tensors.items():
        start, end = end, end + WIDTHS[dtype] * prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    return with_header(json.dumps(header).encode()) + bytes(end)


def with_header(text):
    return len(text).to_bytes(8, "little") + text


def files_of(tensors, config=CONFIG, shards=1):
    files = {"config.json": json.dumps(config).encode()} if config else {}
    if shards == 1:
        return files | {"model.safetensors": file_of(tensors)}
    places = {name: f"model-{n % shards + 1:05}-of-{shards:05}.safetensors" for n, name in enumerate(tensors)}
    files |= {shard: file_of({n: t for n, t in tensors.items() if places[n] == shard}) for shard in places.values()}
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}


@pytest.fixture
def folder(tmp_path):
    def write(files):
        (tmp_path / "net").mkdir(exist_ok=True)
        for name, content in files.items():
            (tmp_path / "net" / name).write_bytes(content)
        return tmp_path / "net"

    return write


@pytest.mark.parametrize("has_graph", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bytes_are_the_tensors_and_params_are_logical(layout, has_graph, folder, monkeypatch):
    monkeypatch.setattr(llm, "can_trace", lambda: False)
    dtype, scheme, _ = LAYOUTS[layout]
    config = CONFIG | {"quantization_config": scheme} | ({} if has_graph else {"model_type": "mamba"})
    model = Analysed(folder(files_of(tensors_of(layout), config, shards=3)) / "config.json", {"seq": 2})
    assert (model.weight_bytes, model.params) == (bytes_of(tensors_of(layout)), PARAMS)
    assert model.specs[f"{LAYER}.self_attn.k_proj.weight"].dtype == dtype
    assert not model.graph.assumptions
    assert model.reason is None if has_graph else "pip install" in model.reason and model.macs is None


def test_mxfp4_stacks(folder):
    config = CONFIG | {"model_type": "gpt_oss", "head_dim": 16, "attention_bias": False, "dtype": "bfloat16"}
    tensors = {name: tensor for name, tensor in tensors_of("plain").items() if "moe" not in name}
    tensors |= {f"{LAYER}.self_attn.sinks": ("BF16", 4), f"{LAYER}.mlp.router.weight": ("BF16", 2, 64)}
    tensors[f"{LAYER}.mlp.router.bias"] = ("BF16", 2)
    for name, n, k in ((f"{LAYER}.mlp.experts.gate_up_proj", 256, 64), (f"{LAYER}.mlp.experts.down_proj", 64, 128)):
        tensors |= {f"{name}_blocks": ("U8", 2, n, k // 32, 16), f"{name}_scales": ("U8", 2, n, k // 32)}
        tensors[f"{name}_bias"] = ("BF16", 2, n)
    files = files_of(tensors, config | {"quantization_config": {"quant_method": "mxfp4"}})
    alone = Analysed(folder({"config.json": files["config.json"]}) / "config.json")
    model = Analysed(folder(files) / "config.json")
    assert alone.weight_bytes == model.weight_bytes == bytes_of(tensors) and not model.graph.assumptions


def test_folder_and_each_of_its_files_are_one_model(store, folder):
    net = folder(files_of(tensors_of("awq"), shards=2) | {"consolidated.safetensors": file_of(tensors_of("plain"))})
    for paths in (net, sorted(net.glob("model*")), net / "config.json"):
        assert [outcome.model for outcome in store.ingest(paths, jobs=1) if outcome.model] == ["net"]
    assert summary_of(store, "net")["weight_bytes"] == bytes_of(tensors_of("awq"))


def test_weights_that_arrive_later_are_noticed(store, folder):
    files = files_of(tensors_of("awq"))
    store.ingest(folder({"config.json": files["config.json"]}))
    assert [outcome.status for outcome in store.ingest(folder(files))] == ["replaced"]


@pytest.mark.parametrize("shards", [1, 2])
def test_bare_weights_have_no_compute(shards, store, run, folder):
    said = run("ingest", folder(files_of(tensors_of("gptq"), None, shards)), "--dim", "seq=8").output
    found = summary_of(store, "net")
    assert (found["params"], found["weight_bytes"]) == (PARAMS, bytes_of(tensors_of("gptq")))
    unknown = ("macs", "flops", "memory_bytes", "kv_cache_bytes", "peak_activation_bytes", "active_params")
    assert {found[total] for total in unknown} == {None} and "config.json" in said
    assert "only its weights" in run("derive", "net", "--as", "small", "--weights", "int8", status=1).stderr


def test_unused_and_absent_tensors_are_reported(folder):
    tensors = tensors_of("plain") | {"mtp.fc.weight": ("F32", 5, 5)}
    del tensors["model.norm.weight"]
    model = Analysed(folder(files_of(tensors)) / "config.json")
    assert (model.params, model.weight_bytes) == (PARAMS, bytes_of(tensors))
    lacking, unused = model.graph.assumptions
    assert "model.norm.weight" in lacking and "100 bytes" in unused and "mtp.fc.weight" in unused


def test_tied_weight_may_be_saved_under_either_name(folder):
    tensors = {name: tensor for name, tensor in tensors_of("plain").items() if "embed" not in name}
    model = Analysed(folder(files_of(tensors, CONFIG | {"tie_word_embeddings": True})) / "config.json")
    assert (model.params, model.weight_bytes, model.graph.assumptions) == (PARAMS - 96 * 64, bytes_of(tensors), [])


def test_clone_without_its_weights_is_read_from_its_config(folder):
    files = files_of(tensors_of("plain")) | {"model.safetensors": b"version https://git-lfs.github.com/spec/v1\n"}
    assert "not downloaded" in Analysed(folder(files) / "config.json").graph.assumptions[-1]


def entry(**changes):
    return with_header(json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}).encode())


def index(shard):
    return json.dumps({"weight_map": {"w": shard}}).encode()


SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (SHARD, b"", "is empty"),
        (SHARD, b"<!DOCTYPE html><html>404</html>", "does not begin as"),
        (SHARD, (2**62).to_bytes(8, "little") + b'{"a": 1}', "too many bytes in the header"),
        (SHARD, entry()[:30], "is truncated"),
        (SHARD, with_header(b'{"a": '), "not valid JSON"),
        (SHARD, entry(shape=[3]), "does not fit its type and shape"),
        (SHARD, entry(shape=[-2]), "must be from 0"),
        (SHARD, entry(data_offsets=[8, 0]), "a start and an end"),
        (SHARD, None, "are missing"),
        (INDEX, index("../outside.safetensors"), "leads outside"),
        (INDEX, index("/outside.safetensors"), "leads outside"),
        ("config.json", json.dumps(CONFIG | {"vocab_size": 97}).encode(), "but its config calls for"),
    ],
)
def test_damage_gets_one_message(name, content, message, folder):
    files = files_of(tensors_of("plain"), shards=2) | {name: content}
    with pytest.raises(ModelError, match=message):
        Analysed(folder({name: data for name, data in files.items() if data is not None}) / "config.json")


def test_link_cannot_lead_a_shard_out_of_its_folder(folder, tmp_path):
    net = folder(files_of(tensors_of("plain"), shards=2))
    (net / SHARD).symlink_to((net / SHARD).rename(tmp_path / "outside.safetensors"))
    with pytest.raises(ModelError, match="outside its folder"):
        Analysed(net / "config.json")


@given(st.integers(0, 3000), st.binary(min_size=1, max_size=3))
def test_any_change_to_a_header_is_read_or_refused(folder, place, patch):
    files = files_of(tensors_of("gptq"))
    data = files["model.safetensors"]
    try:
        model = Analysed(
            folder(files | {"model.safetensors": data[:place] + patch + data[place + len(patch) :]}) / "config.json"
        )
    except ModelError as error:
        assert "\n" not in str(error)
    else:
        assert model.params == PARAMS


SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("ViTForImageClassification", {"image_size": 32}),
        ("BertForPreTraining", {"vocab_size": 50}),
        ("Qwen2MoeForCausalLM", {"vocab_size": 50, "num_key_value_heads": 2, "num_experts": 4}),
    ],
)
def test_what_transformers_saves(name, keys, tmp_path):
    model_class = getattr(pytest.importorskip("transformers"), name)
    module = model_class(model_class.config_class(**SIZES, **keys)).half()
    module.save_pretrained(tmp_path, max_shard_size="40KB")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    model = Analysed(tmp_path / "config.json", {"seq": 3})
    assert model.weight_bytes == 2 * model.params == sum(weight.nbytes for weight in module.parameters())
    assert not model.graph.assumptions
