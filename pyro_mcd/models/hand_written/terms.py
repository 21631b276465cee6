"""Reading a trace's observed sites and factors, with their masks and scales."""

from functools import partial
from typing import Any, NamedTuple, Self

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from torch import Tensor
from torch.distributions import Independent, constraints

from pyro_mcd._utils.rows import RowError
from pyro_mcd.guides.sites import Message, is_computed
from pyro_mcd.models.hand_written.families import kind_of
from pyro_mcd.models.hand_written.precision import precise_log_prob
from pyro_mcd.models.layout import is_observed


class Term(NamedTuple):
    """A site without the wrappers that join its elements into events, or mask them.

    `mask` and `scale` broadcast against the `distribution`'s batch shape.
    """

    distribution: Any
    value: Tensor
    mask: Tensor | None
    scale: Tensor
    site_shape: torch.Size

    @classmethod
    def of(cls, site: Message) -> Self:
        fn, value = site["fn"], site["value"]
        as_tensor = partial(torch.as_tensor, device=getattr(value, "device", None))
        mask = None if site["mask"] is None else as_tensor(site["mask"])
        scale = as_tensor(site["scale"])
        while isinstance(fn, Independent | MaskedDistribution | ExpandedDistribution):
            if isinstance(fn, MaskedDistribution):
                mask = as_tensor(fn._mask) if mask is None else mask & as_tensor(fn._mask)
            new_axes = (..., *[None] * (len(fn.event_shape) - len(fn.base_dist.event_shape)))
            fn, mask, scale = (
                fn.base_dist,
                mask if mask is None else mask[new_axes],
                scale[new_axes],
            )
        return cls(fn, value, mask, scale, site["fn"].batch_shape + site["fn"].event_shape)

    @property
    def is_factor(self) -> bool:
        return isinstance(self.distribution, dist.Unit)

    @property
    def shape(self) -> torch.Size:
        """That of its log densities, of which there is one for each element."""
        whole = torch.broadcast_shapes(self.value.shape, self.site_shape)
        own = whole[: len(whole) - len(self.distribution.event_shape)]
        return torch.broadcast_shapes(own, self.weight.shape)

    @property
    def weight(self) -> Tensor:
        return self.scale if self.mask is None else self.scale * self.mask

    @property
    def is_observed(self) -> Tensor:
        """For each element of the value."""
        observed = (self.weight != 0)[(..., *[None] * len(self.distribution.event_shape))]
        return torch.broadcast_tensors(observed, self.value)[0]

    def log_probs(self) -> Tensor:
        terms = precise_log_prob(self.distribution, self.value) * self.scale
        return (terms if self.mask is None else terms.where(self.mask, 0)).expand(self.shape)

    def counts(self) -> Tensor:
        """Whether each log density plays any part. A factor of exactly 0 is as good as masked."""
        return (self.log_probs() if self.is_factor else self.weight.expand(self.shape)) != 0


def is_evidence(site: Message) -> bool:
    """Whether it is data or a factor."""
    return site["is_observed"] and not is_computed(site)


def is_data(site: Message) -> bool:
    return is_evidence(site) and not Term.of(site).is_factor


def check_support(name: str, term: Term, y: Tensor, *, discrete_only: bool = False) -> None:
    """Refuse a target that no mask hides, and that the site which observes it cannot give."""
    distribution, known = term.distribution, is_observed(y).reshape(len(y), -1)
    support, family = distribution.support, type(distribution).__name__
    if distribution.event_shape and (known.any(1) & ~known.all(1)).any():
        raise ValueError(
            f"the {family} at {name!r} is joint over y's columns, so a row cannot lack only some"
        )
    if constraints.is_dependent(support) or (discrete_only and not support.is_discrete):
        return
    outside = (~support.check(term.value)).reshape(len(y), -1)
    if (wrong := (outside & known & term.is_observed.reshape(len(y), -1)).any(1)).any():
        row = int(wrong.int().argmax())
        what = "has the label" if kind_of(distribution)[1] else "is"
        cause = f", which the {family} at {name!r} cannot give"
        raise RowError(f"y {what} {y[row].squeeze().tolist()} at", row, cause)
