"""What each instruction that touches only registers computes, as a function of NumPy vectors."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import floats
from .parser import TYPES


class Meaning(NamedTuple):
    """`function` takes one vector for each source; with several results it returns a sequence."""

    function: Callable
    sources: list[str]  # PTX types. The last one repeats.
    result: str


def _in_float64(function):
    return lambda x: function(x.astype(float)).astype(x.dtype)


def _by_reciprocal(x, y):
    """`div.full`, which rounds twice, so that `x / x` needn't be 1."""
    mantissa, exponent = np.frexp(1 / y.astype(float))
    return (x * np.ldexp(mantissa.astype(y.dtype).astype(float), exponent)).astype(x.dtype)


def _bits(kind):
    return 8 * TYPES[kind].itemsize


def _is_float(kind):
    return "f" in kind


_SAME_TYPE = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "rem": np.fmod,
    "div": lambda x, y: (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": _in_float64(lambda x: 1 / np.sqrt(x)),
    "ex2": _in_float64(np.exp2),
    "lg2": _in_float64(np.log2),
    "sin": _in_float64(np.sin),
    "cos": _in_float64(np.cos),
    "tanh": _in_float64(np.tanh),
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": lambda x, y: (x < y) | (x > y),
    **dict.fromkeys(["lt", "lo"], np.less),
    **dict.fromkeys(["le", "ls"], np.less_equal),
    **dict.fromkeys(["gt", "hi"], np.greater),
    **dict.fromkeys(["ge", "hs"], np.greater_equal),
    "num": lambda x, y: (x == x) & (y == y),
    "nan": lambda x, y: (x != x) | (y != y),
    "equ": lambda x, y: ~((x < y) | (x > y)),
    "neu": np.not_equal,
    "ltu": lambda x, y: ~(x >= y),
    "leu": lambda x, y: ~(x > y),
    "gtu": lambda x, y: ~(x <= y),
    "geu": lambda x, y: ~(x < y),
}
_WHOLE_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_SPECIAL = {}


def meaning(instruction):
    op, modifiers = instruction.op, instruction.modifiers
    kind = modifiers[-1] if modifiers else None
    if op == "mov":
        return _move(kind, *map(len, instruction.operands))
    if op != "cvt" and kind in ("f16x2", "bf16x2", "f32x2", "s16x2", "u16x2"):
        return _on_pairs(_scalar(instruction, [m.removesuffix("x2") for m in modifiers]))
    return _scalar(instruction, modifiers)


def _scalar(instruction, modifiers):
    op, kind = instruction.op, next((m for m in reversed(modifiers) if m in TYPES), None)
    found = _SPECIAL[op](op, modifiers, kind) if op in _SPECIAL else None
    if op == "div" and "full" in modifiers:
        found = Meaning(_by_reciprocal, [kind], kind)
    if found is None and op in _SAME_TYPE and not _direction(modifiers):
        found = Meaning(_SAME_TYPE[op], [kind], kind)
    if found is None:
        raise NotImplementedError(f"PTX instruction {instruction.text}")
    function = found.function
    if "ftz" in modifiers:
        function = _then(floats.flush, lambda *xs: found.function(*map(floats.flush, xs)))
    if "sat" in modifiers:
        if not _is_float(found.result):
            raise NotImplementedError(f"PTX instruction {instruction.text}")
        function = _then(floats.saturate, function)
    if "relu" in modifiers:
        function = _then(lambda x: np.maximum(x, x.dtype.type(0)), function)
    return found._replace(function=function)


def _then(second, first):
    return lambda *xs: second(first(*xs))


def _defines(*ops):
    """Registers a function of (op, modifiers, type). It returns None to mean `_SAME_TYPE`."""

    def register(define):
        _SPECIAL.update(dict.fromkeys(ops, define))
        return define

    return register


def _direction(modifiers):
    return next(iter(floats.DIRECTED.intersection(modifiers)), None)


def _pack(*parts):
    stacked = np.stack(parts, axis=1)
    return stacked.view(f"u{stacked.itemsize * len(parts)}")[:, 0]


def _unpack(value, dtype):
    return np.ascontiguousarray(value).view(dtype).reshape(len(value), -1).T


def _move(kind, results, sources):
    if sources > 1:
        return Meaning(_pack, [f"b{_bits(kind) // sources}"], kind)
    if results > 1:
        part = f"b{_bits(kind) // results}"
        return Meaning(lambda x: _unpack(x, TYPES[part]), [kind], part)
    return Meaning(lambda x: x, [kind], kind)


def _on_pairs(half):
    """Two numbers in each register. A comparison gives two predicates."""
    pair = f"b{2 * _bits(half.sources[0])}"

    def halves(*pairs):
        return half.function(*(_unpack(x, TYPES[half.sources[0]]) for x in pairs))

    if half.result == "pred":
        return Meaning(halves, [pair], "pred")
    return Meaning(lambda *pairs: _pack(*halves(*pairs)), [pair], pair)


@_defines("add", "sub", "mul", "mad", "fma")
def _multiply_add(op, modifiers, kind):
    if "cc" in modifiers:
        return _with_carry(op, modifiers, kind)
    if not _is_float(kind):
        return _integer_product(modifiers, kind) if op in ("mul", "mad") else None
    mode = _direction(modifiers)
    fma = functools.partial(floats.fma, mode)
    if op in ("fma", "mad"):
        return Meaning(fma, [kind], kind)
    directed = {
        "add": lambda x, y: fma(x, np.ones_like(x), y),
        "sub": lambda x, y: fma(x, np.ones_like(x), -y),
        "mul": lambda x, y: fma(x, y, -np.zeros_like(x)),
    }
    return Meaning(directed[op], [kind], kind) if mode else None


def _integer_product(modifiers, kind):
    bits = _bits(kind)
    result = f"{kind[0]}{2 * bits}" if "wide" in modifiers else kind
    wide = TYPES.get(f"{kind[0]}{2 * bits}", object)

    def product(x, y, addend=0):
        if "lo" in modifiers:
            return x * y + addend
        exact = x.astype(wide) * y.astype(wide)
        return (exact if "wide" in modifiers else (exact >> bits).astype(x.dtype)) + addend

    return Meaning(product, [kind, kind, result], result)


@_defines("addc", "subc", "madc")
def _with_carry(op, modifiers, kind):
    if _bits(kind) != 32:
        raise NotImplementedError(f"PTX instruction {op} with a carry on {kind}")

    def total(*terms):
        if op.startswith("mad"):
            terms = _integer_product(modifiers, "u32").function(*terms[:2]), *terms[2:]
        first, *rest = (x.astype(np.int64) for x in terms)
        exact = first - sum(rest) if op.startswith("sub") else first + sum(rest)
        return (exact, exact >> 32 & 1) if "cc" in modifiers else exact

    return Meaning(total, ["u32"], "u32")


@_defines("min", "max")
def _extremum(op, modifiers, kind):
    if not _is_float(kind):
        return None
    pair = functools.partial(floats.extremum, op, "NaN" in modifiers)
    return Meaning(lambda *xs: functools.reduce(pair, xs), [kind], kind)


@_defines("setp")
def _compare(op, modifiers, kind):
    test = _COMPARISONS[modifiers[0]]
    if combine := _SAME_TYPE.get(modifiers[1]):
        return Meaning(lambda x, y, p: combine(test(x, y), p), [kind, kind, "pred"], "pred")
    return Meaning(test, [kind], "pred")


@_defines("testp")
def _classify(op, modifiers, kind):
    test = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}.get(modifiers[0])
    return test and Meaning(test, [kind], "pred")


@_defines("selp")
def _select(op, modifiers, kind):
    return Meaning(lambda x, y, p: np.where(p, x, y), [kind, kind, "pred"], kind)


@_defines("cvt")
def _convert(op, modifiers, kind):
    target = next(m for m in modifiers if m in TYPES)
    if target.endswith("x2"):
        half = TYPES[target.removesuffix("x2")]
        return Meaning(lambda high, low: _pack(low.astype(half), high.astype(half)), [kind], "b32")
    dtype, mode = TYPES[target], _direction(modifiers)
    whole = next((_WHOLE_ROUNDINGS[m] for m in modifiers if m in _WHOLE_ROUNDINGS), None)

    def convert(x):
        if whole:
            return whole(x) if _is_float(target) else floats.to_integer(dtype, whole(x))
        return floats.round_to(dtype, mode, x.astype(float)) if mode else x.astype(dtype)

    return Meaning(convert, [kind], target)


@_defines("shl", "shr")
def _shift(op, modifiers, kind):
    shift = np.left_shift if op == "shl" else np.right_shift  # NumPy clamps the count, as PTX does.
    return Meaning(lambda x, n: shift(x, np.minimum(n, 64).astype(x.dtype)), [kind, "u32"], kind)


@_defines("shf")
def _funnel_shift(op, modifiers, kind):
    def shift(low, high, count):
        count = np.minimum(count, 32) if "clamp" in modifiers else count & 31
        return (_pack(low, high) >> (32 - count if "l" in modifiers else count)).astype(low.dtype)

    return Meaning(shift, [kind], kind)


@_defines("bfe")
def _extract_field(op, modifiers, kind):
    def extract(x, start, length):
        start, length = start.astype(x.dtype), length.astype(x.dtype)
        spare = _bits(kind) - np.minimum(start + length, _bits(kind))
        return x << spare >> spare + start

    return Meaning(extract, [kind, "u32"], kind)


@_defines("bfi")
def _insert_field(op, modifiers, kind):
    def insert(field, x, start, length):
        mask = ~(~np.zeros_like(x) << length) << start
        return x & ~mask | field << start & mask

    return Meaning(insert, [kind, kind, "u32"], kind)


@_defines("prmt")
def _permute_bytes(op, modifiers, kind):
    def permute(low, high, selectors):
        both, result = _pack(low, high), np.zeros_like(low)
        for i in range(4):
            selector = selectors >> 4 * i
            byte = (both >> (selector & 7) * 8).astype(low.dtype) & 255
            result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * i
        return result

    return Meaning(permute, [kind], kind) if len(modifiers) == 1 else None


@_defines("lop3")
def _truth_table(op, modifiers, kind):
    def look_up(x, y, z, table):
        rows = [i for i in range(8) if table[0] >> i & 1]
        terms = [(x if i & 4 else ~x) & (y if i & 2 else ~y) & (z if i & 1 else ~z) for i in rows]
        return functools.reduce(np.bitwise_or, terms, np.zeros_like(x))

    return Meaning(look_up, [kind], kind)


@_defines("dp4a")
def _dot_bytes(op, modifiers, kind):
    def dot(x, y, addend):
        x, y = (_unpack(v, TYPES[f"{m[0]}8"]) for v, m in zip((x, y), modifiers, strict=True))
        return (x.astype(np.int32) * y).sum(axis=0, dtype=np.int32) + addend

    return Meaning(dot, ["s32"], "s32")


@_defines("popc")
def _count_ones(op, modifiers, kind):
    return Meaning(np.bitwise_count, [kind], "u32")


@_defines("clz")
def _count_leading_zeros(op, modifiers, kind):
    def count(x):
        for shift in 1, 2, 4, 8, 16, 32:
            x = x | x >> shift
        return np.bitwise_count(~x)

    return Meaning(count, [kind], "u32")
