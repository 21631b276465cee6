"""The user's rows, checked, with their form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd.data.arrays import Array, as_array, check_same_rows, index_of
from pyro_mcd.data.dependence import Dependence
from pyro_mcd.data.inputs import ArrayInputs, output_width
from pyro_mcd.data.pairing import split_off, with_targets, without_target
from pyro_mcd.data.scaling import Moments
from pyro_mcd.data.stream import DEFAULT_KEY, Stream
from pyro_mcd.data.tables.sanity_checks import check_totals
from pyro_mcd.data.tables.table_inputs import TableInputs, checked_table
from pyro_mcd.data.targets import Targets
from pyro_mcd.likelihoods.base import Kind
from pyro_mcd.models.batch import Batch, count_examples, take

Inputs = ArrayInputs | TableInputs
# From one process's value to those of all the processes.
Gather = Callable[[Any], list[Any]]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Checked rows in the user's units.

    `rows` is a DataFrame, or tensors. With a `stream` it is only the first batch, and `moments`
    describe all the inputs. `kept` has the rows' positions, if some had no target.
    """

    rows: Any
    y: Tensor
    inputs: Inputs
    targets: Targets
    stream: Stream | None = None
    moments: Moments | None = None
    kept: Array | None = None
    dependence: Dependence = field(default_factory=Dependence)

    @classmethod
    def of(
        cls,
        x: Any,
        y: Any,
        kind: Kind | None = None,
        net: nn.Module | None = None,
        *,
        form: tuple[Inputs, Targets] | None = None,
        gather: Gather | None = None,
    ) -> Self:
        """Rows for a likelihood of this `kind` and for `net`, or in an earlier fit's `form`."""
        if isinstance(x, DataLoader):
            if not isinstance(y, str | None):
                raise ValueError("a DataLoader holds its own targets: leave y out, or give its key")
            return cls._of_stream(Stream(x, y or DEFAULT_KEY), kind, net, form, gather)
        if y is None:
            raise ValueError("y is missing; it may be left out only if x is a DataLoader")
        x, y = split_off(x, y)
        x = x if form else without_target(x, y)
        if isinstance(form[0], TableInputs) if form else _is_table(x, net):
            return cls._of_table(x, y, kind, net, form)
        inputs = form[0] if form else ArrayInputs.of(x, net)
        rows = inputs.encode(x)
        check_same_rows(y, count_examples(rows), index_of(x))
        targets = form[1] if form else _targets(y, kind, net, rows)
        return cls(rows, targets.encode(y), inputs, targets)

    @classmethod
    def _of_table(
        cls,
        x: Any,
        y: Any,
        kind: Kind | None,
        net: nn.Module | None,
        form: tuple[Any, Targets] | None,
    ) -> Self:
        table = form[0].read(x) if form else checked_table(x)
        table, y, kept = with_targets(table, y)
        inputs = form[0] if form else TableInputs.of(table)
        targets = form[1] if form else _targets(y, kind, net, inputs.example())
        for name in inputs.names:
            check_totals(table[name], is_target=False)
        encoded = targets.encode(y)
        if targets.classes is None:
            columns = pd.DataFrame(encoded.numpy(), table.index, targets.names)
            for _, column in columns.rename(columns={0: "y"}).items():
                check_totals(column, is_target=True)
        return cls(table, encoded, inputs, targets, kept=kept)

    @classmethod
    def _of_stream(
        cls,
        stream: Stream,
        kind: Kind | None,
        net: nn.Module | None,
        form: tuple[Inputs, Targets] | None,
        gather: Gather | None,
    ) -> Self:
        """One pass counts the rows, and finds the classes and the units. Only targets are kept."""
        if form and isinstance(form[0], TableInputs):
            raise ValueError("the model was fitted on a DataFrame, so it cannot take a DataLoader")
        if stream.is_ordered:
            notify("The loader does not shuffle. If its rows are in some order, set shuffle=True.")
        inputs, first, moments, labels = form and form[0], None, None, []
        with seeded(0):
            for x, y in stream.every_row():
                inputs = inputs or ArrayInputs.of(x, net)
                rows = inputs.encode(x)
                check_same_rows(y, count_examples(rows), None)
                first = rows if first is None else first
                labels.append(as_array("y", y).copy())
                if isinstance(rows, Tensor) and inputs.are_real:
                    moments = Moments.of_inputs(rows).joined(moments)
        if inputs is None:
            raise ValueError("the loader is empty")
        y = np.concatenate(labels)
        if gather is not None and stream.is_sharded:
            ys, each_moments = zip(*gather((y, moments)), strict=True)
            # The sampler hands out rows in turn, and repeats a few at the end to come out even.
            y = np.stack(ys, 1).reshape(-1, *y.shape[1:])[: len(stream.loader.dataset)]  # type: ignore[arg-type]
            moments = moments and reduce(Moments.joined, each_moments)
        targets = form[1] if form else _targets(y, kind, net, first)
        return cls(first, targets.encode(y), inputs, targets, stream, moments)

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def x(self) -> Batch:
        return self.inputs.encode(self.rows) if isinstance(self.rows, pd.DataFrame) else self.rows

    @property
    def positions(self) -> Array:
        """Where each row was among those that the user gave."""
        return np.arange(len(self)) if self.kept is None else self.kept

    @property
    def table(self) -> Any:
        """The rows as a DataFrame, if they are a table."""
        plain = self.inputs.is_table and not isinstance(self.rows, pd.DataFrame)
        return self.inputs.read(self.rows) if plain else self.rows

    @property
    def labels(self) -> Any:
        """The targets as the user would give them."""
        classes = self.targets.classes
        return self.y.numpy() if classes is None else classes[self.y.long().numpy()]

    def epoch(self, number: int) -> Iterator[tuple[Batch, Tensor]]:
        assert self.stream is not None
        for x, y in self.stream.epoch(number):
            yield self.inputs.encode(x), self.targets.encode(y)

    def take(self, rows: Array) -> Self:
        taken = (
            self.rows.iloc[rows] if isinstance(self.rows, pd.DataFrame) else take(self.rows, rows)
        )
        kept, dependence = self.positions[rows], self.dependence.take(rows)
        return replace(self, rows=taken, y=self.y[rows], kept=kept, dependence=dependence)

    def depending(self, x: Any, groups: Any, time_ordered: Any) -> Self:
        """With the groups or the order of `x`, from which these rows were made."""
        rows = len(self) if self.kept is None else len(x)
        dependence = Dependence.of(x, self.positions, rows, groups, time_ordered)
        return replace(self, dependence=dependence)

    def training(self, rows: Array) -> Self:
        """Some of the rows, with a table's preprocessing learned from them alone."""
        data = self.take(rows)
        if not isinstance(self.inputs, TableInputs):
            return data
        with collected_notices():
            inputs = TableInputs.of(data.rows)
        if changed := sorted(set(inputs.names) ^ set(self.inputs.names)):
            notify(f"The columns {changed} are used in some training splits and not in others.")
        return replace(data, inputs=inputs)


def _targets(y: Any, kind: Kind | None, net: nn.Module | None, rows: Any) -> Targets:
    """A network may have outputs for classes that these rows lack."""
    targets = Targets.of(y, kind)
    if net is None or targets.kind != "class":
        return targets
    return targets.widened(y, output_width(net, take(rows, slice(2))))


def _is_table(x: Any, net: nn.Module | None) -> bool:
    """A user's network gets a complete, numeric DataFrame as it is, with every column."""
    if not isinstance(x, pd.DataFrame):
        return False
    return (
        net is None or any(t.kind not in "biuf" for t in x.dtypes) or bool(x.isna().any(axis=None))
    )
