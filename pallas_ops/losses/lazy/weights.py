"""Goes back from the head's matmul to its weight as it is stored, so that no copy is made.

Every rule is optional: where none fits, the model computes the matrix as it always did.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...core.operands import FLOATS, common_type
from ..checks import Values
from ..head.matmuls import Head, Layout, Matmuls, is_quantised
from .formula import Formula, Options, project, times_each_feature
from .logits import reciprocal
from .plan import Compact, Plan, call, compact
from .program import Node, Value


class Matmul(NamedTuple):
    """All of a matmul but its weight."""

    hidden: Plan[Array]  # `[..., H]`
    dtype: np.dtype
    options: Options
    is_frozen: bool = False  # Whether the search has come through a `stop_gradient`.

    def operand(self, x: Value | Plan[Values]) -> Value | Plan[Values]:
        return call(_frozen, x) if self.is_frozen else x

    def by(self, weight: Value | Plan[Values], axis: int) -> Plan[Formula]:
        """The product with `weight` as it is. Its classes are on `axis`."""

        def formula(hidden: Array, weight: Array) -> Formula:
            head = Head(jnp.asarray(hidden), jnp.asarray(weight))
            return Formula(head, _layout(axis), self.dtype, self.options)

        return call(formula, self.hidden, self.operand(weight))


def _frozen(x: Values) -> Values:
    return lax.stop_gradient(x) if isinstance(x, Array) else x


def _layout(class_axis: int) -> Layout:
    return "hv" if class_axis else "vh"


def follow_weight(matmul: Matmul, weight: Value, axis: int) -> Plan[Formula]:
    """The product with the matrix `weight`, whose classes are on `axis`."""
    weight, node = weight.origin()
    if node is None:
        return matmul.by(weight, axis)
    if node.name == "transpose":
        return follow_weight(matmul, node.operands[0], node.params["permutation"][axis])
    if node.name == "stop_gradient":
        return follow_weight(matmul._replace(is_frozen=True), node.operands[0], axis)
    if _keeps_numbers(node, matmul):
        return follow_weight(matmul, node.operands[0], axis)
    if weight.aval.dtype in FLOATS:  # In fewer bits, arithmetic rounds or wraps too much to skip.
        for rule in _scaled, _factorised, _merged:
            if plan := rule(matmul, node, axis):
                return plan
    return matmul.by(weight, axis)


def _keeps_numbers(node: Node, matmul: Matmul) -> bool:
    """Whether the matmul gets the same numbers, and passes back the same gradient, without it."""
    if node.name != "convert_element_type":
        return node.name in ("copy", "name", "pvary")
    before, after = node.operands[0].aval.dtype, node.results[0].aval.dtype
    if is_quantised(before):
        return after in FLOATS
    if before not in FLOATS or after not in FLOATS:
        return False
    return after in (matmul.options.compute_dtype, common_type(before, after))


def _is_cast_of_quantised(matmul: Matmul, value: Value) -> bool:
    node = value.origin()[1]
    if is_quantised(value.aval.dtype) or node is None:
        return is_quantised(value.aval.dtype)
    is_same = node.name in ("transpose", "stop_gradient") or _keeps_numbers(node, matmul)
    return is_same and _is_cast_of_quantised(matmul, node.operands[0])


def _multiple(node: Node) -> tuple[Value, Compact] | None:
    """The matrix and the factor, if this multiplies or divides by fewer numbers than a matrix."""
    if node.name not in ("mul", "div"):
        return None
    for matrix, other in [node.operands] + [node.operands[::-1]] * (node.name == "mul"):
        plan, shape = compact(other)
        if matrix.shape == node.results[0].shape and (not shape or 1 in shape):
            return matrix, Compact(call(reciprocal, plan) if node.name == "div" else plan, shape)
    return None


def _scaled(matmul: Matmul, node: Node, axis: int) -> Plan[Formula] | None:
    """A matrix times a scalar, or a quantised one times a scale for each class or feature."""
    if not (found := _multiple(node)):
        return None
    matrix, factor = found
    scales, size = call(lambda x: x.ravel(), matmul.operand(factor.plan)), math.prod(factor.shape)
    # In float16, the unscaled logits may overflow, unless the head itself applies the scale.
    has_range = matmul.options.compute_dtype != jnp.float16
    if size == 1 and has_range:
        scalar = call(lambda x: x.reshape(()), scales)
        return call(Formula.times, follow_weight(matmul, matrix, axis), scalar)
    if not _is_cast_of_quantised(matmul, matrix):
        return None
    if factor.varies_only_along(axis):
        scales = call(jnp.broadcast_to, scales, (matrix.shape[axis],))
        return call(Formula.times_each_class, follow_weight(matmul, matrix, axis), scales)
    if not has_range:
        return None
    hidden = call(times_each_feature, matmul.hidden, scales)
    return follow_weight(matmul._replace(hidden=hidden), matrix, axis)


def _is_low_rank(node: Node | None, axis: int) -> bool:
    """Whether this multiplies two matrices, with an inner size below the head's features."""
    if node is None or node.name != "dot_general":
        return False
    (inner, _), (batch, _) = node.params["dimension_numbers"]
    if batch or len(inner) != 1 or any(len(x.shape) != 2 for x in node.operands):
        return False
    is_floats = all(x.aval.dtype in FLOATS for x in node.operands)
    return is_floats and node.operands[0].shape[inner[0]] < node.results[0].shape[1 - axis]


def _factorised(matmul: Matmul, node: Node, axis: int) -> Plan[Formula] | None:
    """`x @ (a @ b)` as `(x @ a) @ b`."""
    if not _is_low_rank(node, axis):
        return None
    (inner, _), options = node.params["dimension_numbers"], matmul.options
    first, second = node.operands[1 - axis], node.operands[axis]
    layout = _layout(inner[1 - axis][0])
    matmuls = Matmuls(options.compute_dtype, options.compute_dtype, options.precision, layout)
    reduced = call(project, matmul.hidden, matmul.operand(first), matmuls)
    return follow_weight(matmul._replace(hidden=reduced), second, 1 - inner[axis][0])


def _is_adapter(matmul: Matmul, value: Value, axis: int) -> bool:
    node = value.origin()[1]
    if node and node.name == "transpose":
        return _is_adapter(matmul, node.operands[0], node.params["permutation"][axis])
    if node and (node.name == "stop_gradient" or _keeps_numbers(node, matmul)):
        return _is_adapter(matmul, node.operands[0], axis)
    if node and (found := _multiple(node)):
        return _is_adapter(matmul, found[0], axis)
    return _is_low_rank(node, axis)


def _merged(matmul: Matmul, node: Node, axis: int) -> Plan[Formula] | None:
    """`x @ (w + a @ b)`, as libraries that rewrite a model's weights write LoRA."""
    if node.name != "add" or any(x.shape != node.results[0].shape for x in node.operands):
        return None
    if not any(_is_adapter(matmul, x, axis) for x in node.operands):
        return None
    return call(Formula.plus, *(follow_weight(matmul, x, axis) for x in node.operands))
