"""Writing a comparison to a folder."""

import re
from pathlib import Path

from pyro_mcd._utils.notices import notify
from pyro_mcd.comparison.comparison import Comparison
from pyro_mcd.plotting.report import Report


def write_comparison(comparison: Comparison, folder: Path, command: str) -> list[Path]:
    """Save the table, the verdict, the report, its plots, and one ArviZ file per guide."""
    written = []

    def path(name: str) -> Path:
        written.append(folder / re.sub(r"[^\w.-]", "_", name))
        return written[-1]

    comparison.table.to_csv(path("comparison.csv"))
    if comparison.measured is not None:
        comparison.measured.table.to_csv(path("distances.csv"))
    verdict = comparison.verdict
    if comparison.away is not None:
        comparison.away.table.to_csv(path("away.csv"))
        verdict += f"\n\n{comparison.away_title}\n\n{comparison.away.verdict}"
    path("verdict.txt").write_text(verdict + "\n", encoding="utf-8")
    report = Report(comparison, command, lambda name, data: data.to_netcdf(str(path(f"{name}.nc"))))
    report.save(path("report.html"))
    for picture in report.pictures:
        name = picture.kind if picture.guide is None else f"{picture.guide}-{picture.kind}"
        path(f"{name}.png").write_bytes(picture.png)
    if stale := sorted(file.stem for file in set(folder.glob("*.nc")) - set(written)):
        notify(f"{folder} also holds files for {stale}, which are not from this comparison.")
    return written
