"""The code of each release's manual runs, once the changelog's upgrade steps are applied."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised")]

PAGES = {f"{x.parent.name}/{x.stem}": x for x in sorted(Path(__file__).parent.glob("*/*.txt"))}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(PAGES[page].read_text("utf-8"), PAGES[page], "exec"), {"__name__": "__main__"})
