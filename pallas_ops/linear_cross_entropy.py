"""The loss of a language-model head, without its logits."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from . import chunked_head, loss_options, loss_rows
from .chunked_head import Head, Job, Products
from .dispatch import differentiable_as
from .kernels.mosaic import is_transposed
from .loss_options import LossOptions, Reduction, Settings, Targets, own_columns
from .loss_rows import CrossEntropyStats, Placement
from .partition import by_rows, mesh_axes, on_each_device, vary_alike, varying_axes
from .softmax_rows import Pullback, Seed, Summary, accumulation_dtype

_OP = "linear_cross_entropy"
_NO_GRADIENTS = Head(False, False, False)


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    reduction: Reduction = ...,
    denominator: ArrayLike | None = ...,
    return_stats: Literal[False] = ...,
    compute_dtype: DTypeLike | None = ...,
    logits_dtype: DTypeLike | None = ...,
    precision: lax.PrecisionLike = ...,
    chunk_size: int | None = ...,
    **options: Unpack[LossOptions],
) -> Array: ...
@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = ...,
    reduction: Reduction = ...,
    denominator: ArrayLike | None = ...,
    return_stats: Literal[True],
    compute_dtype: DTypeLike | None = ...,
    logits_dtype: DTypeLike | None = ...,
    precision: lax.PrecisionLike = ...,
    chunk_size: int | None = ...,
    **options: Unpack[LossOptions],
) -> tuple[Array, CrossEntropyStats]: ...
def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    return_stats: bool = False,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
    **options: Unpack[LossOptions],
) -> Array | tuple[Array, CrossEntropyStats]:
    """`cross_entropy(hidden @ weight.T + bias, labels, ...)`, a chunk of rows at a time.

    Dropped rows cost no matrix product. For "mean" and "sum" the gradients are computed along with
    the loss, in three products; for "none", and in float16, the backward pass takes a fourth.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`: an embedding table as it is, or a Flax kernel as `kernel.T`.
        labels: `[...]`, of any integer type.
        bias: `[V]`.
        compute_dtype: What the products' operands are cast to; by default `hidden`'s dtype.
        logits_dtype: What the logits are held in; by default `compute_dtype`.
        precision: That of the products, as in `jnp.matmul`.
        chunk_size: Rows in a chunk; by default chosen from the shapes and the platform.

    The other arguments and the result are those of `cross_entropy`.

    Example:
        >>> hidden, weight = jnp.zeros((1, 8)), jnp.ones((3, 8))
        >>> round(float(linear_cross_entropy(hidden, weight, [2], bias=jnp.arange(3.0))), 4)
        0.4076
    """
    loss_options.check_reduction(_OP, reduction, denominator)
    settings = loss_options.read_settings(_OP, options, stats=return_stats)
    head = _read_head(hidden, weight, bias)
    compute_dtype = _read_dtype("compute_dtype", compute_dtype, head.hidden.dtype)
    logits_dtype = _read_dtype("logits_dtype", logits_dtype, compute_dtype)
    if chunk_size is not None and not (isinstance(chunk_size, numbers.Integral) and chunk_size > 0):
        raise ValueError(f"{_OP}: chunk_size is {chunk_size!r}, but must be a positive int.")
    try:
        jax.eval_shape(lambda: jnp.dot(jnp.ones(1), jnp.ones(1), precision=precision))
    except ValueError as error:
        raise ValueError(f"{_OP}: precision is {precision!r}. {error}") from None
    axes = "hv" if is_transposed(weight) else "vh"
    products = Products(
        compute_dtype, logits_dtype, precision, chunk_size and int(chunk_size), axes
    )
    dtype = accumulation_dtype(logits_dtype)
    source, vocab = ("hidden", head.hidden.shape), len(head.weight)
    targets = loss_options.read_targets(
        _OP, settings, options, labels, source=source, vocab=vocab, dtype=dtype
    )
    if denominator is not None:
        denominator = loss_options.scalar_operand(_OP, "denominator", denominator, dtype)
    loss, stats = _linear_cross_entropy(settings, products, reduction, head, targets, denominator)
    return (loss, stats) if return_stats else loss


def _read_head(hidden: ArrayLike, weight: ArrayLike, bias: ArrayLike | None) -> Head:
    read = functools.partial(loss_options.float_operand, _OP)
    head = Head(read("hidden", hidden), read("weight", weight), None)
    if not head.hidden.ndim:
        raise ValueError(f"{_OP}: hidden has shape (), but needs a last axis for the features.")
    if head.weight.shape[1:] != head.hidden.shape[-1:]:
        raise ValueError(
            f"{_OP}: weight has shape {head.weight.shape}, but hidden {head.hidden.shape} needs "
            f"(V, {head.hidden.shape[-1]}). Pass a Flax kernel as kernel.T."
        )
    if bias is not None:
        head = head._replace(bias=read("bias", bias))
        if head.bias.shape != head.weight.shape[:1]:
            raise ValueError(
                f"{_OP}: bias has shape {head.bias.shape}, but weight {head.weight.shape} needs "
                f"{head.weight.shape[:1]}."
            )
    return head


def _read_dtype(name: str, dtype: DTypeLike | None, default: Any) -> Any:
    try:
        if (found := default if dtype is None else jnp.dtype(dtype)) in loss_options.FLOAT_DTYPES:
            return jax.dtypes.canonicalize_dtype(found)
    except TypeError:
        pass
    raise TypeError(
        f"{_OP}: {name} is {dtype!r}, but must be float16, bfloat16, float32 or float64."
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _linear_cross_entropy(
    settings: Settings,
    products: Products,
    reduction: Reduction,
    head: Head,
    targets: Targets,
    denominator: Array | None,
) -> tuple[Array, Any]:
    divisor = targets.shares.sum() if denominator is None else denominator
    if reduction == "none" or not _can_take_gradients_early(settings, products, head):
        losses, stats = _on_each_shard(_row_losses, settings, products, head, targets)
        return loss_rows.reduce_rows(losses, reduction, divisor), stats
    # Dividing first leaves the usual cotangent a constant 1, which costs no pass and no rounding.
    fixed = lax.stop_gradient(divisor)
    if reduction == "mean":
        targets = targets._replace(row_weights=loss_rows.divide(targets.row_weights, fixed))
    totals, stats = _on_each_shard(_total_loss, settings, products, head, targets)
    if denominator is None:
        return totals.sum(), stats
    one = loss_rows.divide(denominator, fixed)  # Gives the caller's denominator its gradient.
    return loss_rows.divide(totals.sum(), one), stats


def _can_take_gradients_early(settings: Settings, products: Products, head: Head) -> bool:
    """Whether the forward pass can compute them too, before the cotangent is known."""
    # A float16 gradient underflows unless the caller's loss scale, the cotangent, comes first.
    half = jnp.float16 in (head.hidden.dtype, products.compute_dtype, products.logits_dtype)
    mesh = jax.sharding.get_abstract_mesh()
    if placement := Placement.find(head.hidden, head.weight, 0):
        settings, mesh = placement.inside(settings), placement.mesh
    # It would need a collective in the loop, which automatic sharding can't partition around.
    mixed = settings.vocab_axis_name is not None and mesh.auto_axes
    return not (half or mixed or settings.implementation == "reference")


def _on_each_shard(
    local: Callable[..., Any], settings: Settings, products: Products, head: Head, targets: Targets
) -> Any:
    """Splits a call over explicit axes. A weight that is split any other way is gathered here."""

    def call(settings: Settings, head: Head, targets: Targets) -> Any:
        losses, summary = local(Job(settings, products, _NO_GRADIENTS), head, targets)
        return losses, loss_rows.row_stats(settings, summary, targets.labels)

    if (placement := Placement.find(head.hidden, head.weight, 0)) is None:
        return call(settings, head, targets)
    by_class = PartitionSpec(placement.vocab)
    head_specs = Head(placement.rows, by_class, None if head.bias is None else by_class)
    return on_each_device(
        functools.partial(call, placement.inside(settings)),
        (head, targets),
        placement.mesh,
        (head_specs, placement.target_specs(targets)),
        placement.rows,
    )


def _row_losses(job: Job, head: Head, targets: Targets) -> tuple[Array, Summary]:
    summarise = _summarise.fun if job.settings.implementation == "reference" else _summarise
    part = summarise(job, head, targets)
    summary = loss_rows.merge_shards(job.settings, part, len(head.weight))
    return loss_rows.row_losses(job.settings, summary, targets), summary


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summarise(job: Job, head: Head, targets: Targets) -> Summary:
    """This device's summary of each row. Its backward pass computes the logits again."""
    return _sweep(job, head, targets, None)[0]


def _summarise_forward(job: Job, head: Head, targets: Targets) -> tuple[Summary, Any]:
    operands = custom_vjp_primal_tree_values((head, targets))
    summary = _summarise.fun(job, *operands)
    return summary, (_perturbed(head), *operands, summary)


def _summarise_backward(job: Job, saved: Any, cotangent: Summary) -> tuple[Head, None]:
    perturbed, head, targets, summary = saved
    pullback = loss_rows.pullback_of(summary, cotangent)
    pairs = zip(pullback, loss_rows.pullback_of(summary, summary), strict=True)
    pullback = Pullback(*(_materialise(x, like) for x, like in pairs))
    _, gradients = _sweep(job._replace(wanted=_wanted(perturbed)), head, targets, pullback)
    return _as_cotangents(gradients, perturbed), None


_summarise.defvjp(_summarise_forward, _summarise_backward, symbolic_zeros=True)


def _total_loss(job: Job, head: Head, targets: Targets) -> tuple[Array, Summary]:
    """This device's sum of losses, with an axis of size 1 for each row axis, and the summaries."""
    share, part = _share_of_total(job, head, targets)
    if (axis_name := job.settings.vocab_axis_name) is not None:
        share = lax.pmean(share, axis_name)
    summary = loss_rows.merge_shards(job.settings, part, len(head.weight))
    return share.reshape((1,) * targets.labels.ndim), summary


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _share_of_total(job: Job, head: Head, targets: Targets) -> tuple[Array, Summary]:
    """The sum of losses, as each device that splits the vocabulary has it, and its summaries.

    The caller averages these equal sums. That leaves it to JAX to transpose the collective, which
    it does differently with and without `shard_map`'s checks.
    """
    return _total_and_gradients(job, head, targets)[0]


def _total_and_gradients(job: Job, head: Head, targets: Targets) -> tuple[Any, Head]:
    seed = Seed(targets.row_weights, targets.label_weights) if any(job.wanted) else None
    part, gradients = _sweep(job, head, targets, seed)
    summary = loss_rows.merge_shards(job.settings, part, len(head.weight))
    total = loss_rows.row_losses(job.settings, summary, targets).sum()
    return vary_alike((total, part)), gradients


def _share_forward(job: Job, head: Head, targets: Targets) -> Any:
    perturbed, operands = _perturbed(head), custom_vjp_primal_tree_values((head, targets))
    results, gradients = _total_and_gradients(job._replace(wanted=_wanted(perturbed)), *operands)
    return results, (perturbed, gradients)


def _share_backward(job: Job, saved: Any, cotangents: Any) -> tuple[Head | None, None]:
    (perturbed, gradients), (scale, _) = saved, cotangents
    if isinstance(scale, SymbolicZero):
        return None, None
    scale = scale * lax.axis_size(mesh_axes(job.settings.vocab_axis_name))
    return _as_cotangents(jax.tree.map(lambda x: x * scale, gradients), perturbed), None


_share_of_total.defvjp(_share_forward, _share_backward, symbolic_zeros=True)


def _perturbed(head: Head) -> Head:
    """An empty array of the type of each operand that is being differentiated, else None."""
    return Head(*(x.value.reshape(-1)[:0] if x and x.perturbed else None for x in head))


def _wanted(perturbed: Head) -> Head:
    return Head(*(x is not None for x in perturbed))


def _materialise(cotangent: Any, like: Any) -> Any:
    return jnp.zeros_like(like) if isinstance(cotangent, SymbolicZero) else cotangent


def _as_cotangents(gradients: Head, perturbed: Head) -> Head:
    """Sums each gradient over the devices that share its operand, and only then rounds it."""

    def finish(gradient: Array, like: Array) -> Array:
        shared = tuple(sorted(varying_axes(gradient) - varying_axes(like)))
        return (lax.psum(gradient, shared) if shared else gradient).astype(like.dtype)

    return jax.tree.map(finish, gradients, perturbed)


def _sweep(job: Job, head: Head, targets: Targets, steer: Pullback | Seed | None) -> Any:
    """`chunked_head.plain_sweep` by the chosen implementation, under any transform."""
    labels = own_columns(targets.labels, len(head.weight), job.settings.vocab_axis_name)

    def launch(head: Head, labels: Array, table: Array | None, steer: Any) -> Any:
        def with_row_axes(x: Array) -> Array:
            return jnp.expand_dims(x, range(labels.ndim))

        shared = jax.tree.map(with_row_axes, (head.weight, head.bias, table))
        (summary, d_hidden), sums = by_rows(
            functools.partial(_sweep_each, job, labels.ndim),
            (head.hidden, *shared, labels, steer),
            labels.ndim,
            interpret=job.settings.implementation == "interpret",
            sums=True,
        )
        return summary, Head(d_hidden, *sums)

    sweep: Callable[..., Any] = functools.partial(_sweep_flat, chunked_head.plain_sweep, job)
    if job.settings.implementation != "reference" and labels.size:
        sweep = differentiable_as(sweep, launch)
    operands = head, labels, targets.class_weights, steer
    summary, gradients = sweep(*vary_alike(operands))
    return summary and loss_rows.blank_dropped(summary, labels), gradients


def _sweep_flat(
    sweep: Callable[..., Any], job: Job, head: Head, labels: Array, table: Any, steer: Any
) -> tuple[Summary | None, Head]:
    """Calls `sweep` with the rows along one axis."""
    rows = labels.shape
    hidden, labels, steer = jax.tree.map(
        lambda x: x.reshape(labels.size, *x.shape[len(rows) :]), (head.hidden, labels, steer)
    )
    table = None if table is None else table[None]
    summary, gradients = sweep(job, head._replace(hidden=hidden), labels, table, steer)
    summary, d_hidden = jax.tree.map(
        lambda x: x.reshape(rows + x.shape[1:]), (summary, gradients.hidden)
    )
    return summary, gradients._replace(hidden=d_hidden)


def _sweep_each(job: Job, rank: int, *operands: Any) -> Any:
    """Sweeps one after another the problems that `vmap` has stacked in front of the `rank` axes."""
    hidden, *shared, labels, steer = operands
    if labels.ndim > rank:

        def one(i: Array) -> Any:  # The index is clamped, which broadcasts an axis of size 1.
            picked = jax.tree.map(
                lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), operands
            )
            return _sweep_each(job, rank, *picked)

        sizes = [x.shape[:1] for x in jax.tree.leaves(operands)]
        return lax.map(one, jnp.arange(*jnp.broadcast_shapes(*sizes)))
    weight, bias, table = jax.tree.map(lambda x: x.reshape(x.shape[rank:]), shared)
    head = Head(hidden, weight, bias)
    summary, gradients = _sweep_flat(chunked_head.sweep, job, head, labels, table, steer)
    return (summary, gradients.hidden), gradients[1:]
