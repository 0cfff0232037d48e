"""The models that `generate.py` converts from torch, each with an example input."""

import torch
from torch import nn
from torch.nn import functional

RESNET_STAGES = [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)]
# Expansion, channels, repeats and stride, from Table 2 of the MobileNetV2 paper.
MOBILENET_STAGES = [
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1),
]  # fmt: skip


def conv(inputs, outputs, kernel, stride=1, groups=1, activation=nn.Identity):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


class Sum(nn.Sequential):
    def forward(self, x):
        return self[0](x) + self[1](x)


def classifier(layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def resnet18():
    layers, inputs = [conv(3, 64, 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)], 64
    for width, stride in RESNET_STAGES:
        block = nn.Sequential(conv(inputs, width, 3, stride, activation=nn.ReLU), conv(width, width, 3))
        layers += [Sum(block, conv(inputs, width, 1, stride) if stride > 1 else nn.Identity()), nn.ReLU()]
        inputs = width
    return classifier(layers, 512)


def mobilenet():
    layers, inputs = [conv(3, 32, 3, 2, activation=nn.ReLU6)], 32
    for expansion, width, repeats, stride in MOBILENET_STAGES:
        for repeat in range(repeats):
            wide = inputs * expansion
            expand = conv(inputs, wide, 1, activation=nn.ReLU6) if expansion > 1 else nn.Identity()
            block = nn.Sequential(
                expand, conv(wide, wide, 3, 1 if repeat else stride, wide, nn.ReLU6), conv(wide, width, 1)
            )
            layers.append(Sum(block, nn.Identity()) if repeat else block)
            inputs = width
    return classifier([*layers, conv(320, 1280, 1, activation=nn.ReLU6)], 1280)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.query, self.key, self.value, self.out = nn.LayerNorm(64), *(nn.Linear(64, 64) for _ in range(4))
        self.mlp = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x):
        normed = self.norm(x)
        heads = [part(normed).view(1, -1, 4, 16).transpose(1, 2) for part in (self.query, self.key, self.value)]
        x = x + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(1, -1, 64))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(500, 64), nn.Parameter(torch.zeros(1, 32, 64))
        self.layers, self.head = nn.Sequential(Block(), Block(), nn.LayerNorm(64)), nn.Linear(64, 10)

    def forward(self, ids):
        return self.head(self.layers(self.words(ids) + self.positions[:, : ids.shape[1]]).mean(1))


class Assorted(nn.Module):
    """The rarer operators."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.AvgPool2d(2), nn.ConvTranspose2d(8, 6, 4, 2, 1), nn.ConvTranspose2d(6, 6, 3, 2, 1, 1, groups=2),
            nn.InstanceNorm2d(6, affine=True), nn.PReLU(6), nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.ZeroPad2d((1, 1, 2, 0)), nn.Upsample(size=(8, 8)),
        )  # fmt: skip
        self.lstm, self.conv = nn.LSTM(12, 5, batch_first=True), nn.Conv1d(5, 4, 3, dilation=2)

    def forward(self, x):
        a, b = self.image(x).chunk(2, 1)
        parts = functional.hardswish(a), functional.leaky_relu(b), torch.where(a > 0, a, b.exp()), b.clamp(0.0, 0.5)
        x = self.conv(self.lstm(torch.cat(parts, 1)[:, :, 1::2].flatten(2).permute(0, 2, 1))[0].transpose(1, 2))
        x = torch.stack([x, x.cumsum(1)]).sum(0)
        x = torch.einsum("bct,bdt->bcd", x, x.tanh()).repeat(1, 2, 1)
        return x.softmax(-1).topk(2)[0], x.argmax(1), x.amax(-1)


def models():
    """Every value is random, so that no converter can drop or share a weight."""
    torch.manual_seed(0)
    image = torch.randn(1, 3, 224, 224)
    for name, model, example in (
        ("resnet18", resnet18(), image),
        ("mobilenet", mobilenet(), image),
        ("transformer", Transformer(), torch.randint(500, (1, 32))),
        ("assorted", Assorted(), torch.randn(1, 3, 16, 16)),
    ):
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.01, 0.1)
        yield name, model.eval(), example
