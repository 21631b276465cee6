"""The sites that a curvature covers, and what its δ does to each."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from pyro_mcd.models.base import Model, Values

# "added": the guide's draw stays, and J δ is added to the outputs.
# "linear": centre + δ replaces the guide's draw, and reaches the outputs through J.
# "direct": centre + δ replaces the guide's draw, and goes through the model itself.
Use = Literal["added", "linear", "direct"]


class CoveredSites:
    """`centre` has every site's unconstrained mean. δ runs over the sites in `uses`, in order.

    Without `uses`, all the sites are "added".
    """

    def __init__(
        self, model: Model, centre: Sequence[Tensor], uses: Mapping[str, Use] | None = None
    ) -> None:
        self.model, self.transforms = model, model.transforms()
        self.centre = {name: each.detach() for name, each in zip(model.sites, centre, strict=True)}
        self.uses: Mapping[str, Use] = uses or dict.fromkeys(model.sites, "added")

    @property
    def weights(self) -> list[Tensor]:
        """The centre of the covered sites."""
        return [self.centre[name] for name in self.uses]

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in self.weights)

    def values(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """One value of every site, given unconstrained `weights` for the covered ones."""
        merged = self.centre | dict(zip(self.uses, weights, strict=True))
        return [self._constrained(name, value) for name, value in merged.items()]

    def split(self, flat: Tensor) -> list[Tensor]:
        """From (..., size) to each covered site's own shape."""
        pieces = flat.split([weight.numel() for weight in self.weights], -1)
        pairs = zip(pieces, self.weights, strict=True)
        return [piece.reshape((*flat.shape[:-1], *weight.shape)) for piece, weight in pairs]

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Every site's unconstrained value, with the covered ones taken from `flat`."""
        return self.centre | dict(zip(self.uses, self.split(flat), strict=True))

    def names_where(self, chosen: Tensor) -> list[str]:
        return [n for n, part in zip(self.uses, self.split(chosen), strict=True) if part.any()]

    def tangents(self, directions: Tensor) -> list[Tensor]:
        """The part of each δ that goes through J."""
        pairs = zip(self.split(directions), self.uses.values(), strict=True)
        return [torch.zeros_like(part) if use == "direct" else part for part, use in pairs]

    def moved(self, values: Values, directions: Tensor) -> list[Tensor]:
        """The guide's draws, with centre + δ at the sites whose spread the curvature gives."""
        drawn = dict(zip(self.centre, values, strict=True))
        for (name, use), part in zip(self.uses.items(), self.split(directions), strict=True):
            if use != "added":
                drawn[name] = self._constrained(name, self.centre[name] + part.to(drawn[name]))
        return list(drawn.values())

    def held(self, values: Values) -> list[Tensor]:
        """Those draws as the model is run with them, before J δ is added."""
        return [
            self._constrained(name, self.centre[name]).expand_as(value)
            if self.uses.get(name) == "linear"
            else value
            for name, value in zip(self.centre, values, strict=True)
        ]

    def with_offsets(self, values: Values, directions: Tensor) -> Tensor:
        """`directions`, in which each linear site has the distance of its value from the centre."""
        drawn, parts = dict(zip(self.centre, values, strict=True)), []
        for (name, use), part in zip(self.uses.items(), self.split(directions), strict=True):
            if use == "linear":
                transform = self.transforms[name]
                free = drawn[name] if transform is None else transform.inv(drawn[name])
                part = (free - self.centre[name]).to(part)
            parts.append(part.reshape(len(directions), -1))
        return torch.cat(parts, 1)

    def _constrained(self, name: str, value: Tensor) -> Tensor:
        return value if (transform := self.transforms[name]) is None else transform(value)
