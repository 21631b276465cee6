"""Predictions from draws of an output that the user has made, held to SciPy."""

import pickle

import numpy as np
import pytest
import torch
from scipy import special, stats

import pyro_mcd as mcd

from_outputs, close = mcd.Prediction.from_outputs, np.testing.assert_allclose


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


@pytest.mark.parametrize(("shape", "axis"), [((4,), -1), ((3, 4), -1), ((4, 2, 3), 1)])
def test_logits_give_probabilities_and_information(shape, axis):
    logits, place = normal(7, 5, *shape), axis % (1 + len(shape))
    each = special.softmax(logits, place + 1)
    probs, y = each.mean(0), logits[0].argmax(place)
    prediction = pickle.loads(pickle.dumps(from_outputs(logits, "categorical", class_axis=axis)))
    close(prediction.probs, probs)
    close(prediction.labels, probs.argmax(place))
    doubt = stats.entropy(probs, axis=place) - stats.entropy(each, axis=place + 1).mean(0)
    close(prediction.mutual_information, doubt)
    expected = np.take_along_axis(probs, np.expand_dims(y, place), place).squeeze(place)
    close(prediction.log_prob(torch.tensor(y), joint=False), np.log(expected))


@pytest.mark.parametrize(
    ("likelihood", "options", "make"),
    [
        ("gaussian", {"noise": 0.5}, lambda f: stats.norm(f, 0.5)),
        (mcd.Gaussian(tau=4.0), {}, lambda f: stats.norm(f, 0.5)),
        (mcd.StudentT(df=3.0), {"noise": 2.0}, lambda f: stats.t(3, f, 2)),
        ("log-normal", {"noise": 0.5}, lambda f: stats.lognorm(0.5, scale=np.exp(f))),
        ("poisson", {}, lambda f: stats.poisson(np.exp(f))),
    ],
)
@pytest.mark.parametrize("shape", [(), (2,), (2, 3)])
def test_numbers_get_the_mixture_of_their_draws(likelihood, options, make, shape):
    outputs, y = normal(6, 4, *shape), np.full((4, *shape), 2.0)
    prediction, each = from_outputs(outputs, likelihood, **options), make(outputs)
    close(prediction.mean, each.mean().mean(0))
    close(prediction.std**2, each.var().mean(0) + each.mean().var(0), rtol=1e-5)
    density = each.pmf if likelihood == "poisson" else each.pdf
    close(prediction.log_prob(y, joint=False), np.log(density(y).mean(0)), rtol=1e-5)
    upper, step = prediction.interval(0.8)[1], 1 if likelihood == "poisson" else 1e-3
    assert (each.cdf(upper - step).mean(0) < 0.9).all()
    assert (each.cdf(upper + 1e-3).mean(0) >= 0.9).all()
    assert prediction.sample().shape == outputs.shape
    assert prediction.crps(y).shape == prediction.pit(y).shape == y.shape


def test_a_head_may_give_its_own_noise_or_one_logit():
    outputs = 3 * normal(6, 4, 2)
    means, logs = outputs[..., 0], outputs[..., 1]
    found = from_outputs(outputs, "heteroscedastic").log_prob(means[0])
    close(found, np.log(stats.norm(means, np.exp(logs)).pdf(means[0]).mean(0)))
    close(from_outputs(means, "bernoulli").probs[:, 1], special.expit(means).mean(0))
    close(from_outputs(outputs, "bernoulli").probs, special.expit(outputs).mean(0))
    assert len(from_outputs(normal(6, 4, 13), "mixture-density", noise=1.0).to_frame()) == 4


def test_held_out_rows_give_the_noise():
    rng, means = np.random.default_rng(0), normal(1, 2000, 2)
    drawn = means + 0.01 * normal(3, 2000, 2)
    y = rng.normal(means[0], [0.2, 30])
    prediction = from_outputs(drawn[:, :1], "gaussian", held_out=(drawn, y))
    close(prediction.aleatoric_std[0], [0.2, 30], rtol=0.05)
    images = drawn[..., 0].reshape(3, 100, 4, 5), y[:, 0].reshape(100, 4, 5)
    close(from_outputs(images[0], "gaussian", held_out=images).aleatoric_std, 0.2, rtol=0.05)
    counts = rng.negative_binomial(3, 3 / (3 + np.exp(2 + means[0, :, 0])))
    held_out = 2 + drawn[..., 0], counts
    prediction = from_outputs([[np.log(9)]], "negative-binomial", held_out=held_out)
    close(prediction.std**2, 9 + 9**2 / 3, rtol=0.1)


@pytest.mark.parametrize("likelihood", ["gaussian", mcd.StudentT(), "negative-binomial"])
def test_no_noise_is_made_up(likelihood):
    outputs = normal(6, 4)
    prediction = from_outputs(outputs, likelihood)
    means = np.exp(outputs) if likelihood == "negative-binomial" else outputs
    close(prediction.epistemic_std, means.std(0))
    close(prediction.interval(0.5, noise=False), np.quantile(means, [0.25, 0.75], axis=0))
    for name in ("std", "aleatoric_std", "interval", "sample", "to_frame", "crps", "log_prob"):
        with pytest.raises(ValueError, match="held_out="):
            getattr(prediction, name)(*[np.ones(4)] * (name in ("crps", "log_prob")))


@pytest.mark.parametrize(
    ("outputs", "likelihood", "options", "message"),
    [
        ({"kind": normal(2, 3, 4)}, "categorical", {}, "one of its heads"),
        (normal(3, 4), "categorical", {}, "draws, rows, classes"),
        (special.softmax(normal(2, 3, 4), -1), "categorical", {}, "must be logits"),
        (normal(2, 3, 4, 5), "categorical", {}, "class_axis"),
        (normal(2, 3, 3), "heteroscedastic", {}, "2 outputs for each"),
        (normal(2, 3), "log-normal", {}, "how noisy"),
        (normal(2, 3) * np.nan, "poisson", {}, "NaN"),
        (normal(2, 3), "poisson", {"noise": 1.0}, "no level of noise"),
        (normal(2, 3), "gaussian", {"noise": [1.0, 2.0]}, "2 values"),
    ],
)
def test_what_it_cannot_read_is_refused(outputs, likelihood, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_outputs(outputs, likelihood, **options)
