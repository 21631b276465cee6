"""A posterior's mean as an ordinary torch module."""

import copy
from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.models.batch import standardised
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.layers import release_padding
from pyro_mcd.models.layout import Layout
from pyro_mcd.models.running import as_matrix
from pyro_mcd.models.units import Scaling

# Targets that lie this many of their own units from zero would lose their differences in float32.
FAR_UNITS = 1000


def needs_float64(centre: Tensor | None, unit: Tensor | float) -> bool:
    return centre is not None and bool((centre.abs() > FAR_UNITS * unit).any())


class Standardise(nn.Module):
    centre: Tensor
    unit: Tensor
    compression: Tensor | None

    def __init__(self, scaling: Scaling, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("centre", scaling.centre)
        self.register_buffer("unit", scaling.unit)
        self.register_buffer("compression", scaling.compression)
        self.network_dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return standardised(x, self.centre, self.unit, self.compression).to(self.network_dtype)


class InUsersUnits(nn.Module):
    """Runs `net`, keeps its first `columns` outputs, and gives them the targets' units."""

    centre: Tensor
    unit: Tensor

    def __init__(
        self, net: nn.Module, scaling: Scaling, columns: int, layout: Layout | None
    ) -> None:
        super().__init__()
        self.net, self.columns, self.output_layout = net, columns, layout
        self.keeps_float64 = needs_float64(scaling.centre, scaling.unit)
        self.register_buffer("centre", scaling.centre)
        self.register_buffer("unit", scaling.unit)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        output, layout = as_matrix(self.net(*args, **kwargs)), self.output_layout
        output = output[:, : self.columns] if layout is None else layout.by_element(output)[..., 0]
        output, dtype = output * self.unit + self.centre, output.dtype
        return output if self.keeps_float64 else output.to(dtype)


class Expected(nn.Module):
    """Runs `net`, and gives the expected observation, where that takes all of its outputs."""

    def __init__(self, net: nn.Module, likelihood: Likelihood, layout: Layout | None) -> None:
        super().__init__()
        self.net, self.likelihood, self.output_layout = net, likelihood, layout

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        output, layout = as_matrix(self.net(*args, **kwargs)), self.output_layout
        if layout is None:
            return self.likelihood.function_of(output)
        return self.likelihood.function_of(layout.by_element(output))[..., 0]


def plain_network(model: BNN, weights: Mapping[str, Tensor], columns: int) -> nn.Module:
    """The network with these weights, wrapped only as far as its units make necessary."""
    model = copy.deepcopy(model)
    model.frozen.unshare()  # The user may train what this returns.
    like = model.initial_weights()[0]
    likelihood = copy.deepcopy(model.likelihood)
    x_scaling, y_scaling, *_ = model.release_units()
    for site, value in weights.items():
        model.get_parameter(site).requires_grad_().data.copy_(value)
    for layer in model.net.modules():
        release_padding(layer)
    net = model.runner.plain_module()
    if x_scaling is not None:
        net = nn.Sequential(OrderedDict(standardise=Standardise(x_scaling, like.dtype), net=net))
    if not likelihood.location_is_mean:
        return Expected(net, likelihood, model.layout).to(like.device).eval()
    if (offset := likelihood.output_offset()) is not None:
        y_scaling = Scaling(offset, y_scaling.unit)
    rescales = y_scaling.centre.any() or (y_scaling.unit != 1).any()
    if rescales or (likelihood.standardises_targets and likelihood.width(columns) > columns):
        net = InUsersUnits(net, y_scaling, columns, model.layout)
    return net.to(like.device).eval()
