"""An Op IR that compiles to jitted, differentiable JAX functions."""
