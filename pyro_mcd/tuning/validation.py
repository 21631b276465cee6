"""Training candidates as replicas on the folds, and scoring them on the held-out rows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.run import Run
from pyro_mcd.likelihoods.any_noise import AnyNoise
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.models.bnn import BNN
from pyro_mcd.predictive.member import Member, trained_members
from pyro_mcd.settings.building import build_replica
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning.calibration import Score, held_out_score
from pyro_mcd.tuning.held_out import Fold, neighbour_folds
from pyro_mcd.tuning.misfit import has_random_folds, has_spikes
from pyro_mcd.tuning.numbers import NOISE_SCALES
from pyro_mcd.tuning.plan import Plan

VALIDATION_DRAWS, FEWER_DRAWS = 64, 16


@dataclass(frozen=True, eq=False)
class Result:
    """A candidate's score as a single fit and, if it had several members, as their mixture."""

    stage: str
    settings: Settings
    single: Score
    mixed: Score | None
    members: list[Member] = field(repr=False)

    @property
    def score(self) -> Score:
        return self.mixed or self.single

    def by_fold(self, folds: int, mixed: bool) -> list[list[Member]]:
        """Each fold's members or, unless they are `mixed`, the first of them."""
        members, each = self.members, len(self.members) // folds
        return [members[at : at + (each if mixed else 1)] for at in range(0, len(members), each)]


@dataclass(eq=False)
class Validator:
    """Every candidate meets the same folds, starting weights, batches and noise."""

    problem: Problem
    plan: Plan
    free: set[str]
    seed: int
    how: Run
    results: list[Result] = field(default_factory=list)
    # The first fit of the group that was trained last, with its settings.
    latest: tuple[Settings, Member] | None = None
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
        fills = self.plan.is_cheap and self.problem.like.is_cuda
        padded = group + group[:1] * (size - len(group)) if fills else group
        each = [(fold, member) for fold in range(len(self.plan.folds)) for member in range(members)]
        replicas = [
            self._replica(settings, self.plan.folds[fold][0], fold, member)
            for settings in padded
            for fold, member in each
        ]
        trained = self._trained(stage, replicas, [settings for settings in padded for _ in each])
        self.replica_steps += len(group) * len(each) * group[0].schedule.steps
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

    def fit_apart(self, settings: Settings) -> list[tuple[Fold, list[Member]]]:
        """One fit on each fold that holds neighbours out together, if the problem calls for any."""
        problem, plan = self.problem_for(settings), self.plan
        if self.how.equal_budget or not (plan.has_all_stages and has_random_folds(problem)):
            return []
        scored = sum(len(rows) for _, rows in plan.folds if rows is not None)
        if not (folds := neighbour_folds(problem, scored, self.seed)):
            return []
        # Each run needs as many steps as the winner had, up to the long run's.
        settings = replace(settings, steps=min(settings.schedule.steps, plan.long))
        replicas = [self._replica(settings, rows, at, 2) for at, (rows, _) in enumerate(folds)]
        fits = self._trained("neighbours", replicas, [settings] * len(folds))
        self.replica_steps += len(folds) * settings.schedule.steps
        return [(fold, [fit]) for fold, fit in zip(folds, fits, strict=True) if not fit.failure]

    def _trained(
        self, stage: str, replicas: list[Replica], settings: Sequence[Settings]
    ) -> list[Member]:
        schedules = [each.schedule for each in settings]
        records = train(replicas, schedules, self.how, label=f"tuning: {stage}")
        trained = trained_members(replicas, records)
        for replica in replicas:
            if isinstance(replica.model, BNN):
                replica.model.likelihood.limit_to(self.problem_for(settings[0]).y)
        self.latest = settings[0], trained[0]
        if records[-1].interrupted:
            raise KeyboardInterrupt
        self.compile_seconds += sum(record.compile_seconds for record in records)
        return trained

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

    def _replica(self, settings: Settings, rows: Tensor | None, fold: int, member: int) -> Replica:
        problem = self.problem_for(settings)
        if self._shares_noise_model(settings) and settings.likelihood is not None:
            settings = replace(
                settings, likelihood=AnyNoise.like(as_likelihood(settings.likelihood))
            )
        seed = spawn_seed(self.seed, fold, member)
        return build_replica(settings, problem, seed, indices=rows)

    def _score(self, settings: Settings, groups: list[tuple[int, list[Member]]]) -> Score:
        """Pool the held-out rows of each fold's fits, which are mixed within a group."""
        if any(member.failure for _, members in groups for member in members):
            return Score()
        scales = NOISE_SCALES if "noise_scale" in self.free else NOISE_SCALES[:1]
        scored = [(self.plan.folds[fold][1], members) for fold, members in groups]
        draws = FEWER_DRAWS if self.problem.data.targets.layout else VALIDATION_DRAWS
        problem = self.problem_for(settings)
        score = held_out_score(problem, scored, scales, draws, self.seed)
        may_spike = "likelihood" in self.free and score.log_density > -math.inf
        if may_spike and has_spikes(problem, scored, score.noise_scale):
            return replace(score, log_density=-math.inf)
        return score
