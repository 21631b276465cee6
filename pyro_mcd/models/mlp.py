"""The network that is built when the user brings none."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class MLP(nn.Sequential):
    """Linear layers of the given widths, inputs first and outputs last, with ReLUs between."""

    def __init__(self, widths: Sequence[int]) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        super().__init__(*layers[:-1])
        self.widths = tuple(widths)

    @staticmethod
    def run_each(stacked: Sequence[Tensor], x: Tensor) -> Tensor:
        """Outputs (draws, rows, width) for weights and biases with a leading axis of draws.

        This is `vmap` of the forward pass with half the memory traffic, which bounds prediction.
        """
        weight, bias, *later = stacked
        units = torch.addmm(bias.reshape(-1, 1), weight.flatten(0, 1), x.mT)
        units = units.view(*bias.shape, len(x))
        for weight, bias in zip(later[::2], later[1::2], strict=True):
            units = torch.baddbmm(bias.unsqueeze(-1), weight, units.relu_())
        return units.mT

    def __getitem__(self, index: int | slice) -> nn.Module:  # type: ignore[override]
        layers = list(self)
        return nn.Sequential(*layers[index]) if isinstance(index, slice) else layers[index]
