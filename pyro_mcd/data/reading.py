"""The user's x and y as a `Dataset`."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.rows import rows_among
from pyro_mcd.data.arrays import Array, as_array, check_same_rows, index_of
from pyro_mcd.data.dataset import Dataset, Inputs, StreamedDataset
from pyro_mcd.data.dense import TargetOptions, find_dense_targets
from pyro_mcd.data.inputs import ArrayInputs, output_shape
from pyro_mcd.data.pairing import known_targets, split_off, with_targets, without_target
from pyro_mcd.data.scaling import Moments
from pyro_mcd.data.stream import DEFAULT_KEY, Stream
from pyro_mcd.data.tables.missing import without_codes
from pyro_mcd.data.tables.sanity_checks import check_totals, rows_above_summaries
from pyro_mcd.data.tables.table_inputs import TableInputs, checked_table
from pyro_mcd.data.targets import Targets
from pyro_mcd.models.batch import ROW_BY_ROW, Batch, count_examples, take

# From one process's value to those of all the processes.
Gather = Callable[[Any], list[Any]]
# How an earlier fit encodes its rows.
Encoders = tuple[Inputs, Targets]


def read_rows(
    x: Any,
    y: Any,
    options: TargetOptions = TargetOptions(),  # noqa: B008  (it is immutable)
    net: nn.Module | None = None,
    *,
    encoders: Encoders | None = None,
    gather: Gather | None = None,
) -> Dataset:
    """Rows whose targets are read by these `options` for `net`, or as an earlier fit read its."""
    inputs, targets = encoders or (None, None)
    if isinstance(x, DataLoader):
        if not isinstance(y, str | None):
            raise ValueError("a DataLoader holds its own targets: leave y out, or give its key")
        return _of_stream(Stream(x, y or DEFAULT_KEY), options, net, inputs, targets, gather)
    if y is None:
        raise ValueError("y is missing; it may be left out only if x is a DataLoader")
    x, y = split_off(x, y)
    if targets is None:
        x = without_target(x, y)
    else:
        y = without_codes(y, targets.missing)
    if isinstance(inputs, TableInputs) or (inputs is None and _is_table(x, net)):
        return _of_table(x, y, options, net, inputs, targets)
    inputs = inputs or ArrayInputs.of(x, net)
    rows = inputs.encode(x)
    given = _paired_rows(rows, y, index_of(x))
    targets = targets or find_dense_targets(y, options, net, rows)
    y, kept = known_targets(y)
    rows = rows if kept is None else take(rows, kept)
    with rows_among(kept):
        targets = targets or _columns(y, options, net, rows)
        return Dataset(rows, targets.encode(y), inputs, targets, kept, given)


def _paired_rows(rows: Batch, y: Any, index: pd.Index | None) -> int:
    """How many there are, if y has as many."""
    count = count_examples(rows)
    if not isinstance(rows, Tensor) and count != (targets := len(as_array("y", y))):
        raise ValueError(f"x and y differ in length: {count} rows and {targets}. {ROW_BY_ROW}")
    check_same_rows(y, count, index)
    return count


def _of_table(
    x: Any,
    y: Any,
    options: TargetOptions,
    net: nn.Module | None,
    fitted: TableInputs | None,
    targets: Targets | None,
) -> Dataset:
    given = len(x)
    if not fitted and (rows := rows_above_summaries(x)) < given:
        check_same_rows(y, given, index_of(x))
        x, y = x.iloc[:rows], y.iloc[:rows] if hasattr(y, "iloc") else y[:rows]
    table, y, kept = with_targets(fitted.read(x) if fitted else checked_table(x), y)
    inputs = fitted or TableInputs.of(table)
    with rows_among(kept):
        targets = targets or find_dense_targets(y, options, net, inputs.example())
        targets = targets or _columns(y, options, net, inputs.example())
        encoded = targets.encode(y)
    for column in inputs.columns if fitted else ():
        column.check_range(table[column.name])
    for name in inputs.names:
        check_totals(table[name])
    if targets.classes is None and encoded.dim() == 2:
        columns = pd.DataFrame(encoded.numpy(), table.index, targets.names)
        for _, values in columns.rename(columns={0: "y"}).items():
            check_totals(values)
    return Dataset(table, encoded, inputs, targets, kept, given)


def _of_stream(
    stream: Stream,
    options: TargetOptions,
    net: nn.Module | None,
    inputs: Inputs | None,
    targets: Targets | None,
    gather: Gather | None,
) -> Dataset:
    """One pass counts the rows, and finds the classes and the units. Only targets are kept."""
    if isinstance(inputs, TableInputs):
        raise ValueError("the model was fitted on a DataFrame, so it cannot take a DataLoader")
    if stream.is_ordered:
        notify("The loader does not shuffle. If its rows are in some order, set shuffle=True.")
    labels: list[Array] = []
    first, x_moments, y_moments, count = None, None, None, 0
    with seeded(0):
        for x, y in stream.every_row():
            inputs = inputs or ArrayInputs.of(x, net)
            rows = inputs.encode(x)
            count += _paired_rows(rows, y, None)
            if first is None:
                first = rows
                targets = targets or find_dense_targets(y, options, net, rows, streamed=True)
            dense = targets if targets is not None and targets.layout is not None else None
            if dense is None or not labels:
                labels.append(as_array("y", y).copy())
            if dense is not None and not (own := dense.encode(y).double()).isnan().all():
                y_moments = Moments.of_targets(own.reshape(-1, 1), None).joined(y_moments)
            if isinstance(rows, Tensor) and inputs.are_real:
                x_moments = Moments.of_inputs(rows).joined(x_moments)
    if inputs is None or first is None:
        raise ValueError("the loader is empty")
    if len(shapes := {each.shape[1:] for each in labels}) > 1:
        raise ValueError(
            f"the batches' targets have the shapes {sorted(shapes)[:3]}. For sequences, make "
            "the network return (rows, length, 1)."
        )
    y = np.concatenate(labels)
    if gather is not None and stream.is_sharded:
        count = len(stream.loader.dataset)  # type: ignore[arg-type]
        x_moments, y_moments = (_joined(gather(each)) for each in (x_moments, y_moments))
        # The sampler hands out rows in turn, and repeats a few at the end to come out even.
        y = y if dense else np.stack(gather(y), 1).reshape(-1, *y.shape[1:])[:count]
    targets = targets or _columns(y, options, net, first)
    found: dict[str, Any] = {"count": count, "x_moments": x_moments, "y_moments": y_moments}
    return StreamedDataset(first, targets.encode(y), inputs, targets, stream=stream, **found)


def _columns(y: Any, options: TargetOptions, net: nn.Module | None, rows: Batch) -> Targets:
    """A network may have outputs for classes that these rows lack."""
    targets = Targets.of(y, options.kind, options.ignore_index)
    if net is None or targets.kind != "class":
        return targets
    return targets.widened(y, output_shape(net, rows)[-1])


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
