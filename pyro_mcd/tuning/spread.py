"""Choosing how wide the curvature and the noise are, with both in place."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import pyro
import torch
from torch import Tensor

from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.gauss_newton import Spectrum, gauss_newton
from pyro_mcd.data.problem import Rows
from pyro_mcd.models.batch import Batch, take
from pyro_mcd.predictive.draws import Draws, Member
from pyro_mcd.predictive.mixture import NoCdfError
from pyro_mcd.settings.building import prior_units
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.candidates import LOG_NOISE_MODELS
from pyro_mcd.tuning.validation import Result, Validator

# In order of preference: the theory's own scale, and then those nearest to it.
CURVATURE_SCALES = 1.0, 0.7, 1.5, 0.5, 2.5, 0.3, 4.0, 0.15, 8.0, 0.05, 0.01
# Factors on the noise scale that was best without curvature, the widest first.
NOISE_FACTORS = 1.3, 1.2, 1.1, 1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25
# What each choice may cost on the scored rows, in nats per row, to be safer away from them.
CURVATURE_TOLERANCE, NOISE_TOLERANCE = 0.03, 0.01
# The noise is not widened to the point where more than this share is in the 90% intervals.
MOST_COVERED = 0.91
# Narrowing the noise narrows the curvature too, so later rounds may only make up for that.
ROUNDS, NARROWING_ROUNDS = 8, 2
SCORED_ROWS, DRAWS, RANK = 1200, 96, 512


class Scored(NamedTuple):
    """Members that are mixed, their curvatures, and rows to score them on."""

    members: Sequence[Member]
    curvatures: Sequence[Curvature]
    x: Batch
    y: Tensor
    weights: Tensor | None = None


def tune_spread(
    settings: Settings, best: Result, validator: Validator, mixed: bool
) -> dict[str, float]:
    """`noise_scale` and `curvature_scale`, on the folds' own fits of the `best` candidate."""
    problem, folds, seed = validator.problem_for(settings), validator.plan.folds, validator.seed
    by_fold = best.by_fold(len(folds), mixed)
    units, prior = prior_units(settings, by_fold[0][0].network)
    # The folds' own structure follows their rows, so that it is never the more expensive one.
    structure = "diagonal" if settings.curvature == "diagonal" else True

    def spectrum(member: Member, rows: Tensor | None) -> Spectrum:
        batches = ((x, weights) for x, _, weights in problem.batches(rows, seed))
        count = problem.size if rows is None else len(rows)
        return gauss_newton(member.jacobian(), batches, count, structure, units, seed, RANK)

    def scored_rows(rows: Tensor | None) -> Iterator[Rows]:
        wanted = SCORED_ROWS
        if rows is not None:
            rows = rows[:: math.ceil(len(rows) * len(folds) / SCORED_ROWS)]
        for x, y, weights in problem.held_out(rows):
            yield take(x, slice(wanted)), y[:wanted], None if weights is None else weights[:wanted]
            if (wanted := wanted - len(y)) <= 0:
                return

    spectra = [
        [spectrum(m, fold[0]) for m in own] for own, fold in zip(by_fold, folds, strict=True)
    ]
    held_out = [list(scored_rows(rows)) for _, rows in folds]
    scales: tuple[float, ...] = CURVATURE_SCALES if prior is None else (1.0,)
    if problem.kind == "count" or settings.likelihood in LOG_NOISE_MODELS:
        # Their mean is exponential in the output, and would explode under a wider curvature.
        scales = tuple(scale for scale in scales if scale <= 1)
    scales = (settings.curvature_scale,) if settings.curvature_scale else scales
    factors: tuple[float, ...] = NOISE_FACTORS if "noise_scale" in validator.free else (1.0,)
    noise = settings.noise_scale or 1.0
    for round_ in range(ROUNDS):
        if round_ == NARROWING_ROUNDS:
            factors = tuple(factor for factor in factors if factor >= 1)
        curvatures = [[Curvature.of(s, prior, noise) for s in found] for found in spectra]
        scored = [
            Scored(own, found, *batch)
            for own, found, batches in zip(by_fold, curvatures, held_out, strict=True)
            for batch in batches
        ]
        noises = [noise * factor for factor in factors]
        scale, place = choose_spread(scored, scales, noises, DRAWS, seed)
        noise = float(f"{noises[place]:.3g}")
        # G was that of the earlier noise, which matters only if the new one is far from it.
        if 0.8 <= factors[place] <= 1.2:
            break
    return {"curvature_scale": scale, "noise_scale": noise}


def choose_spread(
    scored: Sequence[Scored],
    scales: Sequence[float],
    noises: Sequence[float],
    draws: int,
    seed: int,
) -> tuple[float, int]:
    """The first of `scales`, and then the place of the first of `noises`, that is nearly best.

    Of those noises, it passes over any whose intervals cover too much, if a narrower one is left.
    """
    densities, by_scale = [], []
    for members, curvatures, x, y, _ in scored:
        source = Draws(members, draws, seed, curvatures=curvatures)
        with source.running(len(y)):
            by_scale.append(source.mixture_by_scale(x))
            mixtures = map(by_scale[-1], scales)
            grid = [
                m.with_noise_scale(noise).log_prob(y.cpu()) for m in mixtures for noise in noises
            ]
        densities.append(torch.stack(grid).unflatten(0, (len(scales), len(noises))))
    by_row = torch.cat(densities, -1).nan_to_num(-1e30, neginf=-1e30)
    weights = torch.cat([torch.ones(len(s.y)) if s.weights is None else s.weights for s in scored])
    by_row = by_row * (weights / weights.mean())
    means = by_row.mean(-1)
    at_best_noise = by_row[range(len(scales)), means.argmax(1)]
    losses = at_best_noise[means.amax(1).argmax()] - at_best_noise
    # Few rows cannot show that a scale is wrong, so a loss within its standard error is excused.
    errors = losses.std(1, correction=0) / math.sqrt(losses.shape[1])
    first = int((losses.mean(1) <= errors.clamp_min(CURVATURE_TOLERANCE)).int().argmax())
    *wider, narrowest = (
        (means[first] >= means[first].max() - NOISE_TOLERANCE).nonzero()[:, 0].tolist()
    )

    def coverage(noise: float) -> float:
        with pyro.validation_enabled(False):
            levels = [
                mixture(scales[first]).with_noise_scale(noise).cdf(rows.y.cpu())
                for mixture, rows in zip(by_scale, scored, strict=True)
            ]
        inside = ((torch.cat(levels) - 0.5).abs() <= 0.45).double().mean(1)
        return float((inside * weights).sum() / weights.sum())

    with suppress(NoCdfError):
        wider = list(
            islice(filter(lambda place: coverage(noises[place]) <= MOST_COVERED, wider), 1)
        )
    return scales[first], [*wider, narrowest][0]
