"""The KL condition: the ELBO's gradient is that of ordinary dropout with weight decay."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import TraceMeanField_ELBO
from torch import nn
from torch.nn import functional

import pyro_mcd as mcd
from pyro_mcd.inference.elbo import elbo_terms
from pyro_mcd.inference.layer_uses import per_example_uses

ROWS, OUTPUTS, TAU, LENGTHSCALE, RATES = 11, 3, 4.0, 0.7, (0.2, 0.35)

LOSSES = {
    "mse": functional.mse_loss,
    "squared-error": lambda f, y: (f - y).square().sum(1).mean(),
    "half-squared-error": lambda f, y: (f - y).square().sum(1).mean() / 2,
    "cross-entropy": functional.cross_entropy,
}
# The negative ELBO over N is this multiple of each training objective.
MULTIPLES = {
    "mse": TAU * OUTPUTS / 2,
    "squared-error": TAU / 2,
    "half-squared-error": TAU,
    "cross-entropy": 1,
}


class GivenMasks:
    """Noise that keeps exactly the units that `nn.Dropout` kept, with no Gaussian part."""

    def __init__(self, masks):
        self.masks = iter(masks)

    def uniform(self, shape, like):
        return next(self.masks).double()

    def normal(self, shape, like):
        return torch.zeros(shape)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("applied_by", ["optimizer", "penalty"])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_elbo_has_the_gradient_of_an_nn_dropout_loop(loss, applied_by):
    classifies = loss == "cross-entropy"
    x = torch.randn(ROWS, 4)
    y = torch.randint(OUTPUTS, (ROWS,)) if classifies else torch.randn(ROWS, OUTPUTS)
    first, second = nn.Linear(4, 6), nn.Linear(6, OUTPUTS)
    plain = nn.Sequential(nn.Dropout(RATES[0]), first, nn.Tanh(), nn.Dropout(RATES[1]), second)
    parameters = [first.weight, first.bias, second.weight, second.bias]
    rates = [RATES[0], 0, RATES[1], 0]

    net = copy.deepcopy(nn.Sequential(first, nn.Tanh(), second))
    for parameter, rate in zip(net.parameters(), rates, strict=True):
        parameter.data /= 1 - rate
    model = mcd.BNN(net, LENGTHSCALE, "categorical" if classifies else mcd.Gaussian(TAU))
    guide = mcd.AutoDropout(model, {"net.0.weight": RATES[0], "net.2.weight": RATES[1]})

    masks = []
    for dropout in (plain[0], plain[3]):
        dropout.register_forward_hook(lambda _, __, output: masks.append(output != 0))
    decays = [
        mcd.WeightDecay(
            rows=ROWS, drop_rate=rate, loss=loss, outputs=OUTPUTS, applied_by=applied_by
        ).decay(LENGTHSCALE, 1 if classifies else TAU)
        for rate in rates
    ]
    objective = LOSSES[loss](plain(x), y)
    groups = [{"params": [p], "weight_decay": d} for p, d in zip(parameters, decays, strict=True)]
    if applied_by == "penalty":
        objective += sum(g.pop("weight_decay") * g["params"][0].square().sum() for g in groups)
    before = [parameter.detach().clone() for parameter in parameters]
    objective.backward()
    torch.optim.SGD(groups, lr=1.0).step()

    terms = elbo_terms(
        model,
        guide,
        x,
        y,
        noise=GivenMasks(masks),
        per_example=per_example_uses(model, guide, x),
    )
    gradients = torch.autograd.grad(terms.kl - terms.log_likelihood, list(guide.parameters()))
    for gradient, old, new, rate in zip(gradients, before, parameters, rates, strict=True):
        torch.testing.assert_close(gradient / (1 - rate) / (ROWS * MULTIPLES[loss]), old - new)


@pytest.mark.usefixtures("float64")
def test_a_narrow_guide_under_stock_pyro_is_unscaled_dropout():
    x, y, net = torch.randn(ROWS, 4), torch.randn(ROWS, 2), nn.Linear(4, 2, bias=False)
    model = mcd.BNN(net, LENGTHSCALE, mcd.Gaussian(TAU))
    guide = mcd.AutoDropout(model, 0.4, scale=1e-12)
    kept = poutine.seed(guide, rng_seed=3)(x, y)["net.weight"][0].abs() > 1e-9
    assert 0 < kept.sum() < 4
    TraceMeanField_ELBO().loss_and_grads(model, poutine.seed(guide, rng_seed=3), x, y)
    layer = mcd.WeightDecay(
        rows=ROWS, drop_rate=0.4, loss="half-squared-error", rescaled=False, applied_by="penalty"
    )
    penalty = layer.decay(LENGTHSCALE, TAU) * net.weight.square().sum()
    (LOSSES["half-squared-error"](net(x * kept), y) + penalty).backward()
    torch.testing.assert_close(next(guide.parameters()).grad / (ROWS * TAU), net.weight.grad)


@given(
    loss=st.sampled_from(["mse", "squared-error", "half-squared-error"]),
    rate=st.floats(0, 0.95),
    rescaled=st.booleans(),
    lengthscale=st.floats(1e-3, 1e3),
    tau=st.floats(1e-3, 1e3),
)
def test_conversions_invert_one_another(loss, rate, rescaled, lengthscale, tau):
    layer = mcd.WeightDecay(rows=50, drop_rate=rate, loss=loss, outputs=2, rescaled=rescaled)
    decay = layer.decay(lengthscale, tau)
    assert layer.lengthscale(decay, tau) == pytest.approx(lengthscale)
    assert layer.tau(decay, lengthscale) == pytest.approx(tau)


def test_cross_entropy_has_no_tau():
    with pytest.raises(ValueError, match="no noise precision"):
        mcd.WeightDecay(rows=5, drop_rate=0.1, loss="cross-entropy").decay(1.0, tau=2.0)
