"""The user's rows, checked and encoded."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from pyro_mcd.data.arrays import check_same_rows, index_of
from pyro_mcd.data.inputs import Inputs
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.likelihoods import Likelihood, as_likelihood


@dataclass(frozen=True, eq=False)
class Dataset:
    """Checked rows in the user's units, with their form."""

    x: Tensor
    y: Tensor
    inputs: Inputs
    targets: Targets

    @classmethod
    def of(cls, x: Any, y: Any, likelihood: str | Likelihood | None) -> Self:
        inputs = Inputs.of(x)
        x_values = inputs.encode(x)
        check_same_rows(y, len(x_values), index_of(x))
        targets = Targets.of(y, None if likelihood is None else as_likelihood(likelihood).kind)
        return cls(x_values, targets.encode(y), inputs, targets)

    def take(self, rows: Any) -> Self:
        return replace(self, x=self.x[rows], y=self.y[rows])

    @property
    def labels(self) -> Any:
        """The targets as the user would give them."""
        classes = self.targets.classes
        return self.y.numpy() if classes is None else classes[self.y.long().numpy()]
