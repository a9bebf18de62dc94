"""Execution providers, of which there is one, and the settings of the whole process, of which none is needed."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from glassine.ort.errors import error

CPU = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None
ProviderOptions = Sequence[Mapping[str, Any]] | None


def get_available_providers() -> list[str]:
    """Return the providers that a session can use."""
    return [CPU]


def get_all_providers() -> list[str]:
    """Return the providers that exist."""
    return [CPU]


def get_device() -> str:
    """Return the kind of device that models run on."""
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Do nothing: glassine keeps no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Do nothing: glassine keeps no log."""


def disable_telemetry_events() -> None:
    """Do nothing: glassine sends none."""


def check_providers(providers: Providers, options: ProviderOptions) -> None:
    """Raise a `ValueError` for a malformed request, and warn of each provider that the CPU will stand in for."""
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence) or not all(map(_is_provider, providers)):
        raise error(ValueError, f"providers must be a list of names or of (name, dict) pairs, not {providers!r}")
    if options is not None and not (
        isinstance(options, Sequence)
        and len(options) == len(providers)
        and all(isinstance(entry, Mapping) for entry in options)
        and all(isinstance(provider, str) for provider in providers)
    ):
        raise error(ValueError, "provider_options must be a list with one dict for each name in providers")
    for name in (provider if isinstance(provider, str) else provider[0] for provider in providers):
        if name != CPU:
            warnings.warn(f"{name} is not available: glassine runs this model on the CPU", stacklevel=3)


def _is_provider(entry: Any) -> bool:
    match entry:
        case str() | (str(), Mapping()):
            return True
    return False


def require_cpu(device_type: str) -> None:
    """Refuse memory on any other device."""
    if str(device_type).lower() != "cpu":
        raise error(RuntimeError, f'glassine has no device "{device_type}"; use "cpu"')
