"""What a row's log-likelihood is: the very terms that training sums for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Categorical, biject_to

from pyro_mcd.models.layout import cut_to, is_observed


@dataclass(frozen=True, eq=False)
class LogLikelihood:
    """That of the targets `y`, given the observation of some draws.

    Attributes:
        weight: the model's own mask and scale on each element of `y`.
        others: the sum of each row's other terms, such as factors, of shape (draws, rows).
    """

    y: Tensor
    weight: Tensor | None = None
    others: Tensor | None = None

    @classmethod
    def joined(cls, by_member: Sequence[Self]) -> Self:
        others = [each.others for each in by_member if each.others is not None]
        return replace(by_member[0], others=torch.cat(others) if others else None)

    @cached_property
    def is_observed(self) -> Tensor:
        """For each element, whether the site that observes y has it unmasked."""
        known = is_observed(self.y)
        return known if self.weight is None else known & (self.weight != 0)

    @property
    def is_scored(self) -> Tensor:
        """For each row. One whose terms are all masked counts in no average."""
        observed = self.is_observed.reshape(len(self.y), -1).any(1)
        return observed if self.others is None else observed | (self.others != 0).any(0)

    def by_element(self, observation: Any) -> Tensor:
        """The terms of the site that observes y, which are 0 where it is masked."""
        y = cut_to(self.y, observation.batch_shape[1:])
        y = y.where(self.observed_among(y.shape), 0)
        if isinstance(observation, Categorical):
            y = y.to(observation.logits.device)
        terms = observation.log_prob(y).cpu().double()
        if self.weight is not None:
            terms = terms * self.weight
        return terms.where(self.observed_among(terms.shape[1:]), 0)

    def observed_among(self, shape: Sequence[int]) -> Tensor:
        """For terms of this shape. Columns that are one event have one, and padding has none."""
        return self.is_observed[tuple(map(slice, shape))]

    def by_row(self, observation: Any, draws: slice) -> Tensor:
        """Of shape (draws, rows), for the observation of these `draws`."""
        terms = self.by_element(observation)
        terms = terms.reshape(*terms.shape[:2], -1).sum(-1)
        return terms if self.others is None else terms + self.others[draws]


def masked(observation: Any, y: Tensor, observed: Tensor) -> tuple[Any, Tensor]:
    """For training: a masked value must still be in the support, or its gradient would be NaN."""
    support = observation.support
    if support.is_discrete:
        inside = getattr(support, "lower_bound", 0)
    else:
        inside = biject_to(support)(torch.zeros_like(y))
    return observation.mask(observed), torch.where(observed, y, inside).to(y.dtype)
