"""Log-probabilities of labels, and any objective of them, with or without the logits."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike, DTypeLike

from ..core.dispatch import Implementation, always_jit, resolve
from ..core.operands import INTEGERS, as_array, compute_type
from ..core.partition import vary_over, varying_axes
from . import arguments as options
from . import autodiff
from .head.loops import Head
from .head_options import read_chunk_size, read_head
from .objectives.interface import Targets
from .objectives.softmax import DROPPED, ELSEWHERE, Softmax
from .objectives.softmax_objective import fill_dropped
from .objectives.tokens import LogProbs, Token, TokenInputs, TokenLoss
from .row_ops import Heads, Logits, Loss

IGNORE_INDEX = -100


def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Each row's `log_softmax(z)[label]`, for `z = softcap·tanh(logits / softcap) / temperature`.

    A row whose `mask` is false, or whose label is -100, gives 0 and has no gradient. A class whose
    logit is `-inf` is absent.

    Args:
        logits: `[..., V]`, of a float type.
        labels: `[...]`, or `[..., K]` for K log-probabilities a row.
        mask: `[...]`. Rows are kept where it is nonzero.
        temperature: A scalar, or `[...]`. It may be traced, and has a gradient.
        return_entropy: Also return each row's entropy, which is differentiable too.
        vocab_axis_name, implementation: As in `cross_entropy`.

    Returns:
        An array like `labels` in float32 (float64 for float64 logits), or `(log_probs, entropy)`.

    Example:
        >>> round(float(log_probs(jnp.zeros(4), 2)), 4)
        -1.3863
    """
    op = "log_probs"
    array = options.float_operand(op, "logits", logits, "classes")
    call = _Call(op, Logits(), array, ("logits", array), array.shape[-1], compute_type(array.dtype))
    settings = softcap, return_entropy, vocab_axis_name, implementation
    return _evaluate(*call.read(labels, mask, temperature, *settings))[0]


def linear_log_probs(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """`log_probs(hidden @ weight.T + bias, labels, ...)`, without holding the logits.

    Dropped rows cost no product. The backward pass computes the logits again, so both gradients
    take four products; `linear_token_loss` takes three.

    The head's arguments are those of `linear_cross_entropy`, except that the logits are held in
    float32 by default: bfloat16 can put a log-probability off by 0.2.
    """
    head = hidden, weight, bias, compute_dtype, logits_dtype, precision
    call = _Call.of_head("linear_log_probs", head, chunk_size)
    settings = softcap, return_entropy, vocab_axis_name, implementation
    return _evaluate(*call.read(labels, mask, temperature, *settings))[0]


def linear_token_loss(
    objective: Callable[..., Any],
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *extras: Any,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    has_aux: bool = False,
    compute_dtype: DTypeLike | None = None,
    logits_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    chunk_size: int | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """The sum of `objective(token, *extras)` over the kept rows, without holding the logits.

    The gradients are computed along with it, in three products.

    Args:
        objective: A function of one row: its `Token`, and its entry of each extra. It returns a
            scalar, and may close over traced values, which get their gradients.
        extras: Arrays, or pytrees of them, that have an entry a row or are scalars.
        has_aux: Whether `objective` returns `(loss, aux)`. This function then does too, with the
            `aux` of every row, which is 0 in a dropped one. Differentiating it takes three more
            products.

    The other arguments are those of `linear_log_probs`.

    Example:
        >>> hidden, weight, advantages = jnp.zeros((2, 8)), jnp.ones((4, 8)), jnp.array([1.0, 2.0])
        >>> reinforce = lambda token, advantage: -advantage * token.log_prob
        >>> round(float(linear_token_loss(reinforce, hidden, weight, [0, 3], advantages)), 4)
        4.1589
    """
    op = "linear_token_loss"
    if not callable(objective):
        raise TypeError(f"{op}: objective must be a function, but is {objective!r:.60}.")
    head = hidden, weight, bias, compute_dtype, logits_dtype, precision
    call = _Call.of_head(op, head, chunk_size)
    settings = softcap, True, vocab_axis_name, implementation
    loss, source, inputs, batch = call.read(labels, mask, temperature, *settings)
    rows = inputs.hidden.shape[:-1]
    batch = batch._replace(extras=tuple(_read_extra(op, *x, rows) for x in enumerate(extras)))
    traced, shared = _trace(objective, has_aux, loss, inputs, batch, call.dtype)
    total, aux = _evaluate(
        loss._replace(objective=traced), source, inputs, batch._replace(shared=shared)
    )
    return (total, aux) if has_aux else total


class _Batch(NamedTuple):
    labels: Array  # As in `Targets`, with or without an axis of K.
    temperature: Array | None
    extras: Any = ()
    shared: Any = None


class _Call(NamedTuple):
    """Where a call's logits come from."""

    op: str
    source: Logits | Heads
    inputs: Any
    by_row: tuple[str, Array]  # The operand that has the rows, and its name.
    vocab: int
    dtype: Any

    @classmethod
    def of_head(cls, op: str, arguments: tuple[Any, ...], chunk_size: int | None) -> "_Call":
        head, products = read_head(op, *arguments, wide_logits=True)
        source = Heads((products,), read_chunk_size(op, chunk_size))
        vocab, dtype = head.weight.shape[products.class_axis], compute_type(products.logits_dtype)
        return cls(op, source, head, ("hidden", head.hidden), vocab, dtype)

    def read(
        self,
        labels: ArrayLike,
        mask: ArrayLike | None,
        temperature: ArrayLike,
        softcap: float | None,
        entropy: bool,
        vocab_axis_name: Hashable | None,
        implementation: Implementation | None,
    ) -> tuple[Loss, Any, Any, _Batch]:
        op, (name, operand) = self.op, self.by_row
        rows, axis_name = operand.shape[:-1], options.read_axis_name(op, vocab_axis_name)
        codes = options.on_host(as_array(op, "labels", labels, INTEGERS))
        if not (one_label := codes.shape == rows) and codes.shape[:-1] != rows:
            raise ValueError(
                f"{op}: labels has shape {codes.shape}, but {name} {operand.shape} needs {rows}, "
                "or that and an axis of K labels."
            )
        kept = options.not_ignored(op, codes, IGNORE_INDEX)
        unmasked = options.read_mask(op, mask, rows)
        kept = kept & (unmasked if one_label else unmasked[..., None])
        vocab = options.whole_vocabulary(op, self.vocab, axis_name)
        kept_rows = kept if one_label else kept.any(axis=-1)
        batch = _Batch(
            options.read_columns(op, codes, kept, vocab),
            options.read_temperature(op, temperature, rows, self.dtype, kept_rows),
        )
        softmax = Softmax(softcap=options.read_softcap(op, softcap), entropy=bool(entropy))
        loss = Loss(LogProbs(softmax, one_label), resolve(op, implementation), axis_name)
        return loss, self.source, self.inputs, batch


def _read_extra(op: str, position: int, extra: Any, rows: tuple[int, ...]) -> Any:
    """Broadcasts each array to the rows. Further axes are the row's own."""

    def read(leaf: Any) -> Array:
        array = jnp.asarray(as_array(op, f"extras[{position}]", leaf))
        leading = array.shape[: len(rows)]
        options.check_broadcasts(op, f"extras[{position}]", leading, rows)
        return jnp.broadcast_to(array, rows + array.shape[len(rows) :])

    def is_array(x: Any) -> bool:
        return isinstance(x, list) and not any(hasattr(y, "shape") for y in jax.tree.leaves(x))

    return jax.tree.map(read, extra, is_leaf=is_array)


def _trace(
    objective: Callable[..., Any], has_aux: bool, loss: Loss, head: Head, batch: _Batch, dtype: Any
) -> tuple[TokenLoss, list[Array]]:
    """`objective` on one row, as a jaxpr, and the values that it closes over.

    They must be operands to get gradients, and to reach the devices' loops.
    """
    op, rank = loss.backend.op, head.hidden.ndim - 1
    number = jax.ShapeDtypeStruct((), dtype)
    token = Token(jax.ShapeDtypeStruct(batch.labels.shape[rank:], dtype), number, number)  # type: ignore[arg-type]
    extras = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), batch.extras)
    # The jaxpr runs both outside and inside the mesh, so it is traced with none, if it can be.
    mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh if mesh.manual_axes else AbstractMesh((), ())):
        arguments = token, *extras
        if axes := varying_axes((head, batch)):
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
    jaxpr, base = closed.jaxpr, loss.objective
    assert isinstance(base, LogProbs)
    entropy, used = jaxpr.invars[1], [*jaxpr.outvars, *(x for e in jaxpr.eqns for x in e.invars)]
    softmax = dataclasses.replace(base.softmax, entropy=any(x is entropy for x in used))
    traced = TokenLoss(softmax, base.one_label, jaxpr, jax.tree.structure((value, aux)))
    return traced, list(closed.consts)


@functools.partial(always_jit, static_argnums=(0, 1))
def _evaluate(loss: Loss, source: Any, inputs: Any, batch: _Batch) -> tuple[Any, Any]:
    by_row = inputs.hidden if isinstance(inputs, Head) else inputs
    labels, temperature, extras = options.like_rows(by_row, batch[:3])
    several, inverse = None, None
    if labels.ndim == by_row.ndim:
        several = labels
        labels = jnp.where((several == DROPPED).all(axis=-1), jnp.int32(DROPPED), ELSEWHERE)
    if temperature is not None:
        inverse = options.inverse_temperature(fill_dropped(labels, temperature, 1))
    targets = Targets(labels, TokenInputs(inverse, several, extras), shared=batch.shared)
    summed = isinstance(loss.objective, TokenLoss)
    return autodiff.evaluate(loss, source, [inputs], targets, summed=summed)
