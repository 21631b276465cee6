"""The winner's noise and curvature, set on rows that its fits have not seen."""

import math
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.gauss_newton import Spectrum
from pyro_mcd.curvature.structure import MAX_RANK
from pyro_mcd.data.dataset import Examples
from pyro_mcd.data.problem import Problem
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning import calibration, numbers
from pyro_mcd.tuning.calibration import Scored
from pyro_mcd.tuning.held_out import Fold
from pyro_mcd.tuning.spectra import prior_precision, spectrum_of
from pyro_mcd.tuning.validation import FEWER_DRAWS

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
        # The folds' own structure follows their rows, so that it is never the more expensive one.
        if settings.curvature != "diagonal":
            settings = replace(settings, curvature=True)
        of_member = partial(spectrum_of, settings=settings, seed=seed, max_rank=rank)
        folds = []
        for (rows, scored), members in fitted:
            count = problem.size if rows is None else len(rows)
            spectra = [of_member(member, problem.batches(rows, seed), count) for member in members]
            if scored is not None:
                scored = scored[:: math.ceil(len(scored) * len(fitted) / SCORED_ROWS)]
            held_out = list(calibration.first_rows(problem.held_out(scored), SCORED_ROWS))
            folds.append(_Fold(rows, held_out, members, spectra))
        return cls(folds, problem, seed)

    def curved(self, settings: Settings, scales: Sequence[float]) -> list[list[Member]]:
        """Each fold's members, with these settings' curvature and any links for the `scales`."""
        prior, found = prior_precision(settings), []
        problem, seed = self.problem, self.seed
        for fold in self.folds:
            members = [
                replace(member, curvature=Curvature.of(spectrum, prior, settings.noise_scale or 1))
                for member, spectrum in zip(fold.members, fold.spectra, strict=True)
            ]
            if calibration.needs_link(members[0]):
                batches = problem.batches(fold.trained_on, seed)
                rows = calibration.link_rows(members[0], batches, seed)
                members = calibration.linked(
                    members, rows, problem.columns, settings, scales, DRAWS
                )
            if settings.curvature_doubt:  # A fold's few fits stand in for all the final members.
                stand_ins = islice(cycle(members), min(settings.ensemble or 1, numbers.ENSEMBLE))
                members = calibration.with_doubt([*stand_ins], settings.curvature_doubt)
            found.append(members)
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
    member, rank = fitted[0][1][0], RANK if len(fitted) > 1 else MAX_RANK
    scales = calibration.open_scales(settings, member, given)
    goes_apart = len(scales) > 1 and problem.kind == "real" and settings.is_built_in
    if goes_apart and settings.ensemble != 1:
        settings = settings.filled({"curvature_doubt": numbers.CURVATURE_DOUBT})
    near = _Folds.of(fitted, settings, problem, rank, seed)
    settings, precision = _on_random_folds(near, settings, scales, noise_is_free)
    if not goes_apart:
        return settings
    if not settings.traits.is_point:
        # A full sketch raises the evidence's λ by a factor that varies with the rows and the rank,
        # so the scale would mean something else to the final fit unless it kept this λ.
        settings = replace(settings, curvature_prior=_rounded(precision))
    if not (apart := fit_apart()):
        return settings
    runs = _Folds.of(apart, settings, problem, rank, seed)
    path = _path_to_cover(runs, settings, _are_easy(apart, problem, seed))
    return replace(settings, curvature_scale=_furthest_affordable(near, settings, path))


def _on_random_folds(
    folds: _Folds, settings: Settings, scales: Sequence[float], noise_is_free: bool
) -> tuple[Settings, float]:
    """The settings with both widths, and the folds' typical λ."""
    factors: tuple[float, ...] = numbers.NOISE_FACTORS if noise_is_free else (1.0,)
    for round_ in range(numbers.ROUNDS):
        if round_ == numbers.NARROWING_ROUNDS:
            factors = tuple(factor for factor in factors if factor >= 1)
        curved, noise = folds.curved(settings, scales), settings.noise_scale or 1.0
        members = [member for fold in curved for member in fold]
        has_labels = calibration.has_labels(members[0])
        tolerance = (numbers.LABEL_TOLERANCE, 0) if has_labels else (numbers.CURVATURE_TOLERANCE, 1)
        sound = calibration.with_small_offsets(members, scales)
        scale, factor = _choose(folds, curved, sound, noise, factors, *tolerance)
        if noise_is_free:
            settings = replace(settings, noise_scale=_rounded(noise * factor))
        # G was that of the earlier noise, which matters only if the new one is far from it.
        if 0.8 <= factor <= 1.2:
            break
    precisions = [m.curvature.prior_precision or 1 for m in members if m.curvature]
    return replace(settings, curvature_scale=scale), statistics.geometric_mean(precisions)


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


def _are_easy(fitted: Fitted, problem: Problem, seed: int) -> bool:
    groups = [(rows, members) for (_, rows), members in fitted]
    rmse = calibration.held_out_score(problem, groups, [1.0], FEWER_DRAWS, seed).rmse
    return rmse < numbers.EASY_RUNS * float(problem.data.target_moments.std.square().mean().sqrt())


def _path_to_cover(folds: _Folds, settings: Settings, are_easy: bool) -> list[float]:
    """Scales from that of the `settings` to the nearest one whose intervals suit these folds."""
    path, noise = [settings.curvature_scale or 1.0], settings.noise_scale or 1.0
    curved = folds.curved(settings, [*path, *numbers.FINE_SCALES])
    members = [member for fold in curved for member in fold]
    scales = calibration.with_small_offsets(members, numbers.FINE_SCALES[::-1])
    scored = folds.scored(curved, path, [noise])
    fewest, most = numbers.COVERED_APART
    most = numbers.MOST_COVERED_IF_EASY if are_easy else most
    for scale in sorted(scale for scale in scales if scale > path[0]):
        if _coverage(scored, path[-1], noise) >= fewest:
            break
        path.append(scale)
    for scale in sorted((scale for scale in scales if scale < path[0] == path[-1]), reverse=True):
        if _coverage(scored, path[-1], noise) <= most or _coverage(scored, scale, noise) < fewest:
            break
        path.append(scale)
    return path


def _furthest_affordable(folds: _Folds, settings: Settings, path: Sequence[float]) -> float:
    """The last scale of the `path` that costs these folds little."""
    if len(scales := path[::-1]) == 1:
        return scales[0]
    # The noise stays, since narrowing it would undo the move.
    scored = folds.scored(folds.curved(settings, scales), scales, [settings.noise_scale or 1.0])
    is_large = folds.problem.size >= numbers.LARGE_ROWS
    price = numbers.LARGE_APART_TOLERANCE if is_large else numbers.APART_TOLERANCE
    return scales[calibration.choose_widths(scored, price, 2)[0]]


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
