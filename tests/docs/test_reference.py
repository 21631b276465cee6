"""All that the reference shows has a docstring that covers its signature."""

import inspect
import pkgutil
import re
from pathlib import Path

from documented import NAMES, NOT_CONSTRUCTED, members


def described_arguments(text):
    section = re.search(r"^Args:\n((?:    .*\n?)+)", text, re.MULTILINE)
    entries = re.findall(r"^    (\S[^:\n]*): \S", section[1] if section else "", re.MULTILINE)
    return {name.strip("\\* ") for entry in entries for name in entry.split(",")}


def arguments(name, thing):
    if isinstance(thing, property) or name in NOT_CONSTRUCTED:
        return set()
    if isinstance(thing, type) and issubclass(thing, Exception):
        return set()
    return set(inspect.signature(thing).parameters) - {"self"}


def faults(name, thing):
    if not (text := inspect.cleandoc(thing.__doc__ or "")):
        yield "has no docstring"
    taken, described = arguments(name, thing), described_arguments(text)
    if taken - described:
        yield f"does not describe {sorted(taken - described)}"
    if described - taken:
        yield f"describes {sorted(described - taken)}, which it does not take"
    returns = inspect.isfunction(thing) and inspect.signature(thing).return_annotation is not None
    if returns and "\nReturns:\n" not in text and "Error: always." not in text:
        yield "does not say what it returns"
    if name in NAMES and not re.search(r"^ *(>>>|\.\.\.) .*\n *(?!>>>|\.\.\.)\S", text, re.M):
        yield "has no example that shows an output"


def test_every_name_has_its_arguments_its_result_and_an_example():
    shown = [*NAMES, *(f"{name}.{member}" for name in NAMES for member in members(name))]
    found = [f"{n} {fault}" for n in shown for fault in faults(n, pkgutil.resolve_name(n))]
    assert not found, "\n".join(found)


def test_the_reference_lists_every_name():
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text(encoding="utf-8")
    listed = re.findall(r"^   ~?([\w.]+)$", page, re.MULTILINE)
    assert sorted(f"pyro_mcd.{name}" for name in listed) == sorted(NAMES)
