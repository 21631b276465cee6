"""One member's draws, and their outputs on some rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_mcd._utils.global_state import generator_state, seeded, spawn_seed
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.curvature.link import Link, moved
from pyro_mcd.models.base import Values
from pyro_mcd.models.batch import Batch, blocks, to_device
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.chain import is_chain, through_chain
from pyro_mcd.models.hand_written.families import Stacked
from pyro_mcd.models.log_likelihood import LogLikelihood
from pyro_mcd.predictive.member import WEIGHT_BUDGET, SiteDraws, lined_up_with

# Shifts count as Gaussian while a link's limit is this many of their standard deviations away.
GAUSSIAN_SPREADS = 3
# Draws that each have their own rows run together on all of those, up to this many outputs a run.
CROSSED_OUTPUTS = 2**12
# Up to this many rows, a chain of layers takes the path that has the least to set up.
FEW_ROWS = 16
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
        return self._checked(joined([joined(each, 1) for each in by_group], 0))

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


def joined(outputs: list[Any], axis: int, seed: int = 0) -> Any:
    if isinstance(outputs[0], Stacked):  # It has one block of rows, so only draws are joined.
        return Stacked.joined(outputs, seed)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, axis)
