"""Posterior draws as functions, for any model, evaluated a block of rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor

from pyro_mcd._utils.global_state import generator_state, seeded, spawn_seed, threads
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.curvature.link import Link, moved
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.tables.unknown import Filled
from pyro_mcd.guides.samples import SampleGuide
from pyro_mcd.models.base import Model, Values
from pyro_mcd.models.batch import Batch, blocks, count_examples, parts, to_device
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.chain import is_chain, through_chain
from pyro_mcd.models.hand_written.families import Stacked
from pyro_mcd.models.layout import cut_to
from pyro_mcd.models.log_likelihood import LogLikelihood
from pyro_mcd.predictive.member import WEIGHT_BUDGET, Member, SiteDraws, lined_up_with, shared_out
from pyro_mcd.predictive.mixture import Mixture, Repeatable, Shifted
from pyro_mcd.predictive.replayed import replayed_if_it_pays

# A loader's batches are gathered into a block up to this many numbers.
INPUT_BUDGET = 2**25
# Quantiles take every draw of a dense target's element, for this many numbers at a time.
MIXED_NUMBERS = 2**20
MULTIPLICATIONS_FOR_THREADS = 1e9
# Shifts count as Gaussian while a link's limit is this many of their standard deviations away.
GAUSSIAN_SPREADS = 3
# Draws that each have their own rows run together on all of those, up to this many outputs a run.
CROSSED_OUTPUTS = 2**12
# Up to this many rows, a chain of layers takes the path that has the least to set up.
FEW_ROWS = 16


# From a mixture, and any targets of its rows, to some results.
Compute = Callable[..., Sequence[Tensor]]
# From a group of draws to their outputs on some rows.
Run = Callable[[Values], Any]


class NonFiniteOutputError(ValueError):
    """A draw of the model gave NaN or infinity."""


class Drawn(NamedTuple):
    """Some draws' `outputs`, the curvature's `shifts` of them, and what makes a distribution."""

    outputs: Any
    shifts: Tensor | None
    observation: Callable[[Any], Any]
    links: Mapping[float, Link]

    def unshifted(self) -> Any:
        return self.observation(self.outputs)

    def shifted(self, scale: float) -> Any:
        return self.observation(self.moved(scale))

    def moved(self, scale: float) -> Any:
        """The outputs, with the curvature at this scale."""
        if self.shifts is None:
            return self.outputs
        if scale in self.links:
            return self.links[scale].moved(self.outputs, scale * self.shifts)
        return self.outputs.add(self.shifts, alpha=scale)

    def around_gaussian(self, scale: float) -> tuple[Any, Any]:
        """Without the Gaussian part of the shifts and, if that is not all of them, with it."""
        link = self.links.get(scale)
        if self.shifts is None or link is None or link.limit is None:
            return self.unshifted(), None
        shifts = scale * self.shifts
        share = ((link.limit / GAUSSIAN_SPREADS).square() / shifts.square().mean(0)).clamp_max(1)
        share = share.square()  # Where the link bends most draws, a Gaussian would blur that.
        centres = link.moved(self.outputs, (1 - share).sqrt() * shifts)
        return self.observation(centres), self.observation(centres + share.sqrt() * shifts)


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


def _run(shares: Sequence["MemberDraws"], batches: Sequence[Batch], start: int) -> Iterator[Drawn]:
    for share in shares:
        yield from share.at(batches, start)


def _mixture(drawn: Iterable[Drawn], scale: float, draws: Draws) -> Mixture:
    moved = Repeatable(lambda: map(partial(Drawn.shifted, scale=scale), drawn))
    if draws.model.is_dense:
        return Mixture(moved, draws.seed)
    if any(each.shifts is not None for each in drawn):
        if not isinstance((parts := list(moved))[0], Shifted.FAMILIES):
            return Mixture(parts, draws.seed)
        plain, ends = zip(*(each.around_gaussian(scale) for each in drawn), strict=True)
        whole = [end or own for end, own in zip(ends, plain, strict=True)]  # Chains have no shifts.
        return Shifted(parts, plain, draws.seed, whole if any(ends) else None)
    if draws.model.is_hand_written:  # Its outputs hold all that differs between its members.
        outputs = _joined([each.outputs for each in drawn], 0, spawn_seed(draws.seed, 2))
        return Mixture([draws.model.observation(outputs)], draws.seed)
    return Mixture(list(moved), draws.seed)


class MemberDraws:
    """One member's share. It copies what training changes, so that its draws stay as they are."""

    @torch.inference_mode(False)  # Derivatives cannot be taken through inference tensors.
    def __init__(self, sites: SiteDraws) -> None:
        member, count, seed, prior = sites.member, sites.count, sites.seed, sites.prior
        self.sites, self.model, self.guide = sites, member.model, member.guide
        frozen = {id(p) for p in self.model.parameters() if not p.requires_grad}
        state = [tensor for tensor in self.model.state() if id(tensor) not in frozen]
        self._bindings = Bindings(self.model, state)
        self._state = [tensor.detach().clone() for tensor in state]
        own = self.model.observation_state()
        self._noise_bindings = Bindings(self.model, own.values())
        self._noise = {name: tensor.detach().clone() for name, tensor in own.items()}
        if prior and (largest := self._noise.get("likelihood.log_largest")) is not None:
            largest.fill_(math.inf)  # The prior has not seen the targets.
        self._noise_draws = {} if prior else member.guide.likelihood_draws(count, seed)
        self._point = None
        if not (member.guide.has_spread or prior or self.model.is_hand_written):
            self._point = [w[None] for w in member.guide.mean_weights(list(self.model.sites))]
        self._shifts = sites.shifts if member.curvature and member.curvature.outputs.any() else None
        self._links = member.curvature.links if member.curvature else {}
        covered = sites.covered.uses if sites.covered else ()
        fitting = WEIGHT_BUDGET // (count * self.model.weight_count) if sites.keeps else 0
        self._few_rows = min(FEW_ROWS, fitting) if fitting and is_chain(self.model, covered) else 0

    def copies(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor of the model's that it has copied, and the copy."""
        yield from zip(self._bindings.values(), self._state, strict=True)
        yield from zip(self._noise_bindings.values(), self._noise.values(), strict=True)

    def at(self, batches: Sequence[Batch], start: int) -> Iterator[Drawn]:
        """The draws of the block at row `start`: all at once or, if they are dense, one by one."""
        model, seed, links = self.model, self.sites.seed, self._links
        batches = [to_device(x, model.device) for x in batches]
        runs: list[Run] = []
        if self.sites.one_by_one:
            shifts = self._shifts and self._shifts.one_by_one(*batches)
            for draw, values in enumerate(self.sites.groups()):
                own_seed, own = spawn_seed(seed, draw, start, 4), slice(draw, draw + 1)
                observation = partial(self._observation, own)
                with self._bindings.bound_to(self._state):
                    shift = self._checked(next(shifts)) if shifts else None
                outputs = self._outputs([values], batches, own_seed, runs)
                yield Drawn(outputs, shift, observation, links)
            return
        x = batches[0]
        if not batches[1:] and isinstance(x, Tensor) and x.dim() == 2 and len(x) <= self._few_rows:
            outputs, shift = self._through_chain(x)
        else:
            outputs = _precise(self._all_outputs(batches, seed, runs))
            with self._bindings.bound_to(self._state):
                shift = self._shifts.at(*batches, runs=runs) if self._shifts else None
            shift = None if shift is None else self._checked(shift)
        yield Drawn(outputs, shift, partial(self._observation, slice(None)), links)

    def _through_chain(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        model: Any = self.model
        model.frozen.check()
        with self._bindings.bound_to(self._state):
            outputs, shifts = through_chain(model.net, model.network_input(x), *self._by_site)
        outputs = self._checked(_precise(outputs)).expand(self.sites.count, -1, -1)
        if shifts is None or (curvature := self.sites.member.curvature) is None:
            return outputs, None
        return outputs, self._checked(_precise(shifts * curvature.outputs.to(shifts)))

    @cached_property
    def _by_site(self) -> tuple[Tensors, Tensors, Tensors]:
        """The draws, the means and the tangents, as `through_chain` takes them."""
        (values,) = self.sites.groups() if self._point is None else [self._point]
        drawn = dict(zip(self.model.sites, map(Tensor.contiguous, values), strict=True))
        if self._shifts is None or (covered := self.sites.covered) is None:
            return drawn, {}, {}
        tangents = covered.tangents(self._shifts.directions(range(self.sites.count)))
        return (
            drawn,
            covered.centre,
            dict(zip(covered.uses, map(Tensor.contiguous, tangents), strict=True)),
        )

    def with_own_rows(self, x: Tensor, candidates: Tensor) -> Any:
        """The observation of each draw at its own version `x` of some rows.

        Most versions pair values that never met in training, and the curvature would count that as
        more doubt on top of their spread. It is therefore taken at the best known of `candidates`.
        """
        sites, size, found, done = self.sites, 1 + math.isqrt(CROSSED_OUTPUTS // x.shape[1]), [], 0
        with self._bindings.bound_to(self._state):
            known = self._shifts.least_moved(candidates) if self._shifts else candidates[0]
        for values in map(sites.held, sites.groups()):
            draws = range(done, done := done + len(values[0]))
            directions = self._shifts.directions(draws) if self._shifts else None
            for at in (slice(start, start + size) for start in range(0, len(draws), size)):
                own, seed = x[draws[at]], spawn_seed(sites.seed, draws[at].start, 5)
                rows = own.flatten(0, 1).to(self.model.device)
                outputs = self._outputs([[value[at] for value in values]], [rows], seed)
                outputs = outputs.unflatten(1, own.shape[:2]).diagonal().movedim(-1, 0).clone()
                if self._shifts and directions is not None:
                    with self._bindings.bound_to(self._state):
                        shifts = self._checked(self._shifts.along(known, directions[at]))
                    outputs = moved(_precise(outputs), _precise(shifts), self._links.get(1.0))
                found.append(outputs)
        return self._observation(slice(None), torch.cat(found))

    def _all_outputs(self, batches: Sequence[Batch], seed: int, runs: list[Run]) -> Any:
        """A point estimate runs once, unless the model draws random numbers of its own."""
        sites, device = self.sites, self.model.device
        if self._point is not None:
            with seeded(seed, device):
                before = generator_state(device)
                once = self._outputs([self._point], batches, None, runs)
                if generator_state(device).equal(before):
                    return once.expand(sites.count, *once.shape[1:])
            runs.clear()  # They were cut to the size of one draw.
        return self._outputs(map(sites.held, sites.groups()), batches, seed, runs)

    def log_likelihood(self, x: Batch, y: Tensor, draws: int | None = None) -> LogLikelihood:
        """Under the first so many `draws`, or under all."""

        def each_draw() -> Iterator[Values]:
            for group in self.sites.groups():
                yield from zip(*group, strict=True)

        with self._bindings.bound_to(self._state):
            return self.model.log_likelihood(islice(each_draw(), draws), x, y)

    def _outputs(
        self,
        groups: Iterable[Values],
        batches: Sequence[Batch],
        seed: int | None,
        runs: list[Run] | None = None,
    ) -> Any:
        """The first group fills `runs`, which then hold what all draws share on these rows."""
        model, guide = self.model, None if self.sites.prior else self.guide
        covered = self.sites.covered.uses if self.sites.covered else ()
        runs, by_group = [] if runs is None else runs, []
        # The user's code may draw random numbers of its own.
        own_noise = (
            nullcontext() if model.is_built_in or seed is None else seeded(seed, model.device)
        )
        with torch.no_grad(), self._bindings.bound_to(self._state), model.predicting(), own_noise:
            for values in groups:
                if not runs:
                    pieces = (p for x in batches for p in blocks(x, model.rows_at_once(values, x)))
                    runs += [model.outputs_at(piece, guide, covered) for piece in pieces]
                by_group.append([run(values) for run in runs])
        return self._checked(_joined([_joined(each, 1) for each in by_group], 0))

    def _checked(self, outputs: Any) -> Any:
        """A class may be ruled out by a logit of minus infinity."""
        if isinstance(outputs, Stacked) or math.isfinite(total := outputs.sum().item()):
            return outputs
        rules_out = self.model.kind == "class" and not math.isnan(total)
        if (outputs.amax() if rules_out else outputs).isfinite().all():
            return outputs
        raise NonFiniteOutputError(
            "the model's output is not finite for some rows; "
            "their inputs are probably far outside the training data's range"
        )

    def _observation(self, draws: slice, outputs: Any) -> Any:
        """In float64 on the CPU, but for dense classes, which would take too much memory."""
        model = self.model
        outputs = outputs if model.is_dense and model.kind == "class" else _precise(outputs)
        noise = self._noise | {
            name: lined_up_with(outputs, values[draws])
            for name, values in self._noise_draws.items()
        }
        # A distribution may fail on parameters of two types.
        bound = [t.to(outputs if t.is_floating_point() else outputs.device) for t in noise.values()]
        with self._noise_bindings.bound_to(bound):
            return model.observation(outputs)


def _precise(outputs: Any) -> Any:
    return outputs.cpu().double() if isinstance(outputs, Tensor) else outputs


def _joined(outputs: list[Any], axis: int, seed: int = 0) -> Any:
    if isinstance(outputs[0], Stacked):  # It has one block of rows, so only draws are joined.
        return Stacked.joined(outputs, seed)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, axis)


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
