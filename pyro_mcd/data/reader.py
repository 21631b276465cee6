"""Choosing how rows are encoded, for the network or the model that will get them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.data.arrays import Array, as_array, column_names, is_more_than_numbers
from pyro_mcd.data.dataset import Inputs
from pyro_mcd.data.dense import TargetOptions, check_not_inputs, dense_targets
from pyro_mcd.data.for_model import encoders_for
from pyro_mcd.data.inputs import ArrayInputs
from pyro_mcd.data.one_hot import one_hot_axis
from pyro_mcd.data.tables.table_inputs import TableInputs, checked_table
from pyro_mcd.data.targets import Targets, check_one_kind
from pyro_mcd.likelihoods.base import Kind
from pyro_mcd.models.batch import Batch, parts, take
from pyro_mcd.models.probe import Probe, output_shape


@dataclass(frozen=True)
class Reader:
    """The user's `net` or `model`, if any, or else the `inputs` and `targets` of an earlier fit.

    The labels of a network that is already `trained` are the indices of its outputs, whichever
    of them occur.
    """

    options: TargetOptions = TargetOptions()  # noqa: RUF009  (it is immutable)
    net: nn.Module | None = None
    model: Callable[..., Any] | None = None
    trained: bool = False
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    inputs: Inputs | None = None
    targets: Targets | None = None

    def encoded(self, x: Any, y: Any, lacks_targets: bool) -> tuple[Any, Tensor, Inputs, Targets]:
        """The start of a `Dataset`. It `lacks_targets` if rows were set aside for having none."""
        inputs, targets = self.inputs, self.targets
        if self.model is not None:
            inputs, targets = encoders_for(
                self.model, x, y, self.device, trained=self.trained, lacks_targets=lacks_targets
            )
        rows: Any
        # A user's network gets a complete, numeric DataFrame as it is, with every column.
        is_table = isinstance(x, pd.DataFrame) if self.net is None else is_more_than_numbers(x)
        if inputs is None and is_table:
            rows = checked_table(x)
            with collected_notices():  # The encoder that has seen the targets gives them.
                example = torch.empty(0) if self.net is None else TableInputs.of(rows).example()
            targets = self.dense_targets(y, example) or self.column_targets(y, example)
            return rows, (encoded := targets.encode(y)), TableInputs.of(rows, encoded), targets
        inputs = inputs or ArrayInputs.of(x, self.net)
        rows = inputs.read(x) if isinstance(inputs, TableInputs) else inputs.encode(x)
        for column in inputs.columns if isinstance(inputs, TableInputs) else ():
            column.check_range(rows[column.name])
        targets = targets or self.dense_targets(y, rows) or self.column_targets(y, rows)
        return rows, targets.encode(y), inputs, targets

    def dense_targets(self, y: Any, rows: Batch, streamed: bool = False) -> Targets | None:
        """None if y is one value, or a few columns, for each row."""
        if self.net is None or (array := as_array("y", y)).ndim < 2:
            return None
        output = output_shape(self.net, rows)
        if array.ndim > 2 and not output[0]:
            Probe.of(self.net, rows)  # It raises the error that says why they were refused.
        # One value for each step of a sequence looks like columns, until NaN pads it.
        steps = any(part.dim() > 2 for part in parts(rows)) and pd.isna(array).any()
        if max(len(output), array.ndim) == 2 and (streamed or self._has_indices or not steps):
            return None
        kind = self._trained_kind(array, output) if self._has_indices else self.options.kind
        targets = dense_targets(array, output, self.options._replace(kind=kind))
        check_not_inputs(take(rows, slice(8)), targets.encode(array[:8]), targets)
        return targets

    def column_targets(self, y: Any, rows: Batch) -> Targets:
        """A network may have outputs for classes that these rows lack."""
        kind, ignored = self.options.kind, self.options.ignore_index
        check_one_kind(y, kind)
        if self.net is None or not self._has_indices:
            targets = Targets.of(y, kind, ignored)
            if self.net is None or targets.kind != "class":
                return targets
            return targets.widened(y, output_shape(self.net, rows)[-1])
        array, output = as_array("y", y), output_shape(self.net, rows)
        kind = self._trained_kind(array, output)
        if kind == "class" and array.shape[1:] == output[1:]:
            return Targets.of(y, kind, ignored)
        classes = np.arange(2 if kind == "binary" else output[-1])
        names = column_names(y) if kind == "binary" or array[0].size == 1 else None
        return Targets(kind, output[-1], array.ndim == 1, names, classes, ignored)

    @property
    def _has_indices(self) -> bool:
        return self.trained and self.options.kind in ("class", "binary")

    def _trained_kind(self, y: Array, output: Sequence[int]) -> Kind:
        """An output for each element of y makes that a yes or a no, unless y is one-hot."""
        is_hot = self.options.kind == "class" and one_hot_axis(y, self.options.class_axis)
        return "class" if is_hot or math.prod(output[1:]) != y[:1].size else "binary"
