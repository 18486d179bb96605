"""What the op classes of `ai.onnx.ml` share: lookups, labels and the transforms of scores."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...op import STRING, Array, OnnxNode, OnnxOp, Op, TensorType, Value, array_module, to_device
from ..common import widened

PostTransform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": jax.nn.softmax,
    "LOGISTIC": jax.nn.sigmoid,
    "SOFTMAX_ZERO": lambda scores: jax.nn.softmax(scores, where=scores != 0),
    "PROBIT": lambda scores: 2**0.5 * lax.erf_inv(2 * scores - 1),
}


class MlOp(OnnxOp, abstract=True):
    onnx_domain = "ai.onnx.ml"
    #: ONNX has one attribute for each type of value, where an op has one field.
    onnx_merges: ClassVar[Mapping[str, tuple[str, str]]] = {}

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        for field, names in cls.onnx_merges.items():
            given = [x for name in names if len(x := node.attributes.pop(name, ()))]
            if len(given) != 1:
                raise ValueError(f"exactly one of {' and '.join(names)} must be set")
            dtype = STRING if isinstance(given[0][0], str) else None
            node.attributes[field] = np.array(given[0], dtype)
        return super().from_onnx(node)


def as_table(values: np.ndarray) -> np.ndarray:
    return values.astype(STRING) if values.dtype.kind in "UT" else values


def find(keys: np.ndarray, x: Value) -> Value:
    """The position of each element of `x` in `keys`, or -1. The last of equal keys counts."""
    if (keys.dtype == STRING) != (x.dtype == STRING):
        raise TypeError(f"the keys are {keys.dtype}, but the input is {x.dtype}")
    if keys.dtype == STRING:
        positions = {key: position for position, key in enumerate(keys)}
        return np.vectorize(lambda text: positions.get(text, -1), [np.int64])(x)
    xp = array_module(x)
    if not keys.size:
        return xp.full(x.shape, -1)
    order = np.argsort(keys, kind="stable")
    ordered, order = (keys[order], order) if xp is np else to_device([keys[order], order])
    slots = xp.maximum(xp.searchsorted(ordered, x, side="right") - 1, 0)
    found = (ordered[slots] == x) | (xp.isnan(ordered[slots]) & xp.isnan(x))
    return xp.where(found, order[slots], -1)


def as_rows(x: Value, features: int | None = None) -> Array:
    """`[N, features]` in floats. A vector is one row."""
    if x.ndim not in (1, 2) or features not in (None, x.shape[-1]):
        raise ValueError(f"x must be [N, {features or 'features'}]")
    return jnp.atleast_2d(widened(to_device(x)))


def matrix(name: str, values: np.ndarray, rows: int) -> np.ndarray:
    if rows < 1 or not values.size or values.size % rows:
        raise ValueError(f"{name} has {values.size} numbers, which don't make {rows} rows.")
    return values.reshape(rows, -1)


def matmul(x: Value, weights: np.ndarray) -> Array:
    """`x @ weights.T` for rows `x`. Features are often unscaled, so TF32 would change results."""
    x = as_rows(x, weights.shape[1])
    return jnp.matmul(x, jnp.asarray(weights.T, x.dtype), precision="highest")


class Classifier(MlOp, abstract=True):
    """Gives each row's label, one of `labels`, and its float32 scores."""

    labels: np.ndarray

    onnx_merges: ClassVar = {"labels": ("classlabels_ints", "classlabels_strings")}

    @property
    def runs_on_host(self) -> bool:
        return as_table(self.labels).dtype == STRING

    def classify(self, x: Value) -> tuple[Array, Array]:
        """The position of each row's label, and its scores."""
        raise NotImplementedError

    def apply(self, x: Value) -> tuple[Value, Array]:
        chosen, scores = self.classify(x)
        labels = to_device(as_table(self.labels))
        return labels[np.asarray(chosen) if self.runs_on_host else chosen], scores.astype("float32")

    def infer(self, x: TensorType) -> Any:
        if not self.runs_on_host:
            return NotImplemented
        rows = (1,) if x.shape and len(x.shape) == 1 else x.shape[:1] if x.shape else (None,)
        return TensorType(rows, STRING), TensorType((*rows, None), np.dtype(np.float32))


def with_first_class(score: Array, transform: str, is_probability: bool) -> Array:
    """Both classes' scores, `[N, 2]`, from those of the second alone."""
    is_probability = transform == "PROBIT" or (is_probability and transform == "NONE")
    first = 1 - score if is_probability else -score
    return TRANSFORMS[transform](jnp.concatenate([first, score], axis=1))
