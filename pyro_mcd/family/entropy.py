"""The scalar terms of a row's KL, written to survive float32 and a rate of zero."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

QUADRATURE_NODES = 64


def bernoulli_entropy(p: Tensor) -> Tensor:
    """H(p) = −p log p − (1 − p) log(1 − p), with H(0) = 0 and a finite gradient there."""
    if not p.requires_grad:
        return torch.special.entr(p) - torch.special.xlog1py(1 - p, -p)
    positive = p > 0
    safe = torch.where(positive, p, 0.5)
    return ((safe - 1) * torch.log1p(-safe) - safe * safe.log()) * positive


def twice_scale_kl(ratio: Tensor) -> Tensor:
    """2 KL(N(0, ratio²) ‖ N(0, 1)). This form cannot round to below zero near ratio = 1."""
    log_ratio = ratio.log()
    t = log_ratio + log_ratio
    return torch.expm1(t) - t


def overlap_entropy(distance: Tensor, p: Tensor) -> Tensor:
    """H(z | w): what a row's weights leave unknown about whether it was dropped.

    This is what the analytic KL omits. With d = ‖m / σ‖, a = logit p and ε ~ N(0, 1), it is
    E[(1 − p) softplus(a − d²/2 − dε) + p softplus(−a − d²/2 + dε)].
    """
    nodes, weights = _gauss_hermite(distance.dtype, distance.device)
    positive = p > 0
    safe = torch.where(positive, p, 0.5).unsqueeze(-1)
    # The term is zero long before d = 100, and the clamp keeps d² finite.
    d = distance.clamp_max(100).unsqueeze(-1)
    shift, gap = safe.log() - torch.log1p(-safe) - d * nodes, d.square() / 2
    terms = (1 - safe) * softplus(shift - gap) + safe * softplus(-shift - gap)
    return (terms * weights).sum(-1) * positive


@functools.cache
def _gauss_hermite(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_NODES)
    with torch.inference_mode(False):  # A cached inference tensor would break later training.
        return (
            torch.tensor(nodes, dtype=dtype, device=device),
            torch.tensor(weights / weights.sum(), dtype=dtype, device=device),
        )
