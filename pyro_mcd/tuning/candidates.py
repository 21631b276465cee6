"""Which settings a search tries. docs/tuning.md says how these lists were arrived at."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pyro_mcd.data.problem import Problem
from pyro_mcd.likelihoods.student_t import HEAVY_TAIL_DF, StudentT
from pyro_mcd.settings.settings import Settings

Changes = dict[str, Any]

NOISE_MODELS = (
    "heteroscedastic",
    "gaussian",
    "heteroscedastic-t",
    StudentT(HEAVY_TAIL_DF),
    "mixture-density",
)
LOG_NOISE_MODELS = "heteroscedastic-log-normal", "log-normal"
# Over a narrower ratio of the largest target to the smallest, the logarithm is nearly a line.
LOG_RATIO = 5.0

# From weak to strong regularisation: (input rate, hidden rate), length-scale, the gate's.
_RATE_GRID: list[Changes] = [
    {"drop_rate": rates, "lengthscale": lengthscale, "gate": gate}
    for rates, lengthscale, gate in [
        ((0.0, 0.0001), 1.0, 1.0),
        ((0.0, 0.001), 1.0, 1.0),
        ((0.0, 0.005), 1.0, 1.0),
        ((0.0, 0.02), 1.0, 1.0),
        ((0.01, 0.05), 1.0, 5.0),
        ((0.0, 0.05), 2.0, 15.0),
        ((0.05, 0.2), 2.0, 5.0),
        ((0.05, 0.1), 8.0, 15.0),
    ]
]
# Guides that learn σ regularise themselves; a longer warm-up keeps them from over-pruning.
_SCALE_GRID: list[Changes] = [
    *({"lengthscale": "learned", "kl_warmup": share} for share in (0.25, 0.5, 0.75, 1.0)),
    *({"lengthscale": scale, "kl_warmup": share} for scale in (1.0, 4.0) for share in (0.5, 1.0)),
]
# An expensive network gets three candidates.
_EXPENSIVE_RATE_GRID: list[Changes] = [{"drop_rate": (0.0, rate)} for rate in (0.005, 0.05, 0.2)]
_EXPENSIVE_SCALE_GRID: list[Changes] = [
    {"lengthscale": "learned", "kl_warmup": 0.5},
    {"lengthscale": "learned", "kl_warmup": 1.0},
    {"lengthscale": 4.0, "kl_warmup": 1.0},
]
_EXPENSIVE_PRIOR_GRID: list[Changes] = [{"lengthscale": scale} for scale in (1.0, 3.0, 8.0)]
# For a guide that has only its prior to tune.
_PRIOR_GRID: list[Changes] = [
    {"lengthscale": lengthscale, "gate": gate}
    for lengthscale, gate in zip(
        (1.0, 0.3, 0.5, 2.0, 3.0, 4.0, 8.0, 16.0),
        (1.0, 1.0, 5.0, 5.0, 15.0, 5.0, 15.0, 15.0),
        strict=True,
    )
]
# A hand-written model's prior is the user's, which leaves the rates or else the schedule.
_MODEL_RATE_GRID: list[Changes] = [
    {"drop_rate": rates}
    for rates in [
        *((0.0, rate) for rate in (0.0001, 0.001, 0.005, 0.02, 0.05)),
        *[(0.01, 0.05), (0.05, 0.1), (0.05, 0.2)],
    ]
]
_SCHEDULE_GRID: list[Changes] = [
    {"learning_rate": rate, "kl_warmup": share}
    for rate in (0.02, 0.01, 0.04, 0.08)
    for share in (0.5, 0.1)
]

_HIDDEN_RATES = 0.0001, 0.0003, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35
_BINNED_RATES = 0.0025, 0.01
_INPUT_RATES = 0.0, 0.01, 0.05, 0.15
_LENGTHSCALES = 0.3, 1.0, 2.0, 4.0, 8.0, 16.0
_GATES = 1.0, 5.0, 15.0, 30.0
_WARMUPS = 0.25, 0.5, 0.75, 1.0


def free_settings(given: Settings, real_targets: bool) -> set[str]:
    """The settings that a search may change. Empty if the user set all that call for one."""
    free = {"drop_rate"} if given.traits.rates == "tuned" and given.drop_rate is None else set()
    if given.model is not None:
        schedule = {n for n in ("learning_rate", "kl_warmup") if getattr(given, n) is None}
        return free or (schedule if "learning_rate" in schedule else set())
    free |= {name for name in ("lengthscale", "steps") if getattr(given, name) is None}
    if given.net is None and given.hidden is None:
        free |= {"hidden"} | {
            n for n in ("activation", "gate", "bins") if getattr(given, n) is None
        }
    if given.net is None and given.likelihood is None and real_targets:
        free.add("likelihood")
    if free:
        # An ensemble of point estimates would no longer be the baseline that "map" stands for.
        mixes = given.net is None and not given.traits.is_point
        minor = ["learning_rate", "noise_scale"]
        minor += ["kl_warmup"] * given.traits.learns_scales + ["ensemble"] * mixes
        free |= {name for name in minor if getattr(given, name) is None}
    return free


def noise_models(problem: Problem) -> tuple[list[Changes], list[Changes]]:
    """Those from which a search may start, and all that it tries.

    It starts from one for each way of scaling the targets, since all else depends on that.
    """
    first, every, data = [NOISE_MODELS[0]], list(NOISE_MODELS), problem.data
    if problem.follows_likelihood:
        first += ["heteroscedastic-t"] * bool(data.target_outliers)
        moments = data.target_moments
        if data.is_positive and (moments.high > LOG_RATIO * moments.low).all():
            first, every = [*first, LOG_NOISE_MODELS[0]], [*every, *LOG_NOISE_MODELS]
    return [{"likelihood": model} for model in first], [{"likelihood": model} for model in every]


def changed(settings: Settings, changes: Changes, free: set[str]) -> Settings:
    return replace(settings, **{name: value for name, value in changes.items() if name in free})


def first_grid(start: Settings, free: set[str], expensive: bool = False) -> list[Settings]:
    if start.model is not None:
        grid = _MODEL_RATE_GRID if "drop_rate" in free else _SCHEDULE_GRID
    elif start.traits.learns_scales:
        grid = _EXPENSIVE_SCALE_GRID if expensive else _SCALE_GRID
    elif "drop_rate" in free:
        grid = _EXPENSIVE_RATE_GRID if expensive else _RATE_GRID
    else:
        grid = _EXPENSIVE_PRIOR_GRID if expensive else _PRIOR_GRID
    return [changed(start, point, free) for point in grid]


def further(centre: Settings, free: set[str]) -> Iterator[Settings]:
    """Settings ever further from `centre`, to spend what is left of a fixed budget on."""
    seen, frontier = {repr(centre)}, deque([centre])
    while frontier:
        settings = frontier.popleft()
        changes, rate = list(moves(settings, free - {"learning_rate"})), settings.learning_rate
        if "learning_rate" in free and rate:
            changes += [{"learning_rate": float(f"{rate * f:.3g}")} for f in (0.7, 1.4)]
        for near in (replace(settings, **change) for change in changes):
            if repr(near) not in seen:
                seen.add(repr(near))
                frontier.append(near)
                yield near


def moves(best: Settings, free: set[str]) -> Iterator[Changes]:
    """One step up and down in each free setting, the most influential first."""
    if "drop_rate" in free and isinstance(best.drop_rate, tuple):
        first, later = best.drop_rate
        yield from ({"drop_rate": (first, rate)} for rate in _beside(later, _HIDDEN_RATES))
        yield from ({"drop_rate": (rate, later)} for rate in _beside(first, _INPUT_RATES))
    if "learning_rate" in free and best.learning_rate:
        yield {"learning_rate": best.learning_rate / 2}
    for name, values in [("lengthscale", _LENGTHSCALES), ("gate", _GATES), ("kl_warmup", _WARMUPS)]:
        if name in free and (name != "gate" or best.lengthscale != "learned"):
            yield from ({name: value} for value in _beside(getattr(best, name), values))


def more_dropout(best: Settings, free: set[str]) -> list[Settings]:
    """`best` with a higher hidden rate, if that is free and not already high."""
    if "drop_rate" not in free or not isinstance(best.drop_rate, tuple):
        return []
    first, later = best.drop_rate
    higher = [rate for rate in _HIDDEN_RATES if rate >= max(2 * later, 0.001)]
    return [replace(best, drop_rate=(first, rate)) for rate in higher[:1]]


def with_bins(best: Settings, bins: int, free: set[str]) -> list[Settings]:
    """`best` with binned inputs, which give it more to overfit with, and so with more dropout."""
    binned = replace(best, bins=bins)
    if "drop_rate" not in free or not isinstance(best.drop_rate, tuple):
        return [binned]
    return [replace(binned, drop_rate=(0.0, rate)) for rate in _BINNED_RATES]


def _beside(value: Any, values: Sequence[float]) -> list[float]:
    if value not in values:
        return []
    place = values.index(value)
    return [*values[max(0, place - 1) : place], *values[place + 1 : place + 2]]
