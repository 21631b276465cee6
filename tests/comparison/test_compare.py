import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

import pyro_mcd as mcd
from pyro_mcd._utils.global_state import threads
from pyro_mcd.evaluation.ranking import across_splits
from pyro_mcd.fitting.fitter import Fitter


@pytest.mark.slow
def test_the_table_holds_each_fits_own_held_out_scores(line, fixed):
    x, y = line(62)
    comparison = mcd.compare(x, y, ["dropout", "mean-field", AutoNormal], splits=3, **fixed)
    table = comparison.table
    assert list(table.index) == ["dropout", "mean-field", "AutoNormal"]
    assert sorted(np.concatenate(comparison.test_rows)) == list(range(62))
    assert table.parameters.tolist() == [82, 163, 163]
    assert table.log_density.idxmax() == comparison.best
    np.testing.assert_allclose(table.difference, table.log_density - table.log_density.max())

    log_density, error = np.empty(62), np.empty(62)
    for fitted, rows in zip(comparison.posteriors["dropout"], comparison.test_rows, strict=True):
        np.testing.assert_allclose(fitted.model.input_centre, np.delete(x, rows, 0).mean(0))
        prediction = fitted.predict(x[rows], draws=5000)
        log_density[rows], error[rows] = prediction.log_prob(y[rows]), prediction.mean - y[rows]
    assert table.log_density["dropout"] == pytest.approx(log_density.mean(), abs=0.03)
    assert table.rmse["dropout"] == pytest.approx(np.sqrt(np.mean(error**2)), rel=0.02)


@pytest.mark.slow
def test_the_verdict_tells_a_real_difference_from_noise(line, fixed):
    rows = {"a": "dropout", "twin": "dropout", "crippled": {"lengthscale": 1000.0}}
    comparison = mcd.compare(*line(200), rows, **fixed | {"steps": 100})
    assert comparison.table.within_noise.tolist() == [True, True, False]
    assert comparison.table.difference["twin"] == 0  # The same splits and seeds.
    assert comparison.verdict.startswith("Take a (lengthscale=1.0).")
    assert "leads twin (lengthscale=1.0) by 0 nats per row, which is within" in comparison.verdict


def test_the_error_holds_the_variation_between_fits():
    rng, sizes = np.random.default_rng(0), np.full(5, 1000)
    estimates = [across_splits(rng.normal(size=5), sizes, 4 * sizes) for _ in range(2000)]
    assert np.mean([e.error**2 for e in estimates]) == pytest.approx(1 / 5 + 1 / 4, rel=0.05)
    assert np.mean([abs(e.mean) > e.margin for e in estimates]) < 0.05


def test_classification_with_a_class_of_one_row(line, fixed):
    x, y = line(40)
    labels = np.where(y > 0, "up", "down")
    labels[0] = "rare"
    table = mcd.compare(x, labels, splits=2, **fixed | {"likelihood": None}).table
    assert np.isfinite(table[["log_density", "accuracy", "brier", "ece"]]).all(axis=None)
    assert "rmse" not in table


def test_a_diverging_guide_gets_no_score(line, fixed):
    comparison = mcd.compare(*line(), {"a": "dropout", "b": {"learning_rate": 1e20}}, **fixed)
    assert comparison.table.log_density.isna().tolist() == [False, True]
    assert "b has no score" in comparison.verdict


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"guides": ["dropout", "dropout"]}, "repeat"),
        ({"guides": []}, "empty"),
        ({"guides": ["map", mcd.AutoMeanField], "drop_rate": 0.4}, "no meaning"),
        ({"splits": 1}, "at least 2"),
        ({"splits": 60}, "too few"),
        ({"guides": {"a": {"likelihood": "poisson"}, "b": {"likelihood": "gaussian"}}}, "compared"),
    ],
)
def test_bad_arguments_are_named(line, options, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.compare(*line(), **options)


def untimed(x, y, **options):
    guides = ["dropout", "mean-field", AutoNormal]
    return mcd.compare(x, y, guides, splits=2, draws=20, **options).table.drop(columns="seconds")


@pytest.mark.slow
def test_thread_workers_match_a_serial_run(line, fixed):
    with joblib.parallel_config("threading"):
        threaded = untimed(*line(), n_jobs=2, **fixed)
    pd.testing.assert_frame_equal(threaded, untimed(*line(), **fixed))


@pytest.mark.slow
def test_a_dask_cluster_matches_a_serial_run(line, fixed):
    from dask.distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, processes=True, **options) as cluster, Client(cluster) as client:
        with joblib.parallel_config("dask"):
            spread = untimed(*line(), **fixed)
        assert any(
            client.run(lambda: "pyro_mcd.inference.loop" in __import__("sys").modules).values()
        )
    pd.testing.assert_frame_equal(spread, untimed(*line(), **fixed))


@pytest.mark.filterwarnings("ignore:.*collapsed")
@pytest.mark.parametrize(
    "options",
    [
        {"net": torch.nn.Linear(3, 1)},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"hidden": (4,), "lengthscale": 2.0}, marks=pytest.mark.slow),
    ],
)
def test_every_guide_gets_the_same_budget(line, options):
    guides = ["dropout", "mean-field", "map", "concrete-dropout", "mixture"]
    comparison = mcd.compare(
        *line(40), guides, splits=[(range(32), range(32, 40))], draws=4, steps=45, **options
    )
    table = comparison.table
    assert table.candidates.nunique() == table.tuning_steps.nunique() == 1
    assert table.candidates.min() >= 8


def test_a_row_has_one_member_unless_asked_and_the_table_shows_what_differs(line):
    options = {"hidden": (4,), "lengthscale": 1.0, "likelihood": "gaussian", "compile": False}
    rows = {"tuned": "dropout", "two": {"guide": "mean-field", "ensemble": 2}}
    split = [(range(32), range(32, 40))]
    comparison = mcd.compare(*line(40), rows, splits=split, draws=4, steps=5, **options)
    assert [len(fit.members) for (fit,) in comparison.posteriors.values()] == [1, 2]
    table = comparison.table
    assert table.ensemble.tolist() == [1, 2]
    assert table.noise_scale["tuned"] == comparison.posteriors["tuned"][0].settings.noise_scale
    assert table.candidates["tuned"] > table.candidates["two"] == 0
    assert not {"hidden", "steps", "likelihood"} & {*table}
    assert all(name in str(comparison) for name in ("ensemble", "noise_scale", "candidates"))


def test_workers_share_out_the_threads(line, fixed, monkeypatch):
    seen, fit_each = set(), Fitter.fit_each
    monkeypatch.setattr(
        Fitter, "fit_each", lambda *args: seen.add(torch.get_num_threads()) or fit_each(*args)
    )
    with threads(4), joblib.parallel_config("threading"):
        mcd.compare(*line(), ["dropout"], splits=2, n_jobs=2, **fixed)
    assert seen == {2}
