"""Which settings a search may change, and the values that it gives them."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pyro_mcd.data.problem import Problem
from pyro_mcd.settings.settings import Settings
from pyro_mcd.tuning import numbers
from pyro_mcd.tuning.numbers import Changes


def free_settings(given: Settings, real_targets: bool) -> set[str]:
    """The settings that a search may change. Empty if the user set all that call for one."""
    tunes_rate = given.traits.has_drop_rate and not given.traits.learns_drop_rate
    free = {"drop_rate"} if tunes_rate and given.drop_rate is None else set()
    if given.model is not None:
        schedule = {n for n in ("learning_rate", "kl_warmup") if getattr(given, n) is None}
        return free or (schedule if "learning_rate" in schedule else set())
    free |= {name for name in ("lengthscale", "steps") if given.leaves_open(name)}
    if given.net is None and given.hidden is None:
        free |= {"hidden"} | {n for n in ("activation", "gate", "bins") if given.leaves_open(n)}
    if given.net is None and given.likelihood is None and real_targets:
        free.add("likelihood")
    if free:
        # An ensemble of point estimates would no longer be the baseline that "map" stands for.
        mixes = given.net is None and not given.traits.is_point
        minor = ["learning_rate", "noise_scale"]
        minor += ["kl_warmup"] * given.traits.learns_scales + ["ensemble"] * mixes
        free |= {name for name in minor if getattr(given, name) is None}
    return free


def first_noises(problem: Problem) -> list[str]:
    """One for each way of scaling these targets."""
    noises, data = [numbers.FIRST_NOISE], problem.data
    if problem.follows_likelihood:
        noises += [numbers.ROBUST_NOISE] * bool(data.target_outliers)
        moments = data.target_moments
        if data.is_positive and (moments.high > numbers.LOG_RATIO * moments.low).all():
            noises.append(numbers.LOG_NOISES[0])
    return noises


def changed(settings: Settings, changes: Changes, free: set[str]) -> Settings:
    return replace(settings, **{name: value for name, value in changes.items() if name in free})


def first_grid(start: Settings, free: set[str], expensive: bool = False) -> list[Settings]:
    if start.model is not None:
        grid = numbers.MODEL_RATE_GRID if "drop_rate" in free else numbers.SCHEDULE_GRID
    elif start.traits.learns_scales:
        grid = numbers.EXPENSIVE_SCALE_GRID if expensive else numbers.SCALE_GRID
    elif "drop_rate" in free:
        grid = numbers.EXPENSIVE_RATE_GRID if expensive else numbers.LADDER
    else:
        grid = numbers.EXPENSIVE_PRIOR_GRID if expensive else numbers.PRIOR_GRID
    return [changed(start, point, free) for point in grid]


def further(centre: Settings, free: set[str]) -> Iterator[Settings]:
    """Settings ever further from `centre`, to spend what is left of a fixed budget on."""
    seen, frontier = {repr(centre)}, deque([centre])
    while frontier:
        settings = frontier.popleft()
        for near in (replace(settings, **move) for move in _moves(settings, free)):
            if repr(near) not in seen:
                seen.add(repr(near))
                frontier.append(near)
                yield near


def _moves(best: Settings, free: set[str]) -> Iterator[Changes]:
    """One step up and down in each free setting, the most influential first."""
    if "drop_rate" in free and isinstance(best.drop_rate, tuple):
        first, later = best.drop_rate
        yield from ({"drop_rate": (first, rate)} for rate in _beside(later, numbers.HIDDEN_RATES))
        yield from ({"drop_rate": (rate, later)} for rate in _beside(first, numbers.INPUT_RATES))
    for name, values in numbers.NEIGHBOURS.items():
        if name in free and (name != "gate" or best.lengthscale != "learned"):
            yield from ({name: value} for value in _beside(getattr(best, name), values))
    if "learning_rate" in free and best.learning_rate:
        yield from ({"learning_rate": float(f"{best.learning_rate * f:.3g}")} for f in (0.7, 1.4))


def _beside(value: Any, values: Sequence[float]) -> list[float]:
    if not isinstance(value, float):
        return []
    return [*[v for v in values if v < value][-1:], *[v for v in values if v > value][:1]]
