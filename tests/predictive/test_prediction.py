import pickle

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from sklearn.metrics import accuracy_score, brier_score_loss
from torch.utils.data import DataLoader, TensorDataset

from pyro_mcd._utils.global_state import threads
from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.replayed_step import ReplayedStep
from pyro_mcd.models import base, bnn
from pyro_mcd.predictive import member, replayed
from pyro_mcd.predictive.mixture import Mixture
from pyro_mcd.predictive.scores import reliability, score_rows, summarise


def column(*values):
    return torch.tensor(values, dtype=torch.float64).reshape(-1, 1, 1)


def test_variances_add():
    mean, epistemic, aleatoric = Mixture([dist.Normal(column(0.7, 1.3), 0.4)]).moments()
    assert (mean.item(), (epistemic + aleatoric).sqrt().item()) == pytest.approx((1.0, 0.5))


def test_a_huge_mean_does_not_swallow_the_spread():
    _, epistemic, _ = Mixture([dist.Normal(1e9 + column(-0.5, 0.5), 1.0)]).moments()
    assert epistemic.item() == pytest.approx(0.25)


def test_probabilities_are_averaged_not_logits():
    logits = torch.tensor([[[10.0, 0.0]], [[0.0, 2.0]]])
    assert Mixture([dist.Categorical(logits=logits)]).moments()[0][0, 0] == pytest.approx(
        0.56, 0.01
    )


@given(seed=st.integers(0, 999), level=st.floats(0.001, 0.999), spread=st.floats(0.01, 100))
def test_quantiles_invert_scipys_cdf(seed, level, spread):
    rng = np.random.default_rng(seed)
    loc, scale = column(*spread * rng.normal(size=4)), column(*rng.lognormal(size=4))
    for part, cdf in [
        (dist.Normal(loc, scale), stats.norm(loc, scale).cdf),
        (dist.StudentT(column(2.5), loc, scale), stats.t(2.5, loc, scale).cdf),
    ]:
        assert cdf(Mixture([part]).quantile(level)).mean() == pytest.approx(level, abs=1e-6)
    count, cdf = Mixture([dist.Poisson(loc.abs())]).quantile(level), stats.poisson(loc.abs()).cdf
    assert cdf(count - 1).mean() < level <= cdf(count).mean() + 1e-9


@given(seed=st.integers(0, 999), level=st.floats(0.001, 0.999), spread=st.floats(0.001, 2))
def test_quantiles_of_counts_of_any_size_are_exact(seed, level, spread):
    rng = np.random.default_rng(seed)
    means = torch.tensor(np.logspace(-3, 7, 11) * rng.lognormal(0, spread, (6, 11)))
    shape = float(rng.lognormal(2, 2))
    for parts, cdf in [
        ([*map(dist.Poisson, means.split(4))], stats.poisson(means).cdf),
        (
            [dist.NegativeBinomial(shape, logits=(means / shape).log())],
            stats.nbinom(shape, shape / (shape + means)).cdf,
        ),
    ]:
        counts = Mixture(parts).quantile(level)
        assert (cdf(counts - 1).mean(0) < level + 1e-9).all()
        assert (level <= cdf(counts).mean(0) + 1e-9).all()


@pytest.fixture(scope="module")
def posterior(quick_fit, line):
    return quick_fit(*line(), guide="dropout", drop_rate=0.3, ensemble=2)


def test_results_are_those_of_the_mixture_of_draws(posterior, line):
    x, y = line(3, seed=1)
    prediction = posterior.predict(x, draws=4000)
    means = prediction.mean_draws()
    noise = [m.likelihood(torch.zeros(1, 1)).stddev.item() for m, _ in posterior.members]
    components = stats.norm(means, np.repeat(noise, 2000)[:, None])
    np.testing.assert_allclose(prediction.epistemic_std, means.std(0))
    np.testing.assert_allclose(prediction.aleatoric_std**2, np.mean(np.square(noise)), rtol=1e-5)
    expected = special.logsumexp(components.logpdf(y), 0) - np.log(4000)
    np.testing.assert_allclose(prediction.log_prob(y), expected, rtol=1e-5)
    np.testing.assert_allclose(prediction.pit(y), components.cdf(y).mean(0), atol=1e-6)
    np.testing.assert_allclose(components.cdf(prediction.interval(0.8)[1]).mean(0), 0.9, atol=1e-6)
    np.testing.assert_allclose(prediction.sample().std(0), prediction.std, rtol=0.05)
    grid = np.linspace(-15, 15, 1500)
    crps = integrate.trapezoid(
        [(components.cdf(t).mean(0) - (t >= y)) ** 2 for t in grid], grid, axis=0
    )
    np.testing.assert_allclose(prediction.crps(y), crps, rtol=0.06)


@pytest.mark.parametrize("weight_budget", [member.WEIGHT_BUDGET, 200])
def test_a_draw_is_one_function_whatever_the_block_size(
    posterior, line, monkeypatch, weight_budget
):
    monkeypatch.setattr(member, "WEIGHT_BUDGET", weight_budget)
    x = line(9)[0]
    whole = posterior.predict(x, draws=10).mean_draws()
    monkeypatch.setattr(base, "OUTPUT_BUDGET", 40)
    in_blocks = posterior.predict(np.vstack([x, x]), draws=10).mean_draws()
    np.testing.assert_allclose(in_blocks, np.hstack([whole, whole]), atol=1e-5)
    assert not np.allclose(posterior.predict(x, draws=10, seed=1).mean_draws(), whole)


def test_more_draws_do_not_grow_any_tensor(posterior, line, monkeypatch):
    class Largest(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    monkeypatch.setattr(member, "WEIGHT_BUDGET", 4000)
    monkeypatch.setattr(base, "OUTPUT_BUDGET", 4000)
    monkeypatch.setitem(bnn.ACTIVATION_BUDGET, "cpu", 4000)
    monkeypatch.setattr("pyro_mcd.models.mlp.CACHED_NUMBERS", 4000)
    for draws in (20, 400):
        with Largest() as largest:
            assert posterior.predict(line(200)[0], draws=draws).std.shape == (200,)
        assert 2000 < largest.size <= 4000


def test_a_prediction_is_unchanged_by_later_training_or_edits(quick_fit, line):
    x, y = line()
    fitted = quick_fit(x, y)
    expected, prediction = fitted.predict(x).std, fitted.predict(x)
    x += 1
    for parameter in (*fitted.guide.parameters(), *fitted.model.parameters()):
        parameter.data += 1
    prediction.std[:] = 0
    np.testing.assert_array_equal(prediction.std, expected)


@pytest.mark.parametrize("in_memory", [2**28, 1])
def test_a_prediction_has_its_own_copy_of_a_loaders_rows(posterior, line, monkeypatch, in_memory):
    monkeypatch.setattr("pyro_mcd.data.spool.BYTES_IN_MEMORY", in_memory)
    x = torch.tensor(line(20)[0])
    expected = posterior.predict(x, 8).mean
    prediction = posterior.predict(DataLoader(TensorDataset(x), 7), 8)
    x += 1
    for each in (pickle.loads(pickle.dumps(prediction)), prediction):
        np.testing.assert_allclose(each.mean, expected, atol=1e-5)


def test_class_scores_match_scikit_learn(quick_fit, line):
    x, y = line()
    labels = np.array(["high", "low", "middle"])[np.digitize(y, [-1, 1])]
    fitted = quick_fit(x, labels)
    prediction = fitted.predict(x)
    scores = summarise(score_rows(prediction, labels, fitted.targets))
    assert scores["accuracy"] == accuracy_score(labels, prediction.labels)
    assert scores["brier"] == pytest.approx(brier_score_loss(labels, prediction.probs))


def test_reliability_by_hand():
    bins = reliability(np.array([0.52, 0.58, 0.95, 1.0]), np.array([1, 0, 1, 1]))
    np.testing.assert_allclose(bins, [[0.55, 0.975], [0.5, 1], [0.5, 0.5]])


@pytest.mark.skipif(kernels() is None, reason="needs a C++ compiler")
@pytest.mark.parametrize(
    "options",
    [
        {"hidden": (), "likelihood": "heteroscedastic"},
        {
            "hidden": (9,),
            "activation": "relu",
            "guide": "dropout+curvature",
            "curvature_scale": 1.0,
        },
        {"hidden": (17, 5), "activation": "silu", "gate": 1.0, "bins": 2},
    ],
)
def test_a_long_prediction_in_the_kernels_is_torchs(quick_fit, line, monkeypatch, options):
    x, y = line(150)
    fitted = quick_fit(x, y, drop_rate=0.1, **options)
    expected = fitted.predict(x, 8).mean_draws()
    monkeypatch.setattr(replayed, "FEWEST_MULTIPLICATIONS", 0)
    monkeypatch.setattr("pyro_mcd.predictive.draws.MULTIPLICATIONS_FOR_THREADS", 0)
    monkeypatch.setattr(replayed, "DRAWS_PER_CALL", 3)
    replays, take = [], ReplayedStep.take
    monkeypatch.setattr(ReplayedStep, "take", lambda *args: replays.append(take(*args)))
    with threads(3):
        found = fitted.predict(x, 8).mean_draws()
    assert replays
    np.testing.assert_allclose(found, expected, atol=1e-5)
