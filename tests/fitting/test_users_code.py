"""Networks and likelihoods that users write."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, TraceMeanField_ELBO
from pyro.nn import PyroModule
from pyro.optim import Adam
from torch import nn

import pyro_mcd as mcd


class Custom(mcd.Likelihood):
    def __init__(self, make, kind="real"):
        super().__init__()
        self.make, self.kind, self.log_spread = make, kind, nn.Parameter(torch.zeros(1))

    def forward(self, output):
        return self.make(output, self.log_spread.exp())


@pytest.mark.parametrize(
    "likelihood",
    [
        Custom(dist.LogNormal),
        Custom(lambda f, s: dist.Gamma(2 * s, (-f).exp())),
        Custom(lambda f, s: dist.NegativeBinomial(3 * s, logits=f), "count"),
    ],
)
def test_a_custom_likelihoods_interval_matches_its_samples(quick_fit, line, likelihood):
    x, y = line()
    y = np.exp(y / 4) if likelihood.kind == "real" else np.abs(3 * y).round()
    prediction = quick_fit(x, y, likelihood=likelihood).predict(x[:3], draws=20_000)
    expected = np.quantile(prediction.sample(), [0.1, 0.9], axis=0)
    slack = 1 if likelihood.kind == "count" else 0
    np.testing.assert_allclose(prediction.interval(0.8), expected, rtol=0.08, atol=slack)


def test_a_likelihood_without_a_cdf_is_still_compared(line, fixed):
    options = fixed | {"likelihood": Custom(lambda f, s: dist.Beta(s * f.exp(), s))}
    x, y = line()
    table = mcd.compare(x, 1 / (1 + np.exp(y)), ["dropout"], splits=2, **options).table
    assert 0.7 < table.coverage["dropout"] <= 1


def test_a_likelihoods_parameters_train_under_stock_svi_and_pyro_param_is_refused(quick_fit, line):
    x, y = line()
    model = mcd.BNN(nn.Linear(3, 1), likelihood=Custom(dist.Laplace))
    svi = SVI(model, mcd.AutoDropout(model), Adam({"lr": 0.1}), TraceMeanField_ELBO())
    svi.step(torch.tensor(x).float(), torch.tensor(10 * y).float())
    assert model.likelihood.log_spread.item() == pytest.approx(0.1)
    stored = Custom(lambda f, _: dist.Normal(f, pyro.param("sigma", torch.ones(()))))
    with pytest.raises(ValueError, match=r"pyro\.param for \['sigma'\]"):
        quick_fit(x, y, likelihood=stored)
    assert not pyro.get_param_store().keys()


def test_a_fitted_likelihood_can_be_used_again(quick_fit, line):
    x, y = line()
    first = quick_fit(x, 10 * y + 100)
    second = quick_fit(x, 10 * y + 100, likelihood=first.model.likelihood)
    np.testing.assert_array_equal(second.predict(x).mean, first.predict(x).mean)


def normalised():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def test_a_frozen_backbone_keeps_its_statistics_and_the_head_gets_the_later_rate(quick_fit, line):
    net = normalised()
    net[1].running_mean.fill_(5)
    net[:2].requires_grad_(False)
    fitted = quick_fit(*line(), net=net, drop_rate=(0.0, 0.25))
    assert (fitted.model.net[1].running_mean == 5).all()
    assert fitted.guide.drop_rates() == {"net.2.weight": 0.25}


def test_stock_predictive_does_not_train_batch_norm():
    model = mcd.BNN(normalised())
    Predictive(model, guide=mcd.AutoDropout(model), num_samples=2)(torch.randn(5, 3) + 100)
    assert (model.net[1].running_mean == 0).all()
    assert model.net[1].training


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(4, 1), nn.Linear(3, 4)

    def forward(self, x):
        return self.last(self.first(x + 0.1 * torch.randn_like(x))).squeeze()


def test_the_input_layer_is_the_one_that_runs_first_and_own_noise_is_seeded(quick_fit, line):
    x, y = line()
    fitted = quick_fit(x, y, net=Backwards(), drop_rate=(0.0, 0.25))
    assert fitted.guide.drop_rates() == {"net.first.weight": 0.0, "net.last.weight": 0.25}
    np.testing.assert_array_equal(*(fitted.predict(x, draws=3).mean for _ in range(2)))


def test_a_final_activation_is_caught(quick_fit, line):
    x, y = line()
    with pytest.raises(ValueError, match="ends in a Softmax"):
        quick_fit(x, y > 0, net=nn.Sequential(nn.Linear(3, 2), nn.Softmax(1)))
    with pytest.warns(mcd.Notice, match="ends in a Softplus"):
        quick_fit(x, y, net=nn.Sequential(nn.Linear(3, 1), nn.Softplus(), nn.Flatten(0)))


def test_a_pyro_module_is_refused():
    with pytest.raises(ValueError, match="PyroModule"):
        mcd.BNN(PyroModule[nn.Linear](3, 1))
