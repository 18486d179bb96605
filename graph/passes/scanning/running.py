"""Traces the last block of each run of `Layers` as the body of a scan."""

import copy
import dataclasses
import math
import warnings
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from ...ir import Edge
from ...ir.evaluation import Evaluation
from ...op.fields import bits
from ...op.limits import current_budget, spending
from ...op.values import Int64, Value, format_type, is_static, to_device
from ..checkpointing import recomputed_in_a_scan, run_blocks, run_checkpointed
from .layers import Layers
from .pairing import Difference, Kind
from .stacks import Unstacked

if TYPE_CHECKING:  # `jax.extend` imports Pallas.
    from jax.extend.core import Primitive

_MATMULS = ("conv_general_dilated", "dot_general")


def run_scanned(evaluation: Evaluation, runs: Sequence[Layers], start: int) -> int:
    """`Evaluation.run`, with a scan for each of `runs` and the recomputation of `checkpoint`."""
    position = start
    for layers in (x for x in runs if x.start >= start):
        if (position := run_checkpointed(evaluation, position, layers.start)) < layers.start:
            return position
        try:
            _Scan(evaluation, layers).run()
            position = layers.stop
        except Difference as difference:  # Only the real shapes can show these.
            blocks = f"{layers.scopes[0]} to {layers.scopes[-1]}"
            warnings.warn(f"scan_layers: {blocks} run one by one: {difference}.", stacklevel=2)
    return run_checkpointed(evaluation, position, len(evaluation.schedule.steps))


class _Carry(NamedTuple):
    values: dict[Edge, Value]
    #: The state that the blocks share, and update one after another.
    state: dict[str, Array]


class _Slice(NamedTuple):
    """What one block has to itself."""

    layer: Array
    weights: dict[str, Array]
    values: dict[Edge, Value]


class _Results(NamedTuple):
    values: dict[Edge, Value]
    state: dict[str, Array]


class _Scan:
    def __init__(self, evaluation: Evaluation, layers: Layers) -> None:
        self.evaluation, self.layers = evaluation, layers
        self.carried = layers.carried
        self.weights = {names[-1]: names for names in layers.weights}
        self.results = {edges[-1]: edges for edges in layers.results(evaluation.schedule)}
        self.recomputed = recomputed_in_a_scan(evaluation, layers.rows, layers.body)
        #: The results that are known while tracing, and so the same in every block.
        self.static: dict[Edge, Value] = {}

    def run(self) -> None:
        evaluation, layers = self.evaluation, self.layers
        slices = self._slices()
        first = {edge: self._read(edges[0]) for edge, edges in layers.reads(Kind.CARRIED).items()}
        one = jax.tree.map(lambda x: x[0], slices)
        with spending(copy.copy(current_budget())):  # The steps spend again when they really run.
            jaxpr, shapes = jax.make_jaxpr(self._step, return_shape=True)(_Carry(first, {}), one)
        types, _ = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.out_avals)
        state = {x: evaluation.updates.get(x, evaluation.weights[x]) for x in types.state}
        values = {x: self._typed_as(x, first[x], types.values[x]) for x in first}
        step = self._step
        if self.recomputed != [layers.body] and not jaxpr.effects:
            sizes = {math.prod(x.shape[1:]) for x in slices.weights.values() if x.ndim > 2}
            step = jax.checkpoint(step, prevent_cse=False, policy=_all_but_weights(sizes))
        with jax.named_scope("scan_layers"):
            last, stacked = lax.scan(step, _Carry(values, state), slices)
        self._keep(last, stacked)

    def _read(self, edge: Edge) -> Value:
        if not self.evaluation.has(edge):
            raise Difference(f"{self._name(edge)} is not known yet")
        value = _unlabelled(self.evaluation.read(edge))
        value = to_device(value) if is_static(value) else value
        if not all(isinstance(x, Array) for x in jax.tree.leaves(value)):
            raise Difference(f"{self._name(edge)} doesn't hold numbers")
        return value

    def _name(self, edge: Edge) -> str:
        return self.evaluation.schedule.graph.nodes[edge.node].name

    def _slices(self) -> _Slice:
        values = {}
        for edge, edges in self.layers.reads(Kind.OWN).items():
            if any(is_static(self.evaluation.read(x)) for x in edges if self.evaluation.has(x)):
                raise Difference(f"{self._name(edge)} is fixed while tracing, for each block")
            column = list(map(self._read, edges))
            for other, value in zip(edges, column, strict=True):
                self._require_alike(other, value, edge, column[-1])
            values[edge] = jax.tree.map(lambda *xs: jnp.stack(xs), *column)
        weights = {name: self._stack(names) for name, names in self.weights.items()}
        return _Slice(jnp.arange(len(self.layers.rows)), weights, values)

    def _stack(self, names: tuple[str, ...]) -> Array:
        weights = self.evaluation.weights
        if updated := self.evaluation.updates.keys() & set(names):
            raise Difference(f"{min(updated)} is updated before them")
        if isinstance(weights, Unstacked) and (held := weights.stack_of(names)) is not None:
            return jnp.asarray(held)
        declared = self.evaluation.schedule.graph.weights()
        ties = (None if name in weights else declared[name].tie for name in names)
        pairs = zip(names, ties, strict=True)
        return jnp.stack([tie.read(weights) if tie else weights[name] for name, tie in pairs])

    def _require_alike(self, edge: Edge, value: Value, other: Edge, other_value: Value) -> None:
        a, b = (
            jax.tree.map(lambda y: format_type(y.dtype, y.shape), x) for x in (value, other_value)
        )
        if a != b:
            raise Difference(f"{self._name(edge)} is {a}, but {self._name(other)} is {b}")

    def _typed_as(self, edge: Edge, value: Value, types: Value) -> Value:
        """A carry's first value. Inside `shard_map` it must vary as the later ones do."""

        def vary(x: Array, later: ShapedArray) -> Array:
            missing = later.mat.varying - jax.typeof(x).mat.varying
            return lax.pcast(x, tuple(missing), to="varying") if missing else x

        _, (first, second, *_) = self.layers.inputs[edge]
        self._require_alike(first, value, second, types)
        return jax.tree.map(vary, value, types)

    def _step(self, carry: _Carry, own: _Slice) -> tuple[_Carry, _Results]:
        layers, streams = self.layers, self.evaluation.schedule.streams
        inner = self.evaluation.fork().standing_for(layers.columns)
        inner.values.update(carry.values | own.values)
        inner.updates.update(carry.state)
        inner.weights = ChainMap(own.weights, cast(dict[str, Array], inner.weights))
        names = [[streams[x.index] for x in c] for c in layers.columns if c[-1].index in streams]
        inner.context = dataclasses.replace(
            inner.context, layer=own.layer, names_by_layer={x[-1]: x for x in names}
        )
        stop = run_blocks(inner, layers.body, self.recomputed, prevent_cse=False)
        if stop < layers.stop:
            node = inner.schedule.steps[stop]
            raise Difference(f"{node.name} ({node.op.kind}) needs the values of its inputs")
        for edge, given in layers.sizes:
            pair = inner.values[edge], self.evaluation.read(given)
            if not all(map(is_static, pair)) or bits(pair[0]) != bits(pair[1]):
                raise Difference(f"{self._name(edge)} is not known to equal {self._name(given)}")
        results = {edge: inner.values[edge] for edge in self.results}
        self.static = {edge: x for edge, x in results.items() if is_static(x)}
        traced = {edge: _unlabelled(x) for edge, x in results.items() if edge not in self.static}
        following = {edge: _unlabelled(inner.values[x]) for edge, x in self.carried.items()}
        updates: Mapping[str, Array] = cast(ChainMap, inner.updates).maps[0]
        shared = {name: x for name, x in updates.items() if name not in self.weights}
        own_state = {name: x for name, x in updates.items() if name in self.weights}
        return _Carry(following, shared), _Results(traced, own_state)

    def _keep(self, last: _Carry, stacked: _Results) -> None:
        """Gives the evaluation what it would have after the blocks. XLA drops what is not read."""
        evaluation = self.evaluation
        for edge, edges in self.results.items():
            for i, result in enumerate(edges):
                if edge in self.static:
                    evaluation.values[result] = self.static[edge]
                elif evaluation.schedule.last_use.get(result, -1) >= self.layers.stop:
                    evaluation.values[result] = _row(stacked.values[edge], i)
        evaluation.values.update(
            {x: last.values[edge] for edge, x in self.carried.items() if x not in self.static}
        )
        evaluation.updates.update(last.state)
        for name, stack in stacked.state.items():
            evaluation.updates.update(zip(self.weights[name], jnp.unstack(stack), strict=True))


def _row(stacked: Value, index: int) -> Value:
    return jax.tree.map(lambda x: lax.index_in_dim(x, index, keepdims=False), stacked)


def _unlabelled(value: Value) -> Value:
    """An `Int64` names the node that made it, which would give each block's another type."""
    return Int64(value.array, "scan_layers") if isinstance(value, Int64) else value


def _all_but_weights(sizes: Collection[int]) -> Callable[..., bool]:
    """A policy that computes a cast or transposed matrix again: saved, it would be a new stack."""

    def is_saved(primitive: "Primitive", *operands: ShapedArray, **_: object) -> bool:
        largest = max((x.size for x in operands if isinstance(x.size, int)), default=0)
        return primitive.name in _MATMULS or largest not in sizes

    return is_saved
