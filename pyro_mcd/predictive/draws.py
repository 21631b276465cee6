"""Posterior draws as functions, for any model, evaluated a block of rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial

import pyro
import torch
from torch import Tensor

from pyro_mcd._utils.global_state import spawn_seed, threads
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.tables.unknown import Filled
from pyro_mcd.guides.samples import SampleGuide
from pyro_mcd.likelihoods.densities import REAL_FAMILIES
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import Batch, blocks, count_examples, parts
from pyro_mcd.models.layout import cut_to
from pyro_mcd.models.log_likelihood import LogLikelihood
from pyro_mcd.predictive.member import Member, shared_out
from pyro_mcd.predictive.member_draws import Drawn, MemberDraws, joined
from pyro_mcd.predictive.mixture import Mixture, Repeatable, Shifted
from pyro_mcd.predictive.replayed import replayed_if_it_pays

# A loader's batches are gathered into a block up to this many numbers.
INPUT_BUDGET = 2**25
# Quantiles take every draw of a dense target's element, for this many numbers at a time.
MIXED_NUMBERS = 2**20
MULTIPLICATIONS_FOR_THREADS = 1e9


# From a mixture, and any targets of its rows, to some results.
Compute = Callable[..., Sequence[Tensor]]


class Draws:
    """`count` draws, shared out among the members. Each is model(x; w) + J(x) δ."""

    def __init__(
        self, members: Sequence[Member], count: int, seed: int, prior: bool = False
    ) -> None:
        self.count, self.seed, self.model = count, seed, members[0].model
        self._weights = self.model.weight_count
        self.shares = [MemberDraws(each) for each in shared_out(members, count, seed, prior)]

    def blocks(
        self, chunks: Iterable[Batch], columns: int, together: bool = False
    ) -> Iterator["Block"]:
        """Consecutive blocks of rows. A dense output's draws are held only if `together`."""
        model, done = self.model, 0
        held = self.count if together or not model.is_dense else 1
        if isinstance(chunks, list) and sum(map(count_examples, chunks)) == 1:  # Nothing to cut.
            yield Block(self, chunks, slice(0, 1), is_held=held == self.count)
            return
        for batches in _gathered(
            chunks, model, partial(model.block_rows, draws=held, columns=columns)
        ):
            rows = slice(done, done := done + sum(map(count_examples, batches)))
            yield Block(self, batches, rows, is_held=held == self.count)

    def with_own_rows(self, rows: Filled) -> Mixture:
        versions = rows.by_draw.split([share.sites.count for share in self.shares])
        pairs = zip(self.shares, versions, strict=True)
        return Mixture([share.with_own_rows(x, rows.candidates) for share, x in pairs], self.seed)

    def chain_of_each(self) -> Array | None:
        """The Markov chain from which each draw comes, if they are a sampler's."""
        sites = self.shares[0].sites
        if sites.prior or not isinstance(guide := sites.member.guide, SampleGuide):
            return None
        return (guide.spread(sites.count, sites.seed) // guide.values.shape[1]).numpy()

    @contextmanager
    def running(self, rows: int) -> Iterator[None]:
        """The settings under which to work through the blocks of this many rows."""
        small = rows * self.count * self._weights < MULTIPLICATIONS_FOR_THREADS
        count = 1 if small and self.model.is_built_in else None
        differentiable = torch.inference_mode(False)  # A network may take gradients of its own.
        with (
            threads(count),
            replayed_if_it_pays(self._weights, self.count, rows),
            pyro.validation_enabled(False),
            differentiable,
            torch.no_grad(),
        ):
            yield


class Block:
    """Some `rows` under every draw. Unless it `is_held`, each pass runs the model again."""

    def __init__(self, draws: Draws, batches: Sequence[Batch], rows: slice, is_held: bool) -> None:
        self.rows, self._draws, self._batches = rows, draws, batches
        self._is_held = is_held

    @cached_property
    def drawn(self) -> Iterable[Drawn]:
        drawn = Repeatable(partial(_run, self._draws.shares, self._batches, self.rows.start))
        return list(drawn) if self._is_held else drawn

    @cached_property
    def mixture(self) -> Mixture:
        return self.with_curvature_scale(1.0)

    def with_curvature_scale(self, scale: float) -> Mixture:
        return _mixture(self.drawn, scale, self._draws)

    def log_likelihood(self, y: Tensor) -> LogLikelihood:
        """Of these rows' targets `y`."""
        each = [share.log_likelihood(self._batches[0], y) for share in self._draws.shares]
        return LogLikelihood.joined(each)

    def masks(self, y: Tensor) -> LogLikelihood:
        """The same, of use only to say what is observed and scored, which one draw shows."""
        return self._draws.shares[0].log_likelihood(self._batches[0], y, draws=1)

    def by_element(self, compute: Compute, *targets: Tensor) -> Sequence[Tensor]:
        """Results that need all the draws of an element. They are NaN wherever the `targets` are.

        A dense target's elements go through `compute` as the rows of a table, some at a time.
        """
        if not self._draws.model.is_dense:
            return where_known(compute, self.mixture, *targets)
        drawn = [each._replace(outputs=each.moved(1), shifts=None) for each in self.drawn]
        shape = drawn[0].outputs.shape[1:-1]
        tables = [each.outputs.flatten(1, -2) for each in drawn]
        columns = [cut_to(y, (*shape, 1)).reshape(-1, 1) for y in targets]
        size, found = max(1, MIXED_NUMBERS // self._draws.count), []
        for at in (slice(start, start + size) for start in range(0, math.prod(shape), size)):
            parts = [d.observation(table[:, at]) for d, table in zip(drawn, tables, strict=True)]
            mixture = Mixture(parts, self._draws.seed)
            found.append(where_known(compute, mixture, *(y[at] for y in columns)))
        return [torch.cat(each).unflatten(0, shape) for each in zip(*found, strict=True)]

    def running(self) -> AbstractContextManager[None]:
        return self._draws.running(self.rows.stop - self.rows.start)

    def row_size(self) -> int:
        """How many means one draw has for each row."""
        observation = next(iter(self.drawn)).unshifted()
        return math.prod(getattr(observation, "param_shape", observation.batch_shape)[2:])


def where_known(compute: Compute, mixture: Mixture, *targets: Tensor) -> Sequence[Tensor]:
    results = compute(mixture, *(y.nan_to_num(1) for y in targets))
    return [each.where(~targets[0].isnan(), math.nan) for each in results] if targets else results


def _run(shares: Sequence[MemberDraws], batches: Sequence[Batch], start: int) -> Iterator[Drawn]:
    for share in shares:
        yield from share.at(batches, start)


def _mixture(drawn: Iterable[Drawn], scale: float, draws: Draws) -> Mixture:
    moved = Repeatable(lambda: map(partial(Drawn.shifted, scale=scale), drawn))
    if draws.model.is_dense:
        return Mixture(moved, draws.seed)
    if any(each.shifts is not None for each in drawn):
        if not isinstance((parts := list(moved))[0], REAL_FAMILIES):
            return Mixture(parts, draws.seed)
        plain, ends = zip(*(each.around_gaussian(scale) for each in drawn), strict=True)
        whole = [end or own for end, own in zip(ends, plain, strict=True)]  # Chains have no shifts.
        return Shifted(parts, plain, draws.seed, whole if any(ends) else None)
    if draws.model.is_hand_written:  # Its outputs hold all that differs between its members.
        outputs = joined([each.outputs for each in drawn], 0, spawn_seed(draws.seed, 2))
        return Mixture([draws.model.observation(outputs)], draws.seed)
    return Mixture(list(moved), draws.seed)


def _gathered(
    chunks: Iterable[Batch], model: Model, block_rows: Callable[[Batch], int]
) -> Iterator[list[Batch]]:
    """Batches go together, so as to share their draws, if their outputs can be joined."""
    batches: list[Batch] = []
    held = numbers = 0
    alone = model.is_dense or model.is_hand_written
    for chunk in chunks:
        rows = block_rows(chunk)
        for x in blocks(chunk, rows):
            if batches and (alone or held + count_examples(x) > rows or numbers > INPUT_BUDGET):
                yield batches
                batches, held, numbers = [], 0, 0
            batches.append(x)
            held, numbers = held + count_examples(x), numbers + sum(t.numel() for t in parts(x))
    if batches:
        yield batches
