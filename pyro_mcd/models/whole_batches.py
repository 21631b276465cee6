"""Noticing minibatches where a model has been told nothing of the data's size."""

import torch
from torch import Tensor

from pyro_mcd.models.batch import Batch, parts

# Far more than another order of the same rows changes a sum in float64.
TOLERANCE = 1e-9
# Rows that are replaced within this many calls, this many times running, are minibatches. One BNN
# may still be tried on a few rows, or be trained on one data set after another.
BRIEF_CALLS, BRIEF_BATCHES = 200, 4


class WholeBatches:
    """Such a model takes each batch for all the rows, which is wrong if they keep changing."""

    def __init__(self) -> None:
        self._last = torch.empty(0)
        self._calls = self._brief = 0

    def check(self, x: Batch, y: Tensor) -> None:
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            return
        sums = [part.detach().double().nan_to_num().abs().sum().cpu() for part in (*parts(x), y)]
        found = torch.stack([torch.tensor(len(y)).double(), *sums])
        if self._calls and not (
            found.shape == self._last.shape and found.allclose(self._last, TOLERANCE, 0)
        ):
            self._brief, self._calls = self._brief + 1 if self._calls < BRIEF_CALLS else 0, 0
        self._last, self._calls = found, self._calls + 1
        if self._brief >= BRIEF_BATCHES and self._calls == 1:
            raise ValueError(
                "this BNN has no data_size, so it takes each batch for all the rows, but its "
                "rows keep changing. Pass data_size=, the number of training "
                "rows, so that a minibatch counts as much as it should."
            )
