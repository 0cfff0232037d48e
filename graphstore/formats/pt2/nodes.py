"""The nodes of an exported program: operators, control flow and recurrent stacks."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from graphstore.formats.fields import Field
from graphstore.formats.pt2.aliasing import with_aliasing
from graphstore.formats.pt2.operators import adapt, translation_of
from graphstore.formats.pt2.scope import Scope, is_tensor, literal_of, names_in
from graphstore.ir.dims import Dim
from graphstore.ir.graph import VIEW, Body, Node, attributes_of
from graphstore.limits import MAX_LAYERS, MAX_NESTING, MAX_NODES, check_limit

_BUILT_IN_DOMAINS = ("aten", "_operator", "math", "torch", "quantized_decomposed", "transformers")
_SKIPPED: list[int | None] = [None]
_CHECKS = ("_assert", "sym_constrain", "_functional_assert", "_functional_sym_constrain", "_linalg_check", "_print")
_CELLS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "RNN"}
# These only change a mode while their body runs.
_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast", "wrap", "invoke_subgraph", "tag_activation_checkpoint")
# How auto_functionalized_v2 describes an argument that its operator writes to.
_WRITTEN = re.compile(r"_(.+)_(base_index|size|stride|storage_offset|alias|slice_dim|slice_start|slice_end|length)")


def add_nodes(scope: Scope, nesting: int = 0) -> None:
    check_limit(nesting, MAX_NESTING, "levels of nested subgraphs")
    for source in scope.source["nodes"].items():
        check_limit(len(scope.graph.nodes), MAX_NODES, "nodes")
        arguments = [(item["name"].text(), item["arg"]) for item in source["inputs"].items()]
        outputs = [result for output in source["outputs"].items() for result in names_in(output)]
        domain, name = _operator_named(source["target"])
        wrapped = [argument["as_operator"] for _, argument in arguments if argument.variant()[0] == "as_operator"]
        if name == "with_effects" and wrapped and outputs:
            # The first operand and result are a token, which only keeps such operators in order.
            scope.ids |= zip(filter(None, outputs[:1]), _present(scope.uses(arguments[0][1])))
            (domain, name), arguments, outputs = _operator_named(wrapped[0]), arguments[2:], outputs[1:]
        if name.startswith(_CHECKS):
            if name == "_assert_scalar" and scope.parent is None and arguments:
                scope.symbols.add_assertion(scope.source, names_in(arguments[0][1])[0])
            continue
        if name.startswith("auto_functionalized") and wrapped:
            domain, name = _operator_named(wrapped[0])
            arguments = _unwrapped(scope, arguments[1:], f"{domain}.{name}")
            # An operator that returns nothing has a first result that stands for None.
            outputs = [output for output in outputs if scope.source["tensor_values"].get(output or "")]
        node = Node(
            source.get("name").optional_text() or f"{name}_{len(scope.graph.nodes)}",
            f"{domain}.{name}",
            (),
            (),
            domain=domain,
            module=_module_of(source),
            metadata={"target": source["target"].value},
            parent=scope.parent,
            branch=scope.branch,
        )
        if any(argument.variant()[0] == "as_graph" for _, argument in arguments):
            _add_higher_order(scope, node, name, [argument for _, argument in arguments], outputs, nesting)
        elif domain == "aten" and name.removesuffix("_cell") in _CELLS and "input" in dict(arguments):
            _add_recurrent(scope, node, _CELLS[name.removesuffix("_cell")], dict(arguments), outputs)
        else:
            _add_operator(scope, node, name, arguments, outputs)


def _operator_named(target: Field) -> tuple[str, str]:
    domain, name, *_ = [*target.text().removeprefix("torch.ops.").split("."), ""]
    return domain, name


def _unwrapped(scope: Scope, arguments: list[tuple[str, Field]], operator: str) -> list[tuple[str, Field]]:
    """The operator's own arguments. The second version of the wrapper moves those that are written to the end."""
    given = dict(arguments)
    if "_all_bases" not in given:
        return arguments
    bases = names_in(given["_all_bases"])
    read = [(key, argument) for key, argument in arguments if key != "_all_bases" and not _WRITTEN.fullmatch(key)]
    written = []
    for key, argument in arguments:
        if (match := _WRITTEN.fullmatch(key)) and match[2] == "base_index" and argument.variant()[0] == "as_int":
            base = bases[argument["as_int"].integer(0, len(bases) - 1)] or ""
            written.append((match[1], Field({"as_tensor": {"name": _written_part(scope, base, match[1], given)}})))
    if written and any(is_tensor(argument) for _, argument in read):
        note = f"the tensors that {operator} writes are taken as its last inputs; export without run_decompositions"
        if note not in scope.graph.assumptions:
            scope.graph.assumptions.append(note)
    return read + written


def _written_part(scope: Scope, base: str, key: str, given: dict[str, Field]) -> str:
    """The name of the tensor that is written: `base`, or a view of it."""
    size, axis, start, end = (given.get(f"_{key}_{part}") for part in ("size", "slice_dim", "slice_start", "slice_end"))
    whole = scope.describe(base)
    if size is not None:
        shape: list[Dim] = [dim.integer() if dim else None for dim in Field(literal_of(size), size).items()]
    elif axis is not None and start is not None and end is not None:
        bounds, place = [literal_of(start), literal_of(end)], axis["as_int"].integer()
        length = max(bounds[1] - bounds[0], 0) if all(isinstance(bound, int) for bound in bounds) else None
        shape = [length if index == place else dim for index, dim in enumerate(whole.declared_shape or ())]
    else:
        return base
    name = f"{base}.{key}.{len(scope.graph.nodes)}"
    inputs = tuple(scope.uses(Field({"as_name": base})))
    scope.ids[name] = scope.graph.add_tensor(replace(whole, name=name, declared_shape=tuple(shape)))
    view = Node(name, "aten.as_strided", inputs, (scope.ids[name],), attributes_of({VIEW: 1}), "aten", None, "Slice")
    scope.graph.add_node(replace(view, parent=scope.parent, branch=scope.branch))
    return name


def _module_of(source: Field) -> str | None:
    """The stack is `key,path,class` for each module, the innermost last."""
    stack = source.get("metadata", {}).get("nn_module_stack", "").text()
    path = [*stack.rpartition(";")[2].split(","), ""][1]
    return path if path and not path.startswith("_empty_nn_module_stack") else None


def _define(scope: Scope, names: list[str | None]) -> tuple[int | None, ...]:
    """torch marks the results that nothing reads, such as a norm's statistics, which inference never stores."""
    return tuple(None if n is None or (slot and "_unused_" in n) else scope.define(n) for slot, n in enumerate(names))


def _present(tensor_ids: list[int | None]) -> list[int]:
    return [tensor_id for tensor_id in tensor_ids if tensor_id is not None]


def _add_operator(
    scope: Scope, node: Node, name: str, arguments: list[tuple[str, Field]], outputs: list[str | None]
) -> None:
    graph = scope.graph
    translation = translation_of(name) if node.domain in _BUILT_IN_DOMAINS else None
    tensors = {key or str(place): _present(scope.uses(a)) for place, (key, a) in enumerate(arguments) if is_tensor(a)}
    operands = [tensor_id for group in tensors.values() for tensor_id in group]
    inputs: list[int | None]
    if translation and translation.slots:
        inputs = [tensor_id for slot in translation.slots for tensor_id in tensors.get(slot) or _SKIPPED]
    else:
        # Computed sizes follow, so that what depends on an input's size is not taken for a constant.
        inputs = [*operands, *(t for _, a in arguments if not is_tensor(a) for t in _present(scope.uses(a)))]
    while inputs and inputs[-1] is None:
        inputs.pop()
    node.inputs, node.outputs = tuple(inputs), _define(scope, outputs)
    values = {key: value for key, a in arguments if not is_tensor(a) and (value := literal_of(a)) is not None}
    if translation:
        output = next((graph.tensors[t] for t in node.outputs if t is not None), None)
        # An overload with other arguments keeps its own name, and its cost is unknown.
        with suppress(LookupError, ValueError):
            node.costed_as = adapt(name, translation.costed_as, values, [graph.tensors[t] for t in operands], output)
    if node.domain == "aten" and arguments and outputs:
        operand = next(iter(names_in(arguments[0][1])), None)
        node.costed_as = with_aliasing(scope, name, node.costed_as, values, operand, outputs[0])
    if name in ("item", "_local_scalar_dense") and operands and outputs and scope.parent is None:
        scope.symbols.note_value(scope.source, outputs[0], operands[0])
    node.attributes = attributes_of(values)
    graph.add_node(node)


def _add_recurrent(scope: Scope, node: Node, cell: str, arguments: dict[str, Field], outputs: list[str | None]) -> None:
    """A node for each layer, as in ONNX, so that depths agree."""

    def tensors(*keys: str) -> list[int]:
        return [t for key in keys if key in arguments for t in _present(scope.uses(arguments[key]))]

    graph = scope.graph
    layers = arguments["num_layers"]["as_int"].integer(1, MAX_LAYERS) if "num_layers" in arguments else 1
    flowing, states, weights = tensors("input"), tensors("hx"), tensors("params", "w_ih", "w_hh", "b_ih", "b_hh")
    results, each = _define(scope, outputs), len(weights) // layers
    for layer in range(layers):
        name = f"{node.name}.{layer}" if layers > 1 else node.name
        made = results
        if layer < layers - 1 and results and results[0] is not None:
            made = (graph.add_tensor(replace(graph.tensors[results[0]], name=name)),)
        inputs = (*flowing, *weights[layer * each : (layer + 1) * each], *states)
        attributes, costed_as = attributes_of({"weight_count": each}), f"graphstore::{cell}"
        graph.add_node(
            replace(node, name=name, inputs=inputs, outputs=made, attributes=attributes, costed_as=costed_as)
        )
        flowing = _present(list(made[:1]))


def _add_higher_order(
    scope: Scope, node: Node, name: str, arguments: list[Field], outputs: list[str | None], nesting: int
) -> None:
    graph = scope.graph
    places = [place for place, argument in enumerate(arguments) if argument.variant()[0] == "as_graph"]
    sources = [arguments[place]["as_graph"]["graph"] for place in places]
    groups = [scope.uses(a) for a in arguments[places[-1] + 1 :] if a.variant()[0] != "as_string"]
    operands = [tensor_id for group in groups for tensor_id in group]

    def enter(source: Field, parent: int | None, branch: str | None, own_count: int) -> tuple[Scope, list[int]]:
        """The first `own_count` inputs are the body's own. The rest are the outer tensors themselves."""
        inner = Scope(graph, scope.symbols, source, parent, branch)
        formals = [formal for argument in source["inputs"].items() for formal in names_in(argument)]
        own = [inner.define(formal) for formal in formals[:own_count] if formal is not None]
        outer = zip(formals[own_count:], operands[own_count:])
        inner.ids |= {formal: actual for formal, actual in outer if formal is not None and actual is not None}
        add_nodes(inner, nesting + 1)
        return inner, own

    if name in _WRAPPERS:
        inner, _ = enter(sources[0], scope.parent, scope.branch, 0)
        scope.ids |= {n: result for n, result in zip(outputs, inner.results()) if n is not None and result is not None}
        return

    values: dict[str, Any] = {}
    branches, own_count = [f"body_{number}" for number in range(len(sources))], MAX_NODES
    inputs = operands
    if name == "cond":
        node.costed_as, branches, own_count = "If", ["then_branch", "else_branch"], 0
        inputs = scope.uses(arguments[0])
    elif name in ("map_impl", "scan", "while_loop") and len(groups) > 1:
        inputs = [tensor_id for group in groups[:-1] for tensor_id in group]
        own_count = len(inputs)
        if name == "while_loop":
            node.costed_as, branches = "graphstore::While", ["condition", "body"]
        else:
            node.costed_as, branches, values = "Scan", ["body"], {"num_scan_inputs": len(groups[-2])}
    node.inputs, node.attributes, node.bodies = tuple(inputs), attributes_of(values), {}
    node_id = graph.add_node(node)
    for branch, source in zip(branches, sources):
        inner, own = enter(source, node_id, branch, own_count)
        node.bodies[branch] = Body(tuple(own), tuple(_present(inner.results())))
    node.outputs = _define(scope, outputs)
