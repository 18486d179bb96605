"""`LazyLogits`: a `Formula` that looks like the array it stands for, as far as that is free."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NoReturn, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ...core.operands import as_array, common_type, compute_type
from .. import checks
from ..checks import Shape, Values
from ..head.matmuls import Head, Layout, is_quantised
from .formula import Formula, Options

OP = "LazyLogits"
_ADVICE = (
    "Pass it to cross_entropy, log_probs, token_loss or distillation_loss, or compute the logits "
    "that you need, as in logits[:, -1].to_array()."
)


@jax.tree_util.register_pytree_with_keys_class
class LazyLogits:
    """Logits that are not computed. The losses take them, and then run as their `linear_` forms do.

        z      = scale · (hidden @ (weight · weight_scale).T + Σ x @ b.T + bias)
        logits = z, or softcap · tanh(z / softcap)

    `lazy_logits` makes these from a model. They are a pytree, have `shape` and `dtype`, and take
    indexing and `reshape` of the rows, a slice of the classes, `astype`, and `*` or `/` by a
    scalar. `to_array` computes them. Any other use is an error.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`, or `[H, V]`, as it is stored. It may have 8 bits or fewer.
        layout: "vh" for an embedding table, or "hv" for a Flax kernel.
        bias: `[V]`.
        scale: A scalar. It may be traced, and then has a gradient.
        softcap: A constant.
        low_rank: Pairs `(x, b)` of `[..., r]` and `[V, r]`, or `[r, V]` with "hv". For LoRA, `x` is
            `hidden` times the first factor and `alpha / r`, and `b` is the second factor.
        weight_scale: The scales of a quantised weight: a scalar, `[V]`, or a matrix in the weight's
            layout with an entry for each of its equal blocks. Blocks cost a dequantised copy.
        compute_dtype: As in `linear_cross_entropy`, like the three that follow.
        logits_dtype: What a chunk of the logits is held in.
        precision: That of the matmuls.
        chunk_size: Rows in a chunk.

    Examples:
        >>> from pallas_ops import cross_entropy
        >>> logits = LazyLogits(jnp.ones((2, 5, 8)), jnp.zeros((8, 4)), layout="hv")[:, :-1] / 0.7
        >>> logits.shape
        (2, 4, 4)
        >>> round(float(cross_entropy(logits, jnp.zeros((2, 4), int))), 4)
        1.3863
    """

    __slots__ = ("_formula",)
    __array_ufunc__ = None  # NumPy's operators then leave `scalar * logits` to `__rmul__`.

    def __init__(
        self,
        hidden: ArrayLike,
        weight: ArrayLike,
        *,
        layout: Layout = "vh",
        bias: ArrayLike | None = None,
        scale: ArrayLike = 1.0,
        softcap: float | None = None,
        low_rank: Sequence[tuple[ArrayLike, ArrayLike]] = (),
        weight_scale: ArrayLike | None = None,
        compute_dtype: DTypeLike | None = None,
        logits_dtype: DTypeLike | None = None,
        precision: lax.PrecisionLike = None,
        chunk_size: int | None = None,
    ) -> None:
        if layout not in get_args(Layout):
            raise ValueError(f'{OP}: layout is {layout!r}, but must be "vh" or "hv".')
        hidden = checks.floats(OP, "hidden", hidden, "features")
        options = Options(hidden.dtype)
        options = _read_options(options, compute_dtype, logits_dtype, precision, chunk_size)
        head = Head(hidden, _read_weight(weight, hidden, layout))
        dtype = options.compute_dtype if options.logits_dtype is None else options.logits_dtype
        formula = Formula(head, layout, dtype, options)
        if weight_scale is not None:
            formula = _with_weight_scale(formula, weight_scale)
        for position, term in enumerate(low_rank):
            formula = formula.plus_low_rank(*_read_low_rank(position, term, formula))
        if bias is not None:
            bias = checks.floats(OP, "bias", bias)
            _require_shape("bias", bias, (formula.vocab,))
            formula = formula.plus_bias(bias)
        formula = formula.times(_read_scalar("scale", scale))
        self._formula = dataclasses.replace(formula, softcap=checks.softcap(OP, softcap))

    @property
    def shape(self) -> Shape:
        formula = formula_of(self)
        return (*formula.rows, formula.vocab)

    @property
    def dtype(self) -> np.dtype:
        return self._formula.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def to_array(self) -> Array:
        """Computes the logits, all at once."""
        return formula_of(self).to_array()

    def astype(self, dtype: DTypeLike) -> "LazyLogits":
        """Changes `dtype`. The losses don't round to it: see `logits_dtype`."""
        return wrap(self._formula.astype(checks.float_dtype(OP, "dtype", dtype, self.dtype)))

    def with_options(
        self,
        *,
        compute_dtype: DTypeLike | None = None,
        logits_dtype: DTypeLike | None = None,
        precision: lax.PrecisionLike = None,
        chunk_size: int | None = None,
    ) -> "LazyLogits":
        """The same logits, with the options of `linear_cross_entropy` that are given."""
        given = compute_dtype, logits_dtype, precision, chunk_size
        options = _read_options(self._formula.options, *given)
        return wrap(dataclasses.replace(self._formula, options=options))

    def reshape(self, *shape: int | Sequence[int]) -> "LazyLogits":
        """Reshapes the rows. The classes must stay the last axis."""
        like = jax.ShapeDtypeStruct(self.shape, self.dtype)
        new = jax.eval_shape(lambda x: x.reshape(*shape), like).shape
        if new[-1:] != self.shape[-1:]:
            raise ValueError(
                f"{OP}: can't reshape {self.shape} to {new}: the classes must stay the last axis."
            )
        return wrap(self._formula.reshape_rows(new[:-1]))

    def __getitem__(self, index: object) -> "LazyLogits":
        rows, classes = _split_index(index, self.ndim)
        return wrap(
            self._formula.map_rows(lambda x: x[(*rows, slice(None))]).slice_classes(classes)
        )

    def __mul__(self, factor: ArrayLike) -> "LazyLogits":
        return self._times(_read_scalar("a factor", factor), factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "LazyLogits":
        return self._times(reciprocal(_read_scalar("a divisor", divisor)), divisor)

    def _times(self, factor: Values, given: ArrayLike) -> "LazyLogits":
        return wrap(formula_of(self).times(factor).astype(common_type(self.dtype, given)))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        hidden, weight = (getattr(x, "shape", x) for x in self._formula.head[:2])
        return f"{OP}({self.dtype}, hidden={hidden}, weight={weight})"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self!r} is not an array, and doesn't take this operation. {_ADVICE}")

    __array__ = __bool__ = __iter__ = __neg__ = __abs__ = __pow__ = __rtruediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __matmul__ = __rmatmul__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{OP} has no attribute {name!r}. {_ADVICE}")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Formula]], None]:
        return [(jax.tree_util.GetAttrKey("formula"), self._formula)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Formula]) -> "LazyLogits":
        return wrap(*children)


def wrap(formula: Formula) -> LazyLogits:
    logits = object.__new__(LazyLogits)
    logits._formula = formula
    return logits


def formula_of(logits: LazyLogits) -> Formula:
    """Checks that no transform has treated the weight as if it had rows."""
    formula = logits._formula
    hidden, weight = formula.head.hidden.shape, formula.head.weight.shape
    if len(weight) != 2 or hidden[-1:] != (weight[formula.layout.index("h")],):
        raise ValueError(
            f"{OP}: weight has shape {weight}, which doesn't fit hidden {hidden}. vmap, scan and "
            "tree.map treat it like any other leaf. Write lazy_logits(jax.vmap(f)), or call the "
            "loss inside the mapped function."
        )
    return formula


def reciprocal(x: Values) -> Values:
    """In float32 or wider. A constant stays one."""
    if isinstance(x, Array):
        return 1 / x.astype(common_type(x, jnp.float32))
    with np.errstate(divide="ignore"):
        return np.asarray(1 / x.astype(np.float64))


def _read_options(
    options: Options,
    compute_dtype: DTypeLike | None,
    logits_dtype: DTypeLike | None,
    precision: lax.PrecisionLike,
    chunk_size: int | None,
) -> Options:
    """`options`, with those that are not None replaced."""
    computed = checks.float_dtype(OP, "compute_dtype", compute_dtype, options.compute_dtype)
    held = options.logits_dtype
    if logits_dtype is not None:
        held = checks.float_dtype(OP, "logits_dtype", logits_dtype, computed)
    precision = options.precision if precision is None else checks.precision(OP, precision)
    return Options(
        computed, held, precision, checks.chunk_size(OP, chunk_size) or options.chunk_size
    )


def _read_scalar(name: str, value: ArrayLike) -> Values:
    if isinstance(value, LazyLogits):
        value._refuse()
    if (array := as_array(OP, name, value)).shape:
        raise TypeError(
            f"{OP}: {name} must be a scalar, but has shape {array.shape}. For one a row, pass the "
            "loss a temperature."
        )
    return array


def _require_shape(name: str, array: Array, wanted: Shape) -> None:
    if array.shape != wanted:
        raise ValueError(f"{OP}: {name} has shape {array.shape}, but needs {wanted}.")


def _read_weight(value: ArrayLike, hidden: Array, layout: Layout) -> Array:
    is_narrow = isinstance(value, Array | np.ndarray) and is_quantised(value.dtype)
    weight = jnp.asarray(value) if is_narrow else checks.floats(OP, "weight", value)
    features = hidden.shape[-1]
    if weight.ndim != 2 or weight.shape[layout.index("h")] != features:
        wanted = f"(V, {features})" if layout == "vh" else f"({features}, V)"
        raise ValueError(
            f"{OP}: weight has shape {weight.shape}, but hidden {hidden.shape} needs {wanted} with "
            f'layout="{layout}". An embedding table is "vh", and a Flax kernel "hv".'
        )
    return weight


def _with_weight_scale(formula: Formula, value: ArrayLike) -> Formula:
    scale, weight = checks.floats(OP, "weight_scale", value), formula.head.weight
    by_class = tuple(formula.vocab if axis == "v" else 1 for axis in formula.layout)
    if scale.shape in ((), (1, 1), (formula.vocab,), by_class):
        return formula.times_each_class(jnp.broadcast_to(scale.ravel(), (formula.vocab,)))
    if scale.ndim != 2 or not scale.size or np.mod(weight.shape, scale.shape).any():
        raise ValueError(
            f"{OP}: weight_scale has shape {scale.shape}, but must be a scalar, have shape "
            f"({formula.vocab},), or have two sizes that divide the weight's, {weight.shape}."
        )
    # No matmul of XLA's applies scales along the features, so these cost a copy of the weight.
    wide = common_type(compute_type(formula.options.compute_dtype), scale)
    blocks = weight.astype(wide).reshape(len(scale), len(weight) // len(scale), scale.shape[1], -1)
    scaled = (blocks * scale.astype(wide)[:, None, :, None]).reshape(weight.shape)
    head = formula.head._replace(weight=scaled.astype(formula.options.compute_dtype))
    return dataclasses.replace(formula, head=head)


def _read_low_rank(position: int, term: object, formula: Formula) -> tuple[Array, Array]:
    name = f"low_rank[{position}]"
    if not isinstance(term, tuple | list) or len(term) != 2:
        raise TypeError(f"{OP}: {name} must be a pair (x, b). For one term, pass [(x, b)].")
    x = checks.floats(OP, f"{name}[0]", term[0], "rank")
    b = checks.floats(OP, f"{name}[1]", term[1])
    sizes = {"v": formula.vocab, "h": x.shape[-1]}
    _require_shape(f"{name}[0]", x, (*formula.rows, x.shape[-1]))
    _require_shape(f"{name}[1]", b, tuple(sizes[axis] for axis in formula.layout))
    return x, jnp.moveaxis(b, formula.layout.index("v"), 0)


def _split_index(index: object, rank: int) -> tuple[tuple[object, ...], slice]:
    """The entries of a NumPy index that take rows, and the slice that takes classes."""

    def axes_taken(entry: object) -> int:
        if entry is None or entry is ... or isinstance(entry, bool):
            return 0
        return np.ndim(entry) if getattr(entry, "dtype", None) == np.bool_ else 1  # type: ignore[arg-type]

    entries = index if isinstance(index, tuple) else (index,)
    if (left := rank - sum(map(axes_taken, entries))) < 0:
        raise IndexError(f"{OP}: there are too many indices for {rank} axes.")
    has_ellipsis = any(entry is ... for entry in entries)
    if left and not has_ellipsis:
        return (*entries, ...), slice(None)
    if left and entries[-1] is ...:
        return entries, slice(None)
    # An ellipsis at the end stands for no axis here.
    *rows, classes = entries[:-1] if entries[-1] is ... else entries
    if not isinstance(classes, slice):
        raise IndexError(
            f"{OP}: the classes must stay the last axis, so they take only a slice. {_ADVICE}"
        )
    return tuple(rows), classes
