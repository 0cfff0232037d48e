"""Fixes a graph at its present sizes, so that a rewrite can change a shape and ignore the arithmetic behind it."""

from dataclasses import replace

from graphstore.ir.dtypes import is_worth_keeping
from graphstore.ir.graph import Graph, changed
from graphstore.rewrites.draft import Draft


def inline_branches(draft: Draft) -> Graph:
    """Of each `If`, the branch that counts takes its place."""
    nodes, costs, inlined = draft.nodes, draft.analysis.costs.nodes, False
    for node_id in reversed(draft.topology.order):
        node = nodes[node_id]
        if node.costed_as != "If" or not node.bodies or costs[node_id].executions == 0:
            continue
        members = {branch: draft.topology.scopes.get((node_id, branch), []) for branch in node.bodies}
        taken = [branch for branch in node.bodies if all(costs[n].executions != 0 for n in members[branch])]
        if len(taken) != 1:
            continue
        for member in members[taken[0]]:
            nodes[member] = replace(nodes[member], parent=node.parent, branch=node.branch)
        for result, output in zip(node.bodies[taken[0]].outputs, node.outputs):
            if output is not None:
                draft.insert(node_id, replace(draft.new_node(node_id, "Identity", [result], [output]), opset=1))
        draft.remove(node_id)
        draft.assumptions += draft.analysis.shapes.assumptions
        inlined = True
    return draft.finish(prune=True) if inlined else draft.analysis.graph


def fold_sizes(draft: Draft) -> Graph:
    """What follows from shapes alone becomes a constant, and so does a weight that the file fills from a shape."""
    has_changed = False
    for node_id in draft.topology.scopes[None, None]:
        rule, results = draft.rule(node_id), draft.results(node_id)
        if not draft.is_folded[node_id] or rule.traits.is_source or draft.nodes[node_id].bodies:
            continue
        is_stored_data = rule.traits.is_fill and draft.roles[results[0]] in ("weight", "buffer")
        is_known = all(_is_small_value(draft, t) and not draft.weight_behind(t) for t in results)
        if is_stored_data or is_known or (rule.traits.reads_only_shape and draft.nodes[node_id].opset is None):
            for tensor_id in results:
                draft.store(tensor_id)
            has_changed = True
        elif rule.traits.is_fill:  # or it would be taken for a weight, now that its shape is stored
            draft.tensors[results[0]] = changed(draft.tensors[results[0]], declared_role="constant")
    return draft.finish(prune=True) if has_changed else draft.analysis.graph


def _is_small_value(draft: Draft, tensor_id: int) -> bool:
    spec = draft.specs[tensor_id]
    return spec.known_value is not None and is_worth_keeping(spec.dtype, spec.elements or 0)
