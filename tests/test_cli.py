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
    assert "report.html" in names


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.csv", "--target=y"], "absent.csv"),
        (["absent.csv"], "--target"),
        (["--hidden=wide"], "--hidden"),
        (["--guides=dropuot"], "[--guides]"),
        (["--drop-rate=2"], "[--drop-rate]"),
        (["--guides=gp", "--steps=2"], "[--steps]"),
        (["--splits=1"], "[--splits]"),
        (["--jobs=0"], "[--jobs]"),
    ],
)
def test_a_users_error_is_one_line(monkeypatch, tmp_path, arguments, cause):
    message = run(monkeypatch, "compare", "--out", tmp_path, *arguments)
    assert cause in message
    assert "\n" not in message


FIT = ["--hidden=8", "--steps=20", "--drop-rate=0.05", "--lengthscale=1"]


@pytest.mark.filterwarnings("default::pyro_mcd.Notice")
def test_fit_and_predict_keep_the_rows_and_match_the_library(monkeypatch, tmp_path, orchard):
    monkeypatch.chdir(tmp_path)
    table, new = orchard(), orchard(30, seed=1).drop(columns="crop")
    new = new.assign(tag=[f"00{i}" for i in range(30)])
    table.to_csv("old.csv", index=False)
    new.iloc[:, ::-1].to_csv("new.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    fit = ["fit", "old.csv", "--target=Crop", "--out=model", "--likelihood=gaussian", *FIT]
    assert run(monkeypatch, *fit) == 0
    for out, seed in (("a.csv", 0), ("b.csv", 0), ("c.csv", 1)):
        options = [f"--out={out}", f"--seed={seed}", "--copy=tag"]
        assert run(monkeypatch, "predict", "model", "new.csv", *options) == 0
    first, again, other = ((tmp_path / f"{name}.csv").read_text() for name in "abc")
    assert first == again != other

    settings = vars(mcd.load("model").settings)
    expected = mcd.fit(table, "crop", **settings).predict(new).to_frame()
    found = pd.read_csv("a.csv", dtype={"tag": str})
    assert list(found.pop("tag")) == list(new.tag)
    assert list(found) == ["mean", "std", "epistemic_std", "aleatoric_std", "lower", "upper"]
    pd.testing.assert_frame_equal(found, expected)
    assert "not a pyro_mcd model" in run(monkeypatch, "predict", "old.csv", "new.csv", "--out=x")


@pytest.mark.filterwarnings("default::pyro_mcd.Notice")
@pytest.mark.slow
def test_a_notice_leads_to_the_flag_for_codes_which_the_model_remembers(
    monkeypatch, tmp_path, capsys, orchard
):
    monkeypatch.chdir(tmp_path)
    orchard().to_csv("clean.csv", index=False)
    orchard().to_csv("coded.csv", index=False, na_rep="-200")
    fit = ["--target=crop", "--likelihood=gaussian", *FIT]
    assert run(monkeypatch, "fit", "coded.csv", "--out=model", *fit) == 0
    assert "fit with missing=[-200]. [--missing]" in capsys.readouterr().err
    for name, flags in {"clean": [], "coded": ["--missing", "-200"]}.items():
        assert run(monkeypatch, "fit", f"{name}.csv", "--out=model", *fit, *flags) == 0
        assert run(monkeypatch, "predict", "model", f"{name}.csv", f"--out={name}") == 0
    assert (tmp_path / "coded").read_text() == (tmp_path / "clean").read_text()


def test_compiling_can_be_turned_off(monkeypatch, tmp_path, line):
    monkeypatch.chdir(tmp_path)
    x, y = line()
    pd.DataFrame(x).assign(y=y).to_csv("d.csv", index=False)
    fit = ["fit", "d.csv", "--target=y", "--out=model", "--likelihood=gaussian", *FIT]
    for flags, mode in [([], "compiled"), (["--no-compile"], "eager")]:
        assert run(monkeypatch, *fit, "--steps=500", *flags) == 0
        assert mcd.load("model").records[0].mode == mode


def test_predicted_classes_stay_text(monkeypatch, tmp_path, line):
    monkeypatch.chdir(tmp_path)
    x, y = line()
    table = pd.DataFrame(x).assign(y=["=1+1" if value > 0 else "None" for value in y])
    table.to_csv("d.tsv", sep="\t", index=False)
    assert run(monkeypatch, "fit", "d.tsv", "--target=y", "--out=model", *FIT) == 0
    assert run(monkeypatch, "predict", "model", "d.tsv", "--out=p.csv") == 0
    found = pd.read_csv("p.csv", keep_default_na=False)
    assert set(found["class"]) == {"'=1+1", "None"}
    assert ((found["probability_=1+1"] > 0.5) == (y > 0)).mean() > 0.8


@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
def test_a_row_of_gaps_keeps_its_place_among_the_predictions(
    monkeypatch, tmp_path, quick_fit, line
):
    monkeypatch.chdir(tmp_path)
    x, y = line()
    posterior = quick_fit(pd.DataFrame(x, columns=[*"abc"]), y)
    posterior.save("model")
    (tmp_path / "new.csv").write_text("a,b,c\n1,2,3\n-,-,-\n3,2,1\nNA,NA,NA\n")
    assert run(monkeypatch, "predict", "model", "new.csv", "--out=p.csv") == 0
    rows = pd.DataFrame(
        [[1, 2, 3], [None] * 3, [3, 2, 1], [None] * 3], columns=[*"abc"], dtype=float
    )
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), posterior.predict(rows, 500, 0).to_frame())


def test_help_does_not_import_torch():
    code = "import sys, pyro_mcd.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(mcd, name).__doc__ for name in mcd.__all__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "title", "held_out"),
    [
        (["--away=Height"], "the highest fifth of height", "height > height.quantile(0.8)"),
        (["--away=picked", "--away-from=2020-08-01"], "picked from", "picked >= '2020-08-01'"),
    ],
)
def test_compare_also_shows_the_guides_away_from_the_data(
    monkeypatch, tmp_path, capsys, orchard, fixed, arguments, title, held_out
):
    table = orchard().dropna().reset_index(drop=True)
    table.to_csv(tmp_path / "d.csv", index=False)
    options = ["--target=crop", "--out", tmp_path, "--hidden=16", "--likelihood=gaussian", *QUICK]
    guides = "--guides=dropout+curvature"
    assert run(monkeypatch, "compare", tmp_path / "d.csv", guides, *options, *arguments) == 0
    assert f"holding out {title}" in capsys.readouterr().out
    assert f"holding out {title}" in (tmp_path / "report.html").read_text()
    inside = table.eval(held_out).to_numpy()
    expected = mcd.compare(
        table, "crop", ["dropout+curvature"], splits=2, away=[(~inside, inside)], **fixed
    )
    for name, part in {"comparison": expected, "away": expected.away}.items():
        found = pd.read_csv(tmp_path / f"{name}.csv", index_col="guide")
        pd.testing.assert_series_equal(found.log_density, part.table.log_density)
    assert (tmp_path / "verdict.txt").read_text() == expected.verdict + "\n"
    assert "Take" not in expected.away.verdict
