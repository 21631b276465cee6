"""A whole posterior, with every member and its curvature, as one Pyro model and guide."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import get_plates
from torch import Tensor
from torch.distributions import constraints

from pyro_mcd._utils.plain import Tensors
from pyro_mcd._utils.turns import in_turn
from pyro_mcd.curvature.link import moved
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.base import Values
from pyro_mcd.models.batch import Batch, count_examples, to_device
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.hand_written.model import NoPriorDrawsError
from pyro_mcd.posterior.plain_network import needs_float64
from pyro_mcd.predictive.member import Member, padded, widest_shapes


class WholePosterior:
    """Under plates, every site has an axis for each, and the draws along them run together."""

    @torch.inference_mode(False)
    def __init__(self, members: Sequence[Member], targets: Targets) -> None:
        self._members, self._targets = [_MemberRun(m) for m in copy.deepcopy(members)], targets
        first = self._members[0]
        self._device = first.model.device
        self._shapes = widest_shapes([run.example for run in self._members])
        names = first.model.sites
        self._own = {name: name + "_" * (name in names) for name in ("member", "curvature", "mean")}

    @in_turn()
    def guide(self, x: Batch | None = None, y: Tensor | None = None) -> Tensors:
        """Its draws do not depend on the rows."""
        leading = _plate_shape()
        choices, noise = self._shared_sites(leading)
        groups = self._groups(choices)
        with poutine.block():
            drawn = [run.drawn(len(at), None if noise is None else noise[at]) for run, at in groups]
        values = {}
        for name, shape in self._shapes.items():
            value = self._site(name, drawn, groups).reshape(leading + shape)
            values[name] = pyro.sample(name, dist.Delta(value, event_dim=len(shape)))
        return values

    @in_turn()
    def model(self, x: Batch, y: Tensor | None = None) -> Tensor:
        leading, x = _plate_shape(), to_device(x, self._device)
        # `Predictive` masks the model. It wants fresh draws, not the targets echoed back.
        is_masked = poutine.get_mask() is False
        choices, noise = self._shared_sites(leading)
        groups, values = self._groups(choices), self._latent_sites(choices, leading)
        picked = [(run, run.own_part(values, at)) for run, at in groups]
        with poutine.block(), pyro.validation_enabled(False):
            parts = [
                run.observed(own, None if noise is None else noise[at], x)
                for (run, own), (_, at) in zip(picked, groups, strict=True)
            ]
        if not is_masked:
            priors = [run.log_priors(own) for run, own in picked]
            pyro.factor("log_prior", _in_order(priors, groups).reshape(leading))
        mean = _in_order([self._targets.like_means(mean) for mean, _ in parts], groups)
        mean = mean.reshape(leading[:-1] + mean.shape[1:])
        observation = _Observation(
            [each for _, each in parts], picked, groups, x, leading, self._targets, mean.dtype
        )
        with pyro.plate("data", count_examples(x), dim=-1):
            pyro.sample("y", observation, obs=None if is_masked else y)
            pyro.deterministic(self._own["mean"], mean, mean.dim() - max(1, len(leading)))
        return mean

    def _shared_sites(self, leading: torch.Size) -> tuple[Tensor, Tensor | None]:
        """The member and the curvature's noise, which have one law in the model and the guide."""
        count, noise = leading.numel(), None
        choices = torch.zeros(count, dtype=torch.long)
        if len(self._members) > 1:
            uniform = dist.Categorical(logits=torch.zeros(len(self._members)))
            choices = _flat(pyro.sample(self._own["member"], uniform), (), leading)
        if (curvature := self._members[0].curvature) is not None:
            standard = dist.Normal(torch.zeros_like(curvature.scale), 1.0).to_event(1)
            drawn = pyro.sample(self._own["curvature"], standard)
            noise = _flat(drawn, curvature.scale.shape, leading)
        return choices, noise

    def _latent_sites(self, choices: Tensor, leading: torch.Size) -> Tensors:
        """A hierarchy's sites depend on each other, so one draw of the prior serves them all."""
        groups = self._groups(choices)
        cache: Tensors = {}

        def from_prior(name: str) -> Tensor:
            if not cache:
                with poutine.block():
                    drawn = [run.drawn_from_prior(len(at)) for run, at in groups]
                cache.update({n: self._site(n, drawn, groups) for n in self._shapes})
            return cache[name]

        return {
            name: _flat(
                pyro.sample(name, _Latent(name, from_prior, leading, shape)), shape, leading
            )
            for name, shape in self._shapes.items()
        }

    def _site(self, name: str, drawn: Sequence[Tensors], groups: "Groups") -> Tensor:
        return _in_order([padded(each, name, self._shapes[name]) for each in drawn], groups)

    def _groups(self, choices: Tensor) -> "Groups":
        found = [(run, (choices == i).nonzero()[:, 0]) for i, run in enumerate(self._members)]
        return [(run, places) for run, places in found if len(places)]


class _MemberRun:
    """Draws of one member's sites, and its model under them, with gradients to the inputs."""

    def __init__(self, member: Member) -> None:
        self.model, self.guide, self.curvature = member.model, member.guide, member.curvature
        self.jacobian = member.jacobian() if member.curvature else None
        self.model.requires_grad_(False)
        self.example = self.drawn(1, None)

    def own_part(self, values: Tensors, places: Tensor) -> Tensors:
        """The draws at these places, without their padding."""
        within: dict[str, Any] = {
            name: [*map(slice, own.shape[1:])] for name, own in self.example.items()
        }
        return {name: values[name][places, *each] for name, each in within.items()}

    def drawn(self, count: int, noise: Tensor | None) -> Tensors:
        seed, names = _fresh_seed(), list(self.model.sites)
        values = self.guide.sampler(names, count, seed)(range(count))
        if self.jacobian is not None and noise is not None:
            values = self.jacobian.sites.moved(values, self._directions(noise))
        return dict(zip(names, values, strict=True)) | self.guide.likelihood_draws(count, seed)

    def drawn_from_prior(self, count: int) -> Tensors:
        """A noise level that was sampled has no prior here, so it stays as it was fitted."""
        try:
            values = self.model.prior_sampler(_fresh_seed())(range(count))
        except NoPriorDrawsError:  # `Predictive` needs a run without the guide, to find shapes.
            return self.drawn(count, None)
        noise = self.guide.likelihood_draws(count, _fresh_seed())
        return dict(zip(self.model.sites, values, strict=True)) | noise

    def each_draw(self, values: Tensors) -> list[Values]:
        return list(zip(*(values[name] for name in self.model.sites), strict=True))

    def log_priors(self, values: Tensors) -> Tensor:
        return torch.stack([self.model.log_prior(draw) for draw in self.each_draw(values)])

    def observed(self, values: Tensors, noise: Tensor | None, x: Batch) -> tuple[Tensor, Any]:
        """The expected observation, and the observation's distribution."""
        model, jacobian = self.model, self.jacobian
        latents: Values = [values[name] for name in model.sites]
        with model.predicting():
            outputs = model.outputs(jacobian.sites.held(latents) if jacobian else latents, x)
        if jacobian and self.curvature and noise is not None and self.curvature.outputs.any():
            directions = jacobian.sites.with_offsets(latents, self._directions(noise))
            with jacobian.differentiating(torch.is_grad_enabled()):
                shifts = jacobian.forward_by_any_means(model.network_input(x), directions)
            shifts = shifts * self.curvature.outputs.to(shifts.device)
            outputs = moved(outputs, shifts, self.curvature.link)
        state = model.observation_state()
        if isinstance(outputs, Tensor) and needs_float64(
            state.get("likelihood.centre"), state.get("likelihood.unit", 1.0)
        ):
            outputs = outputs.double()
        own = [
            values[name].reshape(len(outputs), *[1] * (outputs.dim() - 2), -1)
            if name in values
            else tensor
            for name, tensor in state.items()
        ]
        with Bindings(model, state.values()).bound_to(own):
            return model.function_of(outputs), model.observation(outputs)

    def _directions(self, noise: Tensor) -> Tensor:
        assert self.curvature is not None and self.jacobian is not None  # noqa: PT018
        return self.curvature.root_times(noise.clone()).to(self.jacobian.weights[0])


# Each member that was chosen, with the places of its draws among them all.
Groups = list[tuple[_MemberRun, Tensor]]


class _Latent(dist.TorchDistribution):
    """A site's share of a joint draw from the prior. The factor "log_prior" has the density."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(
        self, name: str, draw: Callable[[str], Tensor], leading: torch.Size, shape: torch.Size
    ) -> None:
        super().__init__(leading, shape, validate_args=False)
        self._name, self._draw = name, draw

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._draw(self._name).reshape(self.shape()).expand(self.shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return value.new_zeros(self.batch_shape)


class _Observation(dist.TorchDistribution):
    """The members' own distributions as one, over rows that have the shape of the targets."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.dependent

    def __init__(
        self,
        parts: Sequence[Any],
        values: Sequence[tuple[_MemberRun, Tensors]],
        groups: Groups,
        x: Batch,
        leading: torch.Size,
        targets: Targets,
        dtype: torch.dtype,
    ) -> None:
        self._parts, self._values, self._groups, self._x = parts, values, groups, x
        self._targets, self._dtype, self._encoded = targets, dtype, parts[0].batch_shape[1:]
        rows, *event = targets.like_targets(torch.empty(self._encoded, device="meta")).shape
        super().__init__(torch.Size((*leading[:-1], rows)), torch.Size(event), validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        each = [
            _in_order([part.sample() for part in self._parts], self._groups)
            for _ in range(math.prod(sample_shape))
        ]
        values = torch.stack(each).reshape(self.shape(sample_shape))
        return values.to(self._dtype) if values.is_floating_point() else values

    def log_prob(self, value: Tensor) -> Tensor:
        count = self.batch_shape[:-1].numel()
        is_shared = value.numel() == self._encoded.numel()
        y = value.reshape(1 if is_shared else count, *self._encoded).cpu()
        terms = []
        for part, (run, own), (_, at) in zip(self._parts, self._values, self._groups, strict=True):
            draws = run.each_draw(own)
            by_y = [
                run.model.log_likelihood(draws, self._x, each).by_row(part, slice(None))
                for each in (y if is_shared else y[at])
            ]
            terms.append(by_y[0] if is_shared else torch.stack(by_y).diagonal().T)
        return (
            _in_order(terms, self._groups).reshape(self.batch_shape).to(value.device, self._dtype)
        )


def _plate_shape() -> torch.Size:
    """The batch shape that the enclosing plates give a site."""
    sizes = {frame.dim: frame.size for frame in get_plates() if frame.vectorized}
    return torch.Size(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))


def _flat(value: Tensor, event: Sequence[int], leading: torch.Size) -> Tensor:
    """With one leading axis. `Predictive` replays values with axes of one in other places."""
    if value.numel() == leading.numel() * math.prod(event):
        return value.reshape(-1, *event)
    return value.expand(*leading, *event).reshape(-1, *event)


def _in_order(by_member: Sequence[Tensor], groups: Groups) -> Tensor:
    if len(by_member) == 1:
        return by_member[0]
    return torch.cat(list(by_member))[torch.cat([places for _, places in groups]).argsort()]


def _fresh_seed() -> int:
    """From torch's global generator, which is what `pyro.set_rng_seed` seeds."""
    return int(torch.randint(2**31, ()))
