"""Writing a comparison to a folder."""

import re
from pathlib import Path

from matplotlib import pyplot
from matplotlib.figure import Figure

from pyro_mcd.diagnostics import plots
from pyro_mcd.diagnostics.comparison import Comparison

# ArviZ files hold draws × rows numbers several times over, so large tables get fewer draws.
MAX_DRAWS, MIN_DRAWS, NUMBERS_PER_VARIABLE = 500, 50, 10**7


def write_comparison(comparison: Comparison, folder: Path) -> list[Path]:
    """Save the table, the verdict, the plots and one ArviZ file per guide. Returns the paths."""
    written = []

    def path(name: str) -> Path:
        written.append(folder / re.sub(r"[^\w.-]", "_", name))
        return written[-1]

    def save(figure: Figure, name: str) -> None:
        figure.savefig(path(f"{name}.png"), dpi=130, bbox_inches="tight")
        pyplot.close(figure)

    comparison.table.to_csv(path("comparison.csv"))
    path("verdict.txt").write_text(comparison.verdict + "\n", encoding="utf-8")
    save(plots.plot_comparison(comparison), "comparison")
    save(plots.plot_calibration(comparison), "calibration")
    save(plots.plot_training(comparison), "training")
    rows = sum(map(len, comparison.test_rows))
    draws = max(MIN_DRAWS, min(MAX_DRAWS, NUMBERS_PER_VARIABLE // rows))
    for guide, (posterior, *_) in comparison.posteriors.items():
        data = comparison.to_arviz(guide, draws=draws)
        data.to_netcdf(str(path(f"{guide}.nc")))
        save(plots.plot_ppc(data), f"{guide}-ppc")
        if posterior.classes is None:
            save(plots.plot_pit(data), f"{guide}-pit")
            test = comparison.data.take(comparison.test_rows[0])
            save(plots.plot_bands(posterior, test.x, test.labels), f"{guide}-bands")
    return written
