"""A StableHLO module as a Graph. Calls are inlined, and every argument of `main` is at first an input.

StableHLO spells out each broadcast, and no compiler makes the copy. So an element-wise node reads the small tensor,
as it would in any other format, and a broadcast becomes an `Expand` only where something needs all of it.
"""

import re
from math import prod
from typing import NamedTuple

import numpy as np

from graphstore.formats.assembly import Assembler, DamagedError, Mapped, packed_value
from graphstore.formats.stablehlo.operators import BROADCASTING, COMPOSITES, Call, mapped
from graphstore.formats.stablehlo.syntax import ELIDED, Module, Operation, Region, Type
from graphstore.ir.dtypes import bytes_for, is_worth_keeping
from graphstore.ir.graph import Body, Graph
from graphstore.limits import MAX_NESTING, MAX_NODES, check_limit

_CALLS = {"call": "", "func.call": "", "stablehlo.composite": "decomposition"}
_RETURNS = ("return", "func.return", "stablehlo.return")
# What these give is what they take.
_ANNOTATIONS = ("stablehlo.optimization_barrier", "sdy.sharding_constraint", "Sharding", "annotate_device_placement")


class _Broadcast(NamedTuple):
    """A value that is a smaller tensor, repeated."""

    small: int
    type: Type
    op_type: str
    # The tensor that holds its sizes, if they are computed.
    sizes: int | None


class _Scope(NamedTuple):
    values: dict[str, int | _Broadcast]
    module: str | None = None

    def inner(self) -> "_Scope":
        return _Scope(dict(self.values), self.module)


def convert_module(module: Module) -> Graph:
    if not module.functions:
        raise DamagedError("it has no function")
    main = module.functions.get("main") or next(iter(module.functions.values()))
    check_limit(_inlined_count(module, main, (), {}), MAX_NODES, "operations once calls are inlined")
    graph = Graph(module.name, "stablehlo")
    converter = _Converter(graph, module)
    for place, argument in enumerate(main.arguments):
        graph.inputs.append(converter.assembler.tensor(argument.label or f"arg{place}", *argument.type))
    scope = _Scope(dict(zip((argument.value for argument in main.arguments), graph.inputs)))
    graph.outputs = list(map(converter.whole, converter.run(main, scope)))
    return graph


def _callee(operation: Operation) -> str | None:
    if operation.name not in _CALLS or (operation.name == "stablehlo.composite" and operation.string() in COMPOSITES):
        return None
    return operation.symbol(_CALLS[operation.name])


def _inlined_count(module: Module, region: Region, callers: tuple[str, ...], counts: dict[str, int]) -> int:
    """Counted first: a few small functions that call each other can stand for billions of nodes."""
    check_limit(len(callers), 2 * MAX_NESTING, "levels of nested calls and regions")
    count = len(region.operations)
    for operation in region.operations:
        count += sum(_inlined_count(module, inner, (*callers, ""), counts) for inner in operation.regions)
        if (name := _callee(operation)) is not None:
            if name in callers or name not in module.functions:
                raise DamagedError(f"the function {name!r} calls itself, or is missing")
            if name not in counts:
                counts[name] = _inlined_count(module, module.functions[name], (*callers, name), counts)
            count += counts[name]
    return count


class _Converter:
    def __init__(self, graph: Graph, module: Module) -> None:
        self.graph, self.module, self.assembler = graph, module, Assembler(graph, "stablehlo")
        # A function's constants are stored once, however often it is called.
        self.constants: dict[int, int] = {}
        # What has been expanded in the body that is being built, and in those around it.
        self.expanded: dict[_Broadcast, int] = {}
        # The input and axis whose size a tensor holds.
        self.measured: dict[int | _Broadcast, tuple[int, int]] = {}
        self.depth = 0

    def run(self, region: Region, scope: _Scope) -> list[int | _Broadcast]:
        check_limit(self.depth, 2 * MAX_NESTING, "levels of nested calls and regions")
        self.depth += 1
        for operation in region.operations:
            if operation.name in _RETURNS:
                self.depth -= 1
                return [scope.values[name] for name in operation.operands]
            scope.values.update(zip(operation.results, self.results_of(operation, scope), strict=True))
        raise DamagedError("a function or region does not return")

    def results_of(self, operation: Operation, scope: _Scope) -> list[int | _Broadcast]:
        kind = operation.name.rpartition(".")[2]
        if kind == "constant":
            return [self.constant(operation)]
        if kind == "while":
            return [*self.loop(operation, scope)]
        operands = [scope.values[name] for name in operation.operands]
        scope = scope._replace(module=self.module.scope_of(operation) or scope.module)
        target = operation.symbol() or operation.string("call_target_name") if kind == "custom_call" else operation.name
        if (name := _callee(operation)) is not None:
            return self.inline(self.module.functions[name], operands, scope.module)
        if target in _ANNOTATIONS or target == "shape_assertion":
            return operands[: len(operation.results)]
        if kind in ("broadcast_in_dim", "dynamic_broadcast_in_dim"):
            return [self.broadcast(operation, operands, scope)]
        if kind in ("case", "if"):
            return [*self.choice(operation, self.whole(operands[0]), scope)]
        return [*self.node(operation, target if kind == "custom_call" else kind, operands, scope)]

    def name_for(self, op_type: str) -> str:
        return f"{op_type}_{len(self.graph.nodes)}"

    def outputs(self, name: str, types: list[Type]) -> list[int]:
        return [self.assembler.tensor(f"{name}:{slot}", *stated) for slot, stated in enumerate(types)]

    def node(self, operation: Operation, op_type: str, operands: list[int | _Broadcast], scope: _Scope) -> list[int]:
        domain = "chlo" if operation.name.startswith("chlo.") else "stablehlo"
        if op_type == "composite":
            domain, _, op_type = operation.string().rpartition(".")
        types = operation.result_types
        inputs = self.unexpanded(operands, types) if op_type in BROADCASTING else list(map(self.whole, operands))
        name = self.name_for(op_type)
        outputs = self.outputs(name, types)
        found = mapped(Call(self.assembler, operation, op_type, inputs, outputs))
        self.assembler.add(name, op_type, found, outputs, scope.module, domain)
        if op_type == "get_dimension_size" and inputs[0] in self.graph.inputs:
            self.measured[outputs[0]] = inputs[0], operation.numbers("dim", "dimension")[0]
        return outputs

    def unexpanded(self, operands: list[int | _Broadcast], types: list[Type]) -> list[int]:
        """One operand must have the result's shape."""
        inputs = [each if isinstance(each, int) else each.small for each in operands]
        if all(self.graph.tensors[tensor_id].declared_shape != types[0].shape for tensor_id in inputs):
            inputs[0] = self.whole(operands[0])
        return inputs

    def whole(self, value: int | _Broadcast) -> int:
        if isinstance(value, int):
            return value
        if value not in self.expanded:
            sizes = (
                self.assembler.constant([size or 0 for size in value.type.shape or ()])
                if value.sizes is None
                else value.sizes
            )
            name = self.name_for(value.op_type)
            (self.expanded[value],) = outputs = self.outputs(name, [value.type])
            self.assembler.add(name, value.op_type, Mapped("Expand", [value.small, sizes]), outputs)
        return self.expanded[value]

    def broadcast(self, operation: Operation, operands: list[int | _Broadcast], scope: _Scope) -> int | _Broadcast:
        (result,), op_type = operation.result_types, operation.name.rpartition(".")[2]
        data, places = self.whole(operands[0]), operation.numbers("dims", "broadcast_dimensions")
        sizes = self.whole(operands[1]) if len(operands) > 1 else None
        rank, own = len(result.shape or ()), dict(zip(places, self.assembler.shape(data), strict=True))
        shape = tuple(own.get(axis, 1) for axis in range(rank))
        is_trailing = places == list(range(rank - len(places), rank))
        if (len(places) < rank and (shape == result.shape or not is_trailing)) or places != sorted(places):
            name, new_axes = self.name_for(op_type), [axis for axis in range(rank) if axis not in own]
            spread = self.assembler.tensor(f"{name}:0", result.dtype, shape)
            found = Mapped("Unsqueeze", [data, self.assembler.constant(new_axes)])
            if places != sorted(places):
                found = Mapped("Transpose", [data], is_declared=True)
            self.assembler.add(name, op_type, found, [spread], scope.module)
            data = spread
        return data if shape == result.shape else _Broadcast(data, result, op_type, sizes)

    def inline(self, function: Region, operands: list[int | _Broadcast], module: str | None) -> list[int | _Broadcast]:
        """With symbolic shapes, `main` only measures its inputs, and the function that it calls has their names."""
        for argument, operand in zip(function.arguments, operands, strict=True):
            if argument.dimension and operand in self.measured:
                tensor_id, axis = self.measured[operand]
                shape = list(self.assembler.shape(tensor_id))
                shape[axis] = shape[axis] or argument.dimension
                self.graph.tensors[tensor_id].metadata = {"axes": shape}
            elif argument.label and self.depth == 1 and self.measured and operand in self.graph.inputs:
                self.graph.tensors[self.whole(operand)].name = argument.label
        return self.run(function, _Scope(dict(zip((each.value for each in function.arguments), operands)), module))

    def constant(self, operation: Operation) -> int:
        if id(operation) not in self.constants:
            ((dtype, shape),) = operation.result_types
            tensor_id = self.assembler.tensor(f"constant:{len(self.constants)}", dtype, shape, is_stored=True)
            tensor, sizes = self.graph.tensors[tensor_id], self.assembler.sizes(tensor_id)
            literal = re.search(r"dense<([^>]*+)>", operation.text)
            is_splat = literal is not None and not literal[1].startswith(("[", '"'))
            if literal and is_worth_keeping(dtype, prod(sizes)):
                tensor.value = _value(literal[1], operation.strings, dtype or "", sizes)
            # One number that fills a matrix is a mask or a setting. A vector of them may be an untrained bias.
            if is_splat and len(sizes) > 1:
                tensor.declared_role = "constant"
            self.constants[id(operation)] = tensor_id
        return self.constants[id(operation)]

    def body(self, region: Region, scope: _Scope, formals: list[int]) -> tuple[Body, list[int]]:
        outside = dict(self.expanded)
        with self.assembler.body() as members:
            results = tuple(map(self.whole, self.run(region, scope)))
        self.expanded = outside
        return Body(tuple(formals), results), members

    def choice(self, operation: Operation, index: int, scope: _Scope) -> list[int]:
        """A `case` counts its branches from 0, so of two the second is `then`."""
        op_type, branches = operation.name.rpartition(".")[2], [f"branch_{n}" for n in range(len(operation.regions))]
        if len(branches) == 2:
            branches = ["then_branch", "else_branch"] if op_type == "if" else ["else_branch", "then_branch"]
        bodies = {name: self.body(region, scope.inner(), []) for name, region in zip(branches, operation.regions)}
        outputs = self.outputs(name := self.name_for(op_type), operation.result_types)
        self.assembler.add_owner(name, op_type, Mapped("If" if len(bodies) == 2 else "", [index]), outputs, bodies)
        return outputs

    def loop(self, operation: Operation, scope: _Scope) -> list[int]:
        """What the loop hands on unchanged is read directly, so that the uses of a weight show what it is."""
        (test, step), names, types = operation.regions, operation.operands, operation.result_types
        is_generic = bool(step.arguments)
        state = [self.whole(scope.values[name]) for name in (names if is_generic else names[1::2])]
        formals = {id(r): [each.value for each in r.arguments] if is_generic else names[::2] for r in (test, step)}
        returned = step.operations[-1].operands
        changing = [place for place, (a, b) in enumerate(zip(formals[id(step)], returned, strict=True)) if a != b]
        name, bodies = self.name_for("while"), {}
        for branch, region in (("cond", test), ("body", step)):
            inner, own = scope.inner(), self.outputs(f"{name}/{branch}", [types[place] for place in changing])
            inner.values.update(zip(formals[id(region)], state, strict=True))
            inner.values.update(zip((formals[id(region)][place] for place in changing), own))
            body, members = self.body(region, inner, own)
            kept = tuple(body.outputs[place] for place in changing) if region is step else body.outputs
            bodies[branch] = body._replace(outputs=kept), members
        outputs = self.outputs(name, [types[place] for place in changing])
        self.assembler.add_owner(name, "while", Mapped("tflite::WHILE", [state[p] for p in changing]), outputs, bodies)
        results = dict(zip(changing, outputs))
        return [results.get(place, tensor_id) for place, tensor_id in enumerate(state)]


def _value(literal: str, strings: list[str], dtype: str, shape: list[int]) -> bytes | None:
    if quoted := re.fullmatch(r'"(\d+)"', literal):
        digits = strings[int(quoted[1])].removeprefix("0x")
        data = b"" if ELIDED in digits else bytes.fromhex(digits)
        return data if len(data) == bytes_for(dtype, prod(shape)) else None
    numbers = [_number(word, dtype) for word in re.findall(r"[^][, ]+", literal)]
    return packed_value(numbers * prod(shape) if len(numbers) == 1 else numbers, dtype, shape)


def _number(word: str, dtype: str) -> float:
    """A float that has no short decimal form, such as an infinity, is given by its bits."""
    if word.startswith("0x"):
        return np.frombuffer(int(word, 16).to_bytes(np.dtype(dtype).itemsize, "little"), dtype).item()
    if word in ("true", "false"):
        return word == "true"
    return float(word) if "float" in dtype else int(word)
