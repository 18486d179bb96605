"""Small files that would make loading or tracing take all memory or time."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import helper, numpy_helper

from graph import NodeError, OnnxError, load_onnx
from graph.op import limits
from graph.ops import control_flow
from tests.support.onnx_models import as_function, assert_matches_onnxruntime, parse

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "com.microsoft": 1, "f": 1]>'
CONSTANTS = {
    "word": np.array(["a b"], object),
    "page": np.array(["a " * 500], object),
    "aaa": np.array(["a" * 60 + "!"], object),
    "zero": np.int64(0),
    "one": np.int64([1]),
    "first": np.int64([0]),
    "many": np.int64([2**20]),
    "huge": np.int64([10**9]),
    "billion": np.int64(10**9),
    "hollow": np.int64([0, 2**30]),
    "tall": np.int64([2**14, 1]),
    "emptying": np.int64([2**33, 0]),
    "true": np.True_,
}


def model_of(nodes, functions=""):
    used = {name: x for name, x in CONSTANTS.items() if name in nodes}
    return parse(f"{HEADER} g (float[N] x, string[1] s) => (y) {{ {nodes} }} {functions}", **used)


def chain(start, node, times):
    """`node`, in which `@` is the last result, again and again."""
    steps = (f"v{i + 1} = {node.replace('@', f'v{i}')}" for i in range(times))
    return f"v0 = Identity({start}) {' '.join(steps)} y = Identity(v{times})"


def growing_loop(count, cond='""', again="Identity(c)", body="b = Concat<axis = 0>(a, x)"):
    return f"""y = Loop({count}, {cond}, x) <body = b (int64 i, bool c, a) => (d, b) {{
        d = {again} {body} }}>"""


def nested_loops(depth):
    body = "b0 = Concat<axis = 0>(x, x)"
    for n in range(1, depth + 1):
        body = f"""k{n} = Constant<value = int64 {{30}}>() e{n} = Identity(first)
            f{n} = Loop(k{n}, "", e{n}) <body = b (int64 i{n}, bool c{n}, a{n}) => (d{n}, g{n}) {{
                d{n} = Identity(c{n}) {body} h{n} = Shape(b{n - 1})
                p{n} = Unsqueeze(i{n}, first) g{n} = Slice(h{n}, first, p{n}) }}>
            b{n} = Identity(f{n})"""
    return f"{body} y = Identity(b{depth})"


def repeated_attribute():
    """400,000 calls that each get 20 kB."""
    calls = [" ".join(f"b{j} = f.F{i + 1}(a)" for j in range(20)) for i in range(4)]
    functions = [*calls, "b0 = Constant<value_float = 0.0>()"]
    opening = '<domain: "f", opset_import: ["": 21, "f": 1]>'
    text = " ".join(f"{opening} F{i} (a) => (b0) {{ {x} }}" for i, x in enumerate(functions))
    model = model_of("y = f.F0(x)", text)
    value = helper.make_attribute("value", numpy_helper.from_array(np.zeros(5000, "f")))
    model.functions[-1].node[0].attribute[0].CopyFrom(value)
    return model


STUMP = """nodes_treeids = [0], nodes_nodeids = [0], nodes_featureids = [0], nodes_values = [0.0],
    nodes_modes = ["LEAF"], nodes_truenodeids = [0], nodes_falsenodeids = [0],
    target_treeids = [0], target_nodeids = [0], target_ids = [0], target_weights = [1.0]"""
PAST_A_LIMIT = {
    "tiled text": "y = Tile(word, huge)",
    "tiled input": "y = Tile(s, huge)",
    "expanded text": "y = Expand(word, huge)",
    "doubled text": chain("word", "StringConcat(@, @)", 34),
    "doubled input": chain("s", "StringConcat(@, @)", 34),
    "doubled rows": chain("word", "Concat<axis = 0>(@, @)", 40),
    "many copies": "a = Tile(word, many) " + chain("a", "StringConcat(@, s)", 500),
    "text between segments": "n0 = NonZero(x) "
    + " ".join(f"t{i} = Expand(word, many) n{i + 1} = NonZero(n{i})" for i in range(40))
    + f" z = SequenceConstruct({', '.join(f't{i}' for i in range(40))})"
    + " k = Size(n40) y = SequenceAt(z, k)",
    "filled text": 'y = ConstantOfShape<value = string[1] {"a"}>(huge)',
    "one-hot text": "v = Concat<axis = 0>(s, word) y = OneHot(first, billion, v)",
    "broadcast text": "a = Expand(s, tall) b = Transpose(a) y = StringConcat(a, b)",
    "compared text": "a = Expand(s, tall) b = Transpose(a) y = Equal(a, b)",
    "gathered text": """a = Expand(s, tall) b = Transpose(a) c = Expand(zero, tall)
        y = GatherND(b, c)""",
    "shared text": 'a = Tile(page, many) y = StringNormalizer<case_change_action = "UPPER">(a)',
    "padded parts": "a = Tile(s, many) b = Concat<axis = 0>(a, page) y, n = StringSplit(b)",
    "spelled numbers": """k = Constant<value = int64 {100}>() n = Div(huge, k) a = Expand(x, n)
        y = Cast<to = 8>(a)""",
    "backtracking": 'y = RegexFullMatch<pattern = "(a|aa)+">(aaa)',
    "backtracking tokens": """y = com.microsoft.Tokenizer<mark = 0, mincharnum = 1, pad_value = "",
        tokenexp = "(a|aa)+$">(aaa)""",
    "repeats": 'y = RegexFullMatch<pattern = "((a{1000}){1000}){1000}">(s)',
    "long loop": growing_loop("billion"),
    "endless loop": growing_loop('""', "true"),
    "loop on a test": growing_loop(
        '""', "true", "GreaterOrEqual(i, zero)", "p = Unsqueeze(i, first) b = Slice(one, first, p)"
    ),
    "nested loops": nested_loops(12),
    "long scan": """a = Expand(x, many) y = Scan(x, a) <num_scan_inputs = 1,
        body = b (h, v) => (g) { g = Concat<axis = 0>(h, x) }>""",
    "long sequence": "n = Shape(x) m = Mul(n, huge) a = Expand(x, m) y = SplitToSequence(a)",
    "many parts": "y = Split<num_outputs = 1000000000>(x)",
    "long shape": "n = Expand(one, many) y = Reshape(x, n)",
    "doubled rank": "a = Unsqueeze(first, first) b = Cast<to = 7>(x) c = Add(a, b) "
    + chain("c", "Gather(@, @)", 40),
    "squared size": "a0 = Concat<axis = 0>(x, x) "
    + " ".join(f"n{i} = Shape(a{i}) a{i + 1} = Tile(a{i}, n{i})" for i in range(40))
    + " y = Identity(a40)",
    "long resize": 'y = Resize<mode = "linear">(x, "", "", huge)',
    "many targets": f"y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1000000000, {STUMP}>(x)",
    "long map": 'y = ai.onnx.ml.CastMap<map_form = "SPARSE", max_map = 1000000000>(x)',
    "far n-gram": """y = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 1,
        max_skip_count = 0, ngram_counts = [0], ngram_indexes = [4000000000],
        pool_strings = ["a"]>(s)""",
}
# These are large only on the device, or not at all.
TRACEABLE = {
    "emptied": "a = Unsqueeze(one, first) y = Tile(a, emptying)",
    "hollow": """n = Shape(x) m = Mul(n, hollow) a = ConstantOfShape(m) b = ReduceSum(a, first)
        c = Slice(b, first, first) y = Shape(c)""",
    "padded size": """p = Concat<axis = 0>(first, huge) q = Shape(x) r = Mul(p, q) a = Pad(one, r)
        b = Slice(a, first, one) c = Shape(b) y = Reshape(x, c)""",
    "staged loop": growing_loop("billion", body="b = Neg(a)"),
}

RUN_UNDER_A_CAP = """
import resource, sys, time
import jax, numpy as np
import graph

jax.numpy.zeros(1).block_until_ready()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
inputs = np.float32([1]), np.array(["a"], object)
for path in sys.argv[2:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 60, -1))
    try:
        g = graph.load_onnx(path)
        [node.shape for node in g.nodes]
        model = g.compile()
        run = lambda: model.apply(*model.init(), *inputs)
        run() if sys.argv[1] == "run" else jax.make_jaxpr(lambda: run() and None)()
        print("done", flush=True)
    except ValueError as error:
        print(str(error)[-200:].replace("\\n", " "), flush=True)
"""


def under_a_cap(models, action, folder):
    """What becomes of each model, in a process that may take 1 GiB more than at its start."""
    paths = [folder / f"{number}.onnx" for number in range(len(models))]
    for path, model in zip(paths, models.values(), strict=True):
        path.write_bytes(model.SerializeToString())
    result = subprocess.run(
        [sys.executable, "-c", RUN_UNDER_A_CAP, action, *paths],
        capture_output=True,
        text=True,
        env={**os.environ, "MALLOC_ARENA_MAX": "2"},
    )
    outcomes = dict(zip(models, result.stdout.splitlines(), strict=False))
    assert result.returncode == 0, (list(models)[len(outcomes)], result.stderr[-1500:])
    return outcomes


@pytest.mark.slow
def test_files_past_a_limit_are_refused_under_a_cap(tmp_path):
    models = {name: model_of(nodes) for name, nodes in PAST_A_LIMIT.items()}
    outcomes = under_a_cap(models | {"attributes": repeated_attribute()}, "run", tmp_path)
    assert {name: x for name, x in outcomes.items() if "the limit of" not in x} == {}


@pytest.mark.slow
def test_tracing_allocates_nothing_that_the_device_should(tmp_path):
    models = {name: model_of(nodes) for name, nodes in TRACEABLE.items()}
    assert under_a_cap(models, "trace", tmp_path) == dict.fromkeys(models, "done")


def test_text_that_is_too_large_is_refused_at_load_if_it_is_constant(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STRING_BYTES", 1000)
    with pytest.raises(OnnxError, match="strings need 8388608 bytes, past the limit of 1000"):
        load_onnx(model_of("y = Tile(word, many)"))


def test_the_limit_on_text_grows_with_the_inputs(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STRING_BYTES", 1000)
    model = model_of(
        chain("s", "StringConcat(@, @)", 3).replace("y = Identity", "y, n = StringSplit")
    )
    assert_matches_onnxruntime(model, np.float32([1]), np.array(["a b " * 1000], object))


def test_a_loop_at_the_limit_runs_and_one_that_stops_early_may_have_any_count(monkeypatch):
    monkeypatch.setattr(control_flow, "MAX_UNROLLED_STEPS", 3)
    inputs = np.float32([1]), np.array(["a"], object)

    def loop(steps, *arguments):
        return model_of(f"n = Constant<value = int64 {{{steps}}}>() {growing_loop(*arguments)}")

    assert as_function(loop(3, "n"))(*inputs)[0].shape == (4,)
    assert as_function(loop(2, "billion", "true", "Less(i, n)"))(*inputs)[0].shape == (4,)
    for model in (loop(4, "n"), loop(3, "billion", "true", "Less(i, n)")):
        with pytest.raises(NodeError, match=r"unrolled.* 4.*past the limit of 3"):
            as_function(model)(*inputs)


def test_a_long_loop_runs_if_only_unknown_sizes_would_unroll_it():
    model = parse(
        """g (float[N] x, float[M] step) => (y) {
            z = Loop(count, "", x) <body = b (int64 i, bool c, a) => (d, b) {
                d = Identity(c) b = Identity(step) }>
            y = Softmax(z) }""",
        count=np.int64(2 * limits.MAX_UNROLLED_STEPS),
    )
    assert load_onnx(model).nodes[-1].shape is None
    assert_matches_onnxruntime(model, np.float32([1, 2]), np.float32([3, 5]), jit=True)


def test_numbers_that_are_given_may_become_text(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STRING_BYTES", 1000)
    assert_matches_onnxruntime(
        parse("g (int32[N] x) => (y) { y = Cast<to = 8>(x) }"), np.arange(999, dtype="i")
    )


def test_a_loop_outside_jit_may_compile_only_so_often(monkeypatch):
    monkeypatch.setattr(limits, "MAX_COMPILING_RUNS", 3)
    inputs = np.float32([1]), np.array(["a"], object)
    again = "Less(m, n)"
    test = "m = ReduceSum<keepdims = 0>(b) n = Constant<value_float = 9.0>()"
    growing = growing_loop('""', "true", again, f"b = Concat<axis = 0>(a, x) {test}")
    with pytest.raises(NodeError, match="new shapes in 4 steps, past the limit of 3"):
        as_function(model_of(growing))(*inputs)
    body = "e = NonZero(a) k = Cast<to = 1>(e) p = Add(a, k) r = Add(p, x) b = Squeeze(r, first)"
    steady = growing_loop('""', "true", again, f"{body} {test}")
    assert as_function(model_of(steady))(*inputs)[0].tolist() == [9]


def test_sequences_do_not_nest():
    function = as_function(model_of(chain("x", "SequenceConstruct(@, @)", 2)))
    with pytest.raises(NodeError, match="must be a tensor, got a sequence"):
        function(np.float32([1]), np.array(["a"], object))
