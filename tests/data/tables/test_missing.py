import numpy as np
import pandas as pd
import pytest

import pyro_mcd as mcd
from pyro_mcd._utils.notices import collected_notices

COLUMNS = "heat", "b", "c", "d", "e"


def test_a_code_is_missing_however_it_is_spelled_and_whatever_its_column_holds(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "level;count;day;kind;ok\n"
        "-200,0;-200;-200,0;-200;N.D.\n"
        "n.d.;-1.000;2021-03-25;oak;yes\n"
        "-200,5;3;2021-03-26;elm;no\n"
    )
    table = mcd.read_table(path, missing=[-200, "n.d.", "-1e3"])
    assert table.isna().to_numpy().tolist() == [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 0, 0, 0]]
    assert table.iloc[2].tolist() == [-200.5, 3, pd.Timestamp("2021-03-26"), "elm", False]


def test_a_code_is_matched_in_its_columns_own_precision(tmp_path):
    pd.DataFrame({"a": np.float32([-999.9, 1])}).to_parquet(path := tmp_path / "log.parquet")
    assert mcd.read_table(path, missing=-999.9).a.isna().tolist() == [True, False]


@pytest.mark.parametrize("missing", [{"a": -200}, True, [[-200]]])
def test_other_things_than_codes_are_refused(missing):
    with pytest.raises(ValueError, match="missing must be numbers or words"):
        mcd.read_table("log.csv", missing=missing)


@pytest.fixture
def log():
    """A clean table with gaps, and the same with -200 in them. Only in `heat` is that far."""
    rng = np.random.default_rng(0)
    clean = pd.DataFrame(rng.normal(size=(80, 5)) * [1, 300, 300, 300, 300], columns=[*COLUMNS])
    clean = clean.assign(y=300 * clean.heat).mask(rng.random((80, 6)) < 0.18)
    return clean, clean.fillna(-200)


def test_a_repeated_far_value_is_named_in_every_column(quick_fit, log):
    with collected_notices() as said:
        quick_fit(log[1], "y")
    columns = ", ".join(map(repr, COLUMNS))
    assert f"It stands in {columns}, the target 'y'. If" in said[0]
    assert "missing=[-200]" in said[0]


@pytest.mark.parametrize(("columns", "notices"), [(3, 1), (40, 0)])
def test_a_value_that_is_usual_in_nearly_all_columns_is_no_code(quick_fit, columns, notices):
    rng = np.random.default_rng(0)
    pixels = rng.uniform(0, 400, (80, columns)).clip(max=255)
    pixels[4:, 0], pixels[:4, 0] = rng.uniform(0, 100, 76), 255
    with collected_notices() as said:
        quick_fit(pixels, rng.normal(size=80))
    assert sum("255 repeats" in message for message in said) == notices


@pytest.mark.filterwarnings("ignore:.*have no target")
@pytest.mark.parametrize("route", ["table", "arrays", "read_table"])
def test_codes_are_gaps_wherever_the_model_meets_them(quick_fit, log, tmp_path, route):
    (clean, coded), expected = log, quick_fit(log[0], "y")
    x, y = coded.drop(columns="y"), coded.y
    if route == "read_table":
        coded.to_csv(tmp_path / "log.csv", index=False)
        posterior = quick_fit(mcd.read_table(tmp_path / "log.csv", missing=[-200]), "y")
    else:
        x, y = (x, y) if route == "table" else (x.to_numpy(), y.to_numpy())
        posterior = quick_fit(x, y, missing=[-200])
    posterior.save(tmp_path / "m")

    def results(fitted, x, y):
        further = fitted.train_further(x, y, steps=2).predict(x, 9)
        return further.mean, further.log_prob(y), *fitted.conformal(x, y, 9).interval(x)

    found = results(mcd.load(tmp_path / "m"), x, y)
    np.testing.assert_allclose(found, results(expected, clean, clean.y), 1e-5)


@pytest.mark.filterwarnings("ignore:.*have no target")
@pytest.mark.slow
def test_compare_takes_codes(log, fixed):
    expected, found = (
        mcd.compare(table, "y", ["dropout"], splits=2, missing=missing, **fixed)
        for table, missing in zip(log, (None, -200), strict=True)
    )
    assert found.table.log_density.item() == expected.table.log_density.item()
    assert found.posteriors["dropout"][0].inputs.missing == (-200,)


@pytest.mark.filterwarnings("ignore:.*(have no target|taken as classes)")
def test_integer_labels_stay_classes(quick_fit, line):
    labels = np.arange(100) % 4 - 1
    assert quick_fit(line()[0], labels, missing=-1).classes.tolist() == [0, 1, 2]


def test_a_model_that_takes_no_gaps_refuses_a_code(quick_fit, line):
    with pytest.raises(ValueError, match=r"missing .* at row 1, column 2"):
        quick_fit(*line(), missing=[-200]).predict([[0, 0, 0], [1, 1, -200]])


def test_a_files_codes_are_forgotten_if_a_later_column_holds_one(quick_fit, tmp_path):
    (tmp_path / "t.csv").write_text("a,y\n0,0.5\n1.5,1\n2,2\n")
    table = mcd.read_table(tmp_path / "t.csv", missing=[0]).assign(flag=[0, 1, 0])
    assert quick_fit(table, "y").inputs.missing == ()
