"""Attention's scores: the formula that the dense and the blockwise forms share."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...op import canonical
from .heads import grouped_matmul


class Masks(NamedTuple):
    """Which keys each query sees. Each array has four axes, and broadcasts to the scores."""

    #: The keys' positions, and for each query the lowest and highest one that it sees.
    position: Array
    lowest: Array | None
    highest: Array | None
    segment: Array | None
    kv_segment: Array | None
    mask: Array | None

    def visible(self) -> Array | None:
        """True where a query sees a key, or `None` if each sees all."""
        conditions: list[Any] = [] if self.mask is None else [self.mask]
        if self.lowest is not None:
            conditions.append(self.position >= self.lowest)
        if self.highest is not None:
            conditions.append(self.position <= self.highest)
        if self.segment is not None:
            conditions.append(self.segment == self.kv_segment)
        return functools.reduce(jnp.logical_and, conditions) if conditions else None


@dataclasses.dataclass(frozen=True, eq=False)
class Scoring:
    """How queries score keys: `softcap * tanh(scale * q @ k / softcap) + bias`, where visible.

    A key is visible to a query if every mask below says so.
    """

    #: By default `size ** -0.5`.
    scale: float | None = None
    #: 0 for no cap.
    softcap: float = 0.0
    is_causal: bool = False
    #: How many keys before, and after, its own position a query sees. `None` is all.
    left_window: int | None = None
    right_window: int | None = None
    #: The first query's position among the keys: a number, or `[batch]`.
    offset: Any = 0
    #: `[batch]`. The keys after these are padding.
    key_lengths: Array | None = None
    #: Booleans, and numbers to add, which broadcast to `[batch, heads, queries, keys]`.
    mask: Array | None = None
    bias: Array | None = None
    #: `[batch, queries]` and `[batch, keys]`, by default the same. Only equal ids see each other.
    segment_ids: Array | None = None
    kv_segment_ids: Array | None = None
    #: By default float32, or float64 for such queries.
    softmax_dtype: Any = None

    def operands(self, query: Array, key: Array) -> tuple[Masks, Array | None]:
        """The masks and the bias, checked against the shape of the scores."""
        shape = (*query.shape[:3], key.shape[2])
        queries, keys = shape[2:]
        own = jnp.arange(queries).reshape(1, 1, queries, 1) + _for_each_sample(self.offset)
        reach = 0 if self.is_causal else self.right_window
        highest = None if reach is None else own + _clamped(reach)
        if self.key_lengths is not None:
            last = _for_each_sample(self.key_lengths) - 1
            highest = last if highest is None else jnp.minimum(highest, last)
        masks = Masks(
            jnp.arange(keys).reshape(1, 1, 1, keys),
            None if self.left_window is None else own - _clamped(self.left_window),
            highest,
            *self._segments(shape),
            _with_four_axes(self.mask, shape),
        )
        return masks, _with_four_axes(self.bias, shape)

    def stages(self, query: Array, key: Array) -> list[Array]:
        """All the scores when scaled, capped, masked and normalised."""
        masks, bias = self.operands(query, key)
        scaled = scaled_dots(query, key, self.scale)
        capped = cap(scaled, self.softcap)
        masked = mask_scores(capped, bias, masks.visible())
        dtype = masked.dtype if self.softmax_dtype is None else canonical(self.softmax_dtype)
        return [scaled, capped, masked, softmax(masked.astype(dtype))]

    def zero_masked_keys(self, query: Array, key: Array, value: Array) -> tuple[Array, Array]:
        """Zeros in the keys and values that a mask hides from all of a sample's queries.

        Padding and empty cache slots may hold NaN, which a weight of 0 wouldn't cancel.
        """
        masks, bias = self.operands(query, key)
        (queries, keys), seen = (query.shape[2], key.shape[2]), []
        if 0 in (*query.shape, keys):
            return key, value
        is_to_the_end = isinstance(self.offset, int) and self.offset + queries == keys
        if masks.highest is not None and (self.key_lengths is not None or not is_to_the_end):
            seen.append(masks.position <= masks.highest[:, :, -1:])
        if masks.lowest is not None and not (isinstance(self.offset, int) and self.offset == 0):
            seen.append(masks.position >= masks.lowest[:, :, :1])
        if masks.mask is not None:
            seen.append(masks.mask)
        if bias is not None:
            seen.append(~jnp.isneginf(bias))
        if not seen:
            return key, value
        kept = functools.reduce(jnp.logical_and, (x.any((1, 2), keepdims=True) for x in seen)).mT
        return jnp.where(kept, key, 0), jnp.where(kept, value, 0)

    def _segments(self, shape: tuple[int, ...]) -> tuple[Array | None, Array | None]:
        if self.segment_ids is None:
            if self.kv_segment_ids is not None:
                raise ValueError("kv_segment_ids needs segment_ids, for the queries")
            return None, None
        batch, _, queries, keys = shape
        if self.kv_segment_ids is None and queries != keys:
            raise ValueError(f"{queries} queries and {keys} keys need kv_segment_ids too")
        ids = self.segment_ids
        kv_ids = ids if self.kv_segment_ids is None else self.kv_segment_ids
        for name, x, length in ("segment_ids", ids, queries), ("kv_segment_ids", kv_ids, keys):
            if x.shape not in ((batch, length), (1, length)) or x.dtype.kind not in "biu":
                raise ValueError(
                    f"{name} must be integers of shape {(batch, length)}, got {x.dtype} {x.shape}"
                )
        return ids[:, None, :, None], kv_ids[:, None, None, :]


def _clamped(window: int) -> int:
    return min(window, 2**30)  # Files spell "no limit" as the largest int64, which overflows.


def _for_each_sample(x: Any) -> Any:
    return x[:, None, None, None] if getattr(x, "ndim", 0) else x


def _with_four_axes(x: Array | None, shape: tuple[int, ...]) -> Array | None:
    if x is None:
        return None
    if x.ndim > 4 or any(a not in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(
            f"a mask of shape {x.shape} does not broadcast to the scores, {shape}; one for each "
            "sample's keys is mask[:, None, None]"
        )
    return x[(None,) * (4 - x.ndim)]


def scaled_dots(query: Array, key: Array, scale: float | None) -> Array:
    """Scaled dot products, in at least float32."""
    return _dots(query, key) * (query.shape[-1] ** -0.5 if scale is None else scale)


@jax.custom_jvp
def _dots(query: Array, key: Array) -> Array:
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    return grouped_matmul(query, key, "bgld,bgsd->bgls", dtype)


@_dots.defjvp
def _dots_jvp(operands: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # In the operands' type, or the backward pass would multiply by a float32 cotangent.
    (query, key), (d_query, d_key), dots = operands, tangents, _dots(*operands)
    pairs, dtype = ((d_query, key), (query, d_key)), jnp.result_type(query, key)
    a, b = (grouped_matmul(*pair, "bgld,bgsd->bgls", dtype).astype(dots.dtype) for pair in pairs)
    return dots, a + b


def cap(scores: Array, softcap: float) -> Array:
    return softcap * jnp.tanh(scores / softcap) if softcap else scores


def mask_scores(scores: Array, bias: Array | None, visible: Array | None) -> Array:
    """`scores + bias` where `visible`, and minus infinity elsewhere."""
    scores = scores if bias is None else scores + bias.astype(scores.dtype)
    return scores if visible is None else jnp.where(visible, scores, -jnp.inf)


@jax.custom_jvp
def softmax(scores: Array) -> Array:
    """A softmax that gives zeros, not NaN, for a row in which every key is masked."""
    row_max = scores.max(-1, keepdims=True, initial=-jnp.inf)
    masked = jnp.isneginf(row_max)
    weights = jnp.exp(scores - jnp.where(masked, 0, row_max))
    return weights / jnp.where(masked, 1, weights.sum(-1, keepdims=True))


@softmax.defjvp
def _softmax_jvp(scores: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Written out so that the backward pass keeps only the probabilities.
    p, (tangent,) = softmax(*scores), tangents
    return p, p * (tangent - (p * tangent).sum(-1, keepdims=True))


def weighted_values(weights: Array, value: Array, dtype: Any = None) -> Array:
    """Weighted sums of the values: a matmul in their type, with its result in `dtype`."""
    return grouped_matmul(
        weights.astype(value.dtype), value, "bgls,bgsd->bgld", dtype or value.dtype
    )


def dense_attention(query: Array, key: Array, value: Array, scoring: Scoring) -> Array:
    """The plain formula, which holds all the scores."""
    return weighted_values(scoring.stages(query, key)[-1], value).astype(query.dtype)
