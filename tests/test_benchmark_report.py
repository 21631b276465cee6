"""What the benchmarks keep and print."""

import pandas as pd
import pytest


@pytest.mark.parametrize("seed", range(3))
def test_each_score_stands_under_its_own_method_in_whatever_order_the_fits_end(seed):
    import tables

    scores = {"a": (1.0, 2.0, 0.5), "b": (3.0, 4.0, 2.75), "c": (5.0, 6.0, 5.0)}
    methods = "plain", "linear", "plain without noise"
    rows = [
        {"suite": "others", "name": name, "method": method, "split": 0, "log-likelihood": score}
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


def test_a_benchmark_runs_only_the_jobs_that_its_file_lacks_and_reports_only_its_own(tmp_path):
    from resumable import results_of

    def run(split, validate):
        ran.append((split, validate))
        return {"score": split + 10 * validate}

    def scores(splits, validate):
        jobs = [{"split": split, "validate": validate} for split in splits]
        return results_of(run, jobs, tmp_path / "rows.jsonl")["score"].tolist()

    ran = []
    assert scores([1], False) == [1]
    assert scores([0, 1], True) == [10, 11]
    assert scores([0, 1], False) == [0, 1]
    assert ran == [(1, False), (0, True), (1, True), (0, False)]
