"""Describe the public surface of the glassine that is imported, as plain data."""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys

import typer

from glassine import cli


def parameters(function):
    """Return each parameter's name and kind, and its default if it has one: its `repr`, or "..." if it is not plain."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        words = [parameter.name, parameter.kind.name.lower()]
        if parameter.default is not parameter.empty:
            is_plain = type(parameter.default) in (str, int, float, bool, type(None))
            words.append(repr(parameter.default) if is_plain else "...")
        found.append(" ".join(words))
    return found


def members(kind):
    """Return the names of a class's attributes, those of a dataclass's instances included."""
    return {*dir(kind), *(field.name for field in (dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()))}


def names(checkout):
    """Return the names that the manual in `checkout` makes public, by module, with the parameters of what is called."""
    pages = {path.name: path.read_text("utf-8") for path in checkout.glob("docs/*.md")}
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", "\n".join(pages.values()), re.DOTALL))
    mentioned, called = set(re.findall(r"\b[A-Za-z]\w*", code)), set(re.findall(r"(\w+)\(", code))
    found = {}
    for title in re.findall(r"^## (\S+)", pages["api.md"], re.MULTILINE):
        module, found[title] = importlib.import_module(title), {}
        if title == "glassine.ops":
            operator = importlib.import_module("glassine.ir").Op
            found[title] = {name: None for name in dir(module) if isinstance(getattr(module, name), operator)}
            continue
        for name in module.__all__:
            value = getattr(module, name)
            is_class = inspect.isclass(value)
            is_called = inspect.isfunction(value) or (is_class and name in called and not issubclass(value, Exception))
            found[title][name] = parameters(value) if is_called else None
            for member in sorted(members(value) & mentioned) if is_class and not issubclass(value, Exception) else ():
                method = getattr(value, member, None)
                found[title][f"{name}.{member}"] = parameters(method) if inspect.isfunction(method) else None
    return found


def commands():
    """Return each command's flags, with the choices that they take, and its positional arguments by number."""
    found, pending = {}, [("glassine", typer.main.get_command(cli._application("")))]
    for name, command in pending:
        pending += [(f"{name} {word}", inner) for word, inner in getattr(command, "commands", {}).items()]
        options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        found[name] = [f"argument {number + 1}" for number in range(len(command.params) - len(options))]
        for option in options:
            choices = option.metavar.split("|") if re.fullmatch(r"[a-z\d|]+", option.metavar or "") else ()
            values = [""] if option.is_flag else [f" {value}" for value in ("VALUE", *choices)]
            found[name] += [flag + value for flag in (*option.opts, *option.secondary_opts) for value in values]
    usage = subprocess.run([sys.executable, "-m", "glassine.ort", "-h"], capture_output=True, text=True, check=True)
    return found | {"python -m glassine.ort": sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage.stdout)))}
