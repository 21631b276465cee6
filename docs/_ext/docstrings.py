"""Renders the Google-style docstrings, and tells the reference's templates what to show."""

from typing import Any

from documented import NAMES, NOT_CONSTRUCTED, members
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.ext import napoleon

STYLE = napoleon.Config(
    napoleon_use_param=False,
    napoleon_custom_sections=[
        "Returns",
        ("Attributes", "params_style"),
        ("Columns", "params_style"),
    ],
)


def convert(app: Sphinx, what: str, name: str, obj: Any, options: Any, lines: list[str]) -> None:
    # Napoleon's own hook reads no sections in a property, and takes text before a colon for a type.
    lines[:] = napoleon.GoogleDocstring(lines, STYLE, what="function").lines()


def hide_constructor(app: Sphinx, what: str, name: str, *_: Any) -> tuple[str, None] | None:
    return ("", None) if name in NOT_CONSTRUCTED else None


def link_short_name(app: Sphinx, env: Any, node: Any, text: Any) -> Any:
    """Lets any docstring name a documented class or function without its module."""
    first, dot, rest = node["reftarget"].partition(".")
    name = next((name for name in NAMES if name.endswith(f".{first}")), None)
    if name is None or node["refdomain"] != "py":
        return None
    return env.domains["py"].resolve_xref(
        env, node["refdoc"], app.builder, "obj", name + dot + rest, node, text
    )


def share_members(app: Sphinx, config: Config) -> None:
    config.autosummary_context["documented_members"] = {name: members(name) for name in NAMES}


def setup(app: Sphinx) -> None:
    app.connect("config-inited", share_members)
    app.connect("autodoc-process-docstring", convert)
    app.connect("autodoc-process-signature", hide_constructor)
    app.connect("missing-reference", link_short_name)
