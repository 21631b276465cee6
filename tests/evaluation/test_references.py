import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import pyro_mcd as mcd


def test_distances_match_scipy(quick_fit, line):
    x, y = line(40)
    first, second = quick_fit(x, y).predict(x, 70), mcd.fit(x, y, guide="gp").predict(x, 45)
    pairs = zip(first.mean_draws().T, second.mean_draws().T, strict=True)
    own, true = (np.corrcoef(each.mean_draws().T) for each in (first, second))
    assert mcd.distance(first, second).to_dict() == pytest.approx(
        {
            "mean_error": np.sqrt(np.mean((first.mean - second.mean) ** 2)),
            "spread_ratio": np.median(first.epistemic_std / second.epistemic_std),
            "wasserstein": np.mean([stats.wasserstein_distance(a, b) for a, b in pairs]),
            "correlation_error": np.sqrt(np.mean((own - true)[np.triu_indices(40, 1)] ** 2)),
        },
        rel=1e-5,
    )
    assert mcd.distance(first, first).tolist() == [0, 1, 0, 0]
    with pytest.raises(ValueError, match="same rows"):
        mcd.distance(first, quick_fit(x, y).predict(x[:5]))


def test_an_array_of_draws_is_a_reference_and_its_chains_give_its_own_error(quick_fit, line):
    x, y = line(20)
    prediction = quick_fit(x, y).predict(x, 60)
    draws = prediction.mean_draws()
    assert mcd.distance(prediction, draws).tolist() == pytest.approx([0, 1, 0, 0], abs=1e-9)
    chains = np.stack([draws, draws + 2, draws + 2])
    found = mcd.distance(prediction, torch.from_numpy(chains[..., None]))
    assert found[["mean_error", "reference_error"]].tolist() == pytest.approx([4 / 3, 2])
    for wrong, cause in [(draws.T, r"\(draws, 20\)"), (draws * np.nan, "finite"), (y, "shape")]:
        with pytest.raises(ValueError, match=cause):
            mcd.distance(prediction, wrong)


def test_a_comparison_measures_from_its_reference(line, fixed):
    comparison = mcd.compare(*line(60), ["dropout", "map", "gp"], splits=2, **fixed)
    distances = comparison.distances()
    assert list(distances.index) == ["dropout", "map"]
    assert distances.spread_ratio["map"] < 1e-4 < distances.spread_ratio["dropout"]
    assert comparison.table.log_marginal_likelihood.notna().tolist() == [False, False, True]


def test_a_size_that_one_row_cannot_finish_is_refused_before_any_fit(line):
    def never(model):
        raise AssertionError("a fit began")

    with pytest.raises(ValueError, match="at most 4,000"):
        mcd.compare(*line(6000), [never, "gp"])


def test_an_exact_posterior_passes_the_checks_and_a_point_estimate_does_not():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"idle": rng.normal(size=150), "dose": rng.uniform(-3, 3, 150)})
    y = np.sin(2 * x.dose) + x.dose + 0.1 * rng.normal(size=150)
    point = {"guide": "map", "hidden": (8,), "lengthscale": 1.0, "steps": 20}
    checks = mcd.check_uncertainty(x, y, {"gp": "gp", "map": point}, likelihood="gaussian")
    assert set(checks.feature) == {"dose"}
    assert checks.passed["gp"].all()
    assert not checks.passed["map"].any()
    assert checks.ratio["map"].isna().all()


@pytest.mark.slow
def test_the_verdict_says_when_nuts_has_not_converged(line):
    short = {"hidden": (8,), "chains": 2, "samples": 5, "tree_depth": 1}
    with pytest.warns(mcd.Notice, match="not converged"):
        comparison = mcd.compare(*line(30), ["nuts"], splits=[(range(20), range(20, 30))], **short)
    assert "nuts did not converge on 1 split" in comparison.verdict
