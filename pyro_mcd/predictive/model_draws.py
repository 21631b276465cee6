"""Posterior draws of a hand-written model, which is run once for each."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as families

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.models.batch import Batch, blocks, count_examples
from pyro_mcd.models.hand_written.checks import elementwise
from pyro_mcd.models.hand_written.model import HandWritten, NoPriorDrawsError
from pyro_mcd.predictive.dense_draws import DenseDraws
from pyro_mcd.predictive.draws import (
    OUTPUT_BUDGET,
    Draws,
    Member,
    NonFiniteOutputError,
    SiteDraws,
    shares,
)
from pyro_mcd.predictive.mixture import Mixture
from pyro_mcd.predictive.sampled import SampledMixture

# The families whose mixtures are exact, and their parameters.
_EXACT: dict[type, Any] = {
    families.Normal: (dist.Normal, "loc", "scale"),
    families.StudentT: (dist.StudentT, "df", "loc", "scale"),
    families.Poisson: (dist.Poisson, "rate"),
    families.Bernoulli: (dist.Bernoulli, "logits"),
    families.Categorical: (dist.Categorical, "logits"),
}


def draws_of(
    members: Sequence[Member],
    count: int,
    seed: int,
    prior: bool = False,
    curvatures: Sequence[Curvature] = (),
) -> Any:
    if isinstance(members[0].model, HandWritten):
        return ModelDraws(members, count, seed, prior)
    if members[0].network.layout is not None:
        return DenseDraws(members, count, seed, prior)
    return Draws(members, count, seed, prior, curvatures)


class ModelDraws:
    """As `Draws`, for a model of which only the observed site's distribution is known."""

    def __init__(self, members: Sequence[Member], count: int, seed: int, prior: bool) -> None:
        self.count, self._seed, self._prior = count, seed, prior
        self._sources: list[tuple[Any, SiteDraws]] = [
            (share[0].model, SiteDraws(*share, prior)) for share in shares(members, count, seed)
        ]

    def running(self, rows: int) -> AbstractContextManager[None]:
        return pyro.validation_enabled(False)

    def mixtures(self, chunks: Iterable[Batch], width: int) -> Iterator[tuple[slice, Mixture]]:
        done, size = 0, max(1, OUTPUT_BUDGET // (self.count * width))
        for x in (block for chunk in chunks for block in blocks(chunk, size)):
            rows = count_examples(x)
            yield slice(done, done := done + rows), self._mixture(x, rows, width)

    def _mixture(self, x: Batch, rows: int, width: int) -> Mixture:
        with torch.no_grad(), seeded(self._seed, self._sources[0][0].device):
            try:
                each = [elementwise(observation) for observation in self._observations(x)]
            except RuntimeError as error:  # Torch refuses to sample from a negative or NaN scale.
                if self._prior:
                    raise NoPriorDrawsError(
                        f"the model fails on its prior's draws: {error}"
                    ) from error
                raise
        form = next((form for kind, form in _EXACT.items() if isinstance(each[0], kind)), None)
        if form is not None:
            family, *names = form
            stacked = {
                n: torch.stack([_shaped(getattr(d, n), rows, width) for d in each]) for n in names
            }
            if not self._prior and any(values.isnan().any() for values in stacked.values()):
                raise NonFiniteOutputError("the model's distribution is NaN for some rows")
            if "df" not in stacked or stacked["df"].min() > 2:  # Or it has no variance.
                return Mixture([family(**stacked)])
        return SampledMixture(each, rows, width, self._seed, self._sources[0][0].device)

    def _observations(self, x: Batch) -> Iterator[Any]:
        for model, draws in self._sources:
            for group in draws.groups():
                for values in zip(*group, strict=True):
                    yield model.observation(dict(zip(draws.names, values, strict=True)), x)


def _shaped(values: Tensor, rows: int, width: int) -> Tensor:
    """A parameter may be the same for every row, and then have no axis for them."""
    values = values.reshape(-1, width) if values.numel() == rows * width else values
    return values.expand(rows, width).cpu().double()
