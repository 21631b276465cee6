"""Posterior draws as functions, evaluated a block of rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import dropwhile
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_mcd.family.noise import TorchNoise
from pyro_mcd.family.row_mixture import RowMixture
from pyro_mcd.guides.base import RowGuide
from pyro_mcd.guides.foreign import ForeignGuide
from pyro_mcd.guides.samples import SampleGuide
from pyro_mcd.inference.replica import seeded, spawn_seed, threads
from pyro_mcd.models.batch import Batch, count_rows, take, to_device
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.layers import evaluating
from pyro_mcd.models.mlp import MLP
from pyro_mcd.models.probes import Survey
from pyro_mcd.models.slots import Slots
from pyro_mcd.predictive.mixture import Mixture

# The memory budget, in numbers held at once.
WEIGHT_BUDGET = 2**23
OUTPUT_BUDGET = 2**21
ACTIVATION_BUDGET = {"cpu": 2**20, "cuda": 2**26}
MULTIPLICATIONS_FOR_THREADS = 1e9


class NonFiniteOutputError(ValueError):
    """A draw of the network gave NaN or infinity."""


class Member(NamedTuple):
    """One fit: its Pyro model and guide. Without a guide it stands for the prior."""

    model: BNN
    guide: RowGuide | ForeignGuide | SampleGuide | None


class Draws:
    """`count` sets of weights, shared out among the members, the same whenever they are asked for.

    Weights beyond the budget are not kept but drawn again from their seed.
    """

    def __init__(self, members: Sequence[Member], count: int, seed: int) -> None:
        self.count = count
        self._weights_per_draw = sum(start.numel() for start in members[0].model.starts())
        keep = count * self._weights_per_draw <= WEIGHT_BUDGET
        self._sources = [
            _Source(member, len(range(index, count, len(members))), spawn_seed(seed, index), keep)
            for index, member in enumerate(members[:count])
        ]

    def weights(self) -> dict[str, Tensor]:
        """Every draw of every site, along a leading axis."""
        groups = [group for source in self._sources for group in source.weight_groups()]
        names = self._sources[0].model.sites
        return {name: torch.cat([group[i] for group in groups]) for i, name in enumerate(names)}

    def mixtures(self, chunks: Iterable[Batch], width: int) -> Iterator[tuple[slice, Mixture]]:
        """The predictive distribution of consecutive blocks of rows; `width` outputs per row."""
        rows, done = max(1, OUTPUT_BUDGET // (self.count * width)), 0
        for chunk in chunks:
            for x in _split(chunk, rows):
                block = slice(done, done := done + count_rows(x))
                yield block, Mixture([source.predict(x) for source in self._sources])

    @contextmanager
    def running(self, rows: int) -> Iterator[None]:
        """The settings under which to work through `mixtures` for this many rows."""
        small = rows * self.count * self._weights_per_draw < MULTIPLICATIONS_FOR_THREADS
        small = small and type(self._sources[0].model.net) is MLP
        with threads(1 if small else None), pyro.validation_enabled(False):
            yield


class _Source:
    """One member's draws. It copies the member's state, so more training cannot change them."""

    def __init__(self, member: Member, count: int, seed: int, keep: bool) -> None:
        self.model, self._guide = member
        self._count, self._seed, self._keep = count, seed, keep
        state = self.model.state()
        self._slots, self._state = Slots(self.model, state), [t.detach().clone() for t in state]
        starts = self.model.starts()
        self._device = starts[0].device
        self._group_size = max(1, WEIGHT_BUDGET // sum(start.numel() for start in starts))
        self._sites: dict[str, Any] | None = None
        with torch.no_grad(), poutine.block():
            if self._guide is None:
                self._sites = {
                    name: RowMixture(torch.zeros_like(p.mean), p.scale, 0.0, row_dims=())
                    for name, p in self.model.priors().items()
                }
            elif isinstance(self._guide, RowGuide):
                self._sites = self._guide.distributions()
        for q in (self._sites or {}).values():
            q.loc, q.scale, q.drop_rate = (
                t.detach().clone() for t in (q.loc, q.scale, q.drop_rate)
            )
        self._kept: list[list[Tensor]] | None = None
        self._likelihood_state = [tensor.cpu() for tensor in self._state]
        if isinstance(self._guide, SampleGuide):
            self._keep_samples(self._guide.at(self._guide.spread(count, seed)), state)

    def _keep_samples(self, drawn: dict[str, Tensor], state: list[Tensor]) -> None:
        """A sampler has drawn the likelihood's parameters too, and each goes with its weights."""
        self._kept = [[drawn.pop(site) for site in self.model.sites]]
        places = {id(tensor): place for place, tensor in enumerate(state)}
        for name, values in drawn.items():
            place = places[id(self.model.get_parameter(name))]
            self._likelihood_state[place] = values.reshape(len(values), 1, -1).cpu()

    def weight_groups(self) -> Iterator[list[Tensor]]:
        if self._kept is not None:
            return iter(self._kept)
        groups = (
            self._draw(min(self._group_size, self._count - done), spawn_seed(self._seed, done))
            for done in range(0, self._count, self._group_size)
        )
        if not self._keep:
            return groups
        self._kept = list(groups)
        return iter(self._kept)

    def _draw(self, count: int, seed: int) -> list[Tensor]:
        names = self.model.sites
        if self._sites is not None:
            noise = TorchNoise(torch.Generator().manual_seed(seed))
            return [self._sites[name].draw(noise, (count,)) for name in names]
        assert isinstance(self._guide, ForeignGuide)
        guide, traces = self._guide, []
        with torch.no_grad(), poutine.block(), seeded(seed, self._device):
            for _ in range(count):
                nodes = poutine.trace(guide).get_trace(*guide.example).nodes
                traces.append([nodes[name]["value"].detach() for name in names])
        return [torch.stack(values) for values in zip(*traces, strict=True)]

    def predict(self, x: Batch) -> Any:
        """The likelihood under each draw, in float64 on the CPU, with a leading axis of draws."""
        x = to_device(x, self._device)
        # A user's network may draw random numbers of its own.
        own_noise = (
            nullcontext() if type(self.model.net) is MLP else seeded(self._seed, self._device)
        )
        with torch.no_grad(), self._slots.holding(self._state), evaluating(self.model), own_noise:
            widths = self._widths(x)
            output = torch.cat([self._outputs(group, x, widths) for group in self.weight_groups()])
            output = output.cpu().double()
            if not output.sum().isfinite():
                raise NonFiniteOutputError(
                    "the network's output is not finite for some rows; "
                    "their inputs are probably far outside the training data's range"
                )
        with torch.no_grad(), self._slots.holding(self._likelihood_state):
            return self.model.likelihood(output)

    def _widths(self, x: Batch) -> tuple[int, int]:
        """The most numbers that one row has in a layer: in any, and in those that draws change."""
        model = self.model
        if type(model.net) is MLP:
            return 1, max(max(start.shape) for start in model.starts())
        widths = Survey.of(model.net, model.network_input(take(x, slice(2)))).widths
        after = dropwhile(lambda name: f"net.{name}" not in model.sites, widths)
        drawn = max((widths[name] for name in after), default=1) if model.vectorises else 0
        return max(widths.values(), default=1), drawn

    def _outputs(self, weights: list[Tensor], x: Batch, widths: tuple[int, int]) -> Tensor:
        per_row = max(widths[0], len(weights[0]) * widths[1])
        budget = ACTIVATION_BUDGET.get(self._device.type, 2**20)
        # Each call of a user's network costs more, so its blocks are larger.
        budget *= 1 if type(self.model.net) is MLP else 4
        parts = [self.model.outputs(weights, part) for part in _split(x, max(1, budget // per_row))]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _split(x: Batch, rows: int) -> Iterator[Batch]:
    return (take(x, slice(start, start + rows)) for start in range(0, count_rows(x), rows))
