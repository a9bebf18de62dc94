"""Find the model that a user names, parse it and load its weights."""

from __future__ import annotations

import mmap
import os
import posixpath
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from glassine.errors import ModelError, did_you_mean
from glassine.external_data import check_location
from glassine.onnxio import formats, hub, wire
from glassine.onnxio.proto import ModelProto, TensorProto, to_dict
from glassine.onnxio.tensors import EXTERNAL, Loader, open_unchanging

_MAPPED_BYTES = 16 << 20
"""A smaller file is read instead of mapped: a mapping kills the process if its file is truncated."""


class ModelWithData(bytes):
    """The bytes of a model, with the contents of its external data by location."""

    external: Mapping[str, bytes]

    def __new__(cls, model: bytes, external: Mapping[str, bytes]) -> ModelWithData:
        self = super().__new__(cls, model)
        self.external = external
        return self


def resolve(source: Any) -> Path | bytes:
    """Return the local file or the bytes that `source` stands for. A model on the hub is fetched with its data."""
    if isinstance(source, bytes | bytearray | memoryview):
        return source if isinstance(source, ModelWithData) else bytes(source)
    if hasattr(source, "SerializeToString"):
        return _serialize(source)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            f'a model is a path, bytes, "hf://owner/repo/file" or a ModelProto, not {type(source).__name__}'
        )
    name = os.fsdecode(source)
    if name.startswith("hf:/"):  # a `Path` folds the two slashes into one
        return _download(name.removeprefix("hf:").lstrip("/"))
    if name.startswith(("http:/", "https:/")):
        raise ModelError(f'{name} is a web address; download the file, or name it as "{hub.address_of(name)}"')
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        inside = ", ".join(model for model in _models_in(path)[:5])
        raise ModelError(f"{path} is a folder, not a model file" + (f"; it holds {inside}" if inside else ""))
    if not os.path.exists(path):
        raise ModelError(f"{path} does not exist" + did_you_mean(path.name, _models_in(path.parent)))
    return path


def load(source: Path | bytes) -> tuple[ModelProto, list[Path]]:
    """Return the model, whose tensors have their arrays, and every file that was read. None stays open or mapped."""
    path = source if isinstance(source, Path) else None
    with ExitStack() as closing:
        data, file = _open(source, closing) if isinstance(source, Path) else (source, None)
        model, tensors, parsed = _parse(data)
        in_memory = source.external if isinstance(source, ModelWithData) else {}
        loader = Loader(parsed, file if parsed is data else None, path, closing, in_memory)
        for tensor in tensors:
            loader.load(tensor)
        return model, [path.absolute(), *loader.external] if path else []


def _open(path: Path, closing: ExitStack) -> tuple[Any, Any]:
    """Return a file's bytes, and the open file if they are mapped. Parsing then skips the pages of the weights."""
    file = closing.enter_context(open_unchanging(path))
    if path.is_char_device():
        raise ModelError("it is a device, not a model file")
    if os.fstat(file.fileno()).st_size >= _MAPPED_BYTES:
        with suppress(OSError, ValueError):  # a file system that cannot map
            return closing.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), file
    return file.read(), None


def _parse(data: Any) -> tuple[ModelProto, list[TensorProto], Any]:
    """Return the model, its tensors, and the binary form that they point into: `data`, unless that is text."""
    tensors: list[TensorProto] = []
    try:
        return _decode(data, tensors), tensors, data
    except wire.Malformed as error:
        binary, tensors = formats.convert_or_explain(data, error), []
        return _decode(binary, tensors), tensors, binary


def _decode(data: Any, tensors: list[TensorProto]) -> ModelProto:
    model = wire.decode(ModelProto, data, tensors)
    if model.graph is None:
        raise wire.Malformed("it holds no graph")
    return model


def _serialize(message: Any) -> bytes:
    if type(message).__name__ != "ModelProto":
        raise ModelError(f"a {type(message).__name__} is not a model; wrap a graph with onnx.helper.make_model")
    try:
        return message.SerializeToString()
    except Exception as error:  # each protobuf implementation has its own class for this
        raise ModelError(f"the ModelProto cannot be serialised ({error}); save it with external data") from error


def _models_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.lower().endswith(".onnx"))
    except (OSError, ValueError):
        return []


def _download(address: str) -> Path:
    """Fetch a model into the hub's cache, with the files that its tensors name."""
    repository, revision, name = hub.parse(address)
    path = hub.fetch(repository, revision, name)
    for location in external_locations(path):
        hub.fetch(repository, revision, posixpath.normpath(posixpath.join(posixpath.dirname(name), location)))
    return path


def external_locations(path: Path) -> list[str]:
    """Return the files of external data that a model names, as it names them."""
    try:
        with ExitStack() as closing:
            tensors = _parse(_open(path, closing)[0])[1]
        named = [to_dict(t.external_data).get("location", "") for t in tensors if t.data_location == EXTERNAL]
        for location in named:
            check_location(location)
    except ModelError:
        return []  # reading the file meets the same fault, and explains it
    return list(dict.fromkeys(named))
