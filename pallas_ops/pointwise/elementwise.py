"""Turns one formula into an op with a forward and a backward kernel.

A formula here takes operands in the types that they are stored in, and broadcasts them itself. On
arrays it is the reference, and the XLA form too, since XLA fuses it. On scalars it is the body of
the forward kernel, and its VJP is the body of the backward kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike

from ..core import device, dispatch
from ..core.derivatives import load_flags, save_flags
from ..core.dispatch import Backend, Forms, Implementation, always_jit
from ..core.operands import ALL_TYPES, check, check_dtype, compute_type
from ..core.partition import sharded_as, vary_alike
from ..core.rowwise import RowOp

Formula: TypeAlias = Callable[..., Array]


def elementwise(formula: Callable[..., Any], *, name: str | None = None) -> Callable[..., Array]:
    """Makes `op(*operands, implementation=None)`, which applies `formula` to each element.

    `formula` maps scalars to one scalar, with `jax.numpy` and this package's elementwise ops. The
    op is one kernel forward and one backward. Its operands broadcast, and its result has the type
    that `formula` gives, but half types are computed in float32 and rounded once.

        squared_relu = elementwise(lambda x: relu(x) ** 2)

    A formula that can't be a kernel runs in XLA under `implementation=None`. Where a kernel is
    asked for, it raises an error that names the primitive.

    Args:
        formula: The function of scalars. Like a jitted function, it is traced once for each set
            of operand types, so make the op once and keep it.
        name: What errors and profiles call the op. By default, the formula's name.
    """
    if not callable(formula):
        raise TypeError(f"elementwise: formula must be a function, but is {formula!r:.60}.")
    op_name: str = name or getattr(formula, "__name__", "<lambda>")
    op_name = op_name.replace("<lambda>", "elementwise")

    def on_scalars(*scalars: Array) -> Any:
        with dispatch.default_implementation("reference"):  # Ops inside are steps of this one.
            return formula(*scalars)

    def on_arrays(dtype: np.dtype, *operands: Array) -> Array:
        wide = [x if x.weak_type else x.astype(compute_type(x.dtype)) for x in operands]
        return jnp.asarray(jnp.vectorize(on_scalars)(*jnp.broadcast_arrays(*wide))).astype(dtype)

    @functools.partial(always_jit, static_argnums=0)
    def run(backend: Backend, *operands: Any) -> Array:
        result = jax.eval_shape(on_scalars, *_scalars(operands))
        if getattr(result, "shape", None) != ():
            raise TypeError(f"{op_name}: formula must return one scalar, but returns {result}.")
        check_dtype(op_name, "the result", result.dtype, ALL_TYPES)
        typed = functools.partial(on_arrays, result.dtype)
        return _evaluate(typed, backend, *operands)

    def op(*operands: ArrayLike, implementation: Implementation | None = None) -> Array:
        if not operands:
            raise TypeError(f"{op_name}: needs at least one operand, but got none.")
        check(op_name, {f"operand {i}": x for i, x in enumerate(operands)})
        return run(dispatch.resolve(op_name, implementation), *operands)

    op.__name__ = op.__qualname__ = op_name
    op.__doc__ = formula.__doc__
    return op


def _scalars(operands: Sequence[Array]) -> list[jax.ShapeDtypeStruct]:
    types = map(jax.typeof, operands)
    return [jax.ShapeDtypeStruct((), x.dtype, weak_type=x.weak_type) for x in types]


def apply(
    op: str, formula: Formula, *operands: Any, implementation: Implementation | None
) -> Array:
    """Runs a built-in op on checked operands. Formulas that compare equal share their traces."""
    return _evaluate_cached(formula, dispatch.resolve(op, implementation), *operands)


def _evaluate(formula: Formula, backend: Backend, *operands: Array) -> Array:
    def forward(*operands: Array) -> list[Array]:
        return [formula(*operands)]

    program = _program(backend, "formula", forward, operands)
    rank = max(x.ndim for x in operands)
    operands = tuple(x.reshape((1,) * (rank - x.ndim) + x.shape) for x in operands)
    if program is None:
        return formula(*operands)  # Outside the `custom_vjp`, which can't close over a tracer.

    def launch(*operands: Array) -> Array:
        return _map(backend, backend.op, forward, program, operands)[0]

    def call_and_save(*primals: CustomVJPPrimal) -> tuple[Array, Any]:
        operands = [x.value for x in primals]
        return launch(*operands), (operands, save_flags(x.perturbed for x in primals))

    def backward(saved: Any, cotangent: Any) -> tuple[Array | None, ...]:
        operands, perturbed = saved
        needed = [i for i, flag in enumerate(load_flags(perturbed)) if flag]
        gradients: dict[int, Array] = {}
        if not isinstance(cotangent, SymbolicZero):
            gradients = _gradients(backend, formula, operands, needed, cotangent)
        return tuple(gradients.get(i) for i in range(len(operands)))

    call = jax.custom_vjp(launch)
    call.defvjp(call_and_save, backward, symbolic_zeros=True)
    return call(*vary_alike(operands))


_evaluate_cached = always_jit(_evaluate, static_argnums=(0, 1))


def _pullback(
    formula: Formula, positions: Sequence[int], cotangent: Array, *operands: Array
) -> list[Array]:
    """The gradients of the operands at `positions`."""

    def of_chosen(chosen: dict[int, Array]) -> Array:
        return formula(*(chosen.get(i, x) for i, x in enumerate(operands)))

    [gradients] = jax.vjp(of_chosen, {i: operands[i] for i in positions})[1](cotangent)
    return [gradients[i] for i in positions]


def _gradients(
    backend: Backend,
    formula: Formula,
    operands: Sequence[Array],
    needed: Sequence[int],
    cotangent: Array,
) -> dict[int, Array]:
    """One kernel gives the gradients that have the result's shape.

    That of a broadcast operand is a sum. XLA fuses its terms into the reduction, where a kernel
    would have to write them all out in float32.
    """
    whole = [i for i in needed if operands[i].shape == cotangent.shape]
    summed = [i for i in needed if i not in whole]
    gradients: dict[int, Array] = {}
    if whole:
        pullback = functools.partial(_pullback, formula, whole)
        inputs = [cotangent, *operands]
        program = _program(backend, "derivative", pullback, inputs)
        results = _map(backend, f"{backend.op}_backward", pullback, program, inputs)
        gradients = {i: sharded_as(operands[i], x) for i, x in zip(whole, results, strict=True)}
    if summed:
        gradients.update(zip(summed, _pullback(formula, summed, cotangent, *operands), strict=True))
    return gradients


def _program(
    backend: Backend, part: str, function: Callable[..., list[Array]], operands: Sequence[Array]
) -> Any:
    """`function` as a kernel's body, or None if XLA is to run it."""
    if backend.for_shapes(operands).name in ("reference", "xla"):
        return None
    program = device.kernels("lib.program").Program(function, _scalars(operands))
    if program.obstacle:
        backend.without_kernel(f"the {part} uses {program.obstacle}")
        return None
    return program


def _map(
    backend: Backend,
    name: str,
    function: Callable[..., list[Array]],
    program: Any,
    operands: Sequence[Array],
) -> list[Array]:
    """`function(*operands)`, whose results have the broadcast shape, in at most one launch."""
    if program is None:
        return function(*operands)

    def in_kernel(*operands: Array, **options: Any) -> list[Array]:
        arrays = {v: x for v, x in zip(program.inputs, operands, strict=True) if v in program.steps}
        if not arrays:  # The results are constants.
            return function(*operands)
        # A result that is an input, like the gradient of a sum, or a repeat, isn't written again.
        if computed := [value for value in dict.fromkeys(program.results) if value not in arrays]:
            launch = device.kernels("elementwise").launch
            results = launch(name, program, arrays, computed, **options)
            arrays.update(zip(computed, results, strict=True))
        # The formula may ignore its largest operand.
        shape = jnp.broadcast_shapes(*(x.shape for x in operands))
        return [jnp.broadcast_to(arrays[value], shape) for value in program.results]

    forms = Forms(reference=function, kernel=in_kernel)
    op = RowOp(forms, operands=("n",) * len(operands), results="n", flatten=False)
    return op(backend, *operands, rank=operands[0].ndim)
