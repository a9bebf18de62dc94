"""Every error that a user can cause."""

from __future__ import annotations

from collections.abc import Iterable

__all__ = [
    "GlassineError", "GraphError", "InputError", "MemoryLimitError", "ModelError", "OptionError", "PassError",
    "RunError", "RunTimeoutError", "SchemaError", "ShapeError", "UnsupportedError",
]  # fmt: skip


class GlassineError(Exception):
    """Base of all errors that a model, an input or an option can cause."""


class ModelError(GlassineError):
    """A model file cannot be read or written."""


class GraphError(GlassineError):
    """A graph, or an edit of one, is not well formed."""


class SchemaError(GlassineError):
    """A node does not fit its operator's schema, or a registration is invalid."""


class ShapeError(GlassineError):
    """Sizes or element types do not fit together."""


class UnsupportedError(GlassineError):
    """The model is valid but needs something that glassine, or this machine, lacks."""


class PassError(GlassineError):
    """A pass failed."""


class OptionError(GlassineError):
    """An option has a value that means nothing."""


class InputError(GlassineError):
    """A feed does not fit the model's inputs."""


class RunError(GlassineError):
    """A step failed while the model ran."""


class MemoryLimitError(RunError):
    """A run would need more memory than its limit allows."""


class RunTimeoutError(RunError, TimeoutError):
    """A run was stopped because its time was up."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a clause that suggests the known names nearest to `name`, or nothing if none is near."""
    import difflib  # only an error needs it

    near = difflib.get_close_matches(name, list(known), n=3)
    return "; did you mean " + " or ".join(f'"{candidate}"' for candidate in near) + "?" if near else ""
