"""Models whose pictures and costs can be worked out by hand."""

from graphstore import GraphBuilder

WIDTH = 16
HUGE = 2**20 + 1
HOSTILE = '</text><img src=x onerror=alert(1)>"&amp;'


def stack(name="stack", layers=6, modules=True):
    """Residual layers of two products, each 2 * batch * WIDTH^2 FLOPs, then a head of 4 columns."""
    builder = GraphBuilder(name)
    x = builder.input("x", ["batch", WIDTH])
    for layer in range(layers):

        def op(op_type, part, *inputs, path=f"layers.{layer}"):
            module = f"{path}.{part}".rstrip(".")
            return builder.op(op_type, *inputs, name=f"{module}/{op_type}", module=module if modules else None)

        up = op("MatMul", "mlp.up", x, builder.weight(f"up{layer}", [WIDTH, WIDTH]))
        down = op("MatMul", "mlp.down", op("Relu", "mlp", up), builder.weight(f"down{layer}", [WIDTH, WIDTH]))
        x = op("Add", "", down, x)
    builder.op("MatMul", x, builder.weight("head", [WIDTH, 4]), name="head", module="head" if modules else None)
    return builder.build()


def product(name, size):
    """size^3 MACs."""
    builder = GraphBuilder(name)
    builder.op("MatMul", builder.input(name, [size, size]), builder.weight("w", [size, size]), name=name, module=name)
    return builder.build()


def fill(store):
    store.add(stack(), dims={"batch": 1}, tags="stacks")
    store.add(stack("deeper", layers=8), dims={"batch": 16}, tags="stacks")
    store.add(product("huge", HUGE))
    store.add(product(HOSTILE, 2), tags="<b>")
    builder = GraphBuilder("open")
    builder.op("Relu", builder.input("x", ["frames", 3]), name="relu")
    store.add(builder.build())
    store.derive("stack", "fused", fuse=True, jobs=1)


# For each size of a product: its latency in ms, and its accuracy. The 256 is slower than the 192, and no better.
RESULTS = {64: (1, 50), 128: (4, 60), 192: (12, 70), 256: (30, 65), 320: (55, 80)}


def fill_measured(store, results):
    for size in (*RESULTS, 224):
        store.add(product(f"p{size}", size))
    lines = [f"p{size},{latency},{top1}" for size, (latency, top1) in RESULTS.items()]
    results.write_text("\n".join(["model,latency_ms,top1", *lines]))
    store.measure_import(results, device="board", runtime="litert")
    store.calibrate(device="board", jobs=1)
