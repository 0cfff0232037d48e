"""A fingerprint of a graph's structure: blind to names, node order, weight values and bound sizes."""

from functools import lru_cache
from hashlib import blake2b
from itertools import chain

import numpy as np

from graphstore.analysis.results import Analysis
from graphstore.ir.dims import Dim
from graphstore.ir.graph import Attributes

_DIGEST_BYTES = 16


def _hash(data: bytes | bytearray) -> bytes:
    return blake2b(data, digest_size=_DIGEST_BYTES).digest()


@lru_cache(maxsize=16_384)
def _of_operator(costed_as: str, attributes: Attributes | None, branch: str | None) -> bytes:
    return _hash(repr((costed_as, attributes and attributes.text, branch)).encode())


@lru_cache(maxsize=16_384)
def _of_tensor(dtype: str | None, shape: tuple[Dim, ...] | None, value: bytes | None, uses: int) -> bytes:
    sizes = shape and [dim if isinstance(dim, int) else None for dim in shape]
    return _hash(repr((dtype, sizes, value, uses)).encode())


@lru_cache(maxsize=16_384)
def _of_source(costed_as: str, branch: str | None, held: bytes) -> bytes:
    return _hash(_of_operator(costed_as, None, branch) + held)


def structure_digest(analysis: Analysis) -> str:
    """Each node is hashed from its operator and its inputs' hashes."""
    graph, topology, roles = analysis.graph, analysis.topology, analysis.costs.roles
    nodes, tensors, rules = graph.nodes, graph.tensors, analysis.structure.rules
    # The number of uses tells a tied weight from two of the same shape.
    uses = analysis.structure.read_counts.data

    def declared(tensor_id: int) -> bytes:
        tensor = tensors[tensor_id]
        value = tensor.value if roles[tensor_id] in ("constant", "table") else None
        return _of_tensor(tensor.dtype, tensor.declared_shape, value, uses[tensor_id])

    hashes = [b"argument"] * len(tensors)
    for tensor_id in analysis.structure.stored:
        if topology.producers[tensor_id] is None:
            hashes[tensor_id] = declared(tensor_id)
    for position, tensor_id in enumerate(graph.inputs):
        hashes[tensor_id] = declared(tensor_id) + b"input %d" % position

    # A hash is dropped after its last use, since there may be millions.
    uses_left = analysis.structure.read_counts.copy().data
    for tensor_id in chain(graph.outputs, *(body.outputs for n in nodes if n.bodies for body in n.bodies.values())):
        uses_left[tensor_id] += 1
    node_hashes = bytearray()
    # Copying a hasher is quicker than making one.
    new_hasher = blake2b(digest_size=_DIGEST_BYTES).copy
    for node_id in topology.order:
        node = nodes[node_id]
        only = node.outputs[0] if len(node.outputs) == 1 else None
        # The attributes of a source node hold only its name or its data.
        is_source = rules[node_id].traits.is_source
        if is_source and only is not None and not node.inputs and not node.bodies:
            node_hash = _of_source(node.costed_as, node.branch, declared(only))
        else:
            hasher = new_hasher()
            hasher.update(_of_operator(node.costed_as, None if is_source else node.attributes, node.branch))
            for operand in node.inputs:
                if operand is None:
                    hasher.update(b"skipped")
                    continue
                hasher.update(hashes[operand])
                uses_left[operand] -= 1
                if not uses_left[operand]:
                    hashes[operand] = b""
            if is_source or node.opset is None:
                hasher.update(b"".join([declared(t) for t in node.outputs if t is not None]))
            if node.bodies:
                hasher.update(b"".join([hashes[t] for _, body in sorted(node.bodies.items()) for t in body.outputs]))
            node_hash = hasher.digest()
        node_hashes += node_hash
        if only is not None:
            hashes[only] = node_hash
            continue
        for slot, output in enumerate(node.outputs):
            if output is not None:
                hashes[output] = node_hash + b"%d" % slot if slot else node_hash
    np.frombuffer(node_hashes, f"S{_DIGEST_BYTES}").sort()
    node_hashes += b"".join([hashes[t] for t in graph.outputs])
    return _hash(node_hashes).hex()
