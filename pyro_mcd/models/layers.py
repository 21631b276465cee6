"""Which of a network's parameters become random, and what a row of each is."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pyro.nn import PyroModule
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from pyro_mcd.models.mlp import InputGate
from pyro_mcd.notices import notify

_POINT_ESTIMATED = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.PReLU)
_REFUSED = (
    nn.modules.conv._ConvNd,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.Embedding,
    nn.EmbeddingBag,
    nn.MultiheadAttention,
    nn.Bilinear,
)
_DROPOUT_FUNCTIONS = {
    "alpha_dropout",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "feature_alpha_dropout",
    "feature_dropout",
}


def random_parameters(net: nn.Module) -> dict[str, tuple[int, ...]]:
    """The row axes of each parameter that gets a prior, by name. A bias has none."""
    if any(isinstance(layer, PyroModule) for layer in net.modules()):
        raise ValueError(
            "the network is or holds a PyroModule. Pass a plain nn.Module, or keep your own "
            "Pyro model and train it with AutoDropout(model)."
        )
    rows: dict[str, tuple[int, ...]] = {}
    unexpected = []
    for name, parameter in net.named_parameters():
        path, _, kind = name.rpartition(".")
        layer = net.get_submodule(path)
        label = f"{path or 'net'!r} ({type(layer).__name__})"
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"the layer {label} is lazy: run the network once to give it a shape")
        if not parameter.requires_grad or isinstance(layer, _POINT_ESTIMATED):
            continue
        if isinstance(layer, _REFUSED):
            raise ValueError(
                f"the layer {label} is not supported: only Linear layers can be random. "
                "Freeze it with requires_grad_(False) to use it as it is."
            )
        if isinstance(layer, nn.Linear) and kind in {"weight", "bias"}:
            rows[name] = (-2,) if kind == "weight" else ()
        elif isinstance(layer, InputGate):
            rows[name] = ()
        else:
            unexpected.append(name)
    if not rows:
        raise ValueError("the network has no trainable Linear layer, so nothing can be uncertain")
    if unexpected:
        notify(f"The parameters {unexpected} belong to no known layer and get point estimates.")
    return rows


class DropoutOff(TorchFunctionMode):
    """Skips a network's own dropout, in modules and functions alike. The guide replaces it."""

    def __init__(self) -> None:
        super().__init__()
        self.found = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").removesuffix("_") in _DROPOUT_FUNCTIONS:
            self.found = True
            return args[0] if args else kwargs["input"]
        return func(*args, **kwargs)


def frozen_normalisers(net: nn.Module) -> list[nn.Module]:
    """The layers whose running statistics training must leave alone."""
    return [
        layer
        for layer in net.modules()
        if isinstance(layer, _NormBase)
        and not (layer.weight.requires_grad if layer.affine else layer.training)
    ]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each submodule has its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def reinitialise(net: nn.Module) -> None:
    """Give every layer that is wholly trainable fresh starting weights."""
    with torch.no_grad():
        for layer in net.modules():
            own = list(layer.parameters(recurse=False))
            reset = getattr(layer, "reset_parameters", None)
            if reset and own and all(parameter.requires_grad for parameter in own):
                reset()
