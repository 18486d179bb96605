"""Fused softmax cross-entropy with integer labels."""

import functools
from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from . import loss_options, loss_rows, softmax_rows
from .dispatch import differentiable_as
from .loss_options import LossOptions, Reduction, Settings, Targets, own_columns
from .loss_rows import CrossEntropyStats, Placement
from .partition import by_rows, on_each_device, vary_alike
from .softmax_rows import Pullback, Seed, Summary, accumulation_dtype


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction = ...,
    denominator: ArrayLike | None = ...,
    return_stats: Literal[False] = ...,
    **options: Unpack[LossOptions],
) -> Array: ...
@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction = ...,
    denominator: ArrayLike | None = ...,
    return_stats: Literal[True],
    **options: Unpack[LossOptions],
) -> tuple[Array, CrossEntropyStats]: ...
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    return_stats: bool = False,
    **options: Unpack[LossOptions],
) -> Array | tuple[Array, CrossEntropyStats]:
    """Softmax cross-entropy, with a backward pass that writes over the logits when it can.

    With `z` the scaled and capped logits, `lse = logsumexp(z)` and label `y`:

        row  = u · [(1 − ε)·w[y]·(lse − z[y]) + (ε / V)·Σ_j w[j]·(lse − z[j]) + λ·lse²]
        mean = Σ row / Σ u·w[y]

    A dropped row has loss 0 and gradient 0, whatever it holds. A class whose logit is `-inf` is
    absent, and left out of the smoothing sum and of `V`. A kept label outside `[0, V)` is an
    error, or makes its row NaN if that can't be seen at trace time.

    Args:
        logits: `[..., V]`, of a float type.
        labels: `[...]`, of any integer type. They are not shifted.
        reduction: "mean", "sum" or "none".
        denominator: Replaces the mean's own, for gradient accumulation. 0 gives a mean of 0.
        return_stats: Also return each row's `lse`, `entropy` and `argmax`.
        ignore_index: Rows with this label are dropped. The default is -100.
        loss_start, loss_end: Only positions in `[loss_start, loss_end)` of the last axis of
            `labels` are kept. Each is an int or has one entry a sequence, and may be traced.
        token_weights: `u`, a constant for each row. A row of weight 0 is dropped.
        class_weights: `w`, a constant for each class.
        label_smoothing: `ε`.
        z_loss: `λ`.
        logit_scale: Multiplies the logits; the inverse of a temperature.
        softcap: `c`, for `z = c·tanh(logit / c)` after the scale.
        vocab_axis_name: Inside `shard_map`, the mesh axis that splits the vocabulary.
        implementation: "mosaic_gpu", "interpret", "xla", "reference", or None to choose.

    Returns:
        The loss in float32 (float64 for float64 logits), or `(loss, stats)`.

    Example:
        >>> round(float(cross_entropy(jnp.zeros((2, 4)), jnp.array([3, -100]))), 4)
        1.3863
    """
    op = "cross_entropy"
    loss_options.check_reduction(op, reduction, denominator)
    settings, logits, targets = _read(op, logits, labels, options, return_stats)
    if denominator is not None:
        dtype = targets.shares.dtype
        denominator = loss_options.scalar_operand(op, "denominator", denominator, dtype)
    loss, stats = _cross_entropy(settings, reduction, logits, targets, denominator)
    return (loss, stats) if return_stats else loss


def cross_entropy_and_grad(
    logits: ArrayLike, labels: ArrayLike, *, scale: ArrayLike = 1.0, **options: Unpack[LossOptions]
) -> tuple[Array, Array]:
    """Each row's loss and `scale · ∂row/∂logits`, from one kernel, for hand-written training steps.

    The gradient is written over the logits if they are donated or dead. `scale` may be traced, and
    doesn't apply to the losses. The other arguments are those of `cross_entropy`.

    Example:
        >>> losses, gradient = cross_entropy_and_grad(jnp.zeros((1, 2)), jnp.array([0]))
        >>> gradient.tolist()
        [[-0.5, 0.5]]
    """
    op = "cross_entropy_and_grad"
    settings, logits, targets = _read(op, logits, labels, options, stats=False)
    scale = loss_options.scalar_operand(op, "scale", scale, targets.shares.dtype)
    return _cross_entropy_and_grad(settings, logits, targets, scale)


def _read(
    op: str, logits: ArrayLike, labels: ArrayLike, options: LossOptions, stats: bool
) -> tuple[Settings, Array, Targets]:
    settings = loss_options.read_settings(op, options, stats=stats)
    array = loss_options.float_operand(op, "logits", logits)
    if not array.ndim:
        raise ValueError(f"{op}: logits has shape (), but needs a last axis for the classes.")
    targets = loss_options.read_targets(
        op,
        settings,
        options,
        labels,
        source=("logits", array.shape),
        vocab=array.shape[-1],
        dtype=accumulation_dtype(array.dtype),
    )
    return settings, array, targets


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cross_entropy(
    settings: Settings,
    reduction: Reduction,
    logits: Array,
    targets: Targets,
    denominator: Array | None,
) -> tuple[Array, Any]:
    def local(settings: Settings, logits: Array, targets: Targets) -> Any:
        summary = _whole_rows(settings, logits, targets)
        stats = loss_rows.row_stats(settings, summary, targets.labels)
        return (loss_rows.row_losses(settings, summary, targets), stats), None

    (losses, stats), _ = _on_each_shard(local, settings, logits, targets)
    denominator = targets.shares.sum() if denominator is None else denominator
    return loss_rows.reduce_rows(losses, reduction, denominator), stats


@functools.partial(jax.jit, static_argnums=0)
def _cross_entropy_and_grad(
    settings: Settings, logits: Array, targets: Targets, scale: Array
) -> tuple[Array, Array]:
    def local(settings: Settings, logits: Array, targets: Targets, scale: Array) -> Any:
        seed = Seed(scale * targets.row_weights, targets.label_weights)
        operands = _operands(settings, logits, targets)
        if settings.vocab_axis_name is None:
            summary, gradient = _sweep(settings, *operands, seed)
        else:  # The devices must exchange their summaries between the two passes.
            summary = _whole_rows(settings, logits, targets)
            _, gradient = _sweep(settings, *operands, settings.formula.pullback(summary, seed))
        return loss_rows.row_losses(settings, summary, targets), gradient

    return _on_each_shard(local, settings, logits, targets, scale)


def _on_each_shard(
    local: Callable[..., Any], settings: Settings, logits: Array, targets: Targets, *scalars: Array
) -> Any:
    """Maps over a vocabulary that explicit axes split. Rows alone are left to `by_rows`.

    `local` returns a result by row, and one that is like the logits.
    """
    if (placement := Placement.find(logits, logits, -1)) is None or placement.vocab is None:
        return local(settings, logits, targets, *scalars)
    like_logits = PartitionSpec(*placement.rows, placement.vocab)
    return on_each_device(
        functools.partial(local, placement.inside(settings)),
        (logits, targets, *scalars),
        placement.mesh,
        (like_logits, placement.target_specs(targets), *[PartitionSpec()] * len(scalars)),
        (placement.rows, like_logits),
    )


def _operands(settings: Settings, logits: Array, targets: Targets) -> tuple[Array, Array, Any]:
    labels = own_columns(targets.labels, logits.shape[-1], settings.vocab_axis_name)
    table = targets.class_weights
    table = None if table is None else jnp.expand_dims(table, range(labels.ndim))
    return vary_alike((logits, labels, table))


def _whole_rows(settings: Settings, logits: Array, targets: Targets) -> Summary:
    summarise = _summarise.fun if settings.implementation == "reference" else _summarise
    part = summarise(settings, *_operands(settings, logits, targets))
    return loss_rows.merge_shards(settings, part, logits.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summarise(settings: Settings, logits: Array, labels: Array, table: Array | None) -> Summary:
    """Only this step has a custom rule. JAX differentiates what follows, collectives and all."""
    return _sweep(settings, logits, labels, table, None)[0]


def _summarise_forward(settings: Settings, *operands: Any) -> tuple[Summary, Any]:
    summary = _summarise.fun(settings, *operands)
    return summary, (operands, summary)


def _summarise_backward(settings: Settings, saved: Any, cotangent: Summary) -> Any:
    (logits, labels, table), summary = saved
    pullback = loss_rows.pullback_of(summary, cotangent)
    return _sweep(settings, logits, labels, table, pullback)[1], None, None


_summarise.defvjp(_summarise_forward, _summarise_backward)


def _sweep(
    settings: Settings,
    logits: Array,
    labels: Array,
    table: Array | None,
    steer: Pullback | Seed | None,
) -> Any:
    """`softmax_rows.sweep` by the chosen implementation, under any transform."""

    def launch(*operands: Any) -> Any:
        interpret = settings.implementation == "interpret"
        as_matrix = functools.partial(_sweep_as_matrix, settings)
        return by_rows(as_matrix, operands, labels.ndim, interpret=interpret)

    sweep: Callable[..., Any] = functools.partial(softmax_rows.sweep, settings.formula)
    if settings.implementation != "reference" and logits.size:
        sweep = differentiable_as(sweep, launch)
    summary, gradient = sweep(*vary_alike((logits, labels, table, steer)))
    return summary and loss_rows.blank_dropped(summary, labels), gradient


def _sweep_as_matrix(
    settings: Settings, logits: Array, labels: Array, table: Array | None, steer: Any
) -> Any:
    """Flattens the leading axes, which `vmap` may have left with size 1 in any operand."""
    leading = [x.shape[: labels.ndim] for x in jax.tree.leaves((logits, labels, table, steer))]
    rows, vocab = jnp.broadcast_shapes(*leading), logits.shape[-1]

    def flatten(x: Array) -> Array:
        trailing = x.shape[len(rows) :]
        return jnp.broadcast_to(x, rows + trailing).reshape(-1, *trailing)

    if table is not None:
        table = table.reshape(1, vocab) if table.size == vocab else flatten(table)
    logits, labels, steer = jax.tree.map(flatten, (logits, labels, steer))
    results = loss_rows.sweep_matrix(settings, logits, labels, table, steer)
    return jax.tree.map(lambda x: x.reshape(rows + x.shape[1:]), results)
