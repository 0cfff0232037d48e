"""torch.export archives (.pt2), read from their JSON members, with no torch and no unpickling."""

from graphstore.errors import ModelError
from graphstore.formats.fields import Field
from graphstore.formats.pt2.aliasing import mark_mutations
from graphstore.formats.pt2.archive import Archive, read_archive
from graphstore.formats.pt2.naming import give_standard_names
from graphstore.formats.pt2.nodes import add_nodes
from graphstore.formats.pt2.scope import Scope, names_in
from graphstore.formats.pt2.symbols import AxisNames, Symbols
from graphstore.formats.pt2.weights import add_stored
from graphstore.formats.source import ReadOptions, Source, file_name
from graphstore.ir.graph import Graph
from graphstore.ops.registry import traits_of

_OLDEST_SCHEMA, _NEWEST_SCHEMA = 5, 8


def read(source: Source, options: ReadOptions) -> Graph:
    name = file_name(source)
    with source.open() as stream:
        return graph_of(read_archive(stream, name.suffix.lower() == ".pt2"), name.stem)


def graph_of(archive: Archive, name: str, axis_names: AxisNames | None = None) -> Graph:
    program = archive.program
    _check_version(program["schema_version"])
    source, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]
    specs = [spec.variant() for spec in signature["input_specs"].items()]
    inputs = [name for kind, spec in specs if kind == "user_input" for name in names_in(spec["arg"]) if name]

    graph = Graph(name, "pt2", producer=f"torch {program.get('torch_version', '').text()}".strip())
    scope = Scope(graph, Symbols(graph, source, inputs, axis_names or {}), source)
    scope.symbols.add_ranges(program.get("range_constraints", {}))
    scope.symbols.add_guards(program.get("guards_code", []))
    stored = add_stored(scope, specs, archive)
    graph.inputs = [scope.define(name) for name in inputs]
    tokens = [scope.define(spec["arg"]["name"].text()) for kind, spec in specs if kind == "token"]
    for token in tokens:
        graph.tensors[token].is_stored, graph.tensors[token].declared_role = True, "constant"
    add_nodes(scope)
    graph.outputs = [tensor_id for tensor_id in scope.results() if tensor_id is not None and tensor_id not in tokens]
    graph.conditions = list({condition.expression: condition for condition in graph.conditions}.values())
    mark_mutations(scope, signature.get("output_specs", []), stored)
    _mark_backward(graph, scope.results(), signature.get("output_specs", []))
    _release_quantized(graph)
    _drop_replaced_weights(graph)
    if axis_names is None:
        give_standard_names(graph)
    return graph


def _check_version(version: Field) -> None:
    # The first schemas had one number.
    major = (version["major"] if isinstance(version.value, dict) else version).integer()
    if not _OLDEST_SCHEMA <= major <= _NEWEST_SCHEMA:
        advice = "Export it again with torch 2.3 or later" if major < _OLDEST_SCHEMA else "Upgrade graphstore"
        raise ModelError(
            f"its schema version is {major}, and versions {_OLDEST_SCHEMA} to {_NEWEST_SCHEMA} are read. "
            f"{advice}, or export the model to ONNX"
        )


def _mark_backward(graph: Graph, results: list[int | None], output_specs: Field) -> None:
    """In a joint graph, the backward pass is all that follows the last of the forward results."""
    is_gradient = [spec.variant()[0].startswith("gradient_to") for spec in output_specs.items()]
    if any(is_gradient):
        forward = {tensor_id for tensor_id, gradient in zip(results, is_gradient) if not gradient} - {None}
        for node in reversed(graph.nodes):
            if forward.intersection(node.outputs):
                break
            node.phase = "backward"


def _release_quantized(graph: Graph) -> None:
    """A quantiser keeps weights and scales as buffers or parameters alike; their uses tell them apart again."""
    for node in graph.nodes:
        slots = traits_of(node.costed_as).weights.slots
        for slot, tensor_id in enumerate(node.inputs if "quantization" in slots.values() else ()):
            if tensor_id is not None and (
                graph.tensors[tensor_id].declared_role != "weight" or slots.get(slot) == "quantization"
            ):
                graph.tensors[tensor_id].declared_role = None


def _drop_replaced_weights(graph: Graph) -> None:
    """PT2E leaves the float weights in the program beside their quantised copies. A runtime loads none of them."""
    firsts = [node.inputs[0] for node in graph.nodes if node.inputs and traits_of(node.costed_as).traits.dequantizes]
    if any(tensor_id is not None and graph.tensors[tensor_id].is_stored for tensor_id in firsts):
        read = {tensor_id for node in graph.nodes for tensor_id in node.inputs}.union(graph.outputs)
        for tensor_id, tensor in enumerate(graph.tensors):
            if tensor.declared_role in ("weight", "buffer") and tensor_id not in read:
                tensor.declared_role = "constant"
