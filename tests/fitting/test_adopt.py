"""From an ordinary network to a posterior, and back."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import pyro_mcd as mcd
from pyro_mcd.inference.elbo import elbo_terms


def regressor():
    return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.ReLU(), nn.Linear(8, 2))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 6, 2), nn.Conv2d(6, 4, 2, groups=2)
        self.norm, self.drop, self.out = nn.BatchNorm2d(4), nn.Dropout2d(0.3), nn.Linear(16, 3)

    def forward(self, x):
        x = self.norm(self.second(functional.max_pool2d(self.drop(self.first(x)), 2)))
        return self.out(functional.dropout(x, 0.4, self.training).flatten(1))


def by_hand(net, x, draws=4000):
    net.train()
    for layer in net.modules():
        layer.training &= not isinstance(layer, nn.BatchNorm2d)
    with torch.no_grad():
        return net(x.repeat(draws, *[1] * (x.dim() - 1))).unflatten(0, (draws, len(x)))


def test_an_adopted_regressor_predicts_as_mc_dropout_does():
    net, x, y = regressor().eval(), torch.randn(5, 3) * 100, torch.randn(5, 2)
    posterior = mcd.adopt(net, x, y, weight_decay=1e-3, tau=4.0)
    torch.testing.assert_close(posterior.mean_network()(x), net(x))
    prediction, outputs = posterior.predict(x, draws=4000), by_hand(net, x)
    assert (np.abs(prediction.mean - outputs.mean(0).numpy()) < 0.1 * prediction.std).all()
    np.testing.assert_allclose(prediction.epistemic_std, outputs.std(0), rtol=0.08)
    np.testing.assert_allclose(prediction.aleatoric_std, 0.5, rtol=1e-6)
    assert posterior.to_arviz(x, y, draws=3).log_likelihood["y"].shape == (1, 3, 5)


def test_an_adopted_classifier_does_too():
    net, x = Classifier().eval(), torch.randn(4, 1, 7, 7)
    posterior = mcd.adopt(net, x, [0, 0, 2, 2], weight_decay=1e-3, loss="cross-entropy")
    assert not net.training
    assert posterior.classes.tolist() == [0, 1, 2]
    expected = {"net.first.weight": 0, "net.second.weight": 0.3, "net.out.weight": 0.4}
    assert posterior.guide.drop_rates() == pytest.approx(expected)
    prediction, probs = posterior.predict(x, draws=2000), by_hand(net, x).softmax(-1)
    np.testing.assert_allclose(prediction.probs, probs.mean(0), atol=0.015)
    np.testing.assert_allclose(prediction.epistemic_std, probs.std(0), rtol=0.1)


def test_the_implied_prior_pulls_as_the_weight_decay_did(float64):
    net, x, y = regressor(), torch.randn(7, 3), torch.randn(7, 2)
    posterior = mcd.adopt(net, x, y, weight_decay=0.01, lengthscale=0.5, data_size=300)
    assert posterior.settings.lengthscale["net.3.weight"] == pytest.approx(0.5)
    kl = elbo_terms(posterior.model, posterior.guide, x, y).kl
    gradients = torch.autograd.grad(kl, list(posterior.guide.parameters()))
    # MSELoss is the log-likelihood times −2 / (N τ D), and a kept row is W / (1 − p).
    for gradient, weight, keep in zip(gradients, net.parameters(), (1, 1, 0.8, 1), strict=True):
        torch.testing.assert_close(gradient / keep / (300 * posterior.tau), 0.01 * weight.detach())


def test_each_outputs_tau_is_fitted_if_nothing_fixes_it():
    net, x = regressor(), torch.randn(1500, 3)
    net[3].weight.data[1] *= 0.1
    y = net(x).detach() + torch.tensor([0.5, 0.05]) * torch.randn(1500, 2)
    with pytest.warns(mcd.Notice, match="τ was fitted"):
        assert mcd.adopt(net, x, y, weight_decay=1e-4).tau == pytest.approx([4, 400], rel=0.12)


def test_dropout_that_drops_no_rows_is_reported_or_refused():
    x, y = torch.randn(4, 2, 5), torch.randn(4)
    layers = [nn.Dropout(0.5), nn.Conv1d(2, 2, 1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(10, 1)]
    with pytest.warns(mcd.Notice, match="left off: dropout in '0'"):
        mcd.adopt(nn.Sequential(*layers), x, y, weight_decay=0.1, tau=1.0)
    with pytest.raises(ValueError, match="no posterior to adopt"):
        mcd.adopt(nn.Sequential(*layers[:3], layers[4]), x, y, weight_decay=0.1, tau=1.0)


@pytest.mark.filterwarnings("ignore:.*fits these targets poorly")
@pytest.mark.parametrize(
    "likelihood", ["gaussian", "heteroscedastic", "poisson", "log-normal", "mixture-density"]
)
def test_the_mean_network_answers_in_the_users_units(quick_fit, line, likelihood):
    x, y = line()
    x, y = 50 * x + 1000, np.abs(20 * y).round() + 1
    fitted = quick_fit(x, y, guide="map", likelihood=likelihood)
    output = fitted.mean_network()(torch.tensor(x))[:, 0].detach()
    output = output.exp() if likelihood == "poisson" else output
    np.testing.assert_allclose(output, fitted.predict(x).mean, rtol=1e-4)


def normalised(outputs):
    """Each has running statistics of its own."""
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, outputs))
    net(5 * torch.randn(20, 3))
    return net


def outputs_of(nets, x):
    return torch.stack([copy.deepcopy(net).eval()(x).detach() for net in nets])


def test_each_network_of_a_list_is_a_draw(tmp_path):
    nets, x = [normalised(2) for _ in range(3)], torch.randn(800, 3)
    outputs, noise = outputs_of(nets, x), torch.tensor([0.05, 0.5])
    y = outputs.mean(0) + noise * torch.randn(800, 2)
    posterior = mcd.adopt(nets, x, y)
    assert all(net.training for net in nets)
    prediction = posterior.predict(x, draws=3)
    np.testing.assert_allclose(prediction.mean_draws(), outputs, atol=1e-5)
    np.testing.assert_allclose(prediction.aleatoric_std[0], noise, rtol=0.08)
    each = torch.distributions.Normal(outputs, torch.tensor(posterior.tau**-0.5)).log_prob(y)
    expected = each.sum(-1).logsumexp(0) - np.log(3)
    np.testing.assert_allclose(prediction.log_prob(y), expected, atol=1e-2, rtol=1e-4)
    data = posterior.to_arviz(x[:5], y[:5], draws=6, weights=True)
    assert len(np.unique(data.posterior["net.3.bias"][0, :, 0])) == 3
    posterior.save(tmp_path / "model")
    loaded = mcd.load(tmp_path / "model", net=normalised(2)).predict(x, draws=3)
    np.testing.assert_array_equal(loaded.std, prediction.std)


@pytest.mark.parametrize(("outputs", "y"), [(30, 3 * np.arange(10)), (2, np.array(list("ba") * 5))])
@pytest.mark.parametrize("loss", [None, "cross-entropy"])
def test_a_list_of_classifiers_averages_their_probabilities(outputs, y, loss):
    nets, x = [normalised(outputs) for _ in range(4)], torch.randn(10, 3)
    posterior = mcd.adopt(nets, x, y, loss=loss)
    expected = outputs_of(nets, x).softmax(-1).mean(0)
    np.testing.assert_allclose(posterior.predict(x, draws=8).probs, expected, atol=1e-6)


@pytest.mark.parametrize("draws", [4, 30])
def test_a_chains_snapshots_are_taken_evenly(draws):
    def chain():
        net = nn.Linear(1, 1, bias=False)
        for step in range(20):
            net.weight.data.fill_(step)
            yield net

    x = torch.ones(3, 1)
    posterior = mcd.adopt(chain(), x, torch.randn(3), tau=1.0)
    for drawn in (posterior.predict(x, draws).mean_draws(), posterior.sample_functions(draws)(x)):
        quarters, _ = np.histogram(np.asarray(drawn)[:, 0].round(), 4, (0, 20))
        assert np.abs(quarters - draws / 4).max() < 1


class OwnNoise(nn.Module):
    """Its mean is its input, and it states a noise that grows with that."""

    def __init__(self, stated):
        super().__init__()
        self.layer, self.stated = nn.Linear(1, 2), stated
        self.layer.weight.data, self.layer.bias.data = torch.tensor([[1.0], [4]]), torch.zeros(2)

    def forward(self, x):
        mean, log_scale = self.layer(x).chunk(2, -1)
        return torch.cat([mean, self.stated(log_scale.exp())], -1)


STATEMENTS = {
    "a log standard deviation": torch.log,
    "a log variance": lambda scale: scale.square().log(),
    "a variance": torch.square,
    "a precision": lambda scale: scale**-2,
    "a standard deviation before a softplus": lambda scale: scale.expm1().log(),
}


@pytest.mark.parametrize("name", STATEMENTS)
def test_networks_keep_their_own_noise_however_they_state_it(name, tmp_path):
    nets, x = [OwnNoise(STATEMENTS[name]) for _ in range(2)], torch.rand(1000, 1) - 0.5
    noise = (4 * x[:, 0]).exp()
    y = x[:, 0] + noise * torch.randn(1000)
    with pytest.warns(mcd.Notice, match=f"read as {name},"):
        mcd.adopt(nets, x, y, likelihood="heteroscedastic").save(tmp_path / "file")
    posterior = mcd.load(tmp_path / "file", net=nets[0])
    np.testing.assert_allclose(posterior.predict(x, draws=2).aleatoric_std, noise, rtol=0.06)


def test_a_network_that_gives_its_noise_first_is_refused():
    net, x = OwnNoise(torch.log), torch.rand(300, 1) - 0.5
    y = x[:, 0] + 0.3 * torch.randn(300)
    net.register_forward_hook(lambda module, inputs, output: output.flip(-1))
    with pytest.raises(ValueError, match="means and then their noise"):
        mcd.adopt(net, x, y, likelihood="heteroscedastic", curvature=True)


def test_one_network_with_its_own_noise_takes_curvature():
    net, x = OwnNoise(torch.square), torch.rand(1000, 1) - 0.5
    noise = (4 * x[:, 0]).exp()
    y = x[:, 0] + noise * torch.randn(1000)
    with pytest.raises(ValueError, match="pass likelihood='heteroscedastic'"):
        mcd.adopt(net, x, y, curvature=True)
    with pytest.warns(mcd.Notice, match="read as a variance,"):
        posterior = mcd.adopt(net, x, y, likelihood="heteroscedastic", curvature=True)
    prediction = posterior.predict(x)
    np.testing.assert_allclose(prediction.aleatoric_std, noise, rtol=0.06)
    # The rows of a weighted regression have a leverage of one for each coefficient.
    assert ((prediction.epistemic_std / noise.numpy()) ** 2).sum() == pytest.approx(2, rel=0.2)


def test_each_output_may_be_given_its_tau():
    net, x, y = regressor(), torch.randn(5, 3), torch.randn(5, 2)
    posterior = mcd.adopt(net, x, y, weight_decay=1e-3, tau=[400, 4])
    np.testing.assert_allclose(posterior.predict(x, draws=2).aleatoric_std[0], [0.05, 0.5], 1e-6)
    exact = mcd.fit(x, y, guide="gp", likelihood=mcd.Gaussian([400, 4]))
    np.testing.assert_allclose(exact.tau, [400, 4])
    with pytest.raises(ValueError, match="tau has 3 values, but y has 2"):
        mcd.adopt(net, x, y, weight_decay=1e-3, tau=[1, 2, 3])


@pytest.mark.parametrize(
    ("nets", "message"),
    [
        ([nn.Linear(3, 1), nn.Linear(3, 2)], r"'weight' is \(1, 3\).* and \(2, 3\).* network 1"),
        ([nn.Linear(3, 1), nn.Linear(3, 1, bias=False)], "'bias' .* absent in network 1"),
        ([nn.Linear(3, 1)], "two networks or more"),
        ([nn.Linear(3, 1).state_dict()] * 2, "Load a state_dict"),
        ([nn.Linear(3, 1)] * 2, "one network many times"),
    ],
)
def test_a_list_of_unlike_things_is_refused(nets, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mcd.adopt(nets, torch.randn(5, 3), torch.randn(5))
