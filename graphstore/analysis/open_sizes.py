"""What the data decides: sizes, branches and trip counts. Each has a name, so that `--dim` can give it."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from math import prod
from typing import NamedTuple

from graphstore.analysis.findings import Findings
from graphstore.analysis.results import Cause
from graphstore.ir.spec import spec_of
from graphstore.ops.evaluation import MALFORMED
from graphstore.ops.registry import Op, UnknownError, traits_of

_MAX_TENSORS_TRACED = 64


class _Selection(NamedTuple):
    """The first node to select by a mask. The others that use the mask, or its opposite, follow it."""

    node_id: int
    # The share of the mask that is true.
    share: Fraction | None
    cause: Cause


class OpenSizes:
    def __init__(self, walk: Findings) -> None:
        self._walk = walk
        self._selections: dict[int, _Selection] = {}

    @cached_property
    def _stems(self) -> list[str]:
        stems = [re.sub(r"\W+", "_", node.name, flags=re.ASCII).strip("_") or "node" for node in self._walk.graph.nodes]
        uses = Counter(stems)
        return [stem if uses[stem] == 1 else f"{stem}_{node_id}" for node_id, stem in enumerate(stems)]

    def name(self, node_id: int, what: str) -> str:
        return f"{self._stems[node_id]}_{what}"

    def advice(self, deciders: Sequence[int | None], own_flags: str) -> str:
        """The flags of the one-integer inputs that alone decide these values, or else the node's own."""
        walk = self._walk
        pending, flags = [t for t in deciders if t is not None], []
        for tensor_id in pending:  # grows as producers are met
            if walk.specs[tensor_id].known_value is not None:
                continue
            tensor, producer = walk.graph.tensors[tensor_id], walk.topology.producers[tensor_id]
            if tensor_id in walk.graph.inputs and walk.binder.is_switch(tensor):
                flags.append(walk.binder.flag(tensor.name, "N"))
            elif producer is not None and traits_of(walk.graph.nodes[producer].costed_as).inference.fold:
                pending += walk.topology.reads[producer]
            else:
                return own_flags
            if len(pending) > _MAX_TENSORS_TRACED:
                return own_flags
        return " ".join(dict.fromkeys(flags)) or own_flags

    def bind(self, node_id: int, op: Op, cause: Cause | None) -> Cause:
        """Gives the node's outputs the sizes that were asked for. With no `cause`, the data decides them."""
        walk, node, rule = self._walk, self._walk.graph.nodes[node_id], traits_of(op.costed_as)
        unknown = [
            (slot, tensor_id, axis)
            for slot, tensor_id in enumerate(node.outputs)
            if tensor_id is not None
            for axis, size in enumerate(walk.specs[tensor_id].shape or ())
            if size is None
        ]
        if cause and not (unknown and walk.binder.has_other_names):
            return cause
        # An operator with a maximum has one open size, wherever that shows.
        named = unknown[:1] if rule.inference.max_size and not cause else unknown
        sizes, missing = [], []
        for slot, tensor_id, axis in named:
            name = self.name(node_id, f"out{slot}_dim{axis}" if slot else f"dim{axis}")
            declared = walk.binder.inner_name(walk.graph.tensors[tensor_id], axis)
            size = walk.binder.open_size(name, is_offered=cause is None)
            sizes.append(walk.binder.sizes.get(declared) if size is None and declared else size)
            if sizes[-1] is None:
                missing.append(
                    walk.binder.flag(declared if declared and not walk.binder.is_invented(declared) else name)
                )
        if cause is None:
            cause = self._cause(node_id, " ".join(missing))
            if unknown and rule.inference.max_size:
                with suppress(UnknownError, *MALFORMED):
                    size, cause = self._selected(node_id, op, sizes[0], cause, " ".join(missing))
                    sizes = [size]
                sizes *= len(unknown)
            elif rule.traits.is_view and unknown:
                sizes = self._reshaped(node_id, op, sizes)
        for (_, tensor_id, axis), size in zip(unknown, sizes):
            spec = walk.specs[tensor_id]
            shape = spec.shape or ()
            walk.specs[tensor_id] = spec_of(spec.dtype, (*shape[:axis], size, *shape[axis + 1 :]))
        return cause

    def _cause(self, node_id: int, flags: str) -> Cause:
        node = self._walk.graph.nodes[node_id]
        # The values of the first input are rarely what decides, unless there is no other.
        deciders = [t for t in node.inputs if t is not None and len(self._walk.specs[t].shape or ()) <= 1]
        flags = self.advice(deciders, flags) if len(deciders) >= max(len(node.inputs) - 1, 1) else flags
        advice = f": pass {flags}" if flags else ""
        return Cause(
            f"the output shape of {node.label} depends on the data{advice}",
            assumption=f"The output of {node.label} depends on the data, and is sized as the file declares{advice}.",
        )

    def _selected(self, node_id: int, op: Op, size: int | None, cause: Cause, flags: str) -> tuple[int | None, Cause]:
        walk, node, rule = self._walk, self._walk.graph.nodes[node_id], traits_of(op.costed_as)
        assert rule.inference.max_size
        limit = rule.inference.max_size(op)
        if size is not None and size > limit:
            walk.failures[node_id] = text = f"{node.label} gives at most {limit:,} results at these sizes, not {size:,}"
            return None, Cause(text, trusts_declared=False)
        if size is None and rule.inference.states_max_size and rule.inference.states_max_size(op):
            if limit:
                walk.assumed[node_id] = (
                    f"The results of {node.label} are taken at their maximum, {limit:,}: pass {flags}."
                )
            return limit, cause
        if rule.inference.mask_slot is None or (mask := node.inputs[rule.inference.mask_slot]) is None or not limit:
            return size, cause
        mask, is_opposite = self._origin(mask)
        first = self._selections.get(mask)
        if first is None or first.node_id == node_id:
            share = None if size is None else Fraction(limit - size if is_opposite else size, limit)
            self._selections[mask] = _Selection(node_id, share, cause)
        elif size is None and first.share is not None:
            return int(limit * (1 - first.share if is_opposite else first.share)), cause
        elif size is None:
            return None, first.cause
        return size, cause

    def _origin(self, mask: int) -> tuple[int, bool]:
        """The tensor with the same share of true elements that a mask was made from, and whether it was negated."""
        walk, is_opposite = self._walk, False
        while (producer := walk.topology.producers[mask]) is not None and walk.topology.reads[producer]:
            rule, source = traits_of(walk.graph.nodes[producer].costed_as), walk.topology.reads[producer][0]
            keeps_truth = rule.traits.is_cast and "bool" in (walk.specs[source].dtype, walk.specs[mask].dtype)
            if not (rule.traits.negates or rule.traits.is_view or rule.traits.repeats or keeps_truth):
                break
            mask, is_opposite = source, is_opposite != rule.traits.negates
        return mask, is_opposite

    def _reshaped(self, node_id: int, op: Op, sizes: list[int | None]) -> list[int | None]:
        """A view keeps its elements, so its last open size follows from the others."""
        source, view = op.inputs[0], op.outputs[0]
        if not source or not view or not source.elements or sizes.count(None) > 1:
            return sizes
        others = prod(size for size in (*(view.shape or ()), *sizes) if size is not None)
        rest = source.elements // (others or 1) if None in sizes else 1
        if others * rest == source.elements:
            return [rest if size is None else size for size in sizes]
        label = self._walk.graph.nodes[node_id].label
        self._walk.failures[node_id] = f"{label} has {source.elements:,} elements, which do not fill the sizes given"
        return [None] * len(sizes)
