"""Preparing features: scaling, imputing and encoding."""

import math
from typing import ClassVar, Literal

import jax.numpy as jnp
import numpy as np

from ...op import STRING, Array, OnnxNode, Op, TensorType, Value
from ...op.values import narrow
from ..common import is_float, magnitude, widened
from ..spatial.base import root
from .base import MlOp, as_table, find


def _by_feature(name: str, values: tuple[float, ...] | np.ndarray, x: Array) -> Array:
    if len(values) != 1 and x.shape[-1:] != (len(values),):
        raise ValueError(f"{name} must have one value, or one for each feature; got {len(values)}")
    return jnp.asarray(narrow(np.asarray(values)), x.dtype)


class Scaler(MlOp):
    """`(x − offset) · scale` in float32, with one value or one for each feature."""

    offset: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)

    def apply(self, x: Array) -> Array:
        x = widened(x)
        y = (x - _by_feature("offset", self.offset, x)) * _by_feature("scale", self.scale, x)
        return y.astype(np.float32)


class Normalizer(MlOp):
    """Each row over its greatest element or its norm, unless that is 0, in float32."""

    norm: Literal["MAX", "L1", "L2"] = "MAX"

    def apply(self, x: Array) -> Array:
        x, power = widened(x), 1 + (self.norm == "L2")
        if self.norm == "MAX":
            divisor = x.max(-1, keepdims=True)
        else:
            divisor = root((magnitude(x) ** power).sum(-1, keepdims=True), power)
        return (x / jnp.where(divisor == 0, 1, divisor)).astype(np.float32)


class Imputer(MlOp):
    """Replaces `replaced`, which may be NaN, by `imputed`: one value or one for each feature."""

    imputed: np.ndarray
    replaced: int | float = 0

    onnx_merges: ClassVar = {"imputed": ("imputed_value_floats", "imputed_value_int64s")}

    @classmethod
    def from_onnx(cls, node: OnnxNode) -> Op:
        given = {x: node.attributes.pop(f"replaced_value_{x}", 0) for x in ("float", "int64")}
        has_floats = len(node.attributes.get("imputed_value_floats", ()))
        node.attributes["replaced"] = given["float" if has_floats else "int64"]
        return super().from_onnx(node)

    def apply(self, x: Array) -> Array:
        replaced = narrow(np.asarray(self.replaced)).item()
        is_missing = jnp.isnan(x) if math.isnan(replaced) else x == replaced
        return jnp.where(is_missing, _by_feature("imputed", self.imputed, x), x)


class FeatureVectorizer(MlOp):
    """Joins the inputs' features in float32, each cut or padded to its `inputdimensions`."""

    inputdimensions: tuple[int, ...]

    def apply(self, *inputs: Array) -> Array:
        if len(inputs) != len(self.inputdimensions):
            raise ValueError(f"needs {len(self.inputdimensions)} inputs")
        parts = []
        for x, size in zip(inputs, self.inputdimensions, strict=True):
            rows = jnp.atleast_2d(x).astype(np.float32)
            rows = rows.reshape(rows.shape[0], math.prod(rows.shape[1:]))[:, :size]
            parts.append(jnp.pad(rows, [(0, 0), (0, size - rows.shape[1])]))
        return jnp.concatenate(parts, axis=1)


class OneHotEncoder(MlOp, differentiable=False):
    """A new last axis with a float32 1 at the element's place in `categories`.

    An unknown element gives zeros. Without `zeros` an unknown string is an error, and an unknown
    number, which may be traced, gives NaN.
    """

    categories: np.ndarray
    zeros: bool = True

    onnx_merges: ClassVar = {"categories": ("cats_int64s", "cats_strings")}

    @property
    def runs_on_host(self) -> bool:
        return as_table(self.categories).dtype == STRING

    def apply(self, x: Value) -> Value:
        # Not `astype(int)`, which would put NaN in category 0.
        positions = find(as_table(self.categories), jnp.trunc(x) if is_float(x) else x)
        if self.runs_on_host and not self.zeros and (positions < 0).any():
            raise ValueError(f"the category {x[positions < 0][0]!r} is unknown")
        xp = np if self.runs_on_host else jnp
        hot = (positions[..., None] == xp.arange(len(self.categories))).astype(np.float32)
        return hot if self.zeros else xp.where(positions[..., None] < 0, np.float32("nan"), hot)

    def infer(self, x: TensorType) -> TensorType:
        shape = None if x.shape is None else (*x.shape, len(self.categories))
        return TensorType(shape, np.dtype(np.float32))


class CategoryMapper(MlOp, host=True, differentiable=False):
    """Strings to the integers at the same places, or integers to strings."""

    cats_strings: tuple[str, ...]
    cats_int64s: tuple[int, ...]
    default_string: str = "_Unused"
    default_int64: int = -1

    def validate(self) -> None:
        if len(self.cats_strings) != len(self.cats_int64s):
            raise ValueError("cats_strings and cats_int64s must be equally long.")

    def apply(self, x: np.ndarray) -> np.ndarray:
        strings = np.array([*self.cats_strings, self.default_string], STRING)
        integers = np.array([*self.cats_int64s, self.default_int64], np.int64)
        keys, values = (strings, integers) if x.dtype == STRING else (integers, strings)
        return np.asarray(values[find(keys[:-1], x)], values.dtype)

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype is None:
            return TensorType(x.shape)
        return TensorType(x.shape, np.dtype(np.int64) if x.dtype == STRING else STRING)
