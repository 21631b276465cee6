"""Whether a likelihood that the user named describes the noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.problem import Problem
from pyro_mcd.models.batch import take
from pyro_mcd.predictive.draws import Draws, Member
from pyro_mcd.predictive.mixture import NoCdfError
from pyro_mcd.settings.settings import Settings

ROWS, DRAWS = 1000, 32
# What is tolerated beyond chance: the share outside the 90% intervals, and the largest gap between
# the PIT's CDF and a uniform one. Chance gets three standard errors, and Kolmogorov's 1% point.
MOST_OUTSIDE, LARGEST_GAP, KOLMOGOROV = 0.2, 0.05, 1.63
_ADVICE = {
    "count": "For counts that vary more than Poisson's do, use 'negative-binomial'.",
    "real": "Try 'log-normal', 'student-t' or 'mixture-density', or leave likelihood unset.",
}


def report_misfit(
    settings: Settings,
    problem: Problem,
    groups: Sequence[tuple[Tensor | None, Sequence[Member]]],
    held_out: bool,
) -> None:
    """Judge each group's mixture on its rows. Rows that it was trained on can show only a lack."""
    if problem.kind not in _ADVICE or problem.layout is not None:
        return
    try:
        levels = torch.cat([_pit(settings, problem, *group) for group in groups]).sort(0).values
    except NoCdfError:
        return
    rows = len(levels)
    outside = float(((levels - 0.5).abs() > 0.45).double().mean(0).max())
    # Intervals that are merely too wide have the right shape, and say nothing of the likelihood.
    scores = torch.special.ndtri(levels.clamp(1e-9, 1 - 1e-9))
    levels = torch.special.ndtr(scores / scores.std(0).clamp(1e-9, 1))
    gap = float((levels - torch.linspace(0, 1, rows).unsqueeze(1)).abs().max())
    kind = "held-out" if held_out else "training"
    if outside > MOST_OUTSIDE + 3 * math.sqrt(MOST_OUTSIDE * (1 - MOST_OUTSIDE) / rows):
        finding = f"its 90% intervals cover only {1 - outside:.0%} of {kind} rows"
    elif held_out and gap > LARGEST_GAP + KOLMOGOROV / math.sqrt(rows):
        finding = f"its quantiles miss their levels by up to {gap:.0%} of {kind} rows"
    else:
        return
    name = settings.shown()["likelihood"]
    advice = "" if name == "negative-binomial" else f" {_ADVICE[problem.kind]}"
    notify(f"The likelihood {name!r} fits these targets poorly: {finding}.{advice}")


def _pit(
    settings: Settings, problem: Problem, rows: Tensor | None, members: Sequence[Member]
) -> Tensor:
    if rows is not None:
        rows = rows[:: math.ceil(len(rows) / ROWS)]
    x, y, _ = next(problem.held_out(rows))
    draws, y = Draws(members, DRAWS, 0), y[:ROWS].cpu().double()
    with draws.running(len(y)):
        mixture = draws.mixture_by_scale(take(x, slice(ROWS)))(1.0)
        mixture = mixture.with_noise_scale(settings.noise_scale or 1)
        if problem.kind != "count":
            return mixture.cdf(y)
        shares = torch.rand(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0))
        return mixture.cdf(y - 1).lerp(mixture.cdf(y), shares)
