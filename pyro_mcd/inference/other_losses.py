"""The gradient of one of Pyro's objectives, such as the Rényi bound."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pyro.infer import ELBO
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.guides.fitted import FittedGuide
from pyro_mcd.guides.sites import POINT_PRIOR, Message
from pyro_mcd.models.base import Model


def own_copy(loss: ELBO, model: Model, guide: FittedGuide) -> ELBO:
    """A copy, since Pyro notes the model's plates on it."""
    loss = copy.copy(loss)
    if guide.is_pure and not model.is_hand_written:
        # These are known to keep an axis of particles apart from the rest, which is much quicker.
        loss.vectorize_particles, loss.max_plate_nesting = True, 1 + (loss.num_particles > 1)
    return loss


def loss_gradients(
    loss: ELBO,
    model: Model,
    guide: Callable[..., Any],
    args: Sequence[Any],
    leaves: Sequence[Tensor],
    kl_weight: Tensor,
) -> tuple[Tensor, ...]:
    """Not every objective has a differentiable loss, but each leaves its gradient on the leaves."""
    with collected_notices():  # That it samples a KL would be said at every step.
        loss.loss_and_grads(_WarmingUp(kl_weight)(model), _WarmingUp(kl_weight)(guide), *args)
    gradients = tuple(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves)
    for leaf in leaves:
        leaf.grad = None
    return gradients


class _WarmingUp(Messenger):
    """Weights both log q and the log prior."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def _pyro_sample(self, message: Message) -> None:
        if not message["is_observed"] or message["name"] == POINT_PRIOR:
            message["scale"] = message["scale"] * self.weight
