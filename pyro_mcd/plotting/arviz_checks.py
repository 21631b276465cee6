"""ArviZ's checks of a predictive distribution."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator, MaxNLocator, ScalarFormatter

from pyro_mcd._utils import arviz_versions
from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd.data.arrays import Array
from pyro_mcd.io.arviz_data import as_dataset
from pyro_mcd.models.layout import IGNORED
from pyro_mcd.plotting.style import (
    DPI,
    HEIGHT,
    WIDTH,
    Ax,
    figure_of,
    finished,
    given_axes,
    label_axes,
    label_ticks,
)

REPLICATIONS = 50
# More targets than this share one panel, and more classes than this go by their numbers.
MAX_PANELS, MAX_NAMED_CLASSES = 6, 20
# Simulations that span this many times the observations would leave a density too few bins.
HEAVY_TAILS = 5


class Panel(NamedTuple):
    """One target's known values, and their simulations as (draws, values)."""

    name: str
    observed: Array
    simulated: Array

    @property
    def is_discrete(self) -> bool:
        return self.observed.dtype.kind in "iub"


def plot_ppc(data: Any, *, ax: Ax = None) -> Figure:
    """Plot ArviZ's predictive check: the observed targets over data sets that the model simulates.

    The observed curve should look like one of the simulated ones. Counts, classes and very heavy
    tails are drawn as cumulative shares, and other targets as densities. Up to six targets get a
    panel each, and more than that are pooled.

    Args:
        data: ArviZ data with observed targets, from `Posterior.to_arviz`, `Comparison.to_arviz`
            or `from_svi`.
        ax: Matplotlib axes, one for each panel. Their figure gets no title or caption.

    Returns:
        The Matplotlib figure.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np, pandas as pd
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 60))
        >>> y = pd.Series(x + 0.3 * noise, name="height")
        >>> posterior = mcd.fit(x[:30], y[:30], guide="gp")
        >>> figure = mcd.plot_ppc(posterior.to_arviz(x[30:], y[30:], draws=50))
        >>> figure.axes[0].get_xlabel()
        'height'
    """
    panels = list(_panels(data))
    cumulative = any(
        p.is_discrete or np.ptp(p.simulated) > HEAVY_TAILS * np.ptp(p.observed) for p in panels
    )
    samples = min(REPLICATIONS, len(panels[0].simulated))
    given, classes = given_axes(ax, len(panels)), _classes(data)
    drawn = arviz_versions.predictive_check(_as_arviz(panels), samples, given, cumulative)
    _restyle(drawn, ax)
    for axes, panel in zip(drawn, panels, strict=True):
        label_axes(axes, panel.name, "share at or below" if cumulative else "density")
        low, high = float(panel.observed.min()), float(panel.observed.max())
        (left, right), reach = axes.get_xlim(), high - low or np.inf
        axes.set_xlim(max(left, low - reach), min(right, high + reach))
        if panel.is_discrete:
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        if classes:
            label_ticks(axes, classes)
    entries = {"observed": Line2D([], [], color="k"), "simulated": Line2D([], [], color="C0")}
    reading = "Each thin curve is a data set that the model simulated. The observed curve should "
    return finished(drawn[0], ax, entries, "Predictive check", reading + "look like one of them.")


def plot_pit(data: Any, *, ax: Ax = None) -> Figure:
    """Plot ArviZ's check that the targets' predictive quantiles are uniform.

    The probability integral transform (PIT) of a target is the share of its predictive draws that
    lie below it. These shares are uniform if the model is calibrated. Ties between counts are
    broken at random. ArviZ 0.23 draws their density, and ArviZ 1.x draws how far their cumulative
    distribution is from the uniform one.

    Args:
        data: ArviZ data with observed targets, as for `plot_ppc`. Use rows that the model was not
            trained on.
        ax: Matplotlib axes, one for each panel. Their figure gets no title or caption.

    Returns:
        The Matplotlib figure.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np, pandas as pd
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 60))
        >>> y = pd.Series(x + 0.3 * noise, name="height")
        >>> posterior = mcd.fit(x[:30], y[:30], guide="gp")
        >>> figure = mcd.plot_pit(posterior.to_arviz(x[30:], y[30:], draws=50))
        >>> figure.axes[0].get_xlabel()
        'predictive quantile of height'
    """
    panels = [_without_ties(panel) for panel in _panels(data)]
    drawn, height, reading = arviz_versions.pit_check(
        _as_arviz(panels), given_axes(ax, len(panels))
    )
    _restyle(drawn, ax)
    for axes, panel in zip(drawn, panels, strict=True):
        label_axes(axes, f"predictive quantile of {panel.name}", height)
    return finished(drawn[0], ax, {}, "Probability integral transform", reading)


def _panels(data: Any) -> Iterator[Panel]:
    groups = arviz_versions.datasets(data)
    if "observed_data" not in groups:
        raise ValueError("this plot needs the observed targets: pass y to to_arviz")
    # Only the library's own data names its target, and marks labels as ignored.
    target = groups["observed_data"].attrs.get("target")
    for variable, values in groups["observed_data"].items():
        draws = groups["posterior_predictive"][variable]
        parts = [(target or str(variable), values, draws)]
        if 1 < values.sizes.get("output", 1) <= MAX_PANELS:
            parts = [
                (name if isinstance(name, str) else f"y{name}", values[at], draws[at])
                for place, name in enumerate(values["output"].values.tolist())
                for at in [{"output": place}]
            ]
        for name, own, simulated in parts:
            observed = own.values.ravel()
            known = ~np.isnan(observed)
            if target and observed.dtype.kind == "i":
                known = observed != IGNORED
            flat = simulated.transpose(..., *own.dims).values.reshape(-1, len(observed))
            yield Panel(name, observed[known], flat[:, known])


def _without_ties(panel: Panel) -> Panel:
    """Uniform noise on whole numbers gives the randomised PIT, which alone can be uniform."""
    if not panel.is_discrete:
        return panel
    rng = np.random.default_rng(spawn_seed(0))  # Seed 0 itself may have simulated the user's rows.
    return Panel(panel.name, *(values + rng.random(values.shape) for values in panel[1:]))


def _as_arviz(panels: Sequence[Panel]) -> Any:
    """Under plain names, since ArviZ would draw a "$" in the user's as mathematics."""
    named = {f"y{place}": panel for place, panel in enumerate(panels)}
    groups = {
        "observed_data": {n: ([f"{n}_row"], p.observed) for n, p in named.items()},
        "posterior_predictive": {
            n: (["chain", "draw", f"{n}_row"], p.simulated[None]) for n, p in named.items()
        },
    }
    return arviz_versions.build({name: as_dataset(group, {}) for name, group in groups.items()})


def _classes(data: Any) -> list[str]:
    posterior = arviz_versions.datasets(data).get("posterior")
    if posterior is None or "target" not in posterior.attrs or "class" not in posterior.coords:
        return []
    names = list(map(str, posterior["class"].values))
    return names if len(names) <= MAX_NAMED_CLASSES else []


def _restyle(drawn: Sequence[Axes], ax: Ax) -> None:
    """With the size and the type of the other plots, in place of ArviZ's."""
    if ax is None:
        size = WIDTH, HEIGHT * len(drawn)
        figure_of(drawn[0]).set(dpi=DPI, size_inches=size, layout_engine="constrained")
    for axes in drawn:
        axes.set_title("")
        axes.tick_params(labelsize="medium")
        axes.yaxis.set_major_locator(AutoLocator())
        axes.yaxis.set_major_formatter(ScalarFormatter())
        for text in (axes.xaxis.label, axes.yaxis.label, *axes.texts):
            text.set_fontsize("medium")
