"""A block of rows whose mixture is already made, such as by a method that has a formula for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from pyro_mcd.models.log_likelihood import LogLikelihood
from pyro_mcd.predictive.draws import Compute, where_known
from pyro_mcd.predictive.mixture import Mixture


@dataclass(frozen=True)
class ReadyBlock:
    """A counterpart of `Block`. One draw has `width` means for each row."""

    rows: slice | Tensor
    mixture: Mixture
    width: int

    log_likelihood = masks = staticmethod(LogLikelihood)

    def by_element(self, compute: Compute, *targets: Tensor) -> Sequence[Tensor]:
        return where_known(compute, self.mixture, *targets)

    def row_size(self) -> int:
        return self.width
