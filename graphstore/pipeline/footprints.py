"""A stored model's memory at any sizes, as a runtime holds it."""

from collections.abc import Mapping
from typing import NamedTuple

from graphstore.analysis.results import Analysis, Sizes
from graphstore.db.devices import Device
from graphstore.edge.micro_kernels import UnknownArenaError
from graphstore.edge.plan import plan_arena
from graphstore.errors import ModelError
from graphstore.ir.graph import Graph
from graphstore.pipeline.recost import analyser, deriver_of
from graphstore.pipeline.serving import capacity_of, is_decoder, lacks_base, recipe_of, served
from graphstore.prediction.decoder import Memory, assumptions_of, count_of, require_running
from graphstore.prediction.runtimes import SERVERS, server_named
from graphstore.prediction.training_memory import ALLOCATOR, Held, held_in
from graphstore.rewrites.deriver import Stage

ARENAS = ("tflm", "ideal")
NO_RUNTIME = "none"
_TRAINER = "torch"


class Footprint(NamedTuple):
    memory: Memory
    runtime: str
    dims: dict[str, int]
    assumptions: list[str]
    # What a microcontroller's interpreter keeps in its arena for itself.
    persistent_bytes: int = 0
    # Of a training step that runs in torch.
    held: Held | None = None

    def tokens_in(self, cache_bytes: int) -> int | None:
        """How many tokens that much cache holds, in requests of these sizes."""
        if not self.memory.kv_cache_bytes or not {"seq", "past"} <= self.dims.keys():
            return None
        tokens = self.dims.get("batch", 1) * (self.dims["seq"] + self.dims["past"])
        return max(cache_bytes, 0) * tokens // self.memory.kv_cache_bytes


class Footprints:
    def __init__(self, graph: Graph, runtime: str | None, weights_elsewhere: bool) -> None:
        """By default a decoder is served, a training step runs in torch, and a model in flash has an arena."""
        self._graph, self._recipe, self._weights_elsewhere = graph, recipe_of(graph), weights_elsewhere
        self._asked, is_usual = runtime, runtime is None and not weights_elsewhere
        self._server = server_named(runtime) if (is_usual or runtime in SERVERS) and is_decoder(graph) else None
        self._has_arena = runtime in ARENAS or (runtime is None and weights_elsewhere and not self._recipe.train)
        self._is_training = is_usual and self._recipe.train
        self._served = served(graph) if self._server and not lacks_base(graph) else None
        self._analysed = analyser(graph)
        # A variant of a few blocks is far quicker to make than the whole.
        self.has_quick_form = graph.base is not None and self._recipe.fixes_sizes
        self.has_quick_form &= not (self._served or self._has_arena)
        self._deriver = deriver_of(graph) if self.has_quick_form else None
        self.accepted_flags: set[str] = set()

    def at(self, dims: Mapping[str, int], is_quick: bool) -> Footprint:
        """Raises ModelError where it cannot run, or its memory is not known."""
        if self._asked in SERVERS and not self._server:
            raise ModelError(f"it is no decoder with a cache, so {self._asked} does not serve it. Drop --runtime")
        if self._served:
            stages = self._served.decoder.stages(dims)
            memory = max(self._served.decoder.memories(stages), key=sum)
            return Footprint(memory, self._runtime, self._note(stages), assumptions_of(stages) + self._served.notes)
        if is_quick and self._deriver:
            stages, fixed = self._deriver.stages(self._recipe, Sizes(dict(dims))), dict[str, int]()
        else:
            analysis, fixed = self._analysed(Sizes(dict(dims)))
            stages = [Stage(0, 1, [(1, analysis)])]
        sizes, first = self._note(stages) | fixed, stages[0].terms[0][1]
        require_running(stages)
        found = Footprint(max(map(_as_counted, stages), key=sum), self._runtime, sizes, first.assumptions)
        if self._is_training:
            return found._replace(held=held_in(stages, self._recipe))
        return self._in_arena(found, first) if self._has_arena else found

    def overhead_bytes(self, found: Footprint, device: Device) -> int:
        """What the runtime keeps back."""
        if self._server:
            return self._server.overhead_bytes(capacity_of(device), found.memory, self._recipe.cards)
        if found.held:
            return ALLOCATOR.overhead_bytes(found.held, device)
        return found.persistent_bytes

    def resident_bytes(self, found: Footprint) -> int:
        return found.memory.footprint_bytes - (found.memory.weight_bytes if self._weights_elsewhere else 0)

    @property
    def _runtime(self) -> str:
        if self._server:
            return self._server.name
        return _TRAINER if self._is_training else NO_RUNTIME

    def _note(self, stages: list[Stage]) -> dict[str, int]:
        """Notes the flags that the model answers to, and gives its sizes."""
        binding = stages[0].terms[0][1].shapes.binding
        self.accepted_flags |= binding.accepted_flags
        return binding.standard_dims

    def _in_arena(self, found: Footprint, analysis: Analysis) -> Footprint:
        try:
            arena = plan_arena(analysis, self._asked)
        except UnknownArenaError as error:
            raise ModelError(str(error)) from None
        if arena.not_tflm_reason:
            raise ModelError(f"{arena.not_tflm_reason.rstrip('.')}. `--runtime ideal` gives a lower bound")
        cache = min(found.memory.kv_cache_bytes, arena.planned_bytes)
        memory = Memory(found.memory.weight_bytes, cache, arena.planned_bytes - cache)
        bound = ["Its arena is the ideal one, which is a lower bound"] if arena.runtime == "ideal" else []
        assumptions = [*found.assumptions, *arena.assumptions, *bound]
        return Footprint(memory, arena.runtime, found.dims, assumptions, arena.persistent_bytes)


def _as_counted(stage: Stage) -> Memory:
    weights, cache = count_of(stage, "weight_bytes"), count_of(stage, "kv_cache_bytes")
    return Memory(weights, cache, count_of(stage, "footprint_bytes") - weights - cache)
