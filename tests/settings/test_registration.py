"""Keywords and names are each declared once."""

import ast
import inspect
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import pyro_mcd as mcd
from pyro_mcd.guides.named import GUIDES
from pyro_mcd.likelihoods.named import LIKELIHOODS
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings

ROOT = Path(__file__).parents[2]


def test_fit_shows_and_describes_every_keyword():
    declared = [each.name for each in (*fields(Settings), *fields(Options))]
    assert list(inspect.signature(mcd.fit).parameters) == [
        "x",
        "y",
        *declared,
        "groups",
        "time_ordered",
        "sample_weight",
        "validation",
        "missing",
    ]
    assert all(f"\n    {name}: " in mcd.fit.__doc__ for name in declared)
    with pytest.raises(TypeError, match="unexpected keyword argument 'stepz'"):
        mcd.fit([1.0], [1.0], stepz=3)


def test_the_commands_help_lists_both_tables_without_importing_torch():
    code = "import sys; sys.modules['torch'] = None; from pyro_mcd.cli import main; main()"
    text = subprocess.check_output([sys.executable, "-c", code, "fit", "--help"], text=True)
    assert all(name in "".join(text.split()) for name in (*GUIDES, *LIKELIHOODS))


def test_only_the_command_line_imports_the_package_inside_a_function():
    late = {
        path.name
        for path in (ROOT / "pyro_mcd").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        if node.col_offset and "pyro_mcd" in ast.unparse(node)
    }
    assert late == {"cli.py"}
