"""Posterior draws as fixed functions: torch modules, through which gradients reach the inputs."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.backends import mkldnn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.limits import check_numbers
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.link import Link, moved
from pyro_mcd.curvature.sites import CoveredSites, Use
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.batch import Batch, parts, rebuilt, to_device
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.chain import is_chain, through_chain
from pyro_mcd.models.layers import differentiable
from pyro_mcd.predictive.exporting import for_all_draws
from pyro_mcd.predictive.member import Member, SiteDraws, lined_up_with, shared_out

# A prediction of many outputs uses each δ for four draws. Among fewer functions than this, too many
# would then be alike, so each pair of them has its own.
FEW_FUNCTIONS = 10


class Functions(nn.Module):
    """Maps rows to (draws, rows), or (draws, rows, outputs), on their device, in their precision.

    `width` is the number of columns, if the inputs are a table. With `noise`, there is a second
    result, the standard deviation of an observation.
    """

    def __init__(
        self, each: Sequence[nn.Module], targets: Targets, width: int | None, noise: bool
    ) -> None:
        super().__init__()
        if noise and targets.classes is not None:
            raise ValueError("noise=True is for numeric targets; a classifier's logits say it all")
        self.each, self.targets, self.width, self.noise = nn.ModuleList(each), targets, width, noise
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Functions":
        return super().train(False)  # Its draws are fixed, also inside a module that trains.

    def forward(self, x: Batch) -> Tensor | tuple[Tensor, ...]:
        if self.width is not None:
            if not isinstance(x, Tensor):
                raise TypeError(f"x must be a tensor, got {type(x).__name__}: use posterior.encode")
            x = x.unsqueeze(1) if x.dim() == 1 and self.width == 1 else x
            if x.dim() != 2 or x.shape[1] != self.width:
                raise ValueError(
                    f"x must have the shape (rows, {self.width}), but has {tuple(x.shape)}. "
                    "posterior.encode makes such a tensor of a table."
                )
        like = parts(x)[0]
        dtype = like.dtype if like.is_floating_point() else None
        results = tuple(
            self.targets.like_means(torch.cat(values).to(like.device, dtype))
            for values in zip(*(part(x, self.noise) for part in self.each), strict=True)
        )
        return results if self.noise else results[0]


def functions_of(members: Sequence[Member], count: int, seed: int) -> list[nn.Module]:
    """The draws that a prediction with this seed takes, if there are enough for every member."""
    check_numbers("the functions' weights", count, members[0].model.weight_count)
    # Otherwise they take turns by the seed, so that a lone draw is not always the first one's.
    first = spawn_seed(seed) % len(members) if count < len(members) else 0
    shares = shared_out([*members[first:], *members[:first]], count, seed, stacked=True)
    return [_MemberFunctions(draws, count < FEW_FUNCTIONS) for draws in shares]


def _directions(draws: SiteDraws, curvature: Curvature, are_few: bool) -> Tensor:
    if draws.shifts is not None and not are_few:
        return draws.shifts.directions(range(draws.count))
    drawn = curvature.draw(range(math.ceil(draws.count / 2)), draws.seed, alone=True)
    return torch.stack([drawn, -drawn], 1).flatten(0, 1)[: draws.count]


def _held(tensors: Iterable[Tensor]) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(tensor.detach().clone(), False) for tensor in tensors)


class _MemberFunctions(nn.Module):
    """model(x; w) + J(x) δ, for each w and δ.

    A hand-written model runs Pyro. What `torch.export` makes of it does not.
    """

    informed: Tensor

    def __init__(self, draws: SiteDraws, are_few: bool) -> None:
        super().__init__()
        member, device = draws.member, draws.member.model.device
        if getattr(member.model, "replaced_dropout", None) is not None:
            raise ValueError(
                "the network keeps dropout of its own, which no draw of the weights can hold "
                "fixed; adopt it with keep_dropout=False"
            )
        model: Any = copy.deepcopy(member.model)
        self.model = model
        self.weights = _held(draws.held([*map(torch.cat, zip(*draws.groups(), strict=True))]))
        own_noise = member.guide.likelihood_draws(draws.count, draws.seed)
        self.noise_draws = _held(own_noise.values())
        self._noise = Bindings(model, map(model.observation_state().get, own_noise))
        self.means, self.tangents, self.link = _held([]), _held([]), _held([])
        self._uses: Mapping[str, Use] = {}
        if (curvature := member.curvature) is not None and curvature.outputs.any():
            self.register_buffer("informed", curvature.outputs.to(device, copy=True))
            link = vars(curvature.link).values() if curvature.link else ()
            self.link = _held(each.to(device) for each in link if each is not None)
            covered = member.covered()
            self._uses, self.means = covered.uses, _held(covered.centre.values())
            directions = _directions(draws, curvature, are_few).to(covered.weights[0])
            self.tangents = _held(covered.tangents(directions))
        self._is_chain = is_chain(model, self._uses)

    def forward(self, x: Batch, noise: bool) -> list[Tensor]:
        x = to_device(x, self.weights[0].device)
        if self._is_chain_for(x) or not torch.compiler.is_exporting():
            return self._results(x, noise)
        drawn = [*self.weights, *self.tangents, *self.noise_draws]
        own = set(map(id, drawn))
        shared = [t for t in (*self.parameters(), *self.buffers()) if id(t) not in own]
        bindings = Bindings(self, drawn + shared)

        def one_draw(drawn: list[Tensor], shared: list[Tensor], rows: list[Tensor]) -> list[Tensor]:
            with bindings.bound_to([tensor[None] for tensor in drawn] + shared):
                return [values[0] for values in self._results(rebuilt(x, rows), noise)]

        return for_all_draws(one_draw, drawn, shared, parts(x)) or self._results(x, noise)

    def _is_chain_for(self, x: Batch) -> bool:
        return self._is_chain and isinstance(x, Tensor) and x.dim() == 2

    def _results(self, x: Any, noise: bool) -> list[Tensor]:
        model, weights = self.model, list(self.weights)
        has_digits = parts(x)[0].dtype == torch.float64
        if self._is_chain_for(x):
            # Optimisers of the inputs need their digits. A server has the fit's precision.
            dtype = x.dtype if has_digits and not torch.compiler.is_exporting() else model.dtype
            x = x if model.input_scaling is None else model.input_scaling.apply(x)
            held = (model.sites, weights), (model.sites, self.means), (self._uses, self.tangents)
            named = ({n: t.to(dtype) for n, t in zip(*each, strict=False)} for each in held)
            model.frozen.check()
            outputs, shifts = through_chain(model.net, x.to(dtype), *named)
        else:
            with differentiable(model):
                outputs = model.outputs(weights, x)
                shifts = self._shifts(x) if self.tangents else None
        if shifts is not None:
            link = Link(*self.link) if self.link else None
            outputs = moved(outputs, shifts * self.informed, link)
        if isinstance(outputs, Tensor) and has_digits:  # The targets may be far from zero.
            outputs = outputs.double()
        by_draw = [lined_up_with(outputs, values) for values in self.noise_draws]
        # Pyro's checks read values, which export cannot.
        with self._noise.bound_to(by_draw), pyro.validation_enabled(False):
            means = model.function_of(outputs)
            if not noise:
                return [means]
            return [means, model.observation(outputs).variance.sqrt().to(means)]

    def _shifts(self, x: Batch) -> Tensor:
        model, x = self.model, self.model.network_input(x)
        covered = CoveredSites(model, list(self.means), self._uses)

        def outputs(weights: list[Tensor]) -> Tensor:
            return model.outputs_of_one(covered.values(weights), x)

        def shift(tangents: list[Tensor]) -> Tensor:
            # The fused kernels have no forward derivative.
            with sdpa_kernel(SDPBackend.MATH), mkldnn.flags(False, None, None, None):
                return torch.func.jvp(outputs, (covered.weights,), (tangents,))[1]

        if all(mean.dim() <= 2 for mean in covered.weights) and not torch.compiler.is_exporting():
            with suppress(RuntimeError):  # A real fault raises again in the loop.
                return torch.vmap(shift)(list(self.tangents))
        return torch.stack([shift(list(own)) for own in zip(*self.tangents, strict=True)])
