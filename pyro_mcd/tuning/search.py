"""Choosing unset settings by held-out log density, on the training rows only."""

import math
import time
from dataclasses import asdict, dataclass, field, replace
from functools import partial

import pandas as pd

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.run import Run
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.models.batch import parts
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning import candidates, numbers
from pyro_mcd.tuning.misfit import has_random_folds, report_misfit
from pyro_mcd.tuning.plan import FIT_MULTIPLICATIONS, Plan, step_multiplications, with_defaults
from pyro_mcd.tuning.stages import Search, best_of, run_stages
from pyro_mcd.tuning.validation import Result, Validator
from pyro_mcd.tuning.widths import with_widths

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
    """Complete settings. After an interrupt, `best_so_far` holds the best fits trained so far.

    `reuse` is for the final fit's `Run`.
    """

    settings: Settings
    reuse: int = 1
    tuning: Tuning | None = None
    best_so_far: list[Member] = field(default_factory=list)


def choose(given: Settings, problem: Problem, seed: int, run: Run) -> Choice:
    start = with_defaults(given, problem)
    free = candidates.free_settings(given, problem.kind == "real")
    if not free and _passes_through_rows(start, problem):
        free = {"noise_scale"}
    if not free or (problem.hand_written is not None and not problem.hand_written.matrices):
        return Choice(start)
    if reason := _reason_not_to_tune(start, problem):
        used = {name: value for name, value in start.shown().items() if name in free}
        used.pop("noise_scale", None)
        notify(f"{reason}, so unset settings get defaults: {used}.")
        return Choice(start)
    if start.likelihood is not None and not as_likelihood(start.likelihood).learns_noise:
        free.discard("noise_scale")
    plan = Plan.of(given, problem, seed)
    if not plan.has_all_stages:
        free.discard("likelihood")
    if plan.ensemble == 1:
        free.discard("ensemble")
    start = candidates.changed(start, {"likelihood": numbers.FIRST_NOISE}, free)
    grid = candidates.first_grid(start, free, plan.expensive)
    if plan.expensive:
        if len(set(map(repr, grid))) == 1:
            return Choice(start)
        notify(
            f"This network is expensive to train, so the search is cut to {len(grid)} candidates "
            f"of {plan.short} steps on one fold. The fit then takes {start.steps} steps."
        )
    searching = run.aside(share_noise=True, reuse=SEARCH_REUSE if plan.has_all_stages else 1)
    validator = Validator(problem, plan, free, seed, searching)
    clock = time.perf_counter()
    try:
        # A point estimate is never mixed, but may spend the second member's steps on a second seed.
        may_mix = (
            "ensemble" in free or start.ensemble != 1 or (run.equal_budget and not given.ensemble)
        )
        members = 2 if plan.has_all_stages and may_mix else 1
        search = Search(replace(start, steps=plan.short), validator, members, run.equal_budget)
        best = run_stages(search)
        tunes_steps = "steps" in free and not plan.expensive
        settings = _final_settings(best, given, validator, None if tunes_steps else start.steps)
    except KeyboardInterrupt:
        if validator.results:
            best = best_of(validator.results)
            fits, settings = best.members, best.settings
        elif validator.latest:
            settings, fits = validator.latest[0], [validator.latest[1]]
        else:
            raise
        return Choice(settings, best_so_far=[member.as_interrupted() for member in fits])

    seconds = time.perf_counter() - clock - validator.compile_seconds
    table = _table(validator.results, best, free)
    return Choice(
        settings,
        FINAL_REUSE,
        Tuning(table, len(plan.folds), validator.replica_steps, seconds, validator.compile_seconds),
    )


def _final_settings(
    best: Result, given: Settings, validator: Validator, steps: int | None
) -> Settings:
    settings, free = best.settings, validator.free
    # Members differ most away from the data, so held-out rows cannot show all that mixing gains.
    mixes = "ensemble" in free and any(result.mixed for result in validator.results)
    members = validator.plan.ensemble if mixes else settings.ensemble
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
    if not settings.curvature or settings.model is not None:  # A model's own prior sets its scale.
        return settings
    apart, noise_is_free = partial(validator.fit_apart, best.settings), "noise_scale" in free
    return with_widths(
        settings, problem, fitted, apart, given.names_set, noise_is_free, validator.seed
    )


def _passes_through_rows(start: Settings, problem: Problem) -> bool:
    """Whether it has more inputs than rows, so that only held-out rows can show its errors."""
    if not start.is_built_in or start.curvature_prior != "evidence" or problem.kind != "real":
        return False
    is_open = start.noise_scale is None and start.curvature_scale is None
    is_wide = parts(problem.x)[0].shape[-1] >= problem.size
    return is_open and is_wide and not _reason_not_to_tune(start, problem)


def _reason_not_to_tune(start: Settings, problem: Problem) -> str | None:
    if (rows := len(problem.data.distinct_rows)) < numbers.MIN_ROWS_TO_TUNE:
        return f"{rows} {'distinct ' * (rows < problem.size)}rows are too few to tune on"
    if problem.epochs is not None and not problem.has_validation:
        return "A DataLoader's rows cannot be held out for tuning, and there is no validation="
    cost = step_multiplications(start.schedule.batch_size, problem) * start.schedule.steps
    # A fit that has been cut to the budget leaves none for a search.
    return "This network is too expensive to tune" if cost > 0.9 * FIT_MULTIPLICATIONS else None


def _table(results: list[Result], best: Result, free: set[str]) -> pd.DataFrame:
    rows = [
        {
            "stage": result.stage,
            **{name: value for name, value in result.settings.shown().items() if name in free},
            "ensemble": 2 if result.mixed else 1,
            **asdict(result.score),
            "chosen": result is best,
        }
        for result in results
    ]
    columns = [name for name in rows[0] if name not in ("log_density", "rmse", "chosen")]
    table = pd.DataFrame(rows)[[*columns, "log_density", "rmse", "chosen"]]
    return table.dropna(axis=1, how="all")
