"""Checking what a model is given: its inputs and its weights."""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..op import Weight
from ..op.sources import Input
from ..op.values import STRING, Value, canonical, is_float, is_string, narrow


def ordered_inputs(names: Sequence[str], given: Sequence[Value]) -> list[Value]:
    """The inputs by position, from a list of them or from one dict."""
    if len(given) == 1 and isinstance(by_name := given[0], Mapping):
        problems = [f"{name!r} is missing" for name in names if name not in by_name]
        problems += [f"{name!r} is not an input" for name in by_name if name not in names]
        if problems:
            raise ValueError(f"The model takes the inputs {list(names)}: {'; '.join(problems)}.")
        return [by_name[name] for name in names]
    if len(given) != len(names):
        raise TypeError(f"The model takes the inputs {list(names)}, but got {len(given)}.")
    return list(given)


def checked_input(name: str, declared: Input, value: Value, sizes: dict[str, Any]) -> Value:
    """`value` as an array of the declared type. `sizes` collects the named dimensions."""
    if declared.dtype is None and isinstance(value, Mapping):  # An ONNX map.
        value = [np.array(list(value)), np.array(list(value.values()))]
    if declared.dtype is None and (value is None or isinstance(value, list | tuple)):
        return value if value is None else [checked_input(name, Input(), x, sizes) for x in value]
    array = _in_dtype(name, value, declared.dtype)
    is_double = declared.dtype is not None and declared.dtype == np.float64
    if is_double and not isinstance(array, jax.core.Tracer):
        with jax.enable_x64(True), jax.ensure_compile_time_eval():  # Its readers may need all bits.
            array = jnp.asarray(array).astype(np.float64)
    if declared.shape is None:
        return array
    if len(declared.shape) != array.ndim or any(
        isinstance(needed, int) and needed != size
        for needed, size in zip(declared.shape, array.shape, strict=True)
    ):
        raise ValueError(f"Input {name!r} has shape {array.shape}, but must be {declared.shape}.")
    for symbol, size in zip(declared.shape, array.shape, strict=True):
        if isinstance(symbol, str):
            other, expected = sizes.setdefault(symbol, (name, size))
            if size != expected:
                raise ValueError(f"Input {name!r} has {symbol}={size}; {other!r} has {expected}.")
    return array


def _in_dtype(name: str, value: Value, dtype: np.dtype | None) -> Value:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if is_string(array) and (dtype is None or dtype == STRING):
        return array.astype(STRING)
    if array.dtype.kind in "OUST" or dtype == STRING:
        got = "strings" if is_string(array) else getattr(value, "dtype", repr(value))
        raise TypeError(f"Input {name!r} must be an array of {dtype or 'numbers'}, got {got}.")
    is_literal = not hasattr(value, "dtype") or getattr(value, "weak_type", False)
    if dtype is None or array.dtype in (dtype, canonical(dtype)):
        return array.astype(array.dtype) if is_literal else array  # No longer weakly typed.
    both_integers = array.dtype.kind in "iu" and dtype.kind in "iu"
    if is_float(dtype) and (is_literal or canonical(array.dtype) == canonical(dtype)):
        return array.astype(dtype if isinstance(array, np.ndarray) else canonical(dtype))
    if both_integers and isinstance(array, np.ndarray):
        if np.array_equal(converted := array.astype(dtype), array):
            return converted
        raise ValueError(f"Input {name!r} has values that do not fit in {dtype}.")
    if both_integers and (is_literal or np.can_cast(array.dtype, canonical(dtype))):
        return array.astype(canonical(dtype))
    raise TypeError(f"Input {name!r} has dtype {array.dtype}, but must be {dtype}.")


def for_jit(name: str, value: Value) -> Value:
    """An input that is not to be static: its numbers narrowed with a check, and on the device."""

    def convert(array: Value) -> Value:
        is_numbers = isinstance(array, np.ndarray) and not is_string(array)
        return jnp.asarray(narrow(array)) if is_numbers else array

    try:
        return jax.tree.map(convert, value)
    except ValueError as error:
        raise ValueError(f"Input {name!r}: {error}.") from None


def completed(declared: Mapping[str, Weight], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with the optional weights and the tied copies that it leaves out."""
    weights = {**defaults(declared), **given}
    ties = {name: w.tie for name, w in declared.items() if w.tie and w.tie.name in weights}
    return {name: tie.read(weights) for name, tie in ties.items()} | weights


def defaults(declared: Mapping[str, Weight]) -> dict[str, Any]:
    return {name: w.init for name, w in declared.items() if w.optional and not w.tie}


def warn_if_widened(declared: Mapping[str, Weight], given: Mapping[str, Any]) -> None:
    """A loaded graph computes in the types of its file, whatever the types of its weights."""
    wide = (n for n, w in declared.items() if len(w.shape) > 1 and canonical(w.dtype) == "float32")
    dtypes = {name: jnp.result_type(given[name]) for name in wide if name in given}
    if name := next((name for name, dtype in dtypes.items() if dtype.itemsize == 2), None):
        warnings.warn(
            f"{name} is {dtypes[name]}, but is widened: the graph computes in float32. "
            f'mixed_precision(graph, "{dtypes[name]}") runs its products in that type.',
            stacklevel=2,
        )


def unknown_weights(given: Iterable[str], *known: Collection[str]) -> list[str]:
    """A line for each name that nothing would read. PyTorch's counts of batches may be left in."""
    return [
        f"{name} {_why_unknown(str(name))}"
        for name in given
        if not any(name in names for names in known)
        and not str(name).endswith("num_batches_tracked")
    ]


def _why_unknown(name: str) -> str:
    if re.search(r"\d-\d", name):
        return "is not a weight of the model; if it is a stack of scan_layers, use model.unstack"
    if name.endswith((".lora_A.weight", ".lora_B.weight")):
        return "is an adapter that this graph lacks; use the graph that lora returned"
    return "is not a weight of the model"


def weight_problems(declared: Mapping[str, Weight], given: Mapping[str, Any]) -> list[str]:
    """A line for each declared weight that is missing, or has the wrong shape or dtype."""
    problems = []
    for name, weight in declared.items():
        if name not in given:
            if not (weight.optional or (weight.tie and weight.tie.name in given)):
                problems.append(f"{name} is missing")
        elif (shape := tuple(np.shape(given[name]))) != weight.shape:
            problems.append(f"{name} has shape {shape}, but must be {weight.shape}")
        elif is_float(weight.dtype) and not is_float(dtype := jnp.result_type(given[name])):
            problems.append(f"{name} has dtype {dtype}, but must be a float")
    return problems
