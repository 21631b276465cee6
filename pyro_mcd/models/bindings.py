"""Running a module with other tensors in place of its own."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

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
