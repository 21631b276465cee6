"""Microcanonical chains as replicas of one step, on as many threads as their runner allows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd.inference.engine.choice import STEPS_TO_RECORD, Announce, Forms, Work, fastest
from pyro_mcd.inference.engine.feed import BLOCK_NUMBERS
from pyro_mcd.inference.engine.noise_buffer import NoiseCounter, NoiseSource
from pyro_mcd.inference.engine.runners import Runner, Stepwise, lanes, run_all
from pyro_mcd.inference.engine.trainer import Engine
from pyro_mcd.methods.sampling import microcanonical
from pyro_mcd.methods.sampling.microcanonical import State
from pyro_mcd.methods.sampling.potentials import Potential
from pyro_mcd.methods.sampling.warm_up import first_state
from pyro_mcd.models.layers import differentiable

# The dynamics need two dimensions, and are poor in few. Spare ones are standard normal.
FEWEST_DIMENSIONS = 8
# Inductor's wait pays from this many steps, where the step cannot be replayed.
STEPS_TO_COMPILE = 10_000


class Chains:
    """Their `runner` is eager until `accelerate` finds a faster one."""

    def __init__(self, potential: Potential, threads: int) -> None:
        self.potential, self._threads, self._vectorises = potential, threads, True
        self.step = partial(microcanonical.step, self.field)
        self.runner: Runner = Stepwise(self.step)
        self._working: State | None = None

    def _loaded(self, state: State) -> State:
        """A copy of `state`, always in the same memory, since a CUDA graph knows no other."""
        self._working = self._working or state.cloned()
        torch._foreach_copy_(self._working, state)
        return self._working

    def field(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """See `microcanonical.Field`."""
        with differentiable(self.potential.model):
            leaf = positions.detach().requires_grad_()
            energy = self._energy(leaf) if leaf.dim() == 1 else self._energies(leaf)
            (gradient,) = torch.autograd.grad(energy.sum(), leaf)
        return energy.detach().unsqueeze(-1), gradient

    def _energy(self, position: Tensor) -> Tensor:
        potential = self.potential
        if len(position) == potential.size:
            return potential.energy(position, potential.x, potential.y)
        own, spare = position.split([potential.size, len(position) - potential.size])
        return self._energy(own) + (spare * spare).sum() / 2

    def _energies(self, positions: Tensor) -> Tensor:
        if self._vectorises:
            try:
                return torch.vmap(self._energy)(positions)
            except RuntimeError:  # A real fault raises again in the loop.
                self._vectorises = False
        return torch.stack([self._energy(position) for position in positions])

    def starting_at(self, starts: Tensor, seed: int) -> State:
        size = max(self.potential.size, FEWEST_DIMENSIONS)
        generator = torch.Generator().manual_seed(seed)
        position, normal = torch.randn(2, len(starts), size, generator=generator).to(starts)
        position[:, : starts.shape[1]] = starts
        return first_state(position.clone(), *self.field(position), normal)

    def accelerate(self, state: State, steps: int, engine: Engine, announce: Announce) -> None:
        asked, potential = engine.compile is True, self.potential
        habits = potential.habits(lambda: self.field(state.position[0]))
        self._vectorises &= not any(habits)
        if not (asked or (engine.compile and steps >= STEPS_TO_RECORD)):
            return
        results, normal = state.energy[None].clone(), state.velocity[None].clone()
        forms = Forms(
            replayed=True,
            traced=True,
            compiled=asked or (potential.is_ours and steps >= STEPS_TO_COMPILE),
            expected=True,  # An eager run takes minutes, so the user should know why.
        )
        work = Work(self.step, results, [normal], self._loaded(state), habits)
        self.runner = fastest(work, forms, partial(self.holds_at, state), announce)

    def holds_at(self, state: State, runner: Runner) -> bool:
        """Whether `runner` finds the eager energy and gradient at each chain's position."""

        def still_step(runner: Runner, position: Tensor) -> Sequence[Tensor]:
            own = self._loaded(state._replace(position=position))
            own.step_size.zero_()
            own.gradient.zero_()
            errors = run_all(runner, own.energy[None].clone(), [own.velocity[None].clone()], own)
            return [*(state.energy + errors[0]), *own.gradient.clone()]

        eager = partial(still_step, Stepwise(self.step))
        at = state.position
        is_trusted = runner.mode == "eager" or self.potential.is_ours
        return is_trusted or self.potential.agrees(still_step(runner, at), eager, at)

    def advance(self, state: State, steps: int, seed: int) -> tuple[State, Tensor]:
        """A new state after these steps, and their energy errors as (steps, chains, 1)."""
        state = self._loaded(state)
        errors = state.energy.new_empty(steps, *state.energy.shape)
        own = lanes(self.runner, len(state.energy), self._threads)
        run = partial(self._run, state, errors, seed)
        if len(own) == 1:
            run(own[0])
        else:
            with ThreadPoolExecutor(len(own)) as pool:
                list(pool.map(run, own))
        return state.cloned(), errors

    def _run(self, state: State, errors: Tensor, seed: int, chains: slice) -> None:
        own, measure = state.of_chains(chains), NoiseCounter()
        measure.normals = own.position.shape[1]
        seeds = [spawn_seed(seed, chain) for chain in range(chains.start, chains.stop)]
        noise = NoiseSource(measure, seeds, errors, native=self.runner.is_native)
        at_once = max(1, BLOCK_NUMBERS.get(errors.device.type, 1) // own.position.numel())
        for block in errors[:, chains].split(at_once):
            run_all(self.runner, block, [noise.draw(len(block))[1]], own)
