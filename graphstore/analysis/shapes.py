"""Walks a graph in order, giving each tensor its spec and each gap its cause."""

from collections.abc import Sequence
from functools import cache
from itertools import filterfalse

from graphstore.analysis.bind import Binder
from graphstore.analysis.control_flow import BodyWalk, infer_bodies
from graphstore.analysis.declarations import Declarations, stored_spec
from graphstore.analysis.positions import overruns
from graphstore.analysis.results import Cause, Runs, Shapes, Sizes
from graphstore.analysis.structure import Structure
from graphstore.ir.dims import size_of
from graphstore.ir.dtypes import INDEX_DTYPES, is_worth_keeping
from graphstore.ir.graph import Condition, Graph, Node, Tensor
from graphstore.ir.spec import UNKNOWN, Spec, spec_from_bytes, spec_of
from graphstore.ir.topology import TOP
from graphstore.limits import MAX_FOLDED_BYTES, MAX_RANK, check_limit
from graphstore.ops.evaluation import SMALL_VALUE_BYTES, Inferred, infer_node, rule_call, shared_op
from graphstore.ops.registry import Op, traits_of

_ONE_OUTPUT = (True,)
_CHECK_DIMENSIONS = ". Check that the model accepts these dimensions"
_MAX_CACHED_VALUE_BYTES = 2**22


def infer_shapes(graph: Graph, structure: Structure, sizes: Sizes) -> Shapes:
    """`graph` is that of `structure`."""
    start = structure.once(_Start, graph)
    walk = Walk(graph, structure, start, Binder(graph, sizes))
    try:
        runs = walk.visit(start.open_nodes)
    finally:
        del walk.open_sizes  # a cycle, which would keep the graph in memory until the next collection
        if walk.folded_bytes > _MAX_CACHED_VALUE_BYTES:
            infer_node.cache_clear()
            spec_from_bytes.cache_clear()
    for node_id, text in overruns(structure, walk.ops):
        walk.failures.setdefault(node_id, text + _CHECK_DIMENSIONS)
    reasons = {t: cause.text for t, cause in walk.causes.items() if walk.specs[t].bytes is None}
    failures = [text for node_id, text in walk.failures.items() if runs.get(node_id) != {}]
    if failures and (names := [name for name in walk.binder.resized if name in sizes.input_shapes]):
        raise walk.binder.refusal(names[0], failures[0].removesuffix(_CHECK_DIMENSIONS))
    assumptions = walk.binder.assumptions()
    assumptions += [text for node_id, text in walk.assumed.items() if runs.get(node_id) != {}]
    for condition in graph.conditions + _other_sizes(graph, walk):
        if size_of(condition.expression, walk.binder.sizes) != 0:
            continue
        if condition.is_required:
            walk.failures = dict.fromkeys(range(len(graph.nodes)), condition.message) | walk.failures
            # The shapes are wrong too, and with them the peak and the cache.
            for tensor_id in (t for node in graph.nodes for t in node.outputs if t is not None):
                if not graph.tensors[tensor_id].is_stored:
                    walk.specs[tensor_id] = spec_of(walk.specs[tensor_id].dtype, None)
                    reasons[tensor_id] = condition.message
        else:
            assumptions.append(condition.message)
    binding = walk.binder.binding
    return Shapes(binding, walk.specs, reasons, walk.ops, walk.failures, runs, walk.undecided, assumptions)


def _other_sizes(graph: Graph, walk: "Walk") -> list[Condition]:
    """A condition that never holds, for a variant at other sizes than those in its nodes."""
    if graph.specialised_dims is None:
        return []
    open_inputs = [t for t in graph.inputs if walk.specs[t].elements is None]
    dims = walk.binder.binding.dims
    if dims == graph.specialised_dims or (dims.items() <= graph.specialised_dims.items() and not open_inputs):
        return []
    unbound = walk.cause_among(open_inputs)
    sizes = " ".join(f"{name}={size}" for name, size in graph.specialised_dims.items())
    missing = (
        f"this variant was made for {sizes}. For other sizes, ingest its base {graph.base_model!r} and derive it again"
    )
    return [Condition("0", unbound.text if unbound else missing)]


class _Start:
    """Where the walk starts at any sizes: with the stored tensors of fixed shape, and the nodes that hold them."""

    def __init__(self, structure: Structure, graph: Graph) -> None:
        self.specs: dict[int, Spec] = {}
        self.ops: dict[int, Op] = {}
        self.value_causes: dict[int, Cause] = {}
        # What is left to the walk.
        self.open_tensors: list[int] = []
        specs, declared = self.specs, Declarations(graph, {}, [])
        is_fixed = cache(lambda shape: shape is not None and all(isinstance(dim, int) for dim in shape))
        for tensor_id in structure.stored:
            tensor = graph.tensors[tensor_id]
            spec = stored_spec(tensor, declared.spec(tensor))
            if spec.bytes is None or not is_fixed(tensor.declared_shape):
                self.open_tensors.append(tensor_id)
                continue
            specs[tensor_id] = spec
            if spec.value is None and _could_size(spec):
                self.value_causes[tensor_id] = _unread_constant(tensor.name)
        inputs = set(graph.inputs)
        for node_id in structure.nodes_that(lambda rule: rule.traits.is_source):
            node = graph.nodes[node_id]
            output = node.outputs[0] if len(node.outputs) == 1 and not node.inputs and not node.bodies else None
            if output in specs and output not in inputs:
                self.ops[node_id] = shared_op(node.costed_as, node.attributes, (), (specs[output],))
        top = structure.topology.scopes[TOP]
        self.open_nodes = list(filterfalse(self.ops.__contains__, top)) if self.ops else top


class Walk(BodyWalk):
    def __init__(self, graph: Graph, structure: Structure, start: _Start, binder: Binder) -> None:
        super().__init__(graph, structure.topology, binder)
        for tensor_id, spec in start.specs.items():
            self.specs[tensor_id] = spec
        for node_id, op in start.ops.items():
            self.ops[node_id] = op
        self._rules = structure.rules
        self.value_causes.update(start.value_causes)
        self.folded_bytes = 0
        self._large_values: set[Spec] = set()
        self._declared = Declarations(graph, binder.sizes, self.specs)
        self._bind(start.open_tensors)

    def _bind(self, stored: list[int]) -> None:
        for tensor_id in stored:
            tensor = self.graph.tensors[tensor_id]
            self.specs[tensor_id] = spec = stored_spec(tensor, self._declared.spec(tensor))
            if spec.bytes is None:
                self.causes[tensor_id] = self._undeclared(tensor, spec)
            elif spec.value is None and _could_size(spec):
                self.value_causes[tensor_id] = _unread_constant(tensor.name)
        for tensor_id in self.graph.inputs:
            tensor = self.graph.tensors[tensor_id]
            self.specs[tensor_id] = spec = self.binder.input_spec(tensor)
            if spec.elements is None:
                cause = _unbound(f"input {tensor.name!r}", self.binder.flags_for(tensor))
                # With no shape at all there is no dimension that a declared shape could be guessing.
                self.causes[tensor_id] = cause._replace(trusts_declared=spec.shape is None)
            elif spec.bytes is None:
                self.causes[tensor_id] = self._undeclared(tensor, spec)

    def visit(self, node_ids: list[int]) -> Runs:
        """Returns the runs of the nodes inside these nodes' bodies."""
        nodes, specs, ops, rules = self.graph.nodes, self.specs, self.ops, self._rules
        causes, value_causes = self.causes, self.value_causes
        runs: Runs = {}
        inputs: tuple[Spec | None, ...]
        for node_id in node_ids:
            node = nodes[node_id]
            slots, outputs = node.inputs, node.outputs
            # This runs for every node at every size, and most have one or two inputs.
            if len(slots) == 2 and slots[0] is not None and slots[1] is not None:
                inputs = specs[slots[0]], specs[slots[1]]
            elif len(slots) == 1 and slots[0] is not None:
                inputs = (specs[slots[0]],)
            else:
                inputs = self._specs_in(slots)
            if node.bodies:
                runs |= self._visit_owner(node_id, node, inputs)
            elif not inputs and rules[node_id].traits.is_source:
                ops[node_id] = self._op_as_it_stands(node, inputs)
            elif node.opset is None:
                self._take_declared(node_id, node, inputs)
            else:
                only = outputs[0] if len(outputs) == 1 else None
                wanted = tuple([t is not None for t in outputs]) if only is None else _ONE_OUTPUT
                inferred = infer_node(node.costed_as, node.opset, node.attributes, inputs, wanted)
                ops[node_id] = inferred.op
                if only is not None and (spec := inferred.plain_output):
                    specs[only] = spec
                else:
                    self._take_inferred(node_id, node, inferred)
                if (value_causes or causes) and (
                    rules[node_id].traits.reads_only_shape or not value_causes.keys().isdisjoint(slots)
                ):
                    self._trace_values(node)
        return runs

    def _specs_in(self, slots: tuple[int | None, ...]) -> tuple[Spec | None, ...]:
        specs = self.specs
        return tuple([None if t is None else specs[t] for t in slots])

    def _take_inferred(self, node_id: int, node: Node, inferred: Inferred) -> None:
        for tensor_id, spec in zip(node.outputs, inferred.op.outputs):
            if tensor_id is not None and spec is not None:
                self.specs[tensor_id] = spec
                if spec.value is not None and spec.value.nbytes > SMALL_VALUE_BYTES:
                    self._count_folded(spec)
        if not inferred.is_complete:
            self._fill_gaps(node_id, node, inferred)
        if node.domain and (slot := self._rules[node_id].inference.total_length_slot) is not None:
            self._assume_total_length(node_id, node, slot)

    def run_body(self, node_id: int, branch: str, arguments: Sequence[Spec], cause: Cause) -> tuple[list[Spec], Runs]:
        body = (self.graph.nodes[node_id].bodies or {})[branch]
        members = self.topology.scopes.get((node_id, branch), [])
        self.body_steps += len(members) + 1
        for tensor_id, spec in zip(body.inputs, [*arguments, *[UNKNOWN] * len(body.inputs)]):
            declared = self._declared.spec(self.graph.tensors[tensor_id])
            self.specs[tensor_id] = declared if spec is UNKNOWN else spec
            self.causes[tensor_id] = self.cause_among([self.topology.arguments.get(tensor_id)]) or cause
        runs = self.visit(members)
        runs |= {member: {self.ops[member]: 1} for member in members}
        return [self.specs[tensor_id] for tensor_id in body.outputs], runs

    def _visit_owner(self, node_id: int, node: Node, inputs: tuple[Spec | None, ...]) -> Runs:
        results, runs, cause = infer_bodies(self, node_id, Op(node.costed_as, node.attributes, inputs, ()))
        for tensor_id, spec in zip(node.outputs, [*results, *[UNKNOWN] * len(node.outputs)]):
            if tensor_id is not None:
                self.specs[tensor_id] = spec
        returned = [t for body in (node.bodies or {}).values() for t in body.outputs]
        self._settle(node_id, node, inputs, self.cause_among(returned) or cause)
        return runs

    def _take_declared(self, node_id: int, node: Node, inputs: tuple[Spec | None, ...]) -> None:
        for tensor_id in node.outputs:
            if tensor_id is not None:
                tensor = self.graph.tensors[tensor_id]
                spec = self._declared.spec(tensor)
                self.specs[tensor_id] = spec = spec if tensor.stored_bytes is None else stored_spec(tensor, spec)
                if spec.bytes is None:
                    unsized = [t for t in node.inputs if t is not None and self.specs[t].elements is None]
                    inherited = self.cause_among(unsized) if spec.elements is None else None
                    self.causes[tensor_id] = inherited or self._undeclared(tensor, spec)
        self.ops[node_id] = self._op_as_it_stands(node, inputs)

    def _fill_gaps(self, node_id: int, node: Node, inferred: Inferred) -> None:
        cause = self.cause_among(node.inputs)
        sized = all(spec is None or spec.elements is not None for spec in inferred.op.inputs)
        if inferred.mismatch and (sized or cause is None):
            text = f"{node.label} {inferred.mismatch}"
            if inferred.is_doubtful:
                text += ". If the model runs, the gap is in graphstore's rule for this operator"
            elif self.binder.sizes:
                text += _CHECK_DIMENSIONS
            self.failures[node_id] = text
            cause = Cause(text, trusts_declared=False)
        elif inferred.gap and sized:
            advice = rule_call("shape_rule", node.costed_as)
            taken = f"The outputs of {node.costed_as} are sized as the file declares: add {advice}."
            cause = Cause(f"{node.label} {inferred.gap}", assumption=taken)
        else:
            cause = self.open_sizes.bind(node_id, inferred.op, cause)
            cause = cause._replace(trusts_declared=False) if node_id in self.failures else cause
        self._settle(node_id, node, inferred.op.inputs, cause)

    def _settle(self, node_id: int, node: Node, inputs: tuple[Spec | None, ...], cause: Cause) -> None:
        """Fills the node's unsized outputs from their declarations, and gives the rest their cause."""
        reads = self.topology.reads[node_id]
        if cause.trusts_declared and (self.binder.resized or any(map(self._declared.is_stale, reads))):
            declares = any(self.graph.tensors[t].declared_shape for t in node.outputs if t is not None)
            cause = Cause(cause.text + (" (the file's declared shapes are for other sizes)" if declares else ""), False)
        for tensor_id in node.outputs:
            if tensor_id is None or (spec := self.specs[tensor_id]).bytes is not None:
                continue
            tensor = self.graph.tensors[tensor_id]
            if cause.trusts_declared:
                inferred, spec = spec, self._declared.fill(tensor, spec, reads)
                if self._takes_files_word(tensor, inferred, spec):
                    whole = cause.assumption if spec.elements is not None else None
                    self.assumed[node_id] = whole or f"A declared size is taken, since {cause.text}."
            elif spec.dtype is None:
                spec = spec_of(tensor.dtype, spec.shape)
            self.specs[tensor_id] = spec
            has_strings = spec.dtype == "string" and spec.elements is not None
            self.causes[tensor_id] = _unsized_dtype(tensor.name) if has_strings else cause
        self.ops[node_id] = self._op_as_it_stands(node, inputs)

    def _takes_files_word(self, tensor: Tensor, inferred: Spec, filled: Spec) -> bool:
        """Whether the declaration gave a size, other than by a name that the user bound for it."""
        sizes = zip(inferred.shape or [None] * MAX_RANK, filled.shape or ())
        gained = (axis for axis, (old, new) in enumerate(sizes) if old is None and new is not None)
        return any(self.binder.inner_name(tensor, axis) not in self.binder.sizes for axis in gained)

    def _assume_total_length(self, node_id: int, node: Node, slot: int) -> None:
        total = node.inputs[slot] if slot < len(node.inputs) else None
        if total is not None and self.specs[total].known_value is None and not self.cause_among(node.inputs):
            flags = self.open_sizes.advice([total], "")
            advice = f"pass {flags}" if flags else f"make {self.graph.tensors[total].name!r} an input to bind it"
            self.assumed[node_id] = f"The total length of attention is taken as past plus new: {advice}."

    def _trace_values(self, node: Node) -> None:
        """Remembers why a value is missing, so that a shape made from it is not blamed on the data."""
        unvalued = [t for t in node.inputs if t is not None and self.specs[t].known_value is None]
        if traits_of(node.costed_as).traits.reads_only_shape or (
            unvalued and all(t in self.value_causes for t in unvalued)
        ):
            cause = self.cause_among(unvalued)
            for tensor_id in node.outputs:
                if cause and tensor_id is not None and self.specs[tensor_id].known_value is None:
                    self.value_causes[tensor_id] = cause

    def _op_as_it_stands(self, node: Node, inputs: tuple[Spec | None, ...]) -> Op:
        return shared_op(node.costed_as, node.attributes, inputs, self._specs_in(node.outputs))

    def _undeclared(self, tensor: Tensor, spec: Spec) -> Cause:
        if spec.elements is not None:
            return _no_dtype(tensor.name) if spec.dtype is None else _unsized_dtype(tensor.name)
        if tensor.declared_shape is None or spec.shape is None or None in tensor.declared_shape:
            return Cause(f"the source does not give the shape of tensor {tensor.name!r}")
        texts = [str(dim) for dim, size in zip(tensor.declared_shape, spec.shape) if size is None]
        flags = dict.fromkeys(flag for text in texts for flag in self.binder.flags_for_dim(text))
        return _unbound(f"tensor {tensor.name!r}", list(flags))

    def _count_folded(self, spec: Spec) -> None:
        if spec not in self._large_values:
            self._large_values.add(spec)
            self.folded_bytes += spec.bytes or 0
            check_limit(self.folded_bytes, MAX_FOLDED_BYTES, "bytes of folded shape arithmetic")


def _could_size(spec: Spec) -> bool:
    """Whether a stored tensor looks like a list of sizes or scales, and not like a weight."""
    is_list = len(spec.shape or ()) <= 1 and is_worth_keeping(spec.dtype, spec.elements or 0)
    return is_list and (spec.dtype in INDEX_DTYPES or (spec.elements or 0) <= 8)


def _unbound(subject: str, flags: list[str]) -> Cause:
    return Cause(f"{subject} has an unbound dimension: pass {' '.join(flags)}", trusts_declared=False)


def _no_dtype(name: str) -> Cause:
    return Cause(f"tensor {name!r} has no dtype, so its bytes are unknown: ingest with --dtype")


def _unsized_dtype(name: str) -> Cause:
    return Cause(f"tensor {name!r} holds strings, whose bytes depend on the data")


def _unread_constant(name: str) -> Cause:
    return Cause(f"the value of constant {name!r} is in a side file: put that beside the model and ingest again")
