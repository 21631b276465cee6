"""What is sampled: the potential energy of a `BNN`, or of a hand-written model."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pyro_mcd.data.problem import Problem
from pyro_mcd.guides.samples import SampleGuide, unflatten
from pyro_mcd.inference.engine.agreement import agree
from pyro_mcd.inference.engine.purity import habit_in
from pyro_mcd.inference.replica import EXPENSIVE_MULTIPLICATIONS, Replica
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import floats_as
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.bnn import as_network
from pyro_mcd.models.hand_written.model import constrained

# A likelihood's `logarithms` get this spread around their starting values.
LIKELIHOOD_PRIOR_STD = 2.0
_flat = nn.utils.parameters_to_vector


def point_estimates(model: Model) -> dict[str, Tensor]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def weak_priors(model: Any) -> list[str]:
    """The point estimates to which a sampler gives a prior of its own."""
    likelihood = model.likelihood
    names = (name for name in likelihood.logarithms if name not in likelihood.priors())
    return [
        f"likelihood.{name}" for name in names if f"likelihood.{name}" in point_estimates(model)
    ]


def multiplications(model: Model, problem: Problem) -> float:
    """About how many a pass over all the rows takes."""
    probe = problem.probe
    return problem.size * (probe.multiplications if probe else model.weight_count)


class Potential:
    """−log p(latents, data), for one flat vector of `size` numbers. `model` is the result's.

    `frame` has the numbers, beside the model and the rows, that say what a vector means. If it is
    `precise`, a network runs in float64.
    """

    # The guide and the `Schedule` of the short fits from which the chains start.
    GUIDE: ClassVar[str]
    START: ClassVar[dict[str, Any]]
    frame: Tensor
    _shapes: dict[str, tuple[int, ...]]
    # Whether all its code is this library's.
    is_ours = False
    # Whether the spread of each number in the warm-up is a good unit for it afterwards.
    has_steady_scales = True

    def __init__(self, model: Model, problem: Problem, precise: bool = False) -> None:
        self.model: Any = model
        self._running = model
        self.problem, self.x, self.y = problem, problem.x, problem.y

    @property
    def size(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self._shapes.values())

    @property
    def threads(self) -> int | None:
        """Torch's own threads pay only for a large step."""
        return 1 if multiplications(self.model, self.problem) < EXPENSIVE_MULTIPLICATIONS else None

    def starts(self, fits: Sequence[Replica]) -> Tensor:
        """A vector for each fit."""
        raise NotImplementedError

    def energy(self, flat: Tensor, x: Any, y: Tensor) -> Tensor:
        raise NotImplementedError

    def guide_of(self, chains: Tensor) -> SampleGuide:
        raise NotImplementedError

    def vectors_of(self, guide: Any) -> Tensor:
        """The inverse of `guide_of`."""
        raise NotImplementedError

    def finished_model(self, guide: SampleGuide) -> Model:
        """Ready to predict under this guide, in the user's units."""
        return self.model

    def habit(self, call: Callable[[], object]) -> str | None:
        """That of the user's code, in one `call` of the energy."""
        return None if self.is_ours else habit_in(call, self._running, ())

    def agrees(
        self, found: Sequence[Tensor], eager: Callable[[Tensor], Sequence[Tensor]], at: Tensor
    ) -> bool:
        """See `agree`. Rounding goes by the size of the model's values, and not the vector's."""
        origin = pad(self._origin().double(), (0, at.shape[-1] - self.size))
        return agree(found, lambda moved: eager((moved + origin).to(at)), at.double() - origin)

    def _origin(self) -> Tensor:
        """The vector at which the model's own values are zero."""
        return self.frame.new_zeros(self.size)


class NetworkPotential(Potential):
    """Its `frame` is the centre of the prior on the likelihood's parameters, which come last."""

    GUIDE = "map"
    START: ClassVar = {"steps": 4000, "batch_size": 128, "learning_rate": 0.01}
    # The weights of an idle unit seem free, and would take far too long a step when it wakes.
    has_steady_scales = False

    def __init__(self, model: Model, problem: Problem, precise: bool = False) -> None:
        super().__init__(model, problem)
        self._dtype = dtype = torch.float64 if precise else problem.like.dtype
        own = copy.deepcopy(model).double() if precise else copy.deepcopy(model)
        self._running = network = as_network(own, "this potential")
        learned = point_estimates(network)
        named = dict(zip(network.sites, network.initial_weights(), strict=True)) | learned
        self._shapes = {name: tuple(tensor.shape) for name, tensor in named.items()}
        self._learned, self._bindings = list(learned), Bindings(network, learned.values())
        self.frame = _flat([problem.like, *learned.values()]).detach().to(dtype)
        self.x = floats_as(self.x, dtype)
        self.y = self.y.to(dtype) if self.y.is_floating_point() else self.y
        self.is_ours, self._weak = model.is_all_ours, weak_priors(network)

    def starts(self, fits: Sequence[Replica]) -> Tensor:
        each = ([*fit.guide.parameters(), *point_estimates(fit.model).values()] for fit in fits)
        starts = torch.stack([*map(_flat, each)]).detach().to(self._dtype)
        # A fit that can pass through every target has no noise, and a chain would stick there.
        if (weights := self.model.weight_count) >= self.y.numel():
            starts[:, weights:] = self.frame
        return starts

    def energy(self, flat: Tensor, x: Any, y: Tensor) -> Tensor:
        values = unflatten(flat, self._shapes)
        learned = {name: values.pop(name) for name in self._learned}
        with self._bindings.bound_to([*learned.values()]):
            energy = -self._running.log_joint(values, x, y)
        centres = unflatten(self.frame, {name: self._shapes[name] for name in learned})
        for name in self._weak:
            energy = (
                energy + ((learned[name] - centres[name]) / LIKELIHOOD_PRIOR_STD).square().sum() / 2
            )
        return energy

    def guide_of(self, chains: Tensor) -> SampleGuide:
        return SampleGuide(chains.to(self.problem.like).contiguous(), self._shapes)

    def vectors_of(self, guide: Any) -> Tensor:
        return guide.values

    def finished_model(self, guide: SampleGuide) -> Model:
        for name, mean in unflatten(guide.values.mean((0, 1)), guide.shapes).items():
            self.model.get_parameter(name).data.copy_(mean)
        self.problem.restore_units(self.model)
        return self.model


class ModelPotential(Potential):
    """Its `frame` is the centre and the unit of a mean-field fit, since a model's may be any."""

    # A hierarchical model's MAP lies in the neck of its funnel.
    GUIDE = "mean-field"
    START: ClassVar = {"steps": 1500, "learning_rate": 0.03, "kl_warmup": 0.3}

    def __init__(self, model: Model, problem: Problem, precise: bool = False) -> None:
        super().__init__(model, problem)
        self._shapes = {name: tuple(site.start.shape) for name, site in model.sites.items()}

    def starts(self, fits: Sequence[Replica]) -> Tensor:
        factors: list[Any] = [list(fit.guide.get_submodule("factors").children()) for fit in fits]
        locs = torch.stack([_flat(f.loc for f in each) for each in factors]).detach()
        scales = torch.stack([_flat(f.log_scale for f in each) for each in factors]).detach()
        centre, unit = self.frame = torch.stack([locs.mean(0), scales.mean(0).exp()])
        return (locs - centre) / unit

    def _origin(self) -> Tensor:
        return -self.frame[0] / self.frame[1]

    def _unconstrained(self, flat: Tensor) -> dict[str, Tensor]:
        return unflatten(self.frame[0] + self.frame[1] * flat, self._shapes)

    def energy(self, flat: Tensor, x: Any, y: Tensor) -> Tensor:
        values, log_jacobians = {}, []
        for name, free in self._unconstrained(flat).items():
            site = self.model.sites[name]
            values[name] = constrained(site, free)
            if site.transform is not None:
                log_jacobians.append(site.transform.log_abs_det_jacobian(free, values[name]).sum())
        return -sum(log_jacobians, self.model.log_joint(values, x, y))

    @torch.no_grad()
    def guide_of(self, chains: Tensor) -> SampleGuide:
        free, sites = self._unconstrained(chains), self.model.sites
        return SampleGuide.of({name: constrained(sites[name], v) for name, v in free.items()})

    def vectors_of(self, guide: Any) -> Tensor:
        values, transforms = unflatten(guide.values, guide.shapes), self.model.transforms()
        free = {n: values[n] if t is None else t.inv(values[n]) for n, t in transforms.items()}
        return (SampleGuide.of(free).values - self.frame[0]) / self.frame[1]


def potential_class(problem: Problem) -> type[Potential]:
    return NetworkPotential if problem.hand_written is None else ModelPotential
