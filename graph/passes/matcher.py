"""Declarative patterns over a graph's nodes, and the rules that replace what they match.

    @replaces(Is(ops.Log, Is(ops.Sigmoid, "x")))
    def log_sigmoid(match: Match) -> Replacement:
        return match.becomes(ops.Logsigmoid(), "x")

A pattern is matched from its last node towards the inputs. The first alternative that fits wins,
and there is no backtracking, so a pass stays linear in the graph's size.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..ir import Edge, Graph, Node, Tensor
from ..ir.analysis import value_readers
from ..op import Op
from .rewriter import Replacement, Rewriter, rewrite

Predicate = Callable[[Node], object]
#: Each part of a pattern with the value that it matched, producers first.
Bindings = list[tuple["Pattern", Edge]]


class Pattern:
    """Describes a value by the nodes that compute it. `a | b` matches `a`, or else `b`."""

    name: str | None = None

    def bind(self, rewriter: Rewriter, edge: Edge) -> Bindings | None:
        raise NotImplementedError

    def __or__(self, other: "Pattern") -> "Pattern":
        return _Either(self, other)


class Is(Pattern):
    """A result of one node.

    Args:
        classes: The exact class of the node's op, or several, or `()` for any.
        inputs: Patterns for its first inputs. A string matches any value, and names it. A name
            that is used twice must be one value.
        name: Names the result.
        where: A further condition on the node.
        commutative: Try the two `inputs` in both orders.
        absorb: Nothing else may read the node, and the replacement takes over its work.
    """

    def __init__(
        self,
        classes: type[Op] | tuple[type[Op], ...],
        *inputs: Pattern | str,
        name: str | None = None,
        where: Predicate | None = None,
        commutative: bool = False,
        absorb: bool = False,
    ) -> None:
        self.classes = classes if isinstance(classes, tuple) else (classes,)
        self.name, self.where, self.absorb = name, where, absorb
        patterns = [_Named(x) if isinstance(x, str) else x for x in inputs]
        self.orders = [patterns, patterns[::-1]] if commutative else [patterns]

    def accepts(self, op_class: type[Op]) -> bool:
        return not self.classes or op_class in self.classes

    def bind(self, rewriter: Rewriter, edge: Edge) -> Bindings | None:
        node = rewriter.source.nodes[edge.node]
        if not self.accepts(type(node.op)) or (self.absorb and not rewriter.absorbable(edge)):
            return None
        if len(node.inputs) < len(self.orders[0]) or (self.where and not self.where(node)):
            return None
        for patterns in self.orders:
            bindings: Bindings = []
            for pattern, given in zip(patterns, node.inputs, strict=False):
                if given is None or (found := pattern.bind(rewriter, given)) is None:
                    break
                bindings += found
            else:
                if _names_agree(bindings := [*bindings, (self, edge)]):
                    return bindings
        return None


def _names_agree(bindings: Bindings) -> bool:
    named = {(part.name, edge) for part, edge in bindings if part.name}
    return len(named) == len(dict(named))


@dataclasses.dataclass
class Path(Pattern):
    """`start`, followed by up to `max_steps` nodes. Only the shortest such path matches."""

    start: Pattern
    #: The op classes that a step may have, each with the inputs by which the path may enter it.
    through: Mapping[type[Op], tuple[int, ...]]
    max_steps: int
    #: A further condition on each step.
    where: Predicate | None = None
    #: The path avoids values that more nodes than this read.
    max_readers: int | None = None

    def bind(self, rewriter: Rewriter, edge: Edge) -> Bindings | None:
        pending, seen = collections.deque([(edge, Bindings())]), set[Edge]()
        while pending:
            edge, steps = pending.popleft()
            node = rewriter.source.nodes[edge.node]
            if edge in seen or self._is_shared(rewriter, node):
                continue
            seen.add(edge)
            if (found := self.start.bind(rewriter, edge)) is not None:
                return found + steps
            positions = self.through.get(type(node.op), ())
            if positions and len(steps) < self.max_steps and (not self.where or self.where(node)):
                inputs = (x for position, x in enumerate(node.inputs) if position in positions)
                pending += ((x, [(self, edge), *steps]) for x in inputs if x)
        return None

    def _is_shared(self, rewriter: Rewriter, node: Node) -> bool:
        limit = self.max_readers
        return limit is not None and len(rewriter.analysis(value_readers)[node.index]) > limit


@dataclasses.dataclass
class Chain(Pattern):
    """One or more nodes that match `link`, each the first input of the next: as many as can be."""

    link: Is

    def bind(self, rewriter: Rewriter, edge: Edge) -> Bindings | None:
        links: list[Bindings] = []
        current: Edge | None = edge
        while current and (found := self.link.bind(rewriter, current)):
            links.append(found)
            current = rewriter.source.nodes[current.node].inputs[0]
        return [binding for link in reversed(links) for binding in link] or None


@dataclasses.dataclass
class Not(Pattern):
    """Any value that `pattern` doesn't match."""

    pattern: Pattern

    def bind(self, rewriter: Rewriter, edge: Edge) -> Bindings | None:
        return [] if self.pattern.bind(rewriter, edge) is None else None


@dataclasses.dataclass
class _Either(Pattern):
    first: Pattern
    second: Pattern

    def bind(self, rewriter: Rewriter, edge: Edge) -> Bindings | None:
        found = self.first.bind(rewriter, edge)
        return self.second.bind(rewriter, edge) if found is None else found


class _Named(Pattern):
    def __init__(self, name: str) -> None:
        self.name = name

    def bind(self, rewriter: Rewriter, edge: Edge) -> Bindings:
        return [(self, edge)]


class Match(NamedTuple):
    """One place where a pattern fits."""

    rewriter: Rewriter
    #: The pattern's last node, which is the one to replace.
    root: Node
    bindings: Bindings

    @property
    def nodes(self) -> list[Node]:
        """The nodes that the pattern spells out, producers first."""
        nodes = self.rewriter.source.nodes
        return [nodes[edge.node] for part, edge in self.bindings if not isinstance(part, _Named)]

    def value(self, name: str) -> Tensor:
        """The new graph's tensor for a named value. Only a replacement may ask for it."""
        return self.rewriter.value({part.name: edge for part, edge in self.bindings}[name])

    def becomes(self, op: Op, *names: str) -> Replacement:
        """The replacement that is one node of `op`, on the named values."""
        return lambda: self.rewriter.add(op, self.root.name, *map(self.value, names))


Replace = Callable[[Match], Replacement | None]


class PatternRule(NamedTuple):
    patterns: tuple[Is, ...]
    replace: Replace
    priority: int


def replaces(*patterns: Is, priority: int = 0) -> Callable[[Replace], PatternRule]:
    """Makes a rule of a function that gives the replacement for a match, or `None` to pass.

    Where several rules fit a node, the highest `priority` is asked first, and then the earliest.
    """
    return lambda replace: PatternRule(patterns, replace, priority)


def apply_rules(graph: Graph, rules: Sequence[PatternRule], *, prune: bool = False) -> Graph:
    """`rewrite`, with the replacements that `rules` give."""
    ordered = sorted(rules, key=lambda rule: -rule.priority)

    @functools.cache
    def candidates(op_class: type) -> list[tuple[Is, Replace]]:
        return [(p, rule.replace) for rule in ordered for p in rule.patterns if p.accepts(op_class)]

    def first_match(rewriter: Rewriter, node: Node) -> Replacement | None:
        op_class: type = type(node.op)
        for pattern, replace in candidates(op_class):
            bindings = pattern.bind(rewriter, Edge(node.index))
            if bindings and (replacement := replace(Match(rewriter, node, bindings))):
                for part, edge in bindings[:-1]:
                    if isinstance(part, Is) and part.absorb:
                        rewriter.drop(rewriter.source.nodes[edge.node])
                return replacement
        return None

    return rewrite(graph, first_match, prune=prune)
