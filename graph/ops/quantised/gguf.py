"""Decoders for the block formats of GGUF files.

Each takes `[blocks, bytes]` of uint8 and returns `[blocks, elements]` of float32. The layouts and
the codebooks are ggml's: see `gguf_codebooks.txt` for their licence.
"""

import functools
from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_NONLINEAR = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
_TWICE_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)


class Format(NamedTuple):
    elements: int
    bytes: int
    decode: Callable[[Array], Array]


FORMATS: dict[str, Format] = {}


def _format(elements: int, size: int) -> Callable[[Callable], Callable]:
    def register(decode: Callable) -> Callable:
        FORMATS[f"gguf:{decode.__name__[1:]}"] = Format(elements, size, decode)
        return decode

    return register


def _rows(x: Array) -> Array:
    return lax.collapse(x, 1)


def _half(block: Array, at: int = 0) -> Array:
    return block[:, at : at + 2].view(jnp.float16).astype(jnp.float32)


def _fields(words: Array, bits: int, count: int | None = None, run: int = 1) -> Array:
    """The lowest `count` fields of each word: field 0 of `run` words, then their field 1..."""
    shifts = bits * np.arange(count or 8 // bits, dtype=words.dtype)
    words = words.reshape(len(words), words.shape[1] // run, 1, run)
    return _rows((words >> shifts[:, None]) & ((1 << bits) - 1)).astype(jnp.int32)


def _spread(groups: Array, like: Array) -> Array:
    """One value a group, repeated for each of the group's elements."""
    return jnp.repeat(groups, like.shape[1] // groups.shape[1], axis=1)


def _scaled(scales: Array, codes: Array) -> Array:
    return _spread(scales, codes) * codes


def _look_up(table: np.ndarray, codes: Array) -> Array:
    return _rows(jnp.asarray(table)[codes])


@functools.cache
def _codebook(name: str) -> np.ndarray:
    with resources.files(__package__).joinpath("gguf_codebooks.npz").open("rb") as file:
        return np.load(file)[name].astype(np.float32)


def _signs(bits: Array) -> Array:
    return 1 - 2 * _fields(bits, 1)


def _parity_signs(bits: Array) -> Array:
    """Eight signs from seven bits: the number of negative ones is even."""
    return _signs(bits | (lax.population_count(bits) & 1) << 7)


def _five_bits(field: Array) -> Array:
    return _fields(field[:, 4:], 4, run=16) | _fields(field[:, :4], 1) << 4


def _affine_groups(block: Array, codes: Array) -> Array:
    """Eight groups, whose 6-bit scales and minima share twelve bytes."""
    first, last = block[:, 4:12].reshape(-1, 2, 4), block[:, 12:16]
    last = _fields(last, 4, run=4).reshape(-1, 2, 4) | (first >> 6) << 4
    scales, minima = jnp.concatenate([first & 63, last], axis=2).swapaxes(0, 1)
    return _scaled(_half(block) * scales, codes) - _spread(_half(block, 2) * minima, codes)


@_format(32, 18)
def _q4_0(block: Array) -> Array:
    return _half(block) * (_fields(block[:, 2:], 4, run=16) - 8)


@_format(32, 20)
def _q4_1(block: Array) -> Array:
    return _half(block) * _fields(block[:, 4:], 4, run=16) + _half(block, 2)


@_format(32, 22)
def _q5_0(block: Array) -> Array:
    return _half(block) * (_five_bits(block[:, 2:]) - 16)


@_format(32, 24)
def _q5_1(block: Array) -> Array:
    return _half(block) * _five_bits(block[:, 4:]) + _half(block, 2)


@_format(32, 34)
def _q8_0(block: Array) -> Array:
    return _half(block) * block[:, 2:].view(jnp.int8)


@_format(32, 36)
def _q8_1(block: Array) -> Array:
    return _half(block) * block[:, 4:].view(jnp.int8)


@_format(256, 84)
def _q2_k(block: Array) -> Array:
    codes = _fields(block[:, 16:80], 2, run=32)
    minima = _half(block, 82) * (block[:, :16] >> 4)
    return _scaled(_half(block, 80) * (block[:, :16] & 15), codes) - _spread(minima, codes)


@_format(256, 110)
def _q3_k(block: Array) -> Array:
    codes = _fields(block[:, 32:96], 2, run=32) | _fields(block[:, :32], 1, run=32) << 2
    scales = _fields(block[:, 96:104], 4, run=8) | _fields(block[:, 104:108], 2, run=4) << 4
    return _scaled(_half(block, 108) * (scales - 32), codes - 4)


@_format(256, 144)
def _q4_k(block: Array) -> Array:
    return _affine_groups(block, _fields(block[:, 16:], 4, run=32))


@_format(256, 176)
def _q5_k(block: Array) -> Array:
    codes = _fields(block[:, 48:], 4, run=32) | _fields(block[:, 16:48], 1, run=32) << 4
    return _affine_groups(block, codes)


@_format(256, 210)
def _q6_k(block: Array) -> Array:
    codes = _fields(block[:, :128], 4, run=64) | _fields(block[:, 128:192], 2, run=32) << 4
    return _scaled(_half(block, 208) * block[:, 192:208].view(jnp.int8), codes - 32)


@_format(256, 292)
def _q8_k(block: Array) -> Array:
    return block[:, :4].view(jnp.float32) * block[:, 4:260].view(jnp.int8)


def _signed_groups(scale: Array, values: Array, words: Array) -> Array:
    """Groups of 32 values, each with a word of four sets of signs and a 4-bit scale."""
    return _scaled(scale * (0.5 + (words >> 28)), values * _parity_signs(_fields(words, 7, 4)))


@_format(256, 66)
def _iq2_xxs(block: Array) -> Array:
    words = block[:, 2:].view(jnp.uint32)
    values = _look_up(_codebook("iq2_xxs"), _fields(words[:, ::2], 8, 4))
    return _signed_groups(_half(block) / 4, values, words[:, 1::2])


@_format(256, 74)
def _iq2_xs(block: Array) -> Array:
    words = block[:, 2:66].view(jnp.uint16)
    values = _look_up(_codebook("iq2_xs"), words & 511) * _parity_signs(words >> 9)
    return _scaled(_half(block) / 4 * (0.5 + _fields(block[:, 66:], 4)), values)


@_format(256, 82)
def _iq2_s(block: Array) -> Array:
    codes = block[:, 2:34] | _fields(block[:, 66:74], 2) << 8
    values = _look_up(_codebook("iq2_s"), codes) * _signs(block[:, 34:66])
    return _scaled(_half(block) / 4 * (0.5 + _fields(block[:, 74:], 4)), values)


@_format(256, 98)
def _iq3_xxs(block: Array) -> Array:
    values = _look_up(_codebook("iq3_xxs"), block[:, 2:66])
    return _signed_groups(_half(block) / 2, values, block[:, 66:].view(jnp.uint32))


@_format(256, 110)
def _iq3_s(block: Array) -> Array:
    codes = block[:, 2:66] | _fields(block[:, 66:74], 1) << 8
    values = _look_up(_codebook("iq3_s"), codes) * _signs(block[:, 74:106])
    return _scaled(_half(block) * (1 + 2 * _fields(block[:, 106:], 4)), values)


def _shifted_ternary(scale: Array, scales: Array, codes: Array, shift_down: Array) -> Array:
    values = _look_up(_codebook("iq1"), codes)
    shifts = _spread(jnp.where(shift_down, -0.125, 0.125), values)
    return _scaled(scale * (1 + 2 * scales), values + shifts)


@_format(256, 50)
def _iq1_s(block: Array) -> Array:
    words = block[:, 34:].view(jnp.uint16)
    codes = block[:, 2:34] | _fields(words, 3, 4) << 8
    return _shifted_ternary(_half(block), words >> 12 & 7, codes, words >> 15)


@_format(256, 56)
def _iq1_m(block: Array) -> Array:
    high, words = _fields(block[:, 32:48], 4), block[:, 48:].view(jnp.uint16)
    # The block's float16 scale is spread over the top four bits of the four words.
    scale = _half((words[:, ::2] >> 12 | words[:, 1::2] >> 12 << 4).astype(jnp.uint8))
    return _shifted_ternary(scale, _fields(words, 3, 4), block[:, :32] | (high & 7) << 8, high >> 3)


@_format(32, 18)
def _iq4_nl(block: Array) -> Array:
    return _half(block) * _look_up(_NONLINEAR, _fields(block[:, 2:], 4, run=16))


@_format(256, 136)
def _iq4_xs(block: Array) -> Array:
    scales = _fields(block[:, 4:8], 4) | _fields(block[:, 2:4], 2) << 4
    values = _look_up(_NONLINEAR, _fields(block[:, 8:], 4, run=16))
    return _scaled(_half(block) * (scales - 32), values)


@_format(256, 54)
def _tq1_0(block: Array) -> Array:
    def digits(field: Array, count: int) -> Array:
        # A byte is a fraction in base 3: multiplying, with overflow, brings each digit to the top.
        shifted = field[:, None] * 3 ** np.arange(count, dtype=np.uint8)[:, None]
        return _rows(shifted.astype(jnp.int32) * 3 >> 8)

    codes = [digits(block[:, :32], 5), digits(block[:, 32:48], 5), digits(block[:, 48:52], 4)]
    return _half(block, 52) * (jnp.concatenate(codes, axis=1) - 1)


@_format(256, 66)
def _tq2_0(block: Array) -> Array:
    return _half(block, 64) * (_fields(block[:, :64], 2, run=32) - 1)


@_format(32, 17)
def _mxfp4(block: Array) -> Array:
    scales = np.ldexp(np.float32(1), np.arange(256) - 128)
    values = _look_up(_TWICE_FLOAT4, _fields(block[:, 1:], 4, run=16))
    return _look_up(scales, block[:, :1]) * values


@_format(64, 36)
def _nvfp4(block: Array) -> Array:
    # Unsigned float8 scales: the code of NaN is 0, and with the top bit set it is the next number.
    scales = np.tile(np.arange(128, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32), 2)
    scales[[127, 255]] = 0, 480
    values = _look_up(_TWICE_FLOAT4, _fields(block[:, 4:], 4, run=8))
    return _scaled(_look_up(scales / 2, block[:, :4]), values)


@_format(128, 18)
def _q1_0(block: Array) -> Array:
    return _half(block) * -_signs(block[:, 2:])


@_format(64, 18)
def _q2_0(block: Array) -> Array:
    return _half(block) * (_fields(block[:, 2:], 2) - 1)
