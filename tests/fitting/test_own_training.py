"""Weights, ignored labels, validation rows and callbacks."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd

EXACT = {"guide": "laplace", "hidden": (), "likelihood": mcd.Gaussian(4.0), "lengthscale": 2.0}


def loader(x, y, size=16):
    return DataLoader(TensorDataset(torch.tensor(x).float(), torch.tensor(y)), size, shuffle=True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"hidden": (4,), "steps": 10}, {"guide": "gp"}])
def test_whole_weights_are_copies_of_the_rows(line, options):
    (x, y), weights = line(40), np.arange(40) % 3
    x[0], y[0] = np.nan, 1e9
    weighted = mcd.fit(x, y, sample_weight=weights, **options)
    copies = mcd.fit(x.repeat(weights, 0), y.repeat(weights), **options)
    pd.testing.assert_frame_equal(*(p.predict(x[1:], 20).to_frame() for p in (weighted, copies)))


def test_normalised_weights_are_reported(quick_fit, line):
    with pytest.warns(mcd.Notice, match="these 100 rows count as 1,"):
        quick_fit(*line(), sample_weight=np.full(100, 0.01), steps=2)


@pytest.mark.filterwarnings("ignore:.*fits these targets poorly")
@pytest.mark.parametrize("batch_size", [60, 8])
def test_any_weights_give_the_weighted_closed_form(line, batch_size):
    (x, y), weights = line(60), np.random.default_rng(0).gamma(0.5, 3.0, 60)
    y = y + 3 * (weights > 2)
    options = EXACT | {"steps": 3000, "batch_size": batch_size, "learning_rate": 0.01}
    prediction = mcd.fit(x, y, sample_weight=weights, **options).predict(x)
    (x_mean, x_unit), (y_mean, y_unit) = (
        (m := np.average(v, 0, weights), np.average((v - m) ** 2, 0, weights) ** 0.5)
        for v in (x, y)
    )
    design, tau = np.c_[(x - x_mean) / x_unit, np.ones(60)], 4 * y_unit**2
    covariance = np.linalg.inv(tau * design.T * weights @ design + 4 * np.eye(4))
    mean = design @ covariance @ (tau * design.T * weights) @ (y - y_mean) + y_mean
    assert prediction.mean == pytest.approx(mean, abs=0.06)
    spread = y_unit * np.einsum("ri,ij,rj->r", design, covariance, design) ** 0.5
    assert prediction.epistemic_std == pytest.approx(spread, rel=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*repeats, far from")
def test_tuning_and_comparing_go_by_the_weights(line):
    (x, y), weights = line(60), np.where(np.arange(60) % 2, 1.5, 1e-9)
    y = np.where(weights > 1, y, 50.0)
    table = pd.DataFrame(x).assign(y=y, weight=np.where(np.arange(60) < 4, 0, weights))
    options = {"hidden": (), "likelihood": "gaussian", "steps": 500, "ensemble": 1}
    comparison = mcd.compare(table, "y", ["map"], sample_weight="weight", splits=2, **options)
    assert comparison.table.rmse["map"] < 0.8
    assert np.concatenate(comparison.test_rows).min() == 4
    assert comparison.posteriors["map"][0].tuning.table.rmse.min() < 0.9
    assert "weight" not in comparison.posteriors["map"][0].columns


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (-np.ones(9), "negative"),
        (np.zeros(9), "zero"),
        (np.ones(8), "length"),
        ([np.nan] * 9, "NaN"),
    ],
)
def test_bad_weights_are_named(line, weights, cause):
    with pytest.raises(ValueError, match=f"sample_weight.*{cause}"):
        mcd.fit(*line(9), sample_weight=weights)


@pytest.mark.filterwarnings("ignore:y holds")
@pytest.mark.parametrize("ignored", [-100, 9])
def test_an_ignored_label_is_no_class(line, quick_fit, ignored):
    x, y = line(60)
    y = np.where(np.arange(60) % 5, np.digitize(y, [-1, 1]), ignored)
    with pytest.warns(mcd.Notice, match="12 rows are labelled"):
        posterior = quick_fit(x, y, **({"ignore_index": 9} if ignored > 0 else {}))
    assert posterior.classes.tolist() == [0, 1, 2]
    prediction, known = posterior.predict(x, 20), y != ignored
    assert prediction.probs == pytest.approx(quick_fit(x[known], y[known]).predict(x, 20).probs)
    assert np.array_equal(prediction.log_prob(y).round(9) != 0, known)


@pytest.mark.filterwarnings("ignore:y holds")
def test_a_loaders_ignored_labels_follow_torch(line):
    (x, y), net = line(30), nn.Linear(3, 3)
    y = np.where(np.arange(30) % 5, np.digitize(y, [-1, 1]), -100)
    posterior = mcd.fit(loader(x, y, 30), net=net, guide="map", lengthscale=1.0, steps=1)
    loss = functional.cross_entropy(net(torch.tensor(x).float()), torch.tensor(y), reduction="sum")
    assert posterior.history.log_likelihood[0] == pytest.approx(-loss.item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_tuning_scores_on_the_validation_rows(line, streams):
    (x, y), (x_new, y_new) = line(40), line(50, seed=1)
    rows = (loader(x, y),) if streams else (x, y)
    options = {"net": nn.Linear(3, 1), "steps": 30, "learning_rate": 0.2, "curvature": True}
    validation = loader(x_new, y_new + 30) if streams else (x_new, y_new + 30)
    posterior = mcd.fit(*rows, validation=validation, **options)
    assert posterior.tuning.table.rmse.to_numpy() == pytest.approx(30, abs=1.5)
    assert (posterior.tuning.folds, posterior.model.data_size) == (1, 40)
    assert posterior.settings.noise_scale > 3


@pytest.mark.slow
def test_the_validation_score_is_kept_and_changes_nothing(line, quick_fit, tmp_path):
    (x, y), validation = line(), line(200, seed=1)
    calls, options = [], {"steps": 250, "guide": "dropout"}
    posterior = quick_fit(
        x, y, validation=validation, callback=lambda *a: calls.append(a) or 7, **options
    )
    assert [step for step, _ in calls] == [100, 200, 250]
    posterior.save(tmp_path / "model")
    history = mcd.load(tmp_path / "model").history
    scores = history.validation_log_density.dropna().tolist()
    assert scores == [each["validation_log_density"] for _, each in calls]
    assert calls[1][1]["log_likelihood"] == pytest.approx(history.log_likelihood[100:200].mean())
    held_out = posterior.predict(validation[0]).log_prob(validation[1]).mean()
    assert scores[-1] == pytest.approx(held_out, abs=0.05)
    assert posterior.predict(x).mean == pytest.approx(quick_fit(x, y, **options).predict(x).mean)
    assert mcd.plot_training(posterior).axes[2].lines[0].get_ydata().tolist() == scores
    with pytest.raises(ValueError, match="in validation: x has 2 columns"):
        quick_fit(x, y, validation=(x[:, :2], y))


@pytest.mark.parametrize("streams", [False, True])
def test_a_callback_stops_every_member_with_the_noise_as_it_was(line, streams, tmp_path):
    (x, y), calls = line(), []
    options = {"hidden": (8,), "drop_rate": 0.01, "lengthscale": 1.0, "ensemble": 2, "steps": 1000}
    posterior = mcd.fit(
        *((loader(x, y),) if streams else (x, y)),
        callback=lambda step, scores: calls.append(step) or step == 100,
        likelihood="heteroscedastic",
        **options,
    )
    assert (calls, posterior.interrupted) == ([100], False)
    assert posterior.history.groupby("member").step.max().tolist() == [100, 100]
    assert posterior.curvature is not None
    posterior.save(tmp_path / "model")
    # The network's own noise levels had not begun to train.
    assert np.ptp(mcd.load(tmp_path / "model").predict(x, 20).aleatoric_std) < 1e-9


def test_epochs_are_passes_over_the_rows(line, fixed):
    options = {name: value for name, value in fixed.items() if name != "steps"}
    assert len(mcd.fit(*line(100), epochs=3, batch_size=32, **options).history) == 12
    assert len(mcd.fit(loader(*line(40)), epochs=2, **options).history) == 6
    with pytest.raises(ValueError, match="steps or epochs"):
        mcd.fit(*line(), epochs=3, steps=3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_normalised_weight_is_dropped_trained_and_saved(line, quick_fit, wrap, tmp_path):
    def make():
        net = nn.Sequential(wrap(nn.Linear(3, 8)), nn.Tanh(), nn.Linear(8, 1))
        net(torch.ones(2, 3))
        return net

    x, y = line()
    posterior = quick_fit(x, y, net=make(), steps=150, ensemble=2, curvature=True)
    assert (posterior.summary().drop_rate > 0).sum() == 2
    assert np.std(posterior.predict(x, 50).mean - y) < 0.8
    posterior.train_further(x, y, steps=2).save(tmp_path / "further")
    posterior.save(tmp_path / "model")
    loaded = mcd.load(tmp_path / "model", net=make())
    assert loaded.predict(x, 10).mean == pytest.approx(posterior.predict(x, 10).mean, abs=1e-5)


def test_batch_normalisation_takes_a_last_batch_of_one_row(line):
    (x, y), net = line(33), nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    posterior = mcd.fit(loader(x, y), net=net, drop_rate=0.01, lengthscale=1.0, epochs=60)
    assert posterior.model.net[1].num_batches_tracked == 120
    assert np.std(posterior.predict(x, 20).mean - y) < 0.8


def test_a_users_network_gets_its_inputs_as_they_are(line, quick_fit):
    (x, y), net = line(), nn.Linear(3, 1)
    still = {"net": net, "guide": "map", "learning_rate": 1e-12}
    posterior = quick_fit(x + 2, (y - y.mean()) / y.std(), **still)
    expected = net(torch.tensor(x + 2).float())[:, 0].detach().numpy()
    assert posterior.predict(x + 2, 2).mean == pytest.approx(expected, abs=1e-5)
    assert quick_fit(x, y, **still).standardised == {"x": False, "y": True}
    assert quick_fit(100 * x, y, standardise=True, **still).standardised["x"]
    with pytest.warns(mcd.Notice, match="gets x as it is"):
        quick_fit(100 * x, y, **still)
