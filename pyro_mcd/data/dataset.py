"""The user's rows, checked, with their form."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd.data.arrays import Array, as_array, check_same_rows, index_of
from pyro_mcd.data.dense import TargetOptions, check_not_inputs, dense_targets
from pyro_mcd.data.dependence import Dependence
from pyro_mcd.data.inputs import ArrayInputs, output_shape
from pyro_mcd.data.outliers import Outliers, find_outliers
from pyro_mcd.data.pairing import split_off, with_targets, without_target
from pyro_mcd.data.scaling import Moments
from pyro_mcd.data.stream import DEFAULT_KEY, Stream
from pyro_mcd.data.tables.sanity_checks import check_totals, rows_above_summaries
from pyro_mcd.data.tables.table_inputs import TableInputs, checked_table
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.batch import Batch, count_examples, floats_as, parts, shuffled_rows, take
from pyro_mcd.models.layers import copied
from pyro_mcd.models.layout import has_target, is_observed
from pyro_mcd.models.profile import Profile

Inputs = ArrayInputs | TableInputs
# From one process's value to those of all the processes.
Gather = Callable[[Any], list[Any]]
MAX_REPEATED_NUMBERS = 10**7


class DenseStream(NamedTuple):
    rows: int
    moments: Moments | None


@dataclass(frozen=True, eq=False)
class Dataset:
    """Checked rows in the user's units.

    `rows` is a DataFrame, or tensors. With a `stream` it is only the first batch, and `moments`
    describe all the inputs. If a stream's targets are dense, the same goes for `y` and `dense`.
    `kept` has the rows' positions among the `given_rows`, if some were set aside.
    """

    rows: Any
    y: Tensor
    inputs: Inputs
    targets: Targets
    stream: Stream | None = None
    moments: Moments | None = None
    kept: Array | None = None
    dependence: Dependence = field(default_factory=Dependence)
    given_rows: int | None = None
    weights: Tensor | None = None
    dense: DenseStream | None = None
    validation: "Dataset | None" = None
    # Whether these rows were taken from some whose targets were not all positive.
    reaches_zero: bool = False

    @classmethod
    def of(
        cls,
        x: Any,
        y: Any,
        options: TargetOptions = TargetOptions(),  # noqa: B008  (it is immutable)
        net: nn.Module | None = None,
        *,
        form: tuple[Inputs, Targets] | None = None,
        gather: Gather | None = None,
    ) -> Self:
        """Rows whose targets are read so, for `net`, or in an earlier fit's `form`."""
        if isinstance(x, DataLoader):
            if not isinstance(y, str | None):
                raise ValueError("a DataLoader holds its own targets: leave y out, or give its key")
            return cls._of_stream(Stream(x, y or DEFAULT_KEY), options, net, form, gather)
        if y is None:
            raise ValueError("y is missing; it may be left out only if x is a DataLoader")
        x, y = split_off(x, y)
        x = x if form else without_target(x, y)
        if isinstance(form[0], TableInputs) if form else _is_table(x, net):
            return cls._of_table(x, y, options, net, form)
        inputs = form[0] if form else ArrayInputs.of(x, net)
        rows = inputs.encode(x)
        check_same_rows(y, count_examples(rows), index_of(x))
        targets = form[1] if form else _targets(y, options, net, rows)
        return cls(rows, targets.encode(y), inputs, targets)

    @classmethod
    def _of_table(
        cls,
        x: Any,
        y: Any,
        options: TargetOptions,
        net: nn.Module | None,
        form: tuple[Any, Targets] | None,
    ) -> Self:
        given = len(x)
        if not form and (rows := rows_above_summaries(x)) < given:
            check_same_rows(y, given, index_of(x))
            x, y = x.iloc[:rows], y.iloc[:rows] if hasattr(y, "iloc") else y[:rows]
        table = form[0].read(x) if form else checked_table(x)
        table, y, kept = with_targets(table, y)
        inputs = form[0] if form else TableInputs.of(table)
        targets = form[1] if form else _targets(y, options, net, inputs.example())
        for column in inputs.columns if form else ():
            column.check_range(table[column.name])
        for name in inputs.names:
            check_totals(table[name])
        encoded = targets.encode(y)
        if targets.classes is None and targets.layout is None:
            columns = pd.DataFrame(encoded.numpy(), table.index, targets.names)
            for _, column in columns.rename(columns={0: "y"}).items():
                check_totals(column)
        return cls(table, encoded, inputs, targets, kept=kept, given_rows=given)

    @classmethod
    def _of_stream(
        cls,
        stream: Stream,
        options: TargetOptions,
        net: nn.Module | None,
        form: tuple[Inputs, Targets] | None,
        gather: Gather | None,
    ) -> Self:
        """One pass counts the rows, and finds the classes and the units. Only targets are kept."""
        if form and isinstance(form[0], TableInputs):
            raise ValueError("the model was fitted on a DataFrame, so it cannot take a DataLoader")
        if stream.is_ordered:
            notify("The loader does not shuffle. If its rows are in some order, set shuffle=True.")
        inputs, first, moments = form and form[0], None, None
        labels: list[Array] = []
        dense, count, y_moments = form[1] if form and form[1].layout else None, 0, None
        with seeded(0):
            for x, y in stream.every_row():
                inputs = inputs or ArrayInputs.of(x, net)
                rows = inputs.encode(x)
                check_same_rows(y, count_examples(rows), None)
                if first is None:
                    first = rows
                    dense = dense if form else _dense(y, options, net, rows, streamed=True)
                count += count_examples(rows)
                if dense is None or not labels:
                    labels.append(as_array("y", y).copy())
                if dense is not None and (own := Moments.of_elements(dense.encode(y).double())):
                    y_moments = own.joined(y_moments)
                if isinstance(rows, Tensor) and inputs.are_real:
                    moments = Moments.of_inputs(rows).joined(moments)
        if inputs is None:
            raise ValueError("the loader is empty")
        if dense is not None:
            if gather is not None and stream.is_sharded:
                count = len(stream.loader.dataset)  # type: ignore[arg-type]
                moments, y_moments = (_joined(gather(each)) for each in (moments, y_moments))
            whole = DenseStream(count, y_moments)
            return cls(first, dense.encode(labels[0]), inputs, dense, stream, moments, dense=whole)
        if len(shapes := {each.shape[1:] for each in labels}) > 1:
            raise ValueError(
                f"the batches' targets have the shapes {sorted(shapes)[:3]}. For sequences, make "
                "the network return (rows, length, 1)."
            )
        y = np.concatenate(labels)
        if gather is not None and stream.is_sharded:
            ys, each_moments = zip(*gather((y, moments)), strict=True)
            # The sampler hands out rows in turn, and repeats a few at the end to come out even.
            y = np.stack(ys, 1).reshape(-1, *y.shape[1:])[: len(stream.loader.dataset)]  # type: ignore[arg-type]
            moments = _joined(each_moments)
        targets = form[1] if form else _targets(y, options, net, first)
        return cls(first, targets.encode(y), inputs, targets, stream, moments)

    def __len__(self) -> int:
        return len(self.y) if self.dense is None else self.dense.rows

    @property
    def total_weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum())

    def batches(self, seed: int) -> Iterator[tuple[Batch, Tensor, Tensor | None]]:
        """Every row that has a target, shuffled unless a loader says otherwise, with its weight."""
        if self.stream is None:
            for rows in shuffled_rows(self.x, seed):
                weights = None if self.weights is None else self.weights[rows]
                yield take(self.x, rows), self.y[rows], weights
            return
        for x, y in self.stream.whole():
            x, y = self.inputs.encode(x), self.targets.encode(y)
            if (kept := has_target(y)).any():
                yield take(x, kept), y[kept], None

    @cached_property
    def x(self) -> Batch:
        if isinstance(self.inputs, TableInputs) and isinstance(self.rows, pd.DataFrame):
            return self.inputs.encode(self.rows, is_new=False)
        return self.rows

    @cached_property
    def is_positive(self) -> bool:
        """Like the set of classes, this describes the target, so every split of it agrees."""
        validated = self.validation is None or self.validation.is_positive
        return validated and not self.reaches_zero and bool((self.y > 0).all())

    @cached_property
    def input_outliers(self) -> list[Outliers]:
        if self.stream is not None or not self.inputs.is_table:
            return []
        assert isinstance(self.x, Tensor)
        bounded = self.inputs.bounded if isinstance(self.inputs, TableInputs) else None
        return [each for each in find_outliers(self.x) if not (bounded and bounded[each.column])]

    @cached_property
    def target_outliers(self) -> list[Outliers]:
        numeric = self.targets.classes is None and self.targets.layout is None
        return find_outliers(self.y) if numeric else []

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
        if classes is None:
            return self.y.numpy()
        known = is_observed(self.y).numpy()
        labels = classes[np.where(known, self.y.numpy(), 0).astype(int)]
        return labels if known.all() else np.where(known, labels, self.targets.ignore_index)

    def epoch(self, number: int) -> Iterator[tuple[Batch, Tensor]]:
        assert self.stream is not None
        for x, y in self.stream.epoch(number):
            yield self.inputs.encode(x), self.targets.encode(y)

    def take(self, rows: Array) -> Self:
        taken = (
            self.rows.iloc[rows] if isinstance(self.rows, pd.DataFrame) else take(self.rows, rows)
        )
        kept, dependence = self.positions[rows], self.dependence.take(rows)
        weights = None if self.weights is None else self.weights[rows]
        given = self.given_rows or len(self)
        return replace(
            self,
            rows=taken,
            y=self.y[rows],
            kept=kept,
            dependence=dependence,
            weights=weights,
            given_rows=given,
            reaches_zero=not self.is_positive,
        )

    def depending(self, x: Any, groups: Any, time_ordered: Any) -> Self:
        """With the groups or the order of `x`, from which these rows were made."""
        rows = self.given_rows or len(self)
        dependence = Dependence.of(x, self.positions, rows, groups, time_ordered)
        return replace(self, dependence=dependence)

    def for_network(self, options: TargetOptions, net: nn.Module | None) -> Self:
        """Dense targets with this network's layout. The rows of a comparison may differ in it."""
        if net is None:
            raise ValueError("an image or a sequence as a target needs a net= for every guide")
        output = output_shape(net, self.x)
        targets = dense_targets(
            self.y[:2].numpy(), output, options._replace(kind=self.targets.kind)
        )
        return replace(self, targets=targets)

    def repeated(self, relearns: bool = True) -> Self:
        """With whole-number weights turned into so many copies, unless those would be too many."""
        if (weights := self.weights) is None or (weights % 1).any():
            return self
        numbers = self.total_weight * sum(t[0].numel() for t in (*parts(self.x), self.y))
        if numbers > MAX_REPEATED_NUMBERS and weights.max() > 1:
            return self
        copies = np.arange(len(self)).repeat(weights.long())
        plain = replace(self, weights=None)
        return plain.training(copies) if relearns else plain.take(copies)

    def training(self, rows: Array) -> Self:
        """Some of the rows, with a table's preprocessing learned from them alone."""
        data = self.take(rows)
        if not isinstance(self.inputs, TableInputs):
            return data
        with collected_notices():
            inputs = TableInputs.of(data.rows)
        if changed := sorted(set(inputs.names) ^ set(self.inputs.names)):
            notify(f"The columns {changed} are used in some training splits and not in others.")
        validation = data.validation and replace(data.validation, inputs=inputs)
        return replace(data, inputs=inputs, validation=validation)


def _targets(y: Any, options: TargetOptions, net: nn.Module | None, rows: Any) -> Targets:
    """A network may have outputs for classes that these rows lack."""
    if (dense := _dense(y, options, net, rows)) is not None:
        return dense
    targets = Targets.of(y, options.kind, options.ignore_index)
    if net is None or targets.kind != "class":
        return targets
    return targets.widened(y, output_shape(net, rows)[-1])


def _dense(
    y: Any, options: TargetOptions, net: nn.Module | None, rows: Batch, streamed: bool = False
) -> Targets | None:
    """Unless y is one value, or a few columns, for each row."""
    if net is None or (array := as_array("y", y)).ndim < 2:
        return None
    output = output_shape(net, rows)
    if array.ndim > 2 and not output[0]:
        # The network refused these rows, and profiling it raises the error that says why.
        Profile.of(copied(net).cpu().float(), floats_as(rows, torch.float32))
    # One value for each step of a sequence looks like columns, which cannot have gaps.
    steps = any(part.dim() > 2 for part in parts(rows)) and pd.isna(array).any() and not streamed
    if max(len(output), array.ndim) == 2 and not steps:
        return None
    targets = dense_targets(array, output, options)
    check_not_inputs(take(rows, slice(8)), targets.encode(array[:8]), targets)
    return targets


def _joined(each: Sequence[Moments | None]) -> Moments | None:
    found = [moments for moments in each if moments is not None]
    return reduce(Moments.joined, found) if found else None


def _is_table(x: Any, net: nn.Module | None) -> bool:
    """A user's network gets a complete, numeric DataFrame as it is, with every column."""
    if not isinstance(x, pd.DataFrame):
        return False
    return (
        net is None or any(t.kind not in "biuf" for t in x.dtypes) or bool(x.isna().any(axis=None))
    )
