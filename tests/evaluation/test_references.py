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


def test_two_posteriors_of_a_linear_model_are_compared_site_by_site(line):
    x, y = line(40)
    inputs, rng = np.c_[x, np.ones(40)], np.random.default_rng(0)
    covariance = np.linalg.inv(4 * inputs.T @ inputs + np.eye(4))
    w = rng.multivariate_normal(covariance @ inputs.T @ y * 4, covariance, (2, 1000))
    net, noise = torch.nn.Linear(3, 1), mcd.Gaussian(tau=4.0)
    draws = {"net.weight": w[..., None, :3], "net.bias": w[..., 3:] + 1}
    moved = mcd.as_posterior(mcd.BNN(net, likelihood=noise), draws, x, y)
    options = {"likelihood": noise, "standardise": False, "lengthscale": 1.0, "steps": 300}
    found = mcd.distance(mcd.fit(x, y, net=net, guide="laplace", **options), moved)
    assert list(found.index) == ["net.weight", "net.bias"]
    assert found.is_identified.all()
    np.testing.assert_allclose(found.spread_ratio, 1, atol=0.1)
    np.testing.assert_allclose(found[["wasserstein", "mean_error"]].T, [[0, 1]] * 2, atol=0.03)
    with pytest.raises(TypeError, match="two Posteriors"):
        mcd.distance(moved, moved.predict(x))


def test_hidden_units_that_swap_places_and_signs_make_no_distance(line, quick_fit):
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    own = {f"net.{name}": p + 0.1 * torch.randn(50, *p.shape) for name, p in net.named_parameters()}
    swapped = own | {"net.2.weight": -own["net.2.weight"].flip(-1)}
    swapped |= {name: -own[name].flip(1) for name in ("net.0.weight", "net.0.bias")}
    doubled = own | {"net.0.bias": 2 * own["net.0.bias"]}
    model = mcd.BNN(net, likelihood=mcd.Gaussian(tau=4.0))
    first, *others = (mcd.as_posterior(model, d, *line(10)) for d in (own, swapped, doubled))
    same, other = (mcd.distance(first, each) for each in others)
    assert not same.is_identified.any()
    assert (same.wasserstein == 0).all()
    assert (other.wasserstein > 0).tolist() == [False, True, False, False]
    with pytest.raises(ValueError, match="one model"):
        mcd.distance(first, quick_fit(*line(10)))


def test_chains_that_are_frozen_at_the_centre_have_not_converged(line):
    """Their means agree, so only the folded R-hat shows it."""
    w = np.random.default_rng(0).normal(size=(6, 500, 4))
    w[:2] *= 0.01
    model = mcd.BNN(torch.nn.Linear(3, 1), likelihood=mcd.Gaussian(tau=4.0))
    with pytest.warns(mcd.Notice, match="not converged"):
        posterior = mcd.as_posterior(
            model, {"net.weight": w[..., None, :3], "net.bias": w[..., 3:]}, *line(10)
        )
    assert posterior.convergence.r_hat == pytest.approx(1.5, abs=0.1)
    assert posterior.convergence.effective_draws == pytest.approx(3000, rel=0.2)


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
    assert "nuts has not converged" in comparison.verdict
