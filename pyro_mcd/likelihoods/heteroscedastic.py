"""Noise whose scale the network gives."""

import torch
from torch import Tensor

from pyro_mcd.likelihoods.location_scale import LocationScale
from pyro_mcd.likelihoods.student_t import HEAVY_TAIL_DF, StudentT


class Heteroscedastic(LocationScale):
    """y ~ N(f, s²), where the network gives each column's f and then each column's log s.

    Left alone, such a network calls the rows that it has not yet fitted noisy, and never fits
    them. So log s stays within `span` of one learned level, and waits for `noise_warmup`.
    """

    span = 4.0

    def current_span(self) -> Tensor | float:
        return self.span

    def width(self, columns: int) -> int:
        return 2 * columns

    def location_and_scale(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if output.shape[-1] % 2:
            raise ValueError(
                "a heteroscedastic likelihood needs two network outputs per target column, "
                f"got {output.shape[-1]}"
            )
        location, spread = output.chunk(2, -1)
        if self.floor is not None:  # The user's own loop has trained log s, with no bound.
            return location, self.noise() * spread.exp()
        bounded = torch.tanh(spread / self.span) * (self.current_span() * self.noise_warmup)
        return location, self.noise() * bounded.exp()


class HeteroscedasticT(Heteroscedastic, StudentT):
    """Student-t noise whose scale the network gives. `df` is 5 unless given; None learns it."""

    def __init__(self, df: float | None = HEAVY_TAIL_DF, *, outputs: int = 1) -> None:
        super().__init__(df, outputs=outputs)
