"""Noise whose scale the network gives."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pyro_mcd.likelihoods.location_scale import LocationScale
from pyro_mcd.likelihoods.student_t import HEAVY_TAIL_DF, StudentT

# What a trained network's noise output o may be, as the weights in log s of o, log o and
# log softplus(o).
READINGS = {
    "a log standard deviation": (1.0, 0.0, 0.0),
    "a log variance": (0.5, 0.0, 0.0),
    "a log precision": (-0.5, 0.0, 0.0),
    "a standard deviation": (0.0, 1.0, 0.0),
    "a variance": (0.0, 0.5, 0.0),
    "a precision": (0.0, -0.5, 0.0),
    "a standard deviation before a softplus": (0.0, 0.0, 1.0),
    "a variance before a softplus": (0.0, 0.0, 0.5),
    "a precision before a softplus": (0.0, 0.0, -0.5),
}
TINY = 1e-30


class Heteroscedastic(LocationScale):
    """y ~ N(f, s²), where the network gives each column's f and then each column's log s.

    Left alone, such a network calls the rows that it has not yet fitted noisy, and never fits
    them. So log s stays within `span` of one learned level, and waits for `noise_warmup`.
    """

    span = 4.0
    # One of `READINGS`, for a network that the user's own loop has trained, with no bound.
    reading: Tensor | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("reading", None)

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        super().adapt(y, unit)
        self.reading = None  # It may come from an earlier posterior.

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
        if self.reading is not None:
            logs = (each.clamp_min(TINY).log() for each in (spread, functional.softplus(spread)))
            log_scale = (torch.stack([spread, *logs], -1) * self.reading.to(spread)).sum(-1)
            return location, self.noise() * log_scale.exp()
        bounded = torch.tanh(spread / self.span) * (self.current_span() * self.noise_warmup)
        return location, self.noise() * bounded.exp()


class HeteroscedasticT(Heteroscedastic, StudentT):
    """Student-t noise whose scale the network gives. `df` is 5 unless given; None learns it."""

    def __init__(self, df: float | None = HEAVY_TAIL_DF, *, outputs: int = 1) -> None:
        super().__init__(df, outputs=outputs)
