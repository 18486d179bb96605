"""What `compile()` recognises in a graph, each pattern beside the op that replaces it.

Every rule that a file of this folder makes with `matcher.replaces` is applied, in the order of the
files' names.
"""

import importlib
import pkgutil

from ...ir import Graph
from ..matcher import PatternRule, apply_rules

RULES = [
    rule
    for module in pkgutil.iter_modules(__path__)
    for rule in vars(importlib.import_module(f".{module.name}", __name__)).values()
    if isinstance(rule, PatternRule)
]


def prepare_for_compiling(graph: Graph) -> Graph:
    """Drops dead nodes, fuses gates, attention and heads, and mends misleading gradients."""
    return apply_rules(graph, RULES, prune=True)
