"""Builds a graph for a format that states every tensor's type, and whose operators map onto ours."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np

from graphstore.analysis.declarations import stored_spec
from graphstore.errors import ModelError
from graphstore.ir.dims import Dim
from graphstore.ir.dtypes import NUMPY_DTYPES, bytes_for
from graphstore.ir.graph import Body, Graph, Node, Tensor, attributes_of, qualified
from graphstore.ir.spec import Spec, spec_of
from graphstore.limits import MAX_DIMENSION, MAX_NESTING, MAX_NODES, MAX_RANK, check_limit
from graphstore.ops.evaluation import infer_node
from graphstore.ops.registry import RULES

# ONNX's operators are taken with the operands and attributes that they have in this opset.
OPSET = 23
Slots = Sequence[int | None]


class DamagedError(Exception):
    """The file breaks its own format. The text says how."""


class Mapped(NamedTuple):
    """An operator of the source as one of ours."""

    costed_as: str
    inputs: Slots
    attributes: Mapping[str, Any] = {}
    # Its shapes cannot be worked out from these operands, so the file's hold.
    is_declared: bool = False


def pairs(table: str, prefix: str = "") -> dict[str, str]:
    """From words such as `ReLU=Relu`, or `Abs` for a name that stays."""
    return {name: prefix + (ours or name) for name, _, ours in (word.partition("=") for word in table.split())}


def mask_of(flags: Sequence[Any]) -> int:
    return sum(1 << place for place, flag in enumerate(flags[: 2 * MAX_RANK]) if flag)


@contextmanager
def refusing_damage(form: str) -> Iterator[None]:
    """An operand, attribute or number that is missing or makes no sense shows as one of these errors."""
    try:
        yield
    except DamagedError as error:
        raise ModelError(f"a damaged or truncated {form}: {error}. Export it again") from None
    except (LookupError, ValueError, ArithmeticError) as error:
        raise ModelError(f"a damaged {form}: a part is missing or makes no sense ({error!r:.100})") from None


class Assembler:
    def __init__(self, graph: Graph, domain: str) -> None:
        self.graph, self.domain = graph, domain
        self._constants: dict[tuple[Any, ...], int] = {}
        # The ids of the nodes of each open body, the innermost last.
        self._members: list[list[int]] = [[]]

    def tensor(self, name: str, dtype: str | None, shape: Sequence[Dim] | None, **fields: Any) -> int:
        check_limit(len(shape or ()), MAX_RANK, "axes in a tensor")
        check_limit(len(self.graph.tensors), 4 * MAX_NODES, "tensors")
        if any(isinstance(size, int) and not 0 <= size <= MAX_DIMENSION for size in shape or ()):
            raise DamagedError(f"the tensor {name!r} has an impossible size")
        return self.graph.add_tensor(Tensor(name, dtype, None if shape is None else tuple(shape), **fields))

    def constant(self, values: Any, dtype: str = "int64") -> int:
        """An operand for what the source gives as an attribute, or in another type."""
        array = np.array(values, dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            stated = {"is_stored": True, "declared_role": "constant", "value": array.tobytes()}
            self._constants[key] = self.tensor(f"constant_{len(self._constants)}", dtype, array.shape, **stated)
        return self._constants[key]

    def shape(self, tensor_id: int | None) -> tuple[Dim, ...]:
        shape = None if tensor_id is None else self.graph.tensors[tensor_id].declared_shape
        if shape is None:
            raise LookupError("the shape of an operand")
        return shape

    def sizes(self, tensor_id: int | None) -> list[int]:
        """The shape of a tensor whose sizes must all be fixed."""
        sizes = [size for size in self.shape(tensor_id) if isinstance(size, int)]
        if len(sizes) < len(self.shape(tensor_id)):
            raise LookupError("the sizes of a weight")
        return sizes

    def dtype(self, tensor_id: int | None) -> str | None:
        return None if tensor_id is None else self.graph.tensors[tensor_id].dtype

    def bytes(self, tensor_id: int) -> int:
        spec = self._spec(tensor_id)
        return (spec and spec.bytes) or 0

    def values(self, tensor_id: int | None) -> list[Any] | None:
        """The data of a small constant, flattened."""
        spec = self._spec(tensor_id)
        return None if spec is None or spec.value is None else spec.value.ravel().tolist()

    def integers(self, tensor_id: int | None) -> int | None:
        """A list of axes or sizes in the type and rank that ONNX wants, if it is a constant."""
        values = self.values(tensor_id)
        return tensor_id if values is None else self.constant(values)

    def add(
        self,
        name: str,
        op_type: str,
        mapped: Mapped,
        outputs: Slots,
        module: str | None = None,
        domain: str | None = None,
    ) -> None:
        domain, attributes = self.domain if domain is None else domain, attributes_of(mapped.attributes)
        operator = mapped.costed_as or qualified(domain, op_type)
        node = Node(name, op_type, tuple(mapped.inputs), tuple(outputs), attributes, domain, OPSET, operator, module)
        if mapped.is_declared or (operator in RULES and not self._infers_as_declared(node)):
            node.opset = None
        self._append(node)

    def adapt(self, operator: str, data: int, operand: Sequence[int], shape: Sequence[Dim]) -> int:
        """Adds an ONNX node, such as a Reshape, that gives an operand the form which its operator has in ONNX."""
        name = f"{self.graph.tensors[data].name}/{operator}"
        result = self.tensor(name, self.dtype(data), shape)
        self.add(name, operator, Mapped(operator, [data, self.constant(operand)]), [result], domain="")
        return result

    @contextmanager
    def body(self) -> Iterator[list[int]]:
        """Gives the ids of the nodes that are added inside the block."""
        check_limit(len(self._members), MAX_NESTING, "levels of nested bodies")
        self._members.append([])
        yield self._members[-1]
        self._members.pop()

    def add_owner(
        self, name: str, op_type: str, mapped: Mapped, outputs: Slots, bodies: Mapping[str, tuple[Body, list[int]]]
    ) -> None:
        """Each body comes with its nodes."""
        for branch, (_, members) in bodies.items():
            for member in (self.graph.nodes[node_id] for node_id in members):
                member.parent, member.branch = len(self.graph.nodes), branch
        node = Node(name, op_type, tuple(mapped.inputs), tuple(outputs), domain=self.domain, opset=OPSET)
        node.costed_as = mapped.costed_as or node.costed_as
        node.bodies = {branch: body for branch, (body, _) in bodies.items()}
        self._append(node)

    def _append(self, node: Node) -> None:
        check_limit(len(self.graph.nodes) + 1, MAX_NODES, "nodes")
        self._members[-1].append(self.graph.add_node(node))

    def _spec(self, tensor_id: int | None) -> Spec | None:
        if tensor_id is None:
            return None
        tensor = self.graph.tensors[tensor_id]
        shape = tensor.declared_shape
        sizes = None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)
        return stored_spec(tensor, spec_of(tensor.dtype, sizes))

    def _infers_as_declared(self, node: Node) -> bool:
        """Where the source allows more than our operator does, the file's own types must stand."""
        wanted = tuple(tensor_id is not None for tensor_id in node.outputs)
        found = infer_node(node.costed_as, OPSET, node.attributes, tuple(map(self._spec, node.inputs)), wanted)
        if found.mismatch:
            return False
        for ours, theirs in zip(found.op.outputs, map(self._spec, node.outputs)):
            if ours and theirs and not _agree(ours, theirs):
                return False
            # Only an operand's value, which is folded later, may leave open what the file states.
            if ours and theirs and found.gap and theirs.elements is not None:
                return False
        return True


def _agree(ours: Spec, theirs: Spec) -> bool:
    if ours.dtype and theirs.dtype and ours.dtype != theirs.dtype:
        return False
    if ours.shape is None or theirs.shape is None:
        return True
    sizes = zip(ours.shape, theirs.shape)
    return len(ours.shape) == len(theirs.shape) and all(a == b or a is None or b is None for a, b in sizes)


def packed_value(values: Sequence[Any], dtype: str | None, shape: Sequence[int]) -> bytes | None:
    """`Tensor.value` for numbers that a file lists; None unless they fill the shape and fit the type."""
    if dtype not in NUMPY_DTYPES or len(values) != prod(shape):
        return None
    with np.errstate(all="ignore"):
        data = np.array(values).astype(dtype).tobytes()
    return data if len(data) == bytes_for(dtype, len(values)) else None
