"""The tables that the broad benchmark prints."""

import pandas as pd
import pytest


@pytest.mark.parametrize("seed", range(3))
def test_each_score_stands_under_its_own_method_in_whatever_order_the_fits_end(seed):
    import tables

    scores = {"a": (1.0, 2.0, 0.5), "b": (3.0, 4.0, 2.75), "c": (5.0, 6.0, 5.0)}
    methods = "plain", "linear", "plain without noise"
    rows = [
        {"suite": "others", "set": name, "method": method, "split": 0, "log-likelihood": score}
        for name, own in scores.items()
        for method, score in zip(methods, own, strict=True)
    ]
    lines = tables.report(pd.DataFrame(rows).sample(frac=1, random_state=seed)).splitlines()
    assert lines[0] == "| others: log-likelihood | linear | plain | plain without noise |"
    assert lines[2:5] == [
        "| a | 2.000 | 1.000 | 0.500 |",
        "| b | 4.000 | 3.000 | 2.750 |",
        "| c | 6.000 | 5.000 | 5.000 |",
    ]
    assert lines[-4:] == [
        "| a | 0.500 |",
        "| b | 0.250 |",
        "| c | 0.000 |",
        "| all | 0.250 ± 0.144 |",
    ]
