"""What lazy logits stand for, and the operations on logits that leave them in that form."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from ...core.operands import common_type, compute_type
from ..checks import Shape, Values
from ..head.matmuls import Head, Layout, Matmuls, is_quantised
from .shardings import explicit_mesh, spec_of, split_like, unless_taken


class Unsupported(Exception):
    """An operation whose result is not a `Formula`. The message is the reason."""


class Options(NamedTuple):
    """How the head is run. These are the keywords of `linear_cross_entropy`."""

    compute_dtype: np.dtype
    logits_dtype: np.dtype | None = None
    precision: lax.PrecisionLike = None
    chunk_size: int | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Formula:
    """`scale · head`, or with a cap, `outer_scale · softcap · tanh(scale · head / softcap)`.

    The kernels apply `scale` and `softcap`, which are positive constants. Any other factor before
    the cap goes into the head's operands. The classes are the last axis.
    """

    head: Head[Array]
    layout: Layout = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    options: Options = dataclasses.field(metadata={"static": True})
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})
    softcap: float | None = dataclasses.field(default=None, metadata={"static": True})
    outer_scale: Array | None = None  # A scalar, or `[..., 1]` with an entry a row.

    @property
    def rows(self) -> Shape:
        return self.head.hidden.shape[:-1]

    @property
    def features(self) -> int:
        return self.head.hidden.shape[-1]

    @property
    def vocab(self) -> int:
        return self.head.weight.shape[self.layout.index("v")]

    def matmuls(self, *, wide: bool) -> Matmuls:
        """`wide` is `read_head`'s `wide_logits`."""
        computed, held, precision, _ = self.options
        if held is None:
            is_double = self.dtype == np.float64
            held = self.dtype if is_double else compute_type(computed) if wide else computed
        return Matmuls(computed, held, precision, self.layout)

    def to_array(self) -> Array:
        head, matmuls = self.head, self.matmuls(wide=True)
        logits = project(head.hidden, head.weight, matmuls)

        def by_class(x: Array) -> Array:
            return split_like(logits, jnp.broadcast_to(x.astype(logits.dtype), logits.shape))

        if head.weight_scale is not None:
            logits *= by_class(head.weight_scale)
        if head.adapter_hidden is not None and head.adapter_weight is not None:
            vh = matmuls._replace(weight_dims="vh")
            logits += split_like(logits, project(head.adapter_hidden, head.adapter_weight, vh))
        if head.bias is not None:
            logits += by_class(head.bias)
        logits *= self.scale
        if self.softcap is not None:
            logits = self.softcap * jnp.tanh(logits / self.softcap)
        if self.outer_scale is not None:
            logits *= self.outer_scale.astype(logits.dtype)
        return logits.astype(self.dtype)

    def _with(self, **operands: Array | None) -> "Formula":
        return dataclasses.replace(self, head=self.head._replace(**operands))  # type: ignore[arg-type]

    def _require_no_cap(self, what: str) -> None:
        if self.softcap is not None:
            raise Unsupported(f"{what} can't come after a soft cap")

    # Rearranging.

    def map_rows(self, function: Callable[[Array], Array]) -> "Formula":
        """Rearranges the rows. `function` gets `[..., n]`, and leaves that last axis as it is."""
        outer_scale = jax.tree.map(lambda x: function(x) if x.ndim else x, self.outer_scale)
        return dataclasses.replace(self, head=self.head.map_rows(function), outer_scale=outer_scale)

    def map_classes(self, function: Callable[[Array, int], Array]) -> "Formula":
        """Rearranges the classes. `function` gets an operand, and its axis of classes."""
        pairs = zip(self.head, self.matmuls(wide=True).class_axes, strict=True)
        head: Head[Array] = Head._make(
            x if x is None or axis is None else function(x, axis) for x, axis in pairs
        )
        return dataclasses.replace(self, head=head)

    def reshape_rows(self, rows: Shape) -> "Formula":
        if rows == self.rows:
            return self
        return self.map_rows(lambda x: x.reshape(*rows, x.shape[-1]))

    def broadcast_rows(self, rows: Shape) -> "Formula":
        if rows == self.rows:
            return self
        return self.map_rows(lambda x: jnp.broadcast_to(x, (*rows, x.shape[-1])))

    def slice_classes(self, index: slice) -> "Formula":
        if index.indices(self.vocab) == (0, self.vocab, 1):
            return self
        return self.map_classes(lambda x, axis: x[(slice(None),) * axis + (index,)])

    # Arithmetic.

    def astype(self, dtype: np.dtype) -> "Formula":
        """Adds no rounding, but drops a wish for logits that are wider than the result."""
        options = self.options
        if dtype.itemsize < self.dtype.itemsize and dtype == options.compute_dtype:
            options = options._replace(logits_dtype=None)
        return dataclasses.replace(self, dtype=dtype, options=options)

    def times(self, factor: Values) -> "Formula":
        """`factor` is a scalar, or has the logits' rank and varies over the rows or the classes."""
        if isinstance(factor, np.ndarray) and factor.size == 1:
            constant = float(factor.reshape(()))
            if 0 < abs(constant) < math.inf:
                return self._times_constant(constant)
        factor = jnp.reshape(factor, () if factor.size == 1 else factor.shape)
        if factor.ndim and factor.shape[-1] != 1:
            return self.times_each_class(factor.reshape(self.vocab))
        if self.softcap is None:
            return self.times_inside(factor)
        total = factor if self.outer_scale is None else _multiply(self.outer_scale, factor)
        if total.ndim:
            total = split_like(self.head.hidden, jnp.broadcast_to(total, (*self.rows, 1)), -1)
        return dataclasses.replace(self, outer_scale=total)

    def _times_constant(self, constant: float) -> "Formula":
        if constant < 0:  # `tanh` is odd.
            return self.times_inside(jnp.asarray(-1.0))._times_constant(-constant)
        scale, softcap = self.scale * constant, self.softcap and self.softcap * constant
        # Dividing by a cap and multiplying by it again should leave the kernels nothing to do.
        scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-15) else scale
        return dataclasses.replace(self, scale=scale, softcap=softcap)

    def times_inside(self, factor: Array) -> "Formula":
        """Multiplies the head, before any cap, by a scalar or by `[..., 1]`."""
        if (bias := self.head.bias) is not None and factor.ndim:
            # A bias that differs between rows is a term of rank 1.
            ones = jnp.ones((*self.rows, 1), compute_type(bias.dtype))
            column = finite_bias(bias, self.options.compute_dtype)[:, None]
            return self._with(bias=None).plus_low_rank(ones, column).times_inside(factor)
        head = self.head.map_rows(lambda x: _multiply(x, factor).astype(x.dtype))
        if bias is not None:
            head = head._replace(bias=_multiply(bias, factor))
        return dataclasses.replace(self, head=head)

    def times_each_class(self, factor: Array) -> "Formula":
        self._require_no_cap("a factor for each class")
        head, column = self.head, factor[:, None]
        scale = factor if head.weight_scale is None else _multiply(head.weight_scale, factor)
        return self._with(
            weight_scale=scale,
            bias=jax.tree.map(lambda x: _multiply(x, factor), head.bias),
            adapter_weight=jax.tree.map(lambda x: _multiply(x, column), head.adapter_weight),
        )

    def plus_bias(self, bias: Values) -> "Formula":
        """`bias` has one entry, or one a class."""
        self._require_no_cap("a bias")
        total = jnp.broadcast_to(jnp.ravel(bias), (self.vocab,))
        if self.scale != 1:
            total = _multiply(total, np.asarray(1 / self.scale))
        if self.head.bias is not None:
            wide = compute_type(common_type(total, self.head.bias))
            total = total.astype(wide) + self.head.bias.astype(wide)
        return self._with(bias=total)

    def plus_low_rank(self, hidden: Array, weight: Array) -> "Formula":
        """Adds `hidden @ weight.T` to the head, inside its scale and cap."""
        hidden = split_like(self.head.hidden, hidden, -1)
        if self.head.adapter_hidden is not None and self.head.adapter_weight is not None:
            hidden = _join(self.head.adapter_hidden, hidden)
            weight = _join(self.head.adapter_weight, weight)
        return self._with(adapter_hidden=hidden, adapter_weight=weight)

    def plus(self, other: "Formula") -> "Formula":
        """The sum of logits of one shape. The matmul with fewer features becomes an adapter."""
        if other.features > self.features:
            return other.plus(self)
        for term in self, other:
            term._require_no_cap("a sum")
        head, matmuls = other.head, other.matmuls(wide=True)
        if (ratio := other.scale / self.scale) != 1:
            head = head.map_rows(lambda x: _multiply(x, np.asarray(ratio)))
        weight = jnp.moveaxis(head.weight, matmuls.class_axis, 0)
        if is_quantised(weight.dtype):
            weight = weight.astype(matmuls.compute_dtype)
        if head.weight_scale is not None:
            weight = _multiply(weight, head.weight_scale[:, None])
        total = self.plus_low_rank(head.hidden, weight)
        if head.adapter_hidden is not None and head.adapter_weight is not None:
            total = total.plus_low_rank(head.adapter_hidden, head.adapter_weight)
        if head.bias is not None:
            total = total.plus_bias(_multiply(head.bias, np.asarray(other.scale)))
        return total

    def tanh(self) -> "Formula":
        self._require_no_cap("a second cap")
        return dataclasses.replace(self, softcap=1.0)


def finite_bias(bias: Array, dtype: np.dtype) -> Array:
    """Raises -inf to a number that still outweighs any logit, and has room to grow in `dtype`."""
    lowest = max(-1e18, float(jnp.finfo(dtype).min) / 2)
    return jnp.maximum(bias.astype(compute_type(bias.dtype)), lowest)


def project(hidden: Array, weight: Array, matmuls: Matmuls) -> Array:
    """`hidden @ weight.T` for any number of row axes, in `matmuls.sum_dtype`."""
    sharding = None
    if mesh := explicit_mesh(hidden, weight):
        rows, classes = spec_of(hidden)[:-1], spec_of(weight)[matmuls.class_axis]
        sharding = NamedSharding(mesh, PartitionSpec(*rows, *unless_taken([classes], rows)))
    return lax.dot_general(
        hidden.astype(matmuls.compute_dtype),
        weight.astype(matmuls.compute_dtype),
        (((hidden.ndim - 1,), (1 - matmuls.class_axis,)), ((), ())),
        precision=matmuls.precision,
        preferred_element_type=matmuls.sum_dtype,
        out_sharding=sharding,
    )


def times_each_feature(hidden: Array, factors: Array) -> Array:
    factors = split_like(hidden, jnp.broadcast_to(factors, hidden.shape))
    return _multiply(hidden, factors).astype(hidden.dtype)


def _multiply(x: Array, factor: Values) -> Array:
    """In float32 or wider, because a rounded factor would err the same way in every logit."""
    wide = compute_type(common_type(x, factor) if isinstance(factor, Array) else x.dtype)
    return x.astype(wide) * jnp.asarray(factor, wide)


def _join(left: Array, right: Array) -> Array:
    """Concatenates along the last axis."""
    parts = [split_like(left, x.astype(common_type(left, right)), -1) for x in (left, right)]
    return jnp.concatenate(parts, axis=-1)
