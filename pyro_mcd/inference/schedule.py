"""How long to train, and how the learning rate and the KL's weight change on the way."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

ADAM_BETAS = 0.9, 0.99
ADAM_EPSILON = 1e-8
# The shares of the steps between which the noise's warm-up rises from 0 to 1.
NOISE_WARMUP = 0.5, 0.75


@dataclass(frozen=True)
class Schedule:
    """Adam from `learning_rate`, with cosine decay to zero over `steps`.

    The KL's weight rises from 0 to 1 over the first `kl_warmup` share of the steps. A fit
    that is already `warm` skips the likelihood's warm-up.
    """

    steps: int
    batch_size: int = 128
    learning_rate: float = 0.01
    kl_warmup: float = 0.0
    warm: bool = False

    def table(self) -> Tensor:
        """Each step's `Rates`, as one row."""
        step = torch.arange(1, self.steps + 1, dtype=torch.float64)
        rate = self.learning_rate * (1 + torch.cos(torch.pi * (step - 1) / self.steps)) / 2
        first, second = ADAM_BETAS
        size = rate * (1 - second**step).sqrt() / (1 - first**step)
        kl_weight = (step / (self.kl_warmup * self.steps)).clamp_max(1)
        cold, warm = NOISE_WARMUP
        noise_warmup = ((step / self.steps - cold) / (warm - cold)).clamp(float(self.warm), 1)
        return torch.stack([size, noise_warmup, -torch.ones_like(size), kl_weight], 1)


class Rates(NamedTuple):
    """Adam's bias-corrected step size, the noise's warm-up, and the loss's two weights."""

    step_size: Tensor
    noise_warmup: Tensor
    weights: Tensor

    @classmethod
    def of(cls, row: Tensor) -> "Rates":
        """From one replica's row of the table, or one row for each. All share the noise_warmup."""
        step_size, noise_warmup, weights = row.split_with_sizes([1, 1, 2], -1)
        return cls(step_size, noise_warmup if row.dim() == 1 else noise_warmup[0], weights)


def adam_update(
    parameters: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step_size: Tensor
) -> None:
    """One Adam step in place. It is elementwise, so replicas cannot affect one another."""
    first, second = ADAM_BETAS
    if parameters.is_cpu and step_size.shape == (1,) and not is_in_torch_dispatch_mode():
        # Torch's kernel makes one pass and no temporaries, but cannot be recorded. `step_size` has
        # the correction for bias, which the kernel leaves out after so many steps.
        torch._fused_adam_(
            *([parameters], [gradient], [mean], [square], [], [torch.tensor(1e9)]),
            lr=step_size.item(),
            beta1=first,
            beta2=second,
            eps=ADAM_EPSILON,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
        return
    mean.lerp_(gradient, 1 - first)
    square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
    parameters.addcmul_(mean / square.sqrt().add_(ADAM_EPSILON), step_size, value=-1)
