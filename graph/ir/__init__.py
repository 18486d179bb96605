"""Graphs: recording them, reading them, and evaluating their nodes."""

from .graph import Graph, Node
from .tensor import Edge, Tensor
from .tracing import Sequential, record

__all__ = ["Edge", "Graph", "Node", "Sequential", "Tensor", "record"]
