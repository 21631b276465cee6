"""Fits by a compiled step, against the same fits by the eager one."""

import functools
import itertools
import random
import tempfile
from unittest.mock import Mock

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide
from sklearn.datasets import load_digits
from torch import nn

import pyro_mcd as mcd
from pyro_mcd._utils.global_state import threads
from pyro_mcd.guides.named import TRAINED, traits_of
from pyro_mcd.inference.engine import acceleration, compiler, svi_step, trainer
from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.program import Program
from pyro_mcd.inference.engine.native.rewrites import REWRITES
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.run import Run
from pyro_mcd.inference.schedule import Schedule
from pyro_mcd.likelihoods.named import LIKELIHOODS
from pyro_mcd.methods.sampling import nuts
from pyro_mcd.models.mlp import MLP

pytestmark = pytest.mark.skipif(kernels() is None, reason="needs a C++ compiler")


@pytest.fixture(autouse=True)
def _short_fits_are_recorded(monkeypatch):
    monkeypatch.setattr(acceleration, "STEPS_TO_RECORD", 0)


@pytest.fixture
def only_replayed(monkeypatch):
    monkeypatch.delattr(compiler, "trace")


def assert_as_eager(fit, mode):
    found, eager = fit(), fit(compile=False)
    assert found.records[0].mode == mode
    np.testing.assert_allclose(found.history, eager.history, rtol=1e-3)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("guide", TRAINED)
def test_every_guide_and_likelihood_trains_as_it_does_eagerly(
    quick_fit, line, monkeypatch, guide, likelihood
):
    monkeypatch.delattr(compiler, "trace")
    x, y = line(70)
    labels = {"categorical": np.digitize(y, [-1, 1]), "bernoulli": y > 0}
    labels |= dict.fromkeys(["poisson", "negative-binomial"], (y > 0) * 1.0 + (y > 1))
    labels |= dict.fromkeys(["log-normal", "heteroscedastic-log-normal"], np.exp(y))
    turn = (list(TRAINED).index(guide) + list(LIKELIHOODS).index(likelihood)) % 4
    options = {
        "guide": guide,
        "likelihood": likelihood,
        "activation": ["relu", "silu", "tanh", "erf"][turn],
        "gate": 2.0 if turn % 2 else None,
        "bins": 3 if turn == 1 else None,
        "ensemble": 1 + turn // 2,
        "lengthscale": "learned" if guide == "mean-field" else 2.0,
        "steps": 4,
    }
    y = labels.get(likelihood, y)
    # The step is recorded on other rows and settings, none of which it may keep.
    other = {"learning_rate": 0.1, "kl_warmup": 0.2, "seed": 5, "compile": True}
    other |= {} if guide == "mean-field" else {"lengthscale": 0.5}
    other |= {"drop_rate": 0.3} if traits_of(guide).has_drop_rate else {}
    quick_fit(x[:66] ** 3, y[4:], **options | other)
    monkeypatch.delattr(Program, "__init__")
    fast, eager = (quick_fit(x, y, compile=flag, **options) for flag in (True, False))
    assert (fast.records[0].mode, eager.records[0].mode) == ("compiled", "eager")
    np.testing.assert_allclose(fast.history, eager.history, rtol=2e-4)
    for first, second in zip(fast.members[-1], eager.members[-1], strict=True):
        torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:The likelihood:pyro_mcd.Notice")
@pytest.mark.usefixtures("only_replayed")
def test_a_recorded_step_serves_later_fits_of_its_shape(quick_fit, line, monkeypatch):
    quick_fit(*line(80, 1), likelihood=mcd.Gaussian(tau=9.0), drop_rate=0.3, steps=2, compile=True)
    monkeypatch.delattr(Program, "__init__")
    fit = functools.partial(quick_fit, *line(), likelihood=mcd.Gaussian(tau=1.0), compile=True)
    assert_as_eager(functools.partial(fit, steps=8), "compiled")


@pytest.mark.slow
def test_a_search_needs_no_other_compiler_and_says_when_it_waits(line, monkeypatch, capsys):
    monkeypatch.delattr(compiler, "trace")
    kernels.cache_clear()
    first, second = (mcd.fit(*line(40), steps=130, progress=True) for _ in range(2))
    assert capsys.readouterr().err.count("waiting for the compiler") == 1
    assert first.history.equals(second.history)


@pytest.mark.usefixtures("only_replayed")
@pytest.mark.parametrize(
    "middle",
    [
        [nn.LayerNorm(5), nn.GELU()],
        [nn.BatchNorm1d(5), nn.ELU(inplace=True)],
    ],
)
def test_a_network_of_the_users_is_replayed(quick_fit, line, middle):
    net = nn.Sequential(nn.Linear(3, 5), *middle, nn.Linear(5, 1))
    fitted = assert_as_eager(functools.partial(quick_fit, *line(), net=net, steps=8), "compiled")
    assert getattr(fitted.model.net[1], "num_batches_tracked", 8) == 8


@pytest.mark.usefixtures("only_replayed")
@pytest.mark.parametrize(
    "guide",
    [
        autoguide.AutoNormal,
        autoguide.AutoLowRankMultivariateNormal,
        pytest.param(autoguide.AutoMultivariateNormal, marks=pytest.mark.slow),
        pytest.param(autoguide.AutoDelta, marks=pytest.mark.slow),
    ],
)
def test_pyros_own_guides_are_replayed_with_the_eager_noise(quick_fit, line, guide):
    assert_as_eager(functools.partial(quick_fit, *line(), guide=guide, steps=8), "compiled")


@pytest.mark.filterwarnings("ignore:Training ended before")
@pytest.mark.usefixtures("only_replayed")
def test_masks_factors_and_several_observed_sites_are_replayed(line):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        noise = pyro.sample("noise", dist.Gamma(2.0, 2.0))
        mean, robust, censored = x @ w, x[:, 0] > 1, x[:, 1] > 1
        with pyro.plate("data", len(x)):
            with pyro.poutine.mask(mask=~robust & ~censored):
                pyro.sample("y", plain := dist.Normal(mean, noise), obs=y)
            pyro.sample("z", dist.StudentT(4.0, mean, noise).mask(robust), obs=y)
            if y is not None:
                survival = (1 - plain.cdf(y)).clamp_min(1e-6).log()
                pyro.factor("censored", torch.where(censored & ~robust, survival, 0.0))

    fit = functools.partial(mcd.fit, *line(), model=model, guide="mean-field", steps=8)
    assert_as_eager(fit, "compiled")


def flags_model(both):
    def model(x, y=None):
        b = pyro.sample("b", dist.Normal(0.0, 5.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(b * both(x[:, 0] > 0, x[:, 1] > 0), noise), obs=y)

    return model


def flags(rows=5000):
    """Both flags are set in only seven rows."""
    rng = np.random.default_rng(0)
    x = np.eye(3)[rng.integers(3, size=rows), :2]
    x[rng.choice(rows, 7, replace=False)] = 1
    return x, 3 * x.max(1) + 0.1 * rng.normal(size=rows)


def test_a_sum_of_flags_is_their_union():
    posterior = mcd.fit(*flags(), model=flags_model(torch.add), guide="mean-field")
    assert posterior.records[0].mode == "compiled"
    medians = posterior.guide.median()
    assert [medians["b"], medians["noise"]] == pytest.approx([3, 0.1], abs=0.005)


@pytest.mark.filterwarnings("ignore:Training ended before")
@pytest.mark.parametrize("rows", [5000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_a_kernel_that_is_wrong_in_rare_rows_is_found_before_training(monkeypatch, rows):
    monkeypatch.setitem(REWRITES, "bitwise_or", lambda a, b: a != b)
    x, y = flags(rows)
    x[x.min(1) > 0] = 1 + (rows > 5000)  # Among many rows, only extremes are sure to be met.
    options = {"model": flags_model(torch.bitwise_or), "guide": "mean-field", "steps": 10}
    with pytest.warns(mcd.Notice, match="does not give what your code gives") as caught:
        assert mcd.fit(x, y, **options).records[0].mode == "eager"
    assert not [notice for notice in caught if "starts again" in str(notice.message)]


class Tempered(nn.Linear):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


def test_a_step_that_has_parted_from_the_code_by_the_end_is_trained_again(
    quick_fit, line, monkeypatch, tmp_path
):
    def callback(step, scores):
        monkeypatch.setattr(Tempered, "temperature", 2.0)

    fit = functools.partial(quick_fit, *line(), net=Tempered(3, 1), ensemble=2)
    with pytest.warns(mcd.Notice, match="starts again"):
        found = fit(callback=callback, checkpoint=tmp_path / "checkpoint")
    assert found.records[0].mode == "eager"
    np.testing.assert_array_equal(found.history, fit(compile=False).history)


def test_a_value_that_grows_out_of_range_ends_in_the_eager_fit(quick_fit, line):
    class Growing(nn.Linear):
        def forward(self, x):
            return (out := super().forward(x)) + (out * 2**22).long() % 1

    net = Growing(3, 1)
    nn.init.zeros_(net.weight)
    fit = functools.partial(quick_fit, *line(), net=net, standardise=False, learning_rate=0.2)
    with pytest.warns(mcd.Notice, match="starts again.*large integer"):
        assert_as_eager(fit, "eager")


class WithHabit(nn.Linear):
    def __init__(self, habit):
        super().__init__(3, 1)
        self.habit, self.calls, self.counter = habit, 0, itertools.repeat(1)
        self.register_buffer("level", torch.zeros(()))
        if habit != "iterates":
            del self.counter

    def forward(self, x):
        if self.training:
            match self.habit:
                case "counts":
                    self.calls += 1
                    x = x * (1 if self.calls < 15 else 2)
                case "iterates":
                    x = x * next(self.counter)
                case "reassigns":
                    self.level = self.level + 1
                case "draws":
                    x = x * (1 + (random.random() > 1))
                case "branches":
                    x = x if x.max() < 2.5 else x / 2
                case "lists":
                    x = x - torch.tensor([x.min(), x.max()]).sum() / 9
                case "filters":
                    x = x / (1 + len(x[x[:, 0] > 2]))
        return super().forward(x)


@pytest.mark.parametrize(
    "habit",
    [
        *("counts", "iterates", "reassigns", "draws", "lists"),
        *(pytest.param(habit, marks=pytest.mark.slow) for habit in ("branches", "filters")),
    ],
)
def test_a_network_whose_python_matters_trains_as_written(quick_fit, line, habit):
    fit = functools.partial(quick_fit, *line(), net=WithHabit(habit), ensemble=2)
    nets = [member.model.net for member in assert_as_eager(fit, "eager").members]
    assert [net.level for net in nets] == [20 * (habit == "reassigns")] * 2
    assert all(net.calls >= 20 * (habit == "counts") for net in nets)
    with pytest.warns(mcd.Notice, match="could not be compiled"):
        fit(compile=True, steps=1)


@pytest.mark.filterwarnings("ignore:NUTS has not converged")
@pytest.mark.slow
def test_nuts_samples_again_if_its_compiled_energy_is_wrong_at_the_draws(monkeypatch):
    offset, run_chain = [0.0], nuts.run_chain

    def model(x, y=None):
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean + offset[0], 0.1), obs=y)

    monkeypatch.setattr(nuts, "run_chain", lambda *a: offset.insert(0, 0.5) or run_chain(*a))
    with pytest.warns(mcd.Notice, match="sampling starts again"):
        posterior = mcd.fit(
            np.zeros(9),
            np.ones(9) + np.arange(-4, 5) / 40,
            model=model,
            guide="nuts",
            samples=40,
            chains=2,
        )
    assert posterior.guide.values.mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("lacking", ["compiler", "folder"])
def test_a_default_fit_says_once_that_it_has_no_compiler(quick_fit, line, monkeypatch, lacking):
    monkeypatch.setattr(acceleration, "kernels", functools.cache(kernels.__wrapped__))
    if lacking == "compiler":
        monkeypatch.setenv("CXX", "/no/such/compiler")
    else:
        monkeypatch.setenv("XDG_CACHE_HOME", "/no/such/cache")
        monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    with pytest.warns(mcd.Notice, match="No C.. compiler.*/no/such") as caught:
        fits = [quick_fit(*line(), guide="dropout") for _ in range(2)]
    assert len([notice for notice in caught if notice.category is mcd.Notice]) == 1
    eager = quick_fit(*line(), guide="dropout", compile=False)
    np.testing.assert_allclose(fits[1].history, eager.history, rtol=1e-4)


def test_a_step_that_is_not_replayed_gets_the_same_noise_from_the_kernels(
    quick_fit, line, monkeypatch
):
    monkeypatch.setattr(trainer, "NATIVE_NOISE_VALUES", 1)
    monkeypatch.setattr(trainer.Trainer, "fastest_step", lambda self, _: self.eager)
    monkeypatch.setattr(kernels(), "draw", draw := Mock(wraps=kernels().draw))
    assert_as_eager(functools.partial(quick_fit, *line(), guide="mean-field", steps=20), "eager")
    assert draw.called


@pytest.mark.slow
def test_a_compiler_may_have_flags_and_lack_the_newest_builtins(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "c++ -O1 -D__builtin_bit_cast=lacking")
    assert kernels.__wrapped__() is not None


@pytest.mark.slow
def test_the_notice_gives_the_compilers_own_error(monkeypatch):
    monkeypatch.setenv("CXX", "c++ -D__builtin_memcpy=lacking")
    with pytest.warns(mcd.Notice, match="error: .*lacking"):
        assert kernels.__wrapped__() is None


@pytest.mark.parametrize("share_noise", [False, True])
def test_a_seed_gives_the_same_on_any_number_of_threads(share_noise):
    def history(count):
        torch.manual_seed(0)
        x, y, fits = torch.randn(50, 3), torch.randn(50, 1), []
        for seed in range(5):
            model = mcd.BNN(MLP([3, 21, 1], "silu"), data_size=50)
            fits.append(Replica(model, mcd.AutoMixture(model), x, y, seed, torch.arange(45 + seed)))
        with threads(count):
            records = train(fits, Schedule(230, 16), Run(share_noise=share_noise))
        return np.stack([record.terms for record in records])

    np.testing.assert_array_equal(history(1), history(3))


def test_a_confident_classifier_with_a_tiny_rate_stays_compiled():
    """Its gradient ends as the small sum of large terms. A notice would be an error here."""
    x, y = load_digits(n_class=6, return_X_y=True)
    torch.manual_seed(8)
    net = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 6))
    options = {"drop_rate": (0.0, 2e-4), "lengthscale": 1.0, "steps": 1000}
    posterior = mcd.fit(x / 16, y, net=net, likelihood="categorical", **options)
    assert posterior.records[0].mode == "compiled"


def test_a_small_error_in_such_a_gradient_is_still_found(monkeypatch):
    exact = REWRITES["logsumexp"]
    monkeypatch.setitem(REWRITES, "logsumexp", lambda *args: exact(*args) + 1e-3)
    x, y = load_digits(n_class=6, return_X_y=True)
    options = {"drop_rate": (0.0, 2e-4), "lengthscale": 1.0, "steps": 10}
    with pytest.warns(mcd.Notice, match="does not give what your code gives"):
        mcd.fit(x / 16, y, net=nn.Linear(64, 6), likelihood="categorical", **options)


def used(*_):
    pytest.fail("code that the network never calls was run")


class Lazy(dict):
    """Like the registries of transformers, which import a module for each of their values."""

    items = values = __iter__ = __getitem__ = used


class LazyList(list):
    __iter__ = used


class Proxy:
    __class__ = __dict__ = property(used)
    __getattr__ = __eq__ = used


class Watchful(type):
    __getattribute__ = __eq__ = used
    __hash__ = type.__hash__


UNUSED = Lazy(a=1), LazyList([1]), Proxy(), Watchful("Watched", (), {})()


class WithRegistries(nn.Linear):
    def forward(self, x):
        return super().forward(x) * len(UNUSED)


def test_the_look_at_a_network_runs_none_of_its_other_code(quick_fit, line):
    assert_as_eager(functools.partial(quick_fit, *line(), net=WithRegistries(3, 1)), "compiled")


def test_a_network_that_runs_as_written_is_not_looked_at(quick_fit, line, monkeypatch):
    monkeypatch.setattr(svi_step, "habit_in", used)
    assert quick_fit(*line(), net=nn.Linear(3, 1), compile=False).records[0].mode == "eager"
