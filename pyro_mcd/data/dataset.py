"""The user's rows, checked, with their form."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pyro_mcd.data.arrays import as_array, check_same_rows, index_of
from pyro_mcd.data.inputs import ArrayInputs
from pyro_mcd.data.stream import DEFAULT_KEY, Stream
from pyro_mcd.data.targets import Targets
from pyro_mcd.inference.replica import seeded
from pyro_mcd.inference.shard import Shard
from pyro_mcd.models.batch import Batch, count_rows, take
from pyro_mcd.models.likelihoods import Kind
from pyro_mcd.notices import notify
from pyro_mcd.tuning.problem import Moments

Inputs = ArrayInputs


@dataclass(frozen=True, eq=False)
class Dataset:
    """Checked rows in the user's units.

    With a `stream`, `rows` is only its first batch, and `moments` describe all its inputs.
    """

    rows: Any
    y: Tensor
    inputs: Inputs
    targets: Targets
    stream: Stream | None = None
    moments: Moments | None = None

    @classmethod
    def of(
        cls,
        x: Any,
        y: Any,
        kind: Kind | None = None,
        net: nn.Module | None = None,
        *,
        form: tuple[Inputs, Targets] | None = None,
        shard: Shard | None = None,
    ) -> Self:
        """Rows for a likelihood of this `kind` and for `net`, or in an earlier fit's `form`."""
        if isinstance(x, DataLoader):
            if not isinstance(y, str | None):
                raise ValueError("a DataLoader holds its own targets: leave y out, or give its key")
            return cls._of_stream(Stream(x, y or DEFAULT_KEY), kind, net, form, shard)
        if y is None:
            raise ValueError("y is missing; it may be left out only if x is a DataLoader")
        inputs = form[0] if form else ArrayInputs.of(x, net)
        rows = inputs.encode(x)
        check_same_rows(y, count_rows(rows), index_of(x))
        targets = form[1] if form else Targets.of(y, kind)
        return cls(rows, targets.encode(y), inputs, targets)

    @classmethod
    def _of_stream(
        cls,
        stream: Stream,
        kind: Kind | None,
        net: nn.Module | None,
        form: tuple[Inputs, Targets] | None,
        shard: Shard | None,
    ) -> Self:
        """One pass counts the rows, and finds the classes and the units. Only targets are kept."""
        if stream.is_ordered:
            notify("The loader does not shuffle. If its rows are in some order, set shuffle=True.")
        inputs, first, moments, labels = form and form[0], None, None, []
        with seeded(0):
            for x, y in stream.every_row():
                inputs = inputs or ArrayInputs.of(x, net)
                rows = inputs.encode(x)
                check_same_rows(y, count_rows(rows), None)
                first = rows if first is None else first
                labels.append(as_array("y", y).copy())
                if isinstance(rows, Tensor) and inputs.are_real:
                    moments = Moments.of_inputs(rows).joined(moments)
        if inputs is None:
            raise ValueError("the loader is empty")
        y = np.concatenate(labels)
        if shard is not None and stream.is_dealt:
            ys, each_moments = zip(*shard.gather((y, moments)), strict=True)
            # The sampler deals rows in turn, and repeats a few at the end to come out even.
            y = np.stack(ys, 1).reshape(-1, *y.shape[1:])[: len(stream.loader.dataset)]  # type: ignore[arg-type]
            moments = moments and reduce(Moments.joined, each_moments)
        targets = form[1] if form else Targets.of(y, kind)
        return cls(first, targets.encode(y), inputs, targets, stream, moments)

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def x(self) -> Batch:
        return self.rows

    @property
    def labels(self) -> Any:
        """The targets as the user would give them."""
        classes = self.targets.classes
        return self.y.numpy() if classes is None else classes[self.y.long().numpy()]

    def epoch(self, number: int) -> Iterator[tuple[Batch, Tensor]]:
        assert self.stream is not None
        for x, y in self.stream.epoch(number):
            yield self.inputs.encode(x), self.targets.encode(y)

    def take(self, rows: Any) -> Self:
        return replace(self, rows=take(self.rows, rows), y=self.y[rows])
