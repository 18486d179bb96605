"""Quantisation, and weights that are packed in a few bits."""
