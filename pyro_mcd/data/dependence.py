"""What the user has said of how the rows depend on each other: their groups, or their order."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from torch.utils.data import DataLoader

from pyro_mcd._utils.rows import RowError
from pyro_mcd.data.arrays import Array, as_array, check_same_rows, index_of
from pyro_mcd.data.pairing import split_off


@dataclass(frozen=True, eq=False)
class Dependence:
    """For each row, the number of its group or its rank in time. Equal times share a rank."""

    groups: Array | None = None
    times: Array | None = None

    @classmethod
    def of(cls, x: Any, kept: Array, rows: int, groups: Any, time_ordered: Any) -> Self:
        """For the rows at `kept`, among the `rows` of `x`."""
        if groups is None and time_ordered is False:
            return cls()
        if isinstance(x, DataLoader):
            raise ValueError("groups and time_ordered need arrays: a DataLoader is not split")
        if groups is not None and time_ordered is not False:
            raise ValueError("give groups or time_ordered, not both")
        if time_ordered is True:
            return cls(times=np.arange(len(kept)))
        name, given = ("time_ordered", time_ordered) if groups is None else ("groups", groups)
        given = split_off(x, given)[1]
        check_same_rows(given, rows, index_of(x), name)
        values = pd.Series(as_array(name, given).ravel()[kept]).infer_objects()
        if values.isna().any():
            raise RowError(f"{name} has a missing value at", kept[values.isna().argmax()], "")
        if groups is not None:
            return cls(groups=pd.factorize(values)[0])
        if values.dtype.kind not in "iufmM":
            raise ValueError(f"time_ordered must be numbers or dates, but holds {values.dtype}")
        return cls(times=pd.factorize(values, sort=True)[0])

    def take(self, rows: Array) -> Self:
        return type(self)(*(None if v is None else v[rows] for v in (self.groups, self.times)))
