import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch.distributions import kl_divergence

import pyro_mcd as mcd
from pyro_mcd.family.entropy import bernoulli_entropy


def prior(shape, loc=0.0, scale=1.0):
    return dist.Normal(loc, scale).expand(shape).to_event(1)


def sampled_kl(q, p, count=200_000):
    w = q.sample((count,))
    terms = q.log_prob(w) - p.log_prob(w)
    return terms.mean(0), terms.std(0) / math.sqrt(count)


@pytest.mark.usefixtures("float64")
def test_log_prob_matches_scipy():
    loc, scale, rate = torch.randn(3, 5), torch.rand(3, 5) + 0.3, torch.tensor([0.0, 0.2, 0.7])
    value = torch.randn(4, 3, 5)
    kept, dropped = (stats.norm.pdf(value, centre, scale).prod(-1) for centre in (loc, 0))
    expected = np.log((1 - rate.numpy()) * kept + rate.numpy() * dropped)
    np.testing.assert_allclose(mcd.RowMixture(loc, scale, rate).log_prob(value), expected)


def test_whole_rows_are_dropped_at_the_rate():
    dropped = mcd.RowMixture(torch.ones(3, 5), 1e-3, 0.2).sample((20_000,)).abs() < 0.5
    assert torch.equal(dropped.all(-1), dropped.any(-1))
    assert dropped.float().mean() == pytest.approx(0.2, abs=0.006)
    assert (dropped[:, 0, 0] & dropped[:, 1, 0]).float().mean() == pytest.approx(0.04, abs=0.005)


def test_moments_match_samples():
    q = mcd.RowMixture(torch.randn(2, 4), 0.3, torch.tensor([0.1, 0.6]))
    w = q.sample((200_000,))
    torch.testing.assert_close(q.mean, w.mean(0), atol=0.01, rtol=0)
    torch.testing.assert_close(q.variance, w.var(0), atol=0.01, rtol=0.01)


def test_rows_along_another_axis_are_the_transpose():
    loc, rate, value = torch.randn(3, 5), torch.tensor([0.1, 0.2, 0.3]), torch.randn(3, 5)
    plain = mcd.RowMixture(loc, 0.8, rate, "exact")
    turned = mcd.RowMixture(loc.T, 0.8, rate, "exact", row_dims=(-2,), event_dims=2)
    torch.testing.assert_close(turned.log_prob(value.T), plain.log_prob(value).sum())
    torch.testing.assert_close(turned.mean.T, plain.mean)
    torch.testing.assert_close(
        kl_divergence(turned, prior([5, 3]).to_event(1)), kl_divergence(plain, prior([3, 5])).sum()
    )


def test_expand_keeps_the_class_and_its_kl():
    q = mcd.RowMixture(torch.randn(3, 5), 0.1, 0.2, "exact")
    wide = q.expand([7, 3])
    assert wide.sample((2,)).shape == (2, 7, 3, 5)
    assert wide.mean.shape == wide.variance.shape == (7, 3, 5)
    assert wide.log_prob(q.sample()).shape == (7, 3)
    expected = kl_divergence(q, prior([3, 5]))
    torch.testing.assert_close(kl_divergence(wide, prior([3, 5])), expected.expand(7, 3))
    whole = kl_divergence(q.to_event(1), prior([3, 5]).to_event(1))
    torch.testing.assert_close(whole, expected.sum())
    with pyro.plate("copies", 4, dim=-2):
        assert pyro.sample("w", q).shape == (4, 3, 5)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("form", "width", "scale"), [("analytic", 20, 0.05), ("exact", 2, 0.8)])
def test_kl_matches_monte_carlo(form, width, scale):
    q = mcd.RowMixture(torch.randn(3, width), scale, 0.3, form)
    p = prior([3, width], 0.4, 1.7)
    estimate, error = sampled_kl(q, p, 100_000)
    assert ((kl_divergence(q, p) - estimate).abs() < 4 * error).all()


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("mean", [0.0, 0.2, 1.0, 2.5])
def test_exact_kl_matches_quadrature(mean):
    def integrand(w):
        q = 0.8 * stats.norm.pdf(w, mean, 0.5) + 0.2 * stats.norm.pdf(w, 0, 0.5)
        return q * (np.log(q) - stats.norm.logpdf(w))

    q = mcd.RowMixture(torch.tensor([mean]), 0.5, 0.2, "exact")
    expected = integrate.quad(integrand, -6, 8)[0]
    assert kl_divergence(q, prior([1])).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.usefixtures("float64")
def test_the_analytic_error_vanishes_as_rows_lengthen():
    errors = []
    for width in (1, 4, 16, 64, 256):
        loc, p = torch.randn(200, width), prior([200, width])
        exact, analytic = (
            kl_divergence(mcd.RowMixture(loc, 1.0, 0.3, form), p) for form in ("exact", "analytic")
        )
        errors.append((exact - analytic).mean().item())
    assert errors == sorted(errors, reverse=True)
    assert errors[0] > 0.3
    assert errors[-1] < 1e-6


@given(
    seed=st.integers(0, 1000),
    width=st.integers(1, 9),
    rate=st.floats(0, 0.99),
    scale=st.floats(1e-3, 3),
)
def test_exact_kl_lies_within_one_bernoulli_entropy_above_analytic(seed, width, rate, scale):
    loc = torch.tensor(np.random.default_rng(seed).normal(size=(2, width)))
    p = prior([2, width], torch.zeros((), dtype=loc.dtype))
    exact = kl_divergence(mcd.RowMixture(loc, scale, rate, "exact"), p)
    gap = exact - kl_divergence(mcd.RowMixture(loc, scale, rate), p)
    assert (exact > -1e-5).all()
    assert ((gap > -1e-9) & (gap < stats.entropy([rate, 1 - rate]) + 1e-5)).all()


@pytest.mark.parametrize("form", ["analytic", "exact"])
def test_a_zero_rate_is_gaussian_and_zeros_have_finite_gradients(form):
    loc = torch.tensor([[0.0, 0.0], [1.0, -2.0]], requires_grad=True)
    rate = torch.zeros(2, requires_grad=True)
    q, gaussian = mcd.RowMixture(loc, 0.3, rate, form), dist.Normal(loc, 0.3).to_event(1)
    kl, log_prob = kl_divergence(q, prior([2, 2])), q.log_prob(torch.ones(2))
    torch.testing.assert_close(kl, kl_divergence(gaussian, prior([2, 2])))
    torch.testing.assert_close(log_prob, gaussian.log_prob(torch.ones(2)))
    kl = kl + kl_divergence(mcd.RowMixture(loc, 0.3, 0.2, form), prior([2, 2]))
    assert all(g.isfinite().all() for g in torch.autograd.grad((kl + log_prob).sum(), [loc, rate]))


@pytest.mark.parametrize("learned", [False, True])
def test_entropy_of_a_tiny_rate_in_float32(learned):
    entropy = bernoulli_entropy(torch.tensor(1e-9, requires_grad=learned)).item()
    assert entropy == pytest.approx(1e-9 * (1 - math.log(1e-9)), rel=1e-4, abs=0)


def test_a_long_row_near_the_prior_keeps_its_digits_in_float32():
    scale = 1 + 1e-3 * torch.randn(100_000)
    kl = kl_divergence(mcd.RowMixture(torch.zeros(100_000), scale, 0.0), prior([100_000]))
    wide = scale.double()
    assert kl.item() == pytest.approx(((wide**2 - 1) / 2 - wide.log()).sum().item(), rel=1e-3)


def test_a_hard_mask_refuses_a_learnable_rate():
    with pytest.raises(ValueError, match="trained by the KL alone"):
        mcd.RowMixture(torch.ones(2), 0.1, torch.tensor(0.2, requires_grad=True)).rsample()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((0.1, 1.0), r"drop_rate.*\[0, 1\)"),
        ((0.1, -0.1), "drop_rate"),
        ((0.1, math.nan), "drop_rate"),
        ((0.1, torch.tensor([0.1, 1.0, 0.1])), "drop_rate"),
        ((0.1, torch.full((5,), 0.1)), "one per row"),
        ((0.1, torch.full((3, 1), 0.1)), "one per row"),
        ((0.0, 0.1), "scale"),
        ((0.1, 0.1, "sampled"), "kl must be"),
    ],
)
def test_bad_parameters_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.RowMixture(torch.ones(3, 5), *arguments)
