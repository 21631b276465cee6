"""Naming users' code, which a file or a table cannot hold."""

from typing import Any


def name_of(code: Any) -> str:
    """That of a function or class, or of an object's class."""
    code = getattr(code, "func", code)
    return str(getattr(code, "__name__", type(code).__name__))
