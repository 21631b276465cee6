"""Posterior draws as functions, evaluated a block of rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import dropwhile
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor

from pyro_mcd._utils.global_state import seeded, spawn_seed, threads
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.jacobian import Jacobian
from pyro_mcd.curvature.shifts import Shifts
from pyro_mcd.guides.fitted import FittedGuide
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import Batch, blocks, count_examples, parts, take, to_device
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.bnn import BNN, as_network
from pyro_mcd.models.layers import evaluating
from pyro_mcd.predictive.mixture import Mixture, Shifted

# The memory budget, in numbers held at once.
WEIGHT_BUDGET = 2**23
OUTPUT_BUDGET, INPUT_BUDGET = 2**21, 2**25
ACTIVATION_BUDGET = {"cpu": 2**20, "cuda": 2**26}
MULTIPLICATIONS_FOR_THREADS = 1e9


class NonFiniteOutputError(ValueError):
    """A draw of the network gave NaN or infinity."""


class Member(NamedTuple):
    """One fit: its Pyro model and guide."""

    model: Model
    guide: FittedGuide

    @property
    def network(self) -> BNN:
        return as_network(self.model, "curvature")

    def jacobian(self) -> Jacobian:
        """At the mean weights."""
        return Jacobian(self.network, self.guide.mean_weights(list(self.model.sites)))


class Draws:
    """`count` sets of weights, shared out among the members, the same whenever they are asked for.

    Weights beyond the budget are not kept but drawn again from their seed. Given each member's
    curvature, a draw is net(x; w) + J(x) δ.
    """

    def __init__(
        self,
        members: Sequence[Member],
        count: int,
        seed: int,
        prior: bool = False,
        curvatures: Sequence[Curvature] = (),
    ) -> None:
        self.count = count
        self._weights_per_draw = members[0].model.weight_count
        self._sources = [_Source(*share, prior) for share in shares(members, count, seed)]
        for source, member, curvature in zip(self._sources, members, curvatures, strict=False):
            source.add_curvature(curvature, member)

    def mixtures(self, chunks: Iterable[Batch], width: int) -> Iterator[tuple[slice, Mixture]]:
        """The predictive distribution of consecutive blocks of rows; `width` outputs per row."""
        # The budget allows for two outputs per column, and a mixture density has more.
        done, width = 0, max(width, self._sources[0].model.likelihood.width(width) // 2)
        for batches in _gathered(chunks, max(1, OUTPUT_BUDGET // (self.count * width))):
            block = slice(done, done := done + sum(map(count_examples, batches)))
            yield block, self.mixture_by_scale(*batches)(1.0)

    def mixture_by_scale(self, *batches: Batch) -> Callable[[float], Mixture]:
        """The predictive distribution of one block, given a factor on the curvature's shifts."""
        found = [(source, *source.predict(batches)) for source in self._sources]
        plain = [source.likelihood(output) for source, output, _ in found]

        def mixture(scale: float) -> Mixture:
            shifted = [
                source.likelihood(output.add(shifts, alpha=scale))
                for source, output, shifts in found
                if shifts is not None
            ]
            return Shifted.of(shifted, plain) if shifted else Mixture(plain)

        return mixture

    @contextmanager
    def running(self, rows: int) -> Iterator[None]:
        """The settings under which to work through `mixtures` for this many rows."""
        small = rows * self.count * self._weights_per_draw < MULTIPLICATIONS_FOR_THREADS
        small = small and self._sources[0].model.runner.is_built_in
        with threads(1 if small else None), pyro.validation_enabled(False):
            yield


class SiteDraws:
    """One member's draws of its latent sites, in groups that fit the budget."""

    def __init__(self, member: Member, count: int, seed: int, keep: bool, prior: bool) -> None:
        model, guide = member
        self.names, self._count, self._keep = list(model.sites), count, keep
        self._sampler = (
            model.prior_sampler(seed) if prior else guide.sampler(self.names, count, seed)
        )
        self._group_size = max(1, WEIGHT_BUDGET // model.weight_count)
        self._kept: list[list[Tensor]] | None = None

    def groups(self) -> Iterator[list[Tensor]]:
        if self._kept is not None:
            return iter(self._kept)
        every, size = range(self._count), self._group_size
        groups = (self._sampler(every[done : done + size]) for done in every[::size])
        if not self._keep:
            return groups
        self._kept = list(groups)
        return iter(self._kept)


def shares(
    members: Sequence[Member], count: int, seed: int
) -> Iterator[tuple[Member, int, int, bool]]:
    """Each member, with its number of draws, its seed, and whether they are few enough to keep."""
    keep = count * members[0].model.weight_count <= WEIGHT_BUDGET
    for index, member in enumerate(members[:count]):
        yield member, len(range(index, count, len(members))), spawn_seed(seed, index), keep


def site_values(members: Sequence[Member], count: int, seed: int, names: Iterable[str]) -> Tensors:
    """Every draw of these sites, along a leading axis: the very ones that a prediction uses."""
    values: dict[str, list[Tensor]] = {name: [] for name in names}
    for share in shares(members, count, seed) if values else ():
        draws = SiteDraws(*share, prior=False)
        for group in draws.groups():
            for name, found in values.items():
                found.append(group[draws.names.index(name)])
    return {name: torch.cat(found) for name, found in values.items()}


class _Source:
    """One member's draws. It copies the member's state, so more training cannot change them."""

    @torch.inference_mode(False)  # Derivatives cannot be taken through inference tensors.
    def __init__(self, member: Member, count: int, seed: int, keep: bool, prior: bool) -> None:
        model, guide = member.network, member.guide
        self.model, self._count, self._seed = model, count, seed
        self.weights = SiteDraws(member, count, seed, keep, prior)
        state = model.state()
        self._bindings, self._state = Bindings(model, state), [t.detach().clone() for t in state]
        self._device = model.device
        self._shifts: Shifts | None = None
        self._likelihood_state = [tensor.cpu() for tensor in self._state]
        if prior:
            return
        places = {id(tensor): place for place, tensor in enumerate(state)}
        for name, values in guide.likelihood_draws(count, seed).items():
            place = places[id(model.get_parameter(name))]
            self._likelihood_state[place] = values.reshape(count, 1, -1).cpu()

    @torch.inference_mode(False)
    def add_curvature(self, curvature: Curvature, member: Member) -> None:
        self._shifts = Shifts(curvature, member.jacobian(), self._count, self._seed)

    def predict(self, batches: Sequence[Batch]) -> tuple[Tensor, Tensor | None]:
        """Each draw's outputs and the curvature's shifts, in float64 on the CPU."""
        batches = [to_device(x, self._device) for x in batches]
        # A user's network may draw random numbers of its own.
        own_noise = (
            nullcontext() if self.model.runner.is_built_in else seeded(self._seed, self._device)
        )
        with (
            torch.no_grad(),
            self._bindings.bound_to(self._state),
            evaluating(self.model),
            self.model.drawing(),
            own_noise,
        ):
            widths = [self._widths(x) for x in batches]
            by_group = [self._outputs(group, batches, widths) for group in self.weights.groups()]
            output = _joined(by_group, 0).cpu().double()
            shifts = None if self._shifts is None else self._shifts.at(*batches)
            if not all(part.sum().isfinite() for part in (output, shifts) if part is not None):
                raise NonFiniteOutputError(
                    "the network's output is not finite for some rows; "
                    "their inputs are probably far outside the training data's range"
                )
        return output, shifts

    def likelihood(self, output: Tensor) -> Any:
        with torch.no_grad(), self._bindings.bound_to(self._likelihood_state):
            return self.model.likelihood(output)

    def _widths(self, x: Batch) -> tuple[int, int]:
        """The most numbers that one row has in a layer: in any, and in those that draws change."""
        model = self.model
        widths = model.runner.widths(model.network_input(take(x, slice(2))))
        after = dropwhile(lambda name: f"net.{name}" not in model.sites, widths)
        drawn = max((widths[name] for name in after), default=1) if model.vectorises else 0
        return max(widths.values(), default=1), drawn

    def _outputs(
        self, weights: list[Tensor], batches: Sequence[Batch], widths: Sequence[tuple[int, int]]
    ) -> Tensor:
        budget = ACTIVATION_BUDGET.get(self._device.type, 2**20)
        # Each call of a user's network costs more, so its blocks are larger.
        budget *= 1 if self.model.runner.is_built_in else 4
        draws = self.model.runner.draws_at_once(weights)
        outputs = [
            self.model.outputs(weights, part)
            for x, (widest, drawn) in zip(batches, widths, strict=True)
            for part in blocks(x, max(1, budget // max(widest, draws * drawn)))
        ]
        return _joined(outputs, 1)


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)


def _gathered(chunks: Iterable[Batch], rows: int) -> Iterator[list[Batch]]:
    """Up to `rows` rows at a time. A loader's batches go together, so as to share their draws."""
    batches: list[Batch] = []
    held = numbers = 0
    for x in (part for chunk in chunks for part in blocks(chunk, rows)):
        if batches and (held + count_examples(x) > rows or numbers > INPUT_BUDGET):
            yield batches
            batches, held, numbers = [], 0, 0
        batches.append(x)
        held, numbers = held + count_examples(x), numbers + sum(t.numel() for t in parts(x))
    if batches:
        yield batches
