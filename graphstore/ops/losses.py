"""Losses and distances, by the steps that they take for each element."""

from collections.abc import Sequence
from math import prod

from graphstore.ir.spec import Spec, spec_of
from graphstore.ops.axes import numbered, rank_of
from graphstore.ops.normalization import SOFTMAX_FLOPS
from graphstore.ops.registry import Axes, Cost, Gradient, Op, broadcast, rule, sign, slots
from graphstore.ops.training import saving

# A difference, a power and a sum.
_DISTANCE_FLOPS = 3
# Three products, each summed.
_COSINE_FLOPS = 6
# Before any weight or reduction.
_STEPS = {
    "MSE": 2, "L1": 2, "Huber": 4, "KLDiv": 3, "BCE": 6, "BCEWithLogits": 5, "PoissonNLL": 3, "SoftMargin": 3,
    "HingeEmbedding": 3, "MarginRanking": 4, "MultiMargin": 3,
}  # fmt: skip


def _pairs(op: Op) -> int:
    return prod(size or 0 for size in broadcast(op.input(0).shape, op.input(1).shape))


def _reduction_steps(op: Op) -> int:
    return 0 if op.attribute("reduction", "mean") == "none" else 1


@rule(*(f"graphstore::{name}Loss" for name in _STEPS), family="loss", slots=slots(buffer=(1, 2, 3)))
def pointwise_loss(op: Op) -> Cost:
    name = op.costed_as.removeprefix("graphstore::").removesuffix("Loss")
    weights = 0 if name == "MarginRanking" else op.count_inputs(2, 3)
    elements = op.input(0).elements if name == "MultiMargin" else _pairs(op)
    return Cost(flops=(_STEPS[name] + weights + _reduction_steps(op)) * elements)


@rule("graphstore::MultiLabelMarginLoss", family="loss")
def multi_label_margin_loss(op: Op) -> Cost:
    # Every class against every other, as torch's lowering has it.
    return Cost(flops=(_STEPS["MultiMargin"] + 1) * op.input(0).elements * op.input(0).shape[-1])


@rule("graphstore::CTCLoss", family="loss")
def connectionist_temporal_classification(op: Op) -> Cost:
    # At each step, each label and blank takes the log-sum-exp of three paths and adds its own score.
    steps, *batch, _ = op.input(0).shape
    return Cost(flops=7 * steps * (2 * op.input(1).elements + prod(batch)))


@rule("graphstore::CosineSimilarity", family="reduction")
@rule("graphstore::CosineEmbeddingLoss", family="loss")
def cosine_similarity(op: Op) -> Cost:
    return Cost(flops=_COSINE_FLOPS * _pairs(op))


@rule("graphstore::PairwiseDistance", family="reduction")
def pairwise_distance(op: Op) -> Cost:
    return Cost(flops=_DISTANCE_FLOPS * _pairs(op))


@rule("graphstore::TripletMarginLoss", family="loss")
def triplet_margin_loss(op: Op) -> Cost:
    return Cost(flops=(3 if op.attribute("swap", False) else 2) * _DISTANCE_FLOPS * _pairs(op))


@rule("graphstore::CDist", family="matmul", layers=1, slots=slots(weight=(0, 1)))
@rule("graphstore::PDist", family="matmul", layers=1)
def all_distances(op: Op) -> Cost:
    # Euclidean distances are a matrix product, after a difference for each term.
    terms = op.output().elements * op.input(0).shape[-1]
    return Cost(macs=terms if op.attribute("p", 2) == 2 else 0, flops=_DISTANCE_FLOPS * terms)


CROSS_ENTROPY = "graphstore::CrossEntropy"
CHUNKED_CROSS_ENTROPY = "graphstore::LinearCrossEntropy"
# torchtune takes the tokens in eight chunks. A long sequence takes more, so that a chunk's memory is bounded.
_CHUNKS, _MAX_CHUNK_TOKENS = 8, 1024


def _like_logits(op: Op) -> list[Spec]:
    return [spec_of(op.input(0).dtype, op.input(0).axes)]


@rule(
    CROSS_ENTROPY,
    op="SoftmaxCrossEntropyLoss",
    family="loss",
    # torch keeps the logarithms of the probabilities, and holds their gradient while it works out that of the logits.
    gradient=Gradient(saving(), keeps=lambda op, slots: _like_logits(op), scratch=_like_logits),
)
def cross_entropy(op: Op) -> Cost:
    """Takes logits with the classes last, and a label for each row."""
    return Cost(flops=SOFTMAX_FLOPS * op.input(0).elements + 2 * op.input(1).elements)


def _classes(op: Op) -> int:
    return op.input(1).elements // op.input(0).shape[-1]


def _chunk(op: Op) -> list[Spec]:
    """One chunk's logits, their log-probabilities and their gradient."""
    tokens = min(-(-op.input(2).elements // _CHUNKS), _MAX_CHUNK_TOKENS)
    return [spec_of("float32", (3, tokens, _classes(op)))]


def _chunked_gradient(op: Op, slots: Sequence[int]) -> Cost:
    """Each chunk's gradients are taken while its logits are at hand, so no product is done again."""
    forward = chunked_cross_entropy(op)
    return Cost(macs=len({0, 1}.intersection(slots)) * forward.macs) + Cost(flops=forward.flops - 2 * forward.macs)


@rule(
    CHUNKED_CROSS_ENTROPY,
    family="matmul",
    layers=1,
    slots=slots(weight=(1, 3)),
    gradient=Gradient(saving(0, 1), _chunked_gradient, scratch=_chunk),
)
def chunked_cross_entropy(op: Op) -> Cost:
    """A head and its loss in one: takes the hidden states, the head's weight, the labels and any bias."""
    logits = op.input(2).elements * _classes(op)
    steps = SOFTMAX_FLOPS + op.count_inputs(3)
    return Cost(macs=logits * op.input(0).shape[-1]) + Cost(flops=steps * logits + 2 * op.input(2).elements)


def _loss_axes(op: Op) -> Axes:
    rows = numbered(rank_of(op) - 1)
    return Axes([[*rows, "n"], rows], [[]], summed=["n"])


def _chunked_axes(op: Op) -> Axes:
    rows, weight = numbered(rank_of(op) - 1), ["n", "k"] if op.attribute("transB", 0) else ["k", "n"]
    return Axes([[*rows, "k"], weight, rows, ["n"]][: len(op.inputs)], [[]], summed=["n"], whole=["k"])


sign(CROSS_ENTROPY, "logits labels", _loss_axes)
sign(CHUNKED_CROSS_ENTROPY, "left right labels bias", _chunked_axes)
