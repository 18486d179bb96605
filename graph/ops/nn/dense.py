"""The layers of a plain network: linear maps, embeddings, flattening and dropout."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...op import (
    Array,
    Context,
    Fixed,
    LinearMap,
    MaybeStatic,
    OnnxNode,
    OnnxOp,
    OnnxValue,
    OnnxWriter,
    Op,
    PositiveInt,
    Value,
    Weight,
    is_static,
    uniform,
)
from ..common import require_float


class Linear(Op):
    """`x @ weight.T + bias` over the last axis. `weight` is `[out_features, in_features]`."""

    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True

    product_inputs = (0,)

    def weights(self) -> dict[str, Weight]:
        init = uniform(self.in_features**-0.5)
        weight = {"weight": Weight((self.out_features, self.in_features), init)}
        return weight | {"bias": Weight((self.out_features,), init)} if self.bias else weight

    def linear_map(self) -> LinearMap:
        return LinearMap("weight", transposed=True)

    def apply(self, x: Array, *, context: Context) -> Array:
        require_float(x)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"needs a last axis of size {self.in_features}")
        y = jnp.inner(x, context.weight("weight", x.dtype))
        return y + context.weight("bias", x.dtype) if self.bias else y

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        y = x @ w.Transpose(w.weight("weight", x))
        return y + w.weight("bias", x) if self.bias else y


class LowRankUpdate(Op):
    """`y + scale · (x @ a.T) @ b.T`, for `a` `[rank, in]` and `b` `[out, rank]`: see `lora`."""

    scale: float = 1.0

    product_inputs = (1,)

    def apply(self, y: Array, x: Array, a: Array, b: Array) -> Array:
        reduced = self.scale * jnp.inner(x, a.astype(x.dtype))
        return y + jnp.inner(reduced, b.astype(x.dtype)).astype(y.dtype)

    def to_onnx(self, w: OnnxWriter, y: OnnxValue, x: OnnxValue, *factors: OnnxValue) -> OnnxValue:
        a, b = (w.Transpose(w.like(factor, x)) for factor in factors)
        return y + w.like((x @ a if self.scale == 1 else self.scale * (x @ a)) @ b, y)


class Embedding(Op):
    """Rows of `weight`. An index outside the table gives NaN, never another row.

    The row at `padding_idx` starts at zero and gets no gradient. With no float input to follow, the
    result has the dtype of `weight`.
    """

    num_embeddings: PositiveInt
    embedding_dim: PositiveInt
    padding_idx: int | None = None

    def validate(self) -> None:
        if not -self.num_embeddings <= (self.padding_idx or 0) < self.num_embeddings:
            raise ValueError(f"padding_idx {self.padding_idx} is outside the table.")

    def weights(self) -> dict[str, Weight]:
        return {"weight": Weight((self.num_embeddings, self.embedding_dim), self._initial)}

    def _initial(self, key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        table = jax.random.normal(key, shape, dtype)
        return table if self.padding_idx is None else table.at[self.padding_idx].set(0)

    def apply(self, indices: Array, *, context: Context) -> Array:
        if not jnp.issubdtype(indices.dtype, jnp.integer):
            raise TypeError("needs integer indices")
        indices = indices if indices.dtype.itemsize >= 4 else indices.astype(jnp.int32)
        table, placement = context.weight("weight"), jax.typeof(indices).sharding
        # Under explicit axes a gather must be told where its result goes: with the indices.
        sharding = placement if placement.mesh.explicit_axes else None
        rows = table.at[indices].get(
            mode="fill", wrap_negative_indices=False, out_sharding=sharding
        )
        if self.padding_idx is None:
            return rows
        is_padding = indices == self.padding_idx % self.num_embeddings
        return jnp.where(is_padding[..., None], jax.lax.stop_gradient(rows), rows)

    def to_onnx(self, w: OnnxWriter, indices: OnnxValue) -> OnnxValue:
        rows = w.Gather(w.weight("weight"), indices)
        if self.padding_idx is not None:
            w.record(padding_idx=self.padding_idx)
        return rows


class Flatten(Op):
    """Merges the axes from `start_dim` to `end_dim`: by default, all but the first."""

    start_dim: int = 1
    end_dim: int = -1

    folds = True

    def apply(self, x: Array) -> Array:
        start = normalize_axis_index(self.start_dim, x.ndim)
        stop = normalize_axis_index(self.end_dim, x.ndim) + 1
        if start >= stop:
            raise ValueError("start_dim comes after end_dim")
        return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])

    def to_onnx(self, w: OnnxWriter, x: OnnxValue) -> OnnxValue:
        if (self.start_dim, self.end_dim) == (1, -1):
            return w.Flatten(x)
        stop = self.end_dim + 1 or np.iinfo(np.int64).max
        merged = w.ReduceProd(w.Shape(x, start=self.start_dim, end=stop))
        shape = w.Concat(w.Shape(x, end=self.start_dim), merged, w.Shape(x, start=stop), axis=0)
        return w.Reshape(x, shape, allowzero=True)


class OnnxFlatten(Op):
    """A matrix whose rows are the axes before `axis`, and whose columns are the rest."""

    axis: int = 1

    folds = True
    onnx_name = "Flatten"

    def apply(self, x: Array) -> Array:
        if abs(self.axis) > x.ndim:
            raise ValueError(f"axis is out of range for {x.ndim} dimensions")
        return x.reshape(math.prod(x.shape[: self.axis]), math.prod(x.shape[self.axis :]))


class Dropout(OnnxOp):
    """Zeroes each element with probability `p`, and scales the rest by `1 / (1 − p)`.

    It follows the model's `training` unless `training_mode` is set. ONNX's optional inputs
    override the fields. With `return_mask`, a second result says which elements were kept.
    """

    p: float = 0.5
    inplace: bool = False  # PyTorch's second argument. It changes nothing.
    _: dataclasses.KW_ONLY
    training_mode: bool | None = None
    return_mask: bool = False

    random = True
    onnx_renames: ClassVar = {"ratio": "p", "seed": None}

    def validate(self) -> None:
        if not 0 <= self.p <= 1:
            raise ValueError(f"p must be between 0 and 1, got {self.p}.")

    def apply(
        self,
        x: Array,
        ratio: Fixed | None = None,
        training_mode: MaybeStatic = None,
        *,
        context: Context,
    ) -> Array | tuple[Array, Array]:
        if self.is_idle(context, ratio, training_mode):
            y, kept = x, jnp.ones(x.shape, bool)
        else:
            p = self.p if ratio is None else ratio.reshape(()).astype(jnp.float32)
            p = jnp.where(jnp.any(self._mode(context, training_mode)), p, 0)
            kept = jax.random.uniform(context.key, x.shape, jnp.float32) >= p
            y = jnp.where(kept, x / jnp.where(p < 1, 1 - p, 1), 0).astype(x.dtype)
        return (y, kept) if self.return_mask else y

    def is_idle(self, context: Context, ratio: Value = None, training_mode: Value = None) -> bool:
        """Whether it is known, while tracing, to drop nothing."""
        is_off = is_static(mode := self._mode(context, training_mode)) and not np.any(mode)
        return is_off or (ratio is None and self.p == 0)

    def _mode(self, context: Context, given: Value) -> Value:
        return next(x for x in (given, self.training_mode, context.training) if x is not None)

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        node.attributes |= {"training_mode": False, "return_mask": node.num_outputs > 1}
        return super().from_onnx(node)
