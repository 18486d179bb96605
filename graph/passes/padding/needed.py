"""Widens the mask, as the model runs, to each padded row that something does read.

So a mask that attention doesn't share, or a label on a padded position, costs time and changes no
result. Which elements a read needs is where its transpose gives other than 0.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from pallas_ops.core.rowwise import Layout

from ...ir import Edge, Node
from ...op import Array, Value, to_device, zeros_like_type
from ...ops.attention import dispatch
from .flow import Read
from .layouts import any_in_row, spread
from .plan import Plan, is_by_position
from .steps import Observed, observe

# A bias hides a key only if it still does at this share, which real scores can't make up for.
_BIAS_SHARE = 1 / 64


def needed_rows(plan: Plan, compute: Callable[[list[Edge]], None]) -> Array:
    """The mask to run under. `compute` runs the steps that some early values need."""
    reader = _Reader(plan, compute)
    compute([plan.mask])
    needed = to_device(plan.evaluation.read(plan.mask)).astype(bool)
    for read in plan.picking:
        needed |= any_in_row(reader.elements(read), plan.layouts[read.edge], plan.rows)
    if not plan.attending:
        return needed
    alike = {reader.identity(read): read for read in plan.attending}
    attentions = list(map(reader.keys_seen, alike.values()))

    def widen(state: tuple[Array, Array]) -> tuple[Array, Array]:
        wider = functools.reduce(operator.or_, (seen(state[0]) for seen in attentions), state[0])
        return wider, (wider != state[0]).any()

    # A key that is seen is a query in the layer before. If the masks agree, this takes one step.
    unsettled = (needed | ~needed).any()  # True, and typed as the mask is inside `shard_map`.
    with jax.named_scope("attention_masks"):
        return lax.while_loop(lambda state: state[1], widen, (needed, unsettled))[0]


@dataclasses.dataclass
class _Reader:
    plan: Plan
    compute: Callable[[list[Edge]], None]

    def _observe(self, node: Node, given: Mapping[Edge, Value]) -> Observed:
        """Runs a node with zeros for its late inputs."""
        edges = [x for x in node.inputs if x and x not in given]
        self.compute([x for x in edges if x not in self.plan.late])
        late = {x: zeros_of(self.plan.types[x]) for x in edges if x in self.plan.late}
        return observe(self.plan.evaluation, node, {**late, **given})

    def elements(self, read: Read) -> Array:
        """Which elements of a value a loss, a slice or a mask reads."""
        plan, (node, edge) = self.plan, read
        early = [x for x in node.inputs if x and x not in plan.late]
        self.compute(early)
        is_loss = plan.steps[node].has_calls
        given = {} if is_loss else {x: plan.evaluation.read(x) for x in early}
        sizes = {x: abs(y) for x, y in given.items() if _has_floats(y)}  # Signs could cancel.

        def linear(x: Array) -> tuple[list[Array], Array | bool]:
            observed = self._observe(node, {**sizes, edge: x})
            if is_loss:
                return observed.losses[0].operands, observed.losses[0].counted[..., None]
            return observed.results, True

        results, transpose, wanted = jax.vjp(linear, zeros_of(plan.types[edge]), has_aux=True)
        if not is_loss and plan.is_picked(result := node.results[0]):
            wanted = functools.reduce(
                operator.or_, map(self.elements, plan.reads_of(result)), False
            )
        ones = [jnp.where(wanted, jnp.ones_like(x), 0) for x in results]
        return lax.stop_gradient(transpose(ones)[0]) != 0

    def _layouts(self, read: Read) -> tuple[Layout | None, Layout]:
        """Those of attention's queries, if only their kept rows are needed, and of its keys."""
        plan = self.plan
        _, key, value, *_ = plan.reach(read).attention[0]
        query = plan.reach_of_late(read.node).attention[0][0]
        is_known = is_by_position(query) and all(map(plan.is_safe, plan.used(read.node)))
        return query if is_known else None, key or value  # type: ignore[return-value]

    def identity(self, read: Read) -> Hashable:
        """The same for the layers that attend alike."""
        plan, node = self.plan, read.node
        early = tuple(None if x in plan.late else x for x in node.inputs)
        return plan.steps[node], early, self._layouts(read)

    def keys_seen(self, read: Read) -> Callable[[Array], Array]:
        """From the rows that are needed, to those of the keys that their queries see."""
        [(query, key, _, scoring)] = self._observe(read.node, {}).attention
        queries, keys = self._layouts(read)
        bias = None if scoring.bias is None else lax.stop_gradient(scoring.bias) * _BIAS_SHARE
        scoring = dataclasses.replace(scoring, scale=1.0, bias=bias, softmax_dtype=None)
        by_head = [x.shape[-3] for x in (scoring.mask, bias) if x is not None and x.ndim > 2]
        query = jnp.zeros_like(query[:, : max(by_head, default=1), :, :1], jnp.float32)
        key = jnp.zeros_like(key[:, :1, :, :1], jnp.float32)

        def seen(needed: Array) -> Array:
            is_asking = True if queries is None else spread(needed, queries, query.shape)
            attend = functools.partial(dispatch.attention, query, key)
            output, transpose = jax.vjp(lambda value: attend(value, scoring, False, "xla"), key)
            [weights] = transpose(jnp.where(is_asking, jnp.ones_like(output), 0))
            return any_in_row(weights != 0, keys, self.plan.rows)

        return seen


def _has_floats(x: Value) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def zeros_of(value: Value) -> Value:
    return jax.tree.map(lambda x: zeros_like_type(x) if isinstance(x, ShapedArray) else x, value)
