"""What `implementation=` means, and how each form of an op gets its derivatives."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import jax
from jax import lax

from .kernels import mosaic

Implementation: TypeAlias = Literal["mosaic_gpu", "interpret", "xla", "reference"]
# "by_platform" is the kernel where the call is lowered for CUDA, and XLA elsewhere.
Resolved: TypeAlias = Implementation | Literal["by_platform"]
IMPLEMENTATIONS: tuple[Implementation, ...] = get_args(Implementation)

Result = TypeVar("Result")

_default = jax.make_user_context(None)  # Part of the key of every jit cache.


def _check(op: str, implementation: object) -> None:
    if implementation is not None and implementation not in IMPLEMENTATIONS:
        choices = ", ".join(map(repr, IMPLEMENTATIONS))
        raise ValueError(
            f"{op}: implementation is {implementation!r}, but must be None or one of {choices}."
        )


def default_implementation(name: Implementation | None) -> AbstractContextManager[Any]:
    """Sets what `implementation=None` means inside a `with` block.

    A jitted function is traced again for each setting.
    """
    _check("default_implementation", name)
    return _default(name)


def resolve(op: str, implementation: Implementation | None) -> Resolved:
    """Settles `implementation`, once, on entry to `op`.

    The result is passed down as a static value, because backward rules are traced after a
    `default_implementation` block has ended.
    """
    _check(op, implementation)
    chosen = implementation or _default.value
    if chosen not in (None, "mosaic_gpu"):
        return chosen
    if mosaic.architecture() >= mosaic.OLDEST_ARCHITECTURE:
        return chosen or "by_platform"
    if chosen is None:
        return "xla"
    raise ValueError(
        f'{op}: implementation="mosaic_gpu" needs an NVIDIA GPU of sm_{mosaic.OLDEST_ARCHITECTURE} '
        f"or later with JAX {jax.__version__}, but the default device is {mosaic.default_gpu()!r}."
    )


def select(
    implementation: Resolved,
    *operands: Any,
    kernel: Callable[..., Result],
    xla: Callable[..., Result],
) -> Result:
    """Calls `kernel(*operands, interpret=...)` or `xla(*operands)`, which must agree in type."""
    if implementation == "by_platform":
        compiled = functools.partial(kernel, interpret=False)
        return lax.platform_dependent(*operands, cuda=compiled, default=xla)
    if implementation in ("mosaic_gpu", "interpret"):
        return kernel(*operands, interpret=implementation == "interpret")
    return xla(*operands)


def differentiable_as(
    reference: Callable[..., Result], function: Callable[..., Result]
) -> Callable[..., Result]:
    """`function`, with the derivatives of `reference`, a plain formula for the same values.

    Each launch inside a `custom_vjp` is wrapped in this. Only derivatives of the second order and
    above reach the reference, so ordinary training never does.
    """
    wrapped = jax.custom_jvp(lambda *operands: function(*operands))
    wrapped.defjvp(lambda operands, tangents: jax.jvp(reference, operands, tangents))
    return wrapped
