"""Rows that sum up the others."""

from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd.data.arrays import Array
from pyro_mcd.data.tables.sanity_checks import rows_above_summaries


def summary_rows(table: pd.DataFrame, y: Any = None) -> Array:
    """Which rows of a table, not yet typed, and of its target sum up the others."""
    return np.arange(len(table)) >= rows_above_summaries(table)
