"""Layers at and past the limits of the Ethos-U55. Each is an input's shape and a layer on it."""

from tests.edge.networks import SAME, VALID, Network

IMAGE = (1, 24, 24, 4)
KERNEL_SIZES, STRIDES = (1, 2, 3, 3, 4, 5, 8, 9), (1, 1, 1, 2, 2, 3, 4, 5)
CASES = {}


def case(method, shape=IMAGE, **settings):
    name = " ".join([method.__name__, "x".join(map(str, shape)), *(f"{k}={v}" for k, v in settings.items())])
    CASES[name] = shape, lambda net, x: method(net, x, **settings)


def resize(net, x, name, size, **fields):
    options = name.title().replace("_", "")
    return net.op(name, [x, net.sizes(size)], (1, *size, x.shape[3]), options, **fields)


def arg_max(net, x, axis):
    shape = [size for place, size in enumerate(x.shape) if place != axis]
    return net.op("ARG_MAX", [x, net.sizes(axis)], shape, "ArgMax", "int32", OutputType=2)


def maximum(net, x, scale):
    y = net.value(x.shape, range=(scale, 0))
    net.emit("MAXIMUM", [x, net.input(*x.shape)], [y])
    return y


def transpose(net, x, perm):
    return net.op("TRANSPOSE", [x, net.sizes(perm)], [x.shape[axis] for axis in perm])


def strided(net, x, steps):
    shape = [-(-size // abs(step)) for size, step in zip(x.shape, steps)]
    masks = {"BeginMask": 15, "EndMask": 15}
    return net.op("STRIDED_SLICE", [x, *map(net.sizes, ([0] * 4, x.shape, steps))], shape, "StridedSlice", **masks)


def computed_filters(net, x, name):
    if name == "FULLY_CONNECTED":
        return net.op(name, [net.reshape(x, 1, 2304), net.input(5, 2304), -1], (1, 5), "FullyConnected")
    operands = [x, net.input(5, 3, 3, 4), net.bias(x, 5, per_channel=False)]
    return net.op(name, operands, (1, 24, 24, 5), "Conv2D", StrideH=1, StrideW=1)


def fused(net, x, activation):
    return net.op("ADD", [x, x], options="Add", FusedActivationFunction=activation)


def flatten(net, x):
    """As Keras writes it for an open batch."""
    sizes = net.op("SHAPE", [x], [4], "Shape", "int32", OutType=2)
    bounds = map(net.sizes, ([0], [1], [1]))
    batch = net.op("STRIDED_SLICE", [sizes, *bounds], (), "StridedSlice", ShrinkAxisMask=1)
    return net.op("RESHAPE", [x, net.op("PACK", [batch, net.sizes(2304)], [2], "Pack", ValuesCount=2)], (1, 2304))


def reverse(net, x, axes):
    return net.op("REVERSE_V2", [x, net.sizes(axes)])


def tile(net, x, repeats):
    return net.op("TILE", [x, net.sizes(repeats)], [size * times for size, times in zip(x.shape, repeats)])


case(flatten)
for strides in ((3, 3), (4, 4), (1, 4), (4, 1), (2, 6)):
    for padding in (SAME, VALID):
        for kernel in ((1, 1), (3, 3), (5, 5)):
            case(Network.conv, kernel=kernel, strides=strides, padding=padding)
            case(Network.depthwise, kernel=kernel, strides=strides, padding=padding)
            for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
                case(Network.pool, name=name, kernel=kernel, strides=strides, padding=padding)
        case(Network.conv, kernel=(3, 3), strides=strides, padding=padding, dilation=2)
        case(Network.conv, (1, 4, 4, 4), kernel=(4, 4), strides=strides, padding=padding)
        case(Network.depthwise, (1, 4, 4, 4), kernel=(4, 4), strides=strides, padding=padding)
        case(Network.depthwise, (1, 1, 24, 4), kernel=(1, 3), strides=strides, padding=padding)
        case(Network.pool, (1, 4, 4, 4), name="AVERAGE_POOL_2D", kernel=(4, 4), strides=strides, padding=padding)
for padding in (SAME, VALID):
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        for kernel in ((8, 8), (9, 9), (2, 9), (24, 24)):
            case(Network.pool, name=name, kernel=kernel, strides=(1, 1), padding=padding)
        for kernel in ((256, 1), (257, 1), (1, 257), (256, 257)):
            case(Network.pool, (1, 260, 260, 1), name=name, kernel=kernel, strides=(1, 1), padding=padding)
    for strides in ((1, 1), (2, 2), (3, 3), (1, 2), (2, 1), (4, 4)):
        case(Network.transposed, strides=strides, padding=padding)
        case(Network.transposed, (1, 1, 24, 4), kernel=(1, 3), strides=strides, padding=padding)
        case(Network.transposed, (1, 24, 1, 4), kernel=(3, 1), strides=strides, padding=padding)
for dilation in (2, 3, 4, 40):
    case(Network.conv, kernel=(3, 3), strides=(1, 1), dilation=dilation)
    case(Network.depthwise, kernel=(3, 3), strides=(1, 1), dilation=dilation)
for kernel in ((64, 1), (65, 1), (1, 65), (65, 65)):
    case(Network.conv, (1, 70, 70, 1), kernel=kernel, strides=(1, 1), filters=2)
    case(Network.depthwise, (1, 70, 70, 1), kernel=kernel, strides=(1, 1))
case(Network.conv, filters=8, groups=2)
case(Network.depthwise, multiplier=2)
case(Network.depthwise, (1, 24, 24, 1), multiplier=4)
for method in (Network.conv, Network.depthwise, Network.pool, Network.dense, Network.reduce, Network.softmax):
    case(method, (2, 8, 8, 4))
for method in (Network.residual, Network.transposed, Network.pad, Network.lstm):
    case(method, (2, 8, 8, 4))
for name in ("MEAN", "SUM", "REDUCE_MAX"):
    for axes in ((1,), (2,), (3,), (0,), (1, 2, 3), (2, 3)):
        case(Network.reduce, name=name, axes=axes)
        case(Network.reduce, (1, 1, 24, 4), name=name, axes=axes)
    for shape in ((1, 4095, 1, 2), (1, 4096, 1, 2), (1, 4097, 1, 2), (1, 1, 4097, 2), (1, 300, 300, 1)):
        case(Network.reduce, shape, name=name)
for shape in ((1, 255, 256, 2), (1, 256, 256, 2), (1, 257, 256, 2), (1, 70000), (70000, 2)):
    case(Network.softmax, shape)
case(Network.activation, (1, 70000, 1, 1))
case(fused, (1, 2, 3, 4, 5), activation=0)
for activation in range(6):
    case(fused, activation=activation)
for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
    for fields in ({}, {"AlignCorners": True}, {"HalfPixelCenters": True}):
        for size in ((4, 4), (8, 8), (7, 7), (12, 12), (13, 13), (16, 16), (32, 32), (64, 64), (8, 16), (2, 2)):
            case(resize, (1, 4, 4, 4), name=name, size=size, **fields)
        case(resize, (1, 1, 1, 4), name=name, size=(5, 7), **fields)
        case(resize, (1, 1, 4, 4), name=name, size=(1, 8), **fields)
for shape, axis in ((IMAGE, 3), (IMAGE, 1), ((1, 2, 2, 127), 3), ((1, 2, 2, 128), 3), ((1, 10), 1)):
    case(arg_max, shape, axis=axis)
for scale in (2**-4, 2**-3):
    case(maximum, scale=scale)
for perm in ((0, 3, 1, 2), (0, 1, 3, 2), (3, 2, 1, 0)):
    case(transpose, perm=perm)
for steps in ((1, 2, 2, 1), (1, 1, 1, 2), (1, -1, 1, 1)):
    case(strided, steps=steps)
for pads in (((1, 0), (0, 0), (0, 0), (0, 0)), ((0, 0), (0, 0), (0, 0), (1, 2))):
    case(Network.pad, pads=pads)
for name in ("CONV_2D", "FULLY_CONNECTED"):
    case(computed_filters, name=name)
for axes in ([0], [2], [3], [1, 2]):
    case(reverse, axes=axes)
for repeats in ((1, 2, 1, 1), (1, 2, 2, 2)):
    case(tile, repeats=repeats)


def random_windows(seed):
    """A network of convolutions and pools, with windows on both sides of the limits."""
    net = Network(seed, "int8")
    choose = net.random.choice
    x = net.input(1, net.random.randint(8, 64), net.random.randint(8, 64), net.random.randint(1, 8))
    for _ in range(3):
        window = {"kernel": (choose(KERNEL_SIZES), choose(KERNEL_SIZES)), "strides": (choose(STRIDES), choose(STRIDES))}
        layer = choose([net.conv, net.depthwise, net.pool, net.pool])
        if layer != net.pool:
            window["dilation"] = choose([1, 1, 1, 2, 3])
        x = layer(x, **window)
    return net.finish(x)
