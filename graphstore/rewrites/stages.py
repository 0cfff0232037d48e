"""Cuts a model between its blocks: into the stages of a pipeline, or short, so that a search need not repeat itself."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from itertools import accumulate, pairwise

from graphstore.analysis.blocks import find_blocks, weight_dependent
from graphstore.analysis.results import Analysis
from graphstore.errors import NotApplicableError
from graphstore.ir.graph import Graph, changed
from graphstore.ops.collectives import RECEIVE, SEND
from graphstore.rewrites.draft import START, Draft, renumbered

_LEAST_HEAD_IN_BLOCKS = 0.5


def blocks_by_stage(analysis: Analysis, stages: int, for_training: bool) -> list[range]:
    count = len(find_blocks(analysis))
    sizes = _balanced(count, _head_in_blocks(analysis), stages) if for_training else _even(count, stages)
    return [range(end - size, end) for end, size in zip(accumulate(sizes), sizes)]


def _even(count: int, stages: int) -> list[int]:
    """As vLLM has it: what is left over goes to the stages before the last, which also has the head."""
    sizes = [count // stages] * stages
    for stage in range(stages - 1 - count % stages, stages - 1):
        sizes[stage] += 1
    return sizes


def _balanced(count: int, head: float, stages: int) -> list[int]:
    """As nanotron has it, a stage takes blocks until it is past its share of the work. A small head does not count."""
    if head < _LEAST_HEAD_IN_BLOCKS:
        each, over = divmod(count, stages)
        return [each + 1] * over + [each] * (stages - over)
    ends = [min(max(int(stage * (count + head) / stages) + 1, stage), count) for stage in range(1, stages)]
    return [end - start for start, end in pairwise([0, *ends, count])]


def _head_in_blocks(analysis: Analysis) -> float:
    """How many blocks do as much work as what follows the last. Attention is left out, so that no size matters."""
    blocks, flowing, steps = find_blocks(analysis), weight_dependent(analysis), analysis.structure.steps
    work = {
        node_id: cost.macs or 0
        for node_id, cost in enumerate(analysis.costs.nodes)
        if cost.family in ("matmul", "convolution") and not flowing.issuperset(analysis.topology.reads[node_id])
    }
    head = sum(macs for node_id, macs in work.items() if steps[node_id] > steps[blocks[-1][-1]])
    return head * len(blocks) / max(sum(work.get(n, 0) for block in blocks for n in block), 1)


def block_kinds(analysis: Analysis) -> list[Hashable]:
    """Two blocks are of one kind if they run the same operators on the same sizes."""
    ops, is_folded = analysis.shapes.ops, analysis.costs.is_folded
    numbers: dict[Hashable, int] = {}

    def described(node_id: int) -> tuple[object, ...]:
        op = ops[node_id]
        return (
            op.costed_as,
            op.attributes,
            *((spec.dtype, spec.shape, spec.bytes) for spec in op.inputs + op.outputs if spec),
        )

    kinds = (tuple(described(n) for n in block if not is_folded[n]) for block in find_blocks(analysis))
    return [numbers.setdefault(kind, len(numbers)) for kind in kinds]


def distinct_stages(analysis: Analysis, stages: int, for_training: bool) -> dict[int, int]:
    """The first stage of each kind, with how many there are of it.

    Training goes at the pace of the slowest stage, so one that has only some of the first's blocks counts as the first.
    """
    kinds = block_kinds(analysis)
    if not kinds:
        return {0: 1}
    held = [Counter(kinds[blocks.start : blocks.stop]) for blocks in blocks_by_stage(analysis, stages, for_training)]
    firsts: dict[Hashable, int] = {}
    alike = Counter[int]()
    for stage, own in enumerate(held):
        if for_training and stage < stages - 1 and own <= held[0]:
            alike[0] += 1
        else:
            alike[firsts.setdefault((stage == 0, stage == stages - 1, frozenset(own.items())), stage)] += 1
    return dict(alike)


def cut_stage(draft: Draft, stage: int, stages: int, stride: int, for_training: bool) -> Graph:
    """One stage's nodes. It receives the results that it needs, and makes masks and positions again."""
    blocks = find_blocks(draft.analysis)
    if not blocks:
        raise NotApplicableError("it has no repeated blocks to cut between")
    steps = draft.analysis.structure.steps
    starts = [*(int(steps[block[0]]) for block in blocks), int(steps[blocks[-1][-1]]) + 1]
    own = blocks_by_stage(draft.analysis, stages, for_training)[stage]
    first, end = starts[own.start] if stage else 0, starts[own.stop] if stage < stages - 1 else len(steps)
    flowing = weight_dependent(draft.analysis)
    made = {
        t: int(steps[n])
        for t in sorted(flowing)
        if (n := draft.producer(t)) is not None and draft.nodes[n].parent is None
    }
    readers = draft.analysis.structure.readers

    def crossing(cut: int) -> list[int]:
        return [t for t, step in made.items() if step < cut and readers[t] and steps[readers[t][-1]] >= cut]

    elsewhere = {t for t, step in made.items() if not first <= step < end}
    _remove_results(draft, elsewhere, keeps_unread=stage == 0)
    group = {"ranks": 2, "stride": stride}
    if received := crossing(first):
        for tensor_id in received:
            draft.declare(tensor_id)
        draft.insert(START, draft.new_node(None, RECEIVE, [], received, **group))
    if sent := crossing(end):
        draft.append(draft.new_node(None, SEND, sent, [], **group))
    draft.assumptions.append(
        f"It is stage {stage} of {stages}, counted from 0, with {len(own)} of the {len(blocks)} blocks."
    )
    return _without_unread_caches(draft.finish(prune=True))


def _remove_results(draft: Draft, tensor_ids: set[int], keeps_unread: bool = True) -> None:
    for tensor_id in tensor_ids:
        if (producer := draft.producer(tensor_id)) is not None:
            draft.remove(producer)
    draft.outputs = [t for t in draft.outputs if t not in tensor_ids]
    for tensor_id in () if keeps_unread else draft.analysis.structure.stored:
        if not draft.analysis.structure.read_counts[tensor_id] and draft.producer(tensor_id) is None:
            draft.tensors[tensor_id] = changed(draft.tensors[tensor_id], is_stored=False)


def _without_unread_caches(graph: Graph) -> Graph:
    """Those of the blocks that are gone."""
    read = {t for node in graph.nodes for t in node.inputs}
    unread = {t for t in graph.inputs if graph.tensors[t].declared_role == "cache" and t not in read}
    graph = replace(graph, inputs=[t for t in graph.inputs if t not in unread])
    return (
        renumbered(graph, list(range(len(graph.nodes))), [t for t in range(len(graph.tensors)) if t not in unread])
        if unread
        else graph
    )


def shortenings(analysis: Analysis) -> list[tuple[int, tuple[int, ...]]]:
    """Ways to leave out repeated blocks, each with a factor, such that their counts add up to the whole model's.

    The first keeps the first and last block of each kind. Each other one has a block more, of one kind.
    """
    if analysis.shapes.reasons or analysis.shapes.runs:
        return [(1, ())]
    kinds, flowing = block_kinds(analysis), weight_dependent(analysis)
    spare: dict[Hashable, list[int]] = {}
    for number, (kind, block) in enumerate(zip(kinds, find_blocks(analysis))):
        if kind in kinds[:number] and kind in kinds[number + 1 :] and _ends_of(analysis, block, flowing):
            spare.setdefault(kind, []).append(number)
    spare = {kind: numbers for kind, numbers in spare.items() if len(numbers) > 2 * len(spare)}
    dropped = sorted(number for numbers in spare.values() for number in numbers)
    longer = [(len(numbers), tuple(n for n in dropped if n != numbers[0])) for numbers in spare.values()]
    return [(1 - len(dropped), tuple(dropped)), *longer]


def _ends_of(analysis: Analysis, block: list[int], flowing: set[int]) -> tuple[int, int] | None:
    """The one result that a block hands on, and the like tensor that it takes from the block before."""
    nodes, members = analysis.graph.nodes, set(block)
    made = [t for n in block for t in nodes[n].outputs if t is not None and t in flowing]
    handed_on = [t for t in made if not members.issuperset(analysis.structure.readers[t])]
    taken = [t for n in block for t in analysis.topology.reads[n] if t in flowing and t not in made]
    if len(handed_on) != 1 or not taken or analysis.shapes.specs[taken[0]] is not analysis.shapes.specs[handed_on[0]]:
        return None
    return taken[0], handed_on[0]


def shorten(draft: Draft, dropped: tuple[int, ...]) -> Graph:
    """Without these blocks. Each node is named by its first id, by which two shortened graphs can be compared."""
    blocks, flowing = find_blocks(draft.analysis), weight_dependent(draft.analysis)
    bypassed: dict[int | None, int] = {}
    for block in (blocks[number] for number in dropped):
        ends = _ends_of(draft.analysis, block, flowing)
        assert ends is not None
        taken, handed_on = ends
        bypassed[handed_on] = bypassed.get(taken, taken)
        _remove_results(draft, {t for n in block for t in draft.results(n) if t in flowing})
    gone = {n for number in dropped for n in blocks[number]}
    for node_id, node in enumerate(draft.nodes):
        if node_id not in gone:
            draft.nodes[node_id] = replace(
                node, name=str(node_id), inputs=tuple(bypassed.get(t, t) for t in node.inputs)
            )
    return _without_unread_caches(draft.finish(prune=True))
