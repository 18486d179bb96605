"""The code in the manual and in docstrings runs, and the manual's links lead somewhere."""

import ast
import doctest
import importlib
import re
from pathlib import Path

import jax
import pytest

pytestmark = pytest.mark.usefixtures("unoptimised")

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
SOURCES = [*ROOT.glob("pallas_ops/**/*.py"), *ROOT.glob("graph/**/*.py")]


def each(paths, containing):
    chosen = sorted(path for path in paths if containing in path.read_text("utf-8"))
    return pytest.mark.parametrize("path", chosen, ids=lambda path: path.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@each(PAGES, containing="```python")
def test_the_code_of_a_page_runs_from_top_to_bottom(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = path.read_text("utf-8"), {"__name__": "__main__"}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # For the traceback.
        exec(compile(lines_before + block[1], path, "exec"), namespace)


@each(PAGES, containing="](")
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!http)([^#)\s]*)#?([^)\s]*)\)", path.read_text("utf-8")):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), anchor


@each(SOURCES, containing=">>> ")
def test_the_examples_in_docstrings(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    # `doctest.testmod` would pass over whatever reports a public package as its module.
    holders = ast.Module | ast.ClassDef | ast.FunctionDef
    nodes = [x for x in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(x, holders)]
    text = "\n\n".join(ast.get_docstring(node) or "" for node in nodes)
    names = vars(module) | {"jax": jax, "jnp": jax.numpy}
    examples = doctest.DocTestParser().get_doctest(text, names, module.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


def test_the_api_reference_has_the_names_that_need_an_extra():
    """mkdocstrings finds the others in `__all__`."""
    reference = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/api/*.md"))
    names = re.findall(r"import (\w+) as \1\b", (ROOT / "graph/__init__.py").read_text("utf-8"))
    assert "load_onnx" in names
    assert not [
        x for x in names if f"::: graph.{x}\n" not in reference and f"`{x}`" not in reference
    ]
