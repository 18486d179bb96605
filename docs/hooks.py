"""MkDocs hooks: the reference of `graph.ops`, and a page for each source file that is linked."""

import inspect
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from graph import Op, ops

ROOT = Path(__file__).parents[1]
RELATIVE_LINK = re.compile(r"\]\((\.\./[^)#\s]+)\)")
MODULE_PREFIX = re.compile(r"\b(?:\w+\.)+(?=[A-Za-z])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """A link such as `../examples/train_lm.py` works in a checkout. The site needs a copy."""
    paths = {
        path
        for page in files.documentation_pages()
        for link in RELATIVE_LINK.findall(page.content_string)
        if (path := outside_docs(page, link))
    }
    for path in paths:
        listing = f"# `{path}`\n\n````python\n{(ROOT / path).read_text('utf-8')}````\n"
        files.append(File.generated(config, f"source/{path}.md", content=listing))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def to_listing(link: re.Match[str]) -> str:
        path = outside_docs(page.file, link[1])
        return f"]({'../' * page.file.src_uri.count('/')}source/{path}.md)" if path else link[0]

    if page.file.src_uri == "api/ops.md":
        markdown += "".join(op_reference(name) for name in sorted(ops.__all__, key=str.lower))
    if page.file.src_uri == "op-kinds.md":
        markdown = re.sub(r"(?m)^\| `(\w+)`", r"| [`\1`](api/ops.md#graph.ops.\1)", markdown)
    return RELATIVE_LINK.sub(to_listing, markdown)


def outside_docs(page: File, link: str) -> str | None:
    """The link's target from the repository's root, unless it is in `docs/`."""
    path = posixpath.normpath(posixpath.join("docs", page.src_uri, "..", link))
    return None if path.startswith("docs/") else path


def op_reference(name: str) -> str:
    """mkdocstrings reads source, and so misses the constructor that `Op` makes for a subclass."""
    op = getattr(ops, name)
    usage = f"{call(f'op = ops.{name}', fields(op))}\n{call('op', inputs(op))}"
    heading = f"## `{name}` {{ #graph.ops.{name} }}"
    return f"\n{heading}\n\n```python\n{usage}\n```\n\n{inspect.getdoc(op)}\n"


def fields(op: type[Op]) -> list[str]:
    texts = []
    for field in inspect.signature(op).parameters.values():
        if field.kind is field.KEYWORD_ONLY and "*" not in texts:
            texts.append("*")
        annotation = MODULE_PREFIX.sub("", inspect.formatannotation(field.annotation))
        default = "" if field.default is field.empty else f" = {field.default!r}"
        texts.append(f"{field.name}: {annotation}{default}")
    return texts


def inputs(op: type[Op]) -> list[str]:
    schema, texts = op.schema(), []
    for i, (name, role) in enumerate(zip(schema.names, schema.roles, strict=True)):
        text = name if role.name == "DATA" else f"{name}: {role.name.title().replace('_', '')}"
        if schema.variadic and i == len(schema.names) - 1:
            text = f"*{text}"
        elif i >= schema.required:
            text += " = None"
        texts.append(text)
    return texts


def call(function: str, arguments: list[str]) -> str:
    line = f"{function}({', '.join(arguments)})"
    return line if len(line) <= 80 else f"{function}(\n    " + ",\n    ".join(arguments) + ",\n)"
