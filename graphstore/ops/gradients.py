"""The backward operators of a joint torch graph. Each takes the gradient of the forward output first."""

from math import prod

from graphstore.ops.normalization import LAYER_NORM_FLOPS, SOFTMAX_FLOPS
from graphstore.ops.registry import Cost, Op, rule

# A product, a sum, a difference and a product.
_SOFTMAX_GRADIENT_FLOPS = 4


@rule("graphstore::ConvGrad", family="convolution", layers=1)
def conv_gradient(op: Op) -> Cost:
    # The gradients of the input and of the filters each take the forward pass's products.
    of_input, of_filters, of_bias = op.attribute("output_mask")
    positions = op.input(1 if op.attribute("transposed") else 0).elements
    macs = (of_input + of_filters) * positions * prod(op.input(2).shape[1:])
    return Cost(macs=macs) + Cost(flops=of_bias * op.input(0).elements)


@rule("graphstore::AttentionGrad", family="attention", layers=2)
def attention_gradient(op: Op) -> Cost:
    # The scores are not kept, so Q x K is done again before the gradients of the two products.
    query, key, value = (op.input(slot).shape for slot in (1, 2, 3))
    scores = prod(query[:-1]) * key[-2]
    each = 2 + op.count_inputs(4) + SOFTMAX_FLOPS + _SOFTMAX_GRADIENT_FLOPS
    return Cost(macs=scores * (3 * query[-1] + 2 * value[-1])) + Cost(flops=scores * each)


@rule("graphstore::ElementwiseGrad", family="activation")
@rule("graphstore::SpreadGrad", family="reduction")
def one_step_back(op: Op) -> Cost:
    return Cost(flops=op.output().elements)


@rule("graphstore::SoftmaxGrad", family="activation")
def softmax_gradient(op: Op) -> Cost:
    return Cost(flops=_SOFTMAX_GRADIENT_FLOPS * op.input(0).elements)


@rule("graphstore::NormalizationGrad", family="normalization")
def normalization_gradient(op: Op) -> Cost:
    return Cost(flops=2 * LAYER_NORM_FLOPS * op.input(0).elements)


@rule("graphstore::ScatterGrad", family="movement")
def scatter_gradient(op: Op) -> Cost:
    # Each gradient is added to the element that the forward pass selected.
    return Cost(flops=op.input(0).elements)


@rule("graphstore::EmbeddingBagGrad", family="embedding")
def embedding_bag_gradient(op: Op) -> Cost:
    return Cost(flops=op.input(1).elements * op.input(0).shape[-1])


@rule("graphstore::AveragePoolGrad", family="pooling")
def average_pool_gradient(op: Op) -> Cost:
    return Cost(flops=op.input(0).elements * prod(op.attribute("kernel_shape")))


@rule("graphstore::ResizeGrad", family="sampling")
def resize_gradient(op: Op) -> Cost:
    resized = sum(before != after for before, after in zip(op.input(0).shape, op.output().shape))
    taps = 4 if op.attribute("mode") == "cubic" else 2
    return Cost(flops=2 * taps**resized * op.input(0).elements if resized else 0)
