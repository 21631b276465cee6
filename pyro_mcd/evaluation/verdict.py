"""Whether one guide predicts better than another, or the difference is noise."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_mcd.evaluation.reference import Distances

CONFIDENCE = 0.95
# A spread within this share of the reference's is near enough.
SPREAD_TOLERANCE = 0.1
# A joint score that doubling the draws raised by more than this, per row, is still too low.
JOINT_GAIN = 0.02


@dataclass(frozen=True)
class Estimate:
    """A mean over cross-validation splits, its standard error, and its confidence margin."""

    mean: float
    error: float
    margin: float

    @property
    def is_clear(self) -> bool:
        """Whether its confidence interval leaves out zero."""
        return not abs(self.mean) <= self.margin


def across_splits(
    values: NDArray[np.float64], test_sizes: NDArray[np.int64], train_sizes: NDArray[np.int64]
) -> Estimate:
    """Combine one mean score, or paired difference, from each split.

    Every split has its own fit, so the spread between splits holds the noise of training as well
    as that of the test rows. Splits share training rows, and the correction of Nadeau and Bengio
    (2003) widens the variance for that from 1/K to 1/K + test rows / training rows.
    """
    from scipy.special import stdtrit

    count = len(values)
    if count == 1:
        return Estimate(float(values[0]), np.nan, np.inf)
    overlap = test_sizes.mean() / train_sizes.mean()
    error = float(np.sqrt(values.var(ddof=1) * (1 / count + overlap)))
    margin = error * float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
    return Estimate(float(np.average(values, weights=test_sizes)), error, margin)


@dataclass(frozen=True)
class Ranking:
    """The guides by one score, of which higher is better, from its mean on each split."""

    by_split: Mapping[str, NDArray[np.float64]]
    test_sizes: NDArray[np.int64]
    train_sizes: NDArray[np.int64]

    def level(self, guide: str) -> Estimate:
        return across_splits(self.by_split[guide], self.test_sizes, self.train_sizes)

    def difference(self, guide: str, other: str) -> Estimate:
        paired = self.by_split[guide] - self.by_split[other]
        return across_splits(paired, self.test_sizes, self.train_sizes)

    def best_of(self, guides: Sequence[str]) -> str:
        return max(guides, key=lambda guide: self.level(guide).mean)

    @property
    def best(self) -> str:
        return self.best_of(list(self.by_split))

    @property
    def differences(self) -> dict[str, Estimate]:
        return {guide: self.difference(guide, self.best) for guide in self.by_split}


def describe_lead(best: str, other: str, difference: Estimate) -> str:
    if np.isnan(difference.error):
        lead = f"{best} leads {other} by {-difference.mean:.3f} nats per row"
        return f"{lead}, but one split cannot tell that from noise."
    size = f"{-difference.mean:.3f} ± {difference.error:.3f} nats per row"
    if not difference.is_clear:
        few = -difference.mean > 2 * difference.error
        return f"{best} leads {other} by {size}, which is within noise{' for so few splits' * few}."
    return f"{best} predicts better than {other}, by {size}."


def describe_budgets(candidates: Mapping[str, int], members: Mapping[str, int]) -> Iterator[str]:
    if len(set(candidates.values())) > 1:
        each = [
            f"{guide} tried {count}" + f" (and mixes {members[guide]} fits)" * (members[guide] > 1)
            for guide, count in candidates.items()
        ]
        yield f"Your settings leave the guides unequal numbers of candidates: {_listed(each)}."


def describe_joint(ranking: Ranking, gains: Mapping[str, float]) -> Iterator[str]:
    """`gains` has each guide's `JointScores.gain`."""
    best, by_verdict = ranking.best, dict[str, list[str]]()
    for guide, difference in ranking.differences.items():
        if guide == best:
            continue
        if np.isnan(difference.error):
            size, verdict = f"{-difference.mean:.3f}", "on this one split"
        else:
            size = f"{-difference.mean:.3f} ± {difference.error:.3f}"
            verdict = "beyond noise" if difference.is_clear else "within noise"
        by_verdict.setdefault(verdict, []).append(f"{guide} by {size}")
    leads = "; and ".join(f"{_listed(each)}, {verdict}" for verdict, each in by_verdict.items())
    yield f"Jointly, on groups of neighbouring rows, {best} leads {leads}."
    if rising := [guide for guide, gain in gains.items() if gain > JOINT_GAIN]:
        yield f"More draws would raise the joint score of {_listed(rising)}."


def describe_distances(
    distances: Distances, guides: Sequence[str], is_exact: bool, ranking: Ranking
) -> Iterator[str]:
    """Which of these guides to take, and why. None is ranked by less than the reference's error."""
    if not guides or (own := distances.own) is None:
        return
    table = distances.table.loc[list(guides)].sort_values("wasserstein")
    truth = "the exact posterior" if is_exact else "the reference"
    if len(guides) > 1:
        yield _advice(table, own, truth, ranking)
    each = ", ".join(f"{guide} {value:.3g}" for guide, value in table["wasserstein"].items())
    yield (
        f"Distance from {truth}, as {distances.reference} sampled it: {each}. "
        f"Its own error is {own['wasserstein']:.3g}."
    )
    ratios = table["spread_ratio"]
    tolerance = max(SPREAD_TOLERANCE, abs(own["spread_ratio"] - 1))
    faults = {"Too sure": ratios < 1 - tolerance, "Too cautious": ratios > 1 + tolerance}
    for fault, has_it in faults.items():
        if shares := [f"{guide} has {ratio:.0%}" for guide, ratio in ratios[has_it].items()]:
            yield f"{fault}: {_listed(shares)} of the reference's spread."


def _advice(table: pd.DataFrame, own: Mapping[str, float], truth: str, ranking: Ranking) -> str:
    """The closest guide. Correlations break a tie, and clearly better predictions overrule both."""

    def least(measure: str, among: Sequence[str]) -> list[str]:
        values = table[measure].fillna(np.inf)[list(among)]
        return list(values.index[~(values > values.min() + own[measure])])

    chosen = least("correlation_error", closest := least("wasserstein", list(table.index)))
    why = f"{closest[0]} is closest to {truth}"
    if len(closest) > 1:
        equals = "the guides" if len(closest) == len(table) else _listed(closest)
        why = f"{equals} are equally close to {truth}, within its error"
    if chosen != closest:
        why += f", and the correlations between rows are truest under {_listed(chosen)}"
    leader = ranking.best_of(list(table.index))
    if all(ranking.difference(guide, leader).is_clear for guide in chosen):
        return f"Take {leader}: it predicts clearly better, although {why}."
    return f"Take {' or '.join(chosen)}: {why}."


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
