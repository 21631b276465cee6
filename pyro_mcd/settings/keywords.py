"""Keywords of `fit`, each declared once: as a field that carries its check and its description."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import field, fields
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast

from pyro_mcd._utils.checks import check_choice

P = ParamSpec("P")
R = TypeVar("R")


def keyword(
    description: str,
    check: Callable[[str, Any], Any] | None = None,
    *,
    default: Any = None,
    methods: Collection[str] = ("svi",),
) -> Any:
    """`check(name, value)` runs on any value but an unset None. `methods` have a use for it."""
    metadata = {"description": description, "check": check, "methods": methods}
    return field(default=default, metadata=metadata)


def one_of(*choices: Any) -> Callable[[str, Any], None]:
    return partial(check_choice, choices=choices)


def check_keywords(values: Any) -> None:
    for each in fields(values):
        value, check = getattr(values, each.name), each.metadata["check"]
        if check is not None and not (value is None and each.default is None):
            check(each.name, value)


def names_of(cls: Any) -> set[str]:
    return {each.name for each in fields(cls)}


def take_keywords(cls: Callable[..., R], keywords: Mapping[str, Any]) -> R:
    """An instance of `cls`, from those of `keywords` that are its fields."""
    return cls(**{name: keywords[name] for name in names_of(cls) & set(keywords)})


def signature_of(arguments: Callable[P, Any]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Give a function a dataclass's signature, and its keywords' descriptions for "{keywords}"."""

    def decorate(function: Callable[..., R]) -> Callable[P, R]:
        returns = inspect.signature(function).return_annotation
        signature = inspect.signature(arguments).replace(return_annotation=returns)

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> R:
            return function(**signature.bind(*args, **kwargs).arguments)

        lines = [
            line
            for each in fields(cast(Any, arguments))
            if each.metadata
            for line in textwrap.wrap(
                f"{each.name}: {each.metadata['description']}", 92, subsequent_indent="    "
            )
        ]
        described = textwrap.indent("\n".join(lines), "    ").lstrip()
        checked.__doc__ = (inspect.getdoc(function) or "").replace("{keywords}", described)
        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked

    return decorate
