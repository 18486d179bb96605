"""What one node does with its inputs, read from the jaxpr that it traces to."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from pallas_ops.core.rowwise import Layout, Lost, Rows, follow_rows, primitives

from ...ir import Edge, Node
from ...ir.evaluation import Evaluation
from ...op import Array, Context, Op, Value, to_device
from ...op.fields import bits
from ...ops.attention import dispatch
from ...ops.attention.scores import Scoring
from ...ops.losses.fused import FusedLoss
from ...ops.losses.likelihood import ClassLoss

_MATMULS = {"conv_general_dilated", "dot_general"}


class Attention(NamedTuple):
    """One call of attention, whose operands are `[batch, heads, length, size]`."""

    query: Array
    key: Array
    value: Array
    scoring: Scoring

    @property
    def masks(self) -> list[Array]:
        return [x for x in vars(self.scoring).values() if isinstance(x, jax.Array)]


class Loss(NamedTuple):
    """One call of a loss: its hidden states or logits, with a last axis after that of the rows."""

    operands: list[Array]
    counted: Array


class Observed(NamedTuple):
    """A node's results, and the calls that it made on the way."""

    results: list[Value]
    attention: list[Attention]
    losses: list[Loss]
    has_updates: bool


@dataclasses.dataclass(frozen=True)
class _Watching(Context):
    losses: list[Loss] = dataclasses.field(default_factory=list)

    def call(self, op: Op, *inputs: Value, scope: str | None = None) -> Value:
        self.stands_for(op, *inputs)
        return super().call(op, *inputs, scope=scope)

    def stands_for(self, op: Op, *inputs: Value, more_rows: Sequence[Array] = ()) -> None:
        for operands, counted in _as_loss(op, inputs):
            self.losses.append(Loss([*operands, *more_rows], counted))


def _as_loss(op: Op, inputs: Sequence[Value]) -> Iterator[Loss]:
    if not isinstance(op, FusedLoss | ClassLoss):
        return
    named = zip(op.schema().names, inputs, strict=False)
    given = {name: to_device(x) for name, x in named if x is not None}
    if isinstance(op, ClassLoss):
        scores = jnp.moveaxis(to_device(inputs[0]), 1, -1)
        yield Loss([scores], op.factors(given["labels"], None)[0])
        return
    names = "logits", "hidden", "teacher_logits", "teacher_hidden"
    operands = [given[name] for name in names if name in given]
    yield Loss(operands, op.counted_rows(operands[0].shape[:-1], given))


def observe(evaluation: Evaluation, node: Node, inputs: Mapping[Edge, Value]) -> Observed:
    """Runs a node aside. Attention hands over its operands, and returns a copy of its query."""
    inner, calls = evaluation.fork(), list[Attention]()
    inner.values.update(inputs)
    if node.subgraphs:  # What runs inside has tracers of its own.
        inner.step(node)
        return Observed([inner.values[edge] for edge in node.results], [], [], False)

    def stand_in(query: Array, key: Array, value: Array, scoring: Scoring) -> Array:
        calls.append(Attention(query, key, value, scoring))
        return jnp.broadcast_to(query[..., :1], (*query.shape[:3], value.shape[-1]))

    inner.context = context = _Watching(**vars(evaluation.context))
    with dispatch.replaced_by(stand_in):
        inner.step(node)
    context.losses.extend(_as_loss(node.op, [inner.read(edge) for edge in node.inputs]))
    has_updates = any(x is not evaluation.updates.get(name) for name, x in inner.updates.items())
    return Observed([inner.values[x] for x in node.results], calls, context.losses, has_updates)


def type_of(value: Value) -> Value:
    return jax.tree.map(lambda x: jax.typeof(x) if isinstance(x, jax.Array) else x, value)


def is_traced(value: Value) -> bool:
    """Whether a value's type stands for any traced array."""
    return any(isinstance(x, ShapedArray) for x in jax.tree.leaves(value))


class Reach(NamedTuple):
    """Where some inputs' rows end up in a node."""

    results: list[Rows]
    #: For each call of attention: in its query, key and value, and then in each of its masks.
    attention: list[list[Rows]]
    #: For each loss: in what says which rows count, and then in each of its operands.
    losses: list[list[Rows]]


class Step:
    """A node, traced on inputs of certain types. Nodes that would trace alike share one."""

    def __init__(self, evaluation: Evaluation, node: Node, inputs: Sequence[Value]) -> None:
        self.inputs = inputs
        leaves, tree = jax.tree.flatten(inputs)

        def run(*arrays: Array) -> list[Array]:
            given = iter(arrays)
            values = jax.tree.unflatten(tree, [next(given) if is_traced(x) else x for x in leaves])
            pairs = zip(node.inputs, values, strict=True)
            observed = observe(evaluation, node, {edge: x for edge, x in pairs if edge})
            self.results: list[Value] = type_of(observed.results)
            self.has_updates = observed.has_updates
            calls = [[*call[:3], *call.masks] for call in observed.attention]
            losses = [[loss.counted, *loss.operands] for loss in observed.losses]
            found = list(map(_arrays, observed.results)), calls, losses
            self._groups = type_of(found)
            return jax.tree.leaves(found)

        self._jaxpr = jax.make_jaxpr(run)(*filter(is_traced, leaves))
        self.primitives = primitives(self._jaxpr)
        self._reach: dict[Hashable, Reach] = {}

    @property
    def has_matmul(self) -> bool:
        is_loss = bool(self._groups[2])  # A head skips rows by itself.
        return bool(self.primitives & _MATMULS) and not is_loss

    @property
    def has_calls(self) -> bool:
        return any(self._groups[1:])

    def reach(self, rows: Mapping[int, Layout | Lost], prime: int | None = None) -> Reach:
        """`rows` has the layouts of some inputs, by position. The others count as having none."""
        if (key := tuple(rows.items())) not in self._reach:
            operands = [
                rows.get(position)
                for position, value in enumerate(self.inputs)
                for x in jax.tree.leaves(value)
                if is_traced(x)
            ]
            found = iter(follow_rows(self._jaxpr, operands, prime))
            results, calls, losses = ([[next(found) for _ in xs] for xs in g] for g in self._groups)
            self._reach[key] = Reach(list(map(_one, results, self.results)), calls, losses)
        return self._reach[key]


def _arrays(value: Value) -> list[Array]:
    return [x for x in jax.tree.leaves(value) if isinstance(x, jax.Array)]


def _one(arrays: list[Rows], value: Value) -> Rows:
    """Rows aren't followed into a sequence."""
    if isinstance(value, list):
        return Lost("unknown") if any(arrays) else None
    return arrays[0] if arrays else None


def step_tracer(evaluation: Evaluation) -> Callable[[Node, Sequence[Value]], Step]:
    """Makes the `Step` for a node on inputs of some types, once for all the layers of a model."""
    schedule, known = evaluation.schedule, dict[Hashable, Step]()

    def trace(node: Node, inputs: Sequence[Value]) -> Step:
        leaves, tree = jax.tree.flatten(inputs)
        weights = (evaluation.weights.get(name) for name in node.weight_names.values())
        is_special = (
            node.subgraphs or node.index in schedule.exact_nodes or node.op.kind == "Assign"
        )
        key = (
            (node.op, node.num_outputs, node.tied, bool(is_special) and node.index),
            (node.index in schedule.wanted_static, node in evaluation.context.full_precision),
            (tree, *(x if is_traced(x) else bits(x) for x in leaves), *map(type_of, weights)),
            tuple(map(node.inputs.index, node.inputs)),  # Which inputs are one value.
        )
        if key not in known:
            known[key] = Step(evaluation, node, inputs)
        return known[key]

    return trace
