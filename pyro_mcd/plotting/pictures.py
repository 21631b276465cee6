"""The plots of a report, as PNGs."""

import base64
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from matplotlib import pyplot
from matplotlib.figure import Figure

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
            x = comparison.rows[guide].inputs(test)
            with suppress(NoAxisError):
                yield Picture.of("bands", draw_bands(posterior, x, test.labels, level=level), guide)


def away_pictures(away: Results) -> Iterator[Picture]:
    """Each guide's bands over a held-out range, on one scale so that they can be compared."""
    data, splitter, figures = away.data, away.options["away"], {}
    if isinstance(splitter, RangeSplit):
        feature = str(data.table.columns[feature_place(data.table, splitter.feature)])
        shown = {"level": away.options["level"], "held_out": away.splits[0].test}
        for guide, (posterior, *_) in away.posteriors.items():
            x = away.rows[guide].inputs(data)
            # A method of the user's may have been fitted without the columns' names.
            if _can_draw_bands(away, guide) and feature in map(str, posterior.inputs.read(x)):
                with suppress(NoAxisError):
                    figures[guide] = draw_bands(
                        posterior, x, data.labels, feature, title=guide, **shown
                    )
    limits = [end for figure in figures.values() for end in figure.axes[0].get_ylim()]
    for guide, figure in figures.items():
        figure.axes[0].set_ylim(min(limits), max(limits))
        yield Picture.of("away", figure, guide)
    yield Picture.of("away", plot_calibration(away))


def _can_draw_bands(results: Results, guide: str) -> bool:
    # A likelihood without a CDF has no coverage, and no intervals.
    return has_bands(results.posteriors[guide][0]) and results.table["coverage"].notna()[guide]
