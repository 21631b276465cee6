"""Scores on held-out rows."""

from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.figure import Figure

from pyro_mcd.data.arrays import Array
from pyro_mcd.data.pairing import labelled
from pyro_mcd.evaluation.results import Results
from pyro_mcd.evaluation.verdict import CONFIDENCE
from pyro_mcd.plotting.style import SIZE, add_legend, titled
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.prediction import abstention_curve
from pyro_mcd.predictive.scores import reliability, score_rows


def plot_calibration(source: Results | Posterior, x: Any = None, y: Any = None) -> Figure:
    """Coverage against an interval's level or, for classes, accuracy against confidence.

    A comparison uses its held-out rows. A posterior needs some: `x` and `y`.
    """
    scores = _held_out_scores(source, x, y)
    figure, axes = pyplot.subplots(figsize=SIZE, layout="constrained")
    axes.plot([0, 1], [0, 1], color="0.6", linestyle="--", label="calibrated")
    for name, rows in scores.items():
        if "pit" in rows:
            levels = np.linspace(0, 1, 21)
            needed = 2 * np.abs(rows["pit"][~np.isnan(rows["pit"])] - 0.5)
            axes.plot(
                levels,
                [np.mean(needed <= level) if len(needed) else np.nan for level in levels],
                label=name,
            )
            axes.set(xlabel="level of the central interval", ylabel="share of targets covered")
        else:
            confidence, accuracy, share = reliability(rows["confidence"], rows["accuracy"])
            (line,) = axes.plot(confidence, accuracy, label=name)
            axes.scatter(confidence, accuracy, 10 + 200 * share, color=line.get_color())
            axes.set(xlabel="confidence (marker area: share of rows)", ylabel="accuracy")
    add_legend(axes)
    return titled(figure, "Calibration")


def plot_abstention(source: Results | Posterior, x: Any = None, y: Any = None) -> Figure:
    """A classifier's accuracy on the rest, as it abstains on the rows of highest entropy.

    A comparison uses its held-out rows. A posterior needs some: `x` and `y`.
    """
    scores = _held_out_scores(source, x, y)
    if not all("entropy" in rows for rows in scores.values()):
        raise ValueError("abstention is for classifiers")
    figure, axes = pyplot.subplots(figsize=SIZE, layout="constrained")
    for name, rows in scores.items():
        known = ~np.isnan(entropy := rows["entropy"].ravel())
        curve = abstention_curve(entropy[known], rows["accuracy"].ravel()[known])
        axes.plot(curve.abstained, curve.accuracy, label=name)
    axes.set(xlabel="share of rows abstained on", ylabel="accuracy on the rest")
    add_legend(axes)
    return titled(figure, "Accuracy against abstention")


def plot_comparison(comparison: Results) -> Figure:
    """Each guide's paired difference from the best. A bar that reaches zero is within noise."""
    names, differences = zip(*comparison.differences.items(), strict=True)
    figure, axes = pyplot.subplots(figsize=(6, 1.6 + 0.45 * len(names)), layout="constrained")
    means, places = [d.mean for d in differences], np.arange(len(names))
    axes.axvline(0, color="0.6", linestyle="--")
    axes.errorbar(
        means,
        places,
        xerr=[d.margin if d.margin < np.inf else 0 for d in differences],
        fmt="o",
        capsize=4,
    )
    axes.set_yticks(places, [name.replace("$", r"\$") for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_xlabel(f"nats per row, with a {CONFIDENCE:.0%} confidence interval")
    figure.suptitle("Held-out log density, relative to the best")
    return figure


def _held_out_scores(source: Results | Posterior, x: Any, y: Any) -> dict[str, dict[str, Array]]:
    if isinstance(source, Results):
        return {name: source.scores(name) for name in source.posteriors}
    if x is None or y is None:
        raise ValueError("this plot of a posterior needs held-out rows: pass x and y")
    x, y = labelled(x, y)
    return {"posterior": score_rows(source.predict(x), y, source.targets)}
