"""A likelihood's Fisher information Λ about the network's outputs, as a square root."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, NegativeBinomial, Normal, Poisson, StudentT

from pyro_mcd.likelihoods.densities import (
    REAL_FAMILIES,
    LeanLogNormal,
    NormalMixture,
    on_additive_scale,
)

SCORE_SAMPLES = 2000
# A real target is missed if it lies this many standard deviations from its mean.
MISSED = 4.0

Root = Callable[[Tensor], Tensor]
Observe = Callable[[Tensor], Any]


class Fisher:
    """For outputs of shape (rows, ..., width), a matrix R for each row, with Λ = R Rᵀ.

    It is the information in the distribution's mean, logits or rate. A noise level that the network
    gives is taken as known. Other distributions use all the outputs, and their scores are sampled.
    Each element of the target counts `weight` times. Any of the `targets` that is missed counts as
    if its error were its noise, because a row that the network does not fit cannot pin it down.

    Attributes:
        directions: how many columns R has.
        informed: which outputs it concerns.
    """

    @torch.enable_grad()
    def __init__(
        self,
        likelihood: Observe,
        output: Tensor,
        weight: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> None:
        # Each position of a dense output is a row of its own here.
        self._shape, output = output.shape, output.flatten(0, -2)
        self._output = output.detach().double().requires_grad_()
        known = torch.ones(len(output), 1) if weight is None else weight.reshape(len(output), -1)
        known, observation = known.to(self._output).sqrt(), likelihood(self._output)
        if targets is not None and isinstance(observation, REAL_FAMILIES):
            errors = _deviations(observation, targets.reshape(len(output), -1).to(known))
            known = known / errors.where(errors > MISSED, 1)
        if closed_form := _closed_form(observation):
            self._parameter, root = closed_form
            self._root: Root = lambda vectors: root(vectors) * known
        else:
            self._parameter, self._root = self._output, self._sampled(likelihood, known)
        self.directions = self._parameter.numel() // self._shape[0]
        probe = torch.randn(self._parameter.shape, dtype=torch.float64)
        self.informed = self._pulled_back(probe.to(output.device)).ne(0).any(0)

    def root_times(self, vectors: Tensor) -> Tensor:
        """R v for each row, given `vectors` of shape (rows, directions)."""
        vectors = vectors.to(self._output).reshape(self._parameter.shape)
        return self._pulled_back(self._root(vectors).detach()).reshape(self._shape)

    def _pulled_back(self, vectors: Tensor) -> Tensor:
        with torch.enable_grad():
            total = (self._parameter * vectors).sum()
        return torch.autograd.grad(total, self._output, retain_graph=True)[0]

    def _sampled(self, likelihood: Observe, known: Tensor) -> Root:
        roots, size = [], max(1, 500 // self._output.shape[-1])
        for block, mask in zip(self._output.detach().split(size), known.split(size), strict=True):
            outputs = block.expand(SCORE_SAMPLES, *block.shape).clone().requires_grad_()
            observation = likelihood(outputs)
            terms = observation.log_prob(observation.sample()).reshape(*outputs.shape[:2], -1)
            (scores,) = torch.autograd.grad((terms * mask).sum(), outputs)
            values, vectors = torch.linalg.eigh(torch.einsum("sri,srj->rij", scores, scores))
            roots.append(vectors * (values.clamp_min(0) / SCORE_SAMPLES).sqrt().unsqueeze(-2))
        root = torch.cat(roots)
        return lambda vectors: torch.einsum("rij,rj->ri", root, vectors)


@torch.no_grad()
def _deviations(observation: Any, y: Tensor) -> Tensor:
    """How many standard deviations each target lies from its mean."""
    observation, y = on_additive_scale(observation, y)
    return (y - observation.mean).abs() / observation.variance.sqrt()


def _closed_form(observation: Any) -> tuple[Tensor, Root] | None:
    """The parameter that the outputs inform, and the root of its own information."""
    if isinstance(observation, Categorical):
        probs = observation.probs.detach()

        def root(vectors: Tensor) -> Tensor:
            weighted = probs.sqrt() * vectors
            return weighted - probs * weighted.sum(-1, keepdim=True)

        return observation.logits, root
    if isinstance(observation, Normal | LeanLogNormal):
        parameter, information = observation.loc, observation.scale**-2
    elif isinstance(observation, StudentT):
        df = observation.df
        parameter, information = observation.loc, (df + 1) / (df + 3) / observation.scale**2
    elif isinstance(observation, NormalMixture):
        # That of a Gaussian with the components' mean variance, for a shift of them all.
        parameter, information = observation.loc, 1 / observation.average(observation.scale**2)
    elif isinstance(observation, NegativeBinomial):
        parameter, information = observation.logits, observation.total_count * observation.probs
    elif isinstance(observation, Bernoulli):
        parameter, information = observation.logits, observation.variance
    elif isinstance(observation, Poisson):
        parameter, information = observation.rate, 1 / observation.rate
    else:
        return None
    return parameter, information.detach().sqrt().mul
