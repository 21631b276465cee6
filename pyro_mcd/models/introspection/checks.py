"""One-off looks at a user's network or likelihood, for faults that would not show in training."""

from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_mcd._utils.notices import notify
from pyro_mcd.models.batch import Batch, take
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.layers import evaluating
from pyro_mcd.models.profile import explaining_misfit

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape")
_LINKS = ("Sigmoid", "Softmax")
_BOUNDED = (*_LINKS, "Softplus", "Relu", "Tanh", "Exp")


def check_network(model: BNN, x: Batch, width: int) -> None:
    """Refuse a network that does not fit the data, and report one whose outputs are bounded."""
    with torch.enable_grad(), evaluating(model), explaining_misfit(x):
        weights = [weight.detach().requires_grad_() for weight in model.initial_weights()]
        output = model.network_outputs(weights, take(x, slice(2)))
    kind, name = model.likelihood.kind, type(model.likelihood).__name__
    if model.layout is None and output.dim() > 2:
        raise ValueError(f"the network gives the shape {tuple(output.shape)}, but y is not dense")
    if model.layout is None and output.shape[-1] != width:
        one_logit = kind == "class" and output.shape[-1] == 1
        hint = " For one logit, pass likelihood='bernoulli'." * one_logit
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


def check_likelihood(model: BNN, width: int) -> None:
    with pyro.get_param_store().scope() as store, pyro.validation_enabled(False):
        model.likelihood(model.initial_weights()[0].new_zeros(1, width))
    if store["params"]:
        raise ValueError(
            f"the likelihood calls pyro.param for {list(store['params'])}, which fit cannot "
            "train: make each an nn.Parameter of the likelihood"
        )
