"""`compile`, and the `Model` that it returns."""

from glassine.api.compiler import compile
from glassine.api.inputs import Port
from glassine.api.model import Model

__all__ = ["Model", "Port", "compile"]
