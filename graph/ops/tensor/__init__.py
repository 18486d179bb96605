"""Ops that create, convert, index and rearrange tensors, and those on sequences and strings."""
