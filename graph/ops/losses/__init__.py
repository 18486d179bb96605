"""Losses: the fused ones of `pallas_ops`, and ONNX's."""
