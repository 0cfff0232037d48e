"""Who produces and reads each tensor, a repeatable order, and depth. Building it validates the graph."""

import heapq
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from graphstore.errors import ModelError
from graphstore.ir.dtypes import DTYPES
from graphstore.ir.graph import CONSTANT_NODE, INPUT_NODE, Graph
from graphstore.limits import MAX_DIMENSION, MAX_NESTING, MAX_NODES, MAX_RANK, check_limit

# The top level is (None, None); a body is (its owner, its name).
Scope = tuple[int | None, str | None]
TOP: Scope = (None, None)

_MAX_DEFECTS_SHOWN = 20
_MAX_CYCLE_NODES_SHOWN = 12


@dataclass(slots=True)
class Topology:
    # By tensor id.
    producers: list[int | None]
    # By node id: the tensors in its slots, then those in `implicit_reads`.
    reads: list[tuple[int, ...]]
    # An owner reads what its bodies capture and return; a body node reads the arguments behind its inputs.
    implicit_reads: dict[int, tuple[int, ...]]
    # The outer tensor behind each input of a body.
    arguments: dict[int, int]
    scopes: dict[Scope, list[int]]
    # Every node, a body just before its owner.
    order: list[int]
    depths: Sequence[int]


def topology_of(graph: Graph) -> Topology:
    """Raises ModelError with every defect of an invalid graph."""
    check_bounds(graph)
    # One object for each id, however many lists hold it.
    node_ids = list(range(len(graph.nodes)))
    producers, defects = find_producers(graph, node_ids)
    arguments = _arguments(graph)
    implicit = _implicit_reads(graph, producers, arguments)
    reads: list[tuple[int, ...]] = [
        tuple(t for t in node.inputs if t is not None) if None in node.inputs else node.inputs  # type: ignore[misc]
        for node in graph.nodes
    ]
    for node_id, extra in implicit.items():
        reads[node_id] += extra

    scopes: dict[Scope, list[int]] = defaultdict(list, {TOP: []})
    for node_id, node in zip(node_ids, graph.nodes):
        scopes[node.parent, node.branch].append(node_id)

    order = _flatten(graph, scopes)
    depths = _depths(order, reads, producers)
    if depths is None:
        for scope, members in scopes.items():
            scopes[scope], stuck = _sort(members, reads, producers)
            defects += cycle_defects(graph, stuck)
        order = _flatten(graph, scopes)
        depths = _depths(order, reads, producers)
    if defects:
        raise invalid_graph(defects)
    if depths is None or len(order) != len(graph.nodes):
        raise ModelError("not a valid graph: a node reads from, or belongs to, a body that does not hold it")
    if order and graph.nodes[0].kernel is not None:
        kernels = [-1 if node.kernel is None else node.kernel for node in graph.nodes]
        for members in scopes.values():
            members.sort(key=kernels.__getitem__)
        order = _flatten(graph, scopes)
        if any(node.kernel is None for node in graph.nodes) or _depths(order, reads, producers) is None:
            raise invalid_graph(["its kernels do not hold every node in an order that can run"])
    return Topology(producers, reads, implicit, arguments, scopes, order, depths)


def _arguments(graph: Graph) -> dict[int, int]:
    # Matched from the end, because Scan's first opset has a leading input that its body lacks.
    return {
        formal: actual
        for node in graph.nodes
        if node.bodies
        for body in node.bodies.values()
        for formal, actual in zip(reversed(body.inputs), reversed(node.inputs))
        if actual is not None
    }


def _implicit_reads(graph: Graph, producers: list[int | None], arguments: dict[int, int]) -> dict[int, tuple[int, ...]]:
    nodes = graph.nodes
    owners = {node_id: node.bodies for node_id, node in enumerate(nodes) if node.bodies}
    if not owners:
        return {}
    declared_by = {t: owner for owner, bodies in owners.items() for b in bodies.values() for t in b.inputs}
    extra: dict[int, dict[int, None]] = defaultdict(dict)

    def capture(tensor: int, owner: int | None) -> None:
        producer = producers[tensor]
        home = declared_by.get(tensor) if producer is None else nodes[producer].parent
        while owner is not None and owner != home:
            extra[owner][tensor] = None
            owner = nodes[owner].parent

    for owner, bodies in owners.items():
        for tensor in (t for body in bodies.values() for t in body.outputs):
            extra[owner][tensor] = None
            capture(tensor, owner)
    for node_id, node in enumerate(nodes):
        if node.parent is None:
            continue
        for tensor in (t for t in node.inputs if t is not None):
            capture(tensor, node.parent)
            while tensor in arguments and arguments[tensor] not in extra[node_id]:
                tensor = arguments[tensor]
                extra[node_id][tensor] = None
    return {node_id: tuple(t for t in tensors if t not in nodes[node_id].inputs) for node_id, tensors in extra.items()}


def _flatten(graph: Graph, scopes: dict[Scope, list[int]], scope: Scope = TOP) -> list[int]:
    if len(scopes) == 1:
        return scopes.get(scope, [])
    order: list[int] = []
    for node_id in scopes.get(scope, ()):
        for branch in graph.nodes[node_id].bodies or ():
            order += _flatten(graph, scopes, (node_id, branch))  # as deep as the nesting limit at most
        order.append(node_id)
    return order


def _depths(order: list[int], reads: list[tuple[int, ...]], producers: list[int | None]) -> Sequence[int] | None:
    """None if `order` puts a node before one that it reads from."""
    depths = array("i", [-1]) * len(reads)
    for node_id in order:
        depth = 0
        for tensor in reads[node_id]:
            producer = producers[tensor]
            if producer is not None:
                before = depths[producer]
                if before < 0:
                    return None
                if before >= depth:
                    depth = before + 1
        depths[node_id] = depth
    return depths


def _sort(
    members: list[int], reads: list[tuple[int, ...]], producers: list[int | None]
) -> tuple[list[int], dict[int, set[int]]]:
    """Kahn's order, ties to the file's order; also the nodes that a cycle holds up, and what each awaits."""
    inside = set(members)
    waiting = {n: {p for t in reads[n] if (p := producers[t]) is not None and p in inside} for n in members}
    followers = defaultdict(list)
    for node_id, before in waiting.items():
        for producer in before:
            followers[producer].append(node_id)
    ready = [node_id for node_id in members if not waiting[node_id]]
    order = []
    while ready:
        node_id = heapq.heappop(ready)
        order.append(node_id)
        for follower in followers[node_id]:
            waiting[follower].remove(node_id)
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return order, {node_id: before for node_id, before in waiting.items() if before}


def invalid_graph(defects: list[str]) -> ModelError:
    shown = defects[:_MAX_DEFECTS_SHOWN]
    if len(defects) > len(shown):
        shown.append(f"and {len(defects) - len(shown):,} more")
    return ModelError(f"not a valid graph: {'; '.join(shown)}. Repair it or export it again")


def check_bounds(graph: Graph) -> None:
    """Refuses what is past a limit or points outside the graph, so that later steps need not check."""
    nodes, tensors = graph.nodes, graph.tensors
    check_limit(len(nodes), MAX_NODES, "nodes")
    for shape, tensor in {tensor.declared_shape: tensor for tensor in tensors}.items():
        check_limit(len(shape or ()), MAX_RANK, f"axes in tensor {tensor.name!r}")
        if any(isinstance(dim, int) and not 0 <= dim <= MAX_DIMENSION for dim in shape or ()):
            raise ModelError(f"tensor {tensor.name!r} has a size that is negative or past 2^63")
    for dtype in {tensor.dtype for tensor in tensors}.difference(DTYPES, [None]):
        raise ModelError(f"unknown dtype {dtype!r}")

    bodies = [body for node in nodes if node.bodies for body in node.bodies.values()]
    slots = [n.inputs for n in nodes], [n.outputs for n in nodes], *bodies, [graph.inputs, graph.outputs]
    used = [t for part in slots for ids in part for t in ids if t is not None]
    for tensor_id in (min(used), max(used)) if used else ():
        if not 0 <= tensor_id < len(tensors):
            raise invalid_graph([f"there is no tensor with id {tensor_id}"])

    for parent in {node.parent for node in nodes}:
        nesting = 0
        while parent is not None:
            if not 0 <= parent < len(nodes):
                raise invalid_graph([f"there is no node with id {parent}"])
            nesting += 1
            check_limit(nesting, MAX_NESTING, "levels of nested subgraphs")
            parent = nodes[parent].parent


def find_producers(graph: Graph, node_ids: Sequence[int] = ()) -> tuple[list[int | None], list[str]]:
    """Each tensor's producer, and a defect for each tensor that has two, or is used and has none."""
    nodes, tensors = graph.nodes, graph.tensors
    bodies = [body for node in nodes if node.bodies for body in node.bodies.values()]
    given = {tensor_id for tensor_id, tensor in enumerate(tensors) if tensor.is_stored}
    given.update(graph.inputs, *(body.inputs for body in bodies))

    producers: list[int | None] = [None] * len(tensors)
    defects = []
    for node_id, node in zip(node_ids or range(len(nodes)), nodes):
        for tensor_id in node.outputs:
            if tensor_id is None:
                continue
            earlier = producers[tensor_id]
            if earlier is not None:
                name = tensors[tensor_id].name
                defects.append(f"tensor {name!r} has two producers, {nodes[earlier].label} and {node.label}")
            elif tensor_id in given and node.costed_as not in (CONSTANT_NODE, INPUT_NODE):
                defects.append(f"{node.label} writes {tensors[tensor_id].name!r}, which is an input or a weight")
            else:
                producers[tensor_id] = node_id

    dangling = {t for t, producer in enumerate(producers) if producer is None} - given
    if dangling:
        defects += [
            f"{node.label} reads {tensors[t].name!r}, which nothing produces"
            for node in nodes
            for t in dict.fromkeys(node.inputs)
            if t is not None and t in dangling
        ]
        results = chain(graph.outputs, *(body.outputs for body in bodies))
        defects += [f"nothing produces the output {tensors[t].name!r}" for t in results if t in dangling]
    return producers, defects


def cycle_defects(graph: Graph, stuck: dict[int, set[int]]) -> list[str]:
    """`stuck` maps each node that cannot be ordered to those it waits for; walking back must meet a cycle."""
    defects = []
    seen: set[int] = set()
    for node_id in stuck:
        path = []
        while node_id not in seen:
            seen.add(node_id)
            path.append(node_id)
            node_id = min(stuck[node_id])
        if node_id in path:
            cycle = [node_id, *reversed(path[path.index(node_id) :])]
            names = [repr(graph.nodes[member].name) for member in cycle]
            if len(names) > _MAX_CYCLE_NODES_SHOWN:
                names[_MAX_CYCLE_NODES_SHOWN - 1 : -1] = [f"... ({len(cycle) - 1:,} nodes in all)"]
            defects.append(f"a cycle runs through {' -> '.join(names)}")
    return defects
