"""Sequences, which are Python lists of tensors, and optionals, which are a value or `None`.

Their structure is known at trace time, so positions are static and these ops cost nothing to run.
"""

import itertools
from typing import ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...op import Array, DType, MaybeStatic, OnnxOp, Static, Value, array_module, to_device
from ...op.limits import MAX_SEQUENCE_LENGTH, current_budget, require_at_most
from ...op.values import is_string


def _elements(sequence: Value) -> list[Value]:
    if not isinstance(sequence, list):
        raise TypeError("expected a sequence, got a tensor")
    return sequence


def require_tensors(elements: list[Value]) -> list[Value]:
    """`elements`, as a sequence. Nested ones could double in size at each node."""
    if any(isinstance(element, list) for element in elements):
        raise TypeError("an element of a sequence must be a tensor, got a sequence")
    return elements


def _require_length(length: int) -> None:
    require_at_most(MAX_SEQUENCE_LENGTH, length, "makes a sequence of {} tensors")


def _index(position: np.ndarray | int, sequence: Value, past_end: bool = False) -> int:
    index, length = np.asarray(position).item(), len(_elements(sequence))
    if not -length <= index < length + past_end:
        raise ValueError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


class SequenceEmpty(OnnxOp):
    """A sequence with no elements."""

    dtype: DType = "float32"

    differentiable = False

    def apply(self) -> list[Value]:
        return []


class SequenceConstruct(OnnxOp):
    """A sequence whose elements are the inputs."""

    def apply(self, *tensors: MaybeStatic) -> list[Value]:
        return require_tensors(list(tensors))


class SequenceLength(OnnxOp):
    """The number of elements in a sequence, as a static int64 scalar."""

    differentiable = False

    def apply(self, sequence: MaybeStatic) -> np.ndarray:
        return np.asarray(len(_elements(sequence)), np.int64)


class SequenceAt(OnnxOp):
    """A sequence's element at `position`, which counts from the end if negative."""

    def apply(self, sequence: MaybeStatic, position: Static) -> Value:
        return sequence[_index(position, sequence)]


class SequenceInsert(OnnxOp):
    """The sequence with `tensor` before `position`, or at the end."""

    def apply(
        self, sequence: MaybeStatic, tensor: MaybeStatic, position: Static | None = None
    ) -> list[Value]:
        index = _index(len(sequence) if position is None else position, sequence, past_end=True)
        _require_length(len(sequence) + 1)
        return [*sequence[:index], *require_tensors([tensor]), *sequence[index:]]


class SequenceErase(OnnxOp):
    """The sequence without the element at `position`, or without its last."""

    def apply(self, sequence: MaybeStatic, position: Static | None = None) -> list[Value]:
        index = _index(-1 if position is None else position, sequence)
        return [*sequence[:index], *sequence[index + 1 :]]


class SplitToSequence(OnnxOp):
    """Splits `x` into parts of the sizes `split`, or of the one size `split` and a remainder.

    Without `split` each part has size 1, and `keepdims=False` drops that axis.
    """

    axis: int = 0
    keepdims: bool = True

    def apply(self, x: Array, split: Static | None = None) -> list[Value]:
        axis = normalize_axis_index(self.axis, x.ndim)
        length = x.shape[axis]
        sizes = 1 if split is None else split.tolist()
        if not isinstance(sizes, list):
            if sizes < 1:
                raise ValueError(f"split must be positive, got {sizes}")
            _require_length(-(-length // sizes))
            sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
        if sum(sizes) != length or any(size < 0 for size in sizes):
            raise ValueError(f"split {sizes} does not divide the {length} elements of axis {axis}")
        _require_length(len(sizes))
        current_budget().spend_on_subgraphs(nodes=len(sizes))
        parts = [
            x[(slice(None),) * axis + (slice(*bounds),)]
            for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))
        ]
        return parts if self.keepdims or split is not None else [x.squeeze(axis) for x in parts]


class ConcatFromSequence(OnnxOp):
    """Joins the elements along `axis`, which with `new_axis` is a new one."""

    axis: int
    new_axis: bool = False

    def apply(self, sequence: MaybeStatic) -> Value:
        if not _elements(sequence):
            raise ValueError("the sequence is empty")
        size = sum(element.size for element in sequence)
        if is_string(sequence[0]):
            current_budget().spend_on_strings(elements=size)
        xp = array_module(*sequence, size=size)
        join = xp.stack if self.new_axis else xp.concatenate
        return join(sequence if xp is np else to_device(sequence), self.axis)


class Optional(OnnxOp):
    """An optional that holds the input, or an empty one."""

    onnx_renames: ClassVar = {"type": None}

    def apply(self, value: MaybeStatic | None = None) -> Value:
        return value


class OptionalHasElement(OnnxOp):
    """Whether the optional holds a value, as a static bool."""

    differentiable = False

    def apply(self, optional: MaybeStatic | None = None) -> np.ndarray:
        return np.asarray(optional is not None)


class OptionalGetElement(OnnxOp):
    """The value in an optional that isn't empty."""

    def apply(self, optional: MaybeStatic | None = None) -> Value:
        if optional is None:
            raise ValueError("the optional is empty")
        return optional
