"""One-off looks at a user's network or likelihood, for faults that would not show in training."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import pyro
import torch
from torch import Tensor, nn

from pyro_mcd.guides.uses import CONVOLUTIONS, Use, UseRecorder
from pyro_mcd.models.batch import Batch, count_rows, describe, take
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.layers import evaluating
from pyro_mcd.models.running import DropoutOff, run_network
from pyro_mcd.notices import notify

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape")
_LINKS = ("Sigmoid", "Softmax")
_BOUNDED = (*_LINKS, "Softplus", "Relu", "Tanh", "Exp")


@contextmanager
def explaining_misfit(x: Batch) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"the network cannot take x as {describe(x)}; check its input width and type: {error}"
        ) from error


@dataclass(frozen=True)
class Survey:
    """What one row costs a network. `widths` has each matrix's outputs, in the order of reading."""

    widths: dict[str, int]
    multiplications: float
    starts_with_convolution: bool

    @classmethod
    def of(cls, net: nn.Module, x: Batch) -> Self:
        x = take(x, slice(2))
        rows = count_rows(x)
        unseen = torch.random.fork_rng(devices=[])
        with torch.no_grad(), unseen, evaluating(net), UseRecorder() as recorder, DropoutOff():
            for name, parameter in net.named_parameters():
                if parameter.dim() > 1:
                    recorder.watch(name, parameter)
            with explaining_misfit(x):
                run_network(net, x)
        reads = {n: [u for u in uses if _output_size(u)] for n, uses in recorder.uses.items()}
        reads = {name: uses for name, uses in reads.items() if uses}
        every = [use for uses in reads.values() for use in uses]
        return cls(
            {name: max(map(_output_size, uses)) // rows for name, uses in reads.items()},
            sum(map(_multiplications, every)) / rows,
            bool(every) and every[0].function in CONVOLUTIONS,
        )


def _output_size(use: Use) -> int:
    output = use.output[0] if isinstance(use.output, tuple) else use.output
    return output.numel() if isinstance(output, Tensor) else 0


def _multiplications(use: Use) -> int:
    if use.position == 0 or use.function.startswith("embedding"):
        return _output_size(use)
    if use.function in CONVOLUTIONS:
        transposed = "transpose" in use.function
        size = math.prod(use.input_shape) if transposed else _output_size(use)
        return size * math.prod(use.shape[1:])
    return math.prod(use.input_shape[:-1]) * math.prod(use.shape)


def check_network(model: BNN, x: Batch, width: int) -> None:
    """Refuse a network that does not fit the data, and report one whose outputs are bounded."""
    with torch.enable_grad(), evaluating(model), explaining_misfit(x):
        weights = [start.detach().requires_grad_() for start in model.starts()]
        output = model.outputs(weights, take(x, slice(2)))
    kind, name = model.likelihood.kind, type(model.likelihood).__name__
    if output.shape[-1] != width:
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
        model.likelihood(model.starts()[0].new_zeros(1, width))
    if store["params"]:
        raise ValueError(
            f"the likelihood calls pyro.param for {list(store['params'])}, which fit cannot "
            "train: make each an nn.Parameter of the likelihood"
        )
