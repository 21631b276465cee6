"""The search, as a list of stages. Each proposes settings, given the results so far."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning import candidates, numbers
from pyro_mcd.tuning.numbers import Changes
from pyro_mcd.tuning.validation import Result, Validator


@dataclass(frozen=True, eq=False)
class Search:
    """One in progress. A stage that mixes fits trains this many `members` on each fold."""

    start: Settings
    validator: Validator
    members: int
    equal_budget: bool

    def best(self, where: Callable[[Result], bool] = lambda result: True) -> Settings:
        results = [result for result in self.validator.results if where(result)]
        return best_of(results).settings if results else self.start

    def changed(self, settings: Settings, changes: Changes) -> Settings:
        return candidates.changed(settings, changes, self.validator.free)

    def may_choose(self, name: str) -> bool:
        return self.validator.plan.has_all_stages and name in self.validator.free

    @property
    def climbs(self) -> bool:
        """Whether it goes along dropout's ladder, which takes a budget that varies."""
        return self.may_choose("drop_rate") and not self.equal_budget

    def winner(self) -> Result:
        """The best of those with the most members, and with any steps that the user has set.

        It passes over any that is far worse than another, be that one with fewer members.
        """
        plan, free, results = self.validator.plan, self.validator.free, self.validator.results
        pool = [r for r in results if "steps" in free or r.settings.steps == plan.long] or results
        pool = _not_far_worse(pool, self.validator.problem.y[0].numel())
        most = max(len(result.members) for result in pool)
        return best_of([result for result in pool if len(result.members) == most])


def _not_far_worse(results: Sequence[Result], targets_per_row: int) -> list[Result]:
    scored = [r for r in results if r.score.log_density > -math.inf] or results
    least = min((r.score.rmse for r in scored if r.score.rmse >= 0), default=math.inf)
    sound = [r for r in scored if not r.score.rmse > numbers.FAR_WORSE_RMSE * least]
    lowest = best_of(sound).score.log_density - numbers.FAR_WORSE_NATS * targets_per_row
    return [r for r in sound if r.score.log_density >= lowest]


def _scale(search: Search) -> list[Settings]:
    """One noise for each way of scaling the targets, since all else depends on that."""
    noises = candidates.first_noises(search.validator.problem)
    if not search.may_choose("likelihood") or len(noises) == 1:
        return []
    typical = candidates.first_grid(search.start, search.validator.free)[2]
    return [replace(typical, likelihood=noise) for noise in noises]


def _grid(search: Search) -> list[Settings]:
    """A whole grid or, on dropout's ladder, some first rungs and then those beside the best."""
    validator, best = search.validator, search.best(lambda result: result.stage == "scale")
    start = replace(search.start, likelihood=best.likelihood)
    grid = candidates.first_grid(start, validator.free, validator.plan.expensive)
    if not search.climbs:
        return grid
    if not any(result.stage == "grid" for result in validator.results):
        has_labels = validator.problem.kind in ("class", "binary")
        return [grid[r] for r in (numbers.FIRST_LABEL_RUNGS if has_labels else numbers.FIRST_RUNGS)]
    # What the user has set can make two rungs the same.
    rungs = {repr(settings): settings for settings in grid}
    leader = best_of([result for result in validator.results if repr(result.settings) in rungs])
    place = list(rungs).index(repr(leader.settings))
    ahead = numbers.RUNGS_AHEAD if leader.score.noise_scale >= numbers.OVERFITTED_NOISE else 1
    return list(rungs.values())[max(0, place - 1) : place + 1 + ahead]


def _noise(search: Search) -> list[Settings]:
    if not search.may_choose("likelihood"):
        return []
    best = search.best()
    logs = numbers.LOG_NOISES if best.likelihood in numbers.LOG_NOISES else ()
    return [replace(best, likelihood=noise) for noise in (*numbers.NOISES, *logs)]


def _bins(search: Search) -> list[Settings]:
    """Bins give the network more to overfit with, so they come with rates of their own."""
    if not (search.may_choose("bins") and (bins := search.validator.plan.bins)):
        return []
    changes = [{"bins": bins, "drop_rate": (0.0, rate)} for rate in numbers.BINNED_RATES]
    return [search.changed(search.best(), each) for each in changes]


def _length(search: Search) -> list[Settings]:
    """A short run can score better, but the final fit has more rows and members to overfit less."""
    validator, best = search.validator, search.best()
    long = replace(best, steps=validator.plan.long)
    if "steps" not in validator.free:
        return [long]
    has_labels = validator.problem.kind in ("class", "binary")
    rate = best.drop_rate[1] if search.climbs and isinstance(best.drop_rate, tuple) else 0
    is_saturated = has_labels and rate >= numbers.SATURATED_RATE and not validator.plan.large
    return [] if is_saturated else [long]


def _longer(search: Search) -> list[Settings]:
    """Only some guides would get this run, so equal budgets leave it out."""
    if search.equal_budget or not search.may_choose("steps"):
        return []
    winner, results = search.winner(), search.validator.results
    steps = winner.settings.schedule.steps
    shorter = [r.single.log_density for r in results if r.settings.schedule.steps < steps]
    gain = winner.single.log_density - max(shorter, default=math.inf)
    longer = replace(winner.settings, steps=numbers.LONGER * steps)
    return [longer] if gain > numbers.STILL_LEARNING else []


class Stage(NamedTuple):
    """One that `repeats` goes on until it proposes nothing new. One that `mixes` tries ensembles.

    Under equal budgets, a stage that proposes anything is topped up to `budget` candidates.
    """

    name: str
    propose: Callable[[Search], list[Settings]]
    budget: Callable[[Search, Sequence[Settings]], int] = lambda search, proposals: 0
    repeats: bool = False
    mixes: bool = False


STAGES = (
    Stage("scale", _scale),
    Stage("grid", _grid, lambda search, proposals: len(proposals), repeats=True),
    Stage("noise", _noise, lambda search, proposals: len(numbers.NOISES) + 1),
    Stage("bins", _bins, lambda search, proposals: len(proposals)),
    Stage("length", _length, mixes=True),
    Stage("longer", _longer, mixes=True),
)


def run_stages(search: Search) -> Result:
    for stage in STAGES:
        members = search.members if stage.mixes else 1
        while fresh := _untried(search, stage, members):
            search.validator.run(stage.name, fresh, members)
            if not (stage.repeats and search.climbs):
                break
    return search.winner()


def _untried(search: Search, stage: Stage, members: int) -> list[Settings]:
    validator, proposals = search.validator, stage.propose(search)
    fits = members * len(validator.plan.folds)
    tried = {
        repr(result.settings)
        for result in validator.results
        # Whether a later stage meets a candidate of the first again differs from guide to guide.
        if len(result.members) == fits and not (search.equal_budget and result.stage == "scale")
    }
    fresh = {repr(settings): settings for settings in proposals if repr(settings) not in tried}
    if not (search.equal_budget and proposals):
        return list(fresh.values())
    spare = candidates.further(proposals[0], validator.free)
    unseen = (s for s in spare if repr(s) not in tried and repr(s) not in fresh)
    return [*fresh.values(), *islice(unseen, max(0, stage.budget(search, proposals) - len(fresh)))]


def best_of(results: Sequence[Result]) -> Result:
    return max(results, key=lambda result: result.score.log_density)
