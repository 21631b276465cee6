import math

import pyro.distributions as dist
import pytest
import torch

import pyro_mcd as mcd

pytestmark = pytest.mark.usefixtures("float64")


def components(width):
    return torch.tensor([0.5, 0.3, 0.2]), torch.randn(3, width), 0.2 + 0.3 * torch.rand(3, width)


def test_entropy_and_kl_match_monte_carlo():
    weights, locs, scales = components(30)
    mixture = torch.distributions.MixtureSameFamily(
        dist.Categorical(weights), dist.Normal(locs, scales).to_event(1)
    )
    w = mixture.sample((40_000,))
    log_q, log_prior = mixture.log_prob(w), dist.Normal(0.0, 2.0).log_prob(w).sum(-1)
    assert mcd.mixture_entropy(weights, locs, scales) == pytest.approx(
        -log_q.mean().item(), abs=0.08
    )
    kl = mcd.mixture_kl(weights, locs, scales, lengthscale=0.5)
    assert kl == pytest.approx((log_q - log_prior).mean().item(), abs=0.08)


def test_the_printed_equation_lacks_only_the_priors_constant():
    arguments = components(7)
    gap = mcd.mixture_kl(*arguments) - mcd.mixture_kl_as_printed(*arguments)
    assert gap == pytest.approx(3.5 * math.log(2 * math.pi))


@pytest.mark.parametrize("rate", [0.0, 0.2])
def test_two_components_are_a_row_mixture(rate):
    loc = torch.randn(6)
    general = mcd.mixture_kl(torch.tensor([1 - rate, rate]), torch.stack([loc, 0 * loc]), 0.1, 2.0)
    prior = dist.Normal(0.0, 0.5).expand([6]).to_event(1)
    assert general == pytest.approx(
        torch.distributions.kl_divergence(mcd.RowMixture(loc, 0.1, rate), prior).item()
    )


def test_weights_must_sum_to_one():
    with pytest.raises(ValueError, match="sum to 1"):
        mcd.mixture_kl(torch.tensor([0.5, 0.6]), torch.ones(2, 3), torch.ones(2, 3))
