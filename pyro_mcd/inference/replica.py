"""One independent fit, and the record of its training."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from pyro.infer import ELBO
from torch import Tensor

from pyro_mcd.guides.fitted import FittedGuide
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import Batch, Epochs

# From this many multiplications in a forward pass, a step is arithmetic and no longer overhead:
# torch's threads pay, and replicas do not.
EXPENSIVE_MULTIPLICATIONS = 2e7


@dataclass(frozen=True, eq=False)
class Replica:
    """A model, its guide, and the data (or the examples at `indices`) that they are trained on.

    With `epochs` the batches come from there, and `x` is only the first of them, and
    `count` is the number of all. An example comes into batches in proportion to its weight.
    """

    model: Model
    guide: FittedGuide
    x: Batch
    y: Tensor
    seed: int
    indices: Tensor | None = None
    epochs: Epochs | None = None
    count: int | None = None
    weights: Tensor | None = None
    # One of Pyro's objectives, to take the ELBO's place.
    loss: ELBO | None = None
    # Those of a user's network, for one row. An MLP has one for each weight.
    multiplications: float | None = None

    @property
    def is_pure(self) -> bool:
        """Whether its step is a pure function of tensors and given noise."""
        return self.guide.is_pure and self.loss is None

    @property
    def size(self) -> int:
        return self.count or len(self.y if self.indices is None else self.indices)

    def is_small(self, batch_size: int) -> bool:
        per_row = self.multiplications or self.model.weight_count
        return per_row * min(batch_size, self.size) < EXPENSIVE_MULTIPLICATIONS

    def is_expensive(self, batch_size: int) -> bool:
        """Whether it is a network of the user's that is not small."""
        return self.multiplications is not None and not self.is_small(batch_size)


@dataclass(frozen=True, eq=False)
class Record:
    """What happened to a replica. `terms` holds each step's log-likelihood and KL.

    `validation` has the log density per validation row, by the step at which it was taken.
    """

    terms: NDArray[np.float64]
    mode: str
    seconds: float
    compile_seconds: float
    interrupted: bool = False
    failure: str | None = None
    per_example: tuple[str, ...] = ()
    validation: dict[int, float] = field(default_factory=dict)
