"""ONNX's recurrent layers. Each direction is one `lax.scan`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import lax

from ...op import Array, OnnxOp
from ..common import require_float, require_shape

Activation = Callable[[Array], Array]
States = tuple[Array, ...]

_ACTIVATIONS: dict[str, Any] = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "softsign": jax.nn.soft_sign,
    "softplus": jax.nn.softplus,
    "elu": lambda x, alpha=1.0: jax.nn.elu(x, alpha),
    "leakyrelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "thresholdedrelu": lambda x, alpha=1.0: jnp.where(x > alpha, x, 0),
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: alpha * jnp.tanh(beta * x),
    "hardsigmoid": lambda x, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1),
}


class _Recurrent(OnnxOp):
    """What `Rnn`, `Gru` and `Lstm` share."""

    hidden_size: int | None = None
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    layout: Literal[0, 1] = 0
    activations: tuple[str, ...] = ()
    activation_alpha: tuple[float, ...] = ()
    activation_beta: tuple[float, ...] = ()
    clip: float | None = None

    gates: ClassVar[int]
    default_activations: ClassVar[tuple[str, ...]]

    @property
    def directions(self) -> tuple[bool, ...]:
        """For each direction, whether it runs backwards."""
        return {"forward": (False,), "reverse": (True,)}.get(self.direction, (False, True))

    def validate(self) -> None:
        needed = len(self.default_activations) * len(self.directions)
        if 0 < len(self.activations) < needed:
            raise ValueError(f"activations must have {needed} names, got {self.activations}.")
        for name in self.activations:
            if name.lower() not in _ACTIVATIONS:
                raise ValueError(f"activations has the unknown function {name!r}.")

    def _functions(self, direction: int) -> list[Activation]:
        """One direction's activations. Alphas and betas go, in order, to those that take them."""
        supply = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}
        functions: list[Activation] = []
        for name in self.activations or self.default_activations * 2:
            function = _ACTIVATIONS[name.lower()]
            takes = [key for key in inspect.signature(function).parameters if supply.get(key)]
            functions.append(functools.partial(function, **{k: supply[k].pop(0) for k in takes}))
        count = len(self.default_activations)
        return functions[direction * count :][:count]

    def clipped(self, x: Array) -> Array:
        return x if self.clip is None else jnp.clip(x, -self.clip, self.clip)

    def step(self, functions: list[Activation], states: States, x: Array, *weights: Any) -> States:
        """The next states, from the projected input, `r`, its bias and any extra weights."""
        raise NotImplementedError

    def apply(
        self,
        x: Array,
        w: Array,
        r: Array,
        b: Array | None = None,
        sequence_lens: Array | None = None,
        initial_h: Array | None = None,
    ) -> tuple[Array, ...]:
        return self.run(x, w, r, b, sequence_lens, {"initial_h": initial_h})

    def run(
        self,
        x: Array,
        w: Array,
        r: Array,
        b: Array | None,
        lengths: Array | None,
        initial: dict[str, Array | None],
        *extras: Array | None,
    ) -> tuple[Array, ...]:
        require_float(x)
        if x.ndim != 3:
            raise ValueError("needs an input with a time, a batch and a feature axis")
        x = x.swapaxes(0, self.layout)
        steps, batch, features = x.shape
        count, hidden = len(self.directions), self.hidden_size or r.shape[-1]
        rows = self.gates * hidden
        require_shape("w", w, (count, rows, features))
        require_shape("r", r, (count, rows, hidden))
        require_shape("b", b, (count, 2 * rows))
        require_shape("sequence_lens", lengths, (batch,))
        state_shape = (batch, count, hidden) if self.layout else (count, batch, hidden)
        for name, state in initial.items():
            require_shape(name, state, state_shape)
        b = jnp.zeros((count, 2 * rows)) if b is None else b
        # A scan's carry must vary as `x` does inside `shard_map`, and zeros made from `x` do.
        zeros = jnp.zeros_like(x, shape=state_shape)
        states = [
            (zeros if s is None else zeros + s).swapaxes(0, self.layout) for s in initial.values()
        ]
        active = None if lengths is None else (jnp.arange(steps)[:, None] < lengths)[..., None]

        def one_direction(d: int) -> tuple[Array, ...]:
            own = jax.tree.map(lambda v: v[d].astype(x.dtype), (w, r, b, states, extras))
            w_d, r_d, b_d, start, extras_d = own
            functions = self._functions(d)

            def body(old: States, now: tuple[Array, Array | None]) -> tuple[States, Array]:
                projected, is_active = now
                new = self.step(functions, old, projected, r_d, b_d[rows:], *extras_d)
                if is_active is None:
                    return new, new[0]
                kept = jax.tree.map(functools.partial(jnp.where, is_active), new, old)
                return kept, jnp.where(is_active, new[0], 0)

            inputs = x @ w_d.T + b_d[:rows], active
            final, ys = lax.scan(body, tuple(start), inputs, reverse=self.directions[d])
            return ys, *final

        ys, *finals = zip(*map(one_direction, range(count)), strict=True)
        y = jnp.moveaxis(jnp.stack(ys, 1), 2, 0 if self.layout else 2)
        return y, *(jnp.stack(final, self.layout) for final in finals)


class Rnn(_Recurrent):
    """ONNX's `RNN`: `h = f(w·x + r·h + b)`. The results are every step's `h` and the last one.

    With `layout` 0, `x` is `[time, batch, features]`, the steps `[time, direction, batch, hidden]`
    and a state `[direction, batch, hidden]`. With `layout` 1 the batch comes first in each. Steps
    past a sample's `sequence_lens` give zeros and leave its state alone.
    """

    onnx_name = "RNN"
    gates = 1
    default_activations = ("Tanh",)

    def step(self, functions: list[Activation], states: States, x: Array, *weights: Any) -> States:
        (f,), (h,), (r, bias) = functions, states, weights
        return (f(self.clipped(x + h @ r.T + bias)),)


class Gru(_Recurrent):
    """A gated recurrent unit, with the layouts and results of `Rnn`.

    Its gates are in the order update, reset, hidden. PyTorch's has `linear_before_reset`.
    """

    linear_before_reset: bool = False

    onnx_name = "GRU"
    gates = 3
    default_activations = ("Sigmoid", "Tanh")

    def step(self, functions: list[Activation], states: States, x: Array, *weights: Any) -> States:
        (f, g), (h,) = functions, states
        x_gates, x_new = jnp.split(x, [2 * h.shape[1]], -1)
        (r_gates, r_new), (b_gates, b_new) = (jnp.split(v, [2 * h.shape[1]]) for v in weights)
        update, reset = jnp.split(f(self.clipped(x_gates + h @ r_gates.T + b_gates)), 2, -1)
        if self.linear_before_reset:
            recurrent = reset * (h @ r_new.T + b_new)
        else:
            recurrent = (reset * h) @ r_new.T + b_new
        return ((1 - update) * g(self.clipped(x_new + recurrent)) + update * h,)


class Lstm(_Recurrent):
    """Long short-term memory, with the layouts and results of `Rnn`, and then the last cell state.

    Its gates are in the order input, output, forget, cell. `p` holds the peepholes of the first
    three. `input_forget` makes the forget gate `1 − input`.
    """

    input_forget: bool = False

    onnx_name = "LSTM"
    gates = 4
    default_activations = ("Sigmoid", "Tanh", "Tanh")

    def apply(
        self,
        x: Array,
        w: Array,
        r: Array,
        b: Array | None = None,
        sequence_lens: Array | None = None,
        initial_h: Array | None = None,
        initial_c: Array | None = None,
        p: Array | None = None,
    ) -> tuple[Array, ...]:
        require_shape("p", p, (len(self.directions), 3 * r.shape[-1]))
        initial = {"initial_h": initial_h, "initial_c": initial_c}
        return self.run(x, w, r, b, sequence_lens, initial, p)

    def step(self, functions: list[Activation], states: States, x: Array, *weights: Any) -> States:
        (f, g, output_activation), (h, c), (r, bias, peepholes) = functions, states, weights
        sums = jnp.split(x + h @ r.T + bias, 4, -1)

        def gate(index: int, cell: Array) -> Array:
            peep = 0 if peepholes is None else peepholes.reshape(3, -1)[index] * cell
            return f(self.clipped(sums[index] + peep))

        input_gate = gate(0, c)
        forget_gate = 1 - input_gate if self.input_forget else gate(2, c)
        c = forget_gate * c + input_gate * g(self.clipped(sums[3]))
        return gate(1, c) * output_activation(c), c
