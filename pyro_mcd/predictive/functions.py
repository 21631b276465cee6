"""Posterior draws as fixed functions: torch modules, through which gradients reach the inputs."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical

from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.limits import check_numbers
from pyro_mcd.curvature.covariance import Curvature
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.batch import Batch, count_examples, parts
from pyro_mcd.models.hand_written.checks import elementwise
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.models.layers import differentiable
from pyro_mcd.predictive.draws import Member, SiteDraws, shares


class Functions(nn.Module):
    """Maps rows to (draws, rows), or (draws, rows, outputs), in the inputs' precision.

    `width` is the number of columns, if the inputs are a table.
    """

    def __init__(self, each: Sequence[nn.Module], targets: Targets, width: int | None) -> None:
        super().__init__()
        self.each, self.width = nn.ModuleList(each), width
        self.is_flat = targets.flat and targets.kind != "class"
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
        return values.squeeze(-1) if self.is_flat else values


def functions_of(
    members: Sequence[Member], curvatures: Sequence[Curvature], count: int, seed: int
) -> list[nn.Module]:
    """The draws that a prediction with this seed takes, if the members share them evenly."""
    check_numbers("the functions' weights", count, members[0].model.weight_count)
    # Otherwise they take turns by the seed, so that a lone draw is not always the first one's.
    first = spawn_seed(seed) % len(members) if count % len(members) else 0
    members, curvatures = ([*each[first:], *each[:first]] for each in (members, curvatures))
    found: list[nn.Module] = []
    for index, (member, own, own_seed, _) in enumerate(shares(members, count, seed)):
        groups = SiteDraws(member, own, own_seed, keep=False, prior=False).groups()
        weights = [torch.cat(site) for site in zip(*groups, strict=True)]
        if isinstance(member.model, HandWritten):
            found.append(_ModelFunctions(member.model, weights))
            continue
        curvature = curvatures[index] if curvatures else None
        found.append(_NetworkFunctions(member, weights, curvature, own_seed))
    return found


def _directions(curvature: Curvature, count: int, seed: int) -> Tensor:
    """In pairs, δ and −δ, as in `Shifts`."""
    drawn = curvature.draw(range(math.ceil(count / 2)), seed, alone=True)
    return torch.stack([drawn, -drawn], 1).flatten(0, 1)[:count]


def _held(tensors: Sequence[Tensor]) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(tensor.detach().clone(), False) for tensor in tensors)


class _NetworkFunctions(nn.Module):
    """net(x; w) + J(x) δ, for each w and δ."""

    informed: Tensor

    def __init__(
        self, member: Member, weights: Sequence[Tensor], curvature: Curvature | None, seed: int
    ) -> None:
        super().__init__()
        if member.network.replaced_dropout is not None:
            raise ValueError(
                "the network keeps dropout of its own, which no draw of the weights can hold "
                "fixed; adopt it with keep_dropout=False"
            )
        self.model = copy.deepcopy(member.network)
        self.model.reports_dropout = False
        self.weights, self.means, self.tangents = _held(weights), _held([]), _held([])
        if curvature is not None:
            self.register_buffer("informed", curvature.outputs.to(weights[0].device, copy=True))
            directions = _directions(curvature, len(weights[0]), seed)
            means = member.guide.mean_weights(list(self.model.sites))
            pieces = directions.to(means[0]).split([mean.numel() for mean in means], 1)
            pairs = zip(pieces, means, strict=True)
            self.means = _held(means)
            self.tangents = _held([piece.reshape(-1, *mean.shape) for piece, mean in pairs])
        self._is_mlp = self.model.is_built_in and len(weights) == len(
            [*self.model.net.parameters()]
        )
        if self._is_mlp:
            self.double()  # Optimisers of the inputs need the digits.

    def forward(self, x: Batch) -> Tensor:
        model, weights = self.model, list(self.weights)
        x = model.network_input(x)
        if self._is_mlp:
            mlp: Any = model.net
            return self._function_of(*mlp.draws(weights, x, [*self.means], [*self.tangents]))

        def shift(tangents: list[Tensor]) -> Tensor:
            return torch.func.jvp(lambda w: model.run(w, x), (list(self.means),), (tangents,))[1]

        with differentiable(model):
            output = self._each(lambda own: model.run(own, x), weights)
            shifts = self._each(shift, list(self.tangents)) if self.tangents else None
        if model.layout is not None and model.likelihood.kind == "class":
            return output
        if model.layout is not None:
            return model.likelihood.function_of(model.layout.by_element(output))[..., 0]
        return self._function_of(output, shifts)

    def _function_of(self, output: Tensor, shifts: Tensor | None) -> Tensor:
        shifted = output if shifts is None else output + shifts * self.informed
        return self.model.likelihood.function_of(shifted)

    def _each(self, function: Callable[[list[Tensor]], Tensor], stacked: list[Tensor]) -> Tensor:
        if self.model.vectorises and not torch.compiler.is_exporting():
            with suppress(RuntimeError):  # A real fault raises again in the loop.
                return torch.vmap(function)(stacked)
        return torch.stack([function(list(own)) for own in zip(*stacked, strict=True)])


class _ModelFunctions(nn.Module):
    """It runs the user's model, and so Pyro. What `torch.export` makes of it does not."""

    def __init__(self, model: HandWritten, values: Sequence[Tensor]) -> None:
        super().__init__()
        self.model, self.draws = copy.deepcopy(model), _held(values)

    def forward(self, x: Batch) -> Tensor:
        model, rows, found = self.model, count_examples(x), []
        y = model.example[1].new_ones(rows, *model.example[1].shape[1:])
        for own in zip(*self.draws, strict=True):
            values = dict(zip(model.sites, own, strict=True))
            observation = elementwise(model.run(values, x, y)[model.signature.observed]["fn"])
            labelled = isinstance(observation, Categorical | Bernoulli)
            value = observation.logits if labelled else observation.mean
            if not isinstance(observation, Categorical):
                value = value.expand(rows if model.signature.flat_y else y.shape)
            found.append(value.reshape(rows, -1))
        return torch.stack(found)
