"""A comparison as one self-contained HTML page."""

import platform
from collections.abc import Iterator, Mapping
from html import escape
from importlib import metadata, resources
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from pyro_mcd import __version__
from pyro_mcd._utils.notices import DivergenceError
from pyro_mcd._utils.writing import PathLike, replacing
from pyro_mcd.evaluation.ranking import CONFIDENCE
from pyro_mcd.evaluation.results import Results, as_text
from pyro_mcd.evaluation.verdict import is_miscalibrated
from pyro_mcd.evaluation.weaknesses import without_a_range
from pyro_mcd.plotting import pictures
from pyro_mcd.plotting.style import target_name

PACKAGES = "torch", "pyro-ppl", "arviz", "numpy", "pandas", "scikit-learn"
# A joint score that doubling the draws raised by more than this, per row, is still too low.
JOINT_GAIN = 0.02


class Report:
    """The verdict, the table, the plots, the warnings, and what it takes to repeat a comparison.

    It shows itself in a notebook. `html` is the whole page, which needs no other file.
    `keep` is given each guide's name and ArviZ data, which are slow to make and too large to hold.
    Unless the comparison has an `away` or `refit` is off, the guides are fitted once more, to show
    what they do away from their training rows.
    """

    def __init__(
        self,
        comparison: Results,
        command: str | None = None,
        keep: pictures.Keep | None = None,
        *,
        refit: bool = True,
    ) -> None:
        away, why_not = comparison.away, "the guides were not fitted again"
        try:
            away = without_a_range(comparison) if away is None and refit else away
        except (ValueError, DivergenceError) as error:  # The rest is worth having without it.
            why_not = str(error).removesuffix(".")
        scores = list(pictures.score_pictures(comparison))
        away_pictures = list(pictures.away_pictures(away)) if away else []
        checks = list(pictures.guide_pictures(comparison, keep))
        self.pictures = scores + away_pictures + checks
        source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
        self.html = template.render(
            comparison=comparison,
            target=target_name(comparison.data.targets),
            confidence=f"{CONFIDENCE:.0%}",
            as_cells=_cells,
            remarks=_remarks,
            scores=scores,
            away_pictures=away_pictures,
            checks=checks,
            away=away,
            why_not=why_not,
            command=command,
            versions={"pyro_mcd": __version__, "Python": platform.python_version()}
            | {package: metadata.version(package) for package in PACKAGES},
        )

    def save(self, path: PathLike) -> None:
        with replacing(path) as partial:
            partial.write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        # In a frame, so that its styles and the notebook's leave each other alone.
        style = "width:100%;height:720px;border:1px solid #ccc"
        page = escape(self.html)
        return f'<iframe sandbox title="Report" style="{style}" srcdoc="{page}"></iframe>'


def _remarks(results: Results) -> Iterator[str]:
    """Plain words on each guide's faults, of which the verdict has room for only one."""
    yield from results.failures
    level = results.options["level"]
    for guide, trials in results.trials.items():
        if is_miscalibrated(coverage := results.facts.coverage[guide], level, results.tested):
            fault = "too narrow" if coverage < level else "wider than they need be"
            yield f"{guide}: its {level:.0%} intervals covered {coverage:.0%}, so they are {fault}."
        if np.mean([trial.joint_gain for trial in trials]) > JOINT_GAIN:
            yield f"{guide}: more draws would raise its joint score."
    yield from results.notices


def _cells(table: pd.DataFrame) -> Mapping[str, Any]:
    rows = zip(table.index, table.map(as_text).to_numpy().tolist(), strict=True)
    return {"head": list(table.columns), "body": [row for row in rows if any(row[1])]}
