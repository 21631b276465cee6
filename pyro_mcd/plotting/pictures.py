"""The plots of a report, as PNGs."""

import base64
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from matplotlib import pyplot
from matplotlib.figure import Figure

from pyro_mcd.data.arrays import Array
from pyro_mcd.evaluation.held_out_ranges import HeldOutRange
from pyro_mcd.evaluation.results import Results
from pyro_mcd.evaluation.splits import RangeSplit, feature_place
from pyro_mcd.plotting.arviz_checks import plot_pit, plot_ppc
from pyro_mcd.plotting.bands import draw_bands, has_bands
from pyro_mcd.plotting.scores import plot_abstention, plot_calibration, plot_comparison
from pyro_mcd.plotting.sweep import NoAxisError
from pyro_mcd.plotting.training import plot_training

# ArviZ data holds draws × rows numbers several times over, so large tables get fewer draws.
MAX_DRAWS, MIN_DRAWS, NUMBERS_PER_VARIABLE = 500, 20, 10**7
# About two pixels for each of the page's, which a phone's screen needs.
DPI = 150

Keep = Callable[[str, Any], None]


@dataclass(frozen=True)
class Picture:
    """A plot as a PNG. `guide` is None for one of all the guides. `caption` is its reading."""

    kind: str
    guide: str | None
    png: bytes = field(repr=False)
    caption: str = ""

    @classmethod
    def of(cls, kind: str, figure: Figure, guide: str | None = None) -> Self:
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=DPI)
        pyplot.close(figure)
        return cls(kind, guide, png.getvalue(), " ".join(figure.get_supxlabel().split()))

    @property
    def url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


def score_pictures(comparison: Results) -> Iterator[Picture]:
    yield Picture.of("comparison", plot_comparison(comparison))
    yield Picture.of("calibration", plot_calibration(comparison))
    if comparison.data.targets.classes is not None:
        yield Picture.of("abstention", plot_abstention(comparison))
    if any(len(fits[0].history) for fits in comparison.posteriors.values()):
        yield Picture.of("training", plot_training(comparison))


def guide_pictures(comparison: Results, keep: Keep | None) -> Iterator[Picture]:
    targets = comparison.data.targets
    if targets.layout is not None:
        return  # ArviZ's checks would take every draw of every pixel.
    numbers = sum(map(len, comparison.test_rows)) * targets.columns
    draws = max(MIN_DRAWS, min(MAX_DRAWS, NUMBERS_PER_VARIABLE // numbers))
    test, level = comparison.held_out(0), comparison.options["level"]
    for guide, (posterior, *_) in comparison.posteriors.items():
        data = comparison.to_arviz(guide, draws=draws)
        if keep is not None:
            keep(guide, data)
        yield Picture.of("ppc", plot_ppc(data), guide)
        if targets.classes is None:
            yield Picture.of("pit", plot_pit(data), guide)
        if _can_draw_bands(comparison, guide):
            with suppress(NoAxisError):
                figure = draw_bands(
                    posterior, comparison.rows[guide].inputs(test), test.labels, level=level
                )
                yield Picture.of("bands", figure, guide)


def away_pictures(away: Results) -> Iterator[Picture]:
    """For the splits that the user gave as `away`."""
    if isinstance(splitter := away.options["splits"], RangeSplit):
        table = away.data.table
        feature = str(table.columns[feature_place(table, splitter.feature)])
        held_out = np.flatnonzero(np.isin(away.data.positions, away.test_rows[0]))
        yield from _bands("away", away, feature, held_out)
    yield Picture.of("away", plot_calibration(away))


def range_pictures(refit: HeldOutRange) -> Iterator[Picture]:
    kind, cut = refit.name.replace(" ", "-"), refit.cuts[0]
    held_out = np.concatenate([cut.removed, cut.split.test])
    bands = _bands(kind, refit.results, cut.feature, held_out)
    yield from bands or [Picture.of(kind, plot_calibration(refit.results))]


def _bands(kind: str, results: Results, feature: str, held_out: Array) -> list[Picture]:
    """Each guide's first fit, on one scale so that their widths can be compared."""
    data, figures = results.data, {}
    for guide, (posterior, *_) in results.posteriors.items():
        x = results.rows[guide].inputs(data)
        # A method of the user's may have been fitted without the columns' names.
        if _can_draw_bands(results, guide) and feature in map(str, posterior.inputs.read(x)):
            with suppress(NoAxisError):
                shown = {"level": results.options["level"], "title": guide, "held_out": held_out}
                figures[guide] = draw_bands(posterior, x, data.labels, feature, **shown)
    limits = [end for figure in figures.values() for end in figure.axes[0].get_ylim()]
    for figure in figures.values():
        figure.axes[0].set_ylim(min(limits), max(limits))
    return [Picture.of(kind, figure, guide) for guide, figure in figures.items()]


def _can_draw_bands(results: Results, guide: str) -> bool:
    # A likelihood without a CDF has no coverage, and no intervals.
    return has_bands(results.posteriors[guide][0]) and results.table["coverage"].notna()[guide]
