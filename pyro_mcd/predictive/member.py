"""One trained Pyro model and guide, and the draws of its latent sites."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.jacobian import Jacobian
from pyro_mcd.curvature.shifts import Shifts
from pyro_mcd.curvature.sites import CoveredSites, Use
from pyro_mcd.guides.fitted import FittedGuide, Sampler
from pyro_mcd.inference.replica import Record, Replica
from pyro_mcd.models.base import Model, Values
from pyro_mcd.models.bnn import BNN, as_network

# The most weights that are held at once, over all their draws.
WEIGHT_BUDGET = 2**23
DIFFERENCE = 0.05


@dataclass(frozen=True, eq=False)
class Member:
    """One fit of an ensemble. It has no `record` if the user trained it."""

    model: Model
    guide: FittedGuide
    record: Record | None = None
    curvature: Curvature | None = None

    @property
    def failure(self) -> str | None:
        return self.record.failure if self.record else None

    @property
    def interrupted(self) -> bool:
        return bool(self.record and self.record.interrupted)

    def as_interrupted(self) -> "Member":
        return replace(self, record=self.record and replace(self.record, interrupted=True))

    def widened(self, factor: float) -> "Member":
        """With this factor on the spread that its curvature adds."""
        return replace(self, curvature=self.curvature and self.curvature.widened(factor))

    @property
    def network(self) -> BNN:
        return as_network(self.model, "curvature")

    def covered(self, uses: Mapping[str, Use] | None = None) -> CoveredSites:
        """By these `uses`, or else by those of its curvature."""
        uses = uses or (self.curvature.sites if self.curvature else None)
        if self.curvature is None or self.curvature.outputs.any():
            self.model.expose_location()
        return CoveredSites(self.model, self.guide.centres(self.model.transforms()), uses)

    def jacobian(self, uses: Mapping[str, Use] | None = None) -> Jacobian:
        """At the mean weights."""
        return Jacobian(self.covered(uses))


def trained_members(replicas: Sequence[Replica], records: Sequence[Record]) -> list[Member]:
    """After an interrupt, only those that took a step have a record."""
    return [Member(r.model, r.guide, record) for r, record in zip(replicas, records, strict=False)]


@dataclass(eq=False)
class SiteDraws:
    """`count` draws of a member's latent sites, which are the same whenever they are asked for.

    Unless it `keeps` them, they are drawn again from their seed.
    """

    member: Member
    count: int
    seed: int
    keeps: bool
    prior: bool
    one_by_one: bool

    def __post_init__(self) -> None:
        self._kept: list[Values] = []
        self._sampler  # noqa: B018  (it copies the guide as it is now)
        self.shifts: Shifts | None = None
        self.covered: CoveredSites | None = None
        self._replacing: CoveredSites | None = None
        if (curvature := self.member.curvature) is not None and not self.prior:
            with torch.inference_mode(False):
                jacobian = self.member.jacobian()
            self.shifts = Shifts(curvature, jacobian, self.count, self.seed)
            self.covered = jacobian.sites
            self._replacing = jacobian.sites if curvature.replaces_draws else None

    @cached_property
    def _sampler(self) -> Sampler:
        model, guide = self.member.model, self.member.guide
        if self.prior:
            return model.prior_sampler(self.seed)
        if not self.one_by_one:
            return guide.sampler(list(model.sites), self.count, self.seed)
        draw = guide.one_by_one(list(model.sites), self.count, self.seed)
        return lambda draws: [value.unsqueeze(0) for value in draw(draws.start)]

    def groups(self) -> Iterable[Values]:
        """Consecutive draws, as many at a time as fit the budget."""
        model, every = self.member.model, range(self.count)
        size = 1 if self.one_by_one else max(1, WEIGHT_BUDGET // model.weight_count)
        groups = (self._drawn(every[done : done + size]) for done in every[::size])
        if self.keeps and not self._kept:
            self._kept = list(groups)
        return self._kept or groups

    def _drawn(self, draws: range) -> Values:
        values = self._sampler(draws)
        if self._replacing is None or self.shifts is None:
            return values
        return self._replacing.moved(values, self.shifts.directions(draws))

    def held(self, values: Values) -> Values:
        """See `CoveredSites.held`."""
        return values if self._replacing is None else self._replacing.held(values)

    def values_of(self, values: Values, names: Sequence[str]) -> Tensors:
        """The named sites. What is computed from linear ones is linearised, as outputs are."""
        model, found = self.member.model, self.member.model.site_values(values, names)
        computed = [name for name in names if name not in model.sites]
        if self._replacing is None or not computed:
            return found
        held = self.held(values)
        offsets = self._replacing.with_offsets(
            values, values[0].new_zeros(len(values[0]), self._replacing.size)
        )
        # A central difference over a small part of δ, which needs no derivative of user's code.
        ends = [
            model.site_values(self._replacing.moved(values, part * offsets), computed)
            for part in (DIFFERENCE, -DIFFERENCE)
        ]
        return found | {
            name: value + (ends[0][name] - ends[1][name]) / (2 * DIFFERENCE)
            for name, value in model.site_values(held, computed).items()
            if value.is_floating_point()
        }

    def __getstate__(self) -> dict[str, Any]:
        self.groups()
        return {name: value for name, value in vars(self).items() if name != "_sampler"}


def shared_out(
    members: Sequence[Member], count: int, seed: int, prior: bool = False, stacked: bool = False
) -> Iterator[SiteDraws]:
    """Each member's share of `count` draws. A dense output's come one by one, unless `stacked`."""
    model = members[0].model
    one_by_one = model.is_dense and not stacked
    keeps = count * model.weight_count <= WEIGHT_BUDGET and not one_by_one
    # Fits take turns, and the seed picks the first, so that even a lone draw is from the mixture.
    # The user's networks may be a chain's snapshots, in order.
    size, are_fits = len(members), members[0].record is not None
    places = ((seed + draw) % size if are_fits else draw * size // count for draw in range(count))
    for index, own in sorted(Counter(places).items()):
        yield SiteDraws(members[index], own, spawn_seed(seed, index), keeps, prior, one_by_one)


def lined_up_with(outputs: Tensor, draws: Tensor) -> Tensor:
    """Draws of a likelihood's parameter, with an axis for each of those of the draws' `outputs`."""
    return draws.reshape(len(draws), *[1] * (outputs.dim() - 2), -1).to(outputs)


def site_values(members: Sequence[Member], count: int, seed: int, names: Sequence[str]) -> Tensors:
    """Every draw of these sites, along a leading axis: the very ones that a prediction uses."""
    found = [
        draws.values_of(group, names)
        for draws in (shared_out(members, count, seed) if names else ())
        for group in draws.groups()
    ]
    shapes = widest_shapes(found)
    return {n: torch.cat([padded(values, n, shapes[n]) for values in found]) for n in shapes}


def widest_shapes(by_member: Sequence[Tensors]) -> dict[str, torch.Size]:
    """For each site that any of them has drawn, the shape that holds any one's draw of it."""
    shapes: dict[str, torch.Size] = {}
    for name, value in (pair for values in by_member for pair in values.items()):
        shapes[name] = torch.Size(map(max, value.shape[1:], shapes.get(name, value.shape[1:])))
    return shapes


def padded(values: Tensors, name: str, shape: torch.Size) -> Tensor:
    """A member's draws of a site, with zeros for what only other members' networks have."""
    own = values.get(name, first := next(iter(values.values())))
    whole = own.new_zeros(len(first), *shape)
    if name in values:
        whole[tuple(map(slice, own.shape))] = own
    return whole
