"""The form of the user's inputs, learned at fitting and enforced afterwards."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mcd.data.arrays import as_array, as_numbers, column_names, in_fitted_order


@dataclass(frozen=True)
class Inputs:
    """The shape of one row, and the columns' names if the user gave any."""

    shape: tuple[int, ...]
    names: tuple[str, ...] | None

    @classmethod
    def of(cls, x: Any) -> Self:
        return cls(as_array("x", x).shape[1:] or (1,), column_names(x))

    def encode(self, x: Any) -> Tensor:
        """A copy of `x` as a tensor in the user's units. A vector is one column."""
        if isinstance(x, pd.Series) and x.name is not None and self.shape == (1,):
            x = x.to_frame()
        x = in_fitted_order("x", x, self.names)
        if isinstance(x, pd.DataFrame) and all(dtype.kind in "biuf" for dtype in x.dtypes):
            x = x.to_numpy(dtype=np.float64, na_value=np.nan)
        array = as_array("x", x)
        shape = array.shape[1:] or (1,)
        if shape != self.shape:
            hint = "; pass a single row as a table of one row" if array.shape == self.shape else ""
            raise ValueError(
                f"x has {_describe(shape)}, but the model was fitted on {_describe(self.shape)}"
                + hint
            )
        numbers = as_numbers("x", array.reshape(-1, *shape), self.names)
        return torch.from_numpy(np.array(numbers, order="C"))


def _describe(shape: tuple[int, ...]) -> str:
    if len(shape) > 1:
        return f"rows of shape {shape}"
    return f"{shape[0]} column{'s' * (shape[0] != 1)}"
