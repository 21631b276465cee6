"""Argument checks, notices, limits, atomic writes and the process's shared state."""
