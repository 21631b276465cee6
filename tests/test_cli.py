import subprocess
import sys

import pandas as pd
import pytest

import pyro_mcd as mcd
from pyro_mcd import cli

QUICK = ["--steps=20", "--splits=2", "--jobs=1", "--drop-rate=0.05", "--lengthscale=1"]


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["pyro-mcd", *map(str, arguments)])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    return stop.value.code


def test_compare_writes_the_librarys_table_and_its_files(
    monkeypatch, tmp_path, capsys, line, fixed
):
    x, y = line(40)
    pd.DataFrame(x).assign(Y=y).to_csv(tmp_path / "d.csv", sep=";", decimal=",", index=False)
    out = tmp_path / "new" / "folder"
    options = ["--target=y", "--out", out, "--hidden=16", "--likelihood=gaussian", *QUICK]
    assert run(monkeypatch, "compare", tmp_path / "d.csv", *options) == 0
    expected = mcd.compare(x, y, splits=2, **fixed)
    assert expected.verdict in capsys.readouterr().out
    table = pd.read_csv(out / "comparison.csv", index_col="guide")
    pd.testing.assert_series_equal(table.log_density, expected.table.log_density)
    names = {path.name for path in out.iterdir()}
    assert {"dropout.nc", "mean-field.nc", "comparison.png", "dropout-pit.png"} <= names


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.csv", "--target=y"], "absent.csv"),
        (["absent.csv"], "--target"),
        (["--hidden=wide"], "--hidden"),
        (["--guides=dropuot"], "guide must be one of"),
    ],
)
def test_a_users_error_is_one_line(monkeypatch, tmp_path, arguments, cause):
    message = run(monkeypatch, "compare", "--out", tmp_path, *arguments)
    assert cause in message
    assert "\n" not in message


def test_help_does_not_import_torch():
    code = "import sys, pyro_mcd.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(mcd, name).__doc__ for name in mcd.__all__)
