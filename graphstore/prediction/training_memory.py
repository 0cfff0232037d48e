"""What a training run needs on a card beyond its live tensors.

`python -m benchmarks.training` fits the constants to the runs of Hugging Face's Ultra-Scale Playbook (Apache-2.0).
"""

from collections.abc import Sequence
from typing import NamedTuple

from graphstore.analysis.cost import trained_weights
from graphstore.analysis.results import Analysis
from graphstore.db.devices import Device
from graphstore.prediction.decoder import count_of, require_running
from graphstore.prediction.links import collectives_of
from graphstore.prediction.training_work import purpose_of
from graphstore.rewrites import Recipe
from graphstore.rewrites.deriver import Stage
from graphstore.rewrites.step import IN_FLIGHT

# CUDA's context and the libraries' workspaces.
_CONTEXT_BYTES = round(0.4 * 2**30)
# A freed block of the largest size, and one of half of it, stay reserved: the logits in float32 and in 16 bits.
_LARGEST_BLOCKS = 1.5
# torch's allocator gives its spare blocks back before it runs out. Few measured runs reserve more than this share.
_SPARE_UP_TO = 0.86


class Held(NamedTuple):
    """The bytes of the fullest card that its overhead depends on."""

    footprint: int
    largest_activation: int
    activations: int
    # The trained weights, if their gradients pass through buffers on the way to float32 or to other replicas.
    buffered_weights: int
    # The activations again, if micro-batches come and go in a pipeline.
    interleaved: int
    # What one micro-batch gathers and scatters, if no pipeline keeps the host from running ahead of the card.
    exchanged: int
    # What PEFT adds when it prepares a quantised model.
    widened: int = 0


class Allocator(NamedTuple):
    """The bytes reserved for each byte of `Held`'s activations, buffered weights, interleaved and exchanged."""

    fragmentation: float
    gradient_buffers: float
    # These two are spare blocks.
    interleaving: float
    exchange_buffers: float

    def overhead_bytes(self, held: Held, device: Device) -> int:
        """It does not fall as the sizes grow, with the footprint added, so `fit` can search over it."""
        scattered = self.fragmentation * held.activations + self.gradient_buffers * held.buffered_weights
        needed = _CONTEXT_BYTES + held.widened + max(scattered, _LARGEST_BLOCKS * held.largest_activation)
        spare = self.interleaving * held.interleaved + self.exchange_buffers * held.exchanged
        wanted = _CONTEXT_BYTES + scattered + spare
        if device.capacity_bytes is not None:
            wanted = min(wanted, _SPARE_UP_TO * device.capacity_bytes - held.footprint)
        return round(max(needed, wanted))


ALLOCATOR = Allocator(0.131, 1.05, 0.253, 0.184)


def held_in(stages: Sequence[Stage], recipe: Recipe) -> Held:
    """Raises ModelError if the step cannot run, or its memory is unknown."""
    require_running(list(stages))
    footprint, stage = max(((count_of(s, "footprint_bytes"), s) for s in stages), key=lambda pair: pair[0])
    activations, first = count_of(stage, "peak_activation_bytes"), stage.terms[0][1]
    sizes = (
        first.shapes.specs[t].bytes or 0 for t in first.costs.lifetimes if first.graph.tensors[t].name != IN_FLIGHT
    )
    is_buffered = recipe.gradients or ((recipe.data_parallel or 1) > 1 and (recipe.zero or 0) < 2)
    return Held(
        footprint,
        max(sizes, default=0),
        activations,
        sum(factor * _trained_bytes(analysis) for factor, analysis in stage.terms) if is_buffered else 0,
        activations if recipe.stages > 1 else 0,
        0 if recipe.stages > 1 else sum(factor * _exchanged(analysis, recipe) for factor, analysis in stage.terms),
        _widened(first) if recipe.lora and recipe.weights == "nf4" and recipe.loss != "chunked" else 0,
    )


def _widened(analysis: Analysis) -> int:
    """QLoRA in transformers holds the embedding and the head in float32, and autocast copies the head back to 16 bits.

    Trainers with a chunked loss do neither.
    """
    trained, specs = set(trained_weights(analysis.graph)), analysis.shapes.specs
    frozen = (specs[t] for t, role in enumerate(analysis.costs.roles) if role == "weight" and t not in trained)
    sizes = [spec.bytes or 0 for spec in frozen if spec.dtype in ("float16", "bfloat16")]
    return sum(sizes) + max(sizes, default=0)


def _trained_bytes(analysis: Analysis) -> int:
    return sum(analysis.shapes.specs[t].bytes or 0 for t in trained_weights(analysis.graph))


def _exchanged(analysis: Analysis, recipe: Recipe) -> int:
    """The whole tensors, of which a rank sends all parts but one."""
    groups = [each for n, each in collectives_of(analysis).items() if purpose_of(analysis, n, each, recipe) == "layers"]
    return round(sum(each.link_bytes * each.ranks / (each.ranks - 1) for each in groups) / recipe.micro_batch_count)
