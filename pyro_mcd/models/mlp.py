"""The network that is built when the user brings none."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


class MLP(nn.Sequential):
    """Linear layers of the given widths, inputs first and outputs last, with ReLUs between."""

    def __init__(self, widths: Sequence[int]) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        super().__init__(*layers[:-1])
        self.widths = tuple(widths)

    def __getitem__(self, index: int | slice) -> nn.Module:  # type: ignore[override]
        layers = list(self)
        return nn.Sequential(*layers[index]) if isinstance(index, slice) else layers[index]
