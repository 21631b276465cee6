import numpy as np
import pandas as pd
import pytest

import pyro_mcd as mcd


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
