"""The API reference lists exactly the public names, with the parameters that they have."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))
del SECTIONS["glassine.ops"]  # ONNX names its operators


def listed(section):
    """Return each name in a first column, with its parameters if it has any."""
    cells = " ".join(re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE))
    return dict(re.findall(r"`([\w.]+)(\([^`]*\))?`", cells))


@pytest.mark.parametrize("name", [name for name in SECTIONS if name != "glassine.pytorch"])  # see pytorch/
def test_the_reference_agrees_with_the_module(name):
    module, names = importlib.import_module(name), listed(SECTIONS[name])
    assert sorted(name for name in names if "." not in name) == sorted(module.__all__)
    for path, parameters in names.items():
        found = functools.reduce(getattr, path.split("."), module)
        if parameters:
            actual = [parameter for parameter in inspect.signature(found).parameters if parameter != "self"]
            assert re.findall(r"(?:^\(|, )\**([a-z_]\w*)", parameters) == actual, path


def test_the_manual_and_the_examples_import_only_public_names():
    root = Path(__file__).parent.parent
    pages = set(root.glob("docs/*.md")) - {root / "docs" / "adding-a-kernel.md"}  # it is about glassine's own source
    for path in (root / "README.md", *pages, *root.glob("examples/*.py")):
        for module, names in re.findall(r"^from (glassine\S*) import (.+)", path.read_text("utf-8"), re.MULTILINE):
            for name in names.split(", ") if module != "glassine.ops" else ():
                is_module = f"{module}.{name}" in (*SECTIONS, "glassine.ops")
                assert is_module or name in listed(SECTIONS.get(module, "")), f"{path.name}: {module}.{name}"
