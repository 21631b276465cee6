"""Files, cells and columns."""
