"""One-off looks at a user's network or likelihood, for faults that would not show in training."""

from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_mcd.guides.uses import UseRecorder
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.layers import evaluating
from pyro_mcd.notices import notify

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape")
_LINKS = ("Sigmoid", "Softmax")
_BOUNDED = (*_LINKS, "Softplus", "Relu", "Tanh", "Exp")


def check_network(model: BNN, x: Tensor, width: int) -> None:
    """Refuse a network that does not fit the data, and report one whose outputs are bounded."""
    try:
        with torch.enable_grad(), evaluating(model):
            output = model.outputs([w.detach().requires_grad_() for w in model.starts()], x[:2])
    except RuntimeError as error:
        raise ValueError(
            f"the network cannot take x as floats with rows of shape {tuple(x.shape[1:])}; "
            f"check its input width and type: {error}"
        ) from error
    kind, name = model.likelihood.kind, type(model.likelihood).__name__
    if output.shape[-1] != width:
        hint = " For one logit, pass likelihood='bernoulli'." * (kind == "class")
        raise ValueError(
            f"the network has {output.shape[-1]} output(s), but a {name} likelihood needs "
            f"{width} for this y.{hint}"
        )
    last = _last_operation(output)
    if last in _LINKS and kind in ("class", "binary"):
        raise ValueError(f"the network ends in a {last}, but must return logits: remove it")
    if last in _BOUNDED:
        notify(
            f"The network ends in a {last}, which bounds its outputs. The {name} likelihood reads "
            "them as standardised targets, logits or log rates, so you probably want it removed."
        )


def _last_operation(output: Tensor) -> str:
    node: Any = output.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return "" if node is None else node.name().partition("Backward")[0]


def check_likelihood(model: BNN, x: Tensor, width: int) -> None:
    with pyro.get_param_store().scope() as store, pyro.validation_enabled(False):
        model.likelihood(x.new_zeros(1, width))
    if store["params"]:
        raise ValueError(
            f"the likelihood calls pyro.param for {list(store['params'])}, which fit cannot "
            "train: make each an nn.Parameter of the likelihood"
        )


def input_site(model: BNN, x: Tensor) -> str | None:
    """The matrix that the network reads first, which may be frozen or declared last."""
    with torch.no_grad(), evaluating(model), UseRecorder() as recorder:
        for name, parameter in model.net.named_parameters("net"):
            if parameter.dim() > 1:
                recorder.watch(name, parameter)
        model.net(x[:2].clone())
    return next(iter(recorder.uses), None)
