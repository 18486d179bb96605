"""ONNX's own test cases, and the checks that are run on each."""

import dataclasses
import functools
import warnings
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.backend.test
from jax.test_util import check_grads
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from graph import Tensor, load_onnx, ops, passes
from graph.ir.analysis import edges_with_role
from graph.onnx import backend
from graph.op import Role

from .onnx_models import as_function, assert_same


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list
    rtol: float = 1e-3
    atol: float = 1e-7

    @property
    def feeds(self):
        stored = {tensor.name for tensor in self.model.graph.initializer}
        names = [x.name for x in self.model.graph.input if x.name not in stored]
        return dict(zip(names, self.inputs, strict=True))


def _arrays(values):
    def convert(value):
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        if isinstance(value, list):
            return _arrays(value)
        return None if value is None else np.asarray(value)

    return [convert(value) for value in values]


@functools.cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):  # The cases overflow on purpose.
        cases = collect_testcases()
    return [
        Case(case.name, case.model, _arrays(inputs), _arrays(outputs), case.rtol, case.atol)
        for case in cases
        for inputs, outputs in case.data_sets
    ]


def shuffled(cases):
    """In an order that depends on each case's name alone, so a new case moves no other."""
    return sorted(cases, key=lambda case: zlib.crc32(case.name.encode()))


def is_sampled(name, one_in):
    return zlib.crc32(name.encode()) % one_in == 0


def simple_cases():
    def tensors(folder, kind):
        return _arrays(map(onnx.load_tensor, sorted(folder.glob(f"test_data_set_0/{kind}_*.pb"))))

    folders = sorted(Path(onnx.backend.test.__file__).parent.glob("data/simple/*"))
    return [
        Case(x.name, onnx.load(x / "model.onnx"), tensors(x, "input"), tensors(x, "output"))
        for x in folders
    ]


def _assert_outputs(case, actual):
    """The suite's own comparison, which allows bfloat16 two units in the last place."""
    assert len(actual) == len(case.outputs)
    for result, expected in zip(actual, case.outputs, strict=True):
        coarse = getattr(expected, "dtype", None) == jnp.bfloat16
        assert_same(result, expected, max(case.rtol, 2**-6 * coarse), case.atol)


def prepare(case):
    """The case's backend, and the model in it. Every check of a case shares this one load."""
    prepared = backend.prepare(case.model)
    return prepared, prepared._model


def check_backend(case, prepared):
    actual = prepared.run(case.inputs)
    with jax.enable_x64(True):
        _assert_outputs(case, actual)


def _shape_giving(graph, outputs_too=False):
    """The nodes from which a shape, a trip count or the choice of a branch is computed."""
    needed = {edge.node for edge in graph.outputs if outputs_too}
    for node in reversed(graph.nodes):
        controls = {ops.Loop: (0, 1), ops.If: (0,), ops.Compress: (1,)}.get(type(node.op), ())
        for position, edge in enumerate(node.inputs[: node.num_arguments]):
            role = node.op.schema().role(position)
            passes_on = node.index in needed and role is not Role.SHAPE_ONLY
            if edge and (role is Role.STATIC or position in controls or passes_on):
                needed.add(edge.node)
        for body in node.subgraphs:
            inner = _shape_giving(body, node.index in needed)
            needed.update(outer.node for outer, index in body.captures.items() if index in inner)
    return needed


def with_constant_shapes(graph, feeds):
    """`graph` with constants for its shape-giving inputs, or `graph` itself if it has none."""
    needed = _shape_giving(graph)
    constants = {
        node: ops.Constant(feeds[node.name])
        for node in graph.inputs
        if node.index in needed and isinstance(feeds[node.name], np.ndarray)
    }

    def fix(rewriter, node):
        return (lambda: rewriter.add(constants[node], node.name)) if node in constants else None

    return passes.rewrite(graph, fix) if constants else graph


def is_jittable(case):
    """Whether the case is free of strings, images and sizes that depend on data."""
    strings = any(x.dtype == object for x in jax.tree.leaves([case.inputs, case.outputs]))
    sized_by_data = {"Compress", "ImageDecoder", "NonMaxSuppression", "NonZero", "Unique"}
    return not strings and not any(x.op_type in sized_by_data for x in case.model.graph.node)


def check_one_program(case, model):
    """The case passes under the caller's `jit`. Call `check_backend` too."""
    # With the backend's settings, so that its trace is used again.
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        graph, key = with_constant_shapes(model.graph, case.feeds), jax.random.key(0)
        inputs = [case.feeds[name] for name in graph.input_names]
        if graph is model.graph:  # If it traces as one program, the backend ran that program.
            jax.jit(functools.partial(model.apply, key=key)).trace(*model.init(), *inputs)
        else:
            _assert_outputs(case, jax.jit(functools.partial(as_function(graph), key=key))(*inputs))


def check_recorded_types(case, model):
    """Each output's recorded shape and dtype are the real ones, where data doesn't decide them."""
    with jax.enable_x64(True):
        graph = with_constant_shapes(model.graph, case.feeds)
        exact = is_jittable(case) and all(isinstance(x, np.ndarray) for x in case.inputs)
        exact = exact and all(x.shape == case.feeds[x.name].shape for x in graph.inputs)
        for edge, expected in zip(graph.outputs, case.outputs, strict=True):
            if not isinstance(expected, np.ndarray):
                continue
            tensor = Tensor(graph, edge)
            shape, dtype = tensor.shape, tensor.dtype
            if not exact:
                dtype = expected.dtype if dtype is None else dtype
                sizes = zip(shape or expected.shape, expected.shape, strict=True)
                shape = tuple(size if isinstance(size, int) else real for size, real in sizes)
            assert (shape, dtype) == (expected.shape, expected.dtype), f"recorded {shape} {dtype}"


def check_gradients(case):
    """`check_grads` in float64, near the case's inputs but off any tie or kink.

    It covers every float input but settings such as class weights, which ops mark as `Fixed`.
    Where there is no other, as in `DequantizeLinear`, it covers those.
    """
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        for declared in model.graph.input:
            declared.ClearField("type")
        graph = with_constant_shapes(load_onnx(model, follow_training=False), case.feeds)
        fixed = {edge.node for node in graph.nodes for edge in edges_with_role(node, Role.FIXED)}
        feeds = {name: case.feeds[name] for name in graph.input_names}
        floats = [x for x in graph.inputs if jax.tree.leaves(feeds[x.name])[0].dtype.kind == "f"]
        chosen = [node for node in floats if node.index not in fixed] or floats
        variables = {node.name: feeds[node.name] for node in chosen}
        function = as_function(graph)

        @jax.jit
        def results(variables):
            outputs = function(feeds | variables, key=jax.random.key(0))
            return [y for y in jax.tree.leaves(outputs) if y.dtype == np.float64]

        def moved(factor):
            return jax.tree.map(
                lambda x: x * factor + rng.uniform(0.005, 0.025, x.shape), variables
            )

        # One direction or the other stays in the op's domain.
        points = map(moved, (0.97, 1.03))
        point = next(x for x in points if all(np.isfinite(y).all() for y in results(x)))
        assert point and results(point), "there is nothing to differentiate"
        check_grads(results, (point,), order=1, modes=["rev"], eps=1e-6, rtol=1e-4, atol=1e-4)
