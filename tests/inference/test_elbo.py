"""Every fast path optimises the ELBO that stock Pyro does."""

import math

import pyro
import pytest
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoDiagonalNormal, AutoNormal
from torch import nn
from torch.distributions import kl_divergence

import pyro_mcd as mcd
from pyro_mcd.inference.elbo import elbo_terms
from pyro_mcd.inference.layer_uses import per_example_uses

pytestmark = pytest.mark.usefixtures("float64")

GUIDES = {
    "dropout": lambda model: mcd.AutoDropout(model, 0.3, scale=0.3),
    "mean-field": lambda model: mcd.AutoMeanField(model, init_scale=0.3),
    "mixture": lambda model: mcd.AutoMixture(model, 0.3, init_scale=0.3),
}


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2, bias=False))


def flat_gradient(loss, *modules):
    leaves = [p for module in modules for p in module.parameters() if p.requires_grad]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, leaves)])


@pytest.mark.parametrize(
    ("make_guide", "stock"),
    [(make, TraceMeanField_ELBO) for make in GUIDES.values()]
    + [(AutoNormal, Trace_ELBO), (AutoDiagonalNormal, Trace_ELBO)],
)
def test_the_same_seed_gives_stock_pyros_loss_and_gradient(make_guide, stock):
    model = mcd.BNN(network(), "learned", data_size=30)
    guide, x, y = make_guide(model), torch.randn(7, 3), torch.randn(7, 2)
    guide(x, y)
    pyro.set_rng_seed(1)
    expected = stock().differentiable_loss(model, guide, x, y)
    if stock is TraceMeanField_ELBO:  # It inherits the sampled `differentiable_loss`.
        pyro.set_rng_seed(1)
        expected = stock()._differentiable_loss_particle(
            *stock()._get_trace(model, guide, (x, y), {})
        )[1]
    pyro.set_rng_seed(1)
    terms = elbo_terms(model, guide, x, y)
    loss = terms.kl - terms.log_likelihood
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        flat_gradient(loss, model, guide), flat_gradient(expected, model, guide)
    )


@pytest.mark.parametrize(
    "make_guide", [GUIDES["mean-field"], lambda model: mcd.AutoConcreteDropout(model, 0.3)]
)
def test_the_kl_of_all_sites_has_the_second_derivatives_of_torchs(make_guide):
    model = mcd.BNN(network(), "learned")
    guide, x = make_guide(model), torch.randn(7, 3)
    model.log_prior_scales.data.normal_()
    leaves, priors = [model.log_prior_scales, *guide.parameters()], model.priors()
    apart = sum(kl_divergence(q, priors[site]) for site, q in guide.distributions().items())

    def twice(kl):
        gradients = torch.autograd.grad(kl, leaves, create_graph=True)
        return torch.autograd.grad(sum(each.sin().sum() for each in gradients), leaves)

    torch.testing.assert_close(twice(elbo_terms(model, guide, x, x[:, :2]).kl), twice(apart))


@pytest.mark.parametrize("spread", [0.0, 0.01])
@pytest.mark.parametrize("lengthscale", [0.7, 3.0, 30.0])
def test_a_large_kl_near_the_prior_keeps_its_digits_in_single_precision(lengthscale, spread):
    net = mcd.bayesian(nn.Linear(500, 200, bias=False), "mean-field", lengthscale=lengthscale)
    loc, log_scale = net.float().parameters()
    loc.data.zero_()
    log_scale.data.normal_(-math.log(lengthscale), spread)
    ratio = log_scale.double().exp() * lengthscale
    expected = ((ratio**2 - 1) / 2 - ratio.log()).sum().item()
    assert 0 <= net.kl().item() == pytest.approx(expected, abs=0.03)


def repeated(model, guide, x, y, per_example, count):
    """Loss and gradient, for `count` independent draws."""
    rows = []
    for _ in range(count):
        terms = elbo_terms(model, guide, x, y, per_example=per_example)
        loss = terms.kl - terms.log_likelihood
        rows.append(torch.cat([loss.detach()[None], flat_gradient(loss, guide)]))
    return torch.stack(rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", GUIDES)
def test_per_example_noise_has_stock_pyros_expectation(name):
    model = mcd.BNN(network(), likelihood=mcd.Gaussian(1.0), data_size=4)
    guide, x, y = GUIDES[name](model), torch.randn(4, 3), torch.randn(4, 2)
    sites = per_example_uses(model, guide, x)
    assert set(sites) == set(model.sites)
    ours = repeated(model, guide, x.repeat(50, 1), y.repeat(50, 1), sites, 200)
    stock = TraceMeanField_ELBO(40_000, 1, vectorize_particles=True)
    loss = stock.loss_and_grads(model, guide, x, y)
    expected = torch.cat([torch.tensor([loss]), *(p.grad.flatten() for p in guide.parameters())])
    error = ours.std(0) / 200**0.5
    assert ((ours.mean(0) - expected).abs() < 4 * error + 0.05).all()


def test_per_example_noise_lowers_the_gradients_variance():
    model = mcd.BNN(network())
    guide, x = mcd.AutoDropout(model, 0.3), torch.randn(128, 3)
    shared, own = (
        repeated(model, guide, x, x[:, :2], s, 60) for s in ({}, per_example_uses(model, guide, x))
    )
    assert own[:, 1:].var(0).sum() < shared[:, 1:].var(0).sum() / 3


def test_a_zero_input_has_finite_gradients_and_no_added_noise():
    model = mcd.BNN(nn.Linear(3, 2, bias=False), likelihood=mcd.Gaussian(1e18)).float()
    x = torch.zeros(5, 3, dtype=torch.float32)
    guide = mcd.AutoMeanField(model)
    values = repeated(model, guide, x, x[:, :2], per_example_uses(model, guide, x), 2)
    assert values.isfinite().all()
    assert values[0, 0] == values[1, 0]


class Irregular(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.by_position, self.transposed = (nn.Linear(3, 3) for _ in range(3))
        self.fixed_input, self.plain = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, x):
        x = self.twice(self.twice(x)) @ self.transposed.weight.T + self.transposed.bias
        x = x + self.fixed_input(torch.eye(3)).sum(0)
        return self.plain(self.by_position(x[:, None].expand(-1, 2, -1)).mean(1))


def test_only_weights_that_a_layer_applies_to_the_examples_get_per_example_noise():
    model, x = mcd.BNN(Irregular()), torch.randn(3, 3)
    sites = per_example_uses(model, mcd.AutoDropout(model), x)
    assert {site: use.once for site, use in sites.items()} == {
        "net.twice.weight": False,
        "net.by_position.weight": False,
        "net.plain.weight": True,
        "net.plain.bias": True,
    }
    wrong = {"net.twice.weight": sites["net.plain.weight"]}
    with pytest.raises(RuntimeError, match="uses its weights differently"):
        elbo_terms(model, mcd.AutoDropout(model), x, x[:, 0], per_example=wrong)
