"""The launch of a kernel, in one spelling that compiles and interprets on every supported JAX."""

import contextvars
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ...core import device, jax_private

Ref: TypeAlias = Any
Index: TypeAlias = Array | int

LANES = 128  # CUDA threads in a warpgroup. Every vector is a multiple of this long.
WARP = 32
MAX_BLOCKS = 2**31 - 1  # CUDA's limit on the first grid axis, the only one used here.

# From 0.12, a ref given to `inline_mgpu` counts as written unless it says otherwise.
_HAS_ACCESS_MODES = "write" in inspect.signature(plgpu.RefType).parameters
_READ_ONLY: dict[str, Any] = {"write": False} if _HAS_ACCESS_MODES else {}
READ_ONLY_REF = plgpu.RefType(**_READ_ONLY)

_launch = jax_private.import_launcher()
_interpreting = contextvars.ContextVar("interpreting", default=False)
interpreting = _interpreting.get  # Whether the body being traced is for the interpreter.


def block_index() -> Array:
    """Which block of the launch this is. `pl.program_id` is always 0 in the interpreter."""
    return lax.axis_index("block")


def warpgroup_index() -> Array:
    """Which warpgroup of its block this is."""
    return lax.axis_index("warpgroup")


def _refuse_platform(context: Any, operand: Any, *, architecture: int) -> Any:
    raise ValueError(
        'implementation="mosaic_gpu" needs an NVIDIA GPU, but this call is being compiled for '
        f'{" and ".join(context.module_context.platforms)}. Use "interpret" to run the kernels '
        'here, or "xla".'
    )


def _check_architecture(context: Any, operand: Any, *, architecture: int) -> Any:
    """Mosaic GPU emits code for the default device. On another, LLVM may abort the process."""
    module, mesh = context.module_context, jax.sharding.get_abstract_mesh()
    model = getattr(mesh.abstract_device, "device_kind", None)
    gpus = getattr(module.axis_context, "device_assignment", None) or []
    if not gpus and module.backend is not None:  # An export has neither.
        gpus = [x for x in module.backend.devices() if model in (None, x.device_kind)]
    targets = set(map(device.architecture_of, gpus)) - {0}
    if targets and (wrong := {architecture, device.architecture()} - targets):
        raise ValueError(
            "The kernels are made for the default device, or for sm_90 if that is no GPU. Here "
            f"that gives sm_{min(wrong)}, but this call is being compiled for sm_{min(targets)}. "
            'Trace and compile it inside `jax.default_device(gpu)`, or use implementation="xla".'
        )
    return [operand]


# The identity, with a lowering that checks the target, which isn't known until then.
_on_cuda = Primitive("on_cuda")
_on_cuda.def_abstract_eval(lambda operand, architecture: operand)
_on_cuda.def_impl(jax.jit(_on_cuda.bind, static_argnames="architecture"))
mlir.register_lowering(_on_cuda, _refuse_platform)
mlir.register_lowering(_on_cuda, _check_architecture, platform="cuda")


def _own_buffers(arrays: Sequence[Array]) -> list[Array]:
    """Keeps XLA from fusing a slice or an update into the kernel's call.

    The kernel would get a pointer into a larger buffer, which Mosaic GPU refuses unless it is
    aligned, and on JAX 0.11 the call would lose its aliases. XLA sees through a shared barrier.
    """
    return [lax.optimization_barrier(x) for x in arrays]


def launch(
    body: Callable[..., None],
    inputs: Sequence[Array],
    *,
    outputs: Sequence[Any],
    blocks: int,
    aliases: Mapping[int, int] | None = None,
    scratch: Sequence[Any] = (),
    warpgroups: int = 1,
    interpret: bool = False,
    **compiler_params: Any,
) -> tuple[Array, ...]:
    """Runs `body(*inputs, *outputs, *scratch)`, all as refs, in each of `blocks` blocks.

    `outputs` give the shapes and dtypes of the results. `aliases` maps the position of an input
    to that of an output that starts as it, and overwrites it if nothing else needs it; the body
    gets the same ref for both.
    """
    if blocks > MAX_BLOCKS:
        raise ValueError(f"{body.__name__}: needs {blocks} blocks, but CUDA allows {MAX_BLOCKS}.")
    aliases = dict(aliases or {})
    # A ref's type has its operand's mesh. Outside that mesh, `zeros_like` would emit a `reshard`.
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in inputs)]
    device_mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])

    def kernel(*refs: Ref) -> None:
        arguments = list(refs)
        for source, target in aliases.items():
            arguments[len(inputs) + target] = refs[source]
        token = _interpreting.set(interpret)
        try:
            with jax.sharding.use_abstract_mesh(device_mesh):
                bound = functools.partial(body, *arguments)
                pl.run_scoped(bound, *scratch, collective_axes="warpgroup")
        finally:
            _interpreting.reset(token)

    if not interpret:
        checked = _on_cuda.bind(inputs[0], architecture=device.architecture())
        inputs = _own_buffers([checked, *inputs[1:]])
    mesh = plgpu.Mesh(
        grid=(blocks,), grid_names=("block",), num_threads=warpgroups, thread_name="warpgroup"
    )
    with jax.numpy_dtype_promotion("standard"):
        results = _launch(
            mesh,
            kernel,
            inputs,
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
            input_output_aliases=aliases,
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Warpgroup, **compiler_params
            ),
            name=re.sub(r"\W", "_", body.__name__, flags=re.ASCII),  # A PTX identifier.
            interpret=interpret,
        )
    return tuple(results if interpret else _own_buffers(results))
