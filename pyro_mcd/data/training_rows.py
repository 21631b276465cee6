"""The rows to fit, with all that the user has said of them: weights, groups, order, validation."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd._utils.rows import RowError, rows_among
from pyro_mcd.data.arrays import Array, as_array, as_numbers, check_same_rows, index_of, is_several
from pyro_mcd.data.dataset import Dataset, StreamedDataset
from pyro_mcd.data.pairing import rows_of, split_off
from pyro_mcd.data.reading import read_rows
from pyro_mcd.data.tables.missing import Codes, as_codes, codes_read_with, without_codes

# Weights below this on average have probably been normalised.
LEAST_MEAN_WEIGHT = 0.1


def training_rows(
    read: Callable[[Any, Any], Dataset],
    x: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    time_ordered: Any = False,
    validation: Any = None,
    missing: Any = None,
) -> Dataset:
    """Checked, with errors that name each row as the user does."""
    x, groups = split_off(x, groups)
    x, sample_weight = split_off(x, sample_weight)
    index = index_of(y) if index_of(x) is None else index_of(x)
    if codes := as_codes(missing):
        x, y = _with_gaps(x, codes), without_codes(y, codes) if split_off(x, y)[1] is y else y
    with rows_among(index):
        data = read(x, y) if sample_weight is None else _weighted(read, x, y, sample_weight)
        data = data.with_labels().depending(x, groups, time_ordered)
    data = replace(data, index=index)
    if codes := (*codes, *codes_read_with(x)):
        inputs, targets = replace(data.inputs, missing=codes), replace(data.targets, missing=codes)
        data = replace(data, inputs=inputs, targets=targets)
    return data if validation is None else replace(data, validation=_validation(validation, data))


def _with_gaps(x: Any, codes: Codes) -> Any:
    """Only a DataFrame may have gaps, so an array that gets some becomes one."""
    if isinstance(x, DataLoader):
        raise ValueError("missing needs arrays or a DataFrame; fill a DataLoader's gaps yourself")
    gapped = without_codes(x, codes)
    if gapped is x or is_several(x) or isinstance(x, pd.DataFrame) or np.ndim(gapped) > 2:
        return gapped
    return pd.DataFrame(gapped)


def _weighted(read: Callable[[Any, Any], Dataset], x: Any, y: Any, sample_weight: Any) -> Dataset:
    """Rows of weight zero are set aside before `read` sees them."""
    weights = checked_weights(x, sample_weight)
    kept = np.flatnonzero(weights)
    if weights.sum() < LEAST_MEAN_WEIGHT * len(kept):
        notify(
            f"sample_weight says how many times each row counts, so these {len(kept)} rows count "
            f"as {weights.sum():.3g}, and the prior may outweigh them. If the weights are only "
            "relative, divide them by their mean."
        )
    x, y = split_off(x, y)
    check_same_rows(y, len(weights), index_of(x))
    with rows_among(kept):
        data = read(rows_of(x, kept), rows_of(y, kept))
    kept = kept[data.positions]
    return replace(data, kept=kept, given_rows=len(weights), weights=torch.tensor(weights[kept]))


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
        raise RowError("sample_weight is negative at", (weights < 0).argmax(), "")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row")
    return weights.astype(np.float64)


def _validation(validation: Any, data: Dataset) -> Dataset:
    if isinstance(validation, DataLoader):
        validation = validation, data.stream.key if isinstance(data, StreamedDataset) else None
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise ValueError("validation must be a pair (x, y), or a DataLoader")
    x, y = validation
    try:
        # Its notices would be such as that its loader does not shuffle.
        with collected_notices(), rows_among(index_of(x)):
            return read_rows(x, y, encoders=(data.inputs, data.targets)).with_labels()
    except ValueError as error:
        raise ValueError(f"in validation: {error}") from error
