"""The rows to fit, with all that the user has said of them: weights, groups, order, validation."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.data.arrays import Array, as_array, as_numbers, check_same_rows, index_of
from pyro_mcd.data.dataset import Dataset, StreamedDataset
from pyro_mcd.data.inputs import is_several
from pyro_mcd.data.pairing import split_off
from pyro_mcd.data.reading import read_rows


def training_rows(
    read: Callable[[Any, Any], Dataset],
    x: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    time_ordered: Any = False,
    validation: Any = None,
) -> Dataset:
    """Rows of weight zero are set aside before `read` sees them, and ignored labels afterwards."""
    x, groups = split_off(x, groups)
    x, sample_weight = split_off(x, sample_weight)
    if sample_weight is None:
        data = read(x, y)
    else:
        weights = checked_weights(x, sample_weight)
        kept = np.flatnonzero(weights)
        x_only, y = split_off(x, y)
        check_same_rows(y, len(weights), index_of(x))
        data = read(_rows_of(x_only, kept), _rows_of(y, kept))
        kept = kept[data.positions]
        data = replace(
            data, kept=kept, given_rows=len(weights), weights=torch.tensor(weights[kept])
        )
    data = data.with_labels().depending(x, groups, time_ordered)
    return data if validation is None else replace(data, validation=_validation(validation, data))


def checked_weights(x: Any, sample_weight: Any) -> Array:
    if isinstance(x, DataLoader):
        raise ValueError("sample_weight needs arrays; give a DataLoader a WeightedRandomSampler")
    first = (next(iter(x.values())) if isinstance(x, Mapping) else x[0]) if is_several(x) else x
    rows = len(first) if hasattr(first, "__len__") else len(as_array("x", first))
    check_same_rows(sample_weight, rows, index_of(x), "sample_weight")
    weights = as_numbers("sample_weight", as_array("sample_weight", sample_weight), None)
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must be one number per row, but has shape {weights.shape}")
    if (weights < 0).any():
        raise ValueError(f"sample_weight is negative at row {(weights < 0).argmax()}")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row")
    return weights.astype(np.float64)


def _rows_of(values: Any, rows: Array) -> Any:
    if isinstance(values, pd.DataFrame | pd.Series):
        return values.iloc[rows]
    if isinstance(values, Mapping):
        return {key: _rows_of(part, rows) for key, part in values.items()}
    if is_several(values):
        return tuple(_rows_of(part, rows) for part in values)
    return (values if isinstance(values, pd.Categorical) else as_array("x", values))[rows]


def _validation(validation: Any, data: Dataset) -> Dataset:
    if isinstance(validation, DataLoader):
        validation = validation, data.stream.key if isinstance(data, StreamedDataset) else None
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise ValueError("validation must be a pair (x, y), or a DataLoader")
    x, y = validation
    try:
        with collected_notices():  # Such as that its loader does not shuffle.
            return read_rows(x, y, encoders=(data.inputs, data.targets)).with_labels()
    except ValueError as error:
        raise ValueError(f"in validation: {error}") from error
