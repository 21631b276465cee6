"""Posterior draws as fixed functions: torch modules, through which gradients reach the inputs."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.limits import check_numbers
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.curvature.link import Link, moved
from pyro_mcd.curvature.sites import CoveredSites
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.batch import Batch, parts, to_device
from pyro_mcd.models.layers import differentiable
from pyro_mcd.predictive.member import Member, shared_out


class Functions(nn.Module):
    """Maps rows to (draws, rows), or (draws, rows, outputs), in the inputs' precision.

    `width` is the number of columns, if the inputs are a table.
    """

    def __init__(self, each: Sequence[nn.Module], targets: Targets, width: int | None) -> None:
        super().__init__()
        self.each, self.targets, self.width = nn.ModuleList(each), targets, width
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Functions":
        return super().train(False)  # Its draws are fixed, also inside a module that trains.

    def forward(self, x: Batch) -> Tensor:
        if self.width is not None:
            if not isinstance(x, Tensor):
                raise TypeError(f"x must be a tensor, got {type(x).__name__}: use posterior.encode")
            x = x.unsqueeze(1) if x.dim() == 1 and self.width == 1 else x
            if x.dim() != 2 or x.shape[1] != self.width:
                raise ValueError(
                    f"x must have the shape (rows, {self.width}), but has {tuple(x.shape)}. "
                    "posterior.encode makes such a tensor of a table."
                )
        values, like = torch.cat([part(x) for part in self.each]), parts(x)[0]
        values = values.to(like.dtype if like.is_floating_point() else torch.get_default_dtype())
        return self.targets.like_means(values)


def functions_of(members: Sequence[Member], count: int, seed: int) -> list[nn.Module]:
    """The draws that a prediction with this seed takes, if the members share them evenly."""
    check_numbers("the functions' weights", count, members[0].model.weight_count)
    # Otherwise they take turns by the seed, so that a lone draw is not always the first one's.
    first = spawn_seed(seed) % len(members) if count % len(members) else 0
    return [
        _MemberFunctions(
            draws.member,
            draws.held([torch.cat(site) for site in zip(*draws.groups(), strict=True)]),
            draws.seed,
        )
        for draws in shared_out([*members[first:], *members[:first]], count, seed, stacked=True)
    ]


def _directions(curvature: Curvature, count: int, seed: int) -> Tensor:
    """In pairs, δ and −δ, as in `Shifts`."""
    drawn = curvature.draw(range(math.ceil(count / 2)), seed, alone=True)
    return torch.stack([drawn, -drawn], 1).flatten(0, 1)[:count]


def _held(tensors: Sequence[Tensor]) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(tensor.detach().clone(), False) for tensor in tensors)


class _MemberFunctions(nn.Module):
    """model(x; w) + J(x) δ, for each w and δ.

    A hand-written model runs Pyro. What `torch.export` makes of it does not.
    """

    informed: Tensor

    def __init__(self, member: Member, weights: Sequence[Tensor], seed: int) -> None:
        super().__init__()
        if getattr(member.model, "replaced_dropout", None) is not None:
            raise ValueError(
                "the network keeps dropout of its own, which no draw of the weights can hold "
                "fixed; adopt it with keep_dropout=False"
            )
        model: Any = copy.deepcopy(member.model)
        self.model = model
        self.weights, self.means, self.tangents = _held(weights), _held([]), _held([])
        self.link = _held([])
        if (curvature := member.curvature) is not None and curvature.outputs.any():
            self.register_buffer("informed", curvature.outputs.to(weights[0].device, copy=True))
            link = vars(curvature.link).values() if curvature.link else ()
            self.link = _held([each.to(weights[0].device) for each in link if each is not None])
            covered = member.covered()
            directions = _directions(curvature, len(weights[0]), seed).to(covered.weights[0])
            own = dict(zip(covered.uses, covered.tangents(directions), strict=True))
            self.means = _held(list(covered.centre.values()))
            self.tangents = _held(
                [
                    own[site] if site in own else mean.new_zeros(len(directions), *mean.shape)
                    for site, mean in covered.centre.items()
                ]
            )
        self._is_mlp = model.is_built_in and len(weights) == len([*model.net.parameters()])
        if self._is_mlp:
            self.double()  # Optimisers of the inputs need the digits.

    def forward(self, x: Batch) -> Tensor:
        model, weights, tangents = self.model, list(self.weights), list(self.tangents)
        x = to_device(x, weights[0].device)
        if self._is_mlp:
            x = model.network_input(x)
            outputs, shifts = model.net.draws(weights, x, list(self.means), tangents)
        else:
            with differentiable(model):
                outputs, shifts = model.outputs(weights, x), self._shifts(x) if tangents else None
        if shifts is not None:
            link = Link(*self.link) if self.link else None
            outputs = moved(outputs, shifts * self.informed, link)
        return model.function_of(outputs)

    def _shifts(self, x: Batch) -> Tensor:
        model, x = self.model, self.model.network_input(x)

        def outputs(weights: list[Tensor]) -> Tensor:
            values = CoveredSites(model, list(self.means)).values(weights)
            with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no forward derivative.
                return model.outputs_of_one(values, x)

        def shift(tangents: list[Tensor]) -> Tensor:
            return torch.func.jvp(outputs, (list(self.means),), (tangents,))[1]

        if all(mean.dim() <= 2 for mean in self.means) and not torch.compiler.is_exporting():
            with suppress(RuntimeError):  # A real fault raises again in the loop.
                return torch.vmap(shift)(list(self.tangents))
        return torch.stack([shift(list(own)) for own in zip(*self.tangents, strict=True)])
