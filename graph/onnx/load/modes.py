"""Gives a loaded node what its file records about training: modes, and where gradients stop."""

import dataclasses

from ... import ops
from ...ir import Tensor
from ...op import OnnxNode, Op
from ..records import Settings
from ..roles.uses import producer


def with_gradient_settings(op: Op, settings: Settings) -> Op:
    if type(op) is ops.Identity and settings.get("stop_gradient"):
        return ops.StopGradient()
    if type(op) is ops.Gather and "padding_idx" in settings:
        return dataclasses.replace(op, padding_idx=settings["padding_idx"])
    return op


def following_training(op: Op, node: OnnxNode, settings: Settings) -> Op:
    """`op` without the mode that it was exported in, unless `settings` says that it keeps one."""
    mode = bool(settings["training_mode"]) if "training_mode" in settings else None
    if isinstance(op, ops.Dropout):
        _, ratio, given_mode, *_ = *node.inputs, None, None
        # A mode that the model takes as an input, or computes, is left to its caller.
        if given_mode is not None and constant_behind(given_mode) is None:
            return op
        del node.inputs[2:]
        constant = None if ratio is None else constant_behind(ratio)
        drops_nothing = op.p == 0 if ratio is None else constant and not constant.value.any()
        return dataclasses.replace(op, training_mode=False if drops_nothing else mode)
    if isinstance(op, ops.BatchNormalization):
        return dataclasses.replace(op, training_mode=mode, unbiased=bool(settings.get("unbiased")))
    return op


def constant_behind(tensor: Tensor) -> ops.Constant | None:
    """The constant that a tensor is, but for casts and reshapes."""
    node = tensor.node
    if node.op.onnx_name in ("Cast", "CastLike", "Identity"):
        node = producer(node, 0)
    return node.op if isinstance(node.op, ops.Constant) else None
