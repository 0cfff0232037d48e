"""Completes a training step: accumulates gradients over micro-batches, shares them between replicas, and updates."""

from dataclasses import replace
from typing import Any, NamedTuple

from graphstore.analysis.blocks import find_blocks
from graphstore.analysis.cost import trained_weights
from graphstore.errors import NotApplicableError
from graphstore.ir.graph import Body, Graph, Node, Phase, changed
from graphstore.ir.spec import Shape, Spec, spec_of, with_bytes
from graphstore.metrics import exact_sum
from graphstore.ops.aliases import IN_PLACE_FORMS
from graphstore.ops.collectives import ALL_GATHER, ALL_GATHER_IN_PLACE, ALL_REDUCE, REDUCE_SCATTER
from graphstore.ops.training import IN_FLIGHT_NODE, OPTIMIZERS, REPEAT_NODE, UPDATE_NODE
from graphstore.rewrites.draft import Draft

# bitsandbytes keeps a float32 scale for each block of a state, and leaves a small tensor's state in float32.
_STATE_BLOCK, _LEAST_QUANTISED = 256, 4096
# The tensor that stands for all that the other micro-batches in a pipeline have saved.
IN_FLIGHT = "in_flight"
_NAMES = {"sgd": "SGD", "adam": "Adam", "adam8bit": "Adam"}


class Settings(NamedTuple):
    optimizer: str | None = None
    # None is a float32 copy of each 16-bit weight, as an assumption.
    master_weights: str | None = None
    gradients: str | None = None
    replicas: int = 1
    # How far apart the cards of two replicas are.
    stride: int = 1
    zero: int = 0
    micro_batches: int = 1
    # The micro-batches between their forward and their backward pass, at most.
    in_flight: int = 1


def complete_step(draft: Draft, settings: Settings) -> Graph:
    if all(node.phase == "forward" for node in draft.nodes):
        raise NotApplicableError("it has no backward pass")
    return _Step(draft, settings).finish()


class _Step:
    def __init__(self, draft: Draft, settings: Settings) -> None:
        self.draft, self.settings = draft, settings
        self.zero = settings.zero if settings.replicas > 1 else 0
        self.group: dict[str, Any] = {"ranks": settings.replicas, "stride": settings.stride}
        self.trained = trained_weights(draft.analysis.graph)
        others = len(draft.outputs) - len(self.trained)
        draft.outputs, self.gradients = draft.outputs[:others], dict(zip(self.trained, draft.outputs[others:]))
        self.blocks = find_blocks(draft.analysis)
        self.units = self.weights_by_block()
        self.whole_shapes = {weight: draft.shape(weight) for weight in draft.weights}
        # What runs once, after the last micro-batch.
        self.closing: list[Node] = []

    def weights_by_block(self) -> list[list[int]]:
        """The weights that each block alone reads, then all others. Replicas exchange one such unit at a time."""
        draft, number_of = self.draft, {n: number for number, block in enumerate(self.blocks) for n in block}
        units: list[list[int]] = [[] for _ in range(len(self.blocks) + 1)]
        for weight in draft.weights:
            numbers = {number_of.get(n, -1) for n, _ in self.readers(weight) if draft.nodes[n].phase == "forward"}
            units[numbers.pop() if len(numbers) == 1 else -1].append(weight)
        return units

    def readers(self, weight: int) -> list[tuple[int, int]]:
        """Past the nodes that only rearrange it."""
        uses = list(self.draft.uses[weight])
        for node_id, _ in uses:
            if self.draft.is_folded[node_id]:
                uses += [use for t in self.draft.results(node_id) for use in self.draft.uses[t]]
        return [use for use in uses if not self.draft.is_folded[use[0]]]

    def finish(self) -> Graph:
        draft, settings = self.draft, self.settings
        for unit in self.units:
            self.reduce([weight for weight in unit if weight in self.gradients])
        if self.zero == 3:
            self.gather_weights()
        if settings.micro_batches == 1:
            self.close()
            for node in self.closing:
                draft.append(node)
            return draft.finish(prune=self.zero == 3)
        inside = draft.outputs + list(self.gradients.values())
        outside = [draft.add_like(t, "total") for t in inside]
        draft.outputs, self.gradients = (
            outside[: len(draft.outputs)],
            dict(zip(self.gradients, outside[len(draft.outputs) :])),
        )
        self.close()
        return self.repeated(inside, outside)

    def close(self) -> None:
        if self.zero < 2 and self.settings.replicas > 1 and self.is_accumulated:
            for unit in self.units:
                if weights := [weight for weight in unit if weight in self.gradients]:
                    self.closing.append(self.exchange(weights))
        if self.settings.optimizer is None:
            self.draft.outputs += self.gradients.values()
            return
        self.note_bytes()
        for unit in self.units:
            updated = [self.update(weight, self.settings.optimizer) for weight in unit if weight in self.gradients]
            if updated and self.zero in (1, 2):
                shared = [self.draft.add_like(t, "shared") for t in updated]
                self.closing.append(
                    self.node(
                        None, ALL_GATHER_IN_PLACE, updated, updated := shared, "update", "AllGather", **self.group
                    )
                )
            self.draft.outputs += updated

    @property
    def is_accumulated(self) -> bool:
        return self.settings.micro_batches > 1 or self.settings.gradients is not None

    def node(
        self,
        about: int | None,
        operator: str,
        inputs: list[int],
        outputs: list[int],
        phase: Phase,
        op_type: str | None = None,
        **attributes: object,
    ) -> Node:
        node = self.draft.new_node(about, operator, inputs, outputs, op_type, **attributes)
        node.phase = phase
        return node

    def own_shape(self, weight: int) -> Shape:
        """As FSDP2 has it, a replica holds some of the rows, padded so that all hold as many."""
        rows, *others = self.whole_shapes[weight] or (1,)
        return (rows and -(-rows // self.settings.replicas), *others)

    def last_writer(self, weights: list[int]) -> int:
        writers = [n for weight in weights if (n := self.draft.producer(self.gradients[weight])) is not None]
        return max(writers, default=len(self.draft.nodes) - 1)

    def reduce(self, weights: list[int]) -> None:
        """What happens to a unit's gradients as soon as a backward pass has made them."""
        if not weights:
            return
        last = self.last_writer(weights)
        is_exchanged = self.settings.replicas > 1 and (self.zero >= 2 or not self.is_accumulated)
        if is_exchanged:
            self.draft.insert(last, self.exchange(weights, last))
        for weight in weights if self.is_accumulated else ():
            after = last if is_exchanged else self.last_writer([weight])
            part, dtype = self.gradients[weight], self.settings.gradients or self.draft.dtype(weight)
            total = self.buffer(weight, "gradient", dtype, self.draft.shape(part))
            self.gradients[weight] = self.draft.add_like(total, "sum")
            self.draft.insert(
                after,
                self.node(after, IN_PLACE_FORMS["Add"], [total, part], [self.gradients[weight]], "backward", "Add"),
            )

    def exchange(self, weights: list[int], about: int | None = None) -> Node:
        draft, parts = self.draft, [self.gradients[weight] for weight in weights]
        if self.zero:
            sums = [
                draft.add_like(t, "own", self.settings.gradients, self.own_shape(weight))
                for weight, t in zip(weights, parts)
            ]
            node = self.node(about, REDUCE_SCATTER, parts, sums, "backward", **self.group, axis=0)
        else:
            node = self.node(
                about, ALL_REDUCE, parts, sums := [draft.add_like(t, "mean") for t in parts], "backward", **self.group
            )
        self.gradients.update(zip(weights, sums))
        return node

    def buffer(self, weight: int, kind: str, dtype: str | None, shape: Shape) -> int:
        spec = spec_of(dtype, shape)
        if dtype == "uint8" and spec.elements:
            spec = with_bytes(spec, spec.elements + 4 * -(-spec.elements // _STATE_BLOCK))
        return self.draft.add_tensor(
            f"{self.draft.tensors[weight].name}.{kind}", spec, is_stored=True, declared_role="buffer"
        )

    def has_master(self, weight: int) -> bool:
        return self.draft.dtype(weight) in ("float16", "bfloat16") and self.settings.master_weights != "none"

    def states_of(self, weight: int, optimizer: str) -> dict[str, str | None]:
        dtype = "float32" if self.has_master(weight) else self.draft.dtype(weight)
        if optimizer == "adam8bit":
            dtype = "uint8" if (self.draft.specs[weight].elements or 0) >= _LEAST_QUANTISED else "float32"
        master: dict[str, str | None] = {"master": "float32"} if self.has_master(weight) else {}
        return master | dict.fromkeys(OPTIMIZERS[optimizer][1], dtype)

    def update(self, weight: int, optimizer: str) -> int:
        draft, gradient = self.draft, self.gradients[weight]
        states = [
            self.buffer(weight, kind, dtype, draft.shape(gradient))
            for kind, dtype in self.states_of(weight, optimizer).items()
        ]
        updated, user = draft.add_like(weight, "updated"), next((node_id for node_id, _ in draft.uses[weight]), None)
        node = self.node(
            user, UPDATE_NODE, [weight, gradient, *states], [updated], "update", _NAMES[optimizer], optimizer=optimizer
        )
        self.closing.append(changed(node, parent=None, branch=None))
        return updated

    def note_bytes(self) -> None:
        narrow = [weight for weight in self.trained if self.has_master(weight)]
        if narrow and self.settings.master_weights is None and self.settings.optimizer:
            largest = max(narrow, key=lambda weight: self.draft.specs[weight].elements or 0)
            state = sum(
                spec_of(dtype, ()).bytes or 0 for dtype in self.states_of(largest, self.settings.optimizer).values()
            )
            gradient = 4 if self.settings.gradients else 2
            self.draft.assumptions.append(
                f"A trained parameter takes {2 + gradient + state} bytes: 2 for the weight, {gradient} for its "
                f"gradient, and {state} for the optimizer, with a float32 master copy. For torch's own optimizers, "
                "pass --master-weights none."
            )

    def gather_weights(self) -> None:
        """FSDP: a block's weights are whole only while it runs, each way. The others stay whole through the step."""
        draft, wholes = self.draft, {weight: self.draft.specs[weight] for weight in self.draft.weights}
        units = [
            [weight for weight in unit if draft.uses[weight] and draft.producer(weight) is None] for unit in self.units
        ]
        backward_starts = []
        for unit in filter(None, units[:-1]):
            uses = [use for weight in unit for use in self.readers(weight)]
            forward, backward = (
                [use for use in uses if (draft.nodes[use[0]].phase == "forward") is side] for side in (True, False)
            )
            self.gather(unit, forward, min(forward)[0], wholes)
            backward_starts += [(unit, backward, min(backward)[0])] if backward else []
        # In the backward pass the next block's weights are fetched while this one runs.
        for (unit, uses, start), (*_, earlier) in zip(backward_starts, backward_starts[1:] + backward_starts[-1:]):
            self.gather(unit, uses, min(start, earlier), wholes)
        if uses := [use for weight in units[-1] for use in self.readers(weight)]:
            self.gather(units[-1], uses, min(uses)[0], wholes)
        for weight in draft.weights:
            draft.resize(weight, self.own_shape(weight))

    def gather(self, weights: list[int], uses: list[tuple[int, int]], before: int, wholes: dict[int, Spec]) -> None:
        draft, phase = self.draft, self.draft.nodes[before].phase
        copies = {weight: draft.add_tensor(f"{draft.tensors[weight].name}.whole", wholes[weight]) for weight in weights}
        draft.insert(
            before - 1, self.node(before, ALL_GATHER, weights, list(copies.values()), phase, **self.group, axis=0)
        )

        def copy_of(tensor_id: int | None) -> int | None:
            producer = draft.producer(tensor_id)
            if tensor_id is not None and tensor_id not in copies and producer is not None and draft.is_folded[producer]:
                node = draft.nodes[producer]
                if (inputs := tuple(map(copy_of, node.inputs))) != node.inputs:
                    copies.update(
                        {t: draft.add_tensor(draft.tensors[t].name, draft.specs[t]) for t in draft.results(producer)}
                    )
                    outputs = tuple(None if t is None else copies[t] for t in node.outputs)
                    draft.insert(before - 1, changed(node, inputs=inputs, outputs=outputs, phase=phase))
            return tensor_id if tensor_id is None else copies.get(tensor_id, tensor_id)

        for node_id, slot in uses:
            draft.set_input(node_id, slot, copy_of(draft.nodes[node_id].inputs[slot]))

    def saved_bytes(self) -> int | None:
        """What one micro-batch holds between its passes."""
        analysis = self.draft.analysis
        turn = next(step for step, n in enumerate(analysis.topology.order) if self.draft.nodes[n].phase != "forward")
        return exact_sum(
            analysis.shapes.specs[t].bytes
            for t, (first, last) in analysis.costs.lifetimes.items()
            if first < turn <= last
        )

    def repeated(self, inside: list[int], outside: list[int]) -> Graph:
        """Puts the two passes in a loop over the micro-batches."""
        draft, opening = self.draft, list[Node]()
        if self.settings.in_flight > 1:
            held = draft.add_tensor(IN_FLIGHT, spec_of("uint8", (self.settings.in_flight - 1, self.saved_bytes())))
            opening.append(self.node(None, IN_FLIGHT_NODE, [], [held], "forward"))
        graph = draft.finish()
        owner = len(opening) + len(graph.nodes)
        body = [
            changed(node, parent=owner, branch="body")
            if node.parent is None
            else changed(node, parent=node.parent + len(opening))
            for node in graph.nodes
        ]
        loop = self.node(
            None,
            REPEAT_NODE,
            [t for node in opening for t in node.outputs if t is not None],
            outside,
            "backward",
            trips=self.settings.micro_batches,
        )
        loop.bodies = {"body": Body((), tuple(inside))}
        return replace(graph, nodes=[*opening, *body, loop, *self.closing])
