"""Noise with outliers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pyro_mcd._utils.checks import check_positive
from pyro_mcd._utils.plain import Plain
from pyro_mcd.likelihoods.densities import LeanStudentT
from pyro_mcd.likelihoods.location_scale import LocationScale

HEAVY_TAIL_DF = 5.0


class StudentT(LocationScale):
    """Noise with heavy tails, which leaves the fit almost unmoved by outliers.

    .. math:: y = f(x) + s \\, t, \\qquad t \\sim \\mathrm{Student}(\\nu)

    Here :math:`f` is the network, :math:`s` is a learned scale, and :math:`\\nu` is `df`.

    Args:
        df: the degrees of freedom, or None to learn them. They must exceed 2, so that predictions
            have a variance. Fewer give heavier tails.
        outputs: how many noise levels a bare `BNN` learns. `fit` learns one for each column.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> mcd.StudentT(df=3.0)(torch.zeros(1, 1)).df
        tensor([[3.]])
    """

    tolerates_outliers = True
    logarithms = "log_noise", "log_excess_df"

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

    def saved_arguments(self) -> Plain:
        return {"df": self.fixed_df}
