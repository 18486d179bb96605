"""Goes back from the head's matmul to its weight as it is stored, so that no copy is made.

Every rule is optional: where none fits, the model computes the matrix as it always did.
"""

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...core.operands import FLOATS, common_type
from ..checks import Shape, Values
from ..head.matmuls import Head, Layout, Matmuls, is_quantised
from .formula import Formula, Options, project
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
        for rule in _dequantised, _scaled, _factorised, _merged:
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


def _quantised(value: Value, matmul: Matmul) -> Value | None:
    """The array of 8 bits or fewer of which `value` is a cast or a reshape, if there is one."""
    value, node = value.origin()
    if node and node.name == "reshape" and node.params["dimensions"] is None:
        return _quantised(node.operands[0], matmul)
    if is_quantised(value.aval.dtype):
        return value
    return _quantised(node.operands[0], matmul) if node and _keeps_numbers(node, matmul) else None


def _dequantised(matmul: Matmul, node: Node, axis: int) -> Plan[Formula] | None:
    """A quantised array times its scales, which may be reshaped from blocks to a matrix."""
    shape, product = node.results[0].shape, _before_reshape(node.results[0], matmul).origin()[1]
    if product is None or product.name not in ("mul", "div"):
        return None
    if product.results[0].aval.dtype not in FLOATS:
        return None
    orders = [product.operands] + [product.operands[::-1]] * (product.name == "mul")
    for numbers, scales in orders:
        stored = _quantised(numbers, matmul)
        if stored is None or numbers.shape != product.results[0].shape:
            continue
        full = scales.shape == numbers.shape  # As after `jnp.repeat`.
        scales = _before_reshape(scales, matmul, casts=False) if full else scales
        found = _in_blocks(compact(scales), scales.shape if full else numbers.shape, shape)
        if found is None or (found.shape[axis] > 1 and found.shape[1 - axis] == shape[1 - axis]):
            return None  # The head's own scales would be as large as the weight.
        scale = call(reciprocal, found.plan) if product.name == "div" else found.plan
        scale = call(lambda x: jnp.moveaxis(jnp.asarray(x), axis, 0), matmul.operand(scale))
        weight = call(lambda x: x.reshape(shape), stored)
        return call(Formula.with_weight_scale, matmul.by(weight, axis), scale)
    return None


def _before_reshape(value: Value, matmul: Matmul, *, casts: bool = True) -> Value:
    value, node = value.origin()
    is_reshape = node and node.name == "reshape" and node.params["dimensions"] is None
    if node and (is_reshape or (casts and _keeps_numbers(node, matmul))):
        return _before_reshape(node.operands[0], matmul, casts=casts)
    return value


def _in_blocks(scales: Compact, shape: Shape, matrix: Shape) -> Compact | None:
    """Scales that broadcast to `shape`, as one for each block of its reshape to `matrix`."""
    sizes = scales.shape or (1,) * len(shape)
    splits = [i for i in range(len(shape) + 1) if math.prod(shape[:i]) == matrix[0]]
    if not splits:
        return None
    blocks = []
    for part in slice(splits[0]), slice(splits[0], None):
        # The axes that repeat a scale must be the innermost of those that the reshape merges.
        pairs = zip(sizes[part], shape[part], strict=True)
        if any(size != 1 for size, _ in itertools.dropwhile(lambda x: x[0] == x[1], pairs)):
            return None
        blocks.append(math.prod(sizes[part]))
    return Compact(call(lambda x: x.reshape(blocks), scales.plan), tuple(blocks))


def _scalar_multiple(node: Node) -> tuple[Value, Plan[Values]] | None:
    """The matrix and the factor of a matrix that is multiplied or divided by a scalar."""
    if node.name not in ("mul", "div"):
        return None
    for matrix, other in [node.operands] + [node.operands[::-1]] * (node.name == "mul"):
        factor = compact(other)
        if math.prod(factor.shape) == 1 and matrix.shape == node.results[0].shape:
            plan = call(lambda x: x.reshape(()), factor.plan)
            return matrix, call(reciprocal, plan) if node.name == "div" else plan
    return None


def _scaled(matmul: Matmul, node: Node, axis: int) -> Plan[Formula] | None:
    if not (found := _scalar_multiple(node)):
        return None
    return call(Formula.times, follow_weight(matmul, found[0], axis), matmul.operand(found[1]))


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
    if node and (found := _scalar_multiple(node)):
        return _is_adapter(matmul, found[0], axis)
    return _is_low_rank(node, axis)


def _merged(matmul: Matmul, node: Node, axis: int) -> Plan[Formula] | None:
    """`x @ (w + a @ b)`, as libraries that rewrite a model's weights write LoRA."""
    if node.name != "add" or any(x.shape != node.results[0].shape for x in node.operands):
        return None
    if not any(_is_adapter(matmul, x, axis) for x in node.operands):
        return None
    return call(Formula.plus, *(follow_weight(matmul, x, axis) for x in node.operands))
