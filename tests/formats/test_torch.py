"""Exports made here, against torch's own counter and against the other formats."""

import json

import pytest

from graphstore import ModelError
from tests.support import Analysed, summary_of

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")


class Wrapped(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def counted_macs(module, x):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(x)
    return counter.get_total_flops() // 2


def exported(module, x, path, lowered=False):
    program = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program.run_decompositions() if lowered else program, path)
    return path


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding="same"), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(8, 4, 2, 2, groups=2), nn.GroupNorm(2, 4), nn.Hardswish(), nn.AvgPool2d(2)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)),
    )


MODULES = {
    "convnet": (convnet, (3, 8, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), (6, 16)),
    "einsum": (
        lambda: Wrapped(
            lambda m, x: torch.tensordot(torch.einsum("bij,jk->bik", x, m.w), m.w, ([2], [1])).var(-1),
            w=nn.Parameter(torch.ones(4, 7)),
        ),
        (5, 4),
    ),
}


@pytest.mark.parametrize("lowered", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_macs_are_torchs_at_another_batch(name, lowered, tmp_path):
    make, shape = MODULES[name]
    module = make().eval()
    model = Analysed(exported(module, torch.ones(2, *shape), tmp_path / "net.pt2", lowered), {"batch": 5})
    assert model.reason is None
    assert model.macs == counted_macs(module, torch.ones(5, *shape))
    assert model.params == sum(weight.numel() for weight in module.parameters())


def recurrent():
    return Wrapped(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True))


@pytest.mark.parametrize(("make", "shape"), [(convnet, (3, 8, 8)), MODULES["encoder"], (recurrent, (5, 8))])
def test_onnx_export_costs_the_same(make, shape, tmp_path):
    pytest.importorskip("onnxscript")
    module, x = make().eval(), torch.ones(2, *shape)
    torch.onnx.export(module, (x,), tmp_path / "net.onnx", verbose=False)
    ours, theirs = Analysed(exported(module, x, tmp_path / "net.pt2")), Analysed(tmp_path / "net.onnx")
    assert (ours.macs, ours.layer_depth) == (theirs.macs, theirs.layer_depth)


def test_small_llama_costs_the_same_in_three_formats(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("onnxscript")
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    module = Wrapped(lambda m, ids: m.llama(ids).logits, llama=transformers.LlamaForCausalLM(config)).eval()
    ids = torch.ones(2, 6, dtype=torch.long)
    torch.onnx.export(module, (ids,), tmp_path / "net.onnx", verbose=False)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    paths = (tmp_path / "config.json", tmp_path / "net.onnx", exported(module, ids, tmp_path / "net.pt2"))
    models = [Analysed(path, {"batch": 2, "seq": 6}) for path in paths]
    assert {(model.macs, model.layer_depth) for model in models} == {(counted_macs(module, ids), 2 * 6 + 1)}


def tied():
    module = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 1000, bias=False))
    module[2].weight = module[0].weight
    return module


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_count_once_live_and_saved(device, store, tmp_path):
    with torch.device(device):
        module, ids = tied(), torch.ones(2, 3, dtype=torch.long)
    store.ingest_torch(module, (ids,), name="live")
    store.ingest(exported(module, ids, tmp_path / "saved.pt2"))
    for name in ("live", "saved"):
        summary = summary_of(store, name)
        assert (summary["params"], summary["macs"]) == (64_000 + 64 * 64, 2 * 3 * (64_000 + 64 * 64))
    assert module[0].weight.device.type == device
    assert [len(store.load(name).assumptions) for name in ("live", "saved")] == [0, device == "meta"]


def test_control_flow(store):
    from torch._higher_order_ops.map import map as for_rows

    def forward(m, x):
        with torch.no_grad():
            y = torch.cond(x.sum() > 0, lambda x: m.b(m.a(x)), m.a, (x,))
        return for_rows(m.b, y)

    store.ingest_torch(Wrapped(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), torch.ones(3, 8), name="net")
    summary = summary_of(store, "net")
    # The costlier branch, then a product for each row.
    assert (summary["macs"], summary["params"]) == (2 * 3 * 64 + 3 * 64, 2 * (64 + 8))


def test_data_dependent_work_is_unknown(store):
    store.ingest_torch(Wrapped(lambda m, x: m.a(x[x[:, 0] > 0]), a=nn.Linear(8, 8)), torch.ones(3, 8), name="net")
    assert summary_of(store, "net")["macs"] is None
    store.cost(dims={"u0": 2})
    assert summary_of(store, "net")["macs"] == 2 * 64


def test_untraceable_module_gets_our_error(store):
    with pytest.raises(ModelError, match="cannot trace Wrapped"):
        store.ingest_torch(Wrapped(lambda m, x: x if x.sum() > 0 else -x), torch.ones(3))


class CachedAttention(nn.Module):
    def forward(self, x, attention_mask, past_key):
        keys = torch.cat([torch.cat([torch.tensor([]), past_key], 2), x[:, None]], 2)  # as transformers does
        return functional.scaled_dot_product_attention(x[:, None], keys, keys, attention_mask[:, None, None]), keys


def test_mask_length_follows_past_and_seq_in_both_exports(tmp_path):
    pytest.importorskip("onnxscript")
    free = torch.export.Dim.DYNAMIC
    inputs = (torch.ones(2, 3, 8), torch.ones(2, 14), torch.ones(2, 1, 11, 8))
    program = torch.export.export(CachedAttention(), inputs, dynamic_shapes=({1: free}, {1: free}, {2: free}))
    torch.export.save(program, tmp_path / "net.pt2")
    torch.onnx.export(program, f=tmp_path / "net.onnx", verbose=False)
    for name in ("net.pt2", "net.onnx"):
        model = Analysed(tmp_path / name, {"seq": 5, "past": 100})
        assert (model.shape("attention_mask"), model.macs) == ([2, 105], 2 * (2 * 5 * 105 * 8))
        assert model.kv_cache_bytes == 2 * 105 * 8 * 4


def test_cache_of_fixed_size_in_a_buffer(store):
    module = Wrapped(lambda m, x: m.key_cache_0.index_copy_(2, torch.arange(1), x).sum())
    module.register_buffer("key_cache_0", torch.zeros(1, 2, 50, 4))
    store.ingest_torch(module, torch.ones(1, 2, 1, 4), name="net")
    assert summary_of(store, "net")["kv_cache_bytes"] == 2 * 50 * 4 * 4


def test_quantised_weights_are_parameters_and_their_scales_are_not(store):
    pytest.importorskip("torch.ao.quantization.fx._decomposed")
    dequantize = torch.ops.quantized_decomposed.dequantize_per_channel
    module = Wrapped(lambda m, x: functional.linear(x, dequantize(m.frozen, m.scale, m.zero, 0, -128, 127, torch.int8)))
    module.register_buffer("frozen", torch.ones(6, 8, dtype=torch.int8))
    module.register_buffer("scale", torch.ones(6))
    module.register_buffer("zero", torch.zeros(6, dtype=torch.int64))
    store.ingest_torch(module, torch.ones(2, 8), name="net")
    summary = summary_of(store, "net")
    assert (summary["params"], summary["weight_bytes"], summary["macs"]) == (48, 48 + 6 * 4 + 6 * 8, 2 * 48)


def test_open_batch_is_called_batch(tmp_path):
    path = exported(nn.Linear(4, 8), torch.ones(3, 4), tmp_path / "net.pt2")
    model = Analysed(path, {"batch": 5})
    assert (model.binding.dims, model.graph.tensors[model.graph.outputs[0]].declared_shape) == (
        {"batch": 5},
        ("batch", 8),
    )
    # The archive's own symbol still binds it.
    (symbol,) = map(str, torch.export.load(path).range_constraints)
    assert Analysed(path, {symbol: 7}).macs == 7 * 4 * 8


def test_float_weight_that_a_quantised_one_replaced_does_not_count(tmp_path):
    import torch.ao.quantization.fx._decomposed

    def forward(net, x):
        widen = torch.ops.quantized_decomposed.dequantize_per_tensor.default
        return functional.linear(x, widen(net.frozen, 0.1, 0, -127, 127, torch.int8))

    net = Wrapped(forward, weight=nn.Parameter(torch.ones(64, 64)))
    net.register_buffer("frozen", torch.ones(64, 64, dtype=torch.int8))
    model = Analysed(exported(net, torch.ones(2, 64), tmp_path / "net.pt2"))
    assert (model.params, model.weight_bytes) == (64 * 64, 64 * 64)
