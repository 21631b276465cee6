"""The curvature against closed forms, plain autograd and laplace-torch."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd
from pyro_mcd.curvature import precision, structure
from pyro_mcd.curvature.fisher import Fisher
from pyro_mcd.likelihoods.base import as_likelihood

POINT = {"guide": "laplace", "standardise": False, "compile": False, "lengthscale": 1.5}


def small_network(outputs, width=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, outputs)).double()


def jacobians(net, x):
    """(rows, outputs, weights), by plain autograd."""

    def row(value):
        found = torch.autograd.grad(value, [*net.parameters()], retain_graph=True)
        return torch.cat([part.flatten() for part in found])

    net.requires_grad_()
    return torch.stack([torch.stack([row(v) for v in net(each[None])[0]]) for each in x])


def covariance(curvature):
    basis, shrinkage = curvature.basis.double(), curvature.shrinkage.double()
    root = (torch.eye(basis.shape[1]) - basis.T * shrinkage @ basis) * curvature.scale
    return root.T @ root


@pytest.mark.parametrize("rows", [2, 40])
def test_a_linear_model_gets_its_exact_posterior(line, rows):
    (x, y), new = line(rows), 3 * line(7, seed=1)[0]
    net, noise = nn.Linear(3, 1).double(), mcd.Gaussian(tau=4.0)
    posterior = mcd.fit(x, y, net=net, likelihood=noise, steps=1000, **POINT)
    design, at = np.c_[x, np.ones(rows)], np.c_[new, np.ones(7)]
    sigma = np.linalg.inv(4 * design.T @ design + 1.5**2 * np.eye(4))
    mean, spread = at @ sigma @ design.T @ y * 4, at @ sigma @ at.T

    prediction = posterior.predict(new)
    np.testing.assert_allclose(prediction.mean, mean, atol=0.01)
    np.testing.assert_allclose(np.cov(prediction.mean_draws().T, ddof=0), spread, rtol=1e-6)
    exact = stats.norm(prediction.mean, np.sqrt(spread.diagonal() + 0.25))
    np.testing.assert_allclose(prediction.std, exact.std(), rtol=1e-6)
    np.testing.assert_allclose(prediction.interval(0.9), exact.interval(0.9), rtol=1e-6)
    # Far in the tail, where no draw lies.
    np.testing.assert_allclose(prediction.log_prob(mean + 40), exact.logpdf(mean + 40), rtol=1e-6)
    assert posterior.curvature.prior_precision == pytest.approx(1.5**2)
    assert posterior.settings.curvature == "full"


def test_standardising_changes_only_the_units_of_the_prior(line):
    x, y = line(30)
    x, y, options = 100 + x * [1, 10, 0.1], 1000 * y, POINT | {"standardise": True}
    posterior = mcd.fit(x, y, hidden=(), likelihood="gaussian", steps=50, **options)
    design = np.c_[(x - x.mean(0)) / x.std(0), np.ones(30)]
    sigma = np.linalg.inv(posterior.tau * design.T @ design + 1.5**2 / y.var() * np.eye(4))
    expected = np.sqrt((design @ sigma @ design.T).diagonal())
    np.testing.assert_allclose(posterior.predict(x).epistemic_std, expected, rtol=1e-4)


@pytest.mark.parametrize("rows", [8, 60])
@pytest.mark.parametrize(
    "name", ["gaussian", "heteroscedastic", "heteroscedastic-t", "poisson", "bernoulli"]
)
def test_every_likelihood_gets_its_gauss_newton_matrix(line, name, rows):
    x = line(rows)[0]
    y = {"poisson": np.abs(x[:, :2]).round(), "bernoulli": x[:, :2] > 0}.get(name, x[:, :2])
    scales = {"net.0.weight": 3.0, "net.2.bias": 0.5}
    net = small_network(4 if "hetero" in name else 2)
    options = POINT | {"guide": "map", "lengthscale": scales}
    pure = mcd.fit(x, y, net=net, likelihood=name, steps=30, **options)
    found = pure.with_curvature(x, y).curvature

    mean = small_network(net[2].out_features)
    for name_, parameter in mean.named_parameters():
        parameter.data = pure.guide.mean_weights([f"net.{name_}"])[0]
    with torch.no_grad():
        noise = pure.model.likelihood(mean(torch.tensor(x)))
        information = noise.variance if name in ("poisson", "bernoulli") else noise.scale**-2
        information = information * (6 / 8 if name.endswith("-t") else 1)
    j = jacobians(mean, torch.tensor(x))[:, :2]
    sizes = [(scales.get(f"net.{n}", 1.0) ** 2, p.numel()) for n, p in mean.named_parameters()]
    prior = torch.cat([torch.full((size,), value) for value, size in sizes]).diag()
    expected = torch.linalg.inv(torch.einsum("rop,ro,roq->pq", j, information, j) + prior)
    torch.testing.assert_close(covariance(found), expected, rtol=1e-4, atol=1e-7)
    assert found.outputs.tolist() == [True, True, False, False][: net[2].out_features]
    assert found.prior_precision is None


def test_the_noise_that_a_network_gives_is_not_moved(line):
    x, y = line()
    options = POINT | {"guide": "map", "likelihood": "heteroscedastic"}
    pure = mcd.fit(x, y, net=small_network(2), steps=50, **options)
    before, after = (p.predict(5 * x) for p in (pure, pure.with_curvature(x, y)))
    np.testing.assert_allclose(after.aleatoric_std, before.aleatoric_std)
    np.testing.assert_allclose(after.mean, before.mean, atol=1e-9)
    assert (after.epistemic_std > 0.05).all()


@given(st.lists(st.floats(-8, 8), min_size=2, max_size=5))
def test_the_root_for_classes_squares_to_their_information(logits):
    output = torch.tensor([logits], dtype=torch.float64)
    fisher, probs = Fisher(as_likelihood("categorical"), output), output[0].softmax(0)
    root = torch.cat([fisher.root_times(unit[None]) for unit in torch.eye(len(logits))])
    torch.testing.assert_close(root.T @ root, probs.diag() - probs.outer(probs))


def test_the_information_of_any_other_likelihood_is_sampled():
    class Waiting(mcd.Likelihood):
        def forward(self, output):
            return dist.Gamma(3.0, (-output[..., :1] - 2 * output[..., 1:]).exp())

    fisher = Fisher(Waiting(), torch.randn(20, 2))
    root = torch.stack([fisher.root_times(unit.expand(20, 2)) for unit in torch.eye(2)], 1)
    expected = 3 * torch.tensor([[1.0, 2.0], [2.0, 4.0]]).double()
    torch.testing.assert_close((root.mT @ root).mean(0), expected, rtol=0.04, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_it_agrees_with_laplace_torch(line, task):
    laplace = pytest.importorskip("laplace")
    (x, y), new = line(50), torch.tensor(2 * line(9, seed=1)[0])
    if task == "regression":
        y, noise, extra = y[:, None], mcd.Gaussian(tau=4.0), {"sigma_noise": 0.5}
    else:
        y, noise, extra = np.digitize(y, [-1, 1]), "categorical", {}
    net = small_network(1 if task == "regression" else 3)
    posterior = mcd.fit(x, y, net=net, likelihood=noise, steps=200, **POINT)
    for name, parameter in net.named_parameters():
        parameter.data = posterior.guide.mean_weights([f"net.{name}"])[0]
    peer = laplace.Laplace(net, task, "all", "full", prior_precision=1.5**2, **extra)
    peer.fit(DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 25))
    torch.testing.assert_close(
        covariance(posterior.curvature), peer.posterior_covariance, rtol=1e-4, atol=1e-7
    )
    if task == "regression":
        expected = peer(new, pred_type="glm")[1].sqrt().view(-1, 1).detach()
        np.testing.assert_allclose(posterior.predict(new).epistemic_std, expected, rtol=1e-4)
    else:
        expected = peer(new, pred_type="glm", link_approx="mc", n_samples=40_000).detach()
        np.testing.assert_allclose(posterior.predict(new, 40_000).probs, expected, atol=0.012)


def test_the_evidence_sets_the_prior_unless_the_user_has(line):
    x, y = line()
    options = {"guide": "map", "net": small_network(1), "standardise": False, "steps": 30}
    pure = mcd.fit(x, y, **options)
    j = jacobians(pure.mean_network(), torch.tensor(x))[:, 0]
    values = torch.linalg.eigvalsh(pure.tau * j.T @ j)
    norm, prior = sum(p.square().sum() for p in pure.mean_network().parameters()), 1.0
    for _ in range(200):
        prior = ((values / (values + prior)).sum() / norm).item()
    assert pure.with_curvature(x, y).curvature.prior_precision == pytest.approx(prior / 4, 1e-4)
    assert pure.with_curvature(x, y, curvature_prior=7.0).curvature.prior_precision == 7


@pytest.mark.parametrize("classes", [0, 3])
def test_the_cheaper_structures_approach_their_own_closed_forms(line, monkeypatch, classes):
    x, y = line(1500)
    y = np.array(list("abc"))[np.digitize(y, [-1, 1])] if classes else y
    options = POINT | {"guide": "map", "net": small_network(classes or 1, width=60)}
    pure = mcd.fit(x, y, steps=100, **options)
    exact = covariance(pure.with_curvature(x, y, curvature="full").curvature)

    diagonal = pure.with_curvature(x, y, curvature="diagonal").curvature.scale ** -2
    ratios = diagonal / torch.linalg.inv(exact).diagonal()
    assert 0.7 < ratios.min() < ratios.max() < 1.4

    monkeypatch.setattr(structure, "MAX_RANK", 130)
    sketched = pure.with_curvature(x, y)
    assert sketched.settings.curvature == "low-rank"
    j = jacobians(pure.mean_network(), torch.tensor(np.r_[x[:30], 4 * x[:30]]))[:, 0]
    ratios = (j @ covariance(sketched.curvature) * j).sum(1) / (j @ exact * j).sum(1)
    assert ratios.mean() == pytest.approx(1, abs=0.08)
    assert 0.65 < ratios.min() < ratios.max() < 1.5


def test_a_long_diagonal_gets_the_same_prior_from_its_bins(line, monkeypatch):
    x, y = line(30)
    pure = mcd.fit(x, y, net=small_network(1, width=40), steps=30, **POINT | {"guide": "map"})
    options = {"curvature": "diagonal", "curvature_prior": "evidence"}
    exact = pure.with_curvature(x, y, **options).curvature
    monkeypatch.setattr(precision, "MOST_VALUES", 100)
    binned = pure.with_curvature(x, y, **options).curvature
    assert binned.prior_precision == pytest.approx(exact.prior_precision, rel=0.01)
    assert exact.effective_parameters <= 15
