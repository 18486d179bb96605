"""Random tensors. They are drawn from the `key` of `model.apply`; a `seed` changes the draw."""

from dataclasses import KW_ONLY, field

import jax
import jax.numpy as jnp
import numpy as np

from ...op import Array, Context, DType, OnnxOp, ShapeOnly, canonical
from ..common import widened


class Random(OnnxOp, abstract=True):
    _: KW_ONLY
    dtype: DType | None = None
    seed: float | None = None

    random = True
    differentiable = False

    def key(self, context: Context) -> Array:
        if self.seed is None:
            return context.key
        return jax.random.fold_in(context.key, np.float32(self.seed).view(np.uint32))

    def result_type(self, default: DType) -> np.dtype:
        return canonical(self.dtype or default)


class Bernoulli(Random):
    """1 with probability `p`, else 0. `dtype` is by default that of `p`."""

    def apply(self, p: Array, *, context: Context) -> Array:
        return jax.random.bernoulli(self.key(context), widened(p)).astype(self.result_type(p.dtype))


class Multinomial(Random):
    """`sample_size` classes for each row of `logits`. `dtype` is by default int32."""

    sample_size: int = 1

    def apply(self, logits: Array, *, context: Context) -> Array:
        if logits.ndim != 2:
            raise ValueError("logits must be [batch, classes]")
        shape = logits.shape[0], self.sample_size
        classes = jax.random.categorical(self.key(context), widened(logits)[:, None], shape=shape)
        return classes.astype(self.result_type(np.int32))


class RandomNormalLike(Random):
    """Normal numbers in the shape of `x`, and by default its dtype. `scale` is their deviation."""

    mean: float = 0.0
    scale: float = 1.0

    def apply(self, x: ShapeOnly, *, context: Context) -> Array:
        dtype = self.result_type(x.dtype)
        draws = jax.random.normal(self.key(context), x.shape, jnp.promote_types(dtype, np.float32))
        return (self.mean + self.scale * draws).astype(dtype)


class RandomUniformLike(Random):
    """Numbers from `[low, high)` in the shape of `x`, and by default its dtype."""

    low: float = 0.0
    high: float = 1.0

    def apply(self, x: ShapeOnly, *, context: Context) -> Array:
        dtype = self.result_type(x.dtype)
        return jax.random.uniform(self.key(context), x.shape, dtype, self.low, self.high)


class RandomNormal(RandomNormalLike):
    """Normal numbers in `shape`. `dtype` is by default float32."""

    shape: tuple[int, ...] = field(kw_only=True)

    def apply(self, *, context: Context) -> Array:  # type: ignore[override]
        return super().apply(jnp.empty(self.shape, np.float32), context=context)


class RandomUniform(RandomUniformLike):
    """Numbers from `[low, high)` in `shape`. `dtype` is by default float32."""

    shape: tuple[int, ...] = field(kw_only=True)

    def apply(self, *, context: Context) -> Array:  # type: ignore[override]
        return super().apply(jnp.empty(self.shape, np.float32), context=context)
