from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from scipy import stats
from scipy.special import expit
from torch import nn

import pyro_mcd as mcd
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.reading import read_rows
from pyro_mcd.data.scaling import Scaling
from pyro_mcd.inference.engine.trainer import Trainer
from pyro_mcd.likelihoods.any_noise import AnyNoise
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning import numbers, stages
from pyro_mcd.tuning.calibration import Score
from pyro_mcd.tuning.plan import Plan
from pyro_mcd.tuning.validation import Result

FEW = {"steps": 8, "compile": False}


@pytest.mark.slow
def test_what_is_set_is_used_as_given_and_the_rest_is_shown(line):
    posterior = mcd.fit(*line(), lengthscale=0.7, learning_rate=0.03, ensemble=3, **FEW)
    settings, table = posterior.settings, posterior.tuning.table
    assert (settings.lengthscale, settings.learning_rate, len(posterior.members)) == (0.7, 0.03, 3)
    assert len(posterior.history) == 3 * 8
    assert not {"lengthscale", "learning_rate", "steps"} & set(table)
    assert table.likelihood.nunique() == 4
    (chosen,) = table[table.chosen].itertuples()
    assert (chosen.drop_rate, chosen.hidden) == (settings.drop_rate, settings.hidden)
    first, *later = posterior.guide.drop_rates().values()
    assert (first, *set(later)) == pytest.approx(settings.drop_rate)
    assert len(mcd.plot_tuning(posterior).axes[0].get_yticklabels()) == len(table)


@pytest.mark.slow
def test_the_chosen_settings_repeat_the_fit_with_no_search(line):
    x, y = line()
    tuned = mcd.fit(x, y, **FEW)
    again = mcd.fit(x, y, compile=False, **vars(tuned.settings))
    assert again.tuning is None
    np.testing.assert_array_equal(again.predict(x).std, tuned.predict(x).std)


@pytest.mark.slow
def test_pure_noise_is_regularised_and_a_clean_signal_is_followed():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 8))
    options = {"hidden": (16,), "likelihood": "gaussian", "ensemble": 1, "steps": 100}
    noise, signal = (mcd.fit(x, y, **options) for y in (rng.normal(size=80), x[:, 0]))
    assert noise.settings.lengthscale >= 2
    assert signal.predict(x).std.mean() < 0.3
    x_new, y_new = rng.normal(size=(1000, 8)), rng.normal(size=1000)
    assert noise.predict(x_new).log_prob(y_new).mean() > -1.6  # The truth scores -1.42.


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"guide": "mean-field", "hidden": (4,)},
        {"guide": "mixture", "hidden": (4,)},
        {"guide": AutoNormal},
        {"net": nn.Linear(3, 1)},
        {"likelihood": mcd.Gaussian(0.25), "hidden": (4,)},
    ],
)
def test_other_guides_networks_and_likelihoods_are_tuned_too(line, options):
    x, y = line()
    posterior = mcd.fit(x, y, **FEW, **options)
    assert posterior.tuning.table.lengthscale.nunique() >= 3
    assert np.isfinite(posterior.predict(x, draws=4).log_prob(y)).all()
    if "likelihood" in options:
        np.testing.assert_allclose(posterior.predict(x).aleatoric_std, 2)


def test_classifiers_are_tuned(line):
    x, y = line()
    posterior = mcd.fit(x, y > 0, hidden=(4,), **FEW)
    assert len(posterior.members) == 4
    table = posterior.tuning.table
    mixed = table[table.ensemble == 2]
    assert table.log_density[table.chosen].item() == mixed.log_density.max()


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("model", ["heteroscedastic", "gaussian", "heteroscedastic-t"])
def test_the_searchs_stand_in_has_each_noise_models_density(model):
    likelihood, output, y = as_likelihood(model), 0.3 * torch.randn(9, 2), 0.3 * torch.randn(9, 1)
    expected = likelihood(output[:, : likelihood.width(1)]).log_prob(y)
    torch.testing.assert_close(
        AnyNoise.like(likelihood)(output).log_prob(y), expected, atol=0.02, rtol=0
    )


@pytest.mark.parametrize(("rows", "folds"), [(50, 4), (1000, 2), (200_000, 1)])
def test_validation_rows_are_never_trained_on(rows, folds):
    x = torch.randn(rows, 1)
    problem = Problem(read_rows(x, x), None, Scaling.unchanged(), like=x)
    plan = Plan.of(Settings(), problem, seed=0)
    assert len(plan.folds) == folds
    for train, held_out in plan.folds:
        assert not torch.isin(train, held_out).any()
        assert len(train) <= 100_000
        assert 10 <= len(held_out) <= 3100


@pytest.mark.slow
def test_held_out_rows_of_a_comparison_choose_nothing(line):
    x, y = line(60)
    options = {"splits": 2, "hidden": (4,), "likelihood": "gaussian", "ensemble": 1, **FEW}
    first = mcd.compare(x, y, ["dropout"], **options)
    x[first.test_rows[0]] += 5
    y[first.test_rows[0]] *= -3
    second = mcd.compare(x, y, ["dropout"], **options)
    before, after = (c.posteriors["dropout"][0] for c in (first, second))
    assert before.tuning.table.equals(after.tuning.table)
    np.testing.assert_array_equal(before.predict(x).mean, after.predict(x).mean)
    assert first.table.tuning_steps.item() == pytest.approx(first.table.candidates.item() * 32, 0.1)


def climb(score_of_rung):
    """The winner, and how many rungs were tried."""
    x = torch.randn(50, 1)
    problem = Problem(read_rows(x, x), None, Scaling.unchanged(), like=x)
    plan, free = Plan.of(Settings(), problem, 0), {"drop_rate", "lengthscale", "gate"}

    def run(stage, proposals, members):
        for settings in proposals:
            rung = numbers.LADDER.index({name: getattr(settings, name) for name in free})
            fits = [None] * len(plan.folds)
            validator.results.append(Result(stage, settings, score_of_rung(rung), None, fits))

    validator = SimpleNamespace(problem=problem, plan=plan, free=free, results=[], run=run)
    winner = stages.run_stages(stages.Search(Settings(steps=plan.long), validator, 1, False))
    return winner, len(validator.results)


@pytest.mark.parametrize("peak", range(len(numbers.LADDER)))
def test_the_climb_finds_the_best_rung_without_trying_them_all(peak):
    winner, tried = climb(lambda rung: Score(-abs(rung - peak)))
    assert winner.single.log_density == 0
    assert tried == min(len(numbers.LADDER), max(3, peak + 2))


@pytest.mark.parametrize(("noise_scale", "found"), [(1.0, -2), (2.0, 0)])
def test_the_climb_crosses_a_dip_only_from_a_rung_that_overfits(noise_scale, found):
    scores = [-4, -3, -2, -2.1, -2.2, 0, -1, -2]
    winner, _ = climb(lambda rung: Score(scores[rung], noise_scale=noise_scale))
    assert winner.single.log_density == found


@pytest.mark.parametrize(("columns", "folds", "members"), [(10, 4, 4), (400, 2, 4), (2000, 1, 1)])
def test_a_wide_table_gets_a_cheaper_search_with_every_stage(columns, folds, members):
    x = torch.randn(50, columns)
    plan = Plan.of(Settings(), Problem(read_rows(x, x[:, 0]), None, Scaling.unchanged(), like=x), 0)
    assert (plan.has_all_stages, len(plan.folds), plan.ensemble) == (True, folds, members)


@pytest.mark.slow
def test_prices_in_a_wide_table_get_log_normal_noise():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(400, 2)), rng.random((400, 300)) < 0.02]
    posterior = mcd.fit(x, np.exp(10 + x[:, 0] + rng.normal(size=400)), guide="dropout", steps=300)
    assert posterior.settings.likelihood.endswith("log-normal")


@pytest.mark.parametrize(
    ("long", "wins"),
    [
        (Score(-1.2, 1.5), True),
        (Score(-1.45, 1.0), False),
        (Score(1.0, 30.0), False),
        (Score(), False),
    ],
)
def test_the_long_run_wins_unless_it_is_far_worse(long, wins):
    results = [
        Result("grid", Settings(), Score(-1.0, 1.0), None, [None]),
        Result("length", Settings(), long, long, [None, None]),
    ]
    problem = SimpleNamespace(y=torch.zeros(5, 1))
    validator = SimpleNamespace(problem=problem, plan=None, free={"steps"}, results=results)
    assert stages.Search(Settings(), validator, 2, False).winner() is results[wins]


def test_no_noise_wins_by_spikes_on_a_few_values():
    rng = np.random.default_rng(0)
    x = rng.choice([-1.0, 1.0], (300, 1)) + 0.1 * rng.normal(size=(300, 1))
    y = np.where(
        rng.random(300) < 0.15, rng.choice([1.0, 4, 7, 19], 300), 5.5 + 1.5 * np.sign(x[:, 0])
    )
    options = {"guide": "dropout", "hidden": (4,), "drop_rate": 0.001, "lengthscale": 1.0}
    posterior = mcd.fit(x, y - 10.0, steps=250, **options)
    prediction, table = posterior.predict(x, 20), posterior.tuning.table.set_index("likelihood")
    assert table.log_density["heteroscedastic-t"] == -np.inf
    errors = prediction.mean - (y - 10)
    assert np.median(prediction.std) == pytest.approx(errors.std(), rel=0.3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
def test_one_huge_claim_does_not_let_a_spike_at_zero_win():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1300, 2))
    y = (rng.random(1300) < 0.15 + 0.1 * (x[:, 0] > 0)) * rng.gamma(4, 500, 1300).round()
    y[0] = 2e6
    prediction = mcd.fit(x[:300], y[:300]).predict(x[300:], 100)
    assert prediction.mean.mean() == pytest.approx(y[300:].mean(), rel=0.3)
    assert 0.7 < np.median(prediction.std) / y[300:].std() < 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
def test_codes_among_ratings_are_not_taken_for_the_misses_of_a_spike():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 2))
    y = (3 + x[:, 0] + 0.4 * rng.normal(size=800)).round().clip(1, 5)
    y[:6] = 999 + np.arange(6)
    prediction = mcd.fit(x[:300], y[:300]).predict(x[300:], 100)
    assert np.sqrt(np.mean((prediction.mean - y[300:]) ** 2)) < 0.6


@pytest.mark.slow
def test_a_target_with_two_modes_gets_their_density_and_their_mean():
    """Student-t noise has a lower RMSE after a short run, but its mean leaves out a mode."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 5))
    share, noise = expit(x[:, 1] - 2), 0.1 * rng.normal(size=3000)
    y = np.sin(x[:, 0]) + noise + 4 * (rng.random(3000) < share)
    prediction = mcd.fit(x[:800], y[:800], guide="dropout").predict(x[800:], 100)
    low, high = (stats.norm(np.sin(x[:, 0]) + mode, 0.1).pdf(y) for mode in (0, 4))
    truth = np.log((1 - share) * low + share * high)[800:].mean()
    assert prediction.log_prob(y[800:]).mean() > truth - 0.5
    assert prediction.mean.mean() == pytest.approx(y[800:].mean(), abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("packs", [1, 3])
def test_an_interrupted_search_returns_its_best_fit_so_far(line, monkeypatch, packs):
    advance, calls = Trainer.advance, []

    def interrupted(self, steps):
        advance(self, steps)
        calls.append(steps)
        if len(calls) == packs:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "advance", interrupted)
    x, y = line()
    with pytest.warns(mcd.Notice, match="Interrupted"):
        posterior = mcd.fit(x, 100 * y, steps=30, compile=False)
    assert np.mean((posterior.predict(x).mean / 100 - y) ** 2) < y.var() / 2


def test_too_few_rows_to_tune_is_said(line):
    with pytest.warns(mcd.Notice, match="too few to tune"):
        assert mcd.fit(*line(5), **FEW).tuning is None


@pytest.mark.slow
def test_collapsed_rates_are_reported(quick_fit, line):
    with pytest.warns(mcd.Notice, match="rates collapsed"):
        posterior = quick_fit(*line(), guide="concrete-dropout", steps=300, learning_rate=0.1)
    assert posterior.guide.drop_rates()["net.0.weight"] < 0.002


@pytest.mark.slow
def test_plain_fit_comes_near_the_true_density_of_uneven_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (2500, 4))
    mean, noise = np.sin(2 * x[:, 0]), 0.1 * np.exp(x[:, 1] / 2)
    y = mean + noise * rng.normal(size=2500)
    truth = torch.distributions.Normal(*map(torch.tensor, (mean, noise))).log_prob(torch.tensor(y))
    prediction = mcd.fit(x[:500], y[:500]).predict(x[500:])
    assert prediction.log_prob(y[500:]).mean() > truth[500:].mean().item() - 0.1
