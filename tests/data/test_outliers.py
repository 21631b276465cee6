import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyro_mcd as mcd
from pyro_mcd.data.outliers import find_outliers

FIXED = {"hidden": (16,), "drop_rate": (0, 0.001), "lengthscale": 1.0, "ensemble": 1, "steps": 1000}


def rows(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3))
    return x, x[:, 0] + 0.1 * rng.normal(size=count)


def error_and_width(posterior):
    x, y = rows(500, 1)
    prediction = posterior.predict(x, draws=40)
    lower, upper = prediction.interval()
    return np.array([np.sqrt(np.mean((prediction.mean - y) ** 2)), np.mean(upper - lower)])


@given(st.integers(0, 99), st.integers(1, 15), st.sampled_from([9999.0, -999.0, 1e30]))
def test_planted_cells_are_found_and_no_others(seed, count, value):
    x = np.random.default_rng(seed).normal(size=(300, 2))
    x[:count, 1] = value
    (found,) = find_outliers(torch.tensor(x))
    assert (found.column, found.rows.tolist()) == (1, list(range(count)))
    assert (found.low, found.high) == (x[count:, 1].min(), x[count:, 1].max())


def test_sparse_skewed_and_constant_columns_are_no_outliers():
    rng = np.random.default_rng(0)
    columns = [rng.exponential(size=(300, 20)) * (rng.random((300, 20)) < 0.04), np.ones((300, 1))]
    columns += [rng.lognormal(size=(300, 20)), rng.random((300, 20)) < 0.01]
    assert find_outliers(torch.tensor(np.hstack(columns))) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "ratios"),  # Of the error and the width. One small network varies more by chance.
    [(FIXED, [1.2, 1.5]), ({}, [1.2, 1.2])],
)
def test_one_bad_cell_is_named_and_leaves_the_fit_as_it_was(settings, ratios):
    x, y = rows(300, 0)
    clean = mcd.fit(x, y, **settings)
    for side, place in [("x", (17, 0)), ("y", 17)]:
        data = {"x": x.copy(), "y": y.copy()}
        data[side][place] = 9999
        with pytest.warns(mcd.Notice, match=f"{side} has 9999 at row 17"):
            posterior = mcd.fit(**data, **settings)
        assert (error_and_width(posterior) < ratios * error_and_width(clean)).all()
        # Distances are not flattened: far away, the spread grows in proportion to them.
        away = [[distance, 0, 0] for distance in (10, 1e6, 1e8)]
        near, far, further = posterior.predict(away).epistemic_std
        assert near > clean.predict(away).epistemic_std[0] / 5
        assert further / far == pytest.approx(100, rel=0.5)


def test_large_targets_that_the_inputs_explain_are_still_learned():
    x, y = rows(300, 0)
    x[:, 1] = np.arange(300) % 25 == 0
    with pytest.warns(mcd.Notice, match="and 11 more such"):
        posterior = mcd.fit(x, y + 1000 * x[:, 1], guide="dropout", **FIXED)
    np.testing.assert_allclose(posterior.predict([[0, 0, 0], [0, 1, 0]]).mean, [0, 1000], atol=60)


@pytest.mark.filterwarnings("ignore:.*far outside its training range")
@pytest.mark.parametrize("guide", ["map", "gp"])
def test_every_way_to_predict_scales_an_outlier_alike(quick_fit, tmp_path, guide):
    x, y = rows(60, 0)
    table = pd.DataFrame(x, np.arange(60) + 100, ["a", "b", "c"]).assign(k=["u", "v"] * 30)
    table.loc[105, "b"] = -9999
    fit = quick_fit if guide == "map" else mcd.fit
    with pytest.warns(mcd.Notice, match="x has -9999 at row 105 in column 'b'"):
        posterior = fit(table[["k", "a", "b"]], y, guide=guide)
    posterior.save(tmp_path / "model")
    loaded, prediction = mcd.load(tmp_path / "model"), posterior.predict(table, 400)
    assert abs(prediction.mean[5]) < 30
    np.testing.assert_array_equal(loaded.predict(table, 400).mean, prediction.mean)
    drawn = loaded.sample_functions(400)(loaded.encode(table)).mean(0)
    np.testing.assert_allclose(drawn, prediction.mean, atol=0.05)
    if guide == "map":
        plain = loaded.mean_network()(loaded.encode(table)).detach()[:, 0]
        np.testing.assert_allclose(plain, prediction.mean, atol=1e-4)
        with pytest.warns(mcd.Notice, match="row 105 .* are kept"):
            assert abs(loaded.train_further(table, y, steps=2).predict(table).mean[5]) < 30


def test_an_outlier_hides_no_new_one_and_widens_no_plot(quick_fit):
    x, y = rows(60, 0)
    x[7, 0], y[9] = 9999, -9999
    table = pd.DataFrame({"a": x[:, 0]})
    with pytest.warns(mcd.Notice, match="far from the others"):
        posterior = quick_fit(table, y, likelihood="student-t")
    for value in (500.0, 9999.0):
        with pytest.warns(mcd.Notice, match="'a' is far outside its training range of -2"):
            posterior.predict(pd.DataFrame({"a": [value]}))
    axes = mcd.plot_bands(posterior, table, y).axes[0]
    assert np.abs([axes.get_xlim(), axes.get_ylim()]).max() < 30
