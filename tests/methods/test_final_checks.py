"""A final fit that goes badly, as when training is thrown off near its end."""

import numpy as np
import pytest
import torch

import pyro_mcd as mcd
from pyro_mcd.methods.svi import final_checks, method

SETTINGS = {"hidden": (8,), "likelihood": "gaussian", "lengthscale": 1.0, "steps": 150}


@pytest.fixture
def spoil(monkeypatch):
    """Multiplies the weights of the final fit's first member by a factor."""

    def start(factor=3):
        train = method.train

        def spoiling(replicas, *args, **kwargs):
            records = train(replicas, *args, **kwargs)
            with torch.no_grad():
                for weight in replicas[0].guide.trained_tensors():
                    weight.mul_(factor)
            return records

        monkeypatch.setattr(method, "train", spoiling)

    return start


def rmse(posterior, line):
    x, y = line(300, seed=1)
    return np.sqrt(np.mean((posterior.predict(x, 20).mean - y) ** 2))


@pytest.mark.parametrize("callback", [None, lambda step, scores: None])
def test_a_bad_member_is_left_out(spoil, line, callback):
    spoil()
    with pytest.warns(mcd.Notice, match="1 of 2 final fit.* went badly.*left out.$"):
        posterior = mcd.fit(*line(), guide="dropout", ensemble=2, callback=callback, **SETTINGS)
    assert len(posterior.members) == 1
    assert rmse(posterior, line) < 0.7  # The noise is 0.5.


@pytest.mark.slow
def test_an_untuned_fit_too_wide_for_its_curvature_is_reported():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 500))
    with pytest.warns(mcd.Notice, match="probably too narrow"):
        mcd.MCDRegressor(steps=300).fit(x, x[:, 0] + rng.normal(size=1000))


def test_a_lone_bad_member_is_reported(spoil, line):
    spoil()
    with pytest.warns(mcd.Notice, match="on rows that it trained on.*Try another seed"):
        assert rmse(mcd.fit(*line(), guide="dropout", ensemble=1, **SETTINGS), line) > 2


def test_a_classifier_that_only_guesses_is_left_out(spoil, line):
    spoil(factor=0)
    x, _ = line(200)
    with pytest.warns(mcd.Notice, match="1 of 2 final fit.* went badly"):
        posterior = mcd.fit(x, x[:, 0] > 0, guide="dropout", hidden=(8,), ensemble=2, steps=150)
    assert np.mean(posterior.predict(x).labels == (x[:, 0] > 0)) > 0.9


def test_a_member_is_judged_with_the_bounds_that_it_will_predict_with(line, monkeypatch):
    score, bounds = final_checks.held_out_score, []

    def noting(problem, groups, *rest):
        bounds.append(groups[0][1][0].model.likelihood.log_largest)
        return score(problem, groups, *rest)

    monkeypatch.setattr(final_checks, "held_out_score", noting)
    x, y = line()
    mcd.fit(x, np.exp(y), guide="dropout", **SETTINGS | {"likelihood": "log-normal"})
    assert bounds[0].item() == pytest.approx(y.max(), rel=1e-4)
