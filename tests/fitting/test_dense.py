import weakref

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, TraceMeanField_ELBO
from scipy import special, stats
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import pyro_mcd as mcd
from pyro_mcd._utils.arviz_versions import datasets
from pyro_mcd.models import bnn

GENERATOR = torch.Generator().manual_seed(0)
IMAGES = torch.randn(24, 2, 5, 6, generator=GENERATOR)
PIXELS = (IMAGES[:, 0] > 0).long() + (IMAGES[:, 1] > 1)
SMOOTH = 100 + 10 * IMAGES[:, 0] + torch.randn(24, 5, 6, generator=GENERATOR)
TOKENS = torch.randint(9, (24, 7), generator=GENERATOR)
QUICK = {"drop_rate": 0.02, "lengthscale": 1.0, "steps": 5}
TRAINED = QUICK | {"steps": 150, "learning_rate": 0.05}


def convolutions(outputs, dropout=0.0):
    middle = nn.ReLU(), nn.Dropout2d(dropout)
    return nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), *middle, nn.Conv2d(8, outputs, 1))


def tagger(classes=3, dropout=0.0):
    return nn.Sequential(nn.Embedding(9, 6), nn.Dropout(dropout), nn.Tanh(), nn.Linear(6, classes))


def ignoring(y, value):
    return torch.where(torch.arange(y.numel()).view(y.shape) % 4 == 0, value, y)


def drawn_outputs(model, guide, x, y):
    replay = poutine.replay(model, poutine.trace(guide).get_trace(x, y))
    trace = poutine.trace(replay).get_trace(x, y)
    trace.compute_log_prob()
    return trace.nodes["_RETURN"]["value"], trace.nodes["y"]["log_prob_sum"]


@pytest.mark.parametrize(
    ("net", "x", "y", "axis"),
    [
        (convolutions(3), IMAGES, PIXELS, 1),
        (convolutions(3), IMAGES, PIXELS[:, None], 1),
        (nn.Conv3d(1, 4, 1), IMAGES[:, None], (IMAGES > 0).long(), 1),
        (tagger(), TOKENS, TOKENS % 3, -1),
    ],
)
def test_the_likelihood_is_torchs_cross_entropy(net, x, y, axis):
    model, y = mcd.BNN(net, likelihood="categorical", data_size=48), ignoring(y, -100)
    guide = mcd.AutoDropout(model)
    logits, log_likelihood = drawn_outputs(model, guide, x, y)
    assert logits.shape == net(x).shape
    loss = functional.cross_entropy(logits.movedim(axis, 1), y.squeeze(1), reduction="sum")
    torch.testing.assert_close(log_likelihood, -2 * loss)
    assert Predictive(model, guide=guide, num_samples=3)(x)["y"].shape == (3, *y.shape)
    particles = TraceMeanField_ELBO(50, max_plate_nesting=1, vectorize_particles=True)
    expected = TraceMeanField_ELBO(50).loss(model, guide, x, y)
    assert particles.loss(model, guide, x, y) == pytest.approx(expected, rel=0.03)


def test_training_sums_over_elements_and_counts_examples():
    net, y = convolutions(3), ignoring(PIXELS, 255)
    options = {"lengthscale": 1.0, "steps": 1, "batch_size": 24, "ignore_index": 255}
    first = mcd.fit(IMAGES, y, net=net, guide="map", **options).history.log_likelihood[0]
    loss = functional.cross_entropy(net(IMAGES), y, ignore_index=255, reduction="sum")
    assert first == pytest.approx(-loss.item(), rel=1e-5)
    with pytest.raises(ValueError, match=r"y is 255 at \(0, 0, 0\).*ignore_index"):
        mcd.fit(IMAGES, y, net=net)


@pytest.mark.parametrize("guide", ["dropout", "mean-field"])
def test_pixels_are_learned_and_summarised_from_their_draws(guide, tmp_path, monkeypatch):
    y = ignoring(PIXELS, -100)
    options = {k: v for k, v in TRAINED.items() if guide == "dropout" or k != "drop_rate"}
    posterior = mcd.fit(IMAGES, y, net=convolutions(3), guide=guide, **options)
    prediction = posterior.predict(IMAGES, 10)
    assert (prediction.labels == PIXELS.numpy()).mean() > 0.85
    draws = prediction.mean_draws()
    assert draws.shape == (10, 24, 3, 5, 6)
    entropy, each = stats.entropy(draws.mean(0), axis=1), stats.entropy(draws, axis=2).mean(0)
    np.testing.assert_allclose(prediction.probs, draws.mean(0), atol=1e-5)
    np.testing.assert_allclose(prediction.entropy, entropy, atol=1e-5)
    np.testing.assert_allclose(prediction.mutual_information, entropy - each, atol=1e-5)
    right = np.take_along_axis(draws, PIXELS.numpy()[None, :, None], 2)[:, :, 0]
    joint = np.where(y >= 0, np.log(right), 0).sum((2, 3))
    assert prediction.log_prob(y) == pytest.approx(special.logsumexp(joint, 0, 0.1), abs=1e-3)
    marginal = np.where(y >= 0, np.log(right.mean(0)), np.nan)
    np.testing.assert_allclose(prediction.log_prob(y, joint=False), marginal, atol=1e-4)

    posterior.save(tmp_path / "model")
    monkeypatch.setitem(bnn.DENSE_BUDGET, "cpu", 1000)
    loaded = mcd.load(tmp_path / "model", net=convolutions(3))
    np.testing.assert_allclose(loaded.predict(IMAGES, 10).probs, prediction.probs, atol=1e-5)
    assert loaded.predict(torch.zeros(1, 2, 9, 4), 2).entropy.shape == (1, 9, 4)
    groups = datasets(posterior.to_arviz(IMAGES, y, draws=4))
    assert groups["posterior"]["mean"].dims[2:] == ("row", "class", "y_dim_0", "y_dim_1")
    assert groups["posterior_predictive"]["y"].shape == (1, 4, *y.shape)
    assert groups["log_likelihood"]["y"].shape == (1, 4, 24)


def test_a_doubtful_class_axis_is_asked_for():
    x, y, net = IMAGES[..., :5], PIXELS[..., :5], convolutions(5)
    with pytest.raises(ValueError, match="pass class_axis"):
        mcd.fit(x, y, net=net)
    prediction = mcd.fit(x, y, net=net, class_axis=1, **QUICK).predict(x, 2)
    assert prediction.probs.sum(1) == pytest.approx(1, abs=1e-5)
    with pytest.raises(
        ValueError, match=r"gives the shape \(24, 5, 5, 5\), and y has \(24, 5, 6\)"
    ):
        mcd.fit(x, PIXELS, net=net)
    with pytest.raises(ValueError, match="needs a net="):
        mcd.fit(x.flatten(1), y)


def test_one_logit_for_each_pixel_is_yes_or_no():
    y = ignoring((IMAGES[:, 0] > 0).long(), -100)
    prediction = mcd.fit(IMAGES, y, net=convolutions(1), **TRAINED).predict(IMAGES, 5)
    assert prediction.probs.shape == prediction.mutual_information.shape == y.shape
    assert prediction.abstention(y).accuracy[0] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(("likelihood", "outputs"), [("gaussian", 1), ("heteroscedastic", 2)])
@pytest.mark.parametrize("shape", [(24, 5, 6), (24, 1, 5, 6)])
def test_an_image_of_numbers_is_in_the_users_units(likelihood, outputs, shape):
    y = ignoring(SMOOTH, np.nan).view(shape)
    posterior = mcd.fit(IMAGES, y, net=convolutions(outputs), likelihood=likelihood, **TRAINED)
    prediction, truth = posterior.predict(IMAGES, 8), SMOOTH.view(shape).numpy()
    assert np.std(prediction.mean - truth) < 2
    assert posterior.mean_network()(IMAGES).detach().numpy() == pytest.approx(
        prediction.mean, abs=3
    )
    draws = prediction.mean_draws()
    np.testing.assert_allclose(prediction.epistemic_std, draws.std(0), atol=1e-8)
    lower, upper = prediction.interval(0.9)
    assert 0.8 < np.mean((lower < truth) & (truth < upper)) < 1
    np.testing.assert_allclose(prediction.pit(upper), 0.95, atol=1e-6)
    assert np.array_equal(np.isnan(prediction.crps(y)), y.isnan())
    if likelihood == "gaussian":
        terms = np.nan_to_num(stats.norm.logpdf(y, draws, posterior.tau**-0.5))
        np.testing.assert_allclose(
            prediction.log_likelihoods(y), terms.reshape(8, 24, -1).sum(2), 1e-6
        )
        assert posterior.history.log_likelihood[-10:].mean() == pytest.approx(
            terms.sum() / 8, rel=0.15
        )


@pytest.mark.slow
def test_noise_by_element_is_learned():
    y = IMAGES[:, :1] + torch.randn(24, 1, 5, 6) * torch.where(IMAGES[:, 1:] > 0, 1.0, 0.1)
    options = TRAINED | {"steps": 400, "likelihood": "heteroscedastic", "drop_rate": 0.0}
    noise = mcd.fit(IMAGES, y, net=convolutions(2), **options).predict(IMAGES, 2).aleatoric_std
    assert np.median(noise[IMAGES[:, 1:] > 0.5]) > 3 * np.median(noise[IMAGES[:, 1:] < -0.5])


def batches_of_many_lengths():
    tokens = [TOKENS[at : at + 8, :length] for at, length in [(0, 4), (8, 7), (16, 2)]]
    return DataLoader([(part, part % 3) for part in tokens], batch_size=None)


@pytest.mark.filterwarnings("ignore:The loader does not shuffle")
def test_lengths_may_differ_between_batches():
    loader = batches_of_many_lengths()
    posterior = mcd.fit(loader, net=tagger(), validation=loader, **TRAINED)
    assert posterior.model.data_size == 24
    prediction = posterior.predict(loader, 5)
    present = torch.arange(7) < torch.tensor([4, 7, 2]).repeat_interleave(8)[:, None]
    y = torch.where(present, TOKENS % 3, -100)
    assert np.array_equal(prediction.labels, y)
    assert np.array_equal(np.isnan(prediction.entropy), ~present)
    score = posterior.history.validation_log_density.iloc[-1]
    assert prediction.log_prob(y).mean() == pytest.approx(score, abs=0.1)
    with pytest.raises(ValueError, match="Pad shorter targets"):
        prediction.log_prob(TOKENS % 3)


def test_labels_that_were_not_shifted_are_noticed():
    with pytest.warns(mcd.Notice, match="shift them"):
        mcd.fit(TOKENS, TOKENS, net=tagger(9), **QUICK)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outputs", "y"), [(3, ignoring(PIXELS, -100)), (1, ignoring(SMOOTH, np.nan))]
)
@pytest.mark.filterwarnings("ignore:.*too few to tune")
def test_a_comparison_scores_only_what_is_observed(outputs, y):
    split = [(range(20), range(20, 24))]
    comparison = mcd.compare(IMAGES, y, net=convolutions(outputs), steps=3, splits=split, draws=4)
    row, posterior = comparison.table.loc["dropout"], comparison.posteriors["dropout"][0]
    prediction, y = posterior.predict(IMAGES[20:], 50), y[20:].numpy()
    if outputs == 3:
        assert row.accuracy == pytest.approx((prediction.labels == y)[y >= 0].mean(), abs=0.1)
    else:
        assert row.rmse == pytest.approx(np.nanmean((prediction.mean - y) ** 2) ** 0.5, rel=0.1)
    assert row.candidates == 8
    assert "calibration" in [picture.kind for picture in comparison.report().pictures]


@pytest.mark.parametrize(
    ("net", "x", "y", "axis"),
    [(convolutions(3, 0.4), IMAGES, PIXELS, 1), (tagger(3, 0.5), TOKENS, TOKENS % 3, -1)],
)
def test_an_adopted_network_matches_its_own_dropout_run_by_hand(net, x, y, axis, tmp_path):
    posterior = mcd.adopt(net.eval(), x, y, weight_decay=1e-4, loss="cross-entropy")
    posterior.save(tmp_path / "model")
    prediction = mcd.load(tmp_path / "model", net=net).predict(x[:4], 600)
    assert not net.training
    with torch.no_grad():
        draws = torch.stack([net.train()(x[:4]).softmax(axis) for _ in range(600)]).numpy()
    information = stats.entropy(draws.mean(0), axis=axis)
    information -= stats.entropy(draws, axis=axis + (axis > 0)).mean(0)
    np.testing.assert_allclose(prediction.probs, draws.mean(0), atol=0.03)
    assert prediction.mutual_information.mean() == pytest.approx(information.mean(), rel=0.12)
    assert not pyro.get_param_store().keys()


def test_memory_does_not_grow_with_the_draws(monkeypatch):
    posterior, alive = mcd.fit(IMAGES, PIXELS, net=convolutions(3), **QUICK), weakref.WeakSet()
    output, most = mcd.BNN._by_element, []

    def watched(*args):
        most.append(len(alive))
        alive.add(result := output(*args))
        return result

    monkeypatch.setattr(mcd.BNN, "_by_element", watched)
    assert posterior.predict(IMAGES, 30).mutual_information.shape == PIXELS.shape
    assert len(most) == 30
    assert max(most) <= 1
