"""Σ = (G + λI)⁻¹, as a square root that turns noise into draws."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from pyro_mcd._utils.devices import generator_for
from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd.curvature.gauss_newton import Spectrum
from pyro_mcd.curvature.link import Link
from pyro_mcd.curvature.precision import solve_precision
from pyro_mcd.curvature.sites import Use

# A large factor keeps float32, and only directions whose variance the rows cut by this share.
LARGE_FACTOR, NEGLIGIBLE = 2**20, 0.005


@dataclass(frozen=True, eq=False)
class Curvature:
    """One member's covariance. A draw is δ = scale ⊙ (z − basisᵀ (shrinkage ⊙ basis z)).

    Attributes:
        structure: "full", "low-rank" or "diagonal".
        prior_precision: λ, or None if it is each site's own l².
        effective_parameters: γ, the number of directions that the training rows determine.
        outputs: which of the network's outputs it moves.
        sites: the sites that it covers, and how it uses each. If it is empty, it is added to all.
        links: its `Link`, if it has one, by the factor on δ that each was fitted for.
    """

    structure: str
    prior_precision: float | None
    effective_parameters: float
    scale: Tensor = field(repr=False)
    basis: Tensor = field(repr=False)
    shrinkage: Tensor = field(repr=False)
    outputs: Tensor = field(repr=False)
    sites: dict[str, Use] = field(default_factory=dict, repr=False)
    links: dict[float, Link] = field(default_factory=dict, repr=False)
    _latest: dict[tuple[int, int], Tensor] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, spectrum: Spectrum, prior: float | None, noise_scale: float = 1.0) -> Self:
        """`prior` is λ in the spectrum's units. `noise_scale` multiplies the noise that G had."""
        values, units = spectrum.values / noise_scale**2, spectrum.units
        prior, ridge, effective = solve_precision(spectrum, values, prior)
        left = ridge / (values + ridge)
        is_large = len(values) * len(units) > LARGE_FACTOR
        chosen = 1 - left > (NEGLIGIBLE if is_large else 1e-9)
        scale, shrinkage = units / prior**0.5, 1 - left[chosen].sqrt()
        if spectrum.vectors is None:
            scale, shrinkage = scale * left.sqrt(), shrinkage[:0]
        tensors = scale, spectrum.eigenvectors(chosen), shrinkage
        uniform = spectrum.common_unit and prior / spectrum.common_unit**2
        dtype = torch.float32 if is_large else torch.float64
        scale, basis, shrinkage = (tensor.to(dtype) for tensor in tensors)
        return cls(
            spectrum.structure, uniform, effective, scale, basis, shrinkage, spectrum.outputs
        )

    @classmethod
    def of_precision(cls, precision: Tensor, effective: float, outputs: Tensor) -> Self:
        """From the whole of Σ⁻¹. Its diagonal is taken out first, so units cost no digits."""
        scale = precision.diagonal().rsqrt()
        values, vectors = torch.linalg.eigh(precision * scale * scale[:, None])
        basis = vectors.T.contiguous()
        return cls("full", None, effective, scale, basis, 1 - values.rsqrt(), outputs)

    @property
    def replaces_draws(self) -> bool:
        """Whether some sites take their spread from it, and not from the guide."""
        return any(use != "added" for use in self.sites.values())

    @property
    def link(self) -> Link | None:
        return self.links.get(1.0)

    def root_times(self, noise: Tensor) -> Tensor:
        """δ for each row of standard normal `noise`, which is overwritten."""
        shrunk = (noise @ self.basis.T) * self.shrinkage
        return noise.addmm_(shrunk, self.basis, alpha=-1).mul_(self.scale)

    def scaled(self, factor: float) -> Self:
        links = {1.0: self.links[factor]} if factor in self.links else {}
        return replace(self, scale=factor * self.scale, links=links)

    def widened(self, factor: float) -> Self:
        """By a factor that no link was fitted for, which suits real targets only."""
        links = {scale: link.widened(factor) for scale, link in self.links.items()}
        return replace(self, scale=factor * self.scale, links=links)

    def draw(self, draws: range, seed: int, *, alone: bool) -> Tensor:
        """δ for each of `draws`, as rows.

        If they are `alone`, with no other range beside them, they are kept for the next prediction;
        and if they also outnumber the weights, their covariance is exactly Σ.
        """
        if alone and (len(draws), seed) in self._latest:
            return self._latest[len(draws), seed]
        shape, device = (len(draws), len(self.scale)), self.scale.device
        generator = generator_for(shape[1], device, spawn_seed(seed, draws.start, 1))
        # Each precision has its own stream, and torch's default must not choose between them.
        noise = torch.randn(
            shape, generator=generator, dtype=torch.float32, device=generator.device
        )
        noise = noise.to(self.scale)
        if alone and len(draws) >= len(self.scale):
            rotation, triangle = torch.linalg.qr(noise)
            noise = rotation * triangle.diagonal().sign() * len(draws) ** 0.5
        noise = self.root_times(noise)
        if alone:
            self._latest.clear()
            self._latest[len(draws), seed] = noise
        return noise
