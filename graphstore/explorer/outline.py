"""A model's nodes in the order of its modules, so that any group of them is a range of positions."""

from collections import defaultdict
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphstore.store import Store

Numbers = NDArray[Any]
Path = tuple[str, ...]
# In place of a node: the outside of the model.
OUTSIDE = -1

# Past this, the rest of a path is one name.
_MAX_LEVELS = 32
_CONTRACTIONS = ("attention", "matmul", "convolution")
# A gradient's attributes point at its forward node, so they differ between copies.
_NODES = """
SELECT op, family, coalesce(module, '') AS module, phase, coalesce(kernel_id, -1) AS kernel, topo_order AS step,
       coalesce(is_folded, is_constant) AS is_folded, coalesce(flops, 0)::DOUBLE AS flops,
       hash(op, dtype, input_shapes, output_shapes, nodes.flops, if(phase = 'backward', NULL, attributes))
         AS signature
FROM nodes WHERE model_id = {} ORDER BY node_id
"""
_EDGES = """
WITH t AS (SELECT tensor_id, is_input, is_output, producer_node_id FROM tensors WHERE model_id = {0})
SELECT coalesce(src_node_id, -1) AS src, dst_node_id AS dst, tensor_id FROM edges
WHERE model_id = {0} AND (src_node_id IS NOT NULL OR tensor_id IN (SELECT tensor_id FROM t WHERE is_input))
UNION ALL SELECT producer_node_id, -1, tensor_id FROM t WHERE is_output AND producer_node_id IS NOT NULL
"""


class Outline:
    """Lists and arrays are by position. Constants and shape arithmetic share that of the first node to need them."""

    def __init__(self, store: Store, model_id: int) -> None:
        nodes, edges = store.sql(_NODES.format(model_id)).to_numpy(), store.sql(_EDGES.format(model_id)).to_numpy()
        hosts = _hosts(nodes["is_folded"], nodes["step"], edges["src"], edges["dst"])
        is_drawn = hosts == np.arange(len(hosts))
        in_order = np.argsort(nodes["step"])
        drawn = in_order[is_drawn[in_order]].tolist()
        is_end = np.append(is_drawn, True)
        kept = is_end[edges["src"]] & is_end[edges["dst"]]
        modules = _modules(nodes, edges["src"][kept], edges["dst"][kept])
        paths, kernels = _paths(nodes, modules, drawn), nodes["kernel"].tolist()
        order = _by_module(drawn, paths, kernels)

        self.node_ids = np.array(order, int)
        self.paths = [paths[node] for node in order]
        self.kernels: list[int] = nodes["kernel"][self.node_ids].tolist()
        self.ops: list[str] = nodes["op"][self.node_ids].tolist()
        self.families: list[str] = nodes["family"][self.node_ids].tolist()
        self.signatures: list[int] = nodes["signature"][self.node_ids].tolist()
        self.steps, self.flops = nodes["step"][self.node_ids], nodes["flops"][self.node_ids]

        # One longer, so that OUTSIDE maps to itself.
        positions = np.full(len(hosts) + 1, OUTSIDE)
        positions[self.node_ids] = np.arange(len(order))
        self.position_of = positions[hosts]
        sources, targets = positions[edges["src"][kept]], positions[edges["dst"][kept]]
        by_target = np.lexsort((sources, targets))
        self.sources, self.targets = sources[by_target], targets[by_target]
        self.tensor_ids = edges["tensor_id"][kept][by_target]

    def __len__(self) -> int:
        return len(self.ops)

    @cached_property
    def _edge_lists(self) -> tuple[list[int], list[int], list[int]]:
        firsts = np.searchsorted(self.targets, np.arange(len(self) + 1))
        return self.sources.tolist(), self.targets.tolist(), firsts.tolist()

    def wiring(self, start: int, end: int) -> list[tuple[int, int]]:
        """The edges within a range, counted from its start."""
        sources, targets, firsts = self._edge_lists
        edges = range(firsts[start], firsts[end])
        return [(sources[edge] - start, targets[edge] - start) for edge in edges if start <= sources[edge] < end]

    def longest_path(self, costs: Numbers) -> Numbers:
        """The nodes of the costliest chain, by a cost that `critical_path` does not know."""
        sources, _, firsts = self._edge_lists
        totals, before, order = [*costs.tolist(), -1], [OUTSIDE] * len(self), np.argsort(self.steps).tolist()
        for at in order:
            before[at] = max(sources[firsts[at] : firsts[at + 1]], key=totals.__getitem__, default=OUTSIDE)
            totals[at] += max(totals[before[at]], 0)
        path, at = [], max(reversed(order), key=totals.__getitem__, default=OUTSIDE)
        while at != OUTSIDE:
            path.append(at)
            at = before[at]
        return self.node_ids[path]


def _hosts(is_folded: Numbers, steps: Numbers, sources: Numbers, targets: Numbers) -> Numbers:
    """For each node, the one that is drawn for it. A constant that nothing needs stands for itself."""
    hosts = np.arange(len(steps))
    is_feeding = (sources != OUTSIDE) & (targets != OUTSIDE) & is_folded[sources] if len(steps) else []
    feeds = sorted(zip(sources[is_feeding].tolist(), targets[is_feeding].tolist()), key=lambda e: -steps[e[1]])
    # The last to be written is the earliest reader's, and a reader has its own host by then.
    for source, target in feeds:
        hosts[source] = hosts[target]
    return hosts


def _modules(nodes: dict[str, Numbers], sources: Numbers, targets: Numbers) -> list[Path]:
    """An optimiser's new nodes have no module. Each joins the one that holds both what it reads and its reader."""
    split = {module: tuple(module.split(".", _MAX_LEVELS)) if module else () for module in set(nodes["module"])}
    own = [split[module] for module in nodes["module"]]
    if all(split.values()) or not any(split.values()):
        return own
    is_inner, steps = (sources != OUTSIDE) & (targets != OUTSIDE), nodes["step"].tolist()
    links = set(zip(sources[is_inner].tolist(), targets[is_inner].tolist()))
    # The nearest module on each side: that of the last node to feed it, and of the first to read it.
    before, after, readers = list(own), list(own), defaultdict(list)
    for source, target in sorted((link for link in links if not own[link[1]]), key=lambda link: steps[link[0]]):
        before[target] = before[source] or before[target]
    for source, target in sorted((link for link in links if not own[link[0]]), key=lambda link: -steps[link[1]]):
        after[source] = after[target] or after[source]
        readers[source].append(target)
    modules = list(own)
    for node, (reader, *others) in readers.items():
        modules[node] = _shared(before[node], after[node])
        # A fused attention begins its layer, so what it reads is still the layer before.
        if not others and own[reader] and nodes["family"][node] in _CONTRACTIONS:
            modules[node] = _numbered_block(own[reader], len(modules[node])) or modules[node]
    return modules


def _shared(one: Path, other: Path) -> Path:
    return tuple(name for name, _ in takewhile(lambda names: names[0] == names[1], zip(one, other)))


def _numbered_block(path: Path, level: int) -> Path:
    """The outermost block such as layers.3 that `path` lies in, from `level` down."""
    return next((path[: place + 1] for place in range(level, len(path)) if path[place].isdigit()), ())


def _paths(nodes: dict[str, Numbers], modules: list[Path], drawn: list[int]) -> list[Path]:
    """A training step's phases are its top modules. A kernel lies whole in the module of its costliest node."""
    paths = list(modules)
    if len(set(nodes["phase"])) > 1:
        paths = [(phase or "", *module) for phase, module in zip(nodes["phase"].tolist(), modules)]
    kernels = defaultdict(list)
    for node, kernel in zip(drawn, nodes["kernel"][drawn].tolist()):
        if kernel >= 0:
            kernels[kernel].append(node)
    for members in kernels.values():
        path = paths[max(members, key=nodes["flops"].__getitem__)]
        for node in members:
            paths[node] = path
    return paths


def _by_module(drawn: list[int], paths: list[Path], kernels: list[int]) -> list[int]:
    """Each module and kernel comes whole, where its first node runs."""
    firsts: dict[Path | int, int] = {}
    ranks: dict[Path, Path | tuple[int, ...]] = {}
    keys = []
    for step, node in enumerate(drawn):
        if (path := paths[node]) not in ranks:
            ranks[path] = tuple(firsts.setdefault(path[: level + 1], step) for level in range(len(path)))
        keys.append((*ranks[path], step if kernels[node] < 0 else firsts.setdefault(kernels[node], step), step))
    return [drawn[key[-1]] for key in sorted(keys)]
