"""Choosing unset settings by held-out log density, on the training rows only."""

import math
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from itertools import islice

import pandas as pd

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.engine.trainer import Engine
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning import candidates
from pyro_mcd.tuning.calibration import calibrate_on_folds
from pyro_mcd.tuning.misfit import has_random_folds, report_misfit
from pyro_mcd.tuning.plan import (
    ENSEMBLE,
    FIT_MULTIPLICATIONS,
    MIN_ROWS_TO_TUNE,
    Plan,
    default_learning_rate,
    step_multiplications,
    with_defaults,
)
from pyro_mcd.tuning.validation import Result, Validator

# A candidate may not buy its density with an RMSE this much above the best one's. Where the
# targets are log-normal, a few rows set the RMSE, so it says less.
RMSE_TOLERANCE, LOG_RMSE_TOLERANCE = 1.1, 2.0
ENSEMBLE_GAIN = 0.002
# A long run that gains this many nats per row on the short ones is tried this many times as long.
STILL_LEARNING, LONGER = 0.25, 3
# About how many times a compiled step is used: by a full search, and, over the splits of a
# comparison or a notebook's repeated fits, by the final fit.
SEARCH_REUSE, FINAL_REUSE = 12, 4


@dataclass(frozen=True, eq=False)
class Tuning:
    """What a search tried, and what it cost.

    Attributes:
        table: one row per candidate, with its held-out `log_density` and whether it was `chosen`.
        folds: how many validation folds each candidate was fitted to.
        replica_steps: the budget that was spent: steps, summed over candidates and folds.
        seconds: the time taken, without `compile_seconds`.
    """

    table: pd.DataFrame = field(repr=False)
    folds: int
    replica_steps: int
    seconds: float
    compile_seconds: float


@dataclass(frozen=True, eq=False)
class Choice:
    """Complete settings. After an interrupt, `best_so_far` holds the best fits trained so far."""

    settings: Settings
    engine: Engine
    tuning: Tuning | None = None
    best_so_far: list[Member] = field(default_factory=list)


def choose(
    given: Settings,
    problem: Problem,
    seed: int,
    engine: Engine,
    progress: bool | None,
    equal_budget: bool = False,
) -> Choice:
    start = with_defaults(given, problem)
    free = candidates.free_settings(given, problem.kind == "real")
    if not free or (problem.hand_written is not None and not problem.hand_written.matrices):
        return Choice(start, engine)
    if reason := _reason_not_to_tune(start, problem):
        used = {name: value for name, value in start.shown().items() if name in free}
        used.pop("noise_scale", None)
        notify(f"{reason}, so unset settings get defaults: {used}.")
        return Choice(start, engine)
    if start.likelihood is not None and not as_likelihood(start.likelihood).learns_noise:
        free.discard("noise_scale")
    plan = Plan.of(given, problem, seed)
    if not plan.has_all_stages:
        free -= {"likelihood", "ensemble"}
    start = candidates.changed(start, {"likelihood": candidates.NOISE_MODELS[0]}, free)
    grid = candidates.first_grid(start, free, plan.expensive)
    if plan.expensive:
        if len(set(map(repr, grid))) == 1:
            return Choice(start, engine)
        notify(
            f"This network is expensive to train, so the search is cut to {len(grid)} candidates "
            f"of {plan.short} steps on one fold. The fit then takes {start.steps} steps."
        )
    searching = replace(engine, share_noise=True, reuse=SEARCH_REUSE if plan.has_all_stages else 1)
    validator = Validator(problem, plan, free, seed, searching, progress)
    clock = time.perf_counter()
    try:
        # A point estimate is never mixed, but may spend the second member's steps on a second seed.
        may_mix = "ensemble" in free or start.ensemble != 1 or (equal_budget and not given.ensemble)
        members = 2 if plan.has_all_stages and may_mix else 1
        best = _search(replace(start, steps=plan.short), validator, members, equal_budget)
        tunes_steps = "steps" in free and not plan.expensive
        settings = _final_settings(best, given, validator, None if tunes_steps else start.steps)
    except KeyboardInterrupt:
        if validator.results:
            best = _ranked(validator.results)[0]
            fits, settings = best.members, best.settings
        elif validator.latest:
            settings, fits = validator.latest[0], [validator.latest[1]]
        else:
            raise
        return Choice(settings, engine, None, [member.as_interrupted() for member in fits])

    seconds = time.perf_counter() - clock - validator.compile_seconds
    table = _table(validator.results, best, free)
    return Choice(
        settings,
        replace(engine, reuse=FINAL_REUSE),
        Tuning(table, len(plan.folds), validator.replica_steps, seconds, validator.compile_seconds),
    )


def _final_settings(
    best: Result, given: Settings, validator: Validator, steps: int | None
) -> Settings:
    settings, free = best.settings, validator.free
    members = ENSEMBLE if "ensemble" in free and _mixing_helps(best) else settings.ensemble
    score = best.mixed if best.mixed and members != 1 else best.single
    settings = replace(settings, ensemble=members, steps=steps or settings.steps)
    settings = candidates.changed(settings, {"noise_scale": score.noise_scale}, free)
    if score.log_density == -math.inf:
        return settings
    problem, folds = validator.problem_for(settings), validator.plan.folds
    fitted = list(zip(folds, best.by_fold(len(folds), score is best.mixed), strict=True))
    if "likelihood" not in free and has_random_folds(problem):
        groups = [(rows, members) for (_, rows), members in fitted if rows is not None]
        report_misfit(settings, problem, groups, held_out=True)
    if not settings.curvature or settings.model is not None:  # Its own prior sets its scale.
        return settings
    noise_is_free, named = "noise_scale" in free, given.names_set
    spread = calibrate_on_folds(settings, problem, fitted, named, noise_is_free, validator.seed)
    return candidates.changed(settings, spread, free | {"curvature_scale"})


def _reason_not_to_tune(start: Settings, problem: Problem) -> str | None:
    if (rows := len(problem.data.distinct_rows)) < MIN_ROWS_TO_TUNE:
        return f"{rows} {'distinct ' * (rows < problem.size)}rows are too few to tune on"
    if problem.epochs is not None and not problem.has_validation:
        return "A DataLoader's rows cannot be held out for tuning, and there is no validation="
    cost = step_multiplications(start.schedule.batch_size, problem) * start.schedule.steps
    # A fit that has been cut to the budget leaves none for a search.
    return "This network is too expensive to tune" if cost > 0.9 * FIT_MULTIPLICATIONS else None


def _search(start: Settings, validator: Validator, members: int, equal_budget: bool) -> Result:
    plan, free = validator.plan, validator.free

    def padded_to_budget(
        proposals: list[Settings], budget: int, tried: Collection[str]
    ) -> list[Settings]:
        fresh = {repr(settings): settings for settings in proposals if repr(settings) not in tried}
        spare = candidates.further(proposals[0], free) if equal_budget and proposals else ()
        unseen = (s for s in spare if repr(s) not in tried and repr(s) not in fresh)
        return [*fresh.values(), *islice(unseen, max(0, budget - len(fresh)))]

    def try_new(stage: str, proposals: list[Settings], budget: int = 0) -> None:
        # Whether a later stage meets a candidate of the first again differs from guide to guide.
        counted = (r for r in validator.results if not (equal_budget and r.stage == "scale"))
        tried = {repr(result.settings) for result in counted}
        validator.run(stage, padded_to_budget(proposals, budget, tried))

    def leaders(count: int) -> list[Settings]:
        return [result.settings for result in _ranked(validator.results)[:count]]

    first_noises, noises = candidates.noise_models(validator.problem)
    if "likelihood" in free and len(first_noises) > 1:
        typical = candidates.first_grid(start, free)[2]
        try_new("scale", [replace(typical, **noise) for noise in first_noises])
        start = replace(start, likelihood=leaders(1)[0].likelihood)
    grid = candidates.first_grid(start, free, plan.expensive)
    validator.run("grid", padded_to_budget(grid, len(grid), ()))
    at_once = max(1, plan.replicas // len(plan.folds))
    if plan.has_all_stages:
        (best,) = leaders(1)
        moves = islice(candidates.moves(best, free), plan.replicas)
        try_new("refine", [best, *(replace(best, **move) for move in moves)], plan.replicas)
        (best,) = leaders(1)
        try_new("noise", [candidates.changed(best, noise, free) for noise in noises])
        (first_network,) = leaders(1)
        if "hidden" in free:
            other = candidates.changed(start, plan.other_architecture, free)
            rate = {"learning_rate": default_learning_rate(other, validator.problem)}
            changes = plan.other_architecture | rate
            try_new(
                "architecture",
                [candidates.changed(s, changes, free) for s in leaders(at_once)],
                at_once,
            )
        if "bins" in free and plan.bins:
            try_new("bins", candidates.with_bins(first_network, plan.bins, free), 2)

    # Stopping early regularises, so the longer run also tries more dropout where there is room.
    (best,) = leaders(1)
    room = max(1, at_once // members) if plan.has_all_stages else 1
    runners_up = [s for s in leaders(room) if (s.hidden, s.bins) == (best.hidden, best.bins)][1:]
    finalists = [best, *candidates.more_dropout(best, free), *runners_up][:room]
    finalists = padded_to_budget(finalists, room, ()) if equal_budget else finalists
    final = []
    if "steps" in free or plan.long == plan.short:
        final += (
            validator.run("length", finalists, members) if members > 1 else validator.results[:]
        )
    if plan.long > plan.short:
        final += validator.run("length", [replace(s, steps=plan.long) for s in finalists], members)
    result = _ranked(final)[0]
    # Only some guides would get this run, so equal budgets leave it out.
    if (
        plan.has_all_stages
        and "steps" in free
        and not equal_budget
        and _is_still_learning(result, validator.results)
    ):
        longer = replace(result.settings, steps=LONGER * plan.long)
        result = _ranked([result, *validator.run("length", [longer], members)])[0]
    return result


def _is_still_learning(result: Result, tried: list[Result]) -> bool:
    """Whether the long run gained so much on every short one that a longer may gain more."""
    shorter = [r.single.log_density for r in tried if r.settings.steps != result.settings.steps]
    return bool(shorter) and result.single.log_density > max(shorter) + STILL_LEARNING


def _ranked(results: list[Result]) -> list[Result]:
    """Best first, by log density, with those that give away RMSE after all the others."""

    def in_logs(result: Result) -> bool:
        return result.settings.likelihood in candidates.LOG_NOISE_MODELS

    rmses = [result.single.rmse for result in results if not in_logs(result)]
    least = min((rmse for rmse in rmses if rmse >= 0), default=math.inf)

    def merit(result: Result) -> tuple[bool, float]:
        limit = least * (LOG_RMSE_TOLERANCE if in_logs(result) else RMSE_TOLERANCE)
        density = (result.mixed or result.single).log_density
        return density > -math.inf and not result.single.rmse > limit, density

    return sorted(results, key=merit, reverse=True)


def _mixing_helps(result: Result) -> bool:
    mixed, single = result.mixed, result.single
    return mixed is not None and mixed.log_density > single.log_density + ENSEMBLE_GAIN


def _table(results: list[Result], best: Result, free: set[str]) -> pd.DataFrame:
    rows = [
        {
            "stage": result.stage,
            **{name: value for name, value in result.settings.shown().items() if name in free},
            "ensemble": 2 if result.mixed else 1,
            **asdict(result.mixed or result.single),
            "chosen": result is best,
        }
        for result in results
    ]
    columns = [name for name in rows[0] if name not in ("log_density", "rmse", "chosen")]
    table = pd.DataFrame(rows)[[*columns, "log_density", "rmse", "chosen"]]
    return table.dropna(axis=1, how="all")
