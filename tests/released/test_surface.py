"""Every public name, parameter and flag of version 0.1.0 is still there."""

import functools
import importlib
import json
from pathlib import Path

import pytest
from released import surface

RELEASED = json.loads((Path(__file__).parent / "samples" / "surface.json").read_text())
MODULES = dict.fromkeys(name.partition(":")[0] for name in RELEASED["names"])


def breaks(old, new):
    """Yield each way in which a call that suited the parameters `old` fails with `new`, or means something else."""
    old, new = ([(*words.split(" ", 2), None)[:3] for words in parameters] for parameters in (old, new))
    by_name = {name: (name, kind, default) for name, kind, default in new if not kind.startswith("var_")}
    positional = [parameter for parameter in new if parameter[1].startswith("positional")]
    matched = []
    for index, (name, kind, default) in enumerate(old):
        if kind.startswith("var_"):
            if kind not in [parameter[1] for parameter in new]:
                yield f"{name} is gone"
            continue
        now = by_name.get(name) if kind == "keyword_only" else next(iter(positional[index:]), None)
        matched.append(now)
        if now is None or (kind != "positional_only" and (now[0] != name or now[1] == "positional_only")):
            yield f"{name} is gone or has moved"
        elif default is not None and now[2] != default:
            yield f"the default of {name} was {default} and is {now[2]}"
    yield from (f"{now[0]} is new and required" for now in by_name.values() if now not in matched and now[2] is None)


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a=0, b=1, c=2, *, d=3: None, False),
        (lambda b, a=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=2, *, c=2: None, True),
        (lambda a, b=1: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_the_comparison_tells_an_extension_from_a_break(new, is_broken):
    old = surface.parameters(lambda a, b=1, *, c=2: None)
    assert any(breaks(old, surface.parameters(new))) == is_broken


@pytest.mark.parametrize("module", MODULES)
def test_names_and_parameters_remain(module):
    problems = []
    for key, parameters in RELEASED["names"].items():
        if key.startswith(f"{module}:"):
            *path, name = key.partition(":")[2].split(".")
            owner = functools.reduce(getattr, path, importlib.import_module(module))
            if name not in surface.members(owner) and not hasattr(owner, name):
                problems.append(f"{key} is gone")
            elif parameters is not None:
                problems += [f"{key}: {x}" for x in breaks(parameters, surface.parameters(getattr(owner, name)))]
    assert problems == []


def test_commands_and_flags_remain():
    now = surface.commands()
    assert set(RELEASED["commands"]) <= set(now)
    assert [(name, x) for name, flags in RELEASED["commands"].items() for x in flags if x not in now[name]] == []
