"""Pallas GPU kernels for JAX, with forward and backward passes."""
