"""Graph patterns, in the path syntax of Cypher and GQL: parsed, then compiled to one plain SQL statement."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Connection

from graphstore.db.spelling import quoted, sql_text
from graphstore.errors import QueryError, did_you_mean
from graphstore.limits import MAX_PATTERN_CHARACTERS, MAX_PATTERN_EDGES, MAX_PATTERN_HOPS, MAX_PATTERN_NODES

_TOKEN = re.compile(
    r"\s*+(?:(?P<word>[A-Za-z_][\w.]*+(?:::\w[\w.]*+)?)|(?P<number>\d{1,9}+)|`(?P<quoted>[^`]++)`|(?P<mark>\.\.|.))",
    re.A | re.S,
)
_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_OWN_COLUMNS = ("model", "flops", "memory_bytes")
# What exporters scatter between the operators that matter.
_VIEWS = "('Reshape', 'Flatten', 'Squeeze', 'Unsqueeze', 'Identity', 'Dropout', 'Cast', 'BitCast')"
_COMMON_LABELS = frozenset("Add Mul Reshape Transpose Constant Unsqueeze elementwise movement constant".split())
_FUSED_ACTIVATIONS = frozenset("activation Relu Clip Tanh Sigmoid Sign LeakyRelu HardSigmoid HardSwish Gelu".split())
# One key for a node of any model. Joining on two columns tempts the planner to join on the model alone.
_KEY = "(model_id::BIGINT << 32) + {}"


class Edge(NamedTuple):
    source: str
    target: str
    slot: int | None = None
    hops: tuple[int, int] = (1, 1)


@dataclass(slots=True)
class Pattern:
    # Each variable's choices of labels. It must match one label of each choice. An unnamed one is _1, _2 and so on.
    labels: dict[str, list[tuple[str, ...]]] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.pattern, self.place = text, Pattern(), 0
        self.tokens = [(kind, m[kind], m.start(kind)) for m in _TOKEN.finditer(text) if (kind := m.lastgroup)]
        self.tokens.append(("end", "", len(text.rstrip())))
        self.place = 1 if self.tokens[0][1].upper() == "MATCH" else 0

    def error(self, problem: str, back: int = 0) -> QueryError:
        at = self.tokens[self.place - back][2]
        shown = re.sub(r"\s", " ", self.text)[max(at - 60, 0) : at + 40]
        return QueryError(f"the pattern {problem} at character {at + 1}:\n  {shown}\n  {' ' * min(at, 60)}^")

    def accept(self, mark: str) -> bool:
        found = self.tokens[self.place][:2] == ("mark", mark)
        self.place += 1 if found else 0
        return found

    def expect(self, mark: str, wanted: str = "") -> None:
        if not self.accept(mark):
            raise self.error(f"needs {wanted or repr(mark)}")

    def take(self, *kinds: str) -> str | None:
        kind, value, _ = self.tokens[self.place]
        self.place += 1 if kind in kinds else 0
        return value if kind in kinds else None

    def parse(self) -> Pattern:
        while True:
            left = self.node()
            while self.tokens[self.place][:2] in (("mark", "-"), ("mark", "<")):
                is_backward, slot, hops = self.arrow()
                right = self.node()
                if right == left:
                    raise self.error("leads from a node to itself, which no graph does,", back=1)
                self.pattern.edges.append(Edge(*((right, left) if is_backward else (left, right)), slot, hops))
                if len(self.pattern.edges) > MAX_PATTERN_EDGES:
                    raise self.error(f"passes the limit of {MAX_PATTERN_EDGES} edges", back=1)
                left = right
            if self.tokens[self.place][0] == "end":
                return self.pattern
            self.expect(",", "'->', '<-', ',' or its end")

    def node(self) -> str:
        self.expect("(", "a node, such as (a:Conv),")
        labels, name = self.pattern.labels, self.take("word")
        if name is not None and name not in labels:
            # SQL does not tell names apart by their case.
            taken = {column.lower() for other in labels for column in (other, f"{other}_name")}.union(_OWN_COLUMNS)
            if not _NAME.fullmatch(name) or not taken.isdisjoint([name.lower(), f"{name.lower()}_name"]):
                raise self.error(f"needs another name for the variable {name!r}", back=1)
        name = name or f"_{[other[0] for other in labels].count('_') + 1}"
        choices = labels.setdefault(name, [])
        if len(labels) > MAX_PATTERN_NODES:
            raise self.error(f"passes the limit of {MAX_PATTERN_NODES} nodes", back=1)
        if self.accept(":"):
            choice = [self.label()]
            while self.accept("|"):
                self.accept(":")
                choice.append(self.label())
            choices.append(tuple(choice))
        self.expect(")", "')'" if choices else "':' or ')'")
        return name

    def label(self) -> str:
        if (label := self.take("word", "quoted")) is None:
            raise self.error("needs a label, such as Conv or matmul,")
        return label

    def arrow(self) -> tuple[bool, int | None, tuple[int, int]]:
        is_backward, slot, hops = self.accept("<"), None, (1, 1)
        self.expect("-")
        if self.accept("["):
            if self.accept("*"):
                hops = self.hops()
            elif (number := self.take("number")) is not None:
                slot = int(number)
            self.expect("]", "an input slot such as [1], hops such as [*1..3], or ']'")
            self.expect("-")
        else:
            self.accept("-")
        if not is_backward:
            self.expect(">", "a direction, '->' or '<-',")
        return is_backward, slot, hops

    def hops(self) -> tuple[int, int]:
        least = self.take("number")
        most = self.take("number") if self.accept("..") else least
        if most is None:
            raise self.error("needs a bound on the hops, as in [*1..3],")
        if not 1 <= int(least or 1) <= int(most) <= MAX_PATTERN_HOPS:
            raise self.error(f"needs hops from 1 to {MAX_PATTERN_HOPS}, the fewer first,", back=1)
        return int(least or 1), int(most)


def parse(text: str) -> Pattern:
    if len(text) > MAX_PATTERN_CHARACTERS:
        raise QueryError(f"the pattern passes the limit of {MAX_PATTERN_CHARACTERS:,} characters")
    return _Parser(text).parse()


def check_labels(connection: Connection, pattern: Pattern) -> None:
    known = {label for (label,) in connection.execute("FROM _labels()").fetchall()}
    for label in (label for choices in pattern.labels.values() for choice in choices for label in choice):
        if label not in known:
            same = [other for other in sorted(known) if other.lower() == label.lower()]
            hint = did_you_mean(same[0], same) if same else did_you_mean(label, known)
            raise QueryError(
                f"{label!r} is no operator or family.{hint or ' `graphstore query op_inventory` lists some.'}"
            )


def models_condition(names: Sequence[str] | None, tags: Sequence[str], variants: bool) -> str:
    """On the table `models`, by name, so that the statement holds in any copy of the database."""
    conditions = [] if names is None else [f"model IN ({', '.join(map(sql_text, names))})" if names else "false"]
    conditions += [f"list_contains(tags, {sql_text(tag)})" for tag in tags]
    return " AND ".join(conditions if variants else [*conditions, "base_model IS NULL"])


def compile_pattern(pattern: Pattern, models: str, where: str | None, through_views: bool, count: bool) -> str:
    compiler = _Compiler(pattern, through_views)
    compiler.add_tables(f"model_id IN (SELECT model_id FROM models WHERE {models})" if models else "true")
    # Each step adds one node or one edge. Left to order a dozen joins by itself, the planner may pick cross products.
    for name, edge in _plan(pattern):
        compiler.add_step(name, edge)
    return compiler.statement(where, count)


class _Compiler:
    def __init__(self, pattern: Pattern, through_views: bool) -> None:
        self.pattern, self.through_views = pattern, through_views
        self.tables: list[str] = []
        self.bound: list[str] = []
        self.number = 0
        self.links = "_links" if through_views else "_edges"

    def add_tables(self, chosen: str) -> None:
        nodes = f"SELECT *, {_KEY.format('node_id')} AS _key FROM nodes WHERE {chosen}"
        edges = (
            f"SELECT {_KEY.format('src_node_id')} AS _src, {_KEY.format('dst_node_id')} AS _dst,"
            f" dst_slot AS _slot\n    FROM edges WHERE src_node_id IS NOT NULL AND {chosen}"
        )
        labels = {label for choices in self.pattern.labels.values() for choice in choices for label in choice}
        if activations := sorted(labels & _FUSED_ACTIVATIONS):
            named = "true" if "activation" in activations else f"op IN ({', '.join(map(sql_text, activations))})"
            self.tables.append(_ACTIVATIONS.format(nodes=nodes, named=named))
            nodes += "\n    UNION ALL FROM _activations"
            edges = _ACTIVATION_EDGES.format(edges=edges)
        self.tables += [
            f"{name} AS NOT MATERIALIZED (\n    {query})" for name, query in (("_nodes", nodes), ("_edges", edges))
        ]
        if self.through_views:
            self.tables.append(f"_views AS (SELECT _key FROM _nodes WHERE op IN {_VIEWS})")
            self.tables.append(
                "_links AS (\n    FROM _edges UNION\n    SELECT _into._src, _links._dst, _links._slot FROM _links\n"
                "    JOIN (FROM _edges WHERE _slot = 0 AND _dst IN (FROM _views)) _into ON _into._dst = _links._src)"
            )

    def nodes_of(self, name: str) -> str:
        conditions = [_has_label(choice) for choice in self.pattern.labels[name]]
        if not conditions and self.through_views:
            conditions.append(f"op NOT IN {_VIEWS}")
        if not self.pattern.labels[name] and self.tables[0].startswith("_activations"):
            conditions.append("_key >= 0")
        return f"(FROM _nodes WHERE {' AND '.join(conditions)})" if conditions else "_nodes"

    def add_step(self, name: str | None, edge: Edge | None) -> None:
        self.number += 1
        sources, added = ([f"_step{self.number - 1} _so_far"], ["_so_far.*"]) if self.bound else ([], [])
        if edge is None:
            # A part that no edge joins to the others lies in the same model.
            sources.append(f"{self.nodes_of(name or '')} _new")
            key, conditions = (
                "_new._key",
                [
                    f"greatest(_so_far.{quoted(first)}, -1 - _so_far.{quoted(first)}) >> 32 = _new.model_id"
                    for first in self.bound[:1]
                ],
            )
        else:
            table, key, conditions = self.follow(name, edge)
            sources.append(f"{table} _edge")
        if name is not None:
            added.append(f"{key} AS {quoted(name)}")
            if self.bound:
                conditions.append(f"{key} NOT IN ({', '.join(f'_so_far.{quoted(other)}' for other in self.bound)})")
            self.bound.append(name)
        filters = "\n    WHERE " + "\n      AND ".join(conditions) if conditions else ""
        query = f"SELECT DISTINCT {', '.join(added)} FROM {', '.join(sources)}{filters}"
        self.tables.append(f"_step{self.number} AS MATERIALIZED (\n    {query})")

    def follow(self, name: str | None, edge: Edge) -> tuple[str, str, list[str]]:
        """The table of an edge's pairs, the key of its far end, and the conditions on them."""
        table, number, (least, most) = self.links, self.number, edge.hops
        near, far = ("_dst", "_src") if name == edge.source else ("_src", "_dst")
        anchor = quoted(edge.target if name == edge.source else edge.source)
        if self.passes_batch_norm(edge):
            table = _PAST_BATCH_NORM.format(links=self.links)
        if most > 1:
            table = f"(FROM _hops{number} WHERE _count >= {least})"
            passes = f" AND _path.{far} NOT IN (FROM _views)" if self.through_views else ""
            self.tables.append(
                f"_hops{number} AS (\n    SELECT {near}, {far}, 1 AS _count FROM {self.links}"
                f" WHERE {near} IN (SELECT {anchor} FROM _step{number - 1}) UNION\n"
                f"    SELECT _path.{near}, _next.{far}, _count + 1 FROM _hops{number} _path\n"
                f"    JOIN {self.links} _next ON _next.{near} = _path.{far} WHERE _count < {most}{passes})"
            )
        key, conditions = f"_edge.{far}", [f"_edge.{near} = _so_far.{anchor}"]
        if edge.slot is not None:
            conditions.append(f"_edge._slot = {edge.slot}")
        if name is None:
            conditions.append(f"{key} = _so_far.{quoted(edge.target)}")
        elif self.nodes_of(name) != "_nodes":
            conditions.append(f"{key} IN (SELECT _key FROM {self.nodes_of(name)})")
        return table, key, conditions

    def passes_batch_norm(self, edge: Edge) -> bool:
        """Whether an edge leads from a named operator to an activation, and the pattern does not look for the norm."""
        source, target = (
            [label for choice in self.pattern.labels[end] for label in choice] for end in (edge.source, edge.target)
        )
        if not source or any("norm" in label.lower() for label in source):
            return False
        return edge.hops == (1, 1) and not _FUSED_ACTIVATIONS.isdisjoint(target)

    def statement(self, where: str | None, count: bool) -> str:
        labels = self.pattern.labels
        first, *_ = names = list(map(quoted, labels))
        joins = "".join(
            f"\nJOIN {self.nodes_of(name)} {quoted(name)} ON {quoted(name)}._key = _found.{quoted(name)}"
            for name in labels
        )
        columns = [f"{first}.model", *(f"{name}.node_id AS {name}" for name in names)]
        if count:
            columns.append(f"{first}.model_id AS _model_id")
        else:
            columns += [f"{quoted(name)}.name AS {quoted(name + '_name')}" for name in labels]
            columns += [" + ".join(f"{name}.{cost}" for name in names) + f" AS {cost}" for cost in _OWN_COLUMNS[1:]]
        matches = "SELECT " + ",\n  ".join(columns) + f"\nFROM _step{self.number} _found{joins}"
        matches += f"\nWHERE ({where}\n  )" if where else ""
        if count:
            self.tables.append(f"_matches AS (\n{matches})")
            matches = _COUNTS.format(names=", ".join(names))
        else:
            places = ", ".join(str(place) for place in range(1, len(names) + 2))
            matches += f"\nORDER BY {2 * len(names) + 2} DESC NULLS LAST, {places}"
        return "WITH RECURSIVE\n  " + ",\n  ".join(self.tables) + "\n" + matches


# An activation that is stored as an attribute is a node after its operator, with its id and no cost.
_ACTIVATIONS = """_activations AS MATERIALIZED (
    FROM (SELECT * REPLACE (attributes->>'activation' AS op, attributes->>'activation' AS op_type,
                            'activation' AS family, 0 AS macs, 0 AS flops, 0 AS params, 0 AS memory_bytes,
                            -1 - _key AS _key)
          FROM ({nodes}) WHERE contains(attributes, '"activation":"')) WHERE {named})"""
_ACTIVATION_EDGES = """{edges}
    UNION ALL SELECT -1 - _key, _key, 0 FROM _activations
    UNION ALL SELECT _key, _dst, _slot FROM ({edges}) JOIN _activations ON _src = -1 - _key"""
# Converters fold a batch norm into the convolution before it, and torch's export does not. Both match alike.
_PAST_BATCH_NORM = """(FROM {links} UNION ALL
    SELECT _in._src, _out._dst, _out._slot FROM {links} _in JOIN {links} _out ON _out._src = _in._dst
    WHERE _in._dst IN (SELECT _key FROM _nodes WHERE op = 'BatchNormalization')
      AND _in._src IN (SELECT _key FROM _nodes WHERE op IN ('Conv', 'ConvTranspose'))
      AND _out._dst IN (SELECT _key FROM _nodes WHERE family = 'activation'))"""

# A node that several matches share counts once.
_COUNTS = """SELECT model, matches, _covered.flops, _covered.flops / nullif(_whole.flops, 0) AS flops_share,
  _covered.memory_bytes, _covered.memory_bytes / nullif(_whole.memory_bytes, 0) AS memory_share
FROM (SELECT _model_id AS model_id, count(*) AS matches FROM _matches GROUP BY 1)
JOIN (SELECT model_id, if(count(flops) = count(*), sum(flops), NULL) AS flops,
        if(count(memory_bytes) = count(*), sum(memory_bytes), NULL) AS memory_bytes
      FROM _nodes WHERE _key IN (SELECT (_model_id::BIGINT << 32) + unnest([{names}]) FROM _matches)
      GROUP BY model_id) _covered USING (model_id)
JOIN model_summary _whole USING (model_id)
ORDER BY flops_share DESC NULLS LAST, model"""


def _has_label(choice: tuple[str, ...]) -> str:
    labels = ", ".join(map(sql_text, choice))
    names = ["op", "op_type", "family"] + (["domain || '::' || op_type"] if "::" in labels else [])
    return "(" + " OR ".join(f"{name} IN ({labels})" for name in names) + ")"


def _plan(pattern: Pattern) -> Iterator[tuple[str | None, Edge | None]]:
    """The variable that each step binds, and the edge that it follows. What narrows the matches goes first."""
    left, bound = list(pattern.edges), set[str]()

    def looseness(name: str) -> tuple[bool, bool]:
        labels = [label for choice in pattern.labels[name] for label in choice]
        return not labels, not _COMMON_LABELS.isdisjoint(labels)

    def unbound(edge: Edge) -> list[str]:
        return [name for name in (edge.source, edge.target) if name not in bound]

    while left or len(bound) < len(pattern.labels):
        if reached := [edge for edge in left if len(unbound(edge)) < 2]:
            left.remove(edge := min(reached, key=lambda edge: (edge.hops[1] > 1, list(map(looseness, unbound(edge))))))
            yield (name := next(iter(unbound(edge)), None)), edge
        else:
            yield (name := min((name for name in pattern.labels if name not in bound), key=looseness)), None
        bound.update([name] if name else [])
