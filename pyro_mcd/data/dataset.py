"""The user's rows, checked, whether they are held as arrays or come from a loader."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd._utils.plain import digest
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dependence import Dependence
from pyro_mcd.data.fingerprint import fingerprint_of
from pyro_mcd.data.folds import first_copies
from pyro_mcd.data.inputs import ArrayInputs
from pyro_mcd.data.outliers import Outliers, find_outliers
from pyro_mcd.data.scaling import Moments
from pyro_mcd.data.stream import Stream
from pyro_mcd.data.tables.table_inputs import TableInputs
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.batch import Batch, Epochs, parts, shuffled_rows, take
from pyro_mcd.models.layout import has_target, is_observed

Inputs = ArrayInputs | TableInputs
MAX_REPEATED_NUMBERS = 10**7


class Examples(NamedTuple):
    """Some rows, with how many times each counts unless that is once."""

    x: Batch
    y: Tensor
    weights: Tensor | None = None

    def take(self, rows: Any) -> "Examples":
        weights = None if self.weights is None else self.weights[rows]
        return Examples(take(self.x, rows), self.y[rows], weights)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Checked rows in the user's units. `rows` is a DataFrame, or tensors.

    `positions` says where each row was among the `given_rows`, and `index` is the user's own for
    those, if they had one.
    """

    rows: Any
    y: Tensor
    inputs: Inputs
    targets: Targets
    positions: Array
    given_rows: int
    index: pd.Index | None = None
    weights: Tensor | None = None
    dependence: Dependence = field(default_factory=Dependence)
    validation: "Dataset | None" = None
    # Like the set of classes, these describe the target, so every split has them from the whole.
    whole_is_positive: bool = True
    whole_has_gaps: bool = False

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def x(self) -> Batch:
        if isinstance(self.inputs, TableInputs) and isinstance(self.rows, pd.DataFrame):
            return self.inputs.encode(self.rows, is_new=False)
        return self.rows

    @property
    def epochs(self) -> Epochs | None:
        """The batches of each epoch, if the rows are not held. `x` is then only the first."""
        return None

    def batches(self, seed: int) -> Iterator[Examples]:
        """Every row that has a target, shuffled unless a loader says otherwise."""
        return map(Examples(self.x, self.y, self.weights).take, shuffled_rows(self.x, seed))

    @property
    def total_weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum())

    @cached_property
    def input_moments(self) -> Moments:
        assert isinstance(self.x, Tensor)
        return Moments.of_inputs(self.x, self.weights)

    @cached_property
    def target_moments(self) -> Moments:
        return Moments.of_targets(self.y, self.weights)

    @cached_property
    def is_positive(self) -> bool:
        validated = self.validation is None or self.validation.is_positive
        return validated and self.whole_is_positive and not (self.y <= 0).any()

    @cached_property
    def has_gaps(self) -> bool:
        """Whether training will meet rows with only some of their targets."""
        return self.whole_has_gaps or not is_observed(self.y[has_target(self.y)]).all()

    @cached_property
    def input_outliers(self) -> list[Outliers]:
        if not self.inputs.is_table:
            return []
        assert isinstance(self.x, Tensor)
        bounded = self.inputs.bounded if isinstance(self.inputs, TableInputs) else None
        return [each for each in find_outliers(self.x) if not (bounded and bounded[each.column])]

    @cached_property
    def target_outliers(self) -> list[Outliers]:
        is_table = self.targets.classes is None and self.y.dim() == 2
        return find_outliers(self.y) if is_table else []

    @cached_property
    def first_copies(self) -> Array:
        """See `folds.first_copies`."""
        return first_copies(self.x, self.y)

    @property
    def distinct_rows(self) -> Array:
        return np.flatnonzero(self.first_copies == np.arange(len(self)))

    @cached_property
    def digest(self) -> str:
        """What a checkpoint knows these rows by."""
        weights = [] if self.weights is None else [self.weights]
        order = [torch.tensor(v) for v in vars(self.dependence).values() if v is not None]
        return digest(repr(self.y.shape), [*parts(self.x), self.y, *order, *weights])

    def fixed_rows(self, count: int) -> Examples:
        """At most so many, which are the same in every run and every process."""
        return Examples(self.x, self.y).take(slice(None, None, -(-len(self) // count)))

    @property
    def row_labels(self) -> pd.Index:
        """What the user calls each row."""
        return pd.Index(self.positions) if self.index is None else self.index[self.positions]

    @property
    def table(self) -> Any:
        """The rows as a DataFrame, if they are a table."""
        plain = self.inputs.is_table and not isinstance(self.rows, pd.DataFrame)
        return self.inputs.read(self.rows) if plain else self.rows

    @property
    def labels(self) -> Any:
        """The targets as the user would give them."""
        return self.targets.decode(self.y)

    def take(self, rows: Array) -> Self:
        is_frame = isinstance(self.rows, pd.DataFrame)
        return replace(
            self,
            rows=self.rows.iloc[rows] if is_frame else take(self.rows, rows),
            y=self.y[rows],
            positions=self.positions[rows],
            dependence=self.dependence.take(rows),
            weights=None if self.weights is None else self.weights[rows],
            whole_is_positive=self.is_positive,
            whole_has_gaps=self.has_gaps,
        )

    def with_labels(self) -> Self:
        """Without the rows whose whole target is ignored."""
        if (labelled := has_target(self.y).numpy()).all():
            return self
        if not labelled.any():
            raise ValueError("every element of y is ignored or missing")
        if self.targets.layout is None:
            count, label = (~labelled).sum(), self.targets.ignore_index
            notify(f"{count} rows are labelled {label}, and set aside.")
        return self.take(np.flatnonzero(labelled))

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
            inputs = replace(TableInputs.of(data.rows, data.y), missing=self.inputs.missing)
        if changed := sorted(set(inputs.names) ^ set(self.inputs.names)):
            notify(f"The columns {changed} are used in some training splits and not in others.")
        validation = data.validation and replace(data.validation, inputs=inputs)
        return replace(data, inputs=inputs, validation=validation)


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamedDataset(Dataset):
    """A loader's distinct rows, of which `rows` is the first batch. So is `y`, if it is dense."""

    stream: Stream
    x_moments: Moments | None
    y_moments: Moments | None

    @property
    def epochs(self) -> Epochs:
        return self._epoch

    def _epoch(self, number: int) -> Iterator[tuple[Batch, Tensor]]:
        return starmap(self._encoded, self.stream.epoch(number))

    def _encoded(self, x: Any, y: Any) -> tuple[Batch, Tensor]:
        return self.inputs.encode(x), self.targets.encode(y)

    def batches(self, seed: int) -> Iterator[Examples]:
        for x, y in starmap(self._encoded, self.stream.each_row_once()):
            if (kept := has_target(y)).any():
                yield Examples(x, y).take(kept)

    @cached_property
    def input_moments(self) -> Moments:
        assert self.x_moments is not None
        return self.x_moments

    @cached_property
    def target_moments(self) -> Moments:
        return self.y_moments or Moments.of_targets(self.y, None)

    @cached_property
    def has_gaps(self) -> bool:
        return not is_observed(self.y).all()

    @cached_property
    def input_outliers(self) -> list[Outliers]:
        return []

    @cached_property
    def first_copies(self) -> Array:
        return np.arange(len(self))

    @cached_property
    def digest(self) -> str:
        return self._fingerprint[0]

    def fixed_rows(self, count: int) -> Examples:
        return Examples(*self._fingerprint[1]).take(slice(count))

    @cached_property
    def _fingerprint(self) -> tuple[str, tuple[Batch, Tensor]]:
        return fingerprint_of(self.stream, self._encoded)
