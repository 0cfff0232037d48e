"""Files that the quantisers and libraries themselves write. Each test skips without its tool."""

import json
import subprocess
import sys
from importlib.util import find_spec
from shutil import which

import pytest

from graphstore.formats import llm
from tests.formats.test_quantized import CONFIG, PARAMS
from tests.support import Analysed

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def llama():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG)).to(torch.bfloat16).eval()


def data_bytes(folder):
    files = [path.read_bytes() for path in folder.rglob("*.safetensors")]
    return sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in files)


def assert_read_rightly(folder, params, monkeypatch, slack=0):
    """With its config, from the config alone, and with no graph."""
    path, size = folder / "config.json", data_bytes(folder)
    model = Analysed(path)
    assert (model.params, model.weight_bytes, model.graph.assumptions) == (params, size, [])
    config = json.loads(path.read_text())
    (folder / "alone.json").write_text(json.dumps(config))
    alone = Analysed(folder / "alone.json")
    assert (alone.weight_bytes, alone.graph.assumptions) == (pytest.approx(size, abs=slack), [])
    monkeypatch.setattr(llm, "can_trace", lambda: False)
    path.write_text(json.dumps(config | {"model_type": "own_code", "architectures": None}))
    assert Analysed(path).params == params


@pytest.mark.parametrize(
    "preset",
    ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4", "MXFP8"],
)
def test_compressed_tensors(preset, llama, tmp_path, monkeypatch):
    tool = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor

    scheme = tool.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head", "re:.*0.self_attn.*"])
    tool.apply_quantization_config(llama, scheme)
    for name, parameter in llama.named_parameters():
        if name.endswith(("scale", "zero_point")):
            parameter.data.fill_(1 if name.endswith("scale") else 0)
    compressor = ModelCompressor.from_pretrained_model(llama)
    compressor.compress_model(llama)
    llama.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_read_rightly(tmp_path, PARAMS, monkeypatch)


@pytest.mark.parametrize(
    "settings",
    [{"load_in_4bit": True}, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}],
)
def test_bitsandbytes(settings, llama, tmp_path, monkeypatch):
    tool, transformers = pytest.importorskip("bitsandbytes"), pytest.importorskip("transformers")
    scheme = transformers.BitsAndBytesConfig(**settings)
    options = {"quant_type": scheme.bnb_4bit_quant_type, "compress_statistics": scheme.bnb_4bit_use_double_quant}
    for name, module in list(llama.named_modules()):
        if name.endswith("_proj"):
            packed = tool.nn.Linear4bit(module.in_features, module.out_features, bias=False, **options)
            llama.set_submodule(name, packed.to("cpu"))
    llama.config.quantization_config = scheme.to_dict()
    llama.save_pretrained(tmp_path)
    # Each of the 14 matrices also has its settings saved as a line of JSON.
    assert_read_rightly(tmp_path, PARAMS, monkeypatch, slack=14 * 200)


_WITH_MLX = """
import importlib, json, sys
import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model
config, folder, mode, bits, group = json.loads(sys.argv[1])
source = importlib.import_module("mlx_lm.models." + config["model_type"])
model = source.Model(source.ModelArgs.from_dict(config))
model.set_dtype(mx.bfloat16)
print(sum(weight.size for _, weight in tree_flatten(model.parameters())))
wider = lambda path, module: {"bits": 6, "group_size": 32} if path.endswith("1.self_attn.o_proj") else True
choice = wider if mode == "affine" and config["model_type"] == "llama" else None
model, config = quantize_model(model, config, group, bits, mode=mode, quant_predicate=choice)
mx.save_safetensors(folder + "/model.safetensors", dict(tree_flatten(model.parameters())))
json.dump(config, open(folder + "/config.json", "w"))
"""
MLX_EXPERTS = {
    "model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32,
    "decoder_sparse_step": 1, "mlp_only_layers": [], "rope_theta": 1e4, "norm_topk_prob": True,
    "max_position_embeddings": 64,
}  # fmt: skip


@pytest.mark.parametrize(
    ("keys", "mode", "bits", "group"),
    [
        ({}, "affine", 4, 64),
        ({}, "affine", 3, 32),
        ({}, "mxfp4", 4, 32),
        ({}, "nvfp4", 4, 16),
        (MLX_EXPERTS, "affine", 4, 64),
    ],
)
def test_mlx(keys, mode, bits, group, tmp_path, monkeypatch):
    if not find_spec("mlx_lm"):
        pytest.skip("needs mlx-lm")
    config = CONFIG | {"rms_norm_eps": 1e-5, "tie_word_embeddings": False} | keys
    command = [sys.executable, "-c", _WITH_MLX, json.dumps([config, str(tmp_path), mode, bits, group])]
    params = int(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0])
    assert_read_rightly(tmp_path, params, monkeypatch)


def test_torchao_leaves_the_float_weights_behind(tmp_path):
    torch, tool = pytest.importorskip("torch"), pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    layers = torch.nn.Conv2d(3, 8, 3, bias=False), torch.nn.Flatten(), torch.nn.Linear(32, 16, bias=False)
    example, quantizer = (torch.ones(1, 3, 4, 4),), x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    prepared = tool.prepare_pt2e(torch.export.export(torch.nn.Sequential(*layers).eval(), example).module(), quantizer)
    prepared(*example)
    torch.export.save(torch.export.export(tool.convert_pt2e(prepared), example), tmp_path / "net.pt2")
    model, params = Analysed(tmp_path / "net.pt2"), 8 * 3 * 3 * 3 + 32 * 16
    # Each output channel has a float32 scale and an int64 zero point.
    assert (model.params, model.weight_bytes) == (params, params + (8 + 16) * (4 + 8))


def test_sentence_transformers(llama, tmp_path, store):
    tool, transformers = pytest.importorskip("sentence_transformers"), pytest.importorskip("transformers")
    llama.model.save_pretrained(tmp_path / "body")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "body")
    parts = pytest.importorskip("sentence_transformers.models")
    modules = [parts.Transformer(str(tmp_path / "body")), parts.Pooling(128, ["cls", "mean"]), parts.Dense(256, 48)]
    theirs = tool.SentenceTransformer(modules=[*modules, parts.Normalize()], device="cpu")
    theirs.save(str(tmp_path / "net"), create_model_card=False)
    assert [outcome.model for outcome in store.ingest(tmp_path / "net", jobs=1) if outcome.model] == ["net"]
    model = Analysed(tmp_path / "net/config.json", {"seq": 3})
    assert (model.params, model.graph.assumptions) == (sum(weight.numel() for weight in theirs.parameters()), [])
    assert (model.weight_bytes, model.shape("sentence_embedding")) == (data_bytes(tmp_path / "net"), [1, 48])


def test_vela(shared, tmp_path):
    if not which("vela"):
        pytest.skip("needs ethos-u-vela")
    source = shared / "tflite/resnet8_int8.tflite"
    subprocess.run(["vela", source, "--output-dir", tmp_path], capture_output=True, check=True)
    (compiled,) = tmp_path.glob("*.tflite")
    model = Analysed(compiled)
    assert (model.macs, model.params) == (None, None)
    assert model.weight_bytes == pytest.approx(compiled.stat().st_size, abs=2048)
