import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_mcd as mcd
from pyro_mcd.evaluation import neighbours

ONE_SPLIT = [(range(40), range(40, 70))]
# With known noise and no hidden layer, the posterior has a closed form.
LINEAR = {"hidden": (), "likelihood": mcd.Gaussian(tau=4.0), "standardise": False}
SHORT = {"chains": 2, "samples": 5, "thinning": 1}


@pytest.mark.slow
def test_guides_train_until_they_have_converged_and_the_exact_one_is_closest(line):
    x, y = line(70)
    x[:, 1] = x[:, 0] + 0.1 * x[:, 1]
    guides = {"map": "map", "slow": {"guide": "mean-field", "learning_rate": 0.0015}}
    guides |= {"laplace": "laplace", "cut": {"guide": "mean-field", "steps": 150}}
    options = {"hidden": (), "thinning": 10, "splits": ONE_SPLIT}
    comparison = mcd.compare(x, y, guides, reference="mclmc", **options)
    for (fit,) in comparison.posteriors.values():
        settings = fit.settings
        assert (settings.hidden, settings.lengthscale, settings.likelihood) == ((), 1, "gaussian")
        assert (settings.noise_scale or 1, len(fit.members)) == (1, 1)
    table, distances = comparison.table, comparison.distances()
    assert table.converged.tolist() == [True, True, True, False, True]
    assert table.steps["slow"] > table.steps["map"] > table.steps["cut"] == 150
    assert distances.wasserstein.idxmin() == distances.correlation_error.idxmin() == "laplace"
    assert 0 < distances.reference_error["map"] < distances.wasserstein["map"] / 3
    assert np.isnan(distances.correlation_error["map"])
    assert comparison.verdict.startswith("Take laplace.")
    assert "the exact posterior" in comparison.verdict
    assert "cut has not converged: give more steps." in comparison.verdict
    assert not any(word in str(comparison) for word in ("elbo", "nan", "NaN"))
    assert "Take laplace." in comparison.report(refit=False).html
    (axes,) = mcd.plot_comparison(comparison).axes
    point = distances.wasserstein["slow"], 100 * distances.spread_ratio["slow"]
    assert any(np.array_equal(each.get_xydata(), [point]) for each in axes.lines)


@pytest.mark.slow
def test_each_target_has_a_reference_which_a_later_comparison_reuses(line):
    x, y = line(70)

    def exact(temperature):
        def train(x, y, seed):
            inputs = np.c_[x, np.ones(len(x))]
            covariance = np.linalg.inv(4 * inputs.T @ inputs / temperature + np.eye(4))
            mean = covariance @ inputs.T @ y * 4 / temperature
            w = stats.multivariate_normal(mean, covariance).rvs(500, seed)
            model = mcd.BNN(torch.nn.Linear(3, 1), likelihood=LINEAR["likelihood"])
            return mcd.as_posterior(
                model, {"net.weight": w[:, None, :3], "net.bias": w[:, 3:]}, x, y
            )

        return train

    rows = {"warm": {"fit": exact(1)}, "cold": {"fit": exact(0.1), "temperature": 0.1}}
    rows |= {"wrong": {"fit": exact(1), "temperature": 0.1}}
    options = LINEAR | {"splits": 2, "thinning": 10}
    first = mcd.compare(x, y, rows, reference="mclmc", **options)
    distances, cold = first.distances(), "mclmc, temperature=0.1"
    assert distances.reference.to_dict() == {"warm": "mclmc", "cold": cold, "wrong": cold}
    np.testing.assert_allclose(distances.spread_ratio, [1, 1, 10**0.5], rtol=0.1)
    assert first.table.temperature.tolist() == [1, 0.1, 0.1, 1, 0.1]
    assert "temperature=" in first.verdict.splitlines()[0]
    assert list(first.distances(cold).index) == ["cold", "wrong"]
    each = [
        mcd.distance(own.predict(x[test]), truth.predict(x[test], 2000)).wasserstein
        for own, truth, test in zip(
            first.posteriors["wrong"], first.posteriors[cold], first.test_rows, strict=True
        )
    ]
    assert distances.wasserstein_se["wrong"] == pytest.approx(np.std(each, ddof=1) * 1.5**0.5)

    later = mcd.compare(x, y, {"again": rows["cold"]}, reference=first, **options)
    assert later.posteriors["mclmc"][0] is first.posteriors[cold][0]
    assert later.distances().wasserstein["again"] == distances.wasserstein["cold"]


@pytest.mark.filterwarnings("ignore:.*not converged")
def test_a_reference_is_reused_only_for_the_same_rows_splits_and_model(line):
    (x, y), options = line(30), {"hidden": (), "steps": 5, "splits": 2, "draws": 4}
    options["prior"] = dist.Normal(0.0, 2.0)
    first = mcd.compare(x, y, ["map"], reference="mclmc", **SHORT, **options)
    assert first.verdict.startswith("No guide can be advised")
    options |= {"guides": ["mean-field"], "reference": first, "prior": dist.Normal(0.0, 2.0)}
    assert mcd.compare(x, y, **options).posteriors["mclmc"] == first.posteriors["mclmc"]
    for change, cause in [
        ({"y": y + 1}, "other rows"),
        ({"seed": 1}, "other splits"),
        ({"away": mcd.RangeSplit(0)}, "other splits"),
        ({"hidden": (2,)}, "another hidden"),
        ({"prior": dist.Normal(0.0, 1.0)}, "prior"),
        ({"temperature": 0.5}, "temperature"),
        ({"thinning": 2}, "thinning"),
    ]:
        with pytest.raises(ValueError, match=cause):
            mcd.compare(**{"x": x, "y": y} | options | change)


@pytest.mark.slow
def test_chains_that_have_not_mixed_are_never_called_exact(line, fixed):
    options = (
        fixed | SHORT | {"splits": ONE_SPLIT, "steps": None, "drop_rate": None, "hidden": (2,)}
    )
    with pytest.warns(mcd.Notice, match="not converged"):
        comparison = mcd.compare(*line(70), ["map"], reference="mclmc", **options)
    assert "mclmc has not converged: sample for longer." in comparison.verdict
    assert "exact posterior" not in comparison.verdict


@pytest.mark.parametrize(
    ("guides", "reference", "cause"),
    [
        ({"wide": {"hidden": (9,)}}, "mclmc", "'wide' sets its own hidden"),
        (["dropout"], "dropout", "reference must be one of"),
        (["dropout"], "gp", "reference must be one of"),
    ],
)
def test_a_reference_of_another_model_is_refused(line, guides, reference, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.compare(*line(), guides, reference=reference)


def test_only_a_guide_with_joint_structure_gains_on_groups(line, fixed, monkeypatch):
    x, y = line(70)
    x, y = np.r_[x[:40], x[40:] + 20], np.r_[y[:40], y[40:] - 10]
    options = fixed | {"drop_rate": None, "splits": ONE_SPLIT, "draws": 40}
    comparison = mcd.compare(x, y, ["map", "laplace"], **options)
    gain = comparison.table.joint_log_density - comparison.table.log_density
    assert gain["map"] == pytest.approx(0, abs=1e-6)
    assert gain["laplace"] > 0.5
    monkeypatch.setattr(neighbours, "GROUPS_AT_ONCE", 2)
    in_parts = mcd.compare(x, y, ["laplace"], **options).scores("laplace")["joint_log_density"]
    np.testing.assert_allclose(in_parts, comparison.scores("laplace")["joint_log_density"], 1e-4)
