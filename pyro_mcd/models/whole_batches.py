"""Noticing minibatches where a model has been told nothing of the data's size."""

import torch
from torch import Tensor

from pyro_mcd.models.batch import Batch, parts

# Far more than another order of the same rows changes a sum in float64.
TOLERANCE = 1e-9


class WholeBatches:
    """Such a model takes each batch for all the rows, which is right only if none differs."""

    def __init__(self) -> None:
        self._first: Tensor | None = None

    def check(self, x: Batch, y: Tensor) -> None:
        if y.is_meta or torch.jit.is_tracing() or torch.compiler.is_compiling():
            return
        sums = [part.detach().double().nan_to_num().abs().sum().cpu() for part in (*parts(x), y)]
        found = torch.stack([torch.tensor(len(y)).double(), *sums])
        self._first = found if self._first is None else self._first
        if not found.allclose(self._first, TOLERANCE, 0):
            raise ValueError(
                "this BNN has no data_size, so it takes each batch for all the rows, but it has "
                "now been given other rows than before. Pass data_size=, the number of training "
                "rows, so that a minibatch counts as much as it should."
            )
