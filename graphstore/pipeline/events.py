"""Which node each event of a profile is, and whether a run was at the sizes that the model is costed at."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Connection

from graphstore.db.catalog import fetch_dicts
from graphstore.formats.ort_profile import LAYOUT_OPS, Event
from graphstore.fusions import kind_of, steps_of
from graphstore.ir.dims import shape_text
from graphstore.ops.registry import traits_of

# What the optimiser adds to the name of a node, or of its output, when it rewrites that node.
_REWRITTEN = re.compile(r"^fused |(/\w+Fusion/*|_nchwc|_token_\d+)+$")
_NODES = """
SELECT node_id, n.name, op_type, t.name AS output_name, t.shape AS output_shape, parent_node_id AS parent, branch,
       is_constant, executions, src_node_id AS source, n.metadata->>'function' IS NOT NULL AS is_inlined,
       coalesce(model_inputs, []) AS model_inputs
FROM (FROM nodes WHERE model_id = $1) n
LEFT JOIN (FROM tensors WHERE model_id = $1) t ON t.tensor_id = output_tensor_ids[1]
LEFT JOIN (FROM edges WHERE model_id = $1 AND dst_slot = 0) ON dst_node_id = node_id
LEFT JOIN (
    SELECT dst_node_id AS node_id, list((name, shape)) AS model_inputs
    FROM edges JOIN tensors USING (model_id, tensor_id)
    WHERE model_id = $1 AND is_input AND dst_slot IS NOT NULL AND len(shape) = list_count(shape) GROUP BY ALL
) USING (node_id)
ORDER BY node_id
"""


class ProfiledNode(NamedTuple):
    node_id: int
    name: str
    op_type: str
    output_name: str | None
    output_shape: list[int | None] | None
    parent: int | None
    branch: str | None
    is_constant: bool
    executions: int | None
    # The node that writes its first input.
    source: int | None
    # It stands in the body of a function.
    is_inlined: bool
    # The name and shape of each input of the model that it reads.
    model_inputs: list[tuple[str, list[int]]]


Pair = tuple[Event, ProfiledNode | None]


class _Scope:
    """The nodes of the main graph or of one body, by each thing that an event may call them."""

    def __init__(self, nodes: list[ProfiledNode]) -> None:
        self.nodes = nodes
        self.by_name: dict[str, list[ProfiledNode]] = defaultdict(list)
        self.by_output: dict[str | None, list[ProfiledNode]] = defaultdict(list)
        self.unnamed: dict[int, ProfiledNode] = {}
        has_calls = any(node.is_inlined for node in nodes)
        position = constants = 0
        for node in nodes:
            self.by_name[node.name].append(node)
            self.by_output[node.output_name].append(node)
            # The runtime turns these into weights before it numbers the rest.
            if traits_of(node.op_type).traits.is_source:
                if not node.is_inlined:
                    constants += 1
                continue
            if numbered := re.fullmatch(rf"{re.escape(node.op_type)}_([0-9]{{1,9}})", node.name):
                # A call takes one number and leaves many nodes, so only the name still tells the place in the file.
                self.unnamed[int(numbered[1]) - constants if has_calls else position] = node
            position += 1

    def find(self, event: Event) -> ProfiledNode | None:
        """A name that could mean several nodes matches none."""
        if event.position is not None and (node := self.unnamed.get(event.position)) and node.op_type == event.op_type:
            return node
        plain = _REWRITTEN.sub("", event.name)
        by_output = self.by_output.get(plain) if "_nchwc" in event.name else None
        found = self.by_name.get(event.name) or by_output or self.by_name.get(plain, [])
        if len(found) > 1:
            found = [node for node in found if node.op_type == event.op_type]
        return found[0] if len(found) == 1 else None


class Matcher:
    def __init__(self, connection: Connection, model_id: int) -> None:
        self.nodes = [ProfiledNode(**row) for row in fetch_dicts(connection, _NODES, [model_id])]
        members: dict[int | None, dict[str | None, list[ProfiledNode]]] = defaultdict(lambda: defaultdict(list))
        for node in self.nodes:
            members[node.parent][node.branch].append(node)
        self._bodies = {parent: list(map(_Scope, bodies.values())) for parent, bodies in members.items()}
        # The optimiser moves the taken branch of a constant `If` into the graph around it.
        self._anywhere = _Scope(self.nodes)
        self._anywhere.unnamed.clear()

    def pairs(self, events: list[Event], owner: int | None = None) -> Iterator[Pair]:
        """Each event with its node, those of a body first."""
        scope = self._scope_of(events, owner)
        latest: dict[int | None, Event] = {}
        for event in events:
            node = scope.find(event) if scope else None
            if not node and event.position is None:
                node = self._anywhere.find(event)
            if node and "_nchwc" in event.name:
                node = self._before_epilogue(node, event.op_type)
            if node:
                latest[node.node_id] = event
                # In a trace that was sorted by start, a body's events follow their owner's.
                if (around := latest.get(node.parent)) and event.start_us < around.end_us:
                    around.time_us = max(0, around.time_us - (event.end_us - event.start_us))
            if event.inner:
                yield from self.pairs(event.inner, node.node_id if node else -1)
            yield event, node

    def _scope_of(self, events: list[Event], owner: int | None) -> _Scope | None:
        """The branch that ran. If the events fit two equally well, neither."""
        scopes = self._bodies.get(owner, [])
        if len(scopes) < 2:
            return next(iter(scopes), None)

        def fit(scope: _Scope) -> tuple[int, int, int]:
            found = [(event, node) for event in events if (node := scope.find(event))]
            same_shapes = sum(node.output_shape == list(event.output_shape or ()) for event, node in found)
            return len(found), same_shapes, -sum(not node.is_constant for node in scope.nodes)

        best = max(map(fit, scopes))
        tied = [scope for scope in scopes if fit(scope) == best]
        if len(tied) > 1 and owner is not None and self._is_decided(owner):
            tied = [scope for scope in tied if scope.nodes[0].executions != 0]
        return tied[0] if len(tied) == 1 else None

    def _is_decided(self, owner: int) -> bool:
        """Whether its condition follows from constants and shapes alone."""
        source = self.nodes[owner].source
        while source is not None:
            node = self.nodes[source]
            if node.is_constant or traits_of(node.op_type).traits.reads_only_shape:
                return True
            source = node.source
        return False

    def _before_epilogue(self, node: ProfiledNode, op_type: str) -> ProfiledNode:
        """A blocked convolution is named for its output, which may be that of the activation fused after it."""
        earlier = node
        while earlier.op_type != op_type and _is_epilogue(earlier.op_type) and earlier.source is not None:
            earlier = self.nodes[earlier.source]
        return earlier if earlier.op_type == op_type else node

    def other_size(self, run: list[Pair]) -> str | None:
        """The first sign that the run was at other sizes."""
        # Where the optimiser moved a transpose, the nodes that it passed see their axes in another order.
        ran = {node.node_id for _, node in run if node}
        keeps_layout = not any(event.op_type in LAYOUT_OPS for event, node in run if not node) and all(
            node.node_id in ran for node in self.nodes if node.op_type in LAYOUT_OPS and not node.is_constant
        )
        for event, node in run:
            # Only nodes that ran as themselves tell.
            if not node or node.parent is not None or event.op_type not in (node.op_type, f"Fused{node.op_type}"):
                continue
            stored, seen = tuple(node.output_shape or ()), event.output_shape
            is_comparable = stored and seen and None not in stored and not _REWRITTEN.search(event.name)
            if is_comparable and (stored != seen if keeps_layout else Counter(stored) != Counter(seen)):
                return f"node {node.name!r} gave {shape_text(seen)}, not {shape_text(stored)}"
        # Whatever the optimiser did, an input arrives as it was given: at a node that reads it, or at a new one.
        arrived = {shape for event, node in run if not node or node.model_inputs for shape in event.input_shapes}
        for name, shape in (given for node in self.nodes for given in node.model_inputs):
            if tuple(shape) not in arrived and (
                other := next((s for s in arrived if sorted(s) == sorted(shape)), None)
            ):
                return f"input {name!r} was {shape_text(other)}, not {shape_text(tuple(shape))}"
        return None


def _is_epilogue(op_type: str) -> bool:
    rule = traits_of(op_type)
    return kind_of(rule.op, rule.family) in steps_of("convolution epilogue")[1]
