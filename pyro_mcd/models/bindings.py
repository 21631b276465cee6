"""Running a module with other tensors in place of its own."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Bindings:
    """Every place where `module` keeps each of `tensors`, tied ones included.

    This does the job of `torch.func.functional_call`, but searches the module once rather than
    on every call: that search costs as much as a small network's forward pass.
    """

    def __init__(self, module: nn.Module, tensors: Iterable[Tensor]) -> None:
        places = defaultdict(list)
        for part in module.modules():
            for table in (part._parameters, part._buffers):
                for key, tensor in table.items():
                    places[id(tensor)].append((table, key))
        self._places: list[list[tuple[dict[str, Any], str]]] = [places[id(t)] for t in tensors]

    def values(self) -> list[Tensor]:
        return [table[key] for (table, key), *_ in self._places]

    @contextmanager
    def bound_to(self, values: Sequence[Any]) -> Iterator[None]:
        own = self.values()
        try:
            self._put(values)
            yield
        finally:
            self._put(own)

    def _put(self, values: Sequence[Any]) -> None:
        for places, value in zip(self._places, values, strict=True):
            for table, key in places:
                table[key] = value


class Vacancies(Bindings):
    """The same for parameters that it takes out of `module`, which has them only while bound.

    In between, each layer has an attribute of the same shape that holds no numbers.
    """

    def __init__(self, module: nn.Module, tensors: Sequence[Tensor]) -> None:
        super().__init__(module, tensors)
        layers = {id(part._parameters): part for part in module.modules()}
        self._layers = [[layers[id(table)] for table, _ in places] for places in self._places]
        self._empty = [torch.empty_like(tensor, device="meta") for tensor in tensors]
        self._put(self._empty)

    def values(self) -> list[Tensor]:
        return self._empty

    def _put(self, values: Sequence[Any]) -> None:
        for layers, places, value in zip(self._layers, self._places, values, strict=True):
            for layer, (table, key) in zip(layers, places, strict=True):
                if values is self._empty:
                    table[key], vars(layer)[key] = None, value
                else:
                    table[key] = value
                    vars(layer).pop(key, None)
