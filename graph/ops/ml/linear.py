"""Linear models."""

import jax.numpy as jnp
import numpy as np

from ...op import Array, Value
from ..common import position_of
from .base import TRANSFORMS, Classifier, MlOp, PostTransform, matmul, matrix, with_first_class


def _affine(x: Value, weights: np.ndarray, intercepts: tuple[float, ...]) -> Array:
    y = matmul(x, weights)
    return y + jnp.asarray(intercepts or 0, y.dtype)


class LinearRegressor(MlOp):
    """`x @ coefficients.T + intercepts` in float32, with a row of coefficients for each target."""

    coefficients: np.ndarray
    intercepts: tuple[float, ...] = ()
    targets: int = 1
    post_transform: PostTransform = "NONE"

    def validate(self) -> None:
        matrix("coefficients", self.coefficients, self.targets)
        if len(self.intercepts) not in (0, self.targets):
            raise ValueError(f"intercepts must have {self.targets} values.")

    def apply(self, x: Array) -> Array:
        y = _affine(x, self.coefficients.reshape(self.targets, -1), self.intercepts)
        return TRANSFORMS[self.post_transform](y).astype(np.float32)


class LinearClassifier(Classifier):
    """The label whose row of `coefficients` scores highest. Two classes may share one row."""

    coefficients: np.ndarray
    intercepts: tuple[float, ...] = ()
    #: Says how the model was fitted. `post_transform` alone decides the scores.
    multi_class: int = 0
    post_transform: PostTransform = "NONE"

    def validate(self) -> None:
        if (rows := len(self._weights)) != len(self.labels) and (rows, len(self.labels)) != (1, 2):
            raise ValueError(f"{rows} intercepts don't fit {len(self.labels)} labels.")

    @property
    def _weights(self) -> np.ndarray:
        return matrix("coefficients", self.coefficients, len(self.intercepts) or len(self.labels))

    def classify(self, x: Value) -> tuple[Array, Array]:
        scores = _affine(x, self._weights, self.intercepts)
        if scores.shape[1] == len(self.labels):
            return position_of("max", scores, 1), TRANSFORMS[self.post_transform](scores)
        both = with_first_class(scores, self.post_transform, is_probability=True)
        return (scores[:, 0] > 0).astype(int), both
