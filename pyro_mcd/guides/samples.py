"""A guide that holds a sampler's draws."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_mcd._utils.plain import Plain, Tensors, prefixed, within
from pyro_mcd.guides.fitted import FittedGuide, Sampler


class SampleGuide(FittedGuide):
    """Gives each site its value in one stored draw, picked at random.

    `values` has the shape (chains, samples, numbers): a draw's sites, flattened and joined in the
    order of `shapes`. Those whose names begin with "likelihood." are the likelihood's parameters.
    """

    values: Tensor

    def __init__(self, values: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.register_buffer("values", values)
        self.shapes = dict(shapes)

    @classmethod
    def of(cls, draws: Mapping[str, Tensor]) -> Self:
        """From each site's values, of shape (chains, samples, ...)."""
        flat = [values.reshape(*values.shape[:2], -1) for values in draws.values()]
        return cls(torch.cat(flat, -1), {name: tuple(v.shape[2:]) for name, v in draws.items()})

    def at(self, places: Tensor) -> dict[str, Tensor]:
        """The draws at these places, counted chain by chain."""
        return unflatten(self.values.flatten(0, 1)[places], self.shapes)

    def spread(self, count: int, seed: int) -> Tensor:
        """The places of `count` draws, in order and evenly apart. Too many will repeat."""
        start = torch.rand((), generator=torch.Generator().manual_seed(seed)).item()
        total = self.values.shape[:2].numel()
        return (torch.arange(count) * total + int(start * total)) // count

    def sampler(self, sites: Sequence[str], count: int, seed: int) -> Sampler:
        drawn = self.at(self.spread(count, seed))
        return lambda draws: [drawn[site][draws.start : draws.stop] for site in sites]

    def likelihood_draws(self, count: int, seed: int) -> Tensors:
        return prefixed(within(self.at(self.spread(count, seed)), "likelihood."), "likelihood.")

    def mean_weights(self, sites: Sequence[str]) -> list[Tensor]:
        if len(self.values) > 1:
            raise ValueError(
                "a sampler's chains have their units in different orders, so no mean network"
            )
        means = unflatten(self.values[0].mean(0), self.shapes)
        return [means[site] for site in sites]

    def saved_form(self) -> tuple[Plain, Tensors]:
        return {"kind": "samples", "shapes": self.shapes}, {"values": self.values}

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        draw = self.at(torch.randint(self.values.shape[:2].numel(), ()))
        return {
            name: pyro.sample(name, dist.Delta(value, event_dim=value.dim()))
            for name, value in draw.items()
            if not name.startswith("likelihood.")
        }


def unflatten(flat: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    pieces = flat.split_with_sizes([torch.Size(shape).numel() for shape in shapes.values()], -1)
    pairs = zip(shapes.items(), pieces, strict=True)
    return {name: piece.reshape((*flat.shape[:-1], *shape)) for (name, shape), piece in pairs}
