"""The two ways to run a network: our MLP, whose code is known, and a user's, whose code is not."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from pyro_mcd.models.batch import Batch
from pyro_mcd.models.layers import derived_tensors, dropping
from pyro_mcd.models.mlp import FEWEST_DRAWS, MLP
from pyro_mcd.models.probe import widths_of
from pyro_mcd.models.running import DropoutOff, SomeDropoutOff, run_network


class Runner:
    """For a user's network."""

    # Whether it is known to draw no random numbers and to take the same path for every input.
    is_built_in = False

    def __init__(self, net: Any) -> None:
        self.net = net
        self._derived = [(m, name, getattr(m, name)) for m, name in derived_tensors(net)]

    @contextmanager
    def running(self, replaced: Sequence[int] | None) -> Iterator[DropoutOff | None]:
        """All its own dropout is skipped, unless `replaced` lists the only calls that are to be."""
        try:
            if replaced is None:
                with DropoutOff() as dropout:
                    yield dropout
            else:
                with dropping(self.net), SomeDropoutOff(replaced) if replaced else nullcontext():
                    yield None
        finally:  # Or they would hold this call's graph, which cannot be copied.
            for layer, name, value in self._derived:
                setattr(layer, name, value)

    def output(self, x: Batch) -> Tensor:
        return run_network(self.net, x)

    def run_each(self, stacked: Sequence[Tensor], x: Batch) -> Tensor | None:
        """The outputs for many sets of weights, if there is a faster way than `vmap`."""
        return None

    def draws_at_once(self, stacked: Sequence[Tensor]) -> int:
        """For how many of these sets of weights the activations are held together."""
        return len(stacked[0])

    def widths(self, x: Batch) -> dict[str, int]:
        """How many numbers each matrix gives for one example, in the order of use."""
        return widths_of(self.net, x)

    def plain_module(self) -> nn.Module:
        """The network as a module that needs nothing of this library."""
        return self.net

    def saved_arguments(self) -> list[Any] | None:
        """What builds it again, or None if its code must be passed to `load`."""
        return None


class MLPRunner(Runner):
    is_built_in = True

    def running(self, replaced: Sequence[int] | None) -> Any:
        return nullcontext()

    def output(self, x: Batch) -> Tensor:
        return self.net(x)

    def run_each(self, stacked: Sequence[Tensor], x: Batch) -> Tensor | None:
        return self.net.run_each(stacked, x) if self._are_all(stacked) else None

    def draws_at_once(self, stacked: Sequence[Tensor]) -> int:
        count = len(stacked[0])
        return min(count, FEWEST_DRAWS) if stacked[0].is_cpu and self._are_all(stacked) else count

    def _are_all(self, stacked: Sequence[Tensor]) -> bool:
        return len(stacked) == len(list(self.net.parameters()))

    def widths(self, x: Batch) -> dict[str, int]:
        return {name: max(weight.shape) for name, weight in self.net.named_parameters()}

    def plain_module(self) -> nn.Module:
        return nn.Sequential(*self.net)

    def saved_arguments(self) -> list[Any]:
        return [self.net.widths, self.net.activation, self.net.gate, self.net.bins]


def runner_for(net: nn.Module) -> Runner:
    # A subclass may have any code in its forward pass.
    return MLPRunner(net) if type(net) is MLP else Runner(net)
