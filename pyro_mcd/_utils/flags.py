"""The library's messages in the words of the command line."""

import re
from collections.abc import Mapping

# What is quoted is the user's own text, such as a column's name.
_QUOTED = r"""(?<!\w)(?:'[^']*'|"[^"]*")"""
_NOUNS = {"x": "the table", "y": "the target"}


def with_flags(message: str, flags: Mapping[str, str]) -> str:
    """With each Python keyword as its flag: likelihood='poisson' becomes --likelihood poisson."""
    names, compounds = "|".join(flags), "|".join(name for name in flags if "_" in name)
    pattern = (
        rf"{_QUOTED}|(?P<aside> \(in Python, [^)]*\))|(?<![\w/.-])(?:"
        rf"(?P<keyword>{names})=(?P<value>\[[^\]]*\]|'[^']*'|True|[\w.+-]*\w)"
        # A keyword that is also a plain word counts only where a sentence treats it as a setting.
        rf"|(?P<name>(?:{compounds})(?![\w/]|\.\w)|^(?:{names})(?= (?:must|is|has) |:)"
        rf"|(?:(?<=[Rr]aise )|(?<=leave ))(?:{names})\b)"
        r"|(?P<noun>[xy])(?= (?:has|holds|is|mixes) | a quantity))"
    )

    def reworded(found: re.Match[str]) -> str:
        if found["keyword"]:
            flag, values = flags[found["keyword"]], found["value"].strip("[]").split(", ")
            return " ".join(flag if v == "True" else f"{flag} {_bare(v)}" for v in values)
        if found["name"]:
            return flags[found["name"]]
        if found["noun"]:
            return _NOUNS[found["noun"]]
        return "" if found["aside"] else found[0]

    return re.sub(pattern, reworded, message)


def _bare(value: str) -> str:
    """Without the quotes that a shell does not need."""
    return re.sub(r"^'([\w+-]+)'$", r"\1", value)
