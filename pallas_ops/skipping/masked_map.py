"""`masked_map`: its arguments, and the size of its chunks."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..core import dispatch
from ..core.dispatch import Backend, Implementation
from ..core.operands import as_array, as_mask, check_array, is_symbolic
from ..core.partition import PyTree, vary_alike
from ..core.row_axes import PRIME
from . import chunks
from .autodiff import map_rows
from .tracing import Trace

OP = "masked_map"


def masked_map(
    f: Callable[..., PyTree],
    *xs: PyTree,
    mask: ArrayLike | None = None,
    chunk_size: int | None = None,
    implementation: Implementation | None = None,
) -> PyTree:
    """`f(*xs)` where `mask` is true, and 0 elsewhere, at the cost of the kept rows alone.

    The kept rows go through `f` a chunk at a time, and the backward pass computes each chunk again,
    so only one chunk's activations are ever held. One compiled program serves every mask. Dropped
    rows may hold NaN.

        y = x + masked_map(mlp, x, mask=attention_mask)

    Args:
        f: Maps rows to rows, each independent of the others. It gets the `xs` with one leading axis
            of rows, or, if it refuses that, with as many as they have. It may close over weights,
            whose gradients are summed in float32. It is an error if it visibly mixes rows, draws
            random numbers that aren't a row's own, or changes state.
        *xs: Pytrees of arrays whose leading axes are those of `mask`.
        mask: Nonzero for the rows to keep. By default all are kept, and they are indexed by the
            leading axes that the `xs` share, short of the last axis of the one that has most.
        chunk_size: How many rows a device takes at once. By default a cost model chooses.
        implementation: As for every op, and the default for the ops in `f`.

    Returns:
        What `f` does, a pytree of arrays, with the leading axes of `mask`.
    """
    backend = dispatch.resolve(OP, implementation)
    if not callable(f):
        raise TypeError(f"{OP}: f must be a function, but is {f!r:.60}.")
    if chunk_size is not None and (
        isinstance(chunk_size, bool)
        or not isinstance(chunk_size, numbers.Integral)
        or chunk_size < 1
    ):
        raise ValueError(f"{OP}: chunk_size must be a positive integer, but is {chunk_size!r}.")
    arrays, kept = _read(xs, mask)

    def function(*chunk: Array) -> PyTree:
        setting = dispatch.default_implementation(implementation)
        with setting if implementation else contextlib.nullcontext():
            return f(*jax.tree.unflatten(jax.tree.structure(xs), chunk))

    trace = functools.partial(Trace.of, function, arrays, kept.ndim)
    probe = _probe(trace, kept.ndim)
    probe.check()
    if is_symbolic(kept):
        size = chunk_size or chunks.SYMBOLIC_CHUNK_SIZE
    else:
        size = chunk_size or _chunk_size(backend, probe, arrays, kept.size, mask is not None)
        size = max(min(size, kept.size), 1)
    traced = trace(int(size), flat=len(probe.rows) == 1)
    body, weights = traced.hoist()
    results = map_rows(backend, body, list(map(jnp.asarray, weights)), arrays, kept)
    return jax.tree.unflatten(traced.structure, results)


def _read(xs: Sequence[PyTree], mask: ArrayLike | None) -> tuple[list[Array], Array]:
    """The arrays of `xs`, and a boolean mask."""
    named = [(f"xs{jax.tree_util.keystr(path)}", x) for path, x in jax.tree.leaves_with_path(xs)]
    if not named:
        raise TypeError(f"{OP}: needs at least one array to map over, but got none.")
    for name, x in named:
        check_array(OP, name, x)
    arrays = [jnp.asarray(x) for _, x in named]
    if mask is None:
        rank = max(max(x.ndim for x in arrays) - 1, 1)
        while rank > 1 and len({x.shape[:rank] for x in arrays}) > 1:
            rank -= 1
        kept = jnp.ones(arrays[0].shape[:rank], bool)
    else:
        kept = jnp.asarray(as_mask(OP, "mask", as_array(OP, "mask", mask))).astype(bool)
    if not kept.ndim:
        raise ValueError(f"{OP}: the rows need an axis, but the mask or xs have shape ().")
    for name, x in named:
        if np.shape(x)[: kept.ndim] != kept.shape:
            rows = "the mask's axes" if mask is not None else "the axes of the rows"
            raise ValueError(
                f"{OP}: {name} has shape {np.shape(x)}, but must begin with {rows}, {kept.shape}. "
                "Let f close over an array that has no rows."
            )
    return vary_alike((arrays, kept))


def _probe(trace: Callable[..., Trace], rank: int) -> Trace:
    """A layer that spells out `[batch, length, features]` gets as many axes, unchanged."""
    try:
        return trace(PRIME, flat=True)
    except Exception as error:
        if rank > 1:
            with contextlib.suppress(Exception):
                return trace(PRIME, flat=False)
        error.add_note(
            f"{OP} calls f on chunks of rows, here of {PRIME}. Pass what differs by row among xs. "
            "f may change no state, such as a module's batch statistics or its RNG's count."
        )
        raise


def _chunk_size(
    backend: Backend, probe: Trace, xs: Sequence[Array], rows: int, is_masked: bool
) -> int:
    is_cpu = backend.name in ("xla", "interpret", "reference") and jax.default_backend() == "cpu"
    mesh = max(
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in xs),
        key=lambda mesh: mesh.size,
    )
    devices = math.prod(n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
    machine = chunks.CPU if is_cpu else chunks.ACCELERATOR
    return chunks.rows_in_a_map(machine, max(rows // devices, 1), *probe.cost(), is_masked)
