"""The proof of kernels without a GPU: interpret them, compile them, and execute their PTX."""

from .execution import Run, executing_ptx, interpreting
from .gpu_compiler import Kernel, Program, compile_for_gpu, gpu_devices, gpu_mesh
from .ptx import Counts, Fault, execute

__all__ = [
    "Counts",
    "Fault",
    "Kernel",
    "Program",
    "Run",
    "compile_for_gpu",
    "execute",
    "executing_ptx",
    "gpu_devices",
    "gpu_mesh",
    "interpreting",
]
