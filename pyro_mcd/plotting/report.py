"""A comparison as one self-contained HTML page."""

import platform
from collections.abc import Iterator, Mapping
from html import escape
from importlib import metadata, resources
from typing import Any

import jinja2
import pandas as pd

from pyro_mcd import __version__
from pyro_mcd._utils.notices import DivergenceError
from pyro_mcd._utils.writing import PathLike, replacing
from pyro_mcd.evaluation.held_out_ranges import HeldOutRange, refit_without_ranges
from pyro_mcd.evaluation.results import Results, as_text
from pyro_mcd.evaluation.verdict import CONFIDENCE
from pyro_mcd.evaluation.weaknesses import GROWTH
from pyro_mcd.plotting import pictures
from pyro_mcd.plotting.style import target_name

PACKAGES = "torch", "pyro-ppl", "arviz", "numpy", "pandas", "scikit-learn"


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
        table, away = comparison.table, comparison.away
        self.html = template.render(
            comparison=comparison,
            target=target_name(comparison.data.targets),
            rows=len(comparison.data),
            confidence=f"{CONFIDENCE:.0%}",
            table=_cells(table.T),
            remarks=list(_remarks(comparison)),
            away_table=away and _cells(away.table.T),
            away_remarks=away and list(_remarks(away)),
            distances=_distances(comparison),
            away_distances=away and _distances(away),
            scores=scores,
            away_pictures=away_pictures,
            checks=checks,
            ranges=sections,
            why_not=why_not,
            growth=GROWTH,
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


def _distances(results: Results) -> Mapping[str, Any] | None:
    if results.reference is None or results.measure(results.reference).table.empty:
        return None
    return _cells(results.measure(results.reference).shown().round(10))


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
    remarks = list(_remarks(results))
    for guide, growth in table["growth"].dropna().items():
        change = "grew" if growth >= GROWTH else "hardly grew" if growth > 1 else "did not grow"
        remarks.append(f"{guide}: its epistemic spread {change} (×\N{NO-BREAK SPACE}{growth:.2f}).")
    remarks += [f"{guide} diverged." for guide in results.table.index.difference(table.index)]
    remarks += [f"{guide} takes too long to be run again." for guide in each.left_out]
    return {
        "name": each.name,
        "features": list(dict.fromkeys(cut.feature for cut in each.cuts)),
        "folds": len(each.cuts),
        "rows": sum(map(len, results.test_rows)),
        "remarks": remarks,
        "notices": results.notices,
        "table": _cells(pd.DataFrame(rows, index=table.index).T),
        "pictures": list(pictures.range_pictures(each)),
    }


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
    return pd.DataFrame(columns)


def _cells(table: pd.DataFrame) -> Mapping[str, Any]:
    rows = zip(table.index, table.map(as_text).to_numpy().tolist(), strict=True)
    return {"head": list(table.columns), "body": [row for row in rows if any(row[1])]}
