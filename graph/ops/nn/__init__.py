"""Activations, norms, and the dense and recurrent layers."""
