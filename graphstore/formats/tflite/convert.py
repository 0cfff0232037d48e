"""A TFLite model as a Graph: a node for each operator, with called subgraphs inlined and the others as bodies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tflite

from graphstore.analysis.program import keep_program
from graphstore.errors import some_names
from graphstore.formats.tflite.flatbuffer import DamagedError, Flatbuffer, names_of
from graphstore.formats.tflite.layout import program_of
from graphstore.formats.tflite.operators import OPERAND_ORDER, SAME_AS, attributes_for, custom_options
from graphstore.formats.tflite.unread import add_unreached, describe_opaque
from graphstore.ir.graph import OUTPUT_DTYPES, Body, Graph, Node, Tensor, attributes_of, qualified
from graphstore.limits import MAX_NESTING, MAX_NODES, check_limit
from graphstore.ops.registry import RULES
from graphstore.ops.tflite import DOMAIN

_CALLED = {"STABLEHLO_COMPOSITE": "decomposition_subgraph_index", "CALL": "subgraph"}
_LOOPS = ("WHILE", "STABLEHLO_WHILE")
_CASE = "STABLEHLO_CASE"
# Newer than the tflite package.
_LATER_OPERATORS = {209: _CASE}
_MAX_SIGNATURES_NAMED = 4
_MAX_OPTIONS_BYTES = 2**16


@dataclass(slots=True)
class _Scope:
    """One use of a subgraph."""

    index: int
    callers: tuple[int, ...] = ()
    prefix: str = ""
    module: str | None = None
    # Graph tensor ids by the subgraph's own numbers.
    ids: dict[int, int] = field(default_factory=dict)

    def inner(self, index: int, name: str) -> "_Scope":
        if index in (*self.callers, self.index):
            raise DamagedError(f"subgraph {index} calls itself")
        check_limit(len(self.callers) + 1, MAX_NESTING, "levels of nested subgraphs")
        return _Scope(index, (*self.callers, self.index), f"{name}/", self.module)


def convert_model(file: Flatbuffer) -> Graph:
    converter = _Converter(file)
    keep_program(converter.graph, program_of(file, converter.op_types, converter.tensor_ids))
    return converter.graph


class _Converter:
    def __init__(self, file: Flatbuffer) -> None:
        self.file, model = file, file.model
        self.subgraphs = list(file.tables(model, "Subgraphs"))
        self.op_types = list(map(self.op_type, file.tables(model, "OperatorCodes")))
        self.graph = Graph(
            file.text(self.subgraph(0).Name()), "tflite", producer=file.text(model.Description()) or None
        )
        # A weight is stored once, whichever subgraphs use it; a variable goes by its name.
        self.shared: dict[Any, int] = {}
        self.handles: dict[int | None, int] = {}
        self.initialized: set[int] = set()
        self.custom_inputs: set[int | None] = set()
        # The `ids` of the first use of each subgraph.
        self.tensor_ids: dict[int, dict[int, int]] = {}

        signatures = {s.SubgraphIndex(): file.text(s.SignatureKey()) for s in file.tables(model, "SignatureDefs")}
        self.graph.metadata["tflite"] = {"subgraphs": len(self.subgraphs), "signatures": list(signatures.values())}
        for index, key in (signatures or {0: ""}).items():
            self.add_entry(_Scope(index, prefix=f"{key}/", module=key) if len(signatures) > 1 else _Scope(index))
        if file.has_unread_scales:
            self.graph.assumptions.append(
                "Some weights are quantised in a custom or newer way, and their scales are not counted."
            )
        if len(signatures) > 1:
            keys = some_names(list(signatures.values()), _MAX_SIGNATURES_NAMED)
            self.graph.assumptions.append(
                f"The work is that of one call of each signature ({keys}): for one alone, sum its module. "
                "The peak and the cache are the largest one's."
            )
        add_unreached(self.graph, file, self.subgraphs, set(self.tensor_ids), self.initialized)

    def subgraph(self, index: int) -> Any:
        if not 0 <= index < len(self.subgraphs):
            raise DamagedError(f"it has no subgraph {index}")
        return self.subgraphs[index]

    def op_type(self, code: Any) -> str:
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        if number == tflite.BuiltinOperator.CUSTOM:
            return self.file.text(code.CustomCode()) or "CUSTOM"
        return names_of(tflite.BuiltinOperator).get(number) or _LATER_OPERATORS.get(number, f"BUILTIN_{number}")

    def add_entry(self, scope: _Scope) -> None:
        graph, subgraph, first = self.graph, self.subgraph(scope.index), len(self.graph.nodes)
        numbers = self.file.numbers(subgraph, "Inputs")
        inputs = [self.tensor(scope, number, is_input=True) for number in numbers]
        graph.inputs += [t for t in dict.fromkeys(inputs) if not graph.tensors[t].is_stored]
        outputs = self.add_nodes(scope)[0]
        graph.outputs += outputs
        for tensor in (
            graph.tensors[t] for t in (*inputs, *outputs) if scope.module and not graph.tensors[t].is_stored
        ):
            tensor.metadata = {**(tensor.metadata or {}), "signature": scope.module}
        is_time_first = any(node.attributes.get("time_major") for node in graph.nodes[first:])
        for number, tensor in zip(numbers, (graph.tensors[t] for t in inputs)):
            shape = self.file.numbers(subgraph.Tensors(number), "Shape")
            for axis, (size, dim) in enumerate(zip(shape, tensor.declared_shape or ())):
                # The converter writes 1 for every open axis, which is a real size only for a batch.
                if dim is None and (size > 1 or (size == 1 and axis == 0 and len(shape) > 1 and not is_time_first)):
                    graph.example_dims[f"{tensor.name}[{axis}]"] = size

    def tensor(self, scope: _Scope, number: int, is_input: bool = False) -> int:
        if number not in scope.ids:
            subgraph = self.subgraph(scope.index)
            if not 0 <= number < subgraph.TensorsLength():
                raise DamagedError(f"subgraph {scope.index} has no tensor {number}")
            table = subgraph.Tensors(number)
            tensor = self.file.tensor(table, subgraph)
            tensor.name = (scope.prefix if scope.callers or not is_input else "") + (tensor.name or f"tensor_{number}")
            if tensor.declared_shape == () and not (tensor.is_stored or is_input or table.HasRank()):
                tensor.declared_shape = None
            storage = self.file.storage_of(table)
            is_weight = tensor.is_stored and any(storage) and not table.IsVariable()
            key = (storage, tensor.dtype, tensor.declared_shape)
            scope.ids[number] = self.shared_tensor(key, tensor) if is_weight else self.graph.add_tensor(tensor)
        return scope.ids[number]

    def shared_tensor(self, key: Any, tensor: Tensor) -> int:
        if key not in self.shared:
            self.shared[key] = self.graph.add_tensor(tensor)
        return self.shared[key]

    def slots(self, scope: _Scope, table: Any, side: str) -> list[int | None]:
        return [None if number == -1 else self.tensor(scope, number) for number in self.file.numbers(table, side)]

    def add_nodes(self, scope: _Scope) -> tuple[list[int], list[int]]:
        """The subgraph's outputs, and the ids of its own nodes."""
        subgraph, node_ids = self.subgraph(scope.index), []
        self.tensor_ids.setdefault(scope.index, scope.ids)
        first, written = len(self.graph.tensors), set()
        for position, operator in enumerate(self.file.tables(subgraph, "Operators")):
            check_limit(len(self.graph.nodes), MAX_NODES, "nodes")
            op_type = self.op_types[operator.OpcodeIndex()]
            inputs, outputs = self.slots(scope, operator, "Inputs"), self.slots(scope, operator, "Outputs")
            written.update(outputs)
            node = Node(
                f"{scope.prefix}{op_type}_{position}", op_type, tuple(inputs), tuple(outputs), domain=DOMAIN, opset=1
            )
            names = [self.graph.tensors[t].name.removeprefix(scope.prefix) for t in outputs if t is not None]
            node.module = ".".join(filter(None, [scope.module, *_scopes_of("".join(names[:1]))])) or None
            node_ids += self.add_node(node, self.options_of(node, operator), scope)
        results = [t for t in self.slots(scope, subgraph, "Outputs") if t is not None]
        arguments = {scope.ids.get(number) for number in self.file.numbers(subgraph, "Inputs")}
        for tensor_id in set(scope.ids.values()) - written:
            tensor = self.graph.tensors[tensor_id]
            if tensor_id < first or tensor.is_stored:
                continue
            if 0 in (tensor.declared_shape or ()):
                # An empty constant, such as a scalar's shape, has no buffer to show that it is one.
                tensor.is_stored, tensor.value = True, b""
            elif tensor_id in self.custom_inputs and tensor_id not in arguments:
                # Memory for the operator's own use, such as Vela's scratch tensor.
                tensor.is_stored, tensor.declared_role = True, "buffer"
        return results, node_ids

    def options_of(self, node: Node, operator: Any) -> dict[str, Any]:
        if node.op_type == _CASE:
            return {"branches": self.file.case_branches(operator)}
        custom = self.file.custom_options(operator)
        is_short = 0 < len(custom) <= _MAX_OPTIONS_BYTES
        options = custom_options(node.op_type, bytes(custom)) if is_short else self.file.options(operator)
        is_custom = not hasattr(tflite.BuiltinOperator, node.op_type) and not node.op_type.startswith("Flex")
        if is_custom and node.costed_as not in RULES:
            self.custom_inputs.update(node.inputs)
            # LiteRT's DISPATCH_OP says where in the file its program lies.
            describe_opaque(self.graph, node, max(len(custom), int(options.get("bytecode_size", 0))))
        return options

    def add_node(self, node: Node, options: dict[str, Any], scope: _Scope) -> list[int]:
        if node.op_type in _CALLED:
            return self.inline(node, scope.inner(options[_CALLED[node.op_type]], node.name))
        if node.op_type == "IF":
            self.add_bodies(node, scope, {f"{b}_branch": options[f"{b}_subgraph_index"] for b in ("then", "else")})
        elif node.op_type == _CASE:
            self.add_bodies(node, scope, _case_bodies(options["branches"]))
        elif node.op_type in _LOOPS:
            self.add_bodies(node, scope, {body: options[f"{body}_subgraph_index"] for body in ("cond", "body")})
        else:
            if node.op_type == "CALL_ONCE":
                self.add_tables(scope.inner(options["init_subgraph_index"], node.name))
            self.link_variable(node, options)
            self.translate(node, options)
        return [self.graph.add_node(node)]

    def translate(self, node: Node, options: dict[str, Any]) -> None:
        tensors, attributes = self.graph.tensors, attributes_for(node.op_type, options)
        if order := OPERAND_ORDER.get(node.op_type):
            node.inputs = tuple(node.inputs[slot] if slot < len(node.inputs) else None for slot in order)
        data, *others = [None if t is None else tensors[t] for t in node.inputs] or [None]
        dtypes = [None if t is None else tensors[t].dtype for t in node.outputs]
        if node.op_type != "VAR_HANDLE" and any(not data or dtype != data.dtype for dtype in dtypes):
            attributes[OUTPUT_DTYPES] = dtypes
        if node.op_type in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            attributes |= _filter_attributes(data, others[0], node.op_type == "DEPTHWISE_CONV_2D")
        name = SAME_AS.get(node.op_type, node.op_type)
        if name == "DEQUANTIZE" and data and data.dtype in ("float16", "bfloat16"):
            name = "CAST"
        elif name == "LSTM" and attributes.get("kernel_type"):
            name = "BASIC_LSTM"
        node.costed_as, node.attributes = qualified(DOMAIN, name), attributes_of(attributes)

    def link_variable(self, node: Node, options: dict[str, Any]) -> None:
        """A variable is a stored tensor, whose type and shape show where it is first read or assigned."""
        tensors = self.graph.tensors
        if node.op_type == "VAR_HANDLE":
            name = options["shared_name"]
            variable = self.shared_tensor((options["container"], name), Tensor(name, is_stored=True))
            node.inputs, self.handles[node.outputs[0]] = (variable,), variable
        elif node.op_type in ("READ_VARIABLE", "ASSIGN_VARIABLE") and node.inputs[0] in self.handles:
            if (value_id := [*node.inputs, *node.outputs][1]) is None:
                raise DamagedError(f"{node.name} has no value")
            stored, value = tensors[self.handles[node.inputs[0]]], tensors[value_id]
            stored.dtype = stored.dtype or value.dtype
            if stored.declared_shape is None or None in stored.declared_shape:
                stored.declared_shape = value.declared_shape
            if node.op_type == "ASSIGN_VARIABLE":
                stored.declared_role = "buffer"

    def add_tables(self, scope: _Scope) -> None:
        """What runs once costs nothing, but the hash tables that it fills are stored with the model."""
        if scope.index not in self.initialized:
            self.initialized.add(scope.index)
            subgraph = self.subgraph(scope.index)
            for operator in self.file.tables(subgraph, "Operators"):
                if self.op_types[operator.OpcodeIndex()] == "HASHTABLE_IMPORT":
                    for number in self.file.numbers(operator, "Inputs")[1:]:
                        self.graph.tensors[self.tensor(scope, number)].declared_role = "table"

    def pass_arguments(self, scope: _Scope, arguments: Sequence[int | None]) -> None:
        numbers = self.file.numbers(self.subgraph(scope.index), "Inputs")
        scope.ids |= {number: t for number, t in zip(numbers, arguments, strict=True) if t is not None}

    def inline(self, call: Node, scope: _Scope) -> list[int]:
        self.pass_arguments(scope, call.inputs)
        passed_through = []
        for number, result in zip(self.file.numbers(self.subgraph(scope.index), "Outputs"), call.outputs, strict=True):
            if result is not None and scope.ids.setdefault(number, result) != result:
                passed_through.append((scope.ids[number], result))
        node_ids = self.add_nodes(scope)[1]
        copies = [Node(f"{call.name}/Identity", "Identity", (a,), (b,), opset=1) for a, b in passed_through]
        return node_ids + list(map(self.graph.add_node, copies))

    def add_bodies(self, node: Node, scope: _Scope, subgraphs: dict[str, int]) -> None:
        node.bodies, members = {}, {}
        for branch, index in subgraphs.items():
            inner, formals = scope.inner(index, f"{node.name}/{branch}"), []
            if node.op_type in _LOOPS:
                formals = [self.tensor(inner, number) for number in self.file.numbers(self.subgraph(index), "Inputs")]
                self.handles |= {
                    f: self.handles[a] for f, a in zip(formals, node.inputs, strict=True) if a in self.handles
                }
                self.keep_weights(inner, node, subgraphs["body"])
            else:
                self.pass_arguments(inner, node.inputs[1:])
            results, members[branch] = self.add_nodes(inner)
            node.bodies[branch] = Body(tuple(formals), tuple(results))
        if node.op_type in _LOOPS:
            node.costed_as = qualified(DOMAIN, "WHILE")
        elif "then_branch" in subgraphs:
            node.costed_as, node.inputs = "If", node.inputs[:1]
        for branch, node_ids in members.items():
            for member in (self.graph.nodes[node_id] for node_id in node_ids):
                member.parent, member.branch = len(self.graph.nodes), branch  # the owner is added next

    def keep_weights(self, scope: _Scope, loop: Node, body_index: int) -> None:
        """A stored tensor that the loop hands on unchanged is read directly, so that its uses show what it is."""
        body = self.subgraph(body_index)
        own = self.file.numbers(self.subgraph(scope.index), "Inputs")
        for number, before, after, actual in zip(
            own, self.file.numbers(body, "Inputs"), self.file.numbers(body, "Outputs"), loop.inputs
        ):
            if before == after and actual is not None and self.graph.tensors[actual].is_stored:
                scope.ids[number] = actual


def _case_bodies(subgraphs: list[int]) -> dict[str, int]:
    """With two branches it is an If. With more, its cost is unknown and its weights still count."""
    if len(subgraphs) == 2:
        return {"then_branch": subgraphs[1], "else_branch": subgraphs[0]}
    return {f"branch_{place}": index for place, index in enumerate(subgraphs)}


def _filter_attributes(data: Tensor | None, filters: Tensor | None, is_depthwise: bool) -> dict[str, Any]:
    """The number of groups is not stated: it is however often the filters' channels go into the input's."""
    channels = data.declared_shape[-1] if data and data.declared_shape else None
    if not filters or not filters.declared_shape or None in filters.declared_shape:
        return {"group": channels} if is_depthwise and channels else {}
    _, *kernel, depth = (int(size or 0) for size in filters.declared_shape)
    if not isinstance(channels, int):
        channels = depth
    return {"kernel_shape": kernel, "group": channels if is_depthwise else max(channels // depth, 1)}


def _scopes_of(tensor_name: str) -> list[str]:
    """The converter names a result for the operators fused into it: `model/conv/Relu;model/conv/Conv2D`."""
    return tensor_name.partition(";")[0].split("/")[:-1]
