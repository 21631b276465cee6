"""Progress bars."""

import sys
import warnings
from typing import Any


def progress_bar(total: int | None, label: str, show: bool | None, unit: str = "step") -> Any:
    """A bar that, if `show` is None, appears in terminals and notebooks but not in logs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Without ipywidgets, tqdm warns and draws a text bar.
        from tqdm.auto import tqdm
    if show is None:
        show = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(total=total, desc=label, unit=unit, disable=not show, leave=False)
