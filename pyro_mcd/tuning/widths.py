"""The winner's noise and curvature, set on rows that its fits have not seen."""

import math
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.gauss_newton import Spectrum, gauss_newton
from pyro_mcd.curvature.structure import MAX_RANK
from pyro_mcd.data.dataset import Examples
from pyro_mcd.data.problem import Problem
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning import calibration, numbers
from pyro_mcd.tuning.calibration import Scored
from pyro_mcd.tuning.held_out import Fold

# Where there are several folds, their sketches have this lower rank, to save time.
SCORED_ROWS, DRAWS, RANK = 1200, 48, 512

Fitted = Sequence[tuple[Fold, Sequence[Member]]]


class _Fold(NamedTuple):
    trained_on: Tensor | None
    held_out: list[Examples]
    members: Sequence[Member]
    spectra: list[Spectrum]


@dataclass(frozen=True, eq=False)
class _Folds:
    """Fits with their spectra, which give their curvature under any noise and prior."""

    folds: list[_Fold]
    problem: Problem
    seed: int

    @classmethod
    def of(
        cls, fitted: Fitted, settings: Settings, problem: Problem, rank: int, seed: int
    ) -> "_Folds":
        units, folds = calibration.prior_units(settings, fitted[0][1][0])[0], []
        # The folds' own structure follows their rows, so that it is never the more expensive one.
        structure = "diagonal" if settings.curvature == "diagonal" else True
        for (rows, scored), members in fitted:
            count, spectra = problem.size if rows is None else len(rows), []
            for member in members:
                jacobian, batches = member.jacobian(), problem.batches(rows, seed)
                spectra.append(gauss_newton(jacobian, batches, count, structure, units, seed, rank))
            if scored is not None:
                scored = scored[:: math.ceil(len(scored) * len(fitted) / SCORED_ROWS)]
            held_out = list(calibration.first_rows(problem.held_out(scored), SCORED_ROWS))
            folds.append(_Fold(rows, held_out, members, spectra))
        return cls(folds, problem, seed)

    def curved(self, settings: Settings) -> list[list[Member]]:
        """Each fold's members, with the curvature of these settings' prior and noise."""
        prior = calibration.prior_units(settings, self.folds[0].members[0])[1]
        return [
            [
                replace(member, curvature=Curvature.of(spectrum, prior, settings.noise_scale or 1))
                for member, spectrum in zip(fold.members, fold.spectra, strict=True)
            ]
            for fold in self.folds
        ]

    def linked(
        self, curved: list[list[Member]], settings: Settings, scales: Sequence[float]
    ) -> list[list[Member]]:
        if not calibration.needs_link(curved[0][0]):
            return curved
        found, problem, seed = [], self.problem, self.seed
        for fold, members in zip(self.folds, curved, strict=True):
            rows = calibration.link_rows(members[0], problem.batches(fold.trained_on, seed), seed)
            found.append(
                calibration.linked(members, rows, problem.columns, settings, scales, DRAWS)
            )
        return found

    def scored(
        self, curved: list[list[Member]], scales: Sequence[float], noises: Sequence[float]
    ) -> list[Scored]:
        groups = zip(curved, (fold.held_out for fold in self.folds), strict=True)
        columns = self.problem.columns
        return list(calibration.scored_blocks(groups, columns, scales, noises, DRAWS, self.seed))


def with_widths(
    settings: Settings,
    problem: Problem,
    fitted: Fitted,
    fit_apart: Callable[[], Fitted],
    given: Collection[str],
    noise_is_free: bool,
    seed: int,
) -> Settings:
    """With the widths that suit the search's folds, moved to cover the rows of `fit_apart` too."""
    rank = RANK if len(fitted) > 1 else MAX_RANK
    near = _Folds.of(fitted, settings, problem, rank, seed)
    factors: tuple[float, ...] = numbers.NOISE_FACTORS if noise_is_free else (1.0,)
    for round_ in range(numbers.ROUNDS):
        if round_ == numbers.NARROWING_ROUNDS:
            factors = tuple(factor for factor in factors if factor >= 1)
        curved, noise = near.curved(settings), settings.noise_scale or 1.0
        scales = calibration.open_scales(settings, curved[0][0], given)
        curved = near.linked(curved, settings, scales)
        scales = calibration.with_small_offsets([m for fold in curved for m in fold], scales)
        has_labels = calibration.has_labels(curved[0][0])
        tolerance = (numbers.LABEL_TOLERANCE, 0) if has_labels else (numbers.CURVATURE_TOLERANCE, 1)
        scale, factor = _choose(near, curved, scales, noise, factors, *tolerance)
        if noise_is_free:
            settings = replace(settings, noise_scale=_rounded(noise * factor))
        # G was that of the earlier noise, which matters only if the new one is far from it.
        if 0.8 <= factor <= 1.2:
            break
    settings = replace(settings, curvature_scale=scale)
    if len(scales) == 1 or problem.kind != "real" or not settings.is_built_in:
        return settings
    if not settings.traits.is_point:
        # A full sketch raises the evidence's λ by a factor that varies with the rows and the rank,
        # so the scale would mean something else to the final fit unless it kept this λ.
        priors = [m.curvature.prior_precision or 1 for fold in curved for m in fold if m.curvature]
        settings = replace(settings, curvature_prior=_rounded(statistics.geometric_mean(priors)))
    if not (apart := fit_apart()):
        return settings
    if not calibration.needs_link(curved[0][0]):
        scales = numbers.FINE_SCALES
    path = _path_to_cover(_Folds.of(apart, settings, problem, rank, seed), settings, scales)
    if len(path) == 1:
        return settings
    # The noise stays, since narrowing it would undo the move.
    curved = near.linked(near.curved(settings), settings, path)
    scored = near.scored(curved, path[::-1], [settings.noise_scale or 1.0])
    is_large = problem.size >= numbers.LARGE_ROWS
    price = numbers.LARGE_APART_TOLERANCE if is_large else numbers.APART_TOLERANCE
    place, _ = calibration.choose_widths(scored, price, 2)
    return replace(settings, curvature_scale=path[::-1][place])


def _choose(
    folds: _Folds,
    curved: list[list[Member]],
    scales: Sequence[float],
    noise: float,
    factors: Sequence[float],
    tolerance: float,
    standard_errors: float,
) -> tuple[float, float]:
    """The first of `scales`, and then the first of the `factors` on `noise`, that is nearly best.

    Of those noises, it passes over any whose intervals cover too much, if a narrower one is left.
    """
    scored = folds.scored(curved, scales, [noise * factor for factor in factors])
    first, places = calibration.choose_widths(scored, tolerance, standard_errors)
    scale, (*wider, narrowest) = scales[first], (factors[place] for place in places)
    modest = (f for f in wider if _coverage(scored, scale, noise * f) <= numbers.MOST_COVERED)
    return scale, next(modest, narrowest)


def _path_to_cover(folds: _Folds, settings: Settings, scales: Sequence[float]) -> list[float]:
    """Scales from that of the `settings` to the nearest one whose intervals suit these folds."""
    path, noise = [settings.curvature_scale or 1.0], settings.noise_scale or 1.0
    scored = folds.scored(folds.linked(folds.curved(settings), settings, scales), path, [noise])
    fewest, most = numbers.COVERED_APART
    for scale in sorted(scale for scale in scales if scale > path[0]):
        if _coverage(scored, path[-1], noise) >= fewest:
            break
        path.append(scale)
    for scale in sorted((scale for scale in scales if scale < path[0] == path[-1]), reverse=True):
        if _coverage(scored, path[-1], noise) <= most or _coverage(scored, scale, noise) < fewest:
            break
        path.append(scale)
    return path


def _coverage(scored: Sequence[Scored], scale: float, noise: float) -> float:
    """The share of targets inside their 90% intervals."""
    inside, weights = [], torch.cat([each.weights for each in scored])
    for block, targets, *_ in scored:
        with block.running():
            mixture = block.with_curvature_scale(scale).with_noise_scale(noise)
            levels = mixture.cdf(targets.y.nan_to_num(1))
        covered = ((levels - 0.5).abs() <= 0.45).double().where(targets.is_observed, math.nan)
        inside.append(covered.flatten(1).nanmean(1))
    return float((torch.cat(inside) * weights).nansum() / weights.sum())


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
