"""The one reader of the losses' arguments, so that a keyword means the same in each of them."""

import dataclasses
import numbers
from collections.abc import Hashable
from typing import NamedTuple, TypeVar, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ..core.dispatch import Implementation, always_jit, resolve
from ..core.jax_private import is_transpose
from ..core.operands import INTEGERS, as_array, compute_type, is_float, is_python_number
from ..core.partition import MeshAxes, PyTree, mesh_axes
from . import checks
from .batch import Batch
from .checks import Shape, Values, on_host
from .head.matmuls import Head, Matmuls
from .head.sparse import MAX_TOLERANCE, Tolerance
from .lazy.formula import finite_bias
from .lazy.logits import LazyLogits, formula_of
from .objectives.interface import Objective
from .objectives.targets import DROPPED, ELSEWHERE
from .row_ops import FromHeads, FromLogits, Loss, Reduction, Source

MAX_VOCAB = 2**31 - 2**16  # Columns are int32, and a tile may reach past the last one.
NEAR_ZERO = 1e-12  # A scale that changes no softmax, and whose inverse has a finite square.

AnySource = TypeVar("AnySource", bound=Source)


class Model(NamedTuple):
    """One model's logits, and the scale and cap that the loss applies to them."""

    source: Source
    logit_scale: float = 1.0
    softcap: float | None = None
    outer_scale: Array | None = None  # Positive, with an entry a row. It comes after the cap.

    def tempered(self, batch: Batch) -> Batch:
        """`batch`, with `outer_scale` in its temperature."""
        if self.outer_scale is None:
            return batch
        temperature = 1 if batch.temperature is None else batch.temperature
        return batch._replace(temperature=temperature / self.outer_scale)


def read_logits(op: str, logits: ArrayLike, name: str = "logits") -> FromLogits:
    if isinstance(logits, LazyLogits):
        raise TypeError(f"{op}: {name} must be an array, and not LazyLogits.")
    return FromLogits((checks.floats(op, name, logits, "classes"),))


def read_model(
    op: str,
    logits: ArrayLike | LazyLogits,
    softcap: float | None,
    logit_scale: float = 1.0,
    wide_logits: bool = True,
    prefix: str = "",
) -> Model:
    """Logits, or lazy ones, followed by the call's own scale and cap. The rest as `read_head`."""
    logit_scale = checks.constant(op, "logit_scale", logit_scale, checks.POSITIVE)
    softcap = checks.softcap(op, softcap, f"{prefix}softcap")
    if not isinstance(logits, LazyLogits):
        return Model(read_logits(op, logits, f"{prefix}logits"), logit_scale, softcap)

    formula = formula_of(logits).times(np.asarray(logit_scale))
    if softcap and formula.softcap:
        raise ValueError(
            f"{op}: {prefix}softcap is {softcap}, but {prefix}logits has the model's own soft cap "
            "already. Leave it out."
        )
    matmuls, outer_scale = formula.matmuls(wide=wide_logits), formula.outer_scale
    if outer_scale is not None:
        # It becomes a temperature, which must be positive and finite. `tanh` is odd.
        outer_scale = outer_scale.astype(compute_type(matmuls.logits_dtype))
        sign = jnp.where(outer_scale < 0, -1, jnp.ones_like(outer_scale))
        formula = formula.times_inside(sign)
        outer_scale = jnp.where(outer_scale == 0, outer_scale + NEAR_ZERO, sign * outer_scale)
        outer_scale = jnp.broadcast_to(outer_scale, (*formula.rows, 1))[..., 0]
    head = formula.head
    if formula.softcap and head.bias is not None:
        # A model's own cap takes -inf to `-softcap`, while the kernels' leaves the class absent.
        head = head._replace(bias=finite_bias(head.bias, matmuls.logits_dtype))
    source = FromHeads((head,), (matmuls,), formula.options.chunk_size)
    return Model(source, formula.scale, softcap or formula.softcap, outer_scale)


def read_head(
    op: str,
    head: Head[ArrayLike],
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
    wide_logits: bool = True,
    prefix: str = "",
) -> FromHeads:
    """The head, with its weight in the order of memory. `prefix` starts the operands' names.

    With `wide_logits`, they are float32 or wider by default. Rounding them to a half type averages
    out of a sum over rows, but not out of one row's result, or of a difference between models.
    """
    hidden = checks.floats(op, f"{prefix}hidden", head.hidden, "features")
    weight = checks.floats(op, f"{prefix}weight", head.weight)
    bias = None if head.bias is None else checks.floats(op, f"{prefix}bias", head.bias)
    if weight.shape[1:] != hidden.shape[-1:]:
        raise ValueError(
            f"{op}: {prefix}weight has shape {weight.shape}, but {prefix}hidden {hidden.shape} "
            f"needs (V, {hidden.shape[-1]}). Pass a Flax kernel as kernel.T."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"{op}: {prefix}bias has shape {bias.shape}, but {prefix}weight {weight.shape} needs "
            f"{weight.shape[:1]}."
        )
    precision, chunk_size = checks.precision(op, precision), checks.chunk_size(op, chunk_size)
    computed = checks.float_dtype(op, "compute_dtype", compute_dtype, hidden.dtype)
    default = compute_type(computed) if wide_logits else computed
    held = checks.float_dtype(op, "logits_dtype", logits_dtype, default)
    matmuls = Matmuls(computed, held, precision, "vh")
    if is_transpose(head.weight):
        weight, matmuls = weight.T, matmuls.transposed()
    return FromHeads((Head(hidden, weight, bias),), (matmuls,), chunk_size)


def with_tolerance(op: str, source: AnySource, grad_tolerance: float | None) -> AnySource:
    if grad_tolerance is None:
        return source
    rule = (
        f"None, or from 0 to {MAX_TOLERANCE}: beyond that, training harms rare tokens",
        lambda x: 0 <= x <= MAX_TOLERANCE,
    )
    tolerance = checks.constant(op, "grad_tolerance", grad_tolerance, rule)
    if not isinstance(source, FromHeads):
        raise TypeError(
            f"{op}: grad_tolerance shortens a head's matmuls, but logits is an array. Pass "
            "LazyLogits, as lazy_logits gives."
        )
    logged = Tolerance.logged(tolerance) if tolerance else None
    return cast(AnySource, dataclasses.replace(source, tolerance=logged))


def read_labels(
    op: str, labels: ArrayLike, source: Source, *, allow_k: bool = False, allow_soft: bool = False
) -> Values:
    """An integer for each row, or where allowed K of them, or floats of the logits' shape."""
    shape, labels = source.array.shape, as_array(op, "labels", labels)
    if allow_soft and is_float(jnp.result_type(labels)):
        if isinstance(source, FromHeads):
            raise TypeError(f"{op}: labels has dtype {labels.dtype}, but LazyLogits need integers.")
        if np.shape(labels) == shape:
            return jnp.asarray(labels)
    codes = on_host(as_array(op, "labels", labels, INTEGERS))
    if codes.shape != shape[:-1] and not (allow_k and codes.shape[:-1] == shape[:-1]):
        is_of_hidden = op.startswith("linear_")
        operand = f"hidden {shape}" if is_of_hidden else f"logits {(*shape[:-1], source.vocab)}"
        raise ValueError(
            f"{op}: labels has shape {codes.shape}, but {operand} needs {shape[:-1]}"
            f"{', or that and an axis of K labels' if allow_k else ''}."
        )
    return codes


def read_arguments(
    op: str,
    objective: Objective[PyTree],
    source: Source,
    labels: Values | None,
    *,
    mask: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    loss_start: ArrayLike | None = None,
    loss_end: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    denominator: ArrayLike | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> tuple[Loss, Batch]:
    """The static and the traced part of a call. `labels` come from `read_labels`.

    A bad value in a kept row is an error if it can be seen now, and else makes that row NaN.
    """
    if reduction not in get_args(Reduction):
        raise ValueError(f'{op}: reduction is {reduction!r}, but must be "mean", "sum" or "none".')
    if denominator is not None and reduction != "mean":
        raise ValueError(f'{op}: denominator needs reduction="mean", but that is {reduction!r}.')
    loss = Loss(objective, reduction, resolve(op, implementation), _axis_name(op, vocab_axis_name))
    if not 1 <= (vocab := source.vocab * lax.axis_size(loss.axis_name)) <= MAX_VOCAB:
        raise ValueError(f"{op}: there are {vocab} classes, but must be 1 to {MAX_VOCAB}.")
    rows, dtype = source.array.shape[:-1], source.dtype
    is_own_mean = reduction == "mean" and denominator is None  # It divides by its weights' sum.

    probabilities = None
    if labels is not None and is_float(labels.dtype):
        if ignore_index not in (None, -100):
            raise ValueError(
                f"{op}: ignore_index needs integer labels. To drop a row of probabilities, mask it "
                "or give it a token weight of 0."
            )
        labels, probabilities = None, jnp.asarray(labels)
    if labels is None:
        labels, ignore_index = checks.by_row(op, "labels", 0, rows), None
    has_k = labels.ndim > len(rows)
    kept = _not_ignored(op, labels, ignore_index)
    if mask is not None:
        unmasked = checks.by_row(op, "mask", mask, rows).astype(bool)
        kept = kept & (unmasked[..., None] if has_k else unmasked)

    labelled, faults = kept, []  # Rows with a bad value that is traced.
    for name, given in ("loss_start", loss_start), ("loss_end", loss_end):
        if given is not None:
            bound = _window_bound(op, name, given, rows)
            is_past = _positions(rows) >= bound
            kept = kept & (is_past if name == "loss_start" else ~is_past)
            if isinstance(bound, Array):
                faults.append(labelled & (bound < 0))

    weights, counted = None, kept.any(axis=-1) if has_k else kept
    if token_weights is not None:
        weights = on_host(as_array(op, "token_weights", token_weights))
        checks.broadcasts(op, "token_weights", weights.shape, rows)
        weights = _with_rank(weights, len(rows)).astype(dtype)
        if is_own_mean and isinstance(weights, Array):
            faults.append(kept & (weights < 0))
        elif is_own_mean:
            known = np.where(isinstance(kept, Array) or kept, weights, 0)
            checks.mean_weights(op, "token_weights", known)
        counted = kept & (weights != 0)
        kept = kept & ((weights != 0) | _in_range(labels, vocab))
    columns = _columns(op, labels, kept, vocab)
    for fault in faults:
        columns = jnp.where(fault, ELSEWHERE, columns)

    table = None
    if class_weights is not None:
        table = on_host(as_array(op, "class_weights", class_weights)).astype(dtype)
        if table.shape not in ((source.vocab,), (vocab,)):
            raise ValueError(f"{op}: class_weights has shape {table.shape}, but needs ({vocab},).")
        if is_own_mean and probabilities is None:
            checks.mean_weights(op, "class_weights", table)
            table = _nan_if_negative(table)
    if label_weight is not None:
        label_weight = checks.by_row(op, "label_weight", label_weight, rows)
    if denominator is not None:
        denominator = checks.scalar(op, "denominator", denominator, dtype)

    factors = _temperature(op, temperature, rows, counted), weights, label_weight, table
    arrays = [None if x is None else jnp.asarray(x, dtype) for x in factors]
    return loss, Batch._make((columns, *arrays, probabilities, denominator, (), ()))


@always_jit  # Or `debug_nans` would stop at the constant.
def _nan_if_negative(x: Values) -> Array:
    return jnp.where(x < 0, jnp.nan, x)


def _axis_name(op: str, axis_name: Hashable | None) -> MeshAxes:
    try:
        lax.axis_size(mesh_axes(axis_name))
    except NameError:
        raise ValueError(
            f"{op}: vocab_axis_name is {axis_name!r}, but no enclosing shard_map has that axis."
        ) from None
    return mesh_axes(axis_name)


def _not_ignored(op: str, labels: Values, ignore_index: int | None) -> Values:
    if not isinstance(ignore_index, numbers.Integral | None):
        raise TypeError(f"{op}: ignore_index is {ignore_index!r}, but must be an int or None.")
    limits = jnp.iinfo(labels.dtype)
    if ignore_index is None or not limits.min <= int(ignore_index) <= limits.max:
        return labels == labels  # -100 must not wrap round to a uint8 label.
    return labels != labels.dtype.type(ignore_index)


def _in_range(labels: Values, vocab: int) -> Values:
    largest = min(vocab - 1, jnp.iinfo(labels.dtype).max)
    return (labels >= 0) & (labels <= labels.dtype.type(largest))


def _columns(op: str, labels: Values, kept: Values, vocab: int) -> Array:
    """Labels as int32 columns, DROPPED, or ELSEWHERE if out of range and not known to be."""
    valid = _in_range(labels, vocab)
    if not isinstance(wrong := kept & ~valid, Array) and wrong.any():
        where = tuple(map(int, np.argwhere(wrong)[0]))
        raise ValueError(
            f"{op}: labels holds {labels[where]} at {where}, but a kept label must be in "
            f"[0, {vocab}). To drop a row, give it the label ignore_index (-100)."
        )
    xp = jnp if isinstance(wrong, Array) else np
    columns = xp.where(valid, labels.astype(np.int32), np.int32(ELSEWHERE))
    return jnp.asarray(xp.where(kept, columns, np.int32(DROPPED)))


def _temperature(
    op: str, temperature: ArrayLike, rows: Shape, kept: Values | np.bool_
) -> Values | None:
    """Each row's temperature, or None for a constant 1. Only those of `kept` rows are checked."""
    if is_python_number(temperature) and temperature == 1:
        return None
    array = checks.by_row(op, "temperature", temperature, rows)
    if not isinstance(array, Array) and not isinstance(kept, Array):
        if (wrong := kept & ~((array > 0) & (array < np.inf))).any():
            raise ValueError(
                f"{op}: temperature holds {array[wrong][0]}, but must be {checks.POSITIVE[0]}."
            )
    elif np.ndim(temperature) == 0 and not isinstance(temperature, jax.core.Tracer):
        checks.constant(op, "temperature", temperature, checks.POSITIVE)
    return array


def _window_bound(op: str, name: str, value: ArrayLike, rows: Shape) -> Values:
    """One end of the window, as int32 of the labels' rank. A traced negative one is -1."""
    bound = on_host(as_array(op, name, value, INTEGERS))
    if not rows:
        raise ValueError(f"{op}: {name} needs labels with a sequence axis, but they are a scalar.")
    checks.broadcasts(op, name, bound.shape, rows[:-1])
    if not isinstance(bound, Array) and (bound < 0).any():
        raise ValueError(
            f"{op}: {name} {'holds' if bound.ndim else 'is'} {bound.min()}, but positions count "
            "from the start of a sequence. To count from its end, add its length."
        )
    largest = bound.dtype.type(min(jnp.iinfo(np.int32).max, jnp.iinfo(bound.dtype).max))
    narrow = bound.clip(0, largest).astype(np.int32) - (bound < 0).astype(np.int32)
    return _with_rank(narrow[..., None], len(rows))


def _positions(rows: Shape) -> Values:
    xp = jnp if jax.export.is_symbolic_dim(rows[-1]) else np
    return _with_rank(xp.arange(rows[-1], dtype=np.int32), len(rows))


def _with_rank(array: Values, rank: int) -> Values:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)
