"""Which guide to take, the evidence and the caveat, in a few lines."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd.data.arrays import Array
from pyro_mcd.evaluation.ranking import Ranking

MOST_WORDS, MOST_WORDS_IN_A_NAME = 90, 6
# A spread within this share of the reference's is near enough.
SPREAD_TOLERANCE = 0.1
# A shift often has one split, whose rows cannot show the noise of training. So a lead there must be
# beyond their own noise, and also this many nats per row.
SHIFT_NATS = 0.1


class Verdict:
    """`facts` is `Results.facts`, and `away` has each guide's log densities under the shift."""

    def __init__(
        self, facts: Any, ranking: Ranking, away: Mapping[str, Array], level: float
    ) -> None:
        self.facts, self.ranking, self.away, self.level = facts, ranking, away, level
        scored = facts[facts.log_density.notna()].sort_values("log_density", ascending=False)
        measured = scored[scored.wasserstein.notna()]
        # With a reference, only converged rows of its model may be advised.
        self.pool = measured[measured.converged.ne(False)] if len(measured) else scored

    def _choice(self) -> str:
        """The best predictor, near and away together, of those that are not clearly worse.

        That is first under the shift, then on the folds, and then by distance within a target.
        """
        if len(shifted := (pool := self.pool)[pool.away_log_density.notna()]):
            leader = shifted.away_log_density.idxmax()
            pool = shifted[[not self._leads_away(leader, name) for name in shifted.index]]
        best, *others = pool.index
        pool = pool.drop([name for name in others if self.ranking.difference(name, best).is_clear])
        pool = pool.drop([n for n in pool.index if any(self._is_closer(m, n) for m in pool.index)])
        return str((pool.log_density + pool.away_log_density.fillna(0)).idxmax())

    def _is_closer(self, guide: str, other: str) -> bool:
        a, b = self.facts.loc[guide], self.facts.loc[other]
        error = np.nanmax([0, a.reference_error, np.hypot(a.wasserstein_se, b.wasserstein_se)])
        return bool(a.reference == b.reference and b.wasserstein - a.wasserstein > error)

    def _leads_away(self, guide: str, other: str) -> bool:
        scores, by_row = self.facts.away_log_density, self.away[guide] - self.away[other]
        error = np.nanstd(by_row) / np.sqrt(np.isfinite(by_row).sum())
        return bool(scores[guide] - scores[other] > max(SHIFT_NATS, 2 * error))

    def text(self, advises: bool = True) -> str:
        """A sentence a line. If they are too long, the last of the evidence goes first."""
        faults = list(self._faults())
        if not advises:
            best = self.facts.log_density.idxmax()
            return f"{self._name(best)} predicts best here.\n{self._density(best)}"
        if self.pool.empty:
            return "\n".join(["No guide can be advised yet.", *faults])
        first = f"Take {self._name(choice := self._choice())}."
        evidence = [*self._distance(choice), *self._shift(choice), self._density(choice)]
        caveats = faults or list(self._caveats(choice))[:1]
        while len(" ".join(lines := [first, *evidence, *caveats]).split()) > MOST_WORDS:
            (evidence or caveats).pop()
        return "\n".join(lines)

    def _distance(self, choice: str) -> Iterator[str]:
        if pd.isna((own := self.facts.loc[choice]).wasserstein):
            return
        truth = "exact posterior" if self.facts.converged[own.reference] else "reference"
        truth = f"its {truth}" if own.target else f"the {truth}"
        size = with_error(own.wasserstein, own.wasserstein_se)
        if (others := self.pool[self.pool.reference == own.reference].drop(choice)).empty:
            yield f"Its distance from {truth} is {size}."
            return
        name, other = _short(rival := others.wasserstein.idxmin()), others.loc[rival]
        sizes = f"{size} against {with_error(other.wasserstein, other.wasserstein_se)}"
        if self._is_closer(choice, rival):
            yield f"It is closest to {truth}: {sizes} for {name}."
        elif self._is_closer(rival, choice):
            yield f"It is further from {truth} than {name}, which predicts worse: {sizes}."
        else:
            yield f"It is as close to {truth} as {name}, within error: {sizes}."

    def _rival(self, choice: str, score: str) -> Any:
        """The best of the others, of which a reference is none."""
        others = self.facts[self.facts.reference != self.facts.index].drop(choice, errors="ignore")
        return others[score].idxmax() if others[score].notna().any() else None

    def _shift(self, choice: str) -> Iterator[str]:
        scores = self.facts.away_log_density
        if pd.notna(scores[choice]) and (rival := self._rival(choice, "away_log_density")):
            is_clear = self._leads_away(choice, rival) or self._leads_away(rival, choice)
            lead = self._lead(rival, scores[choice] - scores[rival], np.nan)
            yield f"Away from the training rows it {lead}{', which may be noise' * (not is_clear)}."

    def _density(self, choice: str) -> str:
        if (rival := self._rival(choice, "log_density")) is None:
            return "It is the only guide with a score."
        lead = self.ranking.difference(choice, rival)
        few = " for so few splits" * (abs(lead.mean) > 2 * lead.error)
        doubt = "" if lead.is_clear else f", which is within noise{few}"
        doubt = ", but one split cannot tell that from noise" if np.isnan(lead.error) else doubt
        return f"On held-out rows it {self._lead(rival, lead.mean, lead.error)}{doubt}."

    def _lead(self, rival: str, lead: float, error: float) -> str:
        size = with_error(abs(lead), error)
        return f"{'leads' if lead >= 0 else 'trails'} {self._name(rival)} by {size} nats per row"

    def _faults(self) -> Iterator[str]:
        facts = self.facts
        if failed := list(facts.index[facts.log_density.isna()]):
            yield f"{_have(failed)} no score, since training diverged."
        stalled = facts[facts.converged.eq(False)]
        for remedy, rows in stalled.groupby("remedy", sort=False):
            yield f"{_have(list(rows.index))} not converged: {remedy}."

    def _caveats(self, choice: str) -> Iterator[str]:
        own = self.facts.loc[choice]
        if abs(own.spread_ratio - 1) > SPREAD_TOLERANCE:
            fault = "sure" if own.spread_ratio < 1 else "cautious"
            yield f"But it is too {fault}, with {own.spread_ratio:.0%} of the exact spread."
        for where, prefix in (("away from the training rows ", "away_"), ("", "")):
            coverage = own[f"{prefix}coverage"]
            if is_miscalibrated(coverage, self.level, own[f"{prefix}tested"]):
                yield f"But {where}its {self.level:.0%} intervals cover {coverage:.0%}."

    def _name(self, guide: str) -> str:
        """With its target, if the rows have several."""
        target = self.facts.target[guide]
        return _short(guide) + (f" ({_short(target)})" if target and target not in guide else "")


def is_miscalibrated(coverage: Any, level: float, rows: float) -> bool:
    """By more than the test rows' own noise."""
    return bool(abs(coverage - level) > 3 * (level * (1 - level) / rows) ** 0.5)


def with_error(value: float, error: float) -> str:
    if not 0 < error < np.inf:
        return f"{value:.3g}" if pd.notna(value) else ""
    decimals = max(0, 1 - int(np.floor(np.log10(error))))
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"


def _short(name: Any) -> str:
    words = name.split()
    return " ".join(words[:MOST_WORDS_IN_A_NAME]) + "…" * (len(words) > MOST_WORDS_IN_A_NAME)


def _have(names: list[str]) -> str:
    first, *others = map(_short, names)
    rest = others[0] if len(others) == 1 else f"{len(others)} others"
    return f"{first} and {rest} have" if others else f"{first} has"
