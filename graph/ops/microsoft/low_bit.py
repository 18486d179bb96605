"""Matmuls and gathers on weights that are packed in a few bits each."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from ...op import Array, Fixed, LinearMap
from ..common import is_float, require_float, require_positive, widened
from .base import MicrosoftOp, biased

# In elements. A small matrix is unpacked whole, and a larger one in slices.
_SMALL_MATRIX, _LARGEST_SLICE = 2**14, 2**24

# What the 16 codes of bitsandbytes' two types stand for. NF4 is from the QLoRA paper.
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4_NEGATIVE = [1.0, 0.6961928, 0.52507305, 0.39491749, 0.28444138, 0.18477343, 0.09105004]
_NF4_POSITIVE = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0]
_BNB4_VALUES = np.array([[*_FP4, *-_FP4], [*np.negative(_NF4_NEGATIVE), 0, *_NF4_POSITIVE]], "f4")


def _unpacked(packed: Array, bits: int) -> Array:
    """The codes in the bytes of the last axis, the least significant first."""
    if packed.dtype != np.uint8:
        raise TypeError(f"packed codes must be uint8, got {packed.dtype}")
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return lax.collapse((packed[..., None] >> shifts) & (2**bits - 1), packed.ndim - 1)


def _check_block_size(size: int) -> None:
    if size < 16 or size.bit_count() != 1:
        raise ValueError(f"block_size must be a power of 2 from 16 on, got {size}.")


def _shaped(name: str, x: Array, *shape: int) -> Array:
    """Older files hold these tensors flat."""
    if x.size != np.prod(shape):
        raise ValueError(f"{name} has shape {x.shape}, but needs {shape}")
    return x.reshape(shape)


def _matmul(x: Array, matrix: Callable[..., Array], size: int, *stored: Array | None) -> Array:
    """`x @ matrix(*stored).T`, where the matrix has `size` elements and is never kept.

    Slices of `stored` along their first axes give the matrix's rows. It is unpacked in a loop over
    such slices, forwards and again backwards: outside a loop, XLA's CPU compiler merges the two
    and holds every layer's matrix at once.
    """
    require_float(x)

    @jax.checkpoint
    def matmul(stored: Any) -> Array:
        weight = matrix(*stored).astype(x.dtype)
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(f"needs a last axis of size {weight.shape[1]}")
        return jnp.inner(x, weight)

    rows = len(jax.tree.leaves(stored)[0])
    if rows == 1 or size <= _SMALL_MATRIX:
        return matmul(stored)
    count = max(-(-size // _LARGEST_SLICE), 2)  # XLA would inline a loop of one step.

    def sliced(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -rows % count)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(count, -1, *array.shape[1:])

    y = lax.map(matmul, jax.tree.map(sliced, stored))
    return lax.collapse(jnp.moveaxis(y, 0, -2), x.ndim - 1)[..., :rows]


class _PackedMatMul(MicrosoftOp, product_inputs=(0,)):
    k: int
    n: int
    block_size: int

    def validate(self) -> None:
        require_positive(K=self.k, N=self.n)
        _check_block_size(self.block_size)


class MatMulNBits(_PackedMatMul):
    """`x @ weight.T + bias`, for an `[n, k]` weight that is `(codes − zero_points) · scales`.

    Each `block_size` codes of a row share a scale and a zero point, unless `g_idx` names each
    column's block. Zero points are packed as the codes are, or floats, and by default in the middle
    of the range. `accuracy_level` only permits quantising `x`, which is never done.
    """

    bits: Literal[2, 4, 8] = 4
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0

    unsupported_attributes: ClassVar = {"weight_prepacked": 0}

    def linear_map(self) -> LinearMap:
        return LinearMap(weight=1, packed=(self.k, self.n))

    def apply(
        self,
        x: Array,
        codes: Array,
        scales: Fixed,
        zero_points: Fixed | None = None,
        g_idx: Array | None = None,
        bias: Array | None = None,
    ) -> Array:
        blocks = -(-self.k // self.block_size)
        codes = _shaped("codes", codes, self.n, blocks, self.block_size * self.bits // 8)
        scales = _shaped("scales", scales, self.n, blocks)
        if zero_points is not None:
            width = blocks if is_float(zero_points) else -(-blocks * self.bits // 8)
            zero_points = _shaped("zero_points", zero_points, self.n, width)
        matrix = functools.partial(self._matrix, g_idx)
        return biased(_matmul(x, matrix, self.n * self.k, codes, scales, zero_points), bias)

    def _matrix(self, g_idx: Array | None, packed: Array, scales: Array, zeros: Any) -> Array:
        scales = widened(scales)
        if zeros is None:
            zeros = jnp.full_like(scales, 2 ** (self.bits - 1))
        elif not is_float(zeros):
            zeros = _unpacked(zeros, self.bits)[:, : scales.shape[1]]
        codes, zeros = _unpacked(packed, self.bits).astype(scales.dtype), zeros.astype(scales.dtype)
        if g_idx is None:
            return lax.collapse((codes - zeros[..., None]) * scales[..., None], 1)[:, : self.k]
        zeros, scales = (x.take(g_idx[: self.k], axis=1) for x in (zeros, scales))
        return (lax.collapse(codes, 1)[:, : self.k] - zeros) * scales


class MatMulBnb4(_PackedMatMul):
    """`x @ weight.T`, for an `[n, k]` weight in bitsandbytes' FP4 (`quant_type` 0) or NF4 (1).

    Each `block_size` codes of the flattened weight share a scale, `absmax`.
    """

    quant_type: Literal[0, 1]
    trans_b: bool = True
    #: Tells onnxruntime not to cache the weight. It changes no result.
    training_mode: bool = False

    def linear_map(self) -> LinearMap:
        return LinearMap(weight=1, packed=(self.k, self.n) if self.trans_b else (self.n, self.k))

    def apply(self, x: Array, codes: Array, absmax: Fixed) -> Array:
        size = self.n * self.k
        codes = _shaped("codes", codes, -(-size // 2))
        absmax = _shaped("absmax", absmax, -(-size // self.block_size))
        # A block that runs over the end of a row leaves the matrix in one piece.
        rows = self.n if self.trans_b and self.k % self.block_size == 0 else 1
        return _matmul(x, self._matrix, size, codes.reshape(rows, -1), absmax.reshape(rows, -1))

    def _matrix(self, packed: Array, absmax: Array) -> Array:
        codes = _unpacked(packed.reshape(-1, 1), 4)[:, ::-1].ravel()
        values = jnp.asarray(_BNB4_VALUES[self.quant_type])[codes]
        size = min(values.size, self.n * self.k)
        matrix = (values[:size] * absmax.repeat(self.block_size)[:size]).reshape(-1, self.k)
        return matrix if self.trans_b else matrix.T


class GatherBlockQuantized(MicrosoftOp):
    """`Gather` from `(data − zero_points) · scales`, which dequantises only what it takes.

    Each `block_size` elements along `quantize_axis` share a scale and a zero point. uint8 data
    holds codes of `bits` along its last axis. An index that is out of range gives zeros.
    """

    gather_axis: int = 0
    quantize_axis: int = 1
    block_size: int = 128
    bits: Literal[2, 4, 8] = 4

    def validate(self) -> None:
        if self.block_size:  # 0 is one block for the whole axis.
            _check_block_size(self.block_size)

    def apply(
        self, data: Array, indices: Array, scales: Fixed, zero_points: Fixed | None = None
    ) -> Array:
        gathered = normalize_axis_index(self.gather_axis, data.ndim)
        blocked = normalize_axis_index(self.quantize_axis, data.ndim)
        is_packed, shape = data.dtype == np.uint8, list(data.shape)
        if is_packed and self.bits < 8 and not 0 == gathered < blocked == data.ndim - 1:
            raise ValueError("packed data needs gather_axis 0, and its last axis as quantize_axis")
        shape[-1] *= 8 // self.bits if is_packed else 1
        block = self.block_size or shape[blocked]
        scales = jnp.broadcast_to(
            scales, (*shape[:blocked], -(-shape[blocked] // block), *shape[blocked + 1 :])
        )
        flat = indices.ravel()
        flat = jnp.where(flat < 0, flat + shape[gathered], flat)

        def taken(x: Array, positions: Array) -> Array:
            x = jnp.take(x, positions, gathered, mode="clip")
            return widened(_unpacked(x, self.bits) if x.dtype == np.uint8 else x)

        def spread(x: Array) -> Array:
            if gathered == blocked:
                return taken(x, flat // block)
            repeated = taken(x, flat).repeat(block, blocked)
            return lax.slice_in_dim(repeated, 0, shape[blocked], axis=blocked)

        zero = 2 ** (self.bits - 1) * is_packed if zero_points is None else spread(zero_points)
        values = (taken(data, flat) - zero) * spread(scales)
        before, after = shape[:gathered], shape[gathered + 1 :]
        exists = ((flat >= 0) & (flat < shape[gathered])).reshape(-1, *[1] * len(after))
        result = jnp.where(exists, values, 0).astype(scales.dtype)
        return result.reshape(*before, *indices.shape, *after)
