"""Draws of a Gaussian process as functions."""

import torch
from torch import Tensor, nn

from pyro_mcd.methods.gp.kernel import FEATURES, augmented, covariance
from pyro_mcd.methods.gp.process import GaussianProcess, Process
from pyro_mcd.models.batch import standardised

# The prior's draws are networks of this width.
UNITS = 8192


class ProcessFunctions(nn.Module):
    x_centre: Tensor
    x_unit: Tensor
    x_compression: Tensor | None
    y_centre: Tensor
    y_unit: Tensor
    noise_std: Tensor

    def __init__(self, gp: GaussianProcess, count: int, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.columns = nn.ModuleList(_Column(each, count, generator) for each in gp.processes)
        for name, scaling in (("x", gp.x_scaling), ("y", gp.y_scaling)):
            self.register_buffer(f"{name}_centre", scaling.centre.clone())
            self.register_buffer(f"{name}_unit", scaling.unit.clone())
        self.register_buffer("x_compression", gp.x_scaling.compression)
        self.register_buffer("noise_std", gp.noise_std.clone())

    def forward(self, x: Tensor, noise: bool) -> list[Tensor]:
        x = standardised(x.to(self.x_centre), self.x_centre, self.x_unit, self.x_compression)
        means = self.y_centre + self.y_unit * torch.stack([each(x) for each in self.columns], -1)
        return [means, self.noise_std.expand_as(means)] if noise else [means]


class _Column(nn.Module):
    """Matheron's rule: g(x) + k(x, X) (K + σ² I)⁻¹ (y − g(X) − ε), for a draw g of the prior."""

    rows: Tensor
    hidden: Tensor
    last: Tensor
    bias: Tensor
    update: Tensor

    def __init__(self, process: Process, count: int, generator: torch.Generator) -> None:
        super().__init__()
        self.activation = process.activation
        self.lengthscale, self.bias_std, self.output_std, noise = process.hyperparameters

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float64)

        self.register_buffer("rows", augmented(process.x, self.lengthscale, self.bias_std))
        self.register_buffer("hidden", normal(self.rows.shape[1], UNITS))
        self.register_buffer("last", normal(count, UNITS) * self.output_std / UNITS**0.5)
        self.register_buffer("bias", normal(count, 1))
        residuals = process.y - self._prior(self.rows) - noise * normal(count, len(process.y))
        self.register_buffer("update", process.solve(residuals.T).T.contiguous())

    def _prior(self, u: Tensor) -> Tensor:
        return self.last @ FEATURES[self.activation](u @ self.hidden).T + self.bias

    def forward(self, x: Tensor) -> Tensor:
        u = augmented(x, self.lengthscale, self.bias_std)
        kernel = self.output_std**2 * covariance(self.rows, u, self.activation) + 1
        return self._prior(u) + self.update @ kernel
