"""The names of ONNX Runtime that glassine lacks. Each can be imported, and raises an error when it is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from glassine.errors import UnsupportedError
from glassine.ort.errors import error

SPARSE, ADAPTERS, DEVICES = "sparse tensors", "LoRA adapters", "plug-in providers or their devices"
CONTEXTS = "provider context models"

_NAMES = {
    SPARSE: "SparseTensor",
    ADAPTERS: "AdapterFormat LoraAdapter",
    DEVICES: "OrtEpAssignedNode OrtEpAssignedSubgraph OrtEpDevice OrtHardwareDevice OrtSyncStream get_ep_devices "
    "register_execution_provider_library unregister_execution_provider_library",
    CONTEXTS: "ModelCompiler OrtEpContextData OrtEpContextDataBuffer OrtExternalInitializerInfo",
    "model packages": "ModelPackage ModelPackageComponentContext ModelPackageContext ModelPackageOptions",
    "seed for the whole process": "set_seed",
}


def unsupported(name: str, feature: str) -> Exception:
    """Return the error for a use of `name`: a `NotImplementedError` and an `UnsupportedError`."""
    message = f"{name} is not supported: glassine has no {feature}"
    return error(NotImplementedError, message, UnsupportedError)


def absent(name: str, feature: str) -> Callable[..., NoReturn]:
    """Return a function or a method that only raises the error for `name`."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise unsupported(name, feature)

    refuse.__name__, refuse.__doc__ = name, f"Not supported: glassine has no {feature}."
    return refuse


class _AbsentClass(type):
    """A class that annotations and `isinstance` can name, but whose constructor and static methods raise."""

    _feature: str

    def __call__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise unsupported(cls.__name__, cls._feature)

    def __getattr__(cls, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)
        return absent(f"{cls.__name__}.{name}", cls._feature)


def _placeholder(name: str, feature: str) -> Any:
    function = absent(name, feature)
    return function if name.islower() else _AbsentClass(name, (), {"_feature": feature, "__doc__": function.__doc__})


PLACEHOLDERS = {name: _placeholder(name, feature) for feature, names in _NAMES.items() for name in names.split()}
