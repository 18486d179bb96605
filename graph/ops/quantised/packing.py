"""Codes packed into words, and weights packed into quantised blocks."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...op import Array, DType, OnnxOp, Static, canonical
from ..common import scalar
from .gguf import FORMATS

# A packed group can take 63 bits. It is split into limbs, to avoid 64-bit arithmetic.
_LIMB_BITS = 16


def _to_bits(words: Array, width: int) -> Array:
    """The low `width` bits of each word along the last axis, the least significant first."""
    bits = words.astype(np.uint32)[..., None] >> np.arange(width, dtype=np.uint32) & 1
    return lax.collapse(bits, words.ndim - 1)


def _grouped(x: Array, size: int) -> Array:
    """The last axis cut into groups, with zeros to fill the last of them."""
    groups = -(-x.shape[-1] // size)
    padding = [(0, 0)] * (x.ndim - 1) + [(0, groups * size - x.shape[-1])]
    return jnp.pad(x, padding).reshape(*x.shape[:-1], groups, size)


def _from_bits(bits: Array, width: int) -> Array:
    return (_grouped(bits, width) << np.arange(width, dtype=np.uint32)).sum(-1, np.uint32)


class Packing(OnnxOp, abstract=True):
    """Codes along `axis`: `bits` wide, or in groups of `group_size` digits in base `radix`."""

    bits: int | None = None
    radix: int | None = None
    group_size: int | None = None
    axis: int = -1

    differentiable = False

    def validate(self) -> None:
        if not (self.bits is None) == (self.radix is not None) == (self.group_size is not None):
            raise ValueError("needs either bits, or both radix and group_size.")
        if not (2 <= self.base <= 256 and 1 <= self.digits < 64 and self.base**self.digits < 2**63):
            raise ValueError("a code must have 2 to 256 values, and a group fewer than 2 ** 63.")

    @property
    def base(self) -> int:
        return 2**self.bits if self.bits is not None else self.radix or 0

    @property
    def digits(self) -> int:
        return 1 if self.group_size is None else self.group_size

    @property
    def width(self) -> int:
        """The number of bits in a group."""
        return (self.base**self.digits - 1).bit_length()


class Pack(Packing):
    """Packs uint8 codes into words of `output_type`, the least significant bit first."""

    output_type: DType = "uint8"

    def apply(self, x: Array) -> Array:
        if x.dtype != np.uint8 or self.output_type not in (np.uint8, np.uint32):
            raise TypeError("packs uint8 codes into uint8 or uint32 words")
        groups = _grouped(jnp.moveaxis(x, self.axis, -1).astype(np.uint32), self.digits)
        limbs = [jnp.zeros_like(groups[..., 0])] * math.ceil(self.width / _LIMB_BITS)
        for carry in reversed(jnp.unstack(groups, axis=-1)):
            for i, limb in enumerate(limbs):
                carry, limbs[i] = jnp.divmod(limb * self.base + carry, 2**_LIMB_BITS)
        bits = _to_bits(jnp.stack(limbs, axis=-1), _LIMB_BITS)[..., : self.width]
        words = _from_bits(lax.collapse(bits, x.ndim - 1), 8 * self.output_type.itemsize)
        return jnp.moveaxis(words.astype(self.output_type), -1, self.axis)


class Unpack(Packing):
    """The `count` uint8 codes that `Pack` packed into `x`."""

    def apply(self, x: Array, count: Static) -> Array:
        if x.dtype not in (np.uint8, np.uint32):
            raise TypeError("unpacks uint8 or uint32 words")
        words, codes = jnp.moveaxis(x, self.axis, -1), scalar(count, "count")
        word_bits, used = 8 * x.dtype.itemsize, -(-codes // self.digits) * self.width
        if codes < 0 or words.shape[-1] != -(-used // word_bits):
            raise ValueError(f"{words.shape[-1]} words do not hold count={codes} codes")
        bits = _grouped(_to_bits(words, word_bits)[..., :used], self.width)
        limbs = list(jnp.unstack(_from_bits(bits, _LIMB_BITS), axis=-1))
        digits = []
        for _ in range(self.digits):
            rest = jnp.uint32(0)
            for i in reversed(range(len(limbs))):
                limbs[i], rest = jnp.divmod((rest << _LIMB_BITS) + limbs[i], self.base)
            digits.append(rest.astype(np.uint8))
        unpacked = lax.collapse(jnp.stack(digits, axis=-1), x.ndim - 1)[..., :codes]
        return jnp.moveaxis(unpacked, -1, self.axis)


class DequantizePacked(OnnxOp):
    """The tensor of `shape` that the bytes `x` hold in a block `format`, such as `"gguf:q4_k"`."""

    format: str
    shape: tuple[int, ...]
    output_dtype: DType = "float32"

    differentiable = False

    def validate(self) -> None:
        if self.format not in FORMATS:
            raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {self.format!r}.")
        elements = FORMATS[self.format].elements
        if min(self.shape, default=-1) < 0 or self.shape[-1] % elements:
            raise ValueError(f"shape must end in a multiple of {elements}, got {self.shape}.")

    def apply(self, x: Array) -> Array:
        layout = FORMATS[self.format]
        blocks = math.prod(self.shape) // layout.elements
        if x.dtype != np.uint8 or x.shape != (blocks * layout.bytes,):
            raise ValueError(f"x must be a vector of {blocks * layout.bytes} bytes")
        values = layout.decode(x.reshape(blocks, layout.bytes))
        return values.reshape(self.shape).astype(canonical(self.output_dtype))
