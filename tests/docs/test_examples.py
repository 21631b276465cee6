"""Runs the examples in the docstrings, the README and the pages, each in an empty folder."""

import ast
import doctest
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

from pyro_mcd.models.rows import REGISTERED

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(
    r"^(?P<skip> *<!-- not run -->\n)?(?P<indent> *)```python\n(?P<code>.*?)^(?P=indent)```",
    re.DOTALL | re.MULTILINE,
)

pytestmark = [
    pytest.mark.examples,
    pytest.mark.filterwarnings("ignore::pyro_mcd._utils.notices.Notice"),
]


def docstrings():
    for path in sorted((ROOT / "pyro_mcd").rglob("*.py")):
        if ">>>" not in (source := path.read_text(encoding="utf-8")):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text = ast.get_docstring(node, clean=False) or ""
                if ">>>" in text:
                    name = f"{path.stem}.{getattr(node, 'name', '')}"
                    yield pytest.param(text, path, node.body[0].lineno - 1, id=name)


def blocks(text):
    """Each is padded to its place in the page, so that a traceback has the page's line numbers."""
    return [
        "\n" * text.count("\n", 0, found.start("code")) + textwrap.dedent(found["code"])
        for found in BLOCK.finditer(text)
        if not found["skip"]
    ]


def pages():
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        if found := blocks(path.read_text(encoding="utf-8")):
            yield pytest.param(path, found, id=path.name)


@pytest.fixture(autouse=True)
def _alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(REGISTERED)
    yield
    REGISTERED.clear()
    REGISTERED.update(before)


@pytest.mark.parametrize(("text", "path", "line"), list(docstrings()))
def test_docstring(text, path, line):
    # The namespace is empty, so an example must import all that it uses.
    example = doctest.DocTestParser().get_doctest(text, {}, path.stem, str(path), line)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    if runner.run(example, out=report.append).failed:
        pytest.fail("".join(report), pytrace=False)


@pytest.mark.parametrize(("path", "codes"), list(pages()))
def test_page(path, codes, monkeypatch):
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    for code in codes:
        exec(compile(code, str(path), "exec"), vars(script))


def test_only_a_marked_block_is_skipped():
    page = """
```python
first
```
<!-- not run -->
```python
skipped
```
```bash
not python
```
- In a list:
  ```python
  last
  ```
"""
    assert blocks(page) == ["\n" * 2 + "first\n", "\n" * 13 + "last\n"]
