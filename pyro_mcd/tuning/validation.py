"""Training candidates as replicas on the folds, and scoring them on the held-out rows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.engine.trainer import Engine
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Replica, Trained
from pyro_mcd.likelihoods.any_noise import AnyNoise
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.models.batch import Batch
from pyro_mcd.predictive.dense_draws import dense_scores
from pyro_mcd.predictive.draws import Member, NonFiniteOutputError
from pyro_mcd.predictive.model_draws import draws_of
from pyro_mcd.settings.building import build_replica
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.plan import Plan

VALIDATION_DRAWS, FEWER_DRAWS = 64, 16
NOISE_SCALES = 1.0, 0.5, 0.6, 0.7, 0.85, 1.15, 1.3, 1.5, 1.75, 2.0, 2.5, 3.0, 5.0


@dataclass(frozen=True)
class Score:
    """Mean held-out log density at the best noise scale, and RMSE, in the user's units."""

    log_density: float = -math.inf
    rmse: float = math.nan
    noise_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Result:
    """A candidate's score as a single fit and, if it had several members, as their mixture."""

    stage: str
    settings: Settings
    single: Score
    mixed: Score | None
    fits: list[Trained] = field(repr=False)

    def by_fold(self, folds: int, mixed: bool) -> list[list[Member]]:
        """Each fold's members or, unless they are `mixed`, the first of them."""
        members = [Member(replica.model, replica.guide) for replica, _ in self.fits]
        each = len(members) // folds
        return [members[at : at + (each if mixed else 1)] for at in range(0, len(members), each)]


@dataclass(eq=False)
class Validator:
    """Every candidate meets the same folds, starting weights, batches and noise."""

    problem: Problem
    plan: Plan
    free: set[str]
    seed: int
    engine: Engine
    progress: bool | None
    results: list[Result] = field(default_factory=list)
    # The first fit of the group that was trained last, with its settings.
    latest: tuple[Settings, Trained] | None = None
    replica_steps: int = 0
    compile_seconds: float = 0.0
    _problems: dict[Any, Problem] = field(default_factory=dict)

    def run(self, stage: str, candidates: Sequence[Settings], members: int = 1) -> list[Result]:
        groups = defaultdict(list)
        for candidate in candidates:
            merged = (
                replace(candidate, likelihood=None)
                if self._shares_noise_model(candidate)
                else candidate
            )
            groups[merged.shape].append(candidate)
        first = len(self.results)
        for group in groups.values():
            at_once = max(1, self.plan.replicas // (len(self.plan.folds) * members))
            for start in range(0, len(group), at_once):
                self._run_together(stage, group[start : start + at_once], members, at_once)
        return self.results[first:]

    def _run_together(self, stage: str, group: list[Settings], members: int, size: int) -> None:
        # On a GPU, filling a group with repeats is cheaper than compiling a smaller one's step.
        fills = self.plan.has_all_stages and self.problem.like.is_cuda
        padded = group + group[:1] * (size - len(group)) if fills else group
        each = [(fold, member) for fold in range(len(self.plan.folds)) for member in range(members)]
        replicas = [self._replica(settings, *place) for settings in padded for place in each]
        schedules = [settings.schedule for settings in padded for _ in each]
        records = train(
            replicas, schedules, self.engine, progress=self.progress, label=f"tuning: {stage}"
        )
        trained = list(zip(replicas, records, strict=False))
        self.latest = group[0], trained[0]
        if records[-1].interrupted:
            raise KeyboardInterrupt
        self.replica_steps += len(group) * len(each) * schedules[0].steps
        self.compile_seconds += sum(record.compile_seconds for record in records)
        for index, settings in enumerate(group):
            fits = trained[index * len(each) : (index + 1) * len(each)]
            single = self._score(
                settings, [(f, [fit]) for (f, _), fit in zip(each, fits, strict=True)]
            )
            by_fold = [fits[start : start + members] for start in range(0, len(fits), members)]
            mixed = (
                self._score(settings, list(enumerate(by_fold)))
                if members > 1 and not settings.traits.is_point
                else None
            )
            self.results.append(Result(stage, settings, single, mixed, fits))

    def _shares_noise_model(self, settings: Settings) -> bool:
        """Whether it trains as `AnyNoise`, to share a step with other noise models."""
        return (
            "likelihood" in self.free
            and as_likelihood(settings.likelihood or "gaussian").location_is_mean
        )

    def problem_for(self, settings: Settings) -> Problem:
        if settings.likelihood not in self._problems:
            self._problems[settings.likelihood] = self.problem.for_likelihood(settings.likelihood)
        return self._problems[settings.likelihood]

    def _replica(self, settings: Settings, fold: int, member: int) -> Replica:
        problem = self.problem_for(settings)
        if self._shares_noise_model(settings) and settings.likelihood is not None:
            settings = replace(
                settings, likelihood=AnyNoise.like(as_likelihood(settings.likelihood))
            )
        seed = spawn_seed(self.seed, fold, member)
        return build_replica(settings, problem, seed, indices=self.plan.folds[fold][0])

    def _score(self, settings: Settings, groups: list[tuple[int, list[Trained]]]) -> Score:
        """Pool the held-out rows of each fold's fits, which are mixed within a group."""
        if any(record.failure for _, fits in groups for _, record in fits):
            return Score()
        scales = NOISE_SCALES if "noise_scale" in self.free else NOISE_SCALES[:1]
        scored = [
            (self.plan.folds[fold][1], [Member(r.model, r.guide) for r, _ in fits])
            for fold, fits in groups
        ]
        draws = FEWER_DRAWS if self.problem.layout else VALIDATION_DRAWS
        return held_out_score(self.problem_for(settings), scored, scales, draws, self.seed)


def held_out_score(
    problem: Problem,
    groups: Sequence[tuple[Tensor | None, Sequence[Member]]],
    scales: Sequence[float],
    count: int,
    seed: int,
) -> Score:
    """Of each group's mixture on its own rows, at the best of these `scales` of the noise."""
    densities, squares, elements, weights = [], 0.0, 0.0, []
    for rows, members in groups:
        draws = draws_of(members, count, seed)
        for x, y, given in problem.held_out(rows):
            y, weight = y.cpu(), torch.ones(len(y)).double() if given is None else given
            try:
                density, mean = _scored(draws, x, y, problem, scales)
            except NonFiniteOutputError:
                return Score()
            densities.append(density + problem.log_jacobians(y))
            weights.append(weight)
            if mean is not None:
                errors = ((mean - y) * problem.y_scaling.unit).flatten(1)
                squares += float(weight @ errors.square().nansum(1))
                elements += float(weight @ (~errors.isnan()).sum(1).double())
    shares = torch.cat(weights) / torch.cat(weights).sum()
    density, best = (torch.cat(densities, 1) * shares).sum(1).nan_to_num(-math.inf).max(0)
    return Score(
        float(density), math.sqrt(squares / elements) if elements else math.nan, scales[int(best)]
    )


def _scored(
    draws: Any, x: Batch, y: Tensor, problem: Problem, scales: Sequence[float]
) -> tuple[Tensor, Tensor | None]:
    """Each row's log density at each scale, and its mean if it is a real target's."""
    is_real = problem.kind == "real"
    if problem.layout is not None:
        return dense_scores(draws, x, y, scales, is_real)
    densities, means = [], []
    with draws.running(len(y)):
        for block, mixture in draws.mixtures([x], problem.columns):
            variants = [mixture.with_noise_scale(scale) for scale in scales]
            densities.append(torch.stack([m.log_prob(y[block]) for m in variants]))
            means += [mixture.means().mean(0)] if is_real else []
    return torch.cat(densities, 1), torch.cat(means) if is_real else None
