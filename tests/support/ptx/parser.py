"""PTX text to one flat list of instructions, with calls inlined and every name made unique."""

import collections
import dataclasses
import functools
import itertools
import re

import ml_dtypes
import numpy as np

TYPES = {
    **{
        f"{kind}{8 * size}": np.dtype(f"{code}{size}")
        for kind, code in ("bu", "uu", "si")
        for size in (1, 2, 4, 8)
    },
    "pred": np.dtype(bool),
    "f16": np.dtype("f2"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    "f16x2": np.dtype("u4"),
    "bf16x2": np.dtype("u4"),
}

# The top bits of an address name its region: these three, and then one for each buffer.
REGION_SHIFT = 44
SHARED, LOCAL, TABLES, FIRST_BUFFER = 1, 2, 3, 4
CARRY = "%carry"  # The flag of multi-word arithmetic, which PTX leaves implicit.

_NAME = re.compile(r"(?<![\w.])[%$A-Za-z_][\w$]*")
_FUNCTION = re.compile(
    r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)[^{;]*\{(.*?)^\$L__func_end",
    re.S | re.M,
)
_STATEMENT = re.compile(r"[{}]|[\w$]+:(?!:)|[^\s;][^;]*;")
_VARIABLE = r"(?:\.align \d+ )?\.(\w+)\s+([\w$]+)(?:\[(\d*)\])?"
_TABLE = re.compile(rf"^(?:\.\w+ )?\.(?:global|const) {_VARIABLE}(?: = \{{?([^}};]*))?", re.M)
_WIDENED_LOAD = re.compile(
    r'\.pragma "used_bytes_mask (\w+)";\s*(ld\S*)\.v\d\.(\w+)\s*\{(.*?)\}, \[([^+\]]+)\+?(.*?)\];'
)


@dataclasses.dataclass(frozen=True)
class Instruction:
    """`@guard op.modifiers operands`. An operand is a tuple: `{a, b}` and `a|b` have two names."""

    guard: str | None
    op: str
    modifiers: tuple[str, ...]
    operands: tuple[tuple[str, ...], ...]
    text: str


@dataclasses.dataclass
class Code:
    """A kernel. Symbols in its instructions have been replaced by their addresses."""

    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    labels: dict[str, int] = dataclasses.field(default_factory=dict)
    registers: dict[str, np.dtype] = dataclasses.field(default_factory=dict)
    tables: bytearray = dataclasses.field(default_factory=bytearray)  # Parameters and constants.
    local_bytes: int = 0


def literal(text):
    """The bits of a literal such as `-1`, `0x3210U` or `0f3F800000`."""
    return int(re.sub(r"^0[fd]", "0x", text).rstrip("U"), 0) % 2**64


def _used_loads(widened):
    """LLVM may fill out an aligned load, which can't fault, and marks the bytes that it wanted."""
    mask, load, kind, registers, base, offset = widened.groups()
    size = TYPES[kind].itemsize
    return "".join(
        f"{load}.{kind} {register}, [{base}+{int(offset or 0) + i * size}];\n"
        for i, register in enumerate(registers.split(", "))
        if int(mask, 0) >> i * size & 1
    )


@functools.lru_cache(maxsize=64)
def parse(ptx):
    return _Parser(ptx).code


class _Parser:
    def __init__(self, ptx):
        ptx = re.sub(r"//.*|^\s*\.loc\s.*", "", ptx.split(".section")[0], flags=re.M)
        ptx = re.sub(r"^\s*\.pragma\s.*", "", _WIDENED_LOAD.sub(_used_loads, ptx), flags=re.M)
        self.code, self.scopes = Code(), itertools.count()
        self.functions = {}
        self.globals = {
            name: str(SHARED << REGION_SHIFT) for name in re.findall(r"\w*shmem\w*", ptx)
        }
        for kind, name, length, values in _TABLE.findall(ptx):
            table = np.zeros(int(length or 1), f"u{TYPES[kind].itemsize}")
            for i, value in enumerate(filter(None, values.split(","))):
                table[i] = literal(value.strip()) % 256**table.itemsize
            self.add_table(name, table)
        for kind, results, name, parameters, body in _FUNCTION.findall(ptx):
            formals = re.findall(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)", f"{results},{parameters}")
            self.functions[None if kind == "entry" else name] = formals, body
        for i, name in enumerate(self.functions[None][0]):
            self.add_table(name, np.uint64(FIRST_BUFFER + i << REGION_SHIFT))
        self.inline(self.functions[None][1], {})

    def add_table(self, name, values):
        self.globals[name] = str((TABLES << REGION_SHIFT) + len(self.code.tables))
        self.code.tables += values.tobytes() + bytes(-values.nbytes % 16)

    def inline(self, body, arguments):
        statements = _STATEMENT.findall(body)
        names = collections.ChainMap(arguments, self.globals)
        end = f"$end{next(self.scopes)}"
        names = self.open_scope(names, statements)
        for i, statement in enumerate(statements):
            if statement == "{":
                names = self.open_scope(names, itertools.islice(statements, i + 1, None))
            elif statement == "}":
                names = names.parents
            elif statement.endswith(":"):
                self.code.labels[names[statement[:-1]]] = len(self.code.instructions)
            elif statement.startswith("."):
                self.declare(statement, names)
            elif statement.startswith("call"):
                self.call(statement, names)
            else:
                self.add_instruction(re.sub(r"\bret(\.uni)?;", f"bra {end};", statement), names)
        self.code.labels[end] = len(self.code.instructions)

    def open_scope(self, names, statements):
        """Names the labels of the scope that `statements` start with: branches can go forward."""
        labels, depth = {}, 0
        for statement in statements:
            depth += (statement == "{") - (statement == "}")
            if depth < 0:
                break
            if depth == 0 and statement.endswith(":"):
                labels[statement[:-1]] = f"{statement[:-1]}_{next(self.scopes)}"
        return names.new_child(labels)

    def declare(self, statement, names):
        if match := re.match(r"\.reg\s*\.(\w+)\s+(.*);", statement, re.S):
            dtype, scope = TYPES[match[1]], next(self.scopes)
            for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", match[2]):
                for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                    names[name] = f"{name}_{scope}"
                    self.code.registers[names[name]] = dtype
        elif match := re.match(rf"\.(?:local|param)\s+{_VARIABLE}", statement):
            names[match[2]] = str((LOCAL << REGION_SHIFT) + self.code.local_bytes)
            self.code.local_bytes += -(-TYPES[match[1]].itemsize * int(match[3] or 1) // 16) * 16
        elif "shmem" not in statement:
            raise NotImplementedError(f"PTX declaration {statement}")

    def call(self, statement, names):
        """Arguments and results live in local memory, where the callee finds them by address."""
        words = _NAME.findall(statement)[1:]
        [callee] = (word for word in words if word not in names)
        if callee not in self.functions:
            raise NotImplementedError(f"a call of {callee}")
        formals, body = self.functions[callee]
        actuals = [names[word] for word in words if word != callee]
        self.inline(body, dict(zip(formals, actuals, strict=True)))

    def add_instruction(self, statement, names):
        def resolve(text):
            return _NAME.sub(lambda name: names.get(name[0], name[0]), text)

        guard, name, rest = re.match(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*);", statement, re.S).groups()
        op, *modifiers = re.sub(r"::\w+", "", name).split(".")
        operands = tuple(
            tuple(re.findall(r"[^{}\[\],|+\s]+", operand))
            for operand in re.findall(r"\s*(\{.*?\}|[^,]+)", resolve(rest))
        )
        if "cc" in modifiers:
            operands = ((*operands[0], CARRY), *operands[1:])
        if op in ("addc", "subc", "madc"):
            operands = (*operands, (CARRY,))
        self.code.instructions.append(
            Instruction(guard and resolve(guard), op, tuple(modifiers), operands, statement)
        )
