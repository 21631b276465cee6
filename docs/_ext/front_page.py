"""Shows the README on the site's front page, in place of the marker in `docs/index.md`."""

import re
from pathlib import Path

from sphinx.application import Sphinx

MARKER = "<!-- README -->"
# The start of a link or a picture's source, if it is relative to the README's folder.
RELATIVE = re.compile(r'(\]\(|\bsrc=")(?![a-z]+:|#)')
CODE = re.compile(r"(^```.*?^```)", re.DOTALL | re.MULTILINE)


def place_readme(app: Sphinx, docname: str, source: list[str]) -> None:
    if docname == app.config.root_doc:
        parts = CODE.split((Path(app.srcdir) / "README.md").read_text(encoding="utf-8"))
        parts[::2] = [RELATIVE.sub(r"\1../", prose) for prose in parts[::2]]
        source[0] = source[0].replace(MARKER, "".join(parts))
    source[0] = source[0].replace("](../README.md", "](../docs/index.md")


def setup(app: Sphinx) -> None:
    app.connect("source-read", place_readme)
