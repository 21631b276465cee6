from dataclasses import replace

import arviz
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats
from torch import nn

import pyro_mcd as mcd
from pyro_mcd._utils import arviz_versions
from pyro_mcd._utils.global_state import threads
from pyro_mcd.inference.engine import acceleration
from pyro_mcd.methods.sampling import chains, mclmc, microcanonical, warm_up
from pyro_mcd.methods.sampling.potentials import ModelPotential, NetworkPotential

pytestmark = pytest.mark.filterwarnings("ignore:MCLMC has not converged")
LINEAR = {"guide": "mclmc", "hidden": (), "standardise": False, "chains": 4, "thinning": 5}
SHORT = {"guide": "mclmc", "hidden": (3,), "chains": 3, "samples": 20, "thinning": 25}


@pytest.fixture(autouse=True)
def _short_start(monkeypatch):
    monkeypatch.setitem(NetworkPotential.START, "steps", 10)
    monkeypatch.setitem(ModelPotential.START, "steps", 50)


def quartic(position):
    return (position**4).sum(-1, keepdim=True) / 4, position**3


def state_of(size, field=quartic, dimensions=5):
    position, normal = torch.randn(2, 1, dimensions, generator=torch.manual_seed(0)).double()
    state = warm_up.first_state(position, *field(position), normal)
    state.step_size.fill_(size)
    return state


def test_steps_follow_the_equations_of_motion_and_keep_the_energy_to_third_order():
    def motion(_, point):
        position, velocity = np.split(point, 2)
        force = -(position**3)
        return np.r_[velocity, (force - velocity * (velocity @ force)) / 4]

    state = state_of(0.01)
    exact = integrate.solve_ivp(motion, (0, 1), torch.cat(state[:2], 1)[0], rtol=1e-9).y[:, -1]
    for _ in range(100):
        microcanonical.step(quartic, torch.zeros(1, 5), *state)
    np.testing.assert_allclose(torch.cat(state[:2], 1)[0], exact, atol=1e-4)
    long, short = (microcanonical.step(quartic, torch.zeros(5), *state_of(s)) for s in (0.02, 0.01))
    assert long / short == pytest.approx(8, rel=0.1)


def test_a_step_whose_energy_is_not_finite_is_undone_and_the_next_is_shorter():
    state = state_of(0.1)
    before = state.position.clone()
    error = microcanonical.step(lambda at: quartic(at * np.nan), torch.zeros(1, 5), *state)
    assert state.position.equal(before)
    assert all(tensor.isfinite().all() for tensor in state)
    warm_up.tune_step_size(state, error[None], 0)
    assert state.step_size < 0.06


@pytest.mark.parametrize("size", [6, 40])
def test_the_preconditioner_finds_a_gaussians_covariance_from_a_small_part_of_it(size):
    root = torch.rand(size).double().add(0.2).diag()
    root += torch.randn(size, size).tril(-1) / 2 * (size <= warm_up.MOST_DENSE)
    points = 0.5 * torch.randn(1, 50, size).double() + 3
    state = state_of(0.1, dimensions=size)
    warm_up.renew_preconditioner(state, points, points @ torch.linalg.inv(root @ root.T))
    scale = state.scale[0] if state.scale.dim() == 3 else state.scale[0].diag()
    np.testing.assert_allclose(scale @ scale.T, root @ root.T, atol=0.05, rtol=0.02)


@pytest.fixture(scope="module")
def conjugate(line):
    x, y = line(12)
    options = {"lengthscale": 2.0, "likelihood": mcd.Gaussian(tau=1.0), "samples": 500}
    design = np.c_[x, np.ones(12)]
    covariance = design @ np.linalg.inv(design.T @ design + 4 * np.eye(4)) @ design.T
    return mcd.fit(x, y, **LINEAR | options), x, y, covariance


def test_it_finds_the_conjugate_posterior(conjugate):
    posterior, x, y, covariance = conjugate
    exact = np.random.default_rng(0).multivariate_normal(covariance @ y, covariance, 20_000)
    found = mcd.distance(posterior.predict(x, 2000), exact)
    assert found["mean_error"] < 0.1 * np.sqrt(covariance.diagonal().mean())
    assert found["spread_ratio"] == pytest.approx(1, abs=0.05)
    assert found["correlation_error"] < 0.05
    assert posterior.convergence.converged


def test_arviz_gets_chains_with_their_own_statistics(conjugate):
    posterior, x, y, _ = conjugate
    groups = arviz_versions.datasets(posterior.to_arviz(x, y, draws=200, seed=3, weights=True))
    drawn, lp = groups["posterior"], groups["sample_stats"]["lp"]
    weights = np.concatenate([drawn["net.0.weight"][:, :, 0], drawn["net.0.bias"]], -1)
    expected = stats.norm(0, 0.5).logpdf(weights).sum(-1)
    np.testing.assert_allclose(lp, expected + groups["log_likelihood"]["y"].sum("row"), atol=1e-3)
    assert lp.shape == (4, 50)
    assert float(arviz.rhat(drawn)["mean"].max()) < 1.1


@pytest.mark.slow
def test_the_noise_is_exported_in_the_users_units_and_no_divergence_is_thinned_away(line):
    x, y = line(200)
    posterior = mcd.fit(x, 100 * y, **LINEAR | {"standardise": None, "samples": 200})
    posterior._fit.stats["diverging"][1, 7] = True
    groups = arviz_versions.datasets(posterior.to_arviz(x, draws=80))
    noise = groups["posterior"]["noise"]
    assert noise.dims == ("chain", "draw")
    assert (noise.mean(), noise.std()) == pytest.approx((50, 2.5), rel=0.25)
    assert groups["sample_stats"]["diverging"].sum() == 1


@pytest.mark.slow
def test_chains_do_not_stick_where_a_network_passes_through_every_row(line, monkeypatch):
    monkeypatch.undo()
    options = {"hidden": (10,), "activation": "tanh", "chains": 4, "thinning": 30}
    posterior = mcd.fit(*line(30), guide="mclmc", **options)
    log_noise = posterior.guide.values[..., -1]
    assert log_noise.median(1).values.exp().min() > 0.05  # The truth is about 0.2.


def rate_model(x, y=None):
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Poisson(rate), obs=y)


def branching_model(x, y=None):
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Poisson(rate if rate > 1 else rate * 1.0), obs=y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The step could not be compiled")
@pytest.mark.parametrize(("model", "samples"), [(rate_model, 2000), (branching_model, 80)])
def test_one_constrained_latent_has_its_conjugate_posterior(model, samples):
    y = np.array([0.0, 1, 0, 2, 1])
    options = {"chains": 4, "samples": samples, "thinning": 3}
    draws = mcd.fit(np.arange(5.0), y, model=model, guide="mclmc", **options).guide.values
    assert stats.kstest(draws.flatten(), stats.gamma(6, scale=1 / 6).cdf).statistic < samples**-0.5


@pytest.mark.slow
@pytest.mark.parametrize("net", [None, nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 1))])
def test_a_tables_chains_are_compiled(line, monkeypatch, net):
    """A notice of an eager run would be an error here."""
    monkeypatch.setitem(NetworkPotential.START, "steps", 500)
    x, y = line(30)
    posterior = mcd.fit(pd.DataFrame(x), y, net=net, **SHORT | {"hidden": None if net else (3,)})
    assert np.corrcoef(posterior.predict(x).mean, y)[0, 1] > 0.9


@pytest.fixture(scope="module")
def short(line):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(NetworkPotential.START, "steps", 10)
        return mcd.fit(*line(30), **SHORT)


@pytest.mark.slow
def test_a_seed_gives_the_same_chains_on_any_number_of_threads(short, line):
    with threads(2):
        assert mcd.fit(*line(30), **SHORT).guide.values.equal(short.guide.values)


@pytest.mark.slow
def test_a_traced_step_that_is_tied_to_its_memory_as_a_cuda_graph_is_gives_the_eager_chains(
    line, monkeypatch
):
    def tied(step, verify, example, *rest, **options):
        traced = acceleration.accelerate(step, verify, example, *rest, **options, replays=False)
        assert traced.mode == "traced"
        return replace(traced, function=lambda normal, *_: traced.function(normal, *example[2]))

    monkeypatch.setattr(chains, "accelerate", tied)
    monkeypatch.setattr(acceleration, "STEPS_TO_RECORD", 11)  # Only the chains take as many.
    options = SHORT | {"samples": 5, "thinning": 3}
    found, eager = (mcd.fit(*line(30), compile=c, **options).guide.values for c in ("auto", False))
    torch.testing.assert_close(found, eager)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [140, 260])
def test_it_resumes_from_a_checkpoint_exactly(short, line, tmp_path, monkeypatch, stop):
    take_round, rounds = mclmc._take_round, []

    def interrupted(chains, path, *rest):
        rounds.append(path.done)
        if len(rounds) == stop + 1:
            raise KeyboardInterrupt
        take_round(chains, path, *rest)

    monkeypatch.setattr(mclmc, "_take_round", interrupted)
    options = SHORT | {"checkpoint": tmp_path / "chains.safetensors"}
    if stop < 250:  # It is still warming up, and has no draws to give.
        with pytest.raises(KeyboardInterrupt):
            mcd.fit(*line(30), **options)
    else:
        with pytest.warns(mcd.Notice, match="Interrupted after 10 draws"):
            assert mcd.fit(*line(30), **options).guide.values.equal(short.guide.values[:, :10])
    assert mcd.fit(*line(30), **options).guide.values.equal(short.guide.values)
    assert len(rounds) == 271


@pytest.mark.slow
def test_saved_chains_run_for_longer_and_start_afresh_on_other_rows(short, line, tmp_path):
    short.save(tmp_path / "chains.safetensors")
    loaded, (x, y) = mcd.load(tmp_path / "chains.safetensors"), line(30)
    assert loaded.convergence == short.convergence
    longer = loaded.train_further(x, y, steps=250)
    assert longer.settings.samples == 30
    assert longer.guide.values[:, :20].equal(short.guide.values)
    assert longer.guide.values.equal(short.train_further(x, y, steps=250).guide.values)
    assert longer.predict(x).mean == pytest.approx(short.predict(x).mean, abs=0.3)
    with pytest.warns(mcd.Notice, match="other rows"):
        moved = loaded.train_further(x, y + 2)
    assert moved.settings.samples == 20
    assert (moved.predict(x).mean - y).mean() == pytest.approx(2, abs=0.3)


@pytest.mark.slow
def test_a_hand_written_models_chains_run_for_longer():
    x, y = np.arange(5.0), np.array([0.0, 1, 0, 2, 1])
    first = mcd.fit(x, y, model=rate_model, guide="mclmc", samples=200, thinning=3)
    longer = first.train_further(x, y).guide.values
    torch.testing.assert_close(longer[:, :200], first.guide.values)
    assert longer[:, 200:].mean() == pytest.approx(1, abs=0.06)


@pytest.mark.slow
def test_it_samples_again_if_its_compiled_step_is_wrong_at_the_end(monkeypatch):
    offset, take_round = [0.0], mclmc._take_round

    def model(x, y=None):
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean + offset[0], 0.1), obs=y)

    monkeypatch.setattr(mclmc, "_take_round", lambda *a: offset.insert(0, 0.5) or take_round(*a))
    x, options = np.arange(9.0), {"samples": 100, "thinning": 4, "chains": 2}
    with pytest.warns(mcd.Notice, match="cannot be trusted"):
        posterior = mcd.fit(x, 1 + (x - 4) / 40, model=model, guide="mclmc", **options)
    assert posterior.guide.values.mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden": (400, 400)}, "would not finish"),
        ({"samples": 10**6}, "over the limit"),
        ({"tree_depth": 3}, "no meaning"),
        ({"callback": print}, "no validation or callback"),
    ],
)
def test_what_it_cannot_do_is_refused(line, options, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.fit(*line(30), guide="mclmc", **options)
