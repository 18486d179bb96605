"""Checks the arguments that the losses share, and boils them down to a label and weights a row."""

import math
import numbers
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from .dispatch import Implementation, Resolved, resolve
from .softmax_rows import DROPPED, ELSEWHERE, Formula

Reduction: TypeAlias = Literal["mean", "sum", "none"]
FLOAT_DTYPES = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))
MAX_VOCAB = 2**31 - 2**16  # Columns are int32, and a tile may reach past the last one.


class LossOptions(TypedDict, total=False):
    """The keyword options of every loss. `cross_entropy` explains them."""

    ignore_index: int | None
    loss_start: ArrayLike | None
    loss_end: ArrayLike | None
    token_weights: ArrayLike | None
    class_weights: ArrayLike | None
    label_smoothing: float
    z_loss: float
    logit_scale: float
    softcap: float | None
    vocab_axis_name: Hashable | None
    implementation: Implementation | None


class Settings(NamedTuple):
    """The static part of a call."""

    formula: Formula
    implementation: Resolved
    vocab_axis_name: Hashable | None


class Targets(NamedTuple):
    """The traced part. All but `class_weights` have one entry a row."""

    labels: Array  # int32: a column of the whole vocabulary, DROPPED, or ELSEWHERE if out of range.
    row_weights: Array  # 0 for a dropped row, and NaN for a label out of range.
    shares: Array  # What each row adds to the denominator of the mean.
    label_weights: Array | None  # The class weight of the label.
    class_weights: Array | None  # For this device's columns; only label smoothing needs them.


def as_array(op: str, name: str, value: Any) -> Any:
    """A JAX array as it is, and anything else as a NumPy array, which narrows nothing."""
    if isinstance(value, jax.Array):
        return value
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{op}: {name} must be an array of numbers, but is {value!r}.")
    return array


def float_operand(op: str, name: str, value: ArrayLike) -> Array:
    """`value` as a JAX array, which must hold floats."""
    array = as_array(op, name, value)
    if array.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{op}: {name} has dtype {array.dtype}, but must be float16, bfloat16, float32 or "
            "float64."
        )
    return jnp.asarray(array)


def scalar_operand(op: str, name: str, value: ArrayLike, dtype: Any) -> Array:
    """`value`, which may be traced, as one number of `dtype`."""
    array = as_array(op, name, value)
    if array.shape or jnp.iscomplexobj(array):
        raise ValueError(f"{op}: {name} must be a real scalar, but is {array.dtype}{array.shape}.")
    return jnp.asarray(array.astype(dtype))


def check_reduction(op: str, reduction: Reduction, denominator: ArrayLike | None) -> None:
    if reduction not in get_args(Reduction):
        raise ValueError(f'{op}: reduction is {reduction!r}, but must be "mean", "sum" or "none".')
    if denominator is not None and reduction != "mean":
        raise ValueError(f'{op}: denominator needs reduction="mean", but that is {reduction!r}.')


def read_settings(op: str, options: LossOptions, *, stats: bool) -> Settings:
    if unknown := options.keys() - LossOptions.__annotations__.keys():
        raise TypeError(
            f"{op}: there is no option {', '.join(sorted(unknown))}. The options are "
            f"{', '.join(LossOptions.__annotations__)}."
        )

    def number(name: str, default: float, wanted: str, is_valid: Any) -> float:
        value = options.get(name, default)
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{op}: {name} must be a constant, but is traced.")
        array = as_array(op, name, value)
        if array.shape or jnp.iscomplexobj(array) or not is_valid(float(array)):
            raise ValueError(f"{op}: {name} is {value!r}, but must be {wanted}.")
        return float(array)

    positive = "a finite number above 0", lambda x: 0 < x < math.inf
    formula = Formula(
        label_smoothing=number("label_smoothing", 0, "from 0 to 1", lambda x: 0 <= x <= 1),
        z_loss=number("z_loss", 0, "a finite number, 0 or more", lambda x: 0 <= x < math.inf),
        logit_scale=number("logit_scale", 1, *positive),
        softcap=None if options.get("softcap") is None else number("softcap", 1, *positive),
        stats=bool(stats),
    )
    implementation = resolve(op, options.get("implementation"))
    return Settings(formula, implementation, options.get("vocab_axis_name"))


def read_targets(
    op: str,
    settings: Settings,
    options: LossOptions,
    labels: ArrayLike,
    *,
    source: tuple[str, tuple[int, ...]],
    vocab: int,
    dtype: Any,
) -> Targets:
    """`source` is the name and shape of the operand that has a row for each label."""
    codes, (source_name, source_shape) = _integers(op, "labels", labels), source
    if codes.shape != source_shape[:-1]:
        raise ValueError(
            f"{op}: labels has shape {codes.shape}, but {source_name} {source_shape} needs "
            f"{source_shape[:-1]}."
        )
    whole_vocab = vocab * _shards(op, settings.vocab_axis_name)
    if not 1 <= whole_vocab <= MAX_VOCAB:
        raise ValueError(f"{op}: there are {whole_vocab} classes, but must be 1 to {MAX_VOCAB}.")

    kept = _not_ignored(op, codes, options.get("ignore_index", -100))
    if (start := options.get("loss_start")) is not None:
        kept = kept & _from_position(op, "loss_start", start, codes.shape)
    if (end := options.get("loss_end")) is not None:
        kept = kept & ~_from_position(op, "loss_end", end, codes.shape)
    weights: Any = 1
    if (token_weights := options.get("token_weights")) is not None:
        weights = _on_host(_weights(op, "token_weights", token_weights))
        _check_broadcasts(op, "token_weights", weights.shape, codes.shape, codes.shape)
        kept = kept & (weights != 0)

    largest = min(whole_vocab - 1, jnp.iinfo(codes.dtype).max)
    valid = (codes >= 0) & (codes <= codes.dtype.type(largest))
    if not isinstance(wrong := kept & ~valid, jax.Array) and wrong.any():
        where = tuple(map(int, np.argwhere(wrong)[0]))
        raise ValueError(
            f"{op}: labels holds {codes[where]} at {where}, but a kept label must be in "
            f"[0, {whole_vocab}). To drop a row, give it the label ignore_index."
        )
    xp = jnp if isinstance(wrong, jax.Array) else np
    columns = xp.where(valid, codes.astype(np.int32), np.int32(ELSEWHERE))
    columns = jnp.asarray(xp.where(kept, columns, np.int32(DROPPED)))
    shares = lax.stop_gradient(jnp.asarray(xp.where(kept, weights, 0), dtype))
    targets = Targets(columns, jnp.where(wrong, jnp.nan, shares), shares, None, None)
    if (class_weights := options.get("class_weights")) is None:
        return targets
    table = lax.stop_gradient(jnp.asarray(_weights(op, "class_weights", class_weights), dtype))
    if table.shape not in ((vocab,), (whole_vocab,)):
        raise ValueError(
            f"{op}: class_weights has shape {table.shape}, but needs ({whole_vocab},)."
        )
    return _with_class_weights(targets, table, vocab, settings)


def own_columns(labels: Array, vocab: int, axis_name: Hashable | None) -> Array:
    """Labels as columns of this device's `vocab` classes, or ELSEWHERE, or DROPPED."""
    if axis_name is None:
        return labels
    local = labels - lax.axis_index(axis_name) * vocab
    return jnp.where((local >= 0) & (local < vocab), local, jnp.minimum(labels, ELSEWHERE))


def _with_class_weights(targets: Targets, table: Array, vocab: int, settings: Settings) -> Targets:
    axis_name = settings.vocab_axis_name
    if axis_name is not None and table.size > vocab:
        table = lax.dynamic_slice_in_dim(table, lax.axis_index(axis_name) * vocab, vocab)
    columns = own_columns(targets.labels, vocab, axis_name)
    rows, classes = jax.typeof(columns).sharding, jax.typeof(table).sharding
    mesh = classes.mesh if rows.mesh.empty else rows.mesh
    sharding = NamedSharding(mesh, rows.spec) if mesh.explicit_axes else None
    found = jnp.where(columns >= 0, table.at[columns].get(mode="clip", out_sharding=sharding), 0)
    if axis_name is not None:
        found = lax.psum(found, axis_name)
    # A label out of range counts, so that a mean of such rows alone is NaN and not 0.
    shares = targets.shares * jnp.where(targets.labels == ELSEWHERE, 1, found)
    smoothing_table = table if settings.formula.label_smoothing else None
    return targets._replace(shares=shares, label_weights=found, class_weights=smoothing_table)


def _on_host(array: Any) -> Any:
    """A NumPy array if the values can be read now, so that they can be checked."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return array
    return np.asarray(array)


def _integers(op: str, name: str, value: Any) -> Any:
    array = _on_host(as_array(op, name, value))
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} has dtype {array.dtype}, but must hold integers.")
    return array


def _weights(op: str, name: str, value: Any) -> Any:
    array = as_array(op, name, value)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{op}: {name} has dtype {array.dtype}, but must be real.")
    return array


def _shards(op: str, axis_name: Hashable | None) -> int:
    try:
        return 1 if axis_name is None else lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"{op}: vocab_axis_name is {axis_name!r}, but no enclosing shard_map has that axis."
        ) from None


def _not_ignored(op: str, labels: Any, ignore_index: int | None) -> Any:
    if not isinstance(ignore_index, numbers.Integral | None):
        raise TypeError(f"{op}: ignore_index is {ignore_index!r}, but must be an int or None.")
    limits = jnp.iinfo(labels.dtype)
    if ignore_index is None or not limits.min <= int(ignore_index) <= limits.max:
        return np.ones(labels.shape, bool)  # -100 must not wrap round to a uint8 label.
    return labels != labels.dtype.type(ignore_index)


def _from_position(op: str, name: str, bound: Any, shape: tuple[int, ...]) -> Any:
    """Whether each position in a sequence is at `bound` or past it."""
    bound = _integers(op, name, bound)
    if not shape:
        raise ValueError(f"{op}: {name} needs labels with a sequence axis, but they are a scalar.")
    _check_broadcasts(op, name, bound.shape, shape[:-1], shape)
    length = bound.dtype.type(min(shape[-1], jnp.iinfo(bound.dtype).max))
    return bound.clip(0, length).astype(np.int32)[..., None] <= np.arange(shape[-1], dtype=np.int32)


def _check_broadcasts(
    op: str, name: str, shape: tuple[int, ...], wanted: tuple[int, ...], labels: tuple[int, ...]
) -> None:
    pairs = zip(reversed(shape), reversed(wanted), strict=False)
    if len(shape) > len(wanted) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"{op}: {name} has shape {shape}, but labels {labels} needs {wanted}.")
