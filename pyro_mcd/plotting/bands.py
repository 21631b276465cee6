"""The prediction along one feature."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_mcd._utils.checks import check_choice, check_fraction
from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.data.arrays import Array, check_same_rows, index_of
from pyro_mcd.data.outliers import ordinary_span
from pyro_mcd.data.pairing import labelled
from pyro_mcd.plotting.style import finished, label_axes, new_axes
from pyro_mcd.plotting.sweep import Sweep, default_column, find_column, places_of
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.prediction import Prediction

# Each adjusted row needs an interval of its own, and more dots would hide the bands.
MAX_ADJUSTED_ROWS = 1000
# A draw is flat if it moves by less than this share of what the mean does. A dropped input's
# weights are narrow Gaussians, not zeros, so it still moves a little.
FLAT = 0.03
BAR_WIDTH = 0.6


class Bands(NamedTuple):
    """Each band is (lower, upper). `centred` says that the inner one has only its width right."""

    mean: Array
    outer: Array
    inner: Array
    centred: bool


def plot_bands(
    posterior: Posterior,
    x: Any,
    y: Any = None,
    *,
    feature: int | str | None = None,
    output: int = 0,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Figure:
    """Plot the prediction along one feature, with both kinds of uncertainty.

    The pale band is the interval for a new observation, `interval(level)`. The dark band is the
    epistemic interval, `interval(level, noise=False)`, which more data would narrow. The axis
    runs a little past the rows, and the other features are held at their medians or commonest
    values in `x`.

    Noise can move a quantile inwards, so the dark band is cut where it would leave the pale one.
    Counts have whole numbers as their ends, so there the pale band is extended instead. When
    dropout drops the plotted feature itself, those draws are flat lines, and an end of the
    epistemic interval sticks to them. The dark band then keeps its width but is centred on the
    mean, as far as the pale band allows, and the legend says so.

    Args:
        posterior: A fit with a table of inputs and numeric targets.
        x: The rows that give the feature's range and the other features' values.
        y: Their targets, or the name of that column of `x`, to be drawn as dots. With several
            features, up to 1,000 rows are drawn, and each lies in the pale band as it does in its
            own interval.
        feature: The name of a column, or its position among those that the fit uses. It may hold
            numbers, dates, durations, booleans or up to 20 labels. By default it is the number
            that is most correlated with the predictions.
        output: The position of the target to show, if there are several.
        level: The probability of both intervals.
        ax: The Matplotlib axes to draw in. Their figure gets no title or caption.

    Returns:
        The Matplotlib figure.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np, pandas as pd
        >>> table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=12)})
        >>> table["sales"] = np.sqrt(np.arange(12.0))
        >>> posterior = mcd.fit(table, "sales", guide="gp")
        >>> figure = mcd.plot_bands(posterior, table, "sales", feature="date")
        >>> figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()
        ('date', 'sales')
    """
    return draw_bands(posterior, x, y, feature, output, level, ax)


def draw_bands(
    posterior: Posterior,
    x: Any,
    y: Any,
    feature: int | str | None = None,
    output: int = 0,
    level: float = 0.9,
    ax: Axes | None = None,
    *,
    title: str | None = None,
    held_out: Array | None = None,
) -> Figure:
    """`plot_bands`, which can also shade the range of the rows at the positions `held_out`."""
    inputs, targets = posterior.inputs, posterior.targets
    if not has_bands(posterior):
        raise ValueError("bands are for numeric targets and a table of inputs")
    check_choice("output", output, range(targets.columns))
    check_fraction("level", level)
    x, y = labelled(x, y)
    table = inputs.read(x)
    if y is not None:
        check_same_rows(y, len(table), index_of(x))
    shown = np.linspace(0, len(table) - 1, min(len(table), MAX_ADJUSTED_ROWS)).round().astype(int)
    with collected_notices():  # The axis leaves the training range on purpose.
        own = posterior.predict(table.iloc[shown])
        column = (
            default_column(inputs, table.iloc[shown], _pick(own.mean, output))
            if feature is None
            else find_column(inputs, table, feature)
        )
        sweep = Sweep.of(inputs, x, table, column)
        bands = bands_of(posterior.predict(sweep.rows), level, output, targets.kind == "count")

    (axes,) = new_axes(ax)
    entries = _draw(axes, sweep, bands, level)
    target = targets.names[output] if targets.names else "y" + f"{output}" * (targets.columns > 1)
    reading = (
        "The dark band is doubt about the mean, and should widen away from the data. "
        "The pale band adds the noise"
    )
    if y is not None:
        places, heights = sweep.own_places, _pick(targets.encode(y).numpy(), output)
        label = "data"
        if table.shape[1] > 1 or sweep.skips_cycles:
            places, label = places[shown], "data, adjusted"
            band = np.array([np.interp(places, sweep.places, end) for end in bands.outer])
            heights = _moved(heights[shown], _ends(own, level, output, noise=True), band)
        # An outlier would leave no room for the rest.
        low, high = ordinary_span(heights)
        outlying = (
            (heights < low)
            | (heights > high)
            | (places < sweep.places[0])
            | (places > sweep.places[-1])
        )
        places, heights = places[~outlying], heights[~outlying]
        if sweep.ticks:
            jitter = np.random.default_rng(spawn_seed(0)).uniform(-0.4, 0.4, len(places))
            places = places + BAR_WIDTH * jitter
        entries[label] = axes.scatter(places, heights, 5, "0.2", linewidths=0, label=label)
        reading += f", and should hold about {level:.0%} of the dots"
        reading += f" ({outlying.sum()} far off the plot)" * bool(outlying.any())
    reading += "." + " Other features are held at typical values." * (table.shape[1] > 1)
    reading += " Some draws ignore this feature, so the dark band is centred." * bands.centred
    if held_out is not None:
        inside = places_of(table.iloc[held_out, column])
        entries["not trained on"] = axes.axvspan(
            np.nanmin(inside), np.nanmax(inside), color="C1", alpha=0.15, lw=0, zorder=0
        )
    sweep.set_ticks(axes)
    label_axes(axes, sweep.name, target)
    return finished(axes, ax, entries, title or f"Predicted {target}", reading)


def has_bands(posterior: Posterior) -> bool:
    targets = posterior.targets
    return posterior.inputs.is_table and targets.classes is None and not targets.layout


def bands_of(prediction: Prediction, level: float, output: int, counts: bool) -> Bands:
    """The prediction's two intervals, made to nest; `plot_bands` says how."""
    mean = _pick(prediction.mean, output)
    outer, inner = (_ends(prediction, level, output, noise) for noise in (True, False))
    draws = prediction.mean_draws()
    moves = np.ptp(draws.reshape(*draws.shape[:2], -1)[..., output], axis=1)
    # Fewer flat draws than half of a tail stay beyond the interval's end.
    if centred := bool(np.mean(moves < FLAT * np.ptp(mean)) > (1 - level) / 4):
        width = inner[1] - inner[0]
        low = np.maximum(np.minimum(mean - width / 2, outer[1] - width), outer[0])
        inner = np.array([low, low + width])
    if counts:  # Cutting at whole numbers would give the inner band their flat steps.
        outer = np.array([np.minimum(outer[0], inner[0]), np.maximum(outer[1], inner[1])])
    return Bands(mean, outer, inner.clip(*outer), centred)


def _draw(axes: Axes, sweep: Sweep, bands: Bands, level: float) -> dict[str, Any]:
    places, curves = sweep.places, np.array([bands.mean, *bands.outer, *bands.inner])
    if sweep.ticks:  # Each label gets a bar, and NaN parts it from the next.
        places = (places[:, None] + BAR_WIDTH * np.array([-0.5, 0.5, np.nan])).ravel()
        curves = curves.repeat(3, axis=1)
    inner = "epistemic, centred" if bands.centred else "epistemic"
    entries: dict[str, Any] = {}
    for ends, alpha, kind in [(curves[1:3], 0.2, "with noise"), (curves[3:], 0.4, inner)]:
        label = f"{100 * level:g}% {kind}"
        entries[label] = axes.fill_between(
            places, *ends, color="C0", alpha=alpha, lw=0, label=label
        )
    return entries | {"mean": axes.plot(places, curves[0], color="C0", label="mean")[0]}


def _pick(values: Array, output: int) -> Array:
    return values.reshape(len(values), -1)[:, output]


def _ends(prediction: Prediction, level: float, output: int, noise: bool) -> Array:
    return np.array([_pick(end, output) for end in prediction.interval(level, noise=noise)])


def _moved(y: Array, source: Array, goal: Array) -> Array:
    """From one interval to the same place in another. A residual would ignore skew and scale."""
    width, new_width = source[1] - source[0], goal[1] - goal[0]
    ratio = np.divide(new_width, width, out=np.ones(len(y)), where=(width > 0) & (new_width > 0))
    return np.asarray(goal[0] + (y - source[0]) * ratio)
