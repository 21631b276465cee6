"""What docs/development.md says of adding a guide, a likelihood or a keyword."""

import ast
import inspect
import subprocess
import sys
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pytest

import pyro_mcd as mcd
from pyro_mcd import guides, likelihoods
from pyro_mcd.guides.named import GUIDES, GuideTraits
from pyro_mcd.io import schemas
from pyro_mcd.likelihoods.named import LIKELIHOODS
from pyro_mcd.settings.keywords import keyword
from pyro_mcd.settings.options import Options
from pyro_mcd.settings.settings import Settings

ROOT = Path(__file__).parents[2]


def documented_file(name):
    return (ROOT / "docs/development.md").read_text().split(f"# {name}\n")[1].split("```")[0]


@pytest.mark.slow
def test_a_guide_and_a_likelihood_are_a_file_and_a_line_each(monkeypatch, tmp_path, line):
    (tmp_path / "wide.py").write_text(documented_file("guides/wide.py"))
    (tmp_path / "laplacian.py").write_text(documented_file("likelihoods/laplacian.py"))
    for package in (guides, likelihoods):
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    monkeypatch.setitem(GUIDES, "wide", GuideTraits("wide:AutoWide"))
    monkeypatch.setitem(LIKELIHOODS, "laplacian", "laplacian:Laplacian")
    x, y = line()
    options = {"hidden": (3,), "likelihood": "laplacian", "steps": 3, "splits": 2}
    posterior = mcd.compare(x, y, ["wide"], **options).posteriors["wide"][0]
    posterior.save(tmp_path / "model")
    loaded = mcd.load(tmp_path / "model")
    assert type(loaded.guide).__name__ == "AutoWide"
    assert type(loaded.model.likelihood).__name__ == "Laplacian"
    np.testing.assert_array_equal(loaded.predict(x).interval(), posterior.predict(x).interval())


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


def test_a_new_keyword_changes_no_checkpoint_until_it_is_set():
    @dataclass(frozen=True, kw_only=True, eq=False)
    class Later(Settings):
        patience: int | None = keyword("")

        def __post_init__(self):
            pass

    today = repr(schemas.of_settings(Settings(guide="map")))
    assert repr(schemas.of_settings(Later(guide="map"))) == today
    assert repr(schemas.of_settings(Later(guide="map", patience=2))) != today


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
