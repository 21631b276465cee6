"""Whether a likelihood describes the noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.outliers import ordinary_span
from pyro_mcd.data.problem import Problem
from pyro_mcd.models.batch import take
from pyro_mcd.predictive.draws import Draws
from pyro_mcd.predictive.member import Member
from pyro_mcd.predictive.member_draws import NonFiniteOutputError
from pyro_mcd.predictive.mixture import Mixture
from pyro_mcd.settings.settings import Settings

ROWS, DRAWS = 1000, 32
# What is tolerated beyond chance: the share outside the 90% intervals, and the largest gap between
# the PIT's CDF and a uniform one. Chance gets three standard errors, and Kolmogorov's 1% point.
MOST_OUTSIDE, LARGEST_GAP, KOLMOGOROV = 0.2, 0.05, 1.63
# Squared errors are 1 on average in units of an honest variance. Spikes make them more than this.
SPIKED_SQUARES = 2.0
_ADVICE = {
    "count": "For counts that vary more than Poisson's do, use 'negative-binomial'.",
    "real": "Name another, such as 'log-normal' or 'mixture-density'.",
}


def report_misfit(
    settings: Settings,
    problem: Problem,
    groups: Sequence[tuple[Tensor, Sequence[Member]]],
    held_out: bool,
) -> None:
    """Judge each group's mixture on its rows. Training rows can show only that it is too narrow."""
    if problem.kind not in _ADVICE or problem.y.dim() > 2 or problem.hand_written is not None:
        return
    groups = [(rows[:: math.ceil(len(rows) / ROWS)], members) for rows, members in groups]
    try:
        levels = torch.cat([_pit(settings, problem, *group) for group in groups])
    except NonFiniteOutputError:
        return
    scored = torch.cat([rows for rows, _ in groups])
    weights = levels.new_ones(len(scored)) if problem.weights is None else problem.weights[scored]
    kind, columns = "held-out" if held_out else "training", []
    for column in levels.T:
        known = ~column.isnan()
        columns += [(column[known], weights[known] / weights[known].sum())] * int(known.sum() > 1)
    if not columns:
        return
    # One over the root of the effective number of rows.
    chance = max(float(shares.norm()) for _, shares in columns)
    outside = max(float(shares @ ((own - 0.5).abs() > 0.45).double()) for own, shares in columns)
    gap = max(_gap(*column) for column in columns)
    if outside > MOST_OUTSIDE + 3 * chance * math.sqrt(MOST_OUTSIDE * (1 - MOST_OUTSIDE)):
        finding = f"its 90% intervals cover only {1 - outside:.0%} of {kind} rows"
    elif held_out and gap > LARGEST_GAP + KOLMOGOROV * chance:
        finding = f"its quantiles miss their levels by up to {gap:.0%} of {kind} rows"
    else:
        return
    name = settings.shown()["likelihood"]
    advice = "" if name == "negative-binomial" else f" {_ADVICE[problem.kind]}"
    if problem.kind == "real" and settings.is_built_in:  # Then only the user can have set it.
        advice += " If you leave likelihood unset, a search chooses it."
    notify(f"The likelihood {name!r} fits these targets poorly: {finding}.{advice}")


def _gap(levels: Tensor, shares: Tensor) -> float:
    """Kolmogorov's distance from uniform. Intervals that are merely too wide are narrowed first."""
    scores = torch.special.ndtri(levels.clamp(1e-9, 1 - 1e-9))
    levels, order = torch.special.ndtr(scores / scores.std(0).clamp(1e-9, 1)).sort(0)
    return float((levels - shares[order].cumsum(0)).abs().max())


def _pit(settings: Settings, problem: Problem, rows: Tensor, members: Sequence[Member]) -> Tensor:
    draws, y = Draws(members, DRAWS, 0), problem.y[rows].cpu().double()
    shares = torch.rand(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0))

    def pit(mixture: Mixture, y: Tensor, shares: Tensor) -> list[Tensor]:
        mixture = mixture.with_noise_scale(settings.noise_scale or 1)
        upper = mixture.cdf(y)
        return [mixture.cdf(y - 1).lerp(upper, shares) if problem.kind == "count" else upper]

    with draws.running(len(y)):
        blocks = draws.blocks([take(problem.x, rows)], problem.columns)
        return torch.cat(
            [block.by_element(pit, y[block.rows], shares[block.rows])[0] for block in blocks]
        )


def has_few_values(column: Tensor) -> bool:
    return 1 < len(column[~column.isnan()].unique()) <= len(column) / 2


def has_spikes(
    problem: Problem, groups: Sequence[tuple[Tensor | None, Sequence[Member]]], noise_scale: float
) -> bool:
    """Whether each group's mixture is sure of one of a target's few values, and often wrong.

    Heavy tails make such misses cheap, so its density is high although its variance is far too low.
    An outlier is what those tails are for, so it is no miss.
    """
    if not any(map(has_few_values, problem.y.T)):
        return False
    columns = [column[~column.isnan()].cpu().double() for column in problem.y.T]
    reach = torch.stack([own.unique().diff().median() / 2 for own in columns])
    low, high = reach.new_tensor([ordinary_span(own.numpy()) for own in columns]).T
    squares = []
    for rows, members in groups:
        draws = Draws(members, DRAWS, 0)
        for x, y, _ in problem.held_out(rows):
            with draws.running(len(y)):
                for block in draws.blocks([x], problem.columns):
                    mean, *variances = block.mixture.with_noise_scale(noise_scale).moments()
                    own, std = y[block.rows].cpu(), torch.add(*variances).sqrt()
                    errors = (own - mean).abs()
                    is_miss = (std < reach) & (errors > reach) & (low <= own) & (own <= high)
                    squares.append((errors / std).square() * is_miss)
    return bool((torch.cat(squares).nanmean(0) > SPIKED_SQUARES).any())


def has_random_folds(problem: Problem) -> bool:
    """On other held-out rows, a miss may be the fault of the shift and not of the likelihood."""
    dependence = problem.data.dependence
    return not problem.has_validation and dependence.groups is None and dependence.times is None
