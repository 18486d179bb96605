"""The one mechanism behind every op whose rows are independent."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .derivatives import differentiable_as
from .dispatch import Backend, Forms, resolve
from .jaxprs import primitives
from .operands import is_symbolic
from .partition import Shard, Signature, dims_of, partition, vary_alike, vary_over, varying_axes
from .row_axes import PRIME, Layout, Lost, Rows, follow_rows, leading

__all__ = [
    "PRIME",
    "Backend",
    "Forms",
    "Layout",
    "Lost",
    "RowOp",
    "Rows",
    "Shard",
    "follow_rows",
    "leading",
    "primitives",
    "resolve",
    "vary_alike",
]


@dataclasses.dataclass(frozen=True)
class RowOp:
    """Gives a function of rows its dispatch, `vmap`, sharding and derivatives.

    Attributes:
        function: `function(backend, *operands, **static)` on one device's rows, usually a `Forms`.
            If the operands have a "v", it also gets `shard=`, a `Shard`.
        operands, results: The dimensions of each array, as in `Signature`.
        flatten: Whether `function` gets its rows along one axis. If not, it gets them as they are,
            after the axes of `vmap`, and must broadcast those of size 1.
    """

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    results: Any
    flatten: bool = True

    def __call__(self, backend: Backend, *operands: Any, rank: int, **static: Any) -> Any:
        """Runs the op on arrays whose first `rank` axes index the rows."""
        backend, axes = backend.for_shapes(operands), varying_axes(operands)
        dims = dims_of(self.operands, operands)
        operands = jax.tree.map(lambda x, names: vary_over(axes, x) if names else x, operands, dims)
        signature = Signature(self.operands, self.results, rank)
        reference = functools.partial(
            self._on_each_device, backend._replace(name="reference"), static, signature
        )
        if backend.name == "reference" or any(0 in x.shape for x in jax.tree.leaves(operands)):
            return reference(*operands)
        return differentiable_as(reference, self._batchable(backend, static, signature))(*operands)

    def _batchable(self, backend: Backend, static: Any, signature: Signature) -> Any:
        """`vmap` adds rows. Its own rule would add a grid axis, which CUDA limits to 65535."""
        call = custom_vmap(lambda *xs: self._on_each_device(backend, static, signature, *xs))

        @call.def_vmap
        def _(size: int, batched: Any, *operands: Any) -> Any:
            lifted = jax.tree.map(lambda x, has: x if has else x[None], operands, tuple(batched))
            deeper = signature._replace(mapped=signature.mapped + 1)
            results = self._batchable(backend.for_shapes(lifted), static, deeper)(*lifted)
            return results, jax.tree.map(lambda _: True, results)

        return call

    def _on_each_device(self, backend: Backend, static: Any, signature: Signature, *xs: Any) -> Any:
        def local(*operands: Any, **split: Any) -> Any:
            function = functools.partial(self.function, backend, **static, **split)
            results = _flat(function, signature, operands) if self.flatten else function(*operands)
            return vary_over(varying_axes(operands), results)

        # The compiler can see into the reference, and can't split the interpreter's callbacks.
        opaque = backend.name not in ("reference", "interpret") and not is_symbolic(xs)
        return partition(local, signature, xs, automatic=opaque)


def _flat(function: Callable[..., Any], signature: Signature, operands: Any) -> Any:
    """Calls `function` with one axis of rows: once, or for each of `vmap`'s problems in turn."""
    mapped, leading = signature.mapped, signature.mapped + signature.rank
    dims = dims_of(signature.operands, operands)
    pairs = list(zip(jax.tree.leaves(dims), jax.tree.leaves(operands), strict=True))
    is_summed = any("n" not in x for x in jax.tree.leaves(signature.results))
    is_shared = all(math.prod(x.shape[:mapped]) == 1 for names, x in pairs if "n" not in names)
    if mapped and (is_summed or not is_shared):

        def one(i: Array) -> Any:  # The index is clamped, which broadcasts an axis of size 1.
            pick = functools.partial(lax.dynamic_index_in_dim, index=i, keepdims=False)
            inner = signature._replace(mapped=mapped - 1)
            return _flat(function, inner, jax.tree.map(pick, operands))

        return lax.map(one, jnp.arange(*jnp.broadcast_shapes(*(x.shape[:1] for _, x in pairs))))
    rows = jnp.broadcast_shapes(*(x.shape[:leading] for names, x in pairs if "n" in names))

    def flatten(names: str, x: Array) -> Array:
        if "n" not in names:
            return x.reshape(x.shape[mapped:])
        trailing = x.shape[leading:]
        return jnp.broadcast_to(x, rows + trailing).reshape(math.prod(rows), *trailing)

    def unflatten(names: str, x: Array) -> Array:
        return x.reshape(rows + x.shape[1:]) if "n" in names else x

    results = function(*jax.tree.map(flatten, dims, operands))
    return jax.tree.map(unflatten, dims_of(signature.results, results), results)
