"""Trying a network on two examples: whether it takes them, and what each costs it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from pyro_mcd.guides.uses import CONVOLUTIONS, Use, UseRecorder
from pyro_mcd.models.batch import Batch, count_examples, describe, take
from pyro_mcd.models.layers import dropping, evaluating
from pyro_mcd.models.running import DropoutOff, NoTensorError, run_network


@contextmanager
def explaining_misfit(x: Batch) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, IndexError) as error:
        raise ValueError(
            f"the network cannot take x as {describe(x)}; check its input width and type: {error}"
        ) from error


def check_modes(spare: nn.Module, x: Batch) -> None:
    """Refuse a network that answers in one form in training mode, and in another otherwise."""

    def form() -> str | None:
        with suppress(Exception):  # Any other fault has a message of its own, later.
            try:
                return f"rows of shape {tuple(run_network(spare, x).shape[1:])}"
            except NoTensorError:
                return "something other than one tensor"
        return None

    with torch.no_grad(), torch.random.fork_rng(devices=[]), evaluating(spare), DropoutOff():
        evaluated = form()
        with dropping(spare):
            trained = form()
    if trained and evaluated and trained != evaluated:
        raise ValueError(
            f"the network gives {trained} in training mode, but {evaluated} in evaluation mode. "
            "It is trained in the first and predicts in the second, so make both return the same "
            "logits or means. For an auxiliary output, wrap it in a module whose forward returns "
            "`output[0] if self.training else output`."
        )


@dataclass(frozen=True)
class Profile:
    """`widths` has each matrix's outputs, in the order of use."""

    widths: dict[str, int]
    multiplications: float
    starts_with_convolution: bool

    @classmethod
    def of(cls, net: nn.Module, x: Batch) -> Self:
        x = take(x, slice(2))
        examples = count_examples(x)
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
            {name: max(map(_output_size, uses)) // examples for name, uses in reads.items()},
            sum(map(_multiplications, every)) / examples,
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
