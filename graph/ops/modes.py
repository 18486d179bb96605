"""Ops for a model that runs one program in training and another in evaluation.

Only loaders record them.
"""

from ..op import Context, MaybeStatic, OnnxValue, OnnxWriter, Op, Statistic, Value


class ByMode(Op):
    """One of its inputs, as the model's `training` says. The compiler drops the other."""

    def apply(self, evaluation: MaybeStatic, training: MaybeStatic, *, context: Context) -> Value:
        return training if context.training else evaluation


class Assign(Op):
    """Returns `x` and updates `state`. The other inputs are buffers, then their next values."""

    def apply(self, x: MaybeStatic, *buffers_and_values: Statistic) -> tuple[Value, ...]:
        return x, *buffers_and_values[len(buffers_and_values) // 2 :]

    def to_onnx(self, w: OnnxWriter, x: OnnxValue, *buffers_and_values: OnnxValue) -> OnnxValue:
        return x
