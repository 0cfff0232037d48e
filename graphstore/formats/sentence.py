"""The modules that Sentence Transformers runs after a transformer: pooling, dense layers and normalisation."""

from typing import Any

from graphstore.errors import ModelError, some_names
from graphstore.ir.dims import Dim
from graphstore.ir.graph import Graph, Node, Tensor, attributes_of

# The key in a graph's metadata that lists them.
SENTENCE_MODULES = "sentence_modules"
_ACTIVATIONS = {"Tanh": "Tanh", "ReLU": "Relu", "GELU": "Gelu", "SiLU": "Swish", "Sigmoid": "Sigmoid"}
_POOLING = {"cls": "Slice", "lasttoken": "Slice", "max": "ReduceMax"}


def add_sentence_modules(graph: Graph, modules: list[dict[str, Any]]) -> None:
    """They are added up to the first that is not known. That one and the rest are listed."""
    if not modules:
        return
    graph.metadata[SENTENCE_MODULES] = modules
    tokens = x = next((t for t in graph.outputs if graph.tensors[t].name == "last_hidden_state"), None)
    for place, module in enumerate(modules):
        if x is None or module["kind"] not in _BUILDERS:
            left_out = some_names([later["path"] for later in modules[place:]])
            graph.assumptions.append(f"{left_out} in its modules.json is left out; export the model to count it")
            break
        x = _BUILDERS[module["kind"]](graph, x, module)
    if x is not None and x != tokens:
        graph.tensors[x].name = "sentence_embedding"
        graph.outputs.append(x)


def _shape(graph: Graph, x: int) -> tuple[Dim, ...]:
    return graph.tensors[x].declared_shape or (None, None)


def _node(graph: Graph, op_type: str, path: str, inputs: list[int], shape: tuple[Dim, ...], **values: Any) -> int:
    name = f"{path}.{op_type.lower()}"
    result = graph.add_tensor(Tensor(f"{name}:{len(graph.nodes)}", graph.tensors[inputs[0]].dtype, shape))
    graph.add_node(Node(name, op_type, tuple(inputs), (result,), attributes_of(values), module=path))
    return result


def _pooling(graph: Graph, x: int, module: dict[str, Any]) -> int:
    batch, *_, width = _shape(graph, x)
    operators = [_POOLING.get(mode.partition("_")[0], "ReduceMean") for mode in module["modes"]]
    pooled = [_node(graph, op_type, module["path"], [x], (batch, width), axes=[1], keepdims=0) for op_type in operators]
    if len(pooled) == 1:
        return pooled[0]
    joined = len(pooled) * width if isinstance(width, int) else None
    return _node(graph, "Concat", module["path"], pooled, (batch, joined), axis=-1)


def _dense(graph: Graph, x: int, module: dict[str, Any]) -> int:
    path, (outputs, inputs), (*leading, width) = module["path"], module["shape"], _shape(graph, x)
    if width not in (inputs, None):
        raise ModelError(f"its module {path} takes {inputs} features, but is given {width}. Save the model again")
    shapes = {"weight": (outputs, inputs), "bias": (outputs,)} if module["has_bias"] else {"weight": (outputs, inputs)}
    weights = [
        graph.add_tensor(Tensor(f"{path}.linear.{kind}", module["dtype"], shape, True, "weight"))
        for kind, shape in shapes.items()
    ]
    x = _node(graph, "Gemm", path, [x, *weights], (*leading, outputs), transB=1)
    if op_type := _ACTIVATIONS.get(module["activation"]):
        x = _node(graph, op_type, path, [x], _shape(graph, x))
    return x


def _normalize(graph: Graph, x: int, module: dict[str, Any]) -> int:
    return _node(graph, "LpNormalization", module["path"], [x], _shape(graph, x), axis=-1, p=2)


_BUILDERS = {"Pooling": _pooling, "Dense": _dense, "Normalize": _normalize, "Dropout": lambda graph, x, module: x}
