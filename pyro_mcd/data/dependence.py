"""What the user has said of how the rows depend on each other: their groups, or their order."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from pyro_mcd._utils.rows import RowError
from pyro_mcd.data.arrays import Array, as_array, check_same_rows


@dataclass(frozen=True, eq=False)
class Dependence:
    """For each row, the number of its group or its rank in time. Equal times share a rank."""

    groups: Array | None = None
    times: Array | None = None

    @classmethod
    def of(cls, groups: Any, time_ordered: Any, kept: Array, count: int, index: Any) -> Self:
        """For the rows at `kept`, among `count` rows that may have an `index`."""
        if groups is None and time_ordered is False:
            return cls()
        if groups is not None and time_ordered is not False:
            raise ValueError("give groups or time_ordered, not both")
        if time_ordered is True:
            return cls(times=np.arange(len(kept)))
        name, given = ("time_ordered", time_ordered) if groups is None else ("groups", groups)
        check_same_rows(given, count, index, name)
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
