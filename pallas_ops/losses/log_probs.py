"""Log-probabilities of labels, and any objective of them, with or without the logits."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike, DTypeLike

from ..core.dispatch import Implementation
from ..core.operands import as_array
from ..core.partition import PyTree, vary_over, varying_axes
from . import checks
from .arguments import Model, read_arguments, read_head, read_labels, read_model, with_tolerance
from .batch import Batch
from .head.matmuls import Head
from .lazy.logits import LazyLogits
from .objectives.softmax import Softmax
from .objectives.tokens import LogProbs, Token, TokenLoss
from .reduction import compute
from .row_ops import Loss, Source


# fmt: off
@overload
def log_probs(
    logits: ArrayLike | LazyLogits, labels: ArrayLike, *, mask: ArrayLike | None = ...,
    ignore_index: int | None = ..., temperature: ArrayLike = ..., softcap: float | None = ...,
    return_entropy: Literal[False] = ..., grad_tolerance: float | None = ...,
    vocab_axis_name: Hashable | None = ..., implementation: Implementation | None = ...,
) -> Array: ...
@overload
def log_probs(
    logits: ArrayLike | LazyLogits, labels: ArrayLike, *, mask: ArrayLike | None = ...,
    ignore_index: int | None = ..., temperature: ArrayLike = ..., softcap: float | None = ...,
    return_entropy: Literal[True], grad_tolerance: float | None = ...,
    vocab_axis_name: Hashable | None = ..., implementation: Implementation | None = ...,
) -> tuple[Array, Array]: ...
# fmt: on
def log_probs(
    logits: ArrayLike | LazyLogits,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    grad_tolerance: float | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, Array]:
    """Each row's `log_softmax(z)[label]`, for `z = softcap·tanh(logits / softcap) / temperature`.

    A dropped row gives 0 and has no gradient. A class whose logit is `-inf` is absent. The
    arguments that are not listed are those of `cross_entropy`.

    Args:
        logits: `[..., V]`, of a float type. `LazyLogits` make this `linear_log_probs`.
        labels: `[...]`, or `[..., K]` for K log-probabilities a row.
        ignore_index: This label gives 0, and a row that has no other is dropped.
        return_entropy: Also return each row's entropy, which is differentiable too.

    Returns:
        An array like `labels` in float32 (float64 for float64 logits), or `(log_probs, entropy)`.

    Examples:
        >>> round(float(log_probs(jnp.zeros(4), 2)), 4)
        -1.3863
    """
    model = read_model(op := "log_probs", logits, softcap)
    source = with_tolerance(op, model.source, grad_tolerance)
    codes = read_labels(op, labels, source, allow_k=True)
    loss, batch = read_arguments(
        op,
        LogProbs(_softmax(model, entropy=bool(return_entropy))),
        source,
        codes,
        mask=mask,
        ignore_index=ignore_index,
        temperature=temperature,
        vocab_axis_name=vocab_axis_name,
        implementation=implementation,
    )
    return compute(loss, source, model.tempered(batch))[0]


# fmt: off
@overload
def linear_log_probs(
    hidden: ArrayLike, weight: ArrayLike, labels: ArrayLike, *, bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ..., ignore_index: int | None = ..., temperature: ArrayLike = ...,
    softcap: float | None = ..., return_entropy: Literal[False] = ...,
    compute_dtype: DTypeLike | None = ..., logits_dtype: DTypeLike | None = ...,
    precision: lax.PrecisionLike = ..., chunk_size: int | None = ...,
    grad_tolerance: float | None = ..., vocab_axis_name: Hashable | None = ...,
    implementation: Implementation | None = ...,
) -> Array: ...
@overload
def linear_log_probs(
    hidden: ArrayLike, weight: ArrayLike, labels: ArrayLike, *, bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ..., ignore_index: int | None = ..., temperature: ArrayLike = ...,
    softcap: float | None = ..., return_entropy: Literal[True],
    compute_dtype: DTypeLike | None = ..., logits_dtype: DTypeLike | None = ...,
    precision: lax.PrecisionLike = ..., chunk_size: int | None = ...,
    grad_tolerance: float | None = ..., vocab_axis_name: Hashable | None = ...,
    implementation: Implementation | None = ...,
) -> tuple[Array, Array]: ...
# fmt: on
def linear_log_probs(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
    grad_tolerance: float | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, Array]:
    """`log_probs(hidden @ weight.T + bias, labels, ...)`, without holding the logits.

    Dropped rows cost no matmul. The backward pass computes the logits again, so both gradients
    take four matmuls; `linear_token_loss` takes three. The arguments that are not listed are those
    of `log_probs` and `linear_cross_entropy`.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`: an embedding table as it is, or a Flax kernel as `kernel.T`.
        labels: `[...]`, or `[..., K]` for K log-probabilities a row.
        logits_dtype: What the logits are held in; by default at least float32, because bfloat16
            can put a log-probability off by 0.2.

    Returns:
        An array like `labels` in float32 (float64 for float64 logits), or `(log_probs, entropy)`.

    Examples:
        >>> round(float(linear_log_probs(jnp.zeros(8), jnp.ones((4, 8)), 2)), 4)
        -1.3863
    """
    op, head = "linear_log_probs", Head(hidden, weight, bias)
    source = read_head(op, head, compute_dtype, logits_dtype, precision, chunk_size)
    source = with_tolerance(op, source, grad_tolerance)
    codes = read_labels(op, labels, source, allow_k=True)
    objective = LogProbs(Softmax(softcap=checks.softcap(op, softcap), entropy=bool(return_entropy)))
    loss, batch = read_arguments(
        op,
        objective,
        source,
        codes,
        mask=mask,
        ignore_index=ignore_index,
        temperature=temperature,
        vocab_axis_name=vocab_axis_name,
        implementation=implementation,
    )
    return compute(loss, source, batch)[0]


def token_loss(
    objective: Callable[..., PyTree],
    logits: ArrayLike | LazyLogits,
    labels: ArrayLike,
    *extras: PyTree,
    mask: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    has_aux: bool = False,
    grad_tolerance: float | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> PyTree:
    """The sum of `objective(token, *extras)` over the kept rows.

    The arguments that are not listed are those of `linear_token_loss`.

    Args:
        objective: A function of one row: its `Token`, and its entry of each extra.
        logits: `[..., V]`, of a float type. `LazyLogits` make this `linear_token_loss`.
        labels: `[...]`, or `[..., K]` for K log-probabilities a row.
        *extras: Arrays, or pytrees of them, that have an entry a row or are scalars.

    Returns:
        The sum, or with `has_aux` that and the `aux` of every row, which is 0 in a dropped one.

    Examples:
        >>> logits = LazyLogits(jnp.zeros((2, 8)), jnp.ones((4, 8)))
        >>> reinforce = lambda token, advantage: -advantage * token.log_prob
        >>> round(float(token_loss(reinforce, logits, [0, 3], jnp.array([1.0, 2.0]))), 4)
        4.1589
    """
    model = read_model(op := "token_loss", logits, softcap)
    source = with_tolerance(op, model.source, grad_tolerance)
    codes, softmax = read_labels(op, labels, source, allow_k=True), _softmax(model)
    loss, batch = read_arguments(
        op,
        LogProbs(softmax),
        source,
        codes,
        mask=mask,
        ignore_index=ignore_index,
        temperature=temperature,
        reduction="sum",
        vocab_axis_name=vocab_axis_name,
        implementation=implementation,
    )
    batch = model.tempered(batch)
    return _sum_objective(objective, extras, has_aux, softmax, loss, source, batch)


def linear_token_loss(
    objective: Callable[..., PyTree],
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *extras: PyTree,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    has_aux: bool = False,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
    grad_tolerance: float | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> PyTree:
    """The sum of `objective(token, *extras)` over the kept rows, without holding the logits.

    The gradients are computed along with it, in three matmuls. The arguments that are not listed
    are those of `linear_log_probs`.

    Args:
        objective: A function of one row: its `Token`, and its entry of each extra. It returns a
            scalar, and may close over traced values, which get their gradients.
        hidden: `[..., H]`.
        weight: `[V, H]`: an embedding table as it is, or a Flax kernel as `kernel.T`.
        labels: `[...]`, or `[..., K]` for K log-probabilities a row.
        *extras: Arrays, or pytrees of them, that have an entry a row or are scalars.
        has_aux: Whether `objective` returns `(loss, aux)`. Differentiating `aux` takes three more
            matmuls.

    Returns:
        The sum, or with `has_aux` that and the `aux` of every row, which is 0 in a dropped one.

    Examples:
        >>> hidden, weight, advantages = jnp.zeros((2, 8)), jnp.ones((4, 8)), jnp.array([1.0, 2.0])
        >>> reinforce = lambda token, advantage: -advantage * token.log_prob
        >>> round(float(linear_token_loss(reinforce, hidden, weight, [0, 3], advantages)), 4)
        4.1589
    """
    op, head = "linear_token_loss", Head(hidden, weight, bias)
    source = read_head(op, head, compute_dtype, logits_dtype, precision, chunk_size)
    source = with_tolerance(op, source, grad_tolerance)
    codes = read_labels(op, labels, source, allow_k=True)
    softmax = Softmax(softcap=checks.softcap(op, softcap))
    loss, batch = read_arguments(
        op,
        LogProbs(softmax),
        source,
        codes,
        mask=mask,
        ignore_index=ignore_index,
        temperature=temperature,
        reduction="sum",
        vocab_axis_name=vocab_axis_name,
        implementation=implementation,
    )
    return _sum_objective(objective, extras, has_aux, softmax, loss, source, batch)


def _softmax(model: Model, entropy: bool = False) -> Softmax:
    return Softmax(logit_scale=model.logit_scale, softcap=model.softcap, entropy=entropy)


def _sum_objective(
    objective: Callable[..., PyTree],
    extras: Sequence[PyTree],
    has_aux: bool,
    softmax: Softmax,
    loss: Loss,
    source: Source,
    batch: Batch,
) -> PyTree:
    op, rows = loss.backend.op, source.array.shape[:-1]
    if not callable(objective):
        raise TypeError(f"{op}: objective must be a function, but is {objective!r:.60}.")
    batch = batch._replace(extras=tuple(_read_extra(op, *x, rows) for x in enumerate(extras)))
    traced, shared = _trace(op, objective, has_aux, softmax, source, batch)
    total, aux = compute(loss._replace(objective=traced), source, batch._replace(shared=shared))
    return (total, aux) if has_aux else total


def _read_extra(op: str, position: int, extra: PyTree, rows: checks.Shape) -> PyTree:
    """Broadcasts each array to the rows. Further axes are the row's own."""

    def read(leaf: ArrayLike) -> Array:
        array = jnp.asarray(as_array(op, f"extras[{position}]", leaf))
        checks.broadcasts(op, f"extras[{position}]", array.shape[: len(rows)], rows)
        return jnp.broadcast_to(array, rows + array.shape[len(rows) :])

    def is_array(x: object) -> bool:
        return isinstance(x, list) and not any(hasattr(y, "shape") for y in jax.tree.leaves(x))

    return jax.tree.map(read, extra, is_leaf=is_array)


def _trace(
    op: str,
    objective: Callable[..., PyTree],
    has_aux: bool,
    softmax: Softmax,
    source: Source,
    batch: Batch,
) -> tuple[TokenLoss, list[Array]]:
    """`objective` on one row, and the values that it closes over.

    They must be operands to get gradients, and to reach the devices' loops.
    """
    rank, number = source.array.ndim - 1, jax.ShapeDtypeStruct((), source.dtype)
    token = Token._make((number.update(shape=batch.labels.shape[rank:]), number, number))
    extras = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), batch.extras)
    # The jaxpr runs both outside and inside the mesh, so it is traced with none, if it can be.
    mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh if mesh.manual_axes else AbstractMesh((), ())):
        arguments = token, *extras
        if axes := varying_axes((source, batch)):
            arguments = vary_over(axes, jax.tree.map(jnp.zeros_like, arguments))
        closed, results = jax.make_jaxpr(objective, return_shape=True)(*arguments)

    if has_aux and not (isinstance(results, tuple | list) and len(results) == 2):
        raise TypeError(f"{op}: with has_aux, objective must return (loss, aux), not {results}.")
    value, aux = results if has_aux else (results, None)
    if getattr(value, "shape", None) != () or jnp.iscomplexobj(value):
        raise TypeError(
            f"{op}: objective must return one real scalar for one row, but returns {value}. Pass "
            "arrays that have an entry a row as extras, and has_aux=True for further results."
        )
    jaxpr, tree = closed.jaxpr, jax.tree.structure((value, aux))

    def function(shared: Sequence[Array], *row: PyTree) -> tuple[Array, PyTree]:
        return jax.tree.unflatten(tree, jax.core.eval_jaxpr(jaxpr, shared, *jax.tree.leaves(row)))

    entropy, used = jaxpr.invars[1], [*jaxpr.outvars, *(x for e in jaxpr.eqns for x in e.invars)]
    softmax = dataclasses.replace(softmax, entropy=any(x is entropy for x in used))
    return TokenLoss(softmax, function), list(closed.consts)
