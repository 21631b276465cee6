"""How observations are distributed, given a network's outputs."""

import math
from typing import Any, ClassVar, Literal

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_mcd.checks import check_choice, check_count, check_positive
from pyro_mcd.models.densities import LeanNormal, LeanStudentT

Kind = Literal["real", "count", "class", "binary"]

# Relative to the targets' spread. Without a floor, noiseless data has an unbounded likelihood.
NOISE_FLOOR = 1e-4
START_NOISE = 0.3
HEAVY_TAIL_DF = 5.0


class Likelihood(nn.Module):
    """Maps outputs of shape (..., rows, width) to one distribution per row and target column.

    To write your own, subclass this, set `kind`, and return a Pyro distribution from `forward`.
    Its `nn.Parameter`s are trained. Intervals for real targets need the distribution's `cdf`.
    """

    kind: ClassVar[Kind] = "real"
    # Rises from 0 to 1 as `fit` trains, for parts that should wait until the mean is fitted.
    warmth: Tensor | float = 1.0

    @property
    def learns_noise(self) -> bool:
        return isinstance(self, LocationScale) and hasattr(self, "log_noise")

    def width(self, columns: int) -> int:
        """How many network outputs it takes to describe this many target columns or classes."""
        return columns

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        """Prepare to train on `y`, which is the user's targets divided by `unit`."""

    def forward(self, output: Tensor) -> Any:
        raise NotImplementedError


class LocationScale(Likelihood):
    """Real targets. It trains on standardised ones, and then answers in the user's units."""

    centre: Tensor | None
    unit: Tensor | None
    log_noise: Tensor

    def __init__(self, outputs: int = 1) -> None:
        super().__init__()
        start = torch.full((check_count("outputs", outputs),), math.log(START_NOISE))
        self.log_noise = nn.Parameter(start)
        self.register_buffer("centre", None)
        self.register_buffer("unit", None)

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        self.centre = self.unit = None  # It may come from an earlier fit.
        if self.learns_noise:
            self.log_noise = nn.Parameter(torch.full((y.shape[-1],), math.log(START_NOISE)))

    def noise(self) -> Tensor:
        return self.log_noise.exp() + NOISE_FLOOR

    def location_and_scale(self, output: Tensor) -> tuple[Tensor, Tensor]:
        return output, self.noise()

    def family(self, location: Tensor, scale: Tensor) -> Any:
        return LeanNormal(location, scale)

    def forward(self, output: Tensor) -> Any:
        location, scale = self.location_and_scale(output)
        if self.centre is not None and self.unit is not None:
            unit = self.unit.to(output.dtype)
            location, scale = location * unit + self.centre.to(output.dtype), scale * unit
        return self.family(location, scale)


class Gaussian(LocationScale):
    """y ~ N(f, 1/τ).

    Args:
        tau: the noise's precision in the targets' own units, or None to learn it.
        outputs: how many noise levels a bare `BNN` learns. `fit` learns one per column.
    """

    def __init__(self, tau: float | None = None, *, outputs: int = 1) -> None:
        super().__init__(outputs)
        self.fixed_tau = tau if tau is None else check_positive("tau", tau)
        if tau is not None:
            del self.log_noise
            self.register_buffer("fixed_noise", torch.tensor(tau**-0.5, dtype=torch.float64))

    def extra_repr(self) -> str:
        return "" if self.fixed_tau is None else f"tau={self.fixed_tau:g}"

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        super().adapt(y, unit)
        if self.fixed_tau is not None:
            self.fixed_noise = self.fixed_tau**-0.5 / unit

    def location_and_scale(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if self.fixed_tau is None:
            return output, self.noise()
        return output, self.fixed_noise.to(output.dtype)


class StudentT(LocationScale):
    """y = f + s·t, for noise with outliers. `df` is learned unless given, and exceeds 2."""

    def __init__(self, df: float | None = None, *, outputs: int = 1) -> None:
        super().__init__(outputs)
        if df is not None and check_positive("df", df) <= 2:
            raise ValueError(f"df must exceed 2 for predictions to have a variance, got {df}")
        excess = torch.tensor(math.log((df or HEAVY_TAIL_DF) - 2))
        self.learns_df = df is None
        self.log_excess_df = nn.Parameter(excess, requires_grad=self.learns_df)
        self.fixed_df = df

    def extra_repr(self) -> str:
        return "" if self.fixed_df is None else f"df={self.fixed_df:g}"

    def family(self, location: Tensor, scale: Tensor) -> Any:
        excess: Tensor = self.log_excess_df
        if self.learns_df:
            # The bounds keep the variance finite and the log-gamma terms accurate in float32.
            excess = excess.clamp(-3, 7)
        return LeanStudentT(2 + excess.to(location.dtype).exp(), location, scale)


class Heteroscedastic(LocationScale):
    """y ~ N(f, s²), where the network gives each column's f and then each column's log s.

    Left alone, such a network calls the rows that it has not yet fitted noisy, and never fits
    them. So log s stays within `span` of one learned level, and waits for `warmth`.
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
        bounded = torch.tanh(spread / self.span) * (self.current_span() * self.warmth)
        return location, self.noise() * bounded.exp()


class HeteroscedasticT(Heteroscedastic, StudentT):
    """Student-t noise whose scale the network gives. `df` is 5 unless given; None learns it."""

    def __init__(self, df: float | None = HEAVY_TAIL_DF, *, outputs: int = 1) -> None:
        super().__init__(df, outputs=outputs)


class Categorical(Likelihood):
    """One class per row. The network gives a logit for each class."""

    kind = "class"

    def forward(self, output: Tensor) -> Any:
        if output.shape[-1] < 2:
            raise ValueError("a categorical likelihood needs two outputs or more; try 'bernoulli'")
        return dist.Categorical(logits=output)


class Bernoulli(Likelihood):
    """Yes or no in each target column. The network gives a logit for each."""

    kind = "binary"

    def forward(self, output: Tensor) -> Any:
        return dist.Bernoulli(logits=output)


class Poisson(Likelihood):
    """Counts with rate exp(f). Under `fit`, f is relative to the log of the mean count."""

    kind = "count"
    # Far beyond any real count, and still possible to sample.
    MAX_LOG_RATE = 40.0

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("offset", torch.zeros(1))

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        self.offset = y.mean(0).clamp_min(0.5 / len(y)).log()

    def forward(self, output: Tensor) -> Any:
        log_rate = (output + self.offset).clamp(-self.MAX_LOG_RATE, self.MAX_LOG_RATE)
        return dist.Poisson(log_rate.exp())


LIKELIHOODS: dict[str, type[Likelihood]] = {
    "gaussian": Gaussian,
    "heteroscedastic": Heteroscedastic,
    "student-t": StudentT,
    "heteroscedastic-t": HeteroscedasticT,
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "poisson": Poisson,
}


def scale_noise(likelihood: Likelihood, factor: float) -> None:
    if factor != 1:
        likelihood.get_parameter("log_noise").data += math.log(factor)


def as_likelihood(likelihood: str | Likelihood) -> Likelihood:
    if isinstance(likelihood, Likelihood):
        return likelihood
    if isinstance(likelihood, type):
        raise TypeError(f"likelihood must be a name or an instance, as in {likelihood.__name__}()")
    check_choice("likelihood", likelihood, LIKELIHOODS)
    return LIKELIHOODS[likelihood]()
