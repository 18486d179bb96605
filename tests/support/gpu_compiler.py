"""Compiles JAX functions for an NVIDIA GPU on a machine that has none.

Mosaic GPU remembers the first architecture that it sees, so a process has one: `--architecture`.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import math
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import types
import uuid
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src import config
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.sharding import AxisType, Mesh, NamedSharding

from .hlo import count_launches


class Gpu(NamedTuple):
    """Datasheet figures, which XLA's cost model reads."""

    name: str
    multiprocessors: int
    threads: int  # On one multiprocessor, as are the next two.
    blocks: int
    shared_kib: int
    gigabytes_per_second: int
    l2_mib: int
    memory_gib: int


GPUS = {
    "sm_80": Gpu("NVIDIA A100-SXM4-80GB", 108, 2048, 32, 164, 2039, 40, 80),
    "sm_90": Gpu("NVIDIA H100 80GB HBM3", 132, 2048, 32, 228, 3352, 50, 80),
    "sm_100": Gpu("NVIDIA B200", 148, 2048, 32, 228, 7672, 126, 178),
    "sm_120": Gpu("NVIDIA RTX PRO 6000 Blackwell", 188, 1536, 24, 100, 1792, 128, 96),
}
REGISTER_FILE = 65536  # 32-bit registers on one multiprocessor, and the most for one block.
MAX_THREADS = 1024
RESERVED_SHARED_BYTES = 1024  # CUDA's own, in each block.

CACHE_VARIABLE = "PALLAS_OPS_TEST_KERNELS"  # Names a folder in which processes share kernels.

architecture = "sm_90"  # Set once, before anything is compiled.


def capability(name=None):
    """90 for "sm_90". By default, that of the architecture that is compiled for."""
    return int((name or architecture).removeprefix("sm_"))


@functools.cache
def _ptxas():
    wheels = (path for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/ptxas"))
    return next(wheels, None) or shutil.which("ptxas")


def missing_compiler():
    """Why nothing can be compiled for a GPU here, or None."""
    if _ptxas() and any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
        return None
    return "the GPU compiler needs Linux and jax-cuda13-plugin, jax-cuda13-pjrt, nvidia-cuda-nvcc"


@functools.cache
def gpu_devices(count=1):
    """Devices that can be compiled for, but hold no data and run nothing."""
    if reason := missing_compiler():
        import pytest  # The benchmarks use this module too.

        pytest.skip(reason)
    gpu = GPUS[architecture]
    major, minor = divmod(capability(), 10)
    target = f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
        gpu_device_info {{
            cuda_compute_capability {{
                major: {major} minor: {minor}
                feature_extension: {"ACCELERATED_FEATURES" if major >= 9 else "NONE"}
            }}
            core_count: {gpu.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
            threads_per_warp: 32 threads_per_block_limit: {MAX_THREADS}
            threads_per_core_limit: {gpu.threads}
            registers_per_core_limit: {REGISTER_FILE} registers_per_block_limit: {REGISTER_FILE}
            shared_memory_per_block: 49152 shared_memory_per_core: {gpu.shared_kib << 10}
            shared_memory_per_block_optin: {(gpu.shared_kib << 10) - RESERVED_SHARED_BYTES}
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            memory_bandwidth: {gpu.gigabytes_per_second * 10**9} l2_cache_size: {gpu.l2_mib << 20}
            device_memory_size: {gpu.memory_gib << 30}
        }}"""
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    ).devices


def gpu_mesh(axis_type=AxisType.Auto, **sizes):
    """A mesh of absent GPUs, such as `gpu_mesh(data=2, model=2)`."""
    devices = np.reshape(gpu_devices(math.prod(sizes.values())), tuple(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(axis_type,) * len(sizes))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One compiled Mosaic GPU kernel."""

    name: str
    ptx: str = dataclasses.field(repr=False)
    blocks: int
    threads: int
    shared_bytes: int
    parameters: tuple[int, ...]  # For each PTX parameter, its place among the inputs and outputs.

    @functools.cached_property
    def _assembler_log(self):
        target = re.search(r"\.target (\w+)", self.ptx)[1]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(self.ptx)
            command = [_ptxas(), "-v", f"-arch={target}", "kernel.ptx"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        return done.stderr

    @property
    def registers(self):
        """For each thread."""
        return max(map(int, re.findall(r"Used (\d+) registers", self._assembler_log)))

    @property
    def spill_bytes(self):
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self._assembler_log)))

    @property
    def resident_blocks(self):
        """How many blocks fit on one multiprocessor at once."""
        gpu = GPUS[architecture]
        return min(
            gpu.blocks,
            gpu.threads // self.threads,
            REGISTER_FILE // (-(-self.registers // 8) * 8 * self.threads),  # Granted by eights.
            (gpu.shared_kib << 10) // (self.shared_bytes + RESERVED_SHARED_BYTES),
        )

    def widths(self, op):
        """How many global loads ("ld") or stores ("st") of each width in bytes the PTX has."""
        found = re.findall(rf"\b{op}\.global\S*?(?:\.v(\d))?\.[bsuf](\d+)\s", self.ptx)
        return Counter(int(lanes or 1) * int(bits) // 8 for lanes, bits in found)

    def check_launch_limits(self):
        """The compiler accepts some launches that CUDA would refuse."""
        shared_limit = (GPUS[architecture].shared_kib << 10) - RESERVED_SHARED_BYTES
        always_fits = 256 * self.threads <= REGISTER_FILE  # Saves a run of the assembler.
        if self.threads > MAX_THREADS or self.shared_bytes > shared_limit:
            raise AssertionError(f"{self} can't be launched on {architecture}")
        if not always_fits and self.registers * self.threads > REGISTER_FILE:
            raise AssertionError(f"{self} can't be launched with {self.registers} registers")


def _read_kernel(ptx_path):
    """The launch is in the host code, as it stands once the kernel has been outlined."""
    values = {}
    with ptx_path.with_suffix(".mlir-passes.log").open() as log:
        for line in log:
            if "gpu.launch_func" in line:
                break
            if "IR Dump" in line:
                values.clear()
            elif match := re.match(r"\s*(%\w+) = (.*)", line):
                values.setdefault(match[1], match[2])

    def operands(pattern):
        found = re.search(pattern, line)
        return [values[name].split()[1] for name in re.findall(r"%\w+", found[1] if found else "")]

    def position(pointer):  # A parameter is loaded from `buffers[position]`.
        return int(re.search(r"\[(\d+)\]", values[pointer])[1]) if pointer in values else 0

    ptx = ptx_path.read_text()
    blocks, *other_axes = map(int, operands(r"blocks in \((.*?)\)"))
    if other_axes != [1, 1]:
        raise AssertionError("the grid has several axes, and only the first may pass 65535")
    kernel = Kernel(
        name=re.search(r"\.entry (\w+?)(_mosaic_gpu_kernel\w*)?\(", ptx)[1],
        ptx=ptx,
        blocks=blocks,
        threads=math.prod(map(int, operands(r"threads in \((.*?)\)"))),
        shared_bytes=sum(map(int, operands(r"dynamic_shared_memory_size (\S+)"))),
        parameters=tuple(map(position, operands(r"args\((.*?)\)"))),
    )
    kernel.check_launch_limits()
    return kernel


@dataclasses.dataclass(frozen=True)
class Program:
    """One compiled function. A kernel that is launched twice is in `kernels` once."""

    memory: Any  # XLA's analysis: `temp_size_in_bytes`, `alias_size_in_bytes` and so on.
    hlo: str = dataclasses.field(repr=False)
    kernels: list[Kernel]

    @property
    def launches(self):
        return count_launches(self.hlo)


@contextlib.contextmanager
def _dumping():
    """Has Mosaic GPU dump into a new folder, and hides its complaint that nvdisasm is missing."""
    # The filter is a process of its own so that the message of a fatal error survives.
    command = ["grep", "-Ev", r"nvdisasm|Source Location Trace|gpu/dump\.cc|^$"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2) as quiet,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder),
    ):
        stderr = os.dup(2)
        os.dup2(quiet.stdin.fileno(), 2)
        try:
            yield Path(folder)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


@contextlib.contextmanager
def _optimising():
    """A GPU's program is always what a user would get, whatever a test has set for the CPU."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        with config.optimization_level("UNKNOWN"):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@contextlib.contextmanager
def _on_the_absent_gpu():
    """Yields a list that gets a digest of each kernel that is lowered."""
    digests, salt = [], uuid.uuid4().bytes

    def salted_hash(module):  # A kernel is compiled, and so dumped, only when its hash is new.
        digests.append(hashlib.sha256(module).digest())
        return hashlib.sha256(salt + module)

    with (
        mock.patch.object(mosaic_core, "hashlib", types.SimpleNamespace(sha256=salted_hash)),
        jax.default_device(gpu_devices()[0]),  # Mosaic GPU takes the architecture from it.
        _optimising(),
    ):
        yield digests


def _lower(function, args, jit_options):
    """Returns the lowered function, and a digest of each kernel in it."""
    [device] = gpu_devices()
    make_sharding = getattr(jax.sharding, "make_single_device_sharding", None)
    on_one_device = (make_sharding or jax.sharding.SingleDeviceSharding)(device)

    def abstract(x):
        sharding = getattr(x, "sharding", None)
        is_placed = isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)
        sharding = sharding if is_placed else on_one_device
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    with _on_the_absent_gpu() as digests:
        jitted = jax.jit(lambda *args: function(*args), **jit_options)
        return jitted.lower(*jax.tree.map(abstract, args)), tuple(digests)


def _compile(lowered):
    with _dumping() as folder, _on_the_absent_gpu():  # Automatic sharding lowers kernels here.
        compiled = lowered.compile()
        dumps = sorted(folder.glob("*.ptx"), key=lambda path: int(path.stem.rsplit("_")[-1]))
        kernels = [_read_kernel(path) for path in dumps]
    return Program(compiled.memory_analysis(), compiled.as_text(), kernels)


def compile_for_gpu(function, *args, **jit_options):
    """Compiles `function`. Only the shapes, dtypes and `NamedSharding`s of `args` are used."""
    return _compile(_lower(function, args, jit_options)[0])


_kernels = {}


def compile_kernel(function, *args):
    """The one kernel that `function` launches. Equal kernels are compiled once in a test run."""
    with config.traceback_in_locations_limit(0):  # Or each caller would get another digest.
        lowered, [digest] = _lower(function, args, {"keep_unused": True})
    if digest not in _kernels:
        _kernels[digest] = _shared(digest, lambda: _compile(lowered).kernels[0])
    return _kernels[digest]


def _shared(digest, make):
    """`make()`, unless another process has made it already."""
    if not (folder := os.environ.get(CACHE_VARIABLE)):
        return make()
    path = Path(folder, f"{architecture}-{jax.__version__}-{digest.hex()}")
    if not path.exists():
        draft = path.with_name(uuid.uuid4().hex)
        draft.write_bytes(pickle.dumps(make()))
        draft.replace(path)
    return pickle.loads(path.read_bytes())
