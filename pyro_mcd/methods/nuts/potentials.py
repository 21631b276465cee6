"""What NUTS samples: the potential energy of a `BNN`, or of a hand-written model."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyro_mcd.data.problem import Problem
from pyro_mcd.guides.samples import SampleGuide, unflatten
from pyro_mcd.inference.replica import Replica
from pyro_mcd.likelihoods.named import likelihood_name
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import floats_as, take
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.bnn import as_network
from pyro_mcd.models.hand_written.model import constrained
from pyro_mcd.models.layers import differentiable

# The likelihood's parameters are logarithms. Each gets this spread around its starting value.
LIKELIHOOD_PRIOR_STD = 2.0
JUDGED_ROWS = 100


def point_estimates(model: Model) -> dict[str, Tensor]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


class Potential:
    """−log p(latents, data), for one flat vector. `model` is untrained, and is the result's."""

    # The settings of the short fits from which the chains start.
    START: ClassVar[dict[str, Any]]
    # Whether "auto" may trace it, and then compile it.
    traces = compiles = False

    def __init__(self, model: Model, problem: Problem) -> None:
        self.model: Any = model
        self.problem, self.x, self.y = problem, problem.x, problem.y
        self.judged = slice(None, None, -(-problem.size // JUDGED_ROWS))

    def starts(self, fits: Sequence[Replica]) -> list[Tensor]:
        raise NotImplementedError

    def energy(self, flat: Tensor, x: Any, y: Tensor) -> Tensor:
        raise NotImplementedError

    def result(self, chains: Tensor) -> tuple[SampleGuide, Tensor]:
        """The draws as a guide, and the values on which their convergence is judged."""
        raise NotImplementedError

    def with_gradient(self, flat: Tensor, x: Any, y: Tensor) -> Tensor:
        with torch.enable_grad(), differentiable(self.model):
            leaf = flat.detach().requires_grad_()
            energy = self.energy(leaf, x, y)
            return torch.cat([energy.detach()[None], *torch.autograd.grad(energy, leaf)])


class NetworkPotential(Potential):
    START: ClassVar = {"guide": "map", "steps": 1000, "batch_size": 128, "learning_rate": 0.01}

    def __init__(self, model: Model, problem: Problem) -> None:
        super().__init__(model, problem)
        self._double = double = as_network(copy.deepcopy(model).double(), "this potential")
        learned = point_estimates(double)
        named = dict(zip(double.sites, double.initial_weights(), strict=True)) | learned
        self._shapes = {name: tuple(tensor.shape) for name, tensor in named.items()}
        self._bindings = Bindings(double, learned.values())
        self._centres = {name: value.detach().clone() for name, value in learned.items()}
        self.x = floats_as(self.x, torch.float64)
        self.y = self.y.double() if self.y.is_floating_point() else self.y
        self.traces = self.compiles = bool(model.is_built_in and likelihood_name(double.likelihood))

    def starts(self, fits: Sequence[Replica]) -> list[Tensor]:
        each = ([*fit.guide.parameters(), *point_estimates(fit.model).values()] for fit in fits)
        return [nn.utils.parameters_to_vector(tensors).detach().double() for tensors in each]

    def energy(self, flat: Tensor, x: Any, y: Tensor) -> Tensor:
        values = unflatten(flat, self._shapes)
        learned = {name: values.pop(name) for name in self._centres}
        with self._bindings.bound_to(list(learned.values())):
            trace = poutine.trace(poutine.condition(self._double, values)).get_trace(x, y)
        sites = [s for s in trace.nodes.values() if s["type"] == "sample"]
        terms = [-s["fn"].log_prob(s["value"]).sum() for s in sites if not site_is_subsample(s)]
        terms += [
            ((value - self._centres[name]) / LIKELIHOOD_PRIOR_STD).square().sum() / 2
            for name, value in learned.items()
        ]
        return torch.stack(terms).sum()

    @torch.no_grad()
    def result(self, chains: Tensor) -> tuple[SampleGuide, Tensor]:
        model, guide = self.model, SampleGuide(chains.to(self.problem.like), self._shapes)
        for name, mean in unflatten(guide.values.mean((0, 1)), guide.shapes).items():
            model.get_parameter(name).data.copy_(mean)
        x = take(self.problem.x, self.judged)
        draws = (unflatten(chain, guide.shapes) for chain in guide.values)
        outputs = torch.stack([model.outputs([d[site] for site in model.sites], x) for d in draws])
        self.problem.restore_units(model)
        return guide, outputs.log_softmax(-1) if self.problem.kind == "class" else outputs


class ModelPotential(Potential):
    """Its coordinates are in the units of a mean-field fit, since the model's own may be any."""

    # A hierarchical model's MAP lies in the neck of its funnel.
    START: ClassVar = {
        "guide": "mean-field",
        "steps": 1500,
        "learning_rate": 0.03,
        "kl_warmup": 0.3,
    }
    # Unlike a training step's, its rows never change, and tracing fails on a branch by a latent.
    traces = True

    def starts(self, fits: Sequence[Replica]) -> list[Tensor]:
        factors: list[Any] = [list(fit.guide.get_submodule("factors").children()) for fit in fits]
        flat = nn.utils.parameters_to_vector
        locs = torch.stack([flat(f.loc for f in each) for each in factors]).detach()
        scales = torch.stack([flat(f.log_scale for f in each) for each in factors]).detach()
        self._shapes = {factor.site.name: tuple(factor.loc.shape) for factor in factors[0]}
        self._centre, self._unit = locs.mean(0), scales.mean(0).exp()
        return list(((locs - self._centre) / self._unit).unbind())

    def _unconstrained(self, flat: Tensor) -> dict[str, Tensor]:
        return unflatten(self._centre + self._unit * flat, self._shapes)

    def energy(self, flat: Tensor, x: Any, y: Tensor) -> Tensor:
        values, log_jacobians = {}, []
        for name, free in self._unconstrained(flat).items():
            site = self.model.sites[name]
            values[name] = constrained(site, free)
            if site.transform is not None:
                log_jacobians.append(site.transform.log_abs_det_jacobian(free, values[name]).sum())
        return -sum(log_jacobians, self.model.log_joint(values, x, y))

    @torch.no_grad()
    def result(self, chains: Tensor) -> tuple[SampleGuide, Tensor]:
        model, x, y = self.model, take(self.x, self.judged), self.y[self.judged]
        free = self._unconstrained(chains)
        guide = SampleGuide.of({n: constrained(model.sites[n], v) for n, v in free.items()})
        places = torch.arange(chains.shape[:2].numel())
        terms = [model.row_terms(model.run(guide.at(place), x, y)) for place in places]
        densities = torch.stack(
            [t.log_probs().reshape(len(y), -1).sum(1) + rest for t, rest in terms]
        )
        densities = densities[:, densities.any(0)]  # A masked row's never varies.
        latents = (v for name, v in free.items() if model.sites[name].role == "latent")
        judged = [v.reshape(*chains.shape[:2], -1) for v in (densities, *latents)]
        return guide, torch.cat(judged, -1)
