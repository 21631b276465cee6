"""Keeping a posterior's latest draws, since making them costs more than predicting a few rows."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pyro_mcd.predictive.draws import Draws
from pyro_mcd.predictive.passes import DrawSource


class LatestDraws:
    """It holds one set of draws, and only while all that they were made from is as it was.

    The user may train a posterior's model and guide in place. A tensor's version counter would miss
    a write through `.data`, so their values are compared.
    """

    def __init__(self) -> None:
        self._key: tuple[int, int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def of(self, make: Callable[[int, int], DrawSource], count: int, seed: int) -> DrawSource:
        if self._key == (count, seed) and self._is_current():
            return self._draws
        draws = make(count, seed)
        # Draws that are too many to keep would save nothing. Another guide may read anything.
        if isinstance(draws, Draws) and all(
            s.sites.keeps and s.guide.is_pure for s in draws.shares
        ):
            self._hold(draws)
            self._key = count, seed
        return draws

    def _hold(self, draws: Draws) -> None:
        self._key, self._draws = None, draws
        guides = [module for share in draws.shares for module in share.guide.modules()]
        models = [module for share in draws.shares for module in share.model.modules()]
        self._tables = [table for module in guides + models for table in _tables(module)]
        self._entries = [*map(dict, self._tables)]
        own = (value for module in guides for table in _tables(module) for value in table.values())
        pairs = [(each, each.detach().clone()) for each in own if isinstance(each, Tensor)]
        pairs += [pair for share in draws.shares for pair in share.copies()]
        self._tensors, self._copies = [a for a, _ in pairs], [b for _, b in pairs]
        self._types = [tensor.dtype for tensor in self._tensors]

    def _is_current(self) -> bool:
        try:
            return (
                self._tables == self._entries
                and self._types == [tensor.dtype for tensor in self._tensors]
                and all(map(Tensor.equal, self._tensors, self._copies))
            )
        except (RuntimeError, ValueError):  # An array has been replaced, or is on another device.
            return False


def _tables(module: nn.Module) -> list[dict[Any, Any]]:
    own = module._parameters, module._buffers, module._modules
    return [vars(module), *own, module._forward_hooks, module._forward_pre_hooks]
