"""A network that has its random weights only while it runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyro_mcd.models.bindings import Bindings


class Vacancies(Bindings):
    """Bindings of parameters that it takes out of `module`, which has them only while bound.

    In between, each layer has an attribute of the same shape that holds no numbers.
    """

    def __init__(self, module: nn.Module, tensors: Sequence[Tensor]) -> None:
        super().__init__(module, tensors)
        layers = {id(part._parameters): part for part in module.modules()}
        self._layers = [[layers[id(table)] for table, _ in places] for places in self._places]
        self._empty = [torch.empty_like(tensor, device="meta") for tensor in tensors]
        self._put(self._empty)

    def values(self) -> list[Tensor]:
        return self._values

    def _put(self, values: Any) -> None:
        self._values: list[Tensor] = values
        for layers, places, value in zip(self._layers, self._places, values, strict=True):
            for layer, (table, key) in zip(layers, places, strict=True):
                if values is self._empty:
                    table[key], layer.__dict__[key] = None, value
                else:
                    table[key] = value
                    layer.__dict__.pop(key, None)
