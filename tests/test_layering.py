"""A folder is a layer: imports run one way between folders, and from `graph` to `pallas_ops`."""

import ast
import functools
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import pallas_ops
from pallas_ops.core import rowwise

ROOT = Path(__file__).parents[1]


class Import(NamedTuple):
    source: str
    target: str  # A module.
    name: str | None  # What is taken from it.
    in_function: bool
    for_typing: bool


@functools.cache
def modules(package):
    def parsed(path):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        return name, path, ast.parse(path.read_text("utf-8"))

    return list(map(parsed, sorted((ROOT / package).rglob("*.py"))))


def is_module(name):
    path = ROOT.joinpath(*name.split("."))
    return path.with_suffix(".py").exists() or (path / "__init__.py").exists()


@functools.cache
def imports(package):
    found = []

    def visit(node, source, home, in_function, for_typing):
        if isinstance(node, ast.Import):
            found.extend(Import(source, x.name, None, in_function, for_typing) for x in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), home)
            for alias in node.names:
                whole = f"{base}.{alias.name}"
                is_own = whole.startswith(f"{package}.") and is_module(whole)
                target = (whole, None) if is_own else (base, alias.name)
                found.append(Import(source, *target, in_function, for_typing))
        in_function |= isinstance(node, ast.FunctionDef)
        for_typing |= isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):  # An import is a statement.
                visit(child, source, home, in_function, for_typing)

    for name, path, tree in modules(package):
        visit(
            tree, name, name if path.stem == "__init__" else name.rpartition(".")[0], False, False
        )
    return found


def within(package, found):
    return [x for x in found if x.target.partition(".")[0] == package]


def attributes_of(name, tree):
    """Each `name.attribute` in a piece of code."""
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return [node.attr for node in nodes if getattr(node.value, "id", None) == name]


def folders(package):
    return [x.parent for x in sorted((ROOT / package).rglob("__init__.py"))]


def layers(package):
    """What is in a folder, from the bottom up. Raises `CycleError` if there is no such order."""

    def part(module):
        return module.removeprefix(f"{package}.").partition(".")[0]

    needs = {}
    for x in INTERNAL:
        is_inside = all(name.startswith(f"{package}.") for name in (x.source, x.target))
        if is_inside and not x.for_typing and part(x.source) != part(x.target):
            needs.setdefault(part(x.source), set()).add(part(x.target))
    return list(graphlib.TopologicalSorter(needs).static_order())


INTERNAL = within("graph", imports("graph"))


def test_the_folders_of_graph_are_layers():
    order = [name for name in layers("graph") if (ROOT / "graph" / name).is_dir()]
    assert order == ["op", "shapes", "ir", "ops", "passes", "compiler", "onnx"]


@pytest.mark.parametrize("folder", folders("graph"), ids=lambda x: x.name)
def test_imports_run_one_way_within_a_folder(folder):
    order = layers(".".join(folder.relative_to(ROOT).parts))
    assert set(order) <= {x.stem for x in folder.iterdir()}


@pytest.mark.parametrize("package", ["graph", "pallas_ops"])
def test_a_folder_has_few_files(package):
    assert [x for x in folders(package) if len(list(x.glob("*.py"))) > 15] == []


def test_no_function_imports_from_graph():
    assert [x for x in INTERNAL if x.in_function] == []
    # The package itself loads the modules that need an extra on first use, and the folders of
    # ops and of patterns load their own files.
    dynamic = {name for name, _, tree in modules("graph") if attributes_of("importlib", tree)}
    assert dynamic == {"graph", "graph.upward", "graph.ops", "graph.passes.patterns"}


def test_only_graph_tensor_and_op_reach_up():
    users = {x.source for x in INTERNAL if x.target == "graph.upward"}
    assert users == {"graph.ir.graph", "graph.ir.tensor", "graph.op.base"}


def test_graph_uses_only_the_public_names_of_pallas_ops():
    taken = within("pallas_ops", imports("graph"))
    extension = "pallas_ops.core.rowwise"  # What the manual gives to those who add an op.
    assert {x.target for x in taken} == {"pallas_ops", extension}
    assert {x.name for x in taken if x.target == extension} <= set(rowwise.__all__)
    used = {x.name for x in taken if x.name and x.target != extension}
    used.update(*(attributes_of("pallas_ops", tree) for _, _, tree in modules("graph")))
    assert {"cross_entropy", "Implementation"} < used <= set(pallas_ops.__all__)


def test_pallas_ops_never_imports_graph():
    found = imports("pallas_ops")
    assert within("jax", found) and not within("graph", found)


def test_only_the_onnx_package_knows_the_file_format():
    found = imports("graph")
    users = {x.source for name in ("onnx", "onnx_ir", "google") for x in within(name, found)}
    assert {name.split(".")[1] for name in users} == {"onnx"}


def test_only_from_torch_imports_pytorch():
    found = [*imports("graph"), *imports("pallas_ops")]
    users = {x.source for name in ("torch", "onnxscript") for x in within(name, found)}
    assert {".".join(name.split(".")[:3]) for name in users} == {"graph.onnx.pytorch"}


def test_the_public_names_of_pallas_ops_pin_no_private_file():
    names = set(pallas_ops.__all__) - {"Implementation"}
    assert {getattr(pallas_ops, name).__module__ for name in names} == {"pallas_ops"}


def private_parts_of_jax(tree):
    """What a module takes from JAX by a name with an underscore, or reads of a tracer's inside."""
    found, from_jax = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".")
                if path.startswith("jax") and not getattr(node, "level", 0):
                    from_jax.add((alias.asname or alias.name).partition(".")[0])
                    found.update(path.split("."))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Call):
            called = ast.unparse(getattr(node, "func", node))
            if called.partition(".")[0] in from_jax and "(" not in called:
                found.update(called.split("."), (x.arg for x in getattr(node, "keywords", ())))
    private = {x for x in found if x and x.startswith("_") and not x.startswith("__")}
    words = {getattr(x, "attr", None) or getattr(x, "value", None) for x in ast.walk(tree)}
    return private | words & {"primal", "_trace"}


def test_one_module_uses_private_parts_of_jax():
    sources = modules("pallas_ops") + modules("graph")
    users = {name: found for name, _, tree in sources if (found := private_parts_of_jax(tree))}
    assert users.keys() == {"pallas_ops.core.jax_private"}, users
    assert {"_src", "_mpmd_map", "_registers", "primal"} <= users["pallas_ops.core.jax_private"]


def test_importing_the_packages_does_not_import_pallas():
    program = "import sys, graph, pallas_ops; sys.exit('jax._src.pallas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
