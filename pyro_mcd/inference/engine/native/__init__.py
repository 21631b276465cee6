"""Replaying a small step on a CPU from a list of its tensor operations, with no Python between."""
