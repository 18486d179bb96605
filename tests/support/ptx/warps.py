"""Instructions that exchange values among the 32 threads of a warp."""

import numpy as np

from .arithmetic import Meaning

OPS = {"shfl", "vote", "redux", "elect"}
_LANES = np.arange(32, dtype=np.int32)


def meaning(instruction):
    """As `arithmetic.meaning`, for vectors that hold whole warps."""
    op, modifiers = instruction.op, instruction.modifiers
    define = {"shfl": _shuffle, "vote": _vote, "redux": _reduce, "elect": _elect}[op]
    function, sources, result = define(*modifiers[1:])

    def by_warp(*operands):
        *operands, members = (x.reshape(-1, 32) for x in operands)
        if (members != 0xFFFFFFFF).any():
            raise NotImplementedError(f"a part of a warp in {instruction.text}")
        values = [np.broadcast_to(x, members.shape).ravel() for x in function(*operands)]
        return values if len(instruction.operands[0]) > 1 else values[0]

    return Meaning(by_warp, [*sources, "b32"], result)


def _shuffle(mode, kind):
    def shuffle(x, lane, control):
        lane, clamp, segment = lane & 31, control & 31, control >> 8 & 31
        limit = _LANES & segment | clamp & ~segment
        source = {
            "up": _LANES - lane,
            "down": _LANES + lane,
            "bfly": _LANES ^ lane,
            "idx": _LANES & segment | lane & ~segment,
        }[mode]
        valid = source >= limit if mode == "up" else source <= limit
        return np.take_along_axis(x, np.where(valid, source, _LANES), axis=1), valid

    return shuffle, [kind, "s32", "s32"], kind


def _vote(mode, kind):
    def vote(x):
        ballot = np.packbits(x, axis=1, bitorder="little").view(np.uint32)
        everyone, anyone = ballot == 0xFFFFFFFF, ballot != 0
        return [{"ballot": ballot, "all": everyone, "any": anyone, "uni": everyone | ~anyone}[mode]]

    return vote, ["pred"], kind


def _reduce(name, *modifiers):
    propagate = "NaN" in modifiers
    function = {
        "add": np.add,
        "min": np.minimum if propagate else np.fmin,
        "max": np.maximum if propagate else np.fmax,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
    }[name]

    def reduce(x):
        x = abs(x) if "abs" in modifiers else x
        return [function.reduce(x, axis=1, keepdims=True, dtype=x.dtype)]

    return reduce, [modifiers[-1]], modifiers[-1]


def _elect():
    return lambda: (np.uint32(0), _LANES == 0), [], "b32"
