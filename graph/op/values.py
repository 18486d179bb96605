"""The values that flow along a graph's edges, and the line between trace time and run time.

A value is one of:

- a JAX array;
- a NumPy array: a *static* value, known while tracing. It keeps 64 bits whatever JAX's x64 setting.
  Strings are NumPy arrays of dtype `object`;
- a Python `list` of values: an ONNX sequence;
- `None`: an absent input or an empty optional;
- between nodes, with x64 off, an `Int64`. Ops get the array in it.

While a graph is being recorded, a static integer array may have dtype `object` and hold symbolic
dimensions beside plain ints. Read such values with `.tolist()` or `.item()`, not `int()`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Value = Any

STRING = np.dtype(object)
_WIDE = frozenset(map(np.dtype, ("int64", "uint64", "float64")))

# Static values become literals in the program, so anything larger is left to the device.
FOLD_LIMIT = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class TensorType:
    """What is known of a tensor while recording.

    A dimension is an int, a symbolic dimension, or `None` for a new unknown one. `shape` is `None`
    where the rank is unknown, and `TensorType()` stands for any value at all. `value` is the
    static value, if there is one.
    """

    shape: tuple[Any, ...] | None = None
    dtype: np.dtype | None = None
    value: Any = None
    weak_type: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Int64:
    """An int64 or uint64 tensor while x64 is off. `array` has 32 bits if it is known to fit."""

    array: jax.Array
    #: The node that made it.
    source: str = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"{self.array.dtype.kind}8")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape


class NotConcreteError(ValueError):
    """A node needs the value of an array that is being traced."""


class NodeError(ValueError, TypeError):
    """An op refused its inputs. JAX raises either base class for a mismatch, so this is both."""


def is_static(value: Value) -> bool:
    return isinstance(value, np.ndarray | np.generic | bool | int | float)


def is_string(value: Value) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    if value.dtype == STRING:
        return value.size == 0 or isinstance(value.flat[0], str | bytes)
    return value.dtype.kind in "UST"


def is_symbolic(value: Value) -> bool:
    """Whether `value` is a static array that holds symbolic dimensions."""
    return isinstance(value, np.ndarray) and value.dtype == object and not is_string(value)


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def x64_is_on() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def is_wide(value: Value) -> bool:
    """Whether `value` is a JAX array of 64-bit numbers, although x64 is off."""
    is_64 = getattr(value, "dtype", None) in _WIDE and isinstance(value, jax.Array)
    return is_64 and not x64_is_on()


def format_type(dtype: np.dtype | None, shape: tuple[Any, ...] | None) -> str:
    """A type as messages and tables show it."""
    name = "string" if dtype == STRING else "unknown" if dtype is None else dtype
    return f"{name} {'(...)' if shape is None else shape}"


def array_module(*values: Value, size: int = 0) -> Any:
    """`numpy` if all of `values` are static or absent, else `jax.numpy`.

    An op whose result can be far larger than its inputs passes the result's `size`.
    """
    small = isinstance(size, int | np.integer) and size <= FOLD_LIMIT
    if any(is_string(value) for value in values):
        return np
    return np if small and all(value is None or is_static(value) for value in values) else jnp


def canonical(dtype: Any) -> np.dtype:
    """`dtype` as JAX holds it: 64-bit types narrow unless x64 is on."""
    return STRING if dtype == STRING else np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def concrete(value: Value) -> np.ndarray:
    """The NumPy value of an array.

    If the array is being traced, the compiler ends the jitted segment before the node and runs the
    node again on real values. Under the user's own `jit` that is an error which names the node.
    """
    if isinstance(value, Int64):
        return concrete(value.array).astype(value.dtype)
    if isinstance(value, jax.core.Tracer):
        value = jax.lax.stop_gradient(value)  # Under `grad` alone the value is known.
    if isinstance(value, jax.core.Tracer):
        raise NotConcreteError("needs the value of an array that is being traced")
    return np.asarray(value)


def narrow(value: np.ndarray) -> np.ndarray:
    """`value` in the dtype that JAX holds it in. An integer that doesn't fit is an error."""
    dtype = canonical(value.dtype)
    if extreme := too_wide(value):
        raise ValueError(f"{extreme} does not fit in {dtype}; turn on jax_enable_x64")
    return value.astype(dtype, copy=False)


def fresh_view(value: Value) -> Value:
    """A new view of a 64-bit array: JAX reuses its conversion of one, whatever x64 is by then."""
    return value.view() if isinstance(value, np.ndarray) and value.dtype.itemsize == 8 else value


def too_wide(value: Value) -> int | None:
    """An integer of a static array that doesn't fit in the dtype that JAX would hold it in."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or not value.size:
        return None
    if (dtype := canonical(value.dtype)) == value.dtype:
        return None
    extremes, limits = (int(value.min()), int(value.max())), np.iinfo(dtype)
    return next((x for x in extremes if not limits.min <= x <= limits.max), None)


def to_device(value: Value) -> Value:
    """`value` with its numbers as JAX arrays, of JAX's dtypes. Strings stay as they are."""
    if isinstance(value, list):
        return [to_device(element) for element in value]
    if isinstance(value, Int64):
        return _narrow_on_device(value.array, value.source)
    if is_wide(value):
        return _narrow_on_device(value, "")
    if not is_static(value) or is_string(value):
        return value
    if not isinstance(value, np.ndarray | np.generic):
        return jnp.asarray(value)  # A Python number stays weakly typed.
    if value.dtype == object:  # Symbolic dimensions.
        return jnp.array([jnp.asarray(size) for size in value.flat], int).reshape(value.shape)
    return jnp.asarray(fresh_view(narrow(np.asarray(value))))


def zeros_like_type(x: jax.core.ShapedArray) -> jax.Array:
    """Zeros that are split as `x` is, and inside `shard_map` vary as it does."""
    sharding = x.sharding if any(x.sharding.spec) else None
    array = jnp.zeros(x.shape, x.dtype, out_sharding=sharding)
    return jax.lax.pcast(array, tuple(x.mat.varying), to="varying") if x.mat.varying else array


def to_device_in_full(value: Value) -> Value:
    """`to_device`, except that 64-bit integers keep their bits even if x64 is off."""
    if isinstance(value, list):
        return [to_device_in_full(element) for element in value]
    if getattr(value, "dtype", None) not in (np.int64, np.uint64):
        return to_device(value)
    with jax.enable_x64(True):
        return to_device(value)


def _narrow_on_device(array: jax.Array, source: str) -> jax.Array:
    if not is_wide(array):
        return array
    narrowed = array.astype(canonical(array.dtype))
    if is_float(array.dtype):
        return narrowed
    with jax.enable_x64(True):
        overflows = narrowed.astype(array.dtype) != array
    return refuse_overflow(narrowed, overflows, source)


def refuse_overflow(result: jax.Array, overflows: jax.Array, source: str) -> jax.Array:
    """`result`, or an error if any of `overflows` is true. Traced, it is raised when it runs."""
    subject = f"{source}: a result" if source else "an integer"
    message = f"{subject} does not fit in {result.dtype}; turn on jax_enable_x64."

    def check(failed: jax.Array) -> np.ndarray:
        if np.any(failed):
            raise NodeError(message)
        return np.asarray(failed)

    failed = overflows.any()
    if not isinstance(failed, jax.core.Tracer):
        check(failed)
        return result

    def on_host() -> jax.Array:
        flag = jax.ShapeDtypeStruct((), bool)
        return failed & jax.pure_callback(check, flag, failed, vmap_method="expand_dims")

    # The result depends on the callback, so that XLA keeps it.
    return jnp.where(jax.lax.cond(failed, on_host, lambda: failed), 0, result)
