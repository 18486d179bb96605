"""Maps. One that is given to a model flows along edges as the sequence of its keys and values."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ...op import STRING, Array, TensorType, Value
from ...op.limits import require_table_fits
from ..common import require_positive
from ..tensor.casts import convert
from .base import MlOp, as_table, find

_CAST_TYPES: dict[str, np.dtype] = {
    "TO_FLOAT": np.dtype("float32"),
    "TO_INT64": np.dtype("int64"),
    "TO_STRING": STRING,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Maps(Sequence[Any]):
    """A sequence of dicts with the same `keys`, held as one array, which `jit` can return."""

    keys: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    #: `[len(self), len(keys)]`.
    values: Array

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Maps(self.keys, self.values[index])
        return dict(zip(self.keys, np.asarray(self.values)[index].tolist(), strict=True))

    def __iter__(self) -> Iterator[dict[Any, float]]:
        return (dict(zip(self.keys, row, strict=True)) for row in self.values.tolist())


class ZipMap(MlOp):
    """For each row of scores a dict from `labels` to them, as `Maps`."""

    labels: np.ndarray

    onnx_merges: ClassVar = {"labels": ("classlabels_int64s", "classlabels_strings")}

    def apply(self, x: Array) -> Maps:
        if x.ndim not in (1, 2) or x.shape[-1] != len(self.labels):
            raise ValueError(f"x must be [N, {len(self.labels)}]")
        return Maps(tuple(self.labels.tolist()), jnp.atleast_2d(x))

    def infer(self, x: TensorType) -> TensorType:
        return TensorType()


def _entries(x: Value) -> list[np.ndarray]:
    if not isinstance(x, list) or [np.ndim(part) for part in x] != [1, 1]:
        raise TypeError("needs a dict")
    return x


def _spread(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray, fill: Any) -> np.ndarray:
    """The value of each wanted key, or `fill`."""
    positions = find(keys, wanted) if len(keys) else np.full(len(wanted), -1)
    return np.append(values, np.array(fill, values.dtype))[positions]


class DictVectorizer(MlOp, host=True, differentiable=False):
    """A dict as a row, `[1, C]`, with a column for each key of `vocabulary`. Absent keys give 0."""

    vocabulary: np.ndarray

    onnx_merges: ClassVar = {"vocabulary": ("int64_vocabulary", "string_vocabulary")}

    def apply(self, x: Value) -> np.ndarray:
        keys, values = _entries(x)
        fill = "" if values.dtype == STRING else 0
        return _spread(keys, values, as_table(self.vocabulary), fill)[None]

    def infer(self, x: Any) -> TensorType:
        return TensorType((1, len(self.vocabulary)))


class CastMap(MlOp, host=True, differentiable=False):
    """A dict's values as a row, in the order of their integer keys.

    If `map_form` is `"SPARSE"`, each key is a position in a row of `max_map` zeros.
    """

    cast_to: Literal["TO_FLOAT", "TO_INT64", "TO_STRING"] = "TO_FLOAT"
    map_form: Literal["DENSE", "SPARSE"] = "DENSE"
    max_map: int = 1

    def validate(self) -> None:
        if self.map_form == "SPARSE":
            require_positive(max_map=self.max_map)
            require_table_fits(self.max_map)

    def apply(self, x: Value) -> np.ndarray:
        keys, values = _entries(x)
        if self.map_form == "SPARSE" and (keys < 0).any():
            raise ValueError(f"the key {keys.min()} is negative")
        wanted = np.sort(keys) if self.map_form == "DENSE" else np.arange(self.max_map)
        values = convert(values, _CAST_TYPES[self.cast_to])
        return _spread(keys, values, wanted, "0" if values.dtype == STRING else 0)[None]

    def infer(self, x: Any) -> TensorType:
        length = self.max_map if self.map_form == "SPARSE" else None
        return TensorType((1, length), _CAST_TYPES[self.cast_to])
