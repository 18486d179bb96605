"""A fixture for the tests that compile a program to run it once, on a few numbers."""

import jax
import pytest

# The level changes nothing on a CPU. Unlike the flag it is part of the key of JAX's caches, so no
# other test is handed an unoptimised program.
_UNOPTIMISED = {"jax_disable_most_optimizations": True, "jax_optimization_level": "O0"}


@pytest.fixture
def unoptimised(request):
    """Skips LLVM's optimiser, which is most of a compile, but not XLA's. `--full` keeps both."""
    settings = {} if request.config.option.full else _UNOPTIMISED
    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)
