"""One step of microcanonical Langevin Monte Carlo (Robnik et al., arXiv 2212.08549)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# From points to their potential energies, on a last axis of one, and the gradients of those.
Field = Callable[[Tensor], tuple[Tensor, Tensor]]

# The share of a step that its first and last kicks take, in the integrator of minimal error.
OUTER_KICK = 0.1931833275
# A step whose energy error is not below this has diverged, as in Stan.
DIVERGENCE = 1000.0


class State(NamedTuple):
    """That of one chain or, with a leading axis, of several.

    Attributes:
        velocity: of unit length, in the coordinates that `scale` maps to the position's.
        length: L, the distance over which the velocity forgets its direction.
        scale: the preconditioner, which is a vector or a matrix.
    """

    position: Tensor
    velocity: Tensor
    energy: Tensor
    gradient: Tensor
    step_size: Tensor
    length: Tensor
    scale: Tensor

    def of_chains(self, chains: slice) -> "State":
        return State(*(tensor[chains] for tensor in self))

    def cloned(self) -> "State":
        return State(*(tensor.clone() for tensor in self))

    def motion(self, velocity: Tensor) -> Tensor:
        if self.scale.dim() == velocity.dim():
            return self.scale * velocity
        return (velocity.unsqueeze(-2) @ self.scale.mT).squeeze(-2)

    def force(self, gradient: Tensor) -> Tensor:
        if self.scale.dim() == gradient.dim():
            return -self.scale * gradient
        return -(gradient.unsqueeze(-2) @ self.scale).squeeze(-2)


def step(field: Field, normal: Tensor, *tensors: Tensor) -> Tensor:
    """Move a `State` in place, and give the error in its energy. A divergent step is undone."""
    state = State(*tensors)
    size, position = state.step_size, state.position
    velocity, error = _kick(state.velocity, state.force(state.gradient), OUTER_KICK * size)
    for share in 1 - 2 * OUTER_KICK, OUTER_KICK:
        position = position + state.motion(velocity) * (size / 2)
        energy, gradient = field(position)
        velocity, gained = _kick(velocity, state.force(gradient), share * size)
        error = error + gained
    error = error + (energy - state.energy)
    is_sound = error.abs() < DIVERGENCE
    state.position.copy_(position.where(is_sound, state.position))
    state.energy.copy_(energy.where(is_sound, state.energy))
    state.gradient.copy_(gradient.where(is_sound, state.gradient))
    spread = (torch.expm1(2 * size / state.length) / normal.shape[-1]).sqrt()
    state.velocity.copy_(unit(velocity.where(is_sound, -state.velocity) + spread * normal))
    return error


def _kick(velocity: Tensor, force: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """The velocity after it has turned towards the force, and the kinetic energy gained."""
    freedom, strength = velocity.shape[-1] - 1, _norm(force)
    direction, delta = force / strength, time * strength / freedom
    along = (velocity * direction).sum(-1, keepdim=True)
    turn = -torch.expm1(-delta)  # This is 1 − ζ, with its digits when δ is small.
    turned = turn * (2 - turn + along * turn) * direction + 2 * (1 - turn) * velocity
    return unit(turned), freedom * (delta + torch.log1p((along - 1) * turn * (2 - turn) / 2))


def unit(vectors: Tensor) -> Tensor:
    return vectors / _norm(vectors)


def _norm(vectors: Tensor) -> Tensor:
    squares = (vectors * vectors).sum(-1, keepdim=True)
    return squares.clamp_min(torch.finfo(vectors.dtype).tiny).sqrt()
