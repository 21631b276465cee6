"""Where a latent site starts, if the user does not say."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Transform, identity_transform

# An unconstrained value beyond this is extreme, at least as a logarithm or a logit.
EXTREME = 7.0
# A prior is vague between two values if their log densities differ by less than this.
VAGUE_NATS = 3.0


@torch.no_grad()
def typical_value(prior: Any, transform: Transform | None) -> Tensor:
    """Its median, unless that is extreme only because the prior is vague.

    The median of Gamma(0.001, 0.001) is 0 in float32, yet on a log scale it is as dense at 1.
    """
    onto = transform or identity_transform
    try:
        median = onto.inv(prior.sample((15,))).median(0).values
    except NotImplementedError:  # An improper prior.
        return onto(torch.zeros(onto.inverse_shape(prior.shape())))
    if not (is_extreme := median.abs() > EXTREME).any():
        return onto(median)

    def log_density(free: Tensor) -> Tensor:
        value = onto(free)
        return prior.log_prob(value).sum() + onto.log_abs_det_jacobian(free, value).sum()

    least = log_density(median).nan_to_num(-math.inf, -math.inf) - VAGUE_NATS * is_extreme.sum()
    tamer = median.masked_fill(is_extreme, 0), median.clamp(-EXTREME, EXTREME)
    chosen = next((free for free in tamer if log_density(free) > least), median)
    # The sites that depend on a real one must start near where it starts.
    return random_initial(prior, chosen, ()) if transform is None else onto(chosen)


def vague_multipliers(
    run: Callable[[], Any], latents: Sequence[Mapping[str, Any]], observed: Sequence[str]
) -> list[str]:
    """The large scales that should start at 1, since the data see only their product with effects.

    From the middle of Uniform(0, 100), training shrinks the effects in place of the scale, and then
    has a long, narrow ridge to follow. On such a ridge, s ∂L/∂s equals Σ e ∂L/∂e.
    """
    large = [site["name"] for site in latents if _is_large_and_vague(site["fn"], site["value"])]
    if not (large and observed):
        return []
    values = {site["name"]: site["value"] for site in latents}
    values |= {name: torch.ones_like(values[name], requires_grad=True) for name in large}
    nodes = poutine.trace(poutine.condition(run, values)).get_trace().nodes
    terms = [nodes[name]["fn"].log_prob(nodes[name]["value"]).sum() for name in observed]
    total = sum(terms, torch.zeros(()))
    if not total.requires_grad:
        return []
    leaves = {name: value for name, value in values.items() if value.requires_grad}
    gradients = torch.autograd.grad(total, [*leaves.values()], materialize_grads=True)
    pulls = {
        name: float((leaves[name].detach() * gradient).sum())
        for name, gradient in zip(leaves, gradients, strict=True)
    }
    others = [pull for name, pull in pulls.items() if pull and name not in large]
    return [n for n in large if any(math.isclose(pulls[n], pull, rel_tol=1e-3) for pull in others)]


@torch.no_grad()
def _is_large_and_vague(prior: Any, value: Tensor) -> bool:
    """Whether it has no negative values, and is at least as dense at 1 as at this large one."""
    if prior.support.is_discrete or not (value > EXTREME).all():
        return False
    one = torch.ones_like(value)
    if prior.support.check(-one).any() or not prior.support.check(one).all():
        return False
    return bool((prior.log_prob(one) >= prior.log_prob(value)).all())


def random_initial(prior: Any, median: Tensor, row_dims: tuple[int, ...]) -> Tensor:
    """The prior's centre, spread like a fresh torch layer but no wider than the prior."""
    rows = median.numel() / math.prod(median.shape[dim] for dim in row_dims)
    bound = rows**-0.5 if row_dims else 0.1
    try:
        centre = torch.where(prior.mean.isfinite(), prior.mean, median)
        spread = prior.variance.sqrt().nan_to_num(bound).clamp_max(bound)
    except NotImplementedError:
        centre, spread = median, median.new_full((), bound)
    return (centre + spread * (2 * torch.rand_like(median) - 1)).detach()
