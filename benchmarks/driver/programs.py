"""Compiles a case's functions, with any tuning, and checks their results against the reference."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_ops
from benchmarks.cases import Case, Function, Sweep, Tree
from pallas_ops import check

Variant: TypeAlias = Mapping[str, int]  # One choice from a sweep.

BLOCK_ELEMENTS = 2**28  # The reference keeps several float32 copies of what it is given.
# Under the profiler, XLA would otherwise turn CUDA graphs off.
KEEP_CUDA_GRAPHS = {"xla_enable_command_buffers_during_profiling": True}


def one_at_a_time(sweep: Sweep) -> list[Variant]:
    return [{name: value} for name, values in sweep.items() for value in values]


def combinations(sweep: Sweep) -> list[Variant]:
    """Each way to change several settings at once."""
    choices = itertools.product(*((None, *values) for values in sweep.values()))
    variants = ({k: v for k, v in zip(sweep, row, strict=True) if v is not None} for row in choices)
    return sorted((variant for variant in variants if len(variant) > 1), key=len)


def label(variant: Variant) -> str:
    return ", ".join(f"{name}={value}" for name, value in variant.items()) or "default"


def compile_for(
    case: Case, function: Function, inputs: tuple[Array, ...], variant: Variant | None = None
) -> jax.stages.Compiled:
    """Settings of `variant` that are no field of `Tuning` become keywords of `function`."""
    options = dict(variant or {})
    fields = options.keys() & {field.name for field in dataclasses.fields(pallas_ops.Tuning)}
    tuning = pallas_ops.Tuning(**{name: options.pop(name) for name in fields})
    jitted = jax.jit(lambda *xs: function(*xs, **options), donate_argnums=(0,) * case.donate)
    with pallas_ops.kernel_tuning(tuning):
        return jitted.lower(*inputs).compile(KEEP_CUDA_GRAPHS)


def arguments(case: Case, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
    """The arguments of one call. A donated input is copied."""
    return (jnp.copy(inputs[0]), *inputs[1:]) if case.donate else inputs


@functools.partial(jax.jit, static_argnums=2)
def _rows(tree: Tree, start: int, count: int) -> Tree:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, count), tree)


def _blocks(case: Case, tree: Tree) -> Iterator[Tree]:
    """`tree` in blocks of rows, if it is large and can be cut. The last block overlaps."""
    largest = max(jax.tree.leaves(tree), key=lambda x: x.size)
    if not case.rowwise or largest.size <= BLOCK_ELEMENTS:
        yield tree
        return
    rows = len(largest)
    count = max(rows * BLOCK_ELEMENTS // largest.size, 1)
    for start in range(0, rows, count):
        yield _rows(tree, min(start, rows - count), count)


@functools.partial(jax.jit, static_argnums=0)
def _reference(function: Function, *inputs: Array) -> Tree:
    with pallas_ops.default_implementation("reference"):
        return function(*inputs)


def largest_error(
    case: Case, function: Function, inputs: tuple[Array, ...], results: Tree
) -> float:
    """The worst element of `results`, as a multiple of the tolerance."""
    blocks = _blocks(case, (inputs, results))
    errors = (check.largest_error(got, _reference(function, *xs)) for xs, got in blocks)
    return max(errors) / case.tolerance_factor


@jax.jit
def _same_bits(first: Tree, second: Tree) -> Array:
    def same(a: Array, b: Array) -> Array:
        unsigned = f"u{a.dtype.itemsize}"
        return (a.view(unsigned) == b.view(unsigned)).all()

    return jnp.stack(jax.tree.leaves(jax.tree.map(same, first, second))).all()


def same_bits(case: Case, first: Tree, second: Tree) -> bool:
    return all(_same_bits(*pair) for pair in _blocks(case, (first, second)))
