"""What every test shares: the devices, the options, and a fixture for each implementation."""

import atexit
import contextlib
import gc
import os
import re
import sys
import tempfile

# Each interpreted warpgroup blocks one of XLA's threads; with too few, JAX 0.10 hangs.
os.environ.setdefault("PJRT_NPROC", "16")
# The suite is the same on every machine. `benchmarks.gpu` runs `-m on_device` on a GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Processes share the GPU.
os.environ.pop("PALLAS_OPS_IMPLEMENTATION", None)

import jax
import pytest

from pallas_ops.core import dispatch
from tests import support
from tests.support import gpu_compiler

SLOW_FILE = re.compile(r"^pytestmark = \[?\s*pytest\.mark\.slow\b", re.MULTILINE)

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(50_000)  # Tracing makes objects so fast that the default wastes time.


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--full", action="store_true", help="--slow, and the tests marked full too")
    parser.addoption(
        "--architecture",
        choices=gpu_compiler.GPUS,
        default=gpu_compiler.architecture,
        help="the GPU that kernels are compiled for",
    )


def pytest_configure(config):
    gpu_compiler.architecture = config.getoption("--architecture")
    config.option.slow |= config.option.full
    if gpu_compiler.CACHE_VARIABLE not in os.environ:  # Workers and subprocesses inherit it.
        folder = tempfile.TemporaryDirectory(prefix="kernels-")
        config.add_cleanup(folder.cleanup)
        os.environ[gpu_compiler.CACHE_VARIABLE] = folder.name
    if os.environ["JAX_PLATFORMS"] != "cpu":  # A GPU would multiply float32 as TF32.
        jax.config.update("jax_default_matmul_precision", "highest")


def pytest_ignore_collect(collection_path, config):
    """A file that is slow as a whole may import packages that the quick tier doesn't install."""
    if config.option.slow or collection_path.suffix != ".py":
        return None
    return bool(SLOW_FILE.search(collection_path.read_text("utf-8"))) or None


def pytest_itemcollected(item):
    if hasattr(item, "callspec") and item.callspec.params.get("implementation") == "mosaic_gpu":
        item.add_marker("on_device")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("full"):
            return config.option.full
        return config.option.slow or not item.get_closest_marker("slow")

    config.hook.pytest_deselected(items=[x for x in items if not is_wanted(x)])
    # The top folder's tests are the longest. Left for last, they would leave other cores idle.
    items[:] = sorted(filter(is_wanted, items), key=lambda x: x.path.parent.name != "tests")


@pytest.fixture(autouse=True, scope="module")
def _frozen_survivors():
    """What outlives a module is mostly JAX's caches, which every collection would search again."""
    yield
    gc.collect()
    gc.freeze()


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    if "PYTEST_XDIST_WORKER" in os.environ:  # It has reported by then, and freeing takes seconds.
        atexit.register(os._exit, 0)


def _fail_skip_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """A CUDA error would fail every later test in its process, so xdist has to start another."""
    if "PYTEST_XDIST_WORKER" in os.environ and "CUDA_ERROR_" in report.longreprtext:
        print(report.longreprtext, file=sys.__stderr__, flush=True)
        os._exit(1)


@pytest.fixture
def unoptimised(request, monkeypatch):
    """Skips LLVM's optimiser, here and in subprocesses, but none of XLA's own passes.

    That is much of the time of a test that runs a small program once. `--full` skips nothing.
    """
    is_skipped = not request.config.option.full and jax.default_backend() == "cpu"
    # The level changes nothing on a CPU. Unlike the flag it is part of the key of JAX's caches, so
    # no other test is handed an unoptimised program.
    settings = {"jax_disable_most_optimizations": True, "jax_optimization_level": "O0"}
    before = {name: jax.config.values[name] for name in settings if is_skipped}
    for name in before:
        monkeypatch.setenv(name.upper(), str(settings[name]))
        jax.config.update(name, settings[name])
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture(params=dispatch.IMPLEMENTATIONS)
def implementation(request):
    """Each implementation's name, which is also the default while the test runs.

    The interpreter detects races. Kernels run on the GPU, or without one their PTX is executed.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(dispatch.default_implementation(request.param))
        if request.param == "interpret":
            stack.enter_context(support.interpreting())
        elif request.param == "mosaic_gpu" and jax.default_backend() != "gpu":
            stack.enter_context(support.executing_ptx())
        yield request.param


@pytest.fixture
def x64():
    """Sets the global flag, because the interpreter's threads don't see `jax.enable_x64`."""
    before = jax.config.x64_enabled
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)
