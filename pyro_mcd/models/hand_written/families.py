"""A hand-written model's observed distribution as outputs, and back."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as families

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.likelihoods.base import Kind
from pyro_mcd.likelihoods.densities import LeanLogNormal
from pyro_mcd.models.hand_written.precision import precise_log_prob

# For a draw's moments, where they have no formula.
SAMPLES_FOR_MOMENTS = 200


def _log(values: Tensor) -> Tensor:
    return values.where(values != 0, torch.finfo(values.dtype).tiny).log()


class OutputForm(NamedTuple):
    """`read` gives a distribution's unconstrained parameters, its location first.

    `information` gives Fisher's about that location, where `curvature.fisher` has no formula.
    """

    read: Callable[[Any], Sequence[Tensor]]
    make: Callable[..., Any]
    information: Callable[[Any], Tensor] | None = None

    def outputs(self, distribution: Any, rows: int, columns: int) -> Tensor:
        """The parameters one after another, as a network gives its means and then its scales."""
        parameters = self.read(distribution)
        if isinstance(distribution, families.Categorical):
            columns = parameters[0].shape[-1]
        return torch.cat([by_row(each, rows, columns) for each in parameters], -1)


_FAMILIES: dict[type, OutputForm] = {
    families.Normal: OutputForm(
        lambda d: [d.loc, _log(d.scale)], lambda loc, scale: dist.Normal(loc, scale.exp())
    ),
    families.StudentT: OutputForm(
        lambda d: [d.loc, _log(d.scale), _log(d.df)],
        lambda loc, scale, df: dist.StudentT(df.exp(), loc, scale.exp()),
    ),
    families.Poisson: OutputForm(lambda d: [_log(d.rate)], lambda rate: dist.Poisson(rate.exp())),
    families.Bernoulli: OutputForm(
        lambda d: [d.logits], lambda logits: dist.Bernoulli(logits=logits)
    ),
    families.Categorical: OutputForm(
        lambda d: [d.logits], lambda logits: dist.Categorical(logits=logits)
    ),
}


# Without curvature, these stay as each draw's own distribution.
_FOR_CURVATURE: dict[type, OutputForm] = {
    families.Laplace: OutputForm(
        lambda d: [d.loc, _log(d.scale)],
        lambda loc, scale: dist.Laplace(loc, scale.exp()),
        lambda d: d.scale**-2,
    ),
    families.LogNormal: OutputForm(
        lambda d: [d.loc, _log(d.scale)], lambda loc, scale: LeanLogNormal(loc, scale.exp())
    ),
    families.Exponential: OutputForm(
        lambda d: [_log(d.rate)],
        lambda rate: dist.Exponential(rate.exp()),
        lambda d: torch.ones_like(d.rate),
    ),
    families.Gamma: OutputForm(
        lambda d: [_log(d.mean), _log(d.concentration)],
        lambda mean, shape: dist.Gamma(shape.exp(), (shape - mean).exp()),
        lambda d: d.concentration,
    ),
    families.NegativeBinomial: OutputForm(
        lambda d: [d.logits + _log(d.total_count), _log(d.total_count)],
        lambda mean, shape: dist.NegativeBinomial(shape.exp(), logits=mean - shape),
    ),
    families.Binomial: OutputForm(
        lambda d: [d.logits, d.total_count],
        lambda logits, trials: dist.Binomial(trials, logits=logits),
        lambda d: d.variance,
    ),
}
CURVED_FAMILIES = [family.__name__ for family in _FAMILIES | _FOR_CURVATURE]


def family_of(kind: type, for_curvature: bool = False) -> OutputForm | None:
    """None if its parameters are not known. A subclass with a density of its own is such a one."""
    for known, family in (_FAMILIES | _FOR_CURVATURE if for_curvature else _FAMILIES).items():
        if issubclass(kind, known) and kind.__module__.startswith(("pyro.", "torch.")):
            return family
    return None


def kind_of(distribution: Any) -> tuple[Kind, int]:
    """And the number of classes, if it has any."""
    if isinstance(distribution, families.Categorical):
        return "class", distribution.param_shape[-1]
    if distribution.support is families.constraints.boolean:
        return "binary", 2
    return "count" if distribution.support.is_discrete else "real", 0


def by_row(values: Tensor, rows: int, columns: int) -> Tensor:
    """A parameter may be the same for every row, and then have no axis for them."""
    whole = values.numel() == rows * columns
    return values.reshape(rows, columns) if whole else values.expand(rows, columns)


@dataclass(frozen=True, eq=False)
class Stacked:
    """Each draw's own distribution, as one of batch shape (draws, rows, columns).

    It serves a family whose parameters are not known, and is that family's outputs too. Densities
    are exact. Quantiles come from samples, unless it can be given `as_one`.
    """

    each: Sequence[Any]
    rows: int
    columns: int
    device: torch.device
    seed: int = 0

    @classmethod
    def of(cls, each: Sequence[Any], rows: int, columns: int, device: torch.device) -> Self:
        if math.prod(each[0].shape()) != rows * columns:
            batch = (rows, columns)[: 2 - len(each[0].event_shape)]
            each = [part.expand(batch) for part in each]
        return cls(each, rows, columns, device)

    @classmethod
    def joined(cls, parts: Sequence[Self], seed: int) -> Self:
        return replace(parts[0], each=[draw for part in parts for draw in part.each], seed=seed)

    def as_one(self) -> Any:
        """One distribution of its own family, in float64 on the CPU."""
        if (family := family_of(type(self.each[0]), for_curvature=True)) is None:
            raise NotImplementedError
        outputs = torch.stack([family.outputs(each, self.rows, self.columns) for each in self.each])
        return family.make(*outputs.cpu().double().split(self.columns, -1))

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size((len(self.each), self.rows, self.columns))

    @property
    def support(self) -> Any:
        support = copy.copy(self.each[0].support)
        for name, bound in vars(support).items():
            if isinstance(bound, Tensor):
                bounds = [getattr(each.support, name) for each in self.each]
                whole = [by_row(each, self.rows, self.columns) for each in bounds]
                setattr(support, name, self._stacked(whole))
        return support

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]

    @property
    def sampling_error(self) -> float:
        """The share of the variance that is error in the mean."""
        return self._moments[2]

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, float]:
        try:
            pairs, error = [(each.mean, each.variance) for each in self.each], 0.0
        except NotImplementedError:
            with seeded(self.seed, self.device):
                samples = (each.sample((SAMPLES_FOR_MOMENTS,)) for each in self.each)
                pairs, error = [(s.mean(0), s.var(0)) for s in samples], 1 / SAMPLES_FOR_MOMENTS
        means, variances = map(self._stacked, zip(*pairs, strict=True))
        return means, variances, error

    def log_prob(self, y: Tensor) -> Tensor:
        with seeded(self.seed, self.device):
            like = self.each[0].sample()
        value = y.reshape(like.shape).to(
            like.device, torch.float64 if like.is_floating_point() else like.dtype
        )
        terms = [
            precise_log_prob(e, value).masked_fill(~e.support.check(value), -math.inf)
            for e in self.each
        ]
        return torch.stack(terms).reshape(len(terms), self.rows, -1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if sample_shape:
            with seeded(self.seed, self.device):
                samples = torch.stack([each.sample(sample_shape) for each in self.each], 1)
            return samples.reshape(*sample_shape, *self.batch_shape).cpu()
        # The caller has seeded the CPU alone.
        with seeded(int(torch.randint(2**31, ())), self.device):
            return self._stacked([each.sample() for each in self.each])

    def _stacked(self, values: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(values)).reshape(self.batch_shape).cpu().double()
