"""Naming users' code, which a file or a table cannot hold."""

from typing import Any


def name_of(code: Any) -> str:
    """That of a function or class, or of an object's class."""
    code = getattr(code, "func", code)
    return str(getattr(code, "__name__", type(code).__name__))


def class_name(cls: type) -> str:
    """As a file has it. A class of the user's cannot be taken for one of this library's."""
    return "pyro_mcd." * cls.__module__.startswith("pyro_mcd.") + cls.__name__
