"""llama.cpp's mixes, beside what `llama-quantize` writes."""

import shutil
import subprocess

import pytest

from graphstore.rewrites.mixes import MIXES
from tests.formats.gguf_files import HIDDEN, INNER, VOCAB, Type, gguf, write_gguf
from tests.support import EXAMPLES, summary_of


def float_gguf(path, layers=16, architecture="llama", experts=0, inner=INNER, tied=True):
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    layer = {"attn_norm": (HIDDEN,), "ffn_norm": (HIDDEN,), "attn_output": (HIDDEN, HIDDEN)}
    layer[f"ffn_down{suffix}"] = (*stack, HIDDEN, inner)
    if architecture == "phi3":
        layer |= {"attn_qkv": (2 * HIDDEN, HIDDEN), "ffn_up": (2 * inner, HIDDEN)}
    else:
        layer |= {"attn_q": (HIDDEN, HIDDEN), "attn_k": (128, HIDDEN), "attn_v": (128, HIDDEN)}
        layer |= dict.fromkeys([f"ffn_gate{suffix}", f"ffn_up{suffix}"], (*stack, inner, HIDDEN))
    layer |= {"ffn_gate_inp": (experts, HIDDEN)} if experts else {}
    shapes = {"token_embd": (VOCAB, HIDDEN), "output_norm": (HIDDEN,)} | ({} if tied else {"output": (VOCAB, HIDDEN)})
    shapes |= {f"blk.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    tensors = {
        f"{name}.weight": (shape, Type.F32 if len(shape) == 1 or name.endswith("inp") else Type.F16)
        for name, shape in shapes.items()
    }
    keys = {"block_count": layers, "feed_forward_length": inner, "context_length": 64}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    return write_gguf(path, tensors, architecture, keys)


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
@pytest.mark.parametrize(
    ("model", "mixes"),
    [
        ({"tied": False}, MIXES),
        ({"layers": 9, "inner": 288}, ["q3_k_s", "q4_k_m", "q5_k_s"]),
        ({"layers": 8, "inner": 256, "experts": 8}, ["q3_k_l", "q4_k_m"]),
        ({"layers": 8, "inner": 256, "experts": 4}, ["q4_k_m"]),
        ({"layers": 8, "architecture": "phi3"}, ["q3_k_m", "q4_k_m", "q5_k_m"]),
        ({"layers": 80, "inner": 256}, ["q4_k_m"]),
    ],
)
def test_bytes_equal_llama_quantize(store, tmp_path, model, mixes):
    path = float_gguf(tmp_path / "net.gguf", **model)
    store.ingest(path, dims={"seq": 4})
    for mix in mixes:
        subprocess.run(["llama-quantize", path, tmp_path / "out.gguf", mix, "1"], check=True, capture_output=True)
        store.derive("net", mix, weights=mix)
        written = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors)
        assert (mix, summary_of(store, f"net@{mix}")["weight_bytes"]) == (mix, written)


def test_llama_3_8b_is_as_large_as_its_published_file(store):
    """llama.cpp prints "4.58 GiB (4.89 BPW)" for Q4_K_M."""
    store.ingest(EXAMPLES / "llama3_8b.json", dims={"seq": 4})
    store.derive("llama3_8b", "q", weights="Q4_K_M", serving=True)
    totals = summary_of(store, "llama3_8b@q")
    assert round(totals["weight_bytes"] / 2**30, 2) == 4.58
    assert round(8 * totals["weight_bytes"] / totals["params"], 2) == 4.89


def test_a_mix_is_for_language_models(store):
    store.ingest(EXAMPLES / "mobilenet_v2.onnx")
    (outcome,) = store.derive("mobilenet_v2", "q", weights="q4_k_m")
    assert "mix for language models" in outcome.reason


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_sharded_head_is_not_quantised(store, ranks):
    store.ingest(EXAMPLES / "llama3_8b.json", dims={"seq": 4})
    store.derive("llama3_8b", "q", weights="fp8", serving=True, tensor_parallel=ranks)
    assert (
        store.sql("SELECT dtype FROM tensors WHERE model LIKE '%@q' AND name = 'lm_head.weight'").scalar() == "bfloat16"
    )
