"""The predictive mixture for a distribution that has a density and a sampler, and little else."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd.predictive.mixture import Mixture

# For quantiles and the CDF, over all draws; and for a draw's moments, where they have no formula.
SAMPLES, SAMPLES_FOR_MOMENTS = 10_000, 200


class SampledMixture(Mixture):
    """`each` has one draw's distribution of `rows` × `width` targets. Densities are exact."""

    def __init__(
        self, each: Sequence[Any], rows: int, width: int, seed: int, device: torch.device
    ) -> None:
        super().__init__(each)
        self._shape, self._seed, self._device = (rows, width), spawn_seed(seed, 2), device
        whole = math.prod(each[0].shape()) == rows * width
        self._own_shape = each[0].shape() if whole else torch.Size((rows, width))
        batch = self._own_shape[: len(self._own_shape) - len(each[0].event_shape)]
        self._parts = each if whole else [part.expand(batch) for part in each]

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, float]:
        """Each draw's mean and variance, and the share of the latter that is error in the mean."""
        try:
            pairs, error = [(part.mean, part.variance) for part in self._parts], 0.0
        except NotImplementedError:
            with seeded(self._seed, self._device):
                samples = (part.sample((SAMPLES_FOR_MOMENTS,)) for part in self._parts)
                pairs, error = [(s.mean(0), s.var(0)) for s in samples], 1 / SAMPLES_FOR_MOMENTS
        means, variances = (self._joined(values) for values in zip(*pairs, strict=True))
        return means, variances, error

    def _joined(self, values: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(values)).reshape(-1, *self._shape).cpu().double()

    def means(self) -> Tensor:
        return self._moments[0]

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        means, variances, error = self._moments
        between, within = means.var(0, correction=0), variances.mean(0)
        return means.mean(0), (between - error * within).clamp_min(0) if error else between, within

    def log_likelihoods(self, y: Tensor) -> Tensor:
        with seeded(self._seed, self._device):
            like = self._parts[0].sample()
        value, terms = y.reshape(self._own_shape).to(like), []
        for part in self._parts:
            term = part.log_prob(value).masked_fill(~part.support.check(value), -math.inf)
            terms.append(term.reshape(len(y), -1).sum(1))
        return torch.stack(terms).cpu().double()

    def sample(self) -> Tensor:
        seed = int(torch.randint(2**31, ()))  # The caller has seeded the CPU alone.
        with seeded(seed, self._device):
            return self._joined([part.sample() for part in self._parts])

    def _samples(self) -> Tensor:
        count = math.ceil(SAMPLES / len(self._parts))
        with seeded(self._seed, self._device):
            samples = torch.cat([part.sample((count,)) for part in self._parts])
        return samples.reshape(-1, *self._shape).cpu()

    def cdf(self, y: Tensor) -> Tensor:
        samples = self._samples()
        return (samples <= y).sum(0).double() / len(samples)

    def quantile(self, level: float) -> Tensor:
        samples = self._samples()
        return samples.kthvalue(math.ceil(level * len(samples)), 0).values.double()
