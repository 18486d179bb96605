"""Trading a second forward pass for memory."""

import re

from ..ir import Graph
from ..ir.evaluation import Schedule
from .naming import compile_pattern, listing
from .recomputation import named_blocks, scopes
from .rewriter import with_policy


def checkpoint(graph: Graph, blocks: str | re.Pattern[str] | None = None) -> Graph:
    """A graph whose backward pass computes each block again, in place of keeping its values.

    No value or gradient changes: dropout draws the same mask again, and running statistics
    update once.

    Args:
        graph: Recorded or loaded.
        blocks: A regular expression, such as `r"layers\\.\\d+"`. Each outermost name scope or
            module path in which `re.search` finds it is a block, and other nodes are left alone.
            By default the whole graph is cut where few bytes are live, anew for each input shape.
    """
    pattern = None if blocks is None else compile_pattern("checkpoint: blocks", blocks)
    result = with_policy(graph, recompute=True, blocks=pattern)
    steps = Schedule(graph).steps if graph.outputs else graph.nodes
    if pattern and not named_blocks(steps, pattern):
        inner = (s for node in steps for s in scopes(node) if s != node.name)
        found = listing(sorted(dict.fromkeys(inner), key=lambda s: len(re.findall("[./]", s))))
        raise ValueError(f"checkpoint: {pattern.pattern!r} matches no scope. The scopes:{found}")
    return result
