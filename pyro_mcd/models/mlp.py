"""The network that is built when the user brings none."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

# On a CPU, draws go through the layers in groups whose activations stay in the cache.
CACHED_NUMBERS, FEWEST_DRAWS = 2**18, 8
# A ramp runs between ∓RAMP. A bin narrower than this, in standardised units, holds only ties.
RAMP, NARROWEST_BIN = 0.25, 1e-6
QUANTILE_ROWS = 100_000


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


class Bins(nn.Module):
    """Adds to each input a ramp across each of its bins (Gorishniy et al., 2022).

    A network can then bend sharply along one input. The inputs themselves stay, so that distances
    beyond the last bin do too.
    """

    start: Tensor
    slope: Tensor

    def __init__(self, inputs: int, count: int) -> None:
        super().__init__()
        self.register_buffer("start", torch.zeros(inputs, count))
        self.register_buffer("slope", torch.zeros(inputs, count))

    def place(self, x: Tensor) -> None:
        """Half the edges at quantiles of these rows, and half evenly over their range.

        Quantiles alone would span a gap in the data with one bin, and so hide it.
        """
        ordered, count = x[:: 1 + len(x) // QUANTILE_ROWS].sort(0).values, self.start.shape[1]
        places = torch.linspace(0, len(ordered) - 1, count - count // 2 + 1, device=x.device)
        shares = torch.linspace(0, 1, count // 2 + 2).to(x)[1:-1, None]
        even = torch.lerp(ordered[:1], ordered[-1:], shares)
        edges = torch.cat([ordered[places.round().long()], even]).sort(0).values.T.contiguous()
        # An input with only two values has nowhere to bend.
        widths, bends = edges.diff(), (ordered.diff(dim=0) > 0).sum(0) > 1
        self.start = (edges[:, :-1] + widths / 2).contiguous()
        self.slope = torch.where((widths > NARROWEST_BIN) & bends[:, None], 2 * RAMP / widths, 0)

    def shares(self, x: Tensor) -> Tensor:
        """Of these rows, for each input and bin. A row on an edge is in neither of its bins."""
        return (self._ramps(x).abs() < 0.99 * RAMP).to(x.dtype).mean(0)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self._ramps(x).flatten(-2)], -1)

    def _ramps(self, x: Tensor) -> Tensor:
        return ((x.unsqueeze(-1) - self.start) * self.slope).clamp(-RAMP, RAMP)


class MLP(nn.Sequential):
    """Linear layers of the given widths, inputs first and outputs last."""

    def __init__(
        self,
        widths: Sequence[int],
        activation: str = "relu",
        gate: bool = False,
        bins: int = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        features = widths[0] * (1 + bins)
        layers: list[nn.Module] = [Bins(widths[0], bins)] if bins else []
        layers += [InputGate(features)] if gate else []
        for inputs, outputs in pairwise([features, *widths[1:]]):
            layers += [nn.Linear(inputs, outputs, dtype=dtype), ACTIVATIONS[activation]()]
        super().__init__(*layers[:-1])
        self.widths, self.activation, self.gate = tuple(widths), activation, gate
        self.bins = bins

    def run_each(self, stacked: Sequence[Tensor], x: Tensor) -> Tensor:
        """Outputs (draws, rows, width), given every parameter with a leading axis of draws.

        This is `vmap` of the forward pass with half the memory traffic, which bounds prediction.
        """
        x = self[0](x) if self.bins else x
        weight, bias, *later = stacked[self.gate :]
        if self.gate:
            weight = weight * stacked[0].unsqueeze(1)
        # As one more input, the bias needs no pass of its own over the widest result.
        weight, x = (
            torch.cat([weight, bias.unsqueeze(-1)], -1),
            pad(x, (0, 1), value=1).mT.contiguous(),
        )
        layers = [weight, *(part.unsqueeze(-1) if part.dim() == 2 else part for part in later)]
        return LAYER_RUNNER.get()(self.activation, x, layers).mT

    def __getitem__(self, index: int | slice) -> nn.Module:
        layers = list(self)
        return nn.Sequential(*layers[index]) if isinstance(index, slice) else layers[index]


def through_layers(activation: str, x: Tensor, layers: Sequence[Tensor]) -> Tensor:
    """From x (inputs, rows) to (draws, outputs, rows). Each layer but the first has a bias."""
    widest = max(part.shape[1] for part in layers)
    fitting = max(1, CACHED_NUMBERS // (widest * max(1, x.shape[1])))
    at_once, outputs = fitting if x.is_cpu else len(layers[0]), []
    for first, *rest in zip(*(part.split(at_once) for part in layers), strict=True):
        units = first.flatten(0, 1).mm(x).view(*first.shape[:2], -1)
        for weight, bias in zip(rest[::2], rest[1::2], strict=True):
            units = torch.baddbmm(bias, weight, _IN_PLACE[activation](units))
        outputs.append(units)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


# A long prediction puts a faster equivalent here.
LAYER_RUNNER = ContextVar("layer_runner", default=through_layers)
_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "erf": torch.erf_,
    "relu": torch.relu_,
    "silu": lambda units: nn.functional.silu(units, inplace=True),
    "tanh": torch.tanh_,
}
