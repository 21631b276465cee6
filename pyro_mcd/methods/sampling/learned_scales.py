"""A sampler's prior under `lengthscale="learned"`, in which each matrix has an unknown scale."""

import torch
from torch import Tensor

from pyro_mcd.data.problem import Problem
from pyro_mcd.guides.samples import SampleGuide, unflatten
from pyro_mcd.methods.sampling.potentials import NetworkPotential, Potential, potential_class
from pyro_mcd.models.base import Model
from pyro_mcd.settings.settings import Settings


class LearnedScales(NetworkPotential):
    """A matrix's weights are N(0, v), and v ~ InverseGamma(1, 2 / its inputs) is integrated out.

    Noisy or few rows then get a smooth function, and exact ones as sharp a one as they need.
    Biases and gains are N(0, 1).
    """

    def __init__(self, model: Model, problem: Problem, precise: bool = False) -> None:
        super().__init__(model, problem, precise)
        self._running.get_buffer("fixed_prior_scales").fill_(1)
        self._matrices = [site for site in model.sites if len(self._shapes[site]) > 1]

    def energy(self, flat: Tensor, x: object, y: Tensor) -> Tensor:
        energy, values = super().energy(flat, x, y), unflatten(flat, self._shapes)
        for weights in map(values.__getitem__, self._matrices):
            standard = (weights * weights).sum() / 2  # What the model's own prior has added.
            shape, rate = 1 + weights.numel() / 2, 2 / weights[0].numel() + standard
            energy = energy - standard + shape * rate.log()
        return energy

    def finished_model(self, guide: SampleGuide) -> Model:
        """Its own prior, which `predict_prior` draws from, gets the scales that were found."""
        values = unflatten(guide.values, guide.shapes)
        for site, scale in zip(self.model.sites, self.model.fixed_prior_scales, strict=True):
            if site in self._matrices:
                scale.copy_(torch.square(values[site]).mean().sqrt())
        return super().finished_model(guide)


def potential_for(settings: Settings, problem: Problem) -> type[Potential]:
    return LearnedScales if settings.lengthscale == "learned" else potential_class(problem)
