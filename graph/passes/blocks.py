"""The blocks of a graph that a pattern over name scopes and module paths finds."""

import re
from collections.abc import Container, Iterable, Sequence

from ..ir import Graph, Node
from ..ir.analysis import all_nodes
from ..ir.evaluation import Schedule
from .naming import listing


def scopes(node: Node) -> list[str]:
    """The scopes around a node, outermost first: its module's, and then its name's."""
    return [
        path[: separator.start()]
        for path in (node.module, node.name)
        for separator in re.finditer(r"(?<=.)([./]|$)", path)
    ]


def scope_of(node: Node, pattern: re.Pattern[str]) -> str | None:
    """The outermost scope around a node in which `pattern` is found."""
    found = (s for s in scopes(node) if any(pattern.search(s + end) for end in ("", ".", "/")))
    return next(found, None)


def named_blocks(
    steps: Sequence[Node], pattern: re.Pattern[str], ignored: Container[int] = ()
) -> list[range]:
    """Runs of steps that share the outermost scope in which `pattern` is found.

    The nodes with the `ignored` indices count as being in no scope.
    """
    blocks: list[range] = []
    current = None
    for position, node in enumerate(steps):
        if node.index not in ignored and (scope := scope_of(node, pattern)) is not None:
            # A block takes in the steps between its own that belong to no other.
            first = blocks.pop().start if scope == current else position
            blocks.append(range(first, position + 1))
            current = scope
    return blocks


def require_blocks(
    caller: str, graph: Graph, pattern: re.Pattern[str], bodies: Iterable[Graph] = ()
) -> None:
    """Raises unless `pattern` finds a scope in `graph`, or in one of `bodies`."""
    steps = Schedule(graph).steps if graph.outputs else graph.nodes
    nodes = [*steps, *(node for body in bodies for node in all_nodes(body))]
    if not any(scope_of(node, pattern) for node in nodes):
        inner = (s for node in nodes for s in scopes(node) if s != node.name)
        found = listing(sorted(dict.fromkeys(inner), key=lambda s: len(re.findall("[./]", s))))
        raise ValueError(f"{caller}: {pattern.pattern!r} matches no scope. The scopes:{found}")
