"""Scores on held-out rows."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pyro_mcd.data.arrays import Array
from pyro_mcd.data.pairing import labelled
from pyro_mcd.evaluation.ranking import CONFIDENCE
from pyro_mcd.evaluation.results import Results
from pyro_mcd.plotting.style import LINE, Ax, finished, label_axes, new_axes, target_name, wrapped
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.abstention import abstention_curve
from pyro_mcd.predictive.scores import mean_of, reliability, score_rows


def plot_calibration(
    source: Results | Posterior, x: Any = None, y: Any = None, *, ax: Ax = None
) -> Figure:
    """Plot how often the intervals hold the target, or how often a confident label is right.

    For numbers, the plot shows the coverage of the central interval at every level. For classes,
    it shows the accuracy in ten bins of confidence. A curve below the diagonal is overconfident.

    Args:
        source: A `Comparison`, whose held-out rows are used, or a `Posterior`.
        x: For a posterior, rows that it was not trained on.
        y: Their targets, or the name of that column of `x`.
        ax: The Matplotlib axes to draw in. Their figure gets no title or caption.

    Returns:
        The Matplotlib figure, with one curve for each guide.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 60))
        >>> y = x + 0.3 * noise
        >>> posterior = mcd.fit(x[:30], y[:30], guide="gp")
        >>> figure = mcd.plot_calibration(posterior, x[30:], y[30:])
        >>> figure.axes[0].get_ylabel()
        'share of targets covered'
    """
    scores = _held_out_scores(source, x, y)
    (axes,) = new_axes(ax)
    (diagonal,) = axes.plot([0, 1], [0, 1], color="0.6", linestyle="--", label="calibrated")
    entries = {"calibrated": diagonal}
    for name, rows in scores.items():
        if "pit" in rows:
            levels, needed = np.linspace(0, 1, 21), 2 * np.abs(rows["pit"] - 0.5)
            # Heaviside's step keeps the NaN of an element that is ignored.
            covered = [
                mean_of(rows | {"covered": np.heaviside(level - needed, 1)}, "covered")
                for level in levels
            ]
            (entries[name],) = axes.plot(levels, covered, label=name)
            label_axes(axes, "level of the central interval", "share of targets covered")
            reading = "Below the diagonal, the intervals are too narrow. Above it, they are wider "
            reading += "than they need be."
        else:
            confidence, accuracy, share = reliability(
                rows["confidence"], rows["accuracy"], rows.get("weight")
            )
            (entries[name],) = axes.plot(confidence, accuracy, label=name)
            axes.scatter(confidence, accuracy, 10 + 200 * share, color=entries[name].get_color())
            label_axes(axes, "confidence in the predicted class", "accuracy")
            reading = "Below the diagonal, the model is overconfident. A larger dot stands for "
            reading += "more rows, so it counts for more."
    return finished(axes, ax, entries, f"Calibration: {_target(source)}", reading)


def plot_abstention(
    source: Results | Posterior, x: Any = None, y: Any = None, *, ax: Ax = None
) -> Figure:
    """Plot a classifier's accuracy as it declines to answer its most doubtful rows.

    Rows are declined in the order of their entropy, the highest first. A curve that rises shows
    that the uncertainty finds the mistakes. Every row counts once, whatever its weight.

    Args:
        source: A `Comparison`, whose held-out rows are used, or a `Posterior`.
        x: For a posterior, rows that it was not trained on.
        y: Their labels, which may include unseen classes, or the name of that column of `x`.
        ax: The Matplotlib axes to draw in. Their figure gets no title or caption.

    Returns:
        The Matplotlib figure, with one curve for each guide.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 80))
        >>> y = np.where(x > noise, "yes", "no")
        >>> posterior = mcd.fit(
        ...     x[:40], y[:40], guide="dropout", hidden=(8,), drop_rate=0.1, lengthscale=1, steps=30
        ... )
        >>> figure = mcd.plot_abstention(posterior, x[40:], y[40:])
        >>> figure.axes[0].get_ylabel()
        'accuracy on the rest'
    """
    curves = _abstention_curves(source, x, y)
    (axes,) = new_axes(ax)
    entries = {}
    for name, curve in curves.items():
        (entries[name],) = axes.plot(curve.abstained, curve.accuracy, label=name)
    label_axes(axes, "share of rows abstained on", "accuracy on the rest")
    reading = "The most doubtful rows are declined first. A curve that rises shows that the "
    reading += "uncertainty finds the mistakes."
    return finished(axes, ax, entries, f"Abstention: {_target(source)}", reading)


def plot_comparison(comparison: Results, *, ax: Ax = None) -> Figure:
    """Plot how far each guide is from the exact posterior or, without one, from the best guide.

    With a `reference`, each guide is a point: its distance, with one standard error, and its
    spread as a share of the reference's. The reference is black, at its own error.

    Without one, the plot shows the held-out log density, paired by split and with 95% confidence
    intervals. A bar that reaches zero is within noise of the best. A single split gives no bars.

    Args:
        comparison: What `compare` returned, or its `away`.
        ax: The Matplotlib axes to draw in. Their figure gets no title or caption.

    Returns:
        The Matplotlib figure.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 60))
        >>> guides = {name: {"guide": "gp", "activation": name} for name in ("relu", "erf")}
        >>> comparison = mcd.compare(x, x + 0.3 * noise, guides, splits=2, draws=50)
        >>> figure = mcd.plot_comparison(comparison)
        >>> [label.get_text() for label in figure.axes[0].get_yticklabels()]
        ['relu', 'erf']
    """
    if len(comparison.measured):
        return _plot_distances(comparison, ax)
    differences = [comparison.ranking.difference(n, comparison.best) for n in comparison.trials]
    names = [wrapped(name, 20) for name in comparison.trials]
    lines = max(len(name.splitlines()) for name in names)
    (axes,) = new_axes(ax, height=1 + LINE * (1 + lines) * len(names))
    means, places = [d.mean for d in differences], np.arange(len(names))
    axes.axvline(0, color="0.6", linestyle="--")
    margins = [d.margin if d.margin < np.inf else 0 for d in differences]
    axes.errorbar(means, places, xerr=margins, fmt="o", capsize=4)
    axes.set_yticks(places, names, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.locator_params("x", nbins=4)
    label_axes(axes, "nats per row, from the best", "guide")
    reading = "Further right is better. " + (
        f"A guide whose {CONFIDENCE:.0%} bar reaches zero is within noise of the best."
        if len(comparison.test_rows) > 1
        else "One split cannot tell a difference from noise, so there are no bars."
    )
    return finished(axes, ax, {}, f"Held-out log density: {_target(comparison)}", reading)


def _plot_distances(comparison: Results, ax: Ax) -> Figure:
    facts, (axes,), entries = comparison.facts, new_axes(ax), dict[str, Any]()
    axes.axhline(100, color="0.6", linestyle="--", zorder=0)
    groups = facts[facts.wasserstein.notna()].groupby("reference", sort=False)
    for shape, (reference, rows) in zip(cycle("os^Dv"), groups):
        error = rows.reference_error.iloc[0]
        axes.axvspan(0, error, color="k", alpha=0.08, lw=0)
        (entries[str(reference)],) = axes.plot(error, 100, shape, color="k")
        for name, row in rows.iterrows():
            colour = f"C{list(comparison.trials).index(str(name))}"
            label = str(name) + " (not converged)" * (row.converged in [False])
            place = row.wasserstein, 100 * row.spread_ratio
            axes.errorbar(*place, xerr=row.wasserstein_se, color=colour, capsize=3)
            (entries[label],) = axes.plot(*place, shape, color=colour)
    axes.set(xlim=(0, None), ylim=(-5, 1.1 * axes.get_ylim()[1]))
    label_axes(axes, "distance from the reference", "spread, as % of the reference's")
    reading = "Nearer the black mark is better. Below the line, a guide is too sure. Grey is the "
    reading += "reference's own error, and a bar is one standard error."
    reading += " Compare only marks of one shape, which share a target." * (groups.ngroups > 1)
    return finished(axes, ax, entries, f"Against the reference: {_target(comparison)}", reading)


def _target(source: Results | Posterior) -> str:
    return target_name(source.data.targets if isinstance(source, Results) else source.targets)


def _held_out_scores(source: Results | Posterior, x: Any, y: Any) -> dict[str, dict[str, Array]]:
    if isinstance(source, Results):
        return {name: source.scores(name) for name in source.posteriors}
    x, y = _given_rows(x, y)
    return {"posterior": score_rows(source.predict(x), y, source.targets)}


def _abstention_curves(source: Results | Posterior, x: Any, y: Any) -> dict[str, pd.DataFrame]:
    if isinstance(source, Posterior) and source.classes is not None:
        x, y = _given_rows(x, y)
        return {"posterior": source.predict(x).abstention(y)}
    curves = {}
    for name, rows in _held_out_scores(source, x, y).items():
        if "entropy" not in rows:
            raise ValueError("abstention is for classifiers")
        known = ~np.isnan(entropy := rows["entropy"].ravel())
        curves[name] = abstention_curve(entropy[known], rows["accuracy"].ravel()[known])
    return curves


def _given_rows(x: Any, y: Any) -> tuple[Any, Any]:
    if x is None or y is None:
        raise ValueError("this plot of a posterior needs held-out rows: pass x and y")
    return labelled(x, y)
