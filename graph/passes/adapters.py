"""Low-rank adapters (Hu et al. 2021, "LoRA: Low-Rank Adaptation of Large Language Models")."""

import collections
import dataclasses
import math
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from .. import ops
from ..ir import Graph, Node, Tensor
from ..ir.analysis import all_nodes, outer_tensor
from ..ir.signature import completed, unknown_weights, weight_problems
from ..op import Role, Weight, uniform
from ..op.values import is_float
from .naming import compile_pattern, listing
from .rewriter import Replacement, Rewriter, require_graph, rewrite
from .trainability import warn_of

# These stand between a stored matrix and the matmul that reads it.
_PASS_THROUGH = (ops.Cast, ops.CastLike, ops.DequantizeLinear, ops.Identity, ops.Transpose)


@dataclasses.dataclass(frozen=True)
class _Matrix:
    """The stored matrix of a linear map. Maps that share one share an adapter."""

    name: str
    in_features: int
    out_features: int
    #: Stored as `[out_features, in_features]`.
    transposed: bool
    #: Not a weight that an update can be added to: quantised, or a constant.
    is_fixed: bool
    module: str


def lora(
    graph: Graph, targets: str | re.Pattern[str], *, rank: int, alpha: float | None = None
) -> Graph:
    """A graph in which some linear maps `x @ w` also add `alpha / rank · (x @ a.T) @ b.T`.

    Only the adapters are in `params`. The other weights keep their names, in `state`. For the
    matrix `q_proj.weight`, `a` is `q_proj.lora_A.weight` and `b` is `q_proj.lora_B.weight`. `b`
    starts at zero, so the result starts equal to `graph`.

    Args:
        graph: Recorded or loaded.
        targets: A regular expression. A map is adapted if `re.search` finds it in the name of the
            map's node, of its matrix, or of the module that either was exported from.
        rank: The inner size of each adapter.
        alpha: By default `rank`, which leaves the update unscaled.
    """
    require_graph(graph)
    pattern = compile_pattern("lora: targets", targets)
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 1:
        raise ValueError(f"lora: rank must be a positive int, got {rank!r}.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
        raise ValueError(f"lora: alpha must be a positive number, got {alpha!r}.")
    maps = {node: matrix for node in all_nodes(graph) if (matrix := _matrix_of(node))}
    chosen = {m for node, m in maps.items() if any(map(pattern.search, _names(node, m)))}
    if not chosen:
        found = listing(", ".join(_names(node, matrix)) for node, matrix in maps.items())
        raise ValueError(f"lora: {pattern.pattern!r} matches no linear map. The candidates:{found}")
    for _, node in _updates(graph):
        if maps[node] in chosen:
            raise ValueError(f"lora: {maps[node].name} has an adapter already.")
    update = ops.LowRankUpdate(1.0 if alpha is None else alpha / rank)
    factors: dict[_Matrix, list[Tensor]] = {}

    def adapt(rewriter: Rewriter, node: Node) -> Replacement | None:
        def record() -> Tensor:
            matrix, target, name = maps[node], rewriter.target, f"{node.name}.lora"
            if matrix not in factors:
                factors[matrix] = _add_factors(target, matrix, int(rank))
            x = rewriter.value(node.inputs[0])
            result = rewriter.add(update, name, rewriter.copy(node), x, *factors[matrix])
            target.value_names.setdefault(node.name, result.edge)
            if node.module:
                target.modules[name] = node.module
            return result

        return record if maps.get(node) in chosen else None

    adapted = rewrite(graph, adapt)
    trained = {name for name, weight in graph.weights().items() if weight.trainable}
    frozen = graph.policy.frozen | (trained - adapter_names(graph))
    if graph.policy.caveats:
        warn_of(graph.policy.caveats)
    adapted.policy = dataclasses.replace(adapted.policy, frozen=frozen, caveats=())
    return adapted


def merge_lora(
    graph: Graph, params: Mapping[str, Array], state: Mapping[str, Array]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """`(params, state)` for the graph as it was before `lora`, with the adapters added in.

    A merged matrix is float32 or wider, because 16 bits would round a small update away.

    Args:
        graph: What `lora` returned, or a graph made from it.
        params: Its trained weights.
        state: Its other weights.

    Raises:
        ValueError: An adapted matrix is quantised, or is also read without its adapter, as a head
            that is tied to an embedding is. `export_onnx` writes such a model unmerged.
    """
    if not isinstance(graph, Graph) or not adapter_names(graph):
        raise ValueError(f"merge_lora: needs a graph that lora returned, got {graph!r}.")
    weights = {**state, **params}
    unknown = unknown_weights(weights, graph.weights(), graph.policy.dropped)
    if problems := weight_problems(graph.weights(), weights) + unknown:
        raise ValueError("\n  ".join(["merge_lora: the weights do not fit the graph:", *problems]))
    declared, given, weights = graph.weights(), set(weights), completed(graph.weights(), weights)
    adapters: dict[_Matrix, list[Node]] = {}
    for update, node in _updates(graph):
        if matrix := _matrix_of(node):
            adapters.setdefault(matrix, []).append(update)
    readers = collections.Counter(name for node in all_nodes(graph) for name in _reads(node))
    for matrix, updates in adapters.items():
        if matrix.is_fixed or readers[matrix.name] > len(updates):
            reason = "is quantised or constant" if matrix.is_fixed else "has other readers"
            raise ValueError(
                f"merge_lora: {matrix.name} {reason}, so its adapter can't be added to it. "
                "export_onnx writes the model with its adapters."
            )
        stored = jnp.asarray(weights[matrix.name])
        wide = jnp.promote_types(stored.dtype, jnp.float32)
        a, b = (jnp.asarray(weights[name], wide) for name in _factor_names(updates[0]))
        change = updates[0].op.settings()["scale"] * jnp.matmul(b, a, precision="highest")
        weights[matrix.name] = stored.astype(wide) + (change if matrix.transposed else change.T)
        # A file's two copies of a tied matrix now differ, so both are given.
        given |= {
            matrix.name,
            *(n for n, w in declared.items() if w.tie and w.tie.name == matrix.name),
        }
    trainable = {
        name: node.op.weights()[local].trainable
        for node in graph.nodes
        for local, name in node.weight_names.items()
    }
    names = sorted((trainable.keys() & given) - adapter_names(graph))
    return (
        {name: weights[name] for name in names if trainable[name]},
        {name: weights[name] for name in names if not trainable[name]},
    )


def adapter_names(graph: Graph) -> set[str]:
    """The weights that `lora` added."""
    return {name for update, _ in _updates(graph) for name in _factor_names(update)}


def _add_factors(graph: Graph, matrix: _Matrix, rank: int) -> list[Tensor]:
    while graph.parent:  # A subgraph can't own weights.
        graph = graph.parent
    stem = matrix.name.removesuffix(".weight")
    while graph.is_taken(f"{stem}.lora_A.weight"):  # Another map reads the matrix transposed.
        stem += ".T"
    weights = {
        f"{stem}.lora_A.weight": Weight(
            (rank, matrix.in_features), uniform(matrix.in_features**-0.5)
        ),
        f"{stem}.lora_B.weight": Weight((matrix.out_features, rank), 0.0),
    }
    if matrix.module:
        graph.modules |= dict.fromkeys(weights, matrix.module)
    return [graph.add_node(ops.Parameter(weight), name=name) for name, weight in weights.items()]


def _updates(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Each adapter's node, and the linear map that it follows."""
    for node in all_nodes(graph):
        if isinstance(node.op, ops.LowRankUpdate) and _matrix_of(base := _input(node, 0).node):
            yield node, base


def _factor_names(update: Node) -> list[str]:
    return [_stored(_input(update, position))[0].name for position in (2, 3)]


def _names(node: Node, matrix: _Matrix) -> list[str]:
    return list(filter(None, dict.fromkeys([node.module, matrix.module, node.name, matrix.name])))


def _matrix_of(node: Node) -> _Matrix | None:
    """The matrix of a linear map, or `None` for any other node, such as a matmul of two inputs."""
    if (linear := node.op.linear_map()) is None:
        return None
    if isinstance(linear.weight, str) and linear.weight in node.weight_names:
        name, owner, between = node.weight_names[linear.weight], node, list[Node]()
        stored: Any = node.op.weights()[linear.weight]
    else:
        is_tied = isinstance(linear.weight, str)
        position = node.num_arguments + node.tied.index(linear.weight) if is_tied else linear.weight
        owner, between = _stored(_input(node, int(position)))
        if not isinstance(owner.op, ops.Parameter | ops.Constant):
            return None
        name, stored = owner.name, owner
    is_quantised = bool(linear.packed) or any(type(n.op) is ops.DequantizeLinear for n in between)
    if not linear.packed and not (
        len(stored.shape) == 2 and all(stored.shape) and (is_quantised or is_float(stored.dtype))
    ):
        return None
    swaps = sum(isinstance(n.op, ops.Transpose) and n.op.perm != (0, 1) for n in between)
    transposed = linear.transposed != bool(swaps % 2)
    in_features, out_features = linear.packed or stored.shape[:: -1 if transposed else 1]
    is_fixed = is_quantised or isinstance(owner.op, ops.Constant)
    return _Matrix(name, in_features, out_features, transposed, is_fixed, owner.module)


def _input(node: Node, position: int) -> Tensor:
    edge = node.inputs[position]
    assert edge is not None
    return outer_tensor(Tensor(node.graph, edge))


def _stored(tensor: Tensor) -> tuple[Node, list[Node]]:
    """The node that a matrix comes from, and those that it passes through on the way."""
    between = []
    while isinstance(tensor.node.op, _PASS_THROUGH):
        between.append(tensor.node)
        tensor = _input(tensor.node, 0)
    return tensor.node, between


def _reads(node: Node) -> Iterator[str]:
    """The name of the source of each value that a node computes with."""
    if isinstance(node.op, _PASS_THROUGH):
        return
    schema = node.op.schema()
    for position, edge in enumerate(node.inputs[: node.num_arguments + len(node.tied)]):
        if edge and (position >= node.num_arguments or schema.role(position) != Role.SHAPE_ONLY):
            yield _stored(_input(node, position))[0].name
