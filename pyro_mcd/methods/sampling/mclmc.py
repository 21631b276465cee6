"""Running microcanonical chains: their warm-up, their draws, and their checkpoints."""

import math
import time
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import DivergenceError
from pyro_mcd._utils.plain import Tensors, prefixed, within
from pyro_mcd._utils.progress import progress_bar
from pyro_mcd._utils.turns import yield_to_threads
from pyro_mcd.inference.engine.acceleration import run_verified
from pyro_mcd.inference.engine.step import Step
from pyro_mcd.inference.loop import step_conditions
from pyro_mcd.inference.run import Run
from pyro_mcd.methods.sampling import warm_up
from pyro_mcd.methods.sampling.chains import Chains
from pyro_mcd.methods.sampling.microcanonical import DIVERGENCE, State
from pyro_mcd.methods.sampling.potentials import Potential
from pyro_mcd.methods.sampling.starts import Build, Sampled, short_fits
from pyro_mcd.settings.settings import FEWEST_SAMPLES

# The warm-up takes this share of the steps that follow it, in so many rounds of tuning.
WARM_UP_SHARE, WARM_UP_ROUNDS = 0.5, 300
# What a divergence leaves of a chain's step size, once the warm-up is over.
AFTER_DIVERGENCE = 0.8
STATS = "lp", "step_size", "energy_variance", "diverging"


@dataclass(frozen=True)
class Rounds:
    """A run is made of rounds: first those of the warm-up, and then one for each draw."""

    samples: int
    thinning: int
    warm_up_steps: int

    @classmethod
    def of(cls, samples: int, thinning: int) -> Self:
        return cls(samples, thinning, math.ceil(WARM_UP_SHARE * samples * thinning))

    @property
    def warming(self) -> int:
        return min(WARM_UP_ROUNDS, self.warm_up_steps)

    @property
    def count(self) -> int:
        return self.warming + self.samples

    def steps_before(self, round_: int) -> int:
        warmed = min(round_, self.warming)
        warm_up_steps = self.warm_up_steps * warmed // max(1, self.warming)
        return warm_up_steps + (round_ - warmed) * self.thinning


@dataclass(eq=False)
class Walk:
    """Where the chains stand after `done` rounds. `trail` has (chains, rounds, ...) tensors."""

    state: State
    trail: Tensors
    done: int = 0

    @classmethod
    def starting(cls, state: State, rounds: Rounds) -> Self:
        chains, size = state.position.shape
        shapes = dict.fromkeys(STATS, (rounds.count,)) | {
            "position": (rounds.count, size),
            "gradient": (rounds.warming, size),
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


def sample(
    potential: Potential, build: Build, run: Run, chains: int, samples: int, thinning: int
) -> Sampled:
    """Each chain starts from its own short fit, unless a checkpoint says where it stands."""
    rounds, seed, device = Rounds.of(samples, thinning), potential.problem.seed, potential.y.device
    if saved := run.checkpoint.restore_chains() if run.checkpoint else {}:
        potential.frame, walk = saved["frame"].to(device), Walk.from_saved(saved, device)
    else:
        starts = short_fits(potential, build, chains, run)
        walk = Walk.starting(state_at(potential, starts, seed), rounds)
    return run_chains(potential, walk, rounds, seed, run)


def state_at(potential: Potential, starts: Tensor, seed: int) -> State:
    with step_conditions(1, seed, starts.device):
        state = Chains(potential, 1).starting_at(starts, spawn_seed(seed, 2))
    if not (state.energy.isfinite().all() and state.gradient.isfinite().all()):
        raise DivergenceError("The model's density or its gradient is not finite at the start.")
    return state


def run_chains(potential: Potential, walk: Walk, rounds: Rounds, seed: int, run: Run) -> Sampled:
    """To the end of `rounds` or, after an interrupt, as far as they got."""
    chains, device = Chains(potential, torch.get_num_threads()), walk.state.energy.device
    first, sampled = walk.saved(), Sampled(potential)

    def work(step: Step) -> None:
        nonlocal walk
        if step is not chains.step:
            chains.step, walk = step, Walk.from_saved(first, device)
        while walk.done < rounds.count:
            bar.update(rounds.steps_before(walk.done) - bar.n)
            bar.set_postfix_str("warming up" * (walk.done < rounds.warming), False)
            with step_conditions(potential.threads, own := spawn_seed(seed, walk.done, 2), device):
                _take_round(chains, walk, rounds, own)
            if run.checkpoint is not None:
                run.checkpoint.record_chains(walk.saved() | {"frame": potential.frame})
            yield_to_threads()

    def verify(step: Step) -> bool:
        with step_conditions(potential.threads, seed, device):
            return chains.holds_at(walk.state, step)

    with progress_bar(rounds.steps_before(rounds.count), "MCLMC", run.progress) as bar:
        sampled.compile_seconds -= time.perf_counter()
        with step_conditions(potential.threads, seed, device):
            chains.step = chains.fastest_step(walk.state, bar.total, run, bar.set_postfix_str)
        sampled.compile_seconds += time.perf_counter()
        try:
            run_verified(work, chains.step, chains.eager, verify, "sampling")
        except KeyboardInterrupt:
            if walk.done < rounds.warming + FEWEST_SAMPLES:
                raise
            sampled.interrupted = True
        finally:
            if run.checkpoint is not None:
                run.checkpoint.write()
    kept = slice(rounds.warming, walk.done)
    return replace(
        sampled,
        draws=walk.trail["position"][:, kept, : potential.size],
        stats={name: walk.trail[name][:, kept].cpu() for name in STATS},
        state=walk.state._asdict() | {"frame": potential.frame},
    )


def _take_round(chains: Chains, walk: Walk, rounds: Rounds, seed: int) -> None:
    # The walk changes only at the end, so that an interrupt never leaves it in mid-step.
    now, trail = walk.done, walk.trail
    steps = rounds.steps_before(now + 1) - rounds.steps_before(now)
    state, errors = chains.advance(walk.state, steps, seed)
    is_sound, size = errors.abs() < DIVERGENCE, chains.potential.size
    diverged = ~is_sound.all(0)
    trail["position"][:, now] = state.position
    spare = state.position[:, size:].square().sum(1, keepdim=True) / 2
    variance = errors.where(is_sound, 0).square().mean(0) / state.position.shape[1]
    stats = spare - state.energy, state.step_size, variance, diverged
    for name, values in zip(STATS, stats, strict=True):
        trail[name][:, now] = values[:, 0]
    if now < rounds.warming:
        trail["gradient"][:, now] = state.gradient
        warm_up.tune_step_size(state, errors, now / rounds.warming)
        window = warm_up.window_ending_at(now + 1, rounds.warming)
        if window and (chains.potential.has_steady_scales or size <= warm_up.MOST_DENSE):
            points = trail["position"][:, window], trail["gradient"][:, window]
            warm_up.renew_preconditioner(state, *points)
    else:
        state.step_size.mul_(torch.where(diverged, AFTER_DIVERGENCE, 1.0))
    walk.state, walk.done = state, now + 1
