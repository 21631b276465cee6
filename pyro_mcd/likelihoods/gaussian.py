"""Gaussian noise of one level."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_mcd._utils.checks import check_positive
from pyro_mcd._utils.plain import Plain
from pyro_mcd.likelihoods.location_scale import LocationScale


class Gaussian(LocationScale):
    """Gaussian noise of one level, which you can fix or leave to be learned.

    .. math:: y \\sim \\mathcal{N}(f(x), 1 / \\tau)

    Here :math:`f` is the network and :math:`\\tau` is the precision of the noise.

    Args:
        tau: the precision in the targets' own units, or one for each column. None learns it.
        outputs: how many noise levels a bare `BNN` learns. `fit` learns one for each column.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> likelihood = mcd.Gaussian(tau=4.0)
        >>> likelihood(torch.zeros(1, 1)).stddev
        tensor([[0.5000]])
    """

    def __init__(self, tau: float | Sequence[float] | None = None, *, outputs: int = 1) -> None:
        super().__init__(outputs)
        self.fixed_tau: Any = None
        if tau is not None:
            checked = [check_positive("tau", value) for value in np.ravel(tau).tolist()]
            self.fixed_tau = checked[0] if len(checked) == 1 else checked
            del self.log_noise
            self.register_buffer("fixed_noise", self.noise_precision(1).squeeze() ** -0.5)

    def extra_repr(self) -> str:
        if isinstance(self.fixed_tau, list):
            return f"tau={self.fixed_tau}"
        return "" if self.fixed_tau is None else f"tau={self.fixed_tau:g}"

    def check_targets(self, y: Tensor) -> None:
        if isinstance(self.fixed_tau, list) and len(self.fixed_tau) != y.shape[-1]:
            raise ValueError(
                f"tau has {len(self.fixed_tau)} values, but y has {y.shape[-1]} column(s)"
            )

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        super().adapt(y, unit)
        if self.fixed_tau is not None:
            self.fixed_noise = self.noise_precision(1) ** -0.5 / unit

    def location_and_scale(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if self.fixed_tau is None:
            return output, self.noise()
        return output, self.fixed_noise.to(output.dtype)

    def noise_precision(self, columns: int) -> Tensor:
        if self.fixed_tau is not None:
            return torch.tensor(self.fixed_tau, dtype=torch.float64).reshape(-1)
        output = self.log_noise.new_zeros(columns, dtype=torch.float64)
        return self(output).scale.detach().cpu() ** -2

    def saved_arguments(self) -> Plain:
        return {"tau": self.fixed_tau}
