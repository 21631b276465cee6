"""The user's x and y as a `Dataset`: the rows, one mask of those kept, and their encoders."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd._utils.rows import rows_among
from pyro_mcd.data.arrays import Array, as_array, check_same_rows, index_of, is_several
from pyro_mcd.data.dataset import Dataset, StreamedDataset
from pyro_mcd.data.dependence import Dependence
from pyro_mcd.data.inputs import ArrayInputs, count_rows
from pyro_mcd.data.pairing import checked_weights, has_targets, rows_of, split_off, without_target
from pyro_mcd.data.reader import Reader
from pyro_mcd.data.scaling import Moments
from pyro_mcd.data.stream import Gather, Stream, array_inputs
from pyro_mcd.data.tables.missing import as_codes, codes_read_with, without_codes
from pyro_mcd.data.tables.summaries import summary_rows
from pyro_mcd.models.batch import ROW_BY_ROW, count_examples


def read_rows(
    x: Any,
    y: Any,
    reader: Reader = Reader(),  # noqa: B008  (it is immutable)
    *,
    validation: Any = None,
    gather: Gather | None = None,
    **about_rows: Any,
) -> Dataset:
    """Checked, with errors that name each row as the user does. The keywords are `fit`'s."""
    if not isinstance(x, DataLoader):
        data = _of_arrays(x, y, reader, **about_rows)
    elif given := [name for name, v in about_rows.items() if v is not None and v is not False]:
        raise ValueError(f"{given[0]} needs arrays or a DataFrame, and not a DataLoader")
    elif reader.model is not None:
        raise ValueError("model= needs x and y as arrays, and takes no DataLoader")
    else:
        data = _of_stream(Stream.of(x, y, gather), reader)
    return data if validation is None else replace(data, validation=_validation(validation, data))


def _of_arrays(
    x: Any,
    y: Any,
    reader: Reader,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    time_ordered: Any = False,
    missing: Any = None,
) -> Dataset:
    if y is None:
        raise ValueError("y is missing; it may be left out only if x is a DataLoader")
    x, groups = split_off(x, groups)
    x, weights = split_off(x, sample_weight)
    count, own_index = count_rows(x), index_of(x)
    codes = reader.targets.missing if reader.targets else as_codes(missing)
    if (gapped := without_codes(x, codes)) is not x and not (reader.inputs or is_several(x)):
        # Only a DataFrame may have gaps, so a table that gets its first ones becomes one.
        is_array = not isinstance(x, pd.DataFrame) and np.ndim(x) < 3
        gapped = pd.DataFrame(gapped) if is_array else gapped
    times = split_off(gapped, time_ordered)[1]
    x, y = split_off(gapped, y)
    _check_pairs(x, y, count, own_index)
    index, y = own_index if own_index is not None else index_of(y), without_codes(y, codes)
    x = x if reader.inputs else without_target(x, y)

    with rows_among(index):
        weights = checked_weights(weights, count, own_index)
        keeps = np.full(count, True) if weights is None else weights > 0
        if own_index is not None and x.ndim == 2:
            keeps &= ~summary_rows(x, y)
        kept = np.flatnonzero(has_targets(y, keeps))
        if len(kept) < count:
            x, y = rows_of(x, kept), rows_of(y, kept)
        weights = None if weights is None else torch.tensor(weights[kept])

        with rows_among(kept):
            rows, encoded, inputs, targets = reader.encoded(x, y, len(kept) < keeps.sum())
        if reader.inputs is None:
            codes = (*codes, *codes_read_with(gapped))
            inputs, targets = replace(inputs, missing=codes), replace(targets, missing=codes)
        data = Dataset(rows, encoded, inputs, targets, kept, count, index, weights).with_labels()
        dependence = Dependence.of(groups, times, data.positions, count, own_index)
    return replace(data, dependence=dependence)


def _check_pairs(x: Any, y: Any, count: int, index: pd.Index | None = None) -> None:
    if is_several(x) and count != (targets := len(as_array("y", y))):
        raise ValueError(f"x and y differ in length: {count} rows and {targets}. {ROW_BY_ROW}")
    check_same_rows(y, count, index)


def _of_stream(stream: Stream, reader: Reader) -> Dataset:
    """One pass counts the rows, and finds the classes and the units. Only targets are kept."""
    inputs, targets = reader.inputs and array_inputs(reader.inputs), reader.targets
    labels: list[Array] = []
    first, x_moments, y_moments, count = None, None, None, 0
    with seeded(0):
        for x, y in stream.each_row_once():
            inputs = inputs or ArrayInputs.of(x, reader.net)
            rows = inputs.encode(x)
            _check_pairs(rows, y, count_examples(rows))
            count += count_examples(rows)
            if first is None:
                first, targets = rows, targets or reader.dense_targets(y, rows, streamed=True)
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
    targets = targets or reader.column_targets(y, first)
    found: dict[str, Any] = {"stream": stream, "x_moments": x_moments, "y_moments": y_moments}
    return StreamedDataset(
        first, targets.encode(y), inputs, targets, np.arange(count), count, **found
    )


def _validation(validation: Any, data: Dataset) -> Dataset:
    if isinstance(validation, DataLoader):
        validation = validation, data.stream.key if isinstance(data, StreamedDataset) else None
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise ValueError("validation must be a pair (x, y), or a DataLoader")
    x, y = validation
    try:
        with collected_notices():  # Held-out rows are bound to hold the odd far value.
            return read_rows(x, y, Reader(inputs=data.inputs, targets=data.targets))
    except ValueError as error:
        raise ValueError(f"in validation: {error}") from error
