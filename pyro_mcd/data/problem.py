"""Training data on the scale that the network sees."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.dependence import Dependence
from pyro_mcd.data.folds import first_copies
from pyro_mcd.data.scaling import Scaling
from pyro_mcd.data.units import target_moments, target_scaling
from pyro_mcd.likelihoods.base import Kind, Likelihood, as_likelihood
from pyro_mcd.models.batch import Batch, Epochs, floats_as, shuffled_rows, take, to_device
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.models.layers import copied
from pyro_mcd.models.layout import Layout, is_observed
from pyro_mcd.models.profile import Profile
from pyro_mcd.models.roles import check_usable

# Inputs, targets, and weights unless they are all 1.
Rows = tuple[Batch, Tensor, Tensor | None]


@dataclass(frozen=True, eq=False)
class Problem:
    """Training rows in the user's units, and as `x` and `y`, standardised and placed as `like`.

    `columns` is as in `Targets`. With `given_epochs`, `given_x` is only the first batch.
    `hand_written` is the user's own model, if there is one, checked on these rows and untrained.
    """

    given_x: Batch
    given_y: Tensor
    kind: Kind
    columns: int
    x_scaling: Scaling | None
    y_scaling: Scaling
    like: Tensor
    profile: Profile | None = None
    given_epochs: Epochs | None = None
    dependence: Dependence = field(default_factory=Dependence)
    hand_written: HandWritten | None = None
    data: Dataset | None = None
    # Whether the targets' units follow a likelihood that is yet to be chosen.
    follows_likelihood: bool = False

    @classmethod
    def of(cls, data: Dataset, units: tuple[Scaling | None, Scaling], like: Tensor) -> Self:
        epochs, targets = None if data.stream is None else data.epoch, data.targets
        return cls(
            *(data.x, data.y, targets.kind, targets.columns, *units, like),
            given_epochs=epochs,
            dependence=data.dependence,
            data=data,
        )

    @property
    def layout(self) -> Layout | None:
        return None if self.data is None else self.data.targets.layout

    @property
    def weights(self) -> Tensor | None:
        return None if self.data is None else self.data.weights

    @property
    def has_validation(self) -> bool:
        return self.data is not None and self.data.validation is not None

    def for_likelihood(self, likelihood: str | Likelihood | None) -> Self:
        """With the targets in the units that naming this likelihood would have given them."""
        if not self.follows_likelihood or likelihood is None or self.data is None:
            return self
        chosen = as_likelihood(likelihood)
        if chosen.standardises_targets and not (
            chosen.tolerates_outliers and self.data.target_outliers
        ):
            return self
        return replace(self, y_scaling=target_scaling(self.data, chosen), follows_likelihood=False)

    def total_weight(self, rows: Tensor | None = None) -> float:
        """N, of all the rows or of these."""
        if self.weights is None:
            return self.size if rows is None else len(rows)
        return float((self.weights if rows is None else self.weights[rows]).sum())

    def batches(self, rows: Tensor | None, seed: int) -> Iterator[Rows]:
        """These rows, shuffled, or all of a loader's."""
        if rows is not None:
            return (self._rows(block) for block in shuffled_rows(self.x, seed, rows))
        assert self.data is not None
        return self._batches_of(self.data, seed)

    def held_out(self, rows: Tensor | None) -> Iterator[Rows]:
        """These rows or, for None, the user's validation rows."""
        if rows is not None:
            return iter([self._rows(rows)])
        assert self.data is not None and self.data.validation is not None  # noqa: PT018
        return self._batches_of(self.data.validation, 0)

    def _rows(self, rows: Tensor) -> Rows:
        return (
            take(self.x, rows),
            self.y[rows],
            None if self.weights is None else self.weights[rows],
        )

    def _batches_of(self, data: Dataset, seed: int) -> Iterator[Rows]:
        batches = data.batches(seed)
        while True:
            with seeded(seed):  # A loader draws from torch's global generator.
                batch = next(batches, None)
            if batch is None:
                return
            yield self.network_x(batch[0]), self._network_y(batch[1]), batch[2]

    @cached_property
    def total_log_jacobian(self) -> float:
        """The same for the whole training set."""
        if self.data is not None and self.layout is not None and self.log_jacobian:
            return self.log_jacobian * target_moments(self.data).count
        return self.log_jacobian * self.total_weight()

    def log_jacobians(self, y: Tensor) -> Tensor | float:
        """`log_jacobian` for each of these rows, which may differ in their number of elements."""
        if self.layout is None:
            return self.log_jacobian
        return self.log_jacobian * is_observed(y).flatten(1).sum(1).cpu()

    @cached_property
    def x(self) -> Batch:
        return self.network_x(self.given_x)

    @cached_property
    def y(self) -> Tensor:
        return self._network_y(self.given_y)

    @cached_property
    def first_copies(self) -> Array:
        """See `folds.first_copies`. A loader's rows are taken to be distinct."""
        streamed = self.given_epochs is not None
        return np.arange(self.size) if streamed else first_copies(self.given_x, self.given_y)

    @property
    def distinct_rows(self) -> Array:
        return np.flatnonzero(self.first_copies == np.arange(self.size))

    @property
    def size(self) -> int:
        return len(self.given_y if self.data is None else self.data)

    @property
    def epochs(self) -> Epochs | None:
        return None if self.given_epochs is None else self._epoch

    @property
    def log_jacobian(self) -> float:
        """What to add to the log density of a row, or a dense element, for the user's units."""
        return -float(self.y_scaling.unit.log().sum())

    def network_x(self, x: Batch) -> Batch:
        if self.x_scaling is not None and isinstance(x, Tensor):
            x = self.x_scaling.apply(x)
        return to_device(floats_as(x, self.like.dtype), self.like.device)

    def restore_units(self, model: BNN) -> None:
        """Make a model that was trained on these rows take and give the user's units."""
        device = self.like.device
        if self.x_scaling is not None:
            model.input_centre = self.x_scaling.centre.to(device, copy=True)
            model.input_unit = self.x_scaling.unit.to(device, copy=True)
            compression = self.x_scaling.compression
            model.input_compression = (
                None if compression is None else compression.to(device, copy=True)
            )
        centre, unit = self.y_scaling.centre, self.y_scaling.unit
        model.likelihood.restore_units(centre.to(device, copy=True), unit.to(device, copy=True))

    def _network_y(self, y: Tensor) -> Tensor:
        return (
            y.to(self.like.device)
            if self.kind == "class"
            else self.y_scaling.apply(y).to(self.like)
        )

    def _epoch(self, number: int) -> Iterator[tuple[Batch, Tensor]]:
        assert self.given_epochs is not None
        for x, y in self.given_epochs(number):
            yield self.network_x(x), self._network_y(y)


def as_problem(
    data: Dataset,
    net: nn.Module | None,
    units: tuple[Scaling | None, Scaling],
    device: torch.device,
) -> Problem:
    types = [] if net is None else [p.dtype for p in net.parameters() if p.is_floating_point()]
    dtype = types[0] if types else torch.float32
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"the network is in {dtype}: pass net.float() and precision='bf16'")
    like = torch.empty(0, dtype=dtype, device=device)
    problem = Problem.of(data, units, like)
    if net is None:
        return problem
    check_usable(net)
    sample = problem.network_x(take(data.x, slice(2)))
    return replace(problem, profile=Profile.of(copied(net).to(device), sample))
