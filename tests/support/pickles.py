"""What a pickle names."""

import importlib
import io
import pickle
import pickletools

PUBLIC = {"graph", "graph.nnx", "graph.onnx", "graph.op", "graph.ops", "graph.passes", "pallas_ops"}


def private_names(value):
    """The library's classes and functions in a pickle of `value` that aren't in an `__all__`."""
    # Up to protocol 3, a name is the argument of one opcode.
    opcodes = pickletools.genops(io.BytesIO(pickle.dumps(value, protocol=3)))
    names = {tuple(argument.split()) for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    return {
        f"{module}.{name}"
        for module, name in names
        if module.partition(".")[0] in PUBLIC
        and not (module in PUBLIC and name in importlib.import_module(module).__all__)
    }
