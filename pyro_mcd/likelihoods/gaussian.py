"""Gaussian noise of one level."""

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
        tau: the precision in the targets' own units, or None to learn it.
        outputs: how many noise levels a bare `BNN` learns. `fit` learns one for each column.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> likelihood = mcd.Gaussian(tau=4.0)
        >>> likelihood(torch.zeros(1, 1)).stddev
        tensor([[0.5000]])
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

    def noise_precision(self, columns: int) -> Tensor:
        if self.fixed_tau is not None:
            return torch.tensor([self.fixed_tau], dtype=torch.float64)
        output = self.log_noise.new_zeros(columns, dtype=torch.float64)
        return self(output).scale.detach().cpu() ** -2

    def saved_arguments(self) -> Plain:
        return {"tau": self.fixed_tau}
