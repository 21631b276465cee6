import copy
import math
import pickle

import numpy as np
import pyro
import pytest
import torch
from cuda_stand_in import cuda_stand_in
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO, TraceMeanField_ELBO
from scipy import special, stats
from torch import nn
from torch.nn import functional

import pyro_mcd as mcd
from pyro_mcd.inference.elbo import elbo_terms
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.likelihoods.location_scale import NOISE_FLOOR, START_NOISE
from pyro_mcd.likelihoods.named import LIKELIHOODS
from pyro_mcd.models.mlp import ACTIVATIONS, MLP


def network(outputs=1):
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs))


def loss(model, guide, *args):
    return TraceMeanField_ELBO().loss(model, poutine.seed(guide, rng_seed=1), *args)


@pytest.mark.usefixtures("float64")
def test_batch_losses_average_to_the_full_loss():
    x, y = torch.randn(100, 3), torch.randn(100)
    model = mcd.BNN(network(), data_size=100)
    guide = mcd.AutoDropout(model, 0.2)
    batches = zip(x.split(32), y.split(32), strict=True)
    mean = sum(len(xb) * loss(model, guide, xb, yb) for xb, yb in batches) / 100
    assert mean == pytest.approx(loss(model, guide, x, y))


@pytest.mark.usefixtures("float64")
def test_the_elbo_at_the_exact_posterior_is_the_log_evidence():
    x, y = torch.linalg.qr(torch.randn(9, 3)).Q * torch.tensor([1.0, 2.0, 3.0]), torch.randn(9)
    model = mcd.BNN(nn.Linear(3, 1, bias=False), lengthscale=2.0, likelihood=mcd.Gaussian(5.0))
    guide = mcd.AutoMeanField(model)
    precision = 4 + 5 * x.square().sum(0)
    loc, log_scale = guide.parameters()
    loc.data[0], log_scale.data[0] = 5 * x.T @ y / precision, -precision.log() / 2
    evidence = stats.multivariate_normal(cov=x @ x.T / 4 + torch.eye(9) / 5).logpdf(y)
    assert -Trace_ELBO().loss(model, guide, x, y) == pytest.approx(evidence)
    analytic = TraceMeanField_ELBO(20_000, 1, vectorize_particles=True).loss(model, guide, x, y)
    assert -analytic == pytest.approx(evidence, abs=0.04)


@pytest.mark.usefixtures("float64")
def test_a_linear_layer_has_one_entropy_per_input_and_its_bias_has_none():
    layer = nn.Linear(3, 5)
    nn.init.zeros_(layer.weight)
    model, x, y = mcd.BNN(layer), torch.randn(2, 3), torch.randn(2, 5)
    low, high = (elbo_terms(model, mcd.AutoDropout(model, p), x, y).kl for p in (0, 0.2))
    assert (low - high).item() == pytest.approx(3 * stats.entropy([0.2, 0.8]))


@pytest.mark.parametrize(("rows", "outputs", "draws"), [(1, 1, 1), (4, 1, 4), (5, 3, 2), (1, 3, 5)])
def test_plain_vectorised_and_parallel_paths_agree(rows, outputs, draws):
    x, y = torch.randn(rows, 3), torch.randn(rows, outputs)
    model = mcd.BNN(network(outputs), likelihood=mcd.Gaussian(1e10), data_size=50)
    guide = mcd.AutoDropout(model, 0.0, scale=1e-9)
    vectorised = TraceMeanField_ELBO(draws, vectorize_particles=True).loss(model, guide, x, y)
    assert vectorised == pytest.approx(loss(model, guide, x, y), rel=1e-4)
    for parallel in (False, True):
        drawn = Predictive(model, guide=guide, num_samples=draws, parallel=parallel)(x, y)["y"]
        torch.testing.assert_close(drawn, model.net(x).expand(draws, -1, -1), atol=1e-3, rtol=0)


def test_flat_targets_do_not_broadcast():
    x, y, model = torch.randn(6, 3), torch.randn(6), mcd.BNN(network())
    guide = mcd.AutoDropout(model)
    assert loss(model, guide, x, y) == loss(model, guide, x, y[:, None])
    with pytest.raises(ValueError, match=r"y has shape \(6, 2\)"):
        loss(model, guide, x, torch.randn(6, 2))


NOISE = START_NOISE + NOISE_FLOOR
SCIPY = {
    "gaussian": lambda f, y: stats.norm.logpdf(y, f, NOISE),
    "student-t": lambda f, y: stats.t.logpdf(y, 5, f, NOISE),
    "heteroscedastic": lambda f, y: stats.norm.logpdf(
        y, f[:, :3], NOISE * np.exp(4 * np.tanh(f[:, 3:] / 4))
    ),
    "heteroscedastic-t": lambda f, y: stats.t.logpdf(
        y, 5, f[:, :3], NOISE * np.exp(4 * np.tanh(f[:, 3:] / 4))
    ),
    "categorical": lambda f, y: special.log_softmax(f, 1)[np.arange(len(y)), y],
    "bernoulli": lambda f, y: stats.bernoulli.logpmf(y, special.expit(f)),
    "poisson": lambda f, y: stats.poisson.logpmf(y, np.exp(f)),
    "negative-binomial": lambda f, y: stats.nbinom.logpmf(y, 1, 1 / (1 + np.exp(f))),
    "log-normal": lambda f, y: stats.lognorm.logpdf(y, NOISE, scale=np.exp(f)),
    "heteroscedastic-log-normal": lambda f, y: stats.lognorm.logpdf(
        y, NOISE * np.exp(4 * np.tanh(f[:, 3:] / 4)), scale=np.exp(f[:, :3])
    ),
    "mixture-density": lambda f, y: mixture_logpdf(f, y),
}


def mixture_logpdf(f, y):
    offsets, spreads, logits = np.split(f[:, 3:].reshape(-1, 3, 12), 3, -1)
    means = f[:, :3, None] + NOISE * (offsets + np.linspace(-1, 1, 4))
    scales, weights = NOISE * np.exp(4 * np.tanh(spreads / 4)), special.softmax(logits, -1)
    body = (weights * stats.norm.pdf(y[..., None], means, scales)).sum(-1)
    tail = stats.norm.pdf(y, (weights * means).sum(-1), 10 * (weights * scales).sum(-1))
    return np.log(0.999 * body + 0.001 * tail)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_likelihoods_match_scipy(name):
    net, x = network(as_likelihood(name).width(3)), torch.randn(7, 3)
    model = mcd.BNN(net, likelihood=name)
    guide = mcd.AutoDropout(model, 0.0, scale=1e-14)
    y = Predictive(model, guide=guide, num_samples=2, parallel=True)(x)["y"][0]
    expected = SCIPY[name](net(x).detach().numpy(), y.numpy()).sum()
    assert elbo_terms(model, guide, x, y).log_likelihood.item() == pytest.approx(expected)


@pytest.mark.parametrize("make_guide", [mcd.AutoDropout, mcd.AutoMeanField, mcd.AutoMixture])
@pytest.mark.parametrize("target", [torch.float64, "cuda"])
@cuda_stand_in()
def test_everything_follows_to(make_guide, target):
    model = mcd.BNN(nn.Sequential(nn.Linear(3, 4, bias=False), nn.Linear(4, 1)), data_size=9)
    model, guide = pickle.loads(pickle.dumps(copy.deepcopy((model, make_guide(model)))))
    x, y = torch.randn(2, 3).to(target), torch.randn(2).to(target)
    with pyro.validation_enabled(False):
        terms = elbo_terms(model.to(target), guide.to(target), x, y)
    for tensor in (*terms, *model.state(), *guide.state_dict().values()):
        assert (tensor.dtype, tensor.device) == (x.dtype, x.device)


class Functional(nn.Linear):
    def forward(self, x):
        return super().forward(functional.dropout(x, 0.5, training=True))


@pytest.mark.parametrize("net", [nn.Sequential(nn.Dropout(), nn.Linear(3, 1)), Functional(3, 1)])
def test_existing_dropout_is_skipped_and_reported(net):
    model, x = mcd.BNN(net), torch.randn(20, 3)
    with pytest.warns(mcd.Notice, match="own dropout is skipped"):
        output = model.outputs(model.initial_weights(), x)
    torch.testing.assert_close(output, functional.linear(x, *net.parameters()))


def test_lengthscales_by_site():
    priors = mcd.BNN(network(), {"net.0.weight": 4.0}).priors()
    assert priors["net.0.weight"].stddev.unique().item() == 0.25
    assert priors["net.2.weight"].log_prob(torch.zeros(1, 5)) == pytest.approx(
        -2.5 * math.log(2 * math.pi)
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("widths", "gate"), [((3, 2), False), ((3, 4, 5, 2), True)])
def test_the_mlps_stacked_pass_equals_its_forward_pass(activation, widths, gate):
    nets, x = [MLP(widths, activation, gate) for _ in range(3)], torch.randn(6, 3)
    with torch.no_grad():
        for net in nets:
            next(net.parameters()).normal_()
        stacked = [torch.stack(p) for p in zip(*(net.parameters() for net in nets), strict=True)]
        torch.testing.assert_close(nets[0].run_each(stacked, x), torch.stack([n(x) for n in nets]))
