from datetime import time, timedelta

import numpy as np
import pandas as pd
import pytest

import pyro_mcd as mcd
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.data.file_roles import TableFile
from pyro_mcd.data.tables.cells import typed_table
from pyro_mcd.data.tables.sanity_checks import check_totals
from pyro_mcd.data.tables.table_inputs import TableInputs, checked_table


@pytest.fixture
def sales():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"x": rng.normal(size=60), "y": rng.normal(100, 10, 60).round(2)})


@pytest.mark.filterwarnings("ignore:.*far from the others")
@pytest.mark.parametrize(
    ("place", "terms"), [(60, slice(None)), (0, slice(None)), (30, slice(30)), (10, slice(None))]
)
def test_a_total_is_found_wherever_it_stands(quick_fit, sales, place, terms):
    total = pd.DataFrame({"y": [round(sales.y[terms].sum(), 1)]})
    table = pd.concat([sales[:place], total, sales[place:]], ignore_index=True)
    with pytest.warns(mcd.Notice, match=f"row {place}: the column 'y' .* sum of other rows"):
        quick_fit(table, "y")
    with pytest.warns(mcd.Notice, match="sum of other rows"):
        quick_fit(table.fillna(0), "x")


def test_a_coincidence_is_fitted(quick_fit):
    y = [1.0, 2, 3, 4, 5, 6, 21, 30, 25, 40, 18, 35]
    table = pd.DataFrame({"x": np.linspace(0, 1, 12), "y": y})
    assert len(quick_fit(table, "y").predict(table)) == 12


@pytest.mark.parametrize("in_index", [True, False])
def test_a_dataframes_last_summary_is_set_aside(quick_fit, sales, in_index):
    clean = quick_fit(sales, "y", groups=np.arange(60) // 5)
    table = pd.concat([sales, sales.mean().to_frame("Average").T])
    if not in_index:
        table = table.astype({"x": object}).reset_index(drop=True)
        table.loc[60, "x"] = "Average"
    with pytest.warns(mcd.Notice, match="'Average', so the row is set aside"):
        posterior = quick_fit(table, "y", groups=np.arange(61) // 5)
    np.testing.assert_array_equal(posterior.predict(sales).mean, clean.predict(sales).mean)


@pytest.mark.parametrize("labels", [["Average"], ["North total"], ["Subtotal", "Subtotal"]])
def test_a_summary_among_the_rows_is_named(labels):
    table = checked_table(pd.DataFrame({"town": ["Oslo", *labels, "Rome"]}))
    with pytest.warns(mcd.Notice, match="row 1: .* sums up others"):
        TableInputs.of(table)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["USD 2221.10", "USD -1,000.5"], [2221.1, -1000.5]),
        (["1 room", "3 Rooms"], [1, 3]),
        (["2,5 EUR", "4 EUR"], [2.5, 4]),
        (["₹500", "₹ 70"], [500, 70]),
        (["80m2", "95 m2"], [80, 95]),
        (["-3.5 °C", "4 °C"], [-3.5, 4]),
    ],
)
def test_numbers_in_one_unit_are_numbers(cells, numbers):
    with pytest.warns(mcd.Notice, match="'c' is read as numbers in the unit"):
        inputs = TableInputs.of(checked_table(pd.DataFrame({"c": [*cells, "n/a"]})))
    with pytest.warns(mcd.Notice, match="in the unit"):
        assert inputs.read(pd.DataFrame({"c": cells})).c.tolist() == numbers


@pytest.mark.parametrize(
    "cells",
    [
        ["2 kg", "300 g"],
        ["1:20", "1:100"],
        ["USD 3", "EUR 4"],
        ["2 m", "3 ms"],
        ["1 room", "2 rooms", "loft"],
    ],
)
def test_numbers_in_several_units_are_labels_with_a_notice(cells):
    with pytest.warns(mcd.Notice, match="look like quantities.* other units or words"):
        (column,) = TableInputs.of(checked_table(pd.DataFrame({"c": cells}))).columns
    assert set(column.levels) == set(cells)


@pytest.mark.parametrize("cells", [["Zone 1", "Zone 2"], ["1st", "2nd"], ["PAL0708", "PAL0809"]])
def test_labels_may_hold_digits(cells):
    (column,) = TableInputs.of(checked_table(pd.DataFrame({"c": cells}))).columns
    assert list(column.levels) == cells


@pytest.mark.parametrize(
    ("cells", "hours"),
    [
        (["08:30", "23:15:00", "NA"], [8.5, 23.25, np.nan]),
        (["12:30 AM", "12:30 pm", "1:30 p.m."], [0.5, 12.5, 13.5]),
        (["26:00:00", "-0:30:00", "0:00:00,9"], [26, -0.5, 0.9 / 3600]),
        ([str(pd.Timedelta(hours=-1)), timedelta(hours=-1), time(6)], [-1, -1, 6]),
    ],
)
def test_times_and_durations_are_seconds(cells, hours):
    with pytest.warns(mcd.Notice, match="'c' is read as times, in seconds"):
        table = typed_table(pd.DataFrame({"c": cells}))
    np.testing.assert_allclose(table.c / 3600, hours)


def test_a_number_among_text_never_takes_its_decimal_mark():
    assert typed_table(pd.DataFrame({"c": ["1,5", "2,5", 1.234]})).c.tolist() == [1.5, 2.5, 1.234]


def test_ordinary_columns_seldom_seem_to_have_a_total():
    rng = np.random.default_rng(0)
    columns = [
        draw(rows)
        for rows in (1, 2, 8, 30, 500)
        for draw in (
            rng.standard_cauchy,
            lambda n: rng.poisson(0.2, n),
            lambda n: rng.negative_binomial(0.3, 0.1, n),
            lambda n: np.sort(rng.lognormal(0, 2, n)),
            lambda n: 2.0 ** np.arange(n),
        )
        for _ in range(40)
    ]
    with collected_notices() as said:
        for column in columns:
            check_totals(pd.Series(column))
    assert len(said) <= len(columns) / 500


@pytest.mark.parametrize(
    ("cells", "cause"),
    [(["37%", "12%", "40"], "row 2: .* % sign"), (["$3", "¥500", "$4"], "row 1: .* currency")],
)
def test_mixed_units_are_refused(cells, cause):
    with pytest.raises(ValueError, match=cause):
        typed_table(pd.DataFrame({"c": cells}))


def test_cells_that_only_look_mixed_are_read():
    table = typed_table(pd.DataFrame({"share": ["37%", "0.5", "0"], "cost": ["$3", "4", "$ -"]}))
    assert table.to_dict("list") == {"share": [0.37, 0.5, 0], "cost": [3, 4, 0]}


@pytest.mark.parametrize(
    ("trained", "given", "said"),
    [("{}%", "10", "far outside its training range"), ("{}", "10%", "read as a fraction")],
)
def test_a_change_of_units_after_training_is_noticed(quick_fit, sales, trained, given, said):
    table = sales.assign(x=[trained.format(20 + row % 50 + 0.5) for row in range(60)])
    posterior = quick_fit(table, "y")
    assert len(posterior.predict(table)) == 60
    with pytest.warns(mcd.Notice, match=said):
        posterior.predict(pd.DataFrame({"x": [given]}))


@pytest.mark.filterwarnings("ignore:The constant columns")
@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (["02134", "94110"], "'02134'.* read as a quantity"),
        ([f"{weight} kg" for weight in range(60, 75)], "in the unit 'kg'"),
        (["NA", "EU", "AS", None], "NA counts as missing"),
        (["AA", "Aa", "aa"], "differ only in how they were typed"),
    ],
)
def test_a_doubtful_column_is_noticed_until_it_is_declared(quick_fit, sales, labels, said):
    table = sales.assign(code=labels * (60 // len(labels)))
    with pytest.warns(mcd.Notice, match=said):
        quick_fit(table, "y")
    declared = quick_fit(table.astype({"code": "category"}), "y")
    assert declared.columns == {"x": "number", "code": "category"}
    assert declared.encode(table).shape == (60, 1 + len(labels))


def test_a_flag_keeps_na_only_among_codes(tmp_path):
    (tmp_path / "t.csv").write_text("grade,region\n1,NA\nNA,EU\n2,AS\n3,\n")
    x, y = TableFile(tmp_path / "t.csv").for_fitting("region", categorical=["grade", "region"])
    assert x.grade.isna().tolist() == [False, True, False, False]
    assert y.dropna().tolist() == ["NA", "EU", "AS"]


def test_serial_dates_are_noticed_by_name_and_size(quick_fit, sales):
    days = np.arange(45_000, 45_120, 2)
    with pytest.warns(mcd.Notice, match="'Sale date' .* serial dates"):
        quick_fit(sales.assign(**{"Sale date": days}), "y")
    assert len(quick_fit(sales.assign(updates=days, date=days / 10), "y").columns) == 3
