"""Writes op-kinds.md from the op classes. Run `python docs/op_kinds.py` after changing one."""

from pathlib import Path

import onnx

from graph import Op, ops
from graph.onnx.errors import OLDEST_OPSET
from graph.op import Role
from graph.ops.microsoft.base import MicrosoftOp

PAGE = Path(__file__).with_name("op-kinds.md")
HEADER = """\
# Op classes

Every class in `graph.ops`. The [API reference](api/ops.md) has their arguments.
`python docs/op_kinds.py` generates this page.

- **ONNX** is the operator that loads as the class. **Versions** lists the opsets in which that
  operator changed, back to the one that opset 7 uses. All of them load.
- **Jittable** is whether a node runs under your own `jax.jit`. A static input is one that comes
  from constants and shapes. [ONNX models](onnx.md#what-runs-under-jit) has the details, and the
  conditions for `If`, `Loop` and `Scan`.
- **Kernel** is whether it can run a Pallas kernel of `pallas_ops`.

| class | ONNX | versions | jittable | differentiable | kernel |
| --- | --- | --- | --- | --- | --- |
"""

SCHEMAS = [(x.domain, x.name, x.since_version) for x in onnx.defs.get_all_schemas_with_history()]


def versions(op: type[Op]) -> str:
    known = sorted(n for *name, n in SCHEMAS if name == [op.onnx_domain, op.onnx_name])
    if issubclass(op, MicrosoftOp):
        return "1"
    superseded = 0 if op.onnx_domain else sum(version <= OLDEST_OPSET for version in known[1:])
    return ", ".join(map(str, known[superseded:]))


def jittable(op: type[Op]) -> str:
    if hasattr(op, "size") and (op.host or hasattr(op, "fill_value")):
        return "with `size`"
    if op.host:
        return "no"
    if op.runs_on_host is not Op.runs_on_host:
        return "without strings"
    schema = op.schema()
    static = [
        f"`{x}`" for x, role in zip(schema.names, schema.roles, strict=True) if role is Role.STATIC
    ]
    return f"with static {', '.join(static)}" if static else "yes"


def render() -> str:
    rows = []
    for name in sorted(ops.__all__, key=str.lower):
        op = getattr(ops, name)
        operator = ".".join(filter(None, (op.onnx_domain, op.onnx_name))) if op.onnx_name else ""
        differentiable, kernel = "yes" if op.differentiable else "no", "yes" * op.has_kernel
        cells = (f"`{name}`", operator, versions(op), jittable(op), differentiable, kernel)
        rows.append(f"| {' | '.join(cells)} |\n")
    return HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(render())
