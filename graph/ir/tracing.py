"""Recording by calling ops, and sequences of them, on symbolic tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..op import Op
from .graph import Graph
from .tensor import Tensor


def record(op: Op, inputs: Sequence[Any], name: str | None, weights: Mapping[str, Any]) -> Any:
    graph = _graph_of([*inputs, *weights.values()], op.kind)
    return graph.add_node(op, inputs, name=name, weights=weights)


def _graph_of(values: Sequence[Any], caller: str) -> Graph:
    """The innermost graph that any of `values` belongs to."""
    graphs = [value.graph for value in values if isinstance(value, Tensor)]
    if not graphs:
        raise TypeError(
            f"{caller}: needs a symbolic tensor among its inputs, each as its own argument. "
            "Use g.input, g.constant or g.add_node."
        )
    return max(graphs, key=_depth)


def _depth(graph: Graph) -> int:
    return 1 + _depth(graph.parent) if graph.parent else 0


class Sequential:
    """Layers called one after another, named `0`, `1` and so on, or by the keys of one dict.

    A layer is an op, or any function of symbolic tensors, which runs in a scope of its name.
    """

    def __init__(self, *layers: Callable[..., Any] | Mapping[str, Callable[..., Any]]) -> None:
        is_named = len(layers) == 1 and isinstance(layers[0], Mapping)
        self.layers: dict[str, Any] = (
            dict(*layers) if is_named else {str(i): layer for i, layer in enumerate(layers)}
        )
        for name, layer in self.layers.items():
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(f"Sequential: layer {name} must be an op or function, got {layer}.")

    def __call__(self, *inputs: Any, name: str | None = None) -> Any:
        graph = _graph_of(inputs, "Sequential")
        with graph.name_scope(name) if name else contextlib.nullcontext():
            for child in filter(graph.is_taken, self.layers):
                raise ValueError(
                    f"Sequential: the name {graph.qualified(child)!r} is taken. "
                    "Give this one a scope, with name= or g.name_scope."
                )
            for child, layer in self.layers.items():
                if isinstance(layer, Op):
                    result = layer(*inputs, name=child)
                else:
                    with graph.name_scope(child):
                        result = layer(*inputs)
                inputs = result if isinstance(result, tuple) else (result,)
        return inputs[0] if len(inputs) == 1 else inputs

    def __getitem__(self, key: int | str) -> Callable[..., Any]:
        return self.layers[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter(self.layers.values())

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self))})"
