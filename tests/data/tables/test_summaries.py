import numpy as np
import pandas as pd
import pytest

import pyro_mcd as mcd
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.data.tables.summaries import summary_rows


@pytest.fixture
def sales():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "brand": rng.choice(["Shell", "BP"], 60),
            "x": rng.normal(size=60).round(3),
            "y": rng.normal(100, 10, 60).round(2),
        }
    )


def with_rows(table, place=60, **statistics):
    rows = [{"brand": n, **table[["x", "y"]].agg(s).round(3)} for n, s in statistics.items()]
    return pd.concat([table[:place], pd.DataFrame(rows), table[place:]], ignore_index=True)


def found(table):
    with collected_notices():
        return np.flatnonzero(summary_rows(table)).tolist()


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("place", "statistics"),
    [
        (60, {"Total": "sum"}),
        (60, {"Gesamt": "sum"}),
        (0, {"World": "sum"}),
        (17, {"World": "sum"}),
        (60, {"Mittel": "mean"}),
        (60, {"Median": "median"}),
        (60, {"Count": "count", "Sum": "sum", "Mean": "mean", "SD": "std", "Max": "max"}),
    ],
)
def test_a_summary_is_known_by_its_numbers(sales, place, statistics, as_text):
    table = with_rows(sales, place, **statistics)
    assert found(table.astype(str) if as_text else table) == [
        *range(place, place + len(statistics))
    ]


def test_a_total_may_show_a_rate_too(sales):
    assert found(with_rows(sales, Alle="sum").assign(rate=np.sin(np.arange(61)))) == [60]


def test_subtotals_are_found_with_their_total(sales):
    parts = [with_rows(sales[start : start + 20], Teil="sum") for start in (0, 20, 40)]
    table = pd.concat([*parts, with_rows(sales, Alle="sum")[60:]], ignore_index=True)
    assert found(table) == [20, 41, 62, 63]


@pytest.mark.parametrize("name", ["Total", "Average", "Max"])
def test_a_name_alone_makes_no_summary(quick_fit, sales, name):
    sales.loc[59, "brand"] = name
    assert quick_fit(sales, "y").model.data_size == 60


def test_a_row_whose_inputs_were_filled_with_means_is_data(quick_fit, sales):
    sales.loc[59, "x"] = sales.x[:59].mean()
    assert quick_fit(sales, "y").model.data_size == 60


@pytest.mark.parametrize("in_index", [True, False])
def test_a_fit_is_that_of_the_table_without_its_summary(quick_fit, sales, in_index):
    sales = sales.drop(columns="brand")
    clean = quick_fit(sales, "y", groups=np.arange(60) // 5)
    table = pd.concat([sales, sales.mean().to_frame("Average").T])
    if not in_index:
        table = table.astype({"x": object}).reset_index(drop=True)
        table.loc[60, "x"] = "Average"
    with pytest.warns(mcd.Notice, match="as a summary"):
        posterior = quick_fit(table, "y", groups=np.arange(61) // 5)
    np.testing.assert_array_equal(posterior.predict(sales).mean, clean.predict(sales).mean)


def test_a_total_is_no_row_to_calibrate_on(quick_fit, sales):
    posterior = quick_fit(sales, "y")
    with pytest.warns(mcd.Notice, match="as a summary"):
        conformal = posterior.conformal(with_rows(sales, Shell="sum"), "y", 9)
    expected = posterior.conformal(sales, "y", 9).interval(sales)
    np.testing.assert_array_equal(conformal.interval(sales), expected)


def test_ordinary_columns_keep_their_rows():
    rng = np.random.default_rng(0)
    draws = (
        rng.standard_cauchy,
        lambda n: rng.poisson(0.2, n),
        lambda n: rng.integers(20, size=n),
        lambda n: rng.negative_binomial(0.3, 0.1, n),
        lambda n: np.sort(rng.lognormal(0, 2, n)),
        lambda n: rng.normal(size=n // 2 + 1).repeat(2),
    )
    columns = [draw(rows) for rows in (1, 3, 8, 30, 500) for draw in draws for _ in range(10)]
    columns += [2.0 ** np.arange(40), np.linspace(0, 2 * np.pi, 101), [1, 1, 2, 3, 5, 8, 13, 21]]
    columns += [[1500, 2500, 3500, 7500]]
    assert [column for column in columns if found(pd.DataFrame({"c": column}))] == []
