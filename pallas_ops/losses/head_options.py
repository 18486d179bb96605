"""Checks the operands and options of a head."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ..core.jax_private import is_transpose
from ..core.operands import FLOATS, compute_type
from .arguments import float_operand
from .head.loops import Head, Products


def read_head(
    op: str,
    hidden: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    compute_dtype: DTypeLike | None,
    logits_dtype: DTypeLike | None,
    precision: lax.PrecisionLike,
    *,
    wide_logits: bool,
    prefix: str = "",
) -> tuple[Head, Products]:
    """The head, with its weight in the order of memory. `prefix` starts the operands' names.

    With `wide_logits`, they are float32 or wider by default. Rounding them to a half type averages
    out of a sum over rows, but not out of one row's result, or of a difference between models.
    """
    head = Head(
        float_operand(op, f"{prefix}hidden", hidden, "features"),
        float_operand(op, f"{prefix}weight", weight),
        None if bias is None else float_operand(op, f"{prefix}bias", bias),
    )
    if head.weight.shape[1:] != head.hidden.shape[-1:]:
        raise ValueError(
            f"{op}: {prefix}weight has shape {head.weight.shape}, but {prefix}hidden "
            f"{head.hidden.shape} needs (V, {head.hidden.shape[-1]}). Pass a Flax kernel as "
            "kernel.T."
        )
    if bias is not None and head.bias.shape != head.weight.shape[:1]:
        raise ValueError(
            f"{op}: {prefix}bias has shape {head.bias.shape}, but {prefix}weight "
            f"{head.weight.shape} needs {head.weight.shape[:1]}."
        )
    try:
        jax.eval_shape(lambda: jnp.dot(jnp.ones(1), jnp.ones(1), precision=precision))
    except ValueError as error:
        raise ValueError(f"{op}: precision is {precision!r}. {error}") from None
    compute_dtype = _read_dtype(op, "compute_dtype", compute_dtype, head.hidden.dtype)
    default = compute_type(compute_dtype) if wide_logits else compute_dtype
    logits_dtype = _read_dtype(op, "logits_dtype", logits_dtype, default)
    products = Products(compute_dtype, logits_dtype, precision, "vh")
    if is_transpose(weight):
        return head._replace(weight=head.weight.T), products._replace(weight_dims="hv")
    return head, products


def read_chunk_size(op: str, chunk_size: int | None) -> int | None:
    if chunk_size is not None and not (isinstance(chunk_size, numbers.Integral) and chunk_size > 0):
        raise ValueError(f"{op}: chunk_size is {chunk_size!r}, but must be a positive int.")
    return chunk_size and int(chunk_size)


def _read_dtype(op: str, name: str, dtype: DTypeLike | None, default: Any) -> Any:
    try:
        if (found := default if dtype is None else jnp.dtype(dtype)) in FLOATS:
            return jax.dtypes.canonicalize_dtype(found)
    except TypeError:
        pass
    raise TypeError(f"{op}: {name} is {dtype!r}, but must be one of {', '.join(map(str, FLOATS))}.")
