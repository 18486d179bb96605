"""These tests compile a thousand tiny programs and run each once, so LLVM needn't optimise them."""

import jax
import pytest

# They pin down roundings and NaNs, which optimised machine code could treat otherwise.
ALWAYS_OPTIMISED = "test_narrow_types", "test_odd_values"
FLAG = "jax_disable_most_optimizations"


@pytest.fixture(autouse=True)
def unoptimised_machine_code(request):
    """XLA's own passes still run. For kernels, with `--full` and in ONNX's suite, so do LLVM's."""
    before, has_kernels = jax.config.read(FLAG), request.node.get_closest_marker("on_device")
    if not (has_kernels or request.config.option.full or request.path.stem in ALWAYS_OPTIMISED):
        jax.config.update(FLAG, True)
    yield
    jax.config.update(FLAG, before)
