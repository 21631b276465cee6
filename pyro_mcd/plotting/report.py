"""A comparison as one self-contained HTML page."""

import platform
from collections.abc import Mapping
from html import escape
from importlib import metadata, resources
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from pyro_mcd import __version__
from pyro_mcd._utils.notices import DivergenceError
from pyro_mcd._utils.writing import PathLike, replacing
from pyro_mcd.evaluation.held_out_ranges import HeldOutRange, refit_without_ranges
from pyro_mcd.evaluation.ranking import CONFIDENCE
from pyro_mcd.evaluation.results import Results, as_text
from pyro_mcd.evaluation.verdict import is_miscalibrated
from pyro_mcd.evaluation.weaknesses import GROWTH
from pyro_mcd.plotting import pictures
from pyro_mcd.plotting.style import target_name

PACKAGES = "torch", "pyro-ppl", "arviz", "numpy", "pandas", "scikit-learn"
# A joint score that doubling the draws raised by more than this, per row, is still too low.
JOINT_GAIN = 0.02


class Report:
    """The verdict, the table, the plots, the warnings, and what it takes to repeat a comparison.

    It shows itself in a notebook. `html` is the whole page, which needs no other file.
    `keep` is given each guide's name and ArviZ data, which are slow to make and too large to hold.
    Unless the comparison has an `away` or `refit` is off, the guides are fitted again, without
    tuning, to show what they do away from their training rows.
    """

    def __init__(
        self,
        comparison: Results,
        command: str | None = None,
        keep: pictures.Keep | None = None,
        *,
        refit: bool = True,
    ) -> None:
        ranges, why_not = _ranges(comparison, refit)
        sections = [_section(each) for each in ranges]
        scores = list(pictures.score_pictures(comparison))
        away_pictures = list(pictures.away_pictures(comparison.away)) if comparison.away else []
        checks = list(pictures.guide_pictures(comparison, keep))
        self.pictures = scores + away_pictures + checks
        self.pictures += [picture for section in sections for picture in section["pictures"]]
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
            ranges=sections,
            why_not=why_not,
            growth=GROWTH,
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
        return (
            f'<iframe sandbox title="Report" style="{style}" srcdoc="{escape(self.html)}"></iframe>'
        )


def _ranges(comparison: Results, refit: bool) -> tuple[list[HeldOutRange], str]:
    """Or else why there are none: the rest of the report is worth having without them."""
    if comparison.away is not None or not refit:
        return [], "the guides were not fitted again"
    try:
        return refit_without_ranges(comparison), ""
    except (ValueError, DivergenceError) as error:
        return [], str(error).removesuffix(".")


def _section(each: HeldOutRange) -> dict[str, Any]:
    results, table = each.results, each.table
    rows = {
        name: [
            f"{before:{form}} → {after:{form}}" if pd.notna(after) else ""
            for before, after in table[[f"{name} before", f"{name} after"]].to_numpy()
        ]
        for name in ("coverage", "accuracy", "confidence", "log_density")
        for form in [".2f" if name == "log_density" else ".0%"]
        if f"{name} after" in table
    }
    rows["epistemic_spread"] = [f"× {g:.2f}" if pd.notna(g) else "none" for g in table["growth"]]
    remarks = _remarks(results)
    for guide, growth in table["growth"].dropna().items():
        change = "grew" if growth >= GROWTH else "hardly grew" if growth > 1 else "did not grow"
        remarks.append(f"{guide}: its epistemic spread {change} (×\N{NO-BREAK SPACE}{growth:.2f}).")
    remarks += [f"{guide} takes too long to be run again." for guide in each.left_out]
    return {
        "name": each.name,
        "features": list(dict.fromkeys(cut.feature for cut in each.cuts)),
        "folds": len(each.cuts),
        "rows": sum(map(len, results.test_rows)),
        "remarks": remarks,
        "notices": results.notices,
        "table": pd.DataFrame(rows, index=table.index).T,
        "pictures": list(pictures.range_pictures(each)),
    }


def _remarks(comparison: Results) -> list[str]:
    """Plain words on each guide's faults, of which the verdict has room for only one."""
    level, remarks = comparison.options["level"], list(comparison.failures)
    for guide, trials in comparison.trials.items():
        if is_miscalibrated(
            coverage := comparison.table.loc[guide].get("coverage", np.nan),
            level,
            comparison.tested,
        ):
            fault = "too narrow" if coverage < level else "wider than they need be"
            remarks.append(
                f"{guide}: its {level:.0%} intervals covered {coverage:.0%}, so they are {fault}."
            )
        if np.mean([trial.joint_gain for trial in trials]) > JOINT_GAIN:
            remarks.append(f"{guide}: more draws would raise its joint score.")
    return remarks


def _cells(table: pd.DataFrame) -> Mapping[str, Any]:
    rows = zip(table.index, table.map(as_text).to_numpy().tolist(), strict=True)
    return {"head": list(table.columns), "body": [row for row in rows if any(row[1])]}
