"""Training inside a graph: optimisers, gradients, and what loaders record for `training=`."""

from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from ..ir import Graph
from ..op import Array, Context, MaybeStatic, OnnxOp, Op, Statistic, Value, to_device

_DOMAIN = "ai.onnx.preview.training"


class _Optimiser(Op):
    norm_coefficient: float = 0.0

    onnx_domain = _DOMAIN
    accumulators: ClassVar[int] = 1

    def apply(self, rate: Array, count: Array, *tensors: Array) -> tuple[Array, ...]:
        group = 2 + self.accumulators
        number, left_over = divmod(len(tensors), group)
        if left_over or not number:
            raise ValueError(f"needs {group} inputs for each tensor, got {len(tensors)} in all")
        results = []
        for x, gradient, *accumulators in (tensors[i::number] for i in range(number)):
            gradient = gradient + self.norm_coefficient * x
            scalars = (scalar.reshape(()).astype(x.dtype) for scalar in (rate, count))
            results.append(self.step(*scalars, x, gradient, *accumulators))
        return tuple(result for column in zip(*results, strict=True) for result in column)

    def step(self, *arguments: Any, **_: Any) -> tuple[Array, ...]:
        """One tensor and its accumulators after a step along the regularised gradient."""
        raise NotImplementedError


class Adagrad(_Optimiser, OnnxOp):
    """A step of Adagrad. The accumulator is the sum of squared gradients.

    `tensors` are all weights, all their gradients, then each accumulator of all of them. The
    results are the new weights, then the new accumulators, in the same order.
    """

    decay_factor: float = 0.0
    epsilon: float = 1e-6

    def step(self, rate: Array, count: Array, x: Array, g: Array, h: Array) -> tuple[Array, ...]:
        h = h + g * g
        return x - rate / (1 + count * self.decay_factor) * g / (jnp.sqrt(h) + self.epsilon), h


class Adam(_Optimiser, OnnxOp):
    """A step of Adam, called as `Adagrad` is. The accumulators are the first and second moments."""

    alpha: float = 0.9
    beta: float = 0.999
    epsilon: float = 1e-6
    norm_coefficient_post: float = 0.0

    accumulators = 2

    def step(
        self, rate: Array, count: Array, x: Array, g: Array, v: Array, h: Array
    ) -> tuple[Array, ...]:
        v = self.alpha * v + (1 - self.alpha) * g
        h = self.beta * h + (1 - self.beta) * g * g
        t = jnp.maximum(count, 1)
        rate = rate * jnp.where(count > 0, jnp.sqrt(1 - self.beta**t) / (1 - self.alpha**t), 1)
        x = x - rate * v / (jnp.sqrt(h) + self.epsilon)
        return (1 - self.norm_coefficient_post) * x, v, h


class Momentum(_Optimiser, OnnxOp):
    """A step of SGD, called as `Adagrad` is. The accumulator becomes `alpha · v + beta · grad`."""

    alpha: float = 0.9
    beta: float = 1.0
    mode: Literal["standard", "nesterov"] = "standard"

    def step(self, rate: Array, count: Array, x: Array, g: Array, v: Array) -> tuple[Array, ...]:
        v = self.alpha * v + jnp.where(count > 0, self.beta * g, g)
        return x - rate * (g + self.alpha * v if self.mode == "nesterov" else v), v


class StopGradient(Op):
    """Its input, through which no gradient flows: PyTorch's `detach`."""

    folds = True
    differentiable = False

    def apply(self, x: Value) -> Value:
        # Static values stay NumPy arrays, so that they may still decide a shape.
        return jax.tree.map(
            lambda y: jax.lax.stop_gradient(y) if isinstance(y, jax.Array) else y, x
        )


class Gradient(OnnxOp):
    """The gradient of the sum of `body`'s result in each input but the last `num_zs`.

    In an ONNX file, `body` is the part of the graph from the tensors `xs` and `zs` to `y`.
    """

    body: Graph
    num_zs: int = 0

    onnx_domain = _DOMAIN

    def apply(self, *inputs: Array, context: Context) -> tuple[Array, ...]:
        split = len(inputs) - self.num_zs

        def total(xs: tuple[Array, ...]) -> Array:
            (y,) = context.run(self.body, *xs, *inputs[split:])
            return to_device(y).sum()

        return jax.grad(total)(inputs[:split])


class ByMode(Op):
    """One of its inputs, as the model's `training` says. The compiler drops the other."""

    def apply(self, evaluation: MaybeStatic, training: MaybeStatic, *, context: Context) -> Value:
        return training if context.training else evaluation


class Assign(Op):
    """Returns `x` and updates `state`. The other inputs are buffers, then their next values."""

    def apply(self, x: MaybeStatic, *buffers_and_values: Statistic) -> tuple[Value, ...]:
        return x, *buffers_and_values[len(buffers_and_values) // 2 :]
