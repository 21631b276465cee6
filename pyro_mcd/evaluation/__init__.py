"""Guides on held-out rows: splits, fits, scores and checks."""
