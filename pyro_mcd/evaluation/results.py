"""The table and the verdict, from each guide's scores on each split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Self

import numpy as np
import pandas as pd

from pyro_mcd._utils.checks import check_choice
from pyro_mcd._utils.notices import DivergenceError, collected_notices, notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.evaluation.distance import row_distances, summarise_distances
from pyro_mcd.evaluation.splits import Split
from pyro_mcd.evaluation.verdict import Estimate, across_splits, describe_lead
from pyro_mcd.io import arviz_versions
from pyro_mcd.io.arviz_data import input_dataset
from pyro_mcd.posterior.posterior import Posterior, objective
from pyro_mcd.predictive.scores import mean_of, summarise

_UNEQUAL_MASKS = (
    "Some models mask rows that others score. They are ranked on the rows that all score."
)


@dataclass(frozen=True, eq=False)
class Trial:
    """One guide on one split: its fit, and the scores of each held-out row."""

    posterior: Posterior
    scores: dict[str, Array]


class Results:
    """The fits and scores of a `Comparison`, from which its plots and report are made."""

    def __init__(
        self,
        results: Mapping[str, Sequence[Trial | DivergenceError]],
        data: Dataset,
        splits: Sequence[Split],
        notices: list[str],
        options: dict[str, Any],
    ) -> None:
        self.data, self.test_rows = data, [data.positions[split.test] for split in splits]
        self._tests = [split.test for split in splits]
        self.notices, self.options = notices, options
        self.away: Self | None = None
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

        sizes = np.array([(len(split.test), len(split.train)) for split in splits]).T
        by_split = self._log_densities()
        levels = {name: across_splits(values, *sizes) for name, values in by_split.items()}
        self.best = max(levels, key=lambda name: levels[name].mean)
        self.differences = {
            name: across_splits(values - by_split[self.best], *sizes)
            for name, values in by_split.items()
        }
        rows = {name: self._row(name, levels[name]) for name in self._trials}
        self.table = pd.DataFrame.from_dict(rows, orient="index").reindex(list(results))
        self.table.index.name = "guide"
        others = [
            describe_lead(self.best, n, d) for n, d in self.differences.items() if n != self.best
        ]
        others = others + failures or [f"{self.best} is the only guide."]
        for name, fits in self.posteriors.items():
            if count := sum(not fit.convergence.converged for fit in fits if fit.convergence):
                others.append(f"{name} did not converge on {count} split(s), so it is not exact.")
        self.verdict = "\n".join(others)

    def scores(self, guide: str) -> dict[str, Array]:
        """Give one guide's scores on each held-out row.

        Args:
            guide: the guide's name in the table.

        Returns:
            A dict of arrays whose first axis is the held-out rows, in the order of the data. A row
            appears as often as it was held out. The example shows the keys for numeric targets.
            Classes have "log_density", "accuracy", "brier", "confidence" and "entropy".

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> guides = ["dropout", "gp"]
            >>> comparison = mcd.compare(x, y, guides, splits=2, likelihood="gaussian", **settings)
            >>> scores = comparison.scores("dropout")
            >>> list(scores)
            ['log_density', 'squared_error', 'crps', 'coverage', 'width', 'pit']
            >>> scores["log_density"].shape
            (200,)
        """
        check_choice("guide", guide, self._trials)
        trials, order = self._trials[guide], np.concatenate(self.test_rows).argsort(kind="stable")
        return {k: np.concatenate([t.scores[k] for t in trials])[order] for k in trials[0].scores}

    def _log_densities(self) -> dict[str, Array]:
        """Each guide's mean on each split, over the rows that every one of them scores."""
        found: dict[str, list[float]] = {name: [] for name in self._trials}
        for trials in zip(*self._trials.values(), strict=True):
            masked = np.isnan([trial.scores["log_density"] for trial in trials])
            if (masked.any(0) != masked.all(0)).any() and _UNEQUAL_MASKS not in self.notices:
                self.notices.append(_UNEQUAL_MASKS)
                notify(_UNEQUAL_MASKS)
            for means, trial in zip(found.values(), trials, strict=True):
                shared = np.where(masked.any(0), np.nan, trial.scores["log_density"])
                means.append(mean_of(trial.scores | {"shared": shared}, "shared"))
        return {name: np.array(means) for name, means in found.items()}

    def held_out(self, split: int) -> Dataset:
        return self.data.take(self._tests[split])

    @property
    def reference(self) -> str | None:
        """The name of the guide from which `distances` measures by default.

        It is that of NUTS or, failing that, of the Gaussian process. With neither, it is None.
        """
        kinds = [(fits[0].settings.traits.method, name) for name, fits in self.posteriors.items()]
        return next((name for want in ("nuts", "gp") for kind, name in kinds if kind == want), None)

    def distances(self, reference: str | None = None) -> pd.DataFrame:
        """Measure how far each guide's predictions are from a reference, on the held-out rows.

        Args:
            reference: the name of the guide to measure from. By default it is NUTS or, failing
                that, the Gaussian process.

        Returns:
            A DataFrame with a row for each other guide, and the measures of `distance` as columns.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> guides = ["dropout", "gp"]
            >>> comparison = mcd.compare(x, y, guides, splits=2, likelihood="gaussian", **settings)
            >>> table = comparison.distances()
            >>> list(table.index), list(table.columns)
            (['dropout'], ['mean_error', 'spread_ratio', 'wasserstein'])
        """
        if (reference := reference or self.reference) is None:
            raise ValueError("no row is 'nuts' or 'gp', so name the reference")
        check_choice("reference", reference, self._trials)
        draws, seed = self.options["draws"], self.options["seed"]
        parts: dict[str, list[dict[str, Array]]] = {n: [] for n in self._trials if n != reference}
        with collected_notices():
            for index in range(len(self._tests)):
                x = self.held_out(index).rows
                truth = self.posteriors[reference][index].predict(x, draws, seed)
                for name, found in parts.items():
                    found.append(
                        row_distances(self.posteriors[name][index].predict(x, draws, seed), truth)
                    )
        table = {
            name: summarise_distances(
                {key: np.concatenate([p[key] for p in found]) for key in found[0]}
            )
            for name, found in parts.items()
        }
        return pd.DataFrame.from_dict(table, orient="index").rename_axis("guide")

    def to_arviz(self, guide: str, *, draws: int = 500, seed: int = 0) -> Any:
        """Export one guide's predictions of the held-out rows as ArviZ data.

        Each row is predicted by the first fit that held it out, so no fit has seen its own rows.

        Args:
            guide: the guide's name in the table.
            draws, seed: as for `Posterior.predict`.

        Returns:
            ArviZ data with the groups of `Posterior.to_arviz`. The coordinate `row` holds the
            rows' positions in the data.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import numpy as np
            >>> rng = np.random.default_rng(0)
            >>> x = rng.uniform(-2, 2, size=(200, 1))
            >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
            >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
            >>> guides = ["dropout", "gp"]
            >>> comparison = mcd.compare(x, y, guides, splits=2, likelihood="gaussian", **settings)
            >>> comparison.to_arviz("dropout", draws=50).log_likelihood["y"].shape
            (1, 50, 200)
        """
        import xarray

        check_choice("guide", guide, self._trials)
        parts = []
        with collected_notices():
            for index, posterior in enumerate(self.posteriors[guide]):
                test = self.held_out(index)
                data = posterior.to_arviz(test.rows, test.labels, draws=draws, seed=seed + index)
                parts.append(arviz_versions.datasets(data))
            rows, first = np.unique(np.concatenate(self._tests), return_index=True)
            # Each split may have left out other columns, so the inputs come from the whole table.
            groups = {"constant_data": input_dataset(self.data.take(rows).rows, self.data.inputs)}
        for group in sorted(set(parts[0]).intersection(*parts) - groups.keys()):
            # A model's latent variables differ from split to split, and have no rows.
            by_row = [name for name, values in parts[0][group].items() if "row" in values.dims]
            joined = xarray.concat([part[group][by_row] for part in parts], "row")
            groups[group] = joined.isel(row=first)
        labels = self.data.positions[rows]
        return arviz_versions.build({n: g.assign_coords(row=labels) for n, g in groups.items()})

    def _row(self, name: str, level: Estimate) -> dict[str, Any]:
        posteriors, difference = self.posteriors[name], self.differences[name]
        records = [record for posterior in posteriors for record in posterior.records]
        tunings = [posterior.tuning for posterior in posteriors if posterior.tuning]
        return {
            "log_density": level.mean,
            "log_density_se": level.error,
            "difference": difference.mean,
            "difference_se": difference.error,
            "within_noise": -difference.mean <= difference.margin,
            **summarise(self.scores(name)),
            **objective(posteriors),
            "parameters": round(np.mean([posterior.parameter_count for posterior in posteriors])),
            "candidates": round(sum(len(tuning.table) for tuning in tunings) / len(posteriors)),
            "tuning_steps": sum(tuning.replica_steps for tuning in tunings) // len(posteriors),
            "seconds": sum(r.seconds for r in records) + sum(t.seconds for t in tunings),
        }

    def __repr__(self) -> str:
        # Guides go across, since there are few of them and many columns.
        cells = self.table.map(as_text)
        text = f"{cells.T.to_string()}\n\n{self.verdict}"
        return text if self.away is None else f"{text}\n\n{self.away_title}\n\n{self.away!r}"

    @property
    def away_title(self) -> str:
        return f"Away from the training rows, holding out {self.options['away']}"

    def _repr_html_(self) -> str:
        html = f"{self.table.to_html(float_format='{:.4g}'.format)}<p>{escape(self.verdict)}</p>"
        if self.away is None:
            return html
        return f"{html}<h4>{escape(self.away_title)}</h4>{self.away._repr_html_()}"


def as_text(value: Any) -> str:
    if isinstance(value, float) and not np.isnan(value):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None or isinstance(value, float) else str(value)
