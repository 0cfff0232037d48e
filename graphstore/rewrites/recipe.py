"""`derive`'s flags: which go together, their text, and the rewrites that they stand for."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from graphstore.errors import GraphstoreError, ModelError
from graphstore.ir.dtypes import DTYPES, parse_dtype
from graphstore.ir.graph import Graph
from graphstore.limits import MAX_RECIPE_COUNT
from graphstore.ops.training import OPTIMIZERS
from graphstore.rewrites.attention import canonicalise_attention
from graphstore.rewrites.backward import add_backward
from graphstore.rewrites.draft import is_quantized
from graphstore.rewrites.forward import LOSSES, add_adapters, training_mode
from graphstore.rewrites.fuse import fuse
from graphstore.rewrites.mixes import MIXES, quantize_as_mix
from graphstore.rewrites.retype import check_group_size, retype_activations, retype_cache, retype_weights
from graphstore.rewrites.serve import serve
from graphstore.rewrites.shard import shard, spread_experts
from graphstore.rewrites.specialise import fold_sizes, inline_branches
from graphstore.rewrites.stages import cut_stage
from graphstore.rewrites.step import Settings, complete_step

_COUNTS = (
    "tensor_parallel",
    "expert_parallel",
    "pipeline_parallel",
    "data_parallel",
    "micro_batches",
    "lora",
    "group_size",
)
_CHOICES: dict[str, tuple[Any, ...]] = {
    "optimizer": tuple(OPTIMIZERS),
    "loss": LOSSES,
    "master_weights": ("fp32", "none"),
    "gradients": ("fp32",),
    "zero": (0, 1, 2, 3),
}
# Each flag that means nothing without another.
_NEEDS = {
    **dict.fromkeys(["keep", "quantize"], "weights"),
    **dict.fromkeys(
        ["optimizer", "checkpoint", "freeze", "loss", "lora", "gradients", "data_parallel", "micro_batches"], "train"
    ),
    "lora_targets": "lora",
    "master_weights": "optimizer",
    "zero": "data_parallel",
}


class Step(NamedTuple):
    """A rewrite: a function from a draft of one valid graph, and these arguments, to another valid graph."""

    # None for one that only prepares the graph for others.
    flag: str | None
    rewrite: Callable[..., Graph]
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True)
class Recipe:
    serving: bool = False
    tensor_parallel: int | None = None
    expert_parallel: int | None = None
    pipeline_parallel: int | None = None
    weights: str | None = None
    group_size: int | None = None
    keep: tuple[str, ...] = ()
    quantize: tuple[str, ...] = ()
    activations: str | None = None
    kv: str | None = None
    train: bool = False
    loss: str | None = None
    lora: int | None = None
    lora_targets: tuple[str, ...] = ()
    optimizer: str | None = None
    master_weights: str | None = None
    gradients: str | None = None
    checkpoint: bool = False
    freeze: tuple[str, ...] = ()
    micro_batches: int | None = None
    data_parallel: int | None = None
    zero: int | None = None
    fuse: bool = False

    def checked(self) -> "Recipe":
        """With standard names for the types. Raises if the steps make no sense together."""
        recipe = replace(
            self,
            **{field.name: _cleaned(field.name, field.default, getattr(self, field.name)) for field in fields(self)},
        )
        for name, needed in _NEEDS.items():
            if recipe._gives(name) and not recipe._gives(needed):
                raise GraphstoreError(f"{_flag(name)} needs {_flag(needed)}")
        check_group_size(recipe.weights, recipe.group_size)
        if self.train and (self.serving or self.kv or (recipe.activations and is_quantized(recipe.activations))):
            raise GraphstoreError(
                "--train cannot go with --serving, --kv or quantised --activations. Derive two variants"
            )
        ranks, experts = self.tensor_parallel or 1, self.expert_parallel or 1
        if ranks % experts and (ranks > 1 or self.data_parallel):
            raise GraphstoreError(
                f"--expert-parallel shares the cards of --tensor-parallel, so {experts} must divide {ranks}"
            )
        if not recipe.text:
            raise GraphstoreError("there is nothing to derive. Give a step, such as --fuse or --weights int8")
        return recipe

    def _gives(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False and value != ()

    @property
    def text(self) -> str:
        words = []
        for name in (field.name for field in fields(self) if self._gives(field.name)):
            value = getattr(self, name)
            for item in value if isinstance(value, tuple) else [value]:
                words += [_flag(name)] if item is True else [_flag(name), str(item)]
        return shlex.join(words)

    @classmethod
    def from_text(cls, text: str) -> "Recipe":
        known = {_flag(field.name): field for field in fields(cls)}
        given: dict[str, Any] = {}
        try:
            words = iter(shlex.split(text))
            for field in map(known.__getitem__, words):
                if field.default is False:
                    given[field.name] = True
                elif field.default == ():
                    given[field.name] = (*given.get(field.name, ()), next(words))
                else:
                    given[field.name] = int(next(words)) if field.name in (*_COUNTS, "zero") else next(words)
        except (KeyError, StopIteration, ValueError):
            raise ModelError(f"its recipe {text!r} is not one that this release knows") from None
        return cls(**given).checked()

    def then(self, later: "Recipe") -> "Recipe":
        """The steps of both. Where both give a value, the later one holds."""
        given = {field.name: getattr(later, field.name) for field in fields(later) if later._gives(field.name)}
        return replace(replace(self, group_size=None) if later.weights else self, **given).checked()

    @property
    def stages(self) -> int:
        return self.pipeline_parallel or 1

    @property
    def cards(self) -> int:
        return max(self.tensor_parallel or 1, self.expert_parallel or 1) * self.stages * (self.data_parallel or 1)

    @property
    def micro_batch_count(self) -> int:
        """By default, as many as fill the pipeline."""
        return self.micro_batches or self.stages

    @property
    def fixes_sizes(self) -> bool:
        """Whether its variants hold at one binding only, since their nodes state sizes."""
        return self.serving or self.train or self.cards > 1

    @property
    def treats_blocks_alike(self) -> bool:
        """A pattern with a number may name one block."""
        patterns = self.keep + self.quantize + self.lora_targets + self.freeze
        return self.weights not in MIXES and not any(letter.isdigit() for letter in "".join(patterns))

    def preparation(self, stage: int) -> Iterator[Step]:
        """The steps that specialise the graph, give it its canonical form, and cut one stage out of it."""
        # A mix goes by whole rows and by the layer's place in the whole model.
        if self.weights in MIXES:
            yield Step("--weights", quantize_as_mix, (self.weights, self.keep, self.quantize))
        if not self.fixes_sizes:
            return
        yield Step(None, inline_branches)
        # Eager PyTorch runs attention as the model writes it.
        if self.serving or self.fuse or (self.tensor_parallel or 1) > 1:
            yield Step(None, canonicalise_attention)
        yield Step(None, fold_sizes)
        if self.stages > 1:
            yield Step("--pipeline-parallel", cut_stage, (stage, self.stages, self.cards // self.stages, self.train))

    def steps(self, stage: int) -> Iterator[Step]:
        ranks, experts = self.tensor_parallel or 1, self.expert_parallel or 1
        if self.serving:
            yield Step("--serving", serve)
        if self.train:
            yield Step("--train", training_mode, (self.loss or LOSSES[0],))
        if ranks > 1:
            yield Step("--tensor-parallel", shard, (ranks, experts, self.train))
        elif experts > 1:
            yield Step("--expert-parallel", spread_experts, (experts,))
        yield from self._retyping()
        if self.train:
            yield from self._training(stage)
        if self.fuse:
            yield Step("--fuse", fuse)

    def _retyping(self) -> Iterator[Step]:
        if self.weights and self.weights not in MIXES:
            yield Step("--weights", retype_weights, (self.weights, self.group_size, self.keep, self.quantize))
        if self.activations:
            yield Step("--activations", retype_activations, (self.activations,))
        if self.kv:
            yield Step("--kv", retype_cache, (self.kv,))

    def _training(self, stage: int) -> Iterator[Step]:
        if self.lora:
            yield Step("--train", add_adapters, (self.lora, self.lora_targets, self.fuse))
        yield Step("--train", add_backward, (self.checkpoint, self.freeze, self.fuse))
        settings = Settings(
            optimizer=self.optimizer,
            master_weights=self.master_weights,
            gradients="float32" if self.gradients else None,
            replicas=self.data_parallel or 1,
            stride=self.tensor_parallel or 1,
            zero=self.zero or 0,
            micro_batches=self.micro_batch_count,
            # Under 1F1B a stage starts one micro-batch for each stage from it to the last.
            in_flight=min(self.stages - stage, self.micro_batch_count),
        )
        if settings._replace(stride=1) != Settings():
            yield Step("--train", complete_step, (settings,))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _cleaned(name: str, default: Any, value: Any) -> Any:
    if default is False:
        return bool(value)
    if value is None:
        return default
    if default == ():
        texts = [_name(name, item) for item in ([value] if isinstance(value, str) else value)]
        return tuple(part.strip() for text in texts for part in (text.split(",") if name == "lora_targets" else [text]))
    if name in _COUNTS:
        if type(value) is not int or not 0 < value <= MAX_RECIPE_COUNT:
            raise GraphstoreError(f"{_flag(name)} must be a whole number from 1 to {MAX_RECIPE_COUNT:,}, not {value!r}")
        return value
    if name in _CHOICES:
        value = "fp32" if value == "float32" else value
        if value not in _CHOICES[name] or isinstance(value, bool | float):
            raise GraphstoreError(f"{_flag(name)} must be {' or '.join(map(str, _CHOICES[name]))}, not {value!r}")
        return value
    if name == "weights" and _name(name, value).lower() in MIXES:
        return value.lower()
    dtype = parse_dtype(_name(name, value))
    kinds = ("float", "int") if name == "activations" else ("float", "int", "block")
    if DTYPES[dtype].kind not in kinds or dtype.startswith("complex"):
        raise GraphstoreError(f"--{name} cannot be {dtype}. Use a type such as fp16, bf16, fp8 or int8")
    return dtype


def _name(name: str, text: Any) -> str:
    if not (isinstance(text, str) and text.isprintable()):
        raise GraphstoreError(f"{_flag(name)} must be a name, not {text!r}")
    return text
