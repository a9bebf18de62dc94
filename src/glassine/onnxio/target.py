"""From a graph to bytes, or to files that appear whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from glassine.errors import ModelError
from glassine.ir import Graph
from glassine.onnxio import wire
from glassine.onnxio.proto import GraphProto, ModelProto, to_entries
from glassine.onnxio.tensors import EXTERNAL
from glassine.onnxio.writer import write

MAX_MESSAGE = (1 << 31) - (1 << 20)
"""The size from which weights go into a second file: protobuf parsers stop at 2 GiB."""

_LEAST_EXTERNAL = 1024
_PAGE = 4096  # a tensor that starts on a page can be mapped


def to_bytes(graph: Graph, *, opset: int | None = None) -> bytes:
    """Return `graph` as the contents of an ONNX file, which must stay under 2 GB."""
    pieces, size = wire.encode(write(graph, opset))
    if size > MAX_MESSAGE:
        raise ModelError(f"the model takes {size:,} bytes, too many for one message; save it to a file")
    return b"".join(pieces)


def save(graph: Graph, path: str | os.PathLike[str], *, opset: int | None = None) -> None:
    """Write `graph` as an ONNX file, in the opset that it was read from unless `opset` gives another.

    The weights of a model over 2 GB go into a new file beside it. Until the write is complete, whatever was at `path`
    stays as it was, so `path` may be the file that the graph was read from.
    """
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"a model is saved to a path, not to {type(path).__name__}")
    model, target = write(graph, opset), Path(os.path.expanduser(os.fsdecode(path)))
    try:
        _check(target, graph.info.get("files", [])[1:])
        # Where this replaces the only copy, the new one must be on the disk first.
        _write_files(model, target, is_durable=_is_among(target, graph.info.get("files", [])))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot write {target}: {getattr(error, 'strerror', None) or error}") from error


def _check(target: Path, data_files: Iterable[Path]) -> None:
    if target.is_dir():
        raise ModelError(f"cannot write {target}: it is a folder; name a file in it")
    if not target.parent.is_dir():
        raise ModelError(f"cannot write {target}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise ModelError(f"cannot write {target}: it is not a regular file")
    if _is_among(target, data_files):
        raise ModelError(f"cannot write {target}: it holds the weights of the model that was read")


def _is_among(target: Path, files: Iterable[Path]) -> bool:
    return target.exists() and any(file.exists() and target.samefile(file) for file in files)


def _write_files(model: ModelProto, target: Path, is_durable: bool) -> None:
    token = os.urandom(4).hex()
    with ExitStack() as undo:

        def create(name: str, pieces: Iterable[Any]) -> Path:
            path = target.with_name(name)
            with path.open("xb") as file:
                undo.callback(path.unlink, missing_ok=True)
                file.writelines(pieces)
                if is_durable:
                    file.flush()
                    os.fsync(file.fileno())
            with suppress(OSError):  # there may be no target yet, and some file systems have no modes
                shutil.copymode(target, path)
            return path

        pieces, size = wire.encode(model)
        if size > MAX_MESSAGE:
            location = f"{target.name}.{token}.data"
            create(location, _move_weights_out(model, location))
            pieces, size = wire.encode(model)
        if size > MAX_MESSAGE:
            raise ModelError(f"cannot write {target}: even without its weights it takes {size:,} bytes")
        os.replace(create(f".{token}.partial", pieces), target)
        undo.pop_all()


def _move_weights_out(model: ModelProto, location: str) -> list[Any]:
    """Point the large initializers at the file `location`, and return what it must hold."""
    pieces: list[Any] = []
    end = 0
    graphs = [message for message in wire.walk(model.graph) if isinstance(message, GraphProto)]  # type: ignore[arg-type]
    for tensor in (tensor for graph in graphs for tensor in graph.initializer):
        if tensor.raw_data and len(data := tensor.raw_data[0]) >= _LEAST_EXTERNAL:
            offset = end + -end % _PAGE
            pieces += (bytes(offset - end), data)
            end = offset + len(data)
            tensor.raw_data, tensor.data_location = (), EXTERNAL
            tensor.external_data = to_entries({"location": location, "offset": str(offset), "length": str(len(data))})
    return pieces
