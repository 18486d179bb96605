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
from ..op import Array, Context, MaybeStatic, OnnxNode, OnnxOp, Op, Static
from ..values import Value, canonical, concrete, is_static, to_device
from .common import require_positive

__all__ = ["BatchedScan", "If", "Loop", "Scan", "SequenceMap"]

# A loop that may stop early is differentiable only as a scan over all of its possible steps.
# Exporters write a `while` with a trip count such as INT64_MAX, which is no real bound.
_MAX_MASKED_STEPS = 10_000

Values = list[Value]


class If(OnnxOp):
    """Runs one of two subgraphs, which take no inputs."""

    then_branch: Graph
    else_branch: Graph

    def apply(self, cond: MaybeStatic, *, context: Context) -> tuple[Value, ...]:
        def staged(branch: Graph) -> Callable[[], Values]:
            return lambda: to_device(list(context.run(branch)))

        cond = _scalar("cond", cond)
        if isinstance(cond, jax.core.Tracer):
            try:
                return tuple(lax.cond(cond, staged(self.then_branch), staged(self.else_branch)))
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
            again, *results = context.run(self.body, index, np.array(True), *values, step=index)
            again = np.True_ if cond is None else _scalar("the body's cond", again)
            stops_early = not (is_static(again) and again)
            return again, results[: len(values)], results[len(values) :]

        staged, stacked_types = _stage(step, jnp.zeros((), int), list(carried))
        if staged is None or (stacked_types and (stops_early or limit is None)):
            return _unrolled_loop(step, limit, going, list(carried), stacked_types)
        values = to_device(list(carried))
        if stacked_types:  # The number of steps is a dimension of the results.
            limit, going = (x if is_static(x) else concrete(x) for x in (limit, going))
        if limit is None or not is_static(limit):
            return _while_loop(staged, limit, going, values)
        steps = jax.core.max_dim(limit.item(), 0)
        if not stops_early and is_static(going):
            indices = jnp.arange(steps if going else 0)
            values, stacked = lax.scan(lambda values, i: staged(i, values)[1:], values, indices)
            return *values, *stacked
        if isinstance(steps, int) and steps > _MAX_MASKED_STEPS:
            return _while_loop(staged, min(steps, np.iinfo(canonical(int)).max), going, values)
        return _masked_loop(staged, steps, going, values)


class Scan(OnnxOp):
    """Runs `body` on each slice of the last `num_scan_inputs` inputs, carrying the others.

    `body` maps `(*state, *slices)` to `(*state, *stacked)`. A direction of 1 is backwards.
    """

    body: Graph
    num_scan_inputs: int
    scan_input_axes: tuple[int, ...] | None = None
    scan_input_directions: tuple[int, ...] | None = None
    scan_output_axes: tuple[int, ...] | None = None
    scan_output_directions: tuple[int, ...] | None = None

    def validate(self) -> None:
        require_positive(num_scan_inputs=self.num_scan_inputs)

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

        slices = [jnp.zeros(x.shape[1:], x.dtype) for x in xs]
        staged, stacked_types = _stage(step, (jnp.zeros((), int), slices), state)
        if staged is None:
            results = _unrolled_loop(
                lambda i, state: step((i, [x[i] for x in xs]), state),
                np.asarray(length),
                np.True_,
                state,
                stacked_types,
            )
            state, ys = list(results[: len(state)]), list(results[len(state) :])
        else:
            items = (jnp.arange(length), xs)
            state, ys = lax.scan(lambda state, item: staged(item, state)[1:], state, items)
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
        return tuple([row[i] for row in rows] for i in range(len(self.body.outputs)))


#: Maps a step's own input and the carried values to (go on?, carried values, stacked values).
Step = Callable[[Any, Values], tuple[Value, Values, Values]]


def _scalar(name: str, value: Value) -> Value:
    if isinstance(value, list) or value is None or np.size(value) != 1:
        raise ValueError(f"{name} must have one element")
    return np.asarray(value).reshape(()) if is_static(value) else value.reshape(())


def _stage(step: Step, item: Any, carried: Values) -> tuple[Step | None, Values | None]:
    """`step` traced once for every iteration, and the types of its stacked values.

    The first is `None` if the carried types change, and both are if `step` needs real values.
    """

    def types(values: Values) -> Any:
        leaves, structure = jax.tree.flatten(values)
        return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]

    # `jit` caches this trace for the loop. Tracing twice would be exponential in nested loops.
    staged = jax.jit(lambda item, values: tuple(to_device(list(step(item, values)))))
    try:
        carried = to_device(carried)
        _, following, stacked = jax.eval_shape(staged, item, carried)
    except (TypeError, ValueError):  # A real error is raised again when the loop is unrolled.
        return None, None
    return staged if types(following) == types(carried) else None, stacked


def _while_loop(step: Step, limit: Value, going: Value, values: Values) -> tuple[Value, ...]:
    _, _, values = lax.while_loop(
        lambda state: state[1] if limit is None else state[1] & (state[0] < limit),
        lambda state: (state[0] + 1, *step(state[0], state[2])[:2]),
        (jnp.zeros((), int), jnp.asarray(going), values),
    )
    return tuple(values)


def _masked_loop(step: Step, steps: int, going: Value, values: Values) -> tuple[Value, ...]:
    def advance(state: tuple[Value, Values], index: Array) -> tuple[Any, None]:
        return lax.cond(state[0], lambda: step(index, state[1])[:2], lambda: state), None

    (_, values), _ = lax.scan(advance, (jnp.asarray(going), values), jnp.arange(steps))
    return tuple(values)


def _unrolled_loop(
    step: Step, limit: Value, going: Value, values: Values, stacked_types: Values | None
) -> tuple[Value, ...]:
    rows = []
    for index in itertools.count() if limit is None else range(int(concrete(limit))):
        if not concrete(going):
            break
        going, values, row = step(np.asarray(index, np.int64), values)
        rows.append(to_device(row))
    if rows:
        return *values, *(jnp.stack(column) for column in zip(*rows, strict=True))
    if stacked_types is None:
        stacked_types = step(np.asarray(0, np.int64), values)[2]
    return *values, *(jnp.zeros((0, *y.shape), canonical(y.dtype)) for y in stacked_types)
