"""Choosing unset settings on validation rows."""
