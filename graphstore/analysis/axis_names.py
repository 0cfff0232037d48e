"""Tells what an input's open axes are, by following each to the first operator that gives its axes a meaning."""

from collections.abc import Sequence

from graphstore.analysis.declarations import stored_spec
from graphstore.ir.dims import size_of
from graphstore.ir.graph import Graph, Tensor
from graphstore.ir.spec import UNKNOWN, Shape, Spec, spec_of
from graphstore.ops.evaluation import MALFORMED, infer_node
from graphstore.ops.registry import Op, UnknownError, traits_of

# It survives the usual strides, patches and frames.
_PROBE_SIZE = 64 * 105
# The reader of an image or a sequence stands near the start.
_MAX_NODES_FOLLOWED = 1_000


def has_readers(graph: Graph) -> bool:
    return any(traits_of(operator).inference.axis_names for operator in {node.costed_as for node in graph.nodes})


def axis_names(graph: Graph, input_id: int) -> dict[int, str | None]:
    """For each open axis that reaches such an operator, its name there: see `Rule.axis_names`."""
    shape = _fixed(graph.tensors[input_id]).shape or ()
    names, before = _at_first_reader(graph, input_id, shape)
    found: dict[int, str | None] = {}
    for axis in (axis for axis, size in enumerate(shape) if size is None and names):
        # With only this axis given a size, whichever axis gains one at the reader is the same axis.
        _, after = _at_first_reader(graph, input_id, (*shape[:axis], _PROBE_SIZE, *shape[axis + 1 :]))
        gained = [name for name, old, new in zip(names, before, after) if old is None and new is not None]
        if len(gained) == 1:
            found[axis] = gained[0]
    return found


def _fixed(tensor: Tensor) -> Spec:
    shape = tensor.declared_shape
    return spec_of(tensor.dtype, None if shape is None else tuple(size_of(dim, {}) for dim in shape))


def _at_first_reader(graph: Graph, input_id: int, shape: Shape) -> tuple[Sequence[str | None], Shape]:
    specs = {tensor_id: _fixed(graph.tensors[tensor_id]) for tensor_id in graph.inputs}
    specs[input_id] = spec_of(graph.tensors[input_id].dtype, shape)
    reached: set[int | None] = {input_id}

    def spec(tensor_id: int) -> Spec:
        tensor = graph.tensors[tensor_id]
        return stored_spec(tensor, _fixed(tensor)) if tensor.is_stored else specs.get(tensor_id, UNKNOWN)

    for node in [node for node in graph.nodes if node.inputs and not node.bodies][:_MAX_NODES_FOLLOWED]:
        rule, inputs = traits_of(node.costed_as), tuple(None if t is None else spec(t) for t in node.inputs)
        if rule.inference.axis_names and node.inputs[0] in reached:
            op = Op(node.costed_as, node.attributes, inputs, ())
            try:
                if names := rule.inference.axis_names(op):
                    return names, op.input(0).axes
            except (UnknownError, *MALFORMED):
                pass
        if node.opset is not None:
            wanted = tuple(t is not None for t in node.outputs)
            results = infer_node(node.costed_as, node.opset, node.attributes, inputs, wanted).op.outputs
            specs |= {t: result for t, result in zip(node.outputs, results) if t is not None and result}
            if not rule.traits.reads_only_shape and not reached.isdisjoint(node.inputs):
                reached.update(t for t in node.outputs if t is not None)
    return (), ()
