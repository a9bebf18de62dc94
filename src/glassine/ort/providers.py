"""Execution providers, of which there is one."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from glassine.ort.errors import error

CPU = "CPUExecutionProvider"
_AZURE = "AzureExecutionProvider"
"""The real package's CPU build lists this first, so programs ask for it. It leaves ordinary models to the CPU."""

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


def check_providers(providers: Providers, options: ProviderOptions, stacklevel: int) -> None:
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
        if name not in (CPU, _AZURE):
            warnings.warn(f"{name} is not available: glassine runs this model on the CPU", stacklevel=stacklevel)


def _is_provider(entry: Any) -> bool:
    match entry:
        case str() | (str(), Mapping()):
            return True
    return False
