"""Microcanonical chains as replicas of one step, on as many threads as its form allows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd.inference.engine.acceleration import Announce, accelerate, is_worth_trying
from pyro_mcd.inference.engine.feed import BLOCK_NUMBERS
from pyro_mcd.inference.engine.noise_buffer import NoiseCounter
from pyro_mcd.inference.engine.step import Step, in_threads
from pyro_mcd.inference.run import Run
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
    """Their `step` is the `eager` one, unless another is put there."""

    def __init__(self, potential: Potential, threads: int) -> None:
        self.potential, self._threads, self._vectorises = potential, threads, True
        self.step = self.eager = Step(partial(microcanonical.step, self.field))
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

    def fastest_step(self, state: State, steps: int, run: Run, announce: Announce) -> Step:
        habit = self.potential.habit(lambda: self.field(state.position[0]))
        self._vectorises &= habit is None
        self.eager = replace(self.eager, habit=habit)
        if not is_worth_trying(run.compile, steps):
            return self.eager
        example = state.energy[None].clone(), [state.velocity[None].clone()], self._loaded(state)
        pays = self.potential.is_ours and steps >= STEPS_TO_COMPILE
        return accelerate(
            self.eager,
            partial(self.holds_at, state),
            example,
            announce,
            compiles=run.compile is True or pays,
            reports=True,  # An eager run takes minutes, so the user should know why.
        )

    def holds_at(self, state: State, form: Step) -> bool:
        """Whether `form` finds the eager energy and gradient at each chain's position."""

        def still_step(step: Step, position: Tensor) -> Sequence[Tensor]:
            own = self._loaded(state._replace(position=position))
            own.step_size.zero_()
            own.gradient.zero_()
            errors = step.take(own.energy[None].clone(), [own.velocity[None].clone()], own)
            return [*(state.energy + errors[0]), *own.gradient.clone()]

        at, eager = state.position, partial(still_step, self.eager)
        return self.potential.is_ours or self.potential.agrees(still_step(form, at), eager, at)

    def advance(self, state: State, steps: int, seed: int) -> tuple[State, Tensor]:
        """A new state after these steps, and their energy errors as (steps, chains, 1)."""
        state = self._loaded(state)
        errors = state.energy.new_empty(steps, *state.energy.shape)
        lanes = self.step.lanes(len(state.energy), self._threads)
        in_threads(partial(self._advance_lane, state, errors, seed), lanes)
        return state.cloned(), errors

    def _advance_lane(self, state: State, errors: Tensor, seed: int, chains: slice) -> None:
        own, measure = state.of_chains(chains), NoiseCounter()
        measure.normals = own.position.shape[1]
        seeds = [spawn_seed(seed, chain) for chain in range(chains.start, chains.stop)]
        noise = self.step.noise(measure, seeds, errors)
        at_once = max(1, BLOCK_NUMBERS.get(errors.device.type, 1) // own.position.numel())
        for block in errors[:, chains].split(at_once):
            self.step.take(block, [noise.draw(len(block))[1]], own)
