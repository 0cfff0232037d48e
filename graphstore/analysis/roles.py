"""Tells weights from buffers, scales and constants by how each stored tensor is used, and counts parameters."""

from collections import defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction

from graphstore.analysis.results import Shapes
from graphstore.analysis.structure import Structure
from graphstore.ir.dtypes import INDEX_DTYPES
from graphstore.ir.graph import Role
from graphstore.ops.attribute_weights import MAX_SETTING_ELEMENTS, held_in_attributes
from graphstore.ops.evaluation import MALFORMED
from graphstore.ops.registry import UnknownError, traits_of

_PRECEDENCE: dict[Role, int] = {"weight": 3, "quantization": 2, "buffer": 1, "constant": 0}
_WAVES = {"Sin", "Cos"}
# How far from a rotary embedding's frequencies its positions and its waves may lie.
_MAX_STEPS = 8
# Tables that frameworks register as buffers, and whose uses may be those of weights.
_BUFFER_NAMES = (
    "inv_freq", "running_mean", "running_var", "cos_cache", "cos_cached", "sin_cache", "sin_cached", "causal_mask",
)  # fmt: skip


@dataclass(slots=True)
class Roles:
    roles: list[Role]
    is_constant: list[bool]
    # It depends on stored data and on sizes alone.
    is_folded: list[bool]
    tensor_params: list[int | None]
    node_params: list[int | None]
    # Parameters of the experts that a token skips; None if that is not known.
    skipped_params: int | None
    # What nodes hold in their attributes.
    attribute_params: int = 0
    attribute_bytes: int = 0

    def copy(self) -> "Roles":
        return replace(self, roles=self.roles[:], tensor_params=self.tensor_params[:], node_params=self.node_params[:])


def assign_roles(structure: Structure, shapes: Shapes) -> Roles:
    """The result may be shared with other sizes, so it must not be changed."""
    trace = structure.once(_Trace)
    settled = structure.once(_settled, trace, shapes, key=[shapes.specs[t] for t in trace.settled])
    if not trace.unsettled:
        return settled
    return _Classifier(structure, trace, shapes, settled.copy()).classify(trace.unsettled)


def _settled(structure: Structure, trace: "_Trace", shapes: Shapes) -> Roles:
    tensors, nodes = len(structure.graph.tensors), len(structure.graph.nodes)
    roles: list[Role] = ["activation"] * tensors
    for tensor_id in trace.constants:
        roles[tensor_id] = "constant"
    for tensor_id in structure.graph.inputs:
        roles[tensor_id] = "input"
    result = Roles(roles, trace.is_constant, trace.is_folded, [0] * tensors, [0] * nodes, 0)
    for node_id, node in enumerate(structure.graph.nodes):
        # Only another domain's operators hold data that no rule speaks of.
        if node.attributes and (
            (names := structure.rules[node_id].weights.parameter_attributes) is not None or node.domain
        ):
            params, size = held_in_attributes(node.attributes, names)
            result.node_params[node_id] = params
            result.attribute_params += params
            result.attribute_bytes += size
    return _Classifier(structure, trace, shapes, result).classify(trace.settled)


class _Trace:
    """What is computed from stored data alone, and where each tensor that may be a weight goes."""

    def __init__(self, structure: Structure) -> None:
        graph, topology = structure.graph, structure.topology
        self.is_constant, self.is_folded = [False] * len(graph.nodes), [False] * len(graph.nodes)
        self.constants = set(structure.stored)
        # For each such tensor: the (node, slot) that use it, in order, and the nodes that only carry it.
        self.uses: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.carriers: dict[int, list[int]] = defaultdict(list)
        self.has_initializers = any(
            topology.producers[t] is None and len(graph.tensors[t].declared_shape or ()) > 1 for t in structure.stored
        )
        fills = self._follow(structure)
        # Sizes may change what these count as: filled tensors, and weights whose count asks their operator.
        varying = set(structure.nodes_that(lambda rule: rule.weights.unpacked or rule.weights.active_share))
        self.settled, self.unsettled = structure.stored, fills
        if varying:
            asking = {t for t, uses in self.uses.items() if uses[0][0] in varying}
            asking.update(t for t, carriers in self.carriers.items() if not varying.isdisjoint(carriers))
            self.settled = [t for t in structure.stored if t not in asking]
            self.unsettled = [t for t in structure.stored if t in asking] + fills

    def _follow(self, structure: Structure) -> list[int]:
        """Returns the tensors that are filled from a stored shape."""
        nodes, all_reads, rules = structure.graph.nodes, structure.topology.reads, structure.rules
        constants, is_constant, is_folded, uses = self.constants, self.is_constant, self.is_folded, self.uses
        origins: dict[int | None, int] = dict(zip(structure.stored, structure.stored))
        fixed: set[int | None] = set(constants)
        fills = []
        for node_id in structure.topology.order:
            node, reads, rule = nodes[node_id], all_reads[node_id], rules[node_id]
            if rule.traits.reads_only_shape or (rule.traits.is_pure and fixed.issuperset(reads)):
                is_folded[node_id] = True
                fixed.update(node.outputs)
                if rule.traits.is_pure and constants.issuperset(reads):
                    is_constant[node_id] = True
                    constants.update(node.outputs)  # type: ignore[arg-type]
            if constants.isdisjoint(reads):
                continue
            output = node.outputs[0] if node.outputs else None
            for slot, tensor_id in enumerate(node.inputs):
                if tensor_id not in origins:
                    continue
                origin = origins[tensor_id]
                if slot == 0 and rule.traits.carries_weight and output is not None:
                    origins[output] = origin
                    self.carriers[origin].append(node_id)
                else:
                    uses[origin].append((node_id, slot))
            if rule.traits.is_fill and output is not None and reads[0] in origins:
                origins[output] = output
                fills.append(output)
        constants.discard(None)
        return fills


class _Classifier:
    def __init__(self, structure: Structure, trace: _Trace, shapes: Shapes, result: Roles) -> None:
        self.structure = structure
        self.graph, self.topology, self.rules = structure.graph, structure.topology, structure.rules
        self.trace, self.carriers, self.shapes, self.result = trace, trace.carriers, shapes, result

    def classify(self, tensor_ids: list[int]) -> Roles:
        tensors, all_uses, roles = self.graph.tensors, self.trace.uses, self.result.roles
        for tensor_id in tensor_ids:
            uses = all_uses.get(tensor_id) or [(node_id, 0) for node_id in self.carriers.get(tensor_id, ())[:1]]
            roles[tensor_id] = tensors[tensor_id].declared_role or self.role_of(tensor_id, uses)
            if roles[tensor_id] == "weight":
                self.count(tensor_id, uses)
        return self.result

    def role_of(self, tensor_id: int, uses: list[tuple[int, int]]) -> Role:
        tensor = self.graph.tensors[tensor_id]
        if tensor.name.endswith(_BUFFER_NAMES):
            return "buffer"
        found = [self.role_in(tensor_id, node_id, slot) for node_id, slot in uses]
        if found == ["constant"]:  # most are, such as the sizes of a reshape
            return "table" if tensor.is_stored and self.is_table(tensor_id, uses) else "constant"
        # What an operator's signature calls a scale is one, also where it is gathered or multiplied like a weight.
        if "quantization" in found and all(self.rules[n].weights.slots.get(slot) != "weight" for n, slot in uses):
            return "quantization"
        role = max(["constant", *found], key=lambda role: _PRECEDENCE.get(role, 0))
        if role == "weight" and len(uses) == 1 and self.is_frequencies(tensor_id, *uses[0]):
            return "buffer"
        return "table" if role == "constant" and tensor.is_stored and self.is_table(tensor_id, uses) else role

    def is_frequencies(self, tensor_id: int, node_id: int, slot: int) -> bool:
        """Those of a rotary embedding multiply positions, and only sines and cosines are taken of the product."""
        node, spec = self.graph.nodes[node_id], self.shapes.specs[tensor_id]
        is_vector = spec.shape is not None and spec.elements in spec.shape
        if not is_vector or len(node.inputs) != 2 or not self.is_positions(node.inputs[1 - slot]):
            return False
        reached, ends = [t for t in node.outputs if t is not None], set()
        for place, reached_id in enumerate(reached):
            if place > _MAX_STEPS:
                return False
            for reader in self.structure.readers[reached_id]:
                if (op := self.rules[reader].op) in _WAVES:
                    ends.add(op)
                else:
                    reached += [t for t in self.graph.nodes[reader].outputs if t is not None and t not in reached]
        return ends == _WAVES

    def is_positions(self, tensor_id: int | None) -> bool:
        """Integers or a count, perhaps cast and reshaped."""
        for _ in range(_MAX_STEPS):
            if tensor_id is None or self.shapes.specs[tensor_id].dtype in INDEX_DTYPES:
                return tensor_id is not None
            if (producer := self.topology.producers[tensor_id]) is None:
                return False
            rule = self.rules[producer]
            if (
                not (rule.traits.carries_weight or rule.traits.is_cast or rule.traits.repeats)
                or not self.graph.nodes[producer].inputs
            ):
                return rule.traits.counts
            tensor_id = self.graph.nodes[producer].inputs[0]
        return False

    def role_in(self, tensor_id: int, node_id: int, slot: int) -> Role:
        spec, rule = self.shapes.specs[tensor_id], self.rules[node_id]
        if slot in rule.weights.slots:
            # A scalar is no parameter wherever it stands, and nor is a mask.
            is_no_weight = spec.shape == () or spec.dtype == "bool"
            return "constant" if is_no_weight and rule.weights.slots[slot] == "weight" else rule.weights.slots[slot]
        if spec.dtype in INDEX_DTYPES or spec.dtype == "string":
            carriers = self.carriers.get(tensor_id)
            if not carriers or not any(self.rules[carrier].traits.dequantizes for carrier in carriers):
                return "constant"
        tensor, node = self.graph.tensors[tensor_id], self.graph.nodes[node_id]
        if rule.traits.applies_scale and len(node.inputs) == 2 and self.is_quantized_part(node.inputs[1 - slot]):
            return "quantization"
        if spec.elements is not None and spec.elements <= 1:
            return "weight" if spec.shape and tensor.name.endswith(("weight", "bias")) else "constant"
        if self.topology.producers[tensor_id] is None:
            return "weight"
        # Exporters put masks and tables in nodes and weights in initializers, unless they use no initializers.
        is_vector = spec.shape is not None and spec.elements in spec.shape
        only_nodes = tensor.is_stored and not self.trace.has_initializers
        is_table = tensor.is_stored and rule.traits.is_lookup
        return "weight" if only_nodes or is_table or (is_vector and not self.is_zeros(tensor_id)) else "constant"

    def is_table(self, tensor_id: int, uses: list[tuple[int, int]]) -> bool:
        """Stored data that is no parameter, and more than an operator's setting."""
        spec = self.shapes.specs[tensor_id]
        for node_id, slot in uses:
            if slot == 0 and self.rules[node_id].traits.is_lookup and not self.result.is_constant[node_id]:
                return True
        return spec.dtype == "string" or (spec.elements or 0) > MAX_SETTING_ELEMENTS

    def is_zeros(self, tensor_id: int) -> bool:
        """Zeros made on the spot are an empty state or padding."""
        if (node_id := self.topology.producers[tensor_id]) is None:
            return False
        producer = self.graph.nodes[node_id]
        fill = producer.attributes.get("value") or {"values": [0]}
        return traits_of(producer.costed_as).traits.is_fill and isinstance(fill, dict) and fill.get("values") == [0]

    def is_quantized_part(self, tensor_id: int | None) -> bool:
        """Dynamic quantisation applies a weight's scale with a plain Mul, to one of these."""
        for _ in range(2):
            producer = None if tensor_id is None else self.topology.producers[tensor_id]
            if producer is None:
                return False
            node = self.graph.nodes[producer]
            if not traits_of(node.costed_as).traits.is_cast or not node.inputs:
                return traits_of(node.costed_as).traits.awaits_scale
            tensor_id = node.inputs[0]
        return False

    def count(self, tensor_id: int, uses: list[tuple[int, int]]) -> None:
        result = self.result
        params = self.shapes.specs[tensor_id].elements
        share: Fraction | int | None = 1
        for node_id, slot in [(carrier, 0) for carrier in self.carriers.get(tensor_id, ())] + uses[:1]:
            rule = self.rules[node_id]
            if rule.weights.unpacked:
                try:
                    params = int(rule.weights.unpacked(self.shapes.ops[node_id], slot))
                except (UnknownError, *MALFORMED):
                    params = None
            if rule.weights.active_share:
                try:
                    share = rule.weights.active_share(self.shapes.ops[node_id])
                except (UnknownError, *MALFORMED):
                    share = None
        result.tensor_params[tensor_id] = params
        if uses:
            so_far = result.node_params[uses[0][0]]
            result.node_params[uses[0][0]] = None if so_far is None or params is None else so_far + params
        if share is None or params is None or result.skipped_params is None:
            result.skipped_params = None
        elif share < 1:
            result.skipped_params += int(params * (1 - share))
