"""Rewrites from graph to graph."""

from .ir import Graph


def prepare_for_compiling(graph: Graph) -> Graph:
    return graph.rewritten({})


def is_fusable_elementwise(op: object) -> bool:
    return False
