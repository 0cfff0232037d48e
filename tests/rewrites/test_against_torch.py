"""Training and sharding beside what PyTorch, transformers and PEFT really do."""

import json

import pytest

torch = pytest.importorskip("torch", reason="needs torch")
transformers = pytest.importorskip("transformers", reason="needs transformers")

from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from graphstore.formats import read_graph  # noqa: E402
from graphstore.formats.source import LocalFile, ReadOptions  # noqa: E402
from graphstore.formats.torch_module import graph_of_module  # noqa: E402
from tests.rewrites.torch_steps import CONFIGS, DECODER, Collectives, build, fake_ranks, peak_of_step  # noqa: E402
from tests.support import Analysed  # noqa: E402

DIMS = {"batch": 2, "seq": 128}


def config_of(name, dtype="float32"):
    return CONFIGS[name] | {"model_type": name, "dtype": dtype}


def tokens():
    return torch.randint(1000, (2, 128), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("lora", [None, 8])
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_peak_is_that_of_a_real_step(variant, name, dtype, checkpoint, lora):
    if lora:
        pytest.importorskip("peft", reason="needs peft")
    model = build(config_of(name, dtype), checkpoint, lora)
    trained = variant(config_of(name, dtype), dims=DIMS, train=True, checkpoint=checkpoint, lora=lora)
    assert trained.footprint_bytes == pytest.approx(peak_of_step(model, input_ids=tokens(), labels=tokens()), rel=0.1)
    assert trained.trainable_params == sum(p.numel() for p in model.parameters() if p.requires_grad)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_peak_of_a_resnet(variant, dtype):
    sizes = {"layer_type": "basic", "depths": [2, 2], "hidden_sizes": [32, 64], "embedding_size": 32, "num_labels": 10}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).to(dtype).train()
    images, labels = torch.zeros(8, 3, 64, 64, dtype=dtype), torch.zeros(8, dtype=torch.long)
    trained = variant(graph_of_module(Logits(model), images, None, None), train=True)
    assert trained.footprint_bytes == pytest.approx(peak_of_step(model, pixel_values=images, labels=labels), rel=0.1)


@pytest.mark.parametrize("lora", [None, 8])
def test_macs_are_those_of_torchs_counter(variant, lora):
    if lora:
        pytest.importorskip("peft", reason="needs peft")
    model, trained = build(config_of("llama"), lora=lora), variant(config_of("llama"), dims=DIMS, train=True, lora=lora)
    registry, aten = torch.utils.flop_counter.flop_registry, torch.ops.aten
    # The counter knows a GPU's fused attention, and the CPU's takes the same operands.
    kernels = {
        aten._scaled_dot_product_flash_attention_for_cpu: registry[aten._scaled_dot_product_flash_attention],
        aten._scaled_dot_product_flash_attention_for_cpu_backward: registry[
            aten._scaled_dot_product_flash_attention_backward
        ],
    }
    with FlopCounterMode(display=False) as counter:
        counter.flop_registry |= kernels
        model(input_ids=tokens(), labels=tokens()).loss.backward()
    rotary = 2 * 16 * 128  # the angles are a small product
    assert counter.get_total_flops() - 2 * trained.macs in (0, rotary)


@pytest.mark.parametrize(("optimizer", "kind"), [("adam", torch.optim.AdamW), ("sgd", torch.optim.SGD)])
def test_state_is_that_of_torchs_optimizers(variant, optimizer, kind):
    model = build(config_of("llama", "bfloat16"))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    (real := kind(model.parameters())).step()
    held = sum(value.nbytes for state in real.state.values() for name, value in state.items() if name != "step")
    ours = variant(config_of("llama", "bfloat16"), dims=DIMS, train=True, optimizer=optimizer, master_weights="none")
    assert ours.footprint_bytes - ours.weight_bytes - ours.peak_activation_bytes == held


def collectives_of(rank, phases=("forward", "backward")):
    """Each with the bytes of its whole operand, as `Collectives` lists them."""
    specs, found = rank.analysis.shapes.specs, []
    for node, cost in rank.rows:
        if cost.family == "communication" and node.phase in phases:
            found.append(
                (cost.op, sum(specs[t].bytes for t in (node.outputs if cost.op == "AllGather" else node.inputs)))
            )
    return sorted(found)


def test_a_rank_holds_and_sends_what_fsdp2_does(variant):
    from torch.distributed.fsdp import fully_shard

    config = config_of("llama") | {"vocab_size": 1001}
    with fake_ranks(4) as mesh:
        model = build(config)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        held = sum(parameter.to_local().untyped_storage().nbytes() for parameter in model.parameters())
        with Collectives() as issued:
            model(input_ids=tokens(), labels=tokens()).loss.backward()
    rank = variant(config, dims=DIMS, train=True, data_parallel=4, zero=3)
    assert rank.weight_bytes == held
    assert [op for op, _ in collectives_of(rank)] == [op for op, _ in sorted(issued.found)]
    assert rank.link_bytes == sum(size for _, size in issued.found) * 3 // 4


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_layer_reduces_what_dtensor_does(variant, name):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    config = config_of(name) | {"num_hidden_layers": 1}
    with fake_ranks(2) as mesh, torch.no_grad():
        model = build(config).model
        layer, x = model.layers[0], torch.zeros(2, 128, 128)
        plan = {f"self_attn.{part}_proj": ColwiseParallel() for part in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
        if name == "llama":
            plan |= {
                "mlp.gate_proj": ColwiseParallel(),
                "mlp.up_proj": ColwiseParallel(),
                "mlp.down_proj": RowwiseParallel(),
            }
        else:
            experts = layer.mlp.experts
            gate, up = (distribute_tensor(half, mesh, [Shard(1)]) for half in experts.gate_up_proj.chunk(2, 1))
            down = distribute_tensor(experts.down_proj.data, mesh, [Shard(2)])

            def mixture(rows, chosen, weights):
                """Every expert on every row, weighted by the router, so that DTensor can follow it."""
                shares = torch.zeros(len(rows), len(down)).scatter(1, chosen, weights).T[..., None]
                rows, shares = (
                    torch.distributed.tensor.DTensor.from_local(t, mesh, [Replicate()]) for t in (rows, shares)
                )
                rows = rows.expand(len(down), -1, -1)
                inner = torch.nn.functional.silu(rows.bmm(gate.mT)) * rows.bmm(up.mT) * shares
                return inner.bmm(down.mT).sum(0).full_tensor()

            experts.forward = mixture
        parallelize_module(layer, mesh, plan)
        with Collectives() as issued:
            layer(x, position_embeddings=model.rotary_emb(x, torch.arange(128)[None]))
    rank = variant(config, dims=DIMS, tensor_parallel=2)
    rank.rows = [(node, cost) for node, cost in rank.rows if "layers.0" in node.module]
    assert collectives_of(rank) == issued.found == [("AllReduce", 2 * 128 * 128 * 4)] * 2


class Decoder(torch.nn.Module):
    """Takes and returns its cache as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, past):
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2])):
            cache.update(key, value, layer)
        logits = self.model(input_ids, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def test_one_decoder_is_served_alike_in_three_formats(variant, tmp_path):
    pytest.importorskip("onnxscript", reason="needs onnxscript")
    config = config_of("llama") | {"num_hidden_layers": 2, "attn_implementation": "eager"}
    inputs = (torch.zeros(2, 5, dtype=torch.long), [torch.zeros(2, 2, 11, 32) for _ in range(4)])
    program = torch.export.export(Decoder(build(config).eval()), inputs)
    torch.export.save(program, tmp_path / "net.pt2")
    torch.onnx.export(program, f=tmp_path / "net.onnx", verbose=False)
    steps = {"serving": True, "tensor_parallel": 2}
    built = variant(config_of("llama") | {"num_hidden_layers": 2}, dims={"batch": 2, "seq": 5, "past": 11}, **steps)
    for name in ("net.pt2", "net.onnx"):
        assert "Attention" not in Analysed(tmp_path / name).op_counts
        exported = variant(tmp_path / name, **steps)
        assert (exported.kv_cache_bytes, exported.link_bytes) == (built.kv_cache_bytes, built.link_bytes), name
        assert exported.macs == built.macs, name


@pytest.mark.parametrize("name", ["mamba", "bloom", "opt", "falcon"])
def test_a_trace_is_split_between_ranks(variant, tmp_path, name):
    config = DECODER | {
        "model_type": name,
        "num_hidden_layers": 2,
        "ffn_dim": 256,
        "word_embed_proj_dim": 128,
        "multi_query": False,
    }
    del config["head_dim"]
    (path := tmp_path / "traced.json").write_text(json.dumps(config))
    dims = {"batch": 2, "seq": 3, "past": 8}
    graph = read_graph(LocalFile(str(path)), ReadOptions(trace=True, dims=dims))
    whole, rank = (variant(graph, dims=dims, serving=True, tensor_parallel=ranks) for ranks in (1, 2))
    assert (2 * rank.macs, 2 * rank.kv_cache_bytes) == (whole.macs, whole.kv_cache_bytes)
