"""trustformers-debug's two unrelated graph layouts.

The analyzer's has nodes by id, each with its dependencies; its cost fields may be placeholders. The visualizer's has a
list of nodes with one shape each, and a list of edges. Both leave out weights.
"""

from graphstore.formats.fields import Field
from graphstore.formats.source import ReadOptions
from graphstore.ir.dims import Dim
from graphstore.ir.dtypes import find_dtype
from graphstore.ir.graph import CONSTANT_NODE, INPUT_NODE, Graph, Node, Tensor, attributes_of

# A custom op is distinct from a built-in of the same spelling, but there is no built-in for these.
_CUSTOM_WITH_MEANING = ("input", "output", "parameter", "weight", "constant")

_NAMES = {
    INPUT_NODE: "input placeholder", CONSTANT_NODE: "parameter weight constant", "Identity": "output identity",
    "Sub": "subtract sub", "Mul": "multiply mul", "Div": "divide div", "MatMul": "matmul dot", "Gemm": "linear",
    "LayerNormalization": "layernorm", "BatchNormalization": "batchnorm", "RMSNormalization": "rmsnorm",
    "Conv": "conv conv1d conv2d conv3d", "AveragePool": "avgpool", "Swish": "silu", "ScatterElements": "scatter",
    "ReduceSum": "sum", "ReduceMean": "mean adaptivepool", "ReduceMax": "max", "ReduceMin": "min",
    "Attention": "attention multiheadattention selfattention crossattention", "Gather": "gather embedding",
    "SoftmaxCrossEntropyLoss": "crossentropyloss",
    **{name: name.lower() for name in
 (
           "Add Relu Sigmoid Tanh Gelu Softmax ConvTranspose MaxPool Reshape Flatten Transpose Concat Split "
           "Slice Dropout"
       ).split()},
}  # fmt: skip
OPERATORS = {name: operator for operator, names in _NAMES.items() for name in names.split()}
# How many vectors each norm learns, and for which axis.
_NORMS = {"LayerNormalization": (2, -1), "RMSNormalization": (1, -1), "BatchNormalization": (2, 1)}
_NEEDS_WEIGHTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
# These need no attributes, so a shape that the file leaves out can be inferred.
_INFERABLE = ("Add", "Sub", "Mul", "Div", "Relu", "Sigmoid", "Tanh", "Gelu", "Softmax", "Identity", "MatMul", *_NORMS)
_OPSET = 23


def recognises_document(document: Field) -> bool:
    return _is_analyzer(document) or _is_visualizer(document)


def read_document(document: Field, options: ReadOptions) -> Graph:
    return (read_analyzer if _is_analyzer(document) else read_visualizer)(document, options)


def _is_analyzer(document: Field) -> bool:
    return "root_nodes" in document.object() or "leaf_nodes" in document.object()


def _is_visualizer(document: Field) -> bool:
    """Many programs write nodes and edges, so a node must look like one of these too."""
    nodes, keys = document.get("nodes").value, document.object().keys()
    if not isinstance(nodes, list) or "tensors" in keys:
        return False
    looks_right = any(isinstance(node, dict) and {"id", "op_type"} <= node.keys() for node in nodes)
    return looks_right or {"edges", "inputs", "outputs"} <= keys


def read_analyzer(document: Field, options: ReadOptions) -> Graph:
    about = document.get("metadata", {})
    kept = {key: value for key, value in about.object().items() if not key.startswith("estimated_")}
    graph = Graph(about.get("name", "graph").text(), "trustformers", metadata=kept)
    # Sorted, because the file's order is that of a hash table.
    sources = dict(sorted(document["nodes"].entries().items()))
    results: dict[str, list[int]] = {}
    for key, source in sources.items():
        shapes: list[tuple[int, ...] | None] = [shape.integers() for shape in source["output_shapes"].items()]
        shapes = shapes or [None]
        names = [key] if len(shapes) == 1 else [f"{key}:{slot}" for slot in range(len(shapes))]
        results[key] = [graph.add_tensor(Tensor(n, _dtype(source, options), s)) for n, s in zip(names, shapes)]

    def results_of(key: Field) -> list[int]:
        """A missing node gets a tensor that nothing produces, which validation reports with any other defect."""
        if key.text() not in results:
            results[key.value] = [graph.add_tensor(Tensor(key.value))]
        return results[key.value]

    for key, source in sources.items():
        dependencies = [results_of(item) for item in document["edges"].get(key, []).items()]
        _add_node(graph, source, results[key], dependencies, _dtype(source, options))
    leaves = sorted(document["leaf_nodes"].items(), key=Field.text)
    graph.outputs = list(dict.fromkeys(results_of(leaf)[0] for leaf in leaves))
    return graph


def _dtype(source: Field, options: ReadOptions) -> str | None:
    return find_dtype(source.get("metadata", {}).get("dtype", "").text()) or options.dtype


def _add_node(
    graph: Graph, source: Field, outputs: list[int], dependencies: list[list[int]], dtype: str | None
) -> None:
    kind, text = source["operation_type"].variant()
    op_type, name = (f"Custom({text.text()})", text.value.lower()) if kind == "Custom" else (kind, kind.lower())
    costed_as = OPERATORS.get(name, "") if kind != "Custom" or name in _CUSTOM_WITH_MEANING else ""
    if dependencies and costed_as in (INPUT_NODE, CONSTANT_NODE):
        costed_as = "Identity"
    notes, time = source.get("metadata", {}), source.get("execution_time_us")
    node = Node(
        source["name"].text() or f"{op_type}_{len(graph.nodes)}",
        op_type,
        (),
        tuple(outputs),
        domain="trustformers",
        costed_as=costed_as,
        metadata=notes.object(),
        device=notes.get("device").optional_text(),
        execution_time_us=time.number() if time else None,
    )
    graph.add_node(node)
    shapes = [shape.integers() for shape in source["input_shapes"].items()]
    if costed_as == INPUT_NODE:
        graph.inputs += outputs
    elif costed_as == CONSTANT_NODE:
        for tensor in (graph.tensors[tensor_id] for tensor_id in outputs):
            tensor.is_stored, tensor.declared_role = True, "constant" if name == "constant" else "weight"
    else:
        node.inputs = _operands(graph, node, dependencies, shapes, dtype)
        complete(graph, node, name, dtype, claims_weights=bool(source.get("parameter_count").value))


def _operands(
    graph: Graph, node: Node, dependencies: list[list[int]], shapes: list[tuple[int, ...]], dtype: str | None
) -> tuple[int, ...]:
    """`input_shapes` does not line up with the dependencies. A shape that none accounts for is a weight."""
    slots: list[int | None] = [None] * len(shapes)
    free: dict[object, list[int]] = {}
    for slot in reversed(range(len(shapes))):
        free.setdefault(shapes[slot], []).append(slot)
    unplaced = []
    for results in dependencies:
        match = next((t for t in results if free.get(graph.tensors[t].declared_shape)), None)
        if match is None:
            unplaced.append(results[0])
        else:
            slots[free[graph.tensors[match].declared_shape].pop()] = match
    if not dependencies:
        graph.inputs.append(graph.add_tensor(Tensor(f"{node.name}.input", dtype)))
        unplaced = graph.inputs[-1:]

    waiting, operands = iter(unplaced), []
    for slot, (tensor_id, shape) in enumerate(zip(slots, shapes)):
        if tensor_id is None and (tensor_id := next(waiting, None)) is None:
            tensor_id = graph.add_tensor(Tensor(f"{node.name}.input_{slot}", dtype, shape))
            if node.op_type.endswith("Loss") or (node.op_type.endswith("Attention") and len(shape) > 2):
                graph.inputs.append(tensor_id)  # targets, keys and masks
            else:
                graph.tensors[tensor_id].is_stored = True
        if graph.tensors[tensor_id].declared_shape is None:
            graph.tensors[tensor_id].declared_shape = shape
        operands.append(tensor_id)
    return (*operands, *waiting)


def read_visualizer(document: Field, options: ReadOptions) -> Graph:
    graph = Graph(document.get("name", "graph").text(), "trustformers")
    # Node n writes tensor n.
    numbers: dict[str, int] = {}
    for number, source in enumerate(document["nodes"].items()):
        key, op_type = source["id"].text(), source["op_type"].text()
        if numbers.setdefault(key, number) != number:
            raise source["id"].error(f"repeats {key!r}")
        dtype = find_dtype(source.get("dtype", "").text()) or options.dtype
        graph.add_tensor(Tensor(key, dtype, _shape(source.get("shape"))))
        # Kept apart from `attributes`, where a rule would take its strings for numbers.
        notes = source.get("attributes", {}).object()
        name, costed_as = source.get("label", "").text() or key, OPERATORS.get(op_type.lower(), "")
        attributes = attributes_of({"source": notes} if notes else {})
        graph.add_node(Node(name, op_type, (), (number,), attributes, "trustformers", None, costed_as, metadata=notes))

    def number_of(key: Field) -> int:
        if key.text() not in numbers:
            raise key.error(f"names the node {key.value!r}, which is not there")
        return numbers[key.value]

    operands: list[list[int]] = [[] for _ in graph.nodes]
    for edge in document["edges"].items():
        tensor = graph.tensors[number := number_of(edge["from"])]
        operands[number_of(edge["to"])].append(number)
        if tensor.declared_shape is None:
            tensor.declared_shape = _shape(edge.get("shape"))
    marked = set(map(number_of, document["inputs"].items()))
    graph.outputs = list(map(number_of, document["outputs"].items()))

    for number, (node, inputs) in enumerate(zip(graph.nodes, operands)):
        tensor, name = graph.tensors[number], node.op_type.lower()
        node.inputs = tuple(inputs)
        if inputs:
            node.costed_as = "Identity" if node.costed_as in (INPUT_NODE, CONSTANT_NODE) else node.costed_as
        elif node.costed_as == CONSTANT_NODE:
            tensor.is_stored, tensor.declared_role = True, None if name == "constant" else "weight"
            continue
        elif node.costed_as == INPUT_NODE or (number in marked and "::" in node.costed_as):
            node.costed_as = INPUT_NODE
            graph.inputs.append(number)
            continue
        else:
            graph.inputs.append(graph.add_tensor(Tensor(f"{tensor.name}.input", tensor.dtype)))
            node.inputs = (graph.inputs[-1],)
        complete(graph, node, name, tensor.dtype)
    return graph


def _shape(field: Field) -> tuple[Dim, ...] | None:
    """A negative size has no defined meaning."""
    return tuple(None if size < 0 else size for size in field.integers(-(2**63))) if field else None


def complete(graph: Graph, node: Node, name: str, dtype: str | None, claims_weights: bool = False) -> None:
    """Gives a node the weights that it must have. One whose shape the file does not tell makes `params` unknown."""

    def add_weight(shape: tuple[int | str | None, ...] | None) -> None:
        weight = Tensor(f"{node.name}.weight_{len(node.inputs)}", dtype, shape, True, "weight")
        node.inputs += (graph.add_tensor(weight),)

    operands = [graph.tensors[t] for t in node.inputs if t is not None]
    shapes = [tensor.declared_shape for tensor in operands]
    has_weights = any(tensor.is_stored for tensor in operands)
    if node.costed_as == "Attention" and (len(shapes) not in (3, 4) or len(shapes[0] or ()) != 4):
        # With heads not on an axis of their own, neither their number nor any projections can be told.
        node.costed_as, claims_weights = f"{node.domain}::{node.op_type}", claims_weights or name != "attention"
    lacks_operand = len(shapes) == 1 and (node.costed_as in _NEEDS_WEIGHTS or name == "embedding")
    if node.costed_as in _NORMS and len(shapes) == 1:
        count, axis = _NORMS[node.costed_as]
        for _ in range(count):
            add_weight((shapes[0][axis],) if shapes[0] and len(shapes[0]) > axis else None)
    elif lacks_operand or (claims_weights and not has_weights):
        add_weight(None)
    if name == "embedding":
        node.inputs = node.inputs[::-1]
    result = None if node.outputs[0] is None else graph.tensors[node.outputs[0]].declared_shape
    if node.costed_as in _INFERABLE and (result is None or None in result) and any(s is not None for s in shapes):
        node.opset = _OPSET
