"""How the library tells its user about a choice that it made, or a fit that failed."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collector: ContextVar[list[str] | None] = ContextVar("collector", default=None)


class Notice(UserWarning):
    """Something was decided or changed on your behalf. The result is still valid."""


class DivergenceError(RuntimeError):
    """Training produced a loss that is not finite."""


def notify(message: str) -> None:
    """Warn with a `Notice` that points at the user's own line of code."""
    if (collected := _collector.get()) is not None:
        collected.append(message)
        return
    frame, level = inspect.currentframe(), 1
    while frame is not None and _is_library(frame.f_globals.get("__name__", "")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Notice, stacklevel=level)


@contextmanager
def collected_notices() -> Iterator[list[str]]:
    """Gather notices in a list instead of warning, so that they can be passed on."""
    messages: list[str] = []
    token = _collector.set(messages)
    try:
        yield messages
    finally:
        _collector.reset(token)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in {"pyro_mcd", "pyro", "torch", "joblib", "contextlib"}
