import numpy as np
import pandas as pd
import pytest

import pyro_mcd as mcd


def test_a_file_comes_typed_and_without_its_trimmings(tmp_path):
    path = tmp_path / "cars.csv"
    rows = 'sold,code,price\n23 Nov 2007,7,"$1,200.50"\n24 Nov 2007,8,$900\nTotal,,"$2,100.50"\n'
    path.write_text("Sales\n\n" + rows)
    with pytest.warns(mcd.Notice, match="as a summary|skips line 1"):
        table = mcd.read_table(path, categorical="Code")
    assert table.sold.tolist() == [pd.Timestamp("2007-11-23"), pd.Timestamp("2007-11-24")]
    assert (table.price.tolist(), table.code.dtype) == ([1200.5, 900], "category")


def test_a_target_that_is_mostly_below_a_limit_is_refused(quick_fit, line):
    x, y = line()
    with pytest.raises(ValueError, match=r"'<0.5'.* a limit and not a measurement"):
        quick_fit(x, [f"{value:.1f}" if value > np.quantile(y, 0.7) else "<0.5" for value in y])


def test_a_target_of_prices_in_text_is_numbers_or_gets_a_notice(quick_fit, line):
    x, y = line()
    prices = (2000 + 100 * y).round(-2)
    text = [f"${price:,.2f}" for price in prices]
    with pytest.warns(mcd.Notice, match="text that spells numbers"):
        quick_fit(x, text)
    spelled, plain = (
        quick_fit(x, each, likelihood="gaussian").predict(x) for each in (text, prices)
    )
    np.testing.assert_array_equal(spelled.log_prob(text), plain.log_prob(prices))
