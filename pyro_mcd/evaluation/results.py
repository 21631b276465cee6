"""The table and the verdict, from each guide's scores on each split."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean
from typing import Any, Self

import numpy as np
import pandas as pd

from pyro_mcd._utils.checks import check_choice
from pyro_mcd._utils.notices import DivergenceError, collected_notices, notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.evaluation.reference import Distances, shares_the_model
from pyro_mcd.evaluation.splits import Split
from pyro_mcd.evaluation.verdict import (
    Ranking,
    describe_budgets,
    describe_distances,
    describe_joint,
    describe_lead,
)
from pyro_mcd.guides.named import SAMPLERS
from pyro_mcd.io import arviz_versions
from pyro_mcd.io.arviz_data import input_dataset
from pyro_mcd.posterior.posterior import Posterior, objective
from pyro_mcd.predictive.scores import mean_of, summarise
from pyro_mcd.settings.settings import Settings

# The columns that are printed. The others are for the table and the report.
PRINTED = "log_density", "joint_log_density", "rmse", "crps", "coverage", "width"
PRINTED_FOR_CLASSES = "log_density", "joint_log_density", "accuracy", "brier", "ece"
_UNEQUAL_MASKS = (
    "Some models mask rows that others score. They are ranked on the rows that all score."
)


@dataclass(frozen=True, eq=False)
class Trial:
    """One guide on one split: its fit, each held-out row's scores, and `JointScores.gain`."""

    posterior: Posterior
    scores: dict[str, Array]
    joint_gain: float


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
        self._distances: dict[str, Distances] = {}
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
        self._single, self._joint = (
            Ranking(self._means(score), *sizes) for score in ("log_density", "joint_log_density")
        )
        self.best, self.differences = self._single.best, self._single.differences
        rows = {name: self._row(name) for name in self._trials}
        self.table = pd.DataFrame.from_dict(rows, orient="index").reindex(list(results))
        self.table.index.name = "guide"
        asked = options.get("reference")
        self.measured = (
            self.measure(asked) if asked in self._trials and rows.keys() - {asked} else None
        )
        self.verdict = "\n".join(self._verdict(failures))

    def _verdict(self, failures: list[str]) -> Iterator[str]:
        stalled = {
            name: sum(not fit.convergence.converged for fit in fits if fit.convergence)
            for name, fits in self.posteriors.items()
        }
        if (measured := self.measured) is not None:
            own = [n for n in measured.table.index if shares_the_model(self._settings(n).guide)]
            is_exact = not stalled[measured.reference]
            yield from describe_distances(measured, own, is_exact, self._single)
        for name, count in stalled.items():
            if count:
                yield f"{name} did not converge on {count} split(s), so it is not exact."
        leads = [
            describe_lead(self.best, n, d) for n, d in self.differences.items() if n != self.best
        ]
        yield from leads + failures or [f"{self.best} is the only guide."]
        trained = {n: s for n in self._trials if (s := self._settings(n)).traits.method == "svi"}
        yield from describe_budgets(
            {name: int(self.table["candidates"][name]) for name in trained},
            {name: settings.ensemble or 1 for name, settings in trained.items()},
        )
        if leads and _UNEQUAL_MASKS not in self.notices:
            gains = {n: fmean(t.joint_gain for t in ts) for n, ts in self._trials.items()}
            yield from describe_joint(self._joint, gains)

    def _settings(self, guide: str) -> Settings:
        return self.posteriors[guide][0].settings

    def scores(self, guide: str) -> dict[str, Array]:
        """Give one guide's scores on each held-out row.

        Args:
            guide: the guide's name in the table.

        Returns:
            A dict of arrays whose first axis is the held-out rows, in the order of the data. A row
            appears as often as it was held out. The example shows the keys for numeric targets.
            Classes have "log_density", "accuracy", "brier", "confidence", "entropy" and
            "joint_log_density".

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
            >>> print(*scores)
            log_density squared_error crps coverage width pit joint_log_density
            >>> scores["log_density"].shape
            (200,)
        """
        check_choice("guide", guide, self._trials)
        trials, order = self._trials[guide], np.concatenate(self.test_rows).argsort(kind="stable")
        return {k: np.concatenate([t.scores[k] for t in trials])[order] for k in trials[0].scores}

    def _means(self, score: str) -> dict[str, Array]:
        """Each guide's mean on each split, over the rows that every one of them scores."""
        found: dict[str, list[float]] = {name: [] for name in self._trials}
        for trials in zip(*self._trials.values(), strict=True):
            masked = np.isnan([trial.scores["log_density"] for trial in trials])
            if (masked.any(0) != masked.all(0)).any() and _UNEQUAL_MASKS not in self.notices:
                self.notices.append(_UNEQUAL_MASKS)
                notify(_UNEQUAL_MASKS)
            for means, trial in zip(found.values(), trials, strict=True):
                shared = np.where(masked.any(0), np.nan, trial.scores[score])
                means.append(mean_of(trial.scores | {"shared": shared}, "shared"))
        return {name: np.array(means) for name, means in found.items()}

    def held_out(self, split: int) -> Dataset:
        return self.data.take(self._tests[split])

    @property
    def reference(self) -> str | None:
        """The name of the guide from which `distances` measures by default.

        It is the `reference` that was given, or else a sampler, or else the Gaussian process.
        With none of these, it is None.
        """
        if (asked := self.options.get("reference")) in self._trials:
            return asked
        kinds = [(self._settings(name).traits.method, name) for name in self._trials]
        return next((n for want in (*SAMPLERS, "gp") for kind, n in kinds if kind == want), None)

    def distances(self, reference: str | None = None) -> pd.DataFrame:
        """Measure how far each guide's predictions are from a reference, on the held-out rows.

        Args:
            reference: the name of the guide to measure from. By default it is `reference`.

        Returns:
            A DataFrame with a row for each other guide, and the measures of `distance` as columns.
            Estimators are left out, since they draw no functions.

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
            (['dropout'], ['mean_error', 'spread_ratio', 'wasserstein', 'correlation_error'])
        """
        if (reference := reference or self.reference) is None:
            raise ValueError("no row is 'mclmc', 'nuts' or 'gp', so name the reference")
        check_choice("reference", reference, self._trials)
        return self.measure(reference).table.copy()

    def measure(self, reference: str) -> Distances:
        if reference not in self._distances:
            rows = (self.held_out(index).rows for index in range(len(self._tests)))
            draws, seed = self.options["draws"], self.options["seed"]
            self._distances[reference] = Distances.of(reference, self.posteriors, rows, draws, seed)
        return self._distances[reference]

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
        # Latent variables and a sampler's statistics differ from split to split, and have no rows.
        for group in sorted(set(parts[0]).intersection(*parts) - {*groups, "sample_stats"}):
            by_row = [name for name, values in parts[0][group].items() if "row" in values.dims]
            joined = xarray.concat([part[group][by_row] for part in parts], "row")
            groups[group] = joined.isel(row=first)
        labels = self.data.positions[rows]
        return arviz_versions.build({n: g.assign_coords(row=labels) for n, g in groups.items()})

    def _row(self, name: str) -> dict[str, Any]:
        level, joint = self._single.level(name), self._joint.level(name)
        posteriors, difference = self.posteriors[name], self.differences[name]
        records = [record for posterior in posteriors for record in posterior.records]
        tunings = [posterior.tuning for posterior in posteriors if posterior.tuning]
        return {
            "log_density": level.mean,
            "log_density_se": level.error,
            "difference": difference.mean,
            "difference_se": difference.error,
            "within_noise": not difference.is_clear if len(self._tests) > 1 else np.nan,
            "joint_log_density": joint.mean,
            "joint_log_density_se": joint.error,
            **summarise(self.scores(name)),
            **objective(posteriors),
            "parameters": round(np.mean([each.parameter_count for each in posteriors])) or np.nan,
            "candidates": round(sum(len(tuning.table) for tuning in tunings) / len(posteriors)),
            "tuning_steps": sum(tuning.replica_steps for tuning in tunings) // len(posteriors),
            "seconds": sum(r.seconds for r in records) + sum(t.seconds for t in tunings),
        }

    def _printed(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """Tables of text under their titles. Guides go across, since there are few of them."""
        table = self.table.loc[list(self._trials)]
        names = PRINTED if self.data.targets.classes is None else PRINTED_FOR_CLASSES
        cells = table[[*names, "seconds"]].map(as_text)
        for name in names[:2] if len(self._tests) > 1 else ():
            cells[name] += table[f"{name}_se"].map(" ± {:.2g}".format)
        yield "On held-out rows", cells.T
        if self.measured is not None and len(self.measured.table):
            shown = self.measured.shown().dropna().map(as_text)
            yield f"Distance from {self.measured.reference}", shown

    def __repr__(self) -> str:
        tables = (t.rename_axis(columns=title).to_string() for title, t in self._printed())
        text = "\n\n".join([self.verdict, *tables])
        return text if self.away is None else f"{text}\n\n{self.away_title}\n\n{self.away!r}"

    @property
    def away_title(self) -> str:
        return f"Away from the training rows, holding out {self.options['away']}"

    def _repr_html_(self) -> str:
        tables = (t.rename_axis(columns=title).to_html() for title, t in self._printed())
        html = f"<p>{'<br>'.join(map(escape, self.verdict.splitlines()))}</p>{''.join(tables)}"
        if self.away is None:
            return html
        return f"{html}<h4>{escape(self.away_title)}</h4>{self.away._repr_html_()}"


def as_text(value: Any) -> str:
    if isinstance(value, float) and not np.isnan(value):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None or isinstance(value, float) else str(value)
