"""What a row is, for each type of layer."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.guides.uses import Rows, UseRecorder, WeightUse
from pyro_mcd.models.layers import copied
from pyro_mcd.models.mlp import InputGate

# From a layer and the name of one of its parameters, to its rows and what each stands for.
Rule = Callable[[Any, str], tuple[Rows, str] | None]

_BIAS = Rows(), ""


def _linear(layer: nn.Module, name: str) -> tuple[Rows, str] | None:
    return {"weight": (Rows((-2,)), "input unit"), "bias": _BIAS}.get(name)


def _convolution(layer: Any, name: str) -> tuple[Rows, str] | None:
    ndim = len(layer.kernel_size) + 2
    rows = Rows.of_convolution(ndim, layer.groups, transposed=layer.transposed)
    return {"weight": (rows, "input channel"), "bias": _BIAS}.get(name)


def _embedding(layer: Any, name: str) -> tuple[Rows, str] | None:
    return {"weight": (Rows((-1,)), "token")}.get(name)


def _recurrent(layer: Any, name: str) -> tuple[Rows, str] | None:
    if name.startswith("weight_"):
        unit = "input" if name.startswith("weight_ih") else "hidden"
        return Rows((-2,)), f"{unit} unit, for all gates and steps"
    return _BIAS if name.startswith("bias_") else None


def _attention(layer: nn.MultiheadAttention, name: str) -> tuple[Rows, str] | None:
    if name == "in_proj_weight":
        return Rows((-2,), groups=3), "input unit of the query, key or value"
    if name.endswith("_proj_weight"):
        return Rows((-2,)), "input unit"
    return _BIAS if name in ("in_proj_bias", "bias_k", "bias_v") else None


def _registered(axes: dict[str, tuple[int, ...]], layer: Any, name: str) -> tuple[Rows, str] | None:
    if name not in axes:
        return None
    ndim = layer.get_parameter(name).dim()
    if not all(-ndim <= axis < ndim for axis in axes[name]):
        raise ValueError(
            f"{type(layer).__name__}.{name} is registered with the axes {axes[name]}, "
            f"but has {ndim}"
        )
    dims = tuple(sorted({axis % ndim - ndim for axis in axes[name]}))
    return Rows(dims), "registered row"


_BUILT_IN: dict[type, Rule] = {
    nn.Linear: _linear,
    nn.modules.conv._ConvNd: _convolution,
    nn.Embedding: _embedding,
    nn.EmbeddingBag: _embedding,
    nn.RNNBase: _recurrent,
    nn.RNNCellBase: _recurrent,
    nn.MultiheadAttention: _attention,
    InputGate: lambda layer, name: _BIAS,
}
REGISTERED: dict[type, Rule] = {}


def register_layer(layer_type: type[nn.Module], **row_axes: int | tuple[int, ...]) -> None:
    """Make your own type of layer random, by saying where the rows of its parameters lie.

    A row is all the weights that leave one input, which are kept or dropped together. The rule
    holds for the rest of the process, and subclasses of the layer inherit it.

    Args:
        layer_type: the layer's class, which is a subclass of `torch.nn.Module`.
        row_axes: for each parameter's name, the axis or axes along which one row extends. A
            parameter that is given `()` is random, but is never dropped. One that is not named
            gets a point estimate.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import torch
        >>> class Affine(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.weight = torch.nn.Parameter(torch.randn(3, 2))
        ...         self.bias = torch.nn.Parameter(torch.zeros(2))
        ...
        ...     def forward(self, x):
        ...         return x @ self.weight + self.bias
        >>> mcd.register_layer(Affine, weight=-1, bias=())
        >>> mcd.BNN(Affine()).summary()["rows"].to_dict()
        {'weight': 3, 'bias': 0}
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise TypeError(f"layer_type must be a subclass of torch.nn.Module, got {layer_type!r}")
    axes = {
        name: (dims,) if isinstance(dims, int) else tuple(dims) for name, dims in row_axes.items()
    }
    if not axes:
        raise ValueError("name at least one parameter, as in register_layer(Affine, weight=-1)")
    REGISTERED[layer_type] = partial(_registered, axes)


def rows_of(layer: nn.Module, name: str, by_type: bool = False) -> tuple[Rows, str] | None:
    """By the rule of the nearest class that has one or, unless `by_type`, by what it does."""
    # `weight_norm` and `spectral_norm` rescale these to make the weight, so their rows are its.
    derived = re.sub(r"_(v|orig)$", "", name)
    if layer._forward_pre_hooks and isinstance(vars(layer).get(derived), Tensor):
        name = derived
    elif name.endswith("_g") and isinstance(vars(layer).get(name[:-2]), Tensor):
        return None
    for kind in type(layer).__mro__:
        if rule := REGISTERED.get(kind) or _BUILT_IN.get(kind):
            return rule(layer, name)
    return None if by_type else _if_linear(layer, name)


def _if_linear(layer: nn.Module, name: str) -> tuple[Rows, str] | None:
    """For any layer that only hands its parameters to `linear`, as PyTorch Geometric's does."""
    own = sorted(layer.parameters(recurse=False), key=lambda parameter: -parameter.dim())
    if [parameter.dim() for parameter in own] not in ([2], [2, 1]) or layer._modules:
        return None
    # A layer that takes anything but one table may raise any error.
    with suppress(Exception), torch.no_grad(), seeded(0, own[0].device), UseRecorder() as recorder:
        spare = copied(layer, shared=own)
        x = torch.zeros(2, own[0].shape[1], dtype=own[0].dtype, device=own[0].device)
        recorder.watch(name, layer.get_parameter(name))
        spare.forward(x)
        match recorder.uses[name]:
            case [WeightUse("linear", 1 | 2 as place)]:
                return _linear(layer, "weight" if place == 1 else "bias")
    return None
