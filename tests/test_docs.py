"""The manual is true: its Python runs, its links lead somewhere, and the example of the README works."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from glassine.cli import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def run(script, folder, **environment):
    command, environment = [sys.executable, script], os.environ | environment
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def script_of(page, *, with_torch=False):
    """Return a page as one script, whose lines keep their numbers. `make test-torch` runs the blocks that use torch."""
    text, script = read(page), ""
    for block in PYTHON.finditer(text):
        if with_torch or not re.search(r"\btorch\b", block[1]):
            script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


def run_page(page, folder, *, with_torch=False):
    """Run a page in a process of its own, since it may register operators."""
    (path := folder / f"page_{page.stem}.py").write_text(script_of(page, with_torch=with_torch), encoding="utf-8")
    run(path, folder, PYTHONUTF8="1")


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_the_python_of_a_page_runs(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", FENCED.sub("", read(page)))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page_and_the_reference_every_command():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read(PAGES[0])] == []
    assert [name for name in COMMANDS if f"`glassine {name}" not in read(ROOT / "docs" / "cli.md")] == []


def test_the_example_says_when_the_hub_is_out_of_reach_and_runs_anyway(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    printed = run(ROOT / "examples" / "similarity.py", tmp_path, **offline)
    assert "out of reach" in printed
    cosines = [list(map(float, row.split())) for row in re.findall(r"^ \d((?: +-?\d\.\d\d){4})", printed, re.MULTILINE)]
    assert [row[index] for index, row in enumerate(cosines)] == [1, 1, 1, 1]
    assert cosines[0][1] > cosines[0][2]
