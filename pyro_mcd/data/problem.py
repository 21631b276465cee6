"""Training data on the scale that the network sees."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.dependence import Dependence
from pyro_mcd.data.folds import first_copies
from pyro_mcd.data.scaling import Moments, Scaling
from pyro_mcd.data.tables.table_inputs import TableInputs
from pyro_mcd.likelihoods.base import Kind, Likelihood
from pyro_mcd.models.batch import Batch, Epochs, floats_as, take, to_device
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.models.layers import expects_own_scale
from pyro_mcd.models.profile import Profile
from pyro_mcd.models.roles import check_usable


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
        return len(self.given_y)

    @property
    def epochs(self) -> Epochs | None:
        return None if self.given_epochs is None else self._epoch

    @property
    def log_jacobian(self) -> float:
        """What to add to a standardised row's log density to have it in the user's units."""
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


def scalings(
    data: Dataset, net: nn.Module | None, likelihood: Likelihood, standardise: bool | None
) -> tuple[Scaling | None, Scaling]:
    """Those of x and y. Left to itself, it spares inputs that a network has expectations of."""
    x_scaling, y_scaling = None, Scaling.unchanged()
    if standardise is False:
        return x_scaling, y_scaling
    spared = standardise is None and net is not None and expects_own_scale(net)
    if data.inputs.are_real and not spared:
        assert isinstance(data.x, Tensor)
        x_scaling = Scaling.of("x", data.moments or Moments.of_inputs(data.x))
    if x_scaling is not None and isinstance(data.inputs, TableInputs):
        # Dividing a rare category's indicator by its spread would make it the largest input.
        spare = torch.tensor(data.inputs.bounded) & x_scaling.unit.isfinite()
        x_scaling = Scaling(x_scaling.centre, x_scaling.unit.masked_fill(spare, 1.0))
    if data.targets.kind == "real" and likelihood.standardises_targets:
        y_scaling = Scaling.of("y", Moments.of(data.y))
    return x_scaling, y_scaling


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
    epochs = None if data.stream is None else data.epoch
    targets = data.targets
    problem = Problem(
        data.x, data.y, targets.kind, targets.columns, *units, like, None, epochs, data.dependence
    )
    if net is None:
        return problem
    check_usable(net)
    sample = problem.network_x(take(data.x, slice(2)))
    return replace(problem, profile=Profile.of(copy.deepcopy(net).to(device), sample))
