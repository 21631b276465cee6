import re
from datetime import time, timedelta

import numpy as np
import pandas as pd
import pytest

import pyro_mcd as mcd
from pyro_mcd.data.file_roles import TableFile
from pyro_mcd.data.tables.kinds import typed_table
from pyro_mcd.data.tables.table_inputs import TableInputs, checked_table


@pytest.fixture
def sales():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"x": rng.normal(size=60), "y": rng.normal(100, 10, 60).round(2)})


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
        (["08:30", "23:15", "NA"], [8.5, 23.25, np.nan]),
        (["59:24.0", "1:01:12.0", "9:00,0"], [0.99, 1.02, 0.15]),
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


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["37%", "12%", "40"], "row 2: .* % sign"),
        (["$3", "¥500", "$4"], "row 1: .* currency"),
        (["1:01:10", "59:40"], "row 1: .*'59:40' beside '1:01:10'.* minutes and seconds"),
        (["2024-01-01 10:00+02:00", "2024-01-01 11:00"], "row 1: .* no time zone"),
        ([pd.Timestamp("2024-01-01"), pd.Timestamp("2024-01-02", tz="UTC")], "no time zone"),
        (["3.1", "3.9", "3.10"], "'3.10' beside '3.1'.* categorical"),
        ([f"{a}.{b}" for a in range(4) for b in range(1, 13)], "'0.10'.* beside '0.1'"),
        (["7", "007", "8"], "'007' beside '7'"),
        ([str(2**60), "5", None, str(2**60), str(2**60 + 1)], "row 4: .*977' beside '.*976'"),
        (["<0.5"] * 9 + ["0.6", "0.7", "1.2"], "'<0.5'.* a limit"),
        *(([mark, "1.5", "2"], re.escape(f"missing='{mark}'")) for mark in ("***", "..", ":")),
        (["***"] * 9 + ["0.6", "0.7", "1.2"], "marks a missing value"),
    ],
)
def test_cells_in_doubt_are_refused_by_their_cause(cells, cause):
    with pytest.raises(ValueError, match=cause):
        typed_table(pd.DataFrame({"c": cells}))


def test_cells_that_only_look_mixed_are_read():
    table = typed_table(pd.DataFrame({"share": ["37%", "0.5", "0"], "cost": ["$3", "4", "$ -"]}))
    assert table.to_dict("list") == {"share": [0.37, 0.5, 0], "cost": [3, 4, 0]}


@pytest.mark.parametrize("values", [np.arange(100, 400) / 100, np.arange(300) / 10])
def test_a_measurement_may_have_a_padded_cell(values):
    cells = [*map(str, values), "2.50"]
    assert typed_table(pd.DataFrame({"c": cells})).c.tolist() == [*values, 2.5]


def test_a_change_of_units_after_training_is_noticed(quick_fit, sales):
    posterior = quick_fit(sales.assign(x=[f"{20 + row}%" for row in range(60)]), "y")
    with pytest.warns(mcd.Notice, match="far outside its training range"):
        posterior.predict(pd.DataFrame({"x": [10]}))


@pytest.mark.filterwarnings("ignore:.*read as times")
@pytest.mark.parametrize(
    ("trained", "given", "cause"),
    [
        ("{}", "10%", "Leave out the % sign"),
        ("1:{}:00", "59:40", "hours, minutes and seconds"),
        ("{}:30", "1:01:10", "times of three parts"),
        ("2024-01-01 10:{}Z", "2024-01-01 10:30", "has no time zone, but it had one"),
        ("2024-01-01 10:{}", "2024-01-01 10:30+01:00", "has a time zone, but it had none"),
    ],
)
def test_new_cells_in_doubt_beside_the_old_are_refused(
    quick_fit, sales, tmp_path, trained, given, cause
):
    sales.assign(x=[trained.format(20 + row % 40) for row in range(60)]).to_csv(
        tmp_path / "t.csv", index=False
    )
    quick_fit(mcd.read_table(tmp_path / "t.csv"), "y").save(tmp_path / "m")
    posterior = mcd.load(tmp_path / "m")
    assert len(posterior.predict(pd.DataFrame({"x": [trained.format(25)]}))) == 1
    with pytest.raises(ValueError, match=cause):
        posterior.predict(pd.DataFrame({"x": [given]}))


def test_an_instant_is_the_same_in_any_zone(quick_fit, sales):
    table = sales.assign(x=pd.date_range("2024-01-01", periods=60, freq="h", tz="Asia/Tokyo"))
    posterior, elsewhere = quick_fit(table, "y"), table.x.dt.tz_convert("America/Lima")
    for x in (elsewhere, elsewhere.astype(str)):
        assert posterior.encode(table.assign(x=x)).equal(posterior.encode(table))
    ((_, test),) = mcd.RangeSplit("x", pd.Timestamp("2024-01-03")).split(table)
    assert test.tolist() == [57, 58, 59]


@pytest.mark.filterwarnings("ignore:.*are left out")
@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (["02134", "94110"], "'02134'.* read as a quantity"),
        ([f"{weight} kg" for weight in range(60, 75)], "in the unit 'kg'"),
        (["Oak", "OAK", "oak"], "differ only in how they were typed"),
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
    with pytest.raises(ValueError, match=r"if it is a class, or --missing NA"):
        TableFile(tmp_path / "t.csv").for_fitting("region")
    _, y = TableFile(tmp_path / "t.csv", missing=("NA",)).for_fitting("region")
    assert y.dropna().tolist() == ["EU", "AS"]


def test_serial_dates_are_noticed_by_name_and_size(quick_fit, sales):
    days = np.arange(45_000, 45_120, 2)
    with pytest.warns(mcd.Notice, match="'Sale date' .* serial dates"):
        quick_fit(sales.assign(**{"Sale date": days}), "y")
    assert len(quick_fit(sales.assign(updates=days, date=days / 10), "y").columns) == 3
