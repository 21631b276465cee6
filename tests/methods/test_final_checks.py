"""A final fit that goes badly, as when training is thrown off near its end."""

import numpy as np
import pytest
import torch

import pyro_mcd as mcd
from pyro_mcd.methods.svi import method

SETTINGS = {"hidden": (8,), "likelihood": "gaussian", "lengthscale": 1.0, "steps": 150}


@pytest.fixture
def spoil(monkeypatch):
    """Spoils the first member of the first `times` final trainings."""

    def start(times, factor=3):
        train, calls = method.train, []

        def spoiling(replicas, *args, **kwargs):
            records = train(replicas, *args, **kwargs)
            calls.append(len(replicas))
            with torch.no_grad():
                for weight in replicas[0].guide.trained_tensors() * (len(calls) <= times):
                    weight.mul_(factor)
            return records

        monkeypatch.setattr(method, "train", spoiling)
        return calls

    return start


def rmse(posterior, line):
    x, y = line(300, seed=1)
    return np.sqrt(np.mean((posterior.predict(x, 20).mean - y) ** 2))


@pytest.mark.parametrize(
    ("times", "members", "ending"),
    [(1, 2, "half the learning rate.$"), (2, 1, "leaves out the 1 that stayed poor")],
)
def test_a_bad_member_is_trained_again_or_left_out(spoil, line, times, members, ending):
    calls = spoil(times)
    with pytest.warns(mcd.Notice, match=f"1 of 2 final fit.* went badly.*{ending}"):
        posterior = mcd.fit(*line(), guide="dropout", ensemble=2, **SETTINGS)
    assert (calls, len(posterior.members)) == ([2, 1], members)
    assert rmse(posterior, line) < 0.7  # The noise is 0.5.


def test_a_callback_that_only_logs_changes_nothing(spoil, line):
    calls, steps = spoil(1), []
    with pytest.warns(mcd.Notice, match="on rows that it trained on.*half the learning rate.$"):
        posterior = mcd.fit(
            *line(), guide="dropout", ensemble=1, callback=lambda s, _: steps.append(s), **SETTINGS
        )
    assert (calls, steps) == ([1, 1], [100, 150])
    assert rmse(posterior, line) < 0.7


@pytest.mark.slow
def test_an_untuned_fit_too_wide_for_its_curvature_is_reported():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2000))
    with pytest.warns(mcd.Notice, match="probably too narrow"):
        mcd.MCDRegressor(steps=300).fit(x, x[:, 0] + rng.normal(size=200))


def test_a_fit_that_stays_bad_is_reported(spoil, line):
    spoil(2)
    with pytest.warns(mcd.Notice, match="No fit is sound"):
        assert rmse(mcd.fit(*line(), guide="dropout", ensemble=1, **SETTINGS), line) > 2


def test_a_good_fit_is_trained_once(spoil, line):
    calls = spoil(0)
    mcd.fit(*line(), guide="dropout", ensemble=2, **SETTINGS)
    assert calls == [2]


def test_a_classifier_that_only_guesses_is_trained_again(spoil, line):
    calls, (x, _) = spoil(1, factor=0), line(200)
    with pytest.warns(mcd.Notice, match="went badly"):
        posterior = mcd.fit(x, x[:, 0] > 0, guide="dropout", hidden=(8,), ensemble=1, steps=150)
    assert calls == [1, 1]
    assert np.mean(posterior.predict(x).labels == (x[:, 0] > 0)) > 0.9
