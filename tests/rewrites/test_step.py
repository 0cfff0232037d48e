"""The loss, adapters, the optimizer's state, and a step that is spread over cards."""

import pytest

from graphstore import GraphstoreError
from graphstore.analysis.results import Sizes
from tests.support import dense

TOKENS = 2 * 32
DIMS = {"batch": 2, "seq": 32}
LAYER = 2 * 64 * 64 + 2 * 64 * 16 + 3 * 64 * 128 + 2 * 64
TABLE = 256 * 64


def buffer_bytes(trained):
    return trained.footprint_bytes - trained.weight_bytes - trained.peak_activation_bytes


def test_the_loss_holds_three_float32_copies_of_the_logits(variant, llama):
    config = llama | {"vocab_size": 65_536}
    full, chunked = (variant(config, dims=DIMS, train=True, lora=1, loss=loss) for loss in (None, "chunked"))
    logits = TOKENS * 65_536 * 4
    assert full.peak_activation_bytes == pytest.approx(3 * logits, rel=0.02)
    assert chunked.peak_activation_bytes < logits / 2
    assert chunked.macs == full.macs


def test_a_model_with_no_loss_says_so(variant):
    assert "no loss" in variant(dense(8, 2), train=True).graph.assumptions[0]


def test_adapters_are_all_that_is_trained(variant, llama):
    every, some = (variant(llama, dims=DIMS, train=True, lora=4, lora_targets=t) for t in ((), ("q_proj,v_proj",)))
    assert every.trainable_params == 2 * 4 * (2 * (64 + 64) + 2 * (64 + 16) + 3 * (64 + 128))
    assert some.trainable_params == 2 * 4 * (64 + 64 + 64 + 16) == some.params - some.base["params"]
    assert variant(llama, dims=DIMS, fuse=True).trainable_params is None
    quantised = variant(llama, dims=DIMS, train=True, lora=4, weights="nf4", optimizer="adam")
    assert buffer_bytes(quantised) == 8 * every.trainable_params


@pytest.mark.parametrize(
    ("steps", "each"),
    [
        ({"optimizer": "adam"}, 12),
        ({"optimizer": "adam", "master_weights": "none"}, 4),
        ({"optimizer": "sgd", "master_weights": "none"}, 0),
        ({"optimizer": "adam", "gradients": "fp32"}, 16),
        ({"optimizer": "sgd", "master_weights": "none", "micro_batches": 2}, 2),
    ],
)
def test_state(variant, llama, steps, each):
    trained = variant(llama, dims=DIMS, train=True, **steps)
    assert buffer_bytes(trained) == each * trained.params
    is_assumed = any("A trained parameter takes" in text for text in trained.graph.assumptions)
    assert is_assumed == ("master_weights" not in steps)


def test_eight_bit_state_has_a_scale_for_each_block(variant):
    trained = variant(dense(128, 1), train=True, optimizer="adam8bit")
    assert buffer_bytes(trained) == 2 * (128 * 128 + 4 * 64)


@pytest.mark.parametrize(
    ("zero", "weights", "state", "sent"),
    [(0, 2, 4 + 12, 2 * 4), (1, 2, 4 + 3, 4 + 2), (2, 2, 1 + 3, 3 * 4 + 2), (3, 0.5, 1 + 3, None)],
)
def test_zero_shards_the_state_then_the_gradients_then_the_weights(variant, llama, zero, weights, state, sent):
    steps = {"optimizer": "adam", "gradients": "fp32", "micro_batches": 3, "data_parallel": 4, "zero": zero}
    rank, params = variant(llama, dims=DIMS, train=True, **steps), 2 * LAYER + 2 * TABLE + 64
    assert (rank.weight_bytes, buffer_bytes(rank)) == (weights * params, state * params)
    # For each micro-batch, FSDP gathers all weights, gathers the blocks' again, and scatters the gradients.
    expected = params * sent if sent else 3 * (2 * params + 2 * 2 * LAYER + 4 * params)
    assert rank.link_bytes == expected * 3 // 4
    assert rank.macs == 3 * variant(llama, dims=DIMS, train=True).macs


def test_a_stage_holds_a_micro_batch_for_each_stage_after_it(variant, llama):
    config = llama | {"num_hidden_layers": 8}
    one, two, many = (variant(config, dims=DIMS, train=True, pipeline_parallel=4, micro_batches=n) for n in (1, 2, 8))
    assert many.params == 2 * LAYER + TABLE and "stage 0 of 4" in " ".join(many.graph.assumptions)
    stages = [each.deriver.stages(each.recipe, Sizes()) for each in (one, two, many)]
    assert [(stage.number, stage.alike) for stage in stages[0]] == [(0, 3), (3, 1)]
    held = [{t.name: t.declared_shape for t in each[0].terms[0][1].graph.tensors}.get("in_flight") for each in stages]
    assert held == [None, (1, held[1][1]), (3, held[1][1])]
    assert held[1][1] > 2 * TOKENS * 3 * 128 * 2  # more than the feed-forward's three results, in two layers
    assert many.link_bytes == 8 * TOKENS * 64 * 2
    whole = variant(config, dims=DIMS, train=True)
    assert sum(stage.alike * stage.total("macs") for stage in stages[2]) == 8 * whole.macs


def test_a_large_head_takes_the_place_of_blocks_in_the_last_stage(variant, llama):
    # The head has the work of 3.76 blocks, so the first stage's share is (8 + 3.76) / 2.
    first = variant(
        llama | {"num_hidden_layers": 8, "vocab_size": 2048}, train=True, pipeline_parallel=2, dims={"seq": 4}
    )
    stages = first.deriver.stages(first.recipe, Sizes())
    assert [stage.total("params") for stage in stages] == [6 * LAYER + 2048 * 64, 2 * LAYER + 2048 * 64 + 64]


@pytest.mark.parametrize("ranks", [2, 8, 32])
def test_short_graphs_give_the_peak_of_the_whole_model(variant, llama, ranks):
    sizes = {"num_hidden_layers": 12, "num_attention_heads": 32, "num_key_value_heads": 32, "intermediate_size": 224}
    config = llama | sizes | {"vocab_size": 1024}
    whole = variant(config, dims={"seq": 1024}, train=True, fuse=True, gradients="fp32", tensor_parallel=ranks)
    (stage,) = whole.deriver.stages(whole.recipe, Sizes())
    assert stage.total("footprint_bytes") == pytest.approx(whole.footprint_bytes, rel=0.1)


def test_sequence_parallelism_leaves_a_rank_its_share_of_what_is_saved(variant, llama):
    config, dims = llama | {"num_hidden_layers": 6, "num_key_value_heads": 8}, {"seq": 1024}
    whole, rank = (variant(config, dims=dims, train=True, fuse=True, tensor_parallel=n) for n in (1, 4))
    assert 4 * rank.macs == whole.macs
    assert rank.peak_activation_bytes == pytest.approx(whole.peak_activation_bytes / 4, rel=0.15)


def test_ranks_gather_and_scatter_twice_a_layer_each_way(variant, llama):
    rank = variant(llama, dims={"seq": 8}, train=True, tensor_parallel=2)
    assert rank.op_counts["AllGather"] == rank.op_counts["ReduceScatter"] == 2 * (2 * 2 + 1)
    assert rank.link_bytes == 20 * (8 * 64 * 2) // 2 + 4  # and the loss


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ({"lora": 8}, "--lora needs --train"),
        ({"train": True, "zero": 0}, "--zero needs --data-parallel"),
        ({"train": True, "data_parallel": 2, "zero": 4}, "must be 0 or 1"),
        ({"train": True, "lora": 2, "lora_targets": ("qproj",)}, "Did you mean 'q_proj'"),
        ({"tensor_parallel": 2, "expert_parallel": 4}, "4 must divide 2"),
        ({"tensor_parallel": 2, "expert_parallel": 2}, "needs a model with experts"),
    ],
)
def test_flags_that_make_no_sense(variant, llama, steps, words):
    with pytest.raises(GraphstoreError, match=words):
        variant(llama, dims=DIMS, **steps)
