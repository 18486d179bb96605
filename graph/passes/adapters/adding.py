"""The pass that adds adapters."""

import dataclasses
import math
import numbers
import re

from ... import ops
from ...ir import Graph, Node, Tensor
from ...op import Weight, uniform
from ..naming import compile_pattern, listing
from ..rewriter import Replacement, Rewriter, require_graph, rewrite
from ..trainability import warn_of
from .layers import Layer, Matrix, adapters, layers
from .names import adapter_names, stems

_PAD_LAYERS = {
    "reflect": (ops.ReflectionPad1d, ops.ReflectionPad2d, ops.ReflectionPad3d),
    "replicate": (ops.ReplicationPad1d, ops.ReplicationPad2d, ops.ReplicationPad3d),
    "circular": (ops.CircularPad1d, ops.CircularPad2d, ops.CircularPad3d),
}


def lora(
    graph: Graph, targets: str | re.Pattern[str], *, rank: int, alpha: float | None = None
) -> Graph:
    """A graph in which some matmuls `x @ w` also add `alpha / rank · (x @ a.T) @ b.T`.

    A convolution likewise adds one by `a`, to `rank` channels, and then a pointwise one by `b`.

    Only the adapters are in `params`. The other weights keep their names, in `state`. For the
    matrix `q_proj.weight`, `a` is `q_proj.lora_A.weight` and `b` is `q_proj.lora_B.weight`. If an
    exporter made the matrix's name up, they are named after its module. `b` starts at zero, so the
    result starts equal to `graph`.

    Args:
        graph: Recorded or loaded.
        targets: A regular expression. A layer is adapted if `re.search` finds it in the name of
            its node, of its matrix, or of the module that either was exported from.
        rank: The inner size of each adapter.
        alpha: By default `rank`, which leaves the update unscaled.
    """
    require_graph(graph)
    pattern = compile_pattern("lora: targets", targets)
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 1:
        raise ValueError(f"lora: rank must be a positive int, got {rank!r}.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
        raise ValueError(f"lora: alpha must be a positive number, got {alpha!r}.")
    found = layers(graph)
    chosen = {layer.matrix for layer in found.values() if any(map(pattern.search, layer.names))}
    if not chosen:
        listed = listing(", ".join(layer.names) for layer in found.values())
        raise ValueError(f"lora: {pattern.pattern!r} matches no layer. The candidates:{listed}")
    for adapter in adapters(graph):
        if adapter.layer.matrix in chosen:
            raise ValueError(f"lora: {adapter.layer.matrix.name} has an adapter already.")
    scale, stem_of = 1.0 if alpha is None else alpha / rank, stems(found.values())
    factors: dict[Matrix, list[Tensor]] = {}

    def adapt(rewriter: Rewriter, node: Node) -> Replacement | None:
        def record() -> Tensor:
            layer, target, name = found[node], rewriter.target, f"{node.name}.lora"
            matrix, conv = layer.matrix, layer.conv
            if matrix not in factors:
                factors[matrix] = _add_factors(target, matrix, stem_of[matrix.name], int(rank))
            update = ops.LowRankConvUpdate(conv, scale) if conv else ops.LowRankUpdate(scale)
            x = _adapter_input(rewriter, layer, name)
            result = rewriter.add(update, name, rewriter.copy(node), x, *factors[matrix])
            target.value_names.setdefault(node.name, result.edge)
            if node.module:
                target.modules[name] = node.module
            return result

        return record if node in found and found[node].matrix in chosen else None

    adapted = rewrite(graph, adapt)
    trained = {name for name, weight in graph.weights().items() if weight.trainable}
    frozen = graph.policy.frozen | (trained - adapter_names(graph))
    if graph.policy.caveats:
        warn_of(graph.policy.caveats)
    adapted.policy = dataclasses.replace(adapted.policy, frozen=frozen, caveats=())
    return adapted


def _add_factors(graph: Graph, matrix: Matrix, stem: str, rank: int) -> list[Tensor]:
    while graph.parent:  # A subgraph can't own weights.
        graph = graph.parent
    while graph.is_taken(f"{stem}.lora_A.weight"):  # Another layer reads the matrix transposed.
        stem += ".T"
    out, *inner = matrix.shape
    weights = {
        f"{stem}.lora_A.weight": Weight((rank, *inner), uniform(math.prod(inner) ** -0.5)),
        f"{stem}.lora_B.weight": Weight((out, rank, *[1] * (len(inner) - 1)), 0.0),
    }
    if matrix.module:
        graph.modules |= dict.fromkeys(weights, matrix.module)
    return [graph.add_node(ops.Parameter(weight), name=name) for name, weight in weights.items()]


def _adapter_input(rewriter: Rewriter, layer: Layer, name: str) -> Tensor:
    """The layer's input, with any padding that is not zeros."""
    x, op = rewriter.value(layer.x), layer.product.op
    if not isinstance(op, ops.Conv1d | ops.Conv2d | ops.Conv3d) or op.padding_mode == "zeros":
        return x
    amounts = tuple(amount for pair in reversed(op.window.pads) for amount in pair)
    return rewriter.add(_PAD_LAYERS[op.padding_mode][op.rank - 1](amounts), f"{name}.pad", x)
