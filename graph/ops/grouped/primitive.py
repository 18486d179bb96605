"""The grouped matmul and its weight gradient, as one primitive.

JAX can't transpose a loop whose length depends on data, and a `custom_vjp` has no forward mode.
But both functions are bilinear, and the transposes of each are these two again, so one pair of
rules gives every derivative. `RowOp` splits the rows and the groups over devices.

The operands are the two factors, the groups, and the layer's weights. Those last are never read:
they say how the weight gradient is shaped and sharded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from pallas_ops.core.rowwise import Backend, RowOp, Shard, resolve, vary_alike

from . import tiles

if TYPE_CHECKING:  # `jax.extend` imports Pallas.
    from jax.extend.core import ClosedJaxpr


def grouped_linear(
    x: Array, weights: Array, bias: Array | None, groups: Array, *, transposed: bool
) -> Array:
    """`x[i] @ weights[groups[i]] + bias[groups[i]]`, for each index `i` of `groups`.

    Args:
        x: `[..., in]`, which is broadcast to a row for each element of `groups`.
        weights: `[G, in, out]`, or `[G, out, in]` if `transposed`.
        bias: `[G, out]`.
        groups: int32, from 0 to `G - 1`.
    """
    if weights.ndim != 3 or weights.shape[2 if transposed else 1] != x.shape[-1]:
        layout = f"[groups, out, {x.shape[-1]}]" if transposed else f"[groups, {x.shape[-1]}, out]"
        raise ValueError(f"the weights have shape {weights.shape}, but need {layout}")
    dtype = jnp.result_type(x, weights)
    x = jnp.broadcast_to(x.astype(dtype), (*groups.shape, x.shape[-1]))
    options = _Options(False, transposed, 0, jax.default_matmul_precision.value)
    x, weights, groups = vary_alike((x, weights.astype(dtype), groups))
    y = _call(options, x, weights, groups, weights)
    return y if bias is None else y + _gather(bias.astype(dtype), groups)


class _Options(NamedTuple):
    #: The factors are two arrays of rows, and the result is like the weights.
    is_outer: bool
    transposed: bool
    #: How many axes `vmap` has put in front of every operand.
    mapped: int
    #: JAX's default for matmuls at the first call, which the backward pass may outlast.
    precision: str | None


class _Mapped(Protocol):
    size: int
    explicit_mesh_axis: tuple[str, ...] | None


_grouped = type(lax.add_p)("grouped_matmul")


def _call(options: _Options, *operands: Array) -> Array:
    # `function` and `reference` are for the analyses of `pallas_ops`, as in `differentiable_as`.
    function, reference = (_as_list(form, options) for form in (_loops, _formula))
    # A node may have 64 bits while the rest of the program has not.
    is_wide = jax.enable_x64.value or operands[0].dtype.itemsize == 8
    with jax.enable_x64(is_wide), jax.default_matmul_precision(options.precision):
        jaxpr = jax.make_jaxpr(function)(*operands)
    return _grouped.bind(
        *operands, jaxpr=jaxpr, function=function, reference=reference, options=options
    )


@functools.cache
def _as_list(form: Callable[..., Array], options: _Options) -> Callable[..., list[Array]]:
    """Cached, so that JAX traces it once for equal layers."""

    def function(*operands: Array) -> list[Array]:
        one = functools.partial(form, options)
        for _ in range(options.mapped):
            one = jax.vmap(one)
        return [one(*operands)]

    return function


def _loops(options: _Options, *operands: Array) -> Array:
    operands = operands if options.is_outer else operands[:3]

    def local(backend: Backend, *operands: Array, shard: Shard) -> Array:
        if options.is_outer:
            return tiles.outer(*operands, shard=shard)
        return tiles.matmul(*operands, transposed=options.transposed, shard=shard)

    # Besides the rows, devices may split "v", which here is the groups.
    dims = (("nx", "ny", "n", "vab"), "+vab") if options.is_outer else (("nx", "vab", "n"), "+nz")
    return RowOp(local, *dims)(resolve("grouped_matmul", "xla"), *operands, rank=operands[2].ndim)


def _formula(options: _Options, x: Array, other: Array, groups: Array, like: Array) -> Array:
    """The same values with a matrix for each row. It is analysed, and never runs."""
    if options.is_outer:
        return jnp.zeros_like(like).at[groups].add(x[..., None] * other[..., None, :])
    return (x[..., None] * _gather(other.mT if options.transposed else other, groups)).sum(-2)


def _gather(by_group: Array, groups: Array) -> Array:
    placement = jax.typeof(groups).sharding  # Under explicit axes a gather must be told.
    sharding = placement if placement.mesh.explicit_axes else None
    return by_group.at[groups].get(mode="clip", out_sharding=sharding)


def _placed(x: Array, spec: jax.P, beside: Sequence[Array] = ()) -> Array:
    """`x` under `spec`, if it or an array beside it is on a mesh with explicit axes."""
    meshes = (jax.typeof(array).sharding.mesh for array in (x, *beside))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    return x if mesh is None else jax.reshard(x, jax.NamedSharding(mesh, spec))


def _run(*operands: Array, jaxpr: ClosedJaxpr, **_: object) -> Array:
    return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *operands)[0]


def _run_eagerly(*operands: Array, **params: object) -> Array:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_grouped.bind, **params))(*operands)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], **params: object
) -> tuple[Array, Array | ad.Zero]:
    y = _grouped.bind(*primals, **params)
    terms = [
        _call(cast(_Options, params["options"]), *primals[:i], tangent, *primals[i + 1 :])
        for i, tangent in enumerate(tangents[:2])
        if not isinstance(tangent, ad.Zero)
    ]
    return y, sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(y).to_tangent_aval())


def _transpose(
    cotangent: Array, *operands: Array, options: _Options, **_: object
) -> list[Array | None]:
    position = 0 if ad.is_undefined_primal(operands[0]) else 1
    wanted, other, (groups, like) = operands[position].aval, operands[1 - position], operands[2:]
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(like):  # Under `jax.linear_transpose`.
        like = ad.instantiate_zeros(ad.Zero(like.aval))
    if options.is_outer:
        options, factors = (
            options._replace(is_outer=False, transposed=not position),
            (other, cotangent),
        )
    elif position == 0:
        options, factors = options._replace(transposed=not options.transposed), (cotangent, other)
    else:
        factors = (cotangent, other) if options.transposed else (other, cotangent)
        options = options._replace(is_outer=True)
    gradient = _placed(_call(options, *factors, groups, like), wanted.sharding.spec)
    return [gradient if i == position else None for i in range(len(operands))]


def _batch(
    mapped: _Mapped, operands: Sequence[Array], axes: Sequence[int | None], **params: object
) -> tuple[Array, int | None]:
    options = cast(_Options, params["options"])
    if all(axis is None for axis in axes):
        return _grouped.bind(*operands, **params), None

    def leading(i: int) -> Array:
        x = batching.bdim_at_front(operands[i], axes[i], mapped.size)
        spec = jax.P(mapped.explicit_mesh_axis, *jax.typeof(x).sharding.spec[1:])
        return _placed(x, spec, operands)

    if not options.is_outer and axes[1] is axes[3] is None:  # Shared weights only get more rows.
        x, groups = (jnp.moveaxis(leading(i), 0, options.mapped) for i in (0, 2))
        return _call(options, x, operands[1], groups, operands[3]), options.mapped
    return _call(options._replace(mapped=options.mapped + 1), *map(leading, range(4))), 0


_grouped.def_impl(_run_eagerly)
_grouped.def_abstract_eval(lambda *_, jaxpr, **params: jaxpr.out_avals[0])
mlir.register_lowering(_grouped, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_grouped] = _jvp
ad.primitive_transposes[_grouped] = _transpose
batching.fancy_primitive_batchers[_grouped] = _batch
