"""The network that is built when the user brings none."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class Erf(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.erf()


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "erf": Erf,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}


class InputGate(nn.Module):
    """Multiplies each input by a weight of its own.

    Under a Gaussian prior on these and the next layer's weights, an input costs in proportion to
    the norm of its row, not its square, and so irrelevant inputs are switched off.
    """

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(inputs))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain


class MLP(nn.Sequential):
    """Linear layers of the given widths, inputs first and outputs last."""

    def __init__(self, widths: Sequence[int], activation: str = "relu", gate: bool = False) -> None:
        layers: list[nn.Module] = [InputGate(widths[0])] if gate else []
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), ACTIVATIONS[activation]()]
        super().__init__(*layers[:-1])
        self.widths, self.activation, self.gate = tuple(widths), activation, gate

    def run_each(self, stacked: Sequence[Tensor], x: Tensor) -> Tensor:
        """Outputs (draws, rows, width), given every parameter with a leading axis of draws.

        This is `vmap` of the forward pass with half the memory traffic, which bounds prediction.
        """
        weight, bias, *later = stacked[self.gate :]
        if self.gate:
            weight = weight * stacked[0].unsqueeze(1)
        units = torch.addmm(bias.reshape(-1, 1), weight.flatten(0, 1), x.mT)
        units = units.view(*bias.shape, len(x))
        for weight, bias in zip(later[::2], later[1::2], strict=True):
            units = torch.baddbmm(bias.unsqueeze(-1), weight, _IN_PLACE[self.activation](units))
        return units.mT

    def __getitem__(self, index: int | slice) -> nn.Module:
        layers = list(self)
        return nn.Sequential(*layers[index]) if isinstance(index, slice) else layers[index]


_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "erf": torch.erf_,
    "relu": torch.relu_,
    "silu": lambda units: nn.functional.silu(units, inplace=True),
    "tanh": torch.tanh_,
}
