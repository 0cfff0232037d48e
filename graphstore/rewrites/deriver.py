"""Makes a base's variants: specialises it at some sizes, then runs a recipe's rewrites, analysing after each."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphstore.analysis import analyse, analyse_as_it_stands
from graphstore.analysis.bind import Binder
from graphstore.analysis.memory import live_bytes
from graphstore.analysis.results import Analysis, Sizes
from graphstore.errors import NotApplicableError
from graphstore.ir.dims import size_of, symbols_in
from graphstore.ir.graph import Condition, Graph, changed
from graphstore.metrics import exact_sum
from graphstore.rewrites.draft import Draft
from graphstore.rewrites.recipe import Recipe, Step
from graphstore.rewrites.stages import distinct_stages, shorten, shortenings

# Rewrites need shapes. These stand in for sizes that are not bound, or at which the base cannot run.
_PROBE_SIZES = {"batch": 3, "seq": 8, "past": 7, "height": 256, "width": 256}
_OTHER_PROBE_SIZE = 16
# Of the graphs on the way to earlier variants, which a search shares between its recipes.
_MAX_NODES_REMEMBERED = 60_000


class Stage(NamedTuple):
    """One stage of a variant's pipeline, or the whole of a variant that has none, from short graphs."""

    number: int
    # How many stages are like it. In training, that includes those that have only some of its blocks.
    alike: int
    # A count of the stage is the sum of that count in these graphs, each times its factor. One may be negative.
    terms: list[tuple[int, Analysis]]
    # The same graphs before they were fused. Which nodes join depends on the peak, and so on the number of blocks.
    unfused: Sequence[Analysis] = ()

    def total(self, name: str) -> int | None:
        """A total of `model_summary` that counts work or bytes."""
        if name == "peak_activation_bytes":
            return self._peak()
        if name == "footprint_bytes":
            peaks = exact_sum(_times(factor, analysis, "peak_activation_bytes") for factor, analysis in self.terms)
            footprints = exact_sum(_times(factor, analysis, name) for factor, analysis in self.terms)
            return None if peaks is None else exact_sum([footprints, -peaks, self._peak()])
        return exact_sum(_times(factor, analysis, name) for factor, analysis in self.terms)

    def _peak(self) -> int | None:
        """The largest sum at a node that all the graphs have, since the peak lies at one end of a run of blocks."""
        if len(self.terms) == 1:
            return self.terms[0][1].costs.totals["peak_activation_bytes"]
        factors, graphs = zip(*self.terms)
        shortest = _live_by_node(graphs[0])
        curves = [_live_by_node(analysis) for analysis in self.unfused or graphs]

        def added_at(key: Hashable) -> int:
            return sum(factor * (curve[key] - curves[0][key]) for factor, curve in zip(factors, curves))

        return max((shortest[key] + added_at(key) for key in set(shortest).intersection(*curves)), default=None)


def _times(factor: int, analysis: Analysis, name: str) -> int | None:
    count = analysis.costs.totals[name]
    return None if count is None else factor * count


def _live_by_node(analysis: Analysis) -> dict[Hashable, int]:
    live = live_bytes(analysis.shapes, analysis.costs.lifetimes)
    found: dict[Hashable, int] = {}
    seen = Counter[Hashable]()
    for node_id, size in zip(analysis.topology.order, [] if live is None else live.tolist()):
        node = analysis.graph.nodes[node_id]
        seen[node.name, node.phase] += 1
        found[node.name, node.phase, seen[node.name, node.phase]] = size
    return found


class _Progress(NamedTuple):
    analysis: Analysis
    # The flags that did not apply, each with the reason.
    skipped: tuple[tuple[str, str], ...] = ()


class Deriver:
    def __init__(self, base: Graph, at_sizes: Callable[[Graph, Sizes], Graph] = lambda graph, sizes: graph) -> None:
        """`at_sizes` gives the base as it is at some sizes, for one whose graph depends on them."""
        if base.metadata.get("built_from") == "weights":
            raise NotApplicableError(base.conditions[0].message)
        if base.recipe is not None:
            raise NotApplicableError(
                "it is rewritten already, and names no base. Derive from the model that it came from"
            )
        # Times and places were measured on the base, and kernels are formed anew.
        nodes = [
            node
            if (node.execution_time_us, node.device, node.exec_order, node.kernel) == (None,) * 4
            else changed(node, execution_time_us=None, device=None, exec_order=None, kernel=None)
            for node in base.nodes
        ]
        self._base, self._at_sizes = replace(base, nodes=nodes), at_sizes
        self._latest: Analysis | None = None
        self._remembered: OrderedDict[Hashable, _Progress] = OrderedDict()
        self._nodes_remembered = 0
        # Called with the result of each rewrite, as tests do to verify it.
        self.after_each: Callable[[Analysis], None] = lambda analysis: None

    def base_at(self, sizes: Sizes) -> Analysis:
        key = (_key(sizes), "base")
        if key not in self._remembered:
            self._latest = analyse_as_it_stands(self._at_sizes(self._base, sizes), sizes, self._latest)
            self._remember(key, _Progress(self._latest))
        return self._remembered[key].analysis

    def variant(self, recipe: Recipe, sizes: Sizes) -> Analysis:
        """Of a pipeline, the stage that needs the most memory. A step that does not apply becomes an assumption."""
        number = 0
        if recipe.stages > 1:
            number = max(self.stages(recipe, sizes), key=lambda stage: stage.total("footprint_bytes") or 0).number
        steps = (*recipe.preparation(number), *recipe.steps(number))
        return self._finished(recipe, sizes, self._run(sizes, steps), steps)

    def stages(self, recipe: Recipe, sizes: Sizes) -> list[Stage]:
        """Each kind of stage, for a search. It takes as long however often a block repeats."""
        whole = self._run(sizes, tuple(recipe.preparation(0))[: -1 if recipe.stages > 1 else None]).analysis
        found = []
        kinds = distinct_stages(whole, recipe.stages, recipe.train) if recipe.stages > 1 else {0: 1}
        for number, alike in kinds.items():
            preparation, terms, unfused = tuple(recipe.preparation(number)), [], []
            prepared = self._run(sizes, preparation).analysis
            is_alike = recipe.fixes_sizes and recipe.treats_blocks_alike
            for factor, dropped in prepared.structure.once(_shortenings, prepared) if is_alike else [(1, ())]:
                steps = (*preparation, *([Step(None, shorten, (dropped,))] if dropped else []), *recipe.steps(number))
                terms.append((factor, self._finished(recipe, sizes, self._run(sizes, steps), steps)))
                if recipe.train and recipe.fuse:
                    unfused.append(self._run(sizes, steps[:-1]).analysis)
            found.append(Stage(number, alike, terms, unfused))
        return found

    def _remember(self, key: Hashable, progress: _Progress) -> None:
        self._remembered[key] = progress
        self._nodes_remembered += len(progress.analysis.graph.nodes)
        while len(self._remembered) > 2 and self._nodes_remembered > _MAX_NODES_REMEMBERED:
            _, oldest = self._remembered.popitem(last=False)
            self._nodes_remembered -= len(oldest.analysis.graph.nodes)

    def _run(self, sizes: Sizes, steps: Sequence[Step]) -> _Progress:
        key = (_key(sizes), tuple(steps))
        if key in self._remembered:
            self._remembered.move_to_end(key)
            return self._remembered[key]
        progress = (
            self._rewritten(self._run(sizes, steps[:-1]), steps[-1]) if steps else _Progress(self._specialised(sizes))
        )
        self._remember(key, progress)
        return progress

    def _rewritten(self, before: _Progress, step: Step) -> _Progress:
        if step.flag in dict(before.skipped):
            return before
        try:
            graph = step.rewrite(Draft(before.analysis), *step.arguments)
        except NotApplicableError as error:
            if step.flag == "--train":  # its earlier rewrites have changed the graph
                raise NotApplicableError(f"--train does not apply: {error}") from None
            return before._replace(skipped=(*before.skipped, (step.flag or "", str(error))))
        if graph is before.analysis.graph:
            return before
        analysis = analyse_as_it_stands(graph, Sizes(), before.analysis)
        self.after_each(analysis)
        return before._replace(analysis=analysis)

    def _specialised(self, sizes: Sizes) -> Analysis:
        """The base with its sizes written into it, so that what is made of it has them too."""
        analysis = self.base_at(sizes)
        if _hindrance(analysis):
            probed = self.base_at(Sizes(sizes.dims | _probe_sizes(analysis.graph, sizes), sizes.input_shapes))
            analysis = analysis if probed.shapes.failures else probed
        binding = analysis.shapes.binding
        graph = replace(analysis.graph, dims=binding.dims, guessed_dims=binding.guessed, specialised_dims=binding.dims)
        return replace(analysis, graph=graph)

    def _finished(self, recipe: Recipe, sizes: Sizes, progress: _Progress, steps: Sequence[Step]) -> Analysis:
        skipped = [f"{flag} does not apply: {reason}" for flag, reason in progress.skipped]
        if skipped and len(skipped) == len({step.flag for step in steps} - {None}):
            raise NotApplicableError("; ".join(skipped))
        base, made = self.base_at(sizes), progress.analysis.graph
        graph = replace(
            made,
            recipe=recipe.text,
            assumptions=made.assumptions + [f"{reason}." for reason in skipped],
            dims=base.shapes.binding.dims,
            guessed_dims=base.shapes.binding.guessed,
            specialised_dims=made.specialised_dims if recipe.fixes_sizes else None,
        )
        if graph.dims == made.dims and not progress.analysis.structure.nodes_that(lambda rule: rule.traits.quantizes):
            binding = replace(progress.analysis.shapes.binding, accepted_flags=base.shapes.binding.accepted_flags)
            costs = replace(progress.analysis.costs, totals=progress.analysis.costs.totals | {"flash_bytes": None})
            return replace(
                progress.analysis, graph=graph, shapes=replace(progress.analysis.shapes, binding=binding), costs=costs
            )
        if recipe.fixes_sizes and base.shapes.failures and (reason := base.costs.first_unknown_reason):
            graph.conditions = [Condition("0", reason), *graph.conditions]
        return analyse(graph, Sizes())


def _shortenings(structure: object, analysis: Analysis) -> list[tuple[int, tuple[int, ...]]]:
    return shortenings(analysis)


def _key(sizes: Sizes) -> Hashable:
    return frozenset(sizes.dims.items()), frozenset(sizes.input_shapes.items())


def _hindrance(analysis: Analysis) -> bool:
    """Whether a size is not bound, or a node cannot run."""
    shapes = analysis.shapes
    fails = any(analysis.costs.nodes[node_id].executions != 0 for node_id in shapes.failures)
    return fails or any(shapes.specs[t].elements is None for t in analysis.graph.inputs)


def _probe_sizes(graph: Graph, sizes: Sizes) -> dict[str, int]:
    binder = Binder(graph, sizes)
    is_bound = all(binder.input_spec(graph.tensors[t]).elements is not None for t in graph.inputs)
    # Where only some are missing, the others stay as they are.
    kept = {} if is_bound else binder.binding.standard_dims
    dims = {
        name: size
        for name, size in _PROBE_SIZES.items()
        if f"--dim {name}" in binder.binding.accepted_flags and name not in kept
    }
    bound = Binder(graph, Sizes(sizes.dims | dims, sizes.input_shapes)).sizes
    texts = {dim for t in graph.inputs for dim in graph.tensors[t].declared_shape or () if isinstance(dim, str)}
    unbound = (name for text in texts if size_of(text, bound) is None for name in symbols_in(text))
    return dims | {name: _OTHER_PROBE_SIZE for name in unbound if name not in bound}
