"""Arithmetic, logic, reductions, linear algebra and Fourier transforms."""
