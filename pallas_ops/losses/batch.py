"""Reduces a cross-entropy's labels, window and weights to a label and weights a row."""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from ..core.operands import INTEGERS, as_array
from ..core.partition import MeshAxes, sharded_as, vary_over, varying_axes
from .arguments import (
    LossOptions,
    Values,
    check_broadcasts,
    in_range,
    like_rows,
    not_ignored,
    on_host,
    read_columns,
    read_labels,
    whole_vocabulary,
    without_gradient,
)
from .head.loops import Head
from .objectives.interface import CrossEntropy, RowWeights, Targets
from .objectives.softmax import DROPPED, ELSEWHERE
from .objectives.softmax_objective import fill_dropped, first_class, own_columns
from .row_ops import Loss


class Batch(NamedTuple):
    """The traced arguments of a cross-entropy, once they are checked."""

    labels: Array  # As in `Targets`, but a row of weight 0 is not yet dropped.
    token_weights: Array | None  # Of the labels' rank.
    class_weights: Array | None
    probabilities: Array | None = None  # Soft labels.


def read_batch(
    loss: Loss,
    options: LossOptions,
    labels: ArrayLike,
    probabilities: Array | None = None,
    *,
    source: tuple[str, tuple[int, ...]],
    vocab: int,
    dtype: DTypeLike,
    is_own_mean: bool,
) -> Batch:
    """`source` is the name and shape of the operand that has a row for each label.

    `is_own_mean` is whether the loss is divided by the sum of its weights.
    """
    op = loss.backend.op
    codes = read_labels(op, labels, *source)
    whole_vocab = whole_vocabulary(op, vocab, loss.axis_name)
    labelled = not_ignored(op, codes, options.get("ignore_index", -100))
    kept, faults = labelled, []  # Rows with a bad value that is traced, and so becomes NaN.
    for name in "loss_start", "loss_end":
        if (given := options.get(name)) is not None:
            bound = _read_bound(op, name, given, codes.shape)
            is_past = _positions(codes.shape) >= bound
            kept = kept & (is_past if name == "loss_start" else ~is_past)
            if isinstance(bound, Array):
                faults.append(labelled & (bound < 0))

    weights = None
    if (given := options.get("token_weights")) is not None:
        weights = on_host(as_array(op, "token_weights", given))
        check_broadcasts(op, "token_weights", weights.shape, codes.shape)
        weights = _with_rank(weights, codes.ndim).astype(dtype)
        if is_own_mean and isinstance(weights, Array):
            faults.append(kept & (weights < 0))
        elif is_own_mean:
            _check_sign(op, "token_weights", np.where(isinstance(kept, Array) or kept, weights, 0))
        kept = kept & ((weights != 0) | in_range(codes, whole_vocab))
        weights = jnp.asarray(weights)
    columns = read_columns(op, codes, kept, whole_vocab)

    table = None
    if (given := options.get("class_weights")) is not None:
        table = on_host(as_array(op, "class_weights", given)).astype(dtype)
        if table.shape not in ((vocab,), (whole_vocab,)):
            raise ValueError(
                f"{op}: class_weights has shape {table.shape}, but needs ({whole_vocab},)."
            )
        if is_own_mean and probabilities is None:
            _check_sign(op, "class_weights", table)
            table = jnp.where(table < 0, jnp.nan, table)
        table = jnp.asarray(table)
    for fault in faults:
        columns = jnp.where(fault, ELSEWHERE, columns)
    return Batch(columns, weights, table, probabilities)


def _check_sign(op: str, name: str, weights: Values) -> None:
    if not isinstance(weights, Array) and (weights < 0).any():
        raise ValueError(
            f"{op}: {name} holds {weights[weights < 0][0]:g}, but a mean divides by the sum of its "
            "weights, so none may be negative. For signed weights, such as advantages, pass a "
            'denominator or reduction="sum".'
        )


def _read_bound(op: str, name: str, value: object, shape: tuple[int, ...]) -> Values:
    """One end of the window, as int32 of the labels' rank. A traced negative one is -1."""
    bound = on_host(as_array(op, name, value, INTEGERS))
    if not shape:
        raise ValueError(f"{op}: {name} needs labels with a sequence axis, but they are a scalar.")
    check_broadcasts(op, name, bound.shape, shape[:-1])
    if not isinstance(bound, Array) and (bound < 0).any():
        raise ValueError(
            f"{op}: {name} {'holds' if bound.ndim else 'is'} {bound.min()}, but positions count "
            "from the start of a sequence. To count from its end, add its length."
        )
    largest = bound.dtype.type(min(jnp.iinfo(np.int32).max, jnp.iinfo(bound.dtype).max))
    narrow = bound.clip(0, largest).astype(np.int32) - (bound < 0).astype(np.int32)
    return _with_rank(narrow[..., None], len(shape))


def _positions(shape: tuple[int, ...]) -> Values:
    xp = jnp if jax.export.is_symbolic_dim(shape[-1]) else np
    return _with_rank(xp.arange(shape[-1], dtype=np.int32), len(shape))


def _with_rank(array: Values, rank: int) -> Values:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def own_classes(class_weights: Array, vocab: int, axis_name: MeshAxes) -> Array:
    """The weights of this device's `vocab` classes."""
    if class_weights.size == vocab:
        return class_weights
    return lax.dynamic_slice_in_dim(class_weights, first_class(vocab, axis_name), vocab)


def to_targets(
    loss: Loss, batch: Batch, source: Array | Head, vocab: int, dtype: DTypeLike
) -> tuple[Targets, Array]:
    """The targets for the rows of `source`, and the denominator of their mean."""
    by_row = source.hidden if isinstance(source, Head) else source
    given = 1 if batch.token_weights is None else batch.token_weights
    given = jnp.broadcast_to(jnp.asarray(given, dtype), batch.labels.shape)
    labels, given = like_rows(by_row, (batch.labels, given))
    if batch.token_weights is not None:
        is_needed = _needed_rows(loss.axis_name, given, _peaks(source, batch.probabilities, dtype))
        labels = jnp.where(is_needed, labels, DROPPED)
    is_bad = labels == ELSEWHERE
    token = fill_dropped(labels, jnp.where(is_bad, jnp.nan, given), 0)

    def count(shares: Array) -> Array:
        """A bad row counts as 1, so that its NaN is not lost in a count of 0."""
        return jnp.where(is_bad, 1, shares).sum()

    if batch.class_weights is None and batch.token_weights is None:  # Needs no array of ones.
        return Targets(labels, RowWeights(token)), (labels != DROPPED).sum().astype(dtype)
    if batch.class_weights is None:
        return Targets(labels, RowWeights(token)), count(token)
    table, by_class = own_classes(batch.class_weights, vocab, loss.axis_name), None
    if cast(CrossEntropy, loss.objective).softmax.smoothing:
        by_class = without_gradient(loss.backend.op, "with label_smoothing, class_weights", table)
    columns = own_columns(labels, first_class(vocab, loss.axis_name), vocab)
    rows, classes = jax.typeof(columns).sharding, jax.typeof(table).sharding
    mesh = classes.mesh if rows.mesh.empty else rows.mesh
    sharding = NamedSharding(mesh, rows.spec) if mesh.explicit_axes else None
    found = jnp.where(columns >= 0, table.at[columns].get(mode="clip", out_sharding=sharding), 0)
    found = lax.psum(found, loss.axis_name)
    return Targets(labels, RowWeights(token, found), by_class), count(
        fill_dropped(labels, given, 0) * found
    )


def _peaks(source: Array | Head, probabilities: Array | None, dtype: DTypeLike) -> Array:
    """A number for each row, which is finite if the row can have a loss."""
    source, probabilities = lax.stop_gradient((source, probabilities))
    if isinstance(source, Head):
        return abs(source.hidden).max(axis=-1, initial=0).astype(dtype)
    peaks = source.max(axis=-1).astype(dtype)
    if probabilities is None:
        return peaks
    return peaks + abs(sharded_as(source, probabilities)).max(axis=-1).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _needed_rows(axis_name: MeshAxes, weights: Array, peaks: Array) -> Array:
    """The rows whose weight isn't 0, and if the weights are differentiated, the other finite ones.

    A weight's gradient is its row's loss, even at 0.
    """
    return vary_over(varying_axes(peaks) - set(axis_name), weights != 0)


def _with_finite_rows(
    axis_name: MeshAxes, primals: tuple[Array, Array], _: object
) -> tuple[Array, SymbolicZero]:
    weights, peaks = primals
    peaks = lax.pmax(jnp.where(jnp.isnan(peaks), jnp.inf, peaks), axis_name)
    is_needed = (weights != 0) | jnp.isfinite(peaks)
    return is_needed, SymbolicZero(jax.typeof(is_needed).to_tangent_aval())


_needed_rows.defjvp(_with_finite_rows, symbolic_zeros=True)  # type: ignore[arg-type]
