"""What `compare` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd.checks import check_choice
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.diagnostics.verdict import Estimate, across_splits, describe
from pyro_mcd.notices import DivergenceError
from pyro_mcd.posterior import arviz_versions
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.scores import summarise

# The ELBO's terms are noisy from step to step, so they are averaged over the last steps.
FINAL_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Trial:
    """One guide on one split: its fit, and the scores of each held-out row."""

    posterior: Posterior
    scores: dict[str, Array]


class Comparison:
    """Guides fitted to the same splits, and scored on the rows that each split held out.

    Attributes:
        table: one row per guide; docs/api.md explains the columns.
        best: the name of the guide with the highest held-out log density.
        verdict: in words, which differences from it are more than noise.
        posteriors: for each guide, its fit on each split.
        test_rows: for each split, the positions of the rows that it held out.
    """

    def __init__(
        self,
        results: Mapping[str, Sequence[Trial | DivergenceError]],
        data: Dataset,
        test_rows: Sequence[Array],
    ) -> None:
        self.data, self.test_rows = data, list(test_rows)
        self._trials: dict[str, list[Trial]] = {}
        failures = []
        for name, outcomes in results.items():
            errors = [outcome for outcome in outcomes if isinstance(outcome, DivergenceError)]
            if errors:  # A score over the splits that went well would flatter the guide.
                failures.append(f"{name} has no score: on {len(errors)} split(s): {errors[0]}")
            else:
                self._trials[name] = [o for o in outcomes if isinstance(o, Trial)]
        if not self._trials:
            raise DivergenceError(" ".join(failures))
        self.posteriors = {n: [t.posterior for t in trials] for n, trials in self._trials.items()}

        sizes = np.array([len(rows) for rows in test_rows])
        by_split = {
            name: np.array([trial.scores["log_density"].mean() for trial in trials])
            for name, trials in self._trials.items()
        }
        levels = {name: across_splits(values, sizes) for name, values in by_split.items()}
        self.best = max(levels, key=lambda name: levels[name].mean)
        self.differences = {
            name: across_splits(values - by_split[self.best], sizes)
            for name, values in by_split.items()
        }
        rows = {name: self._row(name, levels[name]) for name in self._trials}
        self.table = pd.DataFrame.from_dict(rows, orient="index").reindex(list(results))
        self.table.index.name = "guide"
        others = [describe(self.best, n, d) for n, d in self.differences.items() if n != self.best]
        self.verdict = "\n".join(others + failures) or f"{self.best} is the only guide."

    def scores(self, guide: str) -> dict[str, Array]:
        """The held-out scores of every row, in the data's order."""
        check_choice("guide", guide, self._trials)
        trials, order = self._trials[guide], np.concatenate(self.test_rows).argsort()
        return {k: np.concatenate([t.scores[k] for t in trials])[order] for k in trials[0].scores}

    def to_arviz(self, guide: str, *, draws: int = 500, seed: int = 0) -> Any:
        """ArviZ data for every row, each predicted by the fit that held it out."""
        import xarray

        check_choice("guide", guide, self._trials)
        parts = []
        for index, posterior in enumerate(self.posteriors[guide]):
            test = self.data.take(self.test_rows[index])
            data = posterior.to_arviz(test.x, test.labels, draws=draws, seed=seed + index)
            parts.append(arviz_versions.datasets(data))
        rows = np.concatenate(self.test_rows)
        return arviz_versions.build(
            {
                group: xarray.concat([part[group] for part in parts], "row")
                .assign_coords(row=rows)
                .sortby("row")
                for group in parts[0]
            }
        )

    def _row(self, name: str, level: Estimate) -> dict[str, Any]:
        posteriors, difference = self.posteriors[name], self.differences[name]
        records = [record for posterior in posteriors for record in posterior.records]
        final = [r.terms[int(len(r.terms) * (1 - FINAL_SHARE)) :].mean(0) for r in records]
        tunings = [posterior.tuning for posterior in posteriors if posterior.tuning]
        log_likelihood, kl = np.mean(final, 0)
        return {
            "log_density": level.mean,
            "log_density_se": level.error,
            "difference": difference.mean,
            "difference_se": difference.error,
            "within_noise": -difference.mean <= difference.margin,
            **summarise(self.scores(name)),
            "elbo_log_likelihood": log_likelihood,
            "elbo_kl": kl,
            "parameters": round(np.mean([posterior.parameter_count for posterior in posteriors])),
            "candidates": round(sum(len(tuning.table) for tuning in tunings) / len(posteriors)),
            "tuning_steps": sum(tuning.replica_steps for tuning in tunings) // len(posteriors),
            "seconds": sum(r.seconds for r in records) + sum(t.seconds for t in tunings),
        }

    def __repr__(self) -> str:
        def number(value: float) -> str:
            return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"

        # Guides go across, since there are few of them and many columns.
        cells = self.table.map(lambda v: number(v) if isinstance(v, float) else str(v))
        return f"{cells.T.to_string()}\n\n{self.verdict}"

    def _repr_html_(self) -> str:
        from html import escape

        return f"{self.table.to_html(float_format='{:.4g}'.format)}<p>{escape(self.verdict)}</p>"
