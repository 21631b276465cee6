"""Running microcanonical chains: their warm-up, their draws, and their checkpoints."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import DivergenceError, notify
from pyro_mcd._utils.plain import Tensors, prefixed, within
from pyro_mcd._utils.progress import progress_bar
from pyro_mcd._utils.turns import yield_to_threads
from pyro_mcd.data.problem import Problem
from pyro_mcd.inference.engine.native.program import OutOfRangeError
from pyro_mcd.inference.loop import step_conditions
from pyro_mcd.methods.base import Run
from pyro_mcd.methods.sampling import warm_up
from pyro_mcd.methods.sampling.chains import Chains
from pyro_mcd.methods.sampling.microcanonical import DIVERGENCE, State
from pyro_mcd.methods.sampling.potentials import Potential
from pyro_mcd.methods.sampling.starts import Sampled, short_fits, untrained_potential
from pyro_mcd.settings.settings import FEWEST_SAMPLES, Settings

# The warm-up takes this share of the steps that follow it, in so many rounds of tuning.
WARM_UP_SHARE, WARM_UP_ROUNDS = 0.5, 300
# What a divergence leaves of a chain's step size, once the warm-up is over.
AFTER_DIVERGENCE = 0.8
STATS = "lp", "step_size", "energy_variance", "diverging"


@dataclass(frozen=True)
class Schedule:
    """A run is made of rounds: first those of the warm-up, and then one for each draw."""

    samples: int
    thinning: int
    warm_up_steps: int

    @classmethod
    def of(cls, settings: Settings) -> Self:
        assert settings.samples and settings.thinning  # noqa: PT018
        steps = settings.samples * settings.thinning
        return cls(settings.samples, settings.thinning, math.ceil(WARM_UP_SHARE * steps))

    @property
    def warm_up_rounds(self) -> int:
        return min(WARM_UP_ROUNDS, self.warm_up_steps)

    @property
    def rounds(self) -> int:
        return self.warm_up_rounds + self.samples

    def steps_before(self, round_: int) -> int:
        warming = min(round_, self.warm_up_rounds)
        warm_up_steps = self.warm_up_steps * warming // max(1, self.warm_up_rounds)
        return warm_up_steps + (round_ - warming) * self.thinning


@dataclass(eq=False)
class Path:
    """Where the chains stand after `done` rounds. `trail` has (chains, rounds, ...) tensors."""

    state: State
    trail: Tensors
    done: int = 0

    @classmethod
    def starting(cls, state: State, schedule: Schedule) -> Self:
        chains, size = state.position.shape
        shapes = dict.fromkeys(STATS, (schedule.rounds,)) | {
            "position": (schedule.rounds, size),
            "gradient": (schedule.warm_up_rounds, size),
        }
        return cls(state, {k: state.energy.new_zeros(chains, *s) for k, s in shapes.items()})

    @classmethod
    def from_saved(cls, saved: Tensors, device: torch.device) -> Self:
        trail = {name: tensor.to(device) for name, tensor in within(saved, "trail/").items()}
        return cls(saved_state(saved, device), trail, int(saved["done"]))

    def saved(self) -> Tensors:
        """Later rounds make a new state, and write only past `done`, so nothing needs a copy."""
        return (
            self.state._asdict()
            | prefixed(self.trail, "trail/")
            | {"done": torch.tensor(self.done)}
        )


def saved_state(saved: Tensors, device: torch.device) -> State:
    return State(*(saved[name].to(device, copy=True) for name in State._fields))


def sample(settings: Settings, problem: Problem, run: Run) -> Sampled:
    """Each chain starts from its own short fit, unless a checkpoint says where it stands."""
    schedule, seed, device = Schedule.of(settings), problem.seed, problem.like.device
    potential = untrained_potential(settings, problem)
    if saved := run.checkpoint.restore_chains() if run.checkpoint else {}:
        potential.frame, path = saved["frame"].to(device), Path.from_saved(saved, device)
    else:
        starts = potential.starts(short_fits(settings, problem, run.engine, run.progress))
        path = Path.starting(state_at(potential, starts, seed), schedule)
    return run_chains(potential, path, schedule, seed, run)


def state_at(potential: Potential, starts: Tensor, seed: int) -> State:
    with step_conditions(1, seed, starts.device):
        state = Chains(potential, 1).starting_at(starts, spawn_seed(seed, 2))
    if not (state.energy.isfinite().all() and state.gradient.isfinite().all()):
        raise DivergenceError("The model's density or its gradient is not finite at the start.")
    return state


def run_chains(
    potential: Potential, path: Path, schedule: Schedule, seed: int, run: Run
) -> Sampled:
    """To the end of `schedule` or, after an interrupt, as far as they got."""
    chains, device = Chains(potential, torch.get_num_threads()), path.state.energy.device
    first, sampled = path.saved(), Sampled(potential, "mclmc")
    with progress_bar(schedule.steps_before(schedule.rounds), "MCLMC", run.progress) as bar:
        sampled.compile_seconds -= time.perf_counter()
        with step_conditions(potential.threads, seed, device):
            chains.accelerate(path.state, bar.total, run.engine, bar.set_postfix_str)
        sampled.compile_seconds += time.perf_counter()
        try:
            if not _runs_rightly(chains, path, schedule, seed, run, bar):
                notify("The compiled step cannot be trusted, so sampling starts again without it.")
                path, chains = Path.from_saved(first, device), Chains(potential, 1)
                _runs_rightly(chains, path, schedule, seed, run, bar)
        except KeyboardInterrupt:
            if path.done < schedule.warm_up_rounds + FEWEST_SAMPLES:
                raise
            sampled.interrupted = True
        finally:
            if run.checkpoint is not None:
                run.checkpoint.write()
    kept = slice(schedule.warm_up_rounds, path.done)
    return replace(
        sampled,
        draws=path.trail["position"][:, kept, : potential.size],
        stats={name: path.trail[name][:, kept].cpu() for name in STATS},
        state=path.state._asdict() | {"frame": potential.frame},
    )


def _runs_rightly(
    chains: Chains, path: Path, schedule: Schedule, seed: int, run: Run, bar: Any
) -> bool:
    """Go through the remaining rounds, and say whether the step still gives the eager one's."""
    potential, device = chains.potential, path.state.energy.device
    with suppress(OutOfRangeError):
        while path.done < schedule.rounds:
            bar.update(schedule.steps_before(path.done) - bar.n)
            bar.set_postfix_str("warming up" * (path.done < schedule.warm_up_rounds), False)
            with step_conditions(potential.threads, own := spawn_seed(seed, path.done, 2), device):
                _take_round(chains, path, schedule, own)
            if run.checkpoint is not None:
                run.checkpoint.record_chains(path.saved() | {"frame": potential.frame})
            yield_to_threads()
        with step_conditions(potential.threads, seed, device):
            return chains.holds_at(path.state, chains.runner)
    return False


def _take_round(chains: Chains, path: Path, schedule: Schedule, seed: int) -> None:
    # The path changes only at the end, so that an interrupt never leaves it in mid-step.
    now, trail = path.done, path.trail
    steps = schedule.steps_before(now + 1) - schedule.steps_before(now)
    state, errors = chains.advance(path.state, steps, seed)
    is_sound, size = errors.abs() < DIVERGENCE, chains.potential.size
    diverged = ~is_sound.all(0)
    trail["position"][:, now] = state.position
    spare = state.position[:, size:].square().sum(1, keepdim=True) / 2
    variance = errors.where(is_sound, 0).square().mean(0) / state.position.shape[1]
    stats = spare - state.energy, state.step_size, variance, diverged
    for name, values in zip(STATS, stats, strict=True):
        trail[name][:, now] = values[:, 0]
    if now < schedule.warm_up_rounds:
        trail["gradient"][:, now] = state.gradient
        warm_up.tune_step_size(state, errors, now / schedule.warm_up_rounds)
        window = warm_up.window_ending_at(now + 1, schedule.warm_up_rounds)
        if window and (chains.potential.has_steady_scales or size <= warm_up.MOST_DENSE):
            points = trail["position"][:, window], trail["gradient"][:, window]
            warm_up.renew_preconditioner(state, *points)
    else:
        state.step_size.mul_(torch.where(diverged, AFTER_DIVERGENCE, 1.0))
    path.state, path.done = state, now + 1
