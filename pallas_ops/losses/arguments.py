"""Checks the arguments that the losses share."""

import functools
import math
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NoReturn, TypeAlias, TypedDict, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from ..core.dispatch import Implementation, resolve
from ..core.operands import FLOATS, INTEGERS, as_array, is_python_number
from ..core.partition import MeshAxes, mesh_axes
from .objectives.interface import CrossEntropy
from .objectives.softmax import DROPPED, ELSEWHERE, Softmax
from .row_ops import Loss

Reduction: TypeAlias = Literal["mean", "sum", "none"]
Values: TypeAlias = Array | np.ndarray  # On the host, if they can be read there.
MAX_VOCAB = 2**31 - 2**16  # Columns are int32, and a tile may reach past the last one.
POSITIVE = "a finite number above 0", lambda x: 0 < x < math.inf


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


def float_operand(op: str, name: str, value: ArrayLike, last_axis: str | None = None) -> Array:
    """`value` as a JAX array of floats, with an axis for `last_axis` if that is given."""
    array = jnp.asarray(as_array(op, name, value, FLOATS))
    if last_axis and not array.ndim:
        raise ValueError(f"{op}: {name} has shape (), but needs a last axis for the {last_axis}.")
    return array


def scalar_operand(op: str, name: str, value: ArrayLike | None, dtype: Any) -> Array | None:
    """`value`, which may be traced, as one number of `dtype`."""
    if value is None:
        return None
    if (array := as_array(op, name, value)).shape:
        raise ValueError(f"{op}: {name} must be a real scalar, but is {array.dtype}{array.shape}.")
    return jnp.asarray(array.astype(dtype))


def constant(op: str, name: str, value: Any, wanted: str, is_valid: Callable[..., Any]) -> float:
    """An option that is fixed at trace time."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{op}: {name} must be a constant, but is traced.")
    if (array := as_array(op, name, value)).shape or not is_valid(float(array)):
        raise ValueError(f"{op}: {name} is {value!r}, but must be {wanted}.")
    return float(array)


def check_reduction(op: str, reduction: Reduction, denominator: ArrayLike | None) -> None:
    if reduction not in get_args(Reduction):
        raise ValueError(f'{op}: reduction is {reduction!r}, but must be "mean", "sum" or "none".')
    if denominator is not None and reduction != "mean":
        raise ValueError(f'{op}: denominator needs reduction="mean", but that is {reduction!r}.')


def divide(total: Array, denominator: Array) -> Array:
    """`total / denominator`, or 0, with a gradient of 0, where the denominator is 0."""
    empty = denominator == 0
    return jnp.where(empty, 0, total / jnp.where(empty, 1, denominator))


def reduce_rows(losses: Array, reduction: Reduction, denominator: Array) -> Array:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else divide(losses.sum(), denominator)


def read_by_row(op: str, name: str, value: Any, rows: tuple[int, ...]) -> Any:
    """A scalar, or an array with an entry a row. On the host, if it can be read there."""
    array = on_host(as_array(op, name, value))
    check_broadcasts(op, name, array.shape, rows)
    is_traced = isinstance(array, jax.Array) or any(map(jax.export.is_symbolic_dim, rows))
    return (jnp if is_traced else np).broadcast_to(array, rows)


def read_mask(op: str, mask: ArrayLike | None, rows: tuple[int, ...]) -> Any:
    """Whether each row is kept."""
    return read_by_row(op, "mask", True if mask is None else mask, rows).astype(bool)


def read_temperature(
    op: str, temperature: ArrayLike, rows: tuple[int, ...], dtype: Any, kept: Any = True
) -> Array | None:
    """Each row's temperature, or None for a constant 1. Only those of `kept` rows are checked."""
    if is_python_number(temperature) and temperature == 1:
        return None
    array = read_by_row(op, "temperature", temperature, rows)
    if not isinstance(array, jax.Array) and not isinstance(kept, jax.Array):
        if (wrong := kept & ~((array > 0) & (array < np.inf))).any():
            raise ValueError(
                f"{op}: temperature holds {array[wrong][0]}, but must be {POSITIVE[0]}."
            )
    elif np.ndim(temperature) == 0 and not isinstance(temperature, jax.core.Tracer):
        constant(op, "temperature", temperature, *POSITIVE)
    return jnp.asarray(array, dtype)


def inverse_temperature(temperature: Array) -> Array:
    """NaN for one that `read_temperature` would refuse, had it not been traced."""
    return 1 / jnp.where((temperature > 0) & (temperature < jnp.inf), temperature, jnp.nan)


def read_softcap(op: str, softcap: Any, name: str = "softcap") -> float | None:
    return None if softcap is None else constant(op, name, softcap, *POSITIVE)


def read_axis_name(op: str, axis_name: Hashable | None) -> MeshAxes:
    try:
        lax.axis_size(mesh_axes(axis_name))
    except NameError:
        raise ValueError(
            f"{op}: vocab_axis_name is {axis_name!r}, but no enclosing shard_map has that axis."
        ) from None
    return mesh_axes(axis_name)


def check_names(op: str, options: Mapping[str, Any], schema: type) -> None:
    if unknown := options.keys() - schema.__annotations__.keys():
        raise TypeError(
            f"{op}: there is no option {', '.join(sorted(unknown))}. The options are "
            f"{', '.join(schema.__annotations__)}."
        )


def read_loss(op: str, options: LossOptions, *, stats: bool) -> Loss:
    check_names(op, options, LossOptions)

    def number(name: str, default: float, *rule: Any) -> float:
        return constant(op, name, options.get(name, default), *rule)

    smoothing = number("label_smoothing", 0, "from 0 to 1", lambda x: 0 <= x <= 1)
    z_loss = number("z_loss", 0, "a finite number, 0 or more", lambda x: 0 <= x < math.inf)
    softmax = Softmax(
        logit_scale=number("logit_scale", 1, *POSITIVE),
        softcap=read_softcap(op, options.get("softcap")),
        smoothing=bool(smoothing),
        entropy=bool(stats),
        argmax=bool(stats),
    )
    return Loss(
        CrossEntropy(softmax, smoothing, z_loss),
        resolve(op, options.get("implementation")),
        read_axis_name(op, options.get("vocab_axis_name")),
    )


def read_labels(op: str, labels: ArrayLike, name: str, shape: tuple[int, ...]) -> Any:
    """A label for each row of the operand that has this name and shape."""
    codes = on_host(as_array(op, "labels", labels, INTEGERS))
    if codes.shape != shape[:-1]:
        raise ValueError(
            f"{op}: labels has shape {codes.shape}, but {name} {shape} needs {shape[:-1]}."
        )
    return codes


def whole_vocabulary(op: str, vocab: int, axis_name: MeshAxes) -> int:
    if not 1 <= (whole := vocab * lax.axis_size(axis_name)) <= MAX_VOCAB:
        raise ValueError(f"{op}: there are {whole} classes, but must be 1 to {MAX_VOCAB}.")
    return whole


def in_range(labels: Values, vocab: int) -> Values:
    largest = min(vocab - 1, jnp.iinfo(labels.dtype).max)
    return (labels >= 0) & (labels <= labels.dtype.type(largest))


def read_columns(op: str, labels: Any, kept: Any, vocab: int) -> Array:
    """Labels as int32 columns, DROPPED, or ELSEWHERE if out of range and not known to be."""
    valid = in_range(labels, vocab)
    if not isinstance(wrong := kept & ~valid, jax.Array) and wrong.any():
        where = tuple(map(int, np.argwhere(wrong)[0]))
        raise ValueError(
            f"{op}: labels holds {labels[where]} at {where}, but a kept label must be in "
            f"[0, {vocab}). To drop a row, give it the label ignore_index (-100)."
        )
    xp = jnp if isinstance(wrong, jax.Array) else np
    columns = xp.where(valid, labels.astype(np.int32), np.int32(ELSEWHERE))
    return jnp.asarray(xp.where(kept, columns, np.int32(DROPPED)))


def like_rows(source: Array, tree: Any) -> Any:
    """Under explicit axes, splits arrays with an entry a row as the rows of `source` are."""
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves((source, tree))]
    if (mesh := next((x.mesh for x in shardings if x.mesh.explicit_axes), None)) is None:
        return tree
    rows = PartitionSpec(*shardings[0].spec[: source.ndim - 1])
    return jax.reshard(tree, NamedSharding(mesh, rows))


def on_host(array: Any) -> Any:
    """A NumPy array if the values can be read now, so that they can be checked."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return array
    return np.asarray(array)


def not_ignored(op: str, labels: Any, ignore_index: int | None) -> Any:
    if not isinstance(ignore_index, numbers.Integral | None):
        raise TypeError(f"{op}: ignore_index is {ignore_index!r}, but must be an int or None.")
    limits = jnp.iinfo(labels.dtype)
    if ignore_index is None or not limits.min <= int(ignore_index) <= limits.max:
        return labels == labels  # -100 must not wrap round to a uint8 label.
    return labels != labels.dtype.type(ignore_index)


def check_broadcasts(op: str, name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """Requires a scalar, or all the axes: with fewer, it is ambiguous which are meant."""
    pairs = zip(shape, wanted, strict=False)
    if len(shape) not in (0, len(wanted)) or any(size not in (1, full) for size, full in pairs):
        hint = " Give it an axis of size 1 wherever it repeats." if len(shape) < len(wanted) else ""
        raise ValueError(f"{op}: {name} has shape {shape}, but this call needs {wanted}.{hint}")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def without_gradient(op: str, name: str, value: Array) -> Array:
    """`value`, which it is an error to differentiate."""
    return value


@without_gradient.defjvp
def _refuse_gradient(op: str, name: str, *_: object) -> NoReturn:
    raise TypeError(
        f"{op}: {name} is being differentiated, but has no gradient. If that is meant, pass it "
        "through jax.lax.stop_gradient."
    )
