"""The table and the verdict, from each guide's scores on each split."""

from collections.abc import Sequence
from functools import cached_property
from html import escape
from typing import Any, Self

import numpy as np
import pandas as pd

from pyro_mcd._utils import arviz_versions
from pyro_mcd._utils.checks import check_choice
from pyro_mcd._utils.notices import DivergenceError, collected_notices, notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.evaluation.distance import FunctionDraws, summarised
from pyro_mcd.evaluation.experiment import Outcomes, Trial, run
from pyro_mcd.evaluation.ranking import Ranking, across_splits
from pyro_mcd.evaluation.rows import Fitted, Row, target_names
from pyro_mcd.evaluation.splits import Split
from pyro_mcd.evaluation.verdict import Verdict, with_error
from pyro_mcd.guides.named import SAMPLERS
from pyro_mcd.io.arviz_data import input_dataset
from pyro_mcd.posterior.objective import objective
from pyro_mcd.predictive.scores import mean_of, summarise

# A sampler gives all its draws, up to this many times as many as a guide gives.
MORE_DRAWS = 4
_MEASURES = "mean_error", "spread_ratio", "wasserstein", "wasserstein_se", "correlation_error"
_PRINTED = "wasserstein", "spread_ratio", "log_density", "rmse", "coverage", "accuracy", "ece"
_PRINTED_AWAY = "away_log_density", "away_coverage", "away_accuracy"
_UNEQUAL_MASKS = (
    "Some models mask rows that others score. They are ranked on the rows that all score."
)


class Results:
    """The fits and scores of a `Comparison`, from which its plots and report are made."""

    def __init__(
        self,
        outcomes: Outcomes,
        rows: dict[str, Row],
        data: Dataset,
        splits: Sequence[Split],
        options: dict[str, Any],
    ) -> None:
        self.rows, self.data, self.splits, self.options = rows, data, splits, options
        self.test_rows = [data.positions[split.test] for split in splits]
        self.tested = len(np.unique(np.concatenate(self.test_rows)))
        self.notices: list[str] = []
        self.away: Self | None = None
        self.is_away = False
        self.trials: dict[str, list[Trial]] = {}
        self.failures = []
        for name, each in outcomes.items():
            # A score over the splits that went well would flatter the guide.
            if errors := [outcome for outcome in each if isinstance(outcome, DivergenceError)]:
                self.failures.append(f"{name} has no score: on {len(errors)} split(s): {errors[0]}")
            else:
                self.trials[name] = [outcome for outcome in each if isinstance(outcome, Trial)]
        if not self.trials:
            raise DivergenceError(" ".join(self.failures))
        self.posteriors = {n: [t.fitted.posterior for t in ts] for n, ts in self.trials.items()}
        self._sizes = np.array([(len(split.test), len(split.train)) for split in splits]).T
        self.ranking, self._joint = map(self._ranked, ("log_density", "joint_log_density"))
        self.best = max(self.trials, key=lambda name: self.ranking.level(name).mean)
        self.used = pd.DataFrame({name: self._used(name) for name in self.trials}).T
        self.differing = [key for key in self.used.columns if key != "guide" and self._differs(key)]
        table = pd.DataFrame.from_dict({n: self._row(n) for n in self.trials}, orient="index")
        table = table.join(self.used[self.differing].infer_objects())
        self.table = table.reindex(list(outcomes)).rename_axis("guide")

    @classmethod
    def of(
        cls, rows: dict[str, Row], data: Dataset, options: dict[str, Any], *parts: Sequence[Split]
    ) -> Self:
        """From one run over the splits and, if there is a second part, those of `away`."""
        outcomes, notices = run(rows, data, [split for part in parts for split in part], options)
        found = []
        for part in filter(None, parts):
            own = {name: [each.pop(0) for _ in part] for name, each in outcomes.items()}
            found.append(cls(own, rows, data, part, options))
            found[-1].notices[:0], found[-1].is_away = notices, len(found) > 1
        found[0].away = found[1] if found[1:] else None
        return found[0]

    @cached_property
    def facts(self) -> pd.DataFrame:
        """The table with each row's distance, target and scores away. What it lacks is NaN."""
        facts = self.table.assign(
            reference=pd.Series({name: row.reference for name, row in self.rows.items()}),
            target=pd.Series(dict.fromkeys(self.rows, "") | target_names(self.rows)),
            remedy=[row.remedy for row in self.rows.values()],
            tested=self.tested,
        )
        facts = facts.join(self.measured.drop(columns="reference", errors="ignore"))
        if self.away is not None:
            facts = facts.join(self.away.table.assign(tested=self.away.tested).add_prefix("away_"))
        wanted = *_MEASURES, *_PRINTED, *_PRINTED_AWAY, "reference_error", "away_tested"
        return facts.assign(**{name: np.nan for name in wanted if name not in facts})

    @cached_property
    def verdict(self) -> str:
        """At most 90 words: which guide to take, the evidence, and the caveat that matters most."""
        away = self.away
        shifted = {name: away.scores(name)["log_density"] for name in away.trials} if away else {}
        verdict = Verdict(self.facts, self.ranking, shifted, self.options["level"])
        return verdict.text(advises=not self.is_away)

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
        check_choice("guide", guide, self.trials)
        trials, order = self.trials[guide], np.concatenate(self.test_rows).argsort(kind="stable")
        return {k: np.concatenate([t.scores[k] for t in trials])[order] for k in trials[0].scores}

    def _ranked(self, score: str) -> Ranking:
        """By each guide's mean on each split, over the rows that every one of them scores."""
        found: dict[str, list[float]] = {name: [] for name in self.trials}
        for trials in zip(*self.trials.values(), strict=True):
            masked = np.isnan([trial.scores["log_density"] for trial in trials])
            if (masked.any(0) != masked.all(0)).any() and _UNEQUAL_MASKS not in self.notices:
                self.notices.append(_UNEQUAL_MASKS)
                notify(_UNEQUAL_MASKS)
            for means, trial in zip(found.values(), trials, strict=True):
                shared = np.where(masked.any(0), np.nan, trial.scores[score])
                means.append(mean_of(trial.scores | {"shared": shared}, "shared"))
        return Ranking({name: np.array(means) for name, means in found.items()}, self._sizes)

    def held_out(self, split: int) -> Dataset:
        return self.data.take(self.splits[split].test)

    def fits_by_split(self, guide: str) -> dict[bytes, Fitted]:
        """Those of `away` too."""
        fits = {s.key: t.fitted for s, t in zip(self.splits, self.trials[guide], strict=True)}
        return fits | (self.away.fits_by_split(guide) if self.away else {})

    @property
    def reference(self) -> str | None:
        """The name of the guide from which `distances` measures by default.

        It is the `reference` that was given, or else a sampler, or else the Gaussian process.
        With none of these, it is None. With a reference for each of several targets, it is the
        first.
        """
        if asked := [name for name in self.trials if self.rows[name].reference == name]:
            return asked[0]
        kinds = [(self.rows[name].method, name) for name in self.trials]
        return next((n for want in (*SAMPLERS, "gp") for kind, n in kinds if kind == want), None)

    def distances(self, reference: str | None = None) -> pd.DataFrame:
        """Measure how far each guide's predictions are from a reference, on the held-out rows.

        Args:
            reference: the name of the guide to measure from. By default each guide is measured
                from the reference that was sampled for it, or else from `reference`.

        Returns:
            A DataFrame with a row for each other guide that was given the reference's prior and
            temperature. Its columns are the measures of `distance`, and `wasserstein_se`, the
            standard error over the splits. With several references, `reference` names each row's.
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
            >>> print(*table.index, *table.columns)
            dropout mean_error spread_ratio wasserstein wasserstein_se correlation_error
        """
        if reference is None and self.options.get("reference"):
            return self.measured.copy()
        if (reference := reference or self.reference) is None:
            raise ValueError("no row is 'mclmc', 'nuts' or 'gp', so name the reference")
        check_choice("reference", reference, self.trials)
        alike = [n for n in self.trials if self.rows[n].target == self.rows[reference].target]
        return self._measure(reference, [n for n in alike if self.rows[n].method != "estimator"])

    @cached_property
    def measured(self) -> pd.DataFrame:
        """Each guide's distances from the reference that was sampled for it."""
        tables = {
            name: self._measure(name, [n for n in self.trials if self.rows[n].reference == name])
            for name in self.trials
            if self.rows[name].reference == name
        }
        if len(tables) > 1:
            return pd.concat(table.assign(reference=name) for name, table in tables.items())
        return next(iter(tables.values()), pd.DataFrame())

    def _measure(self, reference: str, guides: Sequence[str]) -> pd.DataFrame:
        def drawn(name: str, split: int, count: int) -> FunctionDraws:
            x, seed = self.rows[name].inputs(self.held_out(split)), self.options["seed"]
            with collected_notices():
                return FunctionDraws.of(self.posteriors[name][split].predict(x, count, seed))

        draws, sampled = self.options["draws"], self.posteriors[reference][0].settings
        count = max(draws, min((sampled.chains or 0) * (sampled.samples or 0), MORE_DRAWS * draws))
        parts: dict[str, list[Any]] = {name: [] for name in guides if name != reference}
        halves: list[Any] = []
        for split in range(len(self.splits) if parts else 0):
            truth = drawn(reference, split, count)
            halves += filter(None, [truth.own_differences()])
            for name, found in parts.items():
                found.append(drawn(name, split, draws).differences_from(truth))
        rows = {}
        for name, found in parts.items():
            each = across_splits(np.array([p["wasserstein"].mean() for p in found]), *self._sizes)
            rows[name] = summarised(found) | {"wasserstein_se": each.error}
        table = pd.DataFrame(rows, index=_MEASURES).T.rename_axis("guide")
        return table.assign(reference_error=summarised(halves)["wasserstein"]) if halves else table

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

        check_choice("guide", guide, self.trials)
        parts = []
        with collected_notices():
            for index, posterior in enumerate(self.posteriors[guide]):
                test = self.held_out(index)
                x = self.rows[guide].inputs(test)
                data = posterior.to_arviz(x, test.labels, draws=draws, seed=seed + index)
                parts.append(arviz_versions.datasets(data))
            rows, first = np.unique(
                np.concatenate([s.test for s in self.splits]), return_index=True
            )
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
        level, joint = self.ranking.level(name), self._joint.level(name)
        posteriors, difference = self.posteriors[name], self.ranking.difference(name, self.best)
        tunings = [posterior.tuning for posterior in posteriors if posterior.tuning]
        fits = [trial.fitted for trial in self.trials[name]]
        chains = [each.convergence for each in posteriors if each.convergence]
        checks = [each.converged for each in chains]
        checks += [fit.converged for fit in fits if fit.converged is not None]
        return {
            "log_density": level.mean,
            "log_density_se": level.error,
            "difference": difference.mean,
            "difference_se": difference.error,
            "within_noise": not difference.is_clear if len(fits) > 1 else np.nan,
            "joint_log_density": joint.mean,
            "joint_log_density_se": joint.error,
            **summarise(self.scores(name)),
            **({} if self.rows[name].train else objective(posteriors)),
            **({"r_hat": max(each.r_hat for each in chains)} if chains else {}),
            "converged": all(checks) if checks else np.nan,
            "parameters": round(np.mean([each.parameter_count for each in posteriors])) or np.nan,
            "candidates": round(sum(len(tuning.table) for tuning in tunings) / len(posteriors)),
            "tuning_steps": sum(tuning.replica_steps for tuning in tunings) // len(posteriors),
            "seconds": sum(fit.seconds for fit in fits),
        }

    def _used(self, name: str) -> "pd.Series[Any]":
        """Its settings. Where the splits chose differently, a text with every choice."""
        row, splits = self.rows[name], []
        for fit in self.posteriors[name]:
            own = (row if row.train else fit).settings.shown()
            own |= {"temperature": row.target[-1]} if row.shares_the_model else {}
            own |= {"steps": len(fit.records[0].terms)} if row.method == "svi" else {}
            own |= {"ensemble": len(fit.members) or None} if "ensemble" in row.usable else {}
            splits.append(own)
        used = {}
        for key, value in splits[0].items():
            texts = dict.fromkeys(as_text(each[key]) or "none" for each in splits)
            is_plain = len(texts) == 1 and isinstance(value, int | float | None)
            used[key] = value if is_plain else " | ".join(texts)
        return pd.Series(used, dtype=object)

    def _differs(self, key: str) -> bool:
        """Among the rows that it means something to. A guide without dropout differs by that."""
        names = [n for n in self.trials if key == "drop_rate" or key in self.rows[n].usable]
        return self.used[key][names].map(as_text).nunique() > 1

    def printed(self) -> pd.DataFrame:
        """The one table. Guides go across, since there are few of them."""
        facts = self.facts.loc[list(self.trials)]
        own_errors = facts.groupby("reference").reference_error.first().dropna()
        budgets = {facts.candidates[n] for n in facts.index if self.rows[n].method == "svi"}
        marks = ["converged"] * bool(facts.converged.eq(False).any())
        marks += ["candidates"] * (len(budgets) > 1)
        cells = facts[[*_PRINTED, *_PRINTED_AWAY, *marks, *self.differing, "seconds"]].map(as_text)
        cells = cells.replace(r".* \| .*", "varies", regex=True)
        for name in ("wasserstein", "log_density"):
            cells[name] = list(map(with_error, facts[name], facts[f"{name}_se"]))
        cells.loc[own_errors.index, "wasserstein"] = own_errors.map("own error {:.2g}".format)
        cells = cells.rename(columns={"wasserstein": "distance"}).rename_axis(None).T
        return cells[cells.ne("").any(axis=1)]

    def __repr__(self) -> str:
        text = f"{self.verdict}\n\n{self.printed().to_string(line_width=100)}"
        return text + (f"\n{self.away_title}." if self.away else "")

    @property
    def away_title(self) -> str:
        return f"The scores away come from holding out {self.options['away']}"

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(escape, self.verdict.splitlines()))
        return f"<p>{lines}</p>{self.printed().to_html()}"


def as_text(value: Any) -> str:
    if isinstance(value, float) and not np.isnan(value):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None or isinstance(value, float) else str(value)
