"""Proposition 4 of Gal's thesis, for any mixture of diagonal Gaussians.

Each function takes `weights` of shape (..., L), and `locs` and `scales` that broadcast to
(..., L, K): L components in K dimensions. All assume that the components do not overlap.
"""

import math

import torch
from torch import Tensor

from pyro_mcd._utils.checks import check_positive
from pyro_mcd.family.entropy import twice_scale_kl

LOG_2PI = math.log(2 * math.pi)


def mixture_entropy(weights: Tensor, locs: Tensor, scales: Tensor) -> Tensor:
    """Σ πᵢ entropy(Nᵢ) + H(π), eq. A.3: an upper bound on the mixture's entropy."""
    locs, scales = _checked(weights, locs, scales)
    entropies = (scales.log() + (1 + LOG_2PI) / 2).sum(-1)
    return (weights * entropies).sum(-1) + _weight_entropy(weights)


def mixture_kl(weights: Tensor, locs: Tensor, scales: Tensor, lengthscale: float = 1.0) -> Tensor:
    """Σ πᵢ KL(Nᵢ ‖ N(0, I / l²)) − H(π): a lower bound on the mixture's KL from the prior."""
    check_positive("lengthscale", lengthscale)
    locs, scales = _checked(weights, locs, scales)
    kls = ((lengthscale * locs).square() + twice_scale_kl(lengthscale * scales)).sum(-1) / 2
    return (weights * kls).sum(-1) - _weight_entropy(weights)


def mixture_kl_as_printed(weights: Tensor, locs: Tensor, scales: Tensor) -> Tensor:
    """Eq. A.1 as the thesis prints it, for l = 1. It is (K/2) log 2π below `mixture_kl`.

        Σ πᵢ/2 (mᵢᵀmᵢ + tr Σᵢ − K (1 + log 2π) − log |Σᵢ|) − H(π)

    Its gradients are right, but its value cannot stand beside another guide's KL.
    """
    locs, scales = _checked(weights, locs, scales)
    terms = (locs.square() + scales.square() - (1 + LOG_2PI) - 2 * scales.log()).sum(-1)
    return (weights * terms).sum(-1) / 2 - _weight_entropy(weights)


def _weight_entropy(weights: Tensor) -> Tensor:
    return -(weights * torch.where(weights > 0, weights, 1.0).log()).sum(-1)


def _checked(weights: Tensor, locs: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    locs, scales = torch.broadcast_tensors(
        locs, torch.as_tensor(scales, dtype=locs.dtype, device=locs.device)
    )
    if locs.dim() < 2 or weights.shape[-1:] != locs.shape[-2:-1]:
        raise ValueError(
            f"weights must have shape (..., L) and locs (..., L, K), "
            f"got {tuple(weights.shape)} and {tuple(locs.shape)}"
        )
    if not ((weights >= 0).all() and ((weights.sum(-1) - 1).abs() < 1e-5).all()):
        raise ValueError("weights must be non-negative and sum to 1")
    if not (scales > 0).all():
        raise ValueError("scales must be positive")
    return locs, scales
