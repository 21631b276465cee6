"""Proposition 4 of Gal's thesis, for any mixture of diagonal Gaussians.

Each function takes `weights` of shape (..., L), and `locs` and `scales` that broadcast to
(..., L, K): L components in K dimensions. All assume that the components do not overlap.
"""

import math

import torch
from pyro.distributions.util import is_validation_enabled
from torch import Tensor

from pyro_mcd._utils.checks import check_positive
from pyro_mcd.family.entropy import twice_scale_kl

LOG_2PI = math.log(2 * math.pi)


def mixture_entropy(weights: Tensor, locs: Tensor, scales: Tensor) -> Tensor:
    r"""Approximate the entropy of a mixture of diagonal Gaussians (Gal's thesis, equation A.3).

    .. math::

        H(q) \le \sum_{i=1}^{L} \pi_i H(q_i) + H(\pi)

    Here q has L components in K dimensions. Component i is the Gaussian :math:`q_i`, and has the
    weight :math:`\pi_i`. The bound becomes exact as the components cease to overlap.

    Args:
        weights: π, a tensor of shape (..., L) that sums to 1 along its last axis.
        locs: the components' means, of shape (..., L, K).
        scales: their standard deviations, which broadcast with `locs`.

    Returns:
        The upper bound in nats, as a tensor of shape (...).

    Examples:
        Two equal components that lie far apart have log 2 more entropy than one of them.

        >>> import pyro_mcd as mcd
        >>> import torch
        >>> weights, locs = torch.tensor([0.5, 0.5]), torch.tensor([[0.0], [2.0]])
        >>> scales = torch.tensor(0.1)
        >>> one = torch.distributions.Normal(0.0, 0.1).entropy()
        >>> mcd.mixture_entropy(weights, locs, scales) - one
        tensor(0.6931)
    """
    locs, scales = _checked(weights, locs, scales)
    entropies = (scales.log() + (1 + LOG_2PI) / 2).sum(-1)
    return (weights * entropies).sum(-1) + _weight_entropy(weights)


def mixture_kl(
    weights: Tensor, locs: Tensor, scales: Tensor, lengthscale: float | Tensor = 1.0
) -> Tensor:
    r"""Approximate the KL divergence of a mixture of diagonal Gaussians from a Gaussian prior.

    This is Proposition 4 of Gal's thesis. The bound becomes exact as the components cease to
    overlap.

    .. math::

        \mathrm{KL}(q \,\|\, p) \ge \sum_{i=1}^{L} \pi_i \mathrm{KL}(q_i \,\|\, p) - H(\pi)

    Here component i of q is the Gaussian :math:`q_i` in K dimensions, with the weight
    :math:`\pi_i`. The prior p is N(0, I / l²), and H is the entropy.

    Args:
        weights: π, a tensor of shape (..., L) that sums to 1 along its last axis.
        locs: the components' means, of shape (..., L, K).
        scales: their standard deviations, which broadcast with `locs`.
        lengthscale: l, the prior's length-scale. A tensor must broadcast with `locs`.

    Returns:
        The lower bound in nats, as a tensor of shape (...).

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> weights, locs = torch.tensor([0.5, 0.5]), torch.tensor([[0.0], [2.0]])
        >>> scales = torch.tensor(0.1)
        >>> mcd.mixture_kl(weights, locs, scales)
        tensor(2.1144)
    """
    if not isinstance(lengthscale, Tensor):
        check_positive("lengthscale", lengthscale)
    locs, scales = _checked(weights, locs, scales)
    kls = ((lengthscale * locs).square() + twice_scale_kl(lengthscale * scales)).sum(-1) / 2
    return (weights * kls).sum(-1) - _weight_entropy(weights)


def mixture_kl_as_printed(weights: Tensor, locs: Tensor, scales: Tensor) -> Tensor:
    r"""Evaluate equation A.1 of Gal's thesis as it is printed there, for checking against it.

    .. math::

        \sum_{i=1}^{L} \frac{\pi_i}{2} \left( m_i^\top m_i + \mathrm{tr} \, \Sigma_i
        - K (1 + \log 2\pi) - \log |\Sigma_i| \right) - H(\pi)

    Here component i has the weight :math:`\pi_i`, the mean :math:`m_i` and the diagonal covariance
    :math:`\Sigma_i` in K dimensions, and the prior is N(0, I). The printed equation leaves out the
    prior's normalising constant, so it is (K/2) log 2π below `mixture_kl`. Its gradients are right,
    but its value cannot be compared with another guide's KL.

    Args:
        weights, locs, scales: as for `mixture_kl`.

    Returns:
        A tensor of shape (...), for weights of shape (..., L).

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> weights, locs = torch.tensor([0.5, 0.5]), torch.tensor([[0.0], [2.0]])
        >>> scales = torch.tensor(0.1)
        >>> mcd.mixture_kl(weights, locs, scales) - mcd.mixture_kl_as_printed(weights, locs, scales)
        tensor(0.9189)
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
    if not is_validation_enabled():  # Training turns it off, since a compiled step reads no value.
        return locs, scales
    if not ((weights >= 0).all() and ((weights.sum(-1) - 1).abs() < 1e-5).all()):
        raise ValueError("weights must be non-negative and sum to 1")
    if not (scales > 0).all():
        raise ValueError("scales must be positive")
    return locs, scales
