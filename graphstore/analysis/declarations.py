"""The shapes that a file declares, at the bound sizes. They fill in where inference cannot tell."""

from graphstore.ir.dims import size_of
from graphstore.ir.dtypes import NUMPY_DTYPES
from graphstore.ir.graph import Graph, Tensor
from graphstore.ir.spec import UNKNOWN, Shape, Spec, spec_from_bytes, spec_of, with_bytes


def stored_spec(tensor: Tensor, spec: Spec) -> Spec:
    """`spec` is the declared one, to which this adds the tensor's own bytes or value."""
    if tensor.stored_bytes is not None:
        return with_bytes(spec, tensor.stored_bytes)
    if tensor.value is not None and len(tensor.value) == spec.bytes and spec.dtype in NUMPY_DTYPES:
        return spec_from_bytes(spec.dtype, spec.shape, tensor.value)
    return spec


class Declarations:
    def __init__(self, graph: Graph, sizes: dict[str, int], specs: list[Spec]) -> None:
        self._tensors = graph.tensors
        self._sizes = sizes
        self._specs = specs
        self._bound: dict[tuple[object, ...], Spec] = {}

    def spec(self, tensor: Tensor) -> Spec:
        key = (tensor.dtype, tensor.declared_shape)
        spec = self._bound.get(key)
        if spec is None:
            spec = self._bound[key] = spec_of(tensor.dtype, _bind(tensor, self._sizes))
        return spec

    def is_stale(self, tensor_id: int) -> bool:
        """Whether the tensor's declared shape contradicts its inferred one."""
        return not _agree(self.spec(self._tensors[tensor_id]).shape, self._specs[tensor_id].shape)

    def fill(self, tensor: Tensor, inferred: Spec, neighbours: tuple[int, ...]) -> Spec:
        """`neighbours` are the node's inputs, whose inferred sizes say what a declared name stands for."""
        dtype = inferred.dtype or tensor.dtype
        declared = _bind(tensor, self._names_in(neighbours) | self._sizes)
        if inferred.items is not None:
            return inferred
        if declared is None or not _agree(declared, inferred.shape):
            return spec_of(dtype, inferred.shape)
        if inferred.shape is None:
            return spec_of(dtype, declared)
        return spec_of(dtype, tuple(b if a is None else a for a, b in zip(inferred.shape, declared)))

    def _names_in(self, tensor_ids: tuple[int, ...]) -> dict[str, int]:
        return {
            dim: size
            for tensor_id in tensor_ids
            if self._specs[tensor_id] is not UNKNOWN and not self.is_stale(tensor_id)
            for dim, size in zip(self._tensors[tensor_id].declared_shape or (), self._specs[tensor_id].shape or ())
            if isinstance(dim, str) and size is not None
        }


def _bind(tensor: Tensor, sizes: dict[str, int]) -> Shape | None:
    shape = tensor.declared_shape
    return None if shape is None else tuple([size_of(dim, sizes) for dim in shape])


def _agree(first: Shape | None, second: Shape | None) -> bool:
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(a == b or a is None or b is None for a, b in zip(first, second))
