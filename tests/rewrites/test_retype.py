import pytest

from graphstore import GraphstoreError
from tests.support import EXAMPLES, weight

TEXT = """g (int64[4] ids) => (float[4, 64] y) {
    x = Gather(table, ids) t = Transpose(w) m = MatMul(x, t) y = Add(m, b) }"""
WEIGHTS = weight("table", 10, 256), weight("w", 64, 256), weight("b", 64)
MATRIX, OTHERS = 64 * 256, 4 * (2560 + 64)


@pytest.mark.parametrize(
    ("dtype", "group_size", "expected"),
    [
        ("fp16", None, 2 * MATRIX + OTHERS // 2),
        ("fp8", None, MATRIX + 4 * 64 + OTHERS),
        ("int8", None, MATRIX + (4 + 1) * 64 + OTHERS),
        ("int4", None, MATRIX // 2 + MATRIX // 128 * 9 // 2 + OTHERS),
        ("int4", 32, MATRIX // 2 + MATRIX // 32 * 9 // 2 + OTHERS),
        ("nf4", None, MATRIX // 2 + 4 * MATRIX // 64 + OTHERS),
        ("mxfp4", None, MATRIX // 32 * 17 + OTHERS),
        ("q4_k", None, MATRIX // 256 * 144 + OTHERS),
        ("q8_0", None, MATRIX // 32 * 34 + OTHERS),
    ],
)
def test_weight_bytes(variant, dtype, group_size, expected):
    retyped = variant(TEXT, *WEIGHTS, weights=dtype, group_size=group_size)
    assert (retyped.weight_bytes, retyped.params, retyped.macs) == (expected, 2560 + MATRIX + 64, 4 * MATRIX)


@pytest.mark.parametrize(
    ("weights", "activations", "computed"),
    [
        ("int4", None, "float32"),
        ("fp8", None, "float8e4m3fn"),
        ("int8", "int8", "int8"),
        ("int4", "bf16", "bfloat16"),
        (None, "int8", "float32"),
    ],
)
def test_a_contraction_has_the_type_that_it_computes_in(variant, weights, activations, computed):
    retyped = variant(TEXT, *WEIGHTS, weights=weights, activations=activations)
    assert [cost.dtype for _, cost in retyped.rows if cost.macs] == [computed]


def test_scales_follow_the_outputs_of_transposed_experts_and_biases_stay(variant, llama):
    config = llama | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
    retyped = variant(config, weights="fp8")
    specs = retyped.analysis.shapes.specs
    sizes = {t.name.partition("0.mlp.experts.")[2]: spec.bytes for t, spec in zip(retyped.graph.tensors, specs)}
    assert (sizes["gate_up_proj"], sizes["gate_up_proj_bias"]) == (4 * 256 * (64 + 2), 4 * 256 * 2)
    assert sizes["down_proj"] == 4 * 64 * (128 + 2)


def test_torch_linear_has_a_scale_for_each_row(variant, shared):
    retyped = variant(shared / "corpus/pt2/llama_gqa_tied.pt2", weights="fp8")
    specs = zip(retyped.graph.tensors, retyped.analysis.shapes.specs)
    up = next(spec for tensor, spec in specs if tensor.name.endswith("up_proj.weight"))
    assert up.bytes == up.elements + 4 * up.shape[0]


def types_of(retyped):
    return {t.name.removesuffix(".weight"): t.dtype for t in retyped.graph.tensors if t.declared_role == "weight"}


def test_the_head_the_embedding_and_the_routers_stay(variant, llama):
    types = types_of(variant(llama | {"model_type": "mixtral", "num_local_experts": 4}, weights="fp8"))
    kept = {name.rpartition(".")[2] for name, dtype in types.items() if dtype == "bfloat16" and "norm" not in name}
    assert kept == {"embed_tokens", "lm_head", "gate"}


def test_llama_3_in_fp8_is_as_vllm_loads_it(variant):
    layers = 32 * (4096 * (2 * 4096 + 2 * 1024) + 3 * 4096 * 14336)
    scales, norms = 2 * 32 * (3 * 4096 + 2 * 1024 + 2 * 14336), 2 * 65 * 4096
    retyped = variant(EXAMPLES / "llama3_8b.json", weights="fp8")
    assert retyped.weight_bytes == layers + scales + norms + 2 * 2 * 128_256 * 4096
    assert round(retyped.weight_bytes / 2**30, 2) == 8.46


def test_patterns_choose_what_is_quantised(variant, llama):
    types = types_of(variant(llama, weights="q8_0", keep=("layers.1.mlp",), quantize=("lm_head", "embed_tokens")))
    assert types["lm_head"] == types["model.embed_tokens"] == types["model.layers.0.mlp.up_proj"] == "q8_0"
    assert types["model.layers.1.mlp.up_proj"] == "bfloat16"
    with pytest.raises(GraphstoreError, match=r"--keep lm_hed matches no.*lm_head"):
        variant(llama, weights="fp8", keep=("lm_hed",))


def test_nvfp4_has_a_byte_of_scale_for_sixteen_values_and_computes_in_four_bits(variant):
    retyped = variant(TEXT, *WEIGHTS, weights="nvfp4")
    assert retyped.weight_bytes == MATRIX // 2 + MATRIX // 16 + OTHERS
    assert [cost.dtype for _, cost in retyped.rows if cost.macs] == ["float4e2m1"]


def test_a_model_that_its_makers_quantised_keeps_their_choice(variant, llama):
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": ["lm_head", "q_proj"]}
    config = llama | {"quantization_config": scheme}
    assert (retyped := variant(config, weights="fp8")).weight_bytes == retyped.base["weight_bytes"]
    widened = variant(config, dims={"seq": 2}, weights="bf16")
    assert {cost.dtype for _, cost in widened.rows if cost.macs} == {"bfloat16"}


@pytest.mark.parametrize(("dtype", "block_bytes"), [("fp8", 32), ("q8_0", 34), ("fp32", 128)])
def test_cache(variant, llama, dtype, block_bytes):
    retyped = variant(llama, dims={"seq": 2, "past": 30}, kv=dtype, serving=True)
    assert retyped.kv_cache_bytes == 2 * 2 * (2 * 8) * 32 // 32 * block_bytes  # layers, K and V, width, positions


def test_int4_is_as_onnx_runtime_stores_it(corpus):
    assert (
        corpus("minilm", weights="int4", group_size=32).weight_bytes == corpus("minilm_nbits4", fuse=True).weight_bytes
    )


def test_int8_is_as_the_tflite_converter_makes_it(variant, shared):
    ours = variant(shared / "tflite/resnet8_float.tflite", weights="int8", activations="int8")
    theirs = variant(shared / "tflite/resnet8_int8.tflite", fuse=True).base
    assert ours.peak_activation_bytes == theirs["peak_activation_bytes"]
    assert ours.weight_bytes == pytest.approx(theirs["weight_bytes"], rel=0.05)


def test_packed_weights_are_left_alone(corpus):
    with pytest.raises(GraphstoreError, match="they are quantised"):
        corpus("minilm_nbits4", weights="int8")
