"""Naming a row as its user sees it, whichever rows have been set aside since."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class RowError(ValueError):
    """Raised as `RowError(before, position, after)`. `rows_among` gives the row its name."""

    def __str__(self) -> str:
        before, position, after = self.args
        return f"{before} row {position}{after}"


def row_name(labels: Any, position: int) -> str:
    """`labels` is an array, or a table's index. That of a file holds its lines."""
    return f"{'line' if getattr(labels, 'name', None) == 'line' else 'row'} {labels[position]}"


@contextmanager
def rows_among(labels: Any) -> Iterator[None]:
    """Within this, rows have this index, or are those at these positions among others."""
    try:
        yield
    except RowError as error:
        if labels is None:
            raise
        before, position, after = error.args
        if hasattr(labels, "name"):
            raise ValueError(f"{before} {row_name(labels, position)}{after}") from None
        raise RowError(before, int(labels[position]), after) from None
