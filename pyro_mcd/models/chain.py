"""Every draw of a plain chain of layers, and its curvature's shifts, as a few matrix products.

`vmap` and `jvp` serve any network, but starting them takes longer than a small one's arithmetic.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_mcd._utils.plain import Tensors
from pyro_mcd.models.base import Model
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.mlp import MLP, Bins, Erf, InputGate

Elementwise = Callable[[Tensor], Tensor]

# Each activation, and its slope.
_ACTIVATIONS: dict[type, tuple[Elementwise, Elementwise]] = {
    Erf: (torch.erf, lambda units: (-units.square()).exp() * (2 / torch.pi**0.5)),
    nn.ReLU: (torch.relu, lambda units: units > 0),
    nn.SiLU: (functional.silu, lambda units: units.sigmoid() * (1 + units * (-units).sigmoid())),
    nn.Tanh: (torch.tanh, lambda units: 1 - units.tanh().square()),
}
_KNOWN = {*_ACTIVATIONS, nn.Linear, nn.Dropout, Bins, InputGate}


def is_chain(model: Model, covered: Collection[str] = ()) -> bool:
    """Whether none of its network's code is the user's, and each layer is random as a whole."""
    if not isinstance(model, BNN) or model.is_dense or model.replaced_dropout is not None:
        return False
    net: Any = model.net
    if type(net) not in (MLP, nn.Sequential) or not _KNOWN.issuperset(map(type, net)):
        return False
    if any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in net.modules()):
        return False
    by_layer = [{f"net.{n}.{p}" for p, _ in m.named_parameters()} for n, m in net._modules.items()]
    return sum(map(len, by_layer)) == len([*net.parameters()]) and all(
        own.isdisjoint(sites) or own.issubset(sites)
        for own in by_layer
        for sites in (model.sites, covered)
    )


def through_chain(
    net: Any, x: Tensor, drawn: Tensors, means: Tensors, tangents: Tensors
) -> tuple[Tensor, Tensor | None]:
    """The outputs of the `drawn` sites, and J(x) δ at the `means` if there are `tangents`.

    `x` is a table. Draws and tangents have a leading axis, and so have both results.
    """
    at_means, shifts, last = x, None, next(reversed(net._modules))
    for name, layer in net._modules.items():
        kind, is_shared = type(layer), at_means is x
        if kind in _ACTIVATIONS:
            activation, slope = _ACTIVATIONS[kind]
            shifts = None if shifts is None else shifts * slope(at_means)
            x = activation(x)
            at_means = x if is_shared or not tangents else activation(at_means)
        elif kind is Bins:
            at_means = x = layer(x)
        elif kind is not nn.Dropout:  # The guide has replaced that.
            own = {f"net.{name}.{k}": p for k, p in layer._parameters.items() if p is not None}
            apply = _linear if kind is nn.Linear else _gated
            is_random = (first := next(iter(own))) in drawn
            x = apply(x, *(map(drawn.get, own) if is_random else (p.to(x) for p in own.values())))
            if not tangents or (is_shared and not is_random):
                at_means = x
                continue
            centre = [means[site] if is_random else p.to(x) for site, p in own.items()]
            shifts = None if shifts is None else apply(shifts, centre[0])
            if first in tangents:
                added = apply(at_means, *map(tangents.get, own))
                shifts = added if shifts is None else shifts + added
            if name != last:
                at_means = apply(at_means, *centre)
    return x, shifts


def _gated(x: Tensor, gain: Any, *_: Any) -> Tensor:
    return x * gain.unsqueeze(-2)


def _linear(x: Tensor, weight: Any, bias: Any = None) -> Tensor:
    if weight.dim() == 2:
        return functional.linear(x, weight, bias)
    if x.dim() == 3:
        return x @ weight.mT if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)
    # Rows that all the draws share take one product.
    units = functional.linear(x, weight.flatten(0, 1), None if bias is None else bias.flatten())
    return units.view(-1, *weight.shape[:2]).transpose(0, 1)
