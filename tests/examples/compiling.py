"""For tests that spend their time compiling small programs, and hardly any running them."""

import jax
import pytest


@pytest.fixture
def unoptimised(monkeypatch):
    """Turns off LLVM's optimiser, here and in subprocesses."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
