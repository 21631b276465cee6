"""Tuning each microcanonical chain's step size, preconditioner and length, from its own path."""

import math

import torch
from torch import Tensor

from pyro_mcd.methods.sampling.microcanonical import DIVERGENCE, State, unit

# The mean square of a step's energy error, per dimension. It bounds the bias of the draws.
ENERGY_VARIANCE = 5e-4
# An error of this many roundings of the energy itself is never held against a step.
ROUNDINGS = 8
# The error's square grows as the sixth power of the step size, which sets the quickest safe rate.
QUICK_RATE, FINAL_RATE = 1 / 6, 1 / 24
FIRST_STEP_SIZE = 0.01
# The shares of the warm-up at which the preconditioner is renewed, and the step size settles.
RENEWALS, SETTLING = (0.15, 0.3, 0.5, 0.75), 0.87
FEWEST_POINTS = 10
# Up to this many dimensions, the preconditioner is a full matrix.
MOST_DENSE, RIDGE = 32, 1e-3


def first_state(position: Tensor, energy: Tensor, gradient: Tensor, normal: Tensor) -> State:
    chains, size = position.shape
    ones = torch.ones_like(position)
    return State(
        *(position, unit(normal), energy, gradient),
        step_size=position.new_full((chains, 1), FIRST_STEP_SIZE),
        length=position.new_full((chains, 1), math.sqrt(size)),
        scale=ones.diag_embed() if size <= MOST_DENSE else ones,
    )


def excess_error(state: State, errors: Tensor) -> Tensor:
    """Each chain's mean squared energy error over what is allowed, from (steps, chains, 1)."""
    rounding = ROUNDINGS * torch.finfo(errors.dtype).eps * state.energy
    allowed = rounding.square().clamp_min(ENERGY_VARIANCE * state.position.shape[-1])
    return errors.where(errors.abs() < DIVERGENCE, math.inf).square().mean(0) / allowed


def tune_step_size(state: State, errors: Tensor, share: float) -> None:
    rate = QUICK_RATE if share < SETTLING else FINAL_RATE
    state.step_size.mul_((rate * (1 - excess_error(state, errors))).exp().clamp_min(1 / 2))
    # In few dimensions the error allows steps that span the posterior, and those narrow it.
    state.step_size.clamp_(max=state.length / 2)


def window_ending_at(done: int, rounds: int) -> slice | None:
    """The rounds from which to renew the preconditioner now, if it is time to."""
    ends = [round(share * rounds) for share in RENEWALS]
    if done not in ends:
        return None
    # The start of each window goes to finding the step size that suits the last renewal.
    length = (done - [0, *ends][ends.index(done)]) * 3 // 4
    return slice(done - length, done) if length >= FEWEST_POINTS else None


def renew_preconditioner(state: State, positions: Tensor, gradients: Tensor) -> None:
    """From points of shape (chains, points, size), as nutpie does (Seyboldt et al.).

    The covariance becomes the geometric mean of the positions' and the inverse of the gradients'.
    That is exact for a Gaussian even if the chain has crossed only a part of it.
    """
    scale = state.scale.double()
    moves, pulls = (t.double() - t.double().mean(1, keepdim=True) for t in (positions, gradients))
    if scale.dim() == 2:
        ratio = moves.square().sum(1) / pulls.square().sum(1)
        renewed = ratio.pow(1 / 4).where((ratio > 0) & ratio.isfinite(), scale)
        whitened = moves / renewed.unsqueeze(1)
    else:
        spread = _second_moments(torch.linalg.solve(scale, moves.mT).mT)
        root = _power(_second_moments(pulls @ scale), 1 / 2)
        renewed = scale @ torch.linalg.solve(root, _power(root @ spread @ root, 1 / 4))
        whitened = torch.linalg.solve(renewed, moves.mT).mT
    state.scale.copy_(renewed)
    crossed = whitened.square().mean(1).sum(-1, keepdim=True)
    state.length.copy_(crossed.clamp_min(positions.shape[-1]).sqrt())


def _second_moments(points: Tensor) -> Tensor:
    """With a ridge, so that a direction which no point has taken keeps its scale."""
    ridge = RIDGE * torch.eye(points.shape[-1]).to(points)
    return points.mT @ points / points.shape[1] + ridge


def _power(matrices: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices)
    values = values.clamp_min(torch.finfo(values.dtype).eps * values[..., -1:])
    return vectors * values.pow(exponent).unsqueeze(-2) @ vectors.mT
