"""The advice, from scores that are made up so that the right one is plain."""

import numpy as np
import pandas as pd
import pytest

from pyro_mcd.evaluation.ranking import Ranking
from pyro_mcd.evaluation.verdict import Verdict

USUAL = {
    **{"log_density": 0.0, "converged": True, "remedy": "wait", "reference": "mclmc", "target": ""},
    **{"wasserstein": 1.0, "wasserstein_se": 0.01, "reference_error": 0.01, "spread_ratio": 1.0},
    **{"coverage": 0.9, "tested": 400, "away_log_density": 0.0, "away_coverage": 0.9},
    "away_tested": 100,
}
REFERENCE = {"wasserstein": np.nan}


def verdict(rows):
    rows = rows | {"mclmc": REFERENCE}
    facts = pd.DataFrame.from_dict({n: USUAL | row for n, row in rows.items()}, orient="index")
    rng = np.random.default_rng(0)
    by_split = {name: mean + rng.normal(0, 0.01, 5) for name, mean in facts.log_density.items()}
    away = {name: mean + rng.normal(0, 0.1, 100) for name, mean in facts.away_log_density.items()}
    return Verdict(facts, Ranking(by_split, np.full((2, 5), 50)), away, 0.9).text()


@pytest.mark.parametrize(
    ("closer", "advice", "evidence"),
    [
        ({}, "Take a.", "It is closest to the exact posterior"),
        ({"wasserstein_se": 0.3}, "Take a.", "as close to the exact posterior as b"),
        ({"reference_error": 0.3}, "Take a.", "as close to the exact posterior as b"),
        ({"wasserstein_se": 0.3, "away_log_density": -0.05}, "Take b.", "posterior as a, within"),
        ({"log_density": -1.0}, "Take b.", "further from the exact posterior than a"),
        ({"away_log_density": -1.0}, "Take b.", "Away from the training rows it leads a by 1 "),
        ({"away_log_density": -0.05}, "Take a.", "trails b by 0.05 nats per row, which may be"),
        ({"spread_ratio": 0.5}, "Take a.", "too sure, with 50%"),
        ({"away_coverage": 0.6}, "Take a.", "intervals cover 60%"),
        ({"converged": False, "spread_ratio": 0.5}, "Take b.", "a has not converged"),
    ],
)
def test_there_is_one_recommendation_with_its_evidence(closer, advice, evidence):
    text = verdict({"a": {"wasserstein": 0.8} | closer, "b": {}})
    assert text.startswith(advice)
    assert text.count("Take") == 1
    assert evidence in text
    assert ("too sure" in text) == ("too sure" in evidence)


def test_distances_are_not_ranked_across_targets():
    cold = {"reference": "cold", "target": "temperature=0.1"}
    rows = {"a": cold | {"wasserstein": 0.1, "log_density": -0.001}, "cold": REFERENCE | cold}
    text = verdict(rows | {"b": {"target": "temperature=1"}})
    assert text.startswith("Take b (temperature=1).\nIts distance from its exact posterior is 1.0")
    assert "a (temperature=0.1)" in text


def test_many_rows_with_long_names_leave_it_short_and_keep_the_faults():
    faults = [{}, {}, {"converged": False}, {"log_density": np.nan}] * 5
    rows = {f"{n} {'word ' * 30}": {"target": "a " * 30} | own for n, own in enumerate(faults)}
    text = verdict(rows)
    assert len(text.split()) <= 90
    assert all(words in text for words in ("Take", "4 others have no score", "not converged"))
