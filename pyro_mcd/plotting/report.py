"""A comparison as one self-contained HTML page."""

import base64
import io
import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from importlib import metadata, resources
from typing import Any

import jinja2
import pandas as pd
from matplotlib import pyplot
from matplotlib.figure import Figure

from pyro_mcd import __version__
from pyro_mcd._utils.writing import PathLike, replacing
from pyro_mcd.evaluation.results import Results, as_text
from pyro_mcd.evaluation.verdict import CONFIDENCE
from pyro_mcd.plotting.arviz_checks import plot_pit, plot_ppc
from pyro_mcd.plotting.bands import numeric_features, plot_bands
from pyro_mcd.plotting.scores import plot_abstention, plot_calibration, plot_comparison
from pyro_mcd.plotting.training import plot_training

PACKAGES = "torch", "pyro-ppl", "arviz", "numpy", "pandas", "scikit-learn"
# ArviZ data holds draws × rows numbers several times over, so large tables get fewer draws.
MAX_DRAWS, MIN_DRAWS, NUMBERS_PER_VARIABLE = 500, 20, 10**7
_CAPTIONS = {
    "comparison": "A bar that reaches zero is within noise of the best.",
    "calibration": "On held-out rows. A curve below the diagonal is overconfident.",
    "away": "On the rows held out here. A curve below the diagonal is overconfident.",
    "abstention": "A curve that rises shows that the uncertainty finds the mistakes.",
    "training": "Curves that still climb at the end call for more steps.",
    "ppc": "The observed targets should look like one of the simulated sets.",
    "pit": "A calibrated curve stays near the reference line.",
    "bands": "Along one feature, by the fit of the first split.",
}

Keep = Callable[[str, Any], None]


@dataclass(frozen=True)
class Picture:
    """A plot as a PNG. `guide` is None for one of all the guides."""

    kind: str
    guide: str | None
    png: bytes = field(repr=False)

    @property
    def caption(self) -> str:
        return _CAPTIONS[self.kind]

    @property
    def url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


class Report:
    """The verdict, the table, the plots, the warnings, and what it takes to repeat a comparison.

    It shows itself in a notebook. `html` is the whole page, which needs no other file.
    `keep` is given each guide's name and ArviZ data, which are slow to make and too large to hold.
    """

    def __init__(
        self, comparison: Results, command: str | None = None, keep: Keep | None = None
    ) -> None:
        self.pictures = list(_pictures(comparison, keep))
        source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
        reference, table, away = comparison.reference, comparison.table, comparison.away
        compared = reference is not None and len(comparison.posteriors) > 1
        self.html = template.render(
            comparison=comparison,
            target=", ".join(comparison.data.targets.names or ["y"]),
            rows=len(comparison.data),
            confidence=f"{CONFIDENCE:.0%}",
            table=_cells(table.T),
            remarks=list(_remarks(comparison)),
            away_table=away and _cells(away.table.T),
            away_remarks=away and list(_remarks(away)),
            distances=_cells(comparison.distances().round(10)) if compared else None,
            pictures=self.pictures,
            command=command,
            settings=_cells(_settings(comparison)),
            versions={"pyro_mcd": __version__, "Python": platform.python_version()}
            | {package: metadata.version(package) for package in PACKAGES},
        )

    def save(self, path: PathLike) -> None:
        with replacing(path) as partial:
            partial.write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        # In a frame, so that its styles and the notebook's leave each other alone.
        style = "width:100%;height:720px;border:1px solid #ccc"
        return (
            f'<iframe sandbox title="Report" style="{style}" srcdoc="{escape(self.html)}"></iframe>'
        )


def _export_draws(comparison: Results) -> int:
    numbers = sum(map(len, comparison.test_rows)) * comparison.data.targets.columns
    return max(MIN_DRAWS, min(MAX_DRAWS, NUMBERS_PER_VARIABLE // numbers))


def _pictures(comparison: Results, keep: Keep | None) -> Iterator[Picture]:
    def picture(kind: str, figure: Figure, guide: str | None = None) -> Picture:
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=100, bbox_inches="tight")
        pyplot.close(figure)
        return Picture(kind, guide, png.getvalue())

    numeric = comparison.data.targets.classes is None
    yield picture("comparison", plot_comparison(comparison))
    yield picture("calibration", plot_calibration(comparison))
    if comparison.away is not None:
        yield picture("away", plot_calibration(comparison.away))
    if not numeric:
        yield picture("abstention", plot_abstention(comparison))
    if any(len(fits[0].history) for fits in comparison.posteriors.values()):
        yield picture("training", plot_training(comparison))
    if comparison.data.targets.layout is not None:
        return  # ArviZ's checks would take every draw of every pixel.
    test = comparison.held_out(0)
    for guide, (posterior, *_) in comparison.posteriors.items():
        data = comparison.to_arviz(guide, draws=_export_draws(comparison))
        if keep is not None:
            keep(guide, data)
        yield picture("ppc", plot_ppc(data), guide)
        if numeric:
            yield picture("pit", plot_pit(data), guide)
        if numeric and numeric_features(posterior) and test.y.shape[0] > 1:
            yield picture("bands", plot_bands(posterior, test.rows, test.labels), guide)


def _remarks(comparison: Results) -> Iterator[str]:
    """Plain words on calibration, where it is off by more than the test rows' own noise."""
    level, rows = comparison.options["level"], len(set().union(*map(set, comparison.test_rows)))
    margin = 3 * (level * (1 - level) / rows) ** 0.5
    for guide, coverage in comparison.table.get("coverage", pd.Series()).items():
        if abs(coverage - level) > margin:
            fault = "too narrow" if coverage < level else "wider than they need be"
            yield f"{guide}: its {level:.0%} intervals covered {coverage:.0%}, so they are {fault}."


def _settings(comparison: Results) -> pd.DataFrame:
    """What each guide used. Where the splits chose differently, every choice."""
    columns = {}
    for guide, fits in comparison.posteriors.items():
        shown = [fit.settings.shown() for fit in fits]
        choices = {name: dict.fromkeys(as_text(each[name]) for each in shown) for name in shown[0]}
        columns[guide] = {name: " | ".join(filter(None, seen)) for name, seen in choices.items()}
    table = pd.DataFrame(columns)
    return table[(table != "").any(axis=1)]


def _cells(table: pd.DataFrame) -> Mapping[str, Any]:
    rows = zip(table.index, table.map(as_text).to_numpy().tolist(), strict=True)
    return {"head": list(table.columns), "body": list(rows)}
