import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import dates, pyplot
from torch import distributions as dist

import pyro_mcd as mcd
from pyro_mcd.plotting.bands import bands_of
from pyro_mcd.predictive.mixture import Mixture

ALONG = torch.linspace(-2, 2, 21, dtype=torch.float64)
LIKELIHOODS = {
    "gaussian": lambda f: dist.Normal(f, 0.3),
    "heavy-tailed": lambda f: dist.StudentT(2.5, f, 0.2),
    "skewed": lambda f: dist.LogNormal(f, 0.5),
    "counts": lambda f: dist.Poisson((f - 1.5).exp()),
}


class Lines:
    """The prediction of 200 straight lines, of which a share have dropped their input."""

    def __init__(self, likelihood, dropped):
        slopes = 1 + 0.1 * torch.randn(200, 1, dtype=torch.float64)
        slopes[: round(200 * dropped)] *= 1e-3
        self.mixture = Mixture([LIKELIHOODS[likelihood]((slopes * ALONG)[..., None])])
        self.mean = self.mean_draws().mean(0)

    def mean_draws(self):
        return self.mixture.means().numpy()[..., 0]

    def interval(self, level, noise=True):
        return np.array(self.mixture.interval((1 - level) / 2, noise))[..., 0]


def follows_the_mean(mean, outer, inner):
    """Wherever the outer band does not hold it, which is over much of the axis."""
    free = (outer[0] < inner[0] - 1e-9) & (inner[1] < outer[1] - 1e-9)
    free = free[1:] & free[:-1]
    return free.mean() > 0.2 and (np.diff(inner) / np.diff(mean))[:, free].min() > 0.1


def ends_of(band):
    """The places, and the lower and upper ends, of what `fill_between` drew."""
    points = pd.DataFrame(np.concatenate([path.vertices for path in band.get_paths()]))
    ends = points.groupby(0)[1].agg(["min", "max"])
    return ends.index.to_numpy(), ends.to_numpy().T


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_draws_that_drop_the_feature_leave_the_bands_nested_and_without_flat_tops(likelihood):
    prediction = Lines(likelihood, dropped=0.06)
    total, epistemic = prediction.interval(0.9), prediction.interval(0.9, noise=False)
    assert ((epistemic[0] < total[0]) | (epistemic[1] > total[1])).any()
    assert np.ptp(epistemic[1, :8]) < 0.01 * np.ptp(prediction.mean[:8])

    _, outer, inner, centred = bands_of(prediction, 0.9, 0, counts=likelihood == "counts")
    assert centred
    assert ((outer[0] <= inner[0]) & (inner[1] <= outer[1])).all()
    assert follows_the_mean(prediction.mean, outer, inner)
    widths = [np.ptp(band, axis=0) for band in (inner, epistemic, outer)]
    np.testing.assert_allclose(widths[0], np.minimum(*widths[1:]), atol=1e-9)
    # For counts, it holds the same whole numbers.
    np.testing.assert_allclose(np.floor(outer) if likelihood == "counts" else outer, total)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_otherwise_the_dark_band_is_the_epistemic_interval(likelihood):
    prediction = Lines(likelihood, dropped=0)
    bands = bands_of(prediction, 0.9, 0, counts=likelihood == "counts")
    assert not bands.centred
    np.testing.assert_allclose(bands.inner, prediction.interval(0.9, noise=False))
    assert ((bands.outer[0] <= bands.inner[0]) & (bands.inner[1] <= bands.outer[1])).all()


def test_a_fit_that_drops_inputs_is_drawn_so(quick_fit, line):
    x, y = line()
    posterior = quick_fit(x, y, guide="dropout", drop_rate=(0.1, 0.0), learning_rate=0.05)
    (axes,) = mcd.plot_bands(posterior, x, y).axes
    (_, outer), (_, inner) = map(ends_of, axes.collections[:2])
    assert ((outer[0] <= inner[0]) & (inner[1] <= outer[1])).all()
    assert follows_the_mean(axes.lines[0].get_ydata(), outer, inner)
    assert "centred" in axes.collections[1].get_label()
    # Each dot is in the pale band just if its row is in its own interval.
    low, high = posterior.predict(x).interval()
    places, heights = axes.collections[2].get_offsets().T
    band = [np.interp(places, axes.lines[0].get_xdata(), end) for end in outer]
    np.testing.assert_array_equal((band[0] < heights) & (heights < band[1]), (low < y) & (y < high))


@pytest.fixture(scope="module")
def shop(quick_fit):
    rng, rows = np.random.default_rng(0), 160
    table = pd.DataFrame(
        {
            "date": pd.date_range("2021-01-04", periods=rows).strftime("%Y-%m-%d"),
            "sent": pd.date_range("2021-06-01", periods=rows, freq="min", tz="Asia/Tokyo"),
            "wait": pd.to_timedelta(rng.random(rows), "h"),
            "size": pd.Categorical(rng.choice(["S", "M", "$L^$"], rows), ["S", "M", "$L^$"]),
            "open": rng.random(rows) < 0.5,
            "town": [f"town {'abcdefghijklmnopqrstuvwxyz'[row % 25]}" for row in range(rows)],
            "same": 1.0,
            "sales": rng.normal(size=rows),
        }
    )
    table.loc[5, "date"] = None
    with pytest.warns(mcd.Notice, match="constant"):
        return quick_fit(table, "sales", guide="dropout"), table


def test_a_date_is_plotted_against_the_dates(shop):
    posterior, table = shop
    (axes,) = mcd.plot_bands(posterior, table, "sales", feature="date").axes
    # So few points could not follow the week, so the curve keeps to one weekday.
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("date (every 7 days)", "sales")
    days = pd.DatetimeIndex(dates.num2date(axes.lines[0].get_xdata())).tz_localize(None)
    assert set(days.day_name()) == {"Monday"}
    assert days[0] < pd.to_datetime(table.date).min() < pd.to_datetime(table.date).max() < days[-1]
    assert isinstance(axes.xaxis.get_major_formatter(), dates.ConciseDateFormatter)

    # With one row, the other features are that row's own.
    (axes,) = mcd.plot_bands(posterior, table[:1], feature="date").axes
    days = pd.DatetimeIndex(dates.num2date(axes.lines[0].get_xdata())).tz_localize(None)
    expected = posterior.predict(table.iloc[[0] * len(days)].assign(date=days)).mean
    np.testing.assert_allclose(axes.lines[0].get_ydata(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("feature", "label", "ticks"),
    [
        ("sent", "sent (UTC)", None),
        ("wait", "wait (seconds)", None),
        ("size", "size", ["S", "M", "$L^$"]),
        ("open", "open", ["False", "True"]),
    ],
)
def test_every_kind_of_column_can_be_the_axis(shop, feature, label, ticks):
    figure, axes = pyplot.subplots()
    assert mcd.plot_bands(shop[0], shop[1][:12], "sales", feature=feature, ax=axes) is figure
    assert axes.get_xlabel() == label
    assert np.nanmax(axes.lines[0].get_ydata()) > np.nanmin(axes.lines[0].get_ydata())
    if ticks:
        assert [(t.get_text(), t.get_parse_math()) for t in axes.get_xticklabels()] == [
            (tick, False) for tick in ticks
        ]


@pytest.mark.parametrize(
    ("feature", "cause"),
    [("town", "25 labels"), ("same", "left out"), ("absent", "one of 'date'"), (6, "one of 0")],
)
def test_a_column_that_cannot_be_the_axis_is_refused_with_the_cause(shop, feature, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.plot_bands(*shop, feature=feature)
