"""Shapes through `If`, `Loop`, `Scan` and their kin, and how often each node of a body runs."""

import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphstore.analysis.bind import Binder
from graphstore.analysis.findings import Findings
from graphstore.analysis.open_sizes import OpenSizes
from graphstore.analysis.results import Cause, Runs
from graphstore.ir.graph import Graph
from graphstore.ir.spec import UNKNOWN, Spec, common_spec, sequence_of, spec_of, spec_with_value
from graphstore.ir.topology import Topology
from graphstore.limits import MAX_LOOP_STEPS, MAX_RANK
from graphstore.ops.evaluation import estimate
from graphstore.ops.registry import Op, UnknownError
from graphstore.ops.training import REPEAT_NODE

_TRUE = spec_with_value(np.array(True))
_ANY_ITERATION = spec_of("int64", ())


class BodyWalk(Findings, ABC):
    """A walk that can enter a node's bodies."""

    def __init__(self, graph: Graph, topology: Topology, binder: Binder) -> None:
        super().__init__(graph, topology, binder)
        self.open_sizes = OpenSizes(self)
        self.body_steps = 0

    @abstractmethod
    def run_body(self, node_id: int, branch: str, arguments: Sequence[Spec], cause: Cause) -> tuple[list[Spec], Runs]:
        """One pass through a body. `cause` is for an argument that the loop itself leaves unknown."""


class Outcome(NamedTuple):
    results: Sequence[Spec]
    runs: Runs
    # For any result that is left unsized.
    cause: Cause


def infer_bodies(walk: BodyWalk, node_id: int, op: Op) -> Outcome:
    # Even a loop that is not followed takes a few passes, and nesting multiplies them.
    if walk.body_steps > 2 * MAX_LOOP_STEPS + 16 * len(walk.ops):
        label = walk.graph.nodes[node_id].label
        return _opaque(walk, node_id, op, Cause(f"the loops up to {label} take too many steps to follow"))
    try:
        return _HANDLERS.get(op.costed_as, _opaque)(walk, node_id, op)
    except (UnknownError, LookupError, TypeError, ValueError):  # the bodies do not match the node
        return _opaque(walk, node_id, op)


def _opaque(walk: BodyWalk, node_id: int, op: Op, cause: Cause | None = None) -> Outcome:
    node = walk.graph.nodes[node_id]
    cause = cause or walk.cause_among(node.inputs) or Cause(f"how often {node.label} runs its body is not known")
    runs: Runs = {}
    for branch in node.bodies or ():
        runs |= _repeated(walk.run_body(node_id, branch, [], cause)[1], cause.text)
    return Outcome([], runs, cause)


def _repeated(runs: Runs, times: int | str) -> Runs:
    """`times` is a count, or the reason why there is none."""
    if times == 0:
        return {node_id: {} for node_id in runs}
    if isinstance(times, str):
        return {node_id: counts and times for node_id, counts in runs.items()}
    return {
        node_id: counts if isinstance(counts, str) else {op: count * times for op, count in counts.items()}
        for node_id, counts in runs.items()
    }


def _add(total: Runs, runs: Runs) -> None:
    for node_id, counts in runs.items():
        so_far = total.setdefault(node_id, Counter())
        if isinstance(counts, str):
            total[node_id] = counts
        elif isinstance(so_far, Counter):
            so_far.update(counts)


def _scalar(spec: Spec | None) -> int | None:
    value = spec.known_value if spec else None
    return int(value.item()) if value is not None and value.size == 1 else None


def _stacked(spec: Spec, count: int | None, axis: int = 0) -> Spec:
    if spec.shape is None or len(spec.shape) >= MAX_RANK:
        return spec_of(spec.dtype, None)
    shape = list(spec.shape)
    shape.insert(range(len(shape) + 1)[axis], count)
    return spec_of(spec.dtype, tuple(shape))


def _branch(walk: BodyWalk, node_id: int, op: Op) -> Outcome:
    node = walk.graph.nodes[node_id]
    name = walk.open_sizes.name(node_id, "branch")
    condition = _scalar(op.inputs[0])
    condition = walk.binder.open_size(name) if condition is None else condition
    flags = walk.open_sizes.advice(node.inputs, f"{walk.binder.flag(name, '1')} for then, or 0 for else")
    upstream = walk.cause_among(node.inputs)
    cause = upstream or Cause(
        f"the branches of {node.label} give different shapes, and the data picks one: pass {flags}"
    )
    (then, then_runs), (otherwise, else_runs) = (
        walk.run_body(node_id, branch, [], cause) for branch in ("then_branch", "else_branch")
    )
    if condition is None and (then_fails := _fails(walk, then_runs)) != _fails(walk, else_runs):
        condition = int(not then_fails)
        walk.assumed[node_id] = f"Of {node.label}, the one branch that can run at these sizes is counted: pass {flags}."
    if condition is None:
        walk.undecided.add(node_id)
        if _work(then_runs) != _work(else_runs):
            why = upstream.text if upstream else f"the data picks one: pass {flags}"
            walk.assumed[node_id] = f"The costlier branch of {node.label} is counted, since {why}."
        return Outcome(list(map(common_spec, then, otherwise)), then_runs | else_runs, cause)
    runs = _repeated(then_runs, int(bool(condition))) | _repeated(else_runs, int(not condition))
    return Outcome(then if condition else otherwise, runs, cause)


def _fails(walk: BodyWalk, runs: Runs) -> bool:
    return any(runs.get(node_id) for node_id in walk.failures)


def _work(runs: Runs) -> Counter[object]:
    """A branch's totals, to tell whether the choice of branch matters."""
    work: Counter[object] = Counter()
    for node_id, counts in runs.items():
        if isinstance(counts, str):
            work[node_id] = 1
            continue
        for op, times in counts.items():
            for name in ("macs", "flops", "bytes_read", "bytes_written"):
                work[name] += times * (getattr(estimate(op), name) or 0)
    return work


def _loop(walk: BodyWalk, node_id: int, op: Op) -> Outcome:
    """One pass stands for all if every trip is alike. Otherwise the trips are followed one by one."""
    node = walk.graph.nodes[node_id]
    name = walk.open_sizes.name(node_id, "trips")
    if (given := walk.binder.open_size(name)) is not None:
        op = replace(op, inputs=(spec_with_value(np.array(given, np.int64)), None, *op.inputs[2:]))
    limit = _scalar(op.inputs[0])
    going = _scalar(op.inputs[1]) if op.has_input(1) else 1
    carried = [spec or UNKNOWN for spec in op.inputs[2:]]
    varying = Cause(f"a shape changes from trip to trip of {node.label}")
    before = set(walk.undecided), dict(walk.failures), dict(walk.assumed)

    def restart() -> None:
        walk.undecided, walk.failures, walk.assumed = set(before[0]), dict(before[1]), dict(before[2])

    def any_trip(state: Sequence[Spec]) -> tuple[list[Spec], Runs]:
        restart()
        return walk.run_body(node_id, "body", [_ANY_ITERATION, _TRUE, *state], varying)

    state = [spec.without_value() for spec in carried]
    results, runs = any_trip(state)
    trips = None
    if going == 0 or (limit is not None and limit <= 0):
        trips = 0
    elif going and (not op.has_input(1) or _scalar(results[0])):
        trips = limit
    steady = all(map(_same_size, state, results[1:]))
    settled = steady and walk.undecided == before[0] and all(map(_is_sized, runs.values()))
    if trips != 0 and not (trips and settled) and going and (limit is not None or not op.has_input(0)):
        restart()
        if followed := _follow_trips(walk, node_id, op, limit, varying):
            return followed
        results, runs = any_trip(state)
    while trips != 0 and not all(map(_same_size, state, widened := list(map(common_spec, state, results[1:])))):
        state = widened
        results, runs = any_trip(state)

    flags = walk.open_sizes.advice(node.inputs[:2], walk.binder.flag(name, "N"))
    cause = walk.cause_among(node.inputs[:2]) or Cause(
        f"the trip count of {node.label} depends on the data: pass {flags}"
    )
    scans = [_stacked(spec, trips) for spec in results[1 + len(carried) :]]
    runs = _repeated(runs, cause.text if trips is None else trips)
    return Outcome([*(carried if trips == 0 else state), *scans], runs, cause if trips is None else varying)


def _repeat(walk: BodyWalk, node_id: int, op: Op) -> Outcome:
    """Its results are those of the last trip."""
    cause = Cause(f"{walk.graph.nodes[node_id].label} has a body of unknown size")
    results, runs = walk.run_body(node_id, "body", [], cause)
    return Outcome(results, _repeated(runs, max(operator.index(op.attribute("trips")), 0)), cause)


def _same_size(first: Spec, second: Spec) -> bool:
    return (first.shape, first.elements) == (second.shape, second.elements)


def _is_sized(counts: dict[Op, int] | str) -> bool:
    return not isinstance(counts, str) and all(s.elements is not None for op in counts for s in op.outputs if s)


def _follow_trips(walk: BodyWalk, node_id: int, op: Op, limit: int | None, cause: Cause) -> Outcome | None:
    """None if the condition comes to depend on the data, or the steps run out."""
    state = [spec or UNKNOWN for spec in op.inputs[2:]]
    total: Runs = {}
    scans: list[Spec] = []
    trips, largest, largest_arguments = 0, -1, []
    going: int | None = 1
    while going and trips != limit:
        if walk.body_steps > MAX_LOOP_STEPS:
            return None
        arguments = [spec_with_value(np.array(trips, np.int64)), _TRUE, *state]
        results, runs = walk.run_body(node_id, "body", arguments, cause)
        _add(total, runs)
        written = sum(spec.bytes or 0 for member in runs for spec in walk.ops[member].outputs if spec)
        if written > largest:
            largest, largest_arguments = written, arguments
        going = _scalar(results[0]) if op.has_input(1) else 1
        state, rows = results[1 : 1 + len(state)], results[1 + len(state) :]
        scans = list(map(common_spec, scans or rows, rows))
        trips += 1
    if going is None and trips != limit:
        return None
    # The body's tensors are left as on its largest trip, which is the one that memory must hold.
    walk.run_body(node_id, "body", largest_arguments, cause)
    return Outcome([*state, *(_stacked(spec, trips) for spec in scans)], total, cause)


def _while(walk: BodyWalk, node_id: int, op: Op) -> Outcome:
    """A loop whose condition is a body of its own, which runs once more than the other."""
    node, name = walk.graph.nodes[node_id], walk.open_sizes.name(node_id, "trips")
    (test,) = (node.bodies or {}).keys() - {"body"}
    given = walk.binder.open_size(name)
    flag = walk.binder.flag(name, "N")
    cause = walk.cause_among(node.inputs) or Cause(f"the trip count of {node.label} depends on the data: pass {flag}")
    state = [spec or UNKNOWN for spec in op.inputs]
    total: Runs = {}
    trips, largest, largest_state = 0, -1, state
    while walk.body_steps <= MAX_LOOP_STEPS:
        verdict, runs = walk.run_body(node_id, test, state, cause)
        _add(total, runs)
        if (going := _scalar(verdict[0]) if given is None else trips < given) is None:
            break
        if not going:
            # The body's tensors are left as on its largest trip, which is the one that memory must hold.
            return Outcome(state, _repeated(walk.run_body(node_id, "body", largest_state, cause)[1], 0) | total, cause)
        if (size := sum(spec.bytes or 0 for spec in state)) > largest:
            largest, largest_state = size, state
        state, runs = walk.run_body(node_id, "body", state, cause)
        _add(total, runs)
        trips += 1
    state = [spec.without_value() for spec in state]
    while True:
        results, runs = walk.run_body(node_id, "body", state, cause)
        if all(map(_same_size, state, widened := list(map(common_spec, state, results)))):
            break
        state = widened
    return Outcome(state, _repeated(runs | walk.run_body(node_id, test, state, cause)[1], cause.text), cause)


def _scan(walk: BodyWalk, node_id: int, op: Op) -> Outcome:
    node = walk.graph.nodes[node_id]
    # Opset 8 takes sequence lengths first, and scans each row of a leading batch axis.
    batched = node.opset == 8
    first, count = int(batched), op.attribute("num_scan_inputs")
    shapes = [list(op.input(slot).axes) for slot in range(first, len(op.inputs))]
    batch = [shape.pop(0) for shape in shapes][0] if batched else 1
    axes = op.attribute("scan_input_axes", [0] * min(count, len(shapes)))
    trips = [shape.pop(axis) for shape, axis in zip(shapes[-count:], axes)][0]
    arguments = [spec_of(op.input(first + i).dtype, tuple(shape)) for i, shape in enumerate(shapes)]

    cause = walk.cause_among(node.inputs) or Cause(f"the trip count of {node.label} depends on the data")
    results, runs = walk.run_body(node_id, "body", arguments, cause)
    states, rows = results[: len(shapes) - count], results[len(shapes) - count :]
    out_axes = op.attribute("scan_output_axes", [0] * len(rows))
    results = [s.without_value() for s in states] + [_stacked(s, trips, a) for s, a in zip(rows, out_axes)]
    known = trips is not None and batch is not None and not (batched and op.has_input(0))
    runs = _repeated(runs, (trips or 0) * (batch or 0) if known else cause.text)
    return Outcome([_stacked(spec, batch) for spec in results] if batched else results, runs, cause)


def _sequence_map(walk: BodyWalk, node_id: int, op: Op) -> Outcome:
    inputs = [spec or UNKNOWN for spec in op.inputs]
    if not inputs[0].items:
        raise UnknownError
    cause = Cause(f"a member of the sequence of {walk.graph.nodes[node_id].label} has no known shape")
    total: Runs = {}
    rows = []
    for position in range(len(inputs[0].items)):
        arguments = [spec if spec.items is None else spec.items[position] for spec in inputs]
        results, runs = walk.run_body(node_id, "body", arguments, cause)
        _add(total, runs)
        rows.append(results)
    return Outcome([sequence_of(column[0].dtype, column) for column in zip(*rows)], total, cause)


def _flex_attention(walk: BodyWalk, node_id: int, op: Op) -> Outcome:
    node = walk.graph.nodes[node_id]
    rows = op.input(0).axes[:3]
    cause = walk.cause_among(node.inputs) or Cause(f"the scores of {node.label} have no known shape")
    runs: Runs = {}
    for branch, body in (node.bodies or {}).items():
        scores = spec_of(walk.graph.tensors[body.inputs[0]].dtype, (*rows, op.input(1).axes[2]))
        runs |= walk.run_body(node_id, branch, [scores], cause)[1]
    return Outcome([spec_of(op.input(0).dtype, (*rows, op.input(2).axes[3]))], runs, cause)


_HANDLERS: dict[str, Callable[[BodyWalk, int, Op], Outcome]] = {
    "If": _branch,
    REPEAT_NODE: _repeat,
    "Loop": _loop,
    "tflite::WHILE": _while,
    "graphstore::While": _while,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
    "ai.onnx.preview::FlexAttention": _flex_attention,
}
