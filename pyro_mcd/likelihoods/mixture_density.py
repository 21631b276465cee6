"""Noise of any shape: skewed, or with several modes."""

from typing import Any

import torch
from torch import Tensor

from pyro_mcd.likelihoods.densities import NormalMixture
from pyro_mcd.likelihoods.location_scale import LocationScale

COMPONENTS = 4
# Each component's log scale stays within this of one learned level, as in `Heteroscedastic`.
SPAN = 4.0


class MixtureDensity(LocationScale):
    """y ~ Σₖ πₖ N(f + mₖ, sₖ²), where the network gives each column's f and then its m, s and π.

    The components start as one, and part during `noise_warmup`, so that f is fitted first.
    """

    location_is_mean = False
    narrowest: Tensor
    widening: Tensor
    anchors: Tensor

    def __init__(self, outputs: int = 1) -> None:
        super().__init__(outputs)
        self.register_buffer("narrowest", torch.zeros(1))
        self.register_buffer("widening", torch.ones(1))
        self.register_buffer("anchors", torch.linspace(-1, 1, COMPONENTS, dtype=torch.float32))

    def width(self, columns: int) -> int:
        return (1 + 3 * COMPONENTS) * columns

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        super().adapt(y, unit)
        # A rounded target would otherwise earn any density, by a spike on each of its values.
        spacings = [column.unique().diff() for column in y.T]
        self.narrowest = y.new_tensor([s.median() / 2 if len(s) else 0 for s in spacings])
        self.widening = y.new_ones(y.shape[-1])

    def scale_noise(self, factor: float | Tensor) -> None:
        """Only the components widen. Their modes stay where they are."""
        self.widening = (self.widening * factor).to(self.widening)

    def forward(self, output: Tensor) -> Any:
        columns, spare = divmod(output.shape[-1], self.width(1))
        if spare:
            raise ValueError(
                f"a mixture-density likelihood needs {self.width(1)} network outputs per target "
                f"column, got {output.shape[-1]}"
            )
        location, rest = output.split([columns, output.shape[-1] - columns], -1)
        by_component = rest.unflatten(-1, (columns, 3 * COMPONENTS))
        offsets, spreads, logits = by_component.chunk(3, -1)
        level, warmup = self.noise().unsqueeze(-1), self.noise_warmup
        offsets = (offsets + self.anchors) * (level * warmup)
        scale = level * (torch.tanh(spreads / SPAN) * (SPAN * warmup)).exp()
        scale = (scale + self.narrowest.unsqueeze(-1)) * self.widening.unsqueeze(-1)
        if self.centre is not None and self.unit is not None:
            unit = self.unit.to(output.dtype)
            location = self.centre.to(output.dtype).addcmul(location, unit)
            offsets, scale = offsets * unit.unsqueeze(-1), scale * unit.unsqueeze(-1)
        return NormalMixture(location, offsets, scale, logits - logits.logsumexp(-1, True))
