"""transformers' models from their configs, against the built-in families, torch's counter and the modules."""

import json
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest

from graphstore import ModelError
from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.formats import llm, trace
from graphstore.formats.fields import Field
from graphstore.formats.llm.families import FAMILIES
from graphstore.formats.source import ReadOptions
from tests.support import COMMAND, derived, summary_of

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "dtype": "float32", "pad_token_id": 0,
}  # fmt: skip
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"model_type": "mamba", "vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1, "state_size": 5}
RWKV = {"model_type": "rwkv", "vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 2}


def small(kind, **changes):
    """The config as transformers saves it."""
    config = transformers.CONFIG_MAPPING[kind]
    known = config().to_dict().keys() | config.attribute_map.keys()
    values = config(**{key: value for key, value in (SMALL | changes).items() if key in known}).to_dict()
    return json.loads(json.dumps(values))


def totals(graph, **dims):
    return analyse(graph, Sizes(dims)).costs.totals


def at_sizes(config, **dims):
    """A trace with fixed sizes, which is several times quicker."""
    from graphstore.formats.trace.export import graph_of_config

    return graph_of_config(Field(config), None, dims, is_static=True)


def written(config, folder):
    (folder / "net.json").write_text(json.dumps(config))
    return folder / "net.json"


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "nemotron-nas"])
def test_built_in_family_equals_its_trace(family):
    changes = EXPERTS | {"sliding_window": 8, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    if "kv_lora_rank" in FAMILIES[family].defaults:
        changes |= {"num_key_value_heads": 4, "head_dim": 64}
    config, dims = small(family, **changes), {"batch": 2, "seq": 3, "past": 20}
    built, traced = totals(llm.read_document(Field(config), ReadOptions()), **dims), at_sizes(config, **dims)
    analysis = analyse(traced, Sizes(dims))
    rotary = sum(c.macs for node, c in zip(traced.nodes, analysis.costs.nodes) if "rotary" in (node.module or ""))
    found = analysis.costs.totals | {"macs": analysis.costs.totals["macs"] - rotary}
    for total in ("params", "active_params", "weight_bytes", "kv_cache_bytes", "macs"):
        assert found[total] == built[total], total


def test_one_trace_holds_on_both_sides_of_a_window():
    config = small("gemma2", **WINDOW)
    graph, built = (llm.read_document(Field(config), ReadOptions(trace=flag)) for flag in (True, False))
    for dims in (
        {"seq": 1, "past": 0},
        {"seq": 1, "past": 500},
        {"seq": 30, "past": 0, "batch": 5},
        {"seq": 2, "past": 3},
    ):
        assert trace.retraced(graph, Sizes(dims)) is graph
        assert totals(graph, **dims)["kv_cache_bytes"] == totals(built, **dims)["kv_cache_bytes"]
        assert totals(graph, **dims)["macs"] == pytest.approx(totals(built, **dims)["macs"], rel=1e-3)
    attention = [node.attributes for node in graph.nodes if node.costed_as == "Attention"]
    assert [(a["is_causal"], a["sliding_window"], a["kv_num_heads"]) for a in attention] == [(1, 8, 2), (1, 0, 2)]
    caches = [graph.tensors[t].name for t in graph.inputs + graph.outputs if graph.tensors[t].declared_role == "cache"]
    assert (len(caches), caches[0], caches[-1]) == (8, "past_key_values.0.key", "present.1.value")
    weights = {tensor.name for tensor in graph.tensors if tensor.declared_role == "weight"}
    assert weights == {tensor.name for tensor in built.tensors if tensor.declared_role == "weight"}


def test_a_token_reads_only_its_experts():
    config = small("qwen3_moe", **EXPERTS | {"num_local_experts": 64, "moe_intermediate_size": 511}, dtype="bfloat16")
    built = totals(llm.read_document(Field(config), ReadOptions()), seq=1)
    assert totals(at_sizes(config, seq=1), seq=1)["memory_bytes"] == pytest.approx(built["memory_bytes"], rel=0.15)


def test_assertion_about_the_data_is_taken_to_hold():
    xlm = small("xlm", num_hidden_layers=1) | {"architectures": ["XLMModel"]}
    assert totals(at_sizes(xlm, seq=2), seq=2)["macs"] == 2 * 12 * 64**2 + 2 * 2 * 2 * 64


def test_every_weight_is_built_on_the_meta_device():
    from graphstore.formats.trace.model import build_model

    model = build_model(Field({"model_type": "xlnet", "n_layer": 1, "d_model": 64}), "float32", [])
    assert all(weight.is_meta for weight in model.parameters())


def test_experts_that_all_run_are_an_assumption():
    graph = at_sizes(small("llama4_text", **EXPERTS, intermediate_size_mlp=48, attention_chunk_size=8), seq=4)
    found = totals(graph, seq=4)
    assert found["params"] - found["active_params"] == 2 * (8 - 2) * 3 * 64 * 48
    assert any("runs all 8 experts" in text for text in graph.assumptions)
    assert not any("runs all" in text for text in derived(graph, "--serving").assumptions)
    assert {node.attributes["chunk_size"] for node in graph.nodes if node.costed_as == "Attention"} == {8}


def test_fixed_length_is_traced_again_or_says_why_not(store, tmp_path, monkeypatch):
    store.ingest(written(RWKV, tmp_path), dims={"seq": 4})
    first = summary_of(store, "net")
    store.cost("net", dims={"seq": 8})
    assert summary_of(store, "net")["macs"] == 2 * first["macs"]

    monkeypatch.setattr(trace, "can_trace", lambda: False)
    (outcome,) = store.cost("net", dims={"seq": 9})
    assert "seq == 8" in outcome.reason and 'pip install ".[torch]"' in outcome.reason
    assert [summary_of(store, "net")[total] for total in ("macs", "peak_activation_bytes")] == [None, None]


def test_loop_that_unrolls_too_far_is_unknown(store, tmp_path, monkeypatch):
    monkeypatch.setattr("graphstore.formats.trace.progress._MAX_OPERATORS", 500)
    (outcome,) = store.ingest(written(RWKV, tmp_path), dims={"seq": 100_000})
    assert ("Lower --dim seq" in outcome.reason, summary_of(store, "net")["macs"]) == (True, None)


def test_recurrent_model_and_its_variant_are_costed_with_no_torch(store, tmp_path, monkeypatch):
    store.ingest(written(MAMBA, tmp_path), dims={"seq": 4})
    monkeypatch.setattr(trace, "can_trace", lambda: False)
    store.derive(["net"], "q", weights="int8", jobs=1)
    store.cost(["net", "net@q"], dims={"seq": 1, "past": 900}, jobs=1)
    # 16 channels: the four projections, two positions of the convolution, the state's read, and the head.
    macs = 8 * 32 + 16 * (1 + 2 * 5) + 16 + 16 * 8 + 2 * 16 * 4 + 16 * 5 + 8 * 50
    for name in ("net", "net@q"):
        # A convolution's last 4 inputs and a state of 5, for each channel.
        assert [summary_of(store, name)[total] for total in ("macs", "kv_cache_bytes")] == [macs, 16 * (4 + 5) * 4]


@pytest.mark.parametrize("name", ["mamba", "falcon_h1", "kimi_linear", "olmo_hybrid"])
def test_one_trace_of_a_scan_holds_for_prefill_and_decoding(name):
    from benchmarks.transformers_coverage import check

    result = check(name)
    assert (result["verdict"], result["traces"], result["cache"][0]) == ("passed", 1, result["cache"][1])


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("olmo3", {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}),
        ("lfm2", {"layer_types": ["conv", "conv", "full_attention", "conv"]}),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 1]}),
        ("t5", {"num_decoder_layers": 3}),
    ],
)
def test_repeating_a_layer_equals_tracing_each(kind, changes, monkeypatch):
    config, dims = small(kind, num_hidden_layers=4, **changes), {"seq": 3, "past": 20}
    repeated = at_sizes(config, **dims)
    monkeypatch.setattr("graphstore.formats.trace.repeats._layers", lambda model: [])
    whole = at_sizes(config, **dims)
    assert any(".copy" in node.name for node in repeated.nodes)
    assert [(node.op_type, node.module) for node in repeated.nodes] == [(n.op_type, n.module) for n in whole.nodes]
    assert totals(repeated, **dims) | {"tensor_count": 0} == totals(whole, **dims) | {"tensor_count": 0}


def test_cache_that_cannot_be_traced_is_unknown_and_not_zero(monkeypatch):
    monkeypatch.setattr(transformers.cache_utils.DynamicLayer, "update", None)
    graph = at_sizes(small("olmo", num_hidden_layers=1), seq=2)
    found = totals(graph, seq=2)
    assert (found["kv_cache_bytes"], found["macs"] > 0, "use_cache=False" in graph.assumptions[0]) == (None, True, True)


def test_state_kept_in_the_modules_is_unknown_and_not_zero():
    graph = at_sizes(small("recurrent_gemma", num_hidden_layers=1, lru_width=64), seq=2)
    assert (totals(graph, seq=2)["kv_cache_bytes"], "does not return its cache" in graph.assumptions[0]) == (None, True)


def test_text_alone_says_what_it_left_out():
    vision = {"model_type": "clip_vision_model", "num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    config = {"model_type": "llava", "text_config": small("llama", num_hidden_layers=1), "vision_config": vision}
    assert any("one image" in text for text in at_sizes(config, seq=8).assumptions)
    assert any("model.vision_tower" in text for text in at_sizes(config, seq=1, past=8).assumptions)


@pytest.mark.parametrize("name", ["gpt_oss", "ViTForImageClassification", "WhisperForConditionalGeneration"])
def test_sample_of_the_coverage_benchmark(name):
    from benchmarks.transformers_coverage import check

    result = check(name)
    assert (result["verdict"], result["unknown"]) == ("passed", [])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoModel": "code.Mine"}}, "its own code, which is never run"),
        (MAMBA | {"architectures": ["pipeline"]}, "class 'pipeline' is not in transformers"),
        (MAMBA | {"num_hidden_layers": 10**6}, "too many layers"),
        (MAMBA | {"hidden_size": "wide"}, "cannot build this 'mamba' config"),
    ],
)
def test_bad_config_gets_one_line(config, message):
    with pytest.raises(ModelError, match=message) as error:
        llm.read_document(Field(config), ReadOptions())
    assert "\n" not in str(error.value)


def test_config_cannot_name_a_kernel_to_fetch():
    config = small("olmo", num_hidden_layers=1) | {"_attn_implementation": "someone/kernel"}
    assert totals(at_sizes(config, seq=2), seq=2)["macs"] > 0


def test_failed_export_prints_nothing(store, capfd):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(ModelError) as error:
        store.ingest_torch(Branching(), torch.ones(3))
    assert (capfd.readouterr().err, str(error.value).count("\n")) == ("", 0)


def test_bare_transformers_model_with_its_cache(store):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1})).eval()
    ids = torch.ones(1, 5, dtype=torch.long)
    store.ingest_torch(model, ids, name="first")
    with torch.no_grad():
        cache = model(ids).past_key_values
    store.ingest_torch(model, ids[:, :1], example_kwargs={"past_key_values": cache}, name="next")
    assert [summary_of(store, name)["kv_cache_bytes"] for name in ("first", "next")] == [n * 2 * 32 * 4 for n in (5, 6)]
    assert (summary_of(store, "next")["params"], cache.get_seq_length()) == (model.num_parameters(), 5)


def assert_equals_the_counter(store, model, *inputs):
    from benchmarks.transformers_coverage import counted

    store.ingest_torch(model.eval(), inputs, name="net")
    summary, (macs, _) = summary_of(store, "net"), counted(lambda: model(*inputs), {})
    assert (summary["macs"], summary["params"]) == (macs, sum(weight.numel() for weight in model.parameters()))
    assert summary["unknown_nodes"] == 0


@contextmanager
def without_torchvision():
    """timm imports torchvision for its data loaders, and torchvision works only beside the torch it was built for."""
    absent = [] if find_spec("torchvision") else ["", ".transforms", ".transforms.functional", ".datasets", ".ops.misc"]
    stand_ins = {f"torchvision{name}": mock.MagicMock() for name in absent}
    if absent:
        stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (torch.nn.Module,), {})
        stand_ins["torchvision.models.feature_extraction"] = None
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del sys.modules[name]


def test_timm_model(store):
    pytest.importorskip("PIL")
    with without_torchvision():
        timm = pytest.importorskip("timm")
    with torch.device("meta"):
        assert_equals_the_counter(store, timm.create_model("resnet10t"), torch.ones(2, 3, 64, 64))


def test_diffusers_model(store):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    with torch.device("meta"):
        model = diffusers.UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=16, **blocks)
        assert_equals_the_counter(store, model, torch.ones(1, 4, 8, 8), torch.ones(1), torch.ones(1, 5, 16))


def test_command_line_traces_in_workers(tmp_path):
    """In a process of its own, since the command hides pandas, which torch asks after."""
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps(MAMBA))
    command = [*COMMAND, "--db", tmp_path / "x.duckdb", "ingest", tmp_path, "--dim", "seq=2", "--jobs", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stderr.count("Tracing mamba"), "2 added" in done.stderr, "unknown" in done.stderr) == (2, True, False)
