"""Ops that run subgraphs.

Each is staged as XLA control flow where it can be. Where it can't (the branches' shapes differ, a
carried value grows, the body slices by the step number), Python decides instead: that is still one
program if the condition is static, and otherwise runs between jitted segments.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ir import Graph
from ..ir.widths import as_int64, width_of
from ..op import Array, Context, MaybeStatic, OnnxNode, OnnxOp, Op, PositiveInt, Static
from ..op.limits import MAX_UNROLLED_STEPS, LimitError, current_budget, require_at_most
from ..op.sources import Constant
from ..op.values import Value, canonical, concrete, is_static, is_wide, to_device_in_full
from .tensor.sequences import require_tensors

# A loop that may stop early is differentiable only as a scan over all of its possible steps.
# Exporters write a `while` with a trip count such as INT64_MAX, which is no real bound.
_MAX_MASKED_STEPS = 10_000

Values = list[Value]


class If(OnnxOp):
    """Runs one of two subgraphs, which take no inputs."""

    then_branch: Graph
    else_branch: Graph

    keeps_int64 = True

    def apply(self, cond: MaybeStatic, *, context: Context) -> tuple[Value, ...]:
        def staged(branch: Graph) -> Callable[[], Values]:
            return jax.jit(lambda: to_device_in_full(list(context.run(branch))))

        cond = _scalar("cond", cond)
        if isinstance(cond, jax.core.Tracer):
            try:
                return _either(cond, staged(self.then_branch), staged(self.else_branch))
            except LimitError:
                raise
            except (TypeError, ValueError):  # The branches' types differ, or one fails to trace.
                cond = concrete(cond)
        return context.run(self.then_branch if cond else self.else_branch)


class Loop(OnnxOp):
    """Runs `body` while `cond` holds, at most `trip_count` times. Either may be absent.

    `body` maps `(step, cond, *carried)` to `(cond, *carried, *stacked)`. The results are the last
    carried values, then each stacked value over all steps. A loop with a static trip count can be
    differentiated; any other is a `lax.while_loop`, which JAX differentiates only forwards.
    """

    body: Graph

    keeps_int64 = True

    def apply(
        self,
        trip_count: MaybeStatic | None = None,
        cond: MaybeStatic | None = None,
        *carried: MaybeStatic,
        context: Context,
    ) -> tuple[Value, ...]:
        if trip_count is None and cond is None:
            raise ValueError("needs a trip_count or a cond, or it never ends")
        limit = None if trip_count is None else _scalar("trip_count", trip_count)
        going = np.True_ if cond is None else _scalar("cond", cond)
        stops_early = False

        def step(index: Value, values: Values) -> tuple[Value, Values, Values]:
            nonlocal stops_early
            number = index if is_static(index) else as_int64(index)
            again, *results = context.run(self.body, number, np.array(True), *values, step=index)
            again = np.True_ if cond is None else _scalar("the body's cond", again)
            stops_early = not (is_static(again) and again)
            return again, results[: len(values)], results[len(values) :]

        staged, values, stacked_types = _stage(step, jnp.zeros((), int), list(carried))
        if staged is None or (stacked_types and (stops_early or limit is None)):
            may_stop = cond is not None and not self._never_stops
            return _unrolled_loop(step, limit, going, list(carried), stacked_types, may_stop)
        staged = _checkpointed(staged, self.body, context)
        if stacked_types:  # The number of steps is a dimension of the results.
            limit, going = (x if is_static(x) else concrete(x) for x in (limit, going))
        if limit is None or not is_static(limit):
            return _while_loop(staged, limit, going, values)
        steps = jax.core.max_dim(limit.item(), 0)
        if not stops_early and is_static(going):
            return _counted_loop(staged, steps if going else 0, values)
        if isinstance(steps, int) and steps > _MAX_MASKED_STEPS:
            return _while_loop(staged, min(steps, np.iinfo(canonical(int)).max), going, values)
        return _masked_loop(staged, steps, going, values)

    @property
    def _never_stops(self) -> bool:
        """Whether the body's cond is the one that it was given, or a constant that is true."""
        node = self.body.nodes[self.body.outputs[0].node]
        while node.op.onnx_name == "Identity" and node.producers:
            node = self.body.nodes[node.producers[0]]
        is_true = isinstance(node.op, Constant) and bool(np.all(node.op.value))
        return is_true or node in self.body.inputs[1:2]


class Scan(OnnxOp):
    """Runs `body` on each slice of the last `num_scan_inputs` inputs, carrying the others.

    `body` maps `(*state, *slices)` to `(*state, *stacked)`. A direction of 1 is backwards.
    """

    body: Graph
    num_scan_inputs: PositiveInt
    scan_input_axes: tuple[int, ...] | None = None
    scan_input_directions: tuple[int, ...] | None = None
    scan_output_axes: tuple[int, ...] | None = None
    scan_output_directions: tuple[int, ...] | None = None

    keeps_int64 = True

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        return BatchedScan.from_onnx(node) if node.version < 9 else super().from_onnx(node)

    def apply(self, *inputs: Array, context: Context) -> tuple[Value, ...]:
        if len(inputs) < self.num_scan_inputs:
            raise ValueError(f"needs at least {self.num_scan_inputs} inputs, got {len(inputs)}")
        state = list(inputs[: -self.num_scan_inputs])
        xs = [
            jnp.moveaxis(jnp.flip(x, axis) if backwards else x, axis, 0)
            for x, axis, backwards in self._layout("input", inputs[len(state) :])
        ]
        length = xs[0].shape[0]
        if any(x.shape[0] != length for x in xs):
            raise ValueError(f"the scanned lengths differ: {[x.shape[0] for x in xs]}")

        def step(item: tuple[Value, Values], state: Values) -> tuple[Value, Values, Values]:
            results = list(context.run(self.body, *state, *item[1], step=item[0]))
            return np.True_, results[: len(state)], results[len(state) :]

        slices = [_zeros(x.shape[1:], x) for x in xs]
        staged, first, stacked_types = _stage(step, (jnp.zeros((), int), slices), state)
        if staged is None:
            results = _unrolled_loop(
                lambda i, state: step((i, [_row(x, i) for x in xs]), state),
                np.asarray(length),
                np.True_,
                state,
                stacked_types,
            )
            state, ys = list(results[: len(state)]), list(results[len(state) :])
        else:
            items, each = (jnp.arange(length), xs), _checkpointed(staged, self.body, context)
            state, ys = lax.scan(lambda state, item: each(item, state)[1:], first, items)
        return *state, *(
            jnp.moveaxis(jnp.flip(y, 0) if backwards else y, 0, axis)
            for y, axis, backwards in self._layout("output", ys)
        )

    def _layout(self, side: str, arrays: Sequence[Array]) -> list[tuple[Array, int, int]]:
        """Each scanned input or output with its axis and direction."""
        columns = []
        for name in (f"scan_{side}_axes", f"scan_{side}_directions"):
            columns.append(getattr(self, name) or (0,) * len(arrays))
            if len(columns[-1]) != len(arrays):
                raise ValueError(f"{name} is {columns[-1]}, but there are {len(arrays)} {side}s")
        return list(zip(arrays, *columns, strict=True))


class BatchedScan(Op):
    """The `Scan` of opset 8: axis 0 is a batch and axis 1 is scanned.

    Each example takes `sequence_lens` steps, and its stacked results are zero after them.
    """

    body: Graph
    num_scan_inputs: int
    directions: tuple[int, ...] | None = None

    def apply(
        self, sequence_lens: Static | None = None, *inputs: Array, context: Context
    ) -> tuple[Array, ...]:
        scan = Scan(self.body, self.num_scan_inputs, scan_input_directions=self.directions)
        if sequence_lens is None:
            return jax.vmap(lambda *example: scan.apply(*example, context=context))(*inputs)
        _require_can_unroll(np.asarray(sequence_lens.size))
        states = len(inputs) - self.num_scan_inputs
        examples = []
        for row, length in enumerate(sequence_lens.tolist()):
            xs = (x[row] if i < states else x[row, :length] for i, x in enumerate(inputs))
            results = scan.apply(*xs, context=context)
            padding = (0, inputs[-1].shape[1] - length)
            ys = (jnp.pad(y, [padding] + [(0, 0)] * (y.ndim - 1)) for y in results[states:])
            examples.append((*results[:states], *ys))
        return tuple(jnp.stack(column) for column in zip(*examples, strict=True))


class SequenceMap(OnnxOp):
    """Runs `body` on each element of the sequences. An input that is a tensor goes to every run."""

    body: Graph

    keeps_int64 = True

    def apply(
        self, sequence: MaybeStatic, *others: MaybeStatic, context: Context
    ) -> tuple[Values, ...]:
        if not isinstance(sequence, list):
            raise TypeError("the first input must be a sequence")
        columns = [x if isinstance(x, list) else [x] * len(sequence) for x in (sequence, *others)]
        if any(len(column) != len(sequence) for column in columns):
            raise ValueError(f"the sequences' lengths differ: {[len(x) for x in columns]}")
        rows = [
            context.run(self.body, *row, step=i) for i, row in enumerate(zip(*columns, strict=True))
        ]
        return tuple(
            require_tensors([row[i] for row in rows]) for i in range(len(self.body.outputs))
        )


#: Maps a step's own input and the carried values to (go on?, carried values, stacked values).
Step = Callable[[Any, Values], tuple[Value, Values, Values]]


def _scalar(name: str, value: Value) -> Value:
    if isinstance(value, list) or value is None or np.size(value) != 1:
        raise ValueError(f"{name} must have one element")
    return np.asarray(value).reshape(()) if is_static(value) else lax.reshape(value, ())


def _as_wide_as(values: Values, others: Values) -> Values:
    """`values`, with 64 bits for the integers that have them in `others`."""

    def widen(x: Value, other: Value) -> Value:
        is_narrower = other.dtype.kind in "iu" and x.dtype != other.dtype
        return as_int64(x) if is_narrower and x.dtype == canonical(other.dtype) else x

    structures = {jax.tree.structure(values), jax.tree.structure(others)}
    return jax.tree.map(widen, values, others) if len(structures) == 1 else values


def _zeros(shape: tuple[int, ...], like: Value) -> Array:
    with width_of(like):
        return jnp.zeros(shape, canonical(like.dtype))


def _row(x: Array, index: Value) -> Array:
    with width_of(x):
        return x[index]


def _stack(column: Sequence[Array]) -> Array:
    with width_of(next(filter(is_wide, column), None)):
        return jnp.stack(column)


def _either(cond: Array, first: Callable[[], Values], second: Callable[[], Values]) -> tuple:
    types = jax.eval_shape(first), jax.eval_shape(second)
    branches = lambda: _as_wide_as(first(), types[1]), lambda: _as_wide_as(second(), types[0])
    return tuple(lax.cond(cond, *branches))


def _stage(step: Step, item: Any, carried: Values) -> tuple[Step | None, Values, Values | None]:
    """`step` traced once for every iteration, the values to start it on, and its stacked types.

    The first is `None` if the carried types change, and the last too if `step` needs real values.
    """

    def types(values: Values) -> Any:
        leaves, structure = jax.tree.flatten(values)
        return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]

    # `jit` caches this trace for the loop. Tracing twice would be exponential in nested loops.
    @jax.jit
    def staged(item: Any, values: Values) -> tuple[Value, Values, Values]:
        again, following, stacked = to_device_in_full(list(step(item, values)))
        return again, _as_wide_as(following, values), stacked

    try:
        carried = to_device_in_full(carried)
        _, following, stacked = jax.eval_shape(staged, item, carried)
        if types(wider := _as_wide_as(carried, following)) != types(carried):
            return _stage(step, item, wider)
    except LimitError:
        raise
    except (TypeError, ValueError):  # A real error is raised again when the loop is unrolled.
        return None, carried, None
    return staged if types(following) == types(carried) else None, carried, stacked


def _checkpointed(step: Step, body: Graph, context: Context) -> Step:
    """After `checkpoint`, a step that keeps only its inputs for the backward pass."""
    is_recomputed = body in context.recomputed and context.can_recompute
    # The loop already keeps XLA from merging the recomputation with the original.
    return jax.checkpoint(step, prevent_cse=False) if is_recomputed else step


def _while_loop(step: Step, limit: Value, going: Value, values: Values) -> tuple[Value, ...]:
    if is_wide(limit):  # The steps are counted in 32 bits.
        with width_of(limit):
            limit = jnp.clip(limit, 0, np.iinfo(np.int32).max).astype(np.int32)
    _, _, values = lax.while_loop(
        lambda state: state[1] if limit is None else state[1] & (state[0] < limit),
        lambda state: (state[0] + 1, *step(state[0], state[2])[:2]),
        (jnp.zeros((), int), jnp.asarray(going), values),
    )
    return tuple(values)


def _counted_loop(step: Step, steps: int, values: Values) -> tuple[Value, ...]:
    def advance(state: tuple[Array, Values], _: None) -> tuple[tuple[Array, Values], Values]:
        _, following, stacked = step(*state)
        return (state[0] + 1, following), stacked

    require_at_most(np.iinfo(np.int32).max, steps, "takes {} steps, and never stops early")
    (_, values), stacked = lax.scan(advance, (jnp.zeros((), int), values), length=steps)
    return *values, *stacked


def _masked_loop(step: Step, steps: int, going: Value, values: Values) -> tuple[Value, ...]:
    def advance(state: tuple[Value, Values], index: Array) -> tuple[Any, None]:
        return lax.cond(state[0], lambda: step(index, state[1])[:2], lambda: state), None

    (_, values), _ = lax.scan(advance, (jnp.asarray(going), values), jnp.arange(steps))
    return tuple(values)


def _require_can_unroll(steps: Value) -> None:
    if steps is None:
        raise LimitError(f"never ends, so it passes the limit of {MAX_UNROLLED_STEPS} steps")
    require_at_most(
        MAX_UNROLLED_STEPS, int(concrete(steps)), "must be unrolled, and takes {} steps"
    )


def _unrolled_loop(
    step: Step,
    limit: Value,
    going: Value,
    values: Values,
    stacked_types: Values | None,
    may_stop: bool = False,
) -> tuple[Value, ...]:
    """A loop that can't stop early is refused as soon as it is clear that it will pass a limit."""
    if not may_stop and concrete(going):
        _require_can_unroll(limit)
    rows, budget = [], current_budget()
    for index in itertools.count() if limit is None else range(int(concrete(limit))):
        if not concrete(going):
            break
        require_at_most(MAX_UNROLLED_STEPS, index + 1, "must be unrolled, and reaches step {}")
        runs, nodes = budget.subgraph_runs, budget.traced_nodes
        going, values, row = step(np.asarray(index, np.int64), values)
        if index == 1 and not may_stop:  # The first step may do more than the others.
            runs, nodes = budget.subgraph_runs - runs, budget.traced_nodes - nodes
            left = int(concrete(limit)) - 2
            budget.require_room_for(runs=left * runs, nodes=left * nodes)
        rows.append(to_device_in_full(row))
    if rows:
        return *values, *map(_stack, zip(*rows, strict=True))
    if stacked_types is None:
        stacked_types = step(np.asarray(0, np.int64), values)[2]
    return *values, *(_zeros((0, *y.shape), y) for y in stacked_types)
