"""Which of a model's stored tensors are parameters, buffers, constants, or tied to another."""
