"""Writing a comparison to a folder, in place of any earlier one."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pyro_mcd._utils.arviz_versions import as_netcdf
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.writing import check_writable, is_same_file, replace_together
from pyro_mcd.comparison.comparison import Comparison
from pyro_mcd.guides.named import guide_names
from pyro_mcd.plotting.report import Report

_PLOTS = "comparison", "calibration", "abstention", "training", "away"


@dataclass(frozen=True)
class ResultsFolder:
    """Its report ends in the digests of the other results, which tell them from the user's files.

    `inputs` are the files that the command reads.
    """

    path: Path
    inputs: Sequence[Path]

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def check(self, guides: Sequence[str], *, has_distances: bool, has_away: bool) -> None:
        """Refuse before the work what would be refused after it."""
        names = ["report.html", "comparison.csv", "verdict.txt"]
        names += ["distances.csv"] * has_distances + ["away.csv"] * has_away
        paths = [self.path / name for name in (*names, *(f"{plot}.png" for plot in _PLOTS))]
        for guide in map(_file_name, guides):
            paths += [self.path / f"{guide}.nc", *self.path.glob(f"{guide}-*.png")]
        self._check([*paths, *self._earlier_results()])

    def write(self, comparison: Comparison, command: str) -> int:
        """Gives the number of files."""
        files = {self.path / _file_name(name): b for name, b in _files(comparison, command).items()}
        files[self.report] += b"".join(_stamp(*f) for f in files.items() if f[0] != self.report)
        stale = [path for path in self._earlier_results() if path not in files]
        self._check([*files, *stale])
        replace_together(files, stale)
        names = "away.csv", "distances.csv", *(f"{_file_name(name)}.nc" for name in guide_names())
        unwritten = {self.path / name for name in names} - {*files, *self.inputs}
        if others := sorted(path.name for path in unwritten if path.exists()):
            notify(f"{self.path} also holds {others}, which are not from this comparison.")
        return len(files)

    def _check(self, paths: Sequence[Path]) -> None:
        for path in paths:
            check_writable(path, [*self.inputs, *(other for other in paths if other != path)])

    def _earlier_results(self) -> list[Path]:
        """Those that are as they were written, and that this command does not read."""
        if not self.report.is_file():
            return []
        stamps = self.report.read_bytes().rpartition(b"</html>")[2]
        return [
            path
            for path in self.path.iterdir()
            if os.fsencode(f" {path.name} ") in stamps
            and path.is_file()
            and _stamp(path, path.read_bytes()) in stamps
            and not any(is_same_file(path, each) for each in self.inputs)
        ]


def _files(comparison: Comparison, command: str) -> dict[str, bytes]:
    """The tables, the verdict, the report, its plots, and one ArviZ file for each guide."""
    files: dict[str, bytes] = {}
    report = Report(comparison, command, lambda g, data: files.update({f"{g}.nc": as_netcdf(data)}))
    for picture in report.pictures:
        name = picture.kind if picture.guide is None else f"{picture.guide}-{picture.kind}"
        files[f"{name}.png"] = picture.png
    texts = {"comparison.csv": comparison.table.to_csv(), "verdict.txt": f"{comparison.verdict}\n"}
    if len(comparison.measured):
        texts["distances.csv"] = comparison.measured.to_csv()
    if comparison.away is not None:
        texts["away.csv"] = comparison.away.table.to_csv()
    texts["report.html"] = report.html
    return files | {name: text.encode(errors="backslashreplace") for name, text in texts.items()}


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)


def _stamp(path: Path, content: bytes) -> bytes:
    return f"\n<!-- {path.name} {hashlib.sha256(content).hexdigest()} -->".encode()
