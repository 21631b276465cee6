"""Curvature for dense outputs, for networks that were trained elsewhere, and for some layers."""

import numpy as np
import pytest
import torch
from torch import nn

import pyro_mcd as mcd

TAU, PRIOR = 4.0, 2.0


def linear_spread(features, new):
    """Of a model that is linear in its weights and a bias, under Gaussian noise."""
    features, new = (np.column_stack([each, np.ones(len(each))]) for each in (features, new))
    precision = TAU * features.T @ features + PRIOR * np.eye(new.shape[1])
    return np.sqrt(np.diag(new @ np.linalg.solve(precision, new.T)))


def pixels(images):
    return images.movedim(1, -1).flatten(0, -2).double().numpy()


@pytest.mark.slow
@pytest.mark.parametrize(("images", "size", "tolerance"), [(6, 5, 1e-4), (20, 64, 0.04)])
def test_a_1_by_1_convolution_has_the_closed_form(images, size, tolerance, tmp_path):
    """The larger has too many pixels for one pass each, so they are summed with random signs."""
    net, x, new = (
        nn.Conv2d(3, 1, 1),
        torch.randn(images, 3, size, size),
        3 * torch.randn(1, 3, 2, 2),
    )
    x[:, 1] += x[:, 0]
    y = torch.randn(images, 1, size, size)
    y[:, :, :2] = torch.nan
    adopted = mcd.adopt(net, x, y, tau=TAU, curvature=True)
    adopted.with_curvature(x, y, curvature_prior=PRIOR).save(tmp_path / "file")
    posterior = mcd.load(tmp_path / "file", net=net)
    expected = linear_spread(pixels(x[:, :, 2:]), pixels(new))
    # These draws have exactly the covariance, where those of a prediction come one at a time.
    functions = posterior.sample_functions(100)(new).flatten(1)
    np.testing.assert_allclose(functions.std(0, correction=0), expected, rtol=tolerance)
    if images == 6:
        prediction = posterior.predict(new, draws=1000)
        np.testing.assert_allclose(prediction.epistemic_std.ravel(), expected, rtol=0.1)
        np.testing.assert_allclose(prediction.mean, net(new).detach(), atol=1e-5)


def test_dense_classes_have_the_curvature_of_their_pixels_as_rows():
    conv, linear = nn.Conv2d(2, 3, 1), nn.Linear(2, 3)
    linear.load_state_dict({"weight": conv.weight[..., 0, 0], "bias": conv.bias})
    x, y = torch.randn(5, 2, 4, 4), torch.randint(3, (5, 4, 4))
    options = {"curvature_prior": PRIOR}
    spreads = []
    for net, rows, labels in (conv, x, y), (linear, torch.tensor(pixels(x)).float(), y.flatten()):
        adopted = mcd.adopt(net, rows, labels, loss="cross-entropy", curvature=True)
        logits = adopted.with_curvature(rows, labels, **options).sample_functions(100)(rows)
        spreads.append(logits.std(0).movedim(1, -1).flatten())
    torch.testing.assert_close(*spreads, rtol=1e-3, atol=1e-5)


@pytest.fixture
def trained():
    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    x = torch.randn(80, 2)
    return net, x, net(x).detach() + torch.randn(80, 1) / TAU**0.5


def test_a_network_without_dropout_keeps_its_mean_and_gets_error_bars(trained):
    net, x, y = trained
    with pytest.raises(ValueError, match="pass curvature=True"):
        mcd.adopt(net, x, y, weight_decay=1e-4, tau=TAU)
    new = torch.tensor([[0.0, 0.0], [9.0, -9.0]])
    prediction = mcd.adopt(net, x, y, tau=TAU, curvature=True).predict(new)
    np.testing.assert_allclose(prediction.mean, net(new).detach(), atol=1e-6)
    assert prediction.epistemic_std[1] > 3 * prediction.epistemic_std[0] > 0


@pytest.mark.parametrize("layers", ["last", ["2"]])
def test_the_last_layer_alone_is_a_linear_regression_on_its_features(trained, layers, tmp_path):
    net, x, y = trained
    adopted = mcd.adopt(net, x, y, tau=TAU, curvature=True, layers=layers)
    assert list(adopted.curvature.sites) == ["net.2.weight", "net.2.bias"]
    adopted.with_curvature(x, y, layers=layers, curvature_prior=PRIOR).save(tmp_path / "file")
    posterior, new = mcd.load(tmp_path / "file", net=net), 3 * torch.randn(4, 2)
    expected = linear_spread(net[:2](x).detach(), net[:2](new).detach())
    np.testing.assert_allclose(posterior.predict(new).epistemic_std[:, 0], expected, rtol=1e-3)
    found = posterior.sample_functions(100)(new).std(0, correction=0)
    np.testing.assert_allclose(found[:, 0], expected, rtol=1e-3)


def test_attention_under_a_frozen_body_keeps_its_logits_in_every_form():
    layer = nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0, batch_first=True)
    net = nn.Sequential(
        nn.Linear(4, 4), layer.requires_grad_(False), nn.Flatten(), nn.Linear(12, 3)
    )
    x, y = torch.randn(30, 3, 4), torch.arange(30) % 3
    posterior = mcd.adopt(net.eval(), x, y, loss="cross-entropy", curvature=True)
    logits = posterior.sample_functions(400)(x[:2])
    centre = net(x[:2]) + posterior.curvature.link.offset
    torch.testing.assert_close(logits.mean(0), centre, atol=1e-5, rtol=0)
    expected = posterior.predict(x[:2], 800).probs
    np.testing.assert_allclose(logits.softmax(-1).mean(0), expected, atol=0.02)


def test_layers_that_were_not_random_are_refused(line, quick_fit):
    posterior = quick_fit(*line(), layers="last", guide="map")
    with pytest.raises(ValueError, match=r"none of \['0'\] was random"):
        posterior.with_curvature(*line(), layers=["0"])


def test_a_point_estimate_runs_once_for_all_its_draws(trained):
    net, x, y = trained
    calls = []
    net[0].register_forward_hook(lambda *_: calls.append(1))
    prediction = mcd.adopt(net, x, y, tau=TAU, curvature=True).predict(x, draws=10_000)
    calls.clear()
    assert prediction.mean.shape == (80, 1)
    assert 0 < len(calls) < 20


def test_a_point_estimate_that_keeps_its_own_dropout_runs_for_every_draw():
    net, x = nn.Sequential(nn.Linear(2, 1), nn.Dropout(0.02)), torch.randn(2, 2)
    posterior = mcd.adopt(net, x, x[:, 0], weight_decay=0.1, tau=TAU, keep_dropout=True)
    assert (posterior.predict(x, 1000).mean_draws() == 0).mean() == pytest.approx(0.02, abs=0.01)


def test_weights_that_train_as_points_keep_their_prior(line, quick_fit):
    """So a point estimate is the same whichever layers are called random."""
    x, y = line()
    options = {"guide": "map", "lengthscale": 3.0, "steps": 200, "kl_warmup": 0.5}
    whole, last = (quick_fit(x, y, layers=layers, **options) for layers in ("all", "last"))
    np.testing.assert_allclose(last.predict(x).mean, whole.predict(x).mean, atol=1e-3)
