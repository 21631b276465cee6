"""A view of the training rows, on the scale that the model sees."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.data.dataset import Dataset, Examples
from pyro_mcd.data.tables.table_inputs import TableInputs
from pyro_mcd.data.units import answers_in_own_units, resumed_units, target_scaling
from pyro_mcd.likelihoods.base import Kind, Likelihood, as_likelihood
from pyro_mcd.models.base import Found, Model
from pyro_mcd.models.batch import (
    ROW_BY_ROW,
    Batch,
    Epochs,
    count_examples,
    floats_as,
    parts,
    shuffled_rows,
    to_device,
)
from pyro_mcd.models.bnn import BNN, as_network
from pyro_mcd.models.frozen import spare_of
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.models.probe import MOST_ROWS, REFUSALS, MisfitError, Probe, try_out
from pyro_mcd.models.units import Scaling, Units

MOST_TRIED = 2 * 10**7


@dataclass(frozen=True, eq=False)
class Problem:
    """One data set to fit, with its seed. `x` and `y` are standardised, and placed as `like`.

    `hand_written` is the user's own model, if there is one, checked on these rows and untrained.
    The fields of `Units` make up its `units`.
    With `layers_by_type`, a layer whose type has no rule gets point estimates.
    """

    data: Dataset
    x_scaling: Scaling | None
    y_scaling: Scaling
    like: Tensor
    seed: int = 0
    probe: Probe | None = None
    hand_written: HandWritten | None = None
    follows_likelihood: bool = False
    in_own_units: bool = False
    layers_by_type: bool = False

    @classmethod
    def for_network(
        cls,
        data: Dataset,
        net: nn.Module | None,
        units: Units,
        device: torch.device,
        *,
        trains: bool = False,
        may_keep_units: bool = False,
    ) -> Self:
        """The built-in network trains in float32, whatever torch's default is."""
        types = [] if net is None else [p.dtype for p in net.parameters() if p.is_floating_point()]
        dtype = types[0] if types else torch.float32
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"the network is in {dtype}: pass net.float() and precision='bf16'")
        problem = cls(data, like=torch.empty(0, dtype=dtype, device=device), **units._asdict())
        if net is None:
            return problem
        x, y, _ = problem._probed_rows()
        try:
            probe = Probe.of(net, problem.network_x(x), device, trains=trains)
        except MisfitError as error:
            problem._explain(net, error)
            raise
        if may_keep_units and answers_in_own_units(probe, y, data.targets.layout, units.y_scaling):
            units = units.left_to_network()
        return replace(problem, probe=probe).in_units(units)

    def _probed_rows(self) -> Examples:
        """A sample, in the order in which the user's code would get it."""
        with seeded(0):
            if self.data.epochs:
                return next(self.data.batches(0)).take(slice(MOST_ROWS))
            rows = torch.randperm(self.size)[:MOST_ROWS].sort().values
        return Examples(self.data.x, self.data.y).take(rows)

    def _explain(self, net: nn.Module, error: MisfitError) -> None:
        """Raise a better error, if the rows show why the network cannot take a few of them."""
        data = self.data
        if isinstance(data.inputs, TableInputs):
            raise ValueError(
                f"{error}. The table became {len(data.inputs.bounded)} inputs, with one for "
                "each label and one more for each column that has gaps."
            ) from error
        # A loader's batch is sure to fit in memory, and so are small tables.
        if data.epochs or all(t.dim() <= 2 and t.numel() <= MOST_TRIED for t in parts(data.x)):
            try:
                with spare_of(net) as spare:
                    try_out(spare, self.x)
            except REFUSALS:
                return
            raise ValueError(
                f"the network runs on {count_examples(data.x)} rows together, but not on 2, "
                f"so it ties its rows to each other or fixes their number. {ROW_BY_ROW}"
            ) from error

    @property
    def units(self) -> Units:
        return Units(*(getattr(self, name) for name in Units._fields))

    def in_units(self, units: Units) -> Self:
        return replace(self, **units._asdict())

    @classmethod
    def for_model(cls, data: Dataset, model: HandWritten) -> Self:
        """With nothing standardised."""
        like = torch.empty(0, dtype=model.dtype, device=model.device)
        return cls(data, None, Scaling.unchanged(), like, hand_written=model)

    @classmethod
    def resumed(cls, data: Dataset, model: Model) -> Self:
        """For a fitted model, which gives up its units and is made ready for these rows."""
        if isinstance(model, HandWritten):
            problem = cls.for_model(data, model)
        else:
            network = as_network(model, "train_further")
            units = resumed_units(data, network.release_units())
            problem = cls.for_network(data, network.net, units, model.device, trains=True)
        model.take_rows(problem.total_weight(), Found(data.targets.layout, data.has_gaps))
        model.resume()
        return problem

    def for_likelihood(self, likelihood: str | Likelihood | None) -> Self:
        """With the targets in the units that naming this likelihood would have given them."""
        if not self.follows_likelihood or likelihood is None:
            return self
        chosen = as_likelihood(likelihood)
        if chosen.standardises_targets and not (
            chosen.tolerates_outliers and self.data.target_outliers
        ):
            return self
        return replace(self, y_scaling=target_scaling(self.data, chosen), follows_likelihood=False)

    @cached_property
    def x(self) -> Batch:
        return self.network_x(self.data.x)

    @cached_property
    def y(self) -> Tensor:
        return self._network_y(self.data.y)

    @property
    def size(self) -> int:
        return len(self.data)

    @property
    def kind(self) -> Kind:
        return self.data.targets.kind

    @property
    def columns(self) -> int:
        """As in `Targets`."""
        return self.data.targets.columns

    @property
    def weights(self) -> Tensor | None:
        return self.data.weights

    @property
    def has_validation(self) -> bool:
        return self.data.validation is not None

    @property
    def epochs(self) -> Epochs | None:
        return self.data.epochs and self._epoch

    def total_weight(self, rows: Tensor | None = None) -> float:
        """N, of all the rows or of these."""
        if rows is None:
            return self.data.total_weight
        return len(rows) if self.weights is None else float(self.weights[rows].sum())

    def batches(self, rows: Tensor | None, seed: int) -> Iterator[Examples]:
        """These rows, shuffled, or for None all of them."""
        if rows is None:
            return self._batches_of(self.data, seed)
        return map(Examples(self.x, self.y, self.weights).take, shuffled_rows(self.x, seed, rows))

    def held_out(self, rows: Tensor | None) -> Iterator[Examples]:
        """These rows or, for None, the user's validation rows."""
        if rows is not None:
            return iter([Examples(self.x, self.y, self.weights).take(rows)])
        assert self.data.validation is not None
        return self._batches_of(self.data.validation, 0)

    def _batches_of(self, data: Dataset, seed: int) -> Iterator[Examples]:
        batches = data.batches(seed)
        while True:
            with seeded(seed):  # A loader draws from torch's global generator.
                batch = next(batches, None)
            if batch is None:
                return
            yield self.scaled(batch)

    def scaled(self, rows: Examples) -> Examples:
        return Examples(self.network_x(rows.x), self._network_y(rows.y), rows.weights)

    def log_jacobians(self, observed: Tensor) -> Tensor:
        """What the user's units add to each row's log density, given its observed elements."""
        return -(observed * self.y_scaling.unit.log()).reshape(len(observed), -1).sum(1)

    @cached_property
    def total_log_jacobian(self) -> float:
        """The same for the whole training set."""
        logs = self.y_scaling.unit.log()
        return -float((self.data.target_moments.count * logs).sum()) if logs.any() else 0.0

    def network_x(self, x: Batch) -> Batch:
        if self.x_scaling is not None and isinstance(x, Tensor):
            x = self.x_scaling.apply(x)
        return to_device(floats_as(x, self.like.dtype), self.like.device)

    def restore_units(self, model: BNN) -> None:
        """Make a model that was trained on these rows take and give the user's units."""
        model.likelihood.limit_to(self.y)
        model.restore_units(self.units)

    def _network_y(self, y: Tensor) -> Tensor:
        if self.kind == "class":
            return y.to(self.like.device)
        return self.y_scaling.apply(y).to(self.like)

    def _epoch(self, number: int) -> Iterator[tuple[Batch, Tensor]]:
        assert self.data.epochs is not None
        for x, y in self.data.epochs(number):
            yield self.network_x(x), self._network_y(y)
