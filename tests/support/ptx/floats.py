"""Floating-point arithmetic with PTX's roundings."""

import numpy as np

DIRECTED = {"rm", "rp", "rz"}


def _two_sum(x, y):
    """x + y rounded, and what the rounding lost."""
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def _two_product(x, y):
    """x * y rounded, and what the rounding lost (Dekker, on mantissas, which can't overflow)."""

    def halves(value):
        scaled = value * (2.0**27 + 1)
        high = scaled - (scaled - value)
        return high, value - high

    (x, x_exponent), (y, y_exponent) = np.frexp(x), np.frexp(y)
    (a, b), (c, d), product = halves(x), halves(y), x * y
    lost = a * c - product + a * d + b * c + b * d
    return np.ldexp(product, x_exponent + y_exponent), np.ldexp(lost, x_exponent + y_exponent)


def round_to(dtype, mode, value, lost=0.0):
    """The float64 `value + lost` as `dtype`: to nearest, or down (rm), up (rp) or to zero (rz)."""
    nearest = value.astype(dtype)
    if mode is None:
        return nearest
    excess = (nearest.astype(float) - value) - lost
    target = {"rm": -np.inf, "rp": np.inf, "rz": 0.0}[mode]
    too_far = {"rm": excess > 0, "rp": excess < 0, "rz": excess * np.sign(value) > 0}[mode]
    return np.where(too_far, np.nextafter(nearest, dtype.type(target)), nearest)


def fma(mode, x, y, z):
    """x * y + z with one rounding."""
    dtype = x.dtype
    x, y, z = x.astype(float), y.astype(float), z.astype(float)
    if mode is None and dtype != np.float64:  # The product is exact in float64.
        return (x * y + z).astype(dtype)
    product, product_lost = _two_product(x, y)
    total, sum_lost = _two_sum(product, z)
    correction = product_lost + sum_lost
    exact = ~np.isfinite(correction) | (correction == 0)  # Keeps infinities and the sign of zero.
    value, lost = _two_sum(total, correction)
    return round_to(dtype, mode, np.where(exact, total, value), np.where(exact, 0, lost))


def extremum(op, propagate_nan, x, y):
    """`min` or `max`, for which -0 is less than +0."""
    chosen = {
        ("min", False): np.fmin,
        ("min", True): np.minimum,
        ("max", False): np.fmax,
        ("max", True): np.maximum,
    }[op, propagate_nan](x, y)
    if (ties := x == y).any():
        return np.where(ties, np.where(np.signbit(x) == (op == "min"), x, y), chosen)
    return chosen


def flush(value):
    """`.ftz`: subnormal numbers become zero."""
    if value.dtype != np.float32:
        return value
    return value * (abs(value) >= np.float32(2.0**-126))


def saturate(value):
    """`.sat`: clamps to [0, 1], and NaN becomes 0."""
    return np.fmin(np.fmax(value, 0), 1).astype(value.dtype)


def to_integer(dtype, value):
    """A whole float as an integer, saturating. NaN becomes 0."""
    limits, value = np.iinfo(dtype), np.nan_to_num(value.astype(float))
    inside = np.clip(value, limits.min, np.nextafter(limits.max + 1.0, 0)).astype(dtype)
    return np.where(value >= limits.max + 1.0, dtype.type(limits.max), inside)
