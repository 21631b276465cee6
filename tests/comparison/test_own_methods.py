import joblib
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_mcd as mcd
from pyro_mcd._utils.arviz_versions import datasets

ONE_SPLIT = [(range(40), range(40, 70))]
POINT = {"guide": "map", "hidden": (), "lengthscale": 1.0, "steps": 30}


def point(x, y, seed):
    is_real = np.asarray(y).dtype.kind == "f"
    return mcd.fit(x, y, seed=seed, likelihood="gaussian" if is_real else None, **POINT)


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, pd.DataFrame])
def test_a_method_gets_its_training_rows_as_given_and_is_scored_as_by_hand(line, form):
    (x, y), seen = line(70), []

    def train(x, y, seed):
        assert not pyro.get_param_store().keys()
        pyro.param("left behind", torch.zeros(1))
        seen.append((x, point(x, y, seed)))
        return seen[-1][1]

    comparison = mcd.compare(form(x), y, {"mine": {"fit": train}}, splits=2, draws=4)
    expected = np.empty(70)
    for (given, fit), test in zip(seen, comparison.test_rows, strict=True):
        assert type(given) is type(form(x))
        np.testing.assert_array_equal(given, np.delete(x, test, 0))
        expected[test] = stats.norm(fit.predict(x[test]).mean, fit.tau**-0.5).logpdf(y[test])
    np.testing.assert_allclose(comparison.scores("mine")["log_density"], expected, rtol=1e-4)
    assert comparison.table.seconds["mine"] > 0
    assert comparison.verdict.startswith("Take mine.")
    assert not pyro.get_param_store().keys()


@pytest.mark.filterwarnings("ignore:.*constant")
def test_named_columns_are_no_inputs_and_the_method_may_read_the_rest_in_its_own_way(line):
    x, y = line(60)
    table = pd.DataFrame(x, columns=[*"abc"]).assign(one=1.0, site=np.arange(60) // 10, y=y)
    table.loc[3, "y"] = -200

    def train(x, y, seed):
        assert list(x) == ["a", "b", "c", "one"]
        assert y.index.equals(x.index)
        assert y.min() > -200
        return point(x.to_numpy(), y.to_numpy()[:, None], seed)

    options = {"groups": "site", "missing": [-200], "splits": 2, "n_jobs": 2, "draws": 4}
    with pytest.warns(mcd.Notice, match="no target"), joblib.parallel_config("threading"):
        comparison = mcd.compare(table, "y", {"mine": {"fit": train}}, **options)
    exported = datasets(comparison.to_arviz("mine", draws=4))
    np.testing.assert_allclose(exported["observed_data"]["y"], np.delete(y, 3))
    assert exported["posterior"]["mean"].shape == (1, 4, 59)


@pytest.mark.parametrize("classes", [2, 3])
def test_probabilities_line_up_with_the_comparisons_classes(line, classes):
    x, y = line(70)
    labels = np.array(["low", "high"])[(y > 0).astype(int)].astype(object)
    labels[-1] = "absent" if classes == 3 else labels[-1]
    fits = []

    def train(x, y, seed):
        fits.append(point(x, pd.Series(pd.Categorical(y, ["low", "high"])), seed))
        return fits[-1]

    comparison = mcd.compare(x, labels, {"mine": {"fit": train}}, splits=ONE_SPLIT, draws=4)
    own, (lined_up,) = fits[0].predict(x[40:]).probs, comparison.posteriors["mine"]
    assert lined_up.classes.tolist() == ["absent", "high", "low"][-classes:]
    np.testing.assert_allclose(lined_up.predict(x[40:]).probs[:, :-3:-1], own, rtol=1e-5)
    expected = np.log(own[np.arange(30), (y[40:] > 0).astype(int)])
    found = comparison.scores("mine")["log_density"]
    np.testing.assert_allclose(found[:-1], expected[:-1], atol=1e-5)
    assert (found[-1] < -30) == (classes == 3)
    assert datasets(comparison.to_arviz("mine", draws=4))["posterior"]["mean"].shape[-1] == classes


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"fit": lambda x, y, seed: torch.nn.Linear(3, 1)}, "must return a Posterior.*Linear"),
        ({"fit": lambda x, y, seed: point(x, y > 0, seed)}, r"\[False, True\], but y has real"),
        ({"fit": lambda x, y, seed: point(x, np.c_[y, y], seed)}, "in 2 column"),
        ({"fit": point, "steps": 5}, "beside it only"),
        ({"fit": "dropout"}, "takes a function"),
    ],
)
def test_a_bad_method_is_refused(line, row, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mcd.compare(*line(70), {"mine": row}, splits=ONE_SPLIT)


def test_a_rows_own_prior_takes_the_place_of_the_shared_one(line):
    rows = {"own": {"guide": "map", "prior": dist.Laplace(0.0, 0.5)}, "shared": "map"}
    options = {"hidden": (), "steps": 5, "likelihood": "gaussian", "splits": ONE_SPLIT, "draws": 4}
    comparison = mcd.compare(*line(70), rows, lengthscale=2.0, **options)
    assert comparison.table.lengthscale.fillna(0).tolist() == [0, 2]
    assert "prior=Laplace" in comparison.verdict
    assert comparison.distances("shared").empty
    rows["own"] = {"guide": "map", "lengthscale": 2.0}
    table = mcd.compare(*line(70), rows, prior=dist.Laplace(0.0, 0.5), **options).table
    assert table.prior.notna().tolist() == [False, True]


@pytest.mark.slow
def test_a_method_on_workers_is_in_the_report_with_its_shift(orchard, fixed):
    def train(x, y, seed):
        return mcd.fit(x, y, guide="mean-field", hidden=(4,), seed=seed, **options)

    options = {"lengthscale": 1.0, "steps": 20, "likelihood": "gaussian"}
    rows = {"mine": {"fit": train}, "ours": "dropout"}
    for more in ({"away": "picked", "n_jobs": 2}, {}):
        comparison = mcd.compare(orchard(), "crop", rows, splits=2, draws=20, **fixed, **more)
        kinds = {p.kind for p in comparison.report().pictures if p.guide == "mine"}
        assert {"ppc", "pit", "bands", "away"} <= kinds
