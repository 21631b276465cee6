"""What `compare` returns."""

from pyro_mcd.evaluation.results import Results
from pyro_mcd.plotting.report import Report


class Comparison(Results):
    """Guides fitted to the same splits, and scored on the rows that each split held out.

    Attributes:
        table: one row per guide; docs/api.md explains the columns.
        best: the name of the guide with the highest held-out log density.
        verdict: in words, which differences from it are more than noise.
        away: the same comparison on the splits given as `away`, or None.
        posteriors: for each guide, its fit on each split.
        test_rows: for each split, the positions of the rows that it held out.
        notices: what was decided or went wrong on the way.
        options: what was asked for.
    """

    def report(self) -> Report:
        """One HTML page on all of this. It shows itself in a notebook, and has `save(path)`."""
        return Report(self)
