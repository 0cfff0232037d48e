"""The models of `torch_models.py` in Flax, each with an example input. Only `assorted` differs."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from torch_models import MOBILENET_STAGES, RESNET_STAGES


def conv(x, width, kernel, stride=1, groups=1):
    layer = nn.Conv(width, (kernel, kernel), stride, kernel // 2, feature_group_count=groups, use_bias=False)
    return nn.BatchNorm(use_running_average=True)(layer(x))


def resnet18(x):
    x = nn.max_pool(nn.relu(conv(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
    for width, stride in RESNET_STAGES:
        y = conv(nn.relu(conv(x, width, 3, stride)), width, 3)
        x = nn.relu(y + (conv(x, width, 1, stride) if stride > 1 else x))
    return nn.Dense(1000)(x.mean((1, 2)))


def mobilenet(x):
    x = nn.relu6(conv(x, 32, 3, 2))
    for expansion, width, repeats, stride in MOBILENET_STAGES:
        for repeat in range(repeats):
            wide = x.shape[-1] * expansion
            y = nn.relu6(conv(x, wide, 1)) if expansion > 1 else x
            y = conv(nn.relu6(conv(y, wide, 3, 1 if repeat else stride, wide)), width, 1)
            x = x + y if repeat else y
    return nn.Dense(1000)(nn.relu6(conv(x, 1280, 1)).mean((1, 2)))


class Positions(nn.Module):
    @nn.compact
    def __call__(self):
        return self.param("positions", nn.initializers.normal(), (1, 32, 64))


def transformer(ids):
    x = nn.Embed(500, 64)(ids) + Positions()()
    for _ in range(2):
        x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
        x = x + nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
    return nn.Dense(10)(nn.LayerNorm()(x).mean(1))


def assorted(x):
    x = nn.avg_pool(nn.ConvTranspose(6, (3, 3), (2, 2))(x), (2, 2), (2, 2))
    x = jax.image.resize(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (1, 8, 8, 6), "nearest")
    x = nn.RNN(nn.GRUCell(5))(jnp.concatenate([x[:, ::2], jnp.flip(x, 1)[:, :4]], -1).reshape(1, 32, 12))
    x = jax.lax.cond(x.sum() > 0, lambda a: a @ jnp.ones((5, 5)), lambda a: 2 * a, x)
    x = jax.lax.fori_loop(0, 3, lambda _, a: jnp.tanh(a @ jnp.ones((5, 5))), x)
    picked = jnp.take_along_axis(x, jnp.argsort(x), -1), jnp.argmax(x, -1), jax.lax.top_k(x, 2)[0]
    return *picked, jnp.cumsum(x, 1), x.at[0, jnp.array([1, 2])].add(1.0), jnp.tril(x), jax.scipy.special.erf(x)


class Model(nn.Module):
    function: object

    @nn.compact
    def __call__(self, x):
        return self.function(x)


def models():
    image = jnp.zeros((1, 224, 224, 3))
    examples = {resnet18: image, mobilenet: image, transformer: jnp.zeros((1, 32), "int32"), assorted: image[:, :8, :8]}
    return [(function.__name__, Model(function), example) for function, example in examples.items()]
