"""Support vector machines, laid out as in LIBSVM."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...op import Array, Value
from ...op.limits import require_table_fits
from ..common import position_of
from .base import (
    TRANSFORMS,
    Classifier,
    MlOp,
    PostTransform,
    as_rows,
    matmul,
    matrix,
    with_first_class,
)

Kernel = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]


def _kernels(x: Value, vectors: np.ndarray, kernel: Kernel, parameters: tuple[float, ...]) -> Array:
    """The kernel of each row with each support vector."""
    x, (gamma, offset, degree) = as_rows(x, vectors.shape[1]), parameters
    if kernel == "RBF":
        return jnp.exp(-gamma * jnp.square(x[:, None] - jnp.asarray(vectors, x.dtype)).sum(-1))
    dots = matmul(x, vectors)
    if kernel == "POLY":
        return (gamma * dots + offset) ** (int(degree) if degree.is_integer() else degree)
    return jnp.tanh(gamma * dots + offset) if kernel == "SIGMOID" else dots


class SVMRegressor(MlOp):
    """`kernel(x, support_vectors) @ coefficients + rho`, or with `one_class` its sign.

    `kernel_params` are gamma, the offset and the degree. Without support vectors it is linear.
    """

    coefficients: np.ndarray
    rho: tuple[float]
    support_vectors: np.ndarray = ()  # type: ignore[assignment]
    n_supports: int = 0
    kernel_type: Kernel = "LINEAR"
    kernel_params: tuple[float, float, float] = (0.0, 0.0, 0.0)
    one_class: bool = False
    post_transform: PostTransform = "NONE"

    def apply(self, x: Array) -> Array:
        if self.n_supports:
            vectors = matrix("support_vectors", self.support_vectors, self.n_supports)
            x = _kernels(x, vectors, self.kernel_type, self.kernel_params)
        y = matmul(x, self.coefficients[None]) + self.rho[0]
        y = jnp.where(y > 0, 1, -1) if self.one_class else TRANSFORMS[self.post_transform](y)
        return y.astype(np.float32)


class SVMClassifier(Classifier):
    """A one-vs-one support vector classifier: the label that wins most pairwise decisions.

    The scores are the decision values, or with `prob_a` and `prob_b` the classes' probabilities.
    Without support vectors it is linear, with a row of `coefficients` for each class.
    """

    coefficients: np.ndarray
    rho: tuple[float, ...]
    support_vectors: np.ndarray = ()  # type: ignore[assignment]
    vectors_per_class: tuple[int, ...] = ()
    kernel_type: Kernel = "LINEAR"
    kernel_params: tuple[float, float, float] = (0.0, 0.0, 0.0)
    prob_a: tuple[float, ...] = ()
    prob_b: tuple[float, ...] = ()
    post_transform: PostTransform = "NONE"

    def validate(self) -> None:
        classes, vectors = len(self.labels), sum(self.vectors_per_class)
        if not vectors:
            matrix("coefficients", self.coefficients, classes)
            return
        pairs = classes * (classes - 1) // 2
        require_table_fits(pairs * vectors, stored=self.coefficients.size)
        for name, size in {
            "vectors_per_class": classes,
            "coefficients": (classes - 1) * vectors,
            "rho": pairs,
            "prob_a": pairs * bool(self.prob_b),
            "prob_b": pairs * bool(self.prob_a),
        }.items():
            if len(getattr(self, name)) != size:
                raise ValueError(f"{name} must have {size} values for {classes} classes.")

    def classify(self, x: Value) -> tuple[Array, Array]:
        classes, transform = len(self.labels), TRANSFORMS[self.post_transform]
        if not sum(self.vectors_per_class):
            scores = matmul(x, self.coefficients.reshape(classes, -1)) + self.rho[0]
            return position_of("max", scores, 1), transform(scores)
        first, second = np.triu_indices(classes, 1)
        owners = np.repeat(np.arange(classes), self.vectors_per_class)
        # A vector has a coefficient against each class but its own.
        rows = self.coefficients.reshape(classes - 1, -1)
        weights = rows[second - 1] * (owners == first[:, None])
        weights += rows[first] * (owners == second[:, None])
        vectors = matrix("support_vectors", self.support_vectors, len(owners))
        decisions = matmul(_kernels(x, vectors, self.kernel_type, self.kernel_params), weights)
        decisions += jnp.asarray(self.rho, decisions.dtype)
        votes = jax.nn.one_hot(jnp.where(decisions > 0, first, second), classes).sum(1)
        chosen = position_of("max", votes, 1)
        if self.prob_a:
            slope, shift = (jnp.asarray(v, decisions.dtype) for v in (self.prob_a, self.prob_b))
            wins = jnp.clip(jax.nn.sigmoid(-(slope * decisions + shift)), 1e-7, 1 - 1e-7)
            table = jnp.zeros((wins.shape[0], classes, classes), wins.dtype)
            table = table.at[:, first, second].set(wins).at[:, second, first].set(1 - wins)
            return chosen, transform(_pairwise_coupling(table))
        if classes == 2:
            return chosen, with_first_class(decisions, self.post_transform, is_probability=False)
        return chosen, transform(decisions)


def _pairwise_coupling(wins: Array) -> Array:
    """Class probabilities from `wins[n, i, j]`, the chance that class `i` beats class `j`.

    This is the second method of Wu, Lin and Weng (2004): it minimises `p·Q·p` a coordinate at a
    time. LIBSVM stops early, so to give its numbers this stops where it does.
    """
    classes = wins.shape[1]
    diagonal = jnp.square(wins).sum(1)
    q = diagonal[:, None] * jnp.eye(classes, dtype=wins.dtype) - wins * wins.mT

    def residual(p: Array) -> Array:
        slopes = (q * p[:, None]).sum(2)
        return (p * slopes).sum(1, keepdims=True) - slopes

    def improve(i: Array, p: Array) -> Array:
        step = residual(p)[:, i] / diagonal[:, i]
        return p.at[:, i].add(step) / (1 + step[:, None])

    def iterate(_: Array, p: Array) -> Array:
        unconverged = abs(residual(p)).max(1, keepdims=True) >= 0.005 / classes
        return lax.cond(
            unconverged.any(),
            lambda: jnp.where(unconverged, lax.fori_loop(0, classes, improve, p), p),
            lambda: p,
        )

    return lax.fori_loop(0, 100, iterate, jnp.full_like(diagonal, 1 / classes))
