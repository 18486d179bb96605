"""Reruns the tests marked `every_architecture`, in one process for each other GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from pallas_ops.core import device
from tests.support import gpu_compiler

TESTS = Path(__file__).parent
OTHERS = [
    name
    for name in gpu_compiler.GPUS
    if name != gpu_compiler.architecture
    and gpu_compiler.capability(name) >= device.OLDEST_ARCHITECTURE
]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", OTHERS)
def test_kernels_compile_for(architecture, pytestconfig):
    gpu_compiler.gpu_devices()  # Skips without the compiler.
    # Collecting only these files spares each process the imports of all the others.
    files = [x for x in TESTS.rglob("test_*.py") if "mark.every_" + "architecture" in x.read_text()]
    # sm_100 has the limits of sm_90, for which the slow tests have been compiled already.
    tier = ["--full"] if pytestconfig.option.full else ["--slow"] * (architecture != "sm_100")
    options = [*tier, "-m", "every_architecture", "--architecture", architecture]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options, *files]
    done = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
