"""Read an `ExportedProgram`, or the .pt2 file of one."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from glassine.errors import GlassineError, ModelError, UnsupportedError
from glassine.ir import Graph
from glassine.ir.origins import adopt, origins_of
from glassine.onnxio import resolve
from glassine.onnxio.declarations import declare
from glassine.torchio.aten import TRANSLATIONS, decompositions
from glassine.torchio.names import module_results, node_name
from glassine.torchio.ranges import Ranges
from glassine.torchio.tensors import to_array
from glassine.torchio.translator import Translator, example_of, is_check, is_number

_CLASS = re.compile(r'\\"type\\": \\"([\w.]+)\.\w+\\"')
"""A class in a tree of inputs or outputs, which is JSON within a string of JSON."""


def read(source: Any) -> Graph:
    """Return the graph of a program, of its file or of that file's bytes. It shares no memory with a program."""
    is_live = isinstance(source, torch.export.ExportedProgram)
    files = [] if is_live or isinstance(source, bytes) else [Path(os.fsdecode(resolve(source))).absolute()]
    program = source if is_live else _load(files[0] if files else source)
    table = {op: rule for op, rule in torch.export.default_decompositions().items() if str(op) not in TRANSLATIONS}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own code
        graph = _translate(program.run_decompositions(table | decompositions()), copies=is_live)
    adopt(graph)
    graph.info |= {
        "files": files,
        "model": {"producer_name": "pytorch"},
        "metadata": {},
        "opsets": {},
        "origins": origins_of(graph),
        "outputs": {name: declare(name, value.type) for name, value in graph.outputs.items()},
    }
    return graph


def _load(file: Path | bytes) -> torch.export.ExportedProgram:
    try:
        for module in _modules_needed(_readable(file)):
            with contextlib.suppress(ModuleNotFoundError):  # a class may be registered under any name
                importlib.import_module(module)
        return torch.export.load(_readable(file))
    except Exception as error:  # PyTorch has no class of its own for a damaged archive
        raise ModelError(f"cannot load {file if isinstance(file, Path) else 'the model'}: {error}") from error


def _readable(file: Path | bytes) -> Path | io.BytesIO:
    return io.BytesIO(file) if isinstance(file, bytes) else file


def _modules_needed(file: Path | io.BytesIO) -> list[str]:
    """Return the modules of the classes that hold a program's inputs and outputs, which PyTorch expects imported."""
    with zipfile.ZipFile(file) as archive:
        programs = [archive.read(name).decode() for name in archive.namelist() if re.search(r"/models/.*json$", name)]
    return list(dict.fromkeys(module for program in programs for module in _CLASS.findall(program)))


def _translate(program: torch.export.ExportedProgram, *, copies: bool) -> Graph:
    signature, nodes = program.graph_signature, {node.name: node for node in program.graph.nodes}
    ranges = Ranges(program.range_constraints)
    translator = Translator(module_results(program.graph), _refuse, ranges.value_of)
    state = {**program.state_dict, **program.constants}
    updated = {spec.target for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT}
    arrays: dict[Any, Any] = {}
    for spec in signature.input_specs:
        node = nodes.get(spec.arg.name)
        if node is None or not isinstance(example_of(node), torch.Tensor):
            continue  # a number or a string, which the export has fixed
        if spec.kind is InputKind.USER_INPUT or spec.target in updated:
            declared = translator.add_input(node, spec.target or node.name)
            translator.graph.guards += ranges.guards(declared, example_of(node))
        elif node.users:
            array = to_array(state[spec.target])
            memory = array.ctypes.data, array.shape, array.strides, array.dtype  # tied weights stay one array
            if memory not in arrays:
                arrays[memory] = array.copy() if copies else array
            translator.add_constant(node, spec.target, arrays[memory])

    for node in nodes.values():
        if node.op == "call_function" and not is_number(node) and not is_check(node):
            try:
                translator.translate(node)
            except GlassineError as error:
                hint = 'torch.compile(module, backend="glassine") leaves such operators to PyTorch'
                raise UnsupportedError(f'{node.target} "{node_name(node)}": {error}\nhint: {hint}') from error

    names = iter(_output_names(program.call_spec.out_spec))
    for spec in signature.output_specs:
        name = next(names) if spec.kind is OutputKind.USER_OUTPUT else f"{spec.target}.updated"
        if spec.arg.name in nodes:
            translator.add_output(nodes[spec.arg.name], name)
    return translator.finish()


def _output_names(structure: pytree.TreeSpec) -> list[str]:
    """Name each result by its keys, such as "logits" or "hidden_states.2", and one with no key "output"."""
    results = pytree.tree_unflatten(range(structure.num_leaves), structure)
    names = []
    for path, _ in pytree.tree_flatten_with_path(results)[0]:
        keys = [str(key).strip(".[']") for key in path]
        names.append(".".join(keys if keys and not keys[0].isdecimal() else ["output", *keys]))
    return names


def _refuse(needed: Any) -> NoReturn:
    raise UnsupportedError(f"it needs {needed}, which is neither a tensor nor the size of an axis")
