"""How the library tells its user about a choice that it made, or a fit that failed."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collector: ContextVar[list[str] | None] = ContextVar("collector", default=None)
_given: ContextVar[set[str] | None] = ContextVar("given", default=None)


class Notice(UserWarning):
    """A warning that the library has decided or changed something on your behalf.

    The result is still valid. A notice points at your own line of code, and Python's `warnings`
    module can silence it or turn it into an error.

    Examples:
        Whole numbers could be classes or quantities, so `fit` says which it took them for.

        >>> import pyro_mcd as mcd
        >>> import warnings
        >>> x, y = [[0.1], [0.2], [0.8], [0.9]], [0, 0, 1, 1]
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", mcd.Notice)
        ...     posterior = mcd.fit(x, y, guide="map", hidden=(4,), lengthscale=1.0, steps=10)
        >>> caught[0].category.__name__
        'Notice'
    """


class DivergenceError(RuntimeError):
    """The error that `fit` raises when training produces a loss that is not finite.

    Its message names the likely cause. If only some members of an ensemble diverge, they are left
    out with a `Notice` instead. In `compare`, a guide that diverges on any split gets no score.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
        >>> try:
        ...     mcd.fit(x, y, likelihood="gaussian", learning_rate=1e20, **settings)
        ... except mcd.DivergenceError:
        ...     print("diverged")
        diverged
    """


def notify(message: str) -> None:
    """Warn with a `Notice` that points at the user's own line of code."""
    if (collected := _collector.get()) is not None:
        collected.append(message)
        return
    if (given := _given.get()) is not None:
        if message in given:
            return
        given.add(message)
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


@contextmanager
def each_notice_once() -> Iterator[None]:
    """A search builds many models, and each of them would say the same."""
    token = _given.set(set())
    try:
        yield
    finally:
        _given.reset(token)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in {"pyro_mcd", "pyro", "torch", "joblib", "contextlib"}
