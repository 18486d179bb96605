"""Bad files, external data and the limits."""

import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from graph import OnnxError, load_onnx
from graph.onnx import errors
from tests.support.onnx_models import as_function, assert_same, parse

WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)
X = np.ones((2, 3), np.float32)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 90387606\n"


def linear():
    return parse("g (float[N, 3] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=WEIGHT)


def save_external(folder, location="weights.bin"):
    """A model whose weight is said to be at `location`, and is in `weights.bin`."""
    folder.mkdir(exist_ok=True)
    model = linear()
    (tensor,) = model.graph.initializer
    (folder / "weights.bin").write_bytes(b"head" + tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, str(location), 4, WEIGHT.nbytes)
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_refused(source, *phrases):
    with pytest.raises(OnnxError) as caught:
        load_onnx(source)
    for phrase in phrases:
        assert phrase in str(caught.value)
    assert caught.value.__cause__ is None
    return caught.value


def test_a_path_bytes_and_a_proto_all_load(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(linear(), path)
    for source in (path, str(path), path.read_bytes(), linear()):
        assert_same(as_function(source)(X), [X @ WEIGHT])
    with pytest.raises(TypeError, match="got int"):
        load_onnx(3)
    with pytest.raises(FileNotFoundError):
        load_onnx(tmp_path / "absent.onnx")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html><title>404</title>", "HTML"),
        (b"PK\x03\x04 archive/data.pkl", "zip archive"),
        (b"ir_version: 8\ngraph {}", "not an ONNX model"),
        (b"\x08\x08\x3a\x02\xff\xff", "damaged"),
    ],
)
def test_a_file_that_is_not_a_model_is_named_with_its_cause(tmp_path, data, cause):
    (tmp_path / "model.onnx").write_bytes(data)
    assert_refused(tmp_path / "model.onnx", "model.onnx", cause)


def test_every_truncation_is_called_that():
    data = linear().SerializeToString()
    for length in range(1, len(data)):
        assert_refused(data[:length], "truncated")


def test_damaged_bytes_either_load_or_raise_an_onnx_error():
    model = parse(
        """g (float[N, 3] x, bool c) => (float[N, 4] z) {
            k = Constant<value = int64[2] {-1, 4}>()
            y = Gemm<alpha = 2.0>(x, w)
            z = If(c) <then_branch = a () => (p) { p = Reshape(y, k) },
                       else_branch = b () => (q) { q = Cast<to = 1>(y) }>
        }""",
        w=WEIGHT,
    )
    data = np.frombuffer(model.SerializeToString(), np.uint8)
    rng = np.random.default_rng(0)
    refused = 0
    for position in [*range(len(data))] * 3:
        damaged = data.copy()
        damaged[position] ^= 1 << rng.integers(8)
        try:
            load_onnx(damaged.tobytes())
        except OnnxError:
            refused += 1
    assert refused > len(data)


def test_everything_unsupported_is_listed_in_one_error():
    model = parse(
        """<ir_version: 10, opset_import: ["": 13, "com.example": 1]>
        g (float[2] x, bool c) => (float[2] z) {
            a = com.example.Fancy(x)
            b = com.example.Fancy(a)
            d = Gelu(b)
            [odd] e = Relu<slope = 2.0>(d)
            f = Concat(e, e)
            h = Add(f, nowhere)
            z = If(c) <then_branch = t () => (p) { p = Hidden(h) },
                       else_branch = e () => (q) { q = Cast<to = 99>(h) }>
        }"""
    )
    error = assert_refused(
        model,
        "com.example.Fancy is not supported (2 times)",
        "opset 13 has no operator Gelu",
        "node 'odd' (Relu): it has the unknown attribute 'slope'",
        "needs the attribute 'axis'",
        "'nowhere'",
        "Hidden is not supported",
        "element type 99",
    )
    assert len(error.problems) == 7
    assert pickle.loads(pickle.dumps(error)).problems == error.problems


def test_opsets_out_of_range_are_refused_unless_the_operator_is_unchanged():
    text = "g (float[2] x) => (float[2] y) {{ y = {} }}"
    assert_refused(parse(text.format("Add(x, x)"), opset=6), "older than the oldest, 7")
    assert_refused(parse(text.format("Relu(x)"), opset=999), "newer than the newest")
    x = np.array([-1, 2], np.float32)
    assert_same(as_function(parse(text.format("Relu(x)"), opset=6))(x), [x.clip(0)])


def test_a_cycle_names_its_nodes():
    model = parse("g (float x) => (float b) { [first] a = Add(x, b) [second] b = Relu(a) }")
    assert_refused(model, "cycle", "first", "second")


def test_a_tensor_with_too_little_data_is_named():
    model = linear()
    model.graph.initializer[0].dims[0] = 2**40
    assert_refused(model, "tensor 'w' does not hold what it declares")


def test_sparse_tensors_load_as_dense():
    model = parse("g (float[3, 4] x) => (y) { y = Sum(x, w, k) }")
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    flat, by_axis = map(numpy_helper.from_array, (np.int64([1, 6]), np.int64([[0, 1], [2, 3]])))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, flat, (3, 4)))
    sparse = helper.make_sparse_tensor(values, by_axis, (3, 4))
    model.graph.node.append(helper.make_node("Constant", [], ["k"], sparse_value=sparse))
    expected = WEIGHT + np.float32([[0, 10, 0, 0], [0, 0, 7, 0], [0, 0, 0, 7]])
    assert_same(as_function(model)(WEIGHT), [expected])
    assert model.graph.sparse_initializer


class TestExternalData:
    def test_it_loads_and_outlives_its_file(self, tmp_path, monkeypatch):
        monkeypatch.chdir(save_external(tmp_path).parent)
        graph = load_onnx("model.onnx")
        (tmp_path / "weights.bin").write_bytes(b"")
        assert_same(graph.compile().init()[0]["w"], WEIGHT)

    def test_it_loads_from_a_cache_of_linked_blobs(self, tmp_path):
        model = save_external(tmp_path / "blobs", "model.data")
        (snapshot := tmp_path / "snapshot").mkdir()
        (snapshot / "model.onnx").symlink_to(model)
        (snapshot / "model.data").symlink_to(tmp_path / "blobs/weights.bin")
        assert_same(as_function(snapshot / "model.onnx")(X), [X @ WEIGHT])

    def test_it_is_refused_outside_the_folder(self, tmp_path):
        secret = tmp_path / "other.bin"
        secret.write_bytes(bytes(100))
        (tmp_path / "model").mkdir()
        (tmp_path / "model/link.bin").symlink_to(secret)
        for location in ("../other.bin", "a/../../other.bin", secret, "link.bin"):
            path = save_external(tmp_path / "model", location)
            assert_refused(path, "outside the model's folder")

    @pytest.mark.parametrize(
        ("data", "cause"), [(None, "missing"), (LFS_POINTER, "Git LFS"), (bytes(50), "truncated")]
    )
    def test_a_bad_data_file_is_named_with_its_cause(self, tmp_path, data, cause):
        path = save_external(tmp_path)
        (tmp_path / "weights.bin").unlink()
        if data is not None:
            (tmp_path / "weights.bin").write_bytes(data)
        assert_refused(path, "'weights.bin'", cause)

    def test_a_proto_without_its_data_asks_for_the_path(self, tmp_path):
        assert_refused(
            onnx.load(save_external(tmp_path), load_external_data=False), "pass the path"
        )


def nested_ifs(depth):
    model = parse("g (bool c, float x) => (y) {}")
    graph, output = model.graph, "y"
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[output])
        branches = [
            node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            for name in ("then_branch", "else_branch")
        ]
        output = f"y{level}"
        for branch in branches:
            branch.output.add(name=output)
        branches[1].node.add(op_type="Identity", input=["x"], output=[output])
        graph = branches[0]
    graph.node.add(op_type="Neg", input=["x"], output=[output])
    return model


def nested_functions(depth, calls):
    """Each function calls the next `calls` times over, and the last negates."""
    text = '<ir_version: 10, opset_import: ["": 21, "f": 1]> g (float x) => (y) { y = f.F0(x) }'
    for level in range(depth):
        callee = f"f.F{level + 1}" if level + 1 < depth else "Neg"
        body = " ".join(f"x{i + 1} = {callee}(x{i})" for i in range(calls))
        text += '<domain: "f", opset_import: ["": 21, "f": 1]>'
        text += f"F{level} (x0) => (x{calls}) {{ {body} }}"
    return parse(text)


def test_models_at_the_limits_run():
    x = np.float32(2)
    assert_same(as_function(nested_ifs(errors.MAX_SUBGRAPH_DEPTH))(np.True_, x), [-x])
    assert_same(as_function(nested_functions(errors.MAX_FUNCTION_DEPTH, 1))(x), [-x])


def test_a_recursive_function_is_refused():
    model = nested_functions(2, 1)
    model.functions[1].node[0].CopyFrom(helper.make_node("F0", ["x0"], ["x1"], domain="f"))
    assert_refused(model, "functions call themselves", "F0", "F1")


def models_past_the_limits():
    def constant(body, **initializers):
        return parse(f"g () => (y) {{ {body} }}", **initializers)

    doublings = " ".join(f"x{i + 1} = Concat<axis = 0>(x{i}, x{i})" for i in range(40))
    sparse = constant("y = Identity(w)")
    values = helper.make_tensor("w", TensorProto.FLOAT, [1], [1])
    indices = numpy_helper.from_array(np.int64([0]))
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2**40]))
    return [
        nested_ifs(errors.MAX_SUBGRAPH_DEPTH + 1),
        nested_ifs(200),
        nested_functions(errors.MAX_FUNCTION_DEPTH + 1, 1),
        nested_functions(12, 10),
        constant("y = ConstantOfShape(shape)", shape=[2**20, 2**20]),
        constant("y = Range(start, limit, delta)", start=0, limit=2**30, delta=1),
        constant("y = Tile(x, repeats)", x=[[1]], repeats=[2**20, 2**20]),
        constant("y = Expand(x, shape)", x=[[1]], shape=[2**20, 2**20]),
        constant(f"{doublings} y = Identity(x40)", x0=[1]),
        constant(
            """y = If(c) <then_branch = t () => (p) { p = ConstantOfShape(shape) },
                          else_branch = e () => (q) { q = Identity(shape) }>""",
            c=True,
            shape=[2**20, 2**20],
        ),
        sparse,
    ]


LOAD_UNDER_A_CAP = """
import resource, sys, time
import jax, graph.onnx

jax.numpy.zeros(1).block_until_ready()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
for path in sys.argv[1:]:
    try:
        graph.load_onnx(path)
    except graph.OnnxError as error:
        print(error.problems[0])
"""


@pytest.mark.slow
def test_models_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    paths = []
    for number, model in enumerate(models_past_the_limits()):
        paths.append(tmp_path / f"{number}.onnx")
        paths[-1].write_bytes(model.SerializeToString())
    result = subprocess.run(
        [sys.executable, "-c", LOAD_UNDER_A_CAP, *paths],
        capture_output=True,
        text=True,
        env={**os.environ, "MALLOC_ARENA_MAX": "2"},
    )
    assert result.returncode == 0, result.stderr
    assert ["the limit of" in line for line in result.stdout.splitlines()] == [True] * len(paths)


@pytest.mark.parametrize("dims", [(3, 4), ()])
def test_a_tensor_without_data_is_refused_by_name(dims):
    model, empty = linear(), TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims)
    model.graph.initializer[0].CopyFrom(empty)
    assert_refused(model, "'w'", "no data")
    del model.graph.initializer[:]
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], "table", value=empty))
    assert_refused(model, "'table'", "no data")


def test_external_data_that_is_not_marked_so_is_refused_by_name(tmp_path):
    model = onnx.load(path := save_external(tmp_path), load_external_data=False)
    model.graph.initializer[0].ClearField("data_location")
    path.write_bytes(model.SerializeToString())
    assert_refused(path, "'w'", "data_location")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("offset", "-4", "offset '-4'"),
        ("offset", "four", "offset 'four'"),
        ("offset", "9" * 30, "truncated"),
        ("length", "-48", "length '-48'"),
        ("location", "", "no location"),
        ("location", "a\0b", "file name"),
        ("location", "w" * 5000, "too long"),
    ],
    ids=lambda text: repr(text[:12]),
)
def test_a_bad_field_of_external_data_is_named(tmp_path, key, value, cause):
    model = onnx.load(path := save_external(tmp_path), load_external_data=False)
    (entry,) = (x for x in model.graph.initializer[0].external_data if x.key == key)
    entry.value = value
    path.write_bytes(model.SerializeToString())
    assert_refused(path, cause)


@pytest.mark.parametrize(
    "name", [b"data", b"size", b"result", b"weight", b"node", b"Gemm", b"beta"]
)
def test_a_name_that_is_not_utf8_is_refused(name):
    text = "g (float[size, 3] data) => (result) { [node] result = Gemm<beta = 1.0>(data, weight) }"
    data = parse(text, weight=WEIGHT).SerializeToString()
    assert_refused(data.replace(name, b"\xff" + name[1:]), "not UTF-8", name[1:].decode())
