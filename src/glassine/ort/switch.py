"""Switch the code in this process that uses `onnxruntime` over to glassine."""

from __future__ import annotations

import sys
from abc import ABCMeta
from typing import Any

from glassine.api.options import CHOICES
from glassine.errors import OptionError
from glassine.ort import settings
from glassine.ort.binding import IOBinding
from glassine.ort.options import record_calls
from glassine.ort.real import COLLECTION, PACKAGE, real_class, real_package
from glassine.ort.session import InferenceSession
from glassine.ort.stand_in import stand_in


def install(*, fallback: bool = False, strict: bool = False, padding: str = "keep") -> None:
    """Make `onnxruntime`'s sessions glassine's. Call it before the modules that use them are imported.

    If the real package is not installed, `glassine.ort` stands in for it. A later call turns no option off again.

    Args:
        fallback: Run a model that glassine refuses on the real package, with one warning.
        strict: Compile every model with `strict=True`.
        padding: "skip" compiles every model with `padding="skip"`.
    """
    if padding not in CHOICES["padding"]:
        raise OptionError(f'padding must be "keep" or "skip", not {padding!r}')
    if real := real_package():
        swap(real, InferenceSession)
    elif fallback:
        raise OptionError("a fallback needs ONNX Runtime itself; run: pip install onnxruntime")
    elif sys.modules.get(PACKAGE) is None:
        stand_in(sys.modules[__package__])
    settings.fallback, settings.strict = settings.fallback or fallback, settings.strict or strict
    settings.padding = settings.padding if padding == "keep" else padding


def swap(real: Any, session: type[InferenceSession]) -> None:
    """Have the real package hand out `session` and our bindings, and its options remember what they are told."""
    if issubclass(real.InferenceSession, session):
        return

    def new_session(cls: type, *arguments: Any, **keywords: Any) -> Any:
        # Its quantiser and optimiser make sessions for what only the real one does, such as saving its own fusions.
        caller = sys._getframe(1).f_globals.get("__name__", "").split(".")
        if "_replaced" in vars(cls) and caller[0] == PACKAGE and caller[1:2] != ["backend"]:
            return own(*arguments, **keywords)
        return object.__new__(cls)

    # A model package makes its sessions through a class method, which it looks up on the class that we replace.
    own = real_class("InferenceSession")
    kept = {name: getattr(own, name) for name, member in vars(own).items() if isinstance(member, classmethod)}
    _replace(real, "InferenceSession", session, __new__=new_session, **kept)
    _replace(real, "IOBinding", IOBinding)
    record_calls(real)


class _Replacement(ABCMeta):
    """The type of a class that replaces a real one, whose instances count as its own."""

    def __instancecheck__(cls, instance: Any) -> bool:
        if "_replaced" in vars(cls):
            return isinstance(instance, (cls.__base__, vars(cls)["_replaced"]))  # type: ignore[arg-type]
        return super().__instancecheck__(instance)


def _replace(real: Any, name: str, ours: type, **members: Any) -> None:
    members |= {"__module__": __package__, "__doc__": ours.__doc__, "_replaced": real_class(name)}
    replacement = _Replacement(name, (ours,), members)
    for module in (real, sys.modules[COLLECTION]):
        setattr(module, name, replacement)
