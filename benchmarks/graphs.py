"""The models that the benchmarks read."""

from functools import cache
from math import prod
from pathlib import Path
from random import Random

import duckdb
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import graphstore
from graphstore import Store
from graphstore.db.catalog import GRAPH_TABLES

EXAMPLES = Path(graphstore.__file__).parent / "examples"

_ACTIVATIONS = ("Erf", "Tanh", "Sigmoid", "Relu", "Softplus")
_attribute = cache(helper.make_attribute)


def _example(name: str) -> onnx.ModelProto:
    return onnx.load(EXAMPLES / f"{name}.onnx", load_external_data=False)


def _fix_sizes(model: onnx.ModelProto, batch: int | None, seq: int) -> onnx.ModelProto:
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if size := dim.dim_value or (seq if axis else batch):
                dim.dim_value = size
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    return model


def bert_with_weights(path: Path) -> Path:
    onnx.save(with_zero_weights(_fix_sizes(_example("bert_base"), 1, 128)), path)
    return path


def with_zero_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    for tensor in [*model.graph.initializer, *(a.t for node in model.graph.node for a in node.attribute)]:
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = bytes(prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
    return model


def zoo(folder: Path, count: int, is_batch_open: bool = False) -> int:
    """Real exports of about 1,000 nodes, each with widths, activations and input sizes of its own.

    Returns the number of nodes.
    """
    folder.mkdir(parents=True)
    models = {name: _example(name).SerializeToString() for name in ("bert_base", "mobilenet_v2", "vit_base")}
    nodes = 0
    for number in range(count):
        name, random = list(models)[number % len(models)], Random(number)
        batch = None if is_batch_open else number + 1
        model = _fix_sizes(onnx.ModelProto.FromString(models[name]), batch, random.randrange(16, 512))
        if name == "mobilenet_v2":
            _resize(model, {size: size + 8 * (number + 1) for size in range(16, 1281, 8)})
        else:
            head = 64 + number
            _resize(model, {64: head, 768: 12 * head, 2304: 36 * head, 3072: 3072 + 8 * number})
        for node in model.graph.node:
            if node.op_type == "Erf":
                node.op_type = random.choice(_ACTIVATIONS)
        (folder / f"{name}_{number:05}.onnx").write_bytes(model.SerializeToString())
        nodes += len(model.graph.node)
    return nodes


def _resize(model: onnx.ModelProto, sizes: dict[int, int]) -> None:
    """In the weights, the groups of convolutions and the constants that shapes are made from."""
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in [*model.graph.initializer, *(a.t for a in attributes if a.HasField("t"))]:
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.dims[:] = [sizes.get(size, size) for size in tensor.dims]
        elif tensor.data_type == TensorProto.INT64 and prod(tensor.dims) <= 8:
            values = numpy_helper.to_array(tensor).ravel().tolist()
            tensor.raw_data = np.array([sizes.get(value, value) for value in values], np.int64).tobytes()
        elif prod(tensor.dims) in sizes:
            tensor.dims[:] = [sizes.get(size, size) for size in tensor.dims]
            tensor.raw_data = bytes(prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
    for attribute in attributes:
        if attribute.name == "group":
            attribute.i = sizes.get(attribute.i, attribute.i)
    del model.graph.value_info[:]


def search_space(folder: Path, count: int) -> int:
    """Networks of about 100 nodes, as an architecture search draws them: a stack of cells, with an operation chosen for
    each edge. A network's number picks its first cell's operations, so no two are alike. Returns the number of nodes.
    """
    nodes = 0
    for number in range(count):
        model = _cell_network(number)
        (subfolder := folder / f"{number // 1000:03}").mkdir(parents=True, exist_ok=True)
        (subfolder / f"net_{number:06}.onnx").write_bytes(model.SerializeToString())
        nodes += len(model.graph.node)
    return nodes


def _cell_network(number: int) -> onnx.ModelProto:
    random = Random(number)
    model = onnx.ModelProto(ir_version=10, opset_import=[helper.make_opsetid("", 21)])
    graph = model.graph
    graph.input.append(helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 32, 32]))

    def add(op_type: str, inputs: list[str], *weights: list[int], **attributes: int | tuple[int, ...]) -> str:
        name = f"{op_type}_{len(graph.node)}"
        for slot, shape in enumerate(weights):
            inputs = [*inputs, f"{name}.weight_{slot}"]
            graph.initializer.add(name=inputs[-1], data_type=TensorProto.FLOAT, dims=shape, data_location="EXTERNAL")
        node = graph.node.add(op_type=op_type, name=name, input=inputs, output=[name])
        node.attribute.extend(_attribute(*item) for item in attributes.items())
        return name

    def convolve(x: str, before: int, after: int, kernel: int, stride: int = 1) -> str:
        window = {"kernel_shape": (kernel,) * 2, "pads": (kernel // 2,) * 4, "strides": (stride,) * 2}
        return add("Relu", [add("Conv", [x], [after, before, kernel, kernel], [after], **window)])

    def edge(x: str, width: int, choice: int) -> str:
        if choice < 4:
            return convolve(x, width, width, 2 * choice + 1)
        size = 3 + 2 * (choice // 2 - 2)
        return add(("MaxPool", "AveragePool")[choice % 2], [x], kernel_shape=(size,) * 2, pads=(size // 2,) * 4)

    x, width = "image", 3
    for cell in range(7):
        if cell in (0, 2, 4):
            wider = 8 * random.randrange(2, 9) * 2 ** (cell // 2)
            x, width = convolve(x, width, wider, 3, 2 if cell else 1), wider
        choices = iter(map(int, f"{random.randrange(10**6) if cell else number:06}"))
        states = [x]
        for _ in range(3):
            x, *others = (edge(state, width, next(choices)) for state in states)
            for other in others:
                x = add("Add", [x, other])
            states.append(x)
    x = add("Gemm", [add("Flatten", [add("GlobalAveragePool", [x])])], [width, 10], [10])
    graph.output.append(helper.make_tensor_value_info(x, TensorProto.FLOAT, [1, 10]))
    return model


def small_networks(folder: Path, count: int) -> None:
    """Three convolutions and their activations, each network with widths of its own."""
    image = helper.make_tensor_value_info("x0", TensorProto.FLOAT, [1, 16, 32, 32])
    graph = helper.make_graph([], "small", [image], [helper.make_tensor_value_info("x3", TensorProto.FLOAT, None)])
    for layer in range(3):
        graph.initializer.add(name=f"w{layer}", data_type=TensorProto.FLOAT, data_location="EXTERNAL")
        graph.node.add(op_type="Conv", input=[f"x{layer}", f"w{layer}"], output=[f"c{layer}"])
        graph.node.add(op_type="Relu", input=[f"c{layer}"], output=[f"x{layer + 1}"])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    for number in range(count):
        widths = [16, *(16 + number // 100**layer % 100 for layer in range(3))]
        for layer, weight in enumerate(model.graph.initializer):
            weight.dims[:] = widths[layer + 1], widths[layer], 3, 3
        (subfolder := folder / f"{number // 1000:03}").mkdir(parents=True, exist_ok=True)
        (subfolder / f"net_{number:06}.onnx").write_bytes(model.SerializeToString())


def residual_graph(path: Path, node_count: int) -> Path:
    """Blocks of five nodes with a diamond and a skip, so the number of paths triples at each."""
    graph = helper.make_graph([], "residual", [helper.make_tensor_value_info("x0", TensorProto.FLOAT, [1, 8])], [])
    graph.initializer.append(helper.make_tensor("w", TensorProto.FLOAT, [8, 8], [0.0] * 64))
    for block in range(node_count // 5):
        x, a, b, c, d = (f"{letter}{block}" for letter in "xabcd")
        steps = [("MatMul", [x, "w"], a), ("Relu", [a], b), ("Tanh", [a], c), ("Mul", [b, c], d)]
        for op_type, inputs, output in [*steps, ("Add", [d, x], f"x{block + 1}")]:
            graph.node.add(op_type=op_type, input=inputs, output=[output], name=output)
    graph.output.append(helper.make_tensor_value_info(f"x{node_count // 5}", TensorProto.FLOAT, [1, 8]))
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), path)
    return path


def repeat_models(source: Path, target: Path, times: int) -> None:
    """A large database for queries, made by copying rows, which is far quicker than ingesting."""
    Store(source).backup(target)
    with duckdb.connect(target) as connection:
        ((count,),) = connection.execute("SELECT max(model_id) FROM models").fetchall()
        for copy in range(1, times):
            for table in GRAPH_TABLES:
                renamed = f"model_id + {copy * count} AS model_id, model || '_{copy}' AS model"
                connection.execute(
                    f"INSERT INTO {table} SELECT * REPLACE ({renamed}) FROM {table} WHERE model_id <= {count}"
                )
