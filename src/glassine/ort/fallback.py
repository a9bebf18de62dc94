"""Hand a model that glassine refuses to the real package."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from glassine.errors import UnsupportedError
from glassine.ort.options import RunOptions, SessionOptions
from glassine.ort.real import real_package

Class = TypeVar("Class", bound=type)


def is_refusal(problem: BaseException | None) -> bool:
    """Say whether a run failed because glassine lacks something, and not because of its inputs."""
    return problem is not None and (isinstance(problem, UnsupportedError) or is_refusal(problem.__cause__))


def as_real(given: Any) -> Any:
    """Return the real package's equal of our options or enumerations, and anything else as it is."""
    real = real_package()
    if isinstance(given, enum.IntEnum) and type(given).__module__.startswith(__package__):
        return getattr(real, type(given).__name__)(given.value)
    if not isinstance(given, SessionOptions | RunOptions):
        return given
    made = real.SessionOptions() if isinstance(given, SessionOptions) else real.RunOptions()
    for name, _ in inspect.getmembers(type(made), inspect.isdatadescriptor):
        if not name.startswith("_") and hasattr(given, name):
            setattr(made, name, as_real(getattr(given, name)))
    for method, arguments in given._calls:
        getattr(made, method)(*map(as_real, arguments))
    return made


def forwarding(*, but: tuple[str, ...]) -> Callable[[Class], Class]:
    """Make the public methods of a session class call those of its `_real_session`, once it has one."""

    def forward(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            if self._real_session is None:
                return method(self, *arguments, **keywords)
            keywords = {keyword: as_real(value) for keyword, value in keywords.items()}
            return getattr(self._real_session, name)(*map(as_real, arguments), **keywords)

        return call

    def decorate(cls: Class) -> Class:
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if not name.startswith("_") and name not in but:
                setattr(cls, name, forward(name, method))
        return cls

    return decorate
