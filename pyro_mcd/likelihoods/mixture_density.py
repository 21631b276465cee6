"""Noise of any shape: skewed, or with several modes."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pyro_mcd._utils.plain import Plain
from pyro_mcd.likelihoods.densities import NormalMixture
from pyro_mcd.likelihoods.location_scale import LocationScale

COMPONENTS = 4
# Each component's log scale stays within this of one learned level, as in `Heteroscedastic`.
SPAN = 4.0
# The tail's weight, and its scale over the others' mean. It adds about a tenth to their variance.
TAIL_WEIGHT, TAIL_SCALE = 0.001, 10.0


class _Tail(nn.Module):
    """One more component, wide and rare. Held-out rows are too few to show that it is needed.

    It is a module so that a compiled step knows whether it is there.
    """

    def forward(self, offsets: Tensor, scale: Tensor, log_weights: Tensor) -> list[Tensor]:
        weights = log_weights.exp()
        centre, width = ((weights * each).sum(-1, True) for each in (offsets, scale))
        rest = log_weights + math.log1p(-TAIL_WEIGHT)
        pairs = [
            (offsets, centre),
            (scale, TAIL_SCALE * width),
            (rest, torch.full_like(centre, math.log(TAIL_WEIGHT))),
        ]
        return [torch.cat(pair, -1) for pair in pairs]


class MixtureDensity(LocationScale):
    """y ~ Σₖ πₖ N(f + mₖ, sₖ²), where the network gives each column's f and then its m, s and π.

    The components start as one, and part during `noise_warmup`, so that f is fitted first.
    If it `has_tail`, a wide and rare component keeps one odd row from scoring without bound.
    """

    location_is_mean = False
    narrowest: Tensor
    widening: Tensor
    anchors: Tensor

    def __init__(self, outputs: int = 1, has_tail: bool = True) -> None:
        super().__init__(outputs)
        self.tail = _Tail() if has_tail else None
        self.register_buffer("narrowest", torch.zeros(1))
        self.register_buffer("widening", torch.ones(1))
        self.register_buffer("anchors", torch.linspace(-1, 1, COMPONENTS, dtype=torch.float32))

    def saved_arguments(self) -> Plain:
        return {"has_tail": self.tail is not None}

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
        components = offsets, scale, logits - logits.logsumexp(-1, True)
        return NormalMixture(location, *(self.tail(*components) if self.tail else components))
