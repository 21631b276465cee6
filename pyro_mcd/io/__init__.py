"""Model files, checkpoints and ArviZ data."""
