import json

import pytest

from graphstore import ModelError
from graphstore.formats.native import to_document
from tests.support import EXAMPLES, Analysed, dense, onnx_model, weight


def saved_bytes(trained):
    """What the forward pass leaves in memory for the backward one."""
    analysis = trained.analysis
    end = sum(node.phase == "forward" for node in trained.graph.nodes)
    outputs = {analysis.costs.buffers[t] for t in trained.graph.outputs}
    lives = analysis.costs.lifetimes.items()
    return sum(analysis.shapes.specs[t].bytes for t, (first, last) in lives if first < end <= last and t not in outputs)


def test_each_operand_that_needs_a_gradient_adds_a_product(variant):
    trained = variant(dense(8, 3), dims={"batch": 4}, train=True)
    assert [trained.total("macs", phase=phase) for phase in ("forward", "backward")] == [3 * 256, 5 * 256]
    assert trained.params == 3 * 64
    assert saved_bytes(trained) == 3 * 4 * 32  # the input and two results of Relu; the third is the output


def test_frozen_layers_need_no_gradient(variant):
    trained = variant(dense(8, 3), dims={"batch": 4}, train=True, freeze=("w0", "w2"))
    assert trained.total("macs", phase="backward") == 2 * 256  # w1's, and the data's through w2
    with pytest.raises(ModelError, match="matches no module"):
        variant(dense(8), train=True, freeze=("encoder",))


@pytest.mark.parametrize(("is_active", "each"), [(0, 4 + 4), (1, 4 + 4 + 4 + 1)])
def test_active_dropout_keeps_a_mask_and_writes_its_result(variant, is_active, each):
    text = f"""g (float[4, 8] x) => (float[4, 8] y) <bool on = {{{is_active}}}, float p = {{0.5}}> {{
        m = MatMul(x, w) r = Relu(m) d = Dropout(r, p, on) y = MatMul(d, v) }}"""
    assert saved_bytes(variant(text, weight("w", 8, 8), weight("v", 8, 8), train=True, loss="none")) == 32 * each


def test_grouped_convolution(variant):
    text = "g (float[1, 8, 6, 6] x) => (float[] y) { a = Conv<group = 4>(x, w) y = Conv<group = 4>(a, v) }"
    trained = variant(text, weight("w", 8, 2, 3, 3), weight("v", 8, 2, 3, 3), train=True)
    assert trained.macs == 2 * (8 * 16 * 18) + 3 * (8 * 4 * 18)


@pytest.mark.parametrize(
    ("steps", "each"),
    [({}, 8), ({"optimizer": "sgd"}, 8), ({"optimizer": "adam"}, 16), ({"optimizer": "adam", "weights": "bf16"}, 16)],
)
def test_bytes_a_parameter(variant, steps, each):
    trained = variant(dense(2048, 3), train=True, **steps)
    assert trained.footprint_bytes / trained.params == pytest.approx(each, rel=0.001)
    phases = [trained.graph.nodes[node_id].phase for node_id in trained.analysis.topology.order]
    assert phases == sorted(phases, key=["forward", "backward", "update"].index)
    assert phases.count("update") == 3 * ("optimizer" in steps)


def test_checkpointing_runs_each_block_twice_and_saves_its_input(variant, llama):
    config, dims = llama | {"num_hidden_layers": 6}, {"seq": 512}
    plain, again = (variant(config, dims=dims, train=True, loss="none", checkpoint=choice) for choice in (False, True))
    assert plain.macs == 3 * plain.base["macs"] + 6 * 512 * 512 * 64  # attention works out its scores again
    assert again.macs - plain.macs == plain.base["macs"] - 512 * 64 * 256
    # Also the ids, and the last norm's float32 input, its normalised copy and its output.
    assert saved_bytes(again) == 512 * 64 * (2 * 6 + 4 + 2 + 2) + 8 * 512
    assert again.peak_activation_bytes < plain.peak_activation_bytes / 2
    assert plain.kv_cache_bytes == 0


def test_fused_attention_works_out_its_scores_again(variant):
    text = (
        "g (float[1, 8, 512, 64] x) => (float[] y) { q = Mul(x, a) k = Mul(x, b) v = Mul(x, c) y = Attention(q, k, v) }"
    )
    trained = variant(onnx_model(text, [weight(name, 64) for name in "abc"], opset=23), train=True)
    assert trained.total("macs", phase="backward") == 5 * 8 * 512 * 512 * 64 == 671_088_640


def test_an_operator_with_no_gradient_rule(variant):
    trained = variant("g (float[4, 4] x) => (float y) { m = MatMul(x, w) y = Det(m) }", weight("w", 4, 4), train=True)
    assert (trained.macs, trained.known_macs) == (None, 2 * 64)
    assert "no gradient rule" in trained.analysis.costs.first_unknown_reason


def test_recurrent_layers(variant):
    trained = variant(EXAMPLES / "bilstm.onnx", dims={"seq": 9}, train=True)
    assert trained.macs == 3 * trained.base["macs"]  # its embedding needs the input's gradient too


def torch_models():
    import torch
    import transformers as hf

    class First(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x)[0]

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": 100, "attn_implementation": "eager", "use_cache": False}
    resnet = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    nn, ids = torch.nn, torch.randint(100, (2, 32))
    return {
        "mlp": lambda: (
            nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)),
            torch.randn(16, 32),
        ),
        "resnet18": lambda: (First(hf.ResNetForImageClassification(resnet)), torch.randn(2, 3, 64, 64)),
        "bert": lambda: (First(hf.BertForMaskedLM(hf.BertConfig(**sizes))).eval(), ids),
        "llama": lambda: (First(hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, **sizes))), ids),
    }


@pytest.mark.parametrize("name", ["mlp", "resnet18", "bert", "llama"])
def test_against_autograd(variant, name):
    torch = pytest.importorskip("torch", reason="needs torch")
    pytest.importorskip("transformers", reason="needs transformers")
    from torch.utils.flop_counter import FlopCounterMode

    from graphstore.formats.torch_module import graph_of_module

    module, x = torch_models()[name]()
    kept, own = {}, {t.untyped_storage().data_ptr() for t in (*module.parameters(), *module.buffers())}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        module(x).sum().backward()
    trained = variant(graph_of_module(module, x, None, None), train=True, loss="none")
    assert 2 * trained.macs == counter.get_total_flops()
    seen = sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in own)
    assert saved_bytes(trained) == pytest.approx(seen, rel=0.15)


def test_fusing_keeps_the_phases_apart_so_gradients_are_held(variant):
    trained = variant(dense(64, 4), train=True, optimizer="adam", fuse=True)
    working = [node for node, cost in trained.rows if cost.flops]
    assert len({(node.kernel, node.phase) for node in working}) == len({node.kernel for node in working})
    assert trained.peak_activation_bytes >= 4 * 64 * 64 * 4


def test_running_statistics_that_the_graph_fills_stay_buffers(corpus):
    trained = corpus("light_shufflenet", train=True)
    assert trained.params == trained.base["params"]


def test_weights_that_a_step_leaves_are_an_assumption(corpus):
    assert "are not trained" in corpus("minilm_nbits4", train=True).graph.assumptions[-1]
    assert "--weights leaves" in corpus("minilm_nbits4", weights="fp16").graph.assumptions[-1]


@pytest.mark.parametrize("name", ["tflite/resnet8_float.tflite", "formats/samples/trustformers_tiny.json"])
def test_other_formats_gain_two_products_for_each_but_the_first(name, variant, shared):
    trained = variant(shared / name, train=True)
    first = next(cost.macs for _, cost in trained.rows if cost.macs)
    assert trained.macs == 3 * trained.base["macs"] - first


def test_a_rewritten_graph_is_not_rewritten_again(variant, llama):
    with pytest.raises(ModelError, match="rewritten already"):
        variant(variant(llama, serving=True).graph, train=True)


def test_json_of_a_variant_with_every_number_as_a_float(variant, tmp_path):
    document = to_document(variant(dense(8, 3), train=True, fuse=True).graph)
    (tmp_path / "net.json").write_text(json.dumps(json.loads(json.dumps(document), parse_int=float)))
    assert Analysed(tmp_path / "net.json").macs == (3 + 5) * 64
