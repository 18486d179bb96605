"""Whether this machine can run the kernels. Pallas is imported only to answer that for a GPU."""

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType

import jax

KERNELS = "compaction", "cross_entropy", "distillation", "elementwise"
# Before 0.11, Mosaic GPU emits an instruction that sm_80 lacks, and aborts the process.
OLDEST_ARCHITECTURE = 80 if jax.__version_info__ >= (0, 11) else 90


def default_gpu() -> jax.Device | None:
    """The default device if it is a GPU, else None."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return device if device.platform in ("gpu", "cuda", "rocm") else None


def architecture() -> int:
    """What Mosaic GPU compiles for: the default GPU's, or else sm_90."""
    return 90 if (gpu := default_gpu()) is None else architecture_of(gpu)


def architecture_of(gpu: jax.Device) -> int:
    """90 for sm_90, and 0 for a GPU that isn't NVIDIA's."""
    major, dot, minor = str(getattr(gpu, "compute_capability", "")).partition(".")
    return 10 * int(major) + int(minor) if dot else 0


def unsupported_gpu() -> str | None:
    """Why the default GPU can't run the kernels, or None."""
    if architecture() >= OLDEST_ARCHITECTURE:
        return None
    return (
        f"JAX {jax.__version__} needs an NVIDIA GPU of sm_{OLDEST_ARCHITECTURE} or later for the "
        f"kernels, but the default device is {default_gpu()!r}"
    )


def kernels(name: str) -> ModuleType:
    """The module `name` of `pallas_ops.kernels`, imported now."""
    return importlib.import_module(f"..kernels.{name}", __package__)


@functools.cache
def import_failure() -> str | None:
    """Why the kernels can't be imported, or None. They use private parts of JAX."""
    try:
        for name in KERNELS:
            kernels(name)
    except Exception as error:  # A changed JAX can fail in any way.
        return f"the kernels can't be imported with JAX {jax.__version__} ({error!r})"
    return None


def cuda_roots() -> list[Path]:
    """Where Mosaic GPU looks for libdevice. It doesn't read `--xla_gpu_cuda_data_dir`."""
    in_wheels = "nvidia/cu13", "nvidia/cuda_nvcc", "jax_plugins/*/cuda"
    wheels = [x for folder in sys.path for pattern in in_wheels for x in Path(folder).glob(pattern)]
    return [*map(Path, ("cuda_sdk_lib", "/usr/local/cuda", "/opt/cuda", sys.prefix)), *wheels]


@functools.cache
def missing_libdevice() -> str | None:
    """Why the kernels can't be linked, or None."""
    if any((root / "nvvm/libdevice/libdevice.10.bc").is_file() for root in cuda_roots()):
        return None
    return (
        "Mosaic GPU can't find CUDA's libdevice.10.bc. Install the extra `cuda` or `cuda12`, or "
        "link the CUDA toolkit to /usr/local/cuda"
    )
