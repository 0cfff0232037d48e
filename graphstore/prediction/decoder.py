"""A decoder as a server holds it: its memory and its work for any requests, from a few steps that are costed."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from graphstore.analysis.results import Analysis, Sizes
from graphstore.errors import ModelError
from graphstore.prediction.steps import Work, work_of
from graphstore.rewrites.deriver import Stage

StagesAt = Callable[[Sizes], list[Stage]]

DECODER_FLAGS = frozenset(["--dim batch", "--dim seq", "--dim past"])
# The most tokens in one step of a server. A longer prompt is cut into chunks.
STEP_TOKENS = 8192
# Enough that what a step reads once, such as a norm's scale, is small beside what each request does.
_PROBE_REQUESTS = 64
# A model with a short table of positions takes only the later ones.
_PROBE_LENGTHS = (1024, 16, 1)
# vLLM sizes its cache after sampling for this many requests, which holds about ten float32 copies of their logits.
_SAMPLER_BYTES_PER_WORD = 256 * 10 * 4


class Memory(NamedTuple):
    """Of one card."""

    weight_bytes: int
    kv_cache_bytes: int
    activation_bytes: int

    @property
    def footprint_bytes(self) -> int:
        return sum(self)


class Requests(NamedTuple):
    """What requests of one length ask of a deployment."""

    prompt: int
    generate: int
    prefill: Work
    # Of the middle step.
    decode: Work
    # For each kind of stage, with the cache of one finished request.
    memories: list[Memory]
    stages: int
    assumptions: list[str]


def count_of(stage: Stage, name: str) -> int:
    count = stage.total(name)
    if count is None:
        raise ModelError(stage.terms[0][1].costs.first_unknown_reason or f"its {name} is unknown")
    return count


def require_running(stages: list[Stage]) -> None:
    for analysis in (analysis for stage in stages for _, analysis in stage.terms):
        if analysis.shapes.failures:
            raise ModelError(analysis.costs.first_unknown_reason or next(iter(analysis.shapes.failures.values())))


def assumptions_of(stages: list[Stage]) -> list[str]:
    """Without those that say which stage it is."""
    texts = (text for stage in stages for text in stage.terms[0][1].assumptions)
    return list(dict.fromkeys(text for text in texts if not text.startswith("It is stage ")))


class Decoder:
    """Its methods raise ModelError where it cannot run, or a count is unknown."""

    def __init__(self, stages_at: StagesAt) -> None:
        self._stages_at = stages_at
        self._activation_bytes: list[int] = []

    def stages(self, dims: Mapping[str, int]) -> list[Stage]:
        stages = self._stages_at(Sizes(dict(dims)))
        require_running(stages)
        return stages

    def memories(self, stages: list[Stage]) -> list[Memory]:
        """The activations are those of the server's largest step, whatever the sizes of `stages`."""
        self._activation_bytes = self._activation_bytes or self._largest_step()
        return [
            Memory(count_of(stage, "weight_bytes"), count_of(stage, "kv_cache_bytes"), activations)
            for stage, activations in zip(stages, self._activation_bytes)
        ]

    def requests(self, prompt: int, generate: int) -> Requests:
        last = self.stages({"batch": 1, "seq": 1, "past": prompt + generate - 1})
        middle = self.stages({"batch": _PROBE_REQUESTS, "seq": 1, "past": prompt + (generate - 1) // 2})
        first = self.stages({"batch": 1, "seq": prompt, "past": 0})
        works = work_of(first, 1, prompt), work_of(middle, _PROBE_REQUESTS, _PROBE_REQUESTS)
        return Requests(prompt, generate, *works, self.memories(last), sum(s.alike for s in last), assumptions_of(last))

    def _largest_step(self) -> list[int]:
        for length in _PROBE_LENGTHS:
            try:
                stages = self.stages({"batch": STEP_TOKENS // length, "seq": length, "past": 0})
                break
            except ModelError:
                if length == _PROBE_LENGTHS[-1]:
                    raise
        return [_activation_bytes(stage) for stage in stages]


def _activation_bytes(stage: Stage) -> int:
    held = count_of(stage, "weight_bytes") + count_of(stage, "kv_cache_bytes")
    return max(count_of(stage, "footprint_bytes") - held, _SAMPLER_BYTES_PER_WORD * _vocabulary(stage.terms[0][1]))


def _vocabulary(analysis: Analysis) -> int:
    """The width of its logits; 0 for a stage that has none."""
    shapes = (analysis.shapes.specs[t].shape for t in analysis.graph.outputs if t not in analysis.costs.cache)
    return max((shape[-1] or 0 for shape in shapes if shape), default=0)
